"""A running total, such as the forward algorithm's log-likelihood, as one row for each step."""

from dataclasses import replace

import numpy as np

from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.terms.base import Term
from pointfit.terms.recursion import RecursionTerm


class Increments(Term):
    """What each step adds to the rows of `running`. `total` is the last of those."""

    is_sequential = True

    def __init__(self, running: Term, total: Term) -> None:
        self.running, self.total = running, total
        self.count, self.size, self.depends = running.count, running.size, running.depends
        self.work, self.is_stateless = total.work, total.is_stateless

    @property
    def precision(self) -> float:
        return self.total.precision

    def rows(self, x: Array) -> Array:
        totals = self.running.rows(x)
        with np.errstate(invalid="ignore"):
            return np.where(totals == -np.inf, totals, np.diff(totals, prepend=0))

    def _weighted(self, weights: Array | None) -> tuple[Term, Array | None]:
        """Summation by parts, of which equal weights leave only the last term."""
        if weights is None or (weights == weights[0]).all():
            return self.total, None if weights is None else weights[:1]
        return self.running, -np.diff(weights, append=0)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        term, weights = self._weighted(weights)
        return term.evaluate(x, order, weights, basis)

    def within(self, x: Array, order: int, weights: Array | None, free: Array) -> Derivatives:
        term, weights = self._weighted(weights)
        return term.within(x, order, weights, free)

    def jacobian(self, x: Array) -> Matrix:
        return np.diff(dense(self.running.jacobian(x)), axis=0, prepend=0)

    def take(self, rows: Array | slice) -> Term:
        chosen = np.arange(self.count)[rows]
        if not (len(chosen) and np.array_equal(chosen, np.arange(len(chosen)))):
            return super().take(rows)
        return Increments(self.running.take(chosen), self.running.take(chosen[-1:]))

    def check_derivatives(self, x: Array) -> bool:
        return self.total.check_derivatives(x)


def by_step(term: Term, shape: tuple[int, ...]) -> tuple[Term, tuple[int, ...]]:
    """The term and its shape; its increments, if it is a running total."""
    if not isinstance(term, RecursionTerm) or (running := term.staged.running) is None:
        return term, shape
    totals = RecursionTerm(replace(term.staged, rows=running), term.inner, term.size)
    return Increments(totals, term), (totals.count,)
