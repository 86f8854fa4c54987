"""The step of a scan, and the right-hand side of an ODE, as graphs on placeholders."""

from typing import NamedTuple

import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.subtensor import IncSubtensor

from pointfit.model.building import building
from pointfit.model.evaluation.evaluator import Evaluator, through, value_inputs
from pointfit.model.evaluation.scalars import UnsupportedError


def is_recursion(var: Variable) -> bool:
    return var.owner is not None and type(var.owner.op) in (Scan, DifferentialEquation)


def recursions_behind(var: Variable, values: Evaluator) -> list[Apply]:
    """The scans and ODEs through which `var` depends on the parameters."""
    reached = walk([var], lambda own: value_inputs(own) if values.varies(own) else [])
    return list(dict.fromkeys(v.owner for v in reached if is_recursion(v) and values.varies(v)))


class Step(NamedTuple):
    """At step t, a placeholder in `reads` stands for `array[t + offset]`.

    There is one of the `results` for each output of the scan. It goes to `output[t + depth]`.
    """

    reads: dict[Variable, tuple[Variable, int]]
    results: list[Variable]


def depths(node: Apply) -> list[int]:
    """How many initial values each output of a scan starts with."""
    info = node.op.info
    return [-min(taps) for taps in info.tap_array] + [0] * info.n_nit_sot


def initial_values(node: Apply, output: int) -> Variable:
    """An array that starts with the output's initial values."""
    buffer = node.inputs[1 + node.op.info.n_seqs + output]
    update = through(buffer).owner
    is_padded = (
        update is not None
        and type(update.op) is IncSubtensor
        and update.op.set_instead_of_inc
        and update.op.idx_list == (slice(None, 0, None),)
        and update.inputs[0].owner is not None
        and isinstance(update.inputs[0].owner.op, AllocEmpty)
        and update.inputs[1].ndim == buffer.ndim
    )
    return update.inputs[1] if is_padded else buffer


def step_of(node: Apply, copy: int = 0) -> Step:
    """The inner graph, on the scan's own constant inputs. Each `copy` has its own placeholders."""
    if getattr(node.tag, "pointfit_steps", (None,))[0] is not node:
        node.tag.pointfit_steps = node, {}
    steps = node.tag.pointfit_steps[1]
    if copy not in steps:
        steps[copy] = _step(node)
    return steps[copy]


def _step(node: Apply) -> Step:
    op, info, inner = node.op, node.op.info, node.op.inner_inputs
    if info.as_while or info.n_mit_mot:
        raise UnsupportedError("a scan that stops by itself, or a scan's own gradient")
    arrays = [(sequence, 0) for sequence in op.outer_seqs(node.inputs)]
    for output, taps in zip(node.outputs, info.tap_array, strict=False):
        arrays += [(output, tap - min(taps)) for tap in taps]
    copies = {var: var.type() for var in inner[: len(arrays)]}
    reads = dict(zip(copies.values(), arrays, strict=True))
    copies |= zip(op.inner_non_seqs(inner), op.outer_non_seqs(node.inputs), strict=True)
    results = op.inner_outputs[: len(depths(node))]
    for own in toposort(results):
        inputs = [copies.get(var, var) for var in own.inputs]
        made = Apply(own.op, inputs, [var.type() for var in own.outputs])
        copies |= zip(own.outputs, made.outputs, strict=True)
    untraced = set(op.inner_untraced_sit_sot(inner))
    if untraced and not untraced.isdisjoint(walk(results, lambda v: v.owner and v.owner.inputs)):
        raise UnsupportedError("a scan that draws random numbers")
    return Step(reads, [copies.get(var, var) for var in results])


class System(NamedTuple):
    """dy/dt = `slopes`, a graph of the `state`, the `time` and the ODE's own parameters."""

    state: Variable
    time: Variable
    slopes: Variable


def system_of(node: Apply) -> System:
    if getattr(node.tag, "pointfit_system", (None,))[0] is not node:
        with building():
            state, time = pt.vector(dtype="float64", shape=(node.op.n_states,)), pt.dscalar()
            slopes = node.op.func(state, time, node.inputs[1])
            slopes = pt.stack(slopes) if isinstance(slopes, list | tuple) else pt.atleast_1d(slopes)
        node.tag.pointfit_system = node, System(state, time, slopes)
    return node.tag.pointfit_system[1]
