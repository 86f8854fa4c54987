"""Finishes a climb and certifies what kind of maximum it reached.

The checks run in this order, and the trace says which one decided.

1. The gradient nearby is as the Hessian predicts: regular, on whatever constraints are active.
2. The slope leaps down through zero in some coordinates: a kink that no formula shows.
3. The rest is regular once some weak coordinates are held. The profile along those then shows a
   limit, a ridge, or a regular maximum on a sharply curved ridge.
4. Otherwise the density may have no upper bound.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.cusps import has_cusp, settle_on_cusps
from pointfit.diagnose.unbounded import explain_runaway
from pointfit.diagnose.weak_directions import classify
from pointfit.diagnose.weak_profile import BetterPoint, WeakProfile
from pointfit.diagnose.weakness import weak_coordinates
from pointfit.numerics.newton import NewtonResult, is_quadratic, trust_region_newton
from pointfit.numerics.types import Array, Surface
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.ascent import ITERATIONS, QUICK_ITERATIONS, local_ascent
from pointfit.optimize.geometry import Geometry
from pointfit.optimize.maximum import Failure, Maximum
from pointfit.optimize.piecewise import Unkinked, has_kinks
from pointfit.optimize.ridges import regular_by_profile
from pointfit.optimize.trace import log

_MOST_RESTARTS = 12  # from a higher point that a check came across
_MOST_ROUNDS = 8  # of holding more coordinates
_CORRECTING_ITERATIONS = 10  # from a maximum that is a few standard errors away at most
_PROFILE_REACH = 3  # times a coordinate's ordinary size, within which a regular profile falls


class _Held(NamedTuple):
    """The maximum with some coordinates held."""

    restricted: RestrictedObjective
    ascent: NewtonResult
    is_regular: bool


def certify(
    restricted: RestrictedObjective, z: Array, initial: Array, iterations: int = ITERATIONS
) -> Maximum | Failure:
    """Climb from `z` until a maximum is certified. `initial` is an ordinary point."""
    if (plain := restricted.objective.units.uncorrected()) is not None:
        return _corrected(restricted, certify(restricted.on(plain), z, initial, iterations))
    failure = Failure(restricted.origin, -np.inf)
    for _ in range(_MOST_RESTARTS):
        edge, ascent, active_set = local_ascent(restricted, z, iterations=iterations)
        x = edge.lift(ascent.z)
        if x is None or not ascent.value > -np.inf:
            break
        resting = sum(len(active.rows) for active in active_set)
        log.debug("the ascent ended at %.10g, on %d active constraints", ascent.value, resting)
        failure = Failure(x, ascent.value)
        if edge.objective.check_derivatives(x):
            log.debug("a derivative failed its check, and differences replace it")
            z = x[restricted.free]
            continue
        try:
            found = _examine(edge, ascent, x, initial)
        except BetterPoint as better:
            log.debug("the profile led to a better point")
            z = better.x[restricted.free]
            continue
        if found is None:
            return explain_runaway(restricted, failure, initial, certify)
        return replace(found, active_set=active_set)
    log.debug("no maximum: the density is zero here, or every check led on to a better point")
    return failure


def _corrected(restricted: RestrictedObjective, found: Maximum | Failure) -> Maximum | Failure:
    """A small correction moves a maximum, and leaves its kind as it is."""
    if isinstance(found, Failure):
        return found
    held = found.restricted.on(restricted.objective)
    ascent = trust_region_newton(held, found.ascent.z, iterations=_CORRECTING_ITERATIONS)
    if (x := held.lift(ascent.z)) is None or ascent.quadratic is None:
        return Failure(found.x, -np.inf)
    if not (ascent.converged and ascent.quadratic.definite):
        return Failure(x, ascent.value)
    log.debug("the correction moves the maximum to %.10g", ascent.value)
    geometry = found.geometry.moved(x - found.x)
    return replace(
        found, x=x, value=ascent.value, restricted=held, ascent=ascent, geometry=geometry
    )


def _smooth(restricted: RestrictedObjective, ascent: NewtonResult) -> Surface:
    is_kinked = has_kinks(restricted, restricted.origin)
    return Unkinked(restricted, ascent.z) if is_kinked else restricted


def _examine(
    restricted: RestrictedObjective, ascent: NewtonResult, x: Array, initial: Array
) -> Maximum | None:
    model = ascent.quadratic
    if model is None or ascent.noise > tol.NOISY_MAXIMUM:
        log.debug("the derivatives are not finite, or the value is rounding error")
        return None
    if ascent.converged and is_quadratic(_smooth(restricted, ascent), ascent):
        log.debug("regular: the gradient nearby is as the Hessian predicts")
        return Maximum(x, ascent.value, restricted, ascent)
    if not has_kinks(restricted, x) and has_cusp(restricted, ascent):
        log.debug("a slope leaps through zero, so there is a hidden kink")
        return _on_cusps(restricted, ascent)
    if not (ascent.converged or model.decrement < tol.NEARLY_STATIONARY):
        log.debug("still rising, with a decrement of %.3g", model.decrement)
        return None
    return _along_weak_directions(restricted, ascent, x, initial, model.decrement)


def _ordinary_curvature(restricted: RestrictedObjective, initial: Array) -> Array:
    """Each coordinate's curvature at the initial point; one for a log scale."""
    curvature, at = np.zeros(len(initial)), restricted(initial[restricted.free], 2)
    if np.isfinite(at.value):
        curvature[restricted.free] = np.nan_to_num(np.abs(at.hessian.diagonal()), posinf=0)
    curvature[restricted.is_log_coordinate] = 1.0
    return curvature


