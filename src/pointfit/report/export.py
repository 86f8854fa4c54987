"""A fit as an ArviZ DataTree."""

from typing import Any

import numpy as np
import xarray as xr

from pointfit.errors import ModelError, listing
from pointfit.estimation.fitting import Seed, generator
from pointfit.estimation.progress import progress
from pointfit.estimation.result import Fit
from pointfit.graph.labels import Axes, as_dataset
from pointfit.inference.covariance import chosen
from pointfit.inference.draws import (
    approximate_posterior,
    pointwise_loglik,
    require_room,
    usual_names,
)
from pointfit.inference.uncertainty import Uncertainty
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.objective.request import names_in


def to_arviz(
    fit: Fit,
    using: Uncertainty | None = None,
    draws: int = 4000,
    *,
    var_names: Any = None,
    log_likelihood: bool = False,
    random_seed: Seed = None,
) -> xr.DataTree:
    """Independent draws from the fit's approximation, as one chain that ArviZ and PyMC accept.

    The draws are normal on the unconstrained scale, so they respect every support. A value on a
    boundary stays there, and an unidentified one is NaN. With a bootstrap, they are its refits.

    Parameters
    ----------
    var_names : list of str, optional
        By default, the free variables and Deterministics of up to 1,000 values.
    log_likelihood : bool
        Add the pointwise log-likelihood.
    """
    if not (isinstance(draws, int | np.integer) and draws >= 1):
        raise ModelError(f"`draws` must be a whole number from 1 up, not {draws!r}.")
    solution, using = fit.solution("pf.to_arviz"), chosen(fit, using)
    problem = solution.problem
    names = usual_names(problem) if var_names is None else names_in(var_names)
    if unknown := set(names) - set(problem.reported):
        raise ModelError(
            f"`var_names` names {listing(unknown)}, but the fit has {listing(problem.reported, 12)}."
        )
    require_room(draws, len(solution.x))
    with progress("Drawing", True):
        points = _possible_points(problem, using, draws, generator(random_seed))
        groups = {"posterior": approximate_posterior(solution, points, names)}
        if log_likelihood:
            groups["log_likelihood"] = pointwise_loglik(problem, points)
    marks = {
        "inference_library": "pointfit",
        "approximation": f"{using.kind}, around the {fit.objective}",
    }
    groups["posterior"].attrs |= marks | {"status": fit.status}
    containers = {
        name: problem.binding.inputs.get(var) for name, var in problem.graph.containers.items()
    }
    responses = {own.data for own in problem.graph.observed.values()}
    constants = {
        n: v
        for n, v in containers.items()
        if isinstance(v, np.ndarray) and problem.graph.containers[n] not in responses
    }
    for group, arrays in (
        ("observed_data", problem.binding.responses),
        ("constant_data", constants),
    ):
        if arrays:
            groups[group] = _data_group(problem, arrays)
    return xr.DataTree.from_dict(groups)


def _possible_points(
    problem: Problem, using: Uncertainty, count: int, rng: np.random.Generator
) -> Array:
    """Draws that pass any walls which no transform enforces."""
    points = using.points(count, rng)
    parts = [
        p.term
        for p in problem.assembly.joint.parts
        if not p.is_likelihood or p.term.count * count < 1e7
    ]
    if not problem.assembly.joint.corners(points[0]):
        return points
    kept, wanted = [], len(points)
    for _ in range(20):
        possible = np.all(
            [np.isfinite(term.rows_of_many(points)).all(1) for term in parts]
            or [np.ones(len(points), bool)],
            axis=0,
        )
        kept.append(points[possible])
        if sum(map(len, kept)) >= wanted:
            return np.vstack(kept)[:wanted]
        points = using.points(count, rng)
    raise ModelError(
        "Almost no normal draws fall inside the support, so this fit has no useful approximation."
    )


def _data_group(problem: Problem, arrays: dict[str, Array]) -> xr.Dataset:
    dims, coords = problem.graph.dims, problem.binding.coords
    # A view, so that nothing done to the result can reach the fit's own data.
    views = {name: np.atleast_1d(array).view() for name, array in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    return as_dataset(
        {name: Axes.of(name, v.shape, dims.get(name, ()), coords) for name, v in views.items()},
        views,
    )
