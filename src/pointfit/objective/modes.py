"""The conditional mode of the effects, by Newton's method.

Where a factorisation costs many gradients, the last one serves for as long as each of its steps
still gains two digits (the chord method). The factor that is returned is always a fresh one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.cholesky import Factor
from pointfit.numerics.types import Array
from pointfit.objective.effects import Effects, Inner

_EXACT = 1e-19  # decrement for each effect; the log-determinant is not stationary in them
_NEAR_ROUNDING = 1e-11  # a decrement below this that no longer falls fast is rounding error
_MOST_CANCELLATION = 1e9  # in the pivots, which leaves the log-determinant good to 1e-7
_MOST_STEPS = 100
_MOST_IDLE_STEPS = 3  # that gain nothing, which rounding then limits
_CHORD_RATE = 0.03  # of the decrement from one step to the next
_WORK_OF_A_ROW = 2000  # floating-point operations of BLAS that take as long as one row's gradient
_WORK_OF_A_CALL = 2e7
_LINEAR_SHARE = 0.1  # of the longest step in a log scale, over which the mode moves along a line


class Peak(NamedTuple):
    """The point with its effects at their mode, the joint density there, and its curvature."""

    x: Array
    value: float
    factor: Factor


class Tangent(NamedTuple):
    """The slope of the mode in the `free` coordinates, which foretells where a search will end."""

    free: Array
    slopes: Array

    @classmethod
    def through(cls, moves: Array, free: Array, effects: Array) -> "Tangent":
        """By least squares, from short moves of all the coordinates between one mode and others."""
        units = np.abs(moves[:, free]).max(0) + 1e-300
        inverse = np.linalg.pinv(moves[:, free] / units)
        return cls(free, (inverse @ moves[:, effects]).T / units)

    def shift(self, move: Array, strides: Array) -> Array | float:
        is_near = np.all(np.abs(move[self.free]) < _LINEAR_SHARE * strides[self.free])
        return self.slopes @ move[self.free] if is_near else 0.0


class ModeFinder:
    """`limit` is the longest step in each of the effects, which lie at `coordinates`."""

    def __init__(self, effects: Effects, coordinates: Array, limit: Array) -> None:
        self.effects, self.coordinates, self.limit = effects, coordinates, limit
        self._factored: tuple[Inner, Factor | None] | None = None

    def _factor(self, at: Inner) -> Factor | None:
        known = self._factored
        if (
            known is None
            or known[0].pattern is not at.pattern
            or not np.array_equal(known[0].negative_hessian, at.negative_hessian)
        ):
            known = self._factored = at, at.pattern.factor(at.negative_hessian)
        return known[1]

    def _chords(
        self, inner: Callable[[Array], Inner], u: Array, at: Inner, factor: Factor | None
    ) -> tuple[Array, Inner]:
        worthwhile = _WORK_OF_A_CALL + _WORK_OF_A_ROW * self.effects.count
        if factor is None or self.effects.is_quadratic or factor.work < worthwhile:
            return u, at
        previous = np.inf
        while True:
            step = factor.solve(at.gradient)
            decrement = float(step @ at.gradient)
            is_quick = _EXACT * len(u) / 10 < decrement < _CHORD_RATE * previous
            if not is_quick or np.any(np.abs(step) > self.limit):
                break
            if not _is_no_lower(there := inner(u + step), at):
                break
            u, at, previous = u + step, there, decrement
        return u, at

    def solve(self, x: Array, last: Peak | None, shift: Array | float, start: Array) -> Peak | None:
        """From the `last` mode with its expected `shift`, or else from the effects `start`.

        None if there is no regular mode.
        """
        inner = self.effects.given(x)
        if last is None:
            return self._climb(x, inner, start, inner(start), None)
        u = last.x[self.coordinates] + shift
        warm = inner(u)
        guesses: list[tuple[Array, Inner | None, Factor | None]]
        guesses = [(u, warm, last.factor), (start, None, None)]
        # After a leap in a scale, the last mode may lie far up an exponential wall.
        if not warm.value > last.value - len(u):
            guesses[1] = start, (cold := inner(start)), None
            guesses = guesses if warm.value > cold.value else guesses[::-1]
        climbs = (self._climb(x, inner, u, at or inner(u), factor) for u, at, factor in guesses)
        return next(filter(None, climbs), None)

    def _climb(
        self, x: Array, inner: Callable[[Array], Inner], u: Array, at: Inner, factor: Factor | None
    ) -> Peak | None:
        previous, idle = np.inf, 0
        for _ in range(_MOST_STEPS):
            if not np.isfinite(at.value + at.gradient.sum() + at.negative_hessian.sum()):
                return None
            u, at = self._chords(inner, u, at, factor)
            factor = self._factor(at)
            step = (factor or damped_factor(at)).solve(at.gradient)
            decrement = float(step @ at.gradient)
            exact = self.effects.is_quadratic and decrement < 1e-2
            if exact or decrement < _EXACT * len(u) or previous / 100 < decrement < _NEAR_ROUNDING:
                point = x.copy()
                point[self.coordinates] = u + step
                if factor is None or factor.cancellation > _MOST_CANCELLATION:
                    return None
                return Peak(point, at.value + decrement / 2, factor)
            step, previous = np.clip(step, -self.limit, self.limit), decrement
            for attempt in range(20):
                if _is_no_lower(there := inner(u + step), at):
                    break
                step = step / (2 if attempt < 3 else 8)
            else:
                return None
            is_far = not attempt and decrement > len(u) and np.isinf(self.limit).all()
            if is_far and there.value - at.value > tol.EXPONENTIAL_TAIL * decrement / 2:
                while (farther := inner(u + 2 * step)).value > there.value:
                    step, there = 2 * step, farther
            idle += attempt > 0 and there.value < at.value + 1e-3 * decrement
            if idle > _MOST_IDLE_STEPS:
                return None
            u, at = u + step, there
        return None


def _is_no_lower(there: Inner, at: Inner) -> bool:
    return bool(there.value > at.value - 1e-11 * (1 + abs(at.value)))


def damped_factor(at: Inner) -> Factor:
    """A positive definite stand-in, for climbing where the density is not concave."""
    diagonal = at.pattern.diagonal
    scale = np.abs(at.negative_hessian[diagonal])
    scale = np.where(scale > 0, scale, 1.0)
    damping, negative_hessian = 1e-3, at.negative_hessian.copy()
    while True:
        negative_hessian[diagonal] = scale * (1 + damping)
        if (factor := at.pattern.factor(negative_hessian)) is not None:
            return factor
        damping *= 8
