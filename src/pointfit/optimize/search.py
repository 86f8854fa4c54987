"""The search for the highest maximum.

`pymc.find_MAP` makes the first ascent, and a multi-start looks for other maxima. With many rows,
both work on a subsample. Its best few points are then carried through each larger sample, and
certified on all the rows with the help of a corrected sample.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.newton import quasi_newton
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.base import Objective
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.ascent import QUICK_ITERATIONS, local_ascent
from pointfit.optimize.em import em_steps, has_twins
from pointfit.optimize.find_map import climb
from pointfit.optimize.growing_prefix import GrowingPrefixes
from pointfit.optimize.jumps import scan_jumps
from pointfit.optimize.layout import Layout
from pointfit.optimize.local_maxima import LocalMaxima
from pointfit.optimize.maximum import Certifier, Failure, Maximum
from pointfit.optimize.multistart import MultiStart
from pointfit.optimize.piecewise import has_kinks
from pointfit.optimize.starts import rescale
from pointfit.optimize.surrogate import certify_by_surrogate
from pointfit.optimize.trace import stage
from pointfit.terms.threads import threads_for

_CONTENDERS = 3  # maxima of a sample, beside the user's own, that are carried to all the rows


@dataclass(frozen=True)
class Outcome:
    """The certified maxima, best first, and the climbs that certified nothing.

    With no maxima, the first failure is the one that explains why.
    """

    maxima: list[Maximum]
    failures: list[Failure]
    initial: Array


class Search:
    """`starts` is how many the user asked for, if any."""

    def __init__(
        self,
        restricted: RestrictedObjective,
        layout: Layout,
        certify: Certifier,
        starts: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.restricted, self.layout, self.certify = restricted, layout, certify
        self.starts, self.rng = starts, rng
        self.samples = list(restricted.objective.units.subsamples())

    def run(self, given: Array, is_refit: bool = False) -> Outcome:
        """From the user's start. Newton's method does a concave refit without `find_MAP`."""
        first = self.restricted.on(self.samples[0]) if self.samples else self.restricted
        with stage("Search"), _threads(first):
            with stage("First ascent, on a subsample" if self.samples else "First ascent"):
                multistart = self._multistart(first, given)
                initial = multistart.initial
                first.objective.check_derivatives(initial)
                z = scan_jumps(first, initial[first.free], afresh=True)
                if has_twins(first, self.restricted.point(given)):
                    placed = multistart.proposals.at_the_centres_of_clusters()
                    placed = multistart.proposals.among_the_data() if placed is None else placed
                    z = multistart.proposals.around_the_best() if placed is None else placed
                prefixes = GrowingPrefixes(first, given)
                z = em_steps(first, z if self.starts == 1 else prefixes.first(z))
                is_easy = is_refit and first.objective.traits.is_concave
                # find_MAP's methods assume a smooth surface.
                z = z if is_easy or has_kinks(first, initial) else climb(first, z)
            if self.samples:
                found = self._through_samples(multistart, z, given)
            else:
                multistart.begin(z, self.starts)
                if self.starts != 1:
                    prefixes.confirm(multistart)
                multistart.run(self.starts)
                found = multistart.found
            if found.maxima and (stuck := found.stuck()):
                return Outcome([], [stuck], initial)
            return Outcome(found.ranked(), found.failures, initial)

    def _multistart(self, restricted: RestrictedObjective, given: Array) -> MultiStart:
        # Rescaling one component at a time would let the first take all the rows.
        if has_twins(restricted, self.restricted.point(given)):
            given = em_steps(restricted, given)
        initial = self.restricted.point(rescale(restricted, given, self.layout.with_units))
        return MultiStart(restricted, initial, self.layout, self.certify, self.rng)

    def _through_samples(self, multistart: MultiStart, z: Array, given: Array) -> LocalMaxima:
        sample, initial = multistart.restricted, multistart.initial
        points = [own := self._approach(sample.objective, z, initial)]
        if multistart.is_worthwhile if self.starts is None else self.starts > 1:
            end = multistart.begin(own[sample.free], self.starts, QUICK_ITERATIONS)
            GrowingPrefixes(sample, given).confirm(multistart)
            multistart.run(self.starts)
            points = _contenders(multistart, end, own)
            if multistart.is_undecided(*_weight_and_margin(sample)):
                multistart = self._review(given, points)
                if multistart.restricted is self.restricted:
                    return multistart.found
                points, initial = _contenders(multistart), multistart.initial
        with stage("All the rows"), _threads(self.restricted):
            return self._finish(points, initial)

    def _approach(self, sample: Objective, z: Array, otherwise: Array) -> Array:
        """Climb on a sample of the rows, as far as the sample can be trusted."""
        tolerance, units = tol.SAMPLE_CONVERGED, sample.units
        if units.weights is not None:  # it stands for all the rows
            tolerance *= self.restricted.objective.units.count / units.count
        found = local_ascent(self.restricted.on(sample), z, tolerance, QUICK_ITERATIONS)
        x = found.restricted.lift(found.ascent.z)
        return otherwise if x is None else x

    def _review(self, given: Array, points: list[Array]) -> MultiStart:
        """The sample could not tell the maxima apart, and may have lost the user's start too.

        So climb again from both, on as many rows as are in memory.
        """
        wide = self.restricted
        if wide.objective.traits.reads_disk:
            wide = wide.on(self.samples[-1])
        with stage("Review on more rows"):
            multistart = self._multistart(wide, given)
            multistart.begin(multistart.initial[wide.free], None)
            for x in points:
                multistart.try_from("at a maximum of the subsample", x[wide.free])
            multistart.try_special_starts()
        return multistart

    def _finish(self, points: list[Array], initial: Array) -> LocalMaxima:
        restricted, free = self.restricted, self.restricted.free
        found, units = LocalMaxima(restricted), restricted.objective.units

        def rough(z: Array) -> Derivatives | None:
            return units.rough_derivatives(restricted.point(z), free)

        for x in points:
            # In memory the corrected sample makes this climb itself, and keeps its Hessian.
            for sample in self.samples[1:] if restricted.objective.traits.reads_disk else ():
                x = self._approach(sample, x[free], x)
            x = units.head_start(x) if len(points) == 1 else x
            z = scan_jumps(restricted, x[free], nearby=True)
            z = z if restricted.constraints else quasi_newton(restricted, z, rough)
            found.add(certify_by_surrogate(restricted, z, initial, self.certify, self.samples))
        if not found.maxima:
            found.add(last := self.certify(restricted, initial[free], initial))
            found.failures.sort(key=lambda failure: failure is not last)
        return found


def _threads(restricted: RestrictedObjective) -> AbstractContextManager[None]:
    return threads_for(max(restricted.objective.traits.work, len(restricted.free) ** 3 / 3))


def _weight_and_margin(sample: RestrictedObjective) -> tuple[float, float]:
    """What a row of the sample counts for, and how far behind on it is too far to catch up."""
    weights = sample.objective.units.weights
    weight = 1.0 if weights is None else weights.mean()
    return weight, (tol.SAMPLE_LEAD + 2 * len(sample.free)) * weight


def _contenders(
    multistart: MultiStart, own: Maximum | Failure | None = None, first: Array | None = None
) -> list[Array]:
    """A sample's points that may lead on all the rows. `first` stands for the user's `own`."""
    ranked = multistart.found.ranked()
    found = [] if own is None or first is None else [(first, own.value)]
    found += [(other.x, other.value) for other in ranked[:_CONTENDERS] if other is not own]
    best = max((other.value for other in ranked), default=-np.inf)
    margin = _weight_and_margin(multistart.restricted)[1]
    values = np.array([value for _, value in found])
    # Maxima of one height are mirror images or relabellings, and two of them show that.
    twins = np.tril(np.abs(values - values[:, None]) < tol.SAME_HEIGHT, -1).sum(1)
    return [found[i][0] for i in np.flatnonzero((values >= best - margin) & (twins < 2))]
