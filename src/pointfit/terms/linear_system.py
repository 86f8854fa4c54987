"""The solution of a linear system as a term, such as the stationary covariance of a filter."""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.linear_control import SolveBilinearDiscreteLyapunov

from pointfit.model.building import building
from pointfit.model.ops import op_of
from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.terms.base import Term, widened
from pointfit.terms.route import Context

_LARGEST_LYAPUNOV = 14  # states; its system has their square as equations


def linear_system_term(context: Context, var: Variable) -> Term | None:
    node = var.owner
    op = node and op_of(var)
    if type(op) not in (Solve, SolveBilinearDiscreteLyapunov) or node.inputs[0].ndim != 2:
        return None
    size = context.values.shape(node.inputs[0])[0]
    if type(op) is Solve:
        return (
            LinearSystem(*map(context.term, node.inputs))
            if getattr(op, "assume_a", "") == "gen"
            else None
        )
    if size > _LARGEST_LYAPUNOV:
        return None
    if getattr(node.tag, "pointfit_system", (None,))[:2] != (node, size):
        with building():  # X = A X A' + Q is (I - A (x) A) vec X = vec Q
            a, identity = node.inputs[0], np.eye(size**2).reshape((size,) * 4)
            node.tag.pointfit_system = (
                node,
                size,
                pt.sub(identity, a[:, None, :, None] * a[None, :, None]),
            )
    return LinearSystem(context.term(node.tag.pointfit_system[2]), context.term(node.inputs[1]))


class _Solved(NamedTuple):
    inverse: Array
    solution: Array


class LinearSystem(Term):
    """The entries of X in M X = B, from terms for the entries of M and of B."""

    def __init__(self, matrix: Term, right: Term) -> None:
        self.matrix, self.right, self.count, self.size = matrix, right, right.count, right.size
        self.depends, self._equations = (
            np.union1d(matrix.depends, right.depends),
            round(matrix.count**0.5),
        )
        self.work = matrix.work + right.work + 3 * self._equations**3
        self.is_stateless = matrix.is_stateless and right.is_stateless

    @property
    def precision(self) -> float:
        return max(self.matrix.precision, self.right.precision)

    def _solve(self, x: Array) -> _Solved:
        matrix = self.matrix.rows(x).reshape(self._equations, -1)
        try:
            inverse = np.linalg.inv(matrix)
        except np.linalg.LinAlgError:
            inverse = np.full(matrix.shape, np.nan)
        return _Solved(inverse, inverse @ self.right.rows(x).reshape(self._equations, -1))

    def _slopes(self, x: Array, solved: _Solved) -> tuple[Array, Array]:
        """Those of M and of X in each coordinate of `depends`: dX = M^-1 (dB - dM X)."""
        shape = len(self.depends), self._equations, -1
        matrix, right = (
            dense(term.jacobian(x)[:, self.depends]).T.reshape(shape)
            for term in (self.matrix, self.right)
        )
        return matrix, solved.inverse @ (right - matrix @ solved.solution)

    def rows(self, x: Array) -> Array:
        found = [self._solve(point).solution for point in x.reshape(-1, self.size)]
        return np.reshape(found, (*x.shape[:-1], self.count))

    def jacobian(self, x: Array) -> Matrix:
        slopes = self._slopes(x, self._solve(x))[1]
        return widened(slopes.reshape(-1, self.count).T, self.depends, self.size)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        solved, weights = self._solve(x), np.ones(self.count) if weights is None else weights
        value = weights @ solved.solution.ravel()
        if not order:
            return Derivatives(value)
        basis = np.eye(self.size) if basis is None else basis
        adjoint = solved.inverse.T @ weights.reshape(solved.solution.shape)
        right = self.right.evaluate(x, order, adjoint.ravel(), basis)
        left = self.matrix.evaluate(x, order, (adjoint @ solved.solution.T).ravel(), basis)
        if order == 1:
            return Derivatives(value, right.gradient - left.gradient)
        of_matrix, of_solution = self._slopes(x, solved)
        mixed = np.einsum("aik,bik->ab", of_matrix.swapaxes(1, 2) @ adjoint, of_solution)
        mixed = basis[self.depends].T @ (mixed + mixed.T) @ basis[self.depends]
        return Derivatives(
            value, right.gradient - left.gradient, right.hessian - left.hessian - mixed
        )

    def check_derivatives(self, x: Array) -> bool:
        return self.matrix.check_derivatives(x) | self.right.check_derivatives(x)
