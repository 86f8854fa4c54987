"""Factors of H = T' A T, where A is sparse and T maps effects to the coordinates that rows read.

Each class stands for one T, and factors H from the values of A on its pattern. The `inverse` of
such a factor holds T H^-1 T' on that pattern, which is what the gradient of log det H needs.
"""

from functools import cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import blas, lapack

from pointfit.numerics.cholesky import Factor, Pattern, row_pairs
from pointfit.numerics.types import Array, Matrix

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
        self.cancellation = factor.cancellation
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


class Whitened:
    """A dense T, after which the effects that are `white` have a standard normal prior as well.

    The prior's precision is never formed, since that of a smooth process is badly conditioned. Each
    of `centred` is some effects that are declared as L times white ones, with that factor L.
    """

    def __init__(
        self, pattern: Pattern, matrix: Array, white: Array, centred: list[tuple[Array, Array]]
    ) -> None:
        self.pattern, self.diagonal = pattern, pattern.diagonal
        self.matrix, self.white, self.centred = matrix, white, centred

    @cached_property
    def is_triangular(self) -> bool:
        return len(self.white) == len(self.matrix) and linalg.bandwidth(self.matrix)[1] == 0

    def colour(self, vectors: Array, transposed: bool = False) -> Array:
        """From white coordinates to declared ones."""
        vectors = vectors.copy()
        for where, lower in self.centred:
            vectors[where] = (lower.T if transposed else lower) @ vectors[where]
        return vectors

    def whiten(self, vector: Array, transposed: bool = False) -> Array:
        vector = vector.copy()
        for where, lower in self.centred:
            vector[where] = blas.dtrsv(lower.T, vector[where], trans=not transposed)
        return vector

    @property
    def log_jacobian(self) -> float:
        return sum(np.log(lower.diagonal()).sum() for _, lower in self.centred)

    def factor(self, values: Array) -> Factor | None:
        if not np.isfinite(values).all():
            return None
        if len(values) == self.pattern.size and self.is_triangular and values.min() >= 0:
            # A sixth of the work of a general product.
            scaled = self.matrix * np.sqrt(values)[:, None]
            whole = lapack.dlauum(scaled.T, overwrite_c=True)[0]
        else:
            whole = (self.matrix.T @ (self.pattern.matrix(values) @ self.matrix)).T
        whole[self.white, self.white] += 1
        diagonal = whole.diagonal().copy()
        upper, failed = lapack.dpotrf(whole, overwrite_a=True, clean=False)
        return None if failed else DenseFactor(self, upper, diagonal)


class DenseFactor(Factor):
    """`upper` is the Cholesky factor in white coordinates."""

    def __init__(self, map_: Whitened, upper: Array, diagonal: Array) -> None:
        self._map, self._upper, self.pattern = map_, upper, map_.pattern
        self.pivots = upper.diagonal() ** 2
        self.cancellation = float(np.sum(diagonal / self.pivots))

    @property
    def logdet(self) -> float:
        return super().logdet - 2 * self._map.log_jacobian

    def solve(self, right: Array) -> Array:
        white = self._map.colour(right, transposed=True)
        return self._map.colour(lapack.dpotrs(self._upper, white)[0])

    def draw(self, noise: Array) -> Array:
        return self._map.colour(lapack.dtrtrs(self._upper, noise)[0])

    @cached_property
    def _covariance(self) -> Array:
        upper = np.triu(lapack.dpotri(self._upper)[0])
        return self._map.colour(self._map.colour(upper + np.triu(upper, 1).T).T)

    def entries(self, rows: Array, cols: Array) -> Array:
        return self._covariance[rows, cols]

    @cached_property
    def spread(self) -> Matrix:
        """All of T H^-1 T'."""
        root = blas.dtrsm(1.0, self._upper, self._map.matrix.T, trans_a=True)
        return root.T @ root

    def _invert(self) -> Array:
        return self.spread[self.pattern.rows, self.pattern.cols]
