"""The linear maps from the parameters to a row's linear predictors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from pointfit.model.lowering.rows import Product, Source
from pointfit.numerics.types import Array, Matrix, scale_rows
from pointfit.terms.threads import cross_product

_SMALL = 40_000  # entries below which a dense design beats SciPy's sparse overhead
_FEW = 3  # entries in a row, as for so many sets of effects
_CACHED = 200_000  # entries
_LARGEST_STACK = 4_000_000


@dataclass(frozen=True, eq=False)
class Design:
    """Adds `scale * (matrix @ x[index])` to a predictor. The matrix may be a list of columns."""

    predictor: int
    index: Array
    matrix: Matrix
    scale: Any = None

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.matrix)

    def block(self, rows: slice | Array) -> Matrix:
        if isinstance(self.matrix, list):
            return np.stack([column[rows] for column in self.matrix]).T
        whole = isinstance(rows, slice) and rows == slice(0, self.matrix.shape[0])
        part = (self.matrix if whole else self.matrix[rows]).astype(float, copy=False)
        return part if self.scale is None else scale_rows(part, self.scale[rows])

    def take(self, rows: slice | Array) -> "Design":
        return replace(self, matrix=self.block(rows), scale=None)


class SparseGram:
    """M' diag(w) M for many w. Which rows add to which entry is worked out once."""

    def __init__(self, matrix: Matrix, longest: int) -> None:
        (count, width), kind = matrix.shape, matrix.indptr.dtype
        self._squares = matrix.power(2).T
        row, column = (
            np.repeat(np.arange(count, dtype=kind), np.diff(matrix.indptr)),
            matrix.indices,
        )
        gaps = range(1, longest)
        starts = [np.flatnonzero(row[gap:] == row[:-gap]) for gap in gaps]
        first = np.concatenate([np.empty(0, int), *starts])
        second = first + np.repeat(gaps, list(map(len, starts))).astype(int)
        keys = column[first].astype(np.int64) * width + column[second]
        order = np.argsort(keys)
        keys, products = keys[order], (matrix.data[first] * matrix.data[second])[order]
        new = np.flatnonzero(np.diff(keys, prepend=-1))
        ends = np.append(new, len(keys)).astype(sparse.get_index_dtype(maxval=len(keys)))
        self._above = sparse.csr_array((products, row[first][order], ends), (len(new), count))
        # Each entry of the result holds its place in the diagonal followed by the upper triangle.
        i, j = np.divmod(keys[new], width)
        places = np.arange(1, width + len(new) + 1, dtype=ends.dtype)
        ends = np.searchsorted(i, np.arange(width + 1)).astype(ends.dtype)
        upper = sparse.csr_array((places[width:], j.astype(kind), ends), (width, width))
        self._places = upper + sparse.diags_array(places[:width], dtype=places.dtype) + upper.T
        self._places.data -= 1

    @classmethod
    def of(cls, design: Design) -> "SparseGram | None":
        """For a sparse design with so few entries in a row that their pairs can be listed."""
        if not design.is_sparse:
            return None
        matrix = design.block(slice(0, design.matrix.shape[0])).tocsr()
        longest = np.diff(matrix.indptr).max()
        return cls(matrix, longest) if longest <= _FEW and matrix.has_canonical_format else None

    def __call__(self, weights: Array) -> Matrix:
        places = self._places
        values = np.concatenate([self._squares @ weights, self._above @ weights])[places.data]
        return sparse.csr_array((values, places.indices, places.indptr), places.shape)


def designs_for(
    predictor: int, coefficients: Mapping[int, Any], sources: Sequence[Source], count: int
) -> list[Design]:
    """One design for each matrix product, one for all the scalars, and one for all the gathers."""
    designs, scalars, gathers = [], {}, []
    for number, coefficient in coefficients.items():
        source, column = sources[number], np.broadcast_to(np.asarray(coefficient, float), count)
        if isinstance(source, Product):
            unit = np.ndim(coefficient) == 0 and coefficient == 1
            matrix = _stored(source.matrix)
            designs.append(Design(predictor, source.positions, matrix, None if unit else column))
        elif np.ndim(source):
            gathers.append((np.asarray(source), column))
        else:
            scalars[int(source)] = column
    if scalars:
        design = Design(predictor, np.array(list(scalars)), list(scalars.values()))
        small = count * len(scalars) <= _LARGEST_STACK
        designs.append(design.take(slice(None)) if small else design)
    if gathers:
        designs.append(_gathered(predictor, gathers, count))
    return designs


def _gathered(predictor: int, gathers: Sequence[tuple[Array, Array]], count: int) -> Design:
    """Each row adds up some parameters that it picks, times its own coefficients."""
    gathers = sorted(gathers, key=lambda gather: gather[0][0])  # so that rows need no sorting
    used = np.zeros(max(picks.max() for picks, _ in gathers) + 1, bool)
    for picks, _ in gathers:
        used[picks] = True
    shape, kind = (count, len(gathers)), sparse.get_index_dtype(maxval=count * len(gathers))
    number, columns, values = (
        np.cumsum(used, dtype=kind) - 1,
        np.empty(shape, kind),
        np.empty(shape),
    )
    for k, (picks, coefficients) in enumerate(gathers):
        columns[:, k], values[:, k] = number[picks], coefficients
    starts = np.arange(0, values.size + 1, len(gathers), dtype=kind)
    matrix = sparse.csr_array((values.ravel(), columns.ravel(), starts), (count, used.sum()))
    matrix.sum_duplicates()
    return Design(predictor, np.flatnonzero(used), _stored(matrix))


def _stored(matrix: Matrix) -> Matrix:
    rows, width = matrix.shape
    if sparse.issparse(matrix) and width <= 300 and (rows * width <= _SMALL or width <= 4):
        return matrix.toarray()
    return matrix


def weighted_product(a: Matrix, weights: Array, b: Matrix) -> Matrix:
    """a' diag(weights) b, for each leading index of the weights."""
    if sparse.issparse(a) and sparse.issparse(b):
        return a.T.tocsr() @ scale_rows(b, weights)
    if sparse.issparse(a):
        return scale_rows(a, weights).T @ b
    if sparse.issparse(b):
        return (scale_rows(b, weights).T @ a).T
    if a is b and weights.ndim == 1 and a.size > 20_000 and weights.max() <= 0:
        # BLAS does half the work for a symmetric product, and least if the copy is in the cache.
        roots, length = np.sqrt(-weights)[:, None], max(_CACHED // a.shape[1], 2000)
        halves = (a[at : at + length] * roots[at : at + length] for at in range(0, len(a), length))
        return -sum(cross_product(half, half) for half in halves)
    if weights.ndim > 1 and a.size * b.shape[1] <= _LARGEST_STACK:
        pairs = (a[:, :, None] * b[:, None, :]).reshape(len(a), -1)
        return (weights @ pairs).reshape(*weights.shape[:-1], a.shape[1], b.shape[1])
    a, b = (scale_rows(a, weights), b) if a.shape[1] <= b.shape[1] else (a, scale_rows(b, weights))
    return cross_product(a, b) if weights.ndim == 1 else a.mT @ b
