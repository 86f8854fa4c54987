"""A computation as stages: loops that each fill a ring of records from the records of others.

A scan is two stages that fill one ring, with its initial values and then with its steps. The rows
that read it are another stage, and so is everything that is the same at every step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pointfit.algebra.expression import LOGICAL, Expr, node, ordered, state
from pointfit.algebra.native.loops import Addressing, Body
from pointfit.numerics.types import Array


@dataclass(eq=False)
class Ring:
    """Numbered records of `width` cells, of which only those still to be read are kept.

    Its `stages` fill it in turn. With none, it has `given` records that come from outside.
    """

    width: int
    given: int = 0
    stages: list["Stage"] = field(default_factory=list)


class Read(NamedTuple):
    """A cell that each step reads: `record` is one for all, or one for each step."""

    ring: Ring
    record: int | Array
    slot: int


class Records(NamedTuple):
    """Which record of a ring each step reads."""

    ring: Ring
    addressing: Addressing
    number: int | Array  # the record, the shift from the step to it, or one for each step

    def span(self, first: int, end: int) -> tuple[int, int]:
        """The lowest and the highest that these steps read."""
        if isinstance(self.number, np.ndarray):
            return int(self.number[first:end].min()), int(self.number[first:end].max())
        if self.addressing == "fixed":
            return self.number, self.number
        return self.number + first, self.number + end - 1

    def at(self, steps: Array) -> Array:
        if isinstance(self.number, np.ndarray):
            return self.number[steps]
        return self.number + steps * (self.addressing == "shifted")


@dataclass(frozen=True, eq=False)
class Stage:
    """`count` steps, each of which writes the next record of its ring."""

    body: Body
    records: tuple[Records, ...]
    columns: tuple[Array, ...]
    count: int

    def take(self, steps: Array) -> "Stage":
        """Only these steps. They must not read one another."""
        records = tuple(
            own if own.addressing == "fixed" else _records(Read(own.ring, own.at(steps), 0))
            for own in self.records
        )
        body = self.body._replace(records=tuple(own.addressing for own in records))
        columns = tuple(column[steps] if column.ndim else column for column in self.columns)
        return Stage(body, records, columns, len(steps))


def _records(read: Read) -> Records:
    if not isinstance(read.record, np.ndarray):
        return Records(read.ring, "fixed", int(read.record))
    if (np.diff(read.record) == 1).all():
        return Records(read.ring, "shifted", int(read.record[0]))
    return Records(read.ring, "listed", np.ascontiguousarray(read.record, np.int64))


def make_stage(
    outputs: Sequence[Expr], reads: Mapping[Expr, Read], columns: Sequence[Array], count: int
) -> Stage:
    """The formulas down to those in `reads`, which are numbered anew so that code is shared."""
    places: dict[tuple[Ring, str, int], int] = {}
    records: list[Records] = []
    cells: list[tuple[int, int]] = []
    leaves: list[Expr] = []
    copies: dict[Expr, Expr] = {}
    for expr in ordered(outputs, lambda e: e not in reads):
        if expr in reads:
            ring, record, slot = reads[expr]
            key = (ring, "id", id(record)) if np.ndim(record) else (ring, "number", int(record))
            if places.setdefault(key, len(records)) == len(records):
                records.append(_records(reads[expr]))
            copies[expr] = state(len(cells))
            cells.append((places[key], slot))
        elif expr.args:
            copies[expr] = node(expr.op, tuple(copies[arg] for arg in expr.args), expr.detail)
        else:
            copies[expr] = expr
            leaves += [] if expr.is_constant else [expr]
    arrays = tuple(np.require(columns[leaf.detail[0]], requirements="C") for leaf in leaves)
    body = Body(
        tuple(copies[output] for output in outputs),
        tuple(cells),
        tuple(own.addressing for own in records),
        tuple((leaf, array.ndim > 0) for leaf, array in zip(leaves, arrays, strict=True)),
    )
    return Stage(body, tuple(records), arrays, int(count))


def invariants(roots: Sequence[Expr], is_fixed: Callable[[Expr], bool]) -> list[Expr]:
    """The largest formulas of the parameters that are the same at every step."""
    fixed: set[Expr] = set()
    for expr in ordered(roots):
        if fixed.issuperset(expr.args) if expr.args else expr.is_constant or is_fixed(expr):
            fixed.add(expr)

    def is_wanted(expr: Expr) -> bool:
        return expr in fixed and bool(expr.unknowns) and expr.op not in LOGICAL

    return list(filter(is_wanted, ordered(roots, lambda expr: not is_wanted(expr))))
