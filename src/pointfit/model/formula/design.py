"""What a formula adds to its PyMC model: the way from a data frame to the model's containers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pytensor.graph.basic import Constant

import pointfit.tolerances as tol
from pointfit.errors import ModelError, listing
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.frames import first_rows
from pointfit.model.structure import ModelGraph
from pointfit.numerics.types import Array

ROWS = "__obs__"  # Bambi's dim


class Source(NamedTuple):
    """The columns of a frame that a container is made from, and how."""

    columns: frozenset[str]
    evaluate: Callable[[pd.DataFrame], Array]


class GroupTerm(NamedTuple):
    """A term such as `x|g`: its free variables, its index container and the columns of `g`."""

    effects: tuple[str, ...]
    container: str  # of each row's group
    columns: frozenset[str]


@dataclass
class Design:
    """`frame` has the rows that were fitted.

    Attributes
    ----------
    is_fitted : for each row of the user's frame, whether `dropna` kept it.
    sources : by container. An index is -1 for a group that was not fitted.
    factors : for each common term's variable, what it is the interaction of.
    levels : of the columns that enter as categories.
    smooths : the free variables of Gaussian process terms, which are integrated out too.
    needed : the Deterministics that Bambi reads from a posterior.
    mean : the variable whose mean is predicted by default.
    """

    frame: pd.DataFrame
    is_fitted: Array
    sources: dict[str, Source] = field(default_factory=dict)
    factors: dict[str, frozenset[str]] = field(default_factory=dict)
    levels: dict[str, list[object]] = field(default_factory=dict)
    groups: dict[str, GroupTerm] = field(default_factory=dict)
    smooths: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    mean: str = ""

    @property
    def effects(self) -> tuple[str, ...]:
        return (*(name for term in self.groups.values() for name in term.effects), *self.smooths)

    @property
    def columns(self) -> list[str]:
        read = {column for source in self.sources.values() for column in source.columns}
        return [column for column in self.frame if column in read]

    def containers(self, data: object, names: Collection[str]) -> dict[str, Array]:
        """The named containers for the rows of a frame."""
        frame = _as_pandas(data)
        columns = sorted({column for name in names for column in self.sources[name].columns})
        if lacking := [column for column in columns if column not in frame]:
            raise ModelError(
                f"`data` needs the column {listing(lacking)}, which the formula reads."
            )
        if not len(frame):
            raise ModelError("`data` has no rows to predict.")
        for column in columns:
            if (missing := frame[column].isna().to_numpy()).any():
                raise ModelError(f"`{column}` has missing values in {first_rows(missing)}.")
        try:
            return {name: self.sources[name].evaluate(frame) for name in names}
        except (ValueError, TypeError) as error:
            raise ModelError(f"The formula cannot be evaluated on `data`: {error}") from error

    @staticmethod
    def count(data: object) -> int:
        return len(_as_pandas(data))

    def effects_named(self, names: Collection[str]) -> frozenset[str]:
        """Free variables, where a term such as `1|g` or its factor `g` stands for its own."""
        found = set(names)
        for label, term in self.groups.items():
            if asked := {label, label.partition("|")[2]}.intersection(names) - set(term.effects):
                found = found - asked | set(term.effects)
        return frozenset(found)

    def unseen(self, containers: Mapping[str, Array]) -> dict[str, Array]:
        """For each effect, the rows that belong to a group which was not fitted."""
        terms = (term for term in self.groups.values() if term.container in containers)
        return {name: containers[term.container] < 0 for term in terms for name in term.effects}

    def with_any_group(self, containers: Mapping[str, Array]) -> dict[str, Array]:
        indices = {term.container for term in self.groups.values()}
        return {n: np.maximum(own, 0) if n in indices else own for n, own in containers.items()}


def _as_pandas(data: object) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    frame = nw.from_native(data, pass_through=True, eager_only=True)
    try:
        columns = frame.to_dict(as_series=False) if isinstance(frame, nw.DataFrame) else dict(data)  # type: ignore[call-overload]
        return pd.DataFrame(columns)
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"`data` must be a data frame, or a dict of its columns: {error}"
        ) from error


def has_centred_intercept(binding: Binding) -> bool:
    """Whether this is Bambi's own PyMC model, which has lost the means that it took off."""
    graph, rows = binding.graph, len(binding.coords.get(ROWS) or ())
    if not rows or "Intercept" not in graph.unknowns or graph in DESIGNS:
        return False
    arrays = (var.data for var in graph.roots if isinstance(var, Constant))
    return any(
        np.all(np.abs(own.mean(0)) < tol.CENTRED * own.std(0))
        for own in arrays
        if isinstance(own, np.ndarray) and own.ndim == 2 and len(own) == rows
    )


DESIGNS: WeakKeyDictionary[ModelGraph, Design] = WeakKeyDictionary()
