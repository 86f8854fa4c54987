"""The fixed point of expectation propagation: a Gaussian model whose sites match their rows."""

import copy
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from pointfit.numerics.anderson import Anderson
from pointfit.numerics.types import Array
from pointfit.objective.effects import RowEffects
from pointfit.objective.joint import Joint
from pointfit.objective.laplace import LaplaceMarginal, Peak
from pointfit.objective.linked_effects import LinkedEffects
from pointfit.objective.sites import Sites, Tilted, by_index
from pointfit.terms.composite import row_core

# A mismatch is a bound on about the square of the gradient's error, in standard errors.
CONVERGED = 1e-15  # for a gradient that is differenced
ROUGH = 1e-4  # enough to measure an error by, as is this share of the first sweep's
_ROUGH_SHARE = 3e-3
_POINTS = (9, 17, 33, 65, 129, 257)  # for the tilted moments; fewer would miss the sixth
SAFE_POINTS = 65  # before the marginals' widths are known
_RULE_MISMATCH = 1e-10  # between two rules that are as good as each other
_AT_ROUNDING = 1e-10  # mismatch below which a sweep that gains nothing has met the rounding error
_MOST_SWEEPS = 150
_MOST_RETREATS = 6  # from sites that leave no normal distribution, each with half the step
_VARIANCE_CHANGE = 0.1, 3.0  # factors by which one site may change its marginal's variance


class Moments(NamedTuple):
    """The Gaussian model with the current sites, and the moments of each term's indices."""

    marginal: LaplaceMarginal
    peak: Peak
    means: list[Array]
    variances: list[Array]
    tilted: list[Tilted]


class GaussianModel:
    """The density of `base`, with a site for each row that has a single index and is not Gaussian.

    EP does not apply if there are no `sites`, or if a term with no formula is not Gaussian.
    """

    def __init__(self, base: LaplaceMarginal, like: "GaussianModel | None" = None) -> None:
        """`like` differs only in priors of other parameters, and lends its sites."""
        joint, latent = base.joint, base.coordinates
        self.sites: list[Sites] = []
        self._means: list[Array] = []
        self._solved: tuple[int, float, Moments] | None = None  # with its points and tolerance
        self.base, self.is_cold, self.guess = base, True, base.start
        if not isinstance(joint, Joint):
            return
        sets, parts = [by_index(part, latent) for part in joint.parts], []
        for part, index in chain(*filter(None, sets)) if all(sets) else ():
            if index is not None:
                self.sites.append(Sites(part.term, index, part.row_weights(joint.weights)))
            parts.append(part if index is None else replace(part, term=self.sites[-1].gaussian))
        if self.sites:
            gaussian = Joint(parts, joint.size, joint.count, joint.weights, joint.constant)
            self._unused = LaplaceMarginal(gaussian, latent, base.names, base.start, base.strides)
        if like is not None and len(like.sites) == len(self.sites):
            self.guess, self.is_cold = like.guess, like.is_cold
            for own, other in zip(self.sites, like.sites, strict=True):
                own.state[:] = other.state

    def marginal(self) -> LaplaceMarginal:
        """For the sites as they are now. A copy, since each one remembers its last solution."""
        found = copy.copy(self._unused)
        found.start = self.guess
        return found

    def start_at(self, x: Array) -> None:
        self.guess, self.is_cold = self.base.with_modes(x), False
        for own in self.sites:
            own.start_at(self.guess)

    def moments(self, points: int, x: Array) -> Moments | None:
        marginal = self.marginal()
        if (peak := marginal.peak(x)) is None:
            return None
        found = Moments(marginal, peak, [], [], [])
        for own in self.sites:
            predictors = own.predictors(peak.x)
            mean, variance = _index_moments(own, marginal, peak, predictors)
            found.means.append(mean)
            found.variances.append(np.maximum(variance, 0))
            found.tilted.append(own.tilted(predictors, mean, found.variances[-1], points))
        is_finite = np.isfinite(sum(np.sum(own[:3]) for own in found.tilted))
        return found if is_finite else None

    def solve(self, x: Array, points: int, tolerance: float) -> Moments | None:
        """The fixed point from the last sites, or else from those of Laplace's method."""
        if self._solved is not None:
            (size, reached, last), self._solved = self._solved, None
            is_here = not np.delete(x - last.peak.x, self.base.coordinates).any()
            if is_here and size == points and reached <= tolerance:
                self._solved = size, reached, last
                return last
        kept = [own.state.copy() for own in self.sites], self.guess, self.is_cold
        for own, mean in zip(self.sites, self._means, strict=False):
            own.recentre(mean)
        found = None if self.is_cold else self._iterate(x, points, tolerance)
        if found is None:
            self.start_at(x)
            found = self._iterate(x, points, tolerance)
        if found is None:
            states, self.guess, self.is_cold = kept
            for own, state in zip(self.sites, states, strict=True):
                own.state[:] = state
        else:
            self.guess, self._means = found.peak.x, found.means
            self._solved = points, tolerance, found
        return found

    def _iterate(self, x: Array, points: int, tolerance: float) -> Moments | None:
        if (found := self.moments(points, x)) is None:
            return None
        unit = self._information(found)
        units = np.array([unit, np.sqrt(unit)])
        ends = np.cumsum(list(map(len, found.means)))[:-1]
        mixer, least, retreats = Anderson(), np.inf, 0
        for sweep in range(_MOST_SWEEPS):
            residual = np.hstack(list(map(_update, self.sites, *found[2:]))) / units
            mismatch = float(np.vdot(residual, residual))
            if not np.isfinite(mismatch):
                return None
            if tolerance == ROUGH and not sweep:
                tolerance = max(ROUGH, _ROUGH_SHARE * min(mismatch, len(unit) * _ROUGH_SHARE))
            if mismatch < tolerance or least < mismatch < _AT_ROUNDING:
                return found
            least, step = min(least, mismatch), mixer.step(residual.ravel())
            while True:
                self._add(step.reshape(2, -1) * units, ends)
                if (moved := self.moments(points, x)) is not None:
                    break
                if (retreats := retreats + 1) > _MOST_RETREATS:
                    return None
                self._add(-step.reshape(2, -1) * units, ends)
                mixer = Anderson(mixer.damping / 2)
                step = mixer.step(residual.ravel())
            found = moved
        return None

    def _information(self, found: Moments) -> Array:
        """Each row's, plus a typical row's: the unit of a site's precision."""
        bends = (
            np.abs(own.state[0] * (1 if own.weights is None else own.weights) - tilted.bend)
            for own, tilted in zip(self.sites, found.tilted, strict=True)
        )
        return np.concatenate([own + own.mean() + 1e-300 for own in bends])

    def _rough_solution(self, x: Array) -> Moments | None:
        tries = (self._solved[0] if self._solved else _POINTS[0], SAFE_POINTS)
        return next(filter(None, (self.solve(x, points, ROUGH) for points in tries)), None)

    def points_needed(self, x: Array, is_rough: bool) -> int | None:
        """The fewest for the tilted moments, at `x`. None if EP does not settle there."""
        if (found := self._rough_solution(x)) is None:
            return None
        unit, at = self._information(found), [own.predictors(found.peak.x) for own in self.sites]
        each = list(zip(self.sites, at, found.means, found.variances, strict=True))
        last = [
            own.tilted(there, mean, variance, _POINTS[0]) for own, there, mean, variance in each
        ]
        for points, finer in pairwise(_POINTS):
            tilted = [
                own.tilted(there, mean, variance, finer) for own, there, mean, variance in each
            ]
            pairs = zip(tilted, last, strict=True)
            slope, bend = np.hstack([np.subtract(a[1:3], b[1:3]) for a, b in pairs])
            # Unlike those of unfinished sweeps, these errors sit in the few widest rows.
            error = np.sum(np.abs(slope) / np.sqrt(unit) + np.abs(bend) / unit) ** 2 / len(unit)
            if error < (ROUGH if is_rough else _RULE_MISMATCH):
                return points
            last = tilted
        return _POINTS[-1]

    def _add(self, change: Array, ends: Array) -> None:
        for own, part in zip(self.sites, np.split(change, ends, axis=1), strict=True):
            own.add(*part)


