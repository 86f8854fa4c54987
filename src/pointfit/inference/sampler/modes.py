"""Lists the posterior's modes. A fit needs only the highest, and a sampler all that hold mass."""

from contextlib import suppress
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.inference.sampler.batches import values_at
from pointfit.inference.sampler.tails import require_proper
from pointfit.inference.sampler.target import Peak, Target
from pointfit.numerics.types import Array
from pointfit.objective.base import smallest_sample
from pointfit.optimize.far_starts import LINE_POINTS, beyond_a_valley, reflections, rises

MOST_PROPOSED = 300  # coordinates; no proposal can be adapted in more
MOST_MODES = 64
_MOST_LABELS = 4  # components whose relabellings are listed
_MOST_COMPONENTS = 30  # for which one relabelling is tried, to tell that there are too many
_NEGLIGIBLE = 15.0  # nats by which a mode's mass is below the largest
_MOST_RISES, _LINE_WORK = 3, 1.5e10  # climbed in vain; and the points times a Hessian's work


class Modes(NamedTuple):
    peaks: list[Peak]  # the fit's own first
    relabellings: list[Peak]  # that are left out of `peaks`
    has_more: bool  # whether modes with mass were met that could not be listed


def checked_modes(target: Target, keeps_labels: bool = False) -> Modes:
    """Those of a posterior that has been shown to be proper; none if it is too wide to tell."""
    if target.size > MOST_PROPOSED:
        return Modes([], [], False)
    if not target.size:
        return Modes([Peak(np.empty(0), np.empty((0, 0)), 0.0)], [], False)
    search = _Search(target)
    found = search.found if target.problem.objective.traits.is_concave else search.run()
    require_proper(target, found)
    modes = Modes([], [], search.has_more)
    for peak in found:
        is_copy = keeps_labels and any(_is_relabelling(target, peak, of) for of in modes.peaks)
        (modes.relabellings if is_copy else modes.peaks).append(peak)
    return modes


class _Search:
    def __init__(self, target: Target) -> None:
        self.target, self.found, self.has_more = target, [target.first_peak()], False

    def run(self) -> list[Peak]:
        target, first, failures = self.target, self.found[0], 0
        for mode in target.fit.modes[1:]:
            with suppress(ModelError):  # a mode at a limit, which has no ordinary point
                self._add(_placed(target, {str(n): a.values for n, a in mode.estimate.items()}))
        for z in self._rises(first):
            if not self._add(z) and (failures := failures + 1) == _MOST_RISES:
                break
        self._add_copies()
        for z in self._relabelled(first, range(_MOST_LABELS + 1, _MOST_COMPONENTS + 1)):
            other = target.climbed(z)
            if other and self._is_new(other.z) and other.log_mass > first.log_mass - _NEGLIGIBLE:
                self.has_more = True
                break
        level = max(own.log_mass for own in self.found) - _NEGLIGIBLE
        return [own for own in self.found if own is first or own.log_mass > level]

    def _is_new(self, z: Array) -> bool:
        return all(own.squares(z) > 1 for own in self.found)

    def _add(self, z: Array, copy: Peak | None = None) -> bool:
        """Climb from `z`, and keep a new mode. `copy` serves where there is no smooth one."""
        if self.has_more or not self._is_new(z):
            return False
        peak, top = self.target.climbed(z) or copy, max(own.log_mass for own in self.found)
        if not (peak and self._is_new(peak.z) and peak.log_mass > top - _NEGLIGIBLE):
            return False
        if len(self.found) < MOST_MODES:
            self.found.append(peak)
            return True
        self.has_more = bool(peak.log_mass > top + np.log(tol.MISSED_MASS))
        return False

    def _add_copies(self) -> None:
        """Relabel, reflect and combine the modes, until that gives no more."""
        target, problem = self.target, self.target.problem
        steps = np.reshape([own.z - self.found[0].z for own in self.found[1:]], (-1, target.size))
        signs = reflections(problem.parameters, list(problem.visible), target.surface.free)
        for peak in self.found:  # which grows meanwhile
            for z in self._relabelled(peak, range(2, _MOST_LABELS + 1)):
                self._add(z)
            for at, value in self._about_as_high(peak.z * signs, peak):
                copy = Peak(peak.z * signs[at], signs[at, :, None] * peak.root, value)
                self._add(copy.z, None if target.is_smooth else copy)
            # Parts of a model that each have several modes have them in every combination.
            for at, _ in self._about_as_high(peak.z + steps, peak):
                self._add(peak.z + steps[at])

    def _rises(self, peak: Peak) -> Array:
        target, objective = self.target, smallest_sample(self.target.problem.objective)
        if len(target.latent) or target.size * LINE_POINTS * objective.traits.work > _LINE_WORK:
            return np.empty((0, target.size))
        every = np.arange(target.size)
        return rises(lambda z: values_at(objective, target.lift(z)), peak.z, peak.root, every)

    def _about_as_high(self, z: Array, peak: Peak) -> list[tuple[int, float]]:
        return beyond_a_valley(self.target.values, z, peak.z, peak.root, peak.value)

    def _relabelled(self, peak: Peak, counts: range) -> list[Array]:
        """Points with two labels swapped, on every axis of one length, that are about as high.

        The search reports only some of the modes of a mixture, since they are all one fit.
        """
        problem, found = self.target.problem, []
        lengths = {n for name in problem.visible for n in problem.parameters.axes[name].shape}
        for length in sorted(lengths & set(counts)):
            naturals, labels = _naturals(self.target, peak.z), range(length)
            for a, b in combinations(labels, 2) if length <= _MOST_LABELS else pairwise(labels):
                order, swapped = np.arange(length), {}
                order[[a, b]] = b, a
                for name, value in naturals.items():
                    for axis in np.flatnonzero(np.array(value.shape) == length):
                        value = swapped[name] = np.take(value, order, axis)
                with suppress(ModelError):  # as for an ordered vector
                    found.append(_placed(self.target, swapped))
        points = np.reshape(found, (-1, self.target.size))
        return [points[at] for at, _ in self._about_as_high(points, peak)]


def _naturals(target: Target, z: Array) -> dict[str, Array]:
    values = target.problem.natural(target.surface.point(z))
    return {name: values[name] for name in target.problem.visible}


def _placed(target: Target, naturals: dict[str, Array]) -> Array:
    """The inverse of `_naturals`."""
    problem, surface = target.problem, target.surface
    free = {name: own for name, own in naturals.items() if name not in problem.request.fixed}
    return problem.parameters.place(problem.binding, surface.origin, free, "modes")[surface.free]


def _is_relabelling(target: Target, peak: Peak, of: Peak) -> bool:
    """Whether it is as high, and some variable has the same values in another order."""
    pairs = zip(_naturals(target, peak.z).values(), _naturals(target, of.z).values(), strict=True)
    return abs(peak.value - of.value) < tol.SAME_PEAK and any(
        np.allclose(np.sort(a, None), np.sort(b, None), 0, np.ptp(a) / 100)
        and not np.allclose(a, b, 0, np.ptp(a) / 100)
        for a, b in pairs
    )
