"""Errors at a maximum where the formula of the Hessian cancels.

That happens beside a removable singularity, as in log(1 + a z) / a for a tiny a. The value and the
gradient keep enough digits there to find the maximum, but the second derivative does not.
"""

from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.quadratic import DenseQuadraticModel
from pointfit.numerics.types import EXACT, Array
from pointfit.optimize.maximum import Maximum

_ASIDE = 3e-3  # standard errors; near enough for the mean of two Hessians to be the middle one


def past_cancellation(maximum: Maximum) -> Maximum:
    """With the mean of the Hessians on either side, if the one at the point is rounding error."""
    restricted, here, z = maximum.restricted, maximum.ascent.quadratic, maximum.ascent.z
    is_suspect = (
        not (restricted.costly or restricted.objective.traits.is_concave)
        and restricted.precision == EXACT
    )
    if not (is_suspect and maximum.is_regular and isinstance(here, DenseQuadraticModel) and len(z)):
        return maximum
    if restricted.objective.traits.reads_disk:  # so many rows make such a coincidence remote
        return maximum
    rng, unit = np.random.default_rng(0), np.eye(len(z))

    def whitened(point: Array) -> Array:
        found = restricted(point, 2, here.root)
        return -found.hessian if np.isfinite(found.value) else unit * np.nan

    if (
        not np.abs(whitened(z * (1 + rng.uniform(-1e-15, 1e-15, len(z)))) - unit).max()
        > tol.UNSTEADY_HESSIAN
    ):
        return maximum
    step = _ASIDE * here.root @ rng.uniform(0.5, 1, len(z))
    ahead, behind = whitened(z + step), whitened(z - step)
    values, vectors = np.linalg.eigh(np.nan_to_num(ahead + behind) / 2)
    is_steady = np.abs(ahead - behind).max() < tol.STEADY_ASIDE * values.min()
    if not (is_steady and here.well_conditioned):
        return maximum
    curvature = DenseQuadraticModel.from_root(restricted, z, here.root @ vectors / np.sqrt(values))
    return replace(maximum, ascent=replace(maximum.ascent, quadratic=curvature))
