"""The row-wise lowering, extended to read inside and out of loops.

The steps of a loop are rows too, with a reader of their own. All the readers of one term number
their columns and sources together, so a formula of the parameters is the same in each.
"""

from collections.abc import Callable, Hashable, Mapping
from copy import copy
from itertools import zip_longest
from typing import Self

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, Subtensor

from pointfit.algebra.build import add, mul, total, where
from pointfit.algebra.expression import Expr, state
from pointfit.algebra.kernel import compile_program
from pointfit.algebra.native.stages import Read
from pointfit.model.evaluation.evaluator import Evaluator, value_inputs
from pointfit.model.evaluation.operations import dtype_of, reduced_axes, truncates
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.elements import SHORT, ElementReader
from pointfit.model.lowering.rows import Each, Index, Inner, Product, Source
from pointfit.model.lowering.rules import RULES, Lowering
from pointfit.model.recursions.bodies import is_recursion, recursions_behind
from pointfit.model.recursions.matrices import MATRIX_RULES
from pointfit.numerics.types import Array, dense

MOST_INPUTS = 200  # parameters and inner coefficients; a Hessian costs their square at each step


def _places(rows: ElementReader, var: Variable, index: Index, length: int) -> Array:
    """The position that an index of data has at each step, along an axis of this length."""
    formula = rows.at(var, index)
    if formula.unknowns or dtype_of(var) == "bool":
        raise UnsupportedError("an index that depends on a parameter or on the state")
    places = np.asarray(compile_program((formula,))((), rows.columns)[0]).astype(int)
    if places.min() < -length or places.max() >= length:
        raise IndexError(f"an index is out of bounds for an axis of length {length}")
    return places % length


def _updated(rows: ElementReader, var: Variable, index: Index) -> Expr:
    """`table[i].set(new)` or `.inc(new)`, where i may be data that differ between steps."""
    (source, new, *settings), op = var.owner.inputs, var.owner.op
    if not any(map(rows.values.varies, settings)):
        return RULES[type(op)](rows, var, index)
    if truncates(var.owner):
        raise UnsupportedError("an update that rounds")
    is_hit, others = np.array(True), []
    for entry, own, length in zip_longest(op.idx_list, index, rows.values.shape(source)):
        if entry is None or entry == slice(None):
            others.append(own)
        elif isinstance(entry, slice):
            raise UnsupportedError("an update of a slice, with indices that differ between steps")
        else:
            is_hit = is_hit & (_places(rows, settings[entry], (), length) == rows.array(own))
    old, given = rows.at(source, index), rows.broadcast(new, tuple(others))
    return where(rows.data(is_hit), given if op.set_instead_of_inc else add(old, given), old)


def _looked_up(rows: ElementReader, var: Variable, index: Index) -> Expr:
    """`table[i]`, where i may be data that differ between steps."""
    (source, *settings), op = var.owner.inputs, var.owner.op
    if not any(map(rows.values.varies, settings)):
        return RULES[type(op)](rows, var, index)
    if type(op) is AdvancedSubtensor and sum(not isinstance(e, slice) for e in op.idx_list) > 1:
        raise UnsupportedError("several arrays of indices that differ between steps")
    origin: list[int | Each] = []
    for entry, length in zip(op.idx_list, rows.values.shape(source), strict=False):
        if isinstance(entry, slice):
            bounds = [
                None if k is None else settings[k] for k in (entry.start, entry.stop, entry.step)
            ]
            if any(rows.values.varies(own) for own in bounds if own is not None):
                raise UnsupportedError("a slice that differs between steps")
            ends = (None if own is None else rows.values.value(own) for own in bounds)
            start, _, stride = slice(*ends).indices(length)
            places, index = start + stride * rows.array(index[0]), index[1:]
        else:
            ndim = getattr(settings[entry].type, "ndim", 0)
            places, index = _places(rows, settings[entry], index[:ndim], length), index[ndim:]
        origin.append(rows.entry(places))
    return rows.at(source, (*origin, *index))


def _batched(rows: ElementReader, var: Variable, index: Index) -> Expr:
    return MATRIX_RULES.get(type(var.owner.op.core_op), RULES[Blockwise])(rows, var, index)


