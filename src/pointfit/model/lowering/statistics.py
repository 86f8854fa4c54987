"""Finds the sufficient statistics of a density: functions of the data in which it is linear.

A density has them if it is a sum of products, each of a function of the data and one of the
parameters. That is so for any exponential family, however it is parameterised.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Self

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

from pointfit.algebra.build import as_condition, mul, total
from pointfit.algebra.expression import TRUE, Expr, ordered
from pointfit.algebra.kernel import compile_program
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.lowering.rules import Lowering
from pointfit.model.ops import op_of
from pointfit.numerics.types import Array

type Span = frozenset[tuple[int, ...]]  # each statistic is a product of numbered data formulas

_CONSTANT: Span = frozenset([()])
_MOST_STATISTICS = 600


class StatisticsReader(Lowering):
    """Whatever is the same in every row becomes one unknown, and is not looked into."""

    def _opaque(self) -> Expr:
        return self.source(-1 - len(self.sources))

    def apart(self, var: Variable) -> tuple[Self, Expr]:
        """A check that all rows share adds no statistic, whether or not it can fail."""
        return (self, TRUE) if var.dtype == "bool" else super().apart(var)

    def _lower(self, var: Variable, index: Index) -> Expr:
        if not self.values.varies(var):
            return super()._lower(var, index)
        if not any(isinstance(entry, Each) for entry in index):
            return as_condition(self._opaque()) if var.dtype == "bool" else self._opaque()
        op = var.owner and op_of(var)
        if isinstance(op, SolveTriangular):
            (matrix, right), axis = var.owner.inputs, len(index) - op.b_ndim
            *batch, size, _ = self.values.shape(matrix)
            if np.prod(batch) == 1 and not isinstance(index[axis], Each):
                picks = ((*index[:axis], k, *index[axis + 1 :]) for k in range(size))
                return total(mul(self._opaque(), self.broadcast(right, pick)) for pick in picks)
        return super()._lower(var, index)

    def statistics(self, roots: Sequence[Expr], most: int) -> Array:
        """A row for each of at `most` statistics, of which every root is a combination."""
        if not all(isinstance(source, int | np.integer) for source in self.sources):
            raise UnsupportedError("coefficients that differ between rows")
        atoms: dict[Expr, int] = {}
        spans: dict[Expr, Span] = {}
        reads_rows: set[Expr] = set()
        for expr in ordered(roots):
            is_column = expr.op in ("column", "flag") and np.ndim(self.columns[expr.detail[0]])
            if is_column or not reads_rows.isdisjoint(expr.args):
                reads_rows.add(expr)

        def span(expr: Expr) -> Span:
            if expr not in reads_rows:
                return _CONSTANT
            return spans.get(expr) or _CONSTANT | {(atoms.setdefault(expr, len(atoms)),)}

        for expr in ordered(roots):
            if expr.unknowns and expr in reads_rows:
                spans[expr] = _combined(expr, list(map(span, expr.args)))
        found = sorted(frozenset().union(*map(span, roots)), key=lambda own: (len(own), own))
        if len(found) > most:
            raise UnsupportedError("too many statistics")
        # Every span holds the factors of its products, so centring them does not change it.
        columns = list(map(_standardised, compile_program(tuple(atoms))((), self.columns)))
        table = np.ones((len(found), self.count))
        for row, factors in zip(table, found, strict=True):
            for atom in factors:
                row *= columns[atom]
        return table


def _standardised(column: Array) -> Array:
    if not np.isfinite(column).all():
        raise UnsupportedError("a statistic that is not finite")
    centred = column - np.mean(column)
    return centred / (np.abs(centred).max() or 1.0)


def _times(a: Span, b: Span) -> Span:
    if len(a) * len(b) > 4 * _MOST_STATISTICS:
        raise UnsupportedError("too many statistics")
    return frozenset(tuple(sorted(p + q)) for p, q in product(a, b))


def _combined(expr: Expr, spans: list[Span]) -> Span:
    """The span of a formula that reads both data and parameters, from those of its arguments."""
    if expr.op in ("add", "sub", "neg"):
        return reduce(frozenset.union, spans)
    if expr.op in ("mul", "square") or (expr.op == "div" and spans[1] == _CONSTANT):
        return _times(spans[0], spans[-1])
    if expr.op in ("and", "or", "not", "where"):
        return _times(spans[0], reduce(frozenset.union, spans[1:], _CONSTANT))
    raise UnsupportedError("data and parameters that do not separate")
