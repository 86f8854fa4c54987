"""One data set for a model, held so that later changes to the user's arrays cannot go unseen."""

import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from scipy import sparse

from pointfit.errors import ModelError, listing
from pointfit.graph.evaluator import Evaluator
from pointfit.graph.operations import widen
from pointfit.graph.structure import ModelGraph, read_model
from pointfit.numerics.types import Array

_LARGEST_COPY = 2**24  # bytes; a larger array is watched by its checksum instead

# Where the rows at hand lie in the whole data, if they are only a part of it.
row_numbers: ContextVar[Array | None] = ContextVar("row_numbers", default=None)


def checksum(values: Array) -> tuple[int, ...]:
    def one(block: Array) -> int:
        return zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8))

    with ThreadPoolExecutor(4) as pool:
        return tuple(
            pool.map(one, np.array_split(values.T if values.flags.f_contiguous else values, 32))
        )


def order_free_sum(values: Array, weights: Array | None) -> float:
    """A fingerprint of the values that counts a row of weight 2 as two rows."""
    bits = (np.ravel(values) + 0.0).view(np.uint64)
    for block in np.array_split(bits, 1 + len(bits) // 2**15):
        for shift, factor in ((31, 0x9E3779B97F4A7C15), (29, 0xBF58476D1CE4E5B9)):
            block ^= block >> np.uint64(shift)
            block *= np.uint64(factor)
        block >>= np.uint64(44)
    return float(bits.sum() if weights is None else bits.reshape(len(weights), -1).sum(1) @ weights)


def as_numbers(values: Any, what: str) -> Any:
    """Lists, pandas or NumPy as an array, with NaN for whatever is missing."""
    if sparse.issparse(values):
        return sparse.csr_matrix(values)
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = np.where(pd.isna(array), np.nan, array).astype(float)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{what} must hold numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{what} must hold real numbers, not values of type {array.dtype}.")
    return array


def first_rows(bad: Array) -> str:
    flags = np.reshape(bad, (len(bad) if np.ndim(bad) else 1, -1)).any(1)
    rows, numbers = np.flatnonzero(flags), row_numbers.get()
    if numbers is not None and len(flags) <= len(numbers):
        rows = np.unique(numbers[rows])
    return f"row{'s' * (len(rows) > 1)} {listing(rows, 5)}"


def cluster_ways(cluster: Any) -> list[Any]:
    """Each way of clustering as a column, with nothing computed."""
    if getattr(cluster, "ndim", 0) == 2 and hasattr(cluster, "columns"):
        return [column for _, column in cluster.items()]
    if getattr(cluster, "ndim", 0) == 2:
        return [cluster[:, j] for j in range(cluster.shape[1])]
    several = isinstance(cluster, list | tuple) and len(cluster) and np.ndim(cluster[0])
    return list(cluster) if several else [cluster]


def check_labels(way: Any) -> None:
    if (missing := np.asarray(pd.isna(way))).any():
        raise ModelError(f"`cluster` has missing labels in {first_rows(missing)}.")


def whole_numbers(values: Array, name: str) -> Array:
    if values.dtype.kind != "f":
        return values
    fractional = ~np.isfinite(values) | (values != np.round(values))
    if fractional.any():
        raise ModelError(
            f"`{name}` must hold whole numbers, but has {values[fractional].flat[0]} "
            f"({first_rows(fractional)}). Correct the data, or model them as continuous."
        )
    return values.astype(np.int64)


@dataclass(frozen=True)
class Binding:
    """The value of every input of a model's graphs, other than its free variables."""

    graph: ModelGraph
    inputs: Mapping[Variable, Any]
    frozen: Mapping[int, Any]
    coords: Mapping[str, Any]
    watched: tuple[tuple[Array, tuple[int, ...]], ...] = ()

    def evaluator(
        self,
        more: Mapping[Variable, Any] | None = None,
        parameters: Collection[Variable] = (),
        rng: np.random.Generator | None = None,
    ) -> Evaluator:
        return Evaluator({**self.inputs, **(more or {})}, self.frozen, parameters, rng)

    def with_inputs(self, values: Mapping[Variable, Any]) -> "Binding":
        return replace(self, inputs={**self.inputs, **values})

    @property
    def responses(self) -> dict[str, Array]:
        return {name: self.inputs[own.value] for name, own in self.graph.observed.items()}

    def verify(self) -> None:
        if any(checksum(values) != known for values, known in self.watched):
            raise ModelError(
                "A large data array was changed in place after the fit, which does not keep a "
                "copy of arrays over 16 MB. Restore the array, or fit again."
            )

    def with_data(self, data: Mapping[str, Any], respond: bool = True) -> "Binding":
        """New values for containers or observed variables. Dims follow the new lengths."""
        graph, inputs, coords = self.graph, dict(self.inputs), dict(self.coords)
        for name, given in data.items():
            values = _checked(graph, name, given, self.coords)
            if name not in graph.containers:
                continue
            inputs[graph.containers[name]] = values
            for axis, dim in enumerate(graph.dims.get(name, ())):
                length = graph.dim_lengths.get(dim)
                if isinstance(length, SharedVariable):
                    inputs[length] = np.int64(values.shape[axis])
                if coords.get(dim) is not None and len(coords[dim]) != values.shape[axis]:
                    coords[dim] = None
        changed = replace(self, inputs=inputs, coords=coords)
        return changed._with_responses(data) if respond else changed

    def _with_responses(self, data: Mapping[str, Any]) -> "Binding":
        found, values = {}, self.evaluator()
        for name, own in self.graph.observed.items():
            source = own.data
            if name in data:
                observed = _checked(self.graph, name, data[name], self.coords)
            elif isinstance(source, Constant) and own.value in self.inputs:
                continue
            else:
                # PyMC's cast to integers would cut 2.5 to 2 without a word.
                cast = source.owner and "Cast" in str(source.owner.op)
                observed = np.asarray(values.value(source.owner.inputs[0] if cast else source))
            if observed.dtype.kind == "f" and np.isnan(observed).any():
                raise ModelError(
                    f"`{name}` has missing values in {first_rows(np.isnan(observed))}. PyMC "
                    "handles them only in an array passed straight to `observed=`: do that, or "
                    "drop the rows."
                )
            found[own.value] = widen(whole_numbers(observed, name) if own.is_discrete else observed)
        return self.with_inputs(found)


def _checked(graph: ModelGraph, name: str, given: Any, coords: Mapping[str, Any]) -> Any:
    target = graph.containers.get(name, getattr(graph.observed.get(name), "value", None))
    if target is None:
        raise ModelError(
            f"`data` names `{name}`, which is neither a pm.Data container nor an observed "
            f"variable. The model has: {listing([*graph.containers, *graph.observed], 12)}."
        )
    labels = coords.get(graph.dims.get(name, (None,))[-1])
    if isinstance(given, pd.DataFrame) and labels is not None and set(labels) == set(given.columns):
        given = given[list(labels)]
    values = as_numbers(given, f"`{name}`")
    if values.ndim != target.type.ndim:
        raise ModelError(f"`{name}` needs {target.type.ndim} dimensions, but has {values.ndim}.")
    if target.type.dtype.startswith("float"):
        return values if values.ndim > 1 else values.astype(float, copy=False)
    is_count = name in graph.observed or not _is_number_only(graph, target)
    return widen(whole_numbers(values, name) if is_count else values)


def _is_number_only(graph: ModelGraph, container: Variable) -> bool:
    """Whether an integer container is only ever used as a real number, so fractions are safe."""
    integers, safe = {container}, True
    for node in toposort(list(graph.densities.values())):
        if integers.intersection(node.inputs) and "Shape" not in type(node.op).__name__:
            kind = type(node.op).__name__
            safe &= "Subtensor" not in kind or node.inputs[0] in integers
            integers.update(v for v in node.outputs if "int" in getattr(v.type, "dtype", ""))
    return safe


def bind(
    model: pm.Model, data: Mapping[str, Any] | None = None, transformed: bool = True
) -> Binding:
    """Take the model's data as they stand, with `data` in place of some."""
    graph = read_model(model, transformed)
    shared = {v: v.get_value(borrow=True) for v in graph.roots if isinstance(v, SharedVariable)}
    live = Binding(graph, shared, {}, dict(model.coords)).with_data(data or {})
    kept: dict[int, Any] = {}
    watched = []

    def keep(values: Any) -> Any:
        if id(values) not in kept:
            large = isinstance(values, np.ndarray) and values.nbytes > _LARGEST_COPY
            kept[id(values)] = values if large else values.copy()
            if large:
                watched.append((values, checksum(values)))
        return kept[id(values)]

    arrays = [v.data for v in graph.roots if isinstance(v, Constant) and np.ndim(v.data)]
    frozen = {id(values): keep(values) for values in arrays}
    inputs = {var: keep(values) for var, values in live.inputs.items()}
    return Binding(graph, inputs, frozen, live.coords, tuple(watched))
