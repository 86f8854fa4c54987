"""Newton's method with a trust region, and the test that its end is a regular maximum.

Each step maximises the quadratic model within a radius, which grows or shrinks with the ratio of
the actual gain to the promised one. Convergence is measured by the Newton decrement g' H^-1 g, the
squared distance to the maximum in standard errors, so that no tolerance has units.

Three additions save evaluations. A disappointing step gets a second-order correction, in the
manner of geodesic acceleration (Transtrum and Sethna 2012, arXiv:1201.5885). A step on an
exponential tail is doubled for as long as it gains. Where Hessians are costly, BFGS updates of the
last one take most of the steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.quadratic import DenseQuadraticModel, QuadraticModel, quadratic_model_at
from pointfit.numerics.types import Array, Derivatives, Surface

_MOST_SHRINKS = 60  # of the radius in one iteration, which spans the range of a double
_MOST_BFGS_STEPS = 30
_MOST_ROUGH_STEPS, _FAR = 5, 30  # the decrement above which a step outdates the Hessian
_MOST_CORRECTED = 100  # coordinates; the correction needs an eigendecomposition
_MOST_IDLE = 2  # iterations that do not halve a decrement which is down to the rounding error


@dataclass(frozen=True)
class NewtonResult:
    """Where an ascent ended. `converged` says that it is stationary, not that it is regular.

    `noise` is the rounding error of the value, if that got in the way and had to be measured.
    `is_stalled` says that it ended because no step gained, and not by meeting its tolerance.
    """

    z: Array
    value: float
    quadratic: QuadraticModel | None
    converged: bool
    noise: float = 0.0
    is_stalled: bool = False


def rounding_noise(surface: Surface, z: Array, value: float) -> float:
    """How much the value changes when the point moves in its last digits."""
    wobble = np.random.default_rng(0).uniform(-tol.LAST_DIGITS, tol.LAST_DIGITS, (3, len(z)))
    changes = np.abs([surface(z * (1 + row), 0).value - value for row in wobble])
    return float(np.max(changes, initial=0.0, where=np.isfinite(changes)))


def has_overflowed(surface: Surface, z: Array) -> bool:
    return bool(np.any(np.abs(z[surface.is_log_scale]) > tol.FARTHEST))


def trust_region_newton(
    surface: Surface,
    z: Array,
    tolerance: float = tol.CONVERGED,
    iterations: int = 300,
    stop: Callable[[Array, float], bool] | None = None,
) -> NewtonResult:
    """Climb from `z` until the decrement is below `tolerance`; `stop` may end the climb early."""
    at, radius, noise = surface(z, 2), np.inf, 0.0
    model: QuadraticModel | None = None
    least, idle, previous = np.inf, 0, 0.0
    for _ in range(iterations):
        model = quadratic_model_at(surface, z, at, None if model is None else model.scale)
        if model is None:
            return NewtonResult(z, at.value if np.isfinite(at.value) else -np.inf, None, False)
        # A radius that has shrunk to the last digits of the point is a sign of rounding error.
        if not noise and radius < 1e-12 * np.linalg.norm(z * model.scale):
            noise, radius = 2 * rounding_noise(surface, z, at.value), np.inf
            if noise > tol.USELESS_ROUNDING:
                break
        rounding = max(noise, tol.LAST_DIGITS * abs(at.value), 1e-15)
        is_at_rounding = model.decrement < tol.CLEAR_OF_ROUNDING * rounding
        idle = idle + 1 if is_at_rounding and model.decrement >= least / 2 else 0
        least = min(least, model.decrement) if is_at_rounding else np.inf
        is_rapid = previous < 1 and model.decrement < tol.QUADRATIC_RATE * previous
        may_end_early = model.well_conditioned and (surface.costly or is_rapid)
        enough, previous = max(tolerance, tol.CONVERGED_IF_COSTLY * may_end_early), model.decrement
        if model.decrement <= enough or idle >= _MOST_IDLE:
            if (away := _leave_saddle(surface, z, model, rounding)) is None:
                return _finish(surface, z, model, noise)
            z, at, radius = away, surface(away, 2), np.inf
            continue
        if stop is not None and stop(z, at.value):
            break
        if surface.costly and model.well_conditioned and radius == np.inf:
            moved = _bfgs_steps(surface, z, model, enough, rounding)
            if moved is not None:
                z, at = moved, surface(moved, 2)
                continue
        found = _accepted_step(surface, z, model, radius, rounding)
        if found is None:
            measured = rounding_noise(surface, z, at.value)
            is_usable = measured <= tol.USELESS_ROUNDING
            if measured <= rounding or not is_usable:
                converged = is_usable and model.decrement < tol.STALLED
                return NewtonResult(z, at.value, model, converged, max(noise, measured), True)
            noise, radius = 2 * measured, np.inf
            continue
        z, at, radius = found
        if has_overflowed(surface, z):
            break
    return NewtonResult(z, at.value, model, False, noise)


def _finish(surface: Surface, z: Array, model: QuadraticModel, noise: float) -> NewtonResult:
    """Take the last, tiny step for free, unless the model is too doubtful to trust with it."""
    is_small = np.all(np.abs(model.newton) < 1e-3 * surface.stride)
    if model.well_conditioned and is_small and not noise:
        return NewtonResult(z + model.newton, model.at.value + model.decrement / 2, model, True)
    return NewtonResult(z, model.at.value, model, True, noise)


def _accepted_step(
    surface: Surface, z: Array, model: QuadraticModel, radius: float, rounding: float
) -> tuple[Array, Derivatives, float] | None:
    """The next point, the derivatives there and the next radius; None if no step gains."""
    start, stride, clear = model.at, surface.stride, tol.CLEAR_OF_ROUNDING * rounding
    expects_success = model.definite and not surface.costly
    may_correct = not surface.costly and 1 < len(z) <= _MOST_CORRECTED
    for _ in range(_MOST_SHRINKS):
        step, promised = model.step(radius)
        length = float(np.linalg.norm(step * model.scale))
        if np.any(np.abs(step) > stride):
            step = np.clip(step, -stride, stride)
            promised = min(promised, abs(step @ start.gradient) / 2)
        at = surface(z + step, 2 if expects_success else 0)
        if may_correct and -np.inf < at.value - start.value < tol.GOOD * promised > clear:
            step, at = _corrected(surface, z, model, step, at)
        gain = at.value - start.value
        if max(promised, abs(gain)) < tol.LOST_IN_VALUES and at.gradient is not None:
            gain = max(gain, step @ (start.gradient + at.gradient) / 2)
        if np.isfinite(gain) and gain > tol.ACCEPTED * promised - 4 * rounding:
            break
        if not promised > rounding:
            return None
        # On a tail that is nearly straight, the promise can be absurd beside the value itself.
        absurdity = promised / (abs(start.value) + 1e3)
        is_disaster = not gain > -1e3 * promised
        radius, expects_success = length / max(16 if is_disaster else 4, absurdity), False
    else:
        return None
    if promised > clear and gain > tol.EXPONENTIAL_TAIL * promised:
        step, at = _doubled(surface, z, step, at, clear)
    radius = _next_radius(radius, length, gain / promised) if promised > clear else 4 * radius
    return z + step, at if at.hessian is not None else surface(z + step, 2), radius


def _next_radius(radius: float, length: float, ratio: float) -> float:
    """After a step of this `length`, which gained this `ratio` of its promise."""
    if ratio < tol.POOR:
        return length / 2
    if not ratio > tol.GOOD:
        return radius
    return np.inf if length < radius / 2 else (10 if ratio > tol.EXACT_GAIN else 3) * length


def _doubled(
    surface: Surface, z: Array, step: Array, at: Derivatives, clear: float
) -> tuple[Array, Derivatives]:
    """On an exponential tail Newton's steps are all of one length, so take several at once."""
    while np.all(np.abs(step) <= surface.stride) and np.abs(step).max() < 1e100:
        farther = surface(z + 2 * step, 0)
        if not at.value + clear < farther.value < np.inf:
            break
        step, at = 2 * step, farther
    return step, at


