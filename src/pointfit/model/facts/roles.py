"""Parameters that are measured against the data: subtracted from a column, or dividing one.

Such locations, widths and rates are what give a likelihood several maxima, and the column says
which of their values are worth a try.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle

from pointfit.model.evaluation.evaluator import Evaluator, is_fill, through
from pointfit.model.ops import kind_of
from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array

_MOST_ELEMENTS = 64
_FEWEST_ROWS, _MOST_VALUES = 5, 500_000
_EXPONENTS: dict[str, list[float]] = {"TrueDiv": [1, -1], "Sqr": [2], "Neg": [1], "Abs": [1]}
_SUMS, _PRODUCTS = {"Add", "Sub", "Sum"}, {"Mul", "TrueDiv", "Neg"}


@dataclass(frozen=True, eq=False)
class Role:
    """`table` has the data's rows, then axes that broadcast to `shape`, which is that of `var`."""

    var: Variable
    shape: tuple[int, ...]
    table: Array
    power: float = 0  # of the data's spread: 1 for a width, -1 for a rate; 0 marks a location
    centre: "Role | None" = None  # the location that a width is measured from
    is_periodic: bool = False


def _unstretched(var: Variable) -> Variable:
    while (node := (var := through(var)).owner) and (isinstance(node.op, Alloc) or is_fill(var)):
        var = node.inputs[is_fill(var)]
    return var


