"""Writes one element of a tensor as a scalar formula, by following its index up the graph.

This is what finds the rows of a model: by structure, whatever the distribution is called. How an
index passes through each Op is a rule, and `lowering.py` lists the rules.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import ClassVar, Self

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.special import LogSumExp

from pointfit.algebra.build import where
from pointfit.algebra.expression import Expr
from pointfit.algebra.tails import Tails
from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.evaluation.operations import dtype_of, rule_for
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.rows import ROW, Index, Inner, RowSpace
from pointfit.numerics.types import Array

SHORT = 32  # an axis up to this long is written out element by element
_LARGEST_INNER = 2000  # coefficients from the general route that a row-wise term may read

type Rule = Callable[[ElementReader, Variable, Index], Expr]


class ElementReader(RowSpace):
    """`offsets` places each parameter in a vector of `size`; inner coefficients follow it."""

    rules: ClassVar[Mapping[type, Rule]]
    longest = SHORT  # of the reductions that are written out

    def __init__(
        self, values: Evaluator, offsets: Mapping[Variable, int], size: int, count: int
    ) -> None:
        super().__init__(count)
        self.values, self.offsets, self.size = values, offsets, size
        self.tails = Tails()
        # If set, only what lies behind the tail probabilities takes the general route.
        self.protects_tail = False
        self.inner: list[Inner] = []
        self._inner_at: dict[Hashable, int] = {}
        self._end = size
        self._done: dict[tuple[Variable, Index], Expr] = {}

    def every(self, var: Variable) -> Index:
        """The index that gives each element of `var` a row of its own."""
        lengths = self.values.shape(var)
        if max(lengths, default=1) == self.count:
            return tuple(ROW if length > 1 else 0 for length in lengths)
        return self.unravel(np.arange(self.count), lengths)

    def at(self, var: Variable, index: Index) -> Expr:
        key = (var, index)
        if key not in self._done:
            var = through(var, self.rules)
            self._done[key] = self._lower(var, index)
            if var.owner and type(var.owner.op) is LogSumExp:
                self.tails.note_sum(self._done[key])
        return self._done[key]

    def broadcast(self, var: Variable, index: Index) -> Expr:
        lengths = self.values.shape(var)
        index = index[len(index) - len(lengths) :]
        return self.at(var, tuple(0 if n == 1 else i for i, n in zip(index, lengths, strict=True)))

    def _lower(self, var: Variable, index: Index) -> Expr:
        if not self.values.varies(var):
            if self.values.has_tail(var):  # NumPy would lose the digits that the rules keep
                with suppress(UnsupportedError):
                    return self._operation(var, index)
            picked = self.take(np.asarray(self.values.value(var)), index)
            return self.data(picked, literal=not self.values.is_data(var))
        if var in self.offsets:
            return self._parameter(self.offsets[var], var, index)
        try:
            return self._operation(var, index)
        except UnsupportedError:
            few = self.values.size(var) <= min(self.count // 2, _LARGEST_INNER)
            few = few or (self.protects_tail and not self.values.has_tail(var))
            if not (few and dtype_of(var).startswith("float")):
                raise
        return self.element_of(Inner(var), index)

    def element_of(self, inner: Inner, index: Index) -> Expr:
        return self._parameter(self.append(inner), inner.var, index)

    def _operation(self, var: Variable, index: Index) -> Expr:
        node = var.owner
        rule = rule_for(self.rules, node.op)
        if rule is None or any(
            dtype_of(operand).startswith("complex") for operand in (var, *node.inputs)
        ):
            raise UnsupportedError(str(node.op))
        return rule(self, var, index)

    def _parameter(self, offset: int, var: Variable, index: Index) -> Expr:
        flat = 0
        for entry, length in zip(index, self.values.shape(var), strict=True):
            flat = flat * length + self.array(entry)
        return self.source(offset + flat)

    def append(self, inner: Inner, key: Hashable = None) -> int:
        """Where the inner coefficients start."""
        if not self.values.varies(inner.var):
            raise UnsupportedError("coefficients that are data")
        if (inner.var, key) not in self._inner_at:
            self._inner_at[inner.var, key] = self._end
            self.inner.append(inner)
            self._end += 1 if inner.summed is not None else self.values.size(inner.var)
        return self._inner_at[inner.var, key]

    def apart(self, var: Variable) -> tuple[Self, Expr]:
        """Lower all of `var`, in rows of its own."""
        other = type(self)(self.values, self.offsets, self.size, self.values.size(var))
        return other, other.at(var, other.every(var))

    def select(self, index: Index, axis: int, length: int, at: Callable[[Index], Expr]) -> Expr:
        """Replace an index that varies along a short axis by a choice among its values."""
        if length > SHORT:
            raise UnsupportedError("a long axis with an index that varies")
        chosen = self.array(index[axis])
        return self.choose(chosen, lambda k, _: at((*index[:axis], k, *index[axis + 1 :])))

    def choose(self, chosen: int | Array, branch: Callable[[int, bool | Array], Expr]) -> Expr:
        """`branch(k, mask)` in the rows where k is chosen."""
        if not np.ndim(chosen):
            return branch(int(chosen), True)
        first, *others = np.flatnonzero(np.bincount(chosen)).tolist()
        result = branch(first, chosen == first)
        for k in others:
            result = where(self.data(chosen == k), branch(k, chosen == k), result)
        return result

    def along(self, var: Variable, axes: Iterable[int] | None, index: Index) -> list[Expr]:
        """The elements along short `axes`, where `index` covers the other axes."""
        return [self.at(var, each) for each in self.indices_along(var, axes, index)]

    def indices_along(self, var: Variable, axes: Iterable[int] | None, index: Index) -> list[Index]:
        lengths = self.values.shape(var)
        axes = range(len(lengths)) if axes is None else sorted(a % len(lengths) for a in axes)
        if np.prod([lengths[axis] for axis in axes]) > self.longest:
            raise UnsupportedError("a long reduction")
        elements = []
        for choice in np.ndindex(*(lengths[axis] for axis in axes)):
            full = list(index)
            for axis, k in zip(axes, choice, strict=True):
                full.insert(axis, k)
            elements.append(tuple(full))
        return elements

    def positions(self, var: Variable) -> Array:
        """Where each element of `var` lies among the parameters and inner coefficients."""
        lengths, place = self.values.shape(var), self._direct_positions(var)
        if place is not None and len(np.unique(place)) == place.size:
            return place
        return self.append(Inner(var)) + np.arange(self.values.size(var)).reshape(lengths)

    def _direct_positions(self, var: Variable) -> Array | None:
        """The same if every element is a parameter, as in several variables joined end to end."""
        node, lengths = through(var).owner, self.values.shape(var)
        if node is not None and isinstance(node.op, DimShuffle) and not node.op.drop:
            if (inner := self._direct_positions(node.inputs[0])) is not None:
                return inner.transpose(node.op.shuffle).reshape(lengths)
        elif node is not None and isinstance(node.op, Join | MakeVector):
            parts = [own for own in map(self._direct_positions, node.inputs) if own is not None]
            if len(parts) < len(node.inputs):
                return None
            is_join = isinstance(node.op, Join)
            return np.concatenate(parts, node.op.axis) if is_join else np.array(parts)
        with suppress(UnsupportedError):
            other, formula = self.apart(var)
            if formula.op == "unknown" and not other.inner:
                place = other.sources[formula.detail]
                if isinstance(place, int | np.integer | np.ndarray):
                    return np.broadcast_to(place, other.count).reshape(lengths)
        return None
