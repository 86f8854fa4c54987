"""One data set for a model, held so that later changes to the user's arrays cannot go unseen."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xxhash
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pointfit.errors import ModelError
from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.inputs.containers import converted, input_named, uncast
from pointfit.model.inputs.copies import arrays_in_scans, is_computed_from
from pointfit.model.inputs.frames import as_numbers, first_rows
from pointfit.model.inputs.lags import follows_earlier
from pointfit.model.inputs.new_data import aligned, describe
from pointfit.model.structure import ModelGraph, read_model
from pointfit.numerics.types import Array

__all__ = ["Binding", "as_numbers", "bind", "first_rows", "hashed", "order_free_sum"]

_SURVEY_BLOCK = 2**22  # bytes, which stay in the cache for both tests
_LARGEST_COPY = 2**24  # bytes; a larger array is watched by its checksum instead


class Survey(NamedTuple):
    """What one reading of a large array shows."""

    checksums: tuple[int, ...]
    is_finite: bool


def survey(values: Array) -> Survey:
    def one(block: Array) -> tuple[int, bool]:
        flat = np.ascontiguousarray(block).reshape(-1)
        return xxhash.xxh3_64_intdigest(flat.view(np.uint8)), bool(np.isfinite(flat).all())

    blocks = np.array_split(
        values.T if values.flags.f_contiguous else values, 1 + values.nbytes // _SURVEY_BLOCK
    )
    with ThreadPoolExecutor(2) as pool:
        checksums, finite = zip(*pool.map(one, blocks), strict=True)
    return Survey(checksums, all(finite))


def hashed(values: Array) -> Array:
    """A whole number below 2**20 for each value, flattened, whatever its dtype."""
    bits = (np.ravel(values).astype(float, copy=False) + 0.0).view(np.uint64)
    for block in np.array_split(bits, 1 + len(bits) // 2**15):
        for shift, factor in ((31, 0x9E3779B97F4A7C15), (29, 0xBF58476D1CE4E5B9)):
            block ^= block >> np.uint64(shift)
            block *= np.uint64(factor)
        block >>= np.uint64(44)
    return bits.view(np.int64)


def order_free_sum(values: Array, weights: Array | None) -> float:
    """A fingerprint of the values that counts a row of weight 2 as two rows."""
    bits = hashed(values)
    return float(bits.sum() if weights is None else bits.reshape(len(weights), -1).sum(1) @ weights)


@dataclass(frozen=True)
class Binding:
    """The value of every input of a model's graphs, other than its free variables."""

    graph: ModelGraph
    inputs: Mapping[Variable, Any]
    frozen: Mapping[int, Any]
    coords: Mapping[str, Any]
    watched: tuple[tuple[Array, Survey], ...] = ()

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

    def is_known_finite(self, values: Array) -> bool:
        return any(values is own and known.is_finite for own, known in self.watched)

    def verify(self) -> None:
        if any(survey(values) != known for values, known in self.watched):
            raise ModelError(
                "A large data array was changed in place after the fit, which does not keep a "
                "copy of arrays over 16 MB. Restore the array, or fit again."
            )

    def with_data(self, data: Mapping[str, object], new_rows: bool | None = False) -> "Binding":
        """New values for containers or observed variables. Dims follow the new lengths.

        `new_rows` is as for `aligned`. If it is true, the rows are to be predicted, so responses
        may be left as they were or be unknown.
        """
        graph, inputs = self.graph, dict(self.inputs)
        arrays, relabelled = aligned(graph, self.coords, data, new_rows)
        arrays = _with_containers(graph, arrays)
        coords = {**self.coords, **relabelled}
        for name, values in arrays.items():
            inputs[input_named(graph, name)] = converted(graph, name, values)
            for axis, dim in enumerate(graph.dims.get(name, ())):
                length = graph.dim_lengths.get(dim)
                if isinstance(length, SharedVariable):
                    inputs[length] = np.int64(values.shape[axis])
                if coords.get(dim) is not None and len(coords[dim]) != values.shape[axis]:
                    coords[dim] = None
        changed = replace(self, inputs=inputs, coords=coords)
        return changed if new_rows else changed._with_responses(arrays)

    def _with_responses(self, given: Collection[str]) -> "Binding":
        found, values = {}, self.evaluator()
        for name, own in self.graph.observed.items():
            if name in given:
                observed = self.inputs[own.value]
            elif isinstance(own.data, Constant) and own.value in self.inputs:
                continue
            else:
                observed = np.asarray(values.value(uncast(own.data)))
            if observed.dtype.kind == "f" and np.isnan(observed).any():
                raise ModelError(
                    f"`{name}` has missing values in {first_rows(np.isnan(observed))}. PyMC "
                    "handles them only in an array passed straight to `observed=`: do that, or "
                    "drop the rows."
                )
            found[own.value] = converted(self.graph, name, observed)
        return self.with_inputs(found)


def _with_containers(graph: ModelGraph, arrays: dict[str, Array]) -> dict[str, Array]:
    """New observations also go to the container that they come from, which a lag may read."""
    found = dict(arrays)
    for name in arrays.keys() & graph.observed.keys():
        source = through(uncast(graph.observed[name].data))
        behind = [key for key, var in graph.containers.items() if var in ancestors([source])]
        for key in (key for key in behind if key not in arrays):
            if graph.containers[key] is source:
                found[key] = arrays[name]
            elif graph.containers[key] in ancestors(list(graph.densities.values())):
                raise ModelError(
                    f"`{name}` is computed from `{key}`, which the model also reads. Give `{key}` "
                    "in `data` instead."
                )
    return found


def _reject_stale_filters(old: Binding, new: Binding) -> None:
    """A scan that reads its own copy of a response would not see the new one."""
    graph, values = old.graph, old.evaluator()
    for var in arrays_in_scans(graph.densities[name] for name in graph.observed):
        if new.inputs.get(var) is not old.inputs.get(var):
            continue
        for name, own in graph.observed.items():
            before = np.asarray(values.value(own.data))
            is_new = not np.array_equal(before, new.responses[name])
            is_separate = var not in ancestors([own.data])
            array = values.value(var)
            if (
                is_new
                and is_separate
                and any(test(array, before) for test in (is_computed_from, follows_earlier))
            ):
                raise ModelError(
                    f"`data` replaces `{name}`, but a scan reads {describe(var)}, which was "
                    "computed from its old values. Put the series in one pm.Data container, and "
                    "use that for both the scan and `observed=`."
                )


def bind(
    model: pm.Model, data: Mapping[str, object] | None = None, transformed: bool = True
) -> Binding:
    """Take the model's data as they stand, with `data` in place of some."""
    graph = read_model(model, transformed)
    shared = {v: v.get_value(borrow=True) for v in graph.roots if isinstance(v, SharedVariable)}
    declared = Binding(graph, shared, {}, dict(model.coords))
    live = declared.with_data(data or {})
    if data:
        _reject_stale_filters(declared, live)
    kept: dict[int, Any] = {}
    watched = []

    def keep(values: Any) -> Any:
        if id(values) not in kept:
            large = isinstance(values, np.ndarray) and values.nbytes > _LARGEST_COPY
            kept[id(values)] = values if large else values.copy()
            if large:
                watched.append((values, survey(values)))
        return kept[id(values)]

    arrays = [v.data for v in graph.roots if isinstance(v, Constant) and np.ndim(v.data)]
    frozen = {id(values): keep(values) for values in arrays}
    inputs = {var: keep(values) for var, values in live.inputs.items()}
    return Binding(graph, inputs, frozen, live.coords, tuple(watched))
