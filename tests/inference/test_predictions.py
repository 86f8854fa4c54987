import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf

NEW = np.array([[1, 30, 0.5], [1, 65, -1.0]])
RNG = np.random.default_rng(0)
x = RNG.uniform(-1, 1, 80)
GRID = np.array([-0.5, 0.0, 2.0])
INTERVAL = ["estimate", "lower", "upper"]


def values(fit, *names):
    return [fit.estimate[name].values for name in names]


@pytest.mark.parametrize(
    ("case", "family"), [("logistic", sm.families.Binomial()), ("poisson", sm.families.Poisson())]
)
@pytest.mark.parametrize(("kind", "cov_type"), [("observed", "nonrobust"), ("sandwich", "HC0")])
def test_means_agree_with_statsmodels(request, case, family, kind, cov_type):
    case = request.getfixturevalue(case)
    reference = sm.GLM(case.y, case.X, family).fit(cov_type=cov_type, tol=1e-12).get_prediction(NEW)
    found = pf.predict(case.fit, {"X": NEW}, using=pf.covariance(case.fit, kind))
    assert_allclose(found[["estimate", "se", "lower", "upper"]], reference.summary_frame(), 1e-5)


def test_a_new_observation_agrees_with_statsmodels(linear):
    reference = sm.OLS(linear.y, linear.X).fit().get_prediction(NEW).summary_frame()
    found = pf.predict(linear.fit, {"X": NEW}, kind="observation")
    assert_allclose(found["estimate"], reference["mean"])
    # The fit's sigma has divisor n, which narrows the interval by 1%.
    assert_allclose(found[["lower", "upper"]], reference.iloc[:, -2:], atol=0.05)


def test_a_profile_and_a_bootstrap_give_intervals_for_new_rows(logistic):
    fit, X = logistic.fit, logistic.X
    row = pf.predict(fit, {"X": NEW}, using=pf.profile(fit)).iloc[0]
    for end in row[["lower", "upper"]]:
        offset = np.full(len(X), special.logit(end))
        held = sm.GLM(logistic.y, (X - NEW[0])[:, 1:], sm.families.Binomial(), offset=offset).fit()
        assert_allclose(2 * (fit.loglik - held.llf), stats.chi2.ppf(0.95, 1), 1e-3)
    resampled = pf.bootstrap(fit, 399)
    draws = np.sort(special.expit(resampled.draws["beta"].values @ NEW.T), axis=0)
    found = pf.predict(fit, {"X": NEW}, using=resampled)
    assert_allclose(found[["lower", "upper"]].T, draws[[9, -10]])


def test_derive_is_the_delta_method(logistic):
    reference = sm.Logit(logistic.y, logistic.X).fit(disp=0)
    a, b, _ = reference.params
    slopes = np.array([-1 / b, a / b**2, 0])
    found = pf.derive(logistic.fit, {"half": lambda beta: -beta[0] / beta[1]}).loc["half"]
    assert_allclose(found[:2], [-a / b, np.sqrt(slopes @ reference.cov_params() @ slopes)], 1e-6)
    odds = pf.derive(logistic.fit, pm.math.exp(logistic.model["beta"]))
    assert_allclose(odds[["lower", "upper"]], np.exp(reference.conf_int()), 1e-5)


@pytest.mark.parametrize("style", ["dims", "shape", "constant", "container", "deterministic"])
def test_ways_to_declare_the_rows(style):
    y = np.random.default_rng(0).poisson(np.exp(1 + x))
    dims = "row" if style in ("dims", "deterministic") else None
    with pm.Model(coords={"row": [f"r{i}" for i in range(80)]}):
        own = pm.Data("x", x, dims=dims)
        rate = pm.math.exp(pm.Flat("a") + pm.Flat("b") * own)
        rate = pm.Deterministic("rate", rate, dims=dims) if style == "deterministic" else rate
        observed = pm.Data("counts", y) if style == "container" else y
        shape = own.shape if style == "shape" else None
        pm.Poisson("y", rate, observed=observed, dims=dims, shape=shape)
        fit = pf.fit()
    a, b = values(fit, "a", "b")
    for new in (GRID, GRID[:1], x[::-1]):
        found = pf.predict(fit, pd.DataFrame({"x": new, "note": "unused"}))
        assert_allclose(found["estimate"], np.exp(a + b * new))
    found = pf.predict(fit, {"x": GRID}, kind="observation")
    expected = stats.poisson.ppf([[0.025], [0.975]], np.exp(a + b * GRID[:2]))
    assert_allclose(found[["lower", "upper"]][:2].T, expected, atol=1)
    assert pf.predict(fit).index[0] == ("y[r0]" if dims else "y[0]")
    if style == "deterministic":
        assert_allclose(pf.predict(fit, {"x": GRID}, "rate")["estimate"], np.exp(a + b * GRID))


