"""Dense factors of a Hessian in effects that include Gaussian processes, as in `congruence.py`.

The prior's precision is never formed, since that of a smooth process is badly conditioned.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from pointfit.numerics.cholesky import Factor, Pattern, solve_factored
from pointfit.numerics.types import Array

_CANCELS = 1e-6  # a difference from one below this keeps fewer than ten digits


class Whitened:
    """A dense T, the `matrix`, after which the effects that are `white` are standard normal.

    Each of `centred` is some effects that are declared as L times white ones, with that factor L.
    If T is the factor of a single process, `product` is the lower triangle of T T'.
    """

    def __init__(
        self,
        pattern: Pattern,
        matrix: Array,
        white: Array,
        centred: list[tuple[Array, Array]],
        product: Array | None,
    ) -> None:
        self.pattern, self.diagonal = pattern, pattern.diagonal
        self.matrix, self.white, self.centred, self.product = matrix, white, centred, product

    def times(self, vectors: Array, transposed: bool = False) -> Array:
        """By T, or by its transpose."""
        if self.product is not None and vectors.ndim == 1:
            return blas.dtrmv(self.matrix.T, vectors, trans=not transposed)
        if self.product is not None:
            return blas.dtrmm(1.0, self.matrix.T, vectors, trans_a=not transposed)
        return (self.matrix.T if transposed else self.matrix) @ vectors

    def colour(self, vectors: Array, transposed: bool = False) -> Array:
        """From white coordinates to declared ones."""
        vectors = vectors.copy() if self.centred else vectors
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
        is_diagonal = len(values) == self.pattern.size and values.min() >= 0
        kind = _Scaled if is_diagonal and self.product is not None else DenseFactor
        try:
            return kind(self, values)
        except np.linalg.LinAlgError:
            return None


class DenseFactor(Factor):
    """The Cholesky factor of I + T' A T."""

    def __init__(self, map_: Whitened, values: Array) -> None:
        self._map, self._values, self.pattern = map_, values, map_.pattern
        whole, self.work = self._whole()
        diagonal, self.dense_work = whole.diagonal().copy(), len(whole) ** 3 / 3
        self._upper, failed = lapack.dpotrf(whole, overwrite_a=True, clean=False)
        if failed:
            raise np.linalg.LinAlgError
        self.pivots = self._upper.diagonal() ** 2
        self.cancellation = float(np.sum(diagonal / self.pivots))

    def _whole(self) -> tuple[Array, float]:
        """The upper triangle of the matrix to factor, and the work of it all."""
        matrix, white = self._map.matrix, self._map.white
        whole = (matrix.T @ (self.pattern.matrix(self._values) @ matrix)).T
        whole[white, white] += 1
        return whole, 2.3 * len(whole) ** 3

    @property
    def logdet(self) -> float:
        return super().logdet - 2 * self._map.log_jacobian

    def _solve_white(self, right: Array) -> Array:
        return solve_factored(self._upper, right)

    def solve(self, right: Array) -> Array:
        return self._map.colour(self._solve_white(self._map.colour(right, transposed=True)))

    def draw(self, noise: Array) -> Array:
        return self._map.colour(lapack.dtrtrs(self._upper, noise)[0])

    @cached_property
    def _covariance(self) -> Array:
        return self.solve(np.eye(self.pattern.size))

    def entries(self, rows: Array, cols: Array) -> Array:
        return self._covariance[rows, cols]

    @cached_property
    def _spread(self) -> Array:
        """All of S = T H^-1 T'."""
        root = blas.dtrsm(1.0, self._upper, self._map.matrix.T, trans_a=True)
        return root.T @ root

    def _invert(self) -> Array:
        return self._spread[self.pattern.rows, self.pattern.cols]

    def reduction(self, own: Array) -> Array:
        """A new array whose lower triangle is that of A - A S A, in these rows and columns."""
        rows = self.pattern.matrix(self._values)[own]
        return np.ascontiguousarray(rows[:, own].toarray() - rows @ (rows @ self._spread).T)


class _Scaled(DenseFactor):
    """For one process K = T T' and a diagonal A = D D, the factor of B = I + D K D instead.

    It has the same determinant, and takes a seventh of the work.
    """

    def _whole(self) -> tuple[Array, float]:
        self._roots = np.sqrt(self._values)
        whole = self._map.product * self._roots
        whole *= self._roots[:, None]
        np.einsum("ii->i", whole)[...] += 1
        return whole.T, len(whole) ** 3 / 2

    def _solve_white(self, right: Array) -> Array:
        """By Woodbury's identity."""
        middle = super()._solve_white((self._map.times(right).T * self._roots).T)
        return right - self._map.times((middle.T * self._roots).T, transposed=True)

    def forms(self, columns: Array) -> Array:
        white = self._map.colour(columns, transposed=True)
        half = self._half_solved(self._map.times(white))
        return np.einsum("ij,ij->j", white, white) - np.einsum("ij,ij->j", half, half)

    def _half_solved(self, columns: Array) -> Array:
        return blas.dtrsm(1.0, self._upper, columns * self._roots[:, None], trans_a=True)

    def entries(self, rows: Array, cols: Array) -> Array:
        if not np.array_equal(rows, cols):
            return super().entries(rows, cols)
        if self._map.centred:
            return self.inverse[rows]
        half = self._half_solved(self._map.matrix[:, rows])
        return 1 - np.einsum("ij,ij->j", half, half)

    @cached_property
    def _general(self) -> DenseFactor:
        return DenseFactor(self._map, self._values)

    def draw(self, noise: Array) -> Array:
        return self._general.draw(noise)

    @cached_property
    def _lower_inverse(self) -> Array:
        return lapack.dpotri(self._upper)[0].T

    def _invert(self) -> Array:
        """(1 - B^-1) / A on the diagonal, except where that would cancel."""
        left = 1 - self._lower_inverse.diagonal()
        variances = left / np.where(is_clear := left > _CANCELS, self._values, 1)
        if len(faint := np.flatnonzero(~is_clear)):
            product = self._map.product
            assert product is not None
            columns = product[faint].T + product[:, faint]
            columns[faint, np.arange(len(faint))] /= 2
            half = self._half_solved(columns)
            variances[faint] = product.diagonal()[faint] - np.einsum("ij,ij->j", half, half)
        return variances

    def reduction(self, own: Array) -> Array:
        reduced = self._lower_inverse * self._roots
        reduced *= self._roots[:, None]
        return reduced
