"""Runs one PyTensor node with NumPy, in double precision and without compiling anything."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
from pymc.data import MinibatchOp
from pymc.logprob.utils import CheckParameterValue
from pymc.ode import DifferentialEquation
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.ops import TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type
from pytensor.graph.utils import MethodNotDefined
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Dot, Prod, Sum
from pytensor.tensor.math import Any as Some
from pytensor.tensor.random.basic import BernoulliRV
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor
from scipy import linalg

from pointfit.errors import ModelError
from pointfit.model.building import building
from pointfit.model.evaluation.forcing import Forcing
from pointfit.model.evaluation.scalars import is_narrow, numpy_function

type Value = Any  # whatever a graph variable holds: an array, a sparse matrix, a generator, a slice
type Runner = Callable[..., Sequence[Value]]

INTERPRETED = Mode(linker="py", optimizer=None)
_REDUCTIONS: dict[type, Callable[..., Value]] = {
    Sum: np.sum,
    Prod: np.prod,
    All: np.all,
    Some: np.any,
}
_UPDATES = (IncSubtensor, AdvancedIncSubtensor)


class FailedAssertionError(ModelError):
    """An `Assert` in the model does not hold."""


def widen(value: Any) -> Any:
    """Numbers as 64-bit, so that no sum of small integers wraps round."""
    dtype = getattr(value, "dtype", None)
    if dtype == np.complex64:
        return value.astype(np.complex128)
    if dtype is None or dtype.itemsize == 8 or dtype.kind not in "iuf":
        return value.astype(np.int64) if dtype == np.uint64 else value
    return value.astype(np.float64 if dtype.kind == "f" else np.int64)


def dtype_of(var: Variable) -> str:
    """The name of the type of its numbers; empty for a list, a slice or a generator."""
    dtype = getattr(var.type, "dtype", "")
    return dtype if isinstance(dtype, str) else ""


def passes_through(node: Apply) -> bool:
    """Whether each output is just the matching input. A minibatch stands for all its rows."""
    return isinstance(node.op, TypeCastingOp | SpecifyShape | MinibatchOp)


def inlined(node: Apply) -> list[Variable]:
    """The outputs of an OpFromGraph, written out in terms of the node's own inputs."""
    if not hasattr(node.tag, "pointfit_inlined") or node.tag.pointfit_inlined[0] is not node:
        op: Any = node.op
        known = dict(zip(op.inner_inputs, node.inputs, strict=True))
        for inner in toposort(op.inner_outputs):
            inputs = [known.get(var, var) for var in inner.inputs]
            copy = Apply(inner.op, inputs, [var.type() for var in inner.outputs])
            known.update(zip(inner.outputs, copy.outputs, strict=True))
        node.tag.pointfit_inlined = node, [known.get(var, var) for var in op.inner_outputs]
    return node.tag.pointfit_inlined[1]


def is_product(op: Op) -> bool:
    return type(op.core_op if isinstance(op, Blockwise) else op) is Dot


def rule_for[Rule](rules: Mapping[type, Rule], op: Op) -> Rule | None:
    """The entry for the Op's class or one above it. A user's subclass may mean anything."""
    for kind in type(op).__mro__:
        if kind in rules:
            return rules[kind]
        if not kind.__module__.startswith(("pytensor.", "pymc.")):
            break
    return None


def reduced_axes(node: Apply) -> tuple[int, ...]:
    """The axes of a reduction. PyTensor lets a scalar be reduced along axis 0."""
    every = range(node.inputs[0].type.ndim)
    return tuple(every if node.op.axis is None else (a for a in node.op.axis if a in every))


def runner(node: Apply) -> Runner:
    """A function from the node's input values to its output values."""
    if passes_through(node):
        return lambda *inputs: inputs[: len(node.outputs)]
    rule = rule_for(_RUNNERS, node.op)
    return (rule and rule(node)) or _performed(node)


def _performed(node: Apply) -> Runner:
    """The Op's own Python code, or else the code that PyTensor compiles for it."""

    def perform(*inputs: Value) -> Sequence[Value]:
        storage: list[list[Value]] = [[None] for _ in node.outputs]
        arrays = [np.asarray(v) if isinstance(v, np.generic) else v for v in inputs]
        try:
            node.op.perform(_retyped(node, arrays), arrays, storage)
        except (NotImplementedError, MethodNotDefined):
            if isinstance(node.op, RNGConsumerOp):  # a distribution that has no way to draw
                raise
            return _compiled(node.op, tuple(var.type for var in node.inputs), None)(*inputs)
        return [cell[0] for cell in storage]

    return perform


