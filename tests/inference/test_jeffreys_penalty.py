import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pointfit as pf


def test_it_is_the_remedy_for_separation():
    with pm.Model():
        eta = pm.Flat("a") + pm.Flat("slope") * np.array([-1.0, 0, 0, 1])
        pm.Bernoulli("y", logit_p=eta, observed=[0, 0, 1, 1])
        plain, fit = pf.fit(), pf.fit(jeffreys=True)
    assert "jeffreys=True" in plain.findings[0].remedy
    assert (fit.status, fit.objective) == ("regular", "MAP")
    assert_allclose([fit.estimate["a"], fit.estimate["slope"]], [0, 1.3526], atol=1e-4)


def test_logistic_in_raw_units_solves_firths_equations():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(40), rng.uniform(1990, 2020, 40), 1e5 * rng.random(40)])
    y = (X[:, 1] > 2005) * 1
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=3), observed=y)
        fit = pf.fit(jeffreys=True)
    p = special.expit(X @ fit.estimate["beta"].values)
    Q, R = np.linalg.qr(X * np.sqrt(p * (1 - p))[:, None])
    score = X.T @ (y - p + np.square(Q).sum(1) * (0.5 - p))
    assert_allclose(np.linalg.solve(R.T, score), 0, atol=1e-4)
    assert_allclose(fit.loglik, stats.bernoulli.logpmf(y, p).sum())


def test_poisson_adds_a_half_to_each_total():
    group, y = np.array([0, 0, 0, 1, 1]), [0, 0, 0, 3, 4]
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Flat("a", shape=2)[group]), observed=y)
        fit = pf.fit(jeffreys=True)
    assert_allclose(np.exp(fit.estimate["a"]), [0.5 / 3, 7.5 / 2], 1e-5)


def test_softmax_adds_a_half_to_each_cell():
    counts = np.array([[4, 0, 2], [1, 3, 0]])
    group, y = np.divmod(np.repeat(np.arange(6), counts.ravel()), 3)
    with pm.Model():
        logits = pm.math.concatenate([np.zeros((2, 1)), pm.Flat("b", shape=(2, 2))], axis=1)
        pm.Categorical("y", logit_p=logits[group], observed=y)
        fit = pf.fit(jeffreys=True)
    assert_allclose(fit.estimate["b"], np.log((counts[:, 1:] + 0.5) / (counts[:, :1] + 0.5)), 1e-4)


def test_multinomial_counts_add_a_half_to_each_cell():
    with pm.Model():
        logits = pm.math.concatenate([np.zeros(1), pm.Flat("b", shape=2)])
        pm.Multinomial("y", 6, pm.math.softmax(logits), observed=[4, 0, 2])
        fit = pf.fit(jeffreys=True)
    assert_allclose(fit.estimate["b"], np.log([0.5 / 4.5, 2.5 / 4.5]), 1e-4)


def test_probit_uses_the_expected_information():
    with pm.Model():
        pm.Bernoulli("y", pm.math.invprobit(pm.Flat("a")), observed=np.ones(8, int))
        fit = pf.fit(jeffreys=True)

    def cost(a):
        return -(7.5 * stats.norm.logcdf(a) - 0.5 * stats.norm.logsf(a) + stats.norm.logpdf(a))

    assert_allclose(fit.estimate["a"], optimize.minimize_scalar(cost, (0, 2)).x, 1e-4)


def test_the_prior_is_on_the_natural_scale():
    y = np.array([1.0, 2, 4, 9])
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
        fit = pf.fit(jeffreys=True, starts=1)
    assert_allclose(fit.estimate["sigma"] ** 2, 4 * y.var() / 6, 1e-4)


def test_an_unidentified_model_is_refused():
    with pm.Model(), pytest.raises(pf.ModelError, match="identified"):
        pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("b"), observed=[0, 1, 1])
        pf.fit(jeffreys=True)
