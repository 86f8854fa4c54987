"""The independent groups into which integrated effects split the data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pointfit.numerics.cholesky import Factor
from pointfit.numerics.types import Array, summing_matrix
from pointfit.objective.effects import RowEffects
from pointfit.objective.loadings import Partition


class Groups(Partition):
    """The units of a Laplace approximation."""

    def __init__(self, effects: RowEffects) -> None:
        self.effects, joint, pattern = effects, effects.joint, effects.pattern
        parts = {id(part.term): part for part in joint.parts}
        readers = [(parts[id(own.term)], own.loadings) for own in effects.rows]
        super().__init__(joint, len(effects.latent), readers, True, [(pattern.rows, pattern.cols)])

    def scores(self, x: Array, factor: Factor, basis: Array) -> Array:
        effects = self.effects
        total = self.other_scores(effects.others, effects.latent, x, basis)
        slopes = effects.slopes(x, factor.inverse, factor.solve)
        for own, (_, _, cotangents), groups in zip(effects.rows, slopes, self.of_row, strict=True):
            moves = own.term.predictors(basis.T, own.matrices)
            rows: Any = sum(
                cotangent * move for cotangent, move in zip(cotangents, moves, strict=True)
            )
            total += summing_matrix(groups, self.count) @ rows.T
        return total

    def densities(self, x: Array) -> Callable[[Array], Array]:
        """Each group's joint log density as a function of the effects, with all else as in `x`."""
        predictors = self.effects.offsets(x)

        def density(u: Array) -> Array:
            rows = zip(self.effects.rows, predictors(u), self.of_row, strict=True)
            return sum(np.bincount(g, own.table(((),), at)[()], self.count) for own, at, g in rows)  # type: ignore[return-value]

        return density