def _corrected(
    surface: Surface, z: Array, model: QuadraticModel, step: Array, at: Derivatives
) -> tuple[Array, Derivatives]:
    """A disappointing step, bent to follow the ridge if that does better."""
    assert isinstance(model, DenseQuadraticModel)
    gradient = surface(z + step, 1).gradient if at.gradient is None else at.gradient
    if gradient is None:  # on the edge of a support, rounding can put the same point outside
        return step, at
    bent = step + model.correction(step, gradient)
    if np.all(np.abs(bent) <= surface.stride) and (there := surface(z + bent, 0)).value > at.value:
        return bent, there
    return step, at


def _bfgs_steps(
    surface: Surface, z: Array, model: QuadraticModel, tolerance: float, rounding: float
) -> Array | None:
    """Quasi-Newton steps from the last Hessian, for as long as they keep gaining."""
    at, moved, last = model.at, None, np.inf
    history: list[tuple[Array, Array, float]] = []
    for _ in range(_MOST_BFGS_STEPS):
        step = _two_loop(model, history, at.gradient)
        decrement = float(step @ at.gradient)
        has_slowed = decrement > last / 2 and len(history) > 3
        if has_slowed or np.any(np.abs(step) > surface.stride):
            break
        # The next step should shrink the distance at least as much as the last one did.
        if decrement * min(1, 3 * decrement / last if history else 1) < tolerance:
            return z + step
        ahead = surface(z + step, 1)
        if not ahead.value - at.value > tol.ACCEPTED * decrement - 4 * rounding:
            break
        change = at.gradient - ahead.gradient
        if step @ change > 0:
            history.append((step, change, 1 / (step @ change)))
        z, at, last = z + step, ahead, decrement
        moved = z
    return moved


