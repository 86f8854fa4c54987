"""The second opinion on a recursion: each of some steps, from our own state before it.

PyMC's graph would take seconds to run a long series, and in a chaotic one rounding alone would
part the two. If the start and every step agree, so does the whole.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from scipy.integrate import solve_ivp

from pointfit.algebra.native.ode import Function, piecewise, time_margin
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.reference import Reference
from pointfit.model.evaluation.steps import depths, step_of
from pointfit.model.recursions.bodies import break_times, initial_values, system_of
from pointfit.numerics.types import Array

# Our values, PyMC's, and a function that gives PyMC's again under perturbed rounding.
type Comparison = tuple[Array, Array, Callable[[], ArrayLike]]

_STEPS = 8  # that are checked, spread over the series
_SOLVER_ERROR = 1e-9  # relative, in each step of the solution that checks an ODE's


def compare_steps(
    trajectories: dict[Variable, Array],
    values: Evaluator,
    reference: Callable[[Variable], Reference],
) -> Iterator[Comparison]:
    """`values` must hold the trajectories, in which NaN marks what was not computed."""
    for node in dict.fromkeys(var.owner for var in trajectories):
        compare = _of_scan if isinstance(node.op, Scan) else _of_ode
        yield from compare(node, trajectories, values, reference)


def _comparison(ours: Array, graph: Reference, values: Evaluator) -> Comparison:
    size = np.size(ours)  # the initial values may be followed by room for the steps

    def perturbed() -> ArrayLike:
        return [own[:size] for own in graph.perturbed(values, None)]

    return np.ravel(ours), graph.run(values, None)[:size], perturbed


def _of_scan(
    node: Apply,
    trajectories: dict[Variable, Array],
    values: Evaluator,
    reference: Callable[[Variable], Reference],
) -> Iterator[Comparison]:
    step = step_of(node)
    outputs = [(trajectories[node.outputs[k]], depth) for k, depth in enumerate(depths(node))]
    for number, (ours, depth) in enumerate(outputs):
        if depth:
            yield _comparison(ours[:depth], reference(initial_values(node, number)), values)
    last = int(values.value(node.inputs[0])) - 1
    for time in np.unique(np.linspace(0, last, _STEPS).astype(int)):
        for var, (array, offset) in step.reads.items():
            values.declare(var, values.value(array)[time + offset])
        for (ours, depth), result in zip(outputs, step.results, strict=True):
            yield _comparison(ours[time + depth], reference(result), values)


def _of_ode(
    node: Apply,
    trajectories: dict[Variable, Array],
    values: Evaluator,
    reference: Callable[[Variable], Reference],
) -> Iterator[Comparison]:
    """The first interval and the last."""
    system, times = system_of(node), np.array([node.op.t0, *node.op.times], float)
    states = np.vstack([values.value(node.inputs[0]), trajectories[node.outputs[0]]])
    graph, breaks = reference(system.slopes), break_times(node, values)
    margin = time_margin(times) if len(breaks) else 0

    def slopes(state: Array, time: float) -> Array:
        values.declare(system.state, state)
        values.declare(system.time, np.float64(time))
        return graph.run(values, None)

    def solved(first: int, error: float) -> Array:
        def solver(confine: Callable[[Function], Function], start: Array, stops: Array) -> Array:
            own, errors = confine(slopes), {"rtol": error, "atol": error**2}
            found = solve_ivp(lambda t, y: own(y, t), stops[[0, -1]], start, "LSODA", **errors)
            return np.tile(found.y[:, -1], (len(stops) - 1, 1))

        return piecewise(solver, states[first], times[first : first + 2], breaks, margin)[0]

    for first in {0, len(times) - 2}:
        if times[first] != times[first + 1] and np.isfinite(states[first]).all():
            coarser = partial(solved, first, 10 * _SOLVER_ERROR)
            yield states[first + 1], solved(first, _SOLVER_ERROR), coarser
