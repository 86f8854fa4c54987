"""REML's choice of variables, its t and F tests, and its effective degrees of freedom."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import pointfit as pf

RNG = np.random.default_rng(3)
GROUPS, EACH = 6, 5
GROUP = np.repeat(np.arange(GROUPS), EACH)
x = RNG.normal(size=len(GROUP))
Y = 2 + x + 1.5 * RNG.normal(size=GROUPS)[GROUP] + RNG.normal(size=len(GROUP))


def regression():
    with pm.Model() as model:
        mu = pm.Normal("a", 0, 0.1) + pm.Normal("b", 0, 0.1) * pm.Data("x", x)
        pm.Normal("y", mu, pm.math.exp(pm.Flat("log_sigma")), observed=Y)
    return model


def one_way(form):
    with pm.Model() as model:
        mean, tau = pm.Flat("mean"), pm.math.exp(pm.Flat("log_tau"))
        if form == "centred":
            level = pm.Normal("level", mean, tau, shape=GROUPS)
        else:
            level = pm.Deterministic("level", mean + tau * pm.Normal("z", shape=GROUPS))
        pm.Normal("y", level[GROUP], pm.HalfNormal("sigma"), observed=Y)
    return model


def test_a_plain_regression_is_least_squares():
    fit, ols = pf.fit(regression(), reml=True), sm.OLS(Y, sm.add_constant(x)).fit()
    rows = pf.summary(fit, ci_prob=0.9).loc[["a", "b"], ["estimate", "se", "lower", "upper", "p"]]
    assert_allclose(rows, np.c_[ols.params, ols.bse, ols.conf_int(0.1), ols.pvalues], 1e-5)
    assert fit.description.coefficients == ("a", "b") and fit.df == 3
    assert_allclose(pf.covariance(fit).matrix.iloc[:2, :2], ols.cov_params(), 1e-6)
    ours, theirs = pf.wald_test(fit, {"a": 1.0, "b": 1.0}), ols.f_test("const = 1, x1 = 1")
    assert_allclose(
        [ours.statistic, ours.df_denominator, ours.pvalue], [theirs.fvalue, 28, theirs.pvalue], 1e-4
    )
    band = ols.get_prediction([[1, 2.0]]).conf_int()
    assert_allclose(pf.predict(fit, {"x": [2.0]})[["lower", "upper"]], band, 1e-5)


def test_balanced_groups_give_the_t_test_of_their_means_in_either_form():
    means = Y.reshape(GROUPS, EACH).mean(1)
    within = Y.reshape(GROUPS, EACH).var(1, ddof=1).mean()
    shrinkage = 1 - within / EACH / means.var(ddof=1)
    tables = []
    for form in ("centred", "non-centred"):
        fit = pf.fit(one_way(form), reml=True)
        tables.append(pf.summary(fit, var_names=["mean", "level"]))
        row = tables[-1].loc["mean"]
        assert_allclose(row[["se", "df"]], [means.std(ddof=1) / GROUPS**0.5, GROUPS - 1], 1e-4)
        assert_allclose([fit.edf["mean"], fit.edf.sum()], [1, 1 + (GROUPS - 1) * shrinkage], 1e-5)
        assert "REML" in str(fit) and "level[0]" not in str(fit)
    assert_allclose(*tables, 1e-3)


def test_auto_finds_the_effects_and_gives_maximum_likelihood():
    fit = pf.fit(one_way("non-centred"), flat=True, integrate="auto")
    peer = smf.mixedlm("Y ~ 1", pd.DataFrame({"Y": Y}), groups=GROUP).fit(reml=False)
    assert fit.description.integrated == ("z",) and "df" not in pf.summary(fit)
    assert fit.loglik == pytest.approx(peer.llf, abs=1e-5)
    assert pf.fit(regression(), integrate="auto").description.integrated == ()


def test_parameters_of_the_mean_that_are_not_integrated_pass_on_their_error():
    t = np.linspace(0, 3, 200)
    y = 5 * (1 - np.exp(-t)) + 0.1 * np.random.default_rng(0).normal(size=200)
    with pm.Model():
        curve = pm.Flat("top") * (1 - pm.math.exp(-pm.Flat("rate", initval=0.8) * t))
        pm.Normal("y", curve, pm.HalfFlat("sigma"), observed=y)
        reml, plain = pf.fit(reml=True), pf.fit()
    assert reml.description.coefficients == ("top",)
    assert float(reml.se["top"]) == pytest.approx(float(plain.se["top"]), rel=0.01)


def test_coefficients_are_found_behind_a_link_but_not_in_a_dispersion():
    rng = np.random.default_rng(1)
    age = rng.uniform(200, 800, 100)
    with pm.Model():
        mu = pm.math.exp(pm.Flat("a") + pm.Flat("b") * age)
        shape = pm.math.exp(pm.Flat("log_shape"))
        pm.Gamma("y", shape, shape / mu, observed=rng.gamma(4, np.exp(age / 300) / 4))
        assert pf.fit(reml=True).description.coefficients == ("a", "b")


def test_degrees_of_freedom_survive_files_and_pickles(tmp_path):
    fit = pf.fit(model := one_way("non-centred"), reml=True)
    pf.save(fit, tmp_path / "fit.nc", draws=5)
    kept = [pf.load(tmp_path / "fit.nc", own) for own in (None, model)]
    for other in (*kept, pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(pf.summary(other), pf.summary(fit))
        assert str(other) == str(fit) and other.edf.equals(fit.edf)
    assert pf.derive(kept[1], lambda mean: 2 * mean)["df"].item() == pytest.approx(5, abs=1e-3)


def test_refusals_say_why():
    fit = pf.fit(one_way("centred"), reml=True)
    with pytest.raises(pf.ModelError, match="under REML the coefficients link all the rows"):
        pf.covariance(fit, "sandwich")
    with pm.Model(), pytest.raises(pf.ModelError, match="none that are free and unbounded"):
        pm.Normal("y", 0, pm.HalfFlat("sigma"), observed=Y)
        pf.fit(reml=True)
    with pm.Model(), pytest.raises(pf.ModelError, match="REML integrates out all of `b`"):
        pm.Normal("y", sm.add_constant(x) @ pm.Flat("b", shape=2), 1, observed=Y)
        pf.fit(reml=True, fixed={"b[1]": 0})


def test_a_new_observation_has_the_t_interval_of_least_squares():
    with pm.Model():
        mu = pm.Flat("a") + pm.Flat("b") * pm.Data("x", x[:5])
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=Y[:5])
        found = pf.predict(pf.fit(reml=True), {"x": [0.0, 6.0]}, kind="observation")
    peer = sm.OLS(Y[:5], sm.add_constant(x[:5])).fit().get_prediction([[1, 0.0], [1, 6.0]])
    assert_allclose(found["upper"] - found["lower"], np.diff(peer.conf_int(obs=True))[:, 0], 0.01)


def far_apart(reml):
    """Groups in no order, whose means the data fix far better than their scale."""
    group = np.array([4, 2, 5, 0, 3, 1])[GROUP]
    y = 30 * np.array([-1.2, 0.3, 2.0, -0.4, 0.9, -1.7])[group] + x
    with pm.Model(coords={"site": list("abcdef")}):
        level = pm.Flat("mean") + pm.HalfFlat("tau") * pm.Normal("z", dims="site")
        mu = pm.Deterministic("level", level, dims="site")[pm.Data("group", group)]
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=y)
        return pf.fit(reml=reml, integrate="auto"), pd.Series(y).groupby(group)


@pytest.mark.parametrize("reml", [False, True])
def test_draws_of_a_known_group_do_not_take_on_the_error_of_its_scale(reml):
    fit, groups = far_apart(reml)
    within = groups.var().mean()
    levels = pf.to_arviz(fit, draws=1000).posterior["level"]
    assert_allclose(levels.std(("chain", "draw")), np.sqrt(within / EACH), 0.12)
    found = pf.predict(fit, {"group": [2]}, kind="observation")
    assert_allclose(found["se"], np.sqrt(within * (1 + 1 / EACH)), 0.05)


def test_a_new_group_has_the_t_interval_of_the_group_means():
    fit, groups = far_apart(True)
    found = pf.predict(fit, {"group": [0]}, kind="observation", new_groups=["z"])
    half = stats.t.ppf(0.975, GROUPS - 1) * groups.mean().std() * np.sqrt(1 + 1 / GROUPS)
    assert_allclose(found["upper"] - found["estimate"], half, 0.06)


def test_influence_names_each_group_by_its_own_label():
    fit, groups = far_apart(True)
    pulls = (groups.mean() - groups.mean().mean()) / (GROUPS - 1)
    assert_allclose(pf.influence(fit).loc[list("abcdef"), "mean"], pulls, 1e-4)


def test_a_scale_near_zero_is_drawn_within_its_profile_interval():
    within = (x.reshape(GROUPS, EACH) - x.reshape(GROUPS, EACH).mean(1)[:, None]).ravel()
    means = stats.zscore(np.arange(GROUPS)) * np.sqrt(1.02 * within.var() / (EACH - 1))
    with pm.Model():
        level = pm.Flat("mean") + pm.HalfFlat("tau") * pm.Normal("z", shape=GROUPS)
        pm.Normal("y", level[GROUP], pm.HalfFlat("sigma"), observed=within + means[GROUP])
        fit = pf.fit(integrate="auto")
    assert fit.se["tau"] > 10 * fit.estimate["tau"]
    upper = pf.to_arviz(fit).posterior["tau"].quantile(0.975)
    assert_allclose(upper, pf.profile(fit, "tau").table["upper"], 0.1)
    found = pf.predict(fit, kind="observation", new_groups=["z"])
    assert_allclose(found["se"], within.std() * np.sqrt(EACH / (EACH - 1)), 0.15)
