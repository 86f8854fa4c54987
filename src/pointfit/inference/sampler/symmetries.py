"""Changes of sign that may leave a likelihood as it is, and so give one mode several copies."""

from itertools import combinations

import numpy as np

from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array

_MOST_PAIRED = 12  # variables that are turned in pairs, and factors that are turned one by one


def reflections(parameters: Parameters, names: list[str], free: Array) -> Array:
    """Rows of signs for the free coordinates.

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
