"""Derivatives of a formula in its unknowns, to any order."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from pointfit.algebra.build import (
    add,
    call,
    div,
    exp,
    log,
    mul,
    neg,
    square,
    sub,
    substitute,
    total,
    where,
)
from pointfit.algebra.expression import LOGICAL, ONE, TWO, ZERO, Expr, constant, ordered, unknown
from pointfit.algebra.functions import Foreign
from pointfit.numerics.differences import partial_difference

_SLOPE = constant(2 / math.sqrt(math.pi))


def sign(a: Expr) -> Expr:
    return where(call("lt", a, ZERO), neg(ONE), where(call("lt", ZERO, a), ONE, ZERO))


# The derivative of e = op(a), for operations with one argument.
_UNARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "square": lambda e, a: mul(TWO, a),
    "abs": lambda e, a: sign(a),
    "exp": lambda e, a: e,
    "expm1": lambda e, a: exp(a),
    "log1mexp": lambda e, a: neg(exp(sub(a, e))),
    "softplus": lambda e, a: call("sigmoid", a),
    "sigmoid": lambda e, a: mul(e, sub(ONE, e)),
    "erf": lambda e, a: mul(_SLOPE, exp(neg(square(a)))),
    "erfc": lambda e, a: neg(mul(_SLOPE, exp(neg(square(a))))),
    "erfcx": lambda e, a: sub(mul(TWO, mul(a, e)), _SLOPE),
    "logerfc": lambda e, a: neg(mul(_SLOPE, exp(sub(neg(square(a)), e)))),
    "logndtr": lambda e, a: call("mills", a),
    "mills": lambda e, a: neg(mul(e, add(a, e))),
    "polygamma": lambda e, a: call("polygamma", a, detail=e.detail + 1),
}


def _partial(e: Expr, position: int) -> Expr:
    a, b = e.args[0], e.args[-1]
    if e.op in _UNARY:
        return _UNARY[e.op](e, a)
    if e.op == "pow":
        return mul(e, log(a)) if position else mul(b, call("pow", a, sub(b, ONE)))
    if e.op == "logsumexp":
        return exp(sub(e.args[position], e))
    if e.op == "gap":
        if position:
            return call("polygamma", add(a, b), detail=e.detail + 1)
        return call("gap", a, b, detail=e.detail + 1)
    template = _foreign_partial(e.detail, len(e.args), position)
    return substitute(template, {unknown(i): arg for i, arg in enumerate(e.args)})


@lru_cache(maxsize=512)
def _foreign_partial(function: Foreign, arity: int, position: int) -> Expr:
    """The function's own rule if it has one, and otherwise a difference in that argument."""
    known = function.partial(position)
    if known is not None:
        return known

    def mixed(other: int) -> Expr | None:
        first = function.partial(other)
        return None if first is None else Differentiator().first(first, position)

    # Differences of differences are taken in one step, from the function itself.
    origin, earlier = function.identity if function.differenced else (function, ())
    positions = tuple(sorted((*earlier, position)))
    compute = partial_difference(origin.compute, positions)
    numeric = Foreign(function.name, compute, mixed, (origin, positions), differenced=True)
    return call("foreign", *map(unknown, range(arity)), detail=numeric)


def _chain(e: Expr, d: list[Expr]) -> Expr:
    a, b = e.args[0], e.args[-1]
    if e.op in ("add", "sub", "neg"):
        return call(e.op, *d)
    if e.op == "mul":
        return add(mul(d[0], b), mul(a, d[1]))
    if e.op == "div":
        return sub(div(d[0], b), mul(e, div(d[1], b)))
    if e.op in ("log", "log1p"):
        return div(d[0], a if e.op == "log" else add(ONE, a))
    if e.op == "where":
        return where(a, d[1], d[2])
    if e.op == "max":
        return where(call("lt", a, b), d[1], d[0])
    return total(mul(_partial(e, i), part) for i, part in enumerate(d) if part is not ZERO)


def tangents(roots: Sequence[Expr], seeds: Mapping[Expr, Expr]) -> list[Expr]:
    """Directional derivatives of the roots, where `seeds` has those of the leaves."""
    known = dict(seeds)
    for e in ordered(roots, lambda e: e.op not in LOGICAL):
        if e.op not in LOGICAL and any(known.get(arg, ZERO) is not ZERO for arg in e.args):
            known[e] = _chain(e, [known.get(arg, ZERO) for arg in e.args])
    return [known.get(root, ZERO) for root in roots]


class Differentiator:
    """Forward differentiation, so that an unused branch never leaks a NaN into the result."""

    def __init__(self) -> None:
        self._known: dict[int, dict[Expr, Expr]] = {}

    def first(self, root: Expr, number: int) -> Expr:
        known, bit = self._known.setdefault(number, {unknown(number): ONE}), 1 << number

        def is_open(e: Expr) -> bool:
            return bool(e.unknowns & bit) and e not in known and e.op not in LOGICAL

        for e in filter(is_open, ordered([root], is_open)):
            known[e] = _chain(e, [known.get(arg, ZERO) for arg in e.args])
        return known.get(root, ZERO)

    def __call__(self, root: Expr, numbers: tuple[int, ...]) -> Expr:
        for number in numbers:
            root = self.first(root, number)
        return root
