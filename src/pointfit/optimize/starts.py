"""The first point of a climb: one with a positive density, with its scales in the data's units."""

from collections.abc import Iterator, Sequence

import numpy as np

import pointfit.tolerances as tol
from pointfit.model.parameters import EDGE, LOG_STRIDE
from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.piecewise import has_kinks

_MOST_SINGLE_SCALES = 12  # coordinates that are rescaled one by one
_MOST_SINGLES_OF_A_VARIABLE = 40
_MOVE_POWERS = (0, -1, 1, -2, 2, -4, 3, -7, 4, 6, 9, 12)  # of ten, the likeliest first
_MOST_ROUNDS, _MOST_RESCALINGS = 20, 6
_LONGEST_RESCALING_STEP = 4.0  # e-folds


def moves_for(
    restricted: RestrictedObjective, spans: Sequence[Array], is_log_scale: bool
) -> list[Array]:
    """Each variable as a whole and, while they are few, each coordinate alone."""
    wanted = restricted.is_log_scale if is_log_scale else np.ones(len(restricted.free), bool)
    groups = [
        own for span in spans if len(own := np.flatnonzero(np.isin(restricted.free, span) & wanted))
    ]
    singles = [
        own[i : i + 1]
        for own in groups
        if len(own) > 1
        for i in range(min(len(own), _MOST_SINGLES_OF_A_VARIABLE))
    ]
    return groups + singles if not is_log_scale or len(singles) <= _MOST_SINGLE_SCALES else groups


def _impossible_rows(restricted: RestrictedObjective, z: Array) -> float:
    x = restricted.lift(z)
    if x is None:
        return np.inf
    return sum(
        np.sum(~np.isfinite(rows)) for rows in restricted.objective.contributions(x).values()
    )


def find_feasible(restricted: RestrictedObjective, z: Array, spans: Sequence[Array]) -> Array:
    """A point with as few impossible rows as moves of every size can reach."""
    fewest, rng = _impossible_rows(restricted, z), np.random.default_rng(0)
    sizes = [sign * 10.0**power for power in _MOVE_POWERS for sign in (1, -1)]
    is_log_scale = restricted.is_log_scale

    def candidates(base: Array) -> Iterator[Array]:
        for size in sizes:
            on_log_scale = np.sign(size) * min(
                EDGE, abs(size) if abs(size) < 1 else 1 + np.log(abs(size))
            )
            for move in moves_for(restricted, spans, is_log_scale=False):
                moved = base.copy()
                moved[move] += np.where(is_log_scale[move], on_log_scale, size)
                yield moved
        for size in sizes * 8:
            yield base + rng.standard_normal(len(base)) * np.where(is_log_scale, LOG_STRIDE, size)

    for _ in range(_MOST_ROUNDS):
        before = fewest
        for candidate in candidates(z):
            if not fewest:
                return z
            if (count := _impossible_rows(restricted, candidate)) < fewest:
                z, fewest = candidate, count
        if fewest == before:
            break
    return z


def with_held(
    restricted: RestrictedObjective, x: Array, held: Array, tolerance: float, iterations: int
) -> Array:
    """The free coordinates after a short climb from `x`, in which those in `held` stay put."""
    rest = restricted.holding(x, held)
    end = rest.lift(trust_region_newton(rest, x[rest.free], tolerance, iterations).z)
    return (x if end is None else end)[restricted.free]


def with_scales_held(restricted: RestrictedObjective, z: Array) -> Array:
    """The best point for the given scales, which therefore cannot collapse on the way."""
    x = restricted.lift(z)
    if x is None or has_kinks(restricted, x):
        return z
    return with_held(restricted, x, restricted.free[restricted.is_log_scale], 1e-2, 20)


def rescale(restricted: RestrictedObjective, z: Array, spans: Sequence[Array]) -> Array:
    """Bring scale-like parameters to the size of the data, the most rewarding first."""
    moves, value = moves_for(restricted, spans, is_log_scale=True), restricted(z, 0).value
    for _ in range(min(len(moves) + (len(moves) > 1), _MOST_RESCALINGS)):
        reached = [_along(restricted, z, value, move) for move in moves]
        best, top = max(reached, key=lambda found: found[1], default=(z, value))
        if not top > value + 2 * tol.WORTH_RESCALING:
            break
        z, value = best, top
    return z


def _along(
    restricted: RestrictedObjective, z: Array, value: float, move: Array
) -> tuple[Array, float]:
    """A line search on the log scale of the coordinates in `move`, to the nearest e-fold."""
    origin, step, direction = (z, value), 1.0, 0.0
    while step >= 1:
        for side in (direction,) if direction else (1.0, -1.0):
            moved = z.copy()
            moved[move] += side * step
            if value + tol.WORTH_RESCALING < (there := restricted(moved, 0).value) < np.inf:
                z, value, direction, step = (
                    moved,
                    there,
                    side,
                    min(2 * step, _LONGEST_RESCALING_STEP),
                )
                break
        else:
            step /= 2
        if abs(z - origin[0]).max() > tol.COLLAPSING:
            return origin
    return z, value
