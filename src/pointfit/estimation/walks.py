"""Walks along each weak direction, to tell a limit from a ridge from a better maximum."""

from dataclasses import dataclass, field

import numpy as np
from scipy import optimize

from pointfit.numerics.newton import Summit, ascend
from pointfit.numerics.types import Array
from pointfit.objective.face import Face

_MOST_WALKS = 30
_LINEAR_OFFSETS = np.array([1e-3, 0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 4, 16, 64, 1024])


class BetterPoint(Exception):
    """The walk found higher ground, so the climb was not finished."""

    def __init__(self, x: Array) -> None:
        self.x = x


@dataclass
class Geometry:
    """The set on which the supremum is reached, around a point of it."""

    escape: Array | None = None  # the direction in which it is approached
    limits: int = 0  # how many dimensions go to a limit
    ridges: list[Array] = field(default_factory=list)  # directions along which nothing changes
    witnesses: list[Array] = field(default_factory=list)  # other points that are just as high
    unforced: Array = field(default_factory=lambda: np.empty(0, int))  # may escape either way
    singular: bool = False  # some ridge is flat only over a limited range


@dataclass(frozen=True)
class _Side:
    flat: bool  # to the end of the walk
    curved: bool  # the other coordinates had to change course for it to stay flat
    points: list[Array]


