import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf

QUICK = {"chains": 2, "tune": 200, "draws": 600, "progressbar": False}
FIVE = np.array([1.0, 2, 4, 9, 3])


def test_it_passes_a_large_logistic_regression():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(2000), rng.uniform(1990, 2020, 2000), rng.normal(0, 1e4, 2000)])
    y = rng.binomial(1, special.expit(X @ [-100, 0.05, 5e-5]))
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=3), observed=y)
        found = pf.compare_posterior(pf.fit(), **QUICK)
    assert found.holds and found.pareto_k < 0.7
    assert "holds for every parameter" in str(found)


def test_it_flags_a_variance_from_five_points():
    with pm.Model():
        variance = pm.InverseGamma("variance", 1, 1)
        pm.Normal("y", 3, pm.math.sqrt(variance), observed=FIVE)
        found = pf.compare_posterior(pf.fit(), **QUICK)
    assert not found.holds and "does not hold for variance" in found.verdict
    exact = stats.invgamma(1 + 5 / 2, scale=1 + np.sum((FIVE - 3) ** 2) / 2)
    assert_allclose(found.idata.posterior["variance"].median(), exact.median(), 0.1)


@pytest.fixture(scope="module")
def conjugate():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 0.5), 1, observed=FIVE)
    return model


def test_it_takes_a_users_trace_and_names_dropped_priors(conjugate):
    options = QUICK | {"cores": 1, "random_seed": 0, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    trace = pm.sample(model=conjugate, nuts_sampler="pymc", **options)
    exact = pf.compare_posterior(pf.fit(conjugate), trace)
    assert exact.holds and exact.pareto_k < 0.5
    flat = pf.compare_posterior(pf.fit(conjugate, flat=True), trace)
    assert not flat.holds and "dropped the priors of mu" in flat.verdict
    assert_allclose(flat.table.loc["mu", "shift"], (19 / 5 - 19 / 9) * 3, 0.1)
    with pytest.raises(pf.ModelError, match="other values of `y`"):
        pf.compare_posterior(pf.fit(conjugate, data={"y": FIVE + 1}), trace)


def trace_of(draws, **stats):
    groups = {"posterior": {"mu": draws}, "sample_stats": stats}
    return xr.DataTree.from_dict(
        {
            group: xr.Dataset({name: (("chain", "draw"), v) for name, v in own.items()})
            for group, own in groups.items()
        }
    )


def test_a_poor_sample_is_no_evidence_either_way(conjugate):
    fit, draws = pf.fit(conjugate), np.random.default_rng(0).normal(19 / 9, 1 / 3, (2, 500))
    assert pf.compare_posterior(fit, trace_of(draws)).holds
    apart = pf.compare_posterior(fit, trace_of(draws + np.array([[0], [2]])))
    assert not apart.holds and "has not converged" in apart.verdict
    diverged = pf.compare_posterior(fit, trace_of(draws, diverging=draws > 2.8))
    assert not diverged.holds and "divergences" in diverged.verdict


def test_it_refuses_its_own_approximation_and_an_improper_posterior(conjugate):
    fit = pf.fit(conjugate)
    with pytest.raises(pf.ModelError, match="from a sampler"):
        pf.compare_posterior(fit, pf.to_arviz(fit))
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("a"), observed=[1, 1, 1])
        with pytest.raises(pf.ModelError, match="improper"):
            pf.compare_posterior(pf.fit(), **QUICK)


def test_a_boundary_fit_is_sampled_and_flagged():
    with pm.Model():
        pm.Binomial("y", 10, pm.Uniform("p"), observed=10)
        found = pf.compare_posterior(pf.fit(), **QUICK)
    assert found.table.loc["p", "verdict"] == "fails"
    assert_allclose(found.table.loc["p", "posterior_mean"], 11 / 12, atol=0.015)
