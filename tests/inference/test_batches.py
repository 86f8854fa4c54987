"""A density at many points, where the formula is split by its switches and by distinct values."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pointfit as pf
from pointfit.inference.sampler.batches import values_at


@pytest.mark.parametrize("is_weighted", [False, True])
def test_both_sides_of_a_switch_on_a_scalar(is_weighted):
    """PyMC's negative binomial turns into a Poisson distribution at a size of 1e10."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1500, 2)), rng.negative_binomial(2, 0.5, 1500)
    weights = rng.integers(0, 3, 1500) if is_weighted else None
    with pm.Model():
        mean = pm.math.exp(X @ pm.Flat("b", shape=2))
        pm.NegativeBinomial("y", mean, pm.math.exp(pm.Flat("log_size")), observed=y)
        objective = pf.fit(weights=weights, progressbar=False).solution("A test").problem.objective
    points = rng.normal(0, 0.5, (200, 3))
    points[::7, 2] = 25
    mean, size = np.exp(points[:, :2] @ X.T), np.exp(points[:, 2:])
    rows = stats.nbinom.logpmf(y, size, size / (size + mean))
    rows[::7] = stats.poisson.logpmf(y, mean[::7])
    exact = rows.sum(1) if weights is None else rows @ weights
    assert_allclose(values_at(objective, points), exact, rtol=1e-10)
    assert_allclose([objective.value(x) for x in points[:2]], exact[:2], rtol=1e-10)
    assert_allclose(objective.evaluate(points[:9], 0, np.arange(3)).value, exact[:9], rtol=1e-10)
