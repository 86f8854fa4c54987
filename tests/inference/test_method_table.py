"""Every cell of the table in docs/methods.md: a "yes" gives a sound answer, a "no" a ModelError."""

import runpy
from functools import cache
from pathlib import Path

import dask.array as da
import numpy as np
import pymc as pm
import pytest

import pointfit as pf

DOCS = Path(__file__).parents[2] / "docs"
DECLARED = runpy.run_path(str(DOCS / "build_methods.py"))

ROWS = 48
RNG = np.random.default_rng(0)
x, GROUP = RNG.standard_normal(ROWS), np.arange(ROWS) // 4
NOISE = RNG.standard_normal(ROWS)
Y = 0.3 * x + NOISE
CLUSTERED = Y + 1.5 * RNG.standard_normal(12)[GROUP]


def normal(mu):
    pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=Y)


def weighted(mu):
    normal(mu)
    return {"weights": 1 + np.arange(ROWS) % 2}


def boundary(mu):
    pm.Normal("y", mu + pm.HalfFlat("c"), 1, observed=Y - 1)


def infinite(mu):
    y = np.where(GROUP == 0, 1, 3 * Y > 0)
    pm.Bernoulli("y", logit_p=mu + pm.Flat("c") * (GROUP == 0), observed=y)


def jeffreys(mu):
    pm.Bernoulli("y", logit_p=mu, observed=Y > 0)
    return {"jeffreys": True, "starts": 1}


def effects(mu, integrate=("u",)):
    u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=12)
    pm.Normal("y", mu + pm.Flat("c") + u[GROUP], 1, observed=CLUSTERED)
    return {"integrate": list(integrate)}


def summed(mu):
    label = pm.Bernoulli("label", pm.Uniform("p"), shape=ROWS)
    pm.Normal("y", mu + 5 * label, 1, observed=Y + 5 * (GROUP % 2))
    return {"integrate": ["label"], "starts": 1}


def joint(mu):
    lags = np.abs(np.subtract.outer(np.arange(ROWS), np.arange(ROWS)))
    pm.MvNormal("y", mu, 0.2**lags, observed=Y)


def potential(mu):
    pm.Potential("y", pm.logp(pm.Normal.dist(mu, 1), Y))


def on_dask(mu):
    pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=pm.Data("seen", Y))
    return {"data": {"x": da.from_array(x, 24), "seen": da.from_array(Y, 24)}}


FITS = {
    "MLE": (normal, "regular"),
    "MAP": (lambda mu: pm.Normal("y", mu, pm.HalfNormal("sigma", 2), observed=Y), "regular"),
    "Jeffreys": (jeffreys, "regular"),
    "Weights": (weighted, "regular"),
    "Survey": (lambda mu: {"sampling_weights": weighted(mu)["weights"]}, "regular"),
    "Boundary": (boundary, "boundary"),
    "Infinite": (infinite, "infinite"),
    "Ridge": (lambda mu: normal(mu + pm.Flat("c") + pm.Flat("d")), "unidentified"),
    "Kinks": (lambda mu: pm.Laplace("y", mu, 0.8, observed=Y), "nonsmooth"),
    "Effects": (effects, "regular"),
    "REML": (lambda mu: effects(mu, ["u", "c"]), "regular"),
    "Summed": (summed, "regular"),
    "Joint": (joint, "regular"),
    "Potential": (potential, "regular"),
    "Dask": (on_dask, "regular"),
}


@cache
def fitted(kind, restricted=False):
    """Each model has a slope `b` that is regular, whatever else is not."""
    with pm.Model():
        b = pm.Normal("b", 0, 2) if kind == "MAP" else pm.Flat("b")
        options = FITS[kind][0](b * pm.Data("x", x))
        options = options if isinstance(options, dict) else {}
        return pf.fit(**options, fixed={"b": 0.0} if restricted else None)


def is_near(found, expected):
    """The models are about right, so all the methods should tell much the same story."""
    return 0.5 < float(found) / float(expected) < 2


def uncertainty(make):
    """The error and interval of the slope agree with the fit's, wherever `using` is taken."""

    def check(kind):
        fit = fitted(kind)
        using, se = make(fit), float(fit.se["b"])
        row = pf.summary(fit, using, var_names=["b"]).iloc[0]
        assert row["lower"] < row["estimate"] < row["upper"]
        assert is_near(row["se"], se) and is_near(row["upper"] - row["lower"], 4 * se)
        doubled = pf.derive(fit, lambda b: 2 * b, using).iloc[0]
        np.testing.assert_allclose(doubled["upper"], 2 * row["upper"], 1e-3)
        assert is_near(pf.to_arviz(fit, using, 300).posterior["b"].std(), se)
        assert is_near(pf.wald_test(fit, {"b": row["estimate"] + se}, using).statistic ** 0.5, 1)

    return check


def slope_test(run):
    def check(kind):
        fit = fitted(kind)
        found = run(fitted(kind, restricted=True), fit)
        assert found.df == 1 and is_near(found.statistic**0.5, abs(fit.estimate["b"] / fit.se["b"]))

    return check


