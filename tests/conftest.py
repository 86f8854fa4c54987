import os

# The suite runs in two processes, whose pools of BLAS threads would fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)
