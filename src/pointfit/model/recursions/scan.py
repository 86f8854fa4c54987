"""Lowers the step of a scan. An element of an output is lowered once something reads it."""

from functools import partial

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.math import Sum
from pytensor.tensor.random.type import RandomType

from pointfit.algebra.build import add, total, where
from pointfit.algebra.expression import ZERO, Expr
from pointfit.algebra.native.stages import Read
from pointfit.model.evaluation.evaluator import value_inputs
from pointfit.model.evaluation.operations import reduced_axes
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.evaluation.steps import Step, depths, has_plain_steps, step_of
from pointfit.model.lowering.elements import SHORT
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.recursions.base import Loop, StageMaker
from pointfit.model.recursions.bodies import initial_values
from pointfit.model.recursions.reader import LoopReader
from pointfit.numerics.types import Array

type Element = tuple[int, tuple[int, ...]]  # an output, and an index without its batch axis

_FEW_SERIES = 4  # are written out side by side; more share the code of one
_LARGEST_STATE = 400  # elements of one series


class CoupledSeriesError(Exception):
    """The axis that looked like a batch of series, in the scan in `args`, is part of the state."""


def plain_step(node: Apply, copy: int = 0) -> Step:
    if not has_plain_steps(node):
        raise UnsupportedError("a scan that stops by itself, or the gradient of a scan")
    step = step_of(node, copy)
    arrays = {var for var in step.carried if not isinstance(var.type, RandomType)}
    if arrays and not arrays.isdisjoint(walk(step.results, value_inputs)):
        raise UnsupportedError("a scan that reads a state which it does not trace")
    return step


