"""Thresholds at which the density jumps: gradients cannot see them, so their values are scanned."""

import numpy as np

from pointfit.errors import ModelError
from pointfit.numerics.newton import ascend
from pointfit.numerics.types import Array
from pointfit.objective.face import Face

_GRID = 300


def scan_jumps(face: Face, z: Array, nearby: bool = False) -> Array:
    """Move each threshold to its best interval, with the other parameters at their best for it."""
    x = face.point(z)
    breaks: dict[int, list[Array]] = {}
    for corner in face.objective.corners(x):
        if corner.kind != "jump":
            continue
        found = corner.breakpoints(x)
        if found is not None:
            breaks.setdefault(found[0], []).append(found[1])
        elif face.pull(x, corner.position.jacobian(x)).sum() != 0:
            raise ModelError(
                f"The density of `{corner.name}` jumps at a threshold that depends on several "
                "parameters, so no maximum can be certified. Write the threshold as one "
                "parameter, or smooth the step with a sigmoid."
            )
    thresholds = np.array([j for j in breaks if j in face.free], int)
    for _ in range(3 if len(thresholds) > 1 else 1):
        for j in thresholds:
            x = _scan(face, x, thresholds, j, np.unique(np.concatenate(breaks[j])), nearby)
    return x[face.free]


def _scan(face: Face, x: Array, held: Array, j: int, breaks: Array, nearby: bool) -> Array:
    middles = (breaks[1:] + breaks[:-1]) / 2
    if nearby:
        at = int(np.searchsorted(middles, x[j]))
        middles = middles[max(at - len(middles) // 50 - 1, 0) : at + len(middles) // 50 + 1]
    best, top = x, -np.inf
    while len(middles):
        step = -(-len(middles) // (_GRID // 10 if nearby else _GRID))
        for middle in middles[::step]:
            point = x.copy()
            point[j] = middle
            there = face.holding(point, held)
            summit = ascend(there, point[there.free], 1e-6, 30)
            if summit.converged and summit.value > top:
                best, top = there.point(summit.z), summit.value
        at = int(np.searchsorted(middles, best[j]))
        middles, x = middles[max(at - step, 0) : at + step + 1] if step > 1 else middles[:0], best
    return best
