"""Formulas for the operations that combine many elements: sums, products and small solves."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.sparse import math as sparse_math
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from scipy import sparse

from pointfit.algebra.build import call, div, mul, sub, total, where
from pointfit.algebra.expression import HALF, ZERO, Expr
from pointfit.graph.evaluator import through
from pointfit.graph.operations import is_product
from pointfit.graph.rows import ROW, Each, Index, Inner, Product
from pointfit.graph.scalars import UnsupportedError, scalar_formula
from pointfit.numerics.types import Array, Matrix

if TYPE_CHECKING:
    from pointfit.graph.lowering import Lowering

SHORT = 32  # an axis up to this long is written out element by element
_SMALL_MATRIX = 6
_LONGEST_CUMSUM = 3000


def lower(rows: Lowering, var: Any, index: Index) -> Expr:
    op = getattr(var.owner.op, "core_op", var.owner.op)
    if is_product(op) or isinstance(op, sparse_math.Dot | sparse_math.StructuredDot):
        return _dot(rows, var, index)
    if isinstance(var.owner.op, CAReduce):
        return _reduction(rows, var, index)
    if isinstance(var.owner.op, CumOp) and op.mode == "add":
        return _cumsum(rows, var.owner.inputs[0], op.axis, index)
    if isinstance(op, Cholesky | SolveTriangular):
        size = rows.values.shape(var.owner.inputs[0])[-1]
        core = 2 if isinstance(op, Cholesky) else op.b_ndim
        if size <= _SMALL_MATRIX:
            for axis in range(
                len(index) - core, len(index) - (core == 2 and not isinstance(op, Cholesky))
            ):
                if isinstance(index[axis], Each):
                    return rows.select(index, axis, size, lambda chosen: rows.at(var, chosen))
            return (_cholesky if isinstance(op, Cholesky) else _solve)(rows, var, op, index)
    raise UnsupportedError(str(op))


def _product(rows: Lowering, matrix: Matrix, row: int | Each, positions: Array) -> Expr:
    matrix = sparse.csr_array(matrix, dtype=float) if sparse.issparse(matrix) else matrix
    if row is not ROW:
        matrix = matrix[np.broadcast_to(rows.array(row), rows.count)]
    elif matrix.shape[0] != rows.count:
        matrix = matrix[: rows.count]
    return rows.source(Product(matrix, positions))


def _dot(rows: Lowering, var: Any, index: Index) -> Expr:
    a, b = var.owner.inputs
    values, length = rows.values, rows.values.shape(a)[-1]
    if length != values.shape(b)[-min(2, b.type.ndim)]:
        raise ValueError(f"cannot multiply shapes {values.shape(a)} and {values.shape(b)}")
    flipped = values.varies(a)
    data, coefficients = (b, a) if flipped else (a, b)
    if data.type.ndim == 2 and len(index) <= 2 and not values.varies(data):
        matrix = values.value(data).T if flipped else values.value(data)
        row, *rest = index[::-1] if flipped else index
        width = values.size(coefficients) // length
        worthwhile = length > (4 if isinstance(row, Each) else SHORT) or sparse.issparse(matrix)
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


def _reduction(rows: Lowering, var: Any, index: Index) -> Expr:
    op, source = var.owner.op, var.owner.inputs[0]
    lengths = rows.values.shape(source)
    axes = range(len(lengths)) if op.axis is None else op.axis
    count = int(np.prod([lengths[axis] for axis in axes]))
    if type(op.scalar_op).__name__ == "Add":
        if count > 4 and list(axes) == [1] and (pair := _design_and_coefficients(rows, source)):
            return _product(rows, pair[0], index[0], rows.positions(pair[1])[0])
        if count > SHORT and not any(isinstance(entry, Each) for entry in index):
            picks: list[Any] = list(index)
            grids = np.unravel_index(np.arange(count), [lengths[axis] for axis in axes])
            for axis, grid in zip(axes, grids, strict=True):
                picks.insert(axis, grid)
            if rows.count > 1:
                return rows.source(rows.append(Inner(source, tuple(picks)), (op.axis, index)))
        return total(rows.along(source, axes, index))
    elements = rows.along(source, axes, index)
    return reduce(lambda a, b: scalar_formula(op.scalar_op, [a, b]), elements)


def _design_and_coefficients(rows: Lowering, var: Variable) -> tuple[Array, Variable] | None:
    """The two factors of `X * beta`, whose row sums are `X @ beta`."""
    node, values = through(var).owner, rows.values
    if not (node and isinstance(node.op, Elemwise) and len(node.inputs) == 2):
        return None
    data, coefficients = sorted(node.inputs, key=values.varies)
    lengths = values.shape(var)
    fits = values.shape(data) == lengths and values.shape(coefficients) == (1, lengths[1])
    if type(node.op.scalar_op).__name__ == "Mul" and fits and not values.varies(data):
        return values.value(data), coefficients
    return None


def _cumsum(rows: Lowering, source: Variable, axis: int, index: Index) -> Expr:
    length, last = rows.values.shape(source)[axis], rows.array(index[axis])
    if length <= SHORT:
        elements = rows.along(source, [axis], index[:axis] + index[axis + 1 :])
        return total(
            where(rows.data(np.asarray(last >= k)), e, ZERO) for k, e in enumerate(elements)
        )
    if len(index) > 1 or length > _LONGEST_CUMSUM:
        raise UnsupportedError("a long cumulative sum")
    return _product(rows, np.tri(length), index[0], rows.positions(source))


def _given_factor(rows: Lowering, matrix: Variable, batch: Index) -> Variable | None:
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


def _cholesky(rows: Lowering, var: Any, op: Any, index: Any) -> Expr:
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


def _solve(rows: Lowering, var: Any, op: Any, index: Any) -> Expr:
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
