"""Rows that are linear in coefficients which are themselves nonlinear in the parameters."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pointfit.algebra.expression import Expr
from pointfit.algebra.shape import where_possible
from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.terms.base import ALWAYS_DENSE, Term, add_up, refuse_if_too_dense
from pointfit.terms.rowwise import RowTerm


class Total(Term):
    """The sum of a term's rows, as a single row."""

    def __init__(self, whole: Term) -> None:
        self.whole, self.count, self.size, self.depends = whole, 1, whole.size, whole.depends
        self.is_stateless, self.is_tabulated = whole.is_stateless, whole.is_tabulated

    def rows(self, x: Array) -> Array:
        return self.whole.rows(x).sum(-1, keepdims=True)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        spread = None if weights is None else np.repeat(weights, self.whole.count)
        return self.whole.evaluate(x, order, spread, basis)

    def jacobian(self, x: Array) -> Matrix:
        return self.whole.evaluate(x, 1).gradient[None]

    def check_derivatives(self, x: Array) -> bool:
        return self.whole.check_derivatives(x)


class Composite(Term):
    """`outer` reads the parameters followed by the rows of the `inner` terms: the chain rule."""

    takes_cheaply = True

    def __init__(self, outer: Term, inner: Sequence[Term]) -> None:
        self.outer, self.inner = outer, inner
        self.count, self.size = outer.count, inner[0].size
        direct = outer.depends[outer.depends < self.size]
        self.depends = np.unique(np.concatenate([direct, *(term.depends for term in inner)]))
        self.work = outer.work + sum(term.work for term in inner)
        self.is_stateless = all(term.is_stateless for term in inner)
        self.is_tabulated = any(term.is_tabulated for term in inner)

    @property
    def precision(self) -> float:
        return max(term.precision for term in (self.outer, *self.inner))

    def extended(self, x: Array) -> Array:
        return np.concatenate([x, *(term.rows(x) for term in self.inner)], axis=-1)

    def _tangent(self, x: Array) -> Matrix:
        parts = [term.jacobian(x) for term in self.inner]
        if self.size <= ALWAYS_DENSE or any(part.size > self.size**2 / 8 for part in parts):
            return np.vstack([np.eye(self.size), *map(dense, parts)])
        return sparse.vstack([sparse.eye_array(self.size), *map(sparse.csr_array, parts)], "csr")

    def rows(self, x: Array) -> Array:
        return self.outer.rows(self.extended(x))

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        point = self.extended(x)
        if order == 0:
            return self.outer.evaluate(point, 0, weights)
        outer = self.outer.evaluate(point, order if basis is None else 1, weights)
        ends = np.cumsum([self.size, *(term.count for term in self.inner)])
        direct, *cotangents, _ = np.split(outer.gradient, ends)
        inner = add_up(
            [
                term.evaluate(x, order, cotangent, basis)
                for term, cotangent in zip(self.inner, cotangents, strict=True)
            ]
        )
        if basis is not None:
            turned = self.outer.evaluate(point, order, weights, self._tangent(x) @ basis)
            return turned if order == 1 else turned._replace(hessian=turned.hessian + inner.hessian)
        if order == 1:
            return Derivatives(outer.value, direct + inner.gradient)
        tangent = self._tangent(x)
        if sparse.issparse(tangent):
            refuse_if_too_dense(np.diff(tangent.indptr).max())
        hessian = tangent.T @ (outer.hessian @ tangent) + inner.hessian
        return Derivatives(outer.value, direct + inner.gradient, hessian)

    def jacobian(self, x: Array) -> Matrix:
        return self.outer.jacobian(self.extended(x)) @ self._tangent(x)

    def take(self, rows: Array | slice) -> "Composite":
        return Composite(self.outer.take(rows), self.inner)

    def with_formula(self, formula: Expr) -> "Composite":
        assert isinstance(self.outer, RowTerm)
        return Composite(self.outer.with_formula(formula), self.inner)

    def check_derivatives(self, x: Array) -> bool:
        return sum(term.check_derivatives(x) for term in self.inner) > 0


def row_core(term: Term) -> RowTerm | None:
    """The row-wise part of a term, if it has one."""
    core = term.outer if isinstance(term, Composite) else term
    return core if isinstance(core, RowTerm) else None


def is_flat(term: Term) -> bool:
    """Whether the graph shows the rows to be constant wherever they are possible."""
    core = row_core(term)
    return not (len(term.depends) if core is None else where_possible(core.formula).unknowns)
