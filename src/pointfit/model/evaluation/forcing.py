"""The times at which an ODE's solver must stop and start again.

An adaptive solver takes long steps where the solution is calm, and would pass over a short dose
without seeing it. So each part of the equations that reads time but not the state is searched
for the times at which it switches or peaks.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import Ceil, Floor, IntDiv, RoundHalfAwayFromZero, RoundHalfToEven, Sign, Trunc
from scipy.integrate import odeint

import pointfit.tolerances as tol
from pointfit.algebra.native.ode import Function, piecewise, time_margin
from pointfit.model.building import building
from pointfit.numerics.types import Array

type Signal = Callable[[Array], Array]  # of an array of times

_STEPWISE = (Ceil, Floor, IntDiv, RoundHalfAwayFromZero, RoundHalfToEven, Sign, Trunc)
_GRID = 2**14  # intervals that are searched
_PARTS, _ZOOMS = 64, 7  # each zoom cuts a bracket into so many parts, which ends near rounding


class Forcing:
    """The parts of the equations that read the time but not the state, inputs first."""

    def __init__(self, op: DifferentialEquation, runner: Callable[[Apply], Callable]) -> None:
        self.op, self._runner = op, runner
        self._times = np.array([op.t0, *op.times], float)
        with building():
            state, time = pt.vector(dtype="float64", shape=(op.n_states,)), pt.dscalar()
            self._theta, self._clock = pt.vector(dtype="float64", shape=(op.n_theta,)), pt.dvector()
            parts = _without_state(stacked(op.func(state, time, self._theta)), state, time)
            self._graphs = vectorize_graph(parts, {time: self._clock}) if parts else []
        self._locators = [_switches if _is_stepwise(part) else _peaks for part in parts]
        behind = list(ancestors(self._graphs))
        self._shared = [var for var in behind if isinstance(var, SharedVariable)]
        self._reads_theta = self._theta in behind
        self._last: tuple[list[bytes], Array] | None = None

    def breaks(self, theta: Array, data: Callable[[Variable], Array]) -> Array:
        """In increasing order. One that is an observed time, but for rounding, is exactly that."""
        given = {var: data(var) for var in self._shared}
        given |= {self._theta: theta} if self._reads_theta else {}
        key, last = [np.asarray(value).tobytes() for value in given.values()], self._last
        if last is None or last[0] != key:
            last = self._last = key, self._search(given)
        return last[1]

    def _search(self, given: dict[Variable, Array]) -> Array:
        grid, found = np.linspace(self._times.min(), self._times.max(), _GRID + 1), [np.empty(0)]
        # Inner parts come first: `t % 24 < 0.001` is seen once the grid has the jumps of `t % 24`.
        with np.errstate(all="ignore"):
            for graph, locate in zip(self._graphs, self._locators, strict=True):
                for signal in self._signals(graph, given):
                    brackets = locate(signal, grid)
                    grid = np.union1d(grid, brackets) if brackets.size else grid
                    found.append(brackets[:, 1])
        return _distinct(np.concatenate(found), np.unique(self._times))

    def _signals(self, graph: Variable, given: dict[Variable, Array]) -> list[Signal]:
        """One for each element of the part."""
        steps = [(node, self._runner(node)) for node in toposort([graph])]

        def table(at: Array) -> Array:
            known = {**given, self._clock: at.ravel()}
            for node, run in steps:
                inputs = [v.data if isinstance(v, Constant) else known[v] for v in node.inputs]
                known.update(zip(node.outputs, run(*inputs), strict=True))
            return np.reshape(known[graph], (at.size, -1))

        def signal(column: int, at: Array) -> Array:
            return table(at)[:, column].reshape(at.shape).astype(float)

        return [partial(signal, column) for column in range(table(self._times[:1]).size)]

    def solve(self, first: Array, theta: Array) -> list[Array]:
        """The state and sensitivities by PyMC's own equations and solver, from break to break."""
        op, breaks = self.op, self.breaks(theta, SharedVariable.get_value)
        if not len(breaks):
            return list(op._simulate(first, theta))
        slopes = partial(op._system, p=np.r_[first, theta])

        def solver(confine: Callable[[Function], Function], start: Array, stops: Array) -> Array:
            return odeint(confine(slopes), start, stops)[1:]

        start, margin = np.r_[first, op._sens_ic], time_margin(self._times)
        found = piecewise(solver, start, self._times, breaks, margin)
        states, sensitivities = np.split(found, [op.n_states], axis=1)
        return [states, sensitivities.reshape(op.n_times, op.n_states, -1)]


def stacked(slopes: Variable | Sequence[Variable]) -> Variable:
    """What a user's right-hand side returns, as a vector."""
    return pt.stack(slopes) if isinstance(slopes, Sequence) else pt.atleast_1d(slopes)


def _without_state(slopes: Variable, state: Variable, time: Variable) -> list[Variable]:
    timed, moving, found = {time}, {state}, []
    for node in toposort([slopes]):
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
        elif not timed.isdisjoint(node.inputs):
            timed.update(node.outputs)
            found += [var for var in node.outputs if isinstance(var, pt.TensorVariable)]
    return found


def _is_stepwise(var: Variable) -> bool:
    is_rounded = isinstance(getattr(var.owner.op, "scalar_op", None), _STEPWISE)
    return is_rounded or not var.dtype.startswith("float")


def _switches(signal: Signal, grid: Array) -> Array:
    """The times just before and after each change of value."""
    at = np.flatnonzero(np.abs(np.diff(signal(grid))) > 0)
    brackets = np.column_stack([grid[at], grid[at + 1]])
    for _ in range(_ZOOMS if len(at) else 0):
        points = np.linspace(brackets[:, 0], brackets[:, 1], _PARTS + 1, axis=1)
        first = (np.diff(signal(points)) != 0).argmax(1)
        brackets = np.take_along_axis(points, first[:, None] + [0, 1], 1)
    return brackets


def _peaks(signal: Signal, grid: Array) -> Array:
    """The times just before and after each local maximum or minimum."""
    heights = signal(grid)
    changes = np.diff(heights)
    size = np.abs(heights[np.isfinite(heights)]).max(initial=0)
    moving = np.flatnonzero(np.abs(changes) > tol.STEADY_INPUT * size)
    signs = np.sign(changes[moving])
    at = np.flatnonzero(np.diff(signs))
    brackets = np.column_stack([grid[moving[at]], grid[moving[at + 1] + 1]])
    for _ in range(_ZOOMS if len(at) else 0):
        points = np.linspace(brackets[:, 0], brackets[:, 1], _PARTS + 1, axis=1)
        best = (signs[at, None] * signal(points)).argmax(1)
        brackets = np.take_along_axis(points, np.clip(best[:, None] + [-1, 1], 0, _PARTS), 1)
    return brackets


def _distinct(breaks: Array, times: Array) -> Array:
    """A solver cannot take a step that is as short as rounding."""
    gap = 4 * time_margin(times)
    nearest = times[np.searchsorted((times[1:] + times[:-1]) / 2, breaks)]
    breaks = np.unique(np.where(np.abs(breaks - nearest) <= gap, nearest, breaks))
    return breaks[np.diff(breaks, prepend=-np.inf) > gap]
