"""Densities with no upper bound: which term grows, on which rows, and whether the fit is exact.

The sign is a log scale that has run far away. Stepping back along that run, a row whose density is
truly unbounded loses the same amount in each e-fold, and rounding error does not.
"""

from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.newton import rounding_noise
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.maximum import Certifier, Failure, Maximum
from pointfit.optimize.trace import log

_RETREATS = (5.0, 8.5, 12.0)  # e-folds back from the end of the run: clear of its rounding
_ONWARDS = 3.0  # e-folds over which an exact fit is confirmed, at half that rise


def explain_runaway(
    restricted: RestrictedObjective, failure: Failure, initial: Array, certify: Certifier
) -> Maximum | Failure:
    """The failure with its culprit, if it has one; or the limit, if the model fits exactly."""
    x, objective, free = failure.x, restricted.objective, restricted.free
    travel = np.where(restricted.is_log_coordinate, x - initial, 0.0)
    farthest = np.abs(travel).max(initial=0)
    running = free[np.abs(travel[free]) > max(tol.RUNNING, farthest / 3)]
    if not len(running) or not (
        farthest > tol.RAN_AWAY
        or rounding_noise(restricted, x[free], failure.value) > tol.RAN_INTO_ROUNDING
    ):
        return failure
    direction = np.zeros(len(x))
    direction[running] = travel[running] / np.abs(travel[running]).max()

    def at_distance(length: float) -> Array:
        return np.where(direction != 0, initial + length * direction, x)

    reach = min(np.abs(travel[running]).max(), tol.PAST_THE_LAST_DIGIT)
    near, middle, far = (objective.contributions(at_distance(reach - k)) for k in _RETREATS)
    gains = {name: _steady_gain(near[name], middle[name], far[name]) for name in near}
    culprit = max(gains, key=lambda name: np.nansum(gains[name]))
    if not len(rising := np.flatnonzero(gains[culprit] > tol.UNBOUNDED_RISE)):
        return failure
    log.debug("unbounded: `%s` grows steadily on %d rows", culprit, len(rising))
    failure = replace(failure, runaway=running, culprit=culprit, rows=rising)
    likelihood = objective.likelihood().contributions(x)
    is_everywhere = culprit in likelihood and all(
        (gains[n] > tol.UNBOUNDED_RISE).all() for n in likelihood
    )
    if not is_everywhere or len(objective.latent.coordinates):
        return failure

    back = at_distance(min(reach - _RETREATS[-1], tol.RUNNING))
    held = restricted.holding(back, running)
    if isinstance(found := certify(held, back[held.free], initial), Failure):
        return failure
    # A formula can round all the data to one number. Then the fit is exact only far out, and is
    # no longer so once the other parameters have moved to their best.
    before, after = (objective.contributions(found.x + k * direction) for k in (0, _ONWARDS))
    if not all((after[name] - before[name] > tol.UNBOUNDED_RISE / 2).all() for name in likelihood):
        return failure
    log.debug("an exact fit: every row of the likelihood grows")
    earlier = found.geometry.recession
    recession = direction if earlier is None else np.where(direction != 0, direction, earlier)
    limits = found.geometry.limits + len(running)
    geometry = replace(found.geometry, recession=recession, curve=None, limits=limits)
    return replace(found, value=np.inf, geometry=geometry, exact_fit=True)


def _steady_gain(near: Array, middle: Array, far: Array) -> Array:
    """Each row's gain over two equal stretches, or zero if they gain unequally."""
    first, second = near - middle, middle - far
    return (first + second) * (np.abs(first - second) < tol.STEADY_RISE * np.abs(first + second))
