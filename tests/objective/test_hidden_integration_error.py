"""Errors of Laplace's method that neither its slope nor a few more nodes would show."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pointfit as pf


def assert_is_the_maximum(fit, names, loglik, start):
    exact = optimize.minimize(lambda theta: -loglik(*theta), start, method="Nelder-Mead")
    assert fit.status == "regular"
    assert_allclose(fit.loglik, -exact.fun, atol=0.01)
    assert_allclose(np.hstack([fit.estimate[name] for name in names]), exact.x, atol=0.005)


def test_a_boundary_that_only_laplaces_method_prefers():
    """A stochastic frontier, whose marginal distribution is the skew-normal."""
    rng = np.random.default_rng(3)
    y = 1 - abs(rng.normal(size=150)) + rng.normal(0, 0.4, 150)
    with pm.Model():
        shortfall = pm.HalfNormal("u", pm.HalfFlat("t"), shape=150)
        pm.Normal("y", pm.Flat("a") - shortfall, pm.HalfFlat("s"), observed=y)
        fit = pf.fit(integrate=["u"])

    def loglik(a, t, s):
        return stats.skewnorm.logpdf(y, -t / s, a, np.hypot(t, s)).sum()

    assert_is_the_maximum(fit, "ats", loglik, [1, 1, 0.4])


def two_clusters(spread):
    rng = np.random.default_rng(3)
    y = rng.normal(np.where(rng.random(100) < 0.4, -2, 2), np.hypot(spread, 1))
    with pm.Model() as model:
        u = pm.NormalMixture("u", [0.4, 0.6], pm.Flat("a") + np.array([-2, 2]), spread, shape=100)
        pm.Normal("y", u, pm.HalfFlat("s"), observed=y)
    return model, y


def test_effects_with_a_second_mode():
    model, y = two_clusters(0.3)

    def loglik(a, s):
        return np.log(stats.norm.pdf(y[:, None] - a, [-2, 2], np.hypot(0.3, s)) @ [0.4, 0.6]).sum()

    assert_is_the_maximum(pf.fit(model, integrate=["u"]), "as", loglik, [0, 1])


def test_a_second_mode_beyond_every_rule_is_refused():
    with pytest.raises(pf.FitError, match="cannot be made accurate"):
        pf.fit(two_clusters(0.02)[0], integrate=["u"])
