"""Which independent unit each row of each likelihood term belongs to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate, combinations

import numpy as np
import pandas as pd

from pointfit.errors import ModelError, listing
from pointfit.model.axes.axis_map import axis_map
from pointfit.model.axes.dependence import same_rows
from pointfit.model.formula.design import DESIGNS
from pointfit.model.inputs.arguments import by_name
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.frames import (
    Labelled,
    are_positions,
    column_of,
    first_rows,
    matching_order,
    read_numbers,
)
from pointfit.model.inputs.new_data import labels_of
from pointfit.numerics.types import Array

NO_WEIGHT = "`weights` are all zero, so there are no data to fit."


@dataclass(frozen=True)
class RowLayout:
    """Terms that share their rows form a table. The units are the rows of each table in turn.

    `doubt` says why the units may not be the independent ones, unless clusters are given.
    """

    lengths: Mapping[str, int]
    tables: tuple[tuple[str, ...], ...]
    doubt: str = ""

    @property
    def units(self) -> int:
        return sum(self.lengths[table[0]] for table in self.tables)

    @property
    def first_unit(self) -> dict[str, int]:
        starts = accumulate((self.lengths[table[0]] for table in self.tables), initial=0)
        first = {name: at for table, at in zip(self.tables, starts, strict=False) for name in table}
        return {name: first[name] for name in self.lengths}

    def require_known(self) -> None:
        if self.doubt:
            raise ModelError(self.doubt)

    def by_term(
        self, binding: Binding, given: object, what: str, read: Callable[[object, str], Labelled]
    ) -> dict[str, Array]:
        """A value for each row of each term, matched by any labels.

        `given` has them by name; or for each unit; or for each term in turn; or once for terms
        that all have one length. A term that a dict leaves out is left out.
        """
        if isinstance(given, Mapping):
            columns = {name: read(own, what) for name, own in self._named(given, what).items()}
        else:
            columns = self._cut(read(given, what), what)
        found = {}
        for name, column in columns.items():
            if column.values.shape != (self.lengths[name],):
                raise self._mismatch(what, column)
            if column.labels[0] is not None:
                own = row_labels(binding, name)
                column = column.taken(0, matching_order(column.labels[0], own, what, are_rows=True))
            found[name] = column.values
        return found

    def clusters(self, binding: Binding, given: object) -> dict[str, Array]:
        """`by_term` for a column of labels, which may still have rows that were dropped."""

        def read(own: object, what: str) -> Labelled:
            column, name = column_of(own, what), self.tables[0][0]
            if len(self.tables) > 1 or column.values.shape[:1] <= (self.units,):
                return column
            design, labels = DESIGNS.get(binding.graph), column.labels[0]
            if design is not None and len(design.is_fitted) == len(column.values):
                return column.taken(0, np.flatnonzero(design.is_fitted))
            wanted = row_labels(binding, name)
            if labels is None or wanted is None or are_positions(wanted) or not labels.is_unique:
                return column
            places = labels.get_indexer(wanted)
            return column.taken(0, places) if (places >= 0).all() else column

        return self.by_term(binding, given, "`cluster`", read)

    def _named(self, given: object, what: str) -> dict[str, object]:
        # PyMC renames a variable that has missing values.
        named = {
            name if name in self.lengths or f"{name}_observed" not in self.lengths
            else f"{name}_observed": own
            for name, own in by_name(given).items()
        }  # fmt: skip
        if extra := named.keys() - self.lengths.keys():
            raise ModelError(
                f"{what} names {listing(extra)}, but the data are {listing(self.lengths)}."
            )
        return named

    def _cut(self, column: Labelled, what: str) -> dict[str, Labelled]:
        shape, lengths = column.values.shape, self.lengths
        if all(shape == (length,) for length in lengths.values()):
            return dict.fromkeys(lengths, column)
        if shape == (self.units,):
            first = self.first_unit
        elif shape == (sum(lengths.values()),):
            first = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
        else:
            raise self._mismatch(what, column)
        return {name: column.taken(0, at + np.arange(lengths[name])) for name, at in first.items()}

    def _mismatch(self, what: str, column: Labelled) -> ModelError:
        rows = listing(f"{length} of `{name}`" for name, length in self.lengths.items())
        need = "one number for each row"
        if "cluster" in what:
            need = f"a label for each of the {self.units} rows"
        return ModelError(f"{what} needs {need} ({rows}), but has shape {column.values.shape}.")


def row_labels(binding: Binding, name: str) -> pd.Index | None:
    """The coordinates of a likelihood term's rows."""
    axes = axis_map(binding.graph)
    dim = next(iter(axes.declared_dims(name)), None)
    return labels_of(axes, axes.rows_of(name), binding.coords, dim)


