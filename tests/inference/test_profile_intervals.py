import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pointfit as pf

DROP = stats.chi2.ppf(0.95, 1) / 2


def ends(fit, label):
    return pf.profile(fit, [label]).table.iloc[0]


def binomial_interval(k, n):
    def excess(p):
        return stats.binom.logpmf(k, n, p) - stats.binom.logpmf(k, n, k / n) + DROP

    return optimize.brentq(excess, 1e-9, k / n), optimize.brentq(excess, k / n, 1 - 1e-9)


def proportion(k, n):
    with pm.Model():
        p = pm.Uniform("p")
        pm.Deterministic("odds", p / (1 - p))
        pm.Binomial("y", n, p, observed=k)
        return pf.fit()


def zero_rate():
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("rate"), observed=np.zeros(10, int))
        return pf.fit()


def positive_mean():
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("mu"), 1, observed=[-1, -0.5, 0, -0.5])
        return pf.fit()


def separated():
    with pm.Model():
        eta = pm.Flat("a") + pm.Flat("slope") * np.array([-1.0, 0, 0, 1])
        pm.Bernoulli("y", logit_p=eta, observed=[0, 0, 1, 1])
        return pf.fit()


def underdispersed():
    with pm.Model():
        y = [2, 3, 3, 4, 3, 2, 4, 3]
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"), observed=y)
        return pf.fit()


def uniform_end():
    with pm.Model():
        pm.Uniform("y", 0, pm.HalfFlat("theta"), observed=[1.0, 2, 5, 3])
        return pf.fit()


@pytest.mark.parametrize(
    ("build", "label", "interval", "statuses"),
    [
        (lambda: proportion(6, 9), "p", (0.3454, 0.9045), ("ok", "ok")),
        (lambda: proportion(10, 10), "p", (np.exp(-DROP / 10), 1), ("ok", "limit")),
        (zero_rate, "rate", (0, DROP / 10), ("limit", "ok")),
        (positive_mean, "mu", (0, np.sqrt(0.25 + DROP / 2) - 0.5), ("limit", "ok")),
        (separated, "slope", (-0.478, np.inf), ("ok", "limit")),
        (underdispersed, "alpha", (4.2056, np.inf), ("ok", "limit")),
        (uniform_end, "theta", (5, 5 * np.exp(DROP / 4)), ("edge", "ok")),
    ],
)
def test_intervals_at_and_away_from_limits(build, label, interval, statuses):
    row = ends(build(), label)
    assert_allclose([row["lower"], row["upper"]], interval, 1e-3)
    assert (row["lower_status"], row["upper_status"]) == statuses


def test_a_deterministic_and_an_expression_are_invariant():
    fit, p = proportion(6, 9), np.array(binomial_interval(6, 9))
    table = pf.profile(fit, {"odds": "odds", "log": lambda p: pm.math.log(p)}).table
    assert_allclose(table[["lower", "upper"]], [p / (1 - p), np.log(p)], 1e-4)


@pytest.mark.parametrize("counts", [(2, 3, 5), (7, 3, 0)])
def test_a_simplex_element_has_the_binomial_interval(counts):
    with pm.Model():
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=counts)
        table = pf.profile(pf.fit()).table
    expected = [binomial_interval(k, 10) if k else (0, -np.expm1(-DROP / 10)) for k in counts]
    assert_allclose(table[["lower", "upper"]], expected, 1e-4)


def test_an_ordered_element_pushes_its_neighbour():
    y = np.array([0.0, 1.0, 9.0])
    with pm.Model():
        mu = pm.Flat("mu", shape=3, transform=pm.distributions.transforms.ordered, initval=y)
        pm.Normal("y", mu, 1, observed=y)
        row = ends(pf.fit(), "mu[1]")
    # Below 0 both means move together: (t - 1)^2 + t^2 = 2 * DROP.
    expected = (1 - np.sqrt(4 * DROP - 1)) / 2, 1 + np.sqrt(2 * DROP)
    assert_allclose([row["lower"], row["upper"]], expected, 1e-4)


