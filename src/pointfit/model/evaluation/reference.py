"""Runs PyMC's own graph of a density node by node, with none of our algebra.

That graph has no stabilising rewrites, so it may lose every digit in a tail. Its rounding error is
measured as in stochastic arithmetic: by running it again with each result perturbed.
"""

from collections.abc import Callable, Container, Sequence
from functools import cache, partial, reduce
from importlib import import_module
from typing import NamedTuple

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.scalar import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.evaluation.operations import dtype_of, is_product, runner, widen
from pointfit.model.facts.violations import scalar_name
from pointfit.numerics.types import Array

type Key = tuple[Variable, bool]  # a variable, and whether only some of its rows are wanted

_PERTURBATION = 1e-14  # relative; some tens of units in the last place
_UNDERFLOW, _OVERFLOW = 1e-300, 1e300
_EXACT = {"Switch", "Second", "Neg", "Abs", "Cast", "Floor", "Ceil", "Maximum", "Minimum", "Clip"}


class _Step(NamedTuple):
    """Without a `function`, the value is read from the data, or is some rows of the one input."""

    key: Key
    inputs: list[int]
    function: Callable[..., Array] | None
    is_rounded: bool = False


def _elementwise(var: Variable) -> Callable[..., Array]:
    """The scalar Op's own NumPy function, or else its own Python implementation."""
    op, count = var.owner.op.scalar_op, len(var.owner.inputs)
    wide = widen(np.zeros((), var.type.dtype)).dtype
    function = _numpy_function(op, count) or _each(op, count, var.index, wide)
    if wide.kind == "f" and any(not v.type.dtype.startswith(("f", "c")) for v in var.owner.inputs):
        return lambda *inputs: function(*(operand + 0.0 for operand in inputs))
    return function


def _numpy_function(op: ScalarOp, count: int) -> Callable[..., Array] | None:
    if spec := getattr(op, "nfunc_spec", None):
        module, _, name = spec[0].rpartition(".")
        function = getattr(import_module(module or "numpy"), name)
        if spec[1] < count:
            return lambda *inputs: reduce(function, inputs)
        if spec[1:] == (count, 1):
            return function
    return None


def _each(op: ScalarOp, count: int, index: int, dtype: np.dtype) -> Callable[..., Array]:
    each = np.frompyfunc(op.impl, count, op.nout)
    return lambda *inputs: np.asarray(
        each(*inputs) if op.nout == 1 else each(*inputs)[index], dtype
    )


def _rows_of_inputs(var: Variable) -> list[bool] | None:
    """Which inputs give their own rows to the rows of `var`; None if it must be computed whole."""
    op, inputs = var.owner.op, var.owner.inputs
    first = [True] + [False] * (len(inputs) - 1)
    if isinstance(op, Elemwise):
        return [not source.type.broadcastable[0] for source in inputs]
    if (isinstance(op, DimShuffle) and op.new_order[0] == 0) or isinstance(op, CheckParameterValue):
        return first
    if isinstance(op, CAReduce) and op.axis is not None and 0 not in op.axis:
        return first
    if is_product(op) and inputs[0].ndim == 2 and hasattr(inputs[0].type, "broadcastable"):
        return first
    return None


def _is_input(var: Variable, values: Evaluator) -> bool:
    """Whether it is a real number that depends on the parameters, and so has been rounded."""
    return values.varies(var) and dtype_of(var).startswith("float")


class Reference:
    """The elements of `var`; if `is_sampled`, only those in some rows of its first axis.

    The variables in `given` are read from the evaluator, as the data are.
    """

    def __init__(self, var: Variable, is_sampled: bool, given: Container[Variable] = ()) -> None:
        self._given = given
        self._steps: list[_Step] = []
        self.has_loop = False
        places: dict[Key, int] = {}
        stack = [(through(var), is_sampled)]
        while stack:
            inputs, function = self._recipe(*stack[-1])
            if waiting := [key for key in inputs if key not in places]:
                stack += waiting
            elif (key := stack.pop()) not in places:
                places[key] = len(self._steps)
                is_float = dtype_of(key[0]).startswith("float")
                computes = scalar_name(key[0]) not in ("", *_EXACT) or scalar_name(key[0], CAReduce)
                is_rounded = is_float and bool(
                    function and (computes or is_product(key[0].owner.op))
                )
                self._steps.append(_Step(key, [places[k] for k in inputs], function, is_rounded))

    def _recipe(
        self, var: Variable, is_sampled: bool
    ) -> tuple[list[Key], Callable[..., Array] | None]:
        node = var.owner
        if node is None or var in self._given or isinstance(node.op, Shape | Shape_i):
            return ([(var, False)] if is_sampled else []), None
        self.has_loop |= isinstance(getattr(node.op, "core_op", node.op), Scan)
        if is_sampled and (isinstance(node.op, Alloc) or scalar_name(var) == "Second"):
            source = node.inputs[0 if isinstance(node.op, Alloc) else 1]
            if source.type.broadcastable == var.type.broadcastable:  # it stretches no axis
                return [(through(source), True)], lambda value: value
            # A true broadcast is made whole, and then sampled.
            return [(var, False)], None
        sampled = _rows_of_inputs(var) if is_sampled else [False] * len(node.inputs)
        if sampled is None:
            return [(var, False)], None
        inputs = list(zip(map(through, node.inputs), sampled, strict=True))
        if isinstance(node.op, CheckParameterValue):
            return inputs[:1], lambda value: value
        if isinstance(node.op, Elemwise):
            return inputs, _elementwise(var)
        run = cache(partial(runner, node))  # linking a loop is slow, and it may never be run
        return inputs, lambda *values: run()(*values)[var.index]

    @np.errstate(all="ignore")
    def run(self, values: Evaluator, rows: Array | None, seed: int = 0) -> Array:
        """A `seed` perturbs each result, and its negative perturbs each the opposite way."""
        rng = np.random.default_rng(abs(seed)) if seed else None
        results: list[Array] = []
        for (var, _), inputs, function, is_rounded in self._steps:
            if function is not None:
                value = function(*(results[place] for place in inputs))
            else:
                value = widen(results[inputs[0]][rows]) if inputs else values.value(var)
                value = value if inputs or np.ndim(value) > 1 else widen(value)
            if rng and (is_rounded or (function is None and not inputs and _is_input(var, values))):
                noise = np.sign(seed) * _PERTURBATION * rng.uniform(-1, 1, np.shape(value))
                value = np.minimum(value, _OVERFLOW) * (1 + noise) + _UNDERFLOW * (value == 0)
            results.append(value)
        return np.ravel(results[-1])

    def perturbed(self, values: Evaluator, rows: Array | None) -> Sequence[Array]:
        return [self.run(values, rows, seed) for seed in (1, -1, 2, -2, 3, -3)]
