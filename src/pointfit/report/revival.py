"""Joins a saved fit to a model again, once that model is shown to be the one that was fitted."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import sparse

import pointfit.tolerances as tol
from pointfit.diagnose.solution import Solution
from pointfit.errors import FitError, ModelError, listing
from pointfit.maximisation import refit
from pointfit.model.formula.entry import pymc_model
from pointfit.model.inputs.arguments import by_name
from pointfit.model.inputs.frames import read_numbers
from pointfit.model.inputs.labels import Axes, as_dataset
from pointfit.model.inputs.new_data import data_by_name
from pointfit.model.structure import read_model
from pointfit.numerics.types import Array
from pointfit.objective.priors import penalties
from pointfit.objective.problem import Problem
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem
from pointfit.result import Fit

OWN_DATA = "fit_data"
_STATE, _WEIGHTS = "fit_state", "fit_weights"
_ROLES = ("modelled", "parameters", "priors_used", "priors_dropped")
_OVER_PRECISION = 100  # times the precision of an objective that is itself approximate


def tuples_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has only lists."""
    return {key: tuple(item) if isinstance(item, list) else item for key, item in record.items()}


def snapshot(solution: Solution) -> dict[str, xr.Dataset]:
    """The groups from which `revive` can build the problem again, and check that it is the same."""
    problem, weights = solution.problem, solution.problem.request.weights
    # Priors or covariates that happen to agree at the maximum will not agree beside it too.
    aside = solution.covariance.draw(np.random.default_rng(0), 1)[0]
    probes = np.array([solution.maximum.x, solution.maximum.x + aside])
    partitioned = problem.is_partitioned  # its binding is only a sample
    given = {} if partitioned else _own_data(problem)
    request = {f.name: getattr(problem.request, f.name) for f in fields(Request)}
    request["weights"] = "by name" if isinstance(weights, Mapping) else None
    request["fixed"] = {
        key: problem.parameters.shaped(key, held, "fixed") if key in problem.reported else held
        for key, held in problem.request.fixed.items()
    }
    facts = {
        "request": request,
        "layout": _layout(problem),
        "given": list(given),
        "partitioned": partitioned,
    }
    arrays = {
        "points": (("probe", "coordinate"), probes),
        "anchor": ("coordinate", solution.initial),
        "heights": ("probe", [problem.objective.value(x) for x in probes]),
    }
    text = json.dumps(facts, default=lambda value: np.asarray(value).tolist())
    groups = {_STATE: xr.Dataset(arrays, attrs={"facts": text})}
    if weights is not None and not partitioned:
        groups[_WEIGHTS] = _bare(_weights_in_order(problem))
    if in_memory := {name: array for name, array in given.items() if isinstance(array, np.ndarray)}:
        groups[OWN_DATA] = _bare(in_memory).assign_coords(_row_labels(problem, in_memory))
    return groups


def _bare(arrays: Mapping[str, Any]) -> xr.Dataset:
    dims = {n: [f"{n}_dim_{i}" for i in range(np.ndim(array))] for n, array in arrays.items()}
    return xr.Dataset({name: (dims[name], array) for name, array in arrays.items()})


def _weights_in_order(problem: Problem) -> dict[str, Array]:
    """As they were given, but without their labels, which have been matched."""
    given, layout = problem.request.weights, problem.assembly.layout
    columns = layout.by_term(problem.binding, given, "`weights`", read_numbers)
    if isinstance(given, Mapping):
        return columns
    arrays = list(columns.values())
    return {"weights": arrays[0] if len(arrays[0]) == len(given) else np.concatenate(arrays)}


def _row_labels(problem: Problem, names: Iterable[str]) -> dict[str, pd.Index]:
    """The labels that new rows brought with them; the model's own are tuples."""
    return {
        f"{name}_dim_{axis}": labels.to_flat_index().rename(None)
        for name in names
        for axis, dim in enumerate(problem.graph.dims.get(name, ()))
        if isinstance(labels := problem.binding.coords.get(dim), pd.Index)
    }


def _layout(problem: Problem) -> dict[str, int]:
    return {name: len(span) for name, span in problem.parameters.spans.items()}


def _own_data(problem: Problem) -> dict[str, Any]:
    """The fit's data, wherever they differ from those in the model."""
    graph, binding = problem.graph, problem.binding
    pairs = {
        name: (binding.inputs[var], var.get_value(borrow=True))
        for name, var in graph.containers.items()
        if var in binding.inputs
    }
    values = binding.evaluator()
    pairs |= {n: (y, values.value(graph.observed[n].data)) for n, y in binding.responses.items()}
    return {name: ours for name, (ours, theirs) in pairs.items() if not _equal(ours, theirs)}


def _equal(a: Any, b: Any) -> bool:
    if sparse.issparse(a) or sparse.issparse(b):
        return bool(a.shape == b.shape and not (a != b).sum())
    return a is b or np.array_equal(a, b, equal_nan=True)


