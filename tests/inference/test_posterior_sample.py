"""`sample_posterior` against posteriors that are known in closed form or on a grid."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import pointfit as pf
from pointfit.inference.sampler.adaptation import Probe, Trial, effective_count, pareto_k
from pointfit.inference.sampler.diagnostics import coverage, gaps, mixing
from pointfit.inference.sampler.mixture import Component, StudentMixture

FIVE = np.array([1.0, 2, 4, 9, 3])
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
LEVELS = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
INDEPENDENCE, GIBBS = "independence Metropolis", "Metropolis within Gibbs on the marginal"


def sampled(method, draws=1000, **options):
    tree = pf.sample_posterior(pf.fit(progressbar=False, **options), draws, progressbar=False)
    assert tree.sample_stats.attrs["method"] == method, tree.sample_stats.attrs["reason"]
    return tree.posterior


def assert_follows(draws, quantile):
    """The share below each exact quantile is right within four Monte Carlo errors."""
    for level in LEVELS:
        below = (np.asarray(draws) < quantile(level)) * 1.0
        count = min(array_stats.ess(below, method="mean"), below.size)
        assert count > below.size / 10
        assert abs(below.mean() - level) < 4 * np.sqrt(level * (1 - level) / count), level


def on_grid(grid, mass):
    return lambda level: np.interp(level, (np.cumsum(mass) - mass / 2) / mass.sum(), grid)


def test_a_variance_from_five_points():
    with pm.Model():
        pm.Normal("y", 3, pt.sqrt(pm.InverseGamma("variance", 1, 1)), observed=FIVE)
        found = sampled(INDEPENDENCE)
    assert_follows(
        found["variance"], stats.invgamma(3.5, scale=1 + np.sum((FIVE - 3) ** 2) / 2).ppf
    )


@pytest.mark.parametrize("a", [1.0, 0.2])
def test_a_beta_piled_at_an_edge(a):
    with pm.Model():
        pm.Binomial("y", 12, pm.Beta("p", a, 1), observed=0)
        assert_follows(sampled(INDEPENDENCE, flat=True)["p"], stats.beta(a, 13).ppf)


def test_two_unequal_modes():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0.5, 1.5) ** 2, 0.5, observed=4.0)
        found = sampled(INDEPENDENCE)
    a = np.linspace(-4, 4, 8001)
    assert_follows(
        found["a"], on_grid(a, stats.norm.pdf(a, 0.5, 1.5) * stats.norm.pdf(4, a**2, 0.5))
    )


@pytest.mark.parametrize("noise", [0.5, 0.01])
def test_a_mode_that_the_search_did_not_see(noise):
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0.5, 1.5) ** 2, noise, observed=4.0)
        assert len(pf.fit(starts=1).modes) == 1
        found = sampled(INDEPENDENCE, starts=1)
    assert_allclose((found["a"] < 0).mean(), special.expit(-2 / 1.5**2), atol=0.035)


def test_a_banana():
    with pm.Model():
        a, b = pm.Normal("a"), pm.Flat("b")
        pm.Normal("y", b - a**2, 0.5, observed=0.0)
        found = sampled(INDEPENDENCE)
    assert_follows(found["a"], stats.norm.ppf)
    a, b = np.linspace(-6, 6, 601), np.linspace(-4, 25, 2001)
    assert_follows(
        found["b"], on_grid(b, stats.norm.pdf(b[:, None], a**2, 0.5) @ stats.norm.pdf(a))
    )


def test_a_ring_has_no_isolated_mode_and_is_proper():
    with pm.Model():
        pm.Normal("y", pt.sum(pm.Normal("a", shape=2) ** 2), 1, observed=3.0)
        found = sampled(INDEPENDENCE)
    assert_follows((found["a"] ** 2).sum("a_dim_0"), stats.truncnorm(-2.5, np.inf, 2.5).ppf)
    assert_follows(np.arctan2(*found["a"].values.T).T, stats.uniform(-np.pi, 2 * np.pi).ppf)


def test_separated_data_under_a_cauchy_prior():
    x = np.array([-2.0, -1, -0.5, 0.5, 1, 2])
    with pm.Model():
        logit = pm.Cauchy("a", 0, 2.5) + pm.Cauchy("b", 0, 2.5) * x
        pm.Bernoulli("y", logit_p=logit, observed=x > 0)
        found = sampled(INDEPENDENCE)
    grid = stats.cauchy(0, 2.5).ppf((np.arange(2000) + 0.5) / 2000)  # cells of equal prior mass
    mass = np.prod([special.expit(np.sign(v) * (grid[::4, None] + grid * v)) for v in x], axis=0)
    assert_follows(found["b"], on_grid(grid, mass.sum(0)))


def schools(centred):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    u = pm.Normal("u", *((mu, tau) if centred else (0, 1)), shape=8)
    theta = pm.Deterministic("theta", u if centred else mu + tau * u)
    pm.Normal("y", theta, SCHOOLS[1], observed=SCHOOLS[0])


@pytest.mark.parametrize(("centred", "integrate"), [(True, ["u"]), (False, ["u"]), (False, [])])
def test_eight_schools(centred, integrate):
    with pm.Model():
        schools(centred)
        found = sampled(GIBBS, 500, integrate=integrate)
    (y, sigma), mu = SCHOOLS, np.linspace(-15, 25, 161)[:, None]
    tau = stats.halfcauchy(0, 5).ppf((np.arange(600) + 0.5) / 600)
    mass = stats.norm.pdf(y, mu[..., None], np.hypot(sigma, tau[:, None])).prod(2)
    mass *= stats.norm.pdf(mu, 0, 5)
    assert_follows(found["tau"], on_grid(tau, mass.sum(0)))
    assert_follows(found["mu"], on_grid(mu[:, 0], mass.sum(1)))
    share, theta = tau**2 / (tau**2 + sigma[0] ** 2), np.linspace(-25, 50, 151)
    below = [
        np.sum(mass * special.ndtr((t - mu - share * (y[0] - mu)) / (sigma[0] * share**0.5)))
        for t in theta
    ]
    assert_follows(
        found["theta"][..., 0], lambda level: np.interp(level * mass.sum(), below, theta)
    )


def test_binary_pairs_where_laplaces_method_is_far_off():
    rng = np.random.default_rng(1)
    y = rng.binomial(2, special.expit(rng.normal(0, 2.5, 400)))
    with pm.Model():
        u = pm.Normal("u", 0, pm.HalfNormal("tau", 3), shape=400)
        pm.Binomial("y", 2, logit_p=u, observed=y)
        laplace = pf.fit(integrate=["u"], quadrature=1)
        found = sampled(GIBBS, 500, integrate=["u"], quadrature=1)
    tau, z = np.linspace(0.5, 6, 551), np.linspace(-7, 7, 401)
    each = stats.binom.pmf(np.arange(3)[:, None, None], 2, special.expit(tau[:, None] * z))
    log_mass = np.bincount(y) @ np.log(each @ stats.norm.pdf(z)) - tau**2 / 18
    exact = on_grid(tau, special.softmax(log_mass))
    assert laplace.estimate["tau"] < exact(0.05)
    assert_follows(found["tau"], exact)


@pytest.mark.parametrize("kind", ["slopes", "crossed", "behind a matrix"])
def test_linked_effects_have_their_joint_normal(kind):
    rng, size = np.random.default_rng(0), 60 if kind == "crossed" else 12
    x, first = rng.normal(size=120), np.arange(120) % (size // 2)
    second = size // 2 + (first if kind == "slopes" else rng.integers(size // 2, size=120))
    Z = np.eye(size)[first] + x[:, None] * np.eye(size)[second]
    y = Z @ rng.normal(size=size) + rng.normal(size=120)
    prior = (
        0.5 ** np.abs(np.subtract.outer(*[np.arange(size)] * 2)) if " " in kind else np.eye(size)
    )
    with pm.Model():
        if " " in kind:
            u = pm.MvNormal("u", np.zeros(size), pm.HalfFlat("variance") * prior)
        else:
            u = pm.Normal("u", 0, pm.HalfFlat("variance"), shape=size)
        pm.Normal("y", pm.Normal("mu") + u[first] + x * u[second], 1, observed=y)
        found = sampled(GIBBS, 500, integrate=["u"], fixed={"variance": 1.0})
    X = np.column_stack([np.ones(120), Z])
    covariance = np.linalg.inv(X.T @ X + np.linalg.inv(linalg.block_diag(1, prior)))
    draws = np.concatenate([found["mu"].values[..., None], found["u"].values], axis=2)
    contrast = rng.normal(size=size + 1)
    exact = stats.norm(contrast @ covariance @ X.T @ y, np.sqrt(contrast @ covariance @ contrast))
    assert_follows(draws @ contrast, exact.ppf)


def test_a_lasso_that_has_set_its_coefficient_to_zero():
    with pm.Model():
        pm.Normal("y", pm.Laplace("b", 0, 0.5), 1, observed=1.5)
        found = sampled(INDEPENDENCE)
    b = np.linspace(-6, 8, 7001)
    assert_follows(found["b"], on_grid(b, stats.norm.pdf(b, 1.5) * np.exp(-2 * np.abs(b))))


def test_weights_and_fixed_values_are_part_of_the_posterior():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=FIVE)
        found = sampled(INDEPENDENCE, fixed={"sigma": 2.0}, weights=[4, 0, 1, 1, 2])
    assert_allclose(found["sigma"], 2)
    assert_follows(found["mu"], stats.norm(23 / 8, 2 / np.sqrt(8)).ppf)


def test_every_labelling_of_a_mixture_has_its_share():
    y = np.random.default_rng(0).normal(np.repeat([-6.0, 0, 6], 30))
    with pm.Model():
        w = pm.Dirichlet("w", np.ones(3))
        pm.NormalMixture("y", w, pm.Normal("mu", 0, 10, shape=3), 1.0, observed=y)
        assert_allclose((sampled(INDEPENDENCE)["mu"] > 3).mean(["chain", "draw"]), 1 / 3, atol=0.04)
        check = pf.compare_posterior(pf.fit(), progressbar=False)
    assert check.holds and "relabel" in check.verdict


def test_two_equal_modes_that_are_no_relabelling_fail_the_comparison():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 3) ** 2, 0.5, observed=4.0)
        assert "does not hold for a" in pf.compare_posterior(pf.fit(), progressbar=False).verdict


def test_a_change_point_gets_its_probabilities():
    y = np.array([4, 6, 3, 2, 2, 0, 1])
    with pm.Model():
        k, rates = pm.DiscreteUniform("k", 1, 6), pm.Gamma("rates", 2, 1, shape=2)
        pm.Poisson("y", pt.where(np.arange(7) < k, rates[0], rates[1]), observed=y)
        tree = pf.sample_posterior(pf.fit(integrate=["k"]), 500, progressbar=False)

    def evidence(part):
        return special.gammaln(2 + part.sum()) - (2 + part.sum()) * np.log(1 + len(part))

    exact = special.softmax([evidence(y[:k]) + evidence(y[k:]) for k in range(1, 7)])
    assert_allclose(tree.probabilities["k"].sel(k_value=range(1, 7)), exact, atol=0.015)
    assert_allclose(np.bincount(tree.posterior["k"].values.ravel())[1:] / 2000, exact, atol=0.04)


@pytest.mark.parametrize("is_bounded", [True, False])
def test_each_rows_own_unknown_gets_its_probabilities(is_bounded):
    y, values = np.array([0, 1, 3, 2, 0, 1, 2, 3]), np.arange(4 if is_bounded else 40)
    with pm.Model():
        n = pm.Binomial("n", 3, 0.7, shape=8) if is_bounded else pm.Poisson("n", 4, shape=8)
        pm.Binomial("y", n, pm.Beta("p", 2, 2), observed=y)
        tree = pf.sample_posterior(pf.fit(integrate=["n"]), 500, progressbar=False)
    p, prior = (
        np.linspace(0.002, 0.998, 250),
        stats.binom(3, 0.7) if is_bounded else stats.poisson(4),
    )
    joint = stats.binom.pmf(y[:, None], values, p[:, None, None]) * prior.pmf(values)
    mass = joint.sum(2).prod(1) * p * (1 - p)
    exact = np.average(joint / joint.sum(2, keepdims=True), 0, mass)
    assert_allclose(tree.probabilities["n"].reindex(n_value=values).fillna(0), exact, atol=0.015)
    assert_allclose(tree.posterior["n"].mean(["chain", "draw"]), exact @ values, atol=0.15)


@pytest.mark.parametrize("count", [2, 3])
def test_an_improper_posterior_with_a_regular_mode_is_refused(count):
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=FIVE[:count])
        assert pf.fit().status == "regular"
        if count == 2:
            with pytest.raises(pf.ModelError, match="improper"):
                pf.sample_posterior(pf.fit())
        else:  # one more point makes it proper, with the tails of a Cauchy distribution
            exact = stats.cauchy(FIVE[:3].mean(), FIVE[:3].std())
            assert_follows(sampled(INDEPENDENCE)["mu"], exact.ppf)


def test_a_likelihood_that_levels_off_under_a_flat_prior_is_refused():
    with pm.Model():
        pm.StudentT("y", pm.HalfFlat("nu"), observed=[0.1, -0.5, 1.0, 3.5, -0.2, 0.6])
        with pytest.raises(pf.ModelError, match=r"improper.*`nu` grows"):
            pf.sample_posterior(pf.fit())


def test_the_probe_finds_a_tail_that_the_proposals_never_reach():
    """In one of 20 directions, 3% of the mass lies 30 standard deviations out."""

    def density(y):
        far = stats.norm.logpdf(y[:, 0], 30, 5) + np.log(0.03)
        return np.logaddexp(stats.norm.logpdf(y[:, 0]), far) - np.square(y[:, 1:]).sum(1) / 2

    rng, mixture = (
        np.random.default_rng(0),
        StudentMixture([Component(1, np.zeros(20), np.eye(20), 200)]),
    )
    y = mixture.draw(rng, 4000)
    trial = Trial.probed(density, Probe(mixture, np.eye(20)), y, density(y), 2000, rng)
    assert effective_count(trial.log_ratios) > 0.8 * len(y) and trial.efficiency < 0.01
    assert "seldom reach" in next(gaps(coverage(trial, 1)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("largest", [[1e300], [9.0] * 500])
def test_a_tail_that_cannot_be_fitted_counts_as_the_worst(largest):
    assert pareto_k(np.append(np.random.default_rng(0).normal(size=1000), largest)) == np.inf


def test_the_worst_of_many_coordinates_is_found():
    points = np.random.default_rng(0).normal(size=(4, 500, 300))
    assert mixing(points)["r_hat"] < 1.02
    points[2, :, 171] += 1
    assert mixing(points)["r_hat"] > 1.05


def test_nuts_takes_over_where_no_proposal_fits():
    y = np.arange(80) % 2
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 1.2, 1, shape=80), observed=y)
        tree = pf.sample_posterior(pf.fit(), 600, 2, progressbar=False)
    assert tree.attrs["method"].startswith("NUTS") and tree.sample_stats.attrs["reason"]
    assert_follows(
        tree.posterior["rate"][..., ::2].sum("rate_dim_0"), stats.gamma(48, scale=0.5).ppf
    )


@pytest.fixture(scope="module")
def conjugate():
    with pm.Model(coords={"day": list("mtwhf")}) as model:
        pm.Normal("y", pm.Normal("mu", 0, 0.5), 1, observed=FIVE / 4, dims="day")
    return model, pf.fit(model), stats.norm(19 / 36, 1 / 3)


@pytest.mark.parametrize(
    ("options", "by"),
    [({"method": "nuts"}, "nutpie"), ({"tune": 200}, "nutpie"), ({"init": "adapt_diag"}, "PyMC")],
)
def test_nuts_can_be_forced(conjugate, options, by):
    tree = pf.sample_posterior(conjugate[1], 800, 2, progressbar=False, **options)
    assert tree.attrs["method"] == f"NUTS ({by})"
    assert_follows(tree.posterior["mu"], conjugate[2].ppf)


def test_a_poor_run_of_nuts_is_refused(conjugate):
    with pytest.raises(pf.ModelError, match="effective draws"):
        pf.sample_posterior(conjugate[1], 20, 2, progressbar=False, tune=20)


def test_arviz_and_pymc_take_the_draws(conjugate):
    model, fit, _ = conjugate
    tree = pf.sample_posterior(fit, log_likelihood=True)
    y = FIVE / 4
    exact = stats.norm.logpdf(y, (y.sum() - y) / 8, np.sqrt(9 / 8)).sum()
    assert_allclose(az.loo(tree).elpd, exact, atol=0.05)
    assert_allclose(pf.compare({"m": fit}, loo="posterior")["elpd_loo"], exact, atol=0.05)
    options = {"progressbar": False, "random_seed": 0, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    new = pm.sample_posterior_predictive(tree, model, **options).posterior_predictive["y"]
    assert_follows(new.sel(day="w"), stats.norm(19 / 36, np.sqrt(10 / 9)).ppf)


def test_a_seed_repeats_and_any_shape_is_given(conjugate):
    a, b, c = (pf.sample_posterior(conjugate[1], 7, 1, seed).posterior["mu"] for seed in (1, 1, 2))
    assert a.shape == (1, 7) and (a != c).all()
    assert_array_equal(a, b)


@pytest.mark.parametrize("bad", [{"draws": 0}, {"chains": 1.5}, {"method": "hmc"}, {"step": None}])
def test_bad_arguments_are_named(conjugate, bad):
    with pytest.raises(pf.ModelError, match=f"`{next(iter(bad))}`"):
        pf.sample_posterior(conjugate[1], **bad)


def test_importance_sampling_corrects_the_evidence():
    with pm.Model():
        pm.Poisson("y", pm.Gamma("rate", 0.5, 1), observed=[0, 0])
        fit = pf.fit(jacobian=True)
    exact, found = -0.5 * np.log(3), pf.log_evidence(fit, "importance")
    assert abs(found.value - exact) < 4 * found.mcse < 0.04 < abs(pf.log_evidence(fit) - exact)


def test_the_corrected_evidence_integrates_the_effects_exactly():
    y = np.array([0, 2, 1, 0, 2, 2, 0, 0, 2, 1])
    with pm.Model():
        pm.Binomial("y", 2, logit_p=pm.Normal("u", pm.Normal("mu"), 3, shape=10), observed=y)
        found = pf.log_evidence(pf.fit(integrate=["u"], quadrature=1), "importance", draws=1000)
    z = np.linspace(-7, 7, 281)
    cells = stats.norm.pdf(z) * (z[1] - z[0])
    each = stats.binom.pmf(y[:, None, None], 2, special.expit(z[:, None] + 3 * z)) @ cells
    assert abs(found.value - np.log(each.prod(0) @ cells)) < 4 * found.mcse < 0.08


def test_integrated_coefficients_of_a_raw_year_have_their_exact_posterior():
    rng, group = np.random.default_rng(0), np.arange(24) % 6
    year = rng.uniform(2000, 2020, 24)
    X, y = np.vander(year, 3, increasing=True), rng.normal(size=6)[group] + rng.normal(size=24)
    with pm.Model():
        b, u = pm.Flat("b", shape=3), pm.Normal("u", 0, pm.HalfNormal("tau"), shape=6)
        pm.Deterministic("middle", b @ [1, 2010, 2010**2])
        pm.Normal("y", X @ b + u[group], 1, observed=y)
        fit = pf.fit(integrate=["u", "b"], fixed={"tau": 1.0}, progressbar=False)
    centred = np.vander(year - 2010, 3, increasing=True)
    precision = np.linalg.inv(np.eye(24) + (group[:, None] == group))
    covariance = np.linalg.inv(centred.T @ precision @ centred)
    draws = pf.sample_posterior(fit, 500, progressbar=False).posterior["middle"]
    assert draws.mean() == pytest.approx((covariance @ centred.T @ precision @ y)[0], abs=0.05)
    assert draws.std() == pytest.approx(covariance[0, 0] ** 0.5, rel=0.07)
