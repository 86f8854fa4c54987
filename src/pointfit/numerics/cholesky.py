"""Sparse Cholesky factors, with the inverse on the matrix's own pattern.

A `Pattern` is analysed once and factored for many values, by one of two routes. If most coordinates
have no link to one another, as the levels of one factor do, they are eliminated first and LAPACK
factors the dense Schur complement that is left. Otherwise QDLDL forms a sparse L D L'.

The gradient of a log-determinant needs the inverse only where the matrix has entries. Both routes
give that selected inverse without forming the rest.
"""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from functools import cached_property

import numpy as np
import qdldl
from scipy import linalg, sparse

from pointfit.numerics.elimination import unlinked_nodes
from pointfit.numerics.sparse_loops import subtract_outer, subtract_product, takahashi
from pointfit.numerics.types import Array, Matrix

_SCALAR_COST = 20  # of one product in a sparse loop, in floating-point operations of BLAS
_FEW_RUNS = 4  # of sorted entries, which are merged faster than they are sorted
_SPARE_SOLVERS = 2  # for each pattern; each one holds the memory of a whole factor


class Pattern:
    """The upper triangle of a symmetric matrix, analysed once and factored for many values."""

    def __init__(self, rows: Array, cols: Array, size: int) -> None:
        """Entries may repeat, and lie in either triangle. The diagonal is always included."""
        self.size, is_off = size, rows != cols
        keys = self._key(rows[is_off], cols[is_off])
        keys = np.concatenate([keys, np.arange(size, dtype=np.int64) * (size + 1)])
        # The stable sort only merges runs that are in order already.
        keys.sort(kind="stable" if np.count_nonzero(keys[1:] < keys[:-1]) < _FEW_RUNS else None)
        is_new = np.append(True, keys[1:] > keys[:-1])[: len(keys)]
        self.keys = keys if is_new.all() else keys[is_new]  # ten times as fast as np.unique
        self.starts = np.searchsorted(self.keys, np.arange(size + 1) * size)  # of each column
        self.cols = np.repeat(np.arange(size), np.diff(self.starts))
        self.rows = self.keys - self.cols * size
        self.diagonal = self.starts[1:] - 1
        self._spare: deque[qdldl.Solver] = deque(maxlen=_SPARE_SOLVERS)
        self._in_factor: Array | None = None  # where a sparse inverse holds each entry

    def __getstate__(self) -> dict[str, object]:
        """QDLDL's solvers cannot be pickled."""
        return vars(self) | {"_spare": deque(maxlen=_SPARE_SOLVERS)}

    @classmethod
    def of(cls, matrix: Matrix) -> tuple["Pattern", Array]:
        """The pattern of a symmetric matrix, and its values in that pattern's order."""
        upper = sparse.triu(sparse.coo_array(matrix), format="coo")
        pattern = cls(upper.row, upper.col, matrix.shape[0])
        where = pattern.find(upper.row, upper.col)
        return pattern, np.bincount(where, upper.data, len(pattern.keys))

    def _key(self, rows: Array, cols: Array) -> Array:
        keys = np.maximum(rows, cols, dtype=np.int64)
        keys *= self.size
        keys += np.minimum(rows, cols)
        return keys

    def find(self, rows: Array, cols: Array) -> Array:
        """Where each entry is stored, or -1."""
        if self.is_diagonal:
            return np.where(rows == cols, rows, -1)
        if np.array_equal(keys := self._key(rows, cols), self.keys):
            return np.arange(len(keys))
        where = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[where] == keys, where, -1)

    def factor(self, values: Array) -> "Factor | None":
        """The factor, or None unless the matrix is positive definite."""
        if not (np.all(np.isfinite(values)) and np.all(values[self.diagonal] > 0)):
            return None
        try:
            return _Qdldl(self, values) if self._border is None else _Bordered(self, values)
        except linalg.LinAlgError:
            return None

    @property
    def is_diagonal(self) -> bool:
        return len(self.keys) == self.size

    def _half(self, values: Array) -> Matrix:
        """The lower triangle, with half of the diagonal."""
        halved = values.copy()
        halved[self.diagonal] /= 2
        return sparse.csr_array((halved, self.rows, self.starts), (self.size, self.size))

    def matrix(self, values: Array) -> Matrix:
        """The whole symmetric matrix."""
        half = self._half(values)
        return half + half.T

    def times(self, values: Array, right: Array) -> Array:
        half = self._half(values)
        return half @ right + half.T @ right

    @cached_property
    def _border(self) -> "_Border | None":
        """A split into a diagonal block and a dense rest, where the rest would fill in anyway."""
        off = self.rows != self.cols
        alone = unlinked_nodes(self.rows[off], self.cols[off], self.size)
        return None if alone is None else _Border(self, alone)


