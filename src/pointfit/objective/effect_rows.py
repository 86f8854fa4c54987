"""The rows of one term, as a function of the effects that enter its linear predictors."""

from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from pointfit.algebra.kernel import Key, Table
from pointfit.numerics.pairs import Pairs, pair_count
from pointfit.numerics.types import Array
from pointfit.objective.loadings import split_designs
from pointfit.terms.design import weighted_product
from pointfit.terms.rowwise import RowTerm


def joined(*keys: Key) -> Key:
    return tuple(sorted(sum(keys, ())))


def weighted_sum(table: Table, key: Key, factors: dict[Key, Any]) -> Any:
    """Each factor times the derivative in both its own key and `key`, added up; or 0."""
    found = (table[k] * own for more, own in factors.items() if (k := joined(key, more)) in table)
    total = next(found, 0.0)
    for product in found:
        total += product
    return total


class EffectRows:
    """`loadings[k]` is the sparse map from the effects to predictor k, if that has any.

    `designs` have the other parameters. `pairs` are the curvatures in the effects that are not 0.
    """

    def __init__(self, term: RowTerm, weights: Array | None, latent: Array) -> None:
        self.term, self.weights = term, weights
        self.matrices = term.matrices(slice(0, term.count))
        self.loadings, self.designs = split_designs(term, latent)
        self.transposed = {predictor: loading.T for predictor, loading in self.loadings.items()}
        every, nonzero = [(c,) for c in range(term.width)], term.kernel.nonzero
        self.pairs = nonzero(combinations_with_replacement(self.loadings, 2))
        self.inner_keys = ((), *((k,) for k in self.loadings), *self.pairs)
        self.mixed = nonzero(joined((k,), c) for k in self.loadings for c in every)
        self.third = nonzero(joined(pair, c) for pair in self.pairs for c in every)
        self.outer_keys = (*every, *self.mixed, *self.third)
        self.maps: list[Pairs] = []

    @property
    def pair_count(self) -> float:
        return sum(pair_count(self.loadings[a], self.loadings[b]) for a, b in self.pairs)

    def entries(self) -> list[Pairs]:
        """For each pair of predictors, what a row's curvature adds to the upper triangle."""
        return [Pairs(self.loadings[a], self.loadings[b]) for a, b in self.pairs]

    def table(self, keys: tuple[Key, ...], predictors: list[Any]) -> Table:
        return dict(zip(keys, self.term.table(keys, predictors, self.weights), strict=True))

    def moves(self, directions: Array) -> list[Table]:
        """How the predictors change along each column, with the effects held."""
        found: list[Table] = [{} for _ in directions.T]
        for design in self.designs:
            if not (steps := directions[design.index]).any():
                continue
            key, used, matrix = (design.predictor,), np.flatnonzero(steps.any(0)), design.matrix
            steps = steps[:, used].T
            products = (matrix @ step for step in steps) if design.is_sparse else steps @ matrix.T
            for i, product in zip(used, products, strict=True):
                found[i][key] = found[i][key] + product if key in found[i] else product
        return found

    def cross(self, table: Table, directions: Array) -> Any:
        """How the gradient in the effects changes along each column; or 0."""
        return sum(
            weighted_product(loading, table[key], design.matrix) @ directions[design.index]
            for design in self.designs
            for k, loading in self.loadings.items()
            if (key := joined((k,), (design.predictor,))) in table
        )
