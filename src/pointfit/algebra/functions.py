"""What each operation of a formula computes, and the range of its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special as scipy_special

from pointfit.algebra.expression import HUGE, LOGICAL, TINY, Expr
from pointfit.numerics import special


@dataclass(frozen=True)
class Foreign:
    """An elementwise function defined elsewhere.

    `partial(i)` gives its derivative in argument i as a formula in unknowns 0, 1, ..., or None.
    """

    name: str
    compute: Callable[..., Any] = field(compare=False)
    partial: Callable[[int], Expr | None] = field(compare=False)
    identity: Any = None
    differenced: bool = False


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "neg": np.negative,
    "square": np.square,
    "pow": np.power,
    "abs": np.abs,
    "max": np.maximum,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log1mexp": special.log1mexp,
    "softplus": special.softplus,
    "sigmoid": special.sigmoid,
    "erf": scipy_special.erf,
    "erfc": scipy_special.erfc,
    "erfcx": scipy_special.erfcx,
    "logerfc": special.logerfc,
    "logndtr": scipy_special.log_ndtr,
    "mills": special.inverse_mills_ratio,
    "logsumexp": special.logsumexp,
    "where": np.where,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
_MONOTONE = {"exp", "expm1", "log", "log1p", "softplus", "sigmoid", "erf", "erfc", "erfcx"}
_MONOTONE |= {"logerfc", "logndtr", "log1mexp"}
_POSITIVE = {"exp", "softplus", "sigmoid", "erfc", "erfcx"}


def function_of(op: str, detail: Any) -> Callable[..., Any]:
    if op == "foreign":
        return detail.compute
    if op == "polygamma":
        return lambda x: special.polygamma(detail, x)
    if op == "gap":
        return lambda a, d: special.polygamma_gap(detail, a, d)
    return FUNCTIONS[op]


def bounds_of(op: str, args: tuple[Expr, ...]) -> tuple[float, float]:
    """Bounds in exact arithmetic: exp is never 0 or inf, though it may round to either."""
    if op in LOGICAL:
        return 0.0, 1.0
    if op == "where":
        return min(args[1].low, args[2].low), max(args[1].high, args[2].high)
    with np.errstate(all="ignore"):
        low, high, positive, finite = _raw_bounds(op, args)
    finite = finite and all(arg.is_finite for arg in args)
    limit = HUGE if finite else math.inf
    low = -limit if not low > -1e100 else 0.0 if 0 < low < 1e-100 else min(low, 1e100)
    high = limit if not high < 1e100 else 0.0 if -1e-100 < high < 0 else max(high, -1e100)
    if positive and finite:
        low, high = max(low, TINY), max(high, TINY)
    return float(low), float(high)


def _raw_bounds(op: str, args: tuple[Expr, ...]) -> tuple[float, float, bool, bool]:
    """Lower and upper bound; whether the result is positive; whether finite input keeps it so."""
    a, b = args[0], args[-1]
    positive = all(arg.low > 0 for arg in args)
    if op == "add":
        return a.low + b.low, a.high + b.high, min(a.low, b.low) >= 0 < a.low + b.low, True
    if op == "sub":
        return a.low - b.high, a.high - b.low, a.low > 0 >= b.high, True
    if op == "neg":
        return -a.high, -a.low, a.high < 0, True
    if op == "max":
        return max(a.low, b.low), max(a.high, b.high), max(a.low, b.low) > 0, True
    if op in ("abs", "square"):
        power = 1 if op == "abs" else 2
        near, far = np.float64(max(a.low, -a.high, 0)), np.float64(max(a.high, -a.low))
        return near**power, far**power, positive, True
    if op == "mul" or (op == "div" and b.low > 0):
        ends = _ends(b) if op == "mul" else 1 / _ends(b)
        products = special.strong_product(_ends(a)[:, None], ends)
        share = op == "div" and b.op == "add" and a in b.args and all(t.low >= 0 for t in b.args)
        return products.min(), 1.0 if share else products.max(), positive, True
    if op == "pow":
        whole = b.is_constant and b.detail > 0 and b.detail % 1 == 0
        signed = a.low < 0 and not (b.is_constant and b.detail % 1 != 0)
        finite = a.low > 0 or whole or (a.low == 0 and b.low > 0)
        return -math.inf if signed else 0.0, math.inf, a.low > 0, finite
    if op == "exp" and a.op == "sub" and a.args[1].op == "logsumexp":
        return 0.0, 1.0 if a.args[0] in a.args[1].args else math.inf, True, True
    if op == "exp" and a.op == "neg" and a.args[0].op == "logsumexp":  # the reference class
        return 0.0, 1.0 if any(t.low >= 0 for t in a.args[0].args) else math.inf, True, True
    if op in _MONOTONE:
        ends = FUNCTIONS[op](_ends(a))
        finite = {"log": a.low > 0, "log1p": a.low > -1, "log1mexp": a.high < 0}.get(op, True)
        if np.isnan(ends).any():
            return -math.inf, math.inf, False, False
        return ends.min(), ends.max(), op in _POSITIVE, finite
    return -math.inf, math.inf, False, op == "logsumexp" or (op == "polygamma" and positive)


def _ends(expr: Expr) -> Any:
    """The bounds as limits, so that unlimited times positive stays unlimited."""
    low = -math.inf if expr.low <= -HUGE else 0.0 if expr.low == TINY else expr.low
    return np.array([low, math.inf if expr.high >= HUGE else expr.high])
