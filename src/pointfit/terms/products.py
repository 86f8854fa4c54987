"""A product along a long axis, such as of the factors by which nuisance parameters scale a bin.

With s = sum of f' / f over the factors, the product P has the gradient P s and the Hessian
P (sum of f'' / f + s s' - sum of f' f'^T / f^2). The smallest factor of each row is kept out of
those sums and joined by the product rule, so that it may be zero.
"""

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import CAReduce
from scipy import sparse

from pointfit.model.evaluation.evaluator import through
from pointfit.model.evaluation.operations import reduced_axes, truncates
from pointfit.model.lowering.elements import SHORT
from pointfit.numerics.types import Array, Derivatives, Matrix, dense, scale_rows
from pointfit.terms.base import ALWAYS_DENSE, Term
from pointfit.terms.design import weighted_product
from pointfit.terms.lowered import rowwise_term
from pointfit.terms.route import Context
from pointfit.terms.rowwise import RowTerm

_NEARLY_ZERO = 1e-100  # stands for a second factor of zero, whose ratios would be undefined
_DENSE_ENTRIES = 2**23  # in the gradients of all the rows, up to which BLAS multiplies them


class Products(Term):
    """Each row is the product of `length` consecutive rows of `factors`."""

    takes_cheaply = True

    def __init__(self, factors: Term, length: int) -> None:
        self.factors, self.length = factors, length
        self.count, self.size, self.depends = factors.count // length, factors.size, factors.depends
        self.is_stateless, self.is_tabulated = factors.is_stateless, factors.is_tabulated
        self.work = factors.work + self.count * length**2

    @property
    def precision(self) -> float:
        return self.factors.precision

    def rows(self, x: Array) -> Array:
        return self.factors.rows(x).reshape(*x.shape[:-1], self.count, self.length).prod(-1)

    def take(self, rows: Array | slice) -> "Products":
        chosen = np.arange(self.factors.count).reshape(self.count, self.length)[rows]
        return Products(self.factors.take(chosen.ravel()), self.length)

    def _split(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """The smallest factor and a mark at it; the product of the others, and their inverses."""
        values = self.factors.rows(x).reshape(self.count, self.length)
        is_least = np.arange(self.length) == np.abs(values).argmin(1)[:, None]
        others = np.where(is_least, 1.0, np.where(values == 0, _NEARLY_ZERO, values))
        return values[is_least][:, None], is_least, others.prod(1)[:, None], ~is_least / others

    def _summed(self, coefficients: Array, slopes: Matrix) -> Matrix:
        """For each row, a combination of its factors' gradients."""
        columns = np.arange(self.factors.count + 1)
        adding = sparse.csr_array((coefficients.ravel(), columns[:-1], columns[:: self.length]))
        summed = adding @ slopes
        return dense(summed) if self.count * summed.shape[1] <= _DENSE_ENTRIES else summed

    def _slopes(self, x: Array) -> Matrix:
        """Sparse if they can be, since a factor mostly reads one parameter."""
        factors = self.factors
        return factors.jacobian(x, True) if type(factors) is RowTerm else factors.jacobian(x)

    def jacobian(self, x: Array) -> Matrix:
        least, is_least, rest, inverses = self._split(x)
        return self._summed(rest * (is_least + least * inverses), self._slopes(x))

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        weights = np.ones(self.count) if weights is None else weights
        value = weights @ self.rows(x)
        if not order:
            return Derivatives(value)
        least, is_least, rest, inverses = self._split(x)
        rest = rest * weights[:, None]
        cofactors = rest * (is_least + least * inverses)
        found = self.factors.evaluate(x, order, cofactors.ravel(), basis)._replace(value=value)
        if order == 1:
            return found
        slopes = self._slopes(x)
        ratios, alone = self._summed(inverses, slopes), self._summed(is_least * 1.0, slopes)
        half = weighted_product(ratios, rest[:, 0], alone + scale_rows(ratios, least[:, 0] / 2))
        own = weighted_product(slopes, (rest * least * inverses * inverses).ravel(), slopes)
        cross = half + half.T - own
        hessian = found.hessian + (cross if basis is None else basis.T @ (cross @ basis))
        return found._replace(hessian=dense(hessian) if self.size <= ALWAYS_DENSE else hessian)

    def check_derivatives(self, x: Array) -> bool:
        return self.factors.check_derivatives(x)


def product_term(context: Context, var: Variable) -> Term | None:
    """The route for a product whose factors are row-wise."""
    node = through(var).owner
    is_product = node and isinstance(node.op, CAReduce) and type(node.op.scalar_op) is ps.Mul
    if not is_product or truncates(node) or not context.values.varies(var):
        return None
    (source,), axes = node.inputs, reduced_axes(node)
    shape, count = context.values.shape(source), context.values.size(source)
    if count <= SHORT * context.values.size(var):  # the row-wise route writes it out
        return None
    order = np.moveaxis(np.arange(count).reshape(shape), axes, range(-len(axes), 0)).ravel()
    factors = rowwise_term(context, source, np.unravel_index(order, shape))
    return factors and Products(factors, count // context.values.size(var))
