"""A choice among many classes, by a softmax of linear predictors.

Row i is c_i + sum_k y_ik eta_ik - n_i logsumexp_k(eta_ik). With p the softmax, J_k the design of
class k and G = sum_k diag(p_k) J_k, the Hessian is G' N G - sum_k J_k' diag(n p_k) J_k. That is one
large product and a small one for each class, where the row-wise route takes one for each pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pointfit.algebra.linear import is_linear, linear_parts
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.logits import LogitReader, find_logits
from pointfit.model.lowering.rows import ROW
from pointfit.model.lowering.rules import Lowering
from pointfit.numerics.types import Array, Derivatives, Matrix, dense, scale_rows
from pointfit.terms.base import Block, Term, add_up, assemble, refuse_if_too_dense, span, widened
from pointfit.terms.composite import Composite
from pointfit.terms.design import Design, designs_for, weighted_product
from pointfit.terms.lowered import inner_term
from pointfit.terms.route import Context
from pointfit.terms.threads import cross_product, in_parallel

_FEWEST_CLASSES = 6  # with fewer, the row-wise route is as fast
_FEWEST_IF_INDEXED = 16  # with effects by group, which only that route integrates quickly
_BLOCK_ENTRIES, _SHORTEST_BLOCK = 2**20, 1024


@dataclass(frozen=True)
class Choices:
    """What was observed: c and n for each row, and the sparse matrix y of rows by classes."""

    constants: Array
    totals: Array
    counts: Matrix

    def take(self, rows: Array | slice) -> "Choices":
        return Choices(self.constants[rows], self.totals[rows], self.counts[rows])


class SoftmaxTerm(Term):
    """The logit of class k is `offsets[k]` plus the `designs` whose predictor is k."""

    takes_cheaply = is_stateless = True

    def __init__(
        self, choices: Choices, offsets: Sequence[Array], designs: Sequence[Design], size: int
    ) -> None:
        self.choices, self.offsets, self.designs, self.size = choices, offsets, designs, size
        self.count = len(choices.totals)
        self.depends = np.unique(np.concatenate([design.index for design in designs]))
        self._places = [np.searchsorted(self.depends, design.index) for design in designs]
        self._is_sparse = any(design.is_sparse for design in designs)
        self._breadth = sum(1 if design.is_sparse else len(design.index) for design in designs)
        self.work = self.count * (self._breadth**2 + 100 * len(offsets))
        length = max(_BLOCK_ENTRIES // (self._breadth + len(offsets)), _SHORTEST_BLOCK)
        self._blocks = [slice(at, at + length) for at in range(0, max(self.count, 1), length)]

    @property
    def is_concave(self) -> bool:
        return bool(np.all(self.choices.totals >= 0))

    def take(self, rows: Array | slice) -> "SoftmaxTerm":
        taken: dict[tuple[int, int], Matrix] = {}  # the classes mostly share one matrix
        designs = []
        for design in self.designs:
            if (key := (id(design.matrix), id(design.scale))) not in taken:
                taken[key] = design.block(rows)
            designs.append(Design(design.predictor, design.index, taken[key]))
        offsets = [own[rows] if np.ndim(own) else own for own in self.offsets]
        return SoftmaxTerm(self.choices.take(rows), offsets, designs, self.size)

    def _at(self, x: Array, rows: slice) -> tuple[list[Matrix], Array, Array, Array]:
        """A block's designs and values; and its probabilities and residuals, class by class."""
        choices, matrices = self.choices.take(rows), [own.block(rows) for own in self.designs]
        logits = np.empty((len(self.offsets), len(choices.totals)))
        for own, offset in zip(logits, self.offsets, strict=True):
            own[:] = offset[rows] if np.ndim(offset) else offset
        for design, matrix in zip(self.designs, matrices, strict=True):
            logits[design.predictor] += matrix @ x[design.index]
        top = logits.max(0)
        logits -= top
        chosen = sparse.coo_array(choices.counts)
        picked = np.bincount(chosen.row, chosen.data * logits[chosen.col, chosen.row], len(top))
        shares = np.exp(logits, out=logits)
        sums = shares.sum(0)
        shares /= sums
        # The shift cancels wherever the counts add up to the total, as they do in a density.
        excess = np.bincount(chosen.row, chosen.data, len(top)) - choices.totals
        values = choices.constants + picked - choices.totals * np.log(sums) + excess * top
        residuals = shares * -choices.totals
        residuals[chosen.col, chosen.row] += chosen.data
        return matrices, values, shares, residuals

    def rows(self, x: Array) -> Array:
        if x.ndim > 1:
            return np.apply_along_axis(self.rows, -1, x)
        return np.concatenate(list(in_parallel(lambda rows: self._at(x, rows)[1], self._blocks)))

    def _combined(self, matrices: list[Matrix], coefficients: Array) -> Matrix:
        """The sum over classes of diag(coefficients) J, with a column for each of `depends`."""
        parts = list(zip(self.designs, matrices, self._places, strict=True))
        shape = coefficients.shape[1], len(self.depends)
        if not self._is_sparse:
            total = np.zeros(shape[::-1])
            for design, matrix, place in parts:
                total[span(place)] += matrix.T * coefficients[design.predictor]
            return total.T
        entries = []
        for design, matrix, place in parts:
            part = sparse.coo_array(scale_rows(matrix, coefficients[design.predictor]))
            entries.append((part.data, part.row, place[part.col]))
        data, i, j = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((data, (i, j)), shape)

    def jacobian(self, x: Array) -> Matrix:
        matrices, _, _, residuals = self._at(x, slice(0, self.count))
        return widened(self._combined(matrices, residuals), self.depends, self.size)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        if order == 2:
            refuse_if_too_dense(self._breadth)

        def block(rows: slice) -> Derivatives:
            matrices, values, shares, residuals = self._at(x, rows)
            own = np.ones(len(values)) if weights is None else weights[rows]
            value = own[own != 0] @ values[own != 0]
            if not order:
                return Derivatives(value)
            residuals *= own
            gradient = np.zeros(self.size)
            for design, matrix in zip(self.designs, matrices, strict=True):
                gradient[design.index] += cross_product(residuals[design.predictor], matrix)
            gradient = gradient if basis is None else gradient @ basis
            if order == 1:
                return Derivatives(value, gradient)
            totals = own * self.choices.totals[rows]
            if basis is None:
                return Derivatives(value, gradient, self._hessian(matrices, shares, totals))
            return Derivatives(value, gradient, self._along(matrices, shares, totals, basis))

        total = None
        for part in in_parallel(block, self._blocks):
            total = part if total is None else add_up([total, part])
        assert total is not None
        return total

    def _of_class(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.offsets]
        for number, design in enumerate(self.designs):
            found[design.predictor].append(number)
        return found

    def _hessian(self, matrices: list[Matrix], shares: Array, totals: Array) -> Matrix:
        mean = self._combined(matrices, shares)
        blocks = [Block(self.depends, self.depends, -weighted_product(mean, -totals, mean), False)]
        for share, numbers in zip(shares, self._of_class(), strict=True):
            for a, b in product(numbers, repeat=2):
                values = weighted_product(matrices[a], -totals * share, matrices[b])
                blocks.append(Block(self.designs[a].index, self.designs[b].index, values, False))
        return assemble(blocks, self.size)

    def _along(self, matrices: list[Matrix], shares: Array, totals: Array, basis: Array) -> Array:
        """Turn and centre the designs before multiplying, which keeps the weak directions."""
        mean = dense(self._combined(matrices, shares) @ basis[self.depends])
        hessian = np.zeros((basis.shape[1],) * 2)
        for share, numbers in zip(shares, self._of_class(), strict=True):
            centred = sum((matrices[a] @ basis[self.designs[a].index] for a in numbers), -mean)
            hessian += weighted_product(centred, -totals * share, centred)
        return hessian