class Factor(ABC):
    """A factored positive definite matrix."""

    pattern: Pattern
    pivots: Array
    cancellation: float  # the sum of each diagonal entry over its pivot
    work: float  # floating-point operations of BLAS that take as long as it did
    dense_work = 0.0  # those in its largest call of LAPACK

    @property
    def logdet(self) -> float:
        return float(np.log(self.pivots).sum())

    @abstractmethod
    def solve(self, right: Array) -> Array: ...

    @abstractmethod
    def draw(self, noise: Array) -> Array:
        """Turn columns of standard normal noise into draws that have the inverse as covariance."""

    @abstractmethod
    def _invert(self) -> Array: ...

    @cached_property
    def inverse(self) -> Array:
        """The entries of the inverse that lie on the pattern."""
        return self._invert()

    def forms(self, columns: Array) -> Array:
        """c' H^-1 c for each column c."""
        return np.einsum("ij,ij->j", columns, self.solve(columns))

    def entries(self, rows: Array, cols: Array) -> Array:
        """These entries of the inverse; NaN for one that would take a solve."""
        where = self.pattern.find(rows, cols)
        return np.where(where < 0, np.nan, self.inverse[where])


class _Border:
    """Where the entries of [[D, B], [B', C]] are stored, with D diagonal over the nodes `alone`."""

    def __init__(self, pattern: Pattern, alone: Array) -> None:
        self.alone, self.rest = np.flatnonzero(alone), np.flatnonzero(~alone)
        place = np.where(alone, np.cumsum(alone), np.cumsum(~alone)) - 1
        rows, cols = pattern.rows, pattern.cols
        self.inside = np.flatnonzero(~alone[rows] & ~alone[cols])
        self.inside_at = place[cols[self.inside]], place[rows[self.inside]]
        cross = np.flatnonzero(alone[rows] != alone[cols])
        first = alone[rows[cross]]
        owner = place[np.where(first, rows[cross], cols[cross])]
        other = place[np.where(first, cols[cross], rows[cross])]
        # SciPy groups them by counting, several times faster than a sort.
        grouped = sparse.csr_array((cross, (owner, other)), (len(self.alone), len(self.rest)))
        self.cross, self.other, self.starts = grouped.data, grouped.indices, grouped.indptr
        self.owner = np.repeat(np.arange(len(self.alone)), np.diff(self.starts))
        self.products = float(np.square(np.diff(self.starts)).sum()) / 2


class _Bordered(Factor):
    """Eliminates the diagonal block, then leaves the Schur complement C - B' D^-1 B to LAPACK."""

    def __init__(self, pattern: Pattern, values: Array) -> None:
        assert pattern._border is not None
        self.pattern, self.border = pattern, pattern._border
        border, count = self.border, len(self.border.rest)
        self.diagonal = values[pattern.diagonal[border.alone]]
        self.ratios = values[border.cross] / self.diagonal[border.owner]
        shape = (len(border.alone), count)
        self.coupling = sparse.csr_array((self.ratios, border.other, border.starts), shape=shape)
        self._rows = len(border.alone), border.starts, border.other, self.ratios
        schur = np.zeros((count, count))
        schur[border.inside_at] = values[border.inside]
        if len(border.cross):
            subtract_outer(schur, count, *self._rows, self.diagonal)
        self.upper, failed = linalg.lapack.dpotrf(schur.T, overwrite_a=True, clean=False)
        if failed:
            raise linalg.LinAlgError
        self.pivots = np.empty(pattern.size)
        self.pivots[border.alone] = self.diagonal
        self.pivots[border.rest] = np.diag(self.upper) ** 2
        self.dense_work = count**3 / 3
        self.work = self.dense_work + _SCALAR_COST * border.products
        self.cancellation = np.sum(values[pattern.diagonal] / self.pivots)

    def _assemble(self, alone: Array, rest: Array) -> Array:
        result = np.empty((self.pattern.size, *rest.shape[1:]))
        result[self.border.rest] = rest
        result[self.border.alone] = alone - self.coupling @ rest
        return result

    def solve(self, right: Array) -> Array:
        if not len(self.border.rest):
            return (right.T / self.diagonal).T
        alone = right[self.border.alone]
        reduced = right[self.border.rest] - self.coupling.T @ alone
        rest = solve_factored(self.upper, reduced)
        return self._assemble((alone.T / self.diagonal).T, rest)

    def draw(self, noise: Array) -> Array:
        rest = linalg.solve_triangular(self.upper, noise[self.border.rest])
        return self._assemble((noise[self.border.alone].T / np.sqrt(self.diagonal)).T, rest)

    def _invert(self) -> Array:
        border, entries = self.border, np.empty(len(self.pattern.keys))
        alone = 1 / self.diagonal
        if len(border.rest):
            lower = linalg.lapack.dpotri(self.upper)[0].T
            entries[border.inside] = lower[border.inside_at]
        if len(border.cross):
            cross = np.zeros(len(border.cross))
            subtract_product(cross, lower, len(lower), *self._rows)
            entries[border.cross] = cross
            alone -= np.bincount(border.owner, cross * self.ratios, len(alone))
        entries[self.pattern.diagonal[border.alone]] = alone
        return entries