def prediction(what):
    def check(kind):
        # The first four rows are separated in the infinite fit.
        found = pf.predict(fitted(kind), {"x": x}, kind=what)[4:]
        assert len(found) == ROWS - 4 and (found["se"] > 0).all()
        assert (found["lower"] < found["estimate"]).all()
        assert (found["estimate"] < found["upper"]).all()

    return check


def marginal_effect(kind):
    fit = fitted(kind)
    assert is_near(pf.marginal_effects(fit, "x")["z"].item(), fit.estimate["b"] / fit.se["b"])


def residuals(kind):
    assert is_near(pf.residuals(fitted(kind))["y"].std(), 1)


def by_term(kind):
    fit = fitted(kind)
    assert is_near(pf.anova(fit).loc["x", "statistic"], (fit.estimate["b"] / fit.se["b"]) ** 2)


def information_test(kind):
    """White's statistic, from the two covariances that it compares."""
    fit = fitted(kind)
    result = pf.information_test(fit, 9)
    ratio = np.linalg.solve(pf.covariance(fit, "opg").matrix, pf.covariance(fit).matrix)
    units = 12 if kind == "Effects" else ROWS
    expected = units * np.sum((np.linalg.eigvals(ratio).real - 1) ** 2) / 2
    assert result.statistic == pytest.approx(expected, rel=1e-6)
    assert "9 regular refits of 9" in result.method


def compare(kind):
    fits = {"with": fitted(kind), "without": fitted(kind, restricted=True)}
    table = pf.compare(fits)
    assert table["df"]["with"] - table["df"]["without"] == 1
    gain = fits["with"].loglik - fits["without"].loglik
    assert table["weight"]["with"] / table["weight"]["without"] == pytest.approx(np.exp(gain - 1))


def leave_one_out(kind):
    row = pf.compare({"fit": fitted(kind)}, loo=True).iloc[0]
    assert is_near(row["loglik"] - row["elpd_loo"], row["df"])


def evidence(kind):
    fit = fitted(kind)
    assert fit.loglik - 10 < pf.log_evidence(fit) < fit.loglik


def posterior(kind):
    options = {"chains": 1, "tune": 60, "draws": 80, "progressbar": False}
    assert is_near(pf.compare_posterior(fitted(kind), **options).table["ratio"]["b"], 1)


METHODS = {
    "Observed information": uncertainty(pf.covariance),
    "Expected information": uncertainty(lambda fit: pf.covariance(fit, "expected", draws=20)),
    "Outer product": uncertainty(lambda fit: pf.covariance(fit, "opg")),
    "Sandwich": uncertainty(lambda fit: pf.covariance(fit, "sandwich")),
    "Cluster sandwich": uncertainty(lambda fit: pf.covariance(fit, "sandwich", GROUP)),
    "Newey-West": uncertainty(lambda fit: pf.covariance(fit, "sandwich", lags=1)),
    "Jackknife, influence": uncertainty(lambda fit: pf.covariance(fit, "jackknife")),
    "Profile": uncertainty(lambda fit: pf.profile(fit, "b")),
    "Bootstrap of cases": uncertainty(lambda fit: pf.bootstrap(fit, 20)),
    "Parametric bootstrap": uncertainty(lambda fit: pf.bootstrap(fit, 20, "parametric")),
    "Predicted mean": prediction("mean"),
    "Predicted observation": prediction("observation"),
    "Marginal means and effects": marginal_effect,
    "Residuals": residuals,
    "Tests by term": by_term,
    "Likelihood-ratio test": slope_test(pf.lr_test),
    "Wald test": slope_test(lambda small, large: pf.wald_test(large, "b")),
    "Score test": slope_test(lambda small, large: pf.score_test(small)),
    "Information-matrix test": information_test,
    "AIC and BIC": compare,
    "Leave-one-out": leave_one_out,
    "Evidence": evidence,
    "Posterior comparison": posterior,
}


def documented():
    lines = (DOCS / "methods.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    kinds = next(row[1:] for row in rows if row[0] == "Method")
    cells = (row for row in rows if len(row) == len(kinds) + 1 and row[1] in ("yes", "no"))
    return {
        (row[0], kind): cell for row in cells for kind, cell in zip(kinds, row[1:], strict=True)
    }


TABLE = documented()


def test_the_table_has_every_method_and_kind_of_fit():
    assert set(TABLE) == {(method, kind) for method in METHODS for kind in FITS}
    assert {kind: fitted(kind).status for kind in FITS} == {k: s for k, (_, s) in FITS.items()}


def test_the_page_follows_from_the_declared_needs():
    page = (DOCS / "methods.md").read_text(encoding="utf-8")
    assert DECLARED["page"]() == page, "Run `uv run python docs/build_methods.py`."


@pytest.mark.parametrize("kind", FITS)
def test_each_kind_of_fit_fails_the_needs_that_its_column_says(kind):
    with np.errstate(all="ignore"):
        unmet = {need for need in DECLARED["NEEDS"] if need(fitted(kind))}
    assert unmet == DECLARED["UNMET"][kind]


@pytest.mark.parametrize(("method", "kind"), TABLE)
def test_cell(method, kind):
    if TABLE[method, kind] == "yes":
        METHODS[method](kind)
    else:
        with pytest.raises(pf.ModelError):
            METHODS[method](kind)
