"""A scalar function and its gradient as one call of machine code, by reverse accumulation.

The function is recorded as steps of two kinds: a matrix times some cells, and a formula for each
row. Every cell has a value and an adjoint, at the same place in two arrays.
"""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import NamedTuple

import numpy as np
from llvmlite.binding import ExecutionEngine
from scipy import sparse

from pointfit.algebra.expression import Expr, ordered
from pointfit.algebra.native.instructions import NUMBER, TRUTH, Symbol, Writer
from pointfit.numerics.native import machine_code
from pointfit.numerics.special import strong_product, strong_quotient
from pointfit.numerics.types import Array, Matrix

_THIN = 0.25  # share of nonzero entries, below which a matrix is stored sparsely

# to[i] += sum over j of entries[j] * from[COLUMN], for j from starts[i] up to starts[i + 1].
_PRODUCT = """
define internal void @NAME(i64 %count, ptr %starts, ptr %columns, ptr %entries, ptr %from,
    ptr noalias %to) noinline {
entry:
  br label %row
row:
  %i = phi i64 [0, %entry], [%i1, %done]
  %i1 = add nsw i64 %i, 1
  %at_first = getelementptr i64, ptr %starts, i64 %i
  %first = load i64, ptr %at_first
  %at_end = getelementptr i64, ptr %starts, i64 %i1
  %end = load i64, ptr %at_end
  %has_any = icmp slt i64 %first, %end
  br i1 %has_any, label %term, label %done
term:
  %j = phi i64 [%first, %row], [%j1, %term]
  %before = phi double [0.0, %row], [%after, %term]
  COLUMN
  %at_a = getelementptr double, ptr %entries, i64 %j
  %a = load double, ptr %at_a
  %at_b = getelementptr double, ptr %from, i64 %column
  %b = load double, ptr %at_b
  %ab = fmul contract double %a, %b
  %after = fadd reassoc contract nsz double %before, %ab
  %j1 = add nsw i64 %j, 1
  %has_next = icmp slt i64 %j1, %end
  br i1 %has_next, label %term, label %done
done:
  %sum = phi double [0.0, %row], [%after, %term]
  %at_to = getelementptr double, ptr %to, i64 %i
  %old = load double, ptr %at_to
  %new = fadd double %old, %sum
  store double %new, ptr %at_to
  %goes_on = icmp slt i64 %i1, %count
  br i1 %goes_on, label %row, label %exit
exit:
  ret void
}"""
_COLUMNS = {
    "dense": "%column = sub nsw i64 %j, %first",
    "sparse": "%at = getelementptr i64, ptr %columns, i64 %j\n%column = load i64, ptr %at",
}
# These have the signatures that nutpie calls. `density` returns 1 if anything is not finite.
_ENTRY_POINTS = """
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define i64 @copy(i64 %size, i64 %same, ptr %from, ptr %to, ptr %unused) {
  %length = mul i64 %size, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %length, i1 false)
  ret i64 0
}
define i64 @density(i64 %size, ptr %x, ptr %gradient, ptr %result, ptr %values) {
  call void @llvm.memset.p0.i64(ptr %values, i8 0, i64 $bytes, i1 false)
  %adjoints = getelementptr double, ptr %values, i64 $used
  %one = getelementptr double, ptr %values, i64 $one
  store double 1.0, ptr %one
  %seed = getelementptr double, ptr %adjoints, i64 $output
  store double 1.0, ptr %seed
  %input = getelementptr double, ptr %values, i64 $start
  call i64 @copy(i64 $size, i64 0, ptr %x, ptr %input, ptr null)
  $steps
  %slopes = getelementptr double, ptr %adjoints, i64 $start
  call i64 @copy(i64 $size, i64 0, ptr %slopes, ptr %gradient, ptr null)
  %output = getelementptr double, ptr %values, i64 $output
  %value = load double, ptr %output
  store double %value, ptr %result
  %bounds = alloca [2 x i64]
  store [2 x i64] [i64 0, i64 $size], ptr %bounds
  call void @dense(i64 1, ptr %bounds, ptr null, ptr %slopes, ptr %slopes, ptr %output)
  %checked = load double, ptr %output
  %zero = fsub double %checked, %checked
  %is_bad = fcmp uno double %zero, 0.0
  %status = zext i1 %is_bad to i64
  ret i64 %status
}"""
_STRONG = {"mul": strong_product, "div": strong_quotient}


