"""Rounding error that no move of the point reveals.

A huge summand absorbs the others, and may then cancel exactly, as in (m + 1) - m. The result is
wrong, and the same for every such m. It shows if each sum is perturbed in its last digits.
"""

import numpy as np

import pointfit.tolerances as tol
from pointfit.algebra.expression import Expr, constant, node, ordered
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.joint import Joint
from pointfit.terms.composite import Composite, row_core
from pointfit.terms.rowwise import RowTerm

_TRIALS = 2


def _perturbed(formula: Expr, rng: np.random.Generator) -> Expr:
    """Built without simplification, which could undo it."""
    done: dict[Expr, Expr] = {}
    for expr in ordered([formula]):
        args = tuple(done[arg] for arg in expr.args)
        done[expr] = expr if args == expr.args else node(expr.op, args, expr.detail)
        if expr.op in ("add", "sub") and expr.unknowns:
            factor = constant(1 + tol.LAST_DIGITS * rng.uniform(1, 2) * rng.choice([-1, 1]))
            done[expr] = node("mul", (done[expr], factor))
    return done[formula]


def absorbed(objective: Objective, x: Array) -> float:
    """How far that perturbation moves the row-wise terms of a plain sum; 0 for anything else."""
    if not isinstance(objective, Joint):
        return 0.0
    rng, changes = np.random.default_rng(0), [0.0]
    for part, weights in zip(objective.parts, objective.row_weights, strict=True):
        term, core = part.term, row_core(part.term)
        if core is None or not isinstance(term, RowTerm | Composite):
            continue
        value = term.evaluate(x, 0, weights).value
        for _ in range(_TRIALS):
            other = term.with_formula(_perturbed(core.formula, rng))
            changes.append(abs(other.evaluate(x, 0, weights).value - value))
    return float(np.max(changes, where=np.isfinite(changes), initial=0))
