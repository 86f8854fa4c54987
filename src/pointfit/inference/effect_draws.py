"""Draws of integrated effects, given draws of the other parameters.

One normal for everything is wrong away from the estimate: a non-centred effect and its scale then
multiply to values that the data rule out. So the effects are drawn from their conditional normal.
A solve for each draw would be slow, so some draws serve as anchors, chosen by farthest-point
traversal, and the rest move the mode of their nearest anchor linearly.
"""

from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.information import root_with_coefficients
from pointfit.diagnose.solution import Solution
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, selecting_matrix
from pointfit.objective.laplace import LaplaceMarginal

_ANCHORS = 8, 400  # at least and at most
_WORK = 4e9  # floating-point operations for all their solves
_FACTORS = 10  # factorisations that a solve is worth
_NEAR = 0.01  # change in a log variance of the effects, within which no other anchor is needed
_PROBES = 4  # random directions along which the slopes of the modes are compared
_DEEPEST = 5.0  # root of the deviance, up to which a weak scale is traced
_LOG_STEP = 0.25


def _fresh(solution: Solution) -> LaplaceMarginal:
    """With no memory of earlier solves, so that a seed gives the same draws to the last digit."""
    assert solution.problem.integral is not None
    own = solution.problem.integral.laplace
    return LaplaceMarginal(own.joint, own.coordinates, own.names, solution.x, own.strides)


def _given(
    latent: LaplaceMarginal, x: Array, root: Array
) -> tuple[Array, FactoredCovariance] | None:
    """The point with the effects at their modes, and the covariance there; None with no mode."""
    mode = latent.with_modes(x)
    return None if mode is x else (mode, latent.covariance(mode, root))


def _own_root(solution: Solution) -> tuple[Array, Array]:
    """The covariance root of the maximised parameters alone, and the coordinates that it moves."""
    root = solution.covariance.root.copy()
    root[solution.problem.objective.latent.coordinates] = 0
    return root, np.flatnonzero(root.any(1))


def _sensitivities(solution: Solution, latent: LaplaceMarginal) -> Array:
    """How fast each coordinate changes the effects' log variances, or their modes' slopes in SE."""
    x, (root, outer) = solution.x, _own_root(solution)
    picks = selecting_matrix(latent.coordinates, len(x))
    probes = root @ np.random.default_rng(0).standard_normal((root.shape[1], _PROBES)) / _PROBES
    centre = latent.covariance(x, probes)
    variances, found = centre.conditional().variances(picks), np.zeros(len(outer))
    for place, i in enumerate(outer):
        moved, step = x.copy(), np.linalg.norm(root[i]) / 10
        moved[i] += step
        if (own := _given(latent, moved, probes)) is not None:
            widening = np.log(own[1].conditional().variances(picks) / variances)
            turning = np.square(picks @ (own[1].root - centre.root)).sum(1) / variances
            found[place] = np.sqrt(np.max(widening**2 + turning)) / step
    return np.nan_to_num(found)


def _limit_scales(solution: Solution, latent: LaplaceMarginal, points: Array) -> None:
    """Give a weakly determined scale the upper quantiles of the likelihood.

    The logarithm of a scale near zero has an error of ten or more, so its normal draws would reach
    sizes that the data rule out. Any other scale is left as it is.
    """
    (root, outer), x = _own_root(solution), solution.x
    top, sd = latent.value(x), np.linalg.norm(root, axis=1)
    # The error of each coordinate with the others held.
    alone = sd[outer] / np.linalg.norm(np.linalg.pinv(root[outer] / sd[outer, None]), axis=0)

    def depth(i: int, gap: float) -> float:
        fall = top - latent.value(x + gap * (np.arange(len(x)) == i))
        return np.inf if np.isnan(fall) else float(np.sqrt(2 * max(fall, 0)))

    for i, unit in zip(outer, alone, strict=True):
        if not np.isfinite(latent.strides[i]) or depth(i, 2 * unit) < tol.WEAK_SCALE:
            continue
        gaps, depths = [0.0], [0.0]
        while depths[-1] < _DEEPEST and gaps[-1] < _DEEPEST * unit:
            gaps.append(gaps[-1] + max(min(unit / 2, _LOG_STEP), gaps[-1] / 20))
            depths.append(min(max(depth(i, gaps[-1]), depths[-1]), 2 * _DEEPEST))
        above = points[:, i] > x[i]
        points[above, i] = x[i] + np.interp((points[above, i] - x[i]) / sd[i], depths, gaps)


def _nearest_anchors(places: Array, most: int) -> Array:
    """For each row, the row that is its anchor."""
    anchors, distances = np.zeros(len(places), int), np.full(len(places), np.inf)
    newest = np.square(places).sum(1).argmin()
    for _ in range(most):
        own = np.linalg.norm(places - places[newest], axis=1)
        anchors[own < distances] = newest
        distances = np.minimum(own, distances)
        if distances[newest := distances.argmax()] < _NEAR:
            break
    return anchors


def with_effects_redrawn(
    solution: Solution, points: Array, rng: np.random.Generator, is_normal: bool = True
) -> Array:
    """The points, changed in place. Where the effects have no mode, they keep their draws.

    `is_normal` says that the scales still have their normal draws, and not a profile's.
    """
    if solution.problem.request.coefficient_rule:  # the coefficients then keep their draws
        full = solution.problem.without_reml()
        spread = full.objective.latent.covariance(solution.x, root_with_coefficients(solution))
        solution = replace(solution, problem=full, covariance=spread)
    factor, (root, outer) = solution.covariance.factor, _own_root(solution)
    if factor is None or solution.problem.integral is None or not len(outer):
        return points
    latent = _fresh(solution)
    if is_normal:
        _limit_scales(solution, latent, points)
        points = solution.on_constraints(points)
    gaps = points[:, outer] - solution.x[outer]
    steps = np.linalg.lstsq(root[outer], gaps.T)[0].T
    most = np.clip(_WORK / (_FACTORS * factor.work + latent.work / (len(outer) + 2)), *_ANCHORS)
    anchors = _nearest_anchors(gaps * _sensitivities(solution, latent), int(most))
    for anchor in np.unique(anchors):
        if (own := _given(latent, points[anchor].copy(), root)) is not None:
            (mode, spread), rows = own, np.flatnonzero(anchors == anchor)
            drawn = mode + (steps[rows] - steps[anchor]) @ spread.root.T
            drawn += spread.conditional().draw(rng, len(rows))
            if (shear := solution.problem.shear) is not None:
                drawn = shear.back(drawn.T).T
            points[np.ix_(rows, latent.coordinates)] = drawn[:, latent.coordinates]
    return points
