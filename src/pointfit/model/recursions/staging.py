"""From a graph with recursions to the stages that compute its elements."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from pytensor.graph.basic import Apply, Variable

from pointfit.algebra.accumulators import is_running_total
from pointfit.algebra.build import add
from pointfit.algebra.expression import ZERO, Expr, ordered
from pointfit.algebra.native.stages import Read, Records, Ring, Stage, invariants, make_stage
from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.rows import Inner
from pointfit.model.recursions.base import Loop
from pointfit.model.recursions.bodies import carries_data, starts_with_a_step
from pointfit.model.recursions.loops import Loops
from pointfit.model.recursions.reader import MOST_INPUTS, LoopReader
from pointfit.model.recursions.scan import CoupledSeriesError, ScanLoop
from pointfit.numerics.types import Array

_MOST_OPERATIONS = 30_000  # in all the formulas, which then take some seconds to compile


@dataclass(frozen=True, eq=False)
class Staged:
    """`rows` computes the elements from `inputs`, whose records are these `coordinates` among the
    parameters and the `inner` coefficients that follow them."""

    rows: Stage
    inputs: Ring
    coordinates: Array
    inner: list[Inner]
    loops: list[Loop]
    running: Stage | None  # if the only row is a running total: its value after each step

    def series(self) -> Array | None:
        """The one independent series that each row reads, if there is a batch of them."""
        loop, steps = self.loops[0] if self.loops else None, np.arange(self.rows.count)
        if loop is None or loop.is_coupled or len(self.loops) > 1 or self.inner:
            return None
        read = [own.at(steps) % loop.series for own in self.rows.records if own.ring is loop.ring]
        return read[0] if read and all(np.array_equal(own, read[0]) for own in read) else None

    def steps(self) -> Array | None:
        """The latest step of a recursion that each row reads."""
        rows = np.arange(self.rows.count)
        read = [
            own.at(rows) // loop.series
            for loop in self.loops
            for own in self.rows.records
            if own.ring is loop.ring and carries_data(loop.node)
        ]
        return np.max(read, axis=0) if read else None


def lower_recursions(
    var: Variable, values: Evaluator, offsets: Mapping[Variable, int], size: int
) -> Staged:
    coupled: set[Apply] = set()
    while True:
        loops = Loops(coupled)
        reader = LoopReader(values, offsets, size, values.size(var), loops)
        reader.target = through(var)
        try:
            formula = add(ZERO, reader.at(var, reader.every(var)))
            loops.lower_pending()
        except CoupledSeriesError as error:
            coupled.add(error.args[0])
        else:
            return _staged(formula, reader, list(loops.known.values()))


def _staged(formula: Expr, reader: LoopReader, loops: list[Loop]) -> Staged:
    roots = [formula, *(expr for loop in loops for expr in (*loop.initial, *loop.steps))]
    nodes = ordered(roots)
    sources = {expr: reader.sources[expr.detail] for expr in nodes if expr.op == "unknown"}
    coordinates = np.unique(np.hstack([np.empty(0, int), *map(np.unique, sources.values())]))  # type: ignore[arg-type]
    if len(coordinates) > MOST_INPUTS or len(nodes) > _MOST_OPERATIONS:
        raise UnsupportedError("a recursion with many parameters, or a long step")
    inputs, reads = Ring(1, len(coordinates)), dict(reader.reads)
    reads |= {
        leaf: Read(inputs, np.searchsorted(coordinates, at), 0) for leaf, at in sources.items()
    }  # type: ignore[arg-type]

    def is_fixed(leaf: Expr) -> bool:
        if leaf.op in ("column", "flag"):
            return not np.ndim(reader.columns[leaf.detail[0]])
        return leaf in sources and not np.ndim(sources[leaf])  # type: ignore[arg-type]

    def stage(outputs: list[Expr], count: int) -> Stage:
        return make_stage(outputs, reads, reader.columns, count)

    if fixed := invariants(roots, is_fixed):
        constants = Ring(len(fixed), stages=[stage(fixed, 1)])
        reads |= {expr: Read(constants, 0, slot) for slot, expr in enumerate(fixed)}
    for loop in loops:
        loop.fill(stage)
    rows = stage([formula], reader.count)
    running = _running_total(formula, rows, reader.reads, loops)
    return Staged(rows, inputs, coordinates, reader.inner, loops, running)


def _running_total(
    formula: Expr, rows: Stage, reads: Mapping[Expr, Read], loops: list[Loop]
) -> Stage | None:
    loop = loops[0] if loops else None
    if rows.count > 1 or not isinstance(loop, ScanLoop) or loop.series > 1:
        return None
    own = {leaf: read for leaf, read in reads.items() if read.ring is loop.ring}
    end = loop.depth + loop.length - 1
    last = {leaf: r.slot for leaf, r in own.items() if not np.ndim(r.record) and r.record == end}
    previous = {leaf: read.slot for leaf, read in own.items() if np.ndim(read.record)}
    if not (last and is_running_total(formula, last, loop.steps, previous)):
        return None
    before = int(starts_with_a_step(loop.node, loop.rows.values))
    records = (Records(loop.ring, "shifted", loop.depth - before),)
    body = rows.body._replace(records=("shifted",))
    return replace(rows, body=body, records=records, count=loop.length + before)