def find_layout(binding: Binding, lengths: Mapping[str, int]) -> RowLayout:
    """Terms share their rows if the model says so. Equal length alone only raises a doubt."""
    table_of: dict[str, tuple[str, ...]] = {name: (name,) for name in lengths}
    pairs = [(a, b) for a, b in combinations(lengths, 2) if lengths[a] == lengths[b] > 1]
    said = {}
    for a, b in pairs:
        if table_of[a] != table_of[b]:
            said[a, b] = same_rows(binding, a, b)
            if said[a, b]:
                table = tuple(n for n in lengths if n in table_of[a] + table_of[b])
                table_of |= dict.fromkeys(table, table)
    apart = {
        frozenset((table_of[a], table_of[b])) for (a, b), same in said.items() if same is False
    }
    doubts = (
        f"`{a}` and `{b}` both have {lengths[a]:,} rows, and the model does not say whether they "
        "are the same units. Give them the same dim if they are columns of one table, or "
        "different dims if they are separate samples."
        for a, b in pairs
        if table_of[a] != table_of[b] and frozenset((table_of[a], table_of[b])) not in apart
    )
    return RowLayout(lengths, tuple(dict.fromkeys(table_of.values())), next(doubts, ""))


def as_one_table(layout: RowLayout, remedy: str) -> RowLayout:
    """Rows that are read side by side, as on Dask, whatever the model says of them."""
    if len(layout.tables) == 1 or len(set(layout.lengths.values())) > 1:
        return layout
    return RowLayout(layout.lengths, (tuple(layout.lengths),), layout.doubt or remedy)


def weighted(layout: RowLayout, binding: Binding, given: object) -> tuple[RowLayout, Array | None]:
    """The weight of each unit. Terms of one table that have different weights are set apart."""
    if given is None:
        return layout, None
    columns = layout.by_term(binding, given, "`weights`", read_numbers)
    is_one_column = not isinstance(given, Mapping) and len(given) == max(layout.lengths.values())  # type: ignore[arg-type]
    if layout.doubt and is_one_column:  # which says that the terms are one table
        layout = RowLayout(layout.lengths, (tuple(layout.lengths),))
    columns = {name: columns.get(name, np.ones(n)) for name, n in layout.lengths.items()}
    for own in columns.values():
        check_weights(own)
    tables: list[tuple[str, ...]] = []
    doubt = layout.doubt
    for first, *others in layout.tables:
        if unequal := [n for n in others if not np.array_equal(columns[n], columns[first])]:
            tables += [(name,) for name in (first, *others)]
            doubt = (
                f"`{first}` and `{unequal[0]}` share their rows but not their weights, so a row "
                "is no longer a unit. Give them the same weights, or pass `cluster`."
            )
        else:
            tables.append((first, *others))
    weights = np.concatenate([columns[table[0]] for table in tables], dtype=float)
    if not weights.any():
        raise ModelError(NO_WEIGHT)
    return RowLayout(layout.lengths, tuple(tables), doubt), weights


def check_weights(weights: Array) -> None:
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ModelError(
            f"`weights` must be finite and not negative, but are not in {first_rows(bad)}."
        )


def cluster_of_units(
    layout: RowLayout, columns: Mapping[str, Array], counts: Mapping[str, Array]
) -> Array:
    """Clusters numbered from zero. Only the rows that `counts` marks need a label."""
    if lacking := [name for name in layout.lengths if name not in columns]:
        raise ModelError(f"`cluster` has no labels for {listing(lacking)}.")
    # Tables often share one column, and a label means the same cluster in each of them.
    distinct = {id(own): pd.Series(own) for own in columns.values()}
    codes = pd.factorize(pd.concat(distinct.values(), ignore_index=True))[0]
    ends = list(accumulate(map(len, distinct.values())))
    coded = dict(zip(distinct, np.split(codes, ends[:-1]), strict=True))
    found = []
    for table in layout.tables:
        merged = np.full(layout.lengths[table[0]], -1)
        for name in table:
            own = coded[id(columns[name])]
            if (missing := (own < 0) & counts[name]).any():
                raise ModelError(f"`cluster` has missing labels in {first_rows(missing)}.")
            if (split := (merged >= 0) & (own >= 0) & (merged != own)).any():
                raise ModelError(
                    f"`cluster` puts `{table[0]}` and `{name}` in different clusters in "
                    f"{first_rows(split)}, but the model says that they share their rows."
                )
            merged = np.maximum(merged, own)
        found.append(merged)
    return np.concatenate(found)
