"""Starts for modes that no random move would reach, as the second root of a square."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array

type Heights = Callable[[Array], Array]  # the log density at each row

_MOST_PAIRED = 12  # variables that are turned in pairs, and factors that are turned one by one
# SE along a line, at which other modes are looked for; the last is about a million
_OUTWARDS = 2 * np.cumprod([1, *[1.25] * 31, *[1.5] * 16])
_ROUNDING = 1e-6  # share of a far point's log density that a rise must exceed, besides one nat
LINE_POINTS = 2 * len(_OUTWARDS)


def rises(heights: Heights, mode: Array, root: Array, coordinates: Array) -> Array:
    """The points at which the density rises again on lines through a mode, highest first.

    Along each line one of the `coordinates` moves, and the others follow as the covariance says.
    """
    lines = root[coordinates] @ root.T / np.linalg.norm(root[coordinates], axis=1, keepdims=True)
    lines = np.vstack([lines, -lines])
    z = (mode + _OUTWARDS[:, None, None] * lines).reshape(-1, len(mode))
    found = heights(z).reshape(len(_OUTWARDS), -1)
    clear = found[1:-1] - 1 - _ROUNDING * np.abs(found[1:-1])
    is_top = (clear > found[:-2]) & (clear > found[2:])
    tops = len(lines) + np.flatnonzero(is_top)
    return z[tops[np.argsort(-found.ravel()[tops])]]


def beyond_a_valley(
    heights: Heights, z: Array, mode: Array, root: Array, value: float
) -> list[tuple[int, float]]:
    """The rows of `z` that a dip parts from the mode, far above its parabola; and their heights."""
    there = heights(z)
    rows = np.flatnonzero(there > value - np.square(np.linalg.solve(root, (z - mode).T)).sum(0) / 4)
    rows = rows[there[rows] > heights((z[rows] + mode) / 2)] if len(rows) else rows
    return [(int(at), float(there[at])) for at in rows]


def reflections(parameters: Parameters, names: list[str], free: Array) -> Array:
    """Rows of signs for the free coordinates, which may leave a likelihood as it is.

    They turn one coordinate, as for a square; one variable or two, as for a product; one position
    on every axis of a length, as for a factor's loadings and scores; and everything.
    """
    if not len(free):
        return np.empty((0, 0))
    places = {name: parameters.coordinates([name]) for name in names}
    groups = [*free[:, None], free, *places.values()]
    if len(places) <= _MOST_PAIRED:
        groups += map(np.concatenate, combinations(places.values(), 2))
    factors: dict[tuple[int, int], list[Array]] = {}
    for name, own in places.items():
        axes = parameters.axes[name]
        for axis, length in enumerate(axes.shape if len(own) == axes.size else ()):
            for at in range(length if length <= _MOST_PAIRED else 0):
                groups.append(np.take(own.reshape(axes.shape), at, axis).ravel())
                factors.setdefault((length, at), []).append(groups[-1])
    groups += map(np.concatenate, factors.values())
    masks = np.unique([np.isin(free, own) for own in groups], axis=0)
    return np.where(masks[masks.any(1)], -1.0, 1.0)
