"""The linear map from a weight on each row to the entries of A' W B + B' W A, or of A' W A."""

from functools import cached_property

import numpy as np
from scipy import sparse

from pointfit.numerics.cholesky import Pattern
from pointfit.numerics.types import Array, Matrix

_SHARES = (np.inf, 0.25, 0.01)  # of a column's entries that are nonzero, for it to count as full
_STORED_COST = 200  # of a stored product, in floating-point operations of BLAS
_DENSE_COST = 100  # of an entry of the dense copy, beside its products


def row_pairs(left: Matrix, right: Matrix) -> tuple[Array, Array, Array, Array]:
    """Every product of an entry of `left` with one of `right` in the same row.

    Returns the row, the two columns and the product.
    """
    row = np.repeat(np.arange(left.shape[0]), np.diff(left.indptr))
    if np.array_equal(right.indptr, np.arange(len(right.indptr))):  # one entry in each row
        return row, left.indices, right.indices[row], left.data * right.data[row]
    partners = np.diff(right.indptr)[row]
    first = np.repeat(np.arange(left.nnz), partners)
    second = np.arange(len(first)) + (right.indptr[row] - np.cumsum(partners) + partners)[first]
    product = left.data[first] * right.data[second]
    return row[first], left.indices[first], right.indices[second], product


def _full_columns(left: Matrix, right: Matrix) -> Array:
    """The columns to multiply densely, by the cheapest of a few choices."""
    counts, height = np.bincount(left.indices, minlength=left.shape[1]), left.shape[0]

    def cost(is_full: Array) -> float:
        width = float(is_full.sum())
        return _STORED_COST * _stored(left, right, is_full) + height * width * (width + _DENSE_COST)

    is_possible = left is right and left.nnz > 3 * height > 12
    choices = [counts > share * height for share in (_SHARES if is_possible else _SHARES[:1])]
    return min(choices, key=cost) if is_possible else choices[0]


def _stored(left: Matrix, right: Matrix, is_full: Array) -> float:
    lengths = np.diff(_without(left, is_full).indptr).astype(float)
    return lengths @ np.diff(right.indptr) + float(is_full.sum()) ** 2


def _without(matrix: Matrix, columns: Array) -> Matrix:
    if not columns.any():
        return matrix
    kept = ~columns[matrix.indices]
    starts = np.concatenate([[0], np.cumsum(kept)])[matrix.indptr]
    return sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), matrix.shape)


def pair_count(left: Matrix, right: Matrix) -> float:
    """How many products `Pairs` would store."""
    return _stored(left, right, _full_columns(left, right))


class Pairs:
    """For two sparse matrices, or for one given twice. Full columns are multiplied by BLAS."""

    def __init__(self, left: Matrix, right: Matrix) -> None:
        is_full, self._count = _full_columns(left, right), left.shape[0]
        row, i, j, product = row_pairs(_without(left, is_full), right)
        if left is not right:
            product = product * (1 + (i == j))
        elif not (keep := (i <= j) | is_full[j]).all():
            row, i, j, product = row[keep], i[keep], j[keep], product[keep]
        self._products = row, product
        full = np.flatnonzero(is_full)
        self._dense = left[:, full].toarray() if len(full) else None
        self._upper = np.triu_indices(len(full))
        self.places = [(i, j), (full[self._upper[0]], full[self._upper[1]])]

    def onto(self, pattern: Pattern) -> "Pairs":
        """Settle where the entries are stored. The pattern must have all the `places`."""
        (row, product), shape = self._products, (self._count, len(pattern.keys))
        where, self._full_places = (pattern.find(*place) for place in self.places)
        starts = np.append(0, np.cumsum(np.bincount(row, minlength=self._count)))
        self._by_row = sparse.csr_array((product, where, starts), shape)
        self._by_entry, self.places = self._by_row.T, []
        del self._products
        return self

    @cached_property
    def _unweighted(self) -> Array:
        assert self._dense is not None
        return (self._dense.T @ self._dense)[self._upper]

    def to_entries(self, weights: Array) -> Array:
        entries, dense = self._by_entry @ weights, self._dense
        if dense is not None and (weights == weights[0]).all():  # as for normal errors
            entries[self._full_places] += weights[0] * self._unweighted
        elif dense is not None:
            entries[self._full_places] += (dense.T @ (dense * weights[:, None]))[self._upper]
        return entries

    def to_rows(self, entries: Array) -> Array:
        """The transposed map."""
        rows, dense = self._by_row @ entries, self._dense
        if dense is not None:
            upper = np.zeros((dense.shape[1],) * 2)
            upper[self._upper] = entries[self._full_places]
            rows += np.einsum("ij,ij->i", dense @ upper, dense)
        return rows
