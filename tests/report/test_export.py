"""pf.to_arviz, and what ArviZ and PyMC make of it."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from report_cases import CASES, ODD_LABELS, case, regression_data
from scipy import stats

import pointfit as pf

pytestmark = pytest.mark.filterwarnings("ignore:::arviz", "ignore::RuntimeWarning:numpy")


def draws_of(name, variable, **options):
    return pf.to_arviz(case(name)[1], **options).posterior[variable].values[0]


def test_draws_have_the_least_squares_mean_and_covariance():
    X, y = regression_data()
    ols, beta = sm.OLS(y, X).fit(), draws_of("mle", "beta", draws=40_000)
    np.testing.assert_allclose(beta.mean(0), ols.params, atol=0.004)
    np.testing.assert_allclose(np.cov(beta.T), ols.cov_params() * 37 / 40, atol=6e-4)


def test_dims_coords_and_data_come_along():
    X, y = regression_data()
    tree = pf.to_arviz(case("mle")[1], draws=10)
    assert tree.posterior["beta"].dims == ("chain", "draw", "term")
    assert list(tree.posterior["term"].values) == ["one", "age", "dose"]
    assert tree.observed_data["y"].sel(row=101) == y[1]
    np.testing.assert_array_equal(tree.constant_data["X"], X)
    assert "MLE" in tree.posterior.attrs["approximation"]
    np.testing.assert_array_equal(pf.to_arviz(case("new data")[1]).observed_data["y"], y**2)


def test_draws_respect_supports():
    shares = draws_of("simplex", "p")
    assert (shares > 0).all()
    np.testing.assert_allclose(shares.sum(1), 1)
    assert (draws_of("mixed", "tau") > 0).all()
    with pm.Model():
        m = pm.Uniform("m", 0, 10, default_transform=None)
        pm.Normal("y", m, 1, observed=[0.2, 0.4])
        walled = pf.to_arviz(pf.fit()).posterior["m"]
    assert walled.min() >= 0
    expected = stats.truncnorm.mean(-0.3 * 2**0.5, np.inf, 0.3, 0.5**0.5)
    assert float(walled.mean()) == pytest.approx(expected, abs=0.03)


def test_irregular_values_never_look_ordinary():
    assert (draws_of("boundary", "p") == 1).all()
    assert np.isposinf(draws_of("infinite", "b")).all()
    assert draws_of("infinite", "a").std() == pytest.approx(1, abs=0.05)
    assert np.isnan(draws_of("unidentified", "a")).all()
    assert draws_of("unidentified", "total").mean() == pytest.approx(3, abs=0.05)
    assert (draws_of("held", "beta")[:, 2] == 0).all()


def test_a_value_with_no_sandwich_error_has_no_draws():
    with pm.Model():
        m = pm.Flat("m", shape=2)
        pm.Normal("y", m[[0, 0, 0, 0, 1]], 1, observed=[1.0, 2.0, 4.0, 5.0, 9.0])
        fit = pf.fit()
    draws = pf.to_arviz(fit, pf.covariance(fit, "sandwich")).posterior["m"].values[0]
    assert draws[:, 0].std() == pytest.approx(10**0.5 / 4, rel=0.05)
    assert np.isnan(draws[:, 1]).all()


def test_effects_are_drawn_with_their_errors():
    _, fit = case("mixed")
    np.testing.assert_allclose(draws_of("mixed", "u").std(0), fit.se["u"], rtol=0.06)


def test_pointwise_log_likelihood_matches_scipy():
    X, y = regression_data()
    tree = pf.to_arviz(case("map")[1], draws=20, log_likelihood=True)
    beta, sigma = (tree.posterior[name].values[0] for name in ("beta", "sigma"))
    assert tree.log_likelihood["y"].dims == ("chain", "draw", "row")
    expected = stats.norm.logpdf(y, beta @ X.T, sigma[:, None])
    np.testing.assert_allclose(tree.log_likelihood["y"][0], expected)


def test_a_bootstrap_keeps_its_infinite_refits_and_its_spread_at_a_kink():
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("a"), observed=[1, 1, 1, 0])
        fit = pf.fit()
    a = pf.to_arviz(fit, pf.bootstrap(fit, 200)).posterior["a"].values
    assert np.isposinf(a).mean() == pytest.approx(0.75**4, abs=0.1)
    with pm.Model():
        pm.Normal("y", pm.Laplace("m", 0, 0.5), 1, observed=[-2.0, -1.0, 1.0, 3.0])
        fit = pf.fit()
    assert fit.estimate["m"] == 0
    assert pf.to_arviz(fit, pf.bootstrap(fit, 30)).posterior["m"].std() > 0.1


@pytest.mark.parametrize("name", CASES)
def test_arviz_summarises_every_kind_of_fit_under_our_labels(name):
    _, fit = case(name)
    names = [n for n in fit.description.parameters if name != "labels" or "cost" in n]
    theirs = az.summary(pf.to_arviz(fit, draws=200), var_names=names, kind="stats")
    assert set(theirs.index) == set(pf.summary(fit, var_names=names).index)


@pytest.mark.parametrize("name", ["mle", "boundary", "infinite", "unidentified"])
def test_arviz_plots_accept_it(name):
    _, fit = case(name)
    tree = pf.to_arviz(fit, draws=200, var_names=fit.description.parameters)
    for plot in (az.plot_forest, az.plot_dist, *[az.plot_pair] * (name == "mle")):
        assert plot(tree).viz["figure"].item().axes


def test_posterior_predictive_has_the_fitted_mean_and_spread():
    X, y = regression_data()
    model, fit = case("mle")
    tree, ols = pf.to_arviz(fit, draws=1000), sm.OLS(y, X).fit()
    options = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False, "random_seed": 0}
    new = pm.sample_posterior_predictive(tree, model, **options).posterior_predictive["y"]
    np.testing.assert_allclose(new.mean(["chain", "draw"]), ols.fittedvalues, atol=0.12)
    assert float(new.var("draw").mean()) == pytest.approx(ols.ssr / 40 * 1.1, rel=0.05)


def test_odd_labels_survive():
    posterior = pf.to_arviz(case("labels")[1], draws=5).posterior
    assert list(posterior["a\N{DIVISION SLASH}b kind"].values) == ODD_LABELS
    assert posterior["l'été <i>"].sel(day="2024-02-29").shape == (1, 5, 4)


def test_a_seed_repeats_and_bad_requests_are_refused():
    _, fit = case("mle")
    first, again, other = (draws_of("mle", "sigma", random_seed=seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()
    for options, message in [
        ({"draws": 0}, "whole number"),
        ({"draws": 10**9}, "GB"),
        ({"var_names": "gamma"}, "gamma"),
        ({"using": pf.covariance(case("map")[1])}, "another fit"),
    ]:
        with pytest.raises(pf.ModelError, match=message):
            pf.to_arviz(fit, **options)
