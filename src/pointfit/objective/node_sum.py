"""A likelihood that is, for each independent group, a weighted sum over nodes.

The nodes are those of a quadrature rule, or the values of a discrete unknown. With f the joint log
density of a group, and moments taken under the posterior over its nodes, the gradient is E[f'].
The Hessian is E[f''] + Cov[f'], which is Louis's identity.
"""

import copy
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pointfit.algebra.kernel import Table
from pointfit.numerics.types import Array, Derivatives, Matrix, dense, summing_matrix
from pointfit.objective.joint import Joint, Part, restrict
from pointfit.objective.loadings import (
    Partition,
    inner_terms,
    reads,
    reads_directly,
    split_designs,
)
from pointfit.objective.node_blocks import Block, Rows
from pointfit.terms.base import Term, refuse_if_too_dense
from pointfit.terms.composite import row_core
from pointfit.terms.design import Design
from pointfit.terms.threads import in_parallel

_BLOCK_ENTRIES = 2**16  # rows times nodes, so that a block's temporaries stay in the cache
_KEPT_LAYOUTS = 2  # of the rows in blocks, each of which is a copy of the data
_FEWEST_ROWS = 1024  # in a block; with fewer, Python's overhead outweighs the cache


class Nodes(NamedTuple):
    """Node k of group g is `centre[g] + root[g] @ points[k]`, and has `log_weights[k, g]`."""

    centre: Array
    root: Array
    points: Array
    log_weights: Array


type Placer = Callable[[Block, Array], Nodes | None]  # a block's nodes, given the parameters
type Cotangents = list[dict[int, Array]]  # for each term, the slope in each predictor of each row
# Adds what comes from nodes that move with the parameters. It is given the block, the parameters,
# its nodes, their posterior, and the first derivatives there.
type Motion = Callable[[Block, Array, Nodes, Array, list[Table], Cotangents], None]


class Sums(NamedTuple):
    """The log of each group's sum, the posterior over its nodes, and the total's derivatives."""

    values: Array
    chances: Array
    cotangents: list[tuple[Block, Cotangents]]
    gradient: Array
    hessian: Array


