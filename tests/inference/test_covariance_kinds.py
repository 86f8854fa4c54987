import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf

links = sm.families.links
RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(120), RNG.uniform(0, 1, 120)])
ETA = X @ [0.3, 0.8]
GLMS = {
    "probit": (
        RNG.binomial(1, special.ndtr(ETA)),
        lambda eta, y: pm.Bernoulli("y", pm.math.invprobit(eta), observed=y),
        sm.families.Binomial(links.Probit()),
    ),
    "cloglog": (
        RNG.binomial(1, 1 - np.exp(-np.exp(ETA - 1))),
        lambda eta, y: pm.Bernoulli("y", 1 - pm.math.exp(-pm.math.exp(eta)), observed=y),
        sm.families.Binomial(links.CLogLog()),
    ),
    "square-root Poisson": (
        RNG.poisson((20 * ETA) ** 2),
        lambda eta, y: pm.Poisson("y", (eta + 1) ** 2, observed=y),
        sm.families.Poisson(links.Sqrt()),
    ),
    "negative binomial": (
        RNG.negative_binomial(2, 2 / (2 + np.exp(ETA))),
        lambda eta, y: pm.NegativeBinomial("y", mu=pm.math.exp(eta), alpha=2, observed=y),
        sm.families.NegativeBinomial(alpha=0.5),
    ),
    "gamma": (
        RNG.exponential(1e4 * np.exp(ETA)),
        lambda eta, y: pm.Gamma("y", 1, pm.math.exp(-eta), observed=y),
        sm.families.Gamma(links.Log()),
    ),
    "log-link normal": (
        RNG.normal(np.exp(ETA + 1), 1),
        lambda eta, y: pm.Normal("y", pm.math.exp(eta), 1, observed=y),
        sm.families.Gaussian(links.Log()),
    ),
}


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize("name", GLMS)
def test_expected_information_is_that_of_a_glm(name):
    y, observe, family = GLMS[name]
    with pm.Model():
        observe(X @ pm.Flat("beta", shape=2), y)
        found = pf.covariance(pf.fit(), "expected")
    assert found.mc_error == 0
    assert_allclose(found.se["beta"], sm.GLM(y, X, family).fit(scale=1.0, tol=1e-13).bse, 1e-5)


def test_expected_information_of_heavy_tails_and_of_a_bounded_response():
    rng = np.random.default_rng(0)
    with pm.Model():
        pm.Cauchy("y", pm.Flat("m"), pm.HalfFlat("s"), observed=rng.standard_cauchy(50))
        fit = pf.fit()
    assert_allclose(pf.covariance(fit, "expected").se["m"], fit.estimate["s"] / 5, 1e-5)
    with pm.Model():
        pm.Beta("y", pm.HalfFlat("a"), 1, observed=rng.beta(3, 1, 25))
        fit = pf.fit()
    assert_allclose(pf.covariance(fit, "expected").se["a"], fit.estimate["a"] / 5, 1e-5)


def test_expected_information_of_censored_data_is_simulated_with_its_error():
    y = np.minimum(np.random.default_rng(0).exponential(1, 200), 1.0)
    with pm.Model():
        pm.Censored("y", pm.Exponential.dist(pm.HalfFlat("rate")), None, 1.0, observed=y)
        fit = pf.fit()
    found, rate = pf.covariance(fit, "expected"), float(fit.estimate["rate"])
    assert 0 < found.mc_error < 0.005
    assert_allclose(found.se["rate"], rate / np.sqrt(200 * -np.expm1(-rate)), 4 * found.mc_error)


def test_outer_product(poisson):
    reference = sm.Poisson(poisson.y, poisson.X)
    scores = reference.score_obs(reference.fit(disp=0).params)
    assert_allclose(
        pf.covariance(poisson.fit, "opg").matrix, np.linalg.inv(scores.T @ scores), 1e-5
    )


FIRM, YEAR = np.arange(150) // 6, np.arange(150) % 15
PLAIN = {"use_correction": False}


@pytest.mark.parametrize(
    ("ours", "cov_type", "theirs"),
    [
        ({}, "HC0", {"scaling_factor": None}),
        ({"cluster": pd.Series(FIRM).astype(str)}, "cluster", {"groups": FIRM} | PLAIN),
        ({"cluster": [FIRM, YEAR]}, "cluster", {"groups": np.c_[FIRM, YEAR]} | PLAIN),
        ({"lags": 4}, "HAC", {"maxlags": 4} | PLAIN),
    ],
)
def test_sandwich_agrees_with_statsmodels(poisson, ours, cov_type, theirs):
    reference = sm.Poisson(poisson.y, poisson.X).fit(disp=0, cov_type=cov_type, cov_kwds=theirs)
    found = pf.covariance(poisson.fit, "sandwich", **ours)
    assert_allclose(found.matrix, reference.cov_params(), 1e-5)


@pytest.mark.parametrize("kind", ["observed", "expected", "opg", "sandwich", "cluster"])
def test_weights_count_as_repeated_rows(poisson, kind):
    times = np.random.default_rng(0).integers(0, 4, 150)
    rows = np.repeat(np.arange(150), times)
    weighted = pf.fit(poisson.model, weights=times)
    repeated = pf.fit(poisson.model, data={"X": poisson.X[rows], "y": poisson.y[rows]})

    def errors(fit, firm):
        options = ("sandwich", firm) if kind == "cluster" else (kind,)
        return pf.covariance(fit, *options).se["beta"]

    assert_allclose(errors(weighted, FIRM), errors(repeated, FIRM[rows]), 1e-6)


