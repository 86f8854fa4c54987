"""Compiles a loop that evaluates some formulas, with derivatives, once for each of its steps.

A step reads and writes cells. A cell holds a value and, for each lane, a hyper-dual number: the
derivatives along two directions a and b, and the mixed second derivative. The lanes run in an
inner loop, so the length of the code does not depend on how many parameters there are.

    values[cell]                              at order 0, 1 and 2
    tangents[chunk, cell, plane, lane]        planes: a at order 1; a, b and ab at order 2
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from pointfit.algebra.calculus import tangents
from pointfit.algebra.expression import Expr, node, ordered, state
from pointfit.algebra.native.instructions import LANES, NUMBER, TRUTH, VECTOR, Symbol, Writer
from pointfit.numerics.native import machine_code

PLANES = (0, 1, 3)  # by order
# Adding and subtracting this turns a tangent that has decayed into zero. A subnormal number would
# otherwise stay for good, and on some processors slows every operation a hundredfold.
_FLUSH = 1e-280

# How a step finds its record in a ring: the same for all, a shift of its own number, or listed.
type Addressing = Literal["fixed", "shifted", "listed"]


class Body(NamedTuple):
    """All that the machine code depends on. Sizes, places and data come in a table of integers.

    The table has, for each of the `records` and then for the record that is written: the ring's
    first cell, its length less one, its width, and the number, shift or address of the list. The
    address of each column follows.
    """

    outputs: tuple[Expr, ...]  # in which `state(j)` stands for the cell `cells[j]`
    cells: tuple[tuple[int, int], ...]  # a record, and a slot in it
    records: tuple[Addressing, ...]
    columns: tuple[tuple[Expr, bool], ...]  # each with whether it differs between steps


@dataclass(frozen=True)
class Loop:
    """`run(first step, end, chunks, cells, values, tangents, table)`; the last three by address."""

    run: Callable[..., None]
    engine: object  # which owns the machine code

    def __call__(self, memory: tuple[int, ...], first: int, end: int) -> None:
        self.run(first, end, *memory)

    def bound(self, *arguments: int) -> Callable[[], None]:
        """`run` with arguments that are converted once, which halves the cost of a call."""
        unchecked = ctypes.cast(self.run, ctypes.PYFUNCTYPE(None))  # type: ignore[arg-type]
        return partial(unchecked, *map(ctypes.c_int64, arguments))


def _tangent(plane: int, number: int) -> Expr:
    return node("tangent", detail=(plane, number))


def _derivatives(body: Body, order: int) -> list[list[Expr]]:
    """For each plane, a formula for each output."""
    if not order:
        return []
    numbers = range(len(body.cells))
    along_a = tangents(body.outputs, {state(j): _tangent(0, j) for j in numbers})
    if order == 1:
        return [along_a]
    seeds = {state(j): _tangent(1, j) for j in numbers}
    seeds |= {_tangent(0, j): _tangent(2, j) for j in numbers}
    along_b = tangents([*body.outputs, *along_a], seeds)
    return [along_a, along_b[: len(along_a)], along_b[len(along_a) :]]


class _LoopWriter(Writer):
    def __init__(self, body: Body, order: int, strong_zeros: bool) -> None:
        super().__init__(strong_zeros)
        self.body, self.planes = body, PLANES[order]
        self.derivatives = _derivatives(body, order)
        self.known: dict[Expr, Symbol] = {}

    def integer(self, operation: str, a: object, b: object) -> str:
        return self.write("i64", f"{operation} i64 {a}, {b}").name

    def place(self, kind: str, start: str, index: object) -> str:
        return self.write("ptr", f"getelementptr {kind}, ptr {start}, i64 {index}").name

    def load(self, kind: str, start: str, index: object, element: str = "") -> Symbol:
        place = self.place(element or kind, start, index)
        return self.write(kind, f"load {kind}, ptr {place}, align {1 if kind == 'i8' else 8}")

    def record(self, number: int, addressing: Addressing) -> str:
        """The first cell of the step's record."""
        first, mask, width = (self.load("i64", "%table", 4 * number + k).name for k in range(3))
        if addressing == "listed":
            index = self.load("i64", self.load("ptr", "%table", 4 * number + 3).name, "%step").name
        else:
            index = self.load("i64", "%table", 4 * number + 3).name
            index = self.integer("add", index, "%step") if addressing == "shifted" else index
        return self.integer(
            "add", first, self.integer("mul", self.integer("and", index, mask), width)
        )

    def column(self, number: int, leaf: Expr, differs: bool) -> Symbol:
        start = self.load("ptr", "%table", 4 * len(self.body.records) + 4 + number).name
        value = self.load("i8" if leaf.op == "flag" else NUMBER, start, "%step" if differs else 0)
        return self.write(TRUTH, f"icmp ne {value}, 0") if leaf.op == "flag" else value

    def function(self) -> str:
        body, lines = self.body, self.lines
        lines += ["entry:", "br label %values", "values:"]
        lines.append("%step = phi i64 [%first, %entry], [%following, %next]")
        *records, target = (self.record(*own) for own in enumerate((*body.records, "shifted")))
        for number, (leaf, differs) in enumerate(body.columns):
            self.known[leaf] = self.column(number, leaf, differs)
        later = self._values(records, target)
        if self.planes:
            lines += ["br label %lanes", "lanes:"]
            lines.append("%chunk = phi i64 [0, %values], [%other, %lanes]")
            self._lanes(later, records, target)
            lines += ["%other = add i64 %chunk, 1", "%unfinished = icmp slt i64 %other, %chunks"]
            lines.append("br i1 %unfinished, label %lanes, label %next")
        else:
            lines.append("br label %next")
        lines += ["next:", "%following = add i64 %step, 1", "%more = icmp slt i64 %following, %end"]
        lines += ["br i1 %more, label %values, label %done", "done:", "ret void", "}"]
        header = (
            "define void @loop(i64 %first, i64 %end, i64 %chunks, i64 %cells, "
            "ptr noalias %memory, ptr noalias %tangents, ptr noalias %table) {"
        )
        return "\n".join([*sorted(self.declarations), header, *lines])

    def _values(self, records: list[str], target: str) -> dict[Expr, None]:
        """Write all that is the same in every lane, and return the other formulas in order."""
        later: dict[Expr, None] = {}
        for expr in ordered([*self.body.outputs, *(e for own in self.derivatives for e in own)]):
            if expr.op == "tangent" or any(arg in later for arg in expr.args):
                later[expr] = None
                if expr.op == "div" and not self.strong_zeros:
                    self.ufunc("divide", 1.0, self.known[expr.args[1]])
            elif expr.op == "state":
                record, slot = self.body.cells[expr.detail]
                start = self.place(NUMBER, "%memory", records[record])
                self.known[expr] = self.load(NUMBER, start, slot)
            elif expr not in self.known:
                self.known[expr] = self.operation(expr, self.known)
        for slot, output in enumerate(self.body.outputs):
            place = self.place(NUMBER, self.place(NUMBER, "%memory", target), slot)
            self.lines.append(f"store {self.known[output]}, ptr {place}")
        return later

    def _lanes(self, formulas: dict[Expr, None], records: list[str], target: str) -> None:
        cell = f"[{self.planes * LANES} x double]"
        chunk = self.place(cell, "%tangents", self.integer("mul", "%chunk", "%cells"))
        for expr in formulas:
            if expr.op == "tangent":
                plane, (record, slot) = expr.detail[0], self.body.cells[expr.detail[1]]
                start = self.place(cell, chunk, records[record])
                self.known[expr] = self.load(VECTOR, start, slot * self.planes + plane)
            else:
                self.known[expr] = self.operation(expr, self.known)
        for plane, outputs in enumerate(self.derivatives):
            for slot, output in enumerate(outputs):
                value = self.spread(self.known[output]) + _FLUSH - _FLUSH
                start = self.place(cell, chunk, target)
                place = self.place(VECTOR, start, slot * self.planes + plane)
                self.lines.append(f"store {value}, ptr {place}, align 8")


@lru_cache(maxsize=256)
def compile_loop(body: Body, order: int, strong_zeros: bool, is_hot: bool) -> Loop:
    """Code that is not hot is compiled several times faster, and runs several times slower."""
    engine = machine_code(_LoopWriter(body, order, strong_zeros).function(), int(is_hot))
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4, *[ctypes.c_void_p] * 3)
    return Loop(signature(engine.get_function_address("loop")), engine)
