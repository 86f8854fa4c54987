"""The scores of a batch of series, added up by step or by series.

Each observation's density is given the earlier ones, so under the model all their scores are
uncorrelated, and either sum may be a sandwich's unit. A few units estimate a variance poorly.
"""

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.types import Array, dense, summing_matrix
from pointfit.objective.joint import Part
from pointfit.objective.problem import Problem
from pointfit.terms.recursion import RecursionTerm


def _other_units(problem: Problem, part: Part, by_step: bool) -> Array | None:
    """For each row, its unit along a later axis of the response, if that serves better."""
    if not isinstance(part.term, RecursionTerm) or (steps := part.term.staged.steps()) is None:
        return None
    # A series' density may be summed over its steps, while its term keeps a row for each.
    own = problem.graph.observed.get(part.name)
    shape = problem.traced().shape(problem.graph.densities[part.name] if own is None else own.value)
    if len(shape) < 2 or np.prod(shape) != part.term.count:
        return None
    moving = [k for k in range(len(shape)) if np.diff(steps.reshape(shape), axis=k).any()]
    if len(moving) != 1:
        return None
    (time,), places = moving, np.arange(part.term.count)
    units = np.unravel_index(places, shape)[time] if time else places % np.prod(shape[1:])
    is_better = shape[0] < min(tol.ENOUGH_UNITS, units.max() + 1)
    return units if (time if by_step else is_better) else None


def regrouped_scores(problem: Problem, x: Array, basis: Array, by_step: bool) -> Array | None:
    """A row for each unit, with the root of any weight; None if the first axis has the units.

    `by_step` asks for the steps however few they are.
    """
    if problem.integrated_names or problem.is_partitioned:
        return None
    joint = problem.assembly.joint
    parts = [part for part in joint.parts if part.is_likelihood]
    others = [_other_units(problem, part, by_step) for part in parts]
    if all(units is None for units in others):
        return None
    # Batches share their units; the rows of any other term follow them.
    count = max(units.max() + 1 for units in others if units is not None)
    total, rest = np.zeros((count, basis.shape[1])), np.zeros((joint.count, basis.shape[1]))
    for part, units in zip(parts, others, strict=True):
        scores, weights = dense(part.term.jacobian(x) @ basis), part.row_weights(joint.weights)
        scores = scores if weights is None else scores * np.sqrt(weights)[:, None]
        if units is None:
            rest += summing_matrix(part.unit_index, joint.count) @ scores
        else:
            total += summing_matrix(units, count) @ scores
    return np.vstack([total, rest[rest.any(1)]])
