"""Importance sampling of the effects, from the normal distribution of Laplace's method."""

from typing import NamedTuple

import numpy as np
from scipy import special

from pointfit.numerics.types import Array
from pointfit.objective.laplace import LaplaceMarginal

_BATCH_ENTRIES = 2**18  # draws times rows, for a density that takes several points at once
_SHORT = 0.2  # share of a draw's length at which terms above the quartic hardly count
_EXACT = 1e-6, 1e-11  # a log weight that is only rounding: in nats, and as a share of the density


class WeightedDraws(NamedTuple):
    """A draw in each column. The weights' mean is the true integral over Laplace's."""

    effects: Array
    log_weights: Array


def weighted_draws(marginal: LaplaceMarginal, x: Array, noise: Array) -> WeightedDraws | None:
    """Effects given the other parameters, from columns of standard normal `noise`."""
    if (peak := marginal.peak(x)) is None:
        return None
    joint, latent, none = marginal.joint, marginal.coordinates, np.empty(0, int)
    effects = peak.x[latent, None] + peak.factor.draw(noise)
    batches, values = joint.traits.batches, []
    length = max(_BATCH_ENTRIES // max(joint.units.count, len(x)), 1) if batches else 1
    for first in range(0, noise.shape[1], length):
        some = effects[:, first : first + length].T
        points = np.tile(peak.x, (len(some), 1))
        points[:, latent] = some
        found = joint.evaluate(points if batches else points[0], 0, none).value
        values.append(np.broadcast_to(found, len(some)))
    log_weights = np.concatenate(values) - peak.value + np.sum(noise**2, axis=0) / 2
    return WeightedDraws(effects, np.where(np.isnan(log_weights), -np.inf, log_weights))


def antithetic_log_weights(
    marginal: LaplaceMarginal, x: Array, pairs: int, scale: float = 1.0
) -> Array:
    """A row for each pair of opposite draws. The seed is fixed, so they are smooth in `x`."""
    rng, size, found = np.random.default_rng(0), len(marginal.coordinates), []
    length = max(_BATCH_ENTRIES // size, 1)
    for first in range(0, pairs, length):
        noise = scale * rng.standard_normal((min(length, pairs - first), size)).T
        if (draws := weighted_draws(marginal, x, np.hstack([noise, -noise]))) is None:
            return np.full((pairs, 2), np.nan)
        found.append(draws.log_weights.reshape(2, -1).T)
    return np.vstack(found)


def log_mean_weight(marginal: LaplaceMarginal, x: Array, pairs: int) -> float:
    """What importance sampling adds to Laplace's log-likelihood."""
    return float(special.logsumexp(antithetic_log_weights(marginal, x, pairs)) - np.log(2 * pairs))


def second_order_terms(marginal: LaplaceMarginal, x: Array, pairs: int) -> Array:
    """One for each pair of draws. Their mean is the next term of Laplace's expansion.

    That is E[T4] + E[T3^2] / 2, where T3 and T4 are the cubic and quartic parts of the log weight.
    Short draws show them as its odd and even parts. This serves where the weights are too uneven.
    """
    ahead, behind = antithetic_log_weights(marginal, x, pairs, _SHORT).T
    return (ahead + behind) / 2 / _SHORT**4 + ((ahead - behind) / 2 / _SHORT**3) ** 2 / 2


def is_exact(marginal: LaplaceMarginal, x: Array) -> bool:
    """Whether the density is Gaussian in the effects.

    If the formulas do not show it, the weights do: an analytic function that is zero at random
    points is zero everywhere.
    """
    if marginal.effects.is_quadratic:
        return True
    if (peak := marginal.peak(x)) is None:
        return False
    rounding = _EXACT[0] + _EXACT[1] * abs(peak.value)
    return bool(np.abs(antithetic_log_weights(marginal, x, 1)).max() < rounding)