def test_regression_in_raw_units_has_the_closed_form(linear):
    ols, n = sm.OLS(linear.y, linear.X).fit(), len(linear.y)
    half = ols.bse * np.sqrt(ols.df_resid * np.expm1(2 * DROP / n))
    table = pf.profile(linear.fit, "beta").table
    assert_allclose(table["upper"] - ols.params, half, 1e-4)
    assert_allclose(ols.params - table["lower"], half, 1e-4)


def test_curves_and_ends_agree_with_offset_refits(logistic):
    found, X = pf.profile(logistic.fit, "beta[age]", 0.9), logistic.X

    def drop(value):
        glm = sm.GLM(logistic.y, X[:, [0, 2]], sm.families.Binomial(), offset=value * X[:, 1])
        return logistic.fit.loglik - glm.fit().llf

    curve = found.curves["beta[age]"]
    assert curve["value"].is_monotonic_increasing
    assert_allclose(curve["drop"], list(map(drop, curve["value"])), atol=1e-5)
    for end in found.table.iloc[0][["lower", "upper"]]:
        assert_allclose(drop(end), stats.chi2.ppf(0.9, 1) / 2, 2e-4)


def test_a_contour_is_a_level_set():
    y = np.array([1.0, 2, 4, 9, 3, 5])
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
        fit = pf.fit()
    ring = pf.profile(fit).contour("mu", "sigma", points=12)
    levels = stats.norm.logpdf(y[:, None], ring["mu"], ring["sigma"]).sum(0)
    assert_allclose(fit.loglik - levels, stats.chi2.ppf(0.95, 2) / 2, 1e-3)
    assert ring["mu"].min() < y.mean() < ring["mu"].max()


def test_a_better_maximum_is_handed_over():
    y = np.array([-1.6, -1.5, 1.5, 1.6, 1.7])
    with pm.Model():
        pm.Cauchy("y", pm.Flat("mu"), 0.5, observed=y)
        local = pf.fit(initvals={"mu": -1.5}, starts=1)
    assert local.estimate["mu"] < 0
    with pytest.warns(UserWarning, match="higher maximum"):
        found = pf.profile(local)
    best = optimize.minimize_scalar(lambda m: -stats.cauchy.logpdf(y, m, 0.5).sum(), (1, 2))
    assert_allclose(found.better.estimate["mu"], best.x, 1e-5)
    assert found.table[["lower", "upper"]].isna().all(axis=None)


def test_unidentified_and_fixed_values():
    with pm.Model():
        a, b = pm.Flat("a"), pm.Flat("b")
        pm.Normal("y", a + b, pm.HalfFlat("sigma"), observed=[1.0, 2, 3, 6])
        fit = pf.fit(fixed={"sigma": 1.0})
    table = pf.profile(fit, ["a", "sigma", a + b]).table
    half = np.sqrt(DROP / 2)
    expected = [[-np.inf, np.inf], [1, 1], [3 - half, 3 + half]]
    assert_allclose(table[["lower", "upper"]], expected, 1e-5)
    assert list(table["upper_status"]) == ["unbounded", "fixed", "ok"]


def test_a_median():
    y = np.array([1.0, 2, 4, 9, 3, 5, 7])
    with pm.Model():
        pm.Laplace("y", pm.Flat("mu"), 1, observed=y)
        row = ends(pf.fit(), "mu")
    for end in (row["lower"], row["upper"]):
        assert_allclose(np.abs(y - end).sum() - np.abs(y - 4).sum(), DROP, 1e-3)


def test_a_map_profiles_the_posterior_density():
    with pm.Model():
        pm.Binomial("y", 5, pm.Beta("p", 3, 3), observed=4)
        row = ends(pf.fit(), "p")
    assert_allclose([row["lower"], row["upper"]], binomial_interval(6, 9), 1e-4)


