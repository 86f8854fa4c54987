"""From a problem to its `Fit`: by a full search, or from the maximum of a related fit.

Where effects are integrated, the search also settles the method. It measures the error of the
present one at its maximum, and climbs again with a finer one for as long as that error matters.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import pointfit.tolerances as tol
from pointfit.conclusion import conclude
from pointfit.diagnose.findings import explain
from pointfit.diagnose.hierarchy import reject_unintegrated_effects
from pointfit.diagnose.integration_error import (
    first_rule,
    measure,
    second_rule,
    shift_of_upper_limits,
)
from pointfit.diagnose.integration_place import Error, Place
from pointfit.diagnose.verdict import certify
from pointfit.errors import Finding, FitError, listing
from pointfit.numerics.newton import NewtonResult
from pointfit.numerics.quadratic import quadratic_model_at
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.objective.rules import Rule
from pointfit.optimize.first_point import feasible_start, prepare, restrict_problem
from pointfit.optimize.layout import Layout
from pointfit.optimize.local_maxima import LocalMaxima
from pointfit.optimize.maximum import Failure, Maximum
from pointfit.optimize.search import Outcome, Search
from pointfit.optimize.surrogate import certify_by_surrogate
from pointfit.result import Fit

_MOST_RULES = 5  # that one fit tries
_CHORD_STEPS = 5  # with the last rule's Hessian
_CHORD_CONVERGED = 1e-7  # decrement that the last of them is expected to leave
_CHORD_MISS = 0.1  # relative error of that Hessian, up to which they converge quickly

type Searcher = Callable[[Problem], tuple[RestrictedObjective, Outcome]]


def maximise(
    problem: Problem,
    initvals: Mapping[str, Any],
    starts: int | None,
    rng: np.random.Generator,
    is_refit: bool,
) -> Fit:
    """The best maximum that the search finds."""

    def search(own: Problem) -> tuple[RestrictedObjective, Outcome]:
        restricted, z = prepare(own, initvals)
        reject_unintegrated_effects(own, restricted, restricted.point(z))
        searcher = Search(restricted, Layout(own), certify, starts, rng)
        found = searcher.run(z, is_refit)
        if not found.maxima and ((other := feasible_start(own, restricted)) != z).any():
            found = searcher.run(other)
        own.graph.memo["fitted"] = True
        return restricted, found

    if problem.integral is not None and problem.request.quadrature is None:
        return _with_chosen_rule(problem, search)
    restricted, found = search(problem)
    fit = conclude(problem, restricted, found)
    if problem.integral is None:
        return fit
    return _with_doubt(fit, problem, measure(_place(problem, found), is_final=True))


def _place(problem: Problem, found: Outcome) -> Place:
    best = found.maxima[0]
    assert problem.integral is not None and best.ascent.quadratic is not None
    rule = Rule.of(problem.request)
    return Place(problem.integral, rule, best.restricted, best.ascent.z, best.ascent.quadratic)


def _with_chosen_rule(problem: Problem, search: Searcher) -> Fit:
    integral = problem.integral
    assert integral is not None
    problem = problem.with_rule(first := first_rule(integral))
    restricted, found = search(problem)
    if not found.maxima and (second := second_rule(integral)) and second != first:
        again = search(other := problem.with_rule(second))
        if again[1].maxima:
            problem, (restricted, found) = other, again
    if not found.maxima:
        raise explain(problem, found.failures[0])
    return _refined(problem, restricted, found, search)


def _refined(
    problem: Problem, restricted: RestrictedObjective, found: Outcome, search: Searcher
) -> Fit:
    """`found` lags behind `place` for as long as chord steps serve between the rules."""
    place = certified = _place(problem, found)
    error, miss = measure(place, is_final=False), 0.0
    by_quadrature = error.better is not None and error.better.method == "quadrature"
    if found.maxima[0].is_degenerate and by_quadrature and abs(error.gap) > tol.HARMLESS_GAP:
        # No slope at a limit says how the error changes on the way back from it.
        error = error._replace(shift=np.inf)
    if place.rule.method == "laplace" and by_quadrature and error.shift <= tol.HARMLESS_SHIFT:
        assert error.better is not None
        scales = restricted.free[restricted.is_log_coordinate[restricted.free]]
        shift = shift_of_upper_limits(place, error.better, scales)
        error = error._replace(shift=max(error.shift, min(shift, tol.REFUSED_SHIFT)))
    for _ in range(_MOST_RULES):
        if error.shift <= tol.HARMLESS_SHIFT or error.better is None:
            break
        problem = problem.with_rule(error.better, place.x)
        if found.maxima[0].is_regular and (chord := _chord_steps(problem, place)):
            place, miss = chord[0], miss + chord[1]
        else:
            found, miss = _climb_again(problem, restricted, found, place, search, error), 0.0
            place = certified = _place(problem, found)
        error = Error(*error.left) if error.left else measure(place, is_final=False)
    if error.shift > tol.REFUSED_SHIFT:
        raise _refusal(problem, place, error)
    if abs(error.gap) > tol.HARMLESS_GAP:
        problem = problem.with_rule(place.rule._replace(offset=float(error.gap)), place.x)
    if Rule.of(problem.request) != certified.rule or place is not certified:
        is_plain = len(found.maxima) == 1 and found.maxima[0].is_regular
        is_costly = place.is_large and place.rule.method != "quadrature"
        if is_plain and is_costly and miss < tol.HESSIAN_OF_A_COARSER_RULE:
            found = replace(found, maxima=[_with_carried_hessian(problem, place)])
        else:
            found = _climb_again(problem, restricted, found, place, search, error)
    return _with_doubt(conclude(problem, restricted.on(problem.objective), found), problem, error)


def _chord_steps(problem: Problem, place: Place) -> tuple[Place, float] | None:
    """The new rule's maximum by the last one's Hessian, with that Hessian's relative error.

    Each step shrinks the distance by that error. None if it is too large to serve.
    """
    restricted, z, last = place.restricted.on(problem.objective), place.z, np.inf
    for _ in range(_CHORD_STEPS if len(z) else 0):
        if (gradient := restricted(z, 1).gradient) is None:
            break
        step = place.curvature.solve(gradient)
        decrement = float(step @ gradient)
        miss = np.sqrt(decrement / last)
        if not (miss < _CHORD_MISS and np.all(np.abs(step) < restricted.stride)):
            break
        z = z + step
        if last < np.inf and decrement * miss**2 < _CHORD_CONVERGED:
            return replace(place, rule=Rule.of(problem.request), restricted=restricted, z=z), miss
        last = decrement
    return None


def _with_carried_hessian(problem: Problem, place: Place) -> Maximum:
    """The regular maximum of a coarser rule has moved a little, and kept its curvature."""
    restricted, z = place.restricted.on(problem.objective), place.z
    at = Derivatives(restricted(z, 0).value, np.zeros(len(z)), place.curvature.at.hessian)
    ascent = NewtonResult(z, at.value, quadratic_model_at(restricted, z, at), True)
    return Maximum(restricted.point(z), at.value, restricted, ascent)


def _climb_again(
    problem: Problem,
    restricted: RestrictedObjective,
    last: Outcome,
    place: Place,
    search: Searcher,
    error: Error,
) -> Outcome:
    """From each maximum of the last rule; and afresh, if those are no guide."""
    restricted = restricted.on(problem.objective)
    found = LocalMaxima(restricted)
    for x in (place.x, *(maximum.x for maximum in last.maxima[1:])):
        found.add(certify(restricted, x[restricted.free], last.initial))
    best = found.best
    if best is None or found.stuck() or (error.shift > tol.REFUSED_SHIFT and best.is_degenerate):
        for maximum in search(problem)[1].maxima:
            found.add(maximum)
    if not found.maxima:
        raise _refusal(problem, place, error)
    return Outcome(found.ranked(), last.failures, last.initial)


def _moves(error: Error) -> str:
    if not np.isfinite(error.shift):
        return "by an amount that cannot be measured"
    return f"by about {error.shift:.2g} standard errors"


def _refusal(problem: Problem, place: Place, error: Error) -> FitError:
    return FitError(
        f"The integral over {listing(problem.integrated_names)} cannot be made accurate enough: "
        f"its error may move the estimates {_moves(error)}. Fit with quadrature=1 to accept "
        "Laplace's method as it is, or sample the posterior with pm.sample.",
        problem.natural(place.x),
    )


def _with_doubt(fit: Fit, problem: Problem, error: Error) -> Fit:
    if error.shift <= tol.HARMLESS_SHIFT:
        return fit
    cause = f"The error of the integral may move the estimates {_moves(error)}."
    remedy = "Leave `quadrature` out, and the integral is made as accurate as the estimates need."
    if problem.request.quadrature is None:
        remedy = "No finer method is affordable here; pm.sample does without the integral."
    doubt = Finding("approximation", tuple(problem.integrated_names), cause, remedy)
    return replace(fit, findings=(*fit.findings, doubt))


def refit(problem: Problem, near: Array, initial: Array) -> Fit:
    """The maximum that is reached from a point of a related fit, with no search for others."""
    restricted = restrict_problem(problem, near)
    z, samples = restricted.origin[restricted.free], problem.objective.units.subsamples()
    found = certify_by_surrogate(restricted, z, initial, certify, samples)
    if isinstance(found, Failure):
        raise explain(problem, found)
    return conclude(problem, restricted, Outcome([found], [], initial))