def test_a_map_has_the_priors_curvature_in_the_bread_only():
    y = np.array([1.0, 2, 4, 9, 3, 5])
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 0.5), 1, observed=y)
        fit = pf.fit()
    precision = len(y) + 4
    assert_allclose(pf.covariance(fit, "expected").se["mu"], precision**-0.5)
    assert_allclose(pf.covariance(fit, "sandwich").se["mu"], np.sqrt(6 * y.var()) / precision)


def test_expected_information_under_a_curved_constraint():
    """With a * b held, the means move along (1, -b / a), and the information is its square."""
    with pm.Model():
        a, b = pm.Flat("a", initval=1), pm.Flat("b", initval=1)
        pm.Deterministic("product", a * b)
        pm.Normal("y", pm.math.stack([a, b]), 1, observed=[4.0, 3.0])
        fit = pf.fit(fixed={"product": 4.0})
    slope = float(fit.estimate["b"] / fit.estimate["a"])
    assert_allclose(pf.covariance(fit, "expected").se["a"], (1 + slope**2) ** -0.5, 1e-6)


@pytest.mark.parametrize("q", [0.5, 0.8])
def test_quantile_regression_has_valid_sandwich_errors(q):
    """The errors are normal and grow with x, so the Laplace likelihood is wrong twice over."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(4000), rng.uniform(0, 2, 4000)])
    scale = 100 * (1 + X[:, 1])
    y = X @ [1, 2] + scale * rng.standard_normal(4000)
    with pm.Model():
        mu = X @ pm.Flat("beta", shape=2)
        pm.AsymmetricLaplace("y", mu=mu, b=pm.HalfFlat("b"), q=q, observed=y)
        fit = pf.fit()
    bread = np.linalg.inv(X.T * stats.norm.pdf(stats.norm.ppf(q)) / scale @ X)
    truth = np.sqrt(np.diag(q * (1 - q) * bread @ X.T @ X @ bread))
    assert_allclose(pf.covariance(fit, "sandwich").se["beta"], truth, 0.15)


def test_a_median_has_the_expected_information():
    y = np.random.default_rng(0).laplace(3, 2, 101)
    with pm.Model():
        pm.Laplace("y", pm.Flat("mu"), pm.HalfFlat("b"), observed=y)
        fit = pf.fit()
    b = np.abs(y - np.median(y)).mean()
    for se in (fit.se, pf.covariance(fit, "expected").se):
        assert_allclose([se["mu"], se["b"]], b / np.sqrt(101), 1e-5)


def test_too_few_units_are_refused(poisson):
    with pytest.raises(pf.ModelError, match="Too few independent clusters: 3"):
        pf.covariance(poisson.fit, "sandwich", cluster=np.arange(150) % 3)
    with pytest.raises(pf.ModelError, match="Too few independent clusters: 2"):
        fit = pf.fit(poisson.model, weights=1.0 * (FIRM < 2))
        pf.covariance(fit, "sandwich", cluster=FIRM)
    with pm.Model():
        y = np.cumsum(np.random.default_rng(0).standard_normal(30))
        pm.GaussianRandomWalk("y", sigma=pm.HalfFlat("s"), init_dist=pm.Normal.dist(), observed=y)
        fit = pf.fit()
    with pytest.raises(pf.ModelError, match="one joint density"):
        pf.covariance(fit, "sandwich")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "robust"}, "must be one of"),
        ({"cluster": FIRM}, 'need kind="sandwich"'),
        ({"kind": "sandwich", "cluster": FIRM[1:]}, "each of the 150 rows"),
        ({"kind": "sandwich", "cluster": "firm"}, "each of the 150 rows"),
        ({"kind": "sandwich", "cluster": np.where(FIRM, FIRM, np.nan)}, "missing labels"),
        ({"kind": "sandwich", "lags": -1}, "whole number"),
        ({"kind": "sandwich", "lags": 2, "cluster": FIRM}, "plain rows"),
        ({"kind": "expected", "draws": 1}, "`draws`"),
    ],
)
def test_bad_options(poisson, options, message):
    with pytest.raises(pf.ModelError, match=message):
        pf.covariance(poisson.fit, **options)


def test_information_test_tells_when_the_sandwich_is_needed(poisson, logistic):
    assert pf.information_test(logistic.fit, 39).pvalue > 0.1
    assert pf.information_test(poisson.fit, 39).pvalue == 1 / 40


def test_a_coefficient_behind_one_cluster_has_no_cluster_error(linear):
    """Its residuals sum to zero, so statsmodels reports an error near zero for it."""
    x, y = linear.X[:, 2], linear.y
    with pm.Model():
        pm.Normal("y", pm.Flat("b") * x + pm.Flat("a", shape=25)[FIRM], 1, observed=y)
        found = pf.covariance(pf.fit(), "sandwich", cluster=FIRM)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": FIRM} | PLAIN}
    assert_allclose(found.se["b"], sm.OLS(y, np.c_[x, np.eye(25)[FIRM]]).fit(**options).bse[0])
    assert found.se["a"].isnull().all() and len(found.findings[0].parameters) == 25


def test_a_priors_curvature_is_on_the_natural_scale():
    with pm.Model():
        pm.Binomial("y", 10, pm.Beta("p", 3, 3), observed=9)
        found, p = pf.covariance(pf.fit(), "expected"), 11 / 14
    assert_allclose(found.se["p"], (10 / p / (1 - p) + 2 / p**2 + 2 / (1 - p) ** 2) ** -0.5)


def test_a_negative_two_way_variance_is_refused():
    row, column = np.divmod(np.arange(16), 4)
    y = (-1.0) ** (row + column) + 0.01 * (row + column)
    with pm.Model(), pytest.raises(pf.ModelError, match="negative variance"):
        pm.Normal("y", pm.Flat("mu"), 1, observed=y)
        pf.covariance(pf.fit(), "sandwich", cluster=[row, column])
