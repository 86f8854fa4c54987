"""Runs one PyTensor node with NumPy, in double precision and without compiling anything."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import pytensor
from pymc.data import MinibatchOp
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import SpecifyShape
from scipy import linalg

from pointfit.graph.scalars import numpy_function

type Runner = Callable[..., Sequence[Any]]

INTERPRETED = Mode(linker="py", optimizer=None)
_REDUCTIONS: dict[str, Any] = {"Add": np.sum, "Mul": np.prod, "AND": np.all, "OR": np.any}


def widen(value: Any) -> Any:
    """Numbers as 64-bit, so that no sum of small integers wraps round."""
    dtype = getattr(value, "dtype", None)
    if dtype is None or dtype.itemsize == 8 or dtype.kind not in "iuf":
        return value.astype(np.int64) if dtype == np.uint64 else value
    return value.astype(np.float64 if dtype.kind == "f" else np.int64)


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


def is_product(op: Any) -> bool:
    return isinstance(op.core_op if isinstance(op, Blockwise) else op, Dot)


def runner(node: Apply) -> Runner:
    """A function from the node's input values to its output values."""
    op: Any = node.op
    if passes_through(node):
        return lambda *inputs: inputs[: len(node.outputs)]
    if isinstance(op, Elemwise) and (function := numpy_function(op.scalar_op)):
        floats = node.outputs[0].type.dtype.startswith("float")
        if floats and not all(var.type.dtype == "float64" for var in node.inputs):
            return lambda *inputs: [function(*(np.asarray(v, float) for v in inputs))]
        return lambda *inputs: [function(*map(widen, inputs))]
    if isinstance(op, CAReduce) and (reduction := _REDUCTIONS.get(type(op.scalar_op).__name__)):
        return lambda value: [reduction(widen(value), axis=op.axis)]
    if isinstance(op, CheckParameterValue):
        return lambda value, *holds: [np.where(reduce(np.logical_and, holds), value, -np.inf)]
    if is_product(op):
        return lambda a, b: [widen(a) @ widen(b)]
    if isinstance(op, Join):
        return lambda *parts: [np.concatenate(parts, op.axis)]
    if isinstance(op, MakeVector) and node.inputs:
        return lambda *parts: [np.array(parts)]
    if isinstance(op, AllocEmpty):
        return lambda *shape: [widen(np.zeros(shape, op.dtype))]
    if isinstance(op, Blockwise) and isinstance(op.core_op, SolveTriangular):
        return lambda matrix, right: [_solve_triangular(op.core_op, matrix, right)]
    if isinstance(op, Blockwise):
        return _blockwise(node)
    if isinstance(op, Scan | OpFromGraph):
        return _compiled(op, tuple(var.type for var in node.inputs))

    def perform(*inputs: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(
            node, [np.asarray(v) if isinstance(v, np.generic) else v for v in inputs], storage
        )
        return [cell[0] for cell in storage]

    return perform


def _blockwise(node: Any) -> Runner:
    """PyTensor's own loop would call the C compiler, even for a batch of one."""
    depth = node.op.batch_ndim(node)
    cores = [var.type.clone(shape=var.type.shape[depth:])() for var in node.inputs]
    core = runner(node.op.core_op.make_node(*cores))

    def run(*inputs: Any) -> list[Any]:
        batch = np.broadcast_shapes(*(np.shape(value)[:depth] for value in inputs))
        firsts = [np.asarray(value)[(0,) * depth] for value in inputs]
        if all(np.all(value == first) for value, first in zip(inputs, firsts, strict=True)):
            return [np.broadcast_to(out, (*batch, *np.shape(out))) for out in core(*firsts)]
        whole = [np.broadcast_to(value, (*batch, *np.shape(value)[depth:])) for value in inputs]
        results = [core(*(value[at] for value in whole)) for at in np.ndindex(batch)]
        return [
            np.reshape(outs, (*batch, *np.shape(outs[0]))) for outs in zip(*results, strict=True)
        ]

    return run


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
def _compiled(op: Any, types: tuple[Any, ...]) -> Runner:
    inputs = [kind() for kind in types]
    outputs = Apply(op, inputs, _outputs_like(op, inputs)).outputs
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        function = pytensor.function(
            inputs, outputs, INTERPRETED, allow_input_downcast=True, on_unused_input="ignore"
        )
    return function


def _outputs_like(op: Any, inputs: list[Variable]) -> list[Variable]:
    return [var.type() for var in op.make_node(*inputs).outputs]