def test_a_data_frame_is_matched_by_its_columns():
    frame = pd.DataFrame({"one": 1.0, "x": x})
    with pm.Model(coords={"term": list(frame)}):
        mu = pm.Data("X", frame, dims=("row", "term")) @ pm.Flat("beta", dims="term")
        pm.Normal("y", mu, 1, observed=1 + 2 * x, dims="row")
        fit = pf.fit()
    assert_allclose(pf.predict(fit, {"X": frame[["x", "one"]][:3]})["estimate"], 1 + 2 * x[:3])


def test_binomial_with_its_own_n():
    n = RNG.integers(1, 30, 80)
    with pm.Model():
        eta = pm.Flat("b") * pm.Data("x", x)
        pm.Binomial("y", pm.Data("n", n), logit_p=eta, observed=RNG.binomial(n, special.expit(x)))
        fit = pf.fit()
    trials = np.array([1, 10, 100])
    found = pf.predict(fit, {"x": GRID + 0.1, "n": trials})
    assert_allclose(
        found["estimate"], trials * special.expit(*values(fit, "b") * (GRID + 0.1)[None])
    )
    assert (found["lower"] > 0).all() and (found["upper"] < trials).all()
    with pytest.raises(pf.ModelError, match="also needs new rows for n"):
        pf.predict(fit, {"x": GRID})


@pytest.mark.parametrize("classes", [3, 40])
def test_categorical_gives_the_probability_of_each_class(classes):
    y = np.arange(80) % classes
    with pm.Model():
        logits = pm.Data("x", x)[:, None] * pm.Normal("b", shape=classes)
        pm.Categorical("y", logit_p=logits, observed=y)
        fit = pf.fit()
    found = pf.predict(fit, {"x": GRID})
    expected = special.softmax(np.outer(GRID, *values(fit, "b")), axis=1)
    assert_allclose(found["estimate"], expected.ravel())
    assert (found["lower"] > 0).all() and (found["upper"] < 1).all()


def test_ordinal():
    y = np.digitize(x + RNG.logistic(size=80), [-1, 1])
    with pm.Model():
        ordered = pm.distributions.transforms.ordered
        cuts = pm.Flat("cuts", shape=2, transform=ordered, initval=[-1, 1])
        pm.OrderedLogistic("y", pm.Flat("b") * pm.Data("x", x), cuts, observed=y)
        fit = pf.fit()
    b, cuts = values(fit, "b", "cuts")
    expected = np.diff(special.expit(cuts - b * GRID[:, None]), prepend=0, append=1)
    found = pf.predict(fit, {"x": GRID})
    assert_allclose(found["estimate"], expected.ravel())
    assert (found["lower"] > 0).all() and (found["upper"] < 1).all()
    assert set(pf.predict(fit, {"x": GRID}, kind="observation")["upper"]) == {2}


def test_censored_mean_is_that_of_the_recorded_values():
    y = np.maximum(x + RNG.standard_normal(80), 0)
    with pm.Model():
        latent = pm.Normal.dist(pm.Flat("b") * pm.Data("x", x), 1)
        pm.Censored("y", latent, 0, None, observed=y)
        fit = pf.fit()
    mu = values(fit, "b")[0] * GRID
    found = pf.predict(fit, {"x": GRID})
    assert_allclose(found["estimate"], mu * stats.norm.cdf(mu) + stats.norm.pdf(mu), atol=0.01)
    slope = stats.norm.cdf(mu) * np.abs(GRID)
    assert_allclose(found["se"], slope * float(fit.se["b"]), 0.12, 1e-9)


def test_a_constant_covariate_cannot_pass_for_a_new_one():
    with pm.Model():
        mu = pm.Flat("a") * pm.Data("x", x) + pm.Flat("b") * x**2
        pm.Normal("y", mu, 1, observed=x)
        fit = pf.fit()
    for new in (GRID, GRID[:1]):
        with pytest.raises(pf.ModelError, match=r"pm\.Data"):
            pf.predict(fit, {"x": new})


