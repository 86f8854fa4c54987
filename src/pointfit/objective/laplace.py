"""The Laplace approximation: continuous effects integrated out around their conditional mode."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from pointfit.errors import Finding, ModelError
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.differences import GradientDifferencer
from pointfit.numerics.types import EXACT, Array, Derivatives, summing_matrix
from pointfit.objective.base import Latent, Objective, Traits, Units
from pointfit.objective.effects import Effects, GeneralEffects, RowEffects
from pointfit.objective.groups import Groups
from pointfit.objective.joint import Joint
from pointfit.objective.laplace_hessian import Estimate, estimate_hessian
from pointfit.objective.linked_effects import LinkedEffects
from pointfit.objective.links import reads
from pointfit.objective.modes import ModeFinder, Peak, Tangent
from pointfit.objective.process_sample import process_sample
from pointfit.terms.breakpoints import Breakpoint
from pointfit.terms.threads import threads_for

_PRECISION = 1e-12  # of a Hessian that is differenced from the exact gradient
_SAMPLE_ROWS = 6000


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
        effects: Effects | None = None,
    ) -> None:
        self.joint, self.coordinates, self.names = joint, coordinates, names
        self.size, self.start, self.strides = joint.traits.size, start, strides
        self.effects: Effects = (
            effects
            or RowEffects.of(joint, coordinates)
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
        self._modes = ModeFinder(self.effects, coordinates, strides[coordinates])
        self._recent: tuple[Peak, ...] = ()  # the last two, since a search often steps back
        self._slope: tuple[Array, Array, Array] | None = None
        self._tangent: Tangent | None = None  # from the last Hessian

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
        for known in self._recent:
            x = x.copy()
            x[self.coordinates] = known.x[self.coordinates]
            if np.array_equal(x, known.x):
                self._recent = known, *(other for other in self._recent if other is not known)
                return known
        last = self._recent[0] if self._recent else None
        shift = self._tangent.shift(x - last.x, self.strides) if last and self._tangent else 0.0
        with threads_for(last.factor.dense_work if last else 0):
            found = self._modes.solve(x, last, shift, self.start[self.coordinates])
        if found is not None:
            self._recent = found, *self._recent[:1]
        return found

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
            with threads_for(peak.factor.dense_work):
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
        hessian = None
        if order == 2:
            hessian = self._by_formula(peak, free) if basis is None else None
            hessian = self._by_differences(peak, free, basis) if hessian is None else hessian
        own = self._gradient(x, free)
        return Derivatives(self._laplace(peak), own if basis is None else own @ basis, hessian)

    @contextmanager
    def _gradients_near(self, peak: Peak, free: Array) -> Iterator[Callable[[Array], Array]]:
        """The gradient as a function of the free coordinates. Its modes are then forgotten."""
        kept = self._recent, self._slope

        def gradient(z: Array) -> Array:
            point = peak.x.copy()
            point[free] = z
            return self._gradient(point, free)

        yield gradient
        self._recent, self._slope = kept

    def _by_differences(self, peak: Peak, free: Array, basis: Array | None) -> Array:
        here, moves = self._gradient(peak.x, free), []
        with self._gradients_near(peak, free) as gradient:

            def noted(z: Array) -> Array:
                if np.isfinite(found := gradient(z)).all():
                    moves.append(self._recent[0].x - peak.x)
                return found

            hessian = self._differencer.hessian(
                noted, peak.x[free], here, self.strides[free], free.tobytes(), basis
            )
        if basis is None and moves:
            self._tangent = Tangent.through(np.array(moves), free, self.coordinates)
        return hessian

    def _estimate(self, peak: Peak, free: Array) -> Estimate | None:
        """None where differences are as quick, or the rows have no exact derivatives."""
        effects = self.effects
        if not (isinstance(effects, RowEffects) and len(free)):
            return None
        if self.joint.traits.precision > EXACT:
            return None
        if self._differencer.central and not effects.pattern.is_diagonal:
            return None
        with threads_for(peak.factor.dense_work):
            found = estimate_hessian(effects, peak.x, peak.factor, free)
        if not np.isfinite(found.hessian).all():
            return None
        self._slope, self._tangent = (peak.x, free, found.gradient), Tangent(free, found.tangent)
        return found

    def _by_formula(self, peak: Peak, free: Array) -> Array | None:
        """With differences for the columns whose trace is too noisy, as a scale's usually is."""
        if (found := self._estimate(peak, free)) is None:
            return None
        if (noisy := found.noisy_columns()) is None:
            return None
        hessian, z, length = found.hessian, peak.x[free], self._differencer.length
        with self._gradients_near(peak, free) as gradient:
            for k in noisy:
                step = length * min((-hessian[k, k]) ** -0.5, self.strides[free[k]])
                change = gradient(z + step * (np.arange(len(z)) == k)) - found.gradient
                hessian[k] = hessian[:, k] = change / step
        return hessian if np.isfinite(hessian).all() else None

    def rough_derivatives(self, x: Array, free: Array) -> Derivatives | None:
        if (peak := self.peak(x)) is None or (found := self._estimate(peak, free)) is None:
            return None
        return Derivatives(self._laplace(peak), found.gradient, found.hessian)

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
        if joint is self.joint:
            return self
        if isinstance(self.effects, GeneralEffects) or self._priors_read_effects(joint):
            return LaplaceMarginal(joint, self.coordinates, self.names, self.start, self.strides)
        # The inner problem is the same, so its analysis and its last mode carry over.
        assert isinstance(joint, Joint)
        effects = self.effects.with_others_of(joint)  # type: ignore[attr-defined]
        start = self._recent[0].x if self._recent else self.start
        return LaplaceMarginal(joint, self.coordinates, self.names, start, self.strides, effects)

    def _priors_read_effects(self, kept: Objective) -> bool:
        assert isinstance(self.joint, Joint) and isinstance(kept, Joint)
        dropped = (part for part in self.joint.parts if part not in kept.parts)
        return any(reads(part.term, self.coordinates) for part in dropped)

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
        """The rows of a tenth or less of the levels of the largest factor, or of a process."""
        if isinstance(self.effects, LinkedEffects) and (found := process_sample(self.effects)):
            return LaplaceMarginal(*found, self.names, self.start, self.strides)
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
            self._recent, self._slope = (), None
        return changed
