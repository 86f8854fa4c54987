"""From the user's `fixed` and `initvals` to an objective to search and a possible point on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import pointfit.tolerances as tol
from pointfit.errors import ModelError, listing
from pointfit.model.inputs.binding import as_numbers, first_rows
from pointfit.model.inputs.covariates import reject_unusable
from pointfit.model.parameters import EDGE
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import Constraint, RestrictedObjective
from pointfit.optimize.starts import find_feasible


def fixed_values(problem: Problem) -> dict[str, dict[int, float]]:
    """The value of each held element, by variable and flat position."""
    held: dict[str, dict[int, float]] = {}
    for label, value in problem.request.fixed.items():
        name, positions = problem.locate(label, "fixed")
        if label == name:
            values = problem.parameters.shaped(name, value, "fixed").ravel()
        else:
            values = np.ravel(as_numbers(value, f"`{label}` in `fixed`")).astype(float)
        if len(values) != len(positions) or np.isnan(values).any():
            raise ModelError(
                f"`{label}` in `fixed` needs {len(positions)} number(s), not {value!r}."
            )
        held.setdefault(name, {}).update(zip(positions.tolist(), values.tolist(), strict=True))
    return held


def restrict_problem(problem: Problem, x: Array) -> RestrictedObjective:
    parameters, graph = problem.parameters, problem.graph
    held, constraints = [problem.objective.latent.coordinates], []
    for name, elements in fixed_values(problem).items():
        own, term = graph.unknowns.get(name), problem.quantity(name)
        if own is not None and own.is_discrete:
            continue
        positions, targets = np.array(list(elements)), np.array(list(elements.values()))
        span = parameters.spans.get(name, np.empty(0, int))
        self_contained = own is not None and np.isin(term.depends, span).all()
        elementwise = own is not None and getattr(own.transform, "ndim_supp", 0) == 0
        low, high = problem.support(name, x)
        if self_contained and (elementwise or len(positions) == term.count):
            natural = term.rows(x)
            natural[positions] = targets
            shaped = {name: natural.reshape(parameters.axes[name].shape)}
            x = parameters.place(problem.binding, x, shaped, "fixed", edges=True)
            held.append(span[positions] if elementwise else span)
        elif np.isin(term.depends, problem.objective.latent.coordinates).any():
            raise ModelError(f"`{name}` depends on integrated effects, so it cannot be in `fixed`.")
        else:
            # A constraint cannot reach the very end of a support, but it can get within rounding.
            inset = np.exp(-EDGE) * (
                (targets == low[positions]) * 1.0 - (targets == high[positions])
            )
            constraints.append(Constraint(term.take(positions), targets + inset))
    free = np.setdiff1d(np.arange(parameters.size), np.concatenate(held))
    restricted = RestrictedObjective(problem.objective, x, free, parameters.stride)
    if not constraints:
        return restricted
    rng = np.random.default_rng(0)
    for size in (0.0, 0.1, 1.0, 1.0, 3.0, 3.0):
        start = x.copy()
        start[free] += size * rng.standard_normal(len(free))
        found = restricted.constrained(start, constraints)
        if found is not None and all(
            np.allclose(c.term.rows(found.origin), c.target, 1e-8, 1e-10) for c in constraints
        ):
            return found
    raise ModelError(
        f"The values in `fixed` ({listing(problem.request.fixed)}) cannot all hold inside the "
        "support."
    )


def prepare(problem: Problem, initvals: Mapping[str, Any]) -> tuple[RestrictedObjective, Array]:
    """The objective to search, and a start on it with a positive density.

    For a concave or very costly objective, a subsample vouches for the start. If no maximum is then
    found, `feasible_start` says why.
    """
    parameters = problem.parameters
    reject_unusable(problem.binding)
    restricted = restrict_problem(
        problem, parameters.place(problem.binding, parameters.start, initvals, "initvals")
    )
    z, objective = restricted.origin[restricted.free], restricted.objective
    traits = objective.traits
    is_costly = traits.work > tol.SEARCH_BUDGET or len(objective.latent.coordinates) > 0
    if (traits.is_concave or is_costly) and not traits.reads_disk:
        samples = objective.units.subsamples()
        if samples and np.isfinite(restricted.on(samples[0])(z, 0).value):
            return restricted, z
    return restricted, feasible_start(problem, restricted)


def feasible_start(problem: Problem, restricted: RestrictedObjective) -> Array:
    """A point at which every row in memory is possible, or else a refusal that names some."""
    with problem.at_hand() as objective:
        return _feasible_start(problem, restricted.on(objective))


def _feasible_start(problem: Problem, restricted: RestrictedObjective) -> Array:
    z, spans = restricted.origin[restricted.free], list(problem.parameters.spans.values())
    if np.isfinite(restricted(z, 0).value):
        return z
    reject_unusable(problem.binding, infinite=True)
    _reject_if_impossible(problem, restricted, z, whatever_the_parameters=True)
    for sample in restricted.objective.units.subsamples()[:1]:
        z = find_feasible(restricted.on(sample), z, spans)
    z = find_feasible(restricted, z, spans)
    _reject_if_impossible(problem, restricted, z)
    return z


def _reject_if_impossible(
    problem: Problem,
    restricted: RestrictedObjective,
    z: Array,
    whatever_the_parameters: bool = False,
) -> None:
    if np.isfinite(restricted(z, 0).value):
        return
    x = restricted.point(z)
    for part, weights in zip(
        problem.assembly.joint.parts, problem.assembly.joint.row_weights, strict=True
    ):
        bad = part.impossible_rows() if whatever_the_parameters else ~np.isfinite(part.term.rows(x))
        bad = bad if weights is None else bad & (weights > 0)
        if not bad.any():
            continue
        if not part.is_likelihood:
            raise ModelError(
                f"The prior or Potential `{part.name}` has zero density at every point that was "
                "tried. Check its parameters and any `fixed` values, or give `initvals` inside "
                "its support."
            )
        first = problem.assembly.first_unit[part.name]
        rows = np.bincount(part.unit_index[bad] - first) > 0
        raise ModelError(
            f"`{part.name}` has zero or undefined density in {first_rows(rows)} at every point "
            "that was tried: those values lie outside the support of its distribution. Correct "
            "or drop them, or choose another distribution; if they are possible, give `initvals`."
        )
    if not whatever_the_parameters:
        raise ModelError(
            "The integrated likelihood is zero or undefined at every point that was tried. Check "
            "that the data are possible and that the effects have a density, or give `initvals`."
        )
