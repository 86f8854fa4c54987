"""Randomised quantile residuals (Dunn and Smyth), which are standard normal under the model.

An observation y becomes the normal quantile of a uniform draw between P(Y < y) and P(Y <= y). The
two differ where y has a probability of its own: a count, a censored time, the zero of a hurdle.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy import special

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.model.building import building
from pointfit.model.simulation.one_step import one_step_logcdf
from pointfit.model.simulation.response import UNDERIVABLE, Response
from pointfit.numerics.types import Array

type Rows = Callable[[Variable], Array]

RANK_DRAWS = 500  # among which an observation is ranked, where there is no distribution function
_FAR = 1e-6  # upper tail beyond which 1 - F has lost too many digits
_LAST = 1e-16  # the tail that is reported where a distribution function has rounded to 1
_MOST_WHITENED = 2e7  # entries in the precision matrices of all the rows


def quantile_residuals(response: Response, rows: Rows, rng: np.random.Generator) -> Array:
    """`rows` evaluates a graph at the response's point, with loops compiled and tails exact."""
    if response.is_series:
        found = _one_step_ahead(response, rows, rng)
    elif response.support_axes:
        found = _whitened(response, rng)
    else:
        found = _exact(response, rows, rng)
    if found is None and response.is_series:
        raise ModelError(
            f"The distribution of each step of `{response.name}`, given those before it, cannot be "
            "read from its graph. Compare it with pf.simulate instead."
        )
    return ranked(response.values, response.draws(RANK_DRAWS, rng), rng) if found is None else found


def _between(low: Array, high: Array, share: Array | float) -> Array:
    """The log of a point that share of the way between two probabilities, given as logs."""
    return np.logaddexp(np.log(share) + high, np.log1p(-share) + np.minimum(low, high))


def _exact(response: Response, rows: Rows, rng: np.random.Generator) -> Array | None:
    y = response.values
    if not (logcdf := response.function(lambda y: pm.logcdf(response.rv, y, warn_rvs=False))):
        return None
    below = y - 1 if response.is_discrete else np.nextafter(y, -np.inf)
    low, high, share = logcdf(below), logcdf(y), rng.random(y.shape)
    if np.shape(high) != y.shape or np.isnan(high).any():
        return None
    level = _between(np.nan_to_num(low, nan=-np.inf, neginf=-np.inf), high, share)
    found = special.ndtri_exp(np.minimum(level, 0))
    if (is_far := level > -_FAR).any():
        with building():
            graphs = [pm.logccdf(response.rv, own, warn_rvs=False) for own in (y, below)]
        beyond, from_here = (rows(response.in_values(own)).reshape(y.shape) for own in graphs)
        upper = -special.ndtri_exp(_between(beyond, from_here, 1 - share))
        found = np.where(is_far & np.isfinite(upper), upper, found)
    return np.nan_to_num(found, posinf=-special.ndtri(_LAST), neginf=special.ndtri(_LAST))


def _one_step_ahead(response: Response, rows: Rows, rng: np.random.Generator) -> Array | None:
    y, binding = response.values, response.binding
    value, known = binding.graph.observed[response.name].value, binding.evaluator(response.point)
    try:
        with building():
            graphs = list(map(response.in_values, one_step_logcdf(response.rv, value, known)))
    except UNDERIVABLE:
        return None
    if any(known.shape(graph) != y.shape for graph in graphs):
        return None
    levels = [rows(graph).reshape(y.shape) for graph in graphs]
    low, high = levels[0], levels[-1]
    found = special.ndtri_exp(np.minimum(_between(low, high, rng.random(high.shape)), 0))
    return np.nan_to_num(found, nan=np.nan, posinf=-special.ndtri(_LAST))


def _whitened(response: Response, rng: np.random.Generator) -> Array | None:
    """If the density is Gaussian, each element of a row given those before it.

    The gradient in y is g = -Q (y - mean). With inverse(Q) = L L', the residuals are -L' g.
    """
    y = response.values
    if response.is_discrete or response.support_axes != 1 or y.size * y.shape[-1] > _MOST_WHITENED:
        return None
    gradient = response.function(
        lambda value: pt.grad(pm.logp(response.rv, value, warn_rvs=False).sum(), value), leading=1
    )
    if gradient is None:
        return None
    width, size = y.shape[-1], y.reshape(-1, y.shape[-1]).std(0) + y.std() * (y.size == y.shape[-1])
    size = np.where(size > 0, size, 1.0)
    mixture = rng.standard_normal(width) / np.sqrt(width)
    steps = np.vstack([np.zeros(width), mixture, np.eye(width)]) * size
    here, mixed, *moved = gradient(y + steps.reshape(-1, *[1] * (y.ndim - 1), width)) * size
    precision = np.stack([here - own for own in moved], axis=-1)
    if not np.all(
        np.abs(precision @ mixture - here + mixed) <= tol.LINEAR_GRADIENT * np.abs(precision).max()
    ):
        return None
    try:
        root = np.linalg.cholesky(np.linalg.inv(precision))
    except np.linalg.LinAlgError:
        return None
    return -np.einsum("...ij,...i->...j", root, here)


def ranked(y: Array, blocks: Iterable[Array], rng: np.random.Generator) -> Array:
    """The observation's rank among simulated ones, with ties broken at random, is uniform."""
    below, equal, count = np.zeros(y.shape), np.zeros(y.shape), 0
    for block in blocks:
        below, equal, count = (
            below + (block < y).sum(0),
            equal + (block == y).sum(0),
            count + len(block),
        )
    return special.ndtri((below + rng.random(y.shape) * (equal + 1)) / (count + 1))
