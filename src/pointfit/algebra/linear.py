"""Formulas that are linear in their unknowns, with coefficients that are data."""

from collections.abc import Sequence

import numpy as np

from pointfit.algebra.build import substitute
from pointfit.algebra.calculus import Differentiator
from pointfit.algebra.expression import ZERO, Expr, ordered
from pointfit.algebra.kernel import compile_program
from pointfit.numerics.types import Array


def _is_linear_step(expr: Expr) -> bool:
    varying = [bool(arg.unknowns) for arg in expr.args]
    if expr.op in ("mul", "div", "where"):
        return not {"mul": all(varying), "div": varying[-1], "where": varying[0]}[expr.op]
    return expr.op in ("add", "sub", "neg", "unknown")


def is_linear(root: Expr) -> bool:
    return all(_is_linear_step(expr) for expr in ordered([root]) if expr.unknowns)


def linear_parts(root: Expr, columns: Sequence[Array]) -> tuple[Array, dict[int, Array]]:
    """The value of a linear formula where its unknowns are zero, and the coefficient of each."""
    leaves = [expr for expr in ordered([root]) if expr.op == "unknown"]
    slopes = [Differentiator().first(root, leaf.detail) for leaf in leaves]
    with np.errstate(all="ignore"):
        program = compile_program((substitute(root, dict.fromkeys(leaves, ZERO)), *slopes))
        offset, *values = program((), columns)
    return offset, {leaf.detail: own for leaf, own in zip(leaves, values, strict=True)}
