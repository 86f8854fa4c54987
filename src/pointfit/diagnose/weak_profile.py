"""Traces the profile likelihood along a weak coordinate, one side at a time.

A side either falls, or stays level as far as the arithmetic can follow it. If it rises instead,
the climb was not finished, and `BetterPoint` is raised.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.newton import NewtonResult, is_quadratic, rounding_noise, trust_region_newton
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.ascent import QUICK_ITERATIONS

# Where a side is visited: in multiples of a coordinate's ordinary size, or in e-folds.
_LINEAR_OFFSETS = np.array([1e-3, 0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 4, 16, 64, 1024])
_LOG_OFFSETS, _LOG_STEP = np.array([1e-3, 0.03, 0.5, 1.5]), 2.5
_NEAR, _FAR_LINEAR, _FAR_LOG = 3.0, 4.0, 10.0  # offsets, in the same units
_SLOPE_STEP = 3e-3  # e-folds over which a real drop is seen to be smooth
_MOST_HALVINGS, _INNER_ITERATIONS, _BISECTIONS = 4, 40, 25
LEVEL, FALLS = True, False


class BetterPoint(Exception):
    """The profile found a point from which the climb should go on."""

    def __init__(self, x: Array) -> None:
        self.x = x


class Visit(NamedTuple):
    """A point of the profile, how far it is below the maximum, and how far the guess at it was."""

    x: Array
    drop: float
    guess_drop: float


@dataclass(frozen=True)
class Side:
    is_level: bool  # to its end
    is_curved: bool  # the other coordinates had to change course for it to stay level
    points: list[Array]  # the level ones
    is_blocked: bool = False  # it fell only because another coordinate reached its own limit
    fallen: Array | None = None  # the first point that is clearly lower
    reach: float = np.inf  # how far it could be followed, if not to its end

    @property
    def witnesses(self) -> list[Array]:
        """A near point and two far ones."""
        return self.points[2:3] + self.points[-2:]


class WeakProfile:
    """`regular` is `restricted` with the `weak` coordinates held, and `ascent` is its maximum.

    `ordinary` is each coordinate's curvature at the `initial` point, and `decrement` is what the
    climb had left to gain.
    """

    def __init__(
        self,
        restricted: RestrictedObjective,
        regular: RestrictedObjective,
        ascent: NewtonResult,
        weak: Array,
        initial: Array,
        ordinary: Array,
        decrement: float,
    ) -> None:
        self.restricted, self.regular, self.ascent, self.weak = restricted, regular, ascent, weak
        self.x, self.initial = regular.point(ascent.z), initial
        self.height = regular(ascent.z, 0).value
        noise = max(ascent.noise, rounding_noise(regular, ascent.z, self.height))
        # The drops up to which the profile is level, and from which it has fallen.
        doubt = tol.ROUNDING_MARGIN * max(2 * noise, 1e-14 * abs(self.height), decrement)
        self.level = max(tol.LEVEL, doubt)
        self.fallen = max(tol.FALLEN, tol.CLEAR_OF_ROUNDING * self.level)
        self.is_log, self.travel = restricted.is_log_coordinate, self.x - initial
        size = np.where(ordinary > 0, np.abs(ordinary) ** -0.5, np.maximum(np.abs(self.x), 1))
        self.unit = np.where(self.is_log, 1.0, np.maximum(np.abs(self.travel), size))
        self.hessian = restricted(self.x[restricted.free], 2).hessian
        is_finite = self.hessian is not None and np.isfinite(self.hessian.sum())
        self.is_sound = bool(is_finite and self.level < tol.TOO_ROUGH_TO_WALK)
        self._regular_at = np.searchsorted(restricted.free, regular.free)

    def direction(self, moves: Array) -> Array:
        """Move the weak coordinates by `moves`, with the others staying at their best."""
        assert self.ascent.quadratic is not None
        step, others = np.zeros(len(self.restricted.free)), self._regular_at
        step[np.searchsorted(self.restricted.free, self.weak)] = moves
        step[others] = self.ascent.quadratic.solve((self.hessian @ step)[others])
        return self.restricted.push_forward(self.x, step)

    def along(self, place: int) -> Array:
        """The `direction` of one weak coordinate. If it has not faded, those that have follow it.

        Left behind, they would be carried back from their limits, and a ridge would seem to end.
        """
        moves = np.eye(1, len(self.weak), place)[0]
        direction, follows = self.direction(moves), self.is_faded
        if self.is_faded[place] or self.is_log[self.weak[place]] or not follows.any():
            return direction
        at = np.searchsorted(self.restricted.free, self.weak[follows])
        pulls = (self.hessian @ direction[self.restricted.free])[at]
        curvatures = -self.hessian.diagonal()[at]
        moves[follows] = np.divide(pulls, curvatures, out=np.zeros(len(at)), where=curvatures > 0)
        return self.direction(moves)

    @cached_property
    def is_faded(self) -> Array:
        """For each weak coordinate: whether it is on a linear scale, with no curvature left."""
        curvatures = self.hessian.diagonal()[np.searchsorted(self.restricted.free, self.weak)]
        is_level = np.abs(curvatures) * self.unit[self.weak] ** 2 < self.fallen
        return is_level & ~self.is_log[self.weak]

    def drift(self, step: Array) -> Array:
        """How far a step moves each regular coordinate, in its conditional standard error."""
        curvatures = np.abs(self.hessian.diagonal()[self._regular_at])
        return np.abs(step[self.regular.free]) * np.sqrt(curvatures)

    def with_initial_values(self) -> Array | None:
        """The point with the weak coordinates back at the start, if it is just as high."""
        if not self.travel[self.weak].any() or self.is_log[self.weak].any():
            return None
        x = self.x + self.direction(-self.travel[self.weak])
        x[self.weak] = self.initial[self.weak]
        return x if self._drop_at(x) < tol.LEVEL / 10 else None

    def _drop_at(self, x: Array) -> float:
        return self.height - self.restricted(x[self.restricted.free], 0).value

    def visit(self, guess: Array, solve: bool = True) -> Visit:
        """The best point with the weak coordinates of `guess`."""
        there = self.regular.holding(guess, np.empty(0, int))
        z = guess[there.free]
        first = drop = np.nan_to_num(self.height - there(z, 0).value, nan=np.inf, posinf=np.inf)
        if solve and drop > self.level and len(z):
            start = z if drop < np.inf else self.ascent.z
            ascent = trust_region_newton(there, start, self.level / 100, _INNER_ITERATIONS)
            z, drop = ascent.z, self.height - ascent.value
        x = there.lift(z)
        if x is not None and drop < -tol.ROUNDING_MARGIN * self.level and self._is_real(x, drop):
            raise BetterPoint(x)
        return Visit(guess if x is None else x, drop, first)

    def advance(self, x: Array, step: Array, halvings: int = _MOST_HALVINGS) -> Visit:
        """`visit` one step on, in shorter steps if the straight one leaves the crest."""
        is_on_crest = self._drop_at(x + step) < tol.LEFT_THE_CREST
        if is_on_crest or not (halvings and len(self.regular.free)):
            return self.visit(x + step)
        middle = self.advance(x, step / 2, halvings - 1)
        if middle.drop <= self.fallen:
            middle = self.advance(middle.x, middle.x - x, halvings - 1)
        return middle._replace(guess_drop=np.inf)

    def sides(self, j: int, direction: Array, is_brief: bool) -> tuple[Side, Side]:
        """Up and down coordinate `j`. A brief trace looks at one point of each."""
        up, down = (
            self._side(j, sign * direction, is_brief, tol.PAST_THE_LAST_DIGIT) for sign in (1, -1)
        )
        # A rate that changes nothing may just be in units that are very far from the data's.
        is_idle = all(side.is_level and not side.is_curved for side in (up, down))
        if is_idle and self.is_log[j] and not is_brief:
            for sign in (1, -1):
                self._side(j, sign * direction, False, tol.WIDEST_UNITS)
        return up, down

    def _offsets(self, j: int, sign: float, is_brief: bool, length: float) -> Array:
        """`length` is how far past zero a side on a log scale goes."""
        if not self.is_log[j]:
            return (np.array([2.0]) if is_brief else _LINEAR_OFFSETS) * self.unit[j]
        if is_brief:
            return np.array([abs(self.travel[j]) + tol.SOME_WAY])
        end = length + max(0.0, -self.x[j] * sign)
        return np.concatenate([_LOG_OFFSETS, np.arange(_NEAR, end, _LOG_STEP)])

    def _side(self, j: int, direction: Array, is_brief: bool, length: float) -> Side:
        x, done, is_curved = self.x, 0.0, False
        points: list[Array] = []
        for offset in self._offsets(j, direction[j], is_brief, length):
            step = (offset - done) * direction
            found = self.visit(x + step, False) if is_brief else self.advance(x, step)
            has_turned = found.guess_drop > tol.LEFT_THE_LINE
            direction = (found.x - x) / (offset - done) if has_turned else direction
            x, done = found.x, offset
            if found.drop <= self.level:
                # Very far along a straight line, rounding alone makes a step miss it.
                is_curved |= has_turned and (self.is_log[j] or offset <= _FAR_LINEAR * self.unit[j])
                points.append(x)
                if is_curved and self.is_log[j] and self._has_arrived(x, offset):
                    return Side(LEVEL, is_curved, points, reach=offset)
            elif not found.drop <= self.fallen:
                if is_brief or self._is_a_fall(j, found, offset, is_curved):
                    is_blocked = not is_brief and self._is_blocked(x, points)
                    return Side(FALLS, is_curved, points, is_blocked, fallen=x)
                if not (self._is_inwards(j, x) and np.isfinite(found.drop)):
                    # The arithmetic has given out, so the side is level as far as can be told.
                    is_long = len(points) >= len(_LOG_OFFSETS)
                    reach = abs(points[-1][j] - self.x[j]) if is_long else np.inf
                    return Side(LEVEL, is_curved, points, reach=reach)
        return Side(LEVEL, is_curved, points)

    def ends_in_a_jump(self, j: int, side: Side) -> bool:
        """Whether a side stays level up to a jump. The way back from a limit falls gradually."""
        if self.is_log[j] or side.fallen is None or not side.points:
            return False
        level, fallen = side.points[-1], side.fallen
        along = (level - self.x) / (level[j] - self.x[j])
        for _ in range(_BISECTIONS):
            middle, drop, _ = self.visit(level + along * (fallen[j] - level[j]) / 2)
            if self.level < drop <= self.fallen:
                return False
            level, fallen = (middle, fallen) if drop <= self.level else (level, middle)
        return True

    def _is_a_fall(self, j: int, found: Visit, offset: float, is_curved: bool) -> bool:
        """Whether a drop is the model's, and not the arithmetic's."""
        x, drop, _ = found
        is_safe = (offset < _NEAR or self._is_inwards(j, x)) and self._is_above_noise(x, drop)
        if self.is_log[j] and not (is_safe or self._is_real(x, drop)):
            return False
        # Far along a curve, the other coordinates cannot always keep up.
        is_far = offset > (_FAR_LOG if self.is_log[j] else _FAR_LINEAR * self.unit[j])
        return not (is_curved and is_far) or self._is_regular(x)

    def _is_inwards(self, j: int, x: Array) -> bool:
        """Rounding and overflow lie at the ends of a scale, not on the way back to the start."""
        centres = [self.initial[j], 0.0] if self.is_log[j] else [self.initial[j]]
        return any(abs(x[j] - centre) < abs(self.x[j] - centre) for centre in centres)

    def _is_real(self, x: Array, drop: float) -> bool:
        """Whether a change far out on a log scale has a steady slope, as rounding error has not."""
        distance = np.abs(x - self.x)[self.weak[self.is_log[self.weak]]].max(initial=0)
        if not (distance and np.isfinite(drop)):
            return not distance
        step = _SLOPE_STEP / distance * (x - self.x)
        before, after = np.diff([self._drop_at(x + k * step) for k in (-1, 0, 1)])
        allowed = max(0.3 * abs(after + before), abs(drop) / tol.CLEAR_OF_ROUNDING)
        is_steady = (
            (abs(after - before) < allowed or abs(drop) > tol.PLAIN_DROP) and before and after
        )
        return bool(is_steady and self._is_above_noise(x, drop))

    def _is_above_noise(self, x: Array, drop: float) -> bool:
        noise = rounding_noise(self.restricted, x[self.restricted.free], self.height - drop)
        return bool(np.isfinite(drop) and tol.CLEAR_OF_ROUNDING * noise < abs(drop))

    def _has_arrived(self, x: Array, offset: float) -> bool:
        """Whether the trace has swept another coordinate much nearer to its own limit."""
        moved = np.abs(x - self.x) / self.unit
        end = np.where(self.is_log, offset + tol.PAST_THE_LAST_DIGIT, tol.AS_GOOD_AS_INFINITE)
        return bool((moved > end)[self.regular.free].any())

    def _is_regular(self, x: Array) -> bool:
        there = self.regular.holding(x, np.empty(0, int))
        ascent = trust_region_newton(there, x[there.free], iterations=QUICK_ITERATIONS)
        return ascent.converged and is_quadratic(there, ascent)

    def _is_blocked(self, fallen: Array, points: list[Array]) -> bool:
        """As when a + b is all that matters, a grows, and b has run down to zero."""
        moved = np.abs(fallen - (points[-1] if points else self.x))[self.regular.free]
        has_run = moved[self.regular.is_log_scale].max(initial=0) > tol.SOME_WAY
        return bool(has_run and not self._is_regular(fallen))
