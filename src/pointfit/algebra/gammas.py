"""Pairs up log-gamma terms that would cancel, so that limits such as nu -> inf can be reached."""

from collections import defaultdict

from pointfit.algebra.build import call, mul, substitute, total
from pointfit.algebra.expression import ONE, Expr, constant, ordered

type Sum = dict[Expr, float]


def summands(root: Expr) -> Sum:
    """The formula as a sum of multiples of other formulas; the constant is a multiple of ONE."""
    factors: Sum = defaultdict(float)
    stack = [(root, 1.0)]
    while stack:
        expr, factor = stack.pop()
        if expr.op in ("add", "sub"):
            stack.append((expr.args[1], factor if expr.op == "add" else -factor))
            stack.append((expr.args[0], factor))
        elif expr.op == "neg":
            stack.append((expr.args[0], -factor))
        elif expr.op == "mul" and expr.args[0].is_constant:
            stack.append((expr.args[1], factor * expr.args[0].detail))
        elif expr.is_constant:
            factors[ONE] += factor * expr.detail
        else:
            factors[expr] += factor
    return {expr: factor for expr, factor in factors.items() if factor}


def joined(terms: Sum) -> Expr:
    """Data come first, so that counts cancel each other before a tiny shape is added to them."""
    in_order = sorted(terms.items(), key=lambda term: term[0].unknowns != 0)
    return total(mul(constant(factor), expr) for expr, factor in in_order)


def _is_gamma(expr: Expr) -> bool:
    return expr.op == "polygamma" and expr.detail == -1 and expr.unknowns != 0


def _paired(terms: Sum) -> Sum | None:
    """The sum with one pair of log-gammas replaced by their gap, if it has such a pair."""
    gammas = {expr: summands(expr.args[0]) for expr in terms if _is_gamma(expr)}
    # The gap starts from the argument with fewer parts: (y + a) - y would lose a tiny `a`.
    for small, base in sorted(gammas.items(), key=lambda gamma: len(gamma[1])):
        for large, shifted in gammas.items():
            moving = (e for e in (*base, *shifted) if e.unknowns)
            includes = all(shifted.get(e) == base.get(e) for e in moving)
            if terms[small] == -terms[large] and includes:
                shift = {e: shifted.get(e, 0.0) - base.get(e, 0.0) for e in base | shifted}
                gap = call("gap", joined(base), joined(shift), detail=-1)
                rest = {e: factor for e, factor in terms.items() if e not in (small, large)}
                return rest | {gap: rest.get(gap, 0.0) + terms[large]}
    return None


def pair_gammas(root: Expr) -> Expr:
    nodes = ordered([root])
    if not any(map(_is_gamma, nodes)):
        return root
    # (y + a) - y is a, and exactly so only if it is cancelled here.
    tidy = {
        e: call("polygamma", joined(summands(e.args[0])), detail=-1) for e in nodes if _is_gamma(e)
    }
    root = substitute(root, tidy)
    while True:
        sums = (e for e in reversed(ordered([root])) if e.op in ("add", "sub") and e.unknowns)
        pairing = next(((e, terms) for e in sums if (terms := _paired(summands(e)))), None)
        if pairing is None:
            return root
        root = substitute(root, {pairing[0]: joined(pairing[1])})
