"""Laplace's error is measured, and removed by default."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pointfit as pf
from pointfit import maximisation
from pointfit.diagnose import integration_place
from pointfit.objective.importance import weighted_draws
from pointfit.objective.request import Request
from pointfit.objective.rules import Rule
from pointfit.optimize.setup import build_problem

GRID = np.linspace(-8, 8, 161)
LOG_WEIGHTS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


class Pairs:
    """Two binary rows in each group, with their exact MLE."""

    def __init__(self, groups=150):
        rng = np.random.default_rng(5)
        self.x = rng.normal(size=(groups, 2))
        self.y = rng.binomial(1, special.expit(self.x + rng.normal(0, 2.5, (groups, 1))))

    def solve(self):
        found = optimize.minimize(lambda theta: -self.loglik(*theta), [0, 1, 2])
        self.mle, self.top = found.x, -found.fun
        return self

    def loglik(self, a, b, tau):
        eta = (a + b * self.x)[..., None] + tau * GRID
        rows = special.log_expit(eta * (2 * self.y[..., None] - 1))
        return special.logsumexp(rows.sum(1) + LOG_WEIGHTS, axis=1).sum()

    def model(self, centred=True, crossed=False):
        """The crossed effect is too small to matter, but it links all the groups."""
        with pm.Model() as model:
            eta, tau = pm.Flat("a") + pm.Flat("b") * self.x, pm.HalfFlat("tau")
            u = pm.Normal("u", 0, tau if centred else 1, shape=len(self.x))
            eta += (u if centred else tau * u)[:, None]
            if crossed:
                eta += pm.Normal("v", 0, 1e-3, shape=7)[np.arange(self.x.size).reshape(-1, 2) % 7]
            pm.Bernoulli("y", logit_p=eta, observed=self.y)
        return model

    def distance(self, fit):
        pairs = zip(["a", "b", "tau"], self.mle, strict=True)
        return max(abs(fit.estimate[n] - exact) / fit.se[n] for n, exact in pairs)


@pytest.fixture(scope="module")
def pairs():
    return Pairs().solve()


@pytest.fixture(scope="module")
def crossed(pairs):
    model = pairs.model(crossed=True)
    return model, pf.fit(model, integrate=["u", "v"])


def kinds(fit):
    return [finding.kind for finding in fit.findings]


@pytest.mark.parametrize("centred", [True, False])
def test_binary_pairs_get_more_nodes(pairs, centred):
    fit = pf.fit(pairs.model(centred), integrate=["u"])
    assert pairs.distance(fit) < 0.1 and fit.loglik == pytest.approx(pairs.top, abs=0.1)
    assert "adaptive quadrature" in str(fit) and not fit.findings


@pytest.mark.parametrize("points", [1, 2])
def test_a_coarse_rule_is_obeyed_with_a_finding(pairs, points):
    fit = pf.fit(pairs.model(), integrate=["u"], quadrature=points)
    assert pairs.distance(fit) > 0.5 and kinds(fit) == ["approximation"]


def test_crossed_effects_get_expectation_propagation(pairs, crossed):
    model, fit = crossed
    assert pairs.distance(fit) < 0.1 and fit.loglik == pytest.approx(pairs.top, abs=0.2)
    assert "expectation propagation" in str(fit)
    assert kinds(pf.fit(model, integrate=["u", "v"], quadrature=1)) == ["approximation"]


def test_a_saved_fit_keeps_its_method(crossed, tmp_path):
    model, fit = crossed
    pf.save(fit, tmp_path / "fit.nc")
    loaded = pf.load(tmp_path / "fit.nc", model)
    assert loaded.solution("").problem.request.rule == fit.solution("").problem.request.rule != ()
    assert loaded.solution("").maximum.value == pytest.approx(fit.logp, abs=1e-6)


def test_profiles_and_tests_use_the_finer_method(pairs):
    model = pairs.model()
    fit = pf.fit(model, integrate=["u"])
    upper = pf.profile(fit, "tau", ci_prob=0.9).table["upper"].item()
    held = optimize.minimize(lambda ab: -pairs.loglik(*ab, upper), pairs.mle[:2])
    assert 2 * (pairs.top + held.fun) == pytest.approx(stats.chi2.ppf(0.9, 1), abs=0.2)
    # Laplace's method serves the smaller fit, and its log-likelihood must still compare.
    small = pf.fit(model, integrate=["u"], fixed={"tau": 0.5})
    exact = optimize.minimize(lambda ab: -pairs.loglik(*ab, 0.5), pairs.mle[:2])
    assert "Laplace" in str(small)
    assert pf.lr_test(small, fit).statistic == pytest.approx(2 * (pairs.top + exact.fun), abs=0.25)


def test_a_walk_with_heavy_tailed_steps(rng):
    y = np.cumsum(0.3 * rng.standard_t(3, 120)) + rng.normal(0, 0.5, 120)
    with pm.Model():
        steps = pm.StudentT.dist(3, 0, sigma=pm.HalfFlat("scale"))
        x = pm.RandomWalk("x", innovation_dist=steps, init_dist=pm.Normal.dist(0, 10), shape=120)
        pm.Normal("y", x, pm.HalfFlat("noise"), observed=y)
        fit = pf.fit(integrate=["x"])
    grid, width = np.linspace(y.min() - 3, y.max() + 3, 300, retstep=True)

    def filtered(theta):
        moves = stats.t.pdf(grid - grid[:, None], 3, scale=theta[0]) * width
        belief, total = stats.norm.pdf(grid, 0, 10) * width, 0.0
        for seen in stats.norm.pdf(y[:, None], grid, theta[1]):
            total += np.log(mass := belief @ seen)
            belief = moves @ (belief * seen / mass)
        return total

    found, se = ([own[n].item() for n in ("scale", "noise")] for own in (fit.estimate, fit.se))
    exact = optimize.minimize(lambda z: -filtered(found + z * se), [0, 0], tol=1e-3)
    assert np.abs(exact.x).max() < 0.2 and fit.loglik == pytest.approx(-exact.fun, abs=0.3)


def counts(rng, groups, size, crossed):
    group, other = np.repeat(np.arange(groups), size), rng.integers(crossed, size=groups * size)
    y = rng.poisson(np.exp(rng.normal(0.5, 0.8, groups)[group] + rng.normal(size=crossed)[other]))
    with pm.Model() as model:
        u = pm.HalfFlat("s") * pm.Normal("u", shape=groups)
        v = pm.Normal("v", pm.Flat("a"), pm.HalfFlat("t"), shape=crossed)
        pm.NegativeBinomial("y", mu=pt.exp(u[group] + v[other]), alpha=pm.HalfFlat("k"), observed=y)
    return model


def test_the_gradient_of_expectation_propagation_is_exact(rng):
    model, weights = counts(rng, 20, 3, 5), rng.integers(3, size=60)
    problem = build_problem(model, Request(integrate=("u", "v"), weights=weights), {})
    objective, x = problem.integral.objective(Rule("propagation", 65)), problem.parameters.start
    free = np.setdiff1d(np.arange(len(x)), objective.latent.coordinates)
    with np.errstate(all="ignore"):
        steps = 1e-4 * np.eye(len(x))[free]
        slopes = [(objective.value(x + step) - objective.value(x - step)) / 2e-4 for step in steps]
        assert_allclose(objective.evaluate(x, 1, free).gradient, slopes, rtol=1e-5, atol=1e-6)


def test_a_large_model_keeps_the_hessian_that_its_steps_confirm(rng, monkeypatch):
    group, other = np.repeat(np.arange(400), 12), rng.integers(30, size=4800)
    y = rng.binomial(1, special.expit(rng.normal(0, 0.7, 400)[group] + rng.normal(size=30)[other]))
    with pm.Model():
        u = pm.Normal("u", pm.Flat("a"), pm.HalfFlat("s"), shape=400)
        pm.Bernoulli("y", logit_p=u[group] + pm.Normal("v", shape=30)[other], observed=y)
        monkeypatch.setattr(integration_place, "MEASURING", 0)
        carried = pf.fit(integrate=["u", "v"])
    solution = carried.solution("")
    assert not solution.maximum.ascent.quadratic.at.gradient.any()
    certified = maximisation.refit(solution.problem, solution.x, solution.initial)
    assert abs(carried.estimate["s"] - certified.estimate["s"]) < 1e-3 * certified.se["s"]
    assert carried.se["s"] == pytest.approx(certified.se["s"].item(), rel=0.02)


def test_effects_that_no_index_carries_are_sampled():
    y = np.array([0, 0, 5, 9, 4, 1, 0, 0, 1, 0, 3, 7, 6, 1, 0, 0])
    with pm.Model():
        rates = pt.exp(pm.Normal("u", 0, pm.HalfFlat("s"), shape=len(y)))
        pm.Poisson("y", rates + rates[np.roll(np.arange(len(y)), 1)], observed=y)
        fit, plain = (pf.fit(integrate=["u"], quadrature=points) for points in (None, 1))

    def exact(s):
        # The effects form a ring, so the integral is the trace of a product of matrices.
        rates = np.exp(s * GRID)
        steps = [stats.poisson.pmf(own, rates + rates[:, None]) for own in y]
        return np.log(np.trace(np.linalg.multi_dot(steps * np.exp(LOG_WEIGHTS))))

    best = optimize.minimize_scalar(lambda s: -exact(s), (0.8, 1.5), tol=1e-4)
    errors = [abs(own.estimate["s"] - best.x) / fit.se["s"] for own in (fit, plain)]
    assert errors[0] < 0.1 < errors[1] and "importance sampling" in str(fit)


def test_weighted_draws_give_the_posterior_of_the_effects():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("u", 9, pm.HalfFlat("rate")), observed=3)
    problem = build_problem(model, Request(integrate=("u",)), {})
    noise = stats.norm.ppf((np.arange(4000)[None] + 0.5) / 4000)
    draws = weighted_draws(problem.integral.laplace, problem.parameters.start, noise)
    mean = special.softmax(draws.log_weights) @ np.exp(draws.effects[0])
    assert mean == pytest.approx((9 + 3) / 2, rel=2e-3)


def test_an_error_that_cannot_be_removed_is_refused(monkeypatch):
    monkeypatch.setattr(integration_place, "_MOST_REMOVING", 0)
    with pytest.raises(pf.FitError, match="quadrature=1"):
        pf.fit(Pairs(4000).model(crossed=True), integrate=["u", "v"])


def test_groups_behind_a_matrix_product(pairs):
    with pm.Model():
        u = np.eye(len(pairs.x))[::-1] @ (pm.HalfFlat("tau") * pm.Normal("u", shape=len(pairs.x)))
        eta = pm.Flat("a") + pm.Flat("b") * pairs.x + u[:, None]
        pm.Bernoulli("y", logit_p=eta, observed=pairs.y)
        fit = pf.fit(integrate=["u"])
    assert pairs.distance(fit) < 0.1 and "adaptive quadrature" in str(fit)


def test_a_limit_keeps_its_verdict_under_the_finer_method():
    pairs = Pairs(60).solve()
    with pairs.model(crossed=True) as model:
        pm.Bernoulli("sure", logit_p=pm.Flat("c") + model["v"], observed=np.ones(7))
        fit = pf.fit(integrate=["u", "v"])
    assert (fit.status, fit.estimate["c"]) == ("infinite", np.inf) and pairs.distance(fit) < 0.1
