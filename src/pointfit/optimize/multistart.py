"""Multi-start: climbs from further starts, until other maxima are unlikely or the budget is spent.

After n climbs that found w different heights, the share of starts that would lead to a new one is
expected to be w (w + 1) / (n (n - 1)), under flat priors on the number and sizes of the basins. The
search stops once that is small. An objective that is known to be concave gets no further start.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.newton import is_quadratic, trust_region_newton
from pointfit.numerics.quadratic import DenseQuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.ascent import ITERATIONS, QUICK_ITERATIONS, local_ascent
from pointfit.optimize.em import em_steps, has_empty_component
from pointfit.optimize.layout import Layout
from pointfit.optimize.local_maxima import LocalMaxima
from pointfit.optimize.maximum import Certifier, Failure, Maximum
from pointfit.optimize.piecewise import has_kinks
from pointfit.optimize.proposals import Proposals
from pointfit.optimize.starts import with_scales_held
from pointfit.optimize.trace import log, stage

_AFTER_A_GAIN = 3  # further climbs, since some proposals build on the best maximum
_THOROUGH = 7  # further climbs for a period or many components; three times as many in doubt
_MOST_CLIMBS, _MOST_WITH_NO_MAXIMUM = 60, 120
_IF_UNBOUNDED = 20  # climbs, when every one so far ran into an infinite density
_BUDGET_IN_DOUBT = 10  # times as much, with rival maxima or none
_HESSIANS_PER_CLIMB = 15
_KINKED_ITERATIONS = 25  # of a quick climb, each of which solves a quadratic program
_FEW_ITERATIONS = 10  # to certify a lower maximum, which is of use only if it is plain
_EDGE_ITERATIONS = 30
_PACE_WINDOW = 6  # iterations over which a climb's pace is measured
_FAR_BEHIND = 0.05  # nats for each row, which a component with a handful of rows cannot make up
_FAR_EDGE = 250.0  # on a log scale, where an unbounded prior beats any interior maximum
_MOST_EDGES = 50  # coordinates that are tried there


class Climb(NamedTuple):
    """Where a quick ascent ended, how high, and whether that looks like a new, regular mode."""

    x: Array
    value: float
    is_mode: bool


class MultiStart:
    """`initial` is the initial point. What the climbs reach is kept in `found`."""

    def __init__(
        self,
        restricted: RestrictedObjective,
        initial: Array,
        layout: Layout,
        certify: Certifier,
        rng: np.random.Generator,
    ) -> None:
        self.restricted, self.initial, self.layout, self.rng = restricted, initial, layout, rng
        self.certify, self.found = certify, LocalMaxima(restricted)
        self.proposals = Proposals(restricted, initial, layout, self.found, rng)
        self._first = -np.inf  # the height that the user's start reached
        self._heights: list[float] = []  # and that each further climb did
        self._is_kinked = has_kinks(restricted, initial)

    def _affordable(self, effort: float = 1.0) -> int:
        size = len(self.restricted.free)
        hessian = self.restricted.objective.traits.work + 10 * min(size, 1000) ** 3
        climb = _HESSIANS_PER_CLIMB * hessian * (10 if self._is_kinked else 1)
        return int(effort * tol.SEARCH_BUDGET / (climb + 1)) if size else 0

    def _fewest(self) -> int:
        """However costly the model, components, periods and length scales get a second look."""
        data_driven = self.proposals.data_driven
        components = data_driven.components or self.layout.weighted_components
        if data_driven.is_periodic or components > 1:
            return _THOROUGH if data_driven.is_periodic else min(2 * components, _THOROUGH)
        return int(
            any(
                parameter.role.power and not parameter.role.centre
                for parameter in data_driven.placeable
            )
        )

    @property
    def is_worthwhile(self) -> bool:
        """Whether a search in which nothing is amiss gets any further climb."""
        return not self.restricted.objective.traits.is_concave and bool(
            self._affordable() or self._fewest()
        )

    def _is_finished(self) -> bool:
        found, climbs, best = self.found, len(self._heights), self.found.best
        if best is None:
            if self._has_failed_alike():
                return True
            is_unbounded = all(failure.culprit for failure in found.failures)
            most = _IF_UNBOUNDED if is_unbounded else _MOST_WITH_NO_MAXIMUM
            return climbs >= max(min(self._affordable(_BUDGET_IN_DOUBT), most), 3 * self._fewest())
        if best.exact_fit or self.restricted.objective.traits.is_concave:
            return True
        # A flat direction in a nonlinear parameter is often a component or a peak that died.
        held = np.setdiff1d(self.restricted.free, best.restricted.free)
        has_died = best.has_dead_part or (
            best.geometry.ridges
            and np.isin(held, self.restricted.objective.units.landmarks()[0]).any()
        )
        if found.stuck() and self._has_failed_alike():
            return True
        is_amiss = bool(has_died or found.stuck())
        heights = 1 + np.count_nonzero(
            np.diff([m.value for m in found.ranked()]) < -tol.SAME_HEIGHT
        )
        in_doubt = (
            is_amiss or heights > 1 or (best.is_degenerate and self.proposals.data_driven.placeable)
        )
        effort = _BUDGET_IN_DOUBT * (10 if best.has_dead_part else 1) if in_doubt else 1
        fewest = self._fewest() * (3 if in_doubt else 1)
        if climbs >= max(min(self._affordable(effort), _MOST_CLIMBS), fewest):
            return True
        since_gain = sum(
            np.maximum.accumulate([self._first, *self._heights]) > best.value - tol.NEAR_A_MAXIMUM
        )
        if is_amiss or climbs < fewest or since_gain <= _AFTER_A_GAIN:
            return False
        # A climb that ended nowhere in particular says half as much about the basins.
        ended = sum(
            any(abs(h - m.value) < tol.NEAR_A_MAXIMUM for m in found.maxima) for h in self._heights
        )
        n = 1 + (climbs + ended) / 2
        return bool(heights * (heights + 1) <= tol.UNSEEN_SHARE * n * (n - 1))

    def _highest_failure(self) -> float:
        return max((f.value for f in self.found.failures if not f.culprit), default=-np.inf)

    def _has_failed_alike(self) -> bool:
        """Whether the highest point has been reached many times, and never certified."""
        gaps = np.abs(np.subtract(self._heights, self._highest_failure()))
        return bool(np.count_nonzero(gaps < tol.CLEARLY_HIGHER) >= _THOROUGH)

    def begin(
        self, z: Array, starts: int | None, iterations: int = ITERATIONS
    ) -> Maximum | Failure | None:
        """Certify the climb from the user's start, unless it is irregular and soon beaten.

        To walk along a dead component's flat directions takes longer than many climbs.
        """
        if starts is None and self.is_worthwhile and self.proposals.data_driven.components > 1:
            edge, ascent, _ = local_ascent(self.restricted, z, iterations=QUICK_ITERATIONS)
            if ascent.value > -np.inf and not is_quadratic(edge, ascent):
                placed = (self.proposals.among_the_data() for _ in range(3))
                for end in (self._climb(own) for own in placed if own is not None):
                    if end.is_mode and end.value > ascent.value + 1:
                        self.found.add(
                            self.certify(self.restricted, end.x[self.restricted.free], self.initial)
                        )
                        return None
            z = z if (x := edge.lift(ascent.z)) is None else x[self.restricted.free]
        self.found.add(found := self.certify(self.restricted, z, self.initial, iterations))
        return found

    def run(self, starts: int | None) -> None:
        """Climb from further starts: `starts` in all, or as many as the stopping rule asks."""
        if not (self.found.maxima or starts == 1 or self.proposals.data_driven.placeable):
            with stage("Start with the scales held"):
                z = with_scales_held(self.restricted, self.proposals.start)
                self.found.add(self.certify(self.restricted, z, self.initial))
        self._first = -np.inf if self.found.best is None else self.found.best.value
        proposals = iter(self.proposals)
        while not (self._is_finished() if starts is None else len(self._heights) >= starts - 1):
            self._heights.append(self.try_from(*next(proposals)))
        if starts != 1 and self.is_worthwhile:
            self.try_special_starts()
        self._look_for_spikes()

    def try_special_starts(self) -> None:
        for name, z in self.proposals.once():
            self.try_from(name, z)

    def is_undecided(self, weight: float, margin: float) -> bool:
        """Whether a component may be too faint for a sample whose rows carry this `weight`."""
        data_driven, breakpoints = (
            self.proposals.data_driven,
            self.restricted.objective.breakpoints(self.initial),
        )
        best = self.found.best
        if any(breakpoint.kind == "jump" for breakpoint in breakpoints):
            return False
        if not data_driven.components:
            # A signal that the sample lacks leaves its length scale anywhere.
            return bool(data_driven.placeable) and (best is None or bool(best.geometry.ridges))
        if best is None or best.geometry.ridges or data_driven.missed_clumps(best.x):
            return True
        if isinstance(here := best.ascent.quadratic, DenseQuadraticModel):
            shaping = best.restricted.is_log_scale & np.isin(best.restricted.free, data_driven.held)
            if (
                np.linalg.norm(here.root[shaping], axis=1).max(initial=0) * weight**0.5
                > tol.SAMPLE_VAGUE
            ):
                return True
        return any(
            tol.CLEARLY_HIGHER < best.value - found.value < margin for found in self.found.maxima
        )

    def _look_for_spikes(self) -> None:
        """A prior may be unbounded at the edge of its support, where no climb happened to go."""
        objective, best = self.restricted.objective, self.found.best
        own = np.flatnonzero(self.restricted.is_log_scale)
        if best is None or objective.traits.costly or objective.traits.is_concave:
            return
        if not 0 < len(own) <= _MOST_EDGES:
            return
        points = np.tile(best.x[self.restricted.free], (2 * len(own), 1))
        points[np.arange(len(points)), np.repeat(own, 2)] = np.tile([-1, 1], len(own)) * _FAR_EDGE
        values = np.nan_to_num(self.restricted.values(points), nan=-np.inf)
        if values.max() > best.value + 1:
            with stage("Start at the edge of a support"):
                found = self.certify(
                    self.restricted, points[np.argmax(values)], self.initial, _EDGE_ITERATIONS
                )
            if isinstance(found, Failure) and found.culprit:
                self.found.add(found)

    def _may_stop(self) -> Callable[[Array, float], bool]:
        """Ends a climb that nears a known maximum, or is too slow to catch up with the best."""
        best, recent = self.found.best, deque[float](maxlen=_PACE_WINDOW + 1)

        def may_stop(z: Array, value: float) -> bool:
            recent.append(value)
            if best is not None and len(recent) > _PACE_WINDOW:
                pace = (value - recent[0]) / _PACE_WINDOW
                if value + pace * QUICK_ITERATIONS < best.value - tol.NEAR_A_MAXIMUM:
                    return True
            return self.found.is_near_known(z, value)

        return may_stop

    def _climb(self, z: Array) -> Climb:
        restricted = edge = self.restricted
        z, best = em_steps(restricted, z), self.found.best
        if best and (x := restricted.lift(z)) is not None and has_empty_component(restricted, x):
            # Newton's method would only follow it to its limit, and the rest are at their best.
            value, rows = restricted(z, 0).value, restricted.objective.units.weight_totals()[0]
            if value < best.value - _FAR_BEHIND * rows.sum():
                return Climb(x, value, False)
        if self._is_kinked:
            edge, ascent, _ = local_ascent(restricted, z, iterations=_KINKED_ITERATIONS)
        else:
            ascent = trust_region_newton(
                restricted, z, tol.QUICK_CLIMB, QUICK_ITERATIONS, self._may_stop()
            )
        x, here = edge.lift(ascent.z), ascent.quadratic
        if x is None:
            return Climb(self.initial, -np.inf, False)
        is_mode = ascent.converged and here is not None and here.well_conditioned
        return Climb(
            x, ascent.value, is_mode and (self._is_kinked or is_quadratic(restricted, ascent))
        )

    def try_from(self, name: str, z: Array) -> float:
        """Climb from `z`, certify the end if it is new, and return its height."""
        restricted, best = self.restricted, self.found.best
        with stage(f"Start {name}"):
            if not np.isfinite(restricted(z, 0).value):
                return -np.inf
            x, value, is_mode = self._climb(z)
            log.debug("a quick climb ended at %.10g", value)
            top = tol.TIE + (-np.inf if best is None else best.value)
            # Once several full climbs have failed, a quick one must beat them to earn another.
            if len(self.found.failures) > _THOROUGH // 2:
                top = max(top, self._highest_failure() + tol.CLEARLY_HIGHER)
            if self.found.is_near_known(x[restricted.free], value) or not (value > top or is_mode):
                return value
            found = self.certify(
                restricted,
                x[restricted.free],
                self.initial,
                ITERATIONS if value > top else _FEW_ITERATIONS,
            )
        if isinstance(found, Failure) or found.value > top or not found.is_degenerate:
            self.found.add(found)
        return found.value