def quasi_newton(surface: Surface, z: Array, rough: Callable[[Array], Derivatives | None]) -> Array:
    """Near to the maximum by `rough` Hessians: Newton's steps from afar, and then BFGS steps."""
    last: tuple[Array, QuadraticModel] | None = None
    for _ in range(_MOST_ROUGH_STEPS):
        model = None if (at := rough(z)) is None else quadratic_model_at(surface, z, at)
        if not (model and model.well_conditioned) or (last and model.at.value < last[1].at.value):
            break
        last = z, model
        if model.decrement < _FAR or np.any(np.abs(model.newton) > surface.stride):
            break
        z = z + model.newton
    if last is None:
        return z
    rounding = tol.LAST_DIGITS * abs(last[1].at.value)
    moved = _bfgs_steps(surface, *last, tol.CONVERGED_IF_COSTLY, rounding)
    return last[0] if moved is None else moved


def _two_loop(
    model: QuadraticModel, history: list[tuple[Array, Array, float]], gradient: Array
) -> Array:
    """The two-loop recursion of L-BFGS, with the model's Hessian as its initial matrix."""
    shares = []
    for step, change, inverse in reversed(history):
        shares.append(inverse * (step @ gradient))
        gradient = gradient - shares[-1] * change
    result = model.solve(gradient)
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        result = result + step * (share - inverse * (change @ result))
    return result


def _leave_saddle(
    surface: Surface, z: Array, model: QuadraticModel, rounding: float
) -> Array | None:
    """A higher point along a direction of upward curvature, if there is one."""
    direction = model.upward()
    if direction is None:
        return None
    direction = direction / max(1.0, np.max(np.abs(direction) / surface.stride))
    level = model.at.value + tol.LOST_IN_VALUES / 10 + tol.CLEAR_OF_ROUNDING * rounding
    points = (z + length * direction for length in (1.0, -1.0, 0.1, -0.1, 0.01, -0.01))
    return next((point for point in points if surface(point, 0).value > level), None)


def is_quadratic(surface: Surface, ascent: NewtonResult, direction: Array | None = None) -> bool:
    """Whether the gradient a small fraction of a standard error away is as the Hessian predicts.

    This is the certificate of a regular maximum. It fails on a ridge, on the way to a limit and
    for a wrong derivative, whatever the units. Without a `direction` (one standard error long),
    one probe covers all directions at once.
    """
    model = ascent.quadratic
    if model is None or (direction is None and not model.definite):
        return False
    if not len(ascent.z):
        return True
    # The probe must be long beside the distance that is left to the maximum, and beside rounding.
    shortest = max(30 * np.sqrt(model.decrement), tol.ROUNDING_MARGIN * ascent.noise)
    lengths = dict.fromkeys(max(min(shortest, tol.LONGEST_PROBE), own) for own in tol.PROBES)
    return any(_passes_probe(surface, ascent, model, direction, length) for length in lengths)


def _passes_probe(
    surface: Surface,
    ascent: NewtonResult,
    model: QuadraticModel,
    direction: Array | None,
    length: float,
) -> bool:
    z = ascent.z
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(z))
    step = length * (model.whiten(signs) if direction is None else direction)
    if np.any(np.abs(step) > surface.stride):
        return False
    if direction is None and model.well_conditioned and not ascent.noise:
        there = surface(z + step, 1)
        if not np.isfinite(there.value):
            return False
        miss = there.gradient - model.at.hessian @ step
        return bool(miss @ model.solve(miss) < (tol.PROBE_MISS * length) ** 2)
    # In a whitened basis the gradient keeps the digits that the weak directions need.
    basis = model.whiten(np.eye(len(z))) if direction is None else direction[:, None]
    ahead, behind = surface(z + step, 1, basis), surface(z - step, 1, basis)
    if not np.isfinite(ahead.value + behind.value):
        return False
    expected = length * (signs if direction is None else 1.0)
    lopsided = np.abs(behind.gradient + ahead.gradient).max() / 2
    miss = np.abs((behind.gradient - ahead.gradient) / 2 - expected).max()
    allowed = tol.SIDED_PROBE_MISS * length
    return bool(miss < allowed and lopsided < (length if ascent.noise else allowed))
