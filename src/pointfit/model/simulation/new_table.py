"""The rows to predict, beside those that were fitted, and the checks that they can be predicted."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import xarray as xr
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

import pointfit.tolerances as tol
from pointfit.errors import ModelError, listing
from pointfit.model.axes.axis_map import axis_map
from pointfit.model.axes.axis_rules import Axis
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.containers import uncast
from pointfit.model.inputs.frames import first_rows
from pointfit.model.inputs.indices import index_arrays
from pointfit.model.inputs.new_data import data_by_name, describe, is_uniform
from pointfit.model.simulation.new_rows import NewRows
from pointfit.numerics.types import Array


class NewTable:
    """`binding` has the new `data`, and the fitted values under the `copies` of their inputs.

    `point` has a value for every free variable.
    """

    def __init__(self, fitted: Binding, data: object, point: Mapping[Variable, Array]) -> None:
        self.fitted, self.point, graph = fitted, point, fitted.graph
        self._is_frame = isinstance(data, xr.Dataset) or not isinstance(data, Mapping)
        data = data_by_name(graph, fitted.coords, data, whole_rows=False)
        new = fitted.with_data(data, new_rows=True)
        inputs = {**graph.containers, **{name: own.value for name, own in graph.observed.items()}}
        self._names = {var: name for name, var in inputs.items()}
        self.given = {inputs[name] for name in data}
        self.given |= {v for v in self._names if new.inputs.get(v) is not fitted.inputs.get(v)}
        self._responses = {
            own.value: uncast(own.data)
            for name, own in graph.observed.items()
            if name not in data and self.given.intersection(ancestors([own.data]))
        }
        self.seeds = [
            seed for var in inputs.values() if var in self.given for seed in self._seed(var)
        ]
        self.copies = {var: var.type() for var in fitted.inputs}
        if empty := [name for name in data if 0 in new.inputs[inputs[name]].shape]:
            raise ModelError(f"`{empty[0]}` has no rows to predict.")
        self.binding = self._completed(new)
        self.given |= self._responses.keys()

    def _completed(self, new: Binding) -> Binding:
        responses = {var: new.evaluator().value(data) for var, data in self._responses.items()}
        kept = {copy: self.fitted.inputs[var] for var, copy in self.copies.items()}
        return new.with_inputs(responses | kept)

    def after_the_fitted(self, picks: Array) -> "NewTable":
        """The fitted rows, followed by some of these."""
        given = self.given - self._responses.keys()
        data = {self._names[var]: self.binding.inputs[var] for var in given}
        for var, axis in self.seeds:
            if var in given:
                parts = self.fitted.inputs[var], np.take(self.binding.inputs[var], picks, axis)
                data[self._names[var]] = np.concatenate(parts, axis)
        return NewTable(self.fitted, data, self.point)

    def _seed(self, var: Variable) -> list[Axis]:
        """Which axis of an input is its rows, if it has any."""
        axes = axis_map(self.fitted.graph)
        classes = axes.classes(var)
        free = [axis for axis, own in classes.items() if own not in axes.anchored]
        rows = [axis for axis, own in classes.items() if own in axes.rows]
        responses = (own.value for own in self.fitted.graph.observed.values())
        across = {own for response in responses for own in axes.classes(response).values()}
        of_groups = {
            axes.of(axis) for flow in axes.flows.values() if flow for axis, _ in flow.gathered
        }
        is_read = var in ancestors(list(self.fitted.graph.densities.values()))
        choices = [
            *(axis for axis in free if axis in rows),
            *(axis for axis in free if classes[axis] in across),
            *rows,
            *(axis for axis, own in classes.items() if own in of_groups),
            *(() if is_read else free),
        ]
        return [(var, axis) for axis in choices[:1]]

    def require_whole_rows(self, name: str, rows: NewRows) -> None:
        """Whatever is read row by row must be given anew, or the rows would be mixed up."""
        missing, constants, effects = [], [], []
        unknowns = {own.value: key for key, own in self.fitted.graph.unknowns.items()}
        for var, axis in rows.by_row:
            if var in self.given:
                continue
            if (table := rows.new_axes(var).get(axis)) is None or self._is_of_groups(table):
                continue
            if var in self._names:
                missing.append(self._names[var])
            elif self._is_as_fitted:
                continue
            elif var in unknowns:
                effects.append(unknowns[var])
            elif isinstance(var, Constant) and not is_uniform(var.data, axis):
                constants.append(describe(var))
        if missing:
            raise ModelError(f"`data` also needs new rows for {listing(sorted(set(missing)))}.")
        if constants:
            raise ModelError(
                f"`{name}` reads {min(constants)} row by row, and `data` cannot replace that. "
                "Declare it with pm.Data, and give its new rows too."
            )
        if effects:
            raise ModelError(
                f"`{min(effects)}` has a value for each fitted row, and none for new ones. Name it "
                "in `new_groups`, or pick from it with an index that is a pm.Data container."
            )

    def _is_of_groups(self, seed: Axis) -> bool:
        """Whether this is a table that the rows pick from, whose columns may change one by one."""
        axes = axis_map(self.fitted.graph)
        return axes.of(seed) in axes.sources(axes.rows, gathers=True) - axes.rows

    @cached_property
    def _is_as_fitted(self) -> bool:
        """Whether these are surely the fitted rows. A frame's other columns might say not."""
        pairs = ((self.binding.inputs[var], self.fitted.inputs[var]) for var, _ in self.seeds)
        return not self._is_frame and all(np.array_equal(new, old) for new, old in pairs)

    def require_values(self, graphs: Sequence[Variable]) -> None:
        for var in self.given.intersection(ancestors(graphs)):
            array = self.binding.inputs[var]
            if isinstance(array, np.ndarray) and np.isnan(array).any():
                raise ModelError(f"`{self._names[var]}` has NaN in {first_rows(np.isnan(array))}.")

    def require_known_groups(self, graphs: Sequence[Variable]) -> None:
        """pandas codes an unseen level as -1, which NumPy would read as the last group."""
        old, new = (
            self._completed(own).evaluator(self.point) for own in (self.fitted, self.binding)
        )
        for table, axis, index in index_arrays(graphs):
            if not (sources := self.given.intersection(ancestors([index]))):
                continue
            picks = new.value(index)
            unseen = (picks < min(old.value(index).min(), 0)) | (picks >= new.shape(table)[axis])
            if unseen.any():
                raise ModelError(
                    f"`{min(map(self._names.__getitem__, sources))}` has a group that the fit does "
                    f"not, in {first_rows(unseen)}. To predict for new groups, name their effects "
                    "in `new_groups` and give those rows any index that the fit has."
                )

    def require_own_rows(
        self, name: str, rows: NewRows, graphs: Mapping[Variable, Variable]
    ) -> None:
        """For graphs in which a row may read its neighbours, or its own position.

        They can be predicted if a stretch of the fitted rows gives its fitted values, or if the
        new rows continue the fitted ones and leave those as they were.
        """
        fitted = self.fitted.evaluator(self.point)
        for old, new in graphs.items():
            for axis, seed in (new_axes := rows.new_axes(old)).items():
                length = self.fitted.inputs[seed[0]].shape[seed[1]]
                seeds = [own for own in self.seeds if rows.axes.of(own) == rows.axes.of(seed)]
                known = np.moveaxis(fitted.value(old), axis, 0)
                stretch = slice(length // 3, length - length // 3)
                # A covariance has the rows on two axes.
                others = [at for at in range(known.ndim) if at != axis]
                cuts = [stretch if new_axes.get(at) == seed else slice(None) for at in others]
                if self._repeats(new, axis, known[:, *cuts], seeds, stretch):
                    continue
                found = np.moveaxis(self.binding.evaluator(self.point).value(new), axis, 0)
                if not (self._continues(seeds) and _starts_alike(found, known)):
                    raise ModelError(
                        f"In `{name}` a row reads other rows or its own position, as a lag or a "
                        "running sum does, so new rows cannot be predicted alone. Give the fitted "
                        "rows followed by the new ones, or compute that column beforehand."
                    )

    def _repeats(
        self, graph: Variable, axis: int, known: Array, seeds: list[Axis], stretch: slice
    ) -> bool:
        arrays = {
            self._names[var]: self.fitted.inputs[var][(slice(None),) * own + (stretch,)]
            for var, own in seeds
        }
        part = self._completed(self.fitted.with_data(arrays, new_rows=True))
        try:
            found = np.moveaxis(part.evaluator(self.point).value(graph), axis, 0)
        except (ValueError, IndexError, AssertionError):  # the graph needs the fitted length
            return False
        # A mask or a reshape gives a stretch of another length, which starts somewhere else.
        is_as_long = len(found) == stretch.stop - stretch.start
        if not len(found) or found.shape[1:] != known.shape[1:]:
            return False
        starts = [stretch.start] if is_as_long else np.flatnonzero(_close(known, found[:1], known))
        return any(_starts_alike(found, known[at:], known) for at in starts)

    def _continues(self, seeds: list[Axis]) -> bool:
        return all(
            _starts_alike(
                *(np.moveaxis(b.inputs[var], axis, 0) for b in (self.binding, self.fitted))
            )
            for var, axis in seeds
        )


class ChangedTable(NewTable):
    """The fitted rows with some columns changed. Whatever is not given stays as it was."""

    def require_whole_rows(self, name: str, rows: NewRows) -> None:
        """The rows are the same ones, so they cannot be mixed up."""


def _close(a: Array, b: Array, scale: Array) -> Array:
    """For each row."""
    finite = np.asarray(scale, float)[np.isfinite(scale)]
    same = np.isclose(
        a, b, 1e-9, tol.SAME_PREDICTION * (np.ptp(finite) if finite.size else 0), equal_nan=True
    )
    return same.reshape(len(same), -1).all(1)


def _starts_alike(a: Array, b: Array, scale: Array | None = None) -> bool:
    count = min(len(a), len(b))
    common = tuple(map(slice, np.minimum(a.shape, b.shape)))
    return bool(count and _close(a[common], b[common], b if scale is None else scale).all())
