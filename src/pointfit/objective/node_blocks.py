"""The rows of some groups, evaluated at every node of their group's latent variables.

Arrays have the nodes on their first axis, and rows or groups on their last.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from pointfit.algebra.kernel import Kernel, Key, Table
from pointfit.numerics.types import Array, Matrix, dense
from pointfit.terms.design import Design, weighted_product

_DENSE_SCORES = 0.1  # share of (group, parameter) pairs in use, above which BLAS is the faster


class Rows:
    """One term's rows, sorted by `group`, which counts from 0 up to `count`.

    Predictor k is the sum of its `designs` in the parameters, plus `loadings[k][j]` times the
    latent variable in slot j of the row's group.
    """

    def __init__(
        self,
        kernel: Kernel,
        columns: Sequence[Array],
        designs: Sequence[Design],
        loadings: dict[int, Array],
        weights: Array | None,
        group: Array,
        count: int,
    ) -> None:
        self.kernel, self.columns, self.designs = kernel, columns, designs
        self.loadings, self.weights, self.group, self.count = loadings, weights, group, count
        self.visible = sorted({design.predictor for design in designs})
        self._lengths = np.bincount(group, minlength=count)
        self._present = np.flatnonzero(self._lengths)
        self._starts = (np.cumsum(self._lengths) - self._lengths)[self._present]

    def between(self, first: int, last: int) -> "Rows":
        """The rows of these groups."""
        rows = slice(*np.searchsorted(self.group, [first, last]))
        return Rows(
            self.kernel,
            [column[rows] if column.ndim else column for column in self.columns],
            [design.take(rows) for design in self.designs],
            {k: loading[:, rows] for k, loading in self.loadings.items()},
            None if self.weights is None else self.weights[rows],
            self.group[rows] - first,
            last - first,
        )

    def spread(self, by_group: Array) -> Array:
        return np.repeat(by_group, self._lengths, axis=-1)

    def add_up(self, by_row: Array) -> Array:
        if len(self._present) == self.count:
            return np.add.reduceat(by_row, self._starts, axis=-1)
        found = np.zeros((*by_row.shape[:-1], self.count))
        found[..., self._present] = np.add.reduceat(by_row, self._starts, axis=-1)
        return found

    @cached_property
    def pairs(self) -> tuple[Key, ...]:
        return self.kernel.nonzero(combinations_with_replacement(self.visible, 2))

    def predictors(self, y: Array, centre: Array) -> list[Array]:
        """At the parameters `y`, with each group's latent variables at its row of `centre`."""
        found = [np.zeros(len(self.group))] * self.kernel.width
        for design in self.designs:
            found[design.predictor] = found[design.predictor] + design.matrix @ y[design.index]
        for k, move in self.moves(centre).items():
            found[k] = found[k] + move
        return found

    def moves(self, steps: Array) -> dict[int, Array]:
        """How the predictors change with a step for each group and slot."""
        by_row = self.spread(steps.T)
        return {k: (loading * by_row).sum(0) for k, loading in self.loadings.items()}

    def at_nodes(self, y: Array, centre: Array, root: Array, points: Array) -> list[Array]:
        """The predictors where each group's latent variables are `centre + root @ point`."""
        found, roots = self.predictors(y, centre), self.spread(root.transpose(1, 2, 0))
        design = np.column_stack([np.ones(len(points)), points])
        for k, loading in self.loadings.items():
            found[k] = design @ np.vstack([found[k], np.einsum("in,ijn->jn", loading, roots)])
        return found

    def table(self, keys: tuple[Key, ...], predictors: list[Array], is_careful: bool) -> Table:
        """With `is_careful`, zero times anything is zero, which is slower."""
        outputs = self.kernel.program(keys, is_careful)(predictors, self.columns)
        shape = predictors[next(iter(self.loadings))].shape
        if self.weights is not None:
            outputs = tuple(output * self.weights for output in outputs)
        return {
            key: own if np.shape(own) == shape else np.broadcast_to(own, shape)
            for key, own in zip(keys, outputs, strict=True)
        }

    def checked_table(self, keys: tuple[Key, ...], y: Array, centre: Array) -> Table:
        """At one node, and with care only if that is needed."""
        at = self.predictors(y, centre)
        table = self.table(keys, at, False)
        is_clean = not np.isnan(sum(rows.sum() for rows in table.values()))
        return table if is_clean else self.table(keys, at, True)

    @cached_property
    def _transposed(self) -> list[Matrix]:
        return [design.matrix.T for design in self.designs]

    def pull_back(self, cotangents: dict[int, Array], total: Array) -> None:
        """Add the gradient in the parameters, given that in each row's predictors."""
        for design, transposed in zip(self.designs, self._transposed, strict=True):
            total[design.index] += transposed @ cotangents[design.predictor]

    def add_curvature(self, expected: Table, total: Array) -> None:
        for a, first in enumerate(self.designs):
            for second in self.designs[a:]:
                key = tuple(sorted((first.predictor, second.predictor)))
                if key in expected:
                    block = dense(weighted_product(first.matrix, expected[key], second.matrix))
                    total[np.ix_(first.index, second.index)] += block
                    if second is not first:
                        total[np.ix_(second.index, first.index)] += block.T