class ScanLoop(Loop):
    def __init__(self, node: Apply, rows: LoopReader, may_batch: bool) -> None:
        super().__init__(node)
        values, self.step, self.depths = rows.values, plain_step(node), depths(node)
        if values.varies(node.inputs[0]):
            raise UnsupportedError("a number of steps that depends on a parameter")
        self.length, self.depth = int(values.value(node.inputs[0])), int(max(self.depths))
        values.declare_step(self.step)
        self.shapes = [values.shape(result) for result in self.step.results]
        if self.length < 1:
            raise UnsupportedError("a scan with no steps")
        longest = max((n for shape in self.shapes for n in shape), default=1)
        is_axis = all(shape.count(longest) < 2 for shape in self.shapes)
        is_batch = is_axis and longest > (_FEW_SERIES if may_batch else SHORT)
        self.series = int(longest) if is_batch else 1
        self.axes = [s.index(longest) if is_batch and longest in s else None for s in self.shapes]
        self.slots: dict[Element, int] = {}
        self.first, self.rows = (rows.other(n * self.series) for n in (self.depth, self.length))
        self.time, self.own = self._places(self.rows)
        self.sums: list[tuple[Expr, Expr]] = []  # over the earlier series, and with this one too
        self._has_sums = self.series > SHORT and any(
            self._summed_axis(var) is not None for var in walk(self.step.results, value_inputs)
        )
        self.rows.batch_sum = self._batch_sum
        self.rows.placeholders |= dict.fromkeys(self.step.carried, _generator)
        for var, (array, offset) in self.step.reads.items():
            place = self.rows.entry(self.rows.array(self.time) + offset)
            self.rows.placeholders[var] = partial(at_place, self.rows, array, place)

    def _places(self, rows: LoopReader) -> tuple[int | Each, int | Each]:
        """The step and the series of each row."""
        time, series = np.divmod(np.arange(rows.count), self.series)
        return rows.entry(time), rows.entry(series)

    def read(self, rows: LoopReader, var: Variable, index: Index) -> Expr:
        output, (position, *element) = var.index, index
        if output >= len(self.depths):
            raise UnsupportedError("an output that a scan does not trace")
        axis = self.axes[output]
        for other, entry in enumerate(element):
            if other != axis and isinstance(entry, Each):
                length = self.shapes[output][other]
                return rows.select(index, other + 1, length, lambda chosen: rows.at(var, chosen))
        # Each series computes the outputs that all share, but only the last has finished a sum.
        own = self.own if rows is self.rows and not self._has_sums else self.series - 1
        series = own if axis is None else element.pop(axis)
        self.is_coupled |= self._has_sums or (rows is self.rows and series != own)
        if self.is_coupled and self.series <= SHORT:
            raise CoupledSeriesError(self.node)
        slot = self.slots.setdefault((output, tuple(element)), len(self.slots))  # type: ignore[arg-type]
        if slot >= _LARGEST_STATE:
            raise UnsupportedError("a large state")
        time = rows.array(position) + self.depth - self.depths[output]
        return rows.cell(Read(self.ring, time * self.series + rows.array(series), slot))

    def _summed_axis(self, var: Variable) -> int | None:
        """The axis of series among those that `var` sums, if it is the only long one."""
        if var.owner is None or type(var.owner.op) is not Sum:
            return None
        lengths = self.rows.values.shape(var.owner.inputs[0])
        long = [axis for axis in reduced_axes(var.owner) if lengths[axis] > SHORT]
        return long[0] if len(long) == 1 and lengths[long[0]] == self.series else None

    def _batch_sum(self, var: Variable, index: Index) -> Expr | None:
        """A sum over the series as far as this one, which is a recursion of its own."""
        if not (self._has_sums and self.rows.is_in_step(var)):
            return None
        if (axis := self._summed_axis(var)) is None or any(isinstance(e, Each) for e in index):
            return None
        rows, axes, steps = self.rows, reduced_axes(var.owner), np.arange(self.rows.count)
        (source,), before = var.owner.inputs, sum(own < axis for own in axes)
        others = (*index[: axis - before], self.own, *index[axis - before :])
        own = total(rows.along(source, [other for other in axes if other != axis], others))
        self._refuse_partial_sums(own)
        slot = self.slots.setdefault((len(self.depths) + len(self.sums), ()), len(self.slots))
        earlier = np.maximum(self.depth * self.series + steps - 1, 0)
        so_far = rows.cell(Read(self.ring, earlier, slot))
        self.sums.append(
            (so_far, add(own, where(rows.data(steps % self.series > 0), so_far, ZERO)))
        )
        return self.sums[-1][1]

    def _refuse_partial_sums(self, formula: Expr) -> None:
        if any(formula.unknowns & so_far.unknowns for so_far, _ in self.sums):
            raise UnsupportedError("a series that reads a sum over all of them")

    def _index(self, element: Element, series: int | Each) -> Index:
        output, index = element
        axis = self.axes[output]
        return index if axis is None else (*index[:axis], series, *index[axis:])

    def lower_pending(self) -> bool:
        pending = list(self.slots)[len(self.steps) :]
        for element in pending:
            output, start = element[0], ZERO
            if output >= len(self.depths):
                self.steps.append(self.sums[output - len(self.depths)][1])
                self.initial.append(ZERO)
                continue
            result = self.rows.at(self.step.results[output], self._index(element, self.own))
            if self.axes[output] is not None:
                self._refuse_partial_sums(result)
            self.steps.append(add(ZERO, result))
            if depth := self.depths[output]:
                time, series = self._places(self.first)
                place = self.first.entry(np.maximum(self.first.array(time) + depth - self.depth, 0))
                given = initial_values(self.node, output)
                start = self.first.at(given, (place, *self._index(element, series)))
            self.initial.append(add(ZERO, start))
        return bool(pending)

    def fill(self, stage: StageMaker) -> None:
        self.ring.width = len(self.slots)
        self.ring.stages = [stage(self.initial, self.first.count)] if self.depth else []
        self.ring.stages.append(stage(self.steps, self.rows.count))

    def outputs(self, records: Array) -> dict[Variable, Array]:
        whole = np.full((self.depth + self.length, self.series, self.ring.width), np.nan)
        whole.reshape(-1)[: records.size] = records.ravel()
        found = [
            np.full((depth + self.length, *shape), np.nan)
            for depth, shape in zip(self.depths, self.shapes, strict=True)
        ]
        for (output, index), slot in self.slots.items():
            if output >= len(found):
                continue
            own, axis = whole[self.depth - self.depths[output] :, :, slot], self.axes[output]
            target = (
                found[output][:, None] if axis is None else np.moveaxis(found[output], axis + 1, 1)
            )
            np.moveaxis(target, (0, 1), (-2, -1))[index] = own[:, -target.shape[1] :]
        return dict(zip(self.node.outputs, found, strict=False))


def _generator(_: Index) -> Expr:
    raise UnsupportedError("a random generator")


def at_place(rows: LoopReader, array: Variable, place: int | Each, index: Index) -> Expr:
    return rows.at(array, (place, *index))
