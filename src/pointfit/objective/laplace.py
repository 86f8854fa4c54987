"""The Laplace approximation: continuous effects integrated out around their conditional mode."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pointfit.errors import Finding, ModelError
from pointfit.numerics.cholesky import Factor
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.differences import GradientDifferencer
from pointfit.numerics.types import Array, Derivatives, summing_matrix
from pointfit.objective.base import Latent, Objective, Traits, Units
from pointfit.objective.effects import Effects, GeneralEffects, Inner, RowEffects
from pointfit.objective.groups import Groups
from pointfit.objective.linked_effects import LinkedEffects
from pointfit.terms.breakpoints import Breakpoint

_PRECISION = 1e-12  # of a Hessian that is differenced from the exact gradient
_SAMPLE_ROWS = 6000
_MOST_CANCELLATION = 1e9  # in the pivots, which leaves the log-determinant good to 1e-7
_MOST_IDLE_STEPS = 3  # of the inner ascent that gain nothing, which rounding then limits


class Peak(NamedTuple):
    """The point with its effects at their mode, the joint density there, and its curvature."""

    x: Array
    value: float
    factor: Factor


class LaplaceMarginal(Objective, Units, Latent):
    """log L(theta) = f(theta, u*) - log det(H) / 2 + (m / 2) log(2 pi).

    f is the `joint` log density, u* is its mode in the m effects, and H is minus its Hessian in
    them. `names` are the integrated variables. Each unit is a group of rows that share effects.
    """

    def __init__(
        self,
        joint: Objective,
        coordinates: Array,
        names: Collection[str],
        start: Array,
        strides: Array,
    ) -> None:
        self.joint, self.coordinates, self.names = joint, coordinates, names
        self.size, self.start, self.strides = joint.traits.size, start, strides
        self.effects: Effects = (
            RowEffects.of(joint, coordinates)
            or LinkedEffects.of(joint, coordinates, start, strides)
            or GeneralEffects(joint, coordinates, strides)
        )
        visible = self.size - len(coordinates)
        self.work = (
            3
            * (visible + 2)
            * (joint.traits.work + 1e3 * len(coordinates))
            * (visible if isinstance(self.effects, GeneralEffects) else 1)
        )
        self._differencer = GradientDifferencer(central=self.work < 2e8)
        self._last: Peak | None = None
        self._factored: tuple[Inner, Factor | None] | None = None
        self._slope: tuple[Array, Array, Array] | None = None

    @property
    def traits(self) -> Traits:
        return Traits(self.size, _PRECISION, self.work, costly=True)

    @property
    def units(self) -> Units:
        return self

    @property
    def latent(self) -> Latent:
        return self

    def breakpoints(self, x: Array) -> list[Breakpoint]:
        """Kinks are refused beforehand, and priors with inequalities are kept outside."""
        return []

    def peak(self, x: Array) -> Peak | None:
        """None if there is no regular mode, so that a failed solve is never taken for a value."""
        last = self._last
        if last is not None:
            x = x.copy()
            x[self.coordinates] = last.x[self.coordinates]
            if np.array_equal(x, last.x):
                return last
        for guess in ([] if last is None else [last.x]) + [self.start]:
            if (found := self._solve(x, guess[self.coordinates])) is not None:
                self._last = found
                return found
        return None

    def _factor(self, at: Inner) -> Factor | None:
        known = self._factored
        if (
            known is None
            or known[0].pattern is not at.pattern
            or not np.array_equal(known[0].negative_hessian, at.negative_hessian)
        ):
            known = self._factored = at, at.pattern.factor(at.negative_hessian)
        return known[1]

    def _solve(self, x: Array, u: Array) -> Peak | None:
        inner, limit = self.effects.given(x), self.strides[self.coordinates]
        at, previous, idle = inner(u), np.inf, 0
        for _ in range(100):
            if not np.isfinite(at.value + at.gradient.sum() + at.negative_hessian.sum()):
                return None
            factor = self._factor(at)
            step = (factor or _damped(at)).solve(at.gradient)
            decrement = float(step @ at.gradient)
            # The log-determinant is not stationary in the effects, so they must be very exact.
            exact = self.effects.is_quadratic and decrement < 1e-2
            if exact or decrement < 1e-19 * len(u) or previous / 100 < decrement < 1e-11:
                point = x.copy()
                point[self.coordinates] = u + step
                if factor is None or factor.cancellation > _MOST_CANCELLATION:
                    return None
                return Peak(point, at.value + decrement / 2, factor)
            step, previous = np.clip(step, -limit, limit), decrement
            for attempt in range(20):
                there = inner(u + step)
                if there.value > at.value - 1e-11 * (1 + abs(at.value)):
                    break
                step = step / (2 if attempt < 3 else 8)
            else:
                return None
            idle += attempt > 0 and there.value < at.value + 1e-3 * decrement
            if idle > _MOST_IDLE_STEPS:
                return None
            u, at = u + step, there
        return None

    def _laplace(self, peak: Peak) -> float:
        return peak.value - peak.factor.logdet / 2 + len(self.coordinates) / 2 * np.log(2 * np.pi)

    def _gradient(self, x: Array, free: Array) -> Array:
        peak = self.peak(x)
        if peak is None:
            return np.full(len(free), np.nan)
        if (
            self._slope is None
            or self._slope[0] is not peak.x
            or not np.array_equal(self._slope[1], free)
        ):
            self._slope = peak.x, free, self.effects.gradient(peak.x, peak.factor, free)
        return self._slope[2]

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        peak = self.peak(x)
        if peak is None:
            return Derivatives(-np.inf)
        if not order:
            return Derivatives(self._laplace(peak))

        def gradient(z: Array) -> Array:
            point = x.copy()
            point[free] = z
            return self._gradient(point, free)

        own, hessian = gradient(x[free]), None
        if order == 2:
            kept = self._slope
            hessian = self._differencer.hessian(
                gradient, x[free], own, self.strides[free], free.tobytes(), basis
            )
            self._last, self._slope = peak, kept
        return Derivatives(self._laplace(peak), own if basis is None else own @ basis, hessian)

    def with_modes(self, x: Array) -> Array:
        peak = self.peak(x)
        return x if peak is None else peak.x

    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        peak, root = self.peak(x), root.copy()
        assert peak is not None
        root[self.coordinates] = peak.factor.solve(self.effects.cross(peak.x, root))
        return FactoredCovariance(
            root, peak.factor, summing_matrix(self.coordinates, self.size).tocsr()
        )

    def contributions(self, x: Array) -> dict[str, Array]:
        return self.joint.contributions(self.with_modes(x))

    @cached_property
    def _likelihood(self) -> "LaplaceMarginal":
        joint = self.joint.likelihood(self.names)
        return (
            self
            if joint is self.joint
            else LaplaceMarginal(joint, self.coordinates, self.names, self.start, self.strides)
        )

    def likelihood(self, keep: Collection[str] = ()) -> "LaplaceMarginal":
        return self._likelihood

    @cached_property
    def groups(self) -> Groups:
        if not isinstance(self.effects, RowEffects):
            raise ModelError(
                "This needs effects that split into independent groups, each entering its rows "
                'directly. Use the Laplace fit\'s own errors, pf.profile or kind="parametric".'
            )
        return Groups(self.effects)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.groups.count if isinstance(self.effects, RowEffects) else 1

    @cached_property
    def weights(self) -> Array | None:  # type: ignore[override]
        """A weighted row with no effect stands for several units; one with an effect does not."""
        if self.joint.units.weights is None or not isinstance(self.effects, RowEffects):
            return None
        weights = np.ones(self.groups.count)
        weights[self.groups.of_unit] = self.joint.units.weights
        weights[self.groups.of_effect] = 1
        return weights if (weights != 1).any() else None

    def labels(self, by_row: Array) -> Array:
        return self.groups.labels(by_row)

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        own = self._likelihood
        peak = own.peak(x)
        assert peak is not None
        scores = own.groups.scores(peak.x, peak.factor, basis)
        weights = own.weights
        yield scores if weights is None else scores / np.where(weights > 0, weights, 1)[:, None]

    def reweighted(self, weights: Array) -> "LaplaceMarginal":
        raise ModelError(
            'Rows that share an integrated effect cannot be resampled. Use kind="parametric".'
        )

    def subsamples(self) -> Sequence[Objective]:
        return [] if self._sample is None else [self._sample]

    @cached_property
    def _sample(self) -> "LaplaceMarginal | None":
        """The rows of a tenth or less of the levels of the largest factor."""
        if not isinstance(self.effects, RowEffects) or self.joint.units.count < 3 * _SAMPLE_ROWS:
            return None
        levels = self.effects.levels()
        if levels is None or levels.max() < 300:
            return None
        share = max(_SAMPLE_ROWS / len(levels), 100 / levels.max())
        chosen = np.random.default_rng(0).random(levels.max() + 1) < share
        sample = self.effects.joint.of_units(np.flatnonzero(chosen[levels]))
        return LaplaceMarginal(sample, self.coordinates, self.names, self.start, self.strides)

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return "Laplace's method" + " (exact here)" * self.effects.is_quadratic, []

    def check_derivatives(self, x: Array) -> bool:
        changed = self.joint.check_derivatives(self.with_modes(x))
        if changed:
            self._last = self._slope = None
        return changed


def _damped(at: Inner) -> Factor:
    """A positive definite stand-in, for climbing where the density is not concave."""
    diagonal = at.pattern.diagonal
    scale = np.abs(at.negative_hessian[diagonal])
    scale = np.where(scale > 0, scale, 1.0)
    damping, negative_hessian = 1e-3, at.negative_hessian.copy()
    while True:
        negative_hessian[diagonal] = scale * (1 + damping)
        if (factor := at.pattern.factor(negative_hessian)) is not None:
            return factor
        damping *= 8
