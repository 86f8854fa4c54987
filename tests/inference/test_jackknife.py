"""The jackknife, influence and sampling weights, against statsmodels and refits by hand."""

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import pointfit as pf


def design(n, seed=0):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(n), rng.lognormal(size=n), rng.normal(size=n)]
    return X, X @ [1, 0.5, -1] + rng.normal(size=n) * (1 + np.abs(X[:, 2])), rng


def linear(X, y, **options):
    with pm.Model():
        pm.Normal("y", X @ pm.Flat("b", shape=X.shape[1]), pm.HalfFlat("sigma"), observed=y)
        return pf.fit(**options)


def logistic(X, y, **options):
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", shape=X.shape[1]), observed=y)
        return pf.fit(**options)


@pytest.mark.parametrize(("n", "reml"), [(40, False), (1200, False), (20_000, False), (40, True)])
def test_rows_of_a_regression_give_hc3_and_dfbeta(n, reml):
    """All are refitted; most take a Newton step with their own curvature; most take a plain one."""
    X, y, _ = design(n)
    fit, ols = linear(X, y, reml=reml), sm.OLS(y, X).fit()
    rows = pf.summary(fit, pf.covariance(fit, "jackknife"), var_names="b")
    tolerance = 1e-6 if n == 40 and not reml else 2e-3
    assert_allclose(rows["se"], ols.HC3_se * np.sqrt((n - 1) / n), tolerance)
    assert_allclose(rows["upper"] - rows["estimate"], stats.t.ppf(0.975, n - 1) * rows["se"])
    leverage = np.einsum("ij,ji->i", X, pulls := np.linalg.pinv(X))
    dfbeta = pulls.T * (ols.resid / (1 - leverage))[:, None]
    assert_allclose(
        pf.influence(fit).iloc[:, :3], dfbeta, atol=5 * tolerance * np.abs(dfbeta).max()
    )


def test_influence_is_statsmodels_dfbeta():
    X, y, _ = design(30)
    theirs = sm.OLS(y, X).fit().get_influence()
    found = pf.influence(linear(X, y))
    assert_allclose(found.iloc[:, :3], theirs.results.params - theirs.params_not_obsi, atol=1e-7)
    sigma = np.sqrt(theirs.sigma2_not_obsi * (29 - 3) / 29)
    assert_allclose(found["sigma"], np.sqrt(theirs.results.ssr / 30) - sigma, atol=1e-7)


@pytest.mark.parametrize("weighted", [False, True])
def test_clusters_are_left_out_whole(weighted):
    X, y, rng = design(300)
    y, cluster = (y > 1.5) * 1, rng.choice(list("abcdefg"), 300, p=np.arange(1, 8) / 28)
    w = rng.uniform(1, 50, 300) if weighted else np.ones(300)
    fit = logistic(X, y, sampling_weights=w if weighted else None)

    def estimate(rows):
        return sm.GLM(y[rows], X[rows], sm.families.Binomial(), var_weights=w[rows]).fit().params

    pulls = {c: estimate(cluster != "") - estimate(cluster != c) for c in "abcdefg"}
    assert_allclose(pf.influence(fit, cluster).loc[list(pulls)], list(pulls.values()), atol=1e-6)
    using = pf.covariance(fit, "jackknife", cluster)
    assert_allclose(using.se["b"], np.sqrt(np.square(list(pulls.values())).sum(0) * 6 / 7), 1e-5)
    assert pf.wald_test(fit, ["b[1]", "b[2]"], using).df_denominator == 6


def test_frequency_weights_are_repeated_rows():
    X, y, rng = design(25)
    w = rng.integers(0, 4, 25)
    weighted, repeated = linear(X, y, weights=w), linear(X.repeat(w, 0), y.repeat(w))
    tables = [pf.summary(fit, pf.covariance(fit, "jackknife")) for fit in (weighted, repeated)]
    assert_allclose(*tables, 1e-5)


@pytest.mark.parametrize("reml", [False, True])
def test_the_groups_of_a_mixed_model_are_its_units(reml):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(7), 4)
    y = 3 * rng.normal(size=7)[group] + rng.normal(size=28)
    with pm.Model():
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=7)
        pm.Normal("y", pm.Flat("mean") + u[group], pm.HalfFlat("sigma"), observed=y)
        fit = pf.fit(integrate="auto", reml=reml)
    row = pf.summary(fit, pf.covariance(fit, "jackknife")).loc["mean"]
    assert_allclose(row[["se", "df"]], [stats.sem(y.reshape(7, 4).mean(1)), 6], 1e-4)


def test_a_value_that_rests_on_one_cluster_has_no_error():
    X, y, _ = design(60)
    cluster = np.arange(60) // 10
    fit = linear(np.c_[X, cluster == 0], y)
    using = pf.covariance(fit, "jackknife", cluster)
    assert list(np.isnan(using.se["b"])) == [False, False, False, True]
    assert using.findings[0].parameters == ("b[3]",)


def test_sampling_weights_give_the_sandwich_on_any_scale(tmp_path):
    X, y, rng = design(200)
    w, cluster = rng.uniform(1, 90, 200), np.arange(200) // 5
    fit, wls = linear(X, y, sampling_weights=w), sm.WLS(y, X, w)
    assert_allclose(fit.se["b"], wls.fit(cov_type="HC0").bse, 1e-6)
    assert_allclose(pf.summary(linear(X, y, sampling_weights=list(w / 1e4))), pf.summary(fit), 1e-6)
    options = {"groups": cluster, "use_correction": False}
    clustered = wls.fit(cov_type="cluster", cov_kwds=options).bse
    assert_allclose(pf.covariance(fit, "sandwich", cluster).se["b"], clustered, 1e-6)
    assert_allclose(pf.bootstrap(fit, 400, random_seed=0).se["b"], fit.se["b"], 0.2)
    assert np.isnan(fit.aic) and not fit.findings
    for refused in (
        pf.profile,
        lambda fit: pf.compare({"a": fit}),
        lambda fit: pf.lr_test(fit, fit),
    ):
        with pytest.raises(pf.ModelError, match="sampling weights"):
            refused(fit)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Flat("b", shape=3), pm.HalfFlat("sigma"), observed=y)
    pf.save(fit, tmp_path / "fit.nc", draws=5)
    loaded = pf.load(tmp_path / "fit.nc", model)
    assert_allclose(pf.covariance(loaded).se["b"], fit.se["b"], 1e-6)


def test_fractional_frequencies_point_to_sampling_weights():
    X, y, rng = design(50)
    (finding,) = linear(X, y, weights=rng.uniform(1, 9, 50)).findings
    assert finding.kind == "weights" and "sampling_weights" in finding.remedy
    with pytest.raises(pf.ModelError, match=r"`sampling_weights` must be finite.*row 0"):
        linear(X, y, sampling_weights=np.arange(50.0) - 1)
