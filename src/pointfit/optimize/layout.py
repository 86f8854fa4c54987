"""What a model's structure says about where its parameters may lie."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special
from scipy.cluster.vq import kmeans2, vq

from pointfit.model.building import silently
from pointfit.model.facts.roles import Role, find_roles
from pointfit.numerics.types import Array
from pointfit.objective.assembly import factory_for
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.far_starts import reflections
from pointfit.terms.base import Term

_RUN_LENGTHS = 6 * 2 ** np.arange(12)  # of sorted values, that are tested for a clump
_LONGEST_RUN_SHARE = 0.02  # of the rows; random starts find a larger component
_SURROUNDINGS = 4  # run lengths on each side, whose density is taken to be uniform
_FALSE_CLUMPS = 0.01  # the chance of one among all the runs of a length
_MOST_CLUMPS = 2
_CLUSTERED_ROWS, _CLUSTERINGS = 1500, 10  # at most; and the runs of k-means, whose best is taken
_PLAUSIBLE_WIDTHS = (1e-3, 5)  # as shares of the data's spread


def _tightness(values: Array, at: Array, rows: int, low: Array, high: Array) -> tuple[Array, Array]:
    """Each run's share of the span from `low` to `high`, and the chance of one so small."""
    inner, others = values[at + rows] - values[at], np.maximum(high - low - rows, 1)
    share = np.where(inner > 0, inner / (values[high] - values[low]), 1.0)
    is_tight = share < rows / (rows + others)
    return share, special.betainc(rows, others, share, where=is_tight, out=np.ones(len(at)))


