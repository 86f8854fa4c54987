"""The data sets of a bootstrap, each with its own random stream, and their refits in order."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np

from pointfit.errors import ModelError
from pointfit.estimation.solution import Solution
from pointfit.inference.refits import Refits, can_batch, refit_each, refit_weighted
from pointfit.inference.sandwich import cluster_codes, require_units
from pointfit.numerics.types import Array

_LARGEST_BATCH = 128


class Cases:
    """Rows or clusters drawn with replacement, as new weights for the fit's own objective."""

    def __init__(self, solution: Solution, cluster: Any) -> None:
        self.solution, objective = solution, solution.face.objective
        self.groups: Array | None = None
        if (own := objective.resampler(cluster)) is not None:
            (self._draw, cases), self._batch = own, _LARGEST_BATCH
        else:
            self._draw, cases = self._weights, self._count(cluster)
            self._batch = int(np.clip(2**16 // objective.units, 1, _LARGEST_BATCH))
        what = "rows" if cluster is None else "clusters"
        require_units(solution, cases, len(solution.smooth.free), what)

    def _count(self, cluster: Any) -> float:
        objective = self.solution.face.objective
        weights = np.ones(objective.units) if objective.weights is None else objective.weights
        objective.reweighted(weights)  # an objective that cannot be resampled says so here
        if cluster is None:
            if (weights % 1).any():
                raise ModelError("Resampling cases needs weights that are whole numbers of rows.")
            return weights.sum()
        self.groups, *more = cluster_codes(self.solution, cluster)
        if more:
            raise ModelError("The bootstrap takes one way of clustering; pf.covariance takes two.")
        self._present = np.unique(self.groups[weights > 0])
        return len(self._present)

    def _weights(self, count: int, rng: np.random.Generator) -> Array:
        objective = self.solution.face.objective
        weights = objective.weights
        if self.groups is not None:
            times = np.zeros((count, self.groups.max() + 1))
            times[:, self._present] = _times_drawn(count, len(self._present), rng)
            return times[:, self.groups] * (1.0 if weights is None else weights)
        if weights is None:
            return _times_drawn(count, objective.units, rng)
        return rng.multinomial(int(weights.sum()), weights / weights.sum(), count).astype(float)

    def refits(self, draws: int, rng: np.random.Generator) -> Iterator[Refits]:
        batch = self._batch if can_batch(self.solution) else 1
        sizes = np.diff([*range(0, draws, batch), draws])
        return self.solution.face.objective.each(
            lambda job: refit_weighted(self.solution, self._draw(*job)),
            list(zip(sizes, rng.spawn(len(sizes)), strict=True)),
        )


def _times_drawn(count: int, size: int, rng: np.random.Generator) -> Array:
    picks = rng.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
    return np.bincount(picks.ravel(), minlength=count * size).reshape(count, size).astype(float)


def simulated(solution: Solution, draws: int, rng: np.random.Generator) -> Iterator[Refits]:
    """Graphs are not safe to read from threads, so a few data sets are made ahead of each round."""
    problem, objective = solution.problem, solution.face.objective
    problem.require_in_memory("A parametric bootstrap")
    # Threads repay their cost only when a refit spends its time inside NumPy.
    run = objective.each if objective.costly else map
    for streams in batched(rng.spawn(draws), 8):
        problems = [problem.with_responses(problem.simulate(solution.x, own)) for own in streams]
        yield from run(lambda other: refit_each(solution, [other.objective]), problems)
