"""Follows the maximum as one or two quantities are moved away from their estimates."""

from typing import NamedTuple

import numpy as np

from pointfit.errors import ModelError
from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.jumps import scan_jumps
from pointfit.estimation.verdict import Failure, certify
from pointfit.estimation.walks import BetterPoint
from pointfit.inference.quantities import Quantity
from pointfit.inference.uncertainty import Link
from pointfit.numerics.newton import ascend
from pointfit.numerics.types import Array, dense
from pointfit.objective.face import Constraint, Face

_LONGEST_LOG_STEP = 3.0


class End(NamedTuple):
    """One end of an interval.

    Its status is `ok`; `limit` if the estimate is that end; `unbounded` if the likelihood never
    falls far enough; `edge` if the support ends first; `fixed`; `failed`; or `better maximum`.
    """

    value: float
    status: str


class Axis:
    """One quantity, on a scale where it can take any value."""

    def __init__(self, quantity: Quantity, by_link: bool = False) -> None:
        solution, self.term = quantity.solution, quantity.term
        self.x, face, problem = solution.maximum.x, solution.face, solution.problem
        slopes = dense(self.term.jacobian(solution.x))[0]
        if np.isin(np.flatnonzero(slopes), face.objective.hidden).any():
            raise ModelError(
                f"`{quantity.labels[0]}` depends on integrated effects, which have no profile likelihood."
            )
        self.link = Link(*quantity.bounds())
        own, moved = problem.graph.unknowns.get(quantity.name or ""), np.flatnonzero(slopes)
        self.coordinate: int | None = None
        if (
            own
            and not by_link
            and quantity.rows is not None
            and getattr(own.transform, "ndim_supp", 0) == 0
        ):
            j = problem.parameters.spans[own.name][quantity.rows[0]]
            if set(moved) <= {j} and j in face.free:
                self.coordinate = j
        if self.coordinate is None:
            self.logarithmic = bool(self.link.below[0] or self.link.above[0])
            value = self.term.rows(self.x)
            self.origin = float(
                np.clip(
                    self.link.forward(value)[0],
                    *(-36, 36) if self.logarithmic else (-np.inf, np.inf),
                )
            )
            self.slopes = slopes * np.nan_to_num(self.link.slope(value), posinf=0)
        else:
            self.logarithmic = bool(np.isfinite(face.strides[self.coordinate]))
            self.origin, self.slopes = (
                self.x[self.coordinate],
                np.eye(1, len(slopes), self.coordinate)[0],
            )
        self.is_fixed = (
            not dense(face.pull(self.x, self.slopes[None])).any() and solution.maximum.is_regular
        )
        self.sign = (
            1.0 if self.natural(self.origin + 40) >= self.natural(self.origin - 40) else -1.0
        )
        se = float(np.sqrt(solution.spread.variances(self.slopes[None])[0]))
        reading = quantity.read()
        self.is_regular = bool(reading.se[0] > 0 and se > 0)
        self.estimate = float(reading.estimate[0])
        travel = abs(self.slopes @ (self.x - solution.anchor))
        self.unit = (
            se
            if self.is_regular
            else 1.0
            if self.logarithmic
            else (travel or abs(self.origin) or 1.0) / 16
        )

    def natural(self, t: float) -> float:
        if self.coordinate is None:
            return float(self.link.backward(np.array([t]))[0])
        x = self.x.copy()
        x[self.coordinate] = t
        return float(self.term.rows(x)[0])


