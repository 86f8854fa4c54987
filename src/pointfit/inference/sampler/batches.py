"""An objective's value at many points, in tiles of points and rows that fit the cache."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from pointfit.algebra.expression import Expr, columns_read
from pointfit.algebra.gammas import Sum, joined, summands
from pointfit.algebra.kernel import compile_program
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.joint import Joint
from pointfit.objective.loadings import core_point
from pointfit.objective.restricted import on_evaluation
from pointfit.terms.base import Term
from pointfit.terms.composite import row_core
from pointfit.terms.design import Design
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.threads import in_parallel

TILE = 2**15  # points times rows; a formula's temporaries then stay in the cache
_TILE_ROWS = 1024
_PARALLEL = 2**21  # points times rows, from which threads repay their start
_WORTH_SPLITTING, _MANY_POINTS = 2**18, 100  # points times rows, and points, that repay a sort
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
    points = core_point(term, points)
    if len(points) * core.count < _WORTH_SPLITTING or len(points) < _MANY_POINTS:
        return _tiled_sums(core, weights, points)
    sums = np.empty(len(points))
    for chosen, formula in _by_branch(core, points):
        parts = _by_distinct_values(core.with_formula(formula), weights)
        sums[chosen] = sum(_tiled_sums(*part, points[chosen]) for part in parts)
    return sums


def _by_branch(core: RowTerm, points: Array) -> Iterator[tuple[Array, Expr]]:
    """The points that agree in the term's switches, with the formula that is left for them."""
    if not core.switches:
        yield np.arange(len(points)), core.formula
        return
    scalars = [points[:, core.scalars.get(number, 0)] for number in range(core.width)]
    tests = np.array(np.broadcast_arrays(*compile_program(core.switches)(scalars, core.columns)))
    tests = np.broadcast_to(tests.reshape(len(tests), -1), (len(tests), len(points)))
    firsts, kinds = np.unique(tests, axis=1, return_index=True, return_inverse=True)[1:]
    for kind, first in enumerate(firsts):
        kernel = core.kernel.settled(core.switches, [own[first] for own in scalars], core.columns)
        yield np.flatnonzero(kinds == kind), kernel.root


def _by_distinct_values(core: RowTerm, weights: Array | None) -> list[tuple[RowTerm, Array | None]]:
    """Terms with weights that add up to the same.

    Summands that read only scalars and one column, such as a count, need a row only for each of
    its distinct values.
    """
    rest, by_column = summands(core.formula), defaultdict[tuple[int, ...], Sum](dict)
    for expr, factor in rest.items():
        read = tuple(number for number in columns_read(expr) if core.columns[number].ndim)
        if len(read) < 2 and not expr.unknowns & ~core.scalar_bits:
            by_column[read][expr] = factor
    parts: list[tuple[RowTerm, Array | None]] = []
    for read, own in by_column.items():
        column = core.columns[read[0]] if read else np.zeros(core.count)
        _, firsts, kinds = np.unique(column, return_index=True, return_inverse=True)
        if len(firsts) <= core.count // 2:
            counts = np.bincount(kinds, weights).astype(float)
            parts.append((core.with_formula(joined(own)).take(firsts), counts))
            rest = {expr: factor for expr, factor in rest.items() if expr not in own}
    return [*parts, (core.with_formula(joined(rest)) if parts else core, weights)]


def _tiled_sums(core: RowTerm, weights: Array | None, points: Array) -> Array:
    strips = -(-core.count // _TILE_ROWS)
    strips += strips % 2 if strips > 1 else 0  # so that no core waits for the last
    length = -(-core.count // strips) if strips else 1
    height, program = TILE // length, core.kernel.program(((),))

    def strip(first: int) -> Array:
        rows = slice(first, min(first + length, core.count))
        designs = _one_for_each_predictor([design.take(rows) for design in core.designs])
        own, columns = None if weights is None else weights[rows], core.columns_of(rows)

        def predictors(tile: Array) -> list[Array]:
            found = {number: tile[:, place, None] for number, place in core.scalars.items()}
            found |= {d.predictor: tile[:, d.index] @ d.matrix.T for d in designs}
            return [found[number] for number in range(core.width)]

        sums, adder = np.empty(len(points)), np.ones(rows.stop - first) if own is None else own
        for at in range(0, len(points), height):
            tile = points[at : at + height]
            values = program(predictors(tile), columns)[0]
            sums[at : at + height] = np.broadcast_to(values, (len(tile), len(adder))) @ adder
        # The few points at which zero met infinity take the slow route that settles it.
        doubtful = np.flatnonzero(np.isnan(sums))
        for at in range(0, len(doubtful), height):
            chosen = doubtful[at : at + height]
            sums[chosen] = core.partials(((),), predictors(points[chosen]), rows, own)[1][0]
        return sums

    each = in_parallel if len(points) * core.count > _PARALLEL else map
    return sum(each(strip, range(0, core.count, length)), np.zeros(len(points)))


def _one_for_each_predictor(designs: list[Design]) -> list[Design]:
    """One wide product is several times as fast as the sum of two narrow ones."""
    found = []
    for predictor in {design.predictor for design in designs}:
        own = [design for design in designs if design.predictor == predictor]
        if len(own) > 1:
            is_sparse, matrices = any(d.is_sparse for d in own), [d.matrix for d in own]
            matrix = sparse.hstack(matrices, "csr") if is_sparse else np.hstack(matrices)
            own = [Design(predictor, np.concatenate([d.index for d in own]), matrix)]
        found += own
    return found
