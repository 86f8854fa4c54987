"""An objective's value at many points, in tiles of points and rows that fit the cache."""

import numpy as np

from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.joint import Joint
from pointfit.objective.loadings import core_point
from pointfit.objective.restricted import on_evaluation
from pointfit.terms.base import Term
from pointfit.terms.composite import row_core
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.threads import in_parallel

TILE = 2**15  # points times rows; a formula's temporaries then stay in the cache
_TILE_ROWS = 1024
_PARALLEL = 2**22  # points times rows, from which threads repay their start
_SHORTCUT_CALL = 20_000  # rows times predictors that cost as much as one call of a faster route


def values_at(objective: Objective, points: Array) -> Array:
    """Minus infinity wherever the value is not finite, or the point is not."""
    found, usable = np.full(len(points), -np.inf), np.isfinite(points).all(1)
    points = points[usable]
    if isinstance(objective, Joint) and len(points):
        pairs = zip(objective.parts, objective.row_weights, strict=True)
        found[usable] = objective.constant + sum(_sums(p.term, w, points) for p, w in pairs)
    else:
        found[usable] = [objective.value(x) for x in points]
    on_evaluation.get()()
    return np.where(np.isfinite(found), found, -np.inf)


def _sums(term: Term, weights: Array | None, points: Array) -> Array:
    core = row_core(term)
    if core is None or (type(core) is not RowTerm and core.count * core.width > _SHORTCUT_CALL):
        return np.array([term.evaluate(x, 0, weights).value for x in points])
    length = min(core.count, _TILE_ROWS) or 1
    height, extended = TILE // length, core_point(term, points)

    def strip(first: int) -> Array:
        rows = slice(first, min(first + length, core.count))
        matrices = [design.block(rows) for design in core.designs]
        own, sums = None if weights is None else weights[rows], np.empty(len(points))
        for at in range(0, len(points), height):
            predictors = core.predictors(extended[at : at + height], matrices)
            sums[at : at + height] = core.partials(((),), predictors, rows, own)[1][0]
        return sums

    each = in_parallel if len(points) * core.count > _PARALLEL else map
    return sum(each(strip, range(0, core.count, length)), np.zeros(len(points)))
