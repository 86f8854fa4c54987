"""Quadrature for effects that split into groups behind terms with no formula, such as an ODE.

Only the values of the rows are used, so the result is a correction to Laplace's method whose
derivatives come from differences.
"""

import numpy as np
from scipy import sparse, special

from pointfit.numerics.types import Array
from pointfit.objective.joint import Joint
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.linked_effects import LinkedEffects
from pointfit.objective.loadings import Partition, reads
from pointfit.objective.quadrature import product_rule, upper_roots

_LARGEST_GROUP = 4  # effects; more would need too many nodes
_MOST_ENTRIES = 5e7  # of a term's Jacobian
_WORK_OF_A_ROW = 15  # floating-point operations, over the differences that each value then needs
_NEARBY = 0.05  # how far from the start the rows are probed


class OpaqueGroups:
    """The slopes of the rows suggest the groups, and moving half of the groups confirms them."""

    def __init__(self, laplace: LaplaceMarginal, joint: Joint, x: Array) -> None:
        self.laplace, self.joint, latent = laplace, joint, laplace.coordinates
        self.parts = [part for part in joint.parts if reads(part.term, latent)]
        slopes = (sparse.csr_array(part.term.jacobian(x)[:, latent] != 0) for part in self.parts)
        readers = [(part, {0: own}) for part, own in zip(self.parts, slopes, strict=True)]
        self.groups = Partition(joint, len(latent), readers, by_unit=False)
        self.rows = int(joint.traits.work / _WORK_OF_A_ROW)  # as many plain rows cost the same

    @classmethod
    def of(cls, laplace: LaplaceMarginal) -> "OpaqueGroups | None":
        joint, latent, rng = laplace.joint, laplace.coordinates, np.random.default_rng(0)
        if not isinstance(joint, Joint):
            return None
        x = laplace.start.copy()
        x[latent] += _NEARBY * rng.standard_normal(len(latent))
        if isinstance(laplace.effects, LinkedEffects):
            roots = (own.matrices.roots(x) for own in laplace.effects.links.processes)
            if any(own and np.count_nonzero(own.lower[0, -1]) > _LARGEST_GROUP for own in roots):
                return None
        for term in (part.term for part in joint.parts if reads(part.term, latent)):
            last = term.evaluate(x, 1, np.eye(1, term.count, term.count - 1)[0]).gradient
            is_linked = last is None or np.count_nonzero(last[latent]) > _LARGEST_GROUP
            if is_linked or term.count * len(x) > _MOST_ENTRIES:
                return None
        found = cls(laplace, joint, x)
        return found if found.groups.largest <= _LARGEST_GROUP and found.splits_at(x) else None

    def splits_at(self, x: Array) -> bool:
        rng, latent = np.random.default_rng(1), self.laplace.coordinates
        is_moved, other = rng.random(self.groups.count) < 0.5, x.copy()
        other[latent] += (
            _NEARBY * rng.standard_normal(len(latent)) * is_moved[self.groups.of_effect]
        )
        for part, group in zip(self.parts, self.groups.of_row, strict=True):
            stays = ~np.append(is_moved, False)[group]
            if not np.allclose(part.term.rows(other)[stays], part.term.rows(x)[stays], 1e-6, 1e-6):
                return False
        return True

    def _densities(self, x: Array) -> Array:
        total = np.zeros(self.groups.count + 1)
        for part, group in zip(self.parts, self.groups.of_row, strict=True):
            rows, weights = part.term.rows(x), part.row_weights(self.joint.weights)
            rows = rows if weights is None else np.where(weights > 0, rows * weights, 0)
            total += np.bincount(group + 1, rows, len(total))
        return np.where(np.isnan(total), -np.inf, total)[1:]

    def correction(self, x: Array, points: int) -> float:
        """What adaptive quadrature adds to Laplace's log-likelihood."""
        if (peak := self.laplace.peak(x)) is None:
            return np.nan
        groups, identity = self.groups, np.eye(self.groups.largest)
        is_used = np.arange(groups.largest) < groups.sizes[:, None]
        inverse = groups.by_slot(peak.factor.solve(identity[groups.slot]))
        if (root := upper_roots(inverse + identity * ~is_used[:, None])) is None:
            return np.nan
        heights = []
        for z, log_weight in zip(*product_rule(points, groups.largest), strict=True):
            node = peak.x.copy()
            node[self.laplace.coordinates] += (root @ z)[groups.of_effect, groups.slot]
            heights.append(self._densities(node) + is_used @ z**2 / 2 + log_weight)
        return float(np.sum(special.logsumexp(heights, axis=0) - self._densities(peak.x)))
