"""Checks an answer against PyMC's own graph, since our terms are a second definition of it."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

import pointfit.tolerances as tol
from pointfit.diagnose.recursions import Comparison, compare_steps
from pointfit.errors import FitError
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.reference import Reference
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.terms.base import Term
from pointfit.terms.gaussian import covariances_in
from pointfit.terms.increments import Increments
from pointfit.terms.inequalities import conditions_of
from pointfit.terms.matrices import mirrored
from pointfit.terms.recursion import RecursionTerm

_MOST_ELEMENTS = 2000  # of a term that are checked; more are sampled
_LARGEST_MATRIX, _MATRIX_ROWS = 300, 20  # rows of a matrix that is checked whole, and of a sample


def require_agreement(problem: Problem, x: Array) -> None:
    """Raise unless each term has PyMC's value at `x`, and `x` is in every prior's support."""
    parameters, graph, roles = problem.parameters, problem.graph, problem.assembly
    values = problem.binding.evaluator(
        parameters.values(x) | dict(problem.binding.inputs), parameters.offsets
    )
    for part in problem.assembly.joint.parts:
        if (gap := _disagreement(problem, part.term, values, x)) is not None:
            raise FitError(
                f"At the point found, pointfit gives an element of `{part.name}` a log density of "
                f"{gap[0]:.9g}, but PyMC gives {gap[1]:.9g}. This is a fault in pointfit: please "
                "report the model. Writing that density with other operations may avoid it.",
                problem.natural(x),
            )
    for name in (*roles.dropped, *roles.flat):
        is_continuous = name in graph.potential_sources or name in parameters.spans
        if is_continuous and _is_outside(problem, name, values):
            raise FitError(
                f"The highest point found is outside the support of `{name}`, whose transform "
                "allows values that its prior does not. Give it a transform, or bounds, that match "
                "its support.",
                problem.natural(x),
            )


def _is_outside(problem: Problem, name: str, values: Evaluator) -> bool:
    """Whether a condition of this prior fails by more than rounding."""
    density = _reference(problem, problem.graph.densities[name], False)
    with suppress(np.linalg.LinAlgError):
        if not density.has_loop and np.isfinite(density.run(values, None)).all():
            return False
    for condition in conditions_of(problem.parameters, name):
        test = _reference(problem, condition.inequality, False)
        if test.has_loop or not (fails := test.run(values, None) == -np.inf).any():
            continue
        if (fails & np.equal(test.perturbed(values, None), -np.inf).all(0)).any():
            return True
    return False


def _reference(
    problem: Problem, var: Variable, is_sampled: bool = False, given: Collection[Variable] = ()
) -> Reference:
    memo, key = problem.graph.memo, ("reference", var, is_sampled, frozenset(given))
    if key not in memo:
        memo[key] = Reference(var, is_sampled, key[-1])
    return memo[key]


def _disagreement(
    problem: Problem, term: Term, values: Evaluator, x: Array
) -> tuple[float, float] | None:
    """Our value and PyMC's, for an element on which they differ by more than PyMC's rounding."""
    with suppress(np.linalg.LinAlgError):  # a covariance at its limit
        for ours, theirs, perturbed in _comparisons(problem, term, values, x):
            # Where ours is not finite the row has no weight, or is one state of a discrete sum.
            gap = np.where(np.isfinite(ours), np.abs(ours - theirs), 0)
            differs = gap > tol.SECOND_OPINION * (1 + np.abs(ours))
            if differs.any():
                others = np.atleast_2d(perturbed())
                differs &= gap > 10 * np.where(others == theirs, 0, np.abs(others - theirs)).max(0)
            if differs.any():
                return ours[differs][0], theirs[differs][0]
    return None


def _comparisons(problem: Problem, term: Term, values: Evaluator, x: Array) -> Iterator[Comparison]:
    term = term.total if isinstance(term, Increments) else term
    if term.source is None or not term.count:
        return
    states = term.trajectories(x) if isinstance(term, RecursionTerm) else {}
    if states:
        # No row needs the elements that were not computed, so any number may stand for them.
        known = {var: np.where(np.isnan(own), 1.0, own) for var, own in states.items()}
        inputs = problem.parameters.values(x) | dict(problem.binding.inputs) | known
        values = problem.binding.evaluator(inputs, [*problem.parameters.offsets, *known])
        yield from compare_steps(states, values, partial(_reference, problem, given=states))
    large = [own for own in covariances_in(term) if own.count == 1 and own.size > _LARGEST_MATRIX]
    if matrices := {
        own.var: mirrored(own.triangles(x).copy()) for own in large if own.var.ndim == 2
    }:
        # A large matrix is checked on some of its rows, and PyMC's graph goes on from ours.
        for var, (matrix,) in matrices.items():
            some = np.linspace(0, len(matrix) - 1, _MATRIX_ROWS).astype(int)
            reference, below = _reference(problem, var, True), np.tri(len(matrix), dtype=bool)[some]
            theirs = reference.run(values, some)
            ours = np.where(below.ravel(), matrix[some].ravel(), np.nan)
            yield ours, theirs, partial(reference.perturbed, values, some)
        known = {var: matrix for var, (matrix,) in matrices.items()}
        inputs = problem.parameters.values(x) | dict(problem.binding.inputs) | known
        values = problem.binding.evaluator(inputs, [*problem.parameters.offsets, *known])
    rows, shape = None, values.shape(term.source) if term.count > _MOST_ELEMENTS else ()
    if shape and shape[0] > 1 and (term.takes_cheaply or states):
        width = term.count // shape[0]
        rows = np.unique(np.linspace(0, shape[0] - 1, 2 + _MOST_ELEMENTS // width).astype(int))
    reference = _reference(problem, term.source, rows is not None, states | matrices)
    # Any other loop is compiled and run by PyTensor in the first place.
    if reference.has_loop and not states:
        return
    if rows is not None:
        term = term.take((rows[:, None] * width + np.arange(width)).ravel())
    yield term.rows(x), reference.run(values, rows), partial(reference.perturbed, values, rows)
