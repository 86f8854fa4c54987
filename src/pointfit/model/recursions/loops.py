"""The scans and ODEs of one term. An element of an output is lowered once something reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pointfit.algebra.build import add
from pointfit.algebra.expression import ZERO, Expr, ordered
from pointfit.algebra.native.ode import Integration
from pointfit.algebra.native.stages import Read, Ring, Stage
from pointfit.model.evaluation.evaluator import Evaluator, value_inputs
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.evaluation.steps import Step, depths, has_plain_steps, step_of
from pointfit.model.lowering.elements import SHORT
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.recursions.bodies import initial_values, system_of
from pointfit.model.recursions.reader import LoopReader
from pointfit.numerics.types import Array

type Element = tuple[int, tuple[int, ...]]  # an output, and an index without its batch axis
type StageMaker = Callable[[list[Expr], int], Stage]

_FEW_SERIES = 4  # are written out side by side; more share the code of one
_LARGEST_STATE = 400  # elements of one series


class CoupledSeriesError(Exception):
    """The axis that looked like a batch of series, in the scan in `args`, is part of the state."""


class Loop(ABC):
    """Its ring has `depth` initial records for each of its `series`, and then one for each step."""

    depth = series = 1
    is_coupled = False  # whether a series reads another

    def __init__(self, node: Apply) -> None:
        self.node, self.ring = node, Ring(0)
        self.initial: list[Expr] = []
        self.steps: list[Expr] = []

    @abstractmethod
    def read(self, rows: LoopReader, var: Variable, index: Index) -> Expr: ...

    def lower_pending(self) -> bool:
        """Lower the elements that have been read since the last call; return whether any were."""
        return False

    @abstractmethod
    def fill(self, stage: StageMaker) -> None:
        """Give the ring its stages."""

    @abstractmethod
    def outputs(self, records: Array) -> dict[Variable, Array]:
        """The node's outputs, with NaN for what was not computed."""


def _plain_step(node: Apply, copy: int = 0) -> Step:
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
        values, self.step, self.depths = rows.values, _plain_step(node), depths(node)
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
        self.rows.placeholders |= dict.fromkeys(self.step.carried, _generator)
        for var, (array, offset) in self.step.reads.items():
            place = self.rows.entry(self.rows.array(self.time) + offset)
            self.rows.placeholders[var] = partial(_at, self.rows, array, place)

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
        own = self.own if rows is self.rows else 0
        series = own if axis is None else element.pop(axis)
        self.is_coupled |= rows is self.rows and series != own
        if self.is_coupled and self.series <= SHORT:
            raise CoupledSeriesError(self.node)
        slot = self.slots.setdefault((output, tuple(element)), len(self.slots))  # type: ignore[arg-type]
        if slot >= _LARGEST_STATE:
            raise UnsupportedError("a large state")
        time = rows.array(position) + self.depth - self.depths[output]
        return rows.cell(Read(self.ring, time * self.series + rows.array(series), slot))

    def _index(self, element: Element, series: int | Each) -> Index:
        output, index = element
        axis = self.axes[output]
        return index if axis is None else (*index[:axis], series, *index[axis:])

    def lower_pending(self) -> bool:
        pending = list(self.slots)[len(self.steps) :]
        for element in pending:
            output, start = element[0], ZERO
            result = self.rows.at(self.step.results[output], self._index(element, self.own))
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
        whole.flat[: records.size] = records
        found = [
            np.full((depth + self.length, *shape), np.nan)
            for depth, shape in zip(self.depths, self.shapes, strict=True)
        ]
        for (output, index), slot in self.slots.items():
            own, axis = whole[self.depth - self.depths[output] :, :, slot], self.axes[output]
            target = (
                found[output][:, None] if axis is None else np.moveaxis(found[output], axis + 1, 1)
            )
            np.moveaxis(target, (0, 1), (-2, -1))[index] = own[:, : target.shape[1]]
        return dict(zip(self.node.outputs, found, strict=False))


def _generator(_: Index) -> Expr:
    raise UnsupportedError("a random generator")


def _at(rows: LoopReader, array: Variable, place: int | Each, index: Index) -> Expr:
    return rows.at(array, (place, *index))