def _update(sites: Sites, mean: Array, variance: Array, tilted: Tilted) -> Array:
    """The change of each site's precision and slope that alone would match its moments."""
    ratio = 1 + variance * tilted.bend
    limited = np.clip(ratio, *_VARIANCE_CHANGE)
    precision = -np.where(ratio == limited, tilted.bend, (limited - 1) / variance) / limited
    return np.array([precision, tilted.slope / limited + precision * (mean - sites.state[2])])


def _index_moments(
    sites: Sites, marginal: LaplaceMarginal, peak: Peak, predictors: list[Array]
) -> tuple[Array, Array]:
    effects = marginal.effects
    plain = effects.rows if isinstance(effects, LinkedEffects) else effects
    core = row_core(sites.gaussian)
    rows = None
    if isinstance(plain, RowEffects) and core:
        rows = next((own for own in plain.rows if own.term.columns is core.columns), None)
    if rows is None or not isinstance(plain, RowEffects):
        covariance = marginal.covariance(peak.x, np.zeros((len(peak.x), 0)))
        return sites.index_at(predictors)[0], covariance.variances(sites.index.jacobian(peak.x))
    mean, *slopes = sites.index_at(predictors, list(rows.loadings))
    slope, inverse = dict(zip(rows.loadings, slopes, strict=True)), 2 * peak.factor.inverse
    if isinstance(effects, LinkedEffects):
        inverse = 2 * effects.covariances(peak.x, peak.factor)
    inverse[plain.pattern.diagonal] /= 2
    pairs = zip(rows.pairs, rows.maps, strict=True)
    parts = (slope[a] * slope[b] * spread.to_rows(inverse) for (a, b), spread in pairs)
    return mean, sum(parts, np.zeros(len(mean)))
