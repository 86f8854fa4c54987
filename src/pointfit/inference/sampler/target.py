"""The posterior that a fit implies: its density, and its modes with their curvatures."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.roles import hierarchical_effects
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference.propriety import posterior_mode
from pointfit.inference.sampler.batches import values_at
from pointfit.inference.sampler.symmetries import reflections
from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.quadratic import DenseQuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.base import smallest_sample
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.first_point import restrict_problem
from pointfit.result import Fit

MOST_DENSE = 2000  # coordinates that are whitened jointly, not one by one
_NO_SPREAD = 100  # the widest scale over that given to a coordinate with no error
_JITTER = 1e-13  # on a unit diagonal, so that rounding cannot fail the Cholesky factor
_NEAR_ENOUGH, _MOST_STEPS = 1e-4, 40  # Newton's decrement and steps; a proposal needs no more
_MOST_LABELS, MOST_MODES = 4, 64  # components whose relabellings are listed, and all modes
_MOST_COMPONENTS = 30  # for which one relabelling is tried, to tell that there are too many
_NEGLIGIBLE = 15.0  # nats by which a mode's mass is below the largest
_SMOOTHING_STEPS, _MOST_WIDENING = 8, 3.0  # and the factor by which one of them may widen an axis
# SE along a line, at which other modes are looked for; the last is about a million
_OUTWARDS = 2 * np.cumprod([1, *[1.25] * 31, *[1.5] * 16])
_MOST_RISES, _LINE_WORK = 3, 1.5e10  # climbed in vain; and the points times a Hessian's work
_LADDER = 2.0 ** np.arange(-20, 21)  # multiples of a doubtful scale, at which it is tried


class Peak(NamedTuple):
    """A mode in the free coordinates, with a root of its covariance."""

    z: Array
    root: Array
    value: float

    @property
    def log_mass(self) -> float:
        return self.value + float(np.linalg.slogdet(self.root)[1])

    def squares(self, z: Array) -> Array:
        return np.square(np.linalg.solve(self.root, (z - self.z).T)).sum(0)


def whitening(solution: Solution, free: Array) -> Array:
    """A root of the covariance of these coordinates; for very many, only their scales."""
    slopes = RestrictedObjective(
        solution.restricted.objective, solution.x, free, solution.restricted.strides
    ).tangent(solution.x)
    slopes = slopes.T.tocsr()
    scale = np.sqrt(solution.covariance.variances(slopes))
    scale = np.where(scale > 0, scale, scale.max(initial=0) / _NO_SPREAD or 1.0)
    if len(free) > MOST_DENSE:
        return scale
    correlation = solution.covariance.covariance(slopes) / scale / scale[:, None]
    np.fill_diagonal(correlation, 1 + _JITTER)
    return scale[:, None] * np.linalg.cholesky(correlation)


def _posterior_problem(solution: Solution, keep_dropped: bool) -> Problem:
    """With Laplace's method for any effects, since it only guides the proposals."""
    problem, request = solution.problem, solution.problem.request
    effects = tuple(n for n in request.integrate or () if n not in request.coefficients)
    changes = {"jacobian": True, "quadrature": 1, "rule": (), "coefficients": ()}
    changes |= {"flat": not keep_dropped and request.flat}
    changes |= {"jeffreys": not keep_dropped and request.jeffreys}
    if request.integrate == ():  # a joint mode, whose effects may make a funnel
        with suppress(ModelError):  # for effects that Laplace's method cannot take
            found = tuple(hierarchical_effects(problem.with_request(integrate=None), {}))
            other = problem.with_request(**changes, integrate=found)
            if other.graph is problem.graph:
                return other
    return problem.with_request(**changes, integrate=effects)


