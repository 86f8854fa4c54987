"""REML's coefficients: outside Gaussian models, when aliased, left out in turn, and tested."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special
from statsmodels.tools.numdiff import approx_hess

import pointfit as pf

rng = np.random.default_rng(0)
GROUP, X = np.repeat(np.arange(80), 4), np.c_[np.ones(320), rng.normal(size=320)]
BINARY = rng.binomial(1, special.expit(X @ [1, 1.2] + rng.normal(0, 1.8, 80)[GROUP]))
CELLS = pd.DataFrame({"a": list("pqr") * 12, "b": list("uuuvvvwww") * 4, "x": X[:36, 1]})
CELLS["y"] = CELLS["x"] + (CELLS["a"] == "q") + rng.normal(size=36)


def test_binary_coefficients_maximise_the_marginal_likelihood(tmp_path):
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=80)
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", shape=2) + u[GROUP], observed=BINARY)
    fit, joint = pf.fit(model, reml=True), pf.fit(model, reml=True, quadrature=1)
    nodes, weights = special.roots_hermitenorm(60)

    def deviance(b):
        logits = (X @ b)[:, None] + float(fit.estimate["tau"]) * nodes
        chances = special.expit((2 * BINARY[:, None] - 1) * logits)
        return -np.log(chances.reshape(80, 4, -1).prod(1) @ weights).sum()

    exact = optimize.minimize(deviance, [0, 0]).x
    given_tau = np.sqrt(np.linalg.inv(approx_hess(exact, deviance)).diagonal())
    assert (np.abs(fit.estimate["b"] - exact) < 0.1 * given_tau).all()
    assert (np.abs(joint.estimate["b"] - exact) > 0.5 * given_tau).all()
    assert_allclose(fit.se["b"] / given_tau, 1.1, atol=0.12)  # tau's own error adds a little
    draws = pf.to_arviz(fit, draws=2000).posterior["b"]
    assert_allclose(draws.mean(["chain", "draw"]), fit.estimate["b"], atol=0.03)
    assert_allclose(draws.std(["chain", "draw"]), fit.se["b"], 0.06)
    pf.save(fit, tmp_path / "fit.nc")
    assert_allclose(pf.derive(pf.load(tmp_path / "fit.nc", model), "b")["se"], fit.se["b"], 1e-3)


def test_a_repeated_column_changes_nothing_in_a_binary_model():
    fits = []
    for design in (X, np.c_[X, 0.3 * X[:, 1]]):
        with pm.Model():
            logit = design @ pm.Flat("b", shape=design.shape[1])
            u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=80)
            pm.Bernoulli("y", logit_p=logit + u[GROUP], observed=BINARY)
            fits.append(pf.fit(reml=True))
    found = pf.derive(fits[1], lambda b: b[1] + 0.3 * b[2])[["estimate", "se"]]
    assert_allclose(found, [[fits[0].estimate["b"][1], fits[0].se["b"][1]]], 1e-3)
    assert np.isnan(fits[1].se["b"][1:]).all()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_repeated_column_leaves_what_least_squares_determines(unit):
    x, y = CELLS["x"].to_numpy(), unit * CELLS["y"].to_numpy()
    with pm.Model():
        pm.Normal("y", np.c_[x**0, x, 3 * x] @ pm.Flat("b", shape=3), pm.HalfFlat("s"), observed=y)
        fit, ols = pf.fit(reml=True), sm.OLS(y, sm.add_constant(x)).fit()
    assert fit.status == "unidentified" and fit.findings[0].parameters == ("b[1]", "b[2]")
    assert np.isnan(fit.se["b"][1:]).all() and fit.df == 3
    found = pf.derive(fit, lambda b: b @ np.array([[1, 0], [0, 1], [0, 3]]))
    assert_allclose(found[["estimate", "se"]].T, [ols.params, ols.bse], 1e-5)
    assert_allclose(found["df"], 34, 1e-4)


@pytest.mark.parametrize("empty", ["pu", "qv"])
def test_an_empty_cell_costs_the_interaction_one_degree_of_freedom(empty):
    frame = CELLS[CELLS["a"] + CELLS["b"] != empty]
    fit = pf.fit(bambi.Model("y ~ a*b", frame), reml=True)
    only_b, additive, cells = (smf.ols(f"y ~ {s}", frame).fit() for s in ("b", "a+b", "C(a+b)"))
    squares = [(only_b.ssr - additive.ssr) / 2, (additive.ssr - cells.ssr) / 3]
    table = pf.anova(fit).loc[["a", "a:b"]]
    assert_allclose(table["statistic"], squares / cells.scale, 1e-5)
    assert list(table["df"]) == [2, 3]
    for kind in ("mean", "observation"):
        found = pf.predict(fit, {"a": [empty[0], "r"], "b": [empty[1], "w"]}, kind=kind)
        assert list(found["se"].isna()) == [True, False]


def test_influence_is_least_squares_dfbeta():
    found = pf.influence(pf.fit(bambi.Model("y ~ x + I(x**2)", CELLS), reml=True))
    theirs = smf.ols("y ~ x + I(x**2)", CELLS).fit().get_influence()
    sigma = np.sqrt(theirs.results.scale) - np.sqrt(theirs.sigma2_not_obsi)
    exact = np.c_[theirs.dfbeta, sigma]
    assert (np.abs(found - exact).max() < 0.005 * np.abs(exact).max(0)).all()


def test_a_wald_test_of_two_fits_is_the_f_test():
    small, large, other = (
        pf.fit(bambi.Model(f"y ~ {terms}", CELLS), reml=True) for terms in ("x", "x + a", "b")
    )
    theirs = smf.ols("y ~ x + a", CELLS).fit().compare_f_test(smf.ols("y ~ x", CELLS).fit())
    test = pf.wald_test(small, large)
    assert_allclose([test.statistic, test.pvalue, test.df], theirs, 1e-4)
    with pytest.raises(pf.ModelError, match="not the second with some values fixed"):
        pf.wald_test(other, large)
