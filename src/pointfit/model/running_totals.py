"""Integrates effects that are added up by `cumsum` in the coordinates of their running totals.

Each total reads all the steps before it, so the Hessian in the steps is dense. Each step is the
difference of two totals, so the Hessian in the totals is banded. Scales stay outside the sum, which
keeps the model regular when one of them goes to zero.
"""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Join
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from pointfit.model.evaluation.evaluator import through
from pointfit.model.ops import kind_of
from pointfit.model.rewrites import remade

_SHORTEST = 33  # steps; a shorter sum is written out


class Total(NamedTuple):
    """`value` now stands for the running total of `weights * steps` along an axis."""

    value: Variable
    axis: int
    weights: tuple[Variable, ...]

    def _along(self, var: Variable, part: slice) -> Variable:
        return var[(slice(None),) * self.axis + (part,)]

    def forward(self, steps: Variable) -> Variable:
        return pt.cumsum(reduce(mul, self.weights, steps), self.axis)

    def backward(self) -> Variable:
        later = self._along(self.value, slice(1, None)) - self._along(self.value, slice(-1))
        steps = pt.concatenate([self._along(self.value, slice(1)), later], self.axis)
        return self.value.type.filter_variable(reduce(pt.true_div, self.weights, steps))

    def is_same(self, other: "Total | None") -> bool:
        if other is None or (self.value, self.axis) != (other.value, other.axis):
            return False
        is_even = len(self.weights) == len(other.weights)
        return is_even and equal_computations(list(self.weights), list(other.weights))


def _is_sum(var: Variable) -> bool:
    return kind_of(var) is CumOp and var.owner.op.mode == "add"


def _factors(var: Variable) -> list[Variable]:
    var = through(var)
    return [f for v in var.owner.inputs for f in _factors(v)] if kind_of(var) is ps.Mul else [var]


def _total(var: Variable, effects: Collection[Variable]) -> Total | None:
    factors = _factors(var.owner.inputs[0]) if _is_sum(var) else []
    own = [factor for factor in factors if factor in effects]
    if len(own) != 1 or own[0].broadcastable != var.broadcastable:
        return None
    return Total(own[0], var.owner.op.axis, tuple(f for f in factors if f is not own[0]))


def _distributed(steps: Variable, axis: int, length: Variable) -> Variable:
    """The running total, with the sum moved inside whatever is linear."""
    steps, before = through(steps), (slice(None),) * axis
    kind, node = kind_of(steps), steps.owner
    if steps.broadcastable[axis]:
        counts = pt.arange(1, length + 1, dtype="float64")
        return steps * counts[(None,) * axis + (slice(None),) + (None,) * (steps.ndim - axis - 1)]
    if kind in (ps.Add, ps.Sub, ps.Neg):
        return node.op(*(_distributed(source, axis, length) for source in node.inputs))
    if kind is ps.TrueDiv and node.inputs[1].broadcastable[axis]:
        return _distributed(node.inputs[0], axis, length) / node.inputs[1]
    if kind is ps.Mul:
        scales = [factor for factor in _factors(steps) if factor.broadcastable[axis]]
        rest = [factor for factor in _factors(steps) if not factor.broadcastable[axis]]
        if len(rest) == 1:
            return reduce(mul, scales, _distributed(rest[0], axis, length))
        return reduce(mul, scales, pt.cumsum(reduce(mul, rest), axis))
    if kind is Join and node.op.axis == axis:
        totals = [_distributed(node.inputs[0], axis, node.inputs[0].shape[axis])]
        for part in node.inputs[1:]:
            so_far = totals[-1][(*before, slice(-1, None))]
            so_far = pt.specify_broadcastable(so_far, axis)
            totals.append(so_far + _distributed(part, axis, part.shape[axis]))
        return pt.concatenate(totals, axis)
    if kind is Subtensor and steps.ndim == 1 == node.inputs[0].ndim:
        (part,), whole = indices_from_subtensor(node.inputs[1:], node.op.idx_list), node.inputs[0]
        if part.start is None and part.step is None:
            return _distributed(whole, axis, whole.shape[0])[part]
    return pt.cumsum(steps, axis)


def _with_sums_inside(graphs: Sequence[Variable], effects: Collection[Variable]) -> list[Variable]:
    def swap(old: Variable, new: Variable) -> Variable:
        if not _is_sum(new) or set(effects).isdisjoint(ancestors([new])):
            return new
        (steps,), axis = new.owner.inputs, new.owner.op.axis
        return new.type.filter_variable(_distributed(steps, axis, steps.shape[axis]))

    return remade(graphs, swap)


def in_totals(graphs: Sequence[Variable], totals: Sequence[Total]) -> list[Variable]:
    """The graphs, after each change of coordinates in turn."""
    for total in totals:

        def swap(old: Variable, new: Variable, total: Total = total) -> Variable:
            return total.value if total.is_same(_total(old, [total.value])) else new

        inside = _with_sums_inside(graphs, [own.value for own in totals])
        graphs = remade(inside, swap, {total.value: total.backward()})
    return list(graphs)


def find_totals(
    graphs: Sequence[Variable], effects: Collection[Variable], is_usable: Callable[[Variable], bool]
) -> list[Total]:
    """Changes of coordinates that leave fewer sums. `is_usable` says if a weight may divide."""
    found: list[Total] = []
    for _ in range(sum(map(_is_sum, ancestors(graphs))) * len(effects)):
        inside = _with_sums_inside(graphs, effects)
        totals = filter(None, (_total(var, effects) for var in ancestors(inside)))
        usable = (
            total
            for total in totals
            if (total.value.type.shape[total.axis] or _SHORTEST) >= _SHORTEST
            and all(map(is_usable, total.weights))
        )
        if (total := next(usable, None)) is None:
            break
        found.append(total)
        graphs = in_totals(inside, [total])
    return found