def test_a_statistic_of_the_rows_is_not_recomputed_in_silence():
    """Centring inside the model would shift every prediction by the mean of the new rows."""
    with pm.Model():
        own = pm.Data("x", x)
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * (own - own.mean()) / own.std(), 1, observed=x)
        fit = pf.fit()
    assert_allclose(pf.predict(fit, {"x": GRID})["estimate"], GRID, atol=1e-9)


def test_only_what_the_data_determine_has_an_error():
    with pm.Model():
        mu = pm.Flat("a") * pm.Data("u", x) + pm.Flat("b") * pm.Data("v", x)
        pm.Normal("y", mu, 1, observed=x)
        fit = pf.fit()
    for kind in ("mean", "observation"):
        found = pf.predict(fit, {"u": [1.0, 1.0], "v": [1.0, 0.0]}, kind=kind)
        assert list(found["upper"].isna()) == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"Z": NEW}}, "names `Z`"),
        ({"data": NEW}, "by name"),
        ({"data": {"X": NEW * np.nan}}, "NaN in rows 0, 1"),
        ({"data": {"X": NEW[:, :2]}}, "cannot be evaluated"),
        ({"kind": "median"}, "`kind`"),
        ({"var_names": ["z"]}, "`var_names`"),
        ({"new_groups": ["u"]}, "`new_groups`"),
        ({"using": "sandwich"}, "`using`"),
    ],
)
def test_bad_input(logistic, options, message):
    with pytest.raises(pf.ModelError, match=message):
        pf.predict(logistic.fit, **options)


def test_a_hurdle_has_no_formula_for_its_mean_yet_gets_the_right_error():
    y = np.random.default_rng(0).poisson(np.exp(1 + x / 2))
    with pm.Model():
        psi, a, b = pm.Uniform("psi"), pm.Flat("a"), pm.Flat("b")
        pm.HurdlePoisson("y", psi, pm.math.exp(a + b * pm.Data("x", x)), observed=y)
        fit = pf.fit()
    rate = pm.math.exp(a + b * 0.5)
    for using in (None, pf.profile(fit, "b")):
        exact = pf.derive(fit, psi * rate / (1 - pm.math.exp(-rate)), using).iloc[0]
        found = pf.predict(fit, {"x": [0.5]}, using=using).iloc[0]
        assert_allclose(found["estimate"], exact["estimate"], atol=4 * found["mc_error"])
        assert_allclose(found[["se", "lower", "upper"]], exact[["se", "lower", "upper"]], 0.02)


def test_an_average_over_new_rows_is_taken_over_them():
    with pm.Model():
        own = pm.Data("x", x)
        mu = pm.Flat("a") + pm.Flat("b") * (own - own.mean())
        pm.Deterministic("average", mu.mean())
        pm.Normal("y", mu, 1, observed=x)
        fit = pf.fit()
    assert_allclose(pf.predict(fit, {"x": GRID}, "average")["estimate"], GRID.mean())


def test_a_response_that_another_depends_on_needs_new_rows_too():
    with pm.Model():
        own = pm.Data("x", x)
        m = pm.Normal("m", pm.Flat("a") * own, 1, observed=pm.Data("seen", 2 * x), shape=own.shape)
        pm.Normal("y", pm.Flat("b") * m, 1, observed=6 * x)
        fit = pf.fit()
    with pytest.raises(pf.ModelError, match="also needs new rows for m"):
        pf.predict(fit, {"x": x[::-1]}, "y")
    found = pf.predict(fit, {"x": GRID, "seen": GRID + 1}, "y")
    assert_allclose(found["estimate"], 3 * (GRID + 1))


def test_a_rate_of_zero_does_not_make_new_counts_certain():
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("rate"), observed=[0, 0, 0])
        assert pf.predict(pf.fit(), kind="observation")["upper"].isna().all()


def test_a_model_with_named_dimensions():
    with pm.Model(coords={"row": range(80)}):
        mu = pmd.Flat("b") * pmd.Data("x", x, dims=("row",))
        pmd.Normal("y", mu, 1, observed=pmd.as_xtensor(2 * x, dims=("row",)))
        fit = pf.fit()
    for kind in ("mean", "observation"):
        assert_allclose(pf.predict(fit, {"x": GRID}, kind=kind)["estimate"], 2 * GRID)


@pytest.mark.parametrize(
    "expression", [lambda gamma: 2 * gamma, lambda beta: special.expit(beta), 3]
)
def test_a_bad_expression(logistic, expression):
    with pytest.raises(pf.ModelError, match="`expression`"):
        pf.derive(logistic.fit, expression)