class Walker:
    """`regular` is `face` with the `weak` coordinates held, and `summit` is its maximum."""

    def __init__(
        self,
        face: Face,
        regular: Face,
        summit: Summit,
        weak: Array,
        anchor: Array,
        reference: Array,
        slack: float,
    ) -> None:
        self.face, self.regular, self.summit, self.weak = face, regular, summit, weak
        self.x, self.anchor = regular.point(summit.z), anchor
        self.level = regular(summit.z, 0).value
        self.flat = max(1e-8, 20 * summit.noise, 1e-13 * abs(self.level), 10 * slack)
        self.fall = max(1e-4, 100 * self.flat)
        self.logarithmic = np.isfinite(face.strides)
        self.travel = self.x - anchor
        typical = np.where(
            reference > 0, 1 / np.sqrt(np.abs(reference)), np.maximum(np.abs(self.x), 1)
        )
        self.unit = np.where(self.logarithmic, 1.0, np.maximum(np.abs(self.travel), typical))
        self._hessian = face(self.x[face.free], 2).hessian
        self.is_sound = self._hessian is not None and bool(np.isfinite(self._hessian.sum()))
        self._regular_at = np.searchsorted(face.free, regular.free)

    def direction(self, moves: Array) -> Array:
        """Move the weak coordinates by `moves`, with the others staying at their best."""
        assert self.summit.curvature is not None
        step = np.zeros(len(self.face.free))
        step[np.searchsorted(self.face.free, self.weak)] = moves
        step[self._regular_at] = self.summit.curvature.solve(
            (self._hessian @ step)[self._regular_at]
        )
        return self.face.push(self.x, step)

    def homeward(self) -> Array | None:
        """The point with the weak coordinates back at the start, if it is just as high."""
        x = self.x + self.direction(-self.travel[self.weak])
        x[self.weak] = self.anchor[self.weak]
        moves = self.travel[self.weak].any() and not self.logarithmic[self.weak].any()
        return x if moves and self.face(x[self.face.free], 0).value > self.level - 1e-9 else None

    def _visit(self, guess: Array, solve: bool = True) -> tuple[Array, float, float]:
        """The best point with the weak coordinates as in `guess`, its drop, and that of the guess."""
        there = self.regular.holding(guess, np.empty(0, int))
        z = guess[there.free]
        first = drop = np.nan_to_num(self.level - there(z, 0).value, nan=np.inf, posinf=np.inf)
        if solve and drop > self.flat and len(z):
            summit = ascend(there, z if drop < np.inf else self.summit.z, self.flat / 100, 25)
            z, drop = summit.z, self.level - summit.value
        x = there.lift(z)
        if x is not None and drop < -10 * self.flat and self._is_real(x, drop):
            raise BetterPoint(x)
        return guess if x is None else x, drop, first

    def _is_real(self, x: Array, drop: float) -> bool:
        """Whether a change is the model's, not rounding error far out on a log scale."""
        if not self.logarithmic[self.weak].any():
            return True
        if not np.isfinite(drop):
            return False
        away = np.zeros(len(x))
        away[self.weak] = np.clip(x - self.x, -0.02, 0.02)[self.weak] * self.logarithmic[self.weak]
        if not away.any() or abs(drop) > 1e4 * self.fall:
            return abs(drop) < 1e6 or not away.any()
        drops = [
            self.level - self.face((x + k * away)[self.face.free], 0).value for k in (-1, 0, 1, 2)
        ]
        changes = np.diff(drops)
        return bool(np.all(changes != 0) and np.abs(np.diff(changes, 2)[0]) < 0.02 * abs(drop))

    def _side(self, j: int, direction: Array, brief: bool) -> _Side:
        offsets = _LINEAR_OFFSETS * self.unit[j]
        if self.logarithmic[j]:
            length = 32 + max(0.0, -self.x[j] * direction[j])
            offsets = np.concatenate([[1e-3, 0.03, 0.5, 1.5], np.arange(3, length, 2.5)])
        if brief:
            offsets = np.array(
                [abs(self.travel[j]) + 5 if self.logarithmic[j] else 2 * self.unit[j]]
            )
        x, done, curved, points = self.x, 0.0, False, []
        for offset in offsets:
            x, drop, first = self._visit(x + (offset - done) * direction, not brief)
            done = offset
            if not drop <= self.fall:
                certain = brief or not self.logarithmic[j] or (offset < 3 and np.isfinite(drop))
                real = certain or self._is_real(x, drop)
                return _Side(not real, curved, points)
            if drop <= self.flat:
                curved |= first > 1e-3 and (self.logarithmic[j] or offset <= 4 * self.unit[j])
                points.append(x)
        return _Side(True, curved, points)

    def explore(self) -> Geometry:
        found, count = Geometry(), len(self.weak)
        sides, closed, kept = np.zeros(count), [], {}
        mixed, rng = np.zeros(len(self.x)), np.random.default_rng(0)
        for place, j in enumerate(self.weak):
            direction, brief = self.direction(np.eye(1, count, place)[0]), place >= _MOST_WALKS
            up, down = self._side(j, direction, brief), self._side(j, -direction, brief)
            points = [
                p
                for side in (up, down)
                for p in side.points[2:3] + side.points[-2:][:1] + side.points[-1:]
            ]
            if up.flat != down.flat and not (up.curved or down.curved):
                sides[place] = 1 if up.flat else -1
            elif not (up.flat or down.flat or up.curved or down.curved):
                closed.append(place)
                kept[place] = direction, points
            else:
                found.ridges.append(direction if not brief else np.empty(0))
                found.witnesses += [] if brief else points
                mixed += brief * rng.uniform(0.5, 1) * self.unit[j] * direction
        found.witnesses += [self.x + mixed] if mixed.any() else []
        moves = sides * np.where(self.logarithmic, 1.0, self.unit / 25)[self.weak]
        if closed and self._is_cone(cone := self._cone(sides, closed)):
            moves, sides[closed] = cone, 1
        else:
            found.singular = bool(closed)
            found.ridges += [direction for direction, _ in kept.values()]
            found.witnesses += [
                self.x + 0.1 * self.unit[self.weak[p]] * d for p, (d, _) in kept.items()
            ]
        found.witnesses += [point for _, points in kept.values() for point in points]
        found.limits = int(np.count_nonzero(sides))
        if found.limits:
            found.escape = self._cleaned(self.direction(moves))
            found.unforced = self._unforced(found.escape)
        return found

    def _cleaned(self, escape: Array) -> Array:
        """Without the slight drift of coordinates that in fact settle down."""
        free = self.regular.free
        drift = np.abs(escape[free]) * np.sqrt(np.abs(self._hessian.diagonal()[self._regular_at]))
        escape[free[drift < 0.01]] = 0
        return self.face.push(self.x, escape[self.face.free])

    def _cone(self, sides: Array, closed: list[int]) -> Array:
        """The way the search was heading, in the coordinates that are not on a ridge."""
        heading = np.where(sides != 0, self.travel[self.weak], 0.0)
        heading[closed] = self.travel[self.weak][closed]
        return heading / 25

    def _is_cone(self, moves: Array) -> bool:
        """No coordinate can escape alone under complete separation, but together they can."""
        if not moves.any():
            return False
        direction = self.direction(moves)
        return all(self._visit(self.x + k * direction)[1] <= self.flat for k in (5, 25))

    def _unforced(self, escape: Array) -> Array:
        """Coordinates that could head the other way instead, by a linear program on the scores."""
        linear = ~self.logarithmic[self.weak]
        if (
            not 2 <= linear.sum() <= 200
            or not linear.all()
            or len(self.x) > 500
            or len(self.face.objective.hidden)
        ):
            return np.empty(0, int)
        basis = np.column_stack([self.direction(m) for m in np.diag(self.unit[self.weak])])
        blocks, count = [], len(self.weak)
        for scores in self.face.objective.scores(self.x, np.hstack([basis, np.diag(self.unit)])):
            pull = scores[:, :count]
            pull = pull[np.abs(pull).sum(1) > 1e-6 * np.abs(scores[:, count:]).sum(1)]
            blocks.append(pull / np.abs(pull).max(1, keepdims=True))
        rows = np.unique(np.vstack(blocks).round(9), axis=0)
        rows = rows[rows @ (escape / self.unit)[self.weak] > 0]
        unforced = []
        for j in np.flatnonzero(np.abs(basis).max(1) > 1e-6 * self.unit)[:200]:
            own = np.sign(escape[j]) * basis[j] / np.abs(basis[j]).max()
            bounds = np.append(-np.ones(len(rows)), 0.0)
            program = optimize.linprog(
                np.zeros(len(own)), np.vstack([-rows, own]), bounds, bounds=(-1e6, 1e6)
            )
            if len(rows) and program.status == 0:
                unforced.append(j)
        return np.array(unforced, int)
