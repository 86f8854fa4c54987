"""The slopes dK of covariance matrices, and the traces that they add to a Gaussian Hessian.

With P the precision and S the weighted scatter of the vectors P r, those traces are
2 tr(dK P dK S) - tr(P dK P dK) / 2, for each pair of parameters.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import blas

from pointfit.numerics.types import Array
from pointfit.terms.matrices import Covariances, Roots, mirrored

_LARGE = 200  # rows, from which the passes over a matrix matter
_FEW_VECTORS = 8
_PROPORTIONAL = 1e-13  # relative miss that is only rounding


class _Stacked:
    """Whole matrices, for each parameter and each matrix of the stack."""

    def __init__(self, matrices: Covariances, roots: Roots, x: Array) -> None:
        self._slopes, self._precisions = matrices.slopes(x), roots.precisions

    def times(self, vectors: Array, owner: Array) -> Array:
        """Each vector times its matrix's slope, with the parameters on the last axis."""
        if len(self._precisions) == 1:
            return np.moveaxis(vectors @ self._slopes[:, 0], 0, -1)
        return np.einsum("prij,rj->rip", self._slopes[:, owner], vectors)

    def traces(self, scatter: Array, solved: Array, weights: Array, by_matrix: Array) -> Array:
        slopes, count = self._slopes, len(self._slopes)
        turned = self._precisions @ slopes
        if len(scatter) == 1 and len(solved) < slopes.shape[-1]:
            left, right = slopes[:, 0] @ solved.T, turned[:, 0] @ solved.T * weights
        else:
            left, right = slopes, turned @ scatter
        forms = left.reshape(count, -1) @ right.reshape(count, -1).T
        flipped = np.multiply(turned.mT, by_matrix[:, None, None] / 2, order="C")
        return forms + forms.T - turned.reshape(count, -1) @ flipped.reshape(count, -1).T


class _Packed:
    """Lower triangles alone, for one large matrix and few vectors.

    For a scale or a variance of noise, dK is c K plus a diagonal D, and P dK needs no product.
    """

    def __init__(self, matrices: Covariances, roots: Roots, x: Array) -> None:
        self._matrices, self._precision = matrices, roots.precisions[0]
        self._entries, self._slopes = matrices.packed(x), matrices.packed_slopes(x)

    def times(self, vectors: Array, owner: Array) -> Array:
        size = self._matrices.size
        products = [[blas.dspmv(size, 1.0, own, a) for own in self._slopes] for a in vectors]
        return np.reshape(products, (len(vectors), len(self._slopes), size)).mT

    def _parts(self) -> tuple[Array, Array, dict[int, Array]]:
        """Each P dK as c I + P D + T: every c, every D, and those T that are not zero."""
        diagonal, entries = self._matrices.diagonal, self._entries.copy()
        variances, entries[diagonal] = entries[diagonal], 0
        largest, products = np.argmax(np.abs(entries)), {}
        shares, extras = np.zeros(len(self._slopes)), np.zeros((len(self._slopes), len(diagonal)))
        for k, own in enumerate(self._slopes):
            share = own[largest] / entries[largest] if entries[largest] else 0.0
            rest = blas.daxpy(entries, own.copy(), a=-share)
            rest[diagonal] = 0
            if max(rest.max(), -rest.min()) <= _PROPORTIONAL * abs(own[largest]):
                shares[k], extras[k] = share, own[diagonal] - share * variances
            else:
                products[k] = self._precision @ mirrored(self._matrices.lower(own))[0]
        return shares, extras, products

    def traces(self, scatter: Array, solved: Array, weights: Array, by_matrix: Array) -> Array:
        precision, (shares, extras, products) = self._precision, self._parts()
        totals, by_row = extras @ precision.diagonal(), np.zeros(extras.shape)
        whole = np.zeros((len(shares),) * 2)
        for k, product in products.items():
            totals[k], by_row[k] = product.trace(), np.vecdot(product, precision)
        for i, j in combinations_with_replacement(products, 2):
            whole[i, j] = whole[j, i] = np.einsum("ij,ji", products[i], products[j])
        half = np.outer(shares, totals + len(precision) * shares / 2)
        half += extras @ (by_row + extras @ precision**2 / 2).T
        moves = self.times(solved, np.zeros(len(solved), int))
        forms = np.tensordot(weights, moves.mT @ (precision @ moves), 1)
        return 2 * forms - by_matrix[0] / 2 * (whole + half + half.T)


type MatrixSlopes = _Stacked | _Packed


def matrix_slopes(matrices: Covariances, roots: Roots, x: Array, vectors: int) -> MatrixSlopes:
    """In the form that suits so many `vectors`."""
    is_lone = matrices.count == 1 and matrices.size >= _LARGE and vectors <= _FEW_VECTORS
    return (_Packed if is_lone else _Stacked)(matrices, roots, x)
