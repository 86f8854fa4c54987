"""Computes what two branches have in common once: `c ? f(a) : f(b)` becomes `f(c ? a : b)`."""

from pointfit.algebra.build import add, call, exp, mul, neg, substitute, where
from pointfit.algebra.expression import LOGICAL, ONE, ZERO, Expr, node, ordered


def _merged(test: Expr, a: Expr, b: Expr) -> Expr:
    # A branch that is constant must stay apart, or its slope could be zero times infinity.
    if test.unknowns or not a.unknowns or a.unknowns != b.unknowns or a.op in LOGICAL:
        return where(test, a, b)
    if neg(a) is b:
        return mul(where(test, ONE, neg(ONE)), a)
    if a.args and (a.op, a.detail, len(a.args)) == (b.op, b.detail, len(b.args)):
        pairs = list(zip(a.args, b.args, strict=True))
        differing = [(p, q) for p, q in pairs if p is not q]
        if len(differing) == 1 and differing[0][0].unknowns == differing[0][1].unknowns:
            return call(a.op, *(_merged(test, p, q) for p, q in pairs), detail=a.detail)
    return where(test, a, b)


def merge_branches(root: Expr) -> Expr:
    """The same formula. For a binary response it has half as many special functions."""
    done: dict[Expr, Expr] = {}
    for expr in ordered([root]):
        args = tuple(done[arg] for arg in expr.args)
        if expr.op == "where":
            done[expr] = _merged(*args)
        else:
            done[expr] = expr if args == expr.args else call(expr.op, *args, detail=expr.detail)
    return done[root]


def share_softplus_tails(outputs: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """softplus(z) and softplus(-z), as in the logs of p and 1 - p, share log1p(exp(-|z|)).

    The result is only to be evaluated, since its parts have kinks that cancel.
    """
    by_argument = {e.args[0]: e for e in ordered(outputs) if e.op == "softplus"}
    split: dict[Expr, Expr] = {}
    for z, whole in by_argument.items():
        if z.op == "neg" and (other := by_argument.get(z.args[0])):
            # `call` would fold this back into a softplus.
            tail = node("log1p", (exp(neg(call("abs", z.args[0]))),))
            split |= {e: add(call("max", e.args[0], ZERO), tail) for e in (whole, other)}
    return tuple(substitute(own, split) for own in outputs) if split else outputs