class NodeSum:
    """The parts of `joint` that read the `latent` coordinates. `rest` has all the other rows.

    Its own parameters y are those that the rows read: coordinates, then the inner coefficients of
    composite terms. `groups` may be given, as those of a density that has these parts and others.
    """

    def __init__(self, joint: Joint, latent: Array, groups: Partition | None = None) -> None:
        self.joint, self.latent = joint, latent
        self.parts = [part for part in joint.parts if reads(part.term, latent)]
        self._cores = [core for part in self.parts if (core := row_core(part.term))]
        self._split = [split_designs(core, latent) for core in self._cores]
        self._readers = [(p, own[0]) for p, own in zip(self.parts, self._split, strict=True)]
        self.groups = Partition(joint, len(latent), self._readers, by_unit=False)
        if groups is not None:
            own, self.groups = self.groups, copy.copy(groups)
            renamed = np.full(own.count + 1, -1)
            renamed[own.of_effect] = groups.of_effect
            self.groups.of_row = [renamed[rows] for rows in own.of_row]
        self.rows = sum(part.term.count for part in self.parts)
        self._inner: list[Term] = [term for p in self.parts for term in inner_terms(p.term)]
        self._blocks: dict[int, list[Block]] = {}
        self.count, self.weight = self.groups.count, 1.0
        self._group_weights: Array | None = None

    @classmethod
    def of(cls, joint: object, latent: Array) -> "NodeSum | None":
        if not isinstance(joint, Joint):
            return None
        terms = [part.term for part in joint.parts if reads(part.term, latent)]
        return cls(joint, latent) if all(reads_directly(t, latent) for t in terms) else None

    @cached_property
    def units(self) -> Partition:
        """The groups, joined wherever they share a unit of the data."""
        return Partition(self.joint, len(self.latent), self._readers, by_unit=True)

    @cached_property
    def rest(self) -> Joint:
        joint = self.joint
        parts = [part for part in joint.parts if part not in self.parts]
        for part, group in zip(self.parts, self.groups.of_row, strict=True):
            if len(rows := np.flatnonzero(group < 0)):
                units = part.unit_index[rows] if part.is_likelihood else None
                parts.append(Part(part.name, part.term.take(rows), units))
        return Joint(parts, joint.size, joint.count, joint.weights, joint.constant)

    @cached_property
    def _indices(self) -> list[list[Array]]:
        """Where each design's coefficients are, among the coordinates and inner coefficients."""
        size, found, shift = self.joint.size, [], 0
        for core, (_, designs) in zip(self._cores, self._split, strict=True):
            found.append([np.where(d.index < size, d.index, d.index + shift) for d in designs])
            shift += core.size - size
        return found

    @cached_property
    def visible(self) -> Array:
        every = (index for own in self._indices for index in own)
        return np.unique(np.concatenate([np.empty(0, int), *every]))

    @cached_property
    def _terms(self) -> list[Rows]:
        groups, found = self.groups, []
        slots = summing_matrix(groups.slot, groups.largest).T
        for t, (part, core) in enumerate(zip(self.parts, self._cores, strict=True)):
            (loadings, designs), group = self._split[t], groups.of_row[t]
            weights = part.row_weights(self.joint.weights)
            is_kept = (group >= 0) & (group < self.count)
            rows = np.flatnonzero(is_kept if weights is None else is_kept & (weights > 0))
            # NumPy sorts short integers by counting.
            short = group[rows].astype(np.min_scalar_type(self.count))
            rows = rows[np.argsort(short, kind="stable")]
            renumbered = [
                Design(design.predictor, np.searchsorted(self.visible, index), design.matrix[rows])
                for design, index in zip(designs, self._indices[t], strict=True)
            ]
            found.append(
                Rows(
                    core.kernel,
                    [column[rows] if column.ndim else column for column in core.columns],
                    renumbered,
                    {k: dense(loading[rows] @ slots).T.copy() for k, loading in loadings.items()},
                    None if weights is None else weights[rows],
                    group[rows],
                    groups.count,
                )
            )
        return found

    def sample(self, count: int) -> "NodeSum":
        """So many of the groups, weighted to stand for all."""
        some = copy.copy(self)
        some.count, some.weight, some._blocks = count, self.count / count, {}
        return some

    def reweighted(self, by_unit: Array) -> "NodeSum":
        other = copy.copy(self)
        other._terms, other._group_weights = self._terms, by_unit[self.unit_of_group]
        other.rest = self.rest.reweighted(by_unit[self.units.of_unit])
        return other

    def blocks(self, nodes: int) -> list[Block]:
        fewest = min(_FEWEST_ROWS, 16 * _BLOCK_ENTRIES // nodes + 1)
        length = 1 << max(_BLOCK_ENTRIES // nodes, fewest).bit_length()
        if length not in self._blocks:
            count = self.groups.count
            rows = np.cumsum(sum(np.bincount(own.group, minlength=count) for own in self._terms))
            cuts = np.flatnonzero(np.diff(rows[: self.count] // length)) + 1
            ends = [0, *cuts.tolist(), self.count]
            if len(self._blocks) > _KEPT_LAYOUTS:
                self._blocks.clear()
            self._blocks[length] = [Block(self._terms, *pair) for pair in pairwise(ends)]
        return self._blocks[length]

    def parameters(self, x: Array) -> Array:
        return np.concatenate([x, *(term.rows(x) for term in self._inner)])[self.visible]

    def evaluate(
        self, x: Array, place: Placer, nodes: int, order: int, motion: Motion | None = None
    ) -> Sums | None:
        """None if the `nodes` of some group cannot be placed."""
        y = self.parameters(x)
        if order == 2:
            refuse_if_too_dense(len(y))

        def work(block: Block) -> Sums | None:
            if (own := place(block, y)) is None:
                return None
            weights = None if self._group_weights is None else self._group_weights[block.groups]
            found = _sum(block, y, own, weights, order, motion, False)
            is_clean = np.isfinite(found.values.sum() + found.gradient.sum() + found.hessian.sum())
            return found if is_clean else _sum(block, y, own, weights, order, motion, True)

        values, chances, cotangents = [], [], []
        gradient, hessian = np.zeros(len(y)), np.zeros((len(y) * (order == 2),) * 2)
        for found in in_parallel(work, self.blocks(nodes)):
            if found is None:
                return None
            values.append(found.values)
            chances.append(found.chances)
            cotangents += found.cotangents
            gradient += self.weight * found.gradient
            hessian += self.weight * found.hessian
        return Sums(np.concatenate(values), np.hstack(chances), cotangents, gradient, hessian)

    def _tangent(self, x: Array) -> Matrix:
        """The slopes of y in the coordinates."""
        inner = (sparse.csr_array(term.jacobian(x)) for term in self._inner)
        return sparse.vstack([sparse.eye_array(len(x), format="csr"), *inner], "csr")[self.visible]

    def derivatives(
        self, x: Array, sums: Sums, order: int, free: Array, basis: Array | None
    ) -> Derivatives:
        """Those of the whole likelihood, with the `rest`."""
        found = self.rest.evaluate(x, order, free) if self.rest.parts else None
        counted = sums.values if self._group_weights is None else sums.values * self._group_weights
        value = self.weight * counted.sum()
        value += self.rest.constant if found is None else found.value
        if not np.isfinite(value):
            return Derivatives(-np.inf)
        if not order:
            return Derivatives(value)
        tangent = self._tangent(x)[:, free]
        gradient = sums.gradient @ tangent + (0 if found is None else found.gradient)
        if order == 1:
            return Derivatives(value, gradient if basis is None else gradient @ basis)
        hessian = tangent.T @ (sums.hessian @ tangent)
        hessian += 0 if found is None else dense(found.hessian)
        ends = np.cumsum([len(x), *(term.count for term in self._inner)])
        slopes = np.bincount(self.visible, sums.gradient, ends[-1])
        for term, cotangent in zip(self._inner, np.split(slopes, ends)[1:], strict=False):
            hessian += dense(restrict(term.evaluate(x, 2, cotangent), free).hessian)
        if basis is None:
            return Derivatives(value, gradient, hessian)
        return Derivatives(value, gradient @ basis, basis.T @ hessian @ basis)

    @cached_property
    def unit_of_group(self) -> Array:
        found = np.empty(self.groups.count, int)
        found[self.groups.of_effect] = self.units.of_effect
        return found

    def group_scores(self, x: Array, sums: Sums, basis: Array) -> Array:
        """The gradient of each group's sum along `basis`."""
        steps, total = self._tangent(x) @ basis, np.zeros((self.count, basis.shape[1]))
        for block, cotangents in sums.cotangents:
            for own, slopes in zip(block.terms, cotangents, strict=True):
                for design in own.designs:
                    moves = design.matrix @ steps[design.index]
                    total[block.groups] += own.add_up(moves.T * slopes[design.predictor]).T
        return total

    def scores(self, x: Array, sums: Sums, basis: Array) -> Array:
        """The weighted gradient of each of the `units` along `basis`."""
        total, units = self.group_scores(x, sums, basis), self.units
        others = list(zip(self.rest.parts, self.rest.row_weights, strict=True))
        return summing_matrix(
            self.unit_of_group[: self.count], units.count
        ) @ total + units.other_scores(others, self.latent, x, basis)


def _sum(
    block: Block,
    y: Array,
    nodes: Nodes,
    weights: Array | None,
    order: int,
    motion: Motion | None,
    is_careful: bool,
) -> Sums:
    """`is_careful` keeps a node of no weight from spreading its infinite derivatives."""
    heights, tables = np.array(nodes.log_weights), []
    for own in block.terms:
        sloped = sorted({*own.visible, *(own.loadings if motion else ())}) if order else []
        keys = ((), *((k,) for k in sloped), *(own.pairs if order == 2 else ()))
        at = own.at_nodes(y, nodes.centre, nodes.root, nodes.points)
        tables.append(own.table(keys, at, is_careful))
        heights += own.add_up(tables[-1].pop(()))
    if is_careful:
        heights[np.isnan(heights)] = -np.inf
    top = heights.max(0)
    chances = np.exp(heights - np.where(np.isfinite(top), top, 0))
    total = chances.sum(0)
    chances /= total
    gradient, hessian = np.zeros(len(y)), np.zeros((len(y) * (order == 2),) * 2)
    if not order:
        return Sums(top + np.log(total), chances, [], gradient, hessian)
    cotangents: Cotangents = []
    for own, table in zip(block.terms, tables, strict=True):
        by_row = own.spread(chances if weights is None else chances * weights)
        if is_careful:
            table.update({key: np.where(by_row > 0, rows, 0) for key, rows in table.items()})
        cotangents.append({k: np.einsum("kn,kn->n", table[k,], by_row) for k in own.visible})
        if order == 2:
            expected = {key: np.einsum("kn,kn->n", table[key], by_row) for key in own.pairs}
            own.add_curvature(expected, hessian)
    if order == 2:
        block.scores.add_covariance(tables, chances, weights, hessian)
    if motion:
        motion(block, y, nodes, chances, tables, cotangents)
    for own, slopes in zip(block.terms, cotangents, strict=True):
        own.pull_back(slopes, gradient)
    return Sums(top + np.log(total), chances, [(block, cotangents)], gradient, hessian)
