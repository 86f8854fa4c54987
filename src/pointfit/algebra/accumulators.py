"""Whether a function of a recursion's last state is a running total over its steps.

It is if it reads nothing but some accumulators: elements of the state such that adding a constant
to each adds that constant to the function, and to each of them after a step, and changes no other.
The forward algorithm's log probabilities are accumulators, as is a plain sum. So are
probabilities, which a constant multiplies. A concentrated sum of squares is not.
"""

from collections.abc import Mapping
from typing import NamedTuple

from pointfit.algebra.expression import IMPOSSIBLE, ZERO, Expr, ordered


class Response(NamedTuple):
    """Under a constant c, a value v becomes v exp(power c) + shift c. One of the two is zero."""

    shift: float = 0
    power: float = 0


_UNMOVED, _SHIFTED, _SCALED = Response(), Response(shift=1), Response(power=1)


def _response(expr: Expr, given: list[Response | None]) -> Response | None:
    """None if it is of no such form, as far as these rules can tell."""
    if all(own == _UNMOVED for own in given):
        return _UNMOVED
    args = [own for own in given if own is not None]
    if len(args) < len(given):
        return None
    a, b, op = args[0], args[-1], expr.op
    sign = -1 if op in ("sub", "div") else 1
    if op in ("where", "max", "logsumexp") and (op != "where" or a == _UNMOVED):
        pairs = list(zip(expr.args, args, strict=True))[op == "where" :]
        moving = {own for arg, own in pairs if arg is not IMPOSSIBLE}
        if len(moving) == 1 and not (op == "logsumexp" and a.power):
            return moving.pop()
    if not any(own.power for own in args):
        if op in ("add", "sub", "neg"):
            return Response(-a.shift if op == "neg" else a.shift + sign * b.shift)
        if op == "mul" and expr.args[0].is_constant:
            return Response(expr.args[0].detail * b.shift)
        return Response(power=a.shift) if op == "exp" else None
    if any(own.shift for own in args):
        return None
    if op in ("mul", "div"):
        return Response(power=a.power + sign * b.power)
    if op in ("add", "sub", "neg") and a == b:
        return a
    if op == "lt" and ZERO in expr.args:
        return _UNMOVED
    return Response(a.power) if op == "log" else None


def is_running_total(
    total: Expr, last: Mapping[Expr, int], steps: list[Expr], previous: Mapping[Expr, int]
) -> bool:
    """`last` and `previous` give the element of the state that each leaf stands for, in `total`
    and in the formulas of the `steps`, of which there is one for each element."""
    leaves = [expr for expr in ordered([total]) if not (expr.args or expr.is_constant)]
    if not all(leaf in last for leaf in leaves):
        return False
    accumulators = {last[leaf] for leaf in leaves}
    for response in (_SHIFTED, _SCALED):
        known: dict[Expr, Response | None] = {
            leaf: response for leaf, own in {**last, **previous}.items() if own in accumulators
        }
        for expr in ordered([total, *steps]):
            if expr not in known:
                known[expr] = _response(expr, [known[arg] for arg in expr.args])
        carried = accumulators | set(previous.values())
        if (
            (own := known[total])
            and own.shift
            and all(
                known[steps[slot]] == (response if slot in accumulators else _UNMOVED)
                for slot in carried
            )
        ):
            return True
    return False
