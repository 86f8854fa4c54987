"""New rows of a marginal Gaussian process are predicted given the fitted ones."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pointfit as pf

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 30)
y = 5 + np.sin(x) + rng.normal(0, 0.3, 30)
NEW = np.linspace(-2, 14, 310)


def kernel(a, b):
    return np.exp(-((a[:, None] - b) ** 2) / 2)


@pytest.fixture(scope="module")
def fit():
    with pm.Model():
        level = pm.gp.mean.Constant(pm.Flat("c"))
        process = pm.gp.Marginal(mean_func=level, cov_func=pm.gp.cov.ExpQuad(1, 1.0))
        process.marginal_likelihood("y", pm.Data("X", x[:, None]), y, 0.3, jitter=0)
        return pf.fit()


@pytest.mark.parametrize(("kind", "noise"), [("mean", 0), ("observation", 0.09)])
def test_it_is_ordinary_kriging(fit, kind, noise):
    ones = np.ones((30, 1))
    system = np.block([[kernel(x, x) + 0.09 * np.eye(30), ones], [ones.T, 0]])
    sides = np.vstack([kernel(x, NEW), np.ones(len(NEW))])
    weights = np.linalg.solve(system, sides)
    found = pf.predict(fit, {"X": NEW[:, None]}, kind=kind)
    assert_allclose(found["estimate"], y @ weights[:30], 1e-6)
    assert_allclose(found["se"] ** 2, 1 + noise - (weights * sides).sum(0), 1e-5)
