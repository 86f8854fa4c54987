"""Judges many weak coordinates at once, such as the fixed effects of groups with only zeros.

Coordinates that share no row can be moved together, and one gradient then has the slope that each
would have met alone. So a few evaluations do for thousands what a trace does for one.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pointfit.diagnose.weak_profile import WeakProfile
from pointfit.numerics.types import Array

_OUTWARDS = (2.0, 16.0, 1024.0)  # in multiples of a coordinate's ordinary size
_MOST_SETS = 12  # of unlinked coordinates; any that are left get a trace each


class Faded(NamedTuple):
    """For each weak coordinate: the way to its limit or zero, and whether it changes nothing."""

    signs: Array
    is_idle: Array


def judge_faded(profile: WeakProfile) -> Faded:
    """Of those with no curvature left. A coordinate that is not clearly either is left open."""
    weak, restricted = profile.weak, profile.restricted
    found = Faded(np.zeros(len(weak)), np.zeros(len(weak), bool))
    places = np.searchsorted(restricted.free, weak)
    links = sparse.csr_array(profile.hessian)[places][:, places]
    is_open = profile.is_faded & (not restricted.constraints)
    earlier = abs(sparse.tril(links, -1, format="csr")).sign()
    for _ in range(_MOST_SETS):
        chosen = np.flatnonzero(is_open & (earlier @ is_open == 0))
        if not len(chosen):
            break
        is_open[chosen] = False
        found.signs[chosen], found.is_idle[chosen] = _judge(profile, places[chosen])
    return found


def _judge(profile: WeakProfile, places: Array) -> Faded:
    restricted = profile.restricted
    z, own = profile.x[restricted.free], restricted.free[places]
    signs = np.where(profile.travel[own] < 0, -1.0, 1.0)
    units = signs * profile.unit[own]

    def moved(offset: float) -> tuple[float, Array]:
        """The drop, and each one's slope outwards over that distance."""
        there = z.copy()
        there[places] += offset * units
        at = restricted(there, 1)
        slopes = at.gradient[places] if np.isfinite(at.value) else np.nan
        return profile.height - at.value, slopes * units * abs(offset)

    def stays_level(side: float) -> Array:
        flat = (
            np.maximum(np.abs(slopes), abs(drop)) <= profile.level
            for drop, slopes in (moved(side * offset) for offset in _OUTWARDS)
        )
        return np.all(list(flat), 0)

    is_level = stays_level(1)
    if not is_level.any():
        return Faded(np.zeros(len(places)), is_level)
    # A slope on the way back shows a gradual fall, as opposed to a jump.
    has_limit = is_level & (moved(-1.0)[1] > profile.fallen)
    if (is_idle := is_level & ~has_limit).any():
        units = units * is_idle
        is_idle &= stays_level(-1)
    return Faded(signs * has_limit, is_idle)