@dataclass(frozen=True, eq=False)
class MachineCode:
    """`density` needs a `workspace` of its own in each thread."""

    engine: ExecutionEngine
    size: int
    cells: int
    data: list[Array]  # whose addresses are in the code

    def workspace(self) -> Array:
        return np.empty(self.cells)

    def __call__(self, x: Array) -> tuple[float, Array]:
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * 4)
        density = signature(self.engine.get_function_address("density"))
        arrays = np.array(x, float), np.empty(self.size), np.empty(1), self.workspace()
        if density(self.size, *(own.ctypes.data for own in arrays)):
            return -np.inf, np.zeros(self.size)
        return arrays[2].item(), arrays[1]


class Cells(NamedTuple):
    start: int
    length: int

    def part(self, first: int, length: int) -> "Cells":
        return Cells(self.start + first, length)


class _RowLoop(Writer):
    """A function with one loop. What is written before `begin` is the same for all rows."""

    def __init__(self) -> None:
        super().__init__(strong_zeros=False)
        self._row = "0"

    def operation(self, expr: Expr, known: dict[Expr, Symbol]) -> Symbol:
        """Zero times infinity is zero, as the chain rule needs in a branch that is not taken."""
        if expr.op in _STRONG and not any(arg.is_constant for arg in expr.args):
            return _STRONG[expr.op](*(known[arg] for arg in expr.args))  # type: ignore[arg-type,return-value]
        return super().operation(expr, known)

    def begin(self) -> None:
        self.lines += ["br label %row", "row:", "%i = phi i64 [0, %entry], [%next, %row]"]
        self._row = "%i"

    def _place(self, array: str, start: int, is_by_row: bool) -> Symbol:
        index = self.write("i64", f"add i64 {start}, {self._row if is_by_row else 0}")
        return self.write("ptr", f"getelementptr double, ptr {array}, {index}")

    def load(self, array: str, start: int, is_by_row: bool = True) -> Symbol:
        return self.write(NUMBER, f"load double, {self._place(array, start, is_by_row)}")

    def add_to(self, array: str, start: int, value: Symbol, is_by_row: bool = True) -> None:
        place = self._place(array, start, is_by_row)
        # The comment keeps this load apart from an earlier one of the same place.
        old = self.write(NUMBER, f"load double, {place} ; {len(self.lines)}")
        self.lines.append(f"store {self.ufunc('add', old, value)}, {place}")

    def function(self, name: str, count: int) -> str:
        head = f"define internal void @{name}(ptr noalias %values, ptr noalias %adjoints) {{"
        end = ["%next = add nsw i64 %i, 1", f"%goes_on = icmp slt i64 %next, {count}"]
        end += ["br i1 %goes_on, label %row, label %exit", "exit:", "ret void", "}"]
        return "\n".join([head, "entry:", *self.lines, *end])


