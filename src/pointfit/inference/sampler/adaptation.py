"""Adapts the proposal to a density by importance sampling, and probes the tails that it may miss.

Each round weighs draws from the proposal together with far wider ones, as one sample from the
mixture of both, and fits the next proposal to them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from arviz_stats.base import array_stats

import pointfit.tolerances as tol
from pointfit.inference.sampler.mixture import StudentMixture, log_student, log_sum
from pointfit.numerics.types import Array

type LogDensity = Callable[[Array], Array]  # at each row

_GOOD, _MOST_ROUNDS = 0.75, 10  # an efficiency that ends the adaptation, and its most rounds
_PROGRESS = 1.1  # factor by which a round must raise the efficiency, to count as progress
_PATIENCE = 3  # rounds without progress
_TO_LEARN_FROM = 0.1, 0.5  # effective draws for each coordinate, in the first round and later
_FIRST_DRAWS, _MOST_DRAWS = 400, 8000  # of a round
_DRAWS_PER_PARAMETER = 12  # of the mixture
_PROBES_PER_DRAW = 0.25
_PROBE_SCALE = 4.0  # times the proposal's
_UNDERFLOW = -200.0  # twice a log that adds nothing; lower ones would be slow subnormal numbers
_MOST_COMPONENTS = 24
_NEGLIGIBLE = 1e-7  # share of the total weight
_FEWEST_EFFECTIVE = 0.05  # share of a round's draws; the weights are tempered until they give it


class Probe:
    """Cauchy draws around each component: half in all directions, and half along one of `rays`.

    In many dimensions, the first kind would seldom meet a tail that is heavy in one of them.
    """

    def __init__(self, mixture: StudentMixture, rays: Array) -> None:
        self.mixture, self._units = mixture, []
        for own in mixture.components:
            white = rays @ own.whitening
            self._units.append(white / np.linalg.norm(white, axis=1, keepdims=True))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        points, counts = [], rng.multinomial(count, self.mixture.shares)
        for own, units, wanted in zip(self.mixture.components, self._units, counts, strict=True):
            noise = rng.standard_normal((wanted, self.mixture.size))
            unit = units[rng.integers(len(units), size=wanted)]
            stretch = _PROBE_SCALE / np.abs(rng.standard_normal((wanted, 1)))
            along = noise + (stretch - 1) * np.sum(noise * unit, 1, keepdims=True) * unit
            white = np.where(rng.random((wanted, 1)) < 0.5, along, stretch * noise)
            points.append(own.centre + white @ own.root.T)
        return np.vstack(points)

    def log_density(self, points: Array) -> Array:
        size, found, log_scale = self.mixture.size, [], np.log(_PROBE_SCALE)
        for own, units in zip(self.mixture.components, self._units, strict=True):
            white = own.whitened(points)
            squares, along = np.einsum("ij,ij->i", white, white), np.square(units @ white.T)
            # Cauchy along each ray and normal across it, relative to the nearest ray.
            top = along.max(0)
            relative = np.exp(np.maximum(along - top, _UNDERFLOW) / 2) / (
                1 + along / _PROBE_SCALE**2
            )
            across = -np.maximum(squares - top, 0) / 2 - (size - 1) / 2 * np.log(2 * np.pi)
            by_ray = across + np.log(relative.sum(0) / np.pi)
            wide = log_student(squares / _PROBE_SCALE**2, 1.0, size) - size * log_scale
            both = np.logaddexp(by_ray - log_scale - np.log(len(units)), wide)
            found.append(both + np.log(own.share / 2) - own.log_volume)
        return log_sum(np.array(found))


@dataclass(frozen=True)
class Trial:
    """Points with the target's and the proposal's log density: `count` proposals, then probes."""

    count: int
    points: Array
    log_p: Array
    log_q: Array
    log_pooled: Array  # the density of the mixture of both kinds

    @classmethod
    def probed(
        cls,
        density: LogDensity,
        probe: Probe,
        proposals: Array,
        log_p: Array,
        probes: int,
        rng: np.random.Generator,
    ) -> "Trial":
        """From proposals whose density is known."""
        wide, share = probe.draw(rng, probes), probes / (probes + len(proposals))
        points = np.vstack([proposals, wide])
        log_q = probe.mixture.log_density(points)
        pooled = np.logaddexp(np.log1p(-share) + log_q, np.log(share) + probe.log_density(points))
        return cls(len(proposals), points, np.concatenate([log_p, density(wide)]), log_q, pooled)

    @cached_property
    def log_ratios(self) -> Array:
        return (self.log_p - self.log_q)[: self.count]

    @cached_property
    def log_mass(self) -> float:
        return float(log_sum(self.log_p - self.log_pooled) - np.log(len(self.points)))

    @cached_property
    def weights(self) -> Array:
        """Of all the points, as a sample from the target."""
        return np.exp(self.log_p - self.log_pooled - self.log_mass) / len(self.points)

    @property
    def log_mass_error(self) -> float:
        """The two kinds of point are strata of fixed sizes."""
        strata = np.split(self.weights, [self.count])
        return float(np.sqrt(sum(len(own) * own.var() for own in strata)))

    @property
    def efficiency(self) -> float:
        """Effective draws for each proposal, allowing for what only the probes have reached."""
        return self.efficiency_of(self.log_q)

    def efficiency_of(self, log_q: Array) -> float:
        """The same for another proposal, from its density at the points."""
        counts = self.weights > _NEGLIGIBLE
        ratios = np.exp(self.log_p - self.log_mass - log_q)[counts]
        return float(1 / (self.weights[counts] @ ratios)) if counts.any() else 0.0

    @cached_property
    def _ratios(self) -> Array:
        return np.exp(self.log_p - self.log_mass - self.log_q)

    def ratio_beyond(self, mass: float) -> float:
        """The inverse of `mass_beyond`."""
        order = np.argsort(-self._ratios)
        return float(self._ratios[order[np.searchsorted(np.cumsum(self.weights[order]), mass)]])

    def mass_beyond(self, ratio: float) -> float:
        """The probability of the region where the target exceeds the proposal by this factor."""
        return float(self.weights[self._ratios > ratio].sum())

    def resampled(self, rng: np.random.Generator, count: int) -> Array:
        """Positions of points, as draws from the target."""
        return rng.choice(len(self.points), count, p=self.weights / self.weights.sum())


def effective_count(log_weights: Array) -> float:
    """Kish's effective sample size."""
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights @ weights))


