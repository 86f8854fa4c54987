"""Runs stages in blocks of steps, in memory that does not grow with their number."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pointfit.algebra.expression import ordered
from pointfit.algebra.native.instructions import LANES, raise_what_callbacks_caught
from pointfit.algebra.native.loops import PLANES, compile_loop
from pointfit.algebra.native.ode import Integration
from pointfit.algebra.native.stages import Ring, Stage
from pointfit.numerics.types import Array

_BLOCK_NUMBERS = 2**17  # in the records of one block, so that they stay in the cache
_BLOCK_STEPS = (2**5, 2**14)  # at least, to repay a call from Python; and at most
_HOT = 20  # steps, from which faster code repays its compilation
_CACHE_LINE = 64


class _Call(NamedTuple):
    stage: Stage
    first: int
    end: int


class Plan:
    """An order of blocks in which each record is written before it is read.

    A ring is as long as the oldest record that is still read requires, or whole if `keeps_all`.
    """

    def __init__(self, result: Ring, block: int, keeps_all: bool = False) -> None:
        self.result, self.block, self.keeps_all = result, block, keeps_all
        self.calls: list[_Call] = []
        self.written: dict[Ring, int] = {}
        self._kept = {result: min(block, result.stages[0].count)}
        self._advance(result, result.stages[0].count)
        self.length = {ring: 1 << (kept - 1).bit_length() for ring, kept in self._kept.items()}
        ends = np.cumsum([0, *(ring.width * n for ring, n in self.length.items())]).tolist()
        self.first_cell, self.cells = dict(zip(self.length, ends, strict=False)), ends[-1]
        self.tables = {
            stage: self._table(ring, number)
            for ring in self.length
            for number, stage in enumerate(ring.stages)
        }

    def _advance(self, ring: Ring, needed: int) -> None:
        start = 0
        self.written.setdefault(ring, ring.given)
        self._kept.setdefault(ring, max(ring.given, 1))
        for stage in ring.stages:
            while self.written[ring] < min(needed, start + stage.count):
                first = self.written[ring] - start
                end = min(first + self.block, stage.count, needed - start)
                self._prepare(ring, stage, start, first, end)
                self.calls.append(_Call(stage, first, end))
                self.written[ring] = start + end
            start += stage.count

    def _prepare(self, ring: Ring, stage: Stage, start: int, first: int, end: int) -> None:
        """Write what these steps read. One ring may advance another, so lengths come second."""
        spans = [(own, *own.span(first, end)) for own in stage.records]
        for own, _, highest in spans:
            if own.ring is not ring:
                self._advance(own.ring, highest + 1)
        for own, lowest, _ in spans:
            kept = self.written[own.ring] - lowest
            if own.ring is ring and own.addressing == "shifted":
                kept = start + first - lowest + 1
            elif own.ring is ring:
                steps = np.arange(first, end)
                kept = int((start + steps - own.at(steps)).max()) + 1
            self._kept[own.ring] = max(kept, self._kept[own.ring])
        self._kept[ring] = max(self._kept[ring], (start + end) * self.keeps_all)

    def _table(self, ring: Ring, number: int) -> Array:
        stage, start = ring.stages[number], sum(own.count for own in ring.stages[:number])
        entries = []
        for own, index in [*((r.ring, r.number) for r in stage.records), (ring, start)]:
            place = index.ctypes.data if isinstance(index, np.ndarray) else index
            entries += [self.first_cell.get(own, 0), self.length.get(own, 1) - 1, own.width, place]
        return np.array([*entries, *(column.ctypes.data for column in stage.columns)], np.int64)

    def cells_of(self, ring: Ring, records: int) -> slice:
        return slice(self.first_cell[ring], self.first_cell[ring] + records * ring.width)


def _aligned(*shape: int) -> Array:
    spare = np.zeros(int(np.prod(shape)) + _CACHE_LINE // 8)
    start = -spare.ctypes.data % _CACHE_LINE // 8
    return spare[start : start + len(spare) - _CACHE_LINE // 8].reshape(shape)


def reachable(result: Ring) -> list[Ring]:
    rings = [result]
    for ring in rings:
        read = (own.ring for stage in ring.stages for own in stage.records)
        rings += [other for other in dict.fromkeys(read) if other not in rings]
    return rings


class Schedule:
    """Computes the records of `result`, which has one stage, from those of `inputs`."""

    def __init__(self, inputs: Ring, result: Ring) -> None:
        self.inputs, self.result, self.rings = inputs, result, reachable(result)
        # A ring holds a whole block only if a long stage of another ring reads it.
        read = {
            own.ring
            for ring in self.rings
            for stage in ring.stages
            for own in stage.records
            if own.ring is not ring and own.addressing != "fixed" and stage.count > 1
        }
        self._width = sum(ring.width for ring in read) + result.width * (result.stages[0].count > 1)
        self._plans: dict[int, Plan] = {}

    def __getstate__(self) -> dict[str, object]:
        """A plan holds addresses, which mean nothing in a copy."""
        return vars(self) | {"_plans": {}}

    def plan(self, numbers: int) -> Plan:
        """For cells that hold so many numbers each."""
        fewest, most = _BLOCK_STEPS
        steps = min(max(_BLOCK_NUMBERS // (numbers * self._width + 1), fewest), most)
        block = 1 << steps.bit_length() - 1
        if block not in self._plans:
            self._plans[block] = Plan(self.result, block)
        return self._plans[block]

    def operations(self) -> int:
        """How many a run takes for the values alone."""
        plan = self.plan(1)
        sizes = {stage: len(ordered(stage.body.outputs)) for stage in plan.tables}
        return sum(sizes[stage] * (end - first) for stage, first, end in plan.calls)

    def blocks(
        self, point: Array, seeds: Sequence[Array] = (), strong_zeros: bool = False
    ) -> Iterator[tuple[slice, Array, Array]]:
        """The results of each block: its steps, values, and tangents by chunk, step, plane, lane.

        `seeds` has a matrix of inputs by lanes for each order. The arrays are soon overwritten.
        """
        chunks = -(-seeds[0].shape[1] // LANES) if seeds else 0
        plan = self.plan(1 + chunks * LANES * PLANES[len(seeds)])
        values, tangents = self._memory(plan, point, seeds, chunks)
        for first, end in self._run(plan, values, tangents, strong_zeros):
            own = plan.cells_of(self.result, end - first)
            yield slice(first, end), values[own], tangents[:, own]

    def trajectories(self, point: Array) -> dict[Ring, Array]:
        """Every record that the result needs."""
        plan = Plan(self.result, _BLOCK_STEPS[1], keeps_all=True)
        values, tangents = self._memory(plan, point, (), 0)
        for _ in self._run(plan, values, tangents, False):
            pass
        return {
            ring: values[plan.cells_of(ring, count)].reshape(count, ring.width)
            for ring, count in plan.written.items()
        }

    def _memory(
        self, plan: Plan, point: Array, seeds: Sequence[Array], chunks: int
    ) -> tuple[Array, Array]:
        values = np.zeros(plan.cells)
        tangents = _aligned(chunks, plan.cells, PLANES[len(seeds)], LANES)
        if self.inputs in plan.length:
            own = plan.cells_of(self.inputs, len(point))
            values[own] = point
            for plane, seed in enumerate(seeds):
                padded = np.zeros((len(point), chunks * LANES))
                padded[:, : seed.shape[1]] = seed
                tangents[:, own, plane] = padded.reshape(len(point), chunks, LANES).swapaxes(0, 1)
        return values, tangents

    def _run(
        self, plan: Plan, values: Array, tangents: Array, strong_zeros: bool
    ) -> Iterator[tuple[int, int]]:
        order = PLANES.index(tangents.shape[2])
        strong_zeros &= order > 0
        memory = (len(tangents), plan.cells, values.ctypes.data, tangents.ctypes.data)
        runs: dict[Stage, Callable[[int, int], None]] = {}
        for stage, first, end in plan.calls:
            if stage not in runs:
                table = plan.tables[stage]
                if isinstance(stage, Integration):
                    runs[stage] = stage.solver(values, tangents, table, strong_zeros)
                else:
                    loop = compile_loop(stage.body, order, strong_zeros, stage.count >= _HOT)
                    runs[stage] = partial(loop, (*memory, table.ctypes.data))
            with np.errstate(all="ignore"):
                runs[stage](first, end)
            raise_what_callbacks_caught()
            if stage is self.result.stages[0]:
                yield first, end