def _solver(upper: sparse.csc_matrix, spare: deque[qdldl.Solver]) -> qdldl.Solver:
    """A spare solver keeps its ordering and elimination tree, and takes only the new values."""
    try:
        solver = spare.pop()  # atomic, so no two threads get the same one
    except IndexError:
        return qdldl.Solver(upper, upper=True)
    solver.update(upper, upper=True)
    return solver


class _Qdldl(Factor):
    """An update overwrites a solver, so it becomes a spare only once its factor is garbage."""

    def __init__(self, pattern: Pattern, values: Array) -> None:
        self.pattern, self._values = pattern, values
        upper = sparse.csc_matrix((values, pattern.rows, pattern.starts), shape=(pattern.size,) * 2)
        try:
            self.solver = _solver(upper, pattern._spare)
        except RuntimeError as error:
            raise linalg.LinAlgError from error
        weakref.finalize(self, pattern._spare.append, self.solver)
        self.lower, self.ordered_pivots, self.order = self.solver.factors()
        if not np.all(self.ordered_pivots > 0):
            raise linalg.LinAlgError
        self.place = np.empty_like(self.order)
        self.place[self.order] = np.arange(pattern.size)
        self.pivots = self.ordered_pivots[self.place]
        self.work = _SCALAR_COST * np.square(np.diff(self.lower.indptr) + 5.0).sum()
        self.cancellation = np.sum(values[pattern.diagonal] / self.pivots)

    def __reduce__(self) -> tuple[type, tuple[Pattern, Array]]:
        """QDLDL's solver cannot be pickled."""
        return _Qdldl, (self.pattern, self._values)

    def solve(self, right: Array) -> Array:
        if right.ndim == 1:
            return self.solver.solve(right)
        solved = [self.solver.solve(column) for column in right.T]
        return np.reshape(solved, right.shape[::-1]).T

    def draw(self, noise: Array) -> Array:
        scaled = (noise.T * np.sqrt(self.ordered_pivots)).T
        return self.solve((scaled + self.lower @ scaled)[self.place])

    def _invert(self) -> Array:
        lower, size = self.lower, self.pattern.size
        lower.sort_indices()
        below, diagonal = np.zeros(lower.nnz), 1 / self.ordered_pivots
        takahashi(below, diagonal, size, lower.indptr, lower.indices, lower.data)
        if self.pattern._in_factor is None:  # the ordering depends on the pattern alone
            rows, cols = self.place[self.pattern.rows], self.place[self.pattern.cols]
            stored = np.repeat(np.arange(size) * size, np.diff(lower.indptr)) + lower.indices
            wanted = np.minimum(rows, cols) * size + np.maximum(rows, cols)
            found = np.searchsorted(stored, wanted)
            self.pattern._in_factor = np.where(rows == cols, lower.nnz + rows, found)
        return np.concatenate([below, diagonal])[self.pattern._in_factor]


def solve_factored(upper: Array, right: Array) -> Array:
    """Divide by U' U, for a dense U."""
    if right.ndim == 1:  # LAPACK's solver takes several times as long for one vector
        return linalg.blas.dtrsv(upper, linalg.blas.dtrsv(upper, right, trans=True))
    return linalg.lapack.dpotrs(upper, right)[0]
