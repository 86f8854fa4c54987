"""The data sets of a bootstrap, each with its own random stream, and their refits in order."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd

from pointfit.data.resampling import Sampler, plan_resampling, stand_ins
from pointfit.diagnose.sandwich import require_units, unit_labels
from pointfit.diagnose.solution import Solution
from pointfit.inference.refits import Refits, can_batch, refit_each, refit_weighted
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective, Piece
from pointfit.terms.threads import in_parallel

_MADE_AHEAD = 8  # simulated data sets that are held at once
_LARGEST_BATCH = 128  # data sets that are refitted together
_BATCH_WEIGHTS = 2**16  # their weights in all, so that a batch in memory stays in the cache

type Job = tuple[int, np.random.Generator]  # how many data sets to make, and from which stream


class Scheme(ABC):
    """A way to make new data sets. The solution and `settings` are enough to make it again."""

    groups: Array | None = None  # the cluster of each unit
    is_stateless = False  # whether jobs may run on several threads at once
    _batch = 1

    def __init__(self, solution: Solution, *settings: object) -> None:
        self.solution, self.settings = solution, settings

    def jobs(self, draws: int, rng: np.random.Generator) -> list[Job]:
        sizes = np.diff([*range(0, draws, self._batch), draws])
        return list(zip(sizes, rng.spawn(len(sizes)), strict=True))

    @abstractmethod
    def run(self, job: Job) -> Refits: ...

    @abstractmethod
    def run_all(self, jobs: Sequence[Job]) -> Iterator[Refits]:
        """In order, on this machine's cores."""


class Cases(Scheme):
    """Rows or clusters drawn with replacement, as new weights for the fit's own objective."""

    _draw: Sampler

    def __init__(self, solution: Solution, cluster: object) -> None:
        super().__init__(solution, cluster)
        traits, units = solution.restricted.objective.traits, solution.restricted.objective.units
        labels = unit_labels(solution, cluster)
        plan = plan_resampling(units, labels)
        require_units(plan.cases, len(solution.smooth.free), "clusters" if labels else "rows")
        self.is_stateless = traits.is_stateless
        if solution.problem.is_partitioned:
            self._draw, batch = partial(stand_ins, plan, labels), _LARGEST_BATCH
        else:
            whole = Piece(units, list(map(np.asarray, labels)))
            self.groups = pd.factorize(whole.labels[0])[0] if labels else None
            self._draw, batch = plan.sampler(whole), _BATCH_WEIGHTS // units.count
        self._batch = int(np.clip(batch, 1, _LARGEST_BATCH)) if can_batch(solution) else 1

    def run(self, job: Job) -> Refits:
        return refit_weighted(self.solution, self._draw(*job))

    def run_all(self, jobs: Sequence[Job]) -> Iterator[Refits]:
        return (in_parallel if self.is_stateless else map)(self.run, jobs)


class Simulations(Scheme):
    """Responses drawn from the fitted model."""

    def _simulated(self, job: Job) -> Objective:
        problem = self.solution.problem
        return problem.simulated(self.solution.x, job[1]).objective

    def _refit(self, objective: Objective) -> Refits:
        return refit_each(self.solution, [objective])

    def run(self, job: Job) -> Refits:
        return self._refit(self._simulated(job))

    def run_all(self, jobs: Sequence[Job]) -> Iterator[Refits]:
        objective = self.solution.restricted.objective
        # Threads repay their cost only when a refit spends its time inside NumPy.
        each = in_parallel if objective.traits.costly and objective.traits.is_stateless else map
        # Graphs are not safe to read from threads, so a few data sets are made ahead of each round.
        for some in batched(jobs, _MADE_AHEAD):
            yield from each(self._refit, list(map(self._simulated, some)))