def test_draws_have_the_profiles_quantiles():
    fit = proportion(1, 12)
    draws = pf.to_arviz(fit, pf.profile(fit), 40_000).posterior["p"]
    ours = special.logit(np.quantile(draws, [0.025, 0.975]))
    assert_allclose(ours, special.logit(binomial_interval(1, 12)), atol=0.1)


def test_bad_requests(logistic):
    with pytest.raises(pf.ModelError, match="does not have"):
        pf.profile(logistic.fit, "gamma")
    with pytest.raises(pf.ModelError, match="between 0 and 1"):
        pf.profile(logistic.fit, ci_prob=95)
    with pytest.raises(pf.ModelError, match="two single values"):
        pf.profile(logistic.fit, "beta[z]").contour("beta", "beta[z]")
    with pytest.raises(pf.ModelError, match=r"result of pf\.fit"):
        pf.profile(logistic.model)


def test_a_probability_that_rounds_to_one_keeps_its_other_side():
    row = ends(separated(), lambda a, slope: pm.math.sigmoid(a + 2 * slope))
    x, y, logit = np.array([-1.0, 0, 0, 1]), [0, 0, 1, 1], special.logit(row["lower"])
    best = optimize.minimize_scalar(
        lambda b: -stats.bernoulli.logpmf(y, special.expit(logit + b * (x - 2))).sum(), (0, 1)
    )
    assert_allclose(best.fun - np.log(4), DROP, 1e-3)
    assert (row["upper"], row["upper_status"]) == (1, "limit")


@pytest.mark.parametrize("unit", [1e-25, 1.0, 1e25])
def test_a_scale_in_any_units(unit):
    y = np.array([1.0, -2.0])
    with pm.Model():
        pm.Normal("y", 0, pm.HalfFlat("sigma"), observed=unit * y)
        table = pf.profile(pf.fit(), ["sigma", lambda sigma: 2 * sigma]).table
    sigmas = np.ravel(table[["lower", "upper"]].T / unit / [1, 2])
    drops = stats.norm.logpdf(y, 0, 2.5**0.5).sum() - stats.norm.logpdf(y[:, None], 0, sigmas).sum(
        0
    )
    assert_allclose(drops, DROP, 1e-3)


def test_a_curve_from_a_limit_has_its_points_where_it_falls():
    curve = pf.profile(proportion(5, 5)).curves["p"]
    assert_allclose(curve["drop"], -5 * np.log(curve["value"]), atol=1e-6)
    assert (curve["drop"] > 0.05).sum() > 6


@pytest.mark.parametrize("denominator", [0.9, 3.0])
def test_a_ratio_has_fiellers_interval(denominator):
    with pm.Model():
        pm.Normal("y", pm.Flat("m", shape=2), 1, observed=[5.0, denominator])
        row = ends(pf.fit(), lambda m: m[0] / m[1])
    roots = np.sort(np.roots([denominator**2 - 2 * DROP, -10 * denominator, 25 - 2 * DROP]))
    expected = roots if denominator**2 > 2 * DROP else [roots[1], np.inf]
    assert_allclose([row["lower"], row["upper"]], expected, 1e-4)


def test_a_step_function_is_not_called_certain():
    fit = proportion(6, 9)
    for using in (None, pf.profile(fit)):
        row = pf.derive(fit, lambda p: 1.0 * (p > 0.6), using).iloc[0]
        assert row[["se", "lower"]].isna().all()


def test_a_path_that_ends_in_a_spike_fails_alone():
    with pm.Model():
        parts = [pm.Normal.dist(), pm.Normal.dist(0, pm.HalfFlat("sigma", initval=3))]
        pm.Mixture("y", [0.5, 0.5], parts, observed=[0, -1.5, 2, 1.2])
        pm.Normal("other", pm.Flat("mu"), 1, observed=[0])
        table = pf.profile(pf.fit()).table
    assert table["lower_status"].to_dict() == {"sigma": "failed", "mu": "ok"}