class LoopReader(ElementReader):
    """`recursion` is the rule for the output of a scan or an ODE."""

    rules = RULES | MATRIX_RULES | {Subtensor: _looked_up, AdvancedSubtensor: _looked_up}
    rules |= {Blockwise: _batched, IncSubtensor: _updated}

    def __init__(
        self,
        values: Evaluator,
        offsets: Mapping[Variable, int],
        size: int,
        count: int,
        recursion: Callable[["LoopReader", Variable, Index], Expr],
    ) -> None:
        super().__init__(values, offsets, size, count)
        self.recursion, self._first = recursion, self
        self.placeholders: dict[Variable, Callable[[Index], Expr]] = {}
        self.target: Variable | None = None  # what the whole term computes
        self.batch_sum: Callable[[Variable, Index], Expr | None] | None = None
        self.reads: dict[Expr, Read] = {}
        self._elements: list[tuple[Variable, Index]] = []
        self._leaves: dict[Hashable, Expr] = {}

    def other(self, count: int) -> Self:
        """A reader for other rows."""
        reader = copy(self)
        reader.count, reader._done, reader._leaves, reader.placeholders = count, {}, {}, {}
        reader._seen, reader.batch_sum = {}, None
        return reader

    def cell(self, read: Read) -> Expr:
        """A leaf for what another stage has written."""
        entry = self.entry(read.record)
        if (key := (read.ring, entry, read.slot)) not in self._leaves:
            record = self._leaves.setdefault(entry, self.array(entry))  # type: ignore[arg-type]
            self._leaves[key] = leaf = state(len(self.sources))
            self.sources.append(-1)
            self.reads[leaf] = read._replace(record=record)  # type: ignore[arg-type]
        return self._leaves[key]

    def is_in_step(self, var: Variable) -> bool:
        return not self.placeholders.keys().isdisjoint(walk([var], value_inputs))

    def _is_looped(self, var: Variable) -> bool:
        return self.is_in_step(var) or bool(recursions_behind(var, self.values))

    def _lower(self, var: Variable, index: Index) -> Expr:
        if var in self.placeholders:
            return self.placeholders[var](index)
        if is_recursion(var) and self.values.varies(var):
            return self.recursion(self, var, index)
        if self.batch_sum and (summed := self.batch_sum(var, index)):
            return summed
        try:
            return super()._lower(var, index)
        except UnsupportedError:
            if not dtype_of(var).startswith("float") or self.values.size(var) > MOST_INPUTS:
                raise
            if type(var.owner.op) is Sum and not var.ndim and var is not self._first.target:
                # Such as the variance of all the residuals, to start a recursion from.
                (source,) = var.owner.inputs
                every = np.indices(self.values.shape(source)).reshape(
                    len(reduced_axes(var.owner)), -1
                )
                return self.source(self.append(Inner(source, tuple(every)), "all"))
            return self._parameter(self.append(Inner(var)), var, index)

    def append(self, inner: Inner, key: Hashable = None) -> int:
        if self.is_in_step(inner.var) or (inner.summed is None and self._is_looped(inner.var)):
            raise UnsupportedError("an operation on a recursion that has no rule")
        return ElementReader.append(self._first, inner, key)

    def apart(self, var: Variable) -> tuple[ElementReader, Expr]:  # type: ignore[override]
        if self._is_looped(var):
            return self, state(0)  # of which nothing is known
        return Lowering(self.values, self.offsets, self.size, 1).apart(var)

    def positions(self, var: Variable) -> Array:
        """Places in a list of elements, from which `source` writes a product out."""
        shape, first = self.values.shape(var), len(self._elements)
        if self.values.size(var) > (SHORT**2 if self._is_looped(var) else MOST_INPUTS):
            raise UnsupportedError("a product with many coefficients")
        self._elements += [(var, index) for index in np.ndindex(shape)]
        return np.arange(first, len(self._elements)).reshape(shape)

    def source(self, source: Source) -> Expr:
        if not isinstance(source, Product):
            return ElementReader.source(self if np.ndim(source) else self._first, source)
        elements = [self._elements[place] for place in source.positions]
        if len(elements) > SHORT and self._is_looped(elements[0][0]):
            raise UnsupportedError("a product with a large state")
        pairs = zip(dense(source.matrix).T, elements, strict=True)
        return total(mul(self.data(column), self.at(*element)) for column, element in pairs)
