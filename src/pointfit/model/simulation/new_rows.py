"""A graph of the fitted rows, rewritten for new ones.

What a row reads of its own data is replaced. What it reads of the table as a whole, such as the
mean in `x - x.mean()`, is computed from copies that keep the fitted values.
"""

from collections.abc import Mapping
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.random.type import RandomType

from pointfit.model.axes.axis_map import AxisClass, AxisMap, reachable
from pointfit.model.axes.axis_rules import Axis, AxisFlow, ndim
from pointfit.model.building import building
from pointfit.model.ops import op_of
from pointfit.model.rewrites import remade


class _Read(NamedTuple):
    """A variable, the axes along which it is read row by row, and the tables being stepped over."""

    var: Variable
    by_row: frozenset[int]
    tables: frozenset[Axis]
    gives_size: bool = False  # then every axis of the new rows is new, as in a covariance's shape


class NewRows:
    """`seeds` are the axes of the inputs that have new rows; `copies` hold the fitted values.

    Attributes
    ----------
    by_row : the inputs whose values were found to be read row by row, each with its axis.
    is_exact : whether each row was shown to read only its own position.
    """

    def __init__(
        self, axes: AxisMap, seeds: list[Axis], copies: Mapping[Variable, Variable]
    ) -> None:
        self.axes, self._copies = axes, copies
        edges = [(a, b) for a, b in axes.edges() if b not in axes.anchored]
        self._table_of: dict[AxisClass, Axis] = reachable({axes.of(s): s for s in seeds}, edges)
        self.by_row: set[Axis] = set()
        self.is_exact = True
        self._random: set[Variable] = set()

    def new_axes(self, var: Variable) -> dict[int, Axis]:
        """The axes that have the new rows, each with the seed that they come from."""
        classes = self.axes.classes(var)
        return {axis: self._table_of[own] for axis, own in classes.items() if own in self._table_of}

    def rewritten(self, root: Variable) -> Variable:
        for var in self.axes.in_order(root):
            flow = self.axes.flows[var]
            inputs = flow.values if flow else []
            if isinstance(var.type, RandomType) or self._random.intersection(inputs):
                self._random.add(var)
        top = self._read(root, set(), frozenset(), every=True)
        done: dict[_Read, Variable] = {}
        sources: dict[_Read, list[_Read]] = {}
        stack = [top]
        while stack:
            read = stack[-1]
            if read not in sources:
                flow = self.axes.flows[read.var]
                sources[read] = [] if flow is None else self._sources(read, flow)
            if waiting := [source for source in sources[read] if source not in done]:
                stack += waiting
            elif stack.pop() not in done:
                done[read] = self._rebuilt(read, [done[source] for source in sources[read]])
        self._note_values(top, sources)
        return done[top]

    def _read(self, var: Variable, by_row: set[int], tables: frozenset[Axis], every: bool) -> _Read:
        new = self.new_axes(var)
        by_row = by_row | {axis for axis, table in new.items() if every or table not in tables}
        return _Read(var, frozenset(by_row), tables | {new[a] for a in by_row if a in new})

    def _sources(self, read: _Read, flow: AxisFlow) -> list[_Read]:
        # A draw is never a statistic, however its sampler moves the rows about.
        is_random = read.var in self._random
        is_moved = is_random or self._is_moved(read, flow)
        found = []
        for position, source in enumerate(flow.inputs):
            pairs = (pair for axis in read.by_row for pair in flow.aligned.get(axis, ()))
            by_row = {axis for at, axis in pairs if at == position}
            # An Op with no rule may take its length from any whole number.
            is_count = is_moved and not ndim(source) and "int" in getattr(source.type, "dtype", "")
            is_size = position in flow.sizes or (is_count and not flow.is_known)
            is_size = is_size and bool(read.by_row or is_random)
            gives_size = is_size or (read.gives_size and bool(read.by_row or not read.tables))
            tables = frozenset() if is_size else read.tables
            own = self._read(source, by_row, tables, every=is_moved or gives_size)
            found.append(own._replace(gives_size=gives_size))
        return found

    def _is_moved(self, read: _Read, flow: AxisFlow) -> bool:
        """Whether a row may come from another position, as it does if an index picks among rows."""
        picks = (table for table, axis in flow.gathered if axis in read.by_row)
        among_rows = any(self._table_of.get(self.axes.of(table)) in read.tables for table in picks)
        return among_rows or bool(read.by_row & flow.moved)

    def _rebuilt(self, read: _Read, inputs: list[Variable]) -> Variable:
        var, flow = read.var, self.axes.flows[read.var]
        if flow is None:
            own = {self._table_of.get(self.axes.of((var, a))) for a in range(max(ndim(var), 1))}
            is_whole = not read.by_row and own & read.tables
            return self._copies.get(var, var) if is_whole else var
        if all(new is old for new, old in zip(inputs, flow.inputs, strict=True)):
            return var
        if isinstance(var.owner.op, OpFromGraph):
            return inputs[0]
        return Apply(var.owner.op, inputs, [own.type() for own in var.owner.outputs]).outputs[
            var.index
        ]

    def _note_values(self, top: _Read, sources: Mapping[_Read, list[_Read]]) -> None:
        """Go over what was read again, leaving out what only gives a size."""
        seen, stack = set(), [top]
        while stack:
            if (read := stack.pop()) in seen:
                continue
            seen.add(read)
            if (flow := self.axes.flows[read.var]) is None:
                self.by_row.update((read.var, axis) for axis in read.by_row)
                continue
            self.is_exact &= not self._is_moved(read, flow)
            stack += [own for at, own in enumerate(sources[read]) if at not in flow.sizes]


def with_row_wise_factors(graph: Variable) -> Variable:
    """The Q of a thin QR as `X @ inv(R)`, in which R is a statistic and each row its own."""

    def swap(old: Variable, new: Variable) -> Variable:
        op = op_of(new)
        if isinstance(op, QR) and op.mode == "economic" and not op.pivoting and new.index == 0:
            return new.owner.inputs[0] @ pt.linalg.inv(new.owner.outputs[1])
        return new

    with building():
        return remade([graph], swap)[0]
