"""Quadrature and sums over counts, whose derivatives come from their nodes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from differencing import agrees
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf
from pointfit.objective.quadrature import Quadrature
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem


def slopes(rng):
    """Groups of two effects or one, rows with none, and coefficients that are not linear."""
    group, x = rng.integers(12, size=70), rng.normal(size=(70, 3))
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("m"), pm.HalfFlat("s"), shape=12)
        v = pm.StudentT("v", 30, sigma=pm.HalfFlat("t"), shape=8)
        eta = x @ pt.tanh(pm.Flat("b", shape=3)) + u[group] * (np.arange(70) > 5)
        pm.Poisson("y", pt.exp(eta), observed=rng.poisson(2, 70))
        pm.Poisson("z", pt.exp(u[group % 8] + v[group % 8] * x[:, 0]), observed=rng.poisson(2, 70))
    return model, ("u", "v"), {name: rng.integers(3, size=70) for name in "y"}


def many_items(rng):
    """Each person meets few of the parameters."""
    person, item = np.repeat(np.arange(60), 2), rng.integers(50, size=120)
    with pm.Model() as model:
        eta = pm.Normal("b", shape=50)[item] + pm.HalfFlat("s") * pm.Normal("u", shape=60)[person]
        pm.Bernoulli("y", logit_p=eta, observed=rng.integers(2, size=120))
    return model, ("u",), None


@pytest.mark.parametrize("points", [1, 2, 5, 25])
@pytest.mark.parametrize("make", [slopes, many_items])
@np.errstate(all="ignore")
def test_derivatives_of_quadrature(make, points, rng):
    model, names, weights = make(rng)
    problem = build_problem(model, Request(integrate=names, weights=weights), {})
    laplace, x = problem.objective, problem.parameters.start + 0.1
    own, free = Quadrature(laplace, points), np.setdiff1d(np.arange(len(x)), laplace.coordinates)
    step = np.zeros(len(x))
    step[free] = 1e-4 * rng.normal(size=len(free))
    here = own.evaluate(x, 2 if points == 25 else 1, free)
    ahead, behind = (own.evaluate(x + k * step, 1, free) for k in (1, -1))
    assert here.gradient @ step[free] == pytest.approx((ahead.value - behind.value) / 2, 1e-6)
    if points == 1:
        assert here.value == pytest.approx(laplace.value(x), abs=1e-7)
    if points == 25:
        assert_allclose(
            here.hessian @ step[free], (ahead.gradient - behind.gradient) / 2, atol=1e-8
        )
        scores = next(own.scores(x, np.eye(len(x))[:, free]))
        total = scores.sum(0) if own.weights is None else own.weights @ scores
        assert_allclose(total, own.likelihood().evaluate(x, 1, free).gradient, atol=1e-9)


def test_hundreds_of_groups_of_two_effects(rng):
    """Quadrature of a Gaussian is exact, whatever order the sparse factor takes."""
    x, y = rng.normal(size=(2, 200, 3))
    with pm.Model():
        u = pm.Normal("u", 0, [1, 2], shape=(200, 2))
        pm.Normal("y", pm.Flat("a") + u[:, :1] + u[:, 1:] * x, 1, observed=y)
        fit = pf.fit(integrate=["u"], quadrature=4)
    covariances = 1 + 4 * x[:, :, None] * x[:, None] + np.eye(3)
    mean = np.full(3, fit.estimate["a"])
    rows = [stats.multivariate_normal.logpdf(*own) for own in zip(y, [mean] * 200, covariances)]  # noqa: B905
    assert fit.loglik == pytest.approx(sum(rows), abs=1e-7)


@pytest.mark.parametrize("is_wide", [True, False])
def test_graded_responses_in_wide_and_long_form(is_wide, rng):
    y = np.digitize(1.5 * rng.normal(size=(80, 1)) + rng.logistic(size=(80, 12)), [-1, 1])
    person, item = np.indices(y.shape).reshape(2, -1)
    with pm.Model():
        eta, low = pm.HalfFlat("a") * pm.Normal("t", shape=80), pm.Flat("low")
        cuts = pt.stack([low, low + pm.HalfFlat("gap")]) + np.linspace(-0.2, 0.2, 12)[:, None]
        eta, cuts, seen = (
            (eta[:, None], cuts, y) if is_wide else (eta[person], cuts[item], y.ravel())
        )
        pm.OrderedLogistic("y", eta, cuts, observed=seen, compute_p=False)
        fit = pf.fit(integrate=["t"], quadrature=15)
    z = np.linspace(-6, 6, 121)

    def loglik(a, low, gap):
        cuts = np.array([low, low + gap]) + np.linspace(-0.2, 0.2, 12)[:, None]
        chances = np.diff(special.expit(cuts - a * z[:, None, None]), prepend=0, append=1)
        return np.log(0.1 * stats.norm.pdf(z) @ chances[:, np.arange(12), y].prod(-1))

    agrees(fit, loglik)


def test_a_hessian_from_too_few_nodes_is_replaced(rng):
    y = rng.binomial(2, special.expit(rng.normal(0, 4, 100)))
    with pm.Model():
        pm.Binomial("y", 2, logit_p=pm.Normal("u", 0, pm.HalfFlat("s"), shape=100), observed=y)
        fit = pf.fit(integrate=["u"], quadrature=5)
        s, se = fit.estimate["s"].item(), fit.se["s"].item()
        near = [
            pf.fit(integrate=["u"], quadrature=5, fixed={"s": s + k * se}) for k in (-0.02, 0.02)
        ]
    assert 2 * fit.loglik - sum(own.loglik for own in near) == pytest.approx(0.02**2, rel=0.01)


def abundance(rng, prior):
    y = rng.binomial(rng.poisson(rng.gamma(3, 3, (40, 1))), 0.6, (40, 3))
    with pm.Model():
        pm.Binomial("y", prior(pm.HalfFlat("mean"))[:, None], pm.Uniform("p", 0, 1), observed=y)
        return pf.fit(integrate=["n"]), y


COUNTS = {
    "Poisson": (lambda m: pm.Poisson("n", m, shape=40), stats.poisson),
    "heavy tail": (
        lambda m: pm.NegativeBinomial("n", mu=m, alpha=1, shape=40),
        lambda m: stats.nbinom(1, 1 / (1 + m)),
    ),
    "bounded": (
        lambda m: pm.Binomial("n", 50, m / (50 + m), shape=40),
        lambda m: stats.binom(50, m / (50 + m)),
    ),
}


@pytest.mark.parametrize("name", COUNTS)
def test_abundance_is_summed_out(name, rng):
    prior, exact = COUNTS[name]
    (fit, y), n = abundance(rng, prior), np.arange(120)

    def loglik(mean, p):
        return np.log(stats.binom.pmf(y[..., None], n, p).prod(1) @ exact(mean).pmf(n))

    agrees(fit, loglik)


def test_resampling_the_units_of_a_sum(rng):
    fit, y = abundance(rng, COUNTS["Poisson"][0])
    solution, n, weights = fit.solution(""), np.arange(120), rng.integers(3, size=40)
    units, x, free = solution.problem.objective.units, solution.x + 0.1, np.arange(2)
    mean, p = (own.item() for own in solution.problem.natural(x).values())
    by_site = np.log(stats.binom.pmf(y[..., None], n, p).prod(1) @ stats.poisson.pmf(n, mean))
    with np.errstate(all="ignore"):
        weighted = units.reweighted(units.labels(weights).astype(float))
        here, there = weighted.evaluate(x, 2, free), weighted.evaluate(x + 1e-6, 1, free)
        scores = next(units.scores(x, np.eye(2)))
    assert here.value == pytest.approx(weights @ by_site)
    assert_allclose(here.gradient, units.labels(weights) @ scores)
    assert_allclose(here.hessian.sum(1), (there.gradient - here.gradient) / 1e-6, rtol=1e-4)


@pytest.mark.parametrize("mean", [3, 3e6])
def test_a_thinned_count_is_poisson_at_any_size(mean, rng):
    y = rng.poisson(mean, 20)
    with pm.Model():
        pm.Binomial("y", pm.Poisson("n", pm.HalfFlat("mean"), shape=20), 0.25, observed=y)
        fit = pf.fit(integrate=["n"])
    assert_allclose(fit.estimate["mean"], 4 * y.mean(), rtol=1e-6)
    assert_allclose(fit.se["mean"], 4 * np.sqrt(y.mean() / 20), rtol=1e-3)
    assert fit.loglik == pytest.approx(stats.poisson.logpmf(y, y.mean()).sum(), abs=1e-5)


def test_two_counts_in_a_row(rng):
    y = rng.poisson(5, 30)
    with pm.Model():
        births = pm.Poisson("births", pm.HalfFlat("mean"), shape=30)
        pm.Binomial("y", births + pm.Poisson("arrivals", 2, shape=30), 0.5, observed=y)
        fit = pf.fit(integrate=["births", "arrivals"])
    agrees(fit, lambda mean: stats.poisson.logpmf(y, (mean + 2) / 2))


def test_a_second_mode_beyond_a_valley_is_found():
    y, n = np.array([150.0, 120, 144]), np.arange(600)[:, None]
    with pm.Model():
        count = pm.Poisson("n", pm.HalfFlat("mean", initval=60), shape=3)
        halves = [pm.Normal.dist(count, 0.5), pm.Normal.dist(2 * count, 0.5)]
        pm.Mixture("y", [0.5, 0.5], halves, observed=y)
        fit = pf.fit(integrate=["n"], fixed={"mean": 100})
    given = (stats.norm.pdf(y, n, 0.5) + stats.norm.pdf(y, 2 * n, 0.5)) / 2
    assert fit.loglik == pytest.approx(np.log(stats.poisson.pmf(n[:, 0], 100) @ given).sum())
