"""Climbs from other starts, for as long as the evidence of other maxima and the cost allow."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count

import numpy as np

from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.finds import NEAR, TIE, Finds
from pointfit.estimation.layout import Layout
from pointfit.estimation.placing import Placer
from pointfit.estimation.scatter import scatter
from pointfit.estimation.starts import rescale, with_scales_held
from pointfit.estimation.verdict import Failure, Maximum, certify, local_ascent
from pointfit.numerics.curvature import DenseCurvature
from pointfit.numerics.newton import ascend, is_quadratic
from pointfit.numerics.types import Array
from pointfit.objective.face import Face

_USUAL, _RUGGED, _DESPERATE = 7, 60, 120  # scouts: at first, among several modes, with none yet
_PATIENCE = 15  # scouts that find nothing better
_VAGUE = 0.2  # the error of a log scale or a logit that rests on about two dozen rows
_ON_A_SAMPLE = 3  # at first, when the rows are so many that a subsample stands in for them
_WORK = 2e9  # floating-point operations for all scouts, at 15 Hessians each


class Scouts(Finds):
    """`anchor` is the start."""

    def __init__(
        self,
        face: Face,
        anchor: Array,
        layout: Layout,
        rng: np.random.Generator,
        is_sample: bool = False,
    ) -> None:
        super().__init__(face)
        self.anchor, self.layout, self.rng = anchor, layout, rng
        self.start, self.logarithmic = anchor[face.free], np.isfinite(face.stride)
        self._usual = _ON_A_SAMPLE if is_sample else _USUAL
        self._heights: list[float] = []  # that each scout reached
        self._is_kinked = has_kinks(face, anchor)

    @cached_property
    def _placer(self) -> Placer:
        return Placer(self.face, self.anchor, self.layout, self.rng)

    def usual_count(self) -> int:
        """However costly the model, components and length scales always get a second look."""
        if self.face.objective.is_concave:
            return 0
        placer = self._placer
        has_length = any(dial.role.power and not dial.role.centre for dial in placer.dials)
        least = 2 * placer.components if placer.components > 1 else int(has_length)
        least = _USUAL if placer.is_periodic else min(least, _USUAL)
        return max(min(self._affordable(), self._usual), least)

    def _affordable(self, effort: float = 1.0) -> int:
        size = len(self.face.free)
        work = (self.face.objective.work + 10 * min(size, 1000) ** 3) * (1 + 9 * self._is_kinked)
        return int(effort * _WORK / (15 * work + 1)) if size else 0

    def _wanted(self) -> int:
        usual = self.usual_count()
        if not self.maxima:
            explained = all(failure.culprit for failure in self.failures)
            return max(min(self._affordable(5), 3 * _USUAL if explained else _DESPERATE), 3 * usual)
        best = self.ranked()[0]
        if best.exact_fit or self.face.objective.is_concave:
            return 0
        if not usual:
            # Too costly to scout as a rule, but a dead part is worth the effort.
            return min(self._affordable(50), _USUAL) if best.has_dead_part else 0
        if not best.geometry.ridges and self._is_settled(best) and not self.stuck():
            return usual
        uneven = any(found.value < best.value - 1e-4 for found in self.maxima)
        # A flat direction in a nonlinear parameter is often a component or a peak that died.
        held = np.setdiff1d(self.face.free, best.face.free)
        died = best.geometry.ridges and np.isin(held, self.face.objective.landmarks()[0]).any()
        if uneven or died or (best.is_degenerate and self._placer.dials) or self.stuck():
            return max(min(self._affordable(5), _RUGGED), 3 * usual)
        return usual

    def begin(
        self, z: Array, starts: int | None, iterations: int = 400
    ) -> Maximum | Failure | None:
        """Certify the climb from the user's start, unless it is irregular and soon beaten.

        To walk along a dead component's flat directions takes longer than many scouts.
        """
        if starts is None and self.usual_count() and self._placer.components > 1:
            edge, summit, _ = local_ascent(self.face, z, iterations=60)
            if summit.value > -np.inf and not is_quadratic(edge, summit):
                placed = (self._placer.start(None) for _ in range(3))
                ends = (self._climb(own) for own in placed if own is not None)
                for x, value, is_regular in ends:
                    if is_regular and value > summit.value + 1:
                        self.add(certify(self.face, x[self.face.free], self.anchor))
                        return None
            z = z if (end := edge.lift(summit.z)) is None else end[self.face.free]
        self.add(found := certify(self.face, z, self.anchor, iterations))
        return found

    def run(self, starts: int | None) -> None:
        if not self.maxima and starts != 1:
            self.add(certify(self.face, with_scales_held(self.face, self.start), self.anchor))
        points = self._starts()
        while len(self._heights) < (self._wanted() if starts is None else starts - 1):
            self._heights.append(self._scout(next(points)))
        if starts != 1 and self.usual_count():
            self._look_at_clumps()
        self._look_for_spikes()

    def review(self, points: list[Array]) -> None:
        """With more rows than found these points: them, the user's start, and any clumps."""
        self.begin(self.start, None)
        for x in points:
            self._scout(x[self.face.free], rescaled=False)
        self._look_at_clumps()

    def _look_at_clumps(self) -> None:
        leader = self.ranked()[0].x if self.maxima else self.anchor
        for z in self._placer.onto_clumps(leader):
            self._scout(z, rescaled=False)

    @property
    def _is_doubtful(self) -> bool:
        return len(self.maxima) != 1 or self.maxima[0].is_degenerate

    def is_undecided(self, weight: float, margin: float) -> bool:
        """Whether a component may be too faint for a sample whose rows carry this `weight`."""
        placer, corners = self._placer, self.face.objective.corners(self.anchor)
        if not placer.components or any(corner.kind == "jump" for corner in corners):
            return False
        best = max(self.maxima, key=lambda found: found.value, default=None)
        if best is None or best.geometry.ridges or placer.missed_clumps(best.x):
            return True
        if isinstance(here := best.summit.curvature, DenseCurvature):
            shaping = np.isfinite(best.face.stride) & np.isin(best.face.free, placer.held)
            if np.linalg.norm(here.root[shaping], axis=1).max(initial=0) * weight**0.5 > _VAGUE:
                return True
        return any(1e-3 < best.value - found.value < margin for found in self.maxima)

    def _is_settled(self, best: Maximum) -> bool:
        """Whether many scouts since the first to reach it did no better, and several as well."""
        hits = np.flatnonzero(np.abs(np.array(self._heights) - best.value) < NEAR)
        patience = max(_PATIENCE, 5 * self._placer.components)
        return len(hits) > 4 and len(self._heights) - hits[0] > patience

    def _starts(self) -> Iterator[Array]:
        """Placed by the model's structure, if it has such, and otherwise scattered at random."""
        known, scattered, placer = None, None, self._placer
        for turn in count():
            leader, has_rivals = self.ranked()[0] if self.maxima else None, len(self.maxima) > 1
            is_doubtful = self._is_doubtful or placer.is_periodic
            placed = None
            if placer.dials and turn % 3 < 1 + (is_doubtful or placer.components > 1):
                placed = placer.start(leader.x if leader and turn % 3 else None, is_doubtful)
            if scattered is None or known != (id(leader), has_rivals):
                known = id(leader), has_rivals
                scattered = scatter(
                    self.face, self.start, leader, is_doubtful, self.layout.grids, self.rng
                )
            yield next(scattered) if placed is None else placed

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

    def _climb(self, z: Array) -> tuple[Array, float, bool]:
        """Where a quick ascent ends, how high, and whether that looks like a new, regular mode."""
        face = edge = self.face
        if self._is_kinked:
            edge, summit, _ = local_ascent(face, z, iterations=25)
        else:
            summit = ascend(face, z, 1e-7, 60, self.is_near_known)
        x, here = edge.lift(summit.z), summit.curvature
        if x is None:
            return self.anchor, -np.inf, False
        is_mode = summit.converged and here is not None and here.plain
        return x, summit.value, is_mode and (self._is_kinked or is_quadratic(face, summit))

    def _scout(self, z: Array, rescaled: bool = True) -> float:
        face = self.face
        if not np.isfinite(face(z, 0).value):
            return -np.inf
        z = rescale(face, z, self.layout.with_units) if self.maxima and rescaled else z
        x, value, is_mode = self._climb(z)
        top = max((found.value for found in self.maxima), default=-np.inf) + TIE
        if self.is_near_known(x[face.free], value) or not (value > top or is_mode):
            return value
        found = certify(face, x[face.free], self.anchor, 400 if value > top else 10)
        if isinstance(found, Failure) or found.value > top or not found.is_degenerate:
            self.add(found)
        return found.value