class Target:
    """`surface` is the posterior of all but the effects, over its free coordinates z.

    The density is zero outside `limits`, which are finite only where a prior is improper.
    `has_more_modes` says that `peaks` met modes with mass that it could not list.
    """

    def __init__(self, fit: Fit, solution: Solution, keep_dropped: bool = True) -> None:
        self.fit, self.problem = fit, _posterior_problem(solution, keep_dropped)
        self.mode = posterior_mode(solution) or solution
        self.surface = restrict_problem(self.problem, self.mode.x)
        self.size = len(self.surface.free)
        self.latent = self.problem.objective.latent.coordinates
        self.limits = np.full((2, self.size), np.inf) * [[-1], [1]]
        self.has_more_modes = False
        self._is_smooth = not self.mode.is_kinked and self.mode.maximum.is_regular

    def lift(self, z: Array) -> Array:
        """The whole vector for each row; NaN for one that is not allowed."""
        surface = self.surface
        points = np.tile(surface.origin, (len(z), 1))
        points[:, surface.free] = z
        for x, own in zip(points, z, strict=True) if surface.constraints else ():
            x[:] = np.nan if (lifted := surface.lift(own)) is None else lifted
        points[((z < self.limits[0]) | (z > self.limits[1])).any(1)] = np.nan
        return points

    def values(self, z: Array) -> Array:
        return values_at(self.problem.objective, self.lift(z))

    def peaks(self) -> list[Peak]:
        """The fit's own mode, then the others that hold any mass."""
        first = self._first_peak()
        found, free = [first], self.surface.free
        if self.problem.objective.traits.is_concave:
            return found

        def is_new(z: Array) -> bool:
            return all(own.squares(z) > 1 for own in found)

        def add(z: Array, copy: Peak | None = None) -> bool:
            """`copy` serves where there is no smooth mode to climb to."""
            if self.has_more_modes or not is_new(z):
                return False
            peak, top = self._climbed(z) or copy, max(own.log_mass for own in found)
            if not (peak and is_new(peak.z) and peak.log_mass > top - _NEGLIGIBLE):
                return False
            if len(found) < MOST_MODES:
                found.append(peak)
                return True
            self.has_more_modes = bool(peak.log_mass > top + np.log(tol.MISSED_MASS))
            return False

        for mode in self.fit.modes[1:]:
            with suppress(ModelError):  # a mode at a limit, which has no ordinary point
                add(self._placed({str(n): own.values for n, own in mode.estimate.items()})[free])
        failures = 0
        for z in self._rises(first):
            if not add(z) and (failures := failures + 1) == _MOST_RISES:
                break
        steps = [own.z - first.z for own in found[1:]]
        signs = reflections(self.problem.parameters, list(self.problem.visible), free)
        for peak in found:  # which grows, until it is closed under all three moves
            for z in self._relabelled(peak, range(2, _MOST_LABELS + 1)):
                add(z)
            for at, value in self._about_as_high(peak.z * signs, peak):
                z = peak.z * signs[at]
                add(z, None if self._is_smooth else Peak(z, signs[at, :, None] * peak.root, value))
            # Parts of a model that each have several modes have them in every combination.
            moved = peak.z + np.reshape(steps, (-1, self.size))
            for at, _ in self._about_as_high(moved, peak):
                add(moved[at])
        for z in self._relabelled(first, range(_MOST_LABELS + 1, _MOST_COMPONENTS + 1)):
            other = self._climbed(z)
            if other and is_new(other.z) and other.log_mass > first.log_mass - _NEGLIGIBLE:
                self.has_more_modes = True
                break
        level = max(own.log_mass for own in found) - _NEGLIGIBLE
        return [own for own in found if own is first or own.log_mass > level]

    def _rises(self, peak: Peak) -> Array:
        """The points at which the density rises again on lines through the peak, highest first.

        The search for a maximum need not find every lower mode, and a posterior must have them.
        """
        lines = peak.root @ peak.root.T / np.linalg.norm(peak.root, axis=1, keepdims=True)
        lines = np.vstack([lines, -lines])
        objective = smallest_sample(self.problem.objective)
        if len(self.latent) or len(lines) * len(_OUTWARDS) * objective.traits.work > _LINE_WORK:
            return lines[:0]
        z = (peak.z + _OUTWARDS[:, None, None] * lines).reshape(-1, self.size)
        heights = values_at(objective, self.lift(z)).reshape(len(_OUTWARDS), -1)
        is_top = (heights[1:-1] > heights[:-2] + 1) & (heights[1:-1] > heights[2:] + 1)
        tops = len(lines) + np.flatnonzero(is_top)
        return z[tops[np.argsort(-heights.ravel()[tops])]]

    def _first_peak(self) -> Peak:
        z = self.surface.origin[self.surface.free]
        # With effects, a fit is nearer to the true mode than Laplace's method would come.
        is_settled = len(self.latent) and not self.fit.description.priors_dropped
        is_settled = is_settled and self.problem.integrated_names == list(
            self.fit.description.integrated
        )
        if not is_settled and (peak := self._climbed(z)):
            return peak
        peak = Peak(z, whitening(self.mode, self.surface.free), self.surface(z, 0).value)
        return peak if self._is_smooth else self._smoothed(self._rescaled(peak))

    def _climbed(self, z: Array) -> Peak | None:
        if not self._is_smooth:
            return None
        ascent = trust_region_newton(self.surface, z, _NEAR_ENOUGH, _MOST_STEPS)
        model = ascent.quadratic
        if not (ascent.converged and isinstance(model, DenseQuadraticModel)):
            return None
        is_regular = model.root.shape[1] == self.size and np.linalg.slogdet(model.root)[0] != 0
        return Peak(ascent.z, model.root, ascent.value) if is_regular else None

    def _rescaled(self, peak: Peak) -> Peak:
        """At a kink the curvature is no guide, so each axis runs to where the density falls."""
        steps = _LADDER[:, None, None] * peak.root.T
        heights = [self.values(peak.z + side * np.vstack(steps)) for side in (-1, 1)]
        has_fallen = np.maximum(*heights).reshape(len(_LADDER), -1) < peak.value - 0.45
        lengths = np.where(has_fallen.any(0), _LADDER[has_fallen.argmax(0)], 1.0)
        return peak._replace(root=peak.root * lengths)

    def _smoothed(self, peak: Peak) -> Peak:
        """Newton's steps on the density averaged over the peak's own normal, which has no kinks.

        By Stein's lemma, the mean Hessian is the mean product of the gradient and the noise.
        """
        rng, z, root = np.random.default_rng(0), peak.z, peak.root
        for _ in range(_SMOOTHING_STEPS):
            axes = np.linalg.qr(rng.standard_normal((self.size, self.size)))[0]
            noise = np.sqrt(self.size) * np.vstack([axes, -axes])
            found = [self.surface(point, 1) for point in z + noise @ root.T]
            if not all(np.isfinite(at.value) and np.isfinite(at.gradient).all() for at in found):
                break
            slopes = np.array([at.gradient for at in found]) @ root
            product = slopes.T @ noise / len(noise)
            curvatures, directions = np.linalg.eigh(-(product + product.T) / 2)
            turn = directions / np.sqrt(np.maximum(curvatures, 1 / _MOST_WIDENING**2))
            root = root @ turn
            z = z + root @ np.clip(slopes.mean(0) @ turn / 2, -1, 1)
        return Peak(z, root, peak.value)

    def _placed(self, naturals: dict[str, Array]) -> Array:
        problem = self.problem
        free = {n: v for n, v in naturals.items() if n not in problem.request.fixed}
        return problem.parameters.place(problem.binding, self.surface.origin, free, "modes")

    def naturals(self, z: Array) -> dict[str, Array]:
        values = self.problem.natural(self.surface.point(z))
        return {name: values[name] for name in self.problem.visible}

    def _relabelled(self, peak: Peak, counts: range) -> Iterator[Array]:
        """Points with two labels swapped, on every axis of one length, that are about as high.

        The search reports only some of the modes of a mixture, since they are all one fit.
        """
        axes = self.problem.parameters.axes
        lengths = {n for name in self.problem.visible for n in axes[name].shape}
        for length in sorted(lengths & set(counts)):
            naturals = self.naturals(peak.z)
            labels = range(length)
            for a, b in combinations(labels, 2) if length <= _MOST_LABELS else pairwise(labels):
                order, swapped = np.arange(length), {}
                order[[a, b]] = b, a
                for name, value in naturals.items():
                    for axis in np.flatnonzero(np.array(value.shape) == length):
                        value = swapped[name] = np.take(value, order, axis)
                with suppress(ModelError):  # as for an ordered vector
                    z = self._placed(swapped)[self.surface.free]
                    if self._about_as_high(z[None], peak):
                        yield z

    def _about_as_high(self, z: Array, peak: Peak) -> list[tuple[int, float]]:
        """The rows beyond a valley and far above the peak's parabola, with their values."""
        there = self.values(z)
        rows = np.flatnonzero(there > peak.value - peak.squares(z) / 4)
        rows = rows[there[rows] > self.values((z[rows] + peak.z) / 2)]
        return [(int(at), float(there[at])) for at in rows]

    def is_relabelling(self, peak: Peak, of: Peak) -> bool:
        """Whether it is as high, and some variable has the same values in another order."""
        pairs = zip(self.naturals(peak.z).values(), self.naturals(of.z).values(), strict=True)
        return abs(peak.value - of.value) < tol.SAME_PEAK and any(
            np.allclose(np.sort(a, None), np.sort(b, None), 0, np.ptp(a) / 100)
            and not np.allclose(a, b, 0, np.ptp(a) / 100)
            for a, b in pairs
        )
