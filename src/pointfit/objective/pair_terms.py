"""The leading term of what expectation propagation leaves out of the log-likelihood.

It sums c_i c_j rho_ij^n over pairs of rows, where c is a row's tilted Hermite moment of order n,
and rho is the correlation of the two indices. The pairs that matter share an effect u, and rho_ij
is then close to rho(s_i, u) rho(s_j, u). So the sum factors, and costs one pass over the rows.
"""

import numpy as np
from scipy import sparse

from pointfit.numerics.types import Array, Matrix, scale_rows, summing_matrix
from pointfit.objective.propagation import Propagation
from pointfit.objective.sites import ORDERS

_MOST_SHARED = 4  # effects for one row, which are those that the fewest rows read
_WIDELY_READ = 0.5  # share of the rows; such an effect is nearly Gaussian, or one of a dense basis


def _shared(slopes: Matrix) -> tuple[Array, Array]:
    """The rows and effects through which pairs are counted."""
    rows, effects = slopes.nonzero()
    readers = np.bincount(effects, minlength=slopes.shape[1])[effects]
    order = np.lexsort((readers, rows))
    rows, effects, readers = rows[order], effects[order], readers[order]
    rank = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept = (rank < _MOST_SHARED) & (readers > 1) & (readers <= _WIDELY_READ * slopes.shape[0])
    return rows[kept], effects[kept]


def pair_terms(propagation: Propagation, x: Array) -> float:
    model, points = propagation.model, propagation.points
    if (found := model.solve(x, points, propagation.tolerance)) is None:
        return np.nan
    at, latent = found.peak.x, propagation.coordinates
    each = zip(model.sites, found.means, found.variances, strict=True)
    moments = np.hstack([s.tilted(s.predictors(at), m, v, points, True).shape for s, m, v in each])
    slopes = sparse.vstack([sparse.csr_array(own.index.jacobian(at)) for own in model.sites], "csr")
    rows, effects = _shared(slopes[:, latent])
    if not len(rows):
        return 0.0
    covariance = found.marginal.covariance(at, np.zeros((len(x), 0)))
    picks = summing_matrix(latent, len(x)).T.tocsr()
    picks = scale_rows(picks, covariance.variances(picks) ** -0.5)
    variances = np.concatenate(found.variances)
    slopes = scale_rows(slopes, np.where(variances > 0, variances, np.inf) ** -0.5)
    # Both are standardised, so the variance of their sum is 2 + 2 rho.
    rho = covariance.variances(slopes[rows] + picks[effects]) / 2 - 1
    total = 0.0
    for order, moment in zip(ORDERS, moments, strict=True):
        own = moment[rows] * rho**order
        total += (np.sum(np.bincount(effects, own) ** 2) - own @ own) / 2
    return float(total)
