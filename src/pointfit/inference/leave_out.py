"""The units that a jackknife leaves out: rows, groups that share effects, or clusters."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pointfit.data.scores import score_sums
from pointfit.diagnose.reml import effect_names
from pointfit.diagnose.sandwich import row_clusters
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference.refits import Refits, refit_each, refit_weighted
from pointfit.model.inputs.arguments import cluster_ways
from pointfit.model.inputs.frames import as_index
from pointfit.numerics.types import Array
from pointfit.objective.base import Units
from pointfit.objective.problem import Problem
from pointfit.objective.row_layout import row_labels

_FEWEST = 3  # units; two would leave a single degree of freedom


class LeaveOut:
    """A row of frequency weight w is w `copies` of a unit, of which one is left out.

    Attributes
    ----------
    rows : how many things carry a weight: the rows, or the groups of a discrete sum.
    labels : the name of each unit.
    """

    def __init__(self, solution: Solution, cluster: object) -> None:
        self._solution, problem = solution, solution.problem
        self._is_integrated = bool(len(problem.objective.latent.coordinates))
        carriers = problem.assembly.joint if self._is_integrated else problem.objective.units
        self.rows, weights = carriers.count, carriers.weights
        self._weights = np.ones(self.rows) if weights is None else weights
        codes, names = self._codes(cluster, carriers)
        is_by_copy = codes is None and not problem.request.is_sampled
        if is_by_copy and (self._weights % 1).any():
            raise ModelError(
                "Leaving out a row needs `weights` that are whole numbers of rows. If they are "
                "inverse probabilities, fit with `sampling_weights`."
            )
        codes = np.arange(self.rows) if codes is None else codes
        present = np.unique(codes[self._weights > 0])
        self._unit = np.searchsorted(present, codes).clip(max=len(present) - 1)
        self._share = 1 / self._weights[present] if is_by_copy else np.ones(len(present))
        self.copies = np.round(1 / self._share)
        self.labels = pd.Index(present) if names is None else names[present]
        if self.copies.sum() < _FEWEST:
            raise ModelError(
                f"There are only {len(present)} independent units to leave out, and {_FEWEST} are "
                "needed. Crossed effects and smooths link all the rows: then give `cluster`."
            )

    def _codes(self, cluster: object, carriers: Units) -> tuple[Array | None, pd.Index | None]:
        """The unit of each row, unless rows are the units; and the names of the units."""
        problem = self._solution.problem
        if cluster is None:
            if effect_names(problem):
                return _groups(self._solution)
            return None, _row_names(problem, self.rows)
        if len(ways := cluster_ways(cluster)) != 1:
            raise ModelError("A jackknife takes one way of clustering; a sandwich takes two.")
        columns = problem.assembly.layout.clusters(problem.binding, ways[0])
        names = pd.factorize(pd.concat(map(pd.Series, columns.values())))[1]
        return carriers.labels(row_clusters(problem, ways)[0]), names

    @cached_property
    def _scored(self) -> tuple[Units, Array] | None:
        """Units that have scores, each with the unit of ours that it is in.

        REML's coefficients link all rows, so the scores are those of the full likelihood.
        """
        problem = self._solution.problem
        if not self._is_integrated:
            return problem.objective.units, self._unit
        if problem.reml_names:
            problem = problem.without_reml()
        try:
            return problem.objective.units, problem.objective.units.labels(self._unit)
        except ModelError:  # the effects do not split into groups that the clusters keep whole
            return None

    def scores(self, x: Array, basis: Array) -> Array | None:
        """The gradient along `basis` of what leaving out each unit takes away."""
        if self._scored is None:
            return None
        (names,), sums = score_sums(self._scored[0], x, basis, self._scored[1:]).by_cluster[0]
        found = np.zeros((len(self.copies), basis.shape[1]))
        found[names] = sums[:, :-1]
        return found * self._share[:, None]

    def refit(self, units: Array) -> Refits:
        weights = self._weights * (1 - (self._unit == units[:, None]) * self._share[units, None])
        if not self._is_integrated:
            return refit_weighted(self._solution, weights)
        problems = (self._solution.problem.with_request(weights=own) for own in weights)
        return Refits.joined([refit_each(self._solution, [own.objective]) for own in problems])


def _row_names(problem: Problem, count: int) -> pd.Index | None:
    """The labels of the rows' dim, if its rows are the units."""
    tables = problem.assembly.layout.tables
    if len(tables) != 1:
        return None
    names = row_labels(problem.binding, tables[0][0])
    return names if names is not None and len(names) == count else None


def _group_names(problem: Problem, of_row: Array, of_coordinate: Array) -> pd.Index:
    """The labels of an effect's axis that has one place for each group; or else first rows."""
    count = of_row.max() + 1
    for name in effect_names(problem):
        axes, own = problem.parameters.axes[name], problem.parameters.coordinates([name])
        for axis, length in enumerate(axes.shape if len(own) == axes.size else ()):
            groups = np.moveaxis(of_coordinate[own].reshape(axes.shape), axis, 0)
            groups = groups.reshape(length, -1).min(1)
            places = np.argsort(groups)[:count]
            if np.array_equal(np.sort(groups[groups < count]), np.arange(count)):
                dim = (*problem.graph.dims.get(name, ()), *[None] * len(axes.shape))[axis]
                labels = as_index(problem.binding.coords.get(dim)) if dim else None
                return pd.Index(places) if labels is None else labels[places]
    return pd.Index(np.unique(of_row, return_index=True)[1], name="first row")


def _groups(solution: Solution) -> tuple[Array, pd.Index]:
    """The group of each row, and their names. A chain of effects links the rows of one."""
    problem = solution.problem
    joint, effects = problem.assembly.joint, problem.parameters.coordinates(effect_names(problem))
    # A step from the maximum, so that no slope vanishes by coincidence.
    x = solution.x + solution.covariance.draw(np.random.default_rng(0), 1)[0] / 10
    edges, nodes = [], joint.count + len(effects)
    for part in (part for part in joint.parts if np.isin(part.term.depends, effects).any()):
        rows, columns = sparse.csr_array(part.term.jacobian(x))[:, effects].nonzero()
        edges.append((part.unit_index[rows] if part.is_likelihood else nodes + rows, columns))
        nodes += 0 if part.is_likelihood else part.term.count
    i, j = map(np.concatenate, zip(*edges, strict=True))
    graph = sparse.coo_array((np.ones(len(i), bool), (i, joint.count + j)), shape=(nodes, nodes))
    codes = pd.factorize(connected_components(graph, directed=False)[1])[0]
    of_row, of_coordinate = codes[: joint.count], np.zeros(len(x), int)
    of_coordinate[effects] = codes[joint.count : joint.count + len(effects)]
    return of_row, _group_names(problem, of_row, of_coordinate)
