"""Climbs a narrow, curved ridge, on which straight Newton steps must stay very short.

The method is Newton's on a profile likelihood: one coordinate takes the step, and the others are
then maximised again, which brings the point back to the crest however far the ridge has turned.
"""

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.differences import from_values
from pointfit.numerics.newton import (
    NewtonResult,
    has_overflowed,
    rounding_noise,
    trust_region_newton,
)
from pointfit.numerics.quadratic import DenseQuadraticModel, quadratic_model_at
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective

_MOST_COORDINATES = 100
_MOST_STEPS, _MOST_TRIES, _INNER_ITERATIONS = 60, 6, 30
_MOST_WEAK = 4  # coordinates whose profile is differenced
_FALL = 5e-4  # of the profile over a step: about a thirtieth of a standard error


def climb_ridge(restricted: RestrictedObjective, z: Array) -> Array:
    """A point at least as high as `z`, and at the top of its ridge if that can be followed."""
    if not 1 < len(z) <= _MOST_COORDINATES or restricted.costly:
        return z
    share = 1.0  # of the Newton step
    for _ in range(_MOST_STEPS):
        here = quadratic_model_at(restricted, z)
        if not isinstance(here, DenseQuadraticModel) or here.decrement < tol.CONVERGED:
            break
        weakest = here.spectrum[0][:, np.argmin(np.abs(here.spectrum[1]))]
        leader = int(np.argmax(np.abs(weakest * here.scale)))
        longest = 1 / np.max(np.abs(here.newton) / restricted.stride, initial=1e-6)
        for _ in range(_MOST_TRIES):
            share = min(share, longest)
            there, value = _back_to_crest(restricted, z + share * here.newton, leader)
            gain = value - here.at.value
            if gain > 0 and gain > tol.ROUNDING_MARGIN * rounding_noise(restricted, there, value):
                break
            share /= 4
        else:
            break
        # On the way to a limit each step gains more than the quadratic model promises.
        z, share = there, 2 * share if gain > 0.6 * share * here.decrement else min(2 * share, 1)
        if has_overflowed(restricted, z):
            break
    return z


def _back_to_crest(restricted: RestrictedObjective, z: Array, leader: int) -> tuple[Array, float]:
    if (x := restricted.lift(z)) is None:
        return z, -np.inf
    rest = restricted.holding(x, restricted.free[[leader]])
    top = trust_region_newton(rest, x[rest.free], iterations=_INNER_ITERATIONS)
    if not top.converged:
        return z, -np.inf
    return np.insert(top.z, leader, z[leader]), top.value


class _Profile:
    """The maximum over the coordinates of `rest`, as a function of the `weak` ones."""

    def __init__(self, rest: RestrictedObjective, x: Array, weak: Array, tangents: Array) -> None:
        self.rest, self.x, self.weak, self.tangents = rest, x, weak, tangents

    def point(self, shift: Array) -> tuple[Array, float]:
        guess = self.x + self.tangents @ shift
        there = self.rest.holding(guess, np.empty(0, int))
        top = trust_region_newton(there, guess[there.free], iterations=_INNER_ITERATIONS)
        return (there.point(top.z), top.value) if top.converged else (guess, np.nan)

    def __call__(self, shift: Array) -> float:
        return self.point(shift)[1]

    def lengths(self, longest: Array) -> Array | None:
        """For each weak coordinate, a step over which the profile falls by a clear amount."""
        axes, lengths = np.eye(len(longest)), longest / 100
        level = self(0 * longest)
        for j, axis in enumerate(axes):
            for _ in range(12):
                fall = level - (self(lengths[j] * axis) + self(-lengths[j] * axis)) / 2
                if _FALL / 10 < fall < 10 * _FALL or lengths[j] > longest[j]:
                    break
                factor = np.sqrt(_FALL / max(fall, _FALL / 100)) if np.isfinite(fall) else 0.1
                lengths[j] *= factor
            if not _FALL / 10 < fall < 10 * _FALL:
                return None
        return lengths


def regular_by_profile(
    restricted: RestrictedObjective,
    rest: RestrictedObjective,
    top: NewtonResult,
    weak: Array,
    tangents: Array,
    longest: Array,
) -> NewtonResult | None:
    """The maximum on `restricted`, if its profile in the `weak` coordinates is a regular peak.

    On a sharply curved ridge, the Hessian is right only exactly on the crest, and a straight probe
    leaves that at once. The profile's own curvature has neither fault. `top` is the maximum on
    `rest`, which holds the weak coordinates, and `tangents` follow the crest along each of them.
    """
    profile, origin = _Profile(rest, rest.point(top.z), weak, tangents), np.zeros(len(weak))
    if len(weak) > _MOST_WEAK or (lengths := profile.lengths(longest)) is None:
        return None
    value, gradient, hessian = from_values(profile, origin, np.diag(lengths), 2)
    if not (np.isfinite(hessian).all() and np.linalg.eigvalsh(hessian).max() < -_FALL / 100):
        return None
    inverse_root = np.linalg.inv(np.linalg.cholesky(-hessian)).T
    if np.linalg.norm(gradient @ inverse_root) > tol.AT_THE_PEAK or top.quadratic is None:
        return None
    z = profile.x[restricted.free]
    own = rest.push_forward(profile.x, top.quadratic.whiten(np.eye(len(rest.free))))
    root = np.hstack([own, tangents @ (lengths[:, None] * inverse_root)])[restricted.free]
    return NewtonResult(
        z, value, DenseQuadraticModel.from_root(restricted, z, root), True, top.noise
    )
