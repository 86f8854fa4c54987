"""The posterior of discrete unknowns that were summed out: their probabilities, and draws."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import xarray as xr

from pointfit.inference.draws import require_room
from pointfit.model.inputs.labels import as_dataset
from pointfit.numerics.types import Array
from pointfit.objective.counts import CountMarginal
from pointfit.objective.discrete import DiscreteMarginal
from pointfit.objective.problem import Problem


def discrete_posterior(
    problem: Problem, points: Array, rng: np.random.Generator
) -> tuple[dict[str, Array], xr.Dataset]:
    """A draw of each unknown for each of the `points`, and each element's probabilities.

    The probabilities are averaged over the points, which is more precise than counting the draws.
    """
    summed = problem.unintegrated
    if not isinstance(summed, DiscreteMarginal | CountMarginal):
        return {}, xr.Dataset()
    axes, flat = problem.parameters.axes, points.reshape(-1, points.shape[-1])
    ends = np.cumsum([axes[name].size for name in summed.names])
    require_room(len(flat), ends[-1])
    draws, elements = np.empty((len(flat), ends[-1]), int), np.arange(ends[-1])
    totals = [_Tally(size) for size in np.diff(ends, prepend=0)]
    for first, end in _runs(flat):
        values, chances, block = summed.states(flat[first])
        # Elements of one block share a state, so they share a uniform number too.
        uniform = rng.random((end - first, 1, chances.shape[1]))
        state = (np.cumsum(chances, 0)[:-1] < uniform).sum(1)
        draws[first:end] = values[state[:, block], elements]
        weights = chances[:, block] * (end - first) / len(flat)
        pieces = (np.split(own, ends[:-1], axis=1) for own in (values, weights))
        for tally, *own in zip(totals, *pieces, strict=True):
            tally.add(*own)
    by_name = np.split(draws.reshape(*points.shape[:2], -1), ends[:-1], axis=2)
    tables = []
    for name, tally in zip(summed.names, totals, strict=True):
        table = as_dataset(axes, {name: tally.table}, (dim := f"{name}_value",))
        tables.append(table.assign_coords({dim: tally.values}).transpose(..., dim))
    return dict(zip(summed.names, by_name, strict=True)), xr.merge(tables, join="outer")


def _runs(points: Array) -> Iterator[tuple[int, int]]:
    """The ranges of equal rows, which a rejected proposal leaves."""
    firsts = [0, *(1 + np.flatnonzero(np.diff(points, axis=0).any(1))), len(points)]
    return pairwise(firsts)


class _Tally:
    """The probability of each value that has occurred, for each element."""

    def __init__(self, size: int) -> None:
        self.values, self.table = np.empty(0, int), np.empty((0, size))

    def add(self, values: Array, weights: Array) -> None:
        state, element = np.nonzero(weights > 0)
        seen = values[state, element]
        if len(every := np.union1d(self.values, seen)) > len(self.values):
            require_room(len(every), self.table.shape[1])
            table = np.zeros((len(every), self.table.shape[1]))
            table[np.searchsorted(every, self.values)] = self.table
            self.values, self.table = every, table
        np.add.at(
            self.table, (np.searchsorted(self.values, seen), element), weights[state, element]
        )
