"""The nodes of a scalar formula. Equal formulas are the same object, so sharing is free."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

HUGE = 1e300  # as a bound: unlimited but finite
TINY = 1e-300  # as a bound: strictly positive
LOGICAL = frozenset({"lt", "le", "eq", "and", "or", "not", "flag", "truth"})


class Expr:
    """An operation on other formulas, or a leaf: a constant, a data column or an unknown.

    `unknowns` has one bit for each unknown that the value depends on; `low` and `high` bound it.
    """

    __slots__ = ("__weakref__", "args", "detail", "high", "low", "op", "unknowns")
    op: str
    args: tuple["Expr", ...]
    detail: Any
    unknowns: int
    low: float
    high: float

    @property
    def is_constant(self) -> bool:
        return self.op in ("constant", "truth")

    @property
    def is_finite(self) -> bool:
        return -math.inf < self.low and self.high < math.inf

    @property
    def is_number(self) -> bool:
        """Whether the value is known not to be NaN."""
        return self.is_finite or (not self.args and (self.low > -math.inf or self.high < math.inf))

    def __repr__(self) -> str:
        parts = ([] if self.detail is None else [self.detail]) + list(self.args)
        return f"{self.op}({', '.join(map(repr, parts))})"


_existing: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def node(
    op: str,
    args: tuple[Expr, ...] = (),
    detail: Hashable = None,
    bounds: Callable[[], tuple[float, float]] = lambda: (-math.inf, math.inf),
) -> Expr:
    key = (op, args, detail)
    expr = _existing.get(key)
    if expr is None:
        expr = Expr()
        expr.op, expr.args, expr.detail = key
        expr.unknowns = 1 << expr.detail if op in ("unknown", "state") else 0
        for arg in args:
            expr.unknowns |= arg.unknowns
        expr.low, expr.high = bounds()
        _existing[key] = expr
    return expr


def constant(value: float) -> Expr:
    value = float(value)
    if math.isnan(value):
        return node("constant", detail=math.nan)
    return node("constant", detail=value + 0.0, bounds=lambda: (value, value))


def truth(value: bool) -> Expr:
    return node("truth", detail=bool(value), bounds=lambda: (float(value), float(value)))


def unknown(number: int) -> Expr:
    return node("unknown", detail=number, bounds=lambda: (-HUGE, HUGE))


def state(number: int) -> Expr:
    """An unknown that a recursion has computed, and which may therefore be infinite or NaN."""
    return node("state", detail=number)


def column(number: int, low: float = -math.inf, high: float = math.inf) -> Expr:
    """Data. Only the sign and finiteness are kept, so that new data give the same formula."""
    low = TINY if low > 0 else 0.0 if low == 0 else -HUGE if low > -math.inf else -math.inf
    high = HUGE if high < math.inf else math.inf
    return node("column", detail=(number, low, high), bounds=lambda: (low, high))


def flag(number: int) -> Expr:
    """A column of booleans."""
    return node("flag", detail=(number,), bounds=lambda: (0.0, 1.0))


ZERO, ONE, HALF, TWO = constant(0), constant(1), constant(0.5), constant(2)
TRUE, FALSE = truth(True), truth(False)
IMPOSSIBLE = constant(-math.inf)


def ordered(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Every node below the roots, arguments first, without passing nodes that fail `enter`."""
    seen: set[Expr] = set()
    result: list[Expr] = []
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, finished = stack.pop()
        if finished:
            result.append(expr)
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if enter(expr):
                stack.extend((arg, False) for arg in reversed(expr.args))
    return result


def columns_read(root: Expr) -> list[int]:
    return sorted({e.detail[0] for e in ordered([root]) if e.op in ("column", "flag")})
