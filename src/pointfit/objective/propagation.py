"""Expectation propagation (EP), for crossed, chained and otherwise linked effects.

Each row that is not Gaussian in the effects gets a Gaussian stand-in, its site. The sites are
updated together until each one gives its index the same mean and variance as the true row would.
The log-likelihood is then that of the Gaussian model, which Laplace's method gives exactly, plus
each row's log E[exp(g - q)]. That is stationary in the sites, so its gradient holds them fixed.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from pointfit.errors import Finding
from pointfit.numerics.anderson import Anderson
from pointfit.numerics.differences import GradientDifferencer
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.base import Traits
from pointfit.objective.effects import RowEffects
from pointfit.objective.joint import Joint
from pointfit.objective.laplace import LaplaceMarginal, Peak
from pointfit.objective.refinement import Refinement
from pointfit.objective.sites import Sites, Tilted, by_index

# A mismatch is a bound on about the square of the gradient's error, in standard errors.
_CONVERGED = 1e-15
_ROUGH = 1e-4, 3e-3  # enough to measure an error by: a mismatch, or a share of the first one
_POINTS = (3, 5, 9, 17, 33, 65, 129, 257)
_RULE_MISMATCH = 1e-10  # between two rules that are as good as each other
_AT_ROUNDING = 1e-10  # mismatch below which a sweep that gains nothing has met the rounding error
_MOST_SWEEPS = 150
_MOST_RETREATS = 6  # from sites that leave no normal distribution, each with half the step
_VARIANCE_CHANGE = 0.1, 3.0  # factors by which one site may change its marginal's variance
_PRECISION = 1e-11  # of the Hessian
_SWEEPS = 5  # for a gradient, as a rough measure of the work
_CENTRAL_WORK = 2e8  # floating-point operations, below which central differences are affordable


class _Fixed(NamedTuple):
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

    def __init__(self, base: LaplaceMarginal) -> None:
        joint, latent = base.joint, base.coordinates
        self.sites: list[Sites] = []
        self._means: list[Array] = []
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

    def marginal(self) -> LaplaceMarginal:
        """For the sites as they are now. A copy, since each one remembers its last solution."""
        found = copy.copy(self._unused)
        found.start = self.guess
        return found

    def start_at(self, x: Array) -> None:
        self.guess, self.is_cold = self.base.with_modes(x), False
        for own in self.sites:
            own.start_at(self.guess)

    def moments(self, points: int, x: Array) -> _Fixed | None:
        marginal = self.marginal()
        if (peak := marginal.peak(x)) is None:
            return None
        found = _Fixed(marginal, peak, [], [], [])
        for own in self.sites:
            predictors = own.predictors(peak.x)
            mean, variance = _index_moments(own, marginal, peak, predictors)
            found.means.append(mean)
            found.variances.append(np.maximum(variance, 0))
            found.tilted.append(own.tilted(predictors, mean, found.variances[-1], points))
        is_finite = np.isfinite(sum(np.sum(own[:3]) for own in found.tilted))
        return found if is_finite else None

    def solve(self, x: Array, points: int, is_rough: bool) -> _Fixed | None:
        """The fixed point from the last sites, or else from those of Laplace's method."""
        kept = [own.state.copy() for own in self.sites], self.guess, self.is_cold
        for own, mean in zip(self.sites, self._means, strict=False):
            own.recentre(mean)
        found = None if self.is_cold else self._iterate(x, points, is_rough)
        if found is None:
            self.start_at(x)
            found = self._iterate(x, points, is_rough)
        if found is None:
            states, self.guess, self.is_cold = kept
            for own, state in zip(self.sites, states, strict=True):
                own.state[:] = state
        else:
            self.guess, self._means = found.peak.x, found.means
        return found

    def _iterate(self, x: Array, points: int, is_rough: bool) -> _Fixed | None:
        if (found := self.moments(points, x)) is None:
            return None
        unit = self._information(found)
        units = np.array([unit, np.sqrt(unit)])
        ends, tolerance = np.cumsum(list(map(len, found.means)))[:-1], _CONVERGED
        mixer, least, retreats = Anderson(), np.inf, 0
        for sweep in range(_MOST_SWEEPS):
            residual = np.hstack(list(map(_update, self.sites, *found[2:]))) / units
            mismatch = float(np.vdot(residual, residual))
            if is_rough and not sweep:
                tolerance = max(_ROUGH[0], _ROUGH[1] * min(mismatch, len(unit) * _ROUGH[1]))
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

    def _information(self, found: _Fixed) -> Array:
        """Each row's, plus a typical row's: the unit of a site's precision."""
        bends = (
            np.abs(own.state[0] * (1 if own.weights is None else own.weights) - tilted.bend)
            for own, tilted in zip(self.sites, found.tilted, strict=True)
        )
        return np.concatenate([own + own.mean() + 1e-300 for own in bends])

    def points_needed(self, x: Array, is_rough: bool) -> int | None:
        """The fewest for the tilted moments, at the present sites. None if those are unusable."""
        if self.is_cold:
            self.start_at(x)
        if (found := self.moments(_POINTS[0], x)) is None:
            return None
        unit, last = self._information(found), found.tilted
        at = [own.predictors(found.peak.x) for own in self.sites]
        for points, finer in pairwise(_POINTS):
            each = zip(self.sites, at, found.means, found.variances, strict=True)
            tilted = [
                own.tilted(there, mean, variance, finer) for own, there, mean, variance in each
            ]
            pairs = zip(tilted, last, strict=True)
            slope, bend = np.hstack([np.subtract(a[1:3], b[1:3]) for a, b in pairs])
            # Unlike those of unfinished sweeps, these errors sit in the few widest rows.
            error = np.sum(np.abs(slope) / np.sqrt(unit) + np.abs(bend) / unit) ** 2 / len(unit)
            if error < (_ROUGH[0] if is_rough else _RULE_MISMATCH):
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
    plain = effects.rows if type(effects) is RowEffects else ()
    rows = next((own for own in plain if own.term is sites.gaussian), None)
    if rows is None or not isinstance(effects, RowEffects):
        covariance = marginal.covariance(peak.x, np.zeros((len(peak.x), 0)))
        return sites.index_at(predictors)[0], covariance.variances(sites.index.jacobian(peak.x))
    mean, *slopes = sites.index_at(predictors, list(rows.loadings))
    slope, inverse = dict(zip(rows.loadings, slopes, strict=True)), 2 * peak.factor.inverse
    inverse[effects.pattern.diagonal] /= 2
    pairs = zip(rows.pairs, rows.maps, strict=True)
    parts = (slope[a] * slope[b] * spread.to_rows(inverse) for (a, b), spread in pairs)
    return mean, sum(parts, np.zeros(len(mean)))


