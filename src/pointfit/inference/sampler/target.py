"""The posterior that a fit implies: its density, and the normal approximation at a mode."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pointfit.diagnose.roles import hierarchical_effects
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference.propriety import posterior_mode
from pointfit.inference.sampler.batches import values_at
from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.quadratic import DenseQuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.first_point import restrict_problem
from pointfit.result import Fit

MOST_DENSE = 2000  # coordinates that are whitened jointly, not one by one
_NO_SPREAD = 100  # the widest scale over that given to a coordinate with no error
_JITTER = 1e-13  # on a unit diagonal, so that rounding cannot fail the Cholesky factor
_NEAR_ENOUGH, _MOST_STEPS = 1e-4, 40  # Newton's decrement and steps; a proposal needs no more
_SMOOTHING_STEPS, _MOST_WIDENING = 8, 3.0  # and the factor by which one of them may widen an axis
_LADDER = 2.0 ** np.arange(-20, 21)  # multiples of a doubtful scale, at which it is tried


class Peak(NamedTuple):
    """A mode in the free coordinates, with a root of its covariance."""

    z: Array
    root: Array
    value: float

    @property
    def log_mass(self) -> float:
        """By Laplace's method, up to a constant that all peaks share."""
        return self.value + float(np.linalg.slogdet(self.root)[1])

    def squares(self, z: Array) -> Array:
        """The squared Mahalanobis distance of each row."""
        return np.square(np.linalg.solve(self.root, (z - self.z).T)).sum(0)


def root_or_scales(solution: Solution, free: Array) -> Array:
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
    # REML's coefficients are sampled with the rest: its integral may hold them in another basis.
    coefficients = {*request.coefficients, *problem.reml_names}
    effects = tuple(name for name in request.integrate or () if name not in coefficients)
    changes = {"jacobian": True, "quadrature": 1, "rule": (), "coefficients": ()}
    changes |= {"flat": not keep_dropped and request.flat}
    changes |= {"jeffreys": not keep_dropped and request.jeffreys}
    if request.integrate == ():  # a joint mode, whose effects may make a funnel
        with suppress(ModelError):  # for effects that Laplace's method cannot take
            found = tuple(hierarchical_effects(problem.with_request(integrate=None), {}))
            other = problem.with_request(**changes, integrate=found)
            if other.graph is problem.graph and other.shear is None:
                return other
    return problem.with_request(**changes, integrate=effects)


class Target:
    """`surface` is the posterior of all but the effects, over its free coordinates z.

    The density is zero outside `limits`, which are finite only where a prior is improper.
    """

    def __init__(self, fit: Fit, solution: Solution, keep_dropped: bool = True) -> None:
        self.fit, self.problem = fit, _posterior_problem(solution, keep_dropped)
        self.mode = posterior_mode(solution) or solution
        self.surface = restrict_problem(self.problem, self.mode.x)
        self.size = len(self.surface.free)
        self.latent = self.problem.objective.latent.coordinates
        self.limits = np.full((2, self.size), np.inf) * [[-1], [1]]
        self.is_smooth = not self.mode.is_kinked and self.mode.maximum.is_regular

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

    def first_peak(self) -> Peak:
        """At the mode that the fit leads to."""
        z = self.surface.origin[self.surface.free]
        # With effects, a fit is nearer to the true mode than Laplace's method would come.
        is_settled = len(self.latent) and not self.fit.description.priors_dropped
        is_settled = is_settled and self.problem.integrated_names == list(
            self.fit.description.integrated
        )
        if not is_settled and (peak := self.climbed(z)):
            return peak
        peak = Peak(z, root_or_scales(self.mode, self.surface.free), self.surface(z, 0).value)
        # The Jacobian moves the mode of a log scale by as many SE as that scale's SE is e-folds.
        widths = np.linalg.norm(peak.root.reshape(len(z), -1), axis=1) if len(z) else z
        if is_settled and (widths[self.surface.is_log_scale] > 1).any():
            peak = self.climbed(z) or peak
        return peak if self.is_smooth else self._smoothed(self._rescaled(peak))

    def climbed(self, z: Array) -> Peak | None:
        """The regular mode that Newton's method reaches from `z`, if any."""
        if not self.is_smooth:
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
