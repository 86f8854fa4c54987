"""A finite mixture, differentiated through its responsibilities by Louis's identity.

Row i is logsumexp_k(s_k + f_ik). Given the responsibilities r, its gradient is that of the
complete-data term sum_k r_ik (s_k + f_ik). Its Hessian is that term's, plus the covariance of the
components' scores under r.

Components that are linear in m sufficient statistics are fixed by their values at m of the rows,
the nodes. Only those are then evaluated and differentiated, and the rest is matrix products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.terms.base import Block, Term, add_up, assemble, widened
from pointfit.terms.design import weighted_product
from pointfit.terms.threads import in_parallel

# Interpolation errs by the last digit of the largest value at a node. Beyond this many nats, as
# for a very narrow component, each row is computed by itself.
_LARGEST_AT_A_NODE = 4096.0
_BLOCK_ENTRIES, _SHORTEST_BLOCK, _LONGEST_BLOCK = 2**18, 2048, 16384


@dataclass(frozen=True)
class Nodes:
    """The rows of component k are `components[k].rows(x) @ matrix`."""

    components: Sequence[Term]
    matrix: Array


class _Point(NamedTuple):
    """`at_nodes` is None for a component whose rows are computed one by one."""

    x: Array
    shares: Array
    at_nodes: list[Array | None]


class _Sums(NamedTuple):
    """What a block of rows adds to the derivatives."""

    value: Array
    totals: Array | None = None  # of each component's responsibilities
    complete: Sequence[Derivatives | Array] = ()  # each one's derivatives, or its nodes' weights
    spread: Array | None = None


class Mixture(Term):
    """`shares` has a row s_k for each of the `components`, which have the rows f_k."""

    def __init__(self, shares: Term, components: Sequence[Term], nodes: Nodes | None) -> None:
        self.shares, self.components, self.nodes = shares, components, nodes
        self.count, self.size = components[0].count, shares.size
        self._terms = [shares, *components]
        self.depends = np.unique(np.concatenate([term.depends for term in self._terms]))
        self.is_stateless = all(term.is_stateless for term in self._terms)
        self.takes_cheaply = all(term.takes_cheaply for term in components)
        breadth = sum(len(term.depends) + 1 for term in components)
        own = sum(term.work for term in (nodes.components if nodes else components))
        self.work = own + self.count * (breadth**2 + 100 * len(components))
        length = int(np.clip(_BLOCK_ENTRIES // breadth, _SHORTEST_BLOCK, _LONGEST_BLOCK))
        self._blocks = [slice(at, at + length) for at in range(0, max(self.count, 1), length)]

    @property
    def precision(self) -> float:
        return max(term.precision for term in (self.shares, *self._smallest))

    @property
    def _smallest(self) -> Sequence[Term]:
        return self.nodes.components if self.nodes else self.components

    def check_derivatives(self, x: Array) -> bool:
        return sum(term.check_derivatives(x) for term in self._terms) > 0

    def take(self, rows: Array | slice) -> "Mixture":
        nodes = self.nodes and Nodes(self.nodes.components, self.nodes.matrix[:, rows])
        return Mixture(self.shares, [term.take(rows) for term in self.components], nodes)

    def _point(self, x: Array) -> _Point:
        at_nodes: list[Array | None] = [None] * len(self.components)
        for k, term in enumerate(self.nodes.components if self.nodes else ()):
            if np.abs(values := term.rows(x)).max() < _LARGEST_AT_A_NODE:
                at_nodes[k] = values
        return _Point(x, self.shares.rows(x), at_nodes)

    def _each_block[T](self, work: Callable[[slice], T]) -> list[T]:
        return list((in_parallel if self.is_stateless else map)(work, self._blocks))

    def _expect(self, point: _Point, rows: slice) -> tuple[Array, Array, list[Term | Array]]:
        """A block's values and responsibilities, and each component's term or interpolation."""
        sources: list[Term | Array] = []
        joint = np.empty((len(self.components), len(range(self.count)[rows])))
        for own, term, values in zip(joint, self.components, point.at_nodes, strict=True):
            if values is None or self.nodes is None:
                sources.append(term := term.take(rows))
                own[:] = term.rows(point.x)
            else:
                sources.append(matrix := self.nodes.matrix[:, rows])
                np.matmul(values, matrix, out=own)
        joint += point.shares[:, None]
        top = np.nan_to_num(joint.max(0))
        joint -= top
        sums = np.exp(joint, out=joint).sum(0)
        joint /= sums
        return top + np.log(sums), joint, sources

    def rows(self, x: Array) -> Array:
        if x.ndim > 1:
            return np.apply_along_axis(self.rows, -1, x)
        point = self._point(x)
        return np.concatenate(self._each_block(lambda rows: self._expect(point, rows)[0]))

    def complete_data(
        self, x: Array, weights: Array | None, is_hard: bool = False
    ) -> list[tuple[Term, Array]]:
        """Small terms with their weights, which add up to the EM algorithm's Q function at `x`.

        If `is_hard`, each row goes wholly to its likeliest component.
        """
        assert self.nodes is not None
        point, matrix = self._point(x), self.nodes.matrix

        def block(rows: slice) -> Array:
            chances = np.nan_to_num(self._expect(point, rows)[1])
            if is_hard:
                chances = 1.0 * (chances.argmax(0) == np.arange(len(chances))[:, None])
            return (chances if weights is None else chances * weights[rows]) @ matrix[:, rows].T

        loads = np.sum(self._each_block(block), 0)
        return [(self.shares, loads.sum(1)), *zip(self.nodes.components, loads, strict=True)]

    def _features(self, x: Array, sources: list[Term | Array]) -> list[Array]:
        """Each component's scores are `features.T @ tangent`."""

        def scores(term: Term, whole: Term) -> Array:
            slopes = np.nan_to_num(dense(term.jacobian(x)[:, whole.depends]), posinf=0, neginf=0)
            return np.vstack([np.ones(term.count), slopes.T])

        pairs = zip(sources, self.components, strict=True)
        return [scores(own, whole) if isinstance(own, Term) else own for own, whole in pairs]

    def _tangent(self, point: _Point) -> Array:
        """Those of all the components, one above another, with a column for each of `depends`."""
        parts = []
        for k, share in enumerate(dense(self.shares.jacobian(point.x)[:, self.depends])):
            if point.at_nodes[k] is None:
                parts += [share[None], self.components[k].depends[:, None] == self.depends]
            else:  # a constant is interpolated too, so the share goes into each node
                parts.append(share + dense(self._smallest[k].jacobian(point.x)[:, self.depends]))
        return np.vstack(parts)

    def jacobian(self, x: Array) -> Matrix:
        point = self._point(x)
        tangent = self._tangent(point)

        def block(rows: slice) -> Array:
            _, chances, sources = self._expect(point, rows)
            return _stacked(self._features(x, sources), chances).T @ tangent

        return widened(np.vstack(self._each_block(block)), self.depends, self.size)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        point = self._point(x)

        def block(rows: slice) -> _Sums:
            values, chances, sources = self._expect(point, rows)
            own = np.ones(len(values)) if weights is None else weights[rows]
            if weights is not None and not np.isfinite(values).all():
                values[own == 0], chances[:, own == 0] = 0, 0
            if not order:
                return _Sums(own @ values)
            loads = chances * own
            complete = [
                part.evaluate(x, order, load, basis) if isinstance(part, Term) else part @ load
                for part, load in zip(sources, loads, strict=True)
            ]
            spread = _covariance(self._features(x, sources), chances, own) if order == 2 else None
            return _Sums(own @ values, loads.sum(1), complete, spread)

        values, totals, complete, spreads = zip(*self._each_block(block), strict=True)
        if not order:
            return Derivatives(sum(values))
        parts = [self.shares.evaluate(x, order, np.sum(totals, 0), basis)]
        for k, own in enumerate(zip(*complete, strict=True)):
            if point.at_nodes[k] is None:
                parts += own
            else:
                parts.append(self._smallest[k].evaluate(x, order, np.sum(own, 0), basis))
        found = add_up(parts)._replace(value=sum(values))
        if order == 1:
            return found
        tangent = self._tangent(point)
        tangent = tangent if basis is None else tangent @ basis[self.depends]
        missing = tangent.T @ sum(spreads) @ tangent
        if basis is None:
            missing = assemble([Block(self.depends, self.depends, missing, False)], self.size)
        return found._replace(hessian=found.hessian + missing)


def _stacked(features: list[Array], chances: Array) -> Array:
    ends = np.cumsum([len(own) for own in features])
    stack = np.empty((ends[-1], chances.shape[1]))
    for own, chance, end in zip(features, chances, ends, strict=True):
        np.multiply(own, chance, out=stack[end - len(own) : end])
    return stack


def _covariance(features: list[Array], chances: Array, weights: Array) -> Array:
    """The weighted sum over rows of the features' covariance under the responsibilities."""
    stack = _stacked(features, chances).T
    total = weighted_product(stack, -weights, stack)
    at = 0
    for own, chance in zip(features, chances, strict=True):
        block, by_row = slice(at, at := at + len(own)), own.T
        total[block, block] = -weighted_product(by_row, weights * chance * (chance - 1), by_row)
    return total
