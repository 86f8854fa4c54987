"""The largest parts of a likelihood that are linear in some coefficients, with data as slopes."""

from collections.abc import Collection

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import BaseSubtensor

from pointfit.model.axes.axis_map import axis_map
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.operations import passes_through
from pointfit.model.facts.violations import scalar_name
from pointfit.model.simulation.forecast import parameters_of
from pointfit.model.structure import ModelGraph

_LINEAR = (
    *(DimShuffle, BaseSubtensor, Join, MakeVector, Reshape, Alloc, Repeat),
    *(Sum, CumOp, OpFromGraph, CheckAndRaise),
)


def linear_predictors(
    graph: ModelGraph,
    term: str,
    coefficients: Collection[str],
    effects: Collection[str],
    values: Evaluator,
) -> list[Variable]:
    """`effects` stand at their centres, so that coefficients in an effect's mean are found too."""
    own = graph.observed.get(term)
    sources = [graph.potential_sources[term]] if own is None else list(parameters_of(own.rv))
    roots = [graph.centred(root, effects) for root in graph.in_values(sources)]
    return linear_parts(graph, roots, coefficients, values)


def linear_parts(
    graph: ModelGraph, roots: list[Variable], coefficients: Collection[str], values: Evaluator
) -> list[Variable]:
    """The same for any graphs of the values. A slope is whatever `values` says does not vary."""
    axes = axis_map(graph).extended(roots)
    linear = {graph.unknowns[name].value for name in coefficients}
    reached = set(linear)
    found: dict[Variable, None] = {}
    for var in dict.fromkeys(var for root in roots for var in axes.in_order(root)):
        flow = axes.flows[var]
        if flow is None or not (moving := [each for each in flow.values if each in reached]):
            continue
        reached.add(var)
        if linear.issuperset(moving) and _is_linear(var, moving, values):
            linear.add(var)
        else:
            found |= dict.fromkeys(each for each in moving if each in linear)
    return list(found | dict.fromkeys(root for root in roots if root in linear))


def _is_linear(var: Variable, moving: list[Variable], values: Evaluator) -> bool:
    node, name = var.owner, scalar_name(var)
    if name in ("Add", "Sub", "Neg", "Second", "Cast", "Identity"):
        return True
    if name == "Switch":
        return not values.varies(node.inputs[0])
    is_dot = "Dot" in type(getattr(node.op, "core_op", node.op)).__name__
    if is_dot or name == "Mul" or (name == "TrueDiv" and moving[0] is node.inputs[0]):
        return sum(map(values.varies, node.inputs)) == 1
    return passes_through(node) or isinstance(node.op, _LINEAR)
