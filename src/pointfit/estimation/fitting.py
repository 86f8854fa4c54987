"""`fit`: from a PyMC model to a certified maximum."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm

from pointfit.errors import Finding, ModelError, listing
from pointfit.estimation.datasets import Readings, bounds
from pointfit.estimation.findings import describe, explain, status_of
from pointfit.estimation.frugal import certify_frugally
from pointfit.estimation.hierarchy import reject_unintegrated_effects
from pointfit.estimation.information import past_kinks
from pointfit.estimation.knots import past_knots
from pointfit.estimation.layout import Layout
from pointfit.estimation.posing import pose
from pointfit.estimation.preparation import build_face, prepare
from pointfit.estimation.progress import progress
from pointfit.estimation.result import Description, Fit, Mode
from pointfit.estimation.search import Search, search
from pointfit.estimation.solution import Solution
from pointfit.estimation.verdict import Failure
from pointfit.graph.covariates import covariates
from pointfit.graph.labels import as_dataset
from pointfit.graph.parameters import by_name
from pointfit.numerics.types import Array
from pointfit.objective.face import Face
from pointfit.objective.problem import Problem
from pointfit.objective.request import Request, names_in

type Seed = int | np.random.Generator | None


def fit(
    model: pm.Model | None = None,
    *,
    flat: bool | Sequence[str] = False,
    fixed: Mapping[Any, Any] | None = None,
    integrate: Sequence[str] | None = None,
    quadrature: int = 1,
    potentials: Mapping[str, str] | None = None,
    weights: Any = None,
    data: Mapping[str, Any] | None = None,
    initvals: Mapping[Any, Any] | None = None,
    starts: int | None = None,
    jacobian: bool = False,
    jeffreys: bool = False,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Fit:
    """Find the MLE if every prior is flat, and otherwise the MAP.

    Parameters
    ----------
    model : pymc.Model, optional
        By default, the model of the enclosing ``with`` block. It is never changed.
    flat : bool or list of str
        Drop all priors, or the named ones, and keep their supports.
    fixed : dict, optional
        Hold variables or elements at these values, as in ``{"sigma": 1.0, "beta[2]": 0.0}``.
    integrate : list of str, optional
        Random effects, missing values or discrete unknowns to integrate out. An empty list
        asks for the joint local mode of a hierarchical model.
    quadrature : int
        Gauss-Hermite points for each integrated effect; 1 is the Laplace approximation.
    potentials : dict, optional
        Whether each Potential is ``"likelihood"`` or ``"prior"``. Needed beside observed variables.
    weights : array or dict of arrays, optional
        A frequency weight for each row, or such weights by observed variable.
    data : dict, optional
        New values for ``pm.Data`` containers or observed variables: NumPy, pandas or Dask.
    initvals : dict, optional
        A starting point, on the natural scale.
    starts : int, optional
        How many starts to try. By default, several unless the objective is known to be concave.
    jacobian : bool
        Find the mode on the unconstrained scale instead.
    jeffreys : bool
        Add the Jeffreys penalty, which is Firth's correction and a remedy for separation.
    random_seed : int or Generator, optional
        Seeds the extra starts. The default is a fixed seed, so that fits repeat.
    progressbar : bool
        Show a bar once a fit has run for two seconds.

    Raises
    ------
    ModelError
        If the model or data cannot be fitted as asked.
    FitError
        If no maximum can be certified.
    """
    if starts is not None and not (isinstance(starts, int | np.integer) and starts >= 1):
        raise ModelError(f"`starts` must be a whole number from 1 up, not {starts!r}.")
    request = Request(
        flat=bool(flat) if isinstance(flat, bool | np.bool_ | None) else names_in(flat),
        fixed=copy.deepcopy(by_name(fixed)),
        integrate=None if integrate is None else names_in(integrate),
        potentials=by_name(potentials),
        weights=copy.deepcopy(weights),
        jacobian=jacobian,
        jeffreys=jeffreys,
        quadrature=quadrature,
    )
    with progress("Fitting", progressbar):
        problem = pose(model, request, by_name(data))
        face, z = prepare(problem, by_name(initvals))
        reject_unintegrated_effects(problem, face, face.point(z))
        # New data for a model that has been fitted before are a refit, which Newton does alone.
        is_refit = data is not None and problem.graph.memo.get("fitted", False)
        found = search(face, z, Layout(problem), starts, generator(random_seed), is_refit)
        problem.graph.memo["fitted"] = True
        return conclude(problem, face, found)


def generator(seed: Seed) -> np.random.Generator:
    return np.random.default_rng(0 if seed is None else seed)


def refit(problem: Problem, near: Array, anchor: Array) -> Fit:
    """The maximum that is reached from a point of a related fit, with no search for others."""
    face = build_face(problem, near)
    found = certify_frugally(face, face.origin[face.free], anchor)
    if isinstance(found, Failure):
        raise explain(problem, found)
    return conclude(problem, face, Search([found], [], anchor))


def conclude(problem: Problem, face: Face, found: Search) -> Fit:
    """The fit at the best maximum, or the reason why there is none."""
    if not found.maxima:
        raise explain(problem, found.failures[0])
    solutions = [
        Solution.observed(problem, face, maximum, found.anchor) for maximum in found.maxima
    ]
    solution = past_knots(past_kinks(solutions[0]))
    readings = Readings(solution)
    findings = describe(solution, readings)
    modes = _distinct(list(map(_mode, solutions)))
    method, doubts = problem.objective.integration(solution.maximum.x)
    description = _description(problem, method)
    geometry = solution.maximum.geometry
    return Fit(
        "MAP" if description.priors_used else "MLE",
        readings.dataset("estimate"),
        readings.dataset("se"),
        modes[0].loglik,
        modes[0].logp,
        problem.nobs,
        float(len(solution.smooth.free) + geometry.limits + _edges(solution)),
        status_of(findings),
        (*findings, *_remarks(solution, found, modes, description), *doubts),
        modes,
        description,
        *bounds(solution),
        solution,
    )


def _edges(solution: Solution) -> int:
    """Dimensions that rest on a wall were estimated; those that a prior's kink zeroes were not."""
    contacts, geometry = solution.maximum.contacts, solution.maximum.geometry
    if not any(contact.corner.kind == "wall" for contact in contacts):
        return len(geometry.cusps)
    held = (
        len(solution.face.free) - len(solution.smooth.free) - geometry.limits - len(geometry.ridges)
    )
    return max(held - sum(len(c.rows) for c in contacts if c.corner.kind == "kink"), 0)


