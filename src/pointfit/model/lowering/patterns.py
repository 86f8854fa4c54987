"""Finds a formula, written as a Python expression, in a graph of elementwise Ops."""

import ast
import math

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Constant, Variable, equal_computations

from pointfit.model.ops import kind_of, unpadded

_OPERATORS: dict[type, type] = {
    ast.Add: ps.Add,
    ast.Sub: ps.Sub,
    ast.Mult: ps.Mul,
    ast.Div: ps.TrueDiv,
    ast.Pow: ps.Pow,
    ast.USub: ps.Neg,
}
_NUMBERS = {"pi": math.pi, "root2": math.sqrt(2), "log2": math.log(2), "minus_inf": -math.inf}


class Pattern:
    """Functions are classes of `pytensor.scalar`. A name is a variable, or one of `parts`."""

    def __init__(self, formula: str, **parts: str) -> None:
        self._root = ast.parse(formula, mode="eval").body
        self._parts = {name: ast.parse(part, mode="eval").body for name, part in parts.items()}

    @property
    def kind(self) -> type:
        """The scalar Op at the top."""
        return _operation(self._root)[0]

    def match(self, var: Variable) -> dict[str, Variable] | None:
        """The variable for each name, if `var` has this form."""
        bound: dict[str, Variable] = {}
        return bound if self._fits(self._root, var, bound) else None

    def _fits(self, tree: ast.expr, var: Variable, bound: dict[str, Variable]) -> bool:
        var = unpadded(var)
        if isinstance(tree, ast.Constant):
            return _is_number(var, tree.value)
        if isinstance(tree, ast.Name):
            if tree.id in _NUMBERS:
                return _is_number(var, _NUMBERS[tree.id])
            if tree.id in self._parts:
                return self._fits(self._parts[tree.id], var, bound)
            # Replacing part of a graph may leave two copies of what was one variable.
            first = bound.setdefault(tree.id, var)
            return first is var or equal_computations([first], [var])
        (kind, operands), node = _operation(tree), var.owner
        return (
            kind_of(var) is kind
            and len(node.inputs) == len(operands)
            and all(self._fits(*pair, bound) for pair in zip(operands, node.inputs, strict=True))
        )


def _is_number(var: Variable, number: object) -> bool:
    return isinstance(var, Constant) and np.size(var.data) == 1 and var.data.item() == number


def _operation(tree: ast.expr) -> tuple[type, list[ast.expr]]:
    if isinstance(tree, ast.BinOp):
        return _OPERATORS[type(tree.op)], [tree.left, tree.right]
    if isinstance(tree, ast.UnaryOp):
        return _OPERATORS[type(tree.op)], [tree.operand]
    assert isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)
    return getattr(ps, tree.func.id), tree.args
