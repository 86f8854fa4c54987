"""White noise times a Cholesky factor: a Gaussian process that is written without centring."""

import numpy as np
from pytensor.graph.basic import Variable
from scipy.linalg import blas, lapack

from pointfit.model.evaluation.evaluator import through
from pointfit.model.lowering.matrices import coloured
from pointfit.numerics.types import Array, Derivatives, Matrix
from pointfit.terms.base import Term
from pointfit.terms.matrices import Covariances
from pointfit.terms.route import Context


class Coloured(Term):
    """The rows are L z, where L L' is the one matrix of `matrices` and `noise` gives z.

    Laplace's method reads these parts. Only a joint mode needs `evaluate`, by the general route.
    """

    def __init__(self, context: Context, var: Variable, matrix: Variable, noise: Variable) -> None:
        self.matrices, self.noise = Covariances(context, matrix), context.term(noise)
        self._context, self._var = context, var
        self._general: Term | None = None
        self.count, self.size = self.noise.count, context.size
        self.depends = np.union1d(self.matrices.positions, self.noise.depends)
        self.work = self.matrices.entries.work + 4.0 * self.count**3

    @property
    def precision(self) -> float:
        return (self._general or self.matrices.entries).precision

    def rows(self, x: Array) -> Array:
        if x.ndim > 1:
            return np.apply_along_axis(self.rows, -1, x)
        roots = self.matrices.roots(x)
        return np.full(self.count, np.nan) if roots is None else roots.lower[0] @ self.noise.rows(x)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        self._general = self._general or self._context.general(self._var)
        return self._general.evaluate(x, order, weights, basis)

    def jacobian(self, x: Array) -> Matrix:
        """dL = L F(L^-1 dK L^-T), where F keeps the lower triangle and halves the diagonal."""
        if (roots := self.matrices.roots(x)) is None:
            return np.full((self.count, self.size), np.nan)
        lower, noise, where = roots.lower[0], self.noise.rows(x), self.matrices.positions
        jacobian = lower @ self.noise.jacobian(x)
        for position, (slope,) in zip(where, self.matrices.slopes(x), strict=True):
            white = lapack.dsygst(slope.T, lower.T, overwrite_a=True)[0]
            moved = blas.dtrmv(white, noise, trans=1) - white.diagonal() * noise / 2
            jacobian[:, position] += lower @ moved
        return jacobian

    def check_derivatives(self, x: Array) -> bool:
        terms = [self.noise] if self._general is None else [self.noise, self._general]
        changed = self.matrices.entries.check_derivatives(x[self.matrices.positions])
        return changed + sum(term.check_derivatives(x) for term in terms) > 0


def coloured_term(context: Context, var: Variable) -> Term | None:
    found = coloured(through(var), context.values)
    return None if found is None else Coloured(context, var, *found)
