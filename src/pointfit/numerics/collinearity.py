"""Columns that the earlier ones explain, nearly or wholly.

Cross-products square the condition number, so they cannot tell a raw year's square from a repeated
column. Here they only find the suspects. Each one's residual is then computed from the rows, by the
corrected seminormal equations, and stands in for it from then on.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

import pointfit.tolerances as tol
from pointfit.numerics.types import Array, Matrix, dense


class Collinearity(NamedTuple):
    """`design @ steps[:, k]` is what the earlier columns leave of column `columns[k]`."""

    columns: Array
    steps: Array
    shares: Array  # of each one's sum of squares that is left

    @property
    def is_redundant(self) -> Array:
        """Where nothing is left. No other step moves such a column."""
        return self.shares <= tol.REPEATED**2


def stacked(designs: list[Matrix]) -> Matrix:
    """One below another; sparse if any is."""
    if any(map(sparse.issparse, designs)):
        return sparse.vstack([sparse.csr_array(design) for design in designs], "csr")
    return np.vstack(designs)


def collinear_columns(design: Matrix) -> Collinearity:
    products = dense(design.T @ design)
    size, squares = len(products), products.diagonal().copy()
    upper, failed = linalg.lapack.dpotrf(products)
    is_plain = not failed and np.all(upper.diagonal() ** 2 > tol.COLLINEAR * squares)
    if is_plain or not np.isfinite(squares).all():
        return Collinearity(np.empty(0, int), np.empty((size, 0)), np.empty(0))
    # `factor` is the Cholesky factor for the columns `design @ basis`, as far as it has come.
    factor, basis = np.eye(size, order="F"), np.eye(size, order="F")
    is_kept, columns, shares = np.zeros(size, bool), [], []
    for j in range(size):
        column = products[j:, j] - factor[j:, :j] @ factor[j, :j]
        if column[0] <= tol.COLLINEAR * squares[j]:
            columns.append(j)
            factor[j, :j], residual = 0, design @ basis[:, j]
            for _ in range(2):
                half = linalg.blas.dtrsv(factor, residual @ design @ basis, lower=True) * is_kept
                basis[:, j] -= basis @ linalg.blas.dtrsv(factor, half, lower=True, trans=True)
                residual = design @ basis[:, j]
            column = np.append(residual @ residual, (residual @ design)[j + 1 :])
            shares.append(column[0] / (squares[j] or 1))
            if shares[-1] <= tol.REPEATED**2:
                continue
        factor[j:, j], is_kept[j] = column / np.sqrt(column[0]), True
    return Collinearity(np.array(columns, int), basis[:, columns], np.array(shares))
