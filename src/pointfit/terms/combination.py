"""Linear combinations: of the parameters, or of the rows of other terms."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.terms.base import Term, add_up


class Combination(Term):
    """The sum of `matrix @ rows` over some terms, each with its own matrix."""

    def __init__(self, parts: Sequence[tuple[Matrix, Term]]) -> None:
        self.parts, terms = parts, [term for _, term in parts]
        self.count, self.size = parts[0][0].shape[0], terms[0].size
        self.depends = np.unique(np.concatenate([term.depends for term in terms]))
        self.work = sum(term.work for term in terms)
        self._at: tuple[bytes, Array] | None = None

    @property
    def precision(self) -> float:
        return max(term.precision for _, term in self.parts)

    def rows(self, x: Array) -> Array:
        if x.ndim == 1:
            return np.sum([matrix @ term.rows(x) for matrix, term in self.parts], axis=0)
        points = x.reshape(-1, self.size)
        widest = max(term.count for _, term in self.parts)
        blocks = np.array_split(points, min(1 + len(points) * widest // 2**20, len(points)))
        found = [sum(term.rows(own) @ matrix.T for matrix, term in self.parts) for own in blocks]
        return np.concatenate(found).reshape(*x.shape[:-1], self.count)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        weights = np.ones(self.count) if weights is None else weights
        return add_up([term.evaluate(x, order, weights @ own, basis) for own, term in self.parts])

    def jacobian(self, x: Array) -> Matrix:
        """A gradient for each row, so that a long term's own Jacobian is never held."""
        if self._at is None or self._at[0] != x.tobytes():
            found = np.zeros((self.count, self.size))
            for matrix, term in self.parts:
                if isinstance(term, Combination) or term.count <= self.count:
                    found += dense(matrix @ term.jacobian(x))
                    continue
                own = sparse.csr_array(matrix)
                for i in np.flatnonzero(np.diff(own.indptr)):
                    found[i] += term.evaluate(x, 1, own[[i]].toarray()[0]).gradient
            self._at = x.tobytes(), found
        return self._at[1]

    def check_derivatives(self, x: Array) -> bool:
        changed = sum(term.check_derivatives(x) for _, term in self.parts) > 0
        self._at = None if changed else self._at
        return changed


class Linear(Term):
    """`matrix @ x`."""

    def __init__(self, matrix: Array) -> None:
        self.matrix, (self.count, self.size) = matrix, matrix.shape
        self.depends = np.flatnonzero(matrix.any(0))

    def rows(self, x: Array) -> Array:
        return x @ self.matrix.T

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        total = self.matrix.sum(0) if weights is None else weights @ self.matrix
        gradient = total if basis is None else total @ basis
        hessian = np.zeros((len(gradient),) * 2) if order == 2 else None
        return Derivatives(total @ x, gradient if order else None, hessian)

    def jacobian(self, x: Array) -> Matrix:
        return self.matrix
