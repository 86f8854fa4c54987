"""Leave-one-out and the evidence, where weights, sums or constraints change what they mean."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pointfit as pf


def loo(fit, how):
    return pf.compare({"fit": fit}, loo=how).iloc[0]


@pytest.mark.parametrize("how", [True, "posterior"])
def test_leaving_out_one_of_a_rows_observations(how):
    y, weights = np.arange(5), np.array([10, 7, 0, 3, 1])
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 8, 2), observed=y)
        fit = pf.fit(weights=weights)
    shape, rate = 8 + weights @ y, 2 + weights.sum()
    each = np.repeat(stats.nbinom.logpmf(y, shape - y, (rate - 1) / rate), weights)
    found = loo(fit, how)
    assert found["elpd_loo"] == pytest.approx(each.sum(), abs=0.1)
    assert found["se_loo"] == pytest.approx(np.sqrt(len(each) * each.var()), rel=0.03)


@pytest.mark.parametrize("kind", ["own state", "own count", "shared count"])
def test_leaving_out_a_row_sums_its_unknown_anew(kind):
    y, n, p = np.array([3, 1, 4, 2, 0, 3, 2, 5]), np.arange(30), np.linspace(0.002, 0.998, 250)
    with pm.Model():
        if kind == "own state":
            unknown, prior = pm.Binomial("n", 5, 0.8, shape=8), stats.binom(5, 0.8)
        elif kind == "own count":
            unknown, prior = pm.Poisson("n", 5, shape=8), stats.poisson(5)
        else:
            unknown, prior = pm.DiscreteUniform("n", 5, 20), stats.randint(5, 21)
        pm.Binomial("y", unknown, pm.Beta("p", 5, 5), observed=y)
        fit = pf.fit(integrate=["n"])

    def evidence(rows):
        table = stats.binom.pmf(rows[:, None, None], n, p[:, None])
        given = (table @ prior.pmf(n)).prod(0) if "own" in kind else table.prod(0) @ prior.pmf(n)
        return np.log(given @ stats.beta.pdf(p, 5, 5))

    exact = sum(evidence(y) - evidence(np.delete(y, i)) for i in range(8))
    assert loo(fit, "posterior")["elpd_loo"] == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("method", ["laplace", "importance"])
def test_a_held_element_takes_its_prior_and_jacobian_with_it(method):
    y = np.array([40, 7, 55])
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 3, 0.1, shape=3), observed=y)
        found = pf.log_evidence(pf.fit(fixed={"rate[1]": 9.0}), method)
    exact = stats.nbinom.logpmf(y[::2], 3, 0.1 / 1.1).sum() + stats.poisson.logpmf(7, 9)
    assert getattr(found, "value", found) == pytest.approx(exact, abs=0.02)


def test_a_held_value_informs_its_hyperparameter():
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Normal("y", pm.Normal("b", mu, shape=2)[1], 1, observed=2.0)
        found = pf.log_evidence(pf.fit(fixed={"b[0]": 1.0}, integrate=[]))
    exact = stats.norm.logpdf(2, 0.5, np.sqrt(2.5))
    assert found == pytest.approx(exact, abs=0.03)


@pytest.mark.parametrize("method", ["laplace", "importance"])
def test_a_constraint_renormalises_the_prior(method):
    with pm.Model():
        mu = pm.Normal("mu", initval=1.0)
        pm.Potential("positive", pm.math.switch(mu > 0, 0, -np.inf))
        pm.Normal("y", mu, 1, observed=1.0)
        found = pf.log_evidence(pf.fit(), method)
    exact = stats.norm.logpdf(1, 0, np.sqrt(2)) + special.log_ndtr(0.5**0.5) + np.log(2)
    assert getattr(found, "value", found) == pytest.approx(exact, abs=0.04)


def test_a_potential_that_may_be_data_must_be_declared():
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Potential("pull", -(mu**2) / 2)
        pm.Normal("y", mu, 1, observed=1.0)
        with pytest.raises(pf.ModelError, match="`potentials=`"):
            pf.log_evidence(pf.fit())
        found = pf.log_evidence(pf.fit(potentials={"pull": "prior"}))
    assert found == pytest.approx(stats.norm.logpdf(1, 0, np.sqrt(1.5)), abs=0.02)
