"""Turns formulas into straight-line NumPy code. There is no JIT: this takes about a millisecond."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from pointfit.algebra.build import substitute
from pointfit.algebra.calculus import Differentiator
from pointfit.algebra.expression import ZERO, Expr, ordered, truth
from pointfit.algebra.functions import function_of
from pointfit.algebra.merging import merge_branches, share_softplus_tails
from pointfit.numerics.special import strong_product, strong_quotient
from pointfit.numerics.types import Array

type Key = tuple[int, ...]  # the unknowns to differentiate by, in ascending order
type Table = dict[Key, Array]  # a value for each row, by the key of a derivative
type Program = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}
_STRONG = {"mul": strong_product, "div": strong_quotient}


@lru_cache(maxsize=1024)
def compile_program(outputs: tuple[Expr, ...], strong_zeros: bool = False) -> Program:
    """A function of (unknowns, columns) that returns the outputs."""
    outputs = share_softplus_tails(outputs)
    nodes = ordered(outputs)
    last_use = {arg: position for position, expr in enumerate(nodes) for arg in expr.args}
    last_use |= dict.fromkeys(outputs, len(nodes))
    scope: dict[str, Any] = {}
    names: dict[Expr, str] = {}
    spare: list[str] = []
    lines = ["def program(unknowns, columns):"]
    for position, expr in enumerate(nodes):
        if not expr.args:
            names[expr] = _leaf(expr, f"k{position}", scope)
            continue
        args = [names[arg] for arg in expr.args]
        strong = _STRONG.get(expr.op) if strong_zeros else None
        if expr.op in _INFIX and not strong:
            code = f" {_INFIX[expr.op]} ".join(args)
        else:
            scope[f"f{position}"] = strong or function_of(expr.op, expr.detail)
            code = f"f{position}({', '.join(args)})"
        # Reusing names frees each temporary while it is still in the cache.
        spare += [names[a] for a in dict.fromkeys(expr.args) if a.args and last_use[a] == position]
        names[expr] = spare.pop() if spare else f"t{position}"
        lines.append(f"    {names[expr]} = {code}")
    lines.append(f"    return ({''.join(names[output] + ', ' for output in outputs)})")
    exec(compile("\n".join(lines), "<pointfit kernel>", "exec"), scope)
    return scope["program"]


def _leaf(expr: Expr, name: str, scope: dict[str, Any]) -> str:
    if expr.op == "unknown":
        return f"unknowns[{expr.detail}]"
    if expr.op in ("column", "flag"):
        return f"columns[{expr.detail[0]}]"
    scope[name] = np.array(expr.detail)[()]
    return name


class Kernel:
    """One row's formula, with its derivatives in the first `width` unknowns."""

    def __init__(self, root: Expr, width: int) -> None:
        self.root, self.width = merge_branches(root), width
        self._differentiate = Differentiator()
        self._formulas: dict[tuple[Key, ...], tuple[Expr, ...]] = {}
        self._keys: dict[int, tuple[Key, ...]] = {0: ((),)}
        self._nonzero: dict[tuple[Key, ...], tuple[Key, ...]] = {}
        self._settled: dict[tuple[tuple[Expr, bool], ...], Kernel] = {}

    def derivative(self, key: Key) -> Expr:
        return self._differentiate(self.root, key)

    def nonzero(self, keys: Iterable[Key]) -> tuple[Key, ...]:
        """The distinct keys, each in order, whose derivatives are not identically zero."""
        if (given := tuple(keys)) not in self._nonzero:
            distinct = dict.fromkeys(tuple(sorted(key)) for key in given)
            self._nonzero[given] = tuple(k for k in distinct if self.derivative(k) is not ZERO)
        return self._nonzero[given]

    def keys(self, order: int) -> tuple[Key, ...]:
        """The value, each first derivative, and the higher ones that are not identically zero."""
        if order not in self._keys:
            every = combinations_with_replacement(range(self.width), order)
            kept = tuple(key for key in every if order == 1 or self.derivative(key) is not ZERO)
            self._keys[order] = self.keys(order - 1) + kept
        return self._keys[order]

    def program(self, keys: tuple[Key, ...], strong_zeros: bool = False) -> Program:
        if keys not in self._formulas:
            self._formulas[keys] = tuple(map(self.derivative, keys))
        return compile_program(self._formulas[keys], strong_zeros)

    def switches(self, is_shared: Callable[[Expr], bool]) -> tuple[Expr, ...]:
        """The conditions that choose between formulas of a row, but read only shared values."""
        choices = (e for e in ordered([self.root]) if e.op == "where" and not is_shared(e))
        return tuple(dict.fromkeys(e.args[0] for e in choices if is_shared(e.args[0])))

    def settled(
        self, switches: tuple[Expr, ...], unknowns: Sequence[Any], columns: Sequence[Any]
    ) -> "Kernel":
        """The kernel without the branches that no row takes at these values."""
        tests = zip(switches, compile_program(switches)(unknowns, columns), strict=True)
        outcomes = tuple((e, bool(own.any())) for e, own in tests if own.any() == own.all())
        if outcomes not in self._settled:
            root = substitute(self.root, {e: truth(outcome) for e, outcome in outcomes})
            self._settled[outcomes] = kernel_for(root, self.width)
        return self._settled[outcomes]

    @cached_property
    def is_quadratic(self) -> bool:
        return not any(self.derivative(key).unknowns for key in self.keys(2) if len(key) == 2)

    @cached_property
    def is_differenced(self) -> bool:
        nodes = ordered(map(self.derivative, self.keys(1)))
        return any(expr.op == "foreign" and expr.detail.differenced for expr in nodes)


@lru_cache(maxsize=512)
def kernel_for(root: Expr, width: int) -> Kernel:
    return Kernel(root, width)