class OdeLoop(Loop):
    def __init__(self, node: Apply, rows: LoopReader) -> None:
        super().__init__(node)
        size, system, once = node.op.n_states, system_of(node), rows.other(1)
        if size > SHORT:
            raise UnsupportedError("a large system of equations")
        self.scratch = Ring(size + 1, 1)
        cells = [once.cell(Read(self.scratch, 0, slot)) for slot in range(size + 1)]
        rows.values.declare(system.state, np.zeros(size))
        rows.values.declare(system.time, np.zeros(()))
        once.placeholders[system.state] = lambda index: cells[once.array(index[0])]
        once.placeholders[system.time] = lambda _: cells[size]
        self.initial = [add(ZERO, once.at(node.inputs[0], (k,))) for k in range(size)]
        self.steps = [add(ZERO, once.at(system.slopes, (k,))) for k in range(size)]
        tests = (expr.args[0] for expr in ordered(self.steps) if expr.op == "where")
        if any(test.unknowns & ~cells[size].unknowns for test in tests):
            # The sensitivities jump where the right-hand side does, and the equations miss that.
            raise UnsupportedError("equations that switch at a time that depends on a parameter")

    def read(self, rows: LoopReader, var: Variable, index: Index) -> Expr:
        if var.index:
            raise UnsupportedError("an ODE's own sensitivities")
        if isinstance(index[1], Each):
            return rows.select(index, 1, len(self.steps), lambda chosen: rows.at(var, chosen))
        return rows.cell(Read(self.ring, rows.array(index[0]) + 1, index[1]))

    def fill(self, stage: StageMaker) -> None:
        times = np.array([self.node.op.t0, *self.node.op.times], float)
        self.ring.width = len(self.steps)
        integration = Integration.of(stage(self.steps, 1), self.scratch, self.ring, times)
        self.ring.stages = [stage(self.initial, 1), integration]

    def outputs(self, records: Array) -> dict[Variable, Array]:
        solution = np.full((self.node.op.n_times, self.ring.width), np.nan)
        solution[: len(records) - 1] = records[1:]
        return {self.node.outputs[0]: solution}


def _unrolled(rows: LoopReader, var: Variable, index: Index) -> Expr:
    """A short scan inside a step, such as the substeps of an integrator, written out."""
    node, values = var.owner, rows.values
    if values.varies(node.inputs[0]) or values.value(node.inputs[0]) > SHORT:
        raise UnsupportedError("a long scan inside a scan")
    if isinstance(index[0], Each):
        return rows.select(index, 0, values.shape(var)[0], lambda chosen: rows.at(var, chosen))
    time = index[0] - depths(node)[var.index]
    if time < 0:
        return rows.at(initial_values(node, var.index), index)
    for earlier in range(time):  # in order, so that the recursion stays shallow
        rows.at(var, (index[0] - time + earlier, *index[1:]))
    step = _plain_step(node, time)
    values.declare_step(step)
    for own, (array, offset) in step.reads.items():
        rows.placeholders[own] = partial(_at, rows, array, time + offset)
    return rows.at(step.results[var.index], index[1:])


def _forgets(node: Apply, values: Evaluator) -> bool:
    """Whether a rewrite has shortened an output."""
    lengths = zip(node.outputs, depths(node), strict=False)
    return has_plain_steps(node) and any(
        values.shape(var)[0] != depth + values.value(node.inputs[0]) for var, depth in lengths
    )


class Loops:
    """The rule for the outputs of recursions. Those in `coupled` have no batch of few series."""

    def __init__(self, coupled: Collection[Apply]) -> None:
        self.coupled = coupled
        self.known: dict[Apply, Loop] = {}

    def __call__(self, rows: LoopReader, var: Variable, index: Index) -> Expr:
        node, is_scan = var.owner, isinstance(var.owner.op, Scan)
        if node not in self.known:
            if rows.is_in_step(var):
                if not is_scan:
                    raise UnsupportedError("an ODE inside a scan")
                return _unrolled(rows, var, index)
            if is_scan and _forgets(node, rows.values):
                raise UnsupportedError("a scan that keeps only its last steps")
            may_batch = node not in self.coupled
            self.known[node] = ScanLoop(node, rows, may_batch) if is_scan else OdeLoop(node, rows)
        return self.known[node].read(rows, var, index)

    def lower_pending(self) -> None:
        while sum(loop.lower_pending() for loop in list(self.known.values())):
            pass
