"""REML's choice of variables, its t and F tests, and its effective degrees of freedom."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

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
    with pm.Model(), pytest.raises(pf.ModelError, match=r"\(b\[1\], b\[2\]\) are aliased"):
        pm.Normal("y", np.c_[x**0, x, 3 * x] @ pm.Flat("b", shape=3), pm.HalfFlat("s"), observed=Y)
        pf.fit(reml=True)
    with pm.Model(), pytest.raises(pf.ModelError, match="REML integrates out all of `b`"):
        pm.Normal("y", sm.add_constant(x) @ pm.Flat("b", shape=2), 1, observed=Y)
        pf.fit(reml=True, fixed={"b[1]": 0})
