"""The data that a likelihood conditions on: what they are called, and whether they are usable."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from scipy import sparse

from pointfit.errors import ModelError
from pointfit.model.axes.axis_map import axis_map
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.steps import has_plain_steps, step_of
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.frames import first_rows
from pointfit.model.inputs.indices import index_arrays
from pointfit.model.ops import kind_of
from pointfit.numerics.types import Array


def _arrays(
    binding: Binding, sources: list[Variable], blockers: list[Variable] | None = None
) -> Iterator[tuple[Variable, Array]]:
    roots = set(binding.graph.roots)
    for var in ancestors(sources, blockers):
        if var in roots:
            values = var.data if isinstance(var, Constant) else binding.inputs[var]
            if np.ndim(values):
                yield var, binding.frozen.get(id(values), values)


def _describe(var: Variable, values: Array) -> str:
    return var.name or f"an unnamed array of shape {values.shape}"


def covariates(binding: Binding) -> list[str]:
    """Arrays with an entry for each observation that are not themselves modelled."""
    graph, responses = binding.graph, list(binding.responses.values())
    values = binding.evaluator()
    lengths = {len(response) for response in responses if response.ndim}
    masks = [values.value(part) for own in graph.observed.values() for part in own.present or ()]
    lengths |= {len(mask) for mask in masks}
    sources = [own.rv for own in graph.observed.values()]
    blockers = [own.rv for own in graph.unknowns.values()]
    found = []
    for var, array in _arrays(binding, sources, blockers):
        if lengths.intersection(array.shape) and not (masks and array.dtype == bool):
            modelled = any(array.shape == r.shape and np.array_equal(array, r) for r in responses)
            if not modelled and (
                sparse.issparse(array) or (array[-1] != array[0]).any() or np.ptp(array * 1.0)
            ):
                found.append(var)
    names = list(dict.fromkeys(var.name for var in found if var.name))
    unnamed = sum(not var.name for var in found)
    return names + [f"{'other ' * bool(names)}covariates"] * bool(unnamed)


def reject_unusable(binding: Binding, infinite: bool = False) -> None:
    """Refuse NaN in the data; and inf, which a bound may hold, once it has proved harmful."""
    graph = binding.graph
    terms = {name: graph.densities[name] for name in [*graph.observed, *graph.potential_sources]}
    terms |= {name: graph.densities[name] for name in graph.relevant}
    seen = set()
    for name, term in terms.items():
        for var, array in _arrays(binding, [term]):
            # A lone unnamed NaN is PyTensor's own stand-in for a failed factorisation.
            if var in seen or array.dtype.kind != "f" or (array.size == 1 and not var.name):
                continue
            seen.add(var)
            with np.errstate(all="ignore"):
                if binding.is_known_finite(array) or np.isfinite(array.sum()):
                    continue
            array = np.asarray(array.sum(1)) if sparse.issparse(array) else array
            bad = np.isinf(array) if infinite else np.isnan(array)
            if bad.any() and not _is_guarded(term, var, "IsInf" if infinite else "IsNan"):
                raise ModelError(
                    f"`{name}` depends on {_describe(var, array)}, which has "
                    f"{'inf' if infinite else 'NaN'} in {first_rows(bad)}. Drop or correct those "
                    "rows, or model the covariate as an observed variable."
                )


def reject_missing_levels(binding: Binding, values: Evaluator) -> None:
    """pandas codes a missing level as -1, which NumPy reads as the last one.

    An index that holds -1 but not the last position may mean it, as with a padded table.
    """
    graph = binding.graph
    for name in [*graph.observed, *graph.potential_sources, *graph.relevant]:
        for table, axis, index in index_arrays([graph.densities[name]]):
            if (
                graph.unknowns_behind([index])
                or (picks := values.value(index)).min(initial=0) != -1
            ):
                continue
            own, missing = graph.observed.get(name), picks == -1
            if own is not None and own.present and own.present[0].dtype == "bool":
                axes = axis_map(graph)
                if axes.of((index, 0)) == axes.rows_of(name):
                    present = values.value(own.present[0])
                    missing[~present.reshape(len(present), -1).any(1)] = False
            if missing.any() and picks.max() == values.shape(table)[axis] - 1:
                source = next((v.name for v in ancestors([index]) if v.name), None)
                raise ModelError(
                    f"The index {f'`{source}`' if source else f'in `{name}`'} has -1 in "
                    f"{first_rows(missing)}, which is pandas' code for a missing level and would "
                    f"be read as level {picks.max()}. Drop those rows or give them a level."
                )


def _is_guarded(term: Variable, var: Variable, test: str) -> bool:
    """Whether the model itself tests the array for such values, or uses it as a bound."""
    tests = {test} | ({"LT", "LE", "GT", "GE", "EQ"} if test == "IsInf" else set())
    scans = (node for node in toposort([term]) if isinstance(node.op, Scan))
    steps = ((step_of(node), node) for node in scans if has_plain_steps(node))
    return any(
        var in node.inputs and kind_of(node.outputs[0]).__name__ in tests
        for node in toposort([term])
    ) or any(
        _is_guarded(result, element, test)
        for step, node in steps
        for element, (array, _) in step.reads.items()
        if array.owner is not node and var in ancestors([array])
        for result in step.results
    )
