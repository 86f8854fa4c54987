"""The search for the highest maximum: one climb by find_MAP, then scouts from other starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pointfit.estimation.climb import climb
from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.jumps import scan_jumps
from pointfit.estimation.starts import rescale, scatter
from pointfit.estimation.verdict import Failure, Maximum, certify, local_ascent
from pointfit.numerics.curvature import DenseCurvature
from pointfit.numerics.newton import Summit, ascend
from pointfit.numerics.types import Array
from pointfit.objective.face import Face

_TIE = 1e-6
_SCOUTING_WORK = 2e9  # operations of Hessians that scouting may use, at 15 for each scout


@dataclass(frozen=True)
class Search:
    """The certified maxima, best first, and the climbs that certified nothing."""

    maxima: list[Maximum]
    failures: list[Failure]
    anchor: Array


def search(
    face: Face, z: Array, spans: Sequence[Array], starts: int | None, rng: np.random.Generator
) -> Search:
    pilot = face.objective.pilot()
    rough = face if pilot is None else face.on(pilot)
    z = rescale(rough, z, spans)
    anchor = face.point(z)
    z = scan_jumps(rough, z)
    first = z if has_kinks(rough, anchor) else climb(rough, z)
    if pilot is not None:
        return _from_pilot(face, rough, first, _Scouts(rough, anchor, spans, starts, rng))
    scouts = _Scouts(face, anchor, spans, starts, rng)
    scouts.add(certify(face, first, anchor))
    scouts.run()
    return Search(scouts.ranked(), scouts.failures, anchor)


def _from_pilot(face: Face, rough: Face, first: Array, scouts: "_Scouts") -> Search:
    """Explore on the subsample, and finish only its best few maxima on all the rows."""
    anchor = scouts.anchor
    # Stopping early keeps a level that is separated in the subsample alone from running away.
    edge, summit, _ = local_ascent(
        rough, first, 0.02 * face.objective.units / rough.objective.units, 60
    )
    begun = edge.lift(summit.z)
    origins = [anchor if begun is None else begun]
    if scouts.budget:
        scouts.add(certify(rough, origins[0][face.free], anchor, 60))
        own = scouts.maxima[:1]
        scouts.run()
        origins += [found.x for found in scouts.ranked()[:3] if not any(found is m for m in own)]
    full = _Scouts(face, anchor, scouts.spans, 1, scouts.rng)
    for x in [*origins, anchor]:
        if x is anchor and full.maxima:
            break
        z = x[face.free]
        if not np.isfinite(face(z, 0).value):
            z = anchor[face.free]
        full.add(certify(face, scan_jumps(face, z, nearby=True), anchor))
    return Search(full.ranked(), full.failures, anchor)


class _Scouts:
    def __init__(
        self,
        face: Face,
        anchor: Array,
        spans: Sequence[Array],
        starts: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.face, self.anchor, self.spans, self.rng = face, anchor, spans, rng
        self.maxima: list[Maximum] = []
        self.failures: list[Failure] = []
        self.asked = starts is not None
        objective = face.objective
        work = (objective.work + 10 * min(len(face.free), 1000) ** 3) * (
            10 if has_kinks(face, anchor) else 1
        )
        self.affordable = int(min(_SCOUTING_WORK / (15 * work + 1), 120))
        automatic = 0 if objective.is_concave or not len(face.free) else min(self.affordable, 7)
        self.budget = automatic if starts is None else starts - 1

    def add(self, found: Maximum | Failure) -> None:
        if isinstance(found, Failure):
            self.failures.append(found)
        elif not any(self._same(found, known) for known in self.maxima):
            self.maxima.append(found)

    def _same(self, a: Maximum, b: Maximum) -> bool:
        if abs(a.value - b.value) > 1e-4 + 10 * max(a.summit.noise, b.summit.noise):
            return a.value == b.value
        if a.geometry.ridges or a.geometry.limits or b.geometry.ridges or b.geometry.limits:
            return True
        middle = self.face(((a.x + b.x) / 2)[self.face.free], 0).value
        return bool(middle > min(a.value, b.value) - 1e-5 - 10 * a.summit.noise)

    def ranked(self) -> list[Maximum]:
        """Best first. Ties keep the order of discovery, which begins with the user's start."""
        rest, ranked = list(self.maxima), []
        while rest:
            top = max(found.value for found in rest)
            place = next(
                i for i, m in enumerate(rest) if m.value >= top - _TIE - 10 * m.summit.noise
            )
            ranked.append(rest.pop(place))
        return ranked

    @property
    def _is_rugged(self) -> bool:
        """Whether the evidence so far calls for a longer search."""
        values = [found.value for found in self.maxima]
        if not values or max(values) - min(values) > 1e-4:
            return True
        stuck = any(f.value > max(values) + 1e-4 and f.culprit is None for f in self.failures)
        return stuck or bool(self.maxima[0].geometry.ridges and not self.face.objective.is_concave)

    def run(self) -> None:
        face, start = self.face, self.anchor[self.face.free]
        if self.maxima and self.maxima[0].exact_fit:
            return
        leader: Maximum | Failure | None = None
        for tried in range(max(self.budget, self.affordable)):
            if tried >= self.budget and (
                self.asked or not self._is_rugged or (self.maxima and not self.budget)
            ):
                break
            if self.maxima and tried >= max(self.budget, 60):
                break
            best: Maximum | Failure = self.ranked()[0] if self.maxima else self.failures[0]
            if best is not leader:
                centre = (
                    best.x[face.free]
                    if isinstance(best, Maximum) and not best.geometry.limits
                    else start
                )
                points = scatter(start, centre, self._width(best, centre), face.stride, self.rng)
                leader = best
            if not tried and not self.maxima:
                self.add(certify(face, start, self.anchor))
            self._scout(next(points))

    def _width(self, best: Maximum | Failure, centre: Array) -> Array:
        face = self.face
        at = face(centre, 2)
        if not np.isfinite(at.value):
            return np.maximum(np.abs(centre), 1.0)
        rows = (
            face.objective.units if face.objective.weights is None else face.objective.weights.sum()
        )
        width = np.sqrt(max(rows, 4) / np.abs(at.hessian.diagonal()))
        return np.where(np.isfinite(width), width, np.maximum(np.abs(centre), 1.0))

    def _is_near_known(self, z: Array, value: float) -> bool:
        for known in self.maxima:
            here = known.summit.curvature
            if (
                known.is_regular
                and isinstance(here, DenseCurvature)
                and 0 <= known.value - value < 0.3
            ):
                gap = z - known.x[self.face.free]
                if -gap @ here.at.hessian @ gap < 1:
                    return True
        return False

    def _scout(self, z: Array) -> None:
        face = self.face
        if not np.isfinite(face(z, 0).value):
            return
        z = rescale(face, z, self.spans)
        top = max((found.value for found in self.maxima), default=-np.inf)
        if has_kinks(face, self.anchor):
            edge, summit, _ = local_ascent(face, z, iterations=25)
            x = edge.lift(summit.z)
        else:
            summit = ascend(face, z, 1e-7, 60, self._is_near_known)
            x = face.lift(summit.z)
        if (
            x is None
            or self._is_near_known(x[face.free], summit.value)
            or not self._is_promising(summit, top)
        ):
            return
        found = certify(face, x[face.free], self.anchor, 400 if summit.value > top else 10)
        if (
            isinstance(found, Failure)
            or found.value > top + _TIE
            or not (found.geometry.ridges or found.geometry.limits)
        ):
            if isinstance(found, Failure) or not self._is_spurious(found):
                self.add(found)

    @staticmethod
    def _is_promising(summit: Summit, top: float) -> bool:
        """Higher than anything known, or else what looks like a lesser regular mode."""
        here = summit.curvature
        return summit.value > top + _TIE or (summit.converged and here is not None and here.plain)

    def _is_spurious(self, found: Maximum) -> bool:
        """A mixture component that has shrunk onto a handful of points is no estimate."""
        if not self.maxima or found.exact_fit:
            return False
        known, objective = self.maxima[0], self.face.objective.likelihood()
        shrunk = np.isfinite(self.face.strides) & (np.abs(found.x - known.x) > 1.5)
        if not shrunk.any():
            return False
        new, old = (
            np.concatenate(list(objective.contributions(m.x).values())) for m in (found, known)
        )
        peaks = np.sum(new > old.max() + 0.5)
        return bool(0 < peaks <= max(4, 0.02 * len(new)) and peaks < len(new) / 4)
