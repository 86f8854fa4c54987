"""Refuses what partitions would change: anything in a model that looks from one row to another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

import pointfit.tolerances as tol
from pointfit.data.recipe import Recipe, Rows
from pointfit.data.survey import Survey
from pointfit.errors import ModelError
from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array
from pointfit.objective.joint_model import reading_data

_PROBED = 60  # evenly spaced rows of the sample, besides those with extreme values
_ALONE = 20  # one probed row in this many is also evaluated with no other beside it
_OFFSETS = (0.3, -0.3, 1e-3, 1e-6)  # from the start; the small ones stay inside a narrow support
_WOBBLE = 1e-13  # relative move of a point, which changes its rows only through rounding
_OVERFLOWING = 1e100  # nats; a row this far out has no digits to compare
_IN_MEMORY = "or fit data that are in memory."


class Probe:
    """A few rows, taken whole and in pieces. For a sum over rows, the two must agree."""

    def __init__(self, recipe: Recipe, survey: Survey) -> None:
        sample = survey.sample
        spaced = np.linspace(0, len(sample.numbers) - 1, _PROBED).astype(int)
        extreme = np.flatnonzero(np.isin(sample.numbers, survey.extremes.numbers))
        chosen = np.resize(np.union1d(spaced, extreme), _PROBED + len(extreme))
        rows, every = Rows(sample.rows.take(chosen).arrays), np.arange(len(chosen))
        # Halves may share a maximum or a mean by chance; a row alone with its copy does not.
        half = len(every) // 2 | 1
        self._picks = [
            every,
            every[:half],
            every[half:],
            *np.repeat(every[::_ALONE, None], 2, axis=1),
        ]
        self._pieces = [rows.take(picks).arrays for picks in self._picks]
        self._bindings = [recipe.bind(arrays) for arrays in self._pieces]
        self._graph = graph = recipe.binding.graph
        self._by_row = {graph.containers[name] for name in recipe.names if name in graph.containers}
        self._by_row |= {rv.value for rv in graph.observed.values()}
        with reading_data():
            self._parameters = self._shared_parameters()
        self._recipe = replace(recipe, parameters=self._parameters)
        rng, start = np.random.default_rng(0), self._parameters.start
        self._points = [start + s * rng.uniform(0.5, 1, len(start)) for s in _OFFSETS]

    def _shared_parameters(self) -> Parameters:
        whole, *others = map(Parameters, self._bindings)
        for name in self._graph.relevant:
            if any(other.axes[name].shape != whole.axes[name].shape for other in others):
                raise ModelError(
                    f"The shape of `{name}` depends on the rows, so partitions of Dask data cannot "
                    f"share it. Give it a fixed shape, {_IN_MEMORY}"
                )
        return whole

    def reads_rows(self, var: Variable) -> bool:
        """Whether a graph depends on the rows' values or on how many there are."""
        if not {*self._by_row, *self._graph.dim_lengths.values()}.intersection(ancestors([var])):
            return False
        point = self._parameters.values(self._points[0])
        values = [binding.evaluator(point, self._by_row) for binding in self._bindings]
        if values[0].varies(var) or len({evaluator.shape(var) for evaluator in values}) > 1:
            return True
        first, *others = (evaluator.value(var) for evaluator in values)
        return not all(np.array_equal(first, other, equal_nan=True) for other in others)

    def check_model(self) -> None:
        graph, request = self._graph, self._recipe.request
        for name in [*graph.relevant, *graph.potential_sources]:
            is_prior = name in graph.unknowns or request.role(graph, name) != "likelihood"
            if is_prior and self.reads_rows(graph.densities[name]):
                remedy = (
                    "Compute what it needs beforehand and write that in as a number"
                    if name in graph.unknowns
                    else f'If it is a likelihood, say so with potentials={{"{name}": "likelihood"}}'
                )
                raise ModelError(
                    f"The prior `{name}` depends on rows that are on Dask. {remedy}, {_IN_MEMORY}"
                )
        self.check_rows(self._points)

    def check_rows(self, points: list[Array]) -> None:
        """Each row's log-likelihood must be the same, whatever rows are beside it."""
        pairs = zip(self._pieces, self._picks, strict=True)
        whole, *pieces = (self._densities(arrays, len(picks), points) for arrays, picks in pairs)
        # Near an exact fit, rounding alone moves a row by a lot: measure by how much.
        wobble = 1 + np.random.default_rng(0).uniform(-_WOBBLE, _WOBBLE, len(points[0]))
        moved = self._densities(self._pieces[0], len(self._picks[0]), [x * wobble for x in points])
        for name, expected in whole.items():
            usable = np.abs(expected) + np.abs(moved[name]) < _OVERFLOWING
            noise = np.abs(moved[name] - expected).max(1, keepdims=True, initial=0, where=usable)
            allowed = tol.SAME_ROW * (1 + np.abs(expected)) + noise
            for piece, picks in zip(pieces, self._picks[1:], strict=True):
                agree = np.abs(piece[name] - expected[:, picks]) <= allowed[:, picks]
                if not agree[usable[:, picks]].all():
                    raise _entangled(name)

    def _densities(
        self, arrays: Mapping[str, Any], length: int, points: list[Array]
    ) -> dict[str, Array]:
        assembly = self._recipe.assemble(arrays)
        densities: dict[str, Array] = {}
        if assembly.indivisible:
            raise _entangled(assembly.indivisible[0])
        for part in assembly.joint.likelihood().parts:
            units = part.unit_index - assembly.first_unit[part.name]
            if units.max(initial=-1) + 1 != length:
                raise ModelError(
                    f"`{part.name}` does not have one row for each row of the Dask data. Pass its "
                    f"observations in `data` too, with the rows on the first axis, {_IN_MEMORY}"
                )
            rows = np.array([np.bincount(units, part.term.rows(x), length) for x in points])
            densities[part.name] = densities.get(part.name, 0) + rows
        return densities


def _entangled(name: str) -> ModelError:
    return ModelError(
        f"The likelihood of `{name}` is not a sum over independent rows, so the partitions of Dask "
        "data would change it. Compute any means, scales or lags as columns beforehand, and leave "
        "a Potential unsummed; a series or Gaussian process needs data that are in memory."
    )
