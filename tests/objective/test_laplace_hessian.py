"""The Hessian of the Laplace approximation by formula, against differences of its value."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special
from statsmodels.tools.numdiff import approx_hess3

import pointfit as pf
from pointfit.objective import laplace_hessian
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem

GROUPS = 12


def centred(name, size):
    return pm.Normal(name, 0, pm.HalfNormal(f"sd_{name}"), shape=size)


def counts(eta, group, x, rng):
    mean = pt.exp(eta + centred("u", GROUPS)[group])
    y = rng.poisson(rng.gamma(2, 2, len(x)))
    pm.NegativeBinomial("y", mu=mean, alpha=pm.Gamma("alpha", 2, 1), observed=y)


def scaled(eta, group, x, rng):
    u = pm.Normal("u", shape=GROUPS)[group] * pm.HalfNormal("sd")
    pm.Bernoulli("y", p=pm.math.invprobit(eta + u), observed=rng.integers(2, size=len(x)))


def spread(eta, group, x, rng):
    u = centred("u", GROUPS)[group]
    pm.Normal("y", eta + u, pt.exp(pm.Normal("c") * x + u / 2), observed=rng.normal(size=len(x)))


def crossed(eta, group, x, rng):
    both = centred("u", GROUPS)[group] + centred("v", 5)[rng.integers(5, size=len(x))]
    pm.Bernoulli("y", logit_p=eta + both, observed=rng.integers(2, size=len(x)))


def slopes(eta, group, x, rng):
    chol = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.Exponential.dist(1))[0]
    u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(GROUPS, 2))[group]
    pm.Poisson("y", pt.exp(eta + u[:, 0] + u[:, 1] * x), observed=rng.poisson(2, len(x)))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("declare", [counts, scaled, spread, crossed, slopes])
def test_the_formula_equals_differences(declare, is_weighted, monkeypatch):
    rng = np.random.default_rng(5)
    X, group = rng.normal(size=(90, 7)) / 2, np.arange(90) % GROUPS
    with pm.Model() as model:
        declare(X @ pm.Normal("b", shape=7), group, X[:, 0], rng)
    names = tuple(name for name in "uv" if name in model.named_vars)
    weights = rng.integers(3, size=90) if is_weighted else None
    problem = build_problem(model, Request(integrate=names, weights=weights, quadrature=1), None)
    laplace = problem.integral.laplace
    x = laplace.start + rng.normal(0, 0.1, laplace.size)
    free = np.setdiff1d(np.arange(len(x)), laplace.coordinates)[1:]

    def value(z):
        return laplace.value(_placed(z, free, x))

    # A whole basis of probes makes the trace exact, and small chunks exercise their seams.
    size = len(laplace.coordinates)
    monkeypatch.setattr(laplace_hessian, "_signs", lambda *_: np.sqrt(size) * np.eye(size))
    monkeypatch.setattr(laplace_hessian, "_CHUNK_ENTRIES", 300)
    peak = laplace.peak(x)
    found = laplace_hessian.estimate_hessian(laplace.effects, peak.x, peak.factor, free)
    np.testing.assert_allclose(found.hessian, approx_hess3(x[free], value, 2e-3), atol=2e-4)


def _placed(z, free, x):
    point = x.copy()
    point[free] = z
    return point


def test_errors_of_a_large_crossed_model_are_those_of_its_likelihood():
    """Here the coefficients' traces are estimated, and the scales' columns are differenced."""
    rng, rows = np.random.default_rng(1), 60_000
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, 8))])
    first, second = rng.integers(1500, size=rows), rng.integers(100, size=rows)
    eta = 0.4 * X[:, 1] + rng.normal(size=1500)[first] + rng.normal(0, 0.5, 100)[second]
    with pm.Model():
        both = centred("u", 1500)[first] + centred("v", 100)[second]
        y = rng.random(rows) < special.expit(eta)
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", shape=9) + both, observed=y * 1)
        fit = pf.fit(flat=True, integrate=["u", "v"], quadrature=1)
    solution = fit.solution("The test")
    laplace, x = solution.problem.integral.laplace, solution.x
    free = np.setdiff1d(np.arange(len(x)), laplace.coordinates)
    peak = laplace.peak(x)
    estimate = laplace_hessian.estimate_hessian(laplace.effects, peak.x, peak.factor, free)
    assert set(np.flatnonzero(np.isfinite(laplace.strides[free]))) <= set(estimate.noisy_columns())
    assert len(estimate.noisy_columns()) <= 3
    hessian = laplace.evaluate(x, 2, free).hessian
    steps = np.linalg.inv(np.linalg.cholesky(-hessian)).T @ rng.normal(size=(len(free), 3)) / 100
    for step in steps.T:
        ends = [laplace.evaluate(_placed(x[free] + s, free, x), 1, free) for s in (step, -step)]
        change = (ends[0].gradient - ends[1].gradient) / 2
        np.testing.assert_allclose(np.linalg.solve(hessian, change) / step, 1, rtol=2e-3)
