"""A fit as an ArviZ DataTree."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError, listing
from pointfit.fit import Seed, generator
from pointfit.inference.bootstrap import Bootstrap
from pointfit.inference.covariance import Covariance, chosen
from pointfit.inference.draws import (
    SAMPLE_DIMS,
    approximate_posterior,
    pointwise_loglik,
    require_room,
    usual_names,
    with_sample_coords,
)
from pointfit.inference.quantities import resolve
from pointfit.inference.uncertainty import Uncertainty
from pointfit.model.formula.design import DESIGNS
from pointfit.model.inputs.labels import Axes, as_dataset
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.objective.request import names_in
from pointfit.optimize.progress import progress
from pointfit.report.netcdf import without_slashes
from pointfit.report.summary import require_fit
from pointfit.result import Fit

DATA_GROUPS = ("observed_data", "constant_data")
_MOST_CHECKED = 10**7  # rows times draws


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

    The draws are normal on the unconstrained scale, so they respect every support; integrated
    effects are normal given the rest. A value on a boundary stays there, and an unidentified one
    is NaN. With a bootstrap, they are its refits. A fit that was loaded without its model gives
    the draws in its file.

    Parameters
    ----------
    using : Covariance, Profile or Bootstrap, optional
        The source of the draws. By default, the fit's own covariance.
    var_names : list of str, optional
        By default, the free variables and Deterministics of up to 1,000 values.
    log_likelihood : bool
        Add the pointwise log-likelihood.
    """
    require_fit(fit, "pf.to_arviz")
    require_count(draws)
    if fit.state is None and using is None and not log_likelihood:
        groups = _stored_groups(fit, draws, var_names)
    else:
        groups = drawn_groups(fit, using, draws, var_names, log_likelihood, random_seed)
        groups |= data_groups(fit.solution("pf.to_arviz").problem)
    return xr.DataTree.from_dict({name: without_slashes(own) for name, own in groups.items()})


def require_count(draws: object) -> None:
    if not (isinstance(draws, int | np.integer) and draws >= 1):
        raise ModelError(f"`draws` must be a whole number from 1 up, not {draws!r}.")


def _known(var_names: Any, available: Iterable[object]) -> list[str]:
    names, available = list(names_in(var_names)), list(available)
    if unknown := [name for name in names if name not in available]:
        raise ModelError(
            f"`var_names` names {listing(unknown)}, but the fit has {listing(available, 12)}."
        )
    return names


def _stored_groups(fit: Fit, draws: int, var_names: Any) -> dict[str, xr.Dataset]:
    if "posterior" not in fit.stored:
        raise ModelError("The file holds no draws. Load the fit with pf.load(path, model).")
    posterior = fit.stored["posterior"].isel(draw=slice(draws))
    if (count := posterior.sizes["draw"]) < draws:
        warnings.warn(
            f"The file holds only {count} draws. For more, use pf.load(path, model).", stacklevel=3
        )
    if var_names is not None:
        posterior = posterior[_known(var_names, posterior)]
    groups = {"posterior": posterior} | {n: fit.stored[n] for n in DATA_GROUPS if n in fit.stored}
    return {name: group.copy(deep=True) for name, group in groups.items()}


