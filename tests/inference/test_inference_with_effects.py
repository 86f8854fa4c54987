"""Inference on a balanced one-way layout, whose marginal likelihood has a closed form."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pointfit as pf


def marginal(y, mu, tau, sigma):
    return stats.multivariate_normal.logpdf(
        y.reshape(12, 5) - mu, cov=tau**2 + sigma**2 * np.eye(5)
    )


def estimates(fit):
    return [float(fit.estimate[name]) for name in ("mu", "tau", "sigma")]


def test_profile(grouped):
    y, fit = grouped.y, grouped.fit
    for tau in pf.profile(fit, "tau").table.iloc[0][["lower", "upper"]]:
        best = optimize.minimize_scalar(
            lambda sigma, tau=tau: -marginal(y, y.mean(), tau, sigma).sum(), bounds=(0.1, 5)
        )
        assert_allclose(fit.loglik + best.fun, stats.chi2.ppf(0.95, 1) / 2, 1e-3)
    with pytest.raises(pf.ModelError, match="integrated effects"):
        pf.profile(fit, "u[0]")


def test_a_variance_of_zero_is_tested_by_the_mixture(grouped):
    y = grouped.y - 0.6 * grouped.y.reshape(12, 5).mean(1)[grouped.group]
    large = pf.fit(grouped.model, integrate=["u"], data={"y": y})
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
        pooled = pf.fit()
    held = pf.fit(grouped.model, integrate=["u"], data={"y": y}, fixed={"tau": 0.0})
    pooled_loglik = stats.norm.logpdf(y, y.mean(), y.std()).sum()
    statistic = 2 * (marginal(y, *estimates(large)).sum() - pooled_loglik)
    for small in (pooled, held):
        assert_allclose(pf.lr_test(small, large).pvalue, stats.chi2.sf(statistic, 1) / 2, 1e-4)
    assert list(pf.compare({"pooled": pooled, "mixed": large}).sort_index()["df"]) == [3, 2]


def test_the_three_tests_of_the_mean(grouped):
    means, fit = grouped.y.reshape(12, 5).mean(1), grouped.fit
    ratio, null = (means.mean() - 2.5) ** 2 / means.var(), {"mu": 2.5}
    small = pf.fit(grouped.model, integrate=["u"], fixed=null)
    assert_allclose(pf.wald_test(fit, null).statistic, 12 * ratio, 1e-5)
    assert_allclose(pf.lr_test(small, fit).statistic, 12 * np.log1p(ratio), 1e-5)
    assert_allclose(pf.score_test(small).statistic, 12 * ratio / (1 - ratio), 1e-4)


def test_the_sandwich_is_by_group(grouped):
    means = grouped.y.reshape(12, 5).mean(1)
    assert_allclose(pf.covariance(grouped.fit, "sandwich").se["mu"], means.std() / 12**0.5, 1e-5)
    pairs = (means - means.mean()).reshape(6, 2).sum(1)
    found = pf.covariance(grouped.fit, "sandwich", cluster=grouped.group // 2)
    assert_allclose(found.se["mu"], np.linalg.norm(pairs) / 12, 1e-5)
    with pytest.raises(pf.ModelError, match="whole groups"):
        pf.covariance(grouped.fit, "sandwich", cluster=np.arange(60) % 10)


def test_the_parametric_bootstrap_draws_new_effects(grouped):
    found = pf.bootstrap(grouped.fit, 100, "parametric")
    assert_allclose(found.se["mu"], grouped.y.reshape(12, 5).mean(1).std() / 12**0.5, 0.2)


def test_predictions_for_known_and_new_groups(grouped):
    fit, data = grouped.fit, {"group": [3, 7]}
    mu, tau, sigma = estimates(fit)
    shrink = tau**2 / (tau**2 + sigma**2 / 5)
    known = pf.predict(fit, data)
    assert_allclose(
        known["estimate"], mu + shrink * (grouped.y.reshape(12, 5).mean(1) - mu)[[3, 7]]
    )
    assert_allclose(known["se"], sigma * np.sqrt(shrink / 5), 0.1)
    new = pf.predict(fit, data, new_groups=["u"])
    assert_allclose(new[["estimate", "se"]], [[mu, float(fit.se["mu"])]] * 2)
    drawn = pf.predict(fit, data, kind="observation", new_groups=["u"])
    assert_allclose(drawn["se"], np.sqrt(tau**2 + sigma**2 + float(fit.se["mu"]) ** 2), 0.06)
    for unseen in (12, -1):
        with pytest.raises(pf.ModelError, match="new_groups"):
            pf.predict(fit, {"group": [unseen]})


def test_a_bootstrap_keeps_the_effects_own_errors(grouped):
    fit, data = grouped.fit, {"group": [3]}
    own = pf.predict(fit, data)
    found = pf.predict(fit, data, using=pf.bootstrap(fit, 150, "parametric"))
    assert_allclose(found["se"], own["se"], 0.25)
    assert_allclose(found[["lower", "upper"]], own[["lower", "upper"]], atol=own["se"].iloc[0])


def test_compare_posterior_samples_the_effects_too(grouped):
    found = pf.compare_posterior(grouped.fit, chains=2, tune=200, draws=400, progressbar=False)
    assert found.idata.posterior["u"].shape == (2, 400, 12)
    assert abs(found.table.loc["mu", "shift"]) < 0.3
    assert found.table.loc["tau", "shift"] < -0.3


def test_reml_fits_compare_only_with_the_same_fixed_effects(grouped):
    def reml(x, **options):
        with pm.Model():
            u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=12)
            mean = pm.Flat("mu") + pm.Flat("b") * stats.zscore(x) + u[grouped.group]
            pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=grouped.y)
            return pf.fit(integrate=["u", "mu", "b"], **options)

    x = np.arange(60.0) % 7
    assert pf.lr_test(reml(x, fixed={"sigma": 1.0}), reml(x)).df == 1
    with pytest.raises(pf.ModelError, match="same fixed effects"):
        pf.compare({"linear": reml(x), "squared": reml(x**2)})


def test_a_slope_that_may_not_vary_has_any_correlation():
    rng, group = np.random.default_rng(2), np.arange(200) // 10
    x = rng.standard_normal(200)
    y = x + rng.normal(size=20)[group] + rng.normal(0, 0.1, 20)[group] * x + rng.normal(size=200)

    def fit(effects):
        with pm.Model():
            mean = effects() + pm.Flat("a") + pm.Flat("b") * x
            pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
            return pf.fit(integrate=["z"], flat=True)

    def slopes():
        root, *_ = pm.LKJCholeskyCov("L", n=2, eta=1, sd_dist=pm.Exponential.dist(1))
        u = pm.Normal("z", shape=(20, 2)) @ root.T
        return u[group, 0] + u[group, 1] * x

    small, large = fit(lambda: pm.Normal("z", 0, pm.HalfFlat("tau"), shape=20)[group]), fit(slopes)
    test = pf.lr_test(small, large)
    assert_allclose(test.pvalue, stats.chi2.sf(test.statistic, [1, 2]).mean())
    # With no slopes the likelihood is inside the region, and there the correlation is free.
    assert test.statistic < stats.chi2.ppf(0.95, 1)
    table = pf.profile(large, ["L_stds[1]", "L_corr[0, 1]"]).table
    assert_allclose([*table["lower"], table["upper"].iloc[1]], [0, -1, 1], atol=1e-4)


def test_evidence_integrates_the_effects_too(grouped):
    y = grouped.y[:6]
    with pm.Model():
        pm.Normal("y", pm.Normal("u", pm.Normal("mu"), 1, shape=6), 1, observed=y)
        found = pf.log_evidence(pf.fit(integrate=["u"]))
    assert_allclose(found, stats.multivariate_normal.logpdf(y, cov=2 * np.eye(6) + 1))
