"""Factors of H = T' A T, where A is sparse and T maps effects to the coordinates that rows read.

Each class stands for one T, and factors H from the values of A on its pattern. The `inverse` of
such a factor holds T H^-1 T' on that pattern, which is what the gradient of log det H needs.
"""

import numpy as np
from scipy import linalg, sparse

from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.pairs import row_pairs
from pointfit.numerics.types import Array

_RANK = 1e-13  # eigenvalue of a correlation matrix, below which its columns repeat one another


class SparseMap:
    """A sparse T with entries at these sorted `rows` and `cols`, whose values may change.

    `entries` lists where H has any. Two entries of T may share a place.
    """

    def __init__(self, pattern: Pattern, rows: Array, cols: Array, size: int) -> None:
        self.rows, self.cols, self.size, self._pattern = rows, cols, size, pattern
        starts = np.searchsorted(rows, np.arange(pattern.size + 1))
        numbered = sparse.csr_array((np.ones(len(rows)), np.arange(len(rows)), starts))
        source, first, second, _ = row_pairs(numbered[pattern.rows], numbered[pattern.cols])
        is_mirrored = (pattern.rows != pattern.cols)[source]
        keep = is_mirrored | (cols[first] <= cols[second])
        self._source, self._first, self._second = source[keep], first[keep], second[keep]
        self.entries = cols[self._first], cols[self._second]
        self._is_diagonal = np.equal(*self.entries)
        self._times = 1.0 + (is_mirrored[keep] & self._is_diagonal)
        self.image = Pattern(*self.entries, size)
        self._target = self.image.find(*self.entries)

    def forward(self, values: Array, vector: Array) -> Array:
        return np.bincount(self.rows, values * vector[self.cols], self._pattern.size)

    def backward(self, values: Array, vector: Array) -> Array:
        return np.bincount(self.cols, values * vector[self.rows], self.size)

    def congruent(self, values: Array, matrix: Array) -> Array:
        """T' A T on the `image`."""
        products = matrix[self._source] * self._times * values[self._first] * values[self._second]
        return np.bincount(self._target, products, len(self.image.keys))

    def spread(self, values: Array, matrix: Array, inverse: Array) -> tuple[Array, Array]:
        """T H^-1 T' on the pattern of A, and the derivative of log det H in each entry of T."""
        shares = inverse[self._target] * self._times * np.where(self._is_diagonal, 1, 2)
        first, second = values[self._first], values[self._second]
        spread = np.bincount(self._source, shares * first * second, len(matrix)) / 2
        spread[self._pattern.diagonal] *= 2
        shares *= matrix[self._source]
        slopes = np.bincount(self._first, shares * second, len(values))
        return spread, slopes + np.bincount(self._second, shares * first, len(values))


class WithTotals:
    """T = [I; V']: after the effects come a few `totals` of them, which would fill H in."""

    def __init__(self, pattern: Pattern, totals: Array) -> None:
        self.pattern, self.totals, self.diagonal = pattern, totals, pattern.diagonal
        self.size = len(totals)
        self.inside = np.flatnonzero(pattern.cols < self.size)
        self.sparse_part = Pattern(pattern.rows[self.inside], pattern.cols[self.inside], self.size)

    def forward(self, effects: Array) -> Array:
        return np.concatenate([effects, effects @ self.totals])

    def backward(self, gradient: Array) -> Array:
        return gradient[: self.size] + self.totals @ gradient[self.size :]

    def factor(self, values: Array) -> Factor | None:
        try:
            return _Woodbury(self, values) if np.isfinite(values).all() else None
        except linalg.LinAlgError:
            return None


class _Woodbury(Factor):
    """H = S + B diag(m) B' with B' S^-1 B = I, so H^-1 = S^-1 - Y diag(m / (1 + m)) Y'.

    The sparse part alone may be singular, as it is for differences that must sum to zero. So each
    total pins one coordinate in S, and the low-rank part takes the pin out again.
    """

    def __init__(self, map_: WithTotals, values: Array) -> None:
        self._map, (size, count) = map_, map_.totals.shape
        pattern, own = map_.pattern, values[map_.inside]
        edge = np.zeros((size + count, count))
        outside = slice(len(map_.inside), None)
        edge[pattern.rows[outside], pattern.cols[outside] - size] = values[outside]
        corner = edge[size:] + np.triu(edge[size:], 1).T
        pinned = np.unique(np.abs(map_.totals).argmax(0))
        pins = np.abs(own[map_.sparse_part.diagonal[pinned]])
        own[map_.sparse_part.diagonal[pinned]] += pins
        if (factor := map_.sparse_part.factor(own)) is None:
            raise linalg.LinAlgError
        self._sparse, self.pattern, self.pivots = factor, factor.pattern, factor.pivots
        self.cancellation, self.work = factor.cancellation, 1.5 * factor.work
        self.dense_work = factor.dense_work
        columns = np.hstack([map_.totals, edge[:size], np.equal.outer(np.arange(size), pinned)])
        one, none = np.eye(count), np.zeros((count, count))
        middle = linalg.block_diag(np.block([[corner, one], [one, none]]), np.diag(-pins))
        used = columns.any(0)
        columns, middle = columns[:, used], middle[np.ix_(used, used)]
        solved = factor.solve(columns)
        lengths = np.sqrt(np.einsum("ij,ij->j", columns, solved))
        sizes, axes = np.linalg.eigh(columns.T @ solved / np.outer(lengths, lengths))
        sizes, axes = np.sqrt(sizes[sizes > _RANK]), axes[:, sizes > _RANK]
        back = lengths[:, None] * axes * sizes
        self._changes, turn = np.linalg.eigh(back.T @ middle @ back)
        if not np.all(self._changes > -1):
            raise linalg.LinAlgError
        whitening = axes / lengths[:, None] / sizes @ turn
        self._basis, self._solved = columns @ whitening, solved @ whitening
        self._shrunk = self._solved * (self._changes / (1 + self._changes))
        self.cancellation += np.sum(1 / (1 + self._changes))

    @property
    def logdet(self) -> float:
        return self._sparse.logdet + float(np.log1p(self._changes).sum())

    def solve(self, right: Array) -> Array:
        return self._sparse.solve(right) - self._shrunk @ (self._solved.T @ right)

    def draw(self, noise: Array) -> Array:
        draws = self._sparse.draw(noise)
        return draws + self._solved * ((1 + self._changes) ** -0.5 - 1) @ (self._basis.T @ draws)

    def entries(self, rows: Array, cols: Array) -> Array:
        change = np.einsum("ik,ik->i", self._shrunk[rows], self._solved[cols])
        return self._sparse.entries(rows, cols) - change

    def _invert(self) -> Array:
        map_, own = self._map, self.pattern
        edge = self.solve(map_.totals)
        edge = np.vstack([edge, map_.totals.T @ edge])
        outside = slice(len(map_.inside), None)
        change = np.einsum("ik,ik->i", self._shrunk[own.rows], self._solved[own.cols])
        rest = edge[map_.pattern.rows[outside], map_.pattern.cols[outside] - map_.size]
        return np.concatenate([self._sparse.inverse - change, rest])
