"""A start for a dynamical system: fit its first observations, and then ever more of them.

A solution whose rates are wrong drifts out of phase with the data, and the likelihood of the whole
series then has many maxima. Over a short time it has not yet drifted, and each fit is near enough
to the next.
"""

from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.types import Array, Derivatives, Surface
from pointfit.objective.joint import Joint, Part
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.multistart import MultiStart
from pointfit.optimize.trace import stage
from pointfit.terms.recursion import RecursionTerm

_GROWTH = 1.5  # from one prefix to the next
_ROWS_PER_PARAMETER = 1.5  # in the first prefix
_MOST_PREFIXES = 10  # of a long series, which then grow faster
_WIDTH = 1.0  # of the penalty, and of a move to another start: an e-fold, or the start's own size
_NEAR_ENOUGH = 0.5  # decrement at which the next prefix takes over
_ITERATIONS = 15  # on each prefix
_MOST_ATTEMPTS = 8


def _prefix(joint: Joint, share: float) -> Joint:
    def shortened(part: Part) -> Part:
        if not (part.is_likelihood and isinstance(part.term, RecursionTerm)):
            return part
        rows = part.term.earliest(int(np.ceil(share * part.term.count)))
        return replace(part, term=part.term.take(rows), units=part.unit_index[rows])

    return joint.of_parts(list(map(shortened, joint.parts)))


class _Tethered:
    """A surface with a normal penalty about `centre`, for what a short prefix leaves open."""

    def __init__(self, surface: Surface, centre: Array, widths: Array) -> None:
        self.surface, self.centre, self.precisions = surface, centre, widths**-2.0
        self.precision, self.costly = surface.precision, surface.costly
        self.stride, self.is_log_scale = surface.stride, surface.is_log_scale

    def __call__(self, z: Array, order: int, basis: Array | None = None) -> Derivatives:
        pull = self.precisions * (self.centre - z)
        axes = np.eye(len(z)) if basis is None else basis
        penalty = (pull @ (z - self.centre) / 2, pull @ axes, -(axes.T * self.precisions) @ axes)
        found = self.surface(z, order, basis)
        if not np.isfinite(found.value):
            return found
        return Derivatives(*(a + b for a, b in zip(found[: order + 1], penalty, strict=False)))


def _prefixes(restricted: RestrictedObjective) -> list[RestrictedObjective]:
    joint = restricted.objective
    if not (isinstance(joint, Joint) and len(restricted.free)):
        return []
    terms = (part.term for part in joint.parts if part.is_likelihood)
    rows = sum(term.count for term in terms if isinstance(term, RecursionTerm))
    first = _ROWS_PER_PARAMETER * len(restricted.free)
    if rows <= first:
        return []
    count = min(int(np.ceil(np.log(rows / first) / np.log(_GROWTH))), _MOST_PREFIXES)
    shares = np.geomspace(first / rows, 1, count, endpoint=False)
    return [restricted.on(_prefix(joint, share)) for share in shares]


class GrowingPrefixes:
    """Starts from the user's own, `given`. A model with no series gets none."""

    def __init__(self, restricted: RestrictedObjective, given: Array) -> None:
        self.restricted, self.given, self.prefixes = restricted, given, _prefixes(restricted)
        self.widths = _WIDTH * np.where(restricted.is_log_scale, 1, np.maximum(np.abs(given), 1))

    def _follow(self, z: Array) -> Array:
        with stage("Growing prefixes of the series"):
            for prefix in self.prefixes:
                tethered = _Tethered(prefix, z, self.widths)
                z = trust_region_newton(tethered, z, _NEAR_ENOUGH, _ITERATIONS).z
        return z

    def first(self, z: Array) -> Array:
        """Where the first ascent starts. From a wrong phase it would wander, at great cost."""
        if not self.prefixes:
            return z
        end = self._follow(self.given)
        return end if self.restricted(end, 0).value > self.restricted(z, 0).value else z

    def confirm(self, multistart: MultiStart) -> None:
        """Climb from the user's start, and then by prefixes from others, until two agree."""
        if not self.prefixes:
            return
        heights = [maximum.value for maximum in multistart.found.maxima]
        heights.append(multistart.try_from("as given", self.given))
        for _ in range(_MOST_ATTEMPTS):
            if sum(height > max(heights) - tol.NEAR_A_MAXIMUM for height in heights) > 1:
                return
            z = self.given + self.widths * multistart.rng.standard_normal(len(self.given))
            heights.append(multistart.try_from("from the longest prefix", self._follow(z)))