class ScoreMap:
    """Adds up derivatives by row to each group's score, in the parameters that the group reads."""

    def __init__(self, terms: Sequence[Rows], count: int) -> None:
        entries = {}
        for t, own in enumerate(terms):
            for number, design in enumerate(own.designs):
                part = sparse.coo_array(design.matrix)
                keys = design.index[part.col].astype(np.int64) * count + own.group[part.row]
                entries[t, number] = keys, part.row, part.data
        used = np.concatenate([np.empty(0, int), *(keys for keys, _, _ in entries.values())])
        self.columns = np.flatnonzero(np.bincount(used // count))
        self.is_dense = len(used) >= _DENSE_SCORES * count * len(self.columns)
        every = (self.columns[:, None] * count + np.arange(count)) if self.is_dense else None
        pairs = np.unique(used) if every is None else every.ravel()
        self.group, self.count = pairs % count, count
        self._starts = np.append(np.searchsorted(pairs, self.columns * count), len(pairs))
        self._maps: list[tuple[int, int, Matrix]] = []
        for (t, number), (keys, rows, values) in entries.items():
            shape = (len(pairs), len(terms[t].group))
            adding = sparse.csr_array((values, (np.searchsorted(pairs, keys), rows)), shape)
            self._maps.append((t, terms[t].designs[number].predictor, adding))

    def add_covariance(
        self, tables: Sequence[Table], chances: Array, counts: Array | None, total: Array
    ) -> None:
        """Add each group's posterior covariance of the score, so many times."""
        if not self._maps:
            return
        parts = (adding @ tables[t][k,].T for t, k, adding in self._maps)
        scores = next(parts)
        for part in parts:
            scores += part
        nodes, weights = len(chances), np.ascontiguousarray(chances.T)
        roots = np.sqrt(weights if counts is None else weights * counts[:, None])
        if self.is_dense:
            scores = scores.reshape(-1, self.count, nodes)
            scores -= np.einsum("pgk,gk->pg", scores, weights)[..., None]
            scores *= roots
            flat = scores.reshape(len(scores), -1)
        else:
            weights, roots = weights[self.group], roots[self.group]
            scores = (scores - (scores * weights).sum(1, keepdims=True)) * roots
            places = (self.group[:, None] * nodes + np.arange(nodes)).ravel()
            shape = (len(self.columns), self.count * nodes)
            flat = sparse.csr_array((scores.ravel(), places, self._starts * nodes), shape)
        total[np.ix_(self.columns, self.columns)] += dense(flat @ flat.T)


class Block:
    """Consecutive groups, with their rows of each term."""

    def __init__(self, terms: Sequence[Rows], first: int, last: int) -> None:
        self.groups = slice(first, last)
        self.terms = [own for rows in terms if len((own := rows.between(first, last)).group)]

    @cached_property
    def scores(self) -> ScoreMap:
        return ScoreMap(self.terms, self.groups.stop - self.groups.start)
