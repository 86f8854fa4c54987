"""The range of a function of the parameters, by interval arithmetic on its graph.

Interval arithmetic forgets that two arguments move together, so three identities are added:
shares of a sum, a weighted mean, and a correlation (by the Cauchy-Schwarz inequality).
"""

from functools import reduce

import numpy as np
from pytensor.graph.basic import Variable, equal_computations
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Max, Min, Sum
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import BaseSubtensor

from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.evaluation.operations import is_product, runner
from pointfit.model.facts.correlations import is_correlation
from pointfit.model.facts.shares import Range, Shares
from pointfit.model.facts.violations import scalar_name
from pointfit.numerics.special import strong_product
from pointfit.numerics.types import Array

_UNBOUNDED: Range = (np.array(-np.inf), np.array(np.inf))
_REARRANGING = DimShuffle | BaseSubtensor | Join | MakeVector | Reshape | Alloc | ExtractDiag
_RISING_OPS = _REARRANGING | Sum | Max | Min | CumOp
_RISING = {
    *("Add", "Maximum", "Minimum", "Clip", "Exp", "Expm1", "Exp2", "Sigmoid", "Softplus"),
    *("Tanh", "Sinh", "ArcSinh", "ArcTan", "Erf", "Cast", "Identity"),
}
_DOMAINS = {"Log": (0, np.inf), "Log1p": (-1, np.inf), "Sqrt": (0, np.inf), "ArcSin": (-1, 1)}


def value_range(var: Variable, values: Evaluator) -> Range:
    """The lowest and highest value that the graph allows each element, flattened."""
    with np.errstate(all="ignore"):
        try:
            ends = _Intervals(values).of(var)
        except RecursionError:
            ends = _UNBOUNDED
    low, high = (np.broadcast_to(end, values.shape(var)).ravel() for end in ends)
    return low, high


class _Intervals:
    def __init__(self, values: Evaluator) -> None:
        self.values = values
        self._known: dict[Variable, Range] = {}
        self._shares = Shares(values, self.of)

    def of(self, var: Variable) -> Range:
        if (var := through(var)) not in self._known:
            low, high = self._find(var)
            if _may_narrow(var, low, high) and (narrower := self._shares.range(var)) is not None:
                low, high = np.fmax(low, narrower[0]), np.fmin(high, narrower[1])
            self._known[var] = np.fmax(low, -np.inf), np.fmin(high, np.inf)  # NaN is no bound
        return self._known[var]

    def _find(self, var: Variable) -> Range:
        if not self.values.varies(var):
            value = np.asarray(self.values.value(var), float)
            return value, value
        if var.owner is None:
            return _UNBOUNDED
        if var.type.dtype == "bool":
            return np.array(0.0), np.array(1.0)
        if is_correlation(var, self.values):
            return np.array(-1.0), np.array(1.0)
        op, inputs = var.owner.op, var.owner.inputs
        if isinstance(op, CheckAndRaise):
            return self.of(inputs[0])
        if isinstance(op, _RISING_OPS) or self._is_weighted_sum(var):
            return self._at_ends(var)
        return self._elementwise(scalar_name(var), var)

    def _is_weighted_sum(self, var: Variable) -> bool:
        if not is_product(var.owner.op):
            return False
        moving = [own for own in var.owner.inputs if self.values.varies(own)]
        if len(moving) != 1 or not np.isfinite(self.of(moving[0])[0]).all():
            return False
        return all(np.min(self.of(own)[0]) >= 0 for own in var.owner.inputs if own not in moving)

    def _at_ends(self, var: Variable, domain: tuple[float, float] = (-np.inf, np.inf)) -> Range:
        """For an Op that never falls as an input rises."""
        inputs, values = var.owner.inputs, self.values
        ranges = {own: self.of(own) for own in inputs if values.varies(own)}
        if not all("float" in own.type.dtype for own in ranges):
            return _UNBOUNDED
        is_elementwise = bool(scalar_name(var))

        def end(side: int) -> Array:
            ends = {own: np.clip(both[side], *domain) for own, both in ranges.items()}
            if not is_elementwise:
                ends = {own: np.broadcast_to(at, values.shape(own)) for own, at in ends.items()}
            given = (ends[own] if own in ends else values.value(own) for own in inputs)
            return runner(var.owner)(*given)[var.index]

        return end(0), end(1)

    def _elementwise(self, name: str | None, var: Variable) -> Range:
        inputs = var.owner.inputs
        if name == "Add" and (mixed := self._weighted_mean(inputs)):
            return _hull(*map(self.of, mixed))
        if name in _RISING or name in _DOMAINS:
            return self._at_ends(var, _DOMAINS.get(name, (-np.inf, np.inf)))
        if name == "TrueDiv":
            top = through(inputs[0])
            factors = top.owner.inputs if scalar_name(top) == "Mul" else []
            for part, *others in [[top], *((factors, factors[::-1]) if len(factors) == 2 else ())]:
                if self._is_share(part, inputs[1]):  # or a multiple of one, as a percentage is
                    return reduce(_product, map(self.of, others), (np.array(0.0), np.array(1.0)))
        match name:
            case "Second":
                return self.of(inputs[1])
            case "Neg":
                return _negated(self.of(inputs[0]))
            case "Sub":
                (a, b), (c, d) = map(self.of, inputs)
                return a - d, b - c
            case "Mul" if len(inputs) == 2 and _same(*inputs):
                return _power(self.of(inputs[0]), np.array(2.0))
            case "Mul":
                return reduce(_product, map(self.of, inputs))
            case "TrueDiv":
                return _product(self.of(inputs[0]), _reciprocal(self.of(inputs[1])))
            case "Reciprocal":
                return _reciprocal(self.of(inputs[0]))
            case "Abs":
                return _magnitude(self.of(inputs[0]))
            case "Sqr":
                return _power(self.of(inputs[0]), np.array(2.0))
            case "Pow" if not self.values.varies(inputs[1]):
                return _power(self.of(inputs[0]), self.of(inputs[1])[0])
            case "Erfc":
                high, low = self._at_ends(var)
                return low, high
            case "Switch" if self.values.varies(inputs[0]):
                return _hull(*map(self.of, inputs[1:]))
            case "Switch":
                (a, b), (c, d), chosen = *map(self.of, inputs[1:]), self.values.value(inputs[0])
                return np.where(chosen, a, c), np.where(chosen, b, d)
        return _UNBOUNDED

    def _is_share(self, part: Variable, whole: Variable) -> bool:
        """`a / (a + b)` or `a / a.sum()`, where nothing is negative."""
        total = _in_same_order(whole)
        if total.owner and isinstance(total.owner.op, Sum):
            source, kept = total.owner.inputs[0], through(whole).type.broadcastable
            is_in_place = all(kept[axis] for axis in total.owner.op.axis or range(len(kept)))
            return is_in_place and _same(part, source) and bool(np.min(self.of(part)[0]) >= 0)
        rest = _summands(whole)
        for term in _summands(part):
            if (twin := next((own for own in rest if _same(own, term)), None)) is None:
                return False
            rest.remove(twin)
        return all(np.min(self.of(own)[0]) >= 0 for own in _summands(whole))

    def _weighted_mean(self, terms: list[Variable]) -> list[Variable]:
        """The `a` and `b` of `p * a + (1 - p) * b`, where p lies between 0 and 1."""
        products = [through(term) for term in terms]
        if len(products) != 2 or any(scalar_name(own) != "Mul" for own in products):
            return []
        for first, second in (products, products[::-1]):
            pairs = first.owner.inputs, second.owner.inputs
            for i, j in np.ndindex(2, 2) if len(pairs[0]) == len(pairs[1]) == 2 else ():
                p, q = pairs[0][i], through(pairs[1][j])
                if scalar_name(q) == "Sub" and _same(q.owner.inputs[1], p):
                    (low, high), one = self.of(p), np.array(self.of(q.owner.inputs[0]))
                    if np.all(one == 1) and np.min(low) >= 0 and np.max(high) <= 1:
                        return [pairs[0][1 - i], pairs[1][1 - j]]
        return []


