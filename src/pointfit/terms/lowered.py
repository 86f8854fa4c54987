"""The row-wise route: a graph whose elements are each a scalar formula of linear predictors."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from pytensor.graph.basic import Variable

from pointfit.algebra.build import add
from pointfit.algebra.expression import ONE, TRUE, ZERO, Expr
from pointfit.algebra.kernel import compile_program
from pointfit.algebra.predictors import cut
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.matrices import coloured, gram_factor
from pointfit.model.lowering.rows import Index, Inner, Product
from pointfit.model.lowering.rules import Lowering
from pointfit.numerics.types import Array
from pointfit.terms.base import Term
from pointfit.terms.composite import Composite, Total
from pointfit.terms.design import Design, designs_for
from pointfit.terms.general import GeneralTerm, right_order
from pointfit.terms.route import Context
from pointfit.terms.rowwise import RowTerm

_MOST_WORK = 30_000  # operations in a row's Hessian; beyond it, matrix routines are faster
_CHECKED_ROWS = 200



class Given(NamedTuple):
    """Coefficients from another route. Each variable's elements start at its row of `term`."""

    term: Term
    starts: Mapping[Variable, int]
    true: Collection[Variable]  # conditions that the term enforces itself


class _Lowering(Lowering):
    """Leaves large matrix products to their own terms."""

    true: Collection[Variable] = ()

    def _lower(self, var: Variable, index: Index) -> Expr:
        if var in self.true:
            return TRUE
        if gram_factor(var, self.values) is not None or coloured(var, self.values):
            return self._parameter(self.append(Inner(var)), var, index)
        return super()._lower(var, index)

    def apart(self, var: Variable) -> tuple[Self, Expr]:
        return (self, TRUE) if var in self.true else super().apart(var)


def rowwise_term(
    context: Context,
    var: Variable,
    picks: tuple[int | Array, ...] | None = None,
    given: Sequence[Given] = (),
) -> Term | None:
    """The elements of `var`, or those at the indices `picks`."""
    values = context.values
    count = values.size(var) if picks is None else max(map(np.size, picks))
    if count == 0:
        return context.nothing()
    offsets, size = dict(context.offsets), context.size
    for own in given:
        offsets |= {source: size + start for source, start in own.starts.items()}
        size += own.term.count
    rows = _Lowering(values, offsets, size, count)
    rows.true = {condition for own in given for condition in own.true}
    rows.protects_tail = values.has_tail(var)
    try:
        index = rows.every(var) if picks is None else tuple(map(rows.entry, picks))
        formula = add(ZERO, rows.at(var, index))
    except (UnsupportedError, RecursionError):
        return None
    except (ArithmeticError, LookupError, TypeError, ValueError):
        # If the data are at fault, PyTensor's Ops fail too. If not, a rule has met its limit.
        values.value(var)
        return None
    matrices = sum(1 << k for k, source in enumerate(rows.sources) if isinstance(source, Product))
    formula, predictors, work = cut(formula, matrices)
    if work > _MOST_WORK:
        return None
    inner = [own.term for own in given] + [_inner_term(context, own) for own in rows.inner]
    size = context.size + sum(term.count for term in inner)
    outer = RowTerm(formula, rows.columns, *_linear_maps(rows, predictors), count, size)
    if not inner:
        return outer
    composite = Composite(outer, inner)
    is_exact = not any(isinstance(term, GeneralTerm) for term in inner)
    return composite if is_exact or _is_smooth(context, composite) else None


def _linear_maps(
    rows: Lowering, predictors: Sequence[dict[int, Expr]]
) -> tuple[dict[int, int], list[Design]]:
    """The predictors that are one parameter each, and the designs of the others."""
    scalars: dict[int, int] = {}
    designs: list[Design] = []
    for number, predictor in enumerate(predictors):
        first = rows.sources[next(iter(predictor))]
        if list(predictor.values()) == [ONE] and isinstance(first, int | np.integer):
            scalars[number] = int(first)
        else:
            columns = compile_program(tuple(predictor.values()))((), rows.columns)
            coefficients = dict(zip(predictor, columns, strict=True))
            designs += designs_for(number, coefficients, rows.sources, rows.count)
    return scalars, designs


def _inner_term(context: Context, inner: Inner) -> Term:
    """Coefficients that are not linear in the parameters, or a long sum."""
    if inner.summed is None:
        return context.term(inner.var)
    return Total(context.elements(inner.var, inner.summed))


def _is_smooth(context: Context, composite: Composite) -> bool:
    """A smooth density may be made of parts that are not, such as eigenvectors."""
    x = np.zeros(context.size)
    for var, offset in context.offsets.items():
        x[offset : offset + context.values.size(var)] = np.ravel(context.values.value(var))
    x += np.random.default_rng(0).uniform(0.01, 0.02, len(x)) * np.maximum(np.abs(x), 1e-3)
    sample = composite.take(slice(0, composite.count, 1 + composite.count // _CHECKED_ROWS))
    with np.errstate(all="ignore"):
        return right_order(sample, x, 2) == 2