class Path:
    """The maximum along a ray, by the distance `s`; its depth is the signed root of the deviance."""

    def __init__(self, quantities: list[Quantity], axes: list[Axis], direction: Array) -> None:
        self.solution, self.axes, self.direction = quantities[0].solution, axes, direction
        solution, maximum = self.solution, self.solution.maximum
        self.known: dict[float, tuple[float, Array]] = {0.0: (0.0, maximum.x)}
        self.tangent = np.zeros(len(maximum.x))
        self.is_smooth = maximum.is_regular and not has_kinks(solution.face, maximum.x)
        self.has_jumps = any(c.kind == "jump" for c in solution.face.objective.corners(maximum.x))
        if all(axis.is_regular for axis in axes) and solution.spread.root.size:
            images = np.array([axis.slopes for axis in axes]) @ solution.spread.root
            self.tangent = solution.spread.root @ np.linalg.lstsq(images, direction)[0]
            self.tangent[solution.face.objective.hidden] = 0

    def position(self, s: float) -> list[float]:
        return [
            axis.natural(axis.origin + s * d)
            for axis, d in zip(self.axes, self.direction, strict=True)
        ]

    def _face(self, s: float, x: Array) -> Face | None:
        x, held, constraints = x.copy(), [], []
        for axis, d in zip(self.axes, self.direction, strict=True):
            if axis.coordinate is None:
                constraints.append(
                    Constraint(axis.term, np.array([axis.natural(axis.origin + s * d)]))
                )
            else:
                x[axis.coordinate] = axis.origin + s * d
                held.append(axis.coordinate)
        face = self.solution.face.holding(x, np.array(held, int))
        if not constraints:
            return face
        scale = (
            1 / np.sqrt(np.square(self.solution.spread.root).sum(1) + 1e-300)
            if self.is_smooth and self.tangent.any()
            else None
        )
        found = face.constrained(x, constraints, scale)
        met = found and all(
            np.allclose(c.term.rows(found.origin), c.target, 1e-7, 1e-12 * abs(self.axes[0].unit))
            for c in constraints
        )
        return found if met else None

    def _guesses(self, s: float) -> list[Array]:
        solved = sorted(
            (t for t, (depth, _) in self.known.items() if depth < np.inf), key=lambda t: abs(t - s)
        )
        nearest = self.known[solved[0]][1]
        slope = (
            self.tangent
            if len(solved) == 1
            else (nearest - self.known[solved[1]][1]) / (solved[0] - solved[1])
        )
        leap = np.clip(
            (s - solved[0]) * slope, -self.solution.face.strides, self.solution.face.strides
        )
        return [nearest + leap, nearest]

    def depth(self, s: float) -> float:
        """inf where the quantities cannot take these values, and NaN where no maximum was found."""
        if s not in self.known:
            self.known[s] = np.inf, self.solution.maximum.x
            for guess in self._guesses(s):
                face = self._face(s, guess)
                found = None if face is None else self._maximise(face)
                if found is not None:
                    self.known[s] = found
                    if not np.isnan(found[0]):
                        break
        return self.known[s][0]

    def _maximise(self, face: Face) -> tuple[float, Array] | None:
        solution, z = self.solution, face.origin[face.free]
        value, x, top = np.nan, face.origin, solution.maximum.value
        if self.is_smooth:
            summit = ascend(face, z, 1e-6, 40)
            if summit.value == -np.inf:
                return None
            # A parameter that has slid far along a log scale may be stuck on a plateau.
            slid = np.abs(summit.z - solution.maximum.x[face.free]) > 2 * face.stride
            if summit.converged and summit.curvature and summit.curvature.plain and not slid.any():
                value, x = summit.value, face.point(summit.z)
        elif not np.isfinite(face(z, 0).value):
            return None
        if np.isnan(value):
            found = certify(
                face, scan_jumps(face, z) if self.has_jumps else z, solution.anchor, 100
            )
            if isinstance(found, Failure) or found.exact_fit:
                return np.nan, x
            value, x = found.value, found.x
        if value > top + 1e-5 + 10 * solution.maximum.summit.noise:
            raise BetterPoint(x)
        return float(np.sqrt(2 * max(top - value, 0))), x

    def reach(self, wanted: float) -> tuple[float, str]:
        """The distance at which the depth is `wanted`."""
        pairs = list(zip(self.axes, np.abs(self.direction), strict=True))
        longest = min(
            _LONGEST_LOG_STEP / d if axis.logarithmic and d else np.inf for axis, d in pairs
        )
        farthest = min(
            1e7,
            *(
                (36 - axis.origin * np.sign(k)) / d if axis.logarithmic and d else np.inf
                for (axis, d), k in zip(pairs, self.direction, strict=True)
            ),
        )
        farthest = max(farthest, min(longest, 1e7)) if abs(farthest) < 1e7 else farthest
        inside, outside, s = 0.0, np.inf, min(wanted, longest)
        points = [(0.0, 0.0)]
        for _ in range(120):
            depth = self.depth(s)
            inside, outside = (s, outside) if depth < wanted else (inside, s)
            if np.isfinite(depth):
                points.append((s, depth))
            estimate = _interpolate(points, wanted)
            if (
                abs(depth - wanted) < 3e-3
                and inside - 1e-9 <= estimate <= outside + 1e-9
                and abs(estimate - s) < 0.01 * s
            ):
                return estimate, "ok"
            if outside - inside < 1e-9 * min(outside, 1e7) + 1e-12:
                beyond = self.known[outside][0]
                return inside, "failed" if np.isnan(beyond) else "edge" if np.isinf(
                    beyond
                ) else "ok"
            if outside == np.inf:
                if s >= farthest:
                    return np.inf, "unbounded"
                s = min(estimate if s < estimate < 2.5 * s else 2.5 * s, s + longest, farthest)
            else:
                margin = 0.0 if abs(depth - wanted) < 0.3 else 0.1 * (outside - inside)
                usable = np.isfinite(depth) and inside + margin < estimate < outside - margin
                s = estimate if usable else (inside + outside) / 2
        return np.nan, "failed"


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
