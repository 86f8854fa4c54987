"""Loops that NumPy cannot vectorise, compiled by LLVM in a few milliseconds.

numba takes about a second for its first function, which is longer than most fits. Here a Python
function is run once on symbols, and each operation on them writes one LLVM instruction. Loops are
written `for i in span(...)`, and their bodies therefore run once in Python.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

INTEGER, REAL = ir.IntType(64), ir.DoubleType()

_TYPES: dict[np.dtype, ir.Type] = {
    np.dtype("int32"): ir.IntType(32),
    np.dtype("int64"): INTEGER,
    np.dtype("float64"): REAL,
}
_tracing = threading.local()


def machine_code(module: ir.Module | str, level: int = 2) -> llvm.ExecutionEngine:
    """Compile for this processor. The code lives for as long as the engine does."""
    with global_compiler_lock:  # numba uses the same LLVM, which is not safe for threads
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=level, jit=True
        )
        parsed = llvm.parse_assembly(str(module))
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(level))
        passes.getModulePassManager().run(parsed, passes)
        engine = llvm.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
    return engine


def _lifted(value: "Number | float") -> ir.Value:
    if isinstance(value, Number):
        return value.value
    return ir.Constant(INTEGER if isinstance(value, int) else REAL, value)


class Number:
    """An integer or a real. Both operands of an operation must be of one kind."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def _apply(self, name: str, other: "Number | float") -> "Number":
        prefix = "f" if self.value.type == REAL else ""
        return Number(getattr(_tracing.builder, prefix + name)(self.value, _lifted(other)))

    def __add__(self, other: "Number | float") -> "Number":
        return self._apply("add", other)

    def __sub__(self, other: "Number | float") -> "Number":
        return self._apply("sub", other)

    def __mul__(self, other: "Number | float") -> "Number":
        return self._apply("mul", other)

    def __lt__(self, other: "Number | int") -> "Number":
        """For integers."""
        return Number(_tracing.builder.icmp_signed("<", self.value, _lifted(other)))


class Cell:
    """A number that changes within a loop."""

    def __init__(self, initial: Number | float) -> None:
        value = _lifted(initial)
        with _tracing.builder.goto_entry_block():
            self._slot = _tracing.builder.alloca(value.type)
        self.set(initial)

    def get(self) -> Number:
        return Number(_tracing.builder.load(self._slot))

    def set(self, value: Number | float) -> None:
        _tracing.builder.store(_lifted(value), self._slot)


class Vector:
    """A contiguous array, read flat. No index is checked."""

    def __init__(self, pointer: ir.Value) -> None:
        self._pointer = pointer

    def _at(self, index: Number | int) -> ir.Value:
        return _tracing.builder.gep(self._pointer, [_lifted(index)], inbounds=True)

    def __getitem__(self, index: Number | int) -> Number:
        value = _tracing.builder.load(self._at(index))
        return Number(value if value.type == REAL else _tracing.builder.sext(value, INTEGER))

    def __setitem__(self, index: Number | int, value: Number) -> None:
        _tracing.builder.store(value.value, self._at(index))


def as_long_as(test: Callable[[], Number]) -> Iterator[None]:
    """A `while` loop."""
    builder = _tracing.builder
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(test().value, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(after)


def span(start: Number | int, stop: Number) -> Iterator[Number]:
    """A loop over `range(start, stop)`."""
    index = Cell(start)
    for _ in as_long_as(lambda: index.get() < stop):
        yield (current := index.get())
        index.set(current + 1)


def native(function: Callable[..., None]) -> Callable[..., None]:
    """Compile on first use. It takes integers, and contiguous arrays that do not overlap."""

    @cache
    def compiled(*dtypes: np.dtype | None) -> tuple[Callable[..., None], llvm.ExecutionEngine]:
        module = ir.Module()
        types = [INTEGER if dtype is None else _TYPES[dtype].as_pointer() for dtype in dtypes]
        body = ir.Function(module, ir.FunctionType(ir.VoidType(), types), "run")
        entry, first = body.append_basic_block(), body.append_basic_block()
        ir.IRBuilder(entry).branch(first)
        _tracing.builder = ir.IRBuilder(first)
        for argument in body.args:
            if argument.type != INTEGER:
                argument.add_attribute("noalias")
        function(*(Number(a) if a.type == INTEGER else Vector(a) for a in body.args))
        _tracing.builder.ret_void()
        engine = machine_code(module)
        kinds = [ctypes.c_int64 if dtype is None else ctypes.c_void_p for dtype in dtypes]
        return ctypes.CFUNCTYPE(None, *kinds)(engine.get_function_address("run")), engine

    @wraps(function)
    def run(*given: Any) -> None:
        arrays = [value if isinstance(value, np.ndarray) else None for value in given]
        assert all(array is None or array.flags.c_contiguous for array in arrays)
        call, _ = compiled(*(None if array is None else array.dtype for array in arrays))
        call(*(v if a is None else a.ctypes.data for v, a in zip(given, arrays, strict=True)))

    return run
