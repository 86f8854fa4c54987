import numpy as np
import pymc as pm
import pytest
from sklearn.mixture import GaussianMixture

import pointfit as pf


def test_light_clusters_among_many_each_get_a_component():
    rng = np.random.default_rng(3)
    y = rng.normal(3000 + 500 * rng.choice(8, 1500, p=rng.dirichlet(np.full(8, 4))), 90)
    with pm.Model():
        weights, widths = pm.Dirichlet("w", np.ones(8)), pm.HalfFlat("s", shape=8)
        pm.NormalMixture("y", weights, pm.Flat("mu", shape=8), widths, observed=y)
        fit = pf.fit(flat=True)
    peer = GaussianMixture(8, n_init=5, tol=1e-8, random_state=0).fit(y[:, None])
    assert fit.loglik == pytest.approx(peer.score(y[:, None]) * len(y), abs=1e-2)
