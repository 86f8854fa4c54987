"""Rules for the Ops that combine many elements: sums, products and small solves."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.special import Softmax
from scipy import sparse

from pointfit.algebra.build import add, call, div, exp, log, mul, sub, total, where
from pointfit.algebra.expression import HALF, IMPOSSIBLE, ONE, ZERO, Expr
from pointfit.algebra.linear import is_linear, linear_parts
from pointfit.model.evaluation.evaluator import through
from pointfit.model.evaluation.operations import is_product, reduced_axes, truncates
from pointfit.model.evaluation.scalars import UnsupportedError, scalar_formula
from pointfit.model.lowering.elements import SHORT, ElementReader
from pointfit.model.lowering.matrices import SMALL_MATRIX
from pointfit.model.lowering.rows import ROW, Each, Index, Inner, Product
from pointfit.model.ops import op_of
from pointfit.numerics.types import Array, Matrix

_LONGEST_CUMSUM = 3000
_NARROW, _MANY_ROWS = 4, 200_000  # columns that are written out, unless copying them would be slow
_FULL_ENOUGH = 0.1  # share of a matrix's entries, above which BLAS beats a sparse product


def _product(rows: ElementReader, matrix: Matrix, row: int | Each, positions: Array) -> Expr:
    matrix = sparse.csr_array(matrix, dtype=float) if sparse.issparse(matrix) else matrix
    if row is not ROW:
        matrix = matrix[np.broadcast_to(rows.array(row), rows.count)]
    elif matrix.shape[0] != rows.count:
        matrix = matrix[: rows.count]
    return rows.source(Product(matrix, positions))


def dot(rows: ElementReader, var: Variable, index: Index) -> Expr:
    a, b = var.owner.inputs
    values, length = rows.values, rows.values.shape(a)[-1]
    if length != values.shape(b)[-min(2, b.type.ndim)]:
        raise ValueError(f"cannot multiply shapes {values.shape(a)} and {values.shape(b)}")
    if var.type.dtype == "bool":
        raise UnsupportedError("a product of booleans, whose sums are logical")
    flipped = values.varies(a)
    data, coefficients = (b, a) if flipped else (a, b)
    if data.type.ndim == 2 and len(index) <= 2 and not values.varies(data):
        matrix = values.value(data).T if flipped else values.value(data)
        row, *rest = index[::-1] if flipped else index
        width = values.size(coefficients) // length
        narrow = _NARROW if rows.count < _MANY_ROWS or width > 1 else 1
        worthwhile = length > (narrow if isinstance(row, Each) else SHORT) or sparse.issparse(
            matrix
        )
        if rest and isinstance(rest[0], Each):
            if worthwhile and (width <= SHORT or length > SHORT):
                return rows.select(index, 1 - flipped, width, lambda chosen: rows.at(var, chosen))
        elif worthwhile:
            positions = rows.positions(coefficients)
            column: Any = (slice(None), *rest)
            positions = (positions.T if flipped else positions)[column]
            return _product(rows, matrix, row, positions)
    if length > SHORT or len(index) < 2:
        raise UnsupportedError("a long product of two unknown arrays")
    *batch, i, j = index
    return total(
        mul(rows.broadcast(a, (*batch, i, k)), rows.broadcast(b, (*batch, k, j)))
        for k in range(length)
    )


def reduction(rows: ElementReader, var: Variable, index: Index) -> Expr:
    op, source = var.owner.op, var.owner.inputs[0]
    lengths = rows.values.shape(source)
    axes = reduced_axes(var.owner)
    if truncates(var.owner):
        raise UnsupportedError("a reduction that rounds")
    count = int(np.prod([lengths[axis] for axis in axes]))
    if type(op.scalar_op) is ps.Add:
        if softmax_axes(source) == sorted(axes):
            return ONE
        if count > 4 and list(axes) == [1] and (pair := _design_and_coefficients(rows, source)):
            return _product(rows, pair[0], index[0], rows.positions(pair[1])[0])
        if count > SHORT and not any(isinstance(entry, Each) for entry in index):
            picks: list[Any] = list(index)
            grids = np.unravel_index(np.arange(count), [lengths[axis] for axis in axes])
            for axis, grid in zip(axes, grids, strict=True):
                picks.insert(axis, grid)
            if rows.count > 1:
                return rows.source(rows.append(Inner(source, tuple(picks)), (op.axis, index)))
        if count <= rows.longest:
            return total(rows.along(source, axes, index))
    if type(op.scalar_op) in (ps.Add, ps.Mul) and count > rows.longest:
        return _long_reduction(rows, var, index)
    elements = rows.along(source, axes, index)
    if not elements:
        return rows.data(rows.take(np.asarray(rows.values.value(var)), index))
    return reduce(lambda a, b: scalar_formula(op.scalar_op, [a, b], var.owner), elements)


def softmax_axes(var: Variable) -> list[int] | None:
    """The axes along which the elements are shares of one, if they come from a softmax."""
    node = through(var, [Softmax]).owner
    if not (node and type(node.op) is Softmax):
        return None
    return sorted(a % var.ndim for a in (range(var.ndim) if node.op.axis is None else node.op.axis))


def _long_reduction(rows: ElementReader, var: Variable, index: Index) -> Expr:
    """A sum of linear terms is a matrix product, and a product of powers is its exponential.

    Any other reduction is left to a term of its own, which gives inner coefficients.
    """
    source, is_sum = var.owner.inputs[0], type(var.owner.op.scalar_op) is ps.Add
    if not any(isinstance(entry, Each) for entry in index):
        raise UnsupportedError("a long reduction")
    other, element = rows.apart(source)
    if other.inner or not element.unknowns or not is_linear(element if is_sum else log(element)):
        if is_sum:
            raise UnsupportedError("a long sum that is not linear")
        return rows.element_of(Inner(var), index)
    offset, slopes = linear_parts(element if is_sum else log(element), other.columns)
    if any(isinstance(other.sources[number], Product) for number in slopes):
        raise UnsupportedError("a long reduction of matrix products")
    lengths, axes = rows.values.shape(source), reduced_axes(var.owner)
    shape = [1 if axis in axes else length for axis, length in enumerate(lengths)]
    cells = np.arange(np.prod(shape))
    owners = np.broadcast_to(cells.reshape(shape), lengths).ravel()
    picks, values = (
        np.concatenate([np.broadcast_to(own, other.count) for own in part])
        for part in ([other.sources[number] for number in slopes], slopes.values())
    )
    used = np.bincount(picks) > 0
    places = np.tile(owners, len(slopes)), (np.cumsum(used) - 1)[picks]
    matrix = sparse.csr_array((values, places), (len(cells), used.sum()))
    matrix = matrix.toarray() if matrix.nnz > _FULL_ENOUGH * np.prod(matrix.shape) else matrix
    row = rows.entry(rows.take(cells.reshape(rows.values.shape(var)), index))
    offsets = np.bincount(owners, np.broadcast_to(offset, other.count))
    summed = add(
        rows.data(rows.take(offsets, (row,)), literal=False),
        _product(rows, matrix, row, np.flatnonzero(used)),
    )
    return summed if is_sum else exp(summed)


def log_sum_exp(rows: ElementReader, var: Variable, index: Index) -> Expr:
    terms = rows.along(var.owner.inputs[0], var.owner.op.axis, index)
    return call("logsumexp", *terms) if terms else IMPOSSIBLE


def log_softmax(rows: ElementReader, var: Variable, index: Index) -> Expr:
    (logits,), axis = var.owner.inputs, var.owner.op.axis
    axes = range(len(index)) if axis is None else [a % len(index) for a in axis]
    others = tuple(entry for place, entry in enumerate(index) if place not in axes)
    return sub(rows.at(logits, index), call("logsumexp", *rows.along(logits, axes, others)))


def softmax(rows: ElementReader, var: Variable, index: Index) -> Expr:
    return exp(log_softmax(rows, var, index))


def _design_and_coefficients(rows: ElementReader, var: Variable) -> tuple[Array, Variable] | None:
    """The two factors of `X * beta`, whose row sums are `X @ beta`."""
    node, values = through(var).owner, rows.values
    if not (node and isinstance(node.op, Elemwise) and len(node.inputs) == 2):
        return None
    data, coefficients = sorted(node.inputs, key=values.varies)
    lengths = values.shape(var)
    fits = values.shape(data) == lengths and values.shape(coefficients) == (1, lengths[1])
    if type(node.op.scalar_op) is ps.Mul and fits and not values.varies(data):
        return values.value(data), coefficients
    return None


def cumulative(rows: ElementReader, var: Variable, index: Index) -> Expr:
    (source,), axis = var.owner.inputs, var.owner.op.axis
    if var.owner.op.mode != "add":
        raise UnsupportedError("a cumulative product")
    length, last = rows.values.shape(source)[axis], rows.array(index[axis])
    if length <= SHORT:
        elements = rows.along(source, [axis], index[:axis] + index[axis + 1 :])
        pairs = [(rows.data(np.asarray(last >= k)), e) for k, e in enumerate(elements)]
        summed = total(where(included, e, ZERO) for included, e in pairs)
        # A running total of probabilities is a CDF: that of a mixture of point masses.
        masses = ((log(e), where(included, ZERO, IMPOSSIBLE)) for included, e in pairs)
        rows.tails.note_mixture(log(summed), masses)
        return summed
    if len(index) > 1 or length > _LONGEST_CUMSUM:
        raise UnsupportedError("a long cumulative sum")
    return _product(rows, np.tri(length), index[0], rows.positions(source))


def _given_factor(rows: ElementReader, matrix: Variable, batch: Index) -> Variable | None:
    """L, if the matrix is L @ L.T for a lower triangle with a positive diagonal."""
    node = through(matrix).owner
    while node and isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims:
        node = through(node.inputs[0]).owner
    if not (node and is_product(node.op)):
        return None
    left, right = node.inputs
    size = rows.values.shape(left)[-1]
    if size != rows.values.shape(left)[-2]:
        return None
    for i, j in np.ndindex(size, size):
        entry = rows.broadcast(left, (*batch, i, j))
        triangular = entry is ZERO if j > i else j < i or entry.low >= 0
        if not triangular or entry is not rows.broadcast(right, (*batch, j, i)):
            return None
    return left


def _entry_by_entry(
    rows: ElementReader, var: Variable, index: Index, axes: Iterable[int]
) -> Expr | None:
    """A choice among the entries of a small matrix, if the index varies along one of `axes`."""
    size = rows.values.shape(var.owner.inputs[0])[-1]
    if size > SMALL_MATRIX:
        raise UnsupportedError("a large factorisation")
    for axis in axes:
        if isinstance(index[axis], Each):
            return rows.select(index, axis, size, lambda chosen: rows.at(var, chosen))
    return None


def cholesky(rows: ElementReader, var: Variable, index: Index) -> Expr:
    chosen = _entry_by_entry(rows, var, index, range(len(index) - 2, len(index)))
    return chosen or _cholesky(rows, var, op_of(var), index)


def solve_triangular(rows: ElementReader, var: Variable, index: Index) -> Expr:
    chosen = _entry_by_entry(rows, var, index, [len(index) - op_of(var).b_ndim])
    return chosen or _solve(rows, var, op_of(var), index)


def _cholesky(rows: ElementReader, var: Variable, op: Op, index: Any) -> Expr:
    matrix, batch = var.owner.inputs[0], index[:-2]
    i, j = index[-2:] if op.lower else index[:-3:-1]
    if j > i:
        return ZERO
    if (given := _given_factor(rows, matrix, batch)) is not None:
        return rows.broadcast(given, (*batch, i, j))

    def factor(a: int, b: int) -> Expr:
        return rows.at(var, (*batch, a, b) if op.lower else (*batch, b, a))

    rest = sub(rows.at(matrix, index), total(mul(factor(i, k), factor(j, k)) for k in range(j)))
    return call("pow", rest, HALF) if i == j else div(rest, factor(j, j))


def _solve(rows: ElementReader, var: Variable, op: Op, index: Any) -> Expr:
    matrix, right = var.owner.inputs
    axis = len(index) - op.b_ndim
    batch, i, rest = index[:axis], index[axis], index[axis + 1 :]
    earlier = range(i) if op.lower else range(i + 1, rows.values.shape(matrix)[-1])
    known = total(
        mul(rows.broadcast(matrix, (*batch, i, k)), rows.at(var, (*batch, k, *rest)))
        for k in earlier
    )
    left = sub(rows.broadcast(right, index), known)
    return left if op.unit_diagonal else div(left, rows.broadcast(matrix, (*batch, i, i)))
