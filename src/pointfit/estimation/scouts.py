"""Climbs from other starts, for as long as the evidence of other maxima and the cost allow."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.geometry import FAR
from pointfit.estimation.starts import Variables, from_data, rescale
from pointfit.estimation.verdict import Failure, Maximum, certify, local_ascent
from pointfit.numerics.curvature import DenseCurvature
from pointfit.numerics.newton import ascend, rounding_noise
from pointfit.numerics.types import Array
from pointfit.objective.face import Face

_TIE = 1e-6
_USUAL, _RUGGED, _DESPERATE = 7, 60, 120  # scouts: at first, among several modes, with none yet
_ON_A_SAMPLE = 3  # at first, when the rows are so many that a subsample stands in for them
_WORK = 2e9  # floating-point operations for all scouts, at 15 Hessians each


class Scouts:
    """Collects distinct maxima. `anchor` is the start."""

    def __init__(
        self,
        face: Face,
        anchor: Array,
        variables: Variables,
        rng: np.random.Generator,
        is_sample: bool = False,
    ) -> None:
        self.face, self.anchor, self.variables, self.rng = face, anchor, variables, rng
        self.start, self.logarithmic = anchor[face.free], np.isfinite(face.stride)
        self.maxima: list[Maximum] = []
        self.failures: list[Failure] = []
        self._usual = _ON_A_SAMPLE if is_sample else _USUAL
        self._is_kinked = has_kinks(face, anchor)

    def add(self, found: Maximum | Failure) -> None:
        if isinstance(found, Failure):
            self.failures.append(found)
            return
        if found.is_regular:
            self.maxima = [known for known in self.maxima if not self._improves(found, known)]
        if not any(self._same(found, known) for known in self.maxima):
            self.maxima = [m for m in self.maxima if not self._is_collapsed(m, found)]
            if not any(self._is_collapsed(found, known) for known in self.maxima):
                self.maxima.append(found)

    def ranked(self) -> list[Maximum]:
        """Best first. Ties keep the order of discovery, which begins with the user's start."""
        rest, ranked = list(self.maxima), []
        while rest:
            top = max(found.value for found in rest)
            ties = (i for i, m in enumerate(rest) if m.value >= top - _TIE - 10 * m.summit.noise)
            ranked.append(rest.pop(next(ties)))
        return ranked

    def stuck(self) -> Failure | None:
        """A climb that ended above every maximum for no known reason, so that none is the best."""
        best = max(self.maxima, key=lambda found: found.value)
        level = best.value + 1e-3 + 10 * best.summit.noise
        higher = [f for f in self.failures if f.culprit is None and f.value > level]
        higher = [f for f in higher if not (self._is_collapsed(f, best) or self._is_noise(f, best))]
        return max(higher, key=lambda failure: failure.value, default=None)

    def _improves(self, found: Maximum, known: Maximum) -> bool:
        """Whether what looked flat was only the approach to this regular maximum."""
        return known.is_degenerate and known.value < found.value - 1e-7 and self._same(found, known)

    def _is_noise(self, failure: Failure, best: Maximum) -> bool:
        noise = rounding_noise(self.face, failure.x[self.face.free], failure.value)
        return failure.value - best.value < 10 * noise

    def _same(self, a: Maximum, b: Maximum) -> bool:
        slack = 10 * max(a.summit.noise, b.summit.noise)
        if abs(a.value - b.value) > 1e-4 + slack:
            return False
        if a.is_degenerate or b.is_degenerate:
            return True
        middle = self.face(((a.x + b.x) / 2)[self.face.free], 0).value
        return bool(middle > min(a.value, b.value) - 1e-5 - slack)

    def _is_collapsed(self, found: Maximum | Failure, other: Maximum) -> bool:
        """Whether its lead comes from a scale that has shrunk onto a handful of rows."""
        shrunk = self.logarithmic & (np.abs(found.x - other.x)[self.face.free] > 1.5)
        if found.value <= other.value or found.value == np.inf or not shrunk.any():
            return False
        likelihood = self.face.objective.likelihood()
        new, old = (
            np.concatenate([*likelihood.contributions(m.x).values()]) for m in (found, other)
        )
        peaks = np.sum(new > old.max() + 0.5)
        typical = np.median(new) < np.median(old) + 0.75
        return bool(0 < peaks < min(max(5, 0.02 * len(new)), len(new) / 4) and typical)

    def usual_count(self) -> int:
        objective = self.face.objective
        return 0 if objective.is_concave else min(self._affordable(), self._usual)

    def _affordable(self, effort: float = 1.0) -> int:
        size = len(self.face.free)
        work = (self.face.objective.work + 10 * min(size, 1000) ** 3) * (1 + 9 * self._is_kinked)
        return int(effort * _WORK / (15 * work + 1)) if size else 0

    def _wanted(self) -> int:
        if not self.maxima:
            explained = all(failure.culprit for failure in self.failures)
            return min(self._affordable(5), 3 * _USUAL if explained else _DESPERATE)
        best = self.ranked()[0]
        if best.exact_fit or self.face.objective.is_concave:
            return 0
        if not self.usual_count():
            # Too costly to scout as a rule, but a dead part is worth the effort.
            return min(self._affordable(50), _USUAL) if best.has_dead_part else 0
        uneven = any(found.value < best.value - 1e-4 for found in self.maxima)
        # A flat direction in a nonlinear parameter is often a component or a peak that died.
        held = np.setdiff1d(self.face.free, best.face.free)
        died = best.geometry.ridges and np.isin(held, self.face.objective.landmarks()[0]).any()
        if uneven or died or self.stuck() is not None:
            return min(self._affordable(5), _RUGGED)
        return min(self._affordable(), self._usual)

    def run(self, starts: int | None) -> None:
        if not self.maxima and starts != 1:
            self.add(certify(self.face, self._with_scales_held(self.start), self.anchor))
        leader, points = None, self._scatter(None)
        for tried in count():
            if tried >= (self._wanted() if starts is None else starts - 1):
                return self._look_for_spikes()
            if self.maxima and self.ranked()[0] is not leader:
                leader = self.ranked()[0]
                points = self._scatter(leader)
            self.scout(next(points))

    def _look_for_spikes(self) -> None:
        """A prior may be unbounded at the edge of its support, where no scout happened to go."""
        objective, own = self.face.objective, np.flatnonzero(self.logarithmic)
        if not self.maxima or objective.costly or objective.is_concave or not 0 < len(own) <= 50:
            return
        best = self.ranked()[0]
        points = np.tile(best.x[self.face.free], (2 * len(own), 1))
        points[np.arange(len(points)), np.repeat(own, 2)] = np.tile([-250, 250], len(own))
        values = np.nan_to_num(self.face.values(points), nan=-np.inf)
        if values.max() > best.value + 1:
            found = certify(self.face, points[np.argmax(values)], self.anchor, 30)
            self.failures += [found] if isinstance(found, Failure) and found.culprit else []

    def _with_scales_held(self, z: Array) -> Array:
        """The best point for the given scales, which therefore cannot collapse on the way."""
        x = self.face.lift(z)
        if x is None or self._is_kinked:
            return z
        held = self.face.holding(x, self.face.free[self.logarithmic])
        x = held.lift(ascend(held, x[held.free], 1e-2, 20).z)
        return z if x is None else x[self.face.free]

    def _scatter(self, leader: Maximum | None) -> Iterator[Array]:
        """An endless variety of starts, around the user's and around the best maximum so far."""
        start, logarithmic, rng = self.start, self.logarithmic, self.rng
        best = start if leader is None else self._ordinary(leader)
        width = self._width(best)
        informed = from_data(self.face, np.where(logarithmic & (start > best), start, best), rng)
        yield np.where(logarithmic, start, 2 * start - best)
        for turn in count():
            noise, kind = rng.standard_normal(len(start)), turn % 7
            if kind in (0, 2, 4):
                moved = best + noise * width * {0: 1.0, 2: 3.0, 4: 8.0}[kind]
            elif kind == 1:
                moved = np.where(start == 0, noise * np.abs(best), start * np.exp(noise))
            elif kind == 3:
                some = rng.random(len(start)) < 0.6
                moved = np.where(start == 0, best, start) * np.exp(2.5 * noise * some)
            else:
                moved = np.where(rng.random(len(start)) < 0.5, best, start) * (1 + 0.3 * noise)
            scales = (start if kind % 2 else best) + noise * (1 + kind / 4)
            z = np.where(logarithmic, scales, moved)
            yield z if leader else self._with_scales_held(z)
            is_doubtful = leader is None or len(self.maxima) > 1 or leader.is_degenerate
            if is_doubtful or not turn:
                yield from islice(informed, 1)
            if is_doubtful and leader is not None:
                yield from self._split(best, width)

    def _split(self, best: Array, width: Array) -> Iterator[Array]:
        """Make two of a mixture's components out of one: copy it, and part the copies."""
        spans = [np.flatnonzero(np.isin(self.face.free, span)) for span in self.variables.spans]
        sizes = [len(span) for span in spans if len(span) > 1 and not self.logarithmic[span].any()]
        if sizes:
            size, z = self.rng.choice(sizes), np.where(self.logarithmic, self.start, best)
            pair = self.rng.choice(size, 2, replace=False)
            for span in (span for span in spans if len(span) == size):
                source = span[pair[0]]
                apart = 0.0 if self.logarithmic[source] else 0.5 * width[source]
                z[span] = best[span]
                z[span[pair]] = best[source] + np.array([-apart, apart])
            yield z

    def _ordinary(self, leader: Maximum) -> Array:
        """The maximum, with whatever went to a limit brought back."""
        z, escape = leader.x[self.face.free], leader.geometry.escape
        if escape is None:
            return z
        far = np.abs(FAR * escape[self.face.free]) > 0.1 * np.abs(z - self.start)
        return np.where(far, self.start, z)

    def _width(self, centre: Array) -> Array:
        """The uncertainty that a single observation would leave."""
        at, objective = self.face(centre, 2), self.face.objective
        fallback = np.maximum(np.abs(centre), 1.0)
        if not np.isfinite(at.value):
            return fallback
        rows = objective.units if objective.weights is None else objective.weights.sum()
        width = np.sqrt(max(rows, 4) / np.abs(at.hessian.diagonal()))
        return np.where(np.isfinite(width), width, fallback)

    def _is_near_known(self, z: Array, value: float) -> bool:
        for known in self.maxima:
            here, gap = known.summit.curvature, z - known.x[self.face.free]
            level = known.is_regular and -1e-4 < known.value - value < 0.3
            if level and isinstance(here, DenseCurvature) and -gap @ here.at.hessian @ gap < 1:
                return True
        return False

    def scout(self, z: Array) -> None:
        face = edge = self.face
        if not np.isfinite(face(z, 0).value):
            return
        if self.maxima:
            z = rescale(face, z, self.variables.with_units)
        if self._is_kinked:
            edge, summit, _ = local_ascent(face, z, iterations=25)
        else:
            summit = ascend(face, z, 1e-7, 60, self._is_near_known)
        x, here = edge.lift(summit.z), summit.curvature
        top = max((found.value for found in self.maxima), default=-np.inf) + _TIE
        lesser_mode = summit.converged and here is not None and here.plain
        if x is None or self._is_near_known(x[face.free], summit.value):
            return
        if summit.value > top or lesser_mode:
            found = certify(face, x[face.free], self.anchor, 400 if summit.value > top else 10)
            if isinstance(found, Failure) or found.value > top or not found.is_degenerate:
                self.add(found)
