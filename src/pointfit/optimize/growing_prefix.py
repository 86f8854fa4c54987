"""A start for a dynamical system: fit its first observations, and then ever more of them.

A solution whose rates are wrong drifts out of phase with the data, and the likelihood of the whole
series then has many maxima. Over a short time it has not yet drifted, and each fit is near enough
to the next.
"""

from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.types import Array
from pointfit.objective.joint import Joint, Part
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.trace import stage
from pointfit.terms.recursion import RecursionTerm

_GROWTH = 1.5  # from one prefix to the next
_ROWS_PER_PARAMETER = 1.5  # in the first prefix; with fewer it would be fitted exactly
_ITERATIONS = 25  # on each prefix


def _prefix(joint: Joint, share: float) -> Joint:
    def shortened(part: Part) -> Part:
        if not (part.is_likelihood and isinstance(part.term, RecursionTerm)):
            return part
        rows = part.term.earliest(int(np.ceil(share * part.term.count)))
        return replace(part, term=part.term.take(rows), units=part.unit_index[rows])

    return joint.of_parts(list(map(shortened, joint.parts)))


def growing_prefix(restricted: RestrictedObjective, z: Array) -> Array | None:
    """Where the fits of longer and longer prefixes lead from `z`; None if there is no series."""
    joint = restricted.objective
    if not (isinstance(joint, Joint) and len(z)):
        return None
    terms = (part.term for part in joint.parts if part.is_likelihood)
    rows = sum(term.count for term in terms if isinstance(term, RecursionTerm))
    if (share := _ROWS_PER_PARAMETER * len(z) / max(rows, 1)) >= 1:
        return None
    with stage("Growing prefixes of the series"):
        while share < 1:
            short = restricted.on(_prefix(joint, share))
            ascent = trust_region_newton(short, z, tol.QUICK_CLIMB, _ITERATIONS)
            # A prefix that leaves a parameter open, or lets it run away, says nothing of it.
            if ascent.converged and ascent.quadratic and ascent.quadratic.well_conditioned:
                z = ascent.z
            share *= _GROWTH
    return z