def revive(saved: Fit, model: pm.Model, data: object, weights: object) -> Fit:
    """The saved numbers, with the state that certifying the saved point gives."""
    state = saved.stored[_STATE]
    facts = json.loads(state.attrs["facts"])
    model = pymc_model(model, data)
    graph = read_model(model)
    kept = by_name(saved.stored.get(OWN_DATA))
    # The file lists all that differed from the model, so the containers behind a response did not.
    behind = set(ancestors([graph.observed[name].data for name in kept if name in graph.observed]))
    unchanged = {n: v.get_value(borrow=True) for n, v in graph.containers.items() if v in behind}
    data = unchanged | kept | data_by_name(graph, model.coords, data)
    request = _request(facts["request"], saved.stored.get(_WEIGHTS))
    try:
        problem = build_problem(
            model,
            request if weights is None else replace(request, weights=weights),
            data,
            for_search=False,
        )
        _require_same_objective(saved, problem, facts["layout"], state)
        try:
            fresh = refit(problem, state["points"].values[0], state["anchor"].values)
        except FitError as error:
            raise ModelError("The saved estimate is not a maximum of this model.") from error
        _require_same_answer(saved, fresh, bool(facts["given"]))
    except ModelError as error:
        remedy = "Give the model and data that were fitted, or load without the model."
        if facts["partitioned"]:
            remedy = "The fit was made on Dask data: pass the same `data=` and any `weights=`."
        elif lacking := [name for name in facts["given"] if name not in data]:
            remedy = (
                f"The fit had its own {listing(lacking)}, which is not in the file: pass `data=`."
            )
        raise ModelError(
            f"The model or data differ from the saved fit's. {error} {remedy}"
        ) from error
    return replace(
        saved,
        estimate=_overlaid(fresh.estimate, saved.estimate),
        se=_overlaid(fresh.se, saved.se),
        t_df=saved.t_df and fresh.t_df and _overlaid(fresh.t_df, saved.t_df),
        lower_bound=fresh.lower_bound,
        upper_bound=fresh.upper_bound,
        state=fresh.state,
        stored={},
    )


def _request(record: Mapping[str, Any], weights: xr.Dataset | None) -> Request:
    arrays = {name: array.values for name, array in ({} if weights is None else weights).items()}
    given = arrays if arrays and record["weights"] else arrays.get("weights")
    return replace(Request(**tuples_in(record)), weights=given)


def _require_same_objective(
    saved: Fit, problem: Problem, layout: Mapping[str, int], state: xr.Dataset
) -> None:
    if list(layout.items()) != list(_layout(problem).items()):
        theirs, ours = (
            listing((f"{name} ({size})" for name, size in sizes.items()), 12)
            for sizes in (_layout(problem), layout)
        )
        raise ModelError(f"Its free variables and their sizes are {theirs}, not {ours}.")
    if problem.digest != saved.description.data_digest:
        raise ModelError(f"The observations of {listing(saved.description.modelled)} are others.")
    rtol, atol = tol.SAME_AS_SAVED
    rtol = max(rtol, _OVER_PRECISION * problem.objective.traits.precision)
    for x, known in zip(state["points"].values, state["heights"].values, strict=True):
        height = problem.objective.value(x)
        # Format 1 was also written before densities were normalised.
        added = sum(part.term.evaluate(x, 0).value for part in problem.normalisation.parts)
        if not np.isclose([height, height - added], known, rtol, atol, True).any():
            raise ModelError(
                f"Its objective is {height:.12g} at a point where the saved one was {known:.12g}, "
                "so a prior, a covariate or a formula has changed."
            )


def _require_same_answer(saved: Fit, fresh: Fit, with_data: bool) -> None:
    """Not the status or errors: the objective fixes them, and a later version may judge better."""
    problem = fresh.solution("Loading").problem
    penalised = set(penalties(problem.graph, problem.request))  # once listed among the priors
    for role in _ROLES:
        theirs, ours = (getattr(fit.description, role) for fit in (fresh, saved))
        if set(theirs) - penalised != set(ours) - penalised:
            raise ModelError(f"Its {role} are ({listing(theirs)}), not ({listing(ours)}).")
    about = saved.description
    for name, estimate in saved.estimate.items():
        if name not in fresh.estimate:
            raise ModelError(f"It has no `{name}`.")
        ours, theirs = Axes.of_array(estimate), Axes.of_array(fresh.estimate[name])
        # Rows that came as `data=` may have been saved under the labels of those they replaced.
        is_by_row = with_data and name not in (*about.parameters, *about.integrated)
        if ours.dims != theirs.dims or not (is_by_row or ours.labels == theirs.labels):
            raise ModelError(f"It labels `{name}` as {listing(theirs.labels, 3)}.")
        se = saved.se[name].values
        rounding = tol.SAME_EXACT_VALUE[0] * np.abs(estimate.values) + tol.SAME_EXACT_VALUE[1]
        moved = (
            np.abs(fresh.estimate[name].values - estimate.values)
            > tol.NEAR_THE_SAVED * se + rounding
        )
        if moved.any():
            raise ModelError(f"It gives `{name}` another estimate.")


def _overlaid(fresh: xr.Dataset, saved: xr.Dataset) -> xr.Dataset:
    """The saved values under the model's labels; what the file left out is computed as usual."""
    axes = {str(name): Axes.of_array(fresh[name]) for name in saved}
    return fresh.assign(as_dataset(axes, {name: saved[name].values for name in axes}).data_vars)