@dataclass(frozen=True, eq=False)
class LocationOrScale:
    """A parameter that is subtracted from a data column or scales one, and a term for its value."""

    role: Role
    term: Term
    is_ordered: bool

    def read(self, x: Array) -> Array:
        return self.term.rows(x).reshape(self.role.shape)

    @cached_property
    def parts(self) -> tuple[int, ...]:
        """The shape of its components. One with several columns has a value for each."""
        lengths = zip(self.role.shape, self.role.table.shape[1:], strict=True)
        return tuple(own if columns == 1 else 1 for own, columns in lengths)

    @cached_property
    def _sorted(self) -> Array:
        table = self.role.table
        return table[np.argsort(table.reshape(len(table), -1)[:, 0])]

    def among_data(self, shares: Array) -> Array:
        table = self._sorted
        rows = (shares.reshape(1, *self.parts) * len(table)).astype(int)
        return np.take_along_axis(table, rows, 0)[0]

    def clusters(self, count: int, rng: np.random.Generator) -> tuple[Array, float]:
        """By k-means: the share for `among_data` nearest each centre, and their common width."""
        step = 1 + len(self._sorted) // _CLUSTERED_ROWS
        points = self._sorted[::step].reshape(-1, self._sorted[0].size).astype(float)
        spread = points.std(0)
        points = points[:, spread > 0] / spread[spread > 0]
        if len(np.unique(points, axis=0)) <= count:
            return rng.random(count), 1 / count
        with silently():  # about empty clusters
            tries = [kmeans2(points, count, minit="++", rng=rng) for _ in range(_CLUSTERINGS)]
        squares = [np.square(points - centres[labels]).mean() for centres, labels in tries]
        nearest = vq(tries[np.argmin(squares)][0], points)[0]
        return (np.sort(nearest) * step + 0.5) / len(self._sorted), float(np.sqrt(min(squares)))

    @cached_property
    def spread(self) -> Array:
        spread = self.role.table.std(0)
        shared = tuple(axis for axis, length in enumerate(self.role.shape) if length == 1)
        return spread.mean(shared, keepdims=True) + np.zeros(self.role.shape)

    def clumps(self) -> list[tuple[float, float]]:
        """The middle and width of any run of the data that is too tight for chance.

        Under a locally uniform density, a run's share of the span of its surroundings has a beta
        distribution, as spacings of order statistics do.
        """
        if self.role.table[0].size > 1:
            return []
        values, found = self._sorted.ravel(), []
        longest = max(_LONGEST_RUN_SHARE * len(values), _RUN_LENGTHS[2])
        for rows in _RUN_LENGTHS[longest >= _RUN_LENGTHS]:
            margin, at = _SURROUNDINGS * rows, np.arange(0, len(values) - rows, rows // 6)
            low, high = np.maximum(at - margin, 0), np.minimum(at + rows + margin, len(values) - 1)
            share, chance = _tightness(values, at, rows, low, high)
            runs = np.flatnonzero(chance * len(values) < _FALSE_CLUMPS)
            # In a tail, or at the edge of a cluster, a run is tighter than one side only.
            for ends in ((low, at + rows), (at, high)):
                first, last = (end[runs] for end in ends)
                one_sided = _tightness(values, at[runs], rows, first, last)[1]
                runs = runs[(one_sided < _FALSE_CLUMPS) | (last - first < 2 * rows)]
            if len(runs):
                best = runs[np.lexsort([share[runs], chance[runs]])[0]]
                half = (values[at[best] + rows] - values[at[best]]) / 2
                found.append((chance[best], values[at[best]] + half, half))
        return [(middle, width) for _, middle, width in sorted(found)[:_MOST_CLUMPS]]

    def is_astray(self, x: Array) -> Array:
        """Which elements lie far outside the data, or have an implausible width for them."""
        values = self.read(x)
        if self.role.power:
            share = np.abs(values) ** (1 / self.role.power) / self.spread
            return ~((share > _PLAUSIBLE_WIDTHS[0]) & (share < _PLAUSIBLE_WIDTHS[1]))
        return ~(np.abs(values - self._extent[0]) < self._extent[1])

    @cached_property
    def _extent(self) -> tuple[Array, Array]:
        return self.role.table.mean(0), np.ptp(self.role.table, axis=0)


class Layout:
    """`grids` has the coordinates of each variable, in its shape."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.grids = list(map(problem.parameters.grid, problem.parameters.spans))

    @cached_property
    def with_units(self) -> list[Array]:
        """The coordinates of each variable that has units, and so may need rescaling.

        A probability or correlation has none, and to rescale one can switch a state off.
        """
        problem, parameters = self._problem, self._problem.parameters
        ends = {name: problem.support(name, parameters.start) for name in parameters.spans}
        return [parameters.spans[n] for n in ends if np.abs(ends[n]).max(initial=0) > 1]

    @cached_property
    def weighted_components(self) -> int:
        """The length of the longest vector of shares, which may be the weights of a mixture."""
        parameters = self._problem.parameters
        shapes = [
            (parameters.grid(name).shape, parameters.axes[name].shape)
            for name, span in parameters.spans.items()
            if len(span) and np.isfinite(parameters.stride[span]).all()
        ]
        return max((own[0] for free, own in shapes if own[:1] != free and len(own) == 1), default=0)

    def reflections(self, free: Array) -> Array:
        return reflections(self._problem.parameters, list(self._problem.visible), free)

    def placeable(self, restricted: RestrictedObjective) -> list[LocationOrScale]:
        """The locations and scales that the search is free to move, the locations first."""
        problem, found = self._problem, []
        graph, parameters = problem.graph, problem.parameters
        densities = [graph.densities[name] for name in problem.assembly.first_unit]
        unused = restricted.free
        values = factory_for(problem.binding, parameters).values
        for role in find_roles(densities, values, parameters):
            term = problem.term(role.var)
            if np.isin(term.depends, unused).any():
                owners = [graph.unknowns[name] for name in parameters.owners(term.depends)]
                found.append(LocationOrScale(role, term, any(own.is_ordered for own in owners)))
                unused = np.setdiff1d(unused, term.depends)
        return found
