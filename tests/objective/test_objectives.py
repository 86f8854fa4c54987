"""What every kind of objective must do, whatever it wraps."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime

from pointfit.objective.base import Objective, Units
from pointfit.objective.request import Request
from pointfit.objective.wrapper import Wrapper
from pointfit.optimize.setup import build_problem
from pointfit.terms.general import GeneralTerm

RNG = np.random.default_rng(1)
GROUP, X = np.arange(40) % 5, RNG.normal(size=40)
COUNTS = RNG.poisson(np.exp(0.5 + X / 2))


def penalised():
    u = pm.Flat("u", shape=5)
    pm.Potential("penalty", -((u / pm.HalfFlat("tau")) ** 2))
    return u[GROUP]


def effects():
    return pm.Normal("u", 0, pm.HalfFlat("tau"), shape=5)[GROUP]


def labels():
    return pm.Flat("gap") * pm.Bernoulli("z", 0.4, shape=40)


def both():
    return effects() + pm.Flat("gap") * pm.Bernoulli("z", 0.4)


# What each kind adds to the linear predictor, and its request.
KINDS = {
    "joint": (lambda: 0, {}),
    "weighted": (lambda: 0, {"weights": np.arange(40) % 3}),
    "Jeffreys": (lambda: 0, {"jeffreys": True}),
    "Laplace": (effects, {"integrate": ("u",)}),
    # Louis's Hessian is as accurate as its rule, so a rule that is coarse has it differenced.
    "coarse quadrature": (effects, {"integrate": ("u",), "quadrature": 3}),
    "quadrature": (effects, {"integrate": ("u",), "quadrature": 15}),
    "normalised": (penalised, {"integrate": ("u",), "potentials": {"penalty": "prior"}}),
    "summed": (labels, {"integrate": ("z",)}),
    "summed and integrated": (both, {"integrate": ("u", "z")}),
}


@pytest.fixture(params=KINDS, scope="module")
def model_and_request(request):
    latent, options = KINDS[request.param]
    with pm.Model() as model:
        slope = pm.Laplace("slope", 0, 1) * pm.HalfNormal("size", default_transform=None)
        level = pm.Flat("level", shape=2)
        # A determinant takes the general route, whose derivatives need their check.
        pm.Potential("general", -pt.linalg.det(pt.outer(level, level) + 9 * np.eye(2)))
        mean = level[GROUP % 2] + slope * X + pm.Flat("bend") * X**2 * 0.1 + latent()
        pm.Poisson("y", pt.exp(mean), observed=COUNTS)
    potentials = {"general": "prior"} | options.get("potentials", {})
    fixed = {"size": 1.0} if options.get("jeffreys") else {}
    return model, Request(**options | {"potentials": potentials, "fixed": fixed})


@pytest.fixture
def posed(model_and_request):
    """A new objective, some points, and the coordinates that it is a function of."""
    problem = build_problem(*model_and_request, {})
    free = np.setdiff1d(np.arange(problem.parameters.size), problem.objective.latent.coordinates)
    return problem.objective, problem.parameters.generic_points(3), free


@np.errstate(all="ignore")
def test_same_answer_after_any_history(posed):
    objective, (x, near, other), free = posed
    first = objective.evaluate(x, 2, free)
    objective.evaluate(8 * near, 2, free)
    objective.evaluate(other, 1, free[:2])
    objective.value(-50 * near)
    objective.likelihood().value(other)
    for before, after in zip(first, objective.evaluate(x, 2, free), strict=True):
        assert_allclose(
            after, before, rtol=1e-7, atol=1e-4 * np.abs(before).max() * (np.ndim(before) == 2)
        )


def test_derivatives_are_those_of_the_value(posed):
    objective, (x, *_), free = posed

    def at(z, order):
        point = x.copy()
        point[free] = z
        return objective.evaluate(point, order, free)[order]

    _, gradient, hessian = objective.evaluate(x, 2, free)
    assert_allclose(gradient, approx_fprime(x[free], at, 1e-5, (0,), centered=True), atol=1e-4)
    assert_allclose(hessian, approx_fprime(x[free], at, 1e-3, (1,), centered=True), atol=0.02)
    basis = np.random.default_rng(0).normal(size=(len(free), 2)) / 10
    along = objective.evaluate(x, 2, free, basis)
    assert_allclose(along.gradient, gradient @ basis, atol=1e-6)
    assert_allclose(along.hessian, basis.T @ hessian @ basis, atol=1e-3)


def test_breakpoints_are_kept(posed):
    objective, (x, *_), _ = posed
    found = {(breakpoint.name, breakpoint.kind) for breakpoint in objective.breakpoints(x)}
    assert ("slope", "kink") in found
    assert ("size", "inequality") in found or type(
        objective
    ).__name__ == "Jeffreys"  # which fixes it


def test_check_of_derivatives_is_kept(posed, monkeypatch):
    objective, (x, *_), _ = posed
    assert not objective.check_derivatives(x)
    monkeypatch.setattr(GeneralTerm, "check_derivatives", lambda *_: True)
    assert objective.check_derivatives(x)


def test_wrapper_passes_on_all_but_the_shortcuts():
    members = {name for part in (Objective, Units) for name in vars(part) if name[0] != "_"}
    shortcuts = {"subsamples", "head_start", "rough_derivatives", "remember", "uncorrected"}
    derived = {"value", "reduce", "weight_totals"}  # from the wrapper's own members
    assert members - set(vars(Wrapper)) == shortcuts | derived | {"evaluate"}
    assert Objective.__abstractmethods__ == {n for n in vars(Objective) if n[0] != "_"} - {"value"}