class _Reader:
    def __init__(
        self, densities: Sequence[Variable], values: Evaluator, parameters: Parameters
    ) -> None:
        self.values, self._most = values, min(parameters.size, _MOST_ELEMENTS)
        self._latent = parameters.idle.keys()
        self.users: dict[Variable, list[Variable]] = defaultdict(list)
        self.outside: dict[Variable, Variable] = {}  # what the inputs of a loop's body stand for
        self.inside: set[Variable] = set()
        self.inputs: dict[Variable, list[Variable]] = {}
        stack = [(through(var), False) for var in densities]
        while stack:
            var, is_inside = stack.pop()
            if is_inside:
                self.inside.add(var)
            if var in self.inputs or var.owner is None or not (is_inside or values.varies(var)):
                continue
            self.inputs[var] = inputs = list(map(through, var.owner.inputs))
            for source in inputs:
                self.users[source].append(var)
            stack += [(source, is_inside) for source in inputs]
            if isinstance(op := var.owner.op, Scan) and not is_inside:
                inner, outer = op.inner_inputs, var.owner.inputs
                self.outside |= zip(op.inner_seqs(inner), op.outer_seqs(outer), strict=True)
                self.outside |= zip(op.inner_non_seqs(inner), op.outer_non_seqs(outer), strict=True)
                stack += [(through(output), True) for output in op.inner_outputs]

    def _operand(self, var: Variable) -> tuple[Variable, tuple[int, ...]] | None:
        """A variable that can be evaluated, and its shape as the operation sees it."""
        if var not in self.inside:
            var = _unstretched(var)
            if (
                kind_of(var).__name__.startswith("AdvancedSubtensor")
                and var.owner.inputs[0].ndim == 1
            ):
                choices, *index = var.owner.inputs
                if not self._latent.isdisjoint(ancestors(index)):  # any row may have any of them
                    return choices, (self.values.size(choices), *[1] * var.ndim)
            return var, self.values.shape(var)
        moves = var.owner.op if var.owner and isinstance(var.owner.op, DimShuffle) else None
        source = through(var.owner.inputs[0]) if moves else var
        if source not in self.outside or (moves and moves.shuffle != tuple(sorted(moves.shuffle))):
            return None
        shape = self.values.shape(outer := self.outside[source])
        steps, shape = shape[: outer.ndim - source.ndim], shape[outer.ndim - source.ndim :]
        shape = tuple(1 if a == "x" else shape[a] for a in moves.new_order) if moves else shape
        return outer, (*steps, *shape)

    def _few(self, var: Variable) -> tuple[Variable, tuple[int, ...]] | None:
        found = self._operand(var)
        small = found and self.values.varies(found[0]) and np.prod(found[1]) <= self._most
        return found if small else None

    def _against(self, parameters: Variable, data: Variable, **traits: Any) -> Role | None:
        few, column = self._few(parameters), self._operand(data)
        if not few or not column or self.values.varies(column[0]):
            return None
        depth = max(len(few[1]), len(column[1]))
        shape, lengths = ((1,) * (depth - len(own)) + own for own in (few[1], column[1]))
        along = [axis for axis in range(depth) if shape[axis] == 1 < lengths[axis]]
        rest = [1 if axis in along else lengths[axis] for axis in range(depth)]
        if np.prod([lengths[axis] for axis in along]) < _FEWEST_ROWS:
            return None
        table = np.reshape(self.values.value(column[0]), lengths)
        table = np.moveaxis(table, along, range(len(along))).reshape(-1, *rest)
        table = table[:: 1 + len(table) * int(np.prod(rest)) // _MOST_VALUES].astype(float)
        table = table[np.isfinite(table).reshape(len(table), -1).all(1)]
        if not (len(table) and np.ptp(table, axis=0).all()):
            return None
        return Role(few[0], shape, table, **traits)

    def _feeds(self, var: Variable, kinds: set[str], past: set[str], depth: int = 4) -> bool:
        return depth > 0 and any(
            kind_of(user).__name__ in kinds
            or (kind_of(user).__name__ in past and self._feeds(user, kinds, past, depth - 1))
            for user in self.users[var]
        )

    def _number(self, var: Variable) -> float | None:
        if isinstance(var.owner and var.owner.op, DimShuffle):
            return self._number(through(var.owner.inputs[0]))
        if var in self.inside and not isinstance(var, Constant):
            return None
        is_number = not self.values.varies(var) and self.values.size(var) == 1
        return np.asarray(self.values.value(var)).item() if is_number else None

    def _factors(self, var: Variable, exponent: float = 1) -> Iterator[tuple[Variable, float]]:
        """The terms of a product with their exponents, other than plain numbers."""
        kind, inputs = kind_of(var).__name__, self.inputs.get(var, [])
        exponents = _EXPONENTS.get(kind) or [1] * len(inputs) * (kind == "Mul")
        if kind == "Pow" and inputs and (power := self._number(inputs[1])):
            exponents = [power]
        if inputs and exponents and not self._few(var):
            for source, own in zip(inputs, exponents, strict=False):
                yield from self._factors(source, exponent * own)
        elif self._number(var) is None:
            yield var, exponent

    def _width(self, var: Variable, centres: dict[Variable, Role]) -> Role | None:
        factors = sorted(self._factors(var), key=lambda factor: not self._few(factor[0]))
        if len(factors) != 2 or not (few := self._few(factors[0][0])):
            return None
        (parameters, own), (data, other) = factors
        power, is_periodic = -other / own, self._feeds(var, {"Sin", "Cos"}, _SUMS | _PRODUCTS)
        if (centre := centres.get(data)) is not None:
            shape = (1,) * (len(centre.shape) - len(few[1])) + few[1]
            fits = len(shape) == len(centre.shape) and np.all(np.less_equal(shape, centre.shape))
            return Role(few[0], shape, centre.table, power, centre, is_periodic) if fits else None
        if self._feeds(var, _SUMS, _PRODUCTS | {"Switch"}) and not is_periodic:
            return None  # a coefficient, which Newton's method finds from anywhere
        return self._against(parameters, data, power=power, is_periodic=is_periodic)

    def roles(self) -> list[Role]:
        centres = {
            var: role
            for var, pair in self.inputs.items()
            if kind_of(var).__name__ == "Sub"
            and (role := self._against(*pair) or self._against(*pair[::-1]))
        }
        products = (
            var for var in reversed(self.inputs) if kind_of(var).__name__ in ("Mul", "TrueDiv")
        )
        widths = (self._width(var, centres) for var in products)
        return [*centres.values(), *filter(None, widths)]


def find_roles(
    densities: Sequence[Variable], values: Evaluator, parameters: Parameters
) -> list[Role]:
    """The locations first."""
    return _Reader(densities, values, parameters).roles()
