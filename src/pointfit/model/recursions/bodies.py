"""Finds the scans and ODEs in a graph, with their initial values and right-hand sides."""

from typing import NamedTuple

import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.subtensor import IncSubtensor

from pointfit.model.building import building
from pointfit.model.evaluation.evaluator import Evaluator, through, value_inputs
from pointfit.model.evaluation.forcing import stacked
from pointfit.model.evaluation.operations import forcing_of
from pointfit.numerics.types import Array


def is_recursion(var: Variable) -> bool:
    return var.owner is not None and type(var.owner.op) in (Scan, DifferentialEquation)


def recursions_behind(var: Variable, values: Evaluator) -> list[Apply]:
    """The scans and ODEs through which `var` depends on the parameters."""
    reached = walk([var], lambda own: value_inputs(own) if values.varies(own) else [])
    return list(dict.fromkeys(v.owner for v in reached if is_recursion(v) and values.varies(v)))


def steps_of(node: Apply, values: Evaluator) -> int:
    """How many steps a scan takes at most, or at how many times an ODE is solved."""
    return int(values.value(node.inputs[0])) if isinstance(node.op, Scan) else node.op.n_times


def carries_data(node: Apply) -> bool:
    """Whether it is a scan with a state and a sequence, unlike a system that runs by itself."""
    return isinstance(node.op, Scan) and bool(node.op.info.tap_array and node.op.info.n_seqs)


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


def starts_with_a_step(node: Apply, values: Evaluator) -> bool:
    """Whether the initial values read the same data as the steps, as a first emission does."""
    initial = [initial_values(node, output) for output in range(len(node.op.info.tap_array))]
    first, others = (
        set(walk(own, value_inputs)) for own in (initial, node.op.outer_seqs(node.inputs))
    )
    steps = values.value(node.inputs[0])
    return any(not values.varies(var) and values.size(var) > steps for var in first & others)


def break_times(node: Apply, values: Evaluator) -> Array:
    """Where an ODE's solver must start afresh, with the parameters as they are in `values`."""
    return forcing_of(node).breaks(values.value(node.inputs[1]), values.value)


class System(NamedTuple):
    """dy/dt = `slopes`, a graph of the `state`, the `time` and the ODE's own parameters."""

    state: Variable
    time: Variable
    slopes: Variable


def system_of(node: Apply) -> System:
    if getattr(node.tag, "pointfit_system", (None,))[0] is not node:
        with building():
            state, time = pt.vector(dtype="float64", shape=(node.op.n_states,)), pt.dscalar()
            slopes = stacked(node.op.func(state, time, node.inputs[1]))
        node.tag.pointfit_system = node, System(state, time, slopes)
    return node.tag.pointfit_system[1]
