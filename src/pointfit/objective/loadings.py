"""How the rows of a term read the latent coordinates, and the groups that this makes."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pointfit.errors import ModelError
from pointfit.numerics.types import Array, Matrix, summing_matrix
from pointfit.objective.joint import Joint, Part
from pointfit.terms.base import Term, widened
from pointfit.terms.composite import Composite, row_core
from pointfit.terms.design import Design
from pointfit.terms.rowwise import RowTerm


def inner_terms(term: Term) -> Sequence[Term]:
    return term.inner if isinstance(term, Composite) else ()


def core_point(term: Term, x: Array) -> Array:
    """The vector that the row-wise part of a term reads."""
    return term.extended(x) if isinstance(term, Composite) else x


def reads(term: Term, latent: Array) -> bool:
    return bool(np.isin(term.depends, latent).any())


def reads_directly(term: Term, latent: Array) -> bool:
    """Whether the latent coordinates enter the rows through linear predictors alone."""
    return row_core(term) is not None and not any(reads(own, latent) for own in inner_terms(term))


def split_designs(core: RowTerm, latent: Array) -> tuple[dict[int, Matrix], list[Design]]:
    """The sparse map from the latent coordinates to each predictor, and the designs of the rest."""
    place = np.full(core.size, -1)
    place[latent] = np.arange(len(latent))
    blocks = [(k, np.array([j]), np.ones((core.count, 1))) for k, j in core.scalars.items()]
    matrices = core.matrices(slice(0, core.count))
    blocks += [(d.predictor, d.index, m) for d, m in zip(core.designs, matrices, strict=True)]
    loadings: dict[int, Matrix] = {}
    designs = []
    for k, index, matrix in blocks:
        own = place[index] >= 0
        if own.any():
            part = sparse.csr_array(matrix if own.all() else matrix[:, own])
            part = widened(part, place[index[own]], len(latent))
            if not part.data.all():  # a row that multiplies an effect by 0 does not read it
                part = part.copy()
                part.eliminate_zeros()
            loadings[k] = loadings[k] + part if k in loadings else part
        if not own.all():
            designs.append(Design(k, index[~own], matrix[:, ~own] if own.any() else matrix))
    return dict(sorted(loadings.items())), designs


class Partition:
    """Two effects are in one group if a row reads both, or if they are a pair among the `links`.

    `readers` has each part that reads effects, with its loadings. With `by_unit`, the rows of one
    unit stay together, and a unit with no effect is a group alone. Without, `of_row` is -1 for a
    row that reads no effect. `slot` numbers the effects within each group.
    """

    def __init__(
        self,
        joint: Joint,
        size: int,
        readers: Sequence[tuple[Part, dict[int, Matrix]]],
        by_unit: bool,
        links: Sequence[tuple[Array, Array]] = (),
    ) -> None:
        edges, anchors = [(np.empty(0, int), np.empty(0, int)), *links], []
        for part, loadings in readers:
            anchor = np.full(part.term.count, -1)
            entries = [
                (np.repeat(np.arange(m.shape[0]), np.diff(m.indptr)), m.indices)
                for m in loadings.values()
            ]
            for rows, columns in entries:
                anchor[rows] = columns
            if by_unit and part.is_likelihood:
                anchor = size + part.unit_index
            edges += [(anchor[rows], columns) for rows, columns in entries]
            anchors.append(anchor)
        i, j = map(np.concatenate, zip(*edges, strict=True))
        i, j, nodes = i[i != j], j[i != j], size + joint.count * by_unit
        graph = sparse.coo_array((np.ones(len(i), bool), (i, j)), shape=(nodes, nodes))
        self.count, labels = connected_components(graph, directed=False)
        if not by_unit:  # so that the first groups are a random sample
            labels = np.random.default_rng(0).permutation(self.count)[labels]
        self.of_effect, self.of_unit = labels[:size], labels[size:]
        self.of_row = [np.where(a < 0, 0 if by_unit else -1, labels[a]) for a in anchors]
        self.sizes = np.bincount(self.of_effect, minlength=self.count)
        self.largest = int(self.sizes.max())
        self.slot = np.empty(size, int)
        firsts = np.repeat(np.cumsum(self.sizes) - self.sizes, self.sizes)
        self.slot[np.argsort(self.of_effect, kind="stable")] = np.arange(size) - firsts

    def by_slot(self, values: Array, padding: float = 0.0) -> Array:
        """Values by effect, as an array by group and slot."""
        found = np.full((self.count, self.largest, *values.shape[1:]), padding)
        found[self.of_effect, self.slot] = values
        return found

    def labels(self, by_row: Array) -> Array:
        found = np.zeros(self.count, by_row.dtype)
        found[self.of_unit] = by_row
        if (found[self.of_unit] != by_row).any():
            raise ModelError(
                "`cluster` separates rows that share an integrated effect. Each cluster must hold "
                "whole groups, which crossed effects and REML do not leave."
            )
        return found

    def other_scores(
        self, others: Sequence[tuple[Part, Array | None]], latent: Array, x: Array, basis: Array
    ) -> Array:
        """Each group's share of the gradient of weighted parts that read no effect."""
        total = np.zeros((self.count, basis.shape[1]))
        for part, weights in others:
            if part.is_likelihood:
                scores = part.term.jacobian(x) @ basis
                adding = summing_matrix(self.of_unit[part.unit_index], self.count)
                total += adding @ (scores if weights is None else scores * weights[:, None])
            if (shares := part.term.effect_scores(x, basis)) is not None:
                groups = self.of_effect[np.searchsorted(latent, shares[0])]
                total += summing_matrix(groups, self.count) @ shares[1]
        return total

    def unit_weights(self, by_row: Array | None) -> Array | None:
        """A weighted row with no effect stands for several units; one with an effect does not."""
        if by_row is None:
            return None
        weights = np.ones(self.count)
        weights[self.of_unit] = by_row
        weights[self.of_effect] = 1
        return weights if (weights != 1).any() else None
