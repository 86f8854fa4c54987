"""A graph that is evaluated in blocks has NumPy's value, and its steps are not kept."""

import numpy as np
import pytensor.tensor as pt

from pointfit.model.evaluation import blocks
from pointfit.model.evaluation.evaluator import Evaluator


def test_blocks_equal_the_whole(monkeypatch):
    monkeypatch.setattr(blocks, "_LARGE", 100)
    monkeypatch.setattr(blocks, "_BLOCK", 100)
    matrix, square = np.random.default_rng(0).normal(size=(23, 23)), pt.dmatrix()
    gap = square - square.T
    test = abs(gap) * square[:, :1].sum(1)[:, None] < square.sum(0) + 0.5
    values = Evaluator({square: matrix}, {})
    expected = np.abs(matrix - matrix.T) * matrix[:, :1] < matrix.sum(0) + 0.5
    np.testing.assert_array_equal(blocks.value_by_blocks(values, test), expected)
    assert not values.has_value(gap)
