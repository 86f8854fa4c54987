"""The covariates of a fit, by the user's names, and the data with some of them changed."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pointfit.diagnose.reml import effect_names
from pointfit.errors import ModelError, listing
from pointfit.model.axes.axis_map import axis_map
from pointfit.model.formula.design import DESIGNS, Design
from pointfit.model.inputs.indices import index_arrays
from pointfit.model.inputs.new_data import labels_of
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem


class Covariate(NamedTuple):
    """A column of a Bambi model's frame, a `pm.Data` vector, or a column of a `pm.Data` matrix."""

    name: str
    values: Array
    levels: dict[str, object] | None  # the value under each label; None for a number
    container: str = ""
    column: int | None = None


class Covariates(Mapping[str, Covariate]):
    def __init__(self, problem: Problem) -> None:
        self._problem, self._design = problem, DESIGNS.get(problem.graph)
        found = self._of_containers() if self._design is None else self._of_frame(self._design)
        self._known = {covariate.name: covariate for covariate in found}

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def __getitem__(self, name: str) -> Covariate:
        return self._known[name]

    def _of_frame(self, design: Design) -> list[Covariate]:
        levels = {n: {str(level): level for level in own} for n, own in design.levels.items()}
        return [Covariate(n, design.frame[n].to_numpy(), levels.get(n)) for n in design.columns]

    def _of_containers(self) -> list[Covariate]:
        graph, binding = self._problem.graph, self._problem.binding
        responses = set(ancestors([own.data for own in graph.observed.values()]))
        found = []
        for name, var in graph.containers.items():
            values = binding.inputs.get(var)
            if var in responses or not isinstance(values, np.ndarray):
                continue
            if values.ndim == 1:
                found.append(Covariate(name, values, self._levels(var, values), name))
            elif values.ndim == 2:
                axes = axis_map(graph)
                labels = labels_of(axes, axes.of((var, 1)), binding.coords)
                for i, label in enumerate(range(values.shape[1]) if labels is None else labels):
                    found.append(Covariate(f"{name}[{label}]", values[:, i], None, name, i))
        return found

    def _picks(self) -> list[tuple[Variable, int, Variable]]:
        return list(index_arrays(list(self._problem.graph.densities.values())))

    def _levels(self, var: Variable, values: Array) -> dict[str, object] | None:
        """Those of a container that is true or false, or that picks from a table."""
        picks = [pick for pick in self._picks() if var in ancestors([pick[2]])]
        if values.dtype != bool and not (picks and values.dtype.kind in "iu"):
            return None
        axes, labels = axis_map(self._problem.graph), None
        for table, axis, index in picks:
            if labels is None and np.array_equal(
                self._problem.traced().value(index).ravel(), values
            ):
                labels = labels_of(axes, axes.of((table, axis)), self._problem.binding.coords)
        return {str(v if labels is None else labels[v]): v for v in np.unique(values).tolist()}

    def named(self, name: str, argument: str) -> list[Covariate]:
        """One by its name or its column's label; or all that vary in a matrix."""
        every = self._known.values()
        found = (
            [self[name]]
            if name in self
            else [c for c in every if c.name == f"{c.container}[{name}]"]
        )
        if found := found or [c for c in every if c.container == name and np.ptp(c.values)]:
            return found
        hint = "" if self._design else " A covariate must be a pm.Data container."
        raise ModelError(
            f"`{argument}` names `{name}`, which is not a covariate. The model has: "
            f"{listing(self, 12) or 'none'}.{hint}"
        )

    def changed(self, values: Mapping[str, object]) -> dict[str, Array]:
        """The containers that read these covariates, given one value or one for each row."""
        if (design := self._design) is not None:
            frame = design.frame.assign(
                **{name: self._column(design.frame[name], own) for name, own in values.items()}
            )
            names = [n for n, own in design.sources.items() if not own.columns.isdisjoint(values)]
            return design.containers(frame, names)
        found: dict[str, Array] = {}
        for name, own in values.items():
            covariate, inputs = self[name], self._problem.binding.inputs
            old = inputs[self._problem.graph.containers[covariate.container]]
            dtype = float if covariate.levels is None else old.dtype
            if covariate.container not in found:
                found[covariate.container] = old.astype(dtype)
            where = () if covariate.column is None else (covariate.column,)
            found[covariate.container][:, *where] = own
        return found

    @staticmethod
    def _column(old: pd.Series, values: object) -> pd.Series:
        is_category = isinstance(old.dtype, pd.CategoricalDtype)
        return pd.Series(values, old.index, old.dtype if is_category else None)

    def group_effects(self, names: list[str]) -> frozenset[str]:
        """The effects of groups or of single rows, except where the covariates are the groups."""
        problem, graph = self._problem, self._problem.graph
        if (design := self._design) is not None:
            terms = (term for term in design.groups.values() if term.columns - set(names))
            return frozenset(name for term in terms for name in term.effects)
        own, axes = {graph.containers[self[name].container] for name in names}, axis_map(graph)
        found: set[str] = set()
        kept: set[str] = set()
        for table, _, index in self._picks():
            is_own = not own.isdisjoint(ancestors([index]))
            (kept if is_own else found).update(graph.unknowns_behind([table]))
        return frozenset(
            name
            for name in effect_names(problem)
            if name not in kept
            if name in found or axes.rows & set(axes.classes(graph.unknowns[name].value).values())
        )
