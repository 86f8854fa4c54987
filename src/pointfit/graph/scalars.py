"""PyTensor's scalar operations, as NumPy functions and as formulas."""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined
from scipy import special as scipy_special

from pointfit.algebra.build import add, as_condition, call, div, log, mul, neg, total, where
from pointfit.algebra.calculus import sign
from pointfit.algebra.expression import FALSE, HALF, LOGICAL, ONE, Expr, constant, unknown
from pointfit.algebra.functions import Foreign
from pointfit.numerics import special


class UnsupportedError(Exception):
    """This part of the graph cannot be written as a formula for one row."""


_NUMPY: dict[str, Any] = {
    "Add": lambda *terms: reduce(np.add, terms[1:], terms[0] + 0),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Second": lambda a, b: np.broadcast_to(b, np.broadcast_shapes(np.shape(a), np.shape(b))),
    "Identity": lambda a: a,
    "Clip": lambda a, low, high: np.where(a < low, low, np.where(a > high, high, a)),
    "Softplus": special.softplus,
    "Log1mexp": special.log1mexp,
    "TriGamma": lambda a: special.polygamma(1, a),
}
_SAME = "Sub Neg Pow Abs Exp Expm1 Log Log1p Log1mexp Softplus Sigmoid Erf Erfc Erfcx LT LE EQ"
_RENAMED = {name: name.lower() for name in _SAME.split()} | {
    "TrueDiv": "div",
    "Sqr": "square",
    "Maximum": "max",
    "Switch": "where",
}
_FORMULAS: dict[str, Any] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: reduce(_times, factors),
    "Second": lambda _, b: b,
    "Identity": lambda a: a,
    "GT": lambda a, b: call("lt", b, a),
    "GE": lambda a, b: call("le", b, a),
    "NEQ": lambda a, b: call("not", call("eq", a, b)),
    "AND": lambda a, b: call("and", a, b),
    "OR": lambda a, b: call("or", a, b),
    "Invert": lambda a: call("not", a),
    "IsNan": lambda a: FALSE if a.is_finite else call("not", call("eq", a, a)),
    "IsInf": lambda a: call("eq", call("abs", a), constant(math.inf)),
    "Sign": sign,
    "Minimum": lambda a, b: neg(call("max", neg(a), neg(b))),
    "Clip": lambda a, low, high: _FORMULAS["Minimum"](call("max", a, low), high),
    "Reciprocal": lambda a: div(ONE, a),
    "Sqrt": lambda a: call("pow", a, HALF),
    "Log2": lambda a: mul(constant(1 / math.log(2)), log(a)),
    "Log10": lambda a: mul(constant(1 / math.log(10)), log(a)),
    "GammaLn": lambda a: call("polygamma", a, detail=-1),
    "Psi": lambda a: call("polygamma", a, detail=0),
    "TriGamma": lambda a: call("polygamma", a, detail=1),
}


def _times(a: Expr, b: Expr) -> Expr:
    return call("and", a, b) if a.op in LOGICAL and b.op in LOGICAL else mul(a, b)


def numpy_function(op: Any) -> Callable[..., Any] | None:
    name = type(op).__name__
    if name == "Cast":
        wide = {"f": float, "b": bool}.get(np.dtype(op.o_type.dtype).kind, np.int64)
        return lambda a: np.asarray(a, wide)
    if name in _NUMPY or not getattr(op, "nfunc_spec", None):
        return _NUMPY.get(name)
    module, _, function = op.nfunc_spec[0].rpartition(".")
    return getattr(scipy_special if module == "scipy.special" else np, function)


def scalar_formula(op: Any, args: list[Expr]) -> Expr:
    name = type(op).__name__
    if name == "BetaInc" and ONE in args[:2]:
        a, b, x = args
        tail = neg(call("expm1", mul(b, call("log1p", neg(x)))))
        return call("pow", x, a) if b is ONE else tail
    if name in _FORMULAS:
        return _FORMULAS[name](*args)
    if name in _RENAMED:
        return call(_RENAMED[name], *args)
    if name == "Cast" and op.o_type.dtype == "bool":
        return as_condition(args[0])
    if name == "Cast" and (op.o_type.dtype.startswith("float") or _is_whole(args[0])):
        return add(constant(0), args[0])
    rounds = name in ("Cast", "Floor", "Ceil", "Trunc", "IntDiv") or name.startswith("Round")
    if rounds and any(arg.unknowns for arg in args):
        raise UnsupportedError(name)
    return call("foreign", *args, detail=_foreign(op, len(args)))


def _is_whole(expr: Expr) -> bool:
    if expr.op == "where":
        return _is_whole(expr.args[1]) and _is_whole(expr.args[2])
    return expr.op in LOGICAL or (expr.is_constant and expr.detail % 1 == 0)


def x_log_y(x: Expr, log_y: Expr) -> Expr:
    product = mul(x, log_y)
    return product if log_y.is_finite else where(call("eq", x, constant(0)), constant(0), product)


@lru_cache(maxsize=256)
def _foreign(op: Any, arity: int) -> Foreign:
    compute = numpy_function(op)
    if compute is None:
        raise UnsupportedError(str(op))

    def partial(position: int) -> Expr | None:
        """PyTensor's own rule, unless it is missing or is a loop with no derivative itself."""
        inputs = [ps.float64() for _ in range(arity)]
        try:
            rule: Any = grad(None, inputs[position], known_grads={op(*inputs): ps.constant(1.0)})
            known: dict[Any, Expr] = {var: unknown(i) for i, var in enumerate(inputs)}
            for node in toposort([rule]):
                args = [
                    constant(var.data) if isinstance(var, Constant) else known[var]
                    for var in node.inputs
                ]
                known[node.outputs[0]] = scalar_formula(node.op, args)
            return constant(rule.data) if isinstance(rule, Constant) else known[rule]
        except (UnsupportedError, NullTypeGradError, NotImplementedError, MethodNotDefined):
            return None

    return Foreign(str(op), compute, partial, op)