def softmax_term(context: Context, var: Variable) -> Term | None:
    """The route for rows that are linear in some logits and in their logsumexp."""
    values = context.values
    logits = find_logits(var, values)
    if logits is None or (classes := values.shape(logits)[1]) < _FEWEST_CLASSES:
        return None
    count = values.size(var)
    outside = LogitReader(values, context.offsets, context.size, count, logits)
    inside = Lowering(values, context.offsets, context.size, count)
    try:
        choices = _choices(outside, var)
        formulas = [inside.at(logits, (ROW, k)) for k in range(classes)] if choices else []
    except (UnsupportedError, RecursionError, ArithmeticError, LookupError, TypeError, ValueError):
        return None  # the row-wise route comes next, and says whether the data are at fault
    is_indexed = any(isinstance(own, np.ndarray) and own.ndim for own in inside.sources)
    if choices is None or (is_indexed and classes < _FEWEST_IF_INDEXED):
        return None
    if not (all(map(is_linear, formulas)) and any(formula.unknowns for formula in formulas)):
        return None
    offsets, designs = [], []
    for k, formula in enumerate(formulas):
        offset, slopes = linear_parts(formula, inside.columns)
        offsets.append(offset)
        designs += designs_for(k, slopes, inside.sources, count)
    inner = [inner_term(context, own) for own in inside.inner]
    term = SoftmaxTerm(choices, offsets, designs, context.size + sum(own.count for own in inner))
    return Composite(term, inner) if inner else term


def _choices(reader: LogitReader, var: Variable) -> Choices | None:
    formula, count = reader.at(var, (ROW,)), reader.count
    if not is_linear(formula):
        return None
    constants, slopes = linear_parts(formula, reader.columns)
    totals = slopes.pop(reader.normaliser, None)
    if totals is None or not slopes or not slopes.keys() <= reader.picked.keys():
        return None
    entries = []
    for number, slope in slopes.items():
        data, chosen = (np.broadcast_to(own, count) for own in (slope, reader.picked[number]))
        entries.append((data[data != 0], np.flatnonzero(data), chosen[data != 0]))
    data, i, j = map(np.concatenate, zip(*entries, strict=True))
    counts = sparse.csr_array((data, (i, j)), (count, reader.longest), float)
    return Choices(np.broadcast_to(constants, count), -np.broadcast_to(totals, count), counts)
