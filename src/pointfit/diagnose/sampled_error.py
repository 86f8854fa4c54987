"""The error of Laplace's method for any density at all, from draws of the effects.

Where the importance weights are even, their mean gives the error. Where they are not, as for many
effects, the next term of Laplace's expansion stands for it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

import pointfit.tolerances as tol
from pointfit.diagnose.integration_place import MEASURING, Error, Place, shift_of
from pointfit.numerics.types import Array
from pointfit.objective.importance import antithetic_log_weights, second_order_terms
from pointfit.objective.rules import Rule

_FEWEST_PAIRS, _MOST_PAIRS = 16, 2**15  # of antithetic draws
_USUAL_PAIRS = 8192  # at least, for importance sampling that can afford them
_ROW_WORK = 200  # floating-point operations for a row of one draw
_EFFECTIVE = 20  # pairs that must carry the weight, for it to be averaged
_PAIRS_TO_JUDGE = 64, 8192  # that by: at least, and if they are cheap
_LEFT_BY_EXPANSION = 0.5  # share of its own shift that the second-order term may leave


class _Sampled(NamedTuple):
    difference: Array  # from Laplace's value and slopes
    noise: float  # of the slopes
    gap_noise: float


def _pair_work(place: Place) -> float:
    """Draws that are evaluated together share Python's overhead."""
    laplace = place.integral.laplace
    rows = laplace.joint.units.count + len(laplace.coordinates)
    return 2 * (_ROW_WORK * rows if laplace.joint.traits.batches else place.pass_work)


def _with_slopes(place: Place, terms: Callable[[Array], Array]) -> tuple[Array, Array]:
    here, steps = terms(place.x), np.eye(len(place.z))
    slopes = np.zeros((*here.shape, len(steps)))
    for k, (x, length) in enumerate(map(place.beside, steps)):
        slopes[..., k] = (terms(x) - here) / length
    return here, slopes


def _by_weights(place: Place, pairs: int) -> _Sampled:
    laplace = place.integral.laplace
    here, slopes = _with_slopes(place, lambda x: antithetic_log_weights(laplace, x, pairs))
    slopes[~np.isfinite(slopes)] = 0  # of a draw with no weight
    weights = special.softmax(here)
    shift = np.einsum("pk,pkj->j", weights, slopes)
    noise = np.linalg.norm(np.einsum("pk,pkj->pj", weights, slopes - shift))
    gap = special.logsumexp(here) - np.log(here.size)
    return _Sampled(np.append(gap, shift), float(noise), float(weights.sum(1).std() * pairs**0.5))


def _by_expansion(place: Place, pairs: int) -> _Sampled:
    laplace = place.integral.laplace
    terms = np.column_stack(_with_slopes(place, lambda x: second_order_terms(laplace, x, pairs)))
    noise = terms.std(0) / np.sqrt(pairs)
    return _Sampled(terms.mean(0), shift_of(noise), float(noise[0]))


def _pairs_to_average(place: Place) -> int | None:
    """How many pairs give enough effective ones; None if the weights are too uneven."""
    tried = int(np.clip(MEASURING / _pair_work(place), *_PAIRS_TO_JUDGE))
    shares = special.softmax(antithetic_log_weights(place.integral.laplace, place.x, tried)).sum(1)
    needed = _EFFECTIVE * (shares @ shares) * tried
    return int(needed) if needed <= tried else None


def sampled_error(place: Place, is_final: bool) -> Error:
    """More draws, until the shift stands clear of their noise or is shown to be harmless."""
    method, size, _ = place.rule
    if method == "sampling":
        return Error(_by_weights(place, size).noise)
    if method == "expansion":
        found = _by_expansion(place, size)
        return Error(float(np.hypot(_LEFT_BY_EXPANSION * shift_of(found.difference), found.noise)))
    needed = _pairs_to_average(place)
    is_even, pairs = needed is not None, needed or _FEWEST_PAIRS
    most = MEASURING / (len(place.z) + 1) / _pair_work(place)
    if is_even:
        pairs = max(pairs, int(min(most, _USUAL_PAIRS)))
    while True:
        found = (_by_weights if is_even else _by_expansion)(place, pairs)
        shift, noise = shift_of(found.difference), found.noise
        is_clear = shift + 2 * noise < tol.HARMLESS_SHIFT or shift > tol.HARMLESS_SHIFT + 3 * noise
        # Draws that would settle a doubt are worth more than those for a routine check.
        enough = most * np.clip((shift + noise) / tol.HARMLESS_SHIFT, 1, 1 if is_final else 10) ** 2
        if is_clear or not 4 * pairs <= min(enough, _MOST_PAIRS):
            break
        pairs *= 4
    if not np.isfinite(shift + noise):
        return Error(np.inf)
    tolerated = (
        tol.HARMLESS_SHIFT if is_even else max(tol.HARMLESS_SHIFT, _LEFT_BY_EXPANSION * shift)
    )
    # Rare large weights make the noise look smaller than it is.
    wanted = max(pairs * max((2 * noise / tolerated) ** 2, 1), _USUAL_PAIRS * is_even)
    size = int(min(wanted, place.affordable(shift) / _pair_work(place), _MOST_PAIRS))
    is_gain = noise * np.sqrt(pairs / max(size, 1)) < shift / 2 and size >= (
        needed or _FEWEST_PAIRS
    )
    better = Rule("sampling" if is_even else "expansion", size) if is_gain else None
    difference = found.difference + place.reading(place.integral.laplace) - place.own
    # Noise adds to a length; and beside a large noise, a small length proves nothing.
    shift = max(np.sqrt(max(shift_of(difference) ** 2 - noise**2, 0)), noise / 2)
    is_known = abs(difference[0]) > 3 * found.gap_noise
    return Error(float(shift), float(difference[0]) if is_known else 0.0, better)