class Tape:
    """Each step adds to its cells, which start at zero and are read only by later steps."""

    def __init__(self, size: int) -> None:
        self._used = 0
        self.one, self.input, self.output = self.cells(1), self.cells(size), self.cells(1)
        self.calls_python = False  # whether some function has no machine code
        self._forward: list[str] = []
        self._backward: list[str] = []
        self._functions = [
            _PRODUCT.replace("NAME", name).replace("COLUMN", own) for name, own in _COLUMNS.items()
        ]
        self._declarations: set[str] = set()
        self._kept: list[Array] = []

    def cells(self, count: int) -> Cells:
        self._used += count
        return Cells(self._used - count, count)

    def _address(self, array: Array, dtype: type) -> str:
        self._kept.append(np.ascontiguousarray(array, dtype))
        return f"inttoptr (i64 {self._kept[-1].ctypes.data} to ptr)"

    def add_product(self, to: Cells, matrix: Matrix, of: Cells) -> None:
        if to.length and of.length:
            self._forward.append(self._product(matrix, "%values", of, to))
            self._backward.append(self._product(matrix.T, "%adjoints", to, of))

    def product(self, matrix: Matrix, of: Cells) -> Cells:
        self.add_product(found := self.cells(matrix.shape[0]), matrix, of)
        return found

    def _product(self, matrix: Matrix, array: str, of: Cells, to: Cells) -> str:
        if sparse.issparse(matrix) or np.count_nonzero(matrix) < _THIN * matrix.size:
            rows = sparse.csr_array(matrix)
            kind, parts = "sparse", (rows.indptr, rows.indices, rows.data)
        else:
            kind, parts = "dense", (np.arange(to.length + 1) * of.length, np.empty(0), matrix)
        given = list(map(self._address, parts, (np.int64, np.int64, float)))
        lines = []
        for side, cells in (("from", of), ("to", to)):
            given.append(f"%{side}{len(self._kept)}")
            lines.append(f"{given[-1]} = getelementptr double, ptr {array}, i64 {cells.start}")
        pointers = ", ".join(f"ptr {own}" for own in given)
        return "\n".join([*lines, f"call void @{kind}(i64 {to.length}, {pointers})"])

    def add_rows(
        self,
        to: Cells,
        formulas: Sequence[Expr],
        unknowns: Mapping[int, Cells],
        columns: Sequence[Array],
    ) -> None:
        """`formulas` are a row's value and its slope in each unknown. One cell serves all rows."""
        if not to.length:
            return
        slopes, loop = [self.cells(to.length) for _ in unknowns], _RowLoop()
        by_row: dict[Expr, None] = {}
        known: dict[Expr, Symbol] = {}

        def write(expr: Expr) -> Symbol:
            if expr.op == "unknown":
                return loop.load("%values", unknowns[expr.detail].start, expr in by_row)
            if expr.op not in ("column", "flag"):
                return loop.operation(expr, known)
            value = loop.load(self._address(columns[expr.detail[0]], float), 0, expr in by_row)
            return loop.write(TRUTH, f"fcmp une {value}, 0.0") if expr.op == "flag" else value

        for expr in ordered(formulas):
            if (
                any(arg in by_row for arg in expr.args)
                or (expr.op == "unknown" and unknowns[expr.detail].length > 1)
                or (expr.op in ("column", "flag") and np.size(columns[expr.detail[0]]) > 1)
            ):
                by_row[expr] = None
            else:
                known[expr] = write(expr)
        loop.begin()
        for expr in by_row:
            known[expr] = write(expr)
        for cells, formula in zip([to, *slopes], formulas, strict=True):
            loop.add_to("%values", cells.start, known[formula])
        self._forward.append(self._call(loop, to.length))

        loop = _RowLoop()
        loop.begin()
        adjoint = loop.load("%adjoints", to.start)
        for number, cells in enumerate(slopes):
            pull = strong_product(adjoint, loop.load("%values", cells.start))  # type: ignore[arg-type]
            own = unknowns[number]
            loop.add_to("%adjoints", own.start, pull, own.length > 1)  # type: ignore[arg-type]
        self._backward.append(self._call(loop, to.length))

    def _call(self, loop: _RowLoop, count: int) -> str:
        name = f"rows{len(self._functions)}"
        self._functions.append(loop.function(name, count))
        self._declarations |= loop.declarations
        self.calls_python |= loop.calls_python
        return f"call void @{name}(ptr %values, ptr %adjoints)"

    def compiled(self) -> "MachineCode":
        start, size = self.input
        steps = "\n".join([*self._forward, *reversed(self._backward)])
        places = {"used": self._used, "bytes": 16 * self._used, "size": size, "start": start}
        places |= {"one": self.one.start, "output": self.output.start}
        text = "\n".join([*sorted(self._declarations), *self._functions, _ENTRY_POINTS])
        engine = machine_code(Template(text).substitute(places, steps=steps))
        return MachineCode(engine, size, 2 * self._used, self._kept)
