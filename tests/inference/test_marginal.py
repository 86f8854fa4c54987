"""Marginal means, contrasts, marginal effects and type II tests, against statsmodels and SciPy."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf

RNG, N = np.random.default_rng(0), 150
DATA = pd.DataFrame(
    {
        "x": RNG.normal(5, 2, N),
        "k": RNG.integers(0, 9, N),
        "a": RNG.choice(list("pqrs"), N, p=[0.1, 0.2, 0.3, 0.4]),
        "b": RNG.choice(["no", "yes"], N),
    }
)
DATA["y"] = 0.3 * DATA["x"] + 0.8 * (DATA["a"] == "q") + RNG.normal(size=N)
DATA["d"] = (DATA["y"] > 1.5) * 1
CODES = pd.Categorical(DATA["a"]).codes


def one_way():
    with pm.Model(coords={"level": list("pqrs")}):
        means = pm.Flat("means", dims="level")
        pm.Normal("y", means[pm.Data("a", CODES)], pm.HalfFlat("sigma"), observed=DATA["y"])
        return pf.fit(reml=True)


def test_pairs_are_tukeys_and_references_are_dunnetts():
    fit, samples = one_way(), [DATA["y"][i == CODES].to_numpy() for i in range(4)]
    assert_allclose(pf.marginal_means(fit, "a")["estimate"], list(map(np.mean, samples)), 1e-7)
    ours, theirs = (
        pf.marginal_means(fit, "a", "reference"),
        stats.dunnett(*samples[1:], control=samples[0], rng=0),
    )
    assert list(ours.index) == ["q - p", "r - p", "s - p"]
    assert_allclose(ours["p"], theirs.pvalue, atol=1e-3)
    assert_allclose(ours["lower"], theirs.confidence_interval().low, atol=3e-3)
    assert_allclose(pf.anova(fit).loc["a", ["statistic", "p"]], stats.f_oneway(*samples), 1e-4)

    group, y = np.arange(60) % 6, np.random.default_rng(1).normal(size=60) + np.arange(60) % 6 / 3
    with pm.Model():
        pm.Normal("y", pm.Flat("m", shape=6)[pm.Data("g", group)], pm.HalfFlat("s"), observed=y)
        ours = pf.marginal_means(pf.fit(reml=True), "g", "pairwise", ci_prob=0.9)
    theirs, upper = stats.tukey_hsd(*y.reshape(10, 6).T), np.triu_indices(6, 1)
    assert_allclose(ours["p"], theirs.pvalue[upper], 5e-3)
    assert_allclose(ours["upper"], theirs.confidence_interval(0.9).high[upper], atol=1e-3)


def test_unbalanced_terms_have_type_two_sums_of_squares():
    theirs = sm.stats.anova_lm(smf.ols("y ~ x + a*b", DATA).fit(), typ=2).iloc[:-1]
    ours = pf.anova(pf.fit(bambi.Model("y ~ x + a*b", DATA), reml=True)).loc[theirs.index]
    assert_allclose(ours[["statistic", "df", "p"]], theirs[["F", "df", "PR(>F)"]], 1e-4)
    assert_allclose(ours["df_denominator"], N - 9, 1e-5)


def test_terms_of_a_pymc_model_are_found_from_its_containers():
    theirs = sm.stats.anova_lm(smf.ols("y ~ x*a", DATA).fit(), typ=2).iloc[:-1]
    with pm.Model():
        x, a = pm.Data("x", DATA["x"]), pm.Data("a", CODES)
        shifts, slopes = (pm.ZeroSumNormal(name, shape=4) for name in ("shifts", "slopes"))
        mu = pm.Flat("level") + shifts[a] + (pm.Flat("slope") + slopes[a]) * x
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=DATA["y"])
        ours = pf.anova(pf.fit(flat=True)).loc[theirs.index]
    assert_allclose(ours["statistic"], theirs["F"] * theirs["df"] * N / (N - 8), 1e-5)
    assert np.isinf(ours["df_denominator"]).all()


def test_slopes_and_differences_are_statsmodels_margeff():
    peer = smf.logit("d ~ b + x + k", DATA).fit(disp=False)
    theirs = peer.get_margeff(dummy=True)
    fit = pf.fit(bambi.Model("d ~ b + x + k", DATA, family="bernoulli"), flat=True)
    ours = pf.marginal_effects(fit, ["b", "x", "k"])
    assert list(ours.index) == ["b[yes - no]", "x", "k"]
    assert_allclose(ours[["estimate", "se"]].T, [theirs.margeff, theirs.margeff_se], 1e-5)

    with pm.Model(coords={"term": ["one", "b", "x"]}):
        X = pm.Data("X", peer.model.exog[:, :3], dims=(None, "term"))
        eta = X @ pm.Flat("beta", dims="term") + pm.Flat("c") * pm.Data("k", DATA["k"])
        pm.Bernoulli("d", logit_p=eta, observed=DATA["d"])
        ours = pf.marginal_effects(pf.fit(), ["X", "k"])
    theirs = peer.get_margeff()
    assert_allclose(ours[["estimate", "se"]].T, [theirs.margeff, theirs.margeff_se], 1e-5)


def test_statistics_and_constants_keep_their_fitted_values():
    weights = np.arange(N) % 3
    with pm.Model():
        x = pm.Data("x", DATA["x"])
        eta = pm.Flat("a") + pm.Flat("b") * (x - x.mean()) + pm.Flat("c") * DATA["k"].to_numpy()
        pm.Bernoulli("d", logit_p=eta, observed=DATA["d"])
        fit = pf.fit(weights=weights)
    a, b, c = (float(fit.estimate[name]) for name in "abc")
    rows = pf.marginal_means(fit, {"x": [0, 30]})
    chances = [special.expit(a + b * (at - DATA["x"].mean()) + c * DATA["k"]) for at in (0, 30)]
    assert_allclose(rows["estimate"], np.average(chances, 1, weights))
    assert (rows["lower"] > 0).all() and (rows["upper"] < 1).all()
    with pytest.raises(pf.ModelError, match=r"`k`, which is not a covariate.*pm\.Data"):
        pf.marginal_effects(fit, "k")


def test_classes_each_have_a_slope():
    theirs = smf.mnlogit("CODES ~ x", DATA.assign(CODES=CODES)).fit(disp=False).get_margeff()
    fit = pf.fit(bambi.Model("a ~ x", DATA, family="categorical"), flat=True)
    ours = pf.marginal_effects(fit, "x")
    assert list(ours.index) == [f"x [{level}]" for level in "pqrs"]
    assert_allclose(ours[["estimate", "se"]].T, [theirs.margeff[0], theirs.margeff_se[0]], 1e-4)