def _mode(solution: Solution) -> Mode:
    problem, maximum = solution.problem, solution.maximum
    joint = problem.assembly.joint
    if problem.undeclared:
        loglik = math.nan
    elif maximum.exact_fit:
        loglik = math.inf
    elif (
        problem.request.jeffreys
        or any(not part.is_likelihood for part in joint.parts)
        or joint.constant
    ):
        loglik = problem.objective.likelihood().value(maximum.x)
    else:
        loglik = maximum.value
    values = {name: solution.values(problem.quantity(name)) for name in problem.visible}
    return Mode(as_dataset(problem.parameters.axes, values), float(loglik), float(maximum.value))


def _distinct(modes: list[Mode]) -> tuple[Mode, ...]:
    """Without repeats on the natural scale, such as an angle one turn further on."""

    def repeats(a: Mode, b: Mode) -> bool:
        return all(np.allclose(a.estimate[name], b.estimate[name], 1e-7, 0) for name in a.estimate)

    return tuple(
        m
        for i, m in enumerate(modes)
        if not any(repeats(m, k) for k in modes[:i] if abs(k.logp - m.logp) < 1e-6)
    )


def _description(problem: Problem, method: str) -> Description:
    graph, request, books = problem.graph, problem.request, problem.assembly
    imputed = {
        name.removesuffix("observed") + "unobserved"
        for name, own in graph.observed.items()
        if own.present
    }
    return Description(
        modelled=tuple(books.first_unit),
        conditioned_on=tuple(covariates(problem.binding)),
        parameters=tuple(problem.visible),
        priors_used=books.used + (("Jeffreys",) if request.jeffreys else ()),
        priors_dropped=books.dropped,
        fixed=tuple(request.fixed),
        integrated=request.integrate or (),
        left_out=tuple(n for n in graph.unknowns if n not in graph.relevant and n not in imputed),
        method=method,
        data_digest=problem.digest,
        restricted_df=len(problem.parameters.coordinates(problem.restricted)),
    )


def _remarks(
    solution: Solution, found: Search, modes: tuple[Mode, ...], description: Description
) -> list[Finding]:
    """Findings that leave the status as it is."""
    problem, remarks = solution.problem, []
    if undeclared := problem.undeclared:
        cause = (
            f"The Potential {listing(undeclared)} may be likelihood or prior, so the "
            "log-likelihood is unknown."
        )
        remedy = f'Declare it, as in potentials={{"{undeclared[0]}": "likelihood"}} or "prior".'
        remarks.append(Finding("potential", tuple(undeclared), cause, remedy))
    if unused := description.left_out:
        cause = f"Nothing observed depends on {listing(unused)}, so it is left out of the fit."
        remarks.append(Finding("unused", unused, cause, "If it should matter, check the model."))
    if len(modes) > 1:
        gap = modes[0].logp - modes[1].logp
        rival = "is just as high" if gap < 1e-4 else f"is lower by {gap:.3g}"
        cause = f"There are at least {len(modes)} local maxima; the next {rival}."
        remarks.append(
            Finding("modes", (), cause, "The errors describe this one alone; see fit.modes.")
        )
    if unbounded := next((failure for failure in found.failures if failure.culprit), None):
        names = tuple(problem.parameters.owners(unbounded.runaway))
        cause = (
            f"The density of `{unbounded.culprit}` is unbounded at the edge of the support of "
            f"{listing(names)}."
        )
        remarks.append(
            Finding("unbounded", names, cause, "This is the best interior maximum that was found.")
        )
    return remarks