def _retyped(node: Apply, inputs: Sequence[Value]) -> Apply:
    """The node for integer inputs that `data=` has filled with fractions, which it would cut."""
    pairs = list(zip(node.inputs, inputs, strict=True))
    if not any(_holds_fractions(*pair) for pair in pairs):
        return node
    with building():
        return node.op.make_node(
            *(v.type.clone(dtype="float64")() if _holds_fractions(v, x) else v for v, x in pairs)
        )


def _holds_fractions(var: Variable, value: Value) -> bool:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return is_float and "int" in dtype_of(var)


def _elementwise(node: Apply) -> Runner | None:
    op, dtype = node.op.scalar_op, np.dtype(node.outputs[0].type.dtype)
    kinds = {np.dtype(var.type.dtype).kind for var in node.inputs}
    if type(op) is ps.Cast:
        wide = dtype if is_narrow(dtype) else widen(np.empty(0, dtype)).dtype
        real = dtype.kind not in "bc"
        return lambda a: [widen(np.asarray(np.real(a) if real else a).astype(wide, copy=False))]
    if type(op) is ps.Invert:
        return lambda a: [widen(np.asarray(~np.asarray(a, dtype if dtype.kind == "u" else None)))]
    function = numpy_function(op)
    if function is None:
        return None
    if dtype.kind == "f" and kinds == {"i"} and len(node.inputs) == 1:
        return lambda counts: [_by_table(function, np.asarray(counts))]
    if dtype.kind == "f" and "c" not in kinds and kinds != {"f"}:
        return lambda *inputs: [function(*(np.asarray(v, float) for v in inputs))]
    if dtype.kind == "i" and kinds == {"b"}:
        return lambda *inputs: [function(*(np.asarray(v, np.int64) for v in inputs))]
    if dtype.kind == "b":
        return lambda *inputs: [np.asarray(function(*map(widen, inputs)), bool)]
    return lambda *inputs: [function(*map(widen, inputs))]


def _by_table(function: Callable[[np.ndarray], np.ndarray], counts: np.ndarray) -> np.ndarray:
    """Many counts have few values, so a log-factorial is computed once for each."""
    if (
        counts.dtype.kind == "i"
        and counts.size
        and 0 <= counts.min() <= counts.max() < counts.size / 4
    ):
        return function(np.arange(counts.max() + 1.0))[counts]
    return function(counts.astype(float))


def _reduction(node: Apply) -> Runner | None:
    reduction, axes = _REDUCTIONS.get(type(node.op)), reduced_axes(node)
    if reduction is None or truncates(node):
        return None
    return lambda value: [reduction(widen(value), axis=axes)]


def truncates(node: Apply) -> bool:
    """Whether the node stores its first inputs in a type that cannot hold fractions or counts."""
    given = [np.dtype(v.type.dtype).kind for v in node.inputs[: 1 + isinstance(node.op, _UPDATES)]]
    kind = np.dtype(node.outputs[0].type.dtype).kind
    return (kind != "f" and "f" in given) or (kind == "b" and set(given) != {"b"})


def _assertion(node: Apply) -> Runner:
    def run(value: Value, *holds: Value) -> list[Value]:
        if not all(holds):
            raise FailedAssertionError(f"The model's own check fails: {node.op.msg}")
        return [value]

    return run


def _branch(node: Apply) -> Runner:
    count = len(node.outputs)
    return lambda test, *branches: branches[:count] if test else branches[count:]


def _inner_graph(node: Apply) -> Runner:
    return _compiled(node.op, tuple(var.type for var in node.inputs), INTERPRETED)


def forcing_of(node: Apply) -> Forcing:
    if getattr(node.tag, "pointfit_forcing", (None,))[0] is not node:
        node.tag.pointfit_forcing = node, Forcing(node.op, runner)
    return node.tag.pointfit_forcing[1]


