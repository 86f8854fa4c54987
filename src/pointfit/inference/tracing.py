"""Follows the maximum as one or two quantities are moved away from their estimates.

The depth at a point is sqrt(2 (l_max - l)), where l is the highest value with the quantities held
there. It is nearly linear in the distance, so `Path.reach` solves for a given depth by inverse
quadratic interpolation, and bisects when that leaves the bracket. Each refit starts from a linear
extrapolation of the nearest two.

SciPy's root finders do not serve here. They need a bracket to start from and a finite value at
every point, whereas a depth may be infinite (outside the support), unknown (a failed refit) or only
an upper bound, and an end may not exist.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.verdict import certify
from pointfit.diagnose.weak_profile import BetterPoint
from pointfit.inference.axis import Axis
from pointfit.inference.quantities import Quantity
from pointfit.inference.refits import MOST_REFIT_STEPS
from pointfit.numerics.newton import NewtonResult, trust_region_newton
from pointfit.numerics.types import Array
from pointfit.objective.restricted import Constraint, RestrictedObjective
from pointfit.optimize.jumps import scan_jumps
from pointfit.optimize.maximum import Failure
from pointfit.optimize.piecewise import has_kinks

_LONGEST_LOG_STEP = 3.0  # e-folds, over which the last maximum is still a good start
_GROWTH = 2.5  # of the distance in each step, until the end is bracketed
_MOST_POINTS, _MOST_FAILURES = 200, 8  # refits for one end, and those of them that may fail
_QUICK_STEPS, _SLOW_AFTER = 40, 6  # of Newton's method; a regular refit needs under the second
_HALVINGS = 30  # of the way from the initial point to a limit, to find a start on it
_CONSTRAINT_MET = 1e-7, 1e-12  # relative to its target, and in units of the axis
_SHORT_WAY = 0.01  # share of the distance that interpolation may add without another refit
_MARGIN = 0.1  # share of a bracket, at each side, where bisection does better than interpolation
_NEARLY_WALD = 0.1  # relative gap between distance and depth, for the slope to be taken as one
_SLOWING = 0.3  # a step's gain in depth over that of the two before, on a profile that levels off


class End(NamedTuple):
    """One end of an interval.

    Its status is `ok`; `limit` if the estimate is that end; `unbounded` if the likelihood never
    falls far enough; `edge` if the support ends first; `fixed`; `failed`; or `better maximum`.
    """

    value: float
    status: str


class Path:
    """The maximum along a ray, by the distance `s`. Its depth is the root of the deviance."""

    def __init__(self, quantities: list[Quantity], axes: list[Axis], direction: Array) -> None:
        self.solution, self.axes, self.direction = quantities[0].solution, axes, direction
        solution, maximum = self.solution, self.solution.maximum
        self.known: dict[float, tuple[float, Array]] = {0.0: (0.0, maximum.x)}
        self.tangent = np.zeros(len(maximum.x))
        self.rough: set[float] = set()
        self.has_kinks = bool(maximum.active_set) or has_kinks(solution.restricted, maximum.x)
        self._may_be_saturated = bool(maximum.geometry.limits) and axes[0].coordinate is None
        self.has_jumps = any(
            c.kind == "jump" for c in solution.restricted.objective.breakpoints(maximum.x)
        )
        if all(axis.is_regular for axis in axes) and solution.covariance.root.size:
            images = np.array([axis.slopes for axis in axes]) @ solution.covariance.root
            self.tangent = solution.covariance.root @ np.linalg.lstsq(images, direction)[0]
            self.tangent[solution.restricted.objective.latent.coordinates] = 0

    def position(self, s: float) -> list[float]:
        return [
            axis.natural(axis.origin + s * d)
            for axis, d in zip(self.axes, self.direction, strict=True)
        ]

    def _restricted_at(self, s: float, x: Array) -> RestrictedObjective | None:
        x, held, constraints = x.copy(), [], []
        for axis, d in zip(self.axes, self.direction, strict=True):
            if axis.coordinate is None:
                constraints.append(
                    Constraint(axis.term, np.array([axis.natural(axis.origin + s * d)]))
                )
            else:
                x[axis.coordinate] = axis.origin + s * d
                held.append(axis.coordinate)
        restricted = self.solution.restricted.holding(x, np.array(held, int))
        if not constraints:
            return restricted
        scale = None
        if self.solution.maximum.is_regular and self.tangent.any():
            scale = 1 / np.sqrt(np.square(self.solution.covariance.root).sum(1) + 1e-300)
        if (constrained := restricted.constrained(x, constraints, scale)) is None:
            return None
        rtol, atol = _CONSTRAINT_MET[0], _CONSTRAINT_MET[1] * abs(self.axes[0].unit)
        met = (
            np.allclose(c.term.rows(constrained.origin), c.target, rtol, atol) for c in constraints
        )
        return constrained if all(met) else None

    def _guesses(self, s: float) -> Iterator[Array]:
        solved = [t for t, (depth, _) in self.known.items() if depth < np.inf]
        first, *others = sorted(solved, key=lambda t: abs(t - s))
        nearest, slope = self.known[first][1], self.tangent
        if others:
            slope = (nearest - self.known[others[0]][1]) / (first - others[0])
        strides = self.solution.restricted.strides
        leap = np.clip((s - first) * slope, -strides, strides)
        yield nearest + leap
        yield nearest
        if first and self.axes[0].coordinate is None:
            yield self.solution.maximum.x
        if self._may_be_saturated:
            yield self._retreat(self.position(s)[0])

    def _retreat(self, value: float) -> Array:
        """At a limit there is no slope to follow, so look for the value on the way to the start."""
        near, far, term = self.solution.initial, self.solution.maximum.x, self.axes[0].term
        side = term.rows(far)[0] > value
        for _ in range(_HALVINGS):
            middle = (near + far) / 2
            near, far = (near, middle) if (term.rows(middle)[0] > value) == side else (middle, far)
        return near

    def depth(self, s: float, enough: float = 0.0) -> float:
        """inf where the quantities cannot take these values; NaN where no maximum was found.

        Any point less deep than `enough` proves that the maximum is too. Where that is all that
        comes easily, as on the way to a variance of zero, its depth is returned and `s` is rough.
        """
        if s not in self.known or (s in self.rough and self.known[s][0] >= enough):
            self.known.pop(s, None)
            self.rough.discard(s)
            self.known[s] = self._solve(s, self.solution.maximum.value - enough**2 / 2)
        return self.known[s][0]

    def _solve(self, s: float, level: float) -> tuple[float, Array]:
        """A quick ascent from each guess, and the full search only if none of them settles it."""
        solution, possible = self.solution, []
        for restricted in filter(
            None, (self._restricted_at(s, guess) for guess in self._guesses(s))
        ):
            if self.has_kinks or self.has_jumps:
                if np.isfinite(restricted(restricted.origin[restricted.free], 0).value):
                    possible.append(restricted)
                continue
            ascent = _quick_ascent(restricted, level)
            # A parameter that has slid far along a log scale may be stuck on a plateau.
            slid = np.abs(ascent.z - solution.maximum.x[restricted.free]) > 2 * restricted.stride
            is_quadratic = (
                ascent.converged and ascent.quadratic and ascent.quadratic.well_conditioned
            )
            is_exact = solution.maximum.is_regular and is_quadratic and not slid.any()
            if (is_exact or ascent.value > level) and (x := restricted.lift(ascent.z)) is not None:
                if not is_exact:
                    self.rough.add(s)
                return self._depth_of(ascent.value, x)
            if ascent.value > -np.inf:
                possible.append(restricted)
        for restricted in possible:
            z = restricted.origin[restricted.free]
            top = certify(
                restricted,
                scan_jumps(restricted, z) if self.has_jumps else z,
                solution.initial,
                MOST_REFIT_STEPS,
            )
            if not (isinstance(top, Failure) or top.exact_fit):
                return self._depth_of(top.value, top.x)
        return np.nan if possible else np.inf, solution.maximum.x

    def _depth_of(self, value: float, x: Array) -> tuple[float, Array]:
        maximum = self.solution.maximum
        if (
            value
            > maximum.value + tol.HIGHER_THAN_THE_FIT + tol.ROUNDING_MARGIN * maximum.ascent.noise
        ):
            raise BetterPoint(x)
        return float(np.sqrt(2 * max(maximum.value - value, 0))), x

    def _limits(self) -> tuple[float, float]:
        """The longest step along the ray, and the distance at which to give up."""
        pairs = zip(self.axes, self.direction, strict=True)
        logs = [(axis, d) for axis, d in pairs if axis.logarithmic and d]
        if not logs:
            return np.inf, tol.UNBOUNDED_PROFILE
        longest = min(_LONGEST_LOG_STEP / abs(d) for _, d in logs)
        edge = min((axis.far_end(np.sign(d)) - axis.origin) / d for axis, d in logs)
        return longest, min(max(edge, longest), tol.UNBOUNDED_PROFILE)

    def _is_pinned_down(self, inside: float, outside: float) -> bool:
        """From an estimate near infinity, a short stretch of the ray is a long one in value."""
        if not outside - inside < tol.CLOSED_BRACKET * min(outside, tol.UNBOUNDED_PROFILE) + 1e-12:
            return False
        is_close = np.allclose(self.position(inside), self.position(outside), tol.SAME_END, 0)
        return bool(is_close or outside - inside < 1e-15 * max(outside, 1))

    def reach(self, wanted: float) -> tuple[float, str]:
        """The distance at which the depth is `wanted`."""
        longest, farthest = self._limits()
        inside, outside, s = 0.0, np.inf, min(wanted, longest)
        points, enough = [(0.0, 0.0)], max(wanted - tol.DEPTH_SHORT, 0)
        failures, climb = 0, [0.0]
        for _ in range(_MOST_POINTS):
            depth = self.depth(s, enough)
            if (failures := failures + np.isnan(depth)) > _MOST_FAILURES:
                break
            if depth < wanted and outside < np.inf and not np.isfinite(self.known[outside][0]):
                # What could not be reached from afar may be within reach from here.
                del self.known[outside]
                if (again := self.depth(outside, enough)) < wanted:
                    s, depth, outside = outside, again, np.inf
            inside, outside = (s, outside) if depth < wanted else (inside, s)
            if np.isfinite(depth) and s not in self.rough:
                points.append((s, depth))
            estimate = _interpolate(points, wanted)
            if abs(depth - wanted) < tol.DEPTH_REACHED:
                return s, "ok"
            if (
                abs(depth - wanted) < tol.DEPTH_INTERPOLATED
                and inside - tol.CLOSED_BRACKET <= estimate <= outside + tol.CLOSED_BRACKET
                and abs(estimate - s) < _SHORT_WAY * s
                and _knows_slope(points, wanted)
            ):
                return estimate, "ok"
            if self._is_pinned_down(inside, outside):
                beyond = self.known[outside][0]
                if np.isnan(beyond) or (not inside and self._may_be_saturated):
                    break
                return inside, "edge" if np.isinf(beyond) else "ok"
            if outside == np.inf:
                climb.append(depth)
                if s >= farthest or (s > _GROWTH * longest and _has_levelled(climb, wanted)):
                    return np.inf, "unbounded"
                s = min(
                    estimate if s < estimate < _GROWTH * s else _GROWTH * s, s + longest, farthest
                )
            else:
                margin = (
                    0.0 if abs(depth - wanted) < tol.DEPTH_NEAR else _MARGIN * (outside - inside)
                )
                usable = np.isfinite(depth) and inside + margin < estimate < outside - margin
                s = estimate if usable else (inside + outside) / 2
        return np.nan, "failed"


def _quick_ascent(restricted: RestrictedObjective, level: float) -> NewtonResult:
    """Once it has proved slow, it stops as soon as it is above `level`."""
    steps = count()
    return trust_region_newton(
        restricted,
        restricted.origin[restricted.free],
        tol.REFIT_CONVERGED,
        _QUICK_STEPS,
        lambda _, value: next(steps) > _SLOW_AFTER and value > level,
    )


def _has_levelled(depths: list[float], wanted: float) -> bool:
    """Whether steps along a log scale gain ever less, and too little to get there by its end."""
    if len(depths) < 4 or depths[-1] < tol.DEPTH_SHORT:
        return False
    steps = tol.END_OF_A_LOG_SCALE / _LONGEST_LOG_STEP
    last = abs(depths[-1] - depths[-2])
    return last < _SLOWING * abs(depths[-2] - depths[-4]) and last < (wanted - depths[-1]) / steps


def _knows_slope(points: list[tuple[float, float]], wanted: float) -> bool:
    """Whether a second point is near too, or the profile is as its standard error says."""
    s, depth = points[-1]
    return (
        abs(s - depth) < _NEARLY_WALD * depth
        or sum(abs(d - wanted) < tol.DEPTH_NEAR for _, d in points) > 1
    )


def _interpolate(points: list[tuple[float, float]], wanted: float) -> float:
    """The distance as a polynomial in the depth, through the three points nearest to `wanted`."""
    near = sorted(points, key=lambda point: abs(point[1] - wanted))[:3]
    if len(near) < 2 or len({depth for _, depth in near}) < len(near):
        return np.nan
    total = 0.0
    for s, depth in near:
        total += s * np.prod(
            [(wanted - other) / (depth - other) for _, other in near if other != depth]
        )
    return float(total)
