"""The end of a nearly quadratic profile, found without maximising anything on the way."""

import numpy as np
from scipy.linalg import lapack

from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.solution import Solution
from pointfit.numerics.curvature import DenseCurvature


def has_shortcut(solution: Solution) -> bool:
    maximum, here = solution.maximum, solution.maximum.summit.curvature
    plain = maximum.is_regular and isinstance(here, DenseCurvature) and here.plain
    return plain and not solution.is_kinked and not has_kinks(solution.face, maximum.x)


def direct_ends(solution: Solution, coordinate: int, depth: float) -> list[float | None]:
    """The coordinate's lowest and highest value at this depth, by Venzon and Moolgavkar's method.

    Each step goes to the tip of the local quadratic's level set, in units of standard errors.
    An end is None as soon as the surface is far from quadratic, or the check of its level fails.
    """
    face, maximum = solution.face, solution.maximum
    root, centre = solution.spread.root[face.free], maximum.x[face.free]
    slopes, level = solution.spread.root[coordinate], maximum.value - depth**2 / 2
    ends, skew = [], 0.0
    for side in (-1, 1):
        wald = side * depth * slopes / np.linalg.norm(slopes)
        w, end = wald + skew, None
        for _ in range(4):
            at = face(centre + root @ w, 2)
            if not -np.inf < at.value < maximum.value:
                break
            gradient = at.gradient @ root
            both = np.column_stack([gradient, slopes])
            _, solved, failed = lapack.dposv(-root.T @ at.hessian @ root, both)
            ascent, outward = solved.T
            room = at.value + gradient @ ascent / 2 - level
            if failed or not room > 0:
                break
            step = ascent + side * outward * np.sqrt(2 * room / (slopes @ outward))
            w = w + step
            if not np.linalg.norm(w - wald) < 0.4 * depth:
                break
            if step @ step < 0.01 and abs(face(centre + root @ w, 0).value - level) < 2e-5 * depth:
                # The cubic term moves both ends the same way, which gives the second a good start.
                end, skew = float(maximum.x[coordinate] + slopes @ w), w - wald
                break
        ends.append(end)
    return ends
