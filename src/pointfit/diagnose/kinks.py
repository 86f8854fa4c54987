"""Errors for a likelihood with kinks, whose observed curvature says nothing about its width."""

from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.information import expected_information, prior_curvature
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.numerics.types import Array, dense
from pointfit.objective.restricted import Constraint, RestrictedObjective

_DRAWS = 200  # data sets, if the expected information has to be simulated
_MOST_CHECKED = 20  # directions, from the weakest


def _information(solution: Solution, basis: Array) -> Array:
    objective = solution.restricted.objective
    try:
        found = expected_information(solution, basis, _DRAWS, np.random.default_rng(0)).mean(0)
    except ModelError:  # a Potential cannot be simulated, but its scores estimate the same matrix
        scores = np.vstack(list(objective.units.scores(solution.maximum.x, basis)))
        weights = objective.units.weights
        found = scores.T @ (scores if weights is None else scores * weights[:, None])
    return found + prior_curvature(solution, basis)


def _level_side(restricted: RestrictedObjective, z: Array, level: float, step: Array) -> float:
    """1 or -1 for a side on which the objective does not fall, or else 0."""
    return next(
        (
            side
            for side in (1, -1)
            if restricted(z + side * step, 0).value > level - tol.OFF_THE_PLATEAU
        ),
        0,
    )


def _falls_farther(restricted: RestrictedObjective, z: Array, level: float, step: Array) -> bool:
    """A step that seemed level may just have been far too short."""
    stretch = 1 / max(np.max(np.abs(step) / np.maximum(np.abs(z), 1e-300)), 1e-300)
    return not restricted(z + step * max(stretch, 10), 0).value > level - tol.OFF_THE_PLATEAU


def past_kinks(solution: Solution) -> Solution:
    """Free the directions that a likelihood's kinks hold, and use the expected information.

    The likelihood itself has the last word on which directions are flat. Where the expected
    information is wrong about that, as at a clipped probability of 0, the kinks stay held.
    """
    maximum, x, restricted = solution.maximum, solution.maximum.x, solution.restricted
    kinked = [c for c in solution.breakpoints if c.kind == "kink" and c.is_likelihood]
    if not kinked or maximum.exact_fit:
        return solution
    lasting = [c for c in maximum.active_set if c.breakpoint not in kinked]
    terms = [active.breakpoint.position.take(active.rows) for active in lasting]
    smooth = (
        restricted.constrained(x, [Constraint(t, t.rows(x)) for t in terms])
        if terms
        else restricted
    )
    assert smooth is not None
    basis, z = dense(smooth.tangent(x)), x[smooth.free]
    information = _information(solution, basis)
    if not np.isfinite(information).all():
        return solution
    diagonal = information.diagonal()
    scale = np.sqrt(np.where(diagonal > 1e-300, diagonal, 1 / np.maximum(z**2, 1)))
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    known = values > tol.NO_INFORMATION
    steps = vectors / scale[:, None] / np.sqrt(np.where(known, values, 1))
    sides = np.where(known, 0.0, 1.0)
    for k in range(min(len(z), _MOST_CHECKED)):
        # Between two data values a median is not unique, yet it is identified.
        step = steps[:, k] * (tol.WIDEST_PLATEAU if known[k] else 0.1)
        sides[k] = _level_side(smooth, z, maximum.value, step)
        is_overstated = (
            known[k] and sides[k] and _falls_farther(smooth, z, maximum.value, sides[k] * step)
        )
        if is_overstated or not (known[k] or sides[k]):
            return solution
    is_flat = sides != 0
    ridges = list((basis @ (steps * sides)[:, is_flat]).T)
    witnesses = [x + ridge for ridge in ridges]
    singular = bool((known & is_flat).any())
    geometry = replace(maximum.geometry, ridges=ridges, witnesses=witnesses, singular=singular)
    held = smooth.free[np.argsort(np.abs(vectors[:, is_flat]).sum(1))[len(z) - len(ridges) :]]
    return replace(
        solution,
        maximum=replace(maximum, active_set=lasting, geometry=geometry),
        smooth=smooth.holding(x, held),
        covariance=restricted.objective.latent.covariance(x, basis @ steps[:, ~is_flat]),
    )
