"""The row-wise route: a graph whose elements are each a scalar formula of linear predictors."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.math import Sum
from scipy import sparse

from pointfit.algebra.build import add
from pointfit.algebra.expression import ONE, TRUE, ZERO, Expr
from pointfit.algebra.kernel import compile_program, kernel_for
from pointfit.algebra.predictors import cut
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.elements import SHORT
from pointfit.model.lowering.matrices import coloured, gram_factor
from pointfit.model.lowering.rows import Index, Inner, Product, Source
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
_THIN = 0.1  # share of nonzero entries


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
        if var in self.offsets:
            return super()._lower(var, index)
        if gram_factor(var, self.values) is not None or coloured(var, self.values):
            return self._parameter(self.append(Inner(var)), var, index)
        if self.count == 1 and (summands := self._linear_summands(var)) is not None:
            shape = self.values.shape(summands)
            every = np.unravel_index(np.arange(self.values.size(summands)), shape)
            return self.source(self.append(Inner(summands, every), "all"))
        return super()._lower(var, index)

    def _linear_summands(self, var: Variable) -> Variable | None:
        """Those of a long total that is linear in the parameters, as in a sum-to-zero penalty."""
        if not (var.owner and isinstance(var.owner.op, Sum) and self.values.size(var) == 1):
            return None
        source = var.owner.inputs[0]
        if not self.values.varies(source) or self.values.size(source) <= SHORT:
            return None
        other, formula = self.apart(source)
        kernel = kernel_for(formula, len(other.sources))
        is_linear = not any(kernel.derivative(key).unknowns for key in kernel.keys(1)[1:])
        return source if is_linear and not other.inner else None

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
    inner = [own.term for own in given] + [inner_term(context, own) for own in rows.inner]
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
    sources = list(map(_thinned, rows.sources))
    for number, predictor in enumerate(predictors):
        first = rows.sources[next(iter(predictor))]
        if list(predictor.values()) == [ONE] and isinstance(first, int | np.integer):
            scalars[number] = int(first)
        else:
            columns = compile_program(tuple(predictor.values()))((), rows.columns)
            coefficients = dict(zip(predictor, columns, strict=True))
            designs += designs_for(number, coefficients, sources, rows.count)
    return scalars, designs


def _thinned(source: Source) -> Source:
    """A square matrix that is nearly all zeros, such as one of neighbours, is stored sparsely."""
    matrix = source.matrix if isinstance(source, Product) else None
    if not (isinstance(matrix, np.ndarray) and len(matrix) == matrix.shape[1] > SHORT):
        return source
    is_thin = np.count_nonzero(matrix) < matrix.size * _THIN
    return Product(sparse.csr_array(matrix, dtype=float), source[1]) if is_thin else source  # type: ignore[index]


def inner_term(context: Context, inner: Inner) -> Term:
    """Coefficients that are not linear in the parameters, or a long sum."""
    if inner.summed is None:
        return context.term(inner.var)
    return Total(context.elements(inner.var, inner.summed))


def generic_point(context: Context) -> Array:
    """Near the start, where no two things are equal by coincidence."""
    x = np.zeros(context.size)
    for var, offset in context.offsets.items():
        x[offset : offset + context.values.size(var)] = np.ravel(context.values.value(var))
    x += np.random.default_rng(0).uniform(0.01, 0.02, len(x)) * np.maximum(np.abs(x), 1e-3)
    return x


def _is_smooth(context: Context, composite: Composite) -> bool:
    """A smooth density may be made of parts that are not, such as eigenvectors."""
    x = generic_point(context)
    sample = composite.take(slice(0, composite.count, 1 + composite.count // _CHECKED_ROWS))
    with np.errstate(all="ignore"):
        return right_order(sample, x, 2) == 2
