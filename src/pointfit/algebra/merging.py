"""Computes what two branches have in common once: `c ? f(a) : f(b)` becomes `f(c ? a : b)`."""

from pointfit.algebra.build import call, mul, neg, where
from pointfit.algebra.expression import LOGICAL, ONE, Expr, ordered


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
