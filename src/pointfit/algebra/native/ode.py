"""A stage that integrates a system of differential equations with its sensitivities.

The derivatives of the state obey the derivatives of the equations, which the compiled right-hand
side gives lane by lane. LSODA integrates all of them together under error control, by Adams's
method. If it finds the system stiff, VODE's backward differentiation takes over, with the Jacobian
of the state for each sensitivity too. LSODA's own stiff method needs ten times as many calls on
Robertson's problem when it is given a banded Jacobian.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise

import numpy as np
from scipy.integrate import ODEintWarning, ode, odeint

import pointfit.tolerances as tol
from pointfit.algebra.native.instructions import LANES
from pointfit.algebra.native.loops import PLANES, compile_loop
from pointfit.algebra.native.stages import Records, Ring, Stage
from pointfit.numerics.types import Array

type Function = Callable[[Array, float], Array]  # of the vector and the time
# From a wrapper that keeps a function within one piece, the first vector, and the times to stop at.
type Solver = Callable[[Callable[[Function], Function], Array, Array], Array]

_NEGLIGIBLE = 1e-7  # share of the initial state's size below which an error counts as absolute
_FIRST_STEP = 1e-6  # share of the shortest time scale
# Calls of the right-hand side. A search may try rates at which the solution spins without end.
_SPARE_CALLS, _CALLS_PER_TIME = 20_000, 500
_MARGIN = 1e-12  # share of the largest time within which a break is located
_CHECKED = 16  # one call in so many is checked for that, and for a result that is not finite


class _UndefinedError(Exception):
    """The right-hand side is not finite, or the solution changes too fast to be followed."""


class _StiffError(Exception):
    """LSODA has asked for a Jacobian."""


def _found_stiff(*_: object) -> None:
    raise _StiffError


def time_margin(times: Array) -> float:
    return _MARGIN * float(np.abs(times).max())


def piecewise(solver: Solver, start: Array, times: Array, breaks: Array, margin: float) -> Array:
    """The solution at each of the times after the first, with a fresh start at each break."""
    inner = breaks[(breaks > times.min()) & (breaks < times.max())]
    found = np.tile(start, (len(times) - 1, 1))
    for ends in pairwise([times[0], *(inner if times[0] < times[-1] else inner[::-1]), times[-1]]):
        low, high = sorted(ends)
        is_in = (times[1:] >= low) & (times[1:] <= high)
        stops = np.r_[ends[0], times[1:][is_in], ends[1]]
        solution = solver(partial(_confined, low + margin, high - margin), start, stops)
        found[is_in], start = solution[:-1], solution[-1]
    return found


def _confined(low: float, high: float, function: Function) -> Function:
    """A solver steps past the end of a piece and interpolates, so it must not see the next one."""
    return lambda y, time: function(y, min(max(time, low), high))


@dataclass(frozen=True, eq=False)
class Integration(Stage):
    """Step i goes from `times[i]` to `times[i + 1]`. The body is the right-hand side.

    Its last two records are a scratch one, where it reads the state and then the time, and the
    solution at the start of the step. The solver starts afresh at each of the `breaks`.
    """

    times: Array
    breaks: Array

    @classmethod
    def of(
        cls, slopes: Stage, scratch: Ring, solution: Ring, times: Array, breaks: Array
    ) -> "Integration":
        records = (*slopes.records, Records(scratch, "fixed", 0), Records(solution, "shifted", 0))
        body = slopes.body._replace(records=tuple(own.addressing for own in records))
        return cls(body, records, slopes.columns, len(times) - 1, times, breaks)

    def solver(
        self, values: Array, tangents: Array, table: Array, strong_zeros: bool
    ) -> Callable[[int, int], None]:
        """What runs a block of steps in this memory."""
        return _Solver(self, values, tangents, table, strong_zeros).run


class _Solver:
    """LSODA's vector has the state, and then one copy of its shape for each plane and lane."""

    def __init__(
        self, stage: Integration, values: Array, tangents: Array, table: Array, strong_zeros: bool
    ) -> None:
        self.stage, self.values, self.tangents, self.table = stage, values, tangents, table
        self.loop = compile_loop(stage.body, PLANES.index(tangents.shape[2]), strong_zeros, True)
        self.size, place = len(stage.body.outputs), 4 * len(stage.records)
        self.scratch, self.solution, self.mask = table[[place - 8, place, place + 1]].tolist()
        self.lanes = np.moveaxis(tangents, 1, -1)

    def _memory(self, tangents: Array) -> tuple[int, ...]:
        arrays = (self.values, tangents, self.table)
        return len(tangents), len(self.values), *(array.ctypes.data for array in arrays)

    def _cells(self, first: int) -> tuple[Array, Array]:
        return self.values[first : first + self.size], self.lanes[..., first : first + self.size]

    def _record(self, number: int) -> tuple[Array, Array]:
        return self._cells(self.solution + (number & self.mask) * self.size)

    def run(self, first: int, end: int) -> None:
        size, memory = self.size, self._memory(self.tangents)
        (state, lanes), (slope, slopes) = self._cells(self.scratch), self._record(first + 1)
        start = np.concatenate([own.ravel() for own in self._record(first)])
        given, result = np.empty_like(start), np.empty_like(start)
        given_state, given_lanes = given[:size], given[size:].reshape(lanes.shape)
        result_state, result_lanes = result[:size], result[size:].reshape(lanes.shape)
        stops = end - first + len(self.stage.breaks)
        calls, most = count(), _SPARE_CALLS + _CALLS_PER_TIME * stops
        clock, run = (
            self.values[self.scratch + size :].data,
            self.loop.bound(first, first + 1, *memory),
        )

        # The solver spends most of its time here, so every view is made beforehand.
        def derivative(y: Array, time: float) -> Array:
            clock[0] = time  # type: ignore[call-overload]
            if lanes.size:
                given[...] = y
                state[...], lanes[...] = given_state, given_lanes
                run()
                result_state[...], result_lanes[...] = slope, slopes
            else:
                state[...] = y
                run()
                result[...] = slope
            if not (call := next(calls)) % _CHECKED and not (
                call < most and result @ result < np.inf
            ):
                raise _UndefinedError
            return result

        def jacobian(y: Array, time: float) -> Array:
            state[:], self.values[self.scratch + size] = y[:size], time
            return np.tile(self._bands(first), len(y) // size)

        solution = self._solve(derivative, jacobian, start, first, end)
        records = np.arange(first + 1, end + 1)[-self.mask - 1 :] & self.mask  # those that are kept
        cells, kept = (
            self.solution + records[:, None] * size + np.arange(size),
            solution[-len(records) :],
        )
        self.values[cells] = kept[:, :size]
        self.lanes[..., cells] = np.moveaxis(kept[:, size:].reshape(len(kept), *lanes.shape), 0, -2)

    def _solve(
        self,
        derivative: Function,
        jacobian: Function,
        start: Array,
        first: int,
        end: int,
    ) -> Array:
        """The vector at the end of each step; NaN if the solution does not get that far."""
        is_state = np.arange(len(start)) < self.size
        relative = np.where(is_state, tol.ODE_STATE_ERROR, tol.ODE_SENSITIVITY_ERROR)
        floor = np.where(is_state, _NEGLIGIBLE, 1) * (np.abs(start[is_state]).max() or 1)
        times = self.stage.times[first : end + 1]
        errors = {"rtol": relative, "atol": relative * floor}

        def solver(confine: Callable[[Function], Function], start: Array, stops: Array) -> Array:
            return _integrate(confine(derivative), confine(jacobian), start, stops, errors)

        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
                if not len(self.stage.breaks):
                    return _integrate(derivative, jacobian, start, times, errors)
                margin = time_margin(self.stage.times)
                return piecewise(solver, start, times, self.stage.breaks, margin)
        except (ODEintWarning, UserWarning, _UndefinedError):  # how the two solvers give up
            return np.full((end - first, len(start)), np.nan)

    def _bands(self, step: int) -> Array:
        """The Jacobian at the scratch state, by diagonals."""
        size, each = self.size, np.arange(self.size)
        tangents = np.zeros((-(-size // LANES), len(self.values), LANES))
        tangents[each // LANES, self.scratch + each, each % LANES] = 1
        compile_loop(self.stage.body, 1, True, True).run(step, step + 1, *self._memory(tangents))
        rows = self.solution + (step + 1 & self.mask) * size + each[:, None]
        bands = np.zeros((2 * size - 1, size))
        bands[each[:, None] - each + size - 1, each] = tangents[each // LANES, rows, each % LANES]
        return bands


def _integrate(
    derivative: Function, jacobian: Function, start: Array, times: Array, errors: dict[str, Array]
) -> Array:
    # LSODA starts as if the system were not stiff, and its own first step may be unstable.
    span, rate = times[-1] - times[0], np.abs(jacobian(start, times[0])).max()
    step = _FIRST_STEP * span / (1 + abs(span) * np.nan_to_num(rate, posinf=0))
    options = errors | {"h0": step, "mxstep": _SPARE_CALLS, "ml": 0, "mu": 0}
    try:
        return odeint(derivative, start, times, Dfun=_found_stiff, **options)[1:]
    except _StiffError:
        return _by_backward_differences(derivative, jacobian, start, times, errors)


def _by_backward_differences(
    derivative: Function, jacobian: Function, start: Array, times: Array, errors: dict[str, Array]
) -> Array:
    """VODE does not stop at an exception, so after one it gets zeros, with which it soon ends."""
    raised: list[BaseException] = []
    bands = jacobian(start, times[0])

    def guarded(function: Function, like: Array) -> Callable[[float, Array], Array]:
        def call(time: float, y: Array) -> Array:
            try:
                return np.zeros_like(like) if raised else function(y, time)
            except BaseException as error:
                raised.append(error)
                return np.zeros_like(like)

        return call

    solver, width = ode(guarded(derivative, start), guarded(jacobian, bands)), len(bands) // 2
    solver.set_integrator(
        "vode", method="bdf", nsteps=_SPARE_CALLS, lband=width, uband=width, **errors
    )
    solver.set_initial_value(start, times[0])
    solution = []
    for time in times[1:]:
        try:
            solution.append(np.array(solver.y if time == solver.t else solver.integrate(time)))
        finally:
            if raised:
                raise raised[0]
    return np.array(solution)
