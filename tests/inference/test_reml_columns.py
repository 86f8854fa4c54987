"""REML with columns that are nearly collinear, or that separate the responses."""

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import sparse

import pointfit as pf
from pointfit.numerics.collinearity import collinear_columns

rng = np.random.default_rng(0)
GROUP = np.repeat(np.arange(20), 5)
YEAR, TIME = np.round(rng.normal(0, 3, 100)), rng.normal(0, 1e4, 100)
SIGNAL = 0.1 * YEAR + 4e-5 * TIME + rng.normal(size=20)[GROUP]
Y, PASSED = SIGNAL + rng.normal(size=100), SIGNAL + rng.logistic(size=100) > 0


def fitted(kind, year=YEAR + 2015, time=TIME + 1.7e9):
    with pm.Model():
        year, time = pm.Data("year", year), pm.Data("time", time)
        mu = pm.Flat("a") + pm.Flat("b") * year + pm.Flat("c") * year**2 + pm.Flat("d") * time
        if kind == "marginal":
            shared = pm.HalfFlat("tau") ** 2 * (GROUP[:, None] == GROUP)
            pm.MvNormal("y", mu, shared + pm.HalfFlat("sigma") ** 2 * np.eye(100), observed=Y)
        elif kind == "basis":
            mu += np.eye(20)[GROUP] @ (pm.HalfFlat("tau") * pm.Normal("z", shape=20))
        elif kind != "plain":
            mu += pm.Normal("u", 0, pm.HalfFlat("tau"), shape=20)[GROUP]
        if kind == "binary":
            pm.Bernoulli("y", logit_p=mu, observed=PASSED)
        elif kind != "marginal":
            pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=Y)
        return pf.fit(reml=True)


@pytest.mark.parametrize("kind", ["grouped", "basis", "marginal"])
def test_raw_columns_give_generalised_least_squares(kind):
    fit = fitted(kind)
    tau, sigma = float(fit.estimate["tau"]), float(fit.estimate["sigma"])
    covariance = tau**2 * (GROUP[:, None] == GROUP) + sigma**2 * np.eye(100)
    design = np.column_stack([np.ones(100), YEAR, YEAR**2, TIME / 1e4])
    gls = sm.GLS(Y, design, covariance).fit()
    assert fit.status == "regular" and fit.df == 6
    assert gls.scale == pytest.approx(1, rel=1e-4)  # as it is only at REML's variances
    for name, k, unit in (("c", 2, 1), ("d", 3, 1e4)):
        assert float(fit.estimate[name]) * unit == pytest.approx(gls.params[k], rel=1e-5)
        assert float(fit.se[name]) * unit == pytest.approx(gls.bse[k], rel=1e-4)
    draws = pf.to_arviz(fit, random_seed=0).posterior
    level = draws["a"] + draws["b"] * 2015 + draws["c"] * 2015**2 + draws["d"] * 1.7e9
    assert float(level.mean()) == pytest.approx(gls.params[0], abs=gls.bse[0] / 10)


def test_terms_in_raw_units_have_the_f_tests_of_least_squares():
    table = pf.anova(fitted("plain"))
    ols = sm.OLS(Y, np.column_stack([np.ones(100), YEAR, YEAR**2, TIME / 1e4])).fit()
    expected = [float(ols.f_test(np.eye(4)[rows]).fvalue) for rows in ([1, 2], [3])]
    assert list(table["df"]) == [2, 1]
    assert list(table["statistic"]) == pytest.approx(expected, rel=1e-4)


def test_a_binary_fit_does_not_depend_on_the_origin():
    raw, centred = fitted("binary"), fitted("binary", YEAR, TIME)
    assert raw.loglik == pytest.approx(centred.loglik, abs=1e-5)
    for name in ("c", "d", "tau"):
        assert float(raw.se[name]) == pytest.approx(float(centred.se[name]), rel=1e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_only_a_repeated_column_is_redundant(form):
    year = YEAR + 2015
    design = np.column_stack([np.ones(100), year, YEAR, year**2, 0 * year, TIME])
    found = collinear_columns(form(design))
    assert list(found.columns[found.is_redundant]) == [2, 4]
    residual = sm.OLS(YEAR**2, sm.add_constant(YEAR)).fit().resid
    assert design @ found.steps[:, list(found.columns).index(3)] == pytest.approx(
        residual, abs=1e-6
    )


@pytest.mark.parametrize("is_reference", [False, True])
def test_separation_is_refused(is_reference):
    rare = np.arange(100) % 11 == 0
    with pm.Model():
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=20)
        log_rate = pm.Flat("a") + pm.Flat("b") * (rare ^ is_reference) + u[GROUP]
        pm.Poisson("y", pm.math.exp(log_rate), observed=np.round(np.exp(SIGNAL)) * ~rare)
        with pytest.raises(pf.FitError, match=r"b \(separation\)"):
            pf.fit(reml=True)
