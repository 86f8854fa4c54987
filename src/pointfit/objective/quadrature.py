"""Adaptive Gauss-Hermite quadrature, for effects that fall into small independent groups.

A group's nodes are m + R z, where m is the mode of its effects, R R' is the inverse of minus the
Hessian H there, and z runs over a product rule. The gradient is exact, and includes the motion of
m and R. The Hessian is Louis's, which leaves that motion out: it is of the order of the rule's own
error. Where that shows, differences of the gradient take over.
"""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import combinations_with_replacement, product

import numpy as np
from scipy import special

from pointfit.algebra.kernel import Table
from pointfit.errors import Finding, ModelError
from pointfit.numerics.differences import GradientDifferencer
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.adjusted import whitened_steps
from pointfit.objective.base import Objective, Traits
from pointfit.objective.group_modes import group_modes
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.loadings import Partition
from pointfit.objective.node_blocks import Block
from pointfit.objective.node_sum import Cotangents, Nodes, NodeSum, Sums
from pointfit.objective.refinement import Refinement

MOST_NODES = 4000  # for one group
_PRECISION = 1e-12  # of the Hessian
_FEWEST_FOR_LOUIS = 4  # points; with fewer, the covariance of the score is too crude to climb by
_PROBE = 1e-4  # SE: the step along which Louis's Hessian is compared with the gradient's change
_HESSIAN_MISS = 1e-3  # relative; it changes a standard error by half as much
_SAMPLE_GROUPS, _SAMPLE_GROUPS_PER_PARAMETER, _SAMPLE_ROWS = 200, 5, 2000  # at least
_SAMPLE_POINTS = 7  # at most
_LARGER_SAMPLE = 12  # one group in so many, for a sample that can stand in between full passes
_ROW_WORK = 300  # floating-point operations for one row at one node


@cache
def gauss_hermite(points: int) -> tuple[Array, Array]:
    """Nodes and log weights for an expectation under the standard normal."""
    nodes, weights = special.roots_hermitenorm(points)
    return nodes, np.log(weights / weights.sum())


def product_rule(points: int, dimensions: int) -> tuple[Array, Array]:
    nodes, log_weights = gauss_hermite(points)
    choices = np.array(list(product(range(points), repeat=dimensions)))
    return nodes[choices], log_weights[choices].sum(1)


def upper_roots(covariances: Array) -> Array | None:
    """Upper triangular R with R R' equal to each matrix, or None if one is not positive."""
    try:
        return np.linalg.cholesky(covariances[:, ::-1, ::-1])[:, ::-1, ::-1]
    except np.linalg.LinAlgError:
        return None


def node_count(groups: Partition, points: int) -> float:
    return float(points) ** min(groups.largest, 99)


def require_few_nodes(groups: Partition, points: int) -> None:
    if node_count(groups, points) > MOST_NODES:
        raise ModelError(
            f"Quadrature needs effects in small independent groups, but {groups.largest} are "
            f"linked here, and {points} points for each exceed {MOST_NODES:,} nodes. Use fewer "
            "points, leave `quadrature` out, or use quadrature=1 for Laplace's method."
        )