def _along_weak_directions(
    restricted: RestrictedObjective,
    ascent: NewtonResult,
    x: Array,
    initial: Array,
    decrement: float,
) -> Maximum | None:
    ordinary = _ordinary_curvature(restricted, initial)
    held, weak = _Held(restricted, ascent, False), np.empty(0, int)
    for _ in range(_MOST_ROUNDS):
        rest = held.restricted
        more = weak_coordinates(_smooth(rest, held.ascent), held.ascent, ordinary[rest.free])
        weak = np.union1d(weak, rest.free[more])
        if not len(more) or (held := _hold(restricted, x, weak)).ascent.quadratic is None:
            break
        x = held.restricted.point(held.ascent.z)
        if held.is_regular:
            log.debug("regular once the coordinates %s are held", weak)
            profile = WeakProfile(restricted, *held[:2], weak, initial, ordinary, decrement)
            # Along a straight ridge, the point that keeps the initial values is the tidiest.
            home = profile.with_initial_values() if profile.is_sound else None
            if home is not None and (tidy := _hold(restricted, home, weak)).is_regular:
                profile = WeakProfile(restricted, *tidy[:2], weak, initial, ordinary, decrement)
            return _by_profile(profile, decrement) if profile.is_sound else None
    log.debug("not regular, whichever coordinates are held")
    return None


def _by_profile(profile: WeakProfile, decrement: float) -> Maximum | None:
    geometry, top, weak = classify(profile), profile.ascent, profile.weak
    if geometry is None:
        log.debug("the way to the limit cannot be followed")
        return None
    if geometry.singular and not geometry.limits:
        tangents = np.column_stack([profile.direction(own) for own in np.eye(len(weak))])
        longest = _PROFILE_REACH * profile.unit[weak]
        peak = regular_by_profile(profile.restricted, profile.regular, top, weak, tangents, longest)
        if peak is not None:
            log.debug("regular: the profile along a curved ridge is a parabola")
            return Maximum(profile.x, peak.value, profile.restricted, peak)
    if geometry.singular and decrement > tol.STATIONARY_ON_A_RIDGE:
        return None
    log.debug("%d limits and %d ridges", geometry.limits, len(geometry.ridges))
    return Maximum(profile.x, top.value, profile.regular, top, geometry=geometry)


def _on_cusps(restricted: RestrictedObjective, ascent: NewtonResult) -> Maximum | None:
    if (found := settle_on_cusps(restricted, ascent)) is None:
        return None
    held, top = found
    geometry = Geometry(cusps=np.setdiff1d(restricted.free, held.free))
    return Maximum(held.point(top.z), top.value, held, top, geometry=geometry)


def _hold(restricted: RestrictedObjective, x: Array, weak: Array) -> _Held:
    held = restricted.holding(x, weak)
    ascent = trust_region_newton(held, x[held.free], iterations=QUICK_ITERATIONS)
    return _Held(held, ascent, ascent.converged and is_quadratic(_smooth(held, ascent), ascent))