def pareto_k(log_ratios: Array) -> float:
    """The shape of the ratios' upper tail. Ratios that hardly vary have no tail to fit."""
    finite = log_ratios[np.isfinite(log_ratios)]
    if len(finite) < tol.FEWEST_EFFECTIVE_DRAWS:
        return np.inf
    if np.ptp(finite) < tol.EXACT_APPROXIMATION:
        return 0.0
    try:
        shape = float(array_stats.psislw(-finite)[1])
    except ValueError:  # the largest ratios are tied
        return np.inf
    return np.inf if np.isnan(shape) else shape


def improved(mixture: StudentMixture, trial: Trial, may_split: bool) -> StudentMixture:
    """The mixture fitted to a trial, with more components if they promise more efficiency."""
    possible = np.isfinite(trial.log_p)
    points, log_weights = trial.points[possible], (trial.log_p - trial.log_pooled)[possible]
    # A few huge weights would collapse the mixture, so it is moved only part of the way to them.
    while (count := effective_count(log_weights)) < _FEWEST_EFFECTIVE * len(points):
        log_weights = 0.7 * log_weights
    weights = np.exp(log_weights - log_sum(log_weights))
    counts, heaviest = weights > _NEGLIGIBLE, points[weights.argmax()]
    log_p = (log_weights + trial.log_pooled[possible])[counts]
    points, weights = points[counts], weights[counts]
    found = [mixture.fitted(points, weights, 3)]
    has_room = len(mixture.components) < _MOST_COMPONENTS
    if has_room and (missed := trial.mass_beyond(tol.HARMLESS_RATIO)) > tol.MISSED_MASS:
        found.append(mixture.with_component(heaviest, missed).fitted(points, weights))
    if may_split and has_room and count > mixture.parameter_count:
        found.append(found[0].split(points, weights).fitted(points, weights))

    def score(own: StudentMixture) -> float:
        """Minus the log of the mean importance ratio, less the cost of the noise in the fit."""
        mean = log_sum(np.log(weights) + log_p - own.log_density(points))
        return float(-mean - own.parameter_count / count)

    return max(found, key=score)


def adapt(
    density: LogDensity, mixture: StudentMixture, rays: Array, rng: np.random.Generator
) -> tuple[StudentMixture, Trial]:
    """The most efficient proposal that was tried, with its trial."""
    tried: list[tuple[StudentMixture, Trial]] = []
    count, idle, best = _FIRST_DRAWS * len(mixture.components), 0, 0.0
    for turn in range(_MOST_ROUNDS):
        points = mixture.draw(rng, min(count, _MOST_DRAWS), is_balanced=True)
        probes = int(_PROBES_PER_DRAW * len(points))
        trial = Trial.probed(density, Probe(mixture, rays), points, density(points), probes, rng)
        tried.append((mixture, trial))
        idle = 0 if trial.efficiency > _PROGRESS * best else idle + 1
        best = max(best, trial.efficiency)
        if best > _GOOD or idle == _PATIENCE or not np.isfinite(trial.log_mass):
            break
        if effective_count(trial.log_ratios) < _TO_LEARN_FROM[turn > 0] * mixture.size:
            break
        mixture = improved(mixture, trial, may_split=turn > 0)
        count = max(3 * _FIRST_DRAWS, int(_DRAWS_PER_PARAMETER * mixture.parameter_count))

    def efficiency(pair: tuple[StudentMixture, Trial]) -> float:
        """A proposal's own trial flatters it if that missed a tail, so the last one judges too."""
        return min(pair[1].efficiency, trial.efficiency_of(pair[0].log_density(trial.points)))

    return max(tried, key=efficiency)
