"""Importance sampling of the effects, from the normal distribution of Laplace's method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from pointfit.numerics.types import Array
from pointfit.objective.laplace import LaplaceMarginal

_BATCH_ENTRIES = 2**18  # draws times rows, for a density that takes several points at once
_SHORT = 0.2  # share of a draw's length at which terms above the quartic hardly count
_EXACT = 1e-6, 1e-11  # a log weight that is only rounding: in nats, and as a share of the density


# Rows of noise, with the log of the standard normal density over their own.
type _Noise = Callable[[np.random.Generator, tuple[int, int]], tuple[Array, Array]]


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


def _in_pairs(marginal: LaplaceMarginal, x: Array, pairs: int, noise_of: _Noise) -> Array:
    """Log weights, with a row for each pair of opposite draws. A fixed seed keeps them smooth."""
    rng, size, found = np.random.default_rng(0), len(marginal.coordinates), []
    length = max(_BATCH_ENTRIES // size, 1)
    for first in range(0, pairs, length):
        noise, log_ratio = noise_of(rng, (min(length, pairs - first), size))
        if (draws := weighted_draws(marginal, x, np.vstack([noise, -noise]).T)) is None:
            return np.full((pairs, 2), np.nan)
        found.append((draws.log_weights.reshape(2, -1) + log_ratio).T)
    return np.vstack(found)


def _normal(scale: float) -> _Noise:
    return lambda rng, shape: (scale * rng.standard_normal(shape), np.zeros(shape[0]))


def _heavy_tailed(rng: np.random.Generator, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Student's t, with thinner tails for more effects, so that the weights stay even."""
    df = 1 + np.sqrt(2 * shape[1])
    noise = rng.standard_t(df, shape)
    log_ratios = stats.t.logpdf(0, df) - (df + 1) / 2 * np.log1p(noise**2 / df)
    return noise, -np.sum((noise**2 + np.log(2 * np.pi)) / 2 + log_ratios, axis=1)


def antithetic_log_weights(marginal: LaplaceMarginal, x: Array, pairs: int) -> Array:
    """The posterior of an effect often has a longer tail than the normal at its mode."""
    return _in_pairs(marginal, x, pairs, _heavy_tailed)


def log_mean_weight(marginal: LaplaceMarginal, x: Array, pairs: int) -> float:
    """What importance sampling adds to Laplace's log-likelihood."""
    return float(special.logsumexp(antithetic_log_weights(marginal, x, pairs)) - np.log(2 * pairs))


def second_order_terms(marginal: LaplaceMarginal, x: Array, pairs: int) -> Array:
    """One for each pair of draws. Their mean is the next term of Laplace's expansion.

    That is E[T4] + E[T3^2] / 2, where T3 and T4 are the cubic and quartic parts of the log weight.
    Short draws show them as its odd and even parts. This serves where the weights are too uneven.
    """
    ahead, behind = _in_pairs(marginal, x, pairs, _normal(_SHORT)).T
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
    return bool(np.abs(_in_pairs(marginal, x, 1, _normal(1.0))).max() < rounding)