def _may_narrow(var: Variable, low: Array, high: Array) -> bool:
    """Whether it adds things up, or is a ratio with an open end. The rest is already exact."""
    if (name := scalar_name(var)) == "TrueDiv":
        return not (np.isfinite(low).all() and np.isfinite(high).all())
    op = var.owner and var.owner.op
    return name in ("Add", "Sub") or isinstance(op, Sum | CumOp) or bool(op and is_product(op))


def _in_same_order(var: Variable) -> Variable:
    """Past any steps that only add or drop axes of length one."""
    while (var := through(var)).owner and isinstance(var.owner.op, DimShuffle):
        if list(var.owner.op.shuffle) != sorted(var.owner.op.shuffle):
            break
        var = var.owner.inputs[0]
    return var


def _same(a: Variable, b: Variable) -> bool:
    return bool(equal_computations([through(a)], [through(b)]))


def _summands(var: Variable) -> list[Variable]:
    if scalar_name(var := through(var)) != "Add":
        return [var]
    return [own for source in var.owner.inputs for own in _summands(source)]


def _hull(a: Range, b: Range) -> Range:
    return np.minimum(a[0], b[0]), np.maximum(a[1], b[1])


def _negated(a: Range) -> Range:
    return -a[1], -a[0]


def _product(a: Range, b: Range) -> Range:
    breakpoints = [strong_product(x, y) for x in a for y in b]
    return reduce(np.minimum, breakpoints), reduce(np.maximum, breakpoints)


def _reciprocal(a: Range) -> Range:
    low, high = a
    signed = (low >= 0) | (high <= 0)
    ends = 1 / np.where(high == 0, -0.0, high), 1 / (low + 0.0)
    return np.where(signed, ends[0], -np.inf), np.where(signed, ends[1], np.inf)


def _magnitude(a: Range) -> Range:
    return np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])


def _power(base: Range, exponent: Array) -> Range:
    first, second = (end**exponent for end in _magnitude(base))
    is_even = (exponent % 2 != 1) | (base[0] >= 0)
    low, high = np.minimum(first, second), np.maximum(first, second)
    return np.where(is_even, low, -high), high