class Quadrature(Refinement):
    """`sums` has the rows of `base`, and may be shared by rules with other numbers of `points`.

    The effects are first sought around their values in `near`.
    """

    def __init__(
        self,
        base: LaplaceMarginal,
        points: int,
        sums: NodeSum | None = None,
        near: Array | None = None,
    ) -> None:
        super().__init__(base)
        sums = sums or NodeSum.of(base.joint, base.coordinates)
        if sums is None:
            raise ModelError(
                "Quadrature needs effects in small independent groups, and these are linked. "
                "Leave `quadrature` out, or use quadrature=1 for Laplace's method."
            )
        require_few_nodes(sums.groups, points)
        self.sums, self.points = sums, points
        self._start, self.slot_strides, self._modes = (
            sums.groups.by_slot(own[self.coordinates])
            for own in (base.start, base.strides, base.start if near is None else near)
        )
        self._is_louis = points >= _FEWEST_FOR_LOUIS
        self._differencer = GradientDifferencer(central=True)
        self._last: tuple[Array, Array, Derivatives] | None = None  # x, free and Louis's Hessian

    def on(self, base: LaplaceMarginal) -> "Quadrature":
        return Quadrature(base, self.points)

    @property
    def traits(self) -> Traits:
        sums, width = self.sums, len(self.sums.visible)
        work = node_count(sums.groups, self.points) * (
            _ROW_WORK * sums.rows + sums.groups.count * width**2
        )
        work = (work + 10 * self.base.joint.traits.work) * (1 if self._is_louis else width + 1)
        return Traits(self.base.size, _PRECISION, work, costly=True)

    @cached_property
    def _rule(self) -> tuple[Array, Array, Array]:
        """The points z, their log weights, and the log density of each of their elements."""
        points, log_weights = product_rule(self.points, self.sums.groups.largest)
        return points, log_weights[:, None], -(points**2 + np.log(2 * np.pi)) / 2

    def used_slots(self, block: Block) -> Array:
        """Which of each group's slots hold an effect."""
        return np.arange(self.sums.groups.largest) < self.sums.groups.sizes[block.groups, None]

    def place(self, block: Block, y: Array) -> Nodes | None:
        own, (points, log_weights, densities) = block.groups, self._rule
        is_used = self.used_slots(block)
        guesses = (self._modes[own], self._start[own])
        tries = (group_modes(block, y, u, self.slot_strides[own], is_used) for u in guesses)
        if (found := next(filter(None, tries), None)) is None:
            return None
        self._modes[own], inverse = found
        if (root := upper_roots(inverse)) is None:
            return None
        volume = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(1)
        return Nodes(found[0], root, points, log_weights - densities @ is_used.T + volume)

    def _sums(self, x: Array, order: int) -> Sums | None:
        return self.sums.evaluate(x, self.place, len(self._rule[0]), order, _add_motion)

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        if order == 2 and not self._is_louis:
            return self.differenced(self._differencer, x, free, basis)
        if (sums := self._sums(x, order)) is None:
            return Derivatives(-np.inf)
        found = self.sums.derivatives(x, sums, order, free, basis)
        if found.hessian is not None and basis is None:
            self._last = x.copy(), free, found
        return found

    def by_group(self, x: Array, basis: Array) -> Array | None:
        """Each group's weighted log-likelihood, followed by its slopes along `basis`."""
        if (sums := self._sums(x, 1)) is None:
            return None
        slopes = self.sums.group_scores(x, sums, basis)
        return self.sums.weight * np.column_stack([sums.values, slopes])

    def check_derivatives(self, x: Array) -> bool:
        """Also Louis's last Hessian, if that was taken near a maximum."""
        changed, last, self._last = self.base.check_derivatives(x), self._last, None
        if changed or last is None or not len(last[1]) or not np.isfinite(last[2].hessian).all():
            return changed
        point, free, here = last
        axes = whitened_steps(here.hessian, self.base.strides[free], 1.0)
        if np.abs(here.gradient @ axes).max() > 1:
            return False
        step = _PROBE * axes @ np.random.default_rng(0).choice([-1.0, 1.0], len(free))
        point[free] += step
        if (there := self.evaluate(point, 1, free).gradient) is not None:
            miss = (there - here.gradient - here.hessian @ step) @ axes / _PROBE
            self._is_louis = bool(np.sqrt(np.mean(miss**2)) < _HESSIAN_MISS)
        return not self._is_louis

    @property
    def count(self) -> int:  # type: ignore[override]
        return round(self.sums.units.count / self.sums.weight)

    @property
    def weights(self) -> Array | None:  # type: ignore[override]
        if self.sums.weight != 1:
            return np.full(self.count, self.sums.weight)
        return self.sums.units.unit_weights(self.sums.joint.weights)

    def labels(self, by_row: Array) -> Array:
        return self.sums.units.labels(by_row)

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        own, weights = self._likelihood, self.weights
        assert isinstance(own, Quadrature)
        sums = own._sums(x, 1)
        assert sums is not None
        scores = own.sums.scores(x, sums, basis)
        yield scores if weights is None else scores / np.where(weights > 0, weights, 1)[:, None]

    def subsamples(self) -> Sequence[Objective]:
        return self._samples

    @cached_property
    def _samples(self) -> Sequence[Objective]:
        sums = self.sums
        wanted = max(
            _SAMPLE_GROUPS,
            _SAMPLE_GROUPS_PER_PARAMETER * len(sums.visible),
            _SAMPLE_ROWS * sums.count // sums.rows,
        )
        if sums.weight != 1 or 3 * wanted > sums.count:
            return []
        found = [Quadrature(self.base, min(self.points, _SAMPLE_POINTS), sums.sample(wanted))]
        if (larger := sums.count // _LARGER_SAMPLE) > 2 * wanted:
            found.append(Quadrature(self.base, self.points, sums.sample(larger)))
        return found

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return f"adaptive quadrature with {self.points} points", []


def _add_motion(
    block: Block, y: Array, nodes: Nodes, chances: Array, tables: list[Table], slopes: Cotangents
) -> None:
    """The part of the gradient that comes from the motion of m and R.

    With g the gradient in the effects at a node, it is E[g] dm - <S, dH> / 2. Here S = R B R', and
    B is the symmetric matrix with the upper triangle of I + R' E[g z']. One node gives S = R R'.
    """
    root, size = nodes.root, nodes.root.shape[1]
    gradients = np.zeros((size, *chances.shape))
    for own, table in zip(block.terms, tables, strict=True):
        for k, loading in own.loadings.items():
            for slot in np.flatnonzero(loading.any(1)):
                is_unit = (loading[slot] == 1).all()
                gradients[slot] += own.add_up(table[k,] if is_unit else table[k,] * loading[slot])
    gradients *= chances
    upper = np.triu(root.mT @ (nodes.points.T @ gradients).transpose(2, 0, 1) + np.eye(size))
    bend = (root @ (upper + np.triu(upper, 1).mT) @ root.mT).transpose(1, 2, 0)
    total, at_mode = gradients.sum(1), []
    for own, found in zip(block.terms, slopes, strict=True):
        every = sorted({*own.visible, *own.loadings})
        pairs = list(combinations_with_replacement(own.loadings, 2))
        keys = [(*key, c) for key in [*pairs, *((k,) for k in own.loadings)] for c in every]
        table = own.checked_table(own.kernel.nonzero(keys), y, nodes.centre)
        by_row = own.spread(bend)
        for a, b in pairs:
            leverage = np.einsum("in,ijn,jn->n", own.loadings[a], by_row, own.loadings[b])
            for c in every:
                if (third := table.get(tuple(sorted((a, b, c))))) is not None:
                    change = third * leverage / (1 + (a == b))
                    if c in found:
                        found[c] += change
                    if c in own.loadings:
                        total += own.add_up(own.loadings[c] * change)
        at_mode.append(table)
    # The mode moves with the parameters; one solve accounts for that in all of them.
    adjoint = (root @ (root.mT @ total.T[..., None]))[..., 0]
    for own, found, table in zip(block.terms, slopes, at_mode, strict=True):
        for k, move in own.moves(adjoint).items():
            for c in own.visible:
                if (mixed := table.get((min(k, c), max(k, c)))) is not None:
                    found[c] += mixed * move