def drawn_groups(
    fit: Fit,
    using: Uncertainty | None,
    draws: int,
    var_names: Any = None,
    log_likelihood: bool = False,
    random_seed: Seed = None,
) -> dict[str, xr.Dataset]:
    """The `posterior` group, and `log_likelihood` if it is wanted."""
    solution, using = fit.solution("pf.to_arviz with these options"), chosen(fit, using)
    problem, rng = solution.problem, generator(random_seed)
    names = usual_names(problem) if var_names is None else _known(var_names, problem.reported)
    if (design := DESIGNS.get(problem.graph)) and var_names is None:
        names = list(dict.fromkeys([*names, *design.needed]))
    require_room(draws, len(solution.x))
    with progress("Drawing", True):
        if isinstance(using, Bootstrap):
            points = using.points(draws, rng)
            posterior = _refits(solution, using, names)
        elif isinstance(using, Covariance) and using.findings:
            if log_likelihood:
                raise ModelError(f"`log_likelihood` needs draws of everything. {using.findings[0]}")
            # An error that this covariance lacks must not pass for a small one.
            spread = FactoredCovariance(
                using.spread.root, using.spread.factor, using.spread.carrier
            )
            points = _possible_points(problem, Covariance(fit, using.kind, spread), draws, rng)
            lacking = using.se[names].isnull()
            if not fit.description.is_sampled:  # whose own errors may be the lacking ones
                lacking &= fit.se[names].notnull()
            posterior = approximate_posterior(solution, points, names).where(~lacking)
        else:
            points = _possible_points(problem, using, draws, rng)
            posterior = approximate_posterior(solution, points, names)
        if design:  # Bambi reads the groups from the last axis
            posterior = posterior.transpose(
                ..., *(d for d in posterior.dims if "__factor_dim" in str(d))
            )
        groups = {"posterior": posterior}
        if log_likelihood:
            groups["log_likelihood"] = pointwise_loglik(problem, points)
    posterior.attrs |= {
        "inference_library": "pointfit",
        "approximation": f"{using.kind}, around the {fit.objective}",
        "status": fit.status,
    }
    return groups


def _refits(solution: Solution, using: Bootstrap, names: list[str]) -> xr.Dataset:
    """Each refit as the bootstrap read it: an infinite one is inf, not where its search stopped."""
    axes = solution.problem.parameters.axes
    require_room(len(using.succeeded), sum(axes[name].size for name in names))
    pairs = zip(names, resolve(solution, names, "var_names"), strict=True)
    values = {name: using.values(quantity)[using.succeeded][None] for name, quantity in pairs}
    return with_sample_coords(as_dataset(axes, values, SAMPLE_DIMS))


def _possible_points(
    problem: Problem, using: Uncertainty, count: int, rng: np.random.Generator
) -> Array:
    """Draws that pass any walls which no transform enforces."""
    points, joint = using.points(count, rng), problem.assembly.joint
    if not joint.breakpoints(points[0]):
        return points
    terms = [
        part.term
        for part in joint.parts
        if not part.is_likelihood or part.term.count * count < _MOST_CHECKED
    ]
    kept = []
    for _ in range(20):
        possible = np.ones(count, bool)
        for term in terms:
            possible &= (term.rows_of_many(points) > -np.inf).all(1)
        kept.append(points[possible])
        if sum(map(len, kept)) >= count:
            return np.vstack(kept)[:count]
        points = using.points(count, rng)
    raise ModelError(
        "Almost no normal draws fall inside the support, so this fit has no useful approximation."
    )


def data_groups(problem: Problem) -> dict[str, xr.Dataset]:
    """The responses and the other `pm.Data` containers, where they are arrays in memory."""
    if problem.is_partitioned:
        return {}
    graph, binding = problem.graph, problem.binding
    responses = {own.data for own in graph.observed.values()}
    constants = {
        n: binding.inputs.get(v) for n, v in graph.containers.items() if v not in responses
    }
    groups = [_labelled(problem, arrays) for arrays in (binding.responses, constants)]
    return {name: group for name, group in zip(DATA_GROUPS, groups, strict=True) if group}


def _labelled(problem: Problem, arrays: Mapping[str, Any]) -> xr.Dataset:
    dims, coords = problem.graph.dims, problem.binding.coords
    # A view, so that nothing done to the result can reach the fit's own data.
    views = {n: np.atleast_1d(a).view() for n, a in arrays.items() if isinstance(a, np.ndarray)}
    for view in views.values():
        view.flags.writeable = False
    axes = {name: Axes.of(name, v.shape, dims.get(name, ()), coords) for name, v in views.items()}
    return as_dataset(axes, views)
