"""The vocabulary that the numerical routines share."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

type Array = np.ndarray[Any, Any]
type Matrix = Any  # a NumPy array or a SciPy sparse array

EXACT = 1e-15  # relative error of an analytic Hessian
DIFFERENCED = 1e-9  # and of one that was found by differences


class Derivatives(NamedTuple):
    """A value with as many derivatives as were asked for."""

    value: Any
    gradient: Any = None
    hessian: Any = None


class Surface(Protocol):
    """A function to maximise.

    With a `basis`, derivatives are taken along its columns, and stay accurate where projecting
    the ordinary Hessian would not.
    """

    @property
    def precision(self) -> float:
        """Relative error of the Hessian."""

    @property
    def costly(self) -> bool:
        """Whether a Hessian costs several gradients."""

    @property
    def stride(self) -> Array:
        """The longest sensible step in each coordinate; finite on a log or logit scale."""

    @property
    def is_log_scale(self) -> Array:
        """Which coordinates are logs or logits, as opposed to being in the user's units."""

    def __call__(self, z: Array, order: int, basis: Array | None = None) -> Derivatives: ...


def dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def scale_rows(matrix: Matrix, factor: Array) -> Matrix:
    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
        data = matrix.data * np.repeat(factor, np.diff(matrix.indptr))
        return sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)
    return matrix * factor[..., None]


def summing_matrix(groups: Array, count: int) -> Matrix:
    """The sparse matrix that adds up rows by group."""
    size = len(groups)
    return sparse.csc_array((np.ones(size), groups, np.arange(size + 1)), shape=(count, size))


def selecting_matrix(coordinates: Array, size: int) -> Matrix:
    """The sparse matrix whose rows pick these coordinates from a vector."""
    return sparse.csr_array(summing_matrix(coordinates, size).T)


def touches(jacobian: Matrix, coordinates: Array) -> Array:
    """Which rows depend on any of the coordinates."""
    chosen = np.zeros(jacobian.shape[1])
    chosen[coordinates] = 1
    return np.asarray(abs(jacobian) @ chosen).ravel() > 0
