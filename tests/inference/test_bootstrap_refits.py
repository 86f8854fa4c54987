import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from threadpoolctl import threadpool_limits

import pointfit as pf
from pointfit.algebra.kernel import compile_program

SKEWED = np.random.default_rng(0).exponential(1, 20) ** 1.5


def normal_fit(y, **options):
    with pm.Model():
        sigma = pm.HalfFlat("sigma")
        pm.Deterministic("variance", sigma**2)
        pm.Normal("y", pm.Flat("mu"), sigma, observed=y)
        return pf.fit(**options)


def test_parametric_bootstrap_recovers_the_bias_of_a_variance():
    y, draws = np.array([1.0, 2, 4, 9]), 600
    found = pf.bootstrap(normal_fit(y), draws, "parametric")
    error = y.var() * np.sqrt(2 * 3) / 4 / np.sqrt(draws)
    assert error < y.var() / 4 / 9  # so that no bias would be far outside the tolerance
    assert_allclose(found.bias["variance"], -y.var() / 4, atol=3 * error)
    assert_allclose(found.corrected["variance"], y.var() * 5 / 4, atol=3 * error)


@pytest.mark.parametrize("interval", ["percentile", "bca"])
def test_intervals_agree_with_scipy(interval):
    fit = normal_fit(SKEWED, fixed={"sigma": 1.0})
    row = pf.summary(fit, pf.bootstrap(fit, 40_000, interval=interval)).loc["mu"]
    scipy = stats.bootstrap([SKEWED], np.mean, n_resamples=40_000, method=interval, rng=0)
    assert_allclose(row[["lower", "upper"]], scipy.confidence_interval, atol=0.1 * row["se"])
    assert_allclose(row["se"], SKEWED.std() / np.sqrt(20), 0.02)


def test_parametric_bca_is_near_the_exact_interval_of_a_rate():
    with pm.Model():
        pm.Exponential("y", scale=pm.HalfFlat("mean"), observed=SKEWED)
        fit = pf.fit()
    row = pf.summary(fit, pf.bootstrap(fit, 1000, "parametric", interval="bca"), 0.8).loc["mean"]
    assert_allclose(row[["lower", "upper"]], SKEWED.sum() / stats.gamma.ppf([0.9, 0.1], 20), 0.04)


def test_clusters_are_resampled_whole():
    y, cluster = np.repeat(SKEWED, 5), np.repeat(np.arange(20), 5)
    found = pf.bootstrap(normal_fit(y), 4000, cluster=cluster)
    assert_allclose(found.se["mu"], SKEWED.std() / np.sqrt(20), 0.04)


def test_weights_are_resampled_as_rows():
    times = np.arange(20) % 4
    found = pf.bootstrap(normal_fit(SKEWED, weights=times), 4000)
    assert_allclose(found.se["mu"], np.repeat(SKEWED, times).std() / np.sqrt(times.sum()), 0.04)
    with pytest.raises(pf.ModelError, match="whole numbers"):
        pf.bootstrap(normal_fit(SKEWED, weights=times / 3))


def test_regression_errors_are_near_the_sandwich(poisson):
    reference = sm.Poisson(poisson.y, poisson.X).fit(disp=0, cov_type="HC0")
    assert_allclose(pf.bootstrap(poisson.fit, 3000).se["beta"], reference.bse, 0.06)


@pytest.mark.parametrize(("kind", "draws"), [("cases", 500), ("parametric", 20)])
def test_a_seed_gives_the_same_draws_on_any_number_of_cores(logistic, kind, draws):
    def run(cores, seed):
        with threadpool_limits(cores):
            return pf.bootstrap(logistic.fit, draws, kind, random_seed=seed).draws["beta"].values

    assert_array_equal(run(1, 5), run(3, 5))
    assert not np.allclose(run(1, 5), run(1, 6))


@pytest.mark.parametrize("kind", ["cases", "parametric"])
def test_refits_do_not_recompile(logistic, kind):
    pf.bootstrap(logistic.fit, 5, kind)
    before = compile_program.cache_info().misses
    pf.bootstrap(logistic.fit, 30, kind, random_seed=1)
    assert compile_program.cache_info().misses == before


def test_boundary_refits_are_counted_kept_and_shown():
    with pm.Model():
        pm.Bernoulli("y", pm.Uniform("p"), observed=[1] + [0] * 9)
        fit = pf.fit()
    found = pf.bootstrap(fit, 200)
    draws = found.draws["p"].values
    assert_allclose(10 * draws, np.round(10 * draws), atol=1e-6)
    assert found.counts["boundary"] == np.sum(draws == 0)
    assert stats.binomtest(found.counts["boundary"], 200, 0.9**10).pvalue > 0.01
    assert "boundary" in repr(found) and "boundary" in str(pf.summary(fit, found))


def test_infinite_refits_make_the_error_infinite():
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("a"), observed=[1] + [0] * 9)
        fit = pf.fit()
    found = pf.bootstrap(fit, 60)
    row = pf.summary(fit, found).loc["a"]
    assert (row["se"], row["lower"]) == (np.inf, -np.inf) and np.isfinite(row["upper"])


def test_an_unidentified_value_has_no_bootstrap_error():
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b"), 1, observed=SKEWED)
        fit = pf.fit()
    found = pf.bootstrap(fit, 40)
    assert pf.summary(fit, found)[["se", "lower", "upper"]].isna().all(axis=None)
    assert_allclose(pf.derive(fit, lambda a, b: a + b, found)["se"], stats.sem(SKEWED), 0.4)


def test_a_median_is_always_one_of_the_values():
    with pm.Model():
        pm.Laplace("y", pm.Flat("mu"), 1, observed=SKEWED[:15])
        draws = pf.bootstrap(pf.fit(), 30).draws["mu"].values
    assert np.abs(draws[:, None] - SKEWED[:15]).min(1).max() < 1e-8 < np.ptp(draws)


@pytest.mark.parametrize(
    "options",
    [{"draws": 1}, {"kind": "wild"}, {"interval": "t"}, {"kind": "parametric", "cluster": [1]}],
)
def test_bad_options(logistic, options):
    with pytest.raises(pf.ModelError):
        pf.bootstrap(logistic.fit, **options)


def test_a_boundary_estimate_gets_no_interval_of_zero_width():
    with pm.Model():
        pm.Bernoulli("y", pm.Uniform("p"), observed=[1] * 10)
        fit = pf.fit()
    row = pf.summary(fit, pf.bootstrap(fit, 10)).loc["p"]
    assert row[["se", "lower", "upper"]].isna().all()