def _blockwise(node: Apply) -> Runner:
    """PyTensor's own loop would call the C compiler, even for a batch of one."""
    if is_product(node.op):
        return _product
    if type(node.op.core_op) is SolveTriangular:
        return lambda matrix, right: [_solve_triangular(node.op.core_op, matrix, right)]
    depth = node.op.batch_ndim(node)
    cores = [var.type.clone(shape=var.type.shape[depth:])() for var in node.inputs]
    core = runner(node.op.core_op.make_node(*cores))

    def run(*inputs: Any) -> list[Any]:
        batch = np.broadcast_shapes(*(np.shape(value)[:depth] for value in inputs))
        firsts = [
            np.asarray(value)[(0,) * depth] if all(batch) else np.ones(np.shape(value)[depth:])
            for value in inputs
        ]
        if all(
            np.all(value == first) for value, first in zip(inputs, firsts, strict=True)
        ) or not all(batch):
            return [np.broadcast_to(out, (*batch, *np.shape(out))) for out in core(*firsts)]
        whole = [np.broadcast_to(value, (*batch, *np.shape(value)[depth:])) for value in inputs]
        results = [core(*(value[at] for value in whole)) for at in np.ndindex(batch)]
        return [
            np.reshape(outs, (*batch, *np.shape(outs[0]))) for outs in zip(*results, strict=True)
        ]

    return run


def _coin_flips(node: Apply) -> Runner:
    """SciPy's Bernoulli draws go through the binomial's sampler, which is ten times as slow."""

    def run(rng: np.random.Generator, size: Value, p: Value) -> list[Value]:
        if not np.all((p >= 0) & (p <= 1)):
            raise ValueError("a probability is not between 0 and 1")
        rng = rng if node.op.inplace else copy.deepcopy(rng)
        uniform = rng.random(np.shape(p) if size is None else tuple(size))
        # The same outcome for each uniform number as that sampler gives.
        return [rng, np.where(p <= 0.5, uniform > 1 - p, uniform <= p).astype(node.op.dtype)]

    return run


def _product(a: Value, b: Value) -> list[Value]:
    return [widen(a) @ widen(b)]


def _solve_triangular(op: Any, matrix: Any, right: Any) -> Any:
    """Right-hand sides that share a matrix are solved in one call, not in a Python loop."""
    solve = partial(
        linalg.solve_triangular, lower=op.lower, unit_diagonal=op.unit_diagonal, check_finite=False
    )
    if not (np.all(np.diagonal(matrix, 0, -2, -1)) or op.unit_diagonal):
        matrix = np.full(matrix.shape, np.nan)
    size = matrix.shape[-1]
    if matrix.size > size**2:
        return solve(matrix, right[..., None])[..., 0] if op.b_ndim == 1 else solve(matrix, right)
    moved = np.moveaxis(right, -op.b_ndim, 0)
    solved = solve(matrix.reshape(size, size), moved.reshape(size, -1))
    return np.moveaxis(solved.reshape(moved.shape), 0, -op.b_ndim)


@lru_cache(maxsize=128)
def _compiled(op: Op, types: tuple[Type, ...], mode: Mode | None) -> Runner:
    """One Op as a PyTensor function. With no mode, PyTensor may call the C compiler."""
    inputs = [kind() for kind in types]
    outputs = Apply(op, inputs, [var.type() for var in op.make_node(*inputs).outputs]).outputs
    link = partial(
        pytensor.function, inputs, outputs, allow_input_downcast=True, on_unused_input="ignore"
    )
    if mode is not None:
        with building(), pytensor.config.change_flags(mode="FAST_COMPILE"):
            return link(mode=mode)
    return link(mode=Mode(linker="cvm", optimizer=None))


_RUNNERS: dict[type, Callable[[Apply], Runner | None]] = {
    Elemwise: _elementwise,
    CAReduce: _reduction,
    CheckParameterValue: lambda _: (
        lambda value, *holds: [np.where(reduce(np.logical_and, holds), value, -np.inf)]
    ),
    CheckAndRaise: _assertion,
    IfElse: _branch,
    Dot: lambda _: _product,
    Join: lambda node: lambda *parts: [np.concatenate(parts, node.op.axis)],
    MakeVector: lambda node: lambda *parts: [np.array(parts, None if parts else node.op.dtype)],
    AllocEmpty: lambda node: lambda *shape: [widen(np.zeros(shape, node.op.dtype))],
    BernoulliRV: _coin_flips,
    Blockwise: _blockwise,
    Scan: _inner_graph,
    DifferentialEquation: lambda node: forcing_of(node).solve,
    OpFromGraph: _inner_graph,
}
