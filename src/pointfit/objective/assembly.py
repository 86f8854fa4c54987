"""Puts a model's terms together into its joint density, each in its role."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pointfit.errors import ModelError, listing
from pointfit.model.inputs.binding import Binding
from pointfit.model.parameters import Parameters
from pointfit.model.recursions.bodies import carries_data, recursions_behind
from pointfit.model.structure import Declared
from pointfit.numerics.types import Array
from pointfit.objective.joint import Joint, Part
from pointfit.objective.priors import prior_parts
from pointfit.objective.request import Request
from pointfit.objective.row_layout import RowLayout, as_one_table, find_layout, weighted
from pointfit.terms.base import Term
from pointfit.terms.factory import TermFactory
from pointfit.terms.increments import by_step
from pointfit.terms.recursion import RecursionTerm

_SEPARATE_SAMPLES = (
    "The observed variables are separate samples, but rows on Dask are read as one table. Fit "
    "data that are in memory, or stack the samples into one variable."
)


@dataclass(frozen=True)
class Assembly:
    """A joint density, with the role that each variable plays in it."""

    joint: Joint
    nobs: float
    used: tuple[str, ...]  # priors that shape the objective
    dropped: tuple[str, ...]
    flat: tuple[str, ...]
    indivisible: tuple[str, ...]  # likelihood terms that are not sums over independent rows
    layout: RowLayout
    ordered: tuple[str, ...] = ()  # likelihood terms whose units are the steps of a series

    @cached_property
    def first_unit(self) -> Mapping[str, int]:
        return self.layout.first_unit


def factory_for(binding: Binding, parameters: Parameters) -> TermFactory:
    inputs = parameters.values(parameters.start) | dict(binding.inputs)
    values = binding.evaluator(inputs, parameters.offsets)
    return TermFactory(values, parameters.offsets, parameters.size, binding.graph.memo)


def _has_a_row_each(term: Term, own: Declared, binding: Binding) -> bool:
    """Whether a recursion gives each observation its density, given the earlier ones."""
    return isinstance(term, RecursionTerm) and term.count == binding.inputs[own.value].size


def _is_ordered(part: Part, density: Variable, factory: TermFactory) -> bool:
    """Whether a recursion carries data from one unit to the next."""
    if not any(map(carries_data, recursions_behind(density, factory.values))):
        return False
    series = part.term.staged.series() if isinstance(part.term, RecursionTerm) else None
    if series is None:
        return True
    unit_of_series = np.zeros(series.max() + 1, int)
    unit_of_series[series] = part.unit_index
    return not np.array_equal(unit_of_series[series], part.unit_index)


def _rows_of(
    name: str, pieces: list[tuple[Term, tuple[int, ...]]], factory: TermFactory, binding: Binding
) -> tuple[int, list[Array | int], bool]:
    """How many independent rows a likelihood term has, and which one each piece's rows are in."""
    own, shapes = binding.graph.observed.get(name), [shape for _, shape in pieces]
    shape = factory.values.shape(binding.graph.densities[name])
    if len(shapes) == 1 and (own is None or _has_a_row_each(pieces[0][0], own, binding)):
        shape = shapes[0]
    entangled = own is not None and own.present and own.rv.owner.op.ndim_supp > 0
    if own is not None and own.present and not entangled:
        mask, *_ = map(factory.values.value, own.present)
        if mask.dtype == bool and np.count_nonzero(mask) == math.prod(shape):
            return len(mask), [np.nonzero(mask)[0]] * len(shapes), True
    if not shape or entangled:
        alone = own is not None and binding.inputs[own.value].size == 1
        return 1, [np.zeros(math.prod(piece), int) for piece in shapes], alone
    units = [
        0 if math.prod(piece) == shape[0] else np.repeat(np.arange(piece[0]), math.prod(piece[1:]))
        for piece in shapes
    ]
    return shape[0], units, True


def assemble_joint(
    binding: Binding, parameters: Parameters, request: Request, partitioned: bool = False
) -> Assembly:
    graph, factory = binding.graph, factory_for(binding, parameters)
    potentials = [n for n in graph.potential_sources if request.role(graph, n) == "likelihood"]
    pieces = {
        name: factory.pieces(graph.densities[name]) for name in [*graph.observed, *potentials]
    }
    pieces |= {name: [by_step(*pieces[name][0])] for name in potentials if len(pieces[name]) == 1}
    layout = {name: _rows_of(name, own, factory, binding) for name, own in pieces.items()}
    tables = find_layout(binding, {name: length for name, (length, _, _) in layout.items()})
    tables = as_one_table(tables, _SEPARATE_SAMPLES) if partitioned else tables
    if partitioned and request.weights is not None:
        weights: Array | None = request.weights
    else:
        tables, weights = weighted(tables, binding, request.weights)
    first, units = tables.first_unit, tables.units

    parts, nobs = [], 0.0
    for name, own in pieces.items():
        rows = zip(own, layout[name][1], strict=True)
        parts += [Part(name, term, first[name] + unit) for (term, _), unit in rows]
        nobs += _observations(name, binding, factory, parts[-1], layout[name], first[name], weights)
    if graph.observed and not nobs:
        raise ModelError(f"{listing(f'`{n}`' for n in graph.observed)} has no observations to fit.")
    priors, constant, roles = prior_parts(factory, binding, parameters, request)
    return Assembly(
        Joint(parts + priors, parameters.size, units, weights, constant),
        nobs or math.nan,
        tuple(roles["used"]),
        tuple(roles["dropped"]),
        tuple(roles["flat"]),
        tuple(name for name, (_, _, divisible) in layout.items() if not divisible),
        tables,
        tuple(
            part.name for part in parts if _is_ordered(part, graph.densities[part.name], factory)
        ),
    )


def _observations(
    name: str,
    binding: Binding,
    factory: TermFactory,
    last: Part,
    layout: tuple[int, Any, bool],
    first: int,
    weights: Array | None,
) -> float:
    """One for each element of the density; but one continuous series counts by its length."""
    own, (length, _, divisible) = binding.graph.observed.get(name), layout
    weight = length if weights is None else weights[first : first + length].sum()
    if not divisible:
        return float(
            weight
            * (0 if own is None else 1 if own.is_discrete else binding.inputs[own.value].size)
        )
    if own is None or own.present or _has_a_row_each(last.term, own, binding):
        row_weights = last.row_weights(weights)
        return float(last.term.count if row_weights is None else row_weights.sum())
    return float(weight * factory.values.size(binding.graph.densities[name]) / max(length, 1))