class Propagation(Refinement):
    """`points` is the size of the rule for each row's tilted moments."""

    def __init__(
        self,
        base: LaplaceMarginal,
        points: int,
        model: GaussianModel | None = None,
        is_rough: bool = False,
    ) -> None:
        super().__init__(base)
        self.points, self.model, self.is_rough = points, model or GaussianModel(base), is_rough
        self._differencer = GradientDifferencer(central=base.traits.work < _CENTRAL_WORK)

    def on(self, base: LaplaceMarginal) -> "Propagation":
        return Propagation(base, self.points)

    @property
    def traits(self) -> Traits:
        return Traits(self.base.size, _PRECISION, _SWEEPS * self.base.traits.work, costly=True)

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        if order == 2:
            return self.differenced(self._differencer, x, free, basis)
        if (found := self.model.solve(x, self.points, self.is_rough)) is None:
            return Derivatives(-np.inf)
        with self._sloped(found) as marginal:
            gaussian = marginal.evaluate(found.peak.x, order, free, basis)
        excess = sum(own.log_mass.sum() for own in found.tilted)
        return gaussian._replace(value=gaussian.value + excess)

    @contextmanager
    def _sloped(self, found: _Fixed) -> Iterator[LaplaceMarginal]:
        """The Gaussian model, with EP's gradient."""
        with ExitStack() as stack:
            for own, tilted in zip(self.model.sites, found.tilted, strict=True):
                stack.enter_context(own.sloped(tilted))
            yield found.marginal

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        own = self._likelihood
        assert isinstance(own, Propagation)
        found = own.model.solve(x, self.points, False)
        assert found is not None
        with own._sloped(found) as marginal:
            return iter(list(marginal.scores(found.peak.x, basis)))

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return "expectation propagation", []
