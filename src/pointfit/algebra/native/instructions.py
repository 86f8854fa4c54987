"""Writes formulas as LLVM instructions.

What an operation means is written once, as the NumPy function in `algebra/functions.py`. That
function is run here on symbols, which record each ufunc that it applies. A function that branches
on its values, or that needs a ufunc with no C equivalent, is called back in Python instead.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import LowLevelCallable
from scipy.special import cython_special

from pointfit.algebra.expression import HALF, Expr
from pointfit.algebra.functions import function_of
from pointfit.numerics.special import (
    gap_at_any_size,
    polygamma_by_series,
    softmax_weight,
    strong_product,
    strong_quotient,
)

LANES = 8  # directions whose derivatives are computed together, in one vector
NUMBER, TRUTH, VECTOR = "double", "i1", f"<{LANES} x double>"

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "olt", "less_equal": "ole", "equal": "oeq", "not_equal": "une"}
_COMPARISONS |= {"greater": "ogt", "greater_equal": "oge"}
_LOGIC = {"logical_and": "and", "logical_or": "or", "bitwise_and": "and", "bitwise_or": "or"}
_C_LIBRARY = {
    name: name
    for name in (
        *("exp", "exp2", "expm1", "log", "log1p", "erf", "erfc", "floor", "ceil"),
        *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    )
}
_C_LIBRARY |= {f"arc{f}": f"a{f}" for f in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_C_LIBRARY |= {"power": "pow", "sqrt": "llvm.sqrt.f64", "absolute": "llvm.fabs.f64"}
_STRONG = {"mul": strong_product, "div": strong_quotient}
_SCIPY_SIGNATURE = "double (double, int __pyx_skip_dispatch)"
_raised = threading.local()


class _NoInstructionError(Exception):
    """The function cannot be followed on symbols."""


class Symbol(NDArrayOperatorsMixin):
    """A register or a literal, which NumPy's functions take as they would an array."""

    def __init__(self, writer: "Writer", kind: str, name: str) -> None:
        self.writer, self.kind, self.name = writer, kind, name

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Symbol":
        return self.writer.ufunc(ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        if function is np.where:
            return self.writer.select(*inputs)
        if function is np.polyval:
            return reduce(lambda total, coefficient: total * inputs[1] + coefficient, inputs[0])
        if function is np.clip:
            return np.minimum(np.maximum(inputs[0], inputs[1]), inputs[2])
        raise _NoInstructionError

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise _NoInstructionError

    def __bool__(self) -> bool:
        raise _NoInstructionError

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Writer:
    """The body of one function. With `strong_zeros`, zero times anything is zero in a tangent."""

    def __init__(self, strong_zeros: bool) -> None:
        self.strong_zeros = strong_zeros
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.calls_python = False
        self._written: dict[str, Symbol] = {}

    def write(self, kind: str, instruction: str) -> Symbol:
        """An instruction is written once, so its first place must come before every later use."""
        if instruction not in self._written:
            self._written[instruction] = Symbol(self, kind, f"%r{len(self.lines)}")
            self.lines.append(f"%r{len(self.lines)} = {instruction}")
        return self._written[instruction]

    def symbol(self, value: Symbol | float) -> Symbol:
        if isinstance(value, Symbol):
            return value
        if isinstance(value, bool):
            return Symbol(self, TRUTH, str(value).lower())
        return Symbol(self, NUMBER, "0x" + struct.pack(">d", value).hex())

    def spread(self, value: Symbol) -> Symbol:
        """A number in every lane."""
        if value.kind == VECTOR:
            return value
        first = self.write(VECTOR, f"insertelement {VECTOR} poison, {value}, i32 0")
        lanes = f"<{LANES} x i32> zeroinitializer"
        return self.write(VECTOR, f"shufflevector {first}, {VECTOR} poison, {lanes}")

    def _alike(self, *values: Symbol | float) -> list[Symbol]:
        symbols = list(map(self.symbol, values))
        is_vector = any(symbol.kind == VECTOR for symbol in symbols)
        return list(map(self.spread, symbols)) if is_vector else symbols

    def select(self, test: Symbol, *branches: Symbol | float) -> Symbol:
        a, b = self._alike(*branches)
        return self.write(a.kind, f"select {test}, {a}, {b}")

    def ufunc(self, name: str, *inputs: Any) -> Symbol:
        given = list(map(self.symbol, inputs))
        if name == "divide" and (given[0].kind, given[1].kind) == (VECTOR, NUMBER):
            return given[0] * (1.0 / given[1])  # one division serves every lane
        if name in _LOGIC:
            return self._logic(_LOGIC[name], *given)
        operands = self._alike(*given)
        a, b = operands[0], operands[-1]
        if name in _ARITHMETIC:
            fused = "contract" if a.kind == VECTOR else ""  # values round alike at every order
            return self.write(a.kind, f"{_ARITHMETIC[name]} {fused} {a}, {b.name}")
        if name in _COMPARISONS:
            kind = a.kind.replace(NUMBER, TRUTH)
            return self.write(kind, f"fcmp {_COMPARISONS[name]} {a}, {b.name}")
        if name in _DERIVED:
            return _DERIVED[name](*operands)
        if name == "negative":
            return self.write(a.kind, f"fneg {a}")
        if name == "logical_not":
            return self.write(TRUTH, f"xor {a}, true")
        arguments = ", ".join(map(str, operands))
        if name in _C_LIBRARY:
            types = ", ".join([NUMBER] * len(operands))
            self.declarations.add(f"declare double @{_C_LIBRARY[name]}({types})")
            return self.write(NUMBER, f"call double @{_C_LIBRARY[name]}({arguments})")
        return self._call(_scipy_address(name), f"{arguments}, i32 0")

    def _logic(self, instruction: str, a: Symbol, b: Symbol) -> Symbol:
        if a.kind != b.kind:  # a test of every lane, and one of a number
            a, b = (self.select(t, 1.0, 0.0) if t.kind == TRUTH else t for t in (a, b))
            a, b = (self.spread(t) != 0 if t.kind == NUMBER else t for t in (a, b))
        return self.write(a.kind, f"{instruction} {a}, {b.name}")

    def _call(self, address: int, arguments: str) -> Symbol:
        return self.write(NUMBER, f"call double inttoptr (i64 {address} to ptr)({arguments})")

    def operation(self, expr: Expr, known: dict[Expr, Symbol]) -> Symbol:
        """The value of `expr`, from those of the formulas below it."""
        if expr.is_constant:
            return self.symbol(expr.detail)
        args, first = [known[arg] for arg in expr.args], expr.args[0]
        if expr.op == "pow" and expr.args[1] is HALF:
            return self.ufunc("sqrt", args[0])
        if expr.op == "exp" and _is_log_share(first):
            term, total = first.args
            return softmax_weight(known[term], *(known[arg] for arg in total.args))  # type: ignore[arg-type,return-value]
        if expr.op == "polygamma" and expr.detail in (1, 2):
            return _polygamma(expr.detail, args[0])
        if expr.op == "gap" and expr.detail < 1:
            return gap_at_any_size(expr.detail, *args)  # type: ignore[arg-type,return-value]
        function = function_of(expr.op, expr.detail)
        if self.strong_zeros and any(arg.kind == VECTOR for arg in args):
            function = _STRONG.get(expr.op, function)
        try:
            return function(*args)
        except _NoInstructionError:
            self.calls_python = True
            callback = ctypes.cast(_callback(expr.op, expr.detail, len(args)), ctypes.c_void_p)
            return self._call(callback.value or 0, ", ".join(map(str, args)))


_DERIVED: dict[str, Callable[..., Any]] = {
    "square": lambda a: a * a,
    "maximum": lambda a, b: np.where((a > b) | (a != a), a, b),
    "minimum": lambda a, b: np.where((a < b) | (a != a), a, b),
    "isinf": lambda a: reduce(np.logical_or, (a == np.inf, a == -np.inf)),
}


def _polygamma(order: int, x: Any) -> Any:
    """With the reflection formula for a negative argument, in place of a branch."""
    series, angle = polygamma_by_series(order, np.where(x > 0, x, 1 - x)), np.pi * x
    pole = np.square(np.pi / np.sin(angle))
    reflected = pole - series if order == 1 else series - 2 * np.pi * pole / np.tan(angle)
    return np.where(x > 0, series, reflected)


def _is_log_share(expr: Expr) -> bool:
    """Whether it is a term minus a logsumexp of that term, whose exponentials can be reused."""
    return expr.op == "sub" and expr.args[1].op == "logsumexp" and expr.args[0] in expr.args[1].args


@cache
def _scipy_address(name: str) -> int:
    """Where SciPy has its special function of this name for one real argument."""
    from numba.extending import get_cython_function_address

    for exported in cython_special.__pyx_capi__:  # type: ignore[attr-defined]
        if exported in (name, f"__pyx_fuse_0{name}", f"__pyx_fuse_1{name}") and (
            LowLevelCallable.from_cython(cython_special, exported).signature == _SCIPY_SIGNATURE
        ):
            return get_cython_function_address(cython_special.__name__, exported)
    raise _NoInstructionError


def raise_what_callbacks_caught() -> None:
    if (error := vars(_raised).pop("error", None)) is not None:
        raise error


@cache  # machine code holds its address, so it must never be freed
def _callback(op: str, detail: Any, arity: int) -> Any:
    function = function_of(op, detail)

    def call(*args: float) -> float:
        try:
            return float(function(*map(np.float64, args)))
        except BaseException as error:  # such as Ctrl-C, which cannot pass through machine code
            vars(_raised).setdefault("error", error)
            return np.nan

    return ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * arity)(call)
