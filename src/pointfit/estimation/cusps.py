"""Maxima on kinks that no formula reveals, such as the knots of a table. Only slopes show them."""

import numpy as np

from pointfit.numerics.newton import Summit, ascend, is_quadratic
from pointfit.numerics.types import EXACT, Array
from pointfit.objective.face import Face

_MOST_COORDINATES = 200
_HAIR = 1e-6  # in standard errors


def _slopes_beside(face: Face, z: Array, steps: Array) -> Array:
    """The gradient at `z` plus each row of `steps`."""
    found = [face(z + step, 1).gradient for step in steps]
    return np.array([np.full(len(z), np.nan) if own is None else own for own in found])


def _beside(face: Face, z: Array, scale: Array) -> tuple[Array, Array, Array]:
    """Each coordinate's slope just below and just above, and whether it leaps down through zero."""
    steps = np.diag(_HAIR / scale)
    below, above = (_slopes_beside(face, z, side * steps).diagonal() for side in (-1, 1))
    return below, above, (below > 0) & (above < 0) & (below - above > 200 * _HAIR * scale)


def has_cusp(face: Face, summit: Summit) -> bool:
    here = summit.curvature
    if here is None or len(summit.z) > _MOST_COORDINATES:
        return False
    # A Hessian by differences takes a cusp for a sharp peak; an exact one never settles there.
    if summit.converged and face.precision == EXACT:
        return False
    return bool(_beside(face, summit.z, here.scale)[2].any())


def settle_on_cusps(face: Face, summit: Summit) -> tuple[Face, Summit] | None:
    """The face that holds the cusps and the regular maximum on it, if that can be certified."""
    assert summit.curvature is not None
    z, scale = summit.z, summit.curvature.scale
    held, last = face, np.zeros(len(z), bool)
    for _ in range(10 + 2 * len(z)):
        below, above, peaked = _beside(face, z, scale)
        if np.array_equal(peaked, last):
            break
        held, last = face.holding(face.point(z), face.free[peaked]), peaked
        summit = ascend(held, z[~peaked], iterations=100)
        z = held.point(summit.z)[face.free]
    else:
        return None
    # A peak in each coordinate is one in all only if each leaps whatever the others do.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, len(z))) * peaked
    miss = _slopes_beside(face, z, signs * _HAIR / scale) - np.where(signs < 0, below, above)
    are_apart = np.all((np.abs(miss) < 0.01 * (below - above))[:, peaked])
    return (held, summit) if are_apart and summit.converged and is_quadratic(held, summit) else None
