"""`fit`: from a PyMC model to a certified maximum."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm

from pointfit.errors import ModelError
from pointfit.maximisation import maximise
from pointfit.model.inputs.arguments import by_name
from pointfit.objective.request import Request, names_in
from pointfit.optimize.progress import progress
from pointfit.optimize.setup import build_problem
from pointfit.result import Fit

type Seed = int | np.random.Generator | None


def fit(
    model: pm.Model | None = None,
    *,
    flat: bool | Sequence[str] = False,
    fixed: Mapping[Any, Any] | None = None,
    integrate: Sequence[str] | None = None,
    quadrature: int | None = None,
    potentials: Mapping[str, str] | None = None,
    weights: Any = None,
    data: object = None,
    initvals: Mapping[Any, Any] | None = None,
    starts: int | None = None,
    jacobian: bool = False,
    jeffreys: bool = False,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Fit:
    """Find the MLE if every prior is flat, and otherwise the MAP.

    Parameters
    ----------
    model : pymc.Model, optional
        By default, the model of the enclosing ``with`` block. It is never changed.
    flat : bool or list of str
        Drop all priors, or the named ones, and keep their supports.
    fixed : dict, optional
        Hold variables or elements at these values, as in ``{"sigma": 1.0, "beta[2]": 0.0}``.
    integrate : list of str, optional
        Random effects, missing values or discrete unknowns to integrate out. An empty list
        asks for the joint local mode of a hierarchical model.
    quadrature : int, optional
        Gauss-Hermite points for each integrated effect; 1 is the Laplace approximation. By
        default, the integral is made as accurate as the estimates need.
    potentials : dict, optional
        Whether each Potential is ``"likelihood"`` or ``"prior"``. Needed beside observed variables.
    weights : array or dict of arrays, optional
        A frequency weight for each row, or such weights by observed variable.
    data : dict or DataFrame, optional
        New values for ``pm.Data`` containers or observed variables: NumPy, pandas, polars, Arrow,
        xarray or Dask. Labelled values are matched to the model's coordinates, here and in
        `fixed`, `initvals` and `weights`.
    initvals : dict, optional
        A starting point, on the natural scale.
    starts : int, optional
        How many starts to try. By default, several unless the objective is known to be concave.
    jacobian : bool
        Find the mode on the unconstrained scale instead.
    jeffreys : bool
        Add the Jeffreys penalty, which is Firth's correction and a remedy for separation.
    random_seed : int or Generator, optional
        Seeds the extra starts. The default is a fixed seed, so that fits repeat.
    progressbar : bool
        Show a bar once a fit has run for two seconds.

    Raises
    ------
    ModelError
        If the model or data cannot be fitted as asked.
    FitError
        If no maximum can be certified.
    """
    if starts is not None and not (isinstance(starts, int | np.integer) and starts >= 1):
        raise ModelError(f"`starts` must be a whole number from 1 up, not {starts!r}.")
    request = Request(
        flat=bool(flat) if isinstance(flat, bool | np.bool_ | None) else names_in(flat),
        fixed=copy.deepcopy(by_name(fixed, "`fixed`")),
        integrate=None if integrate is None else names_in(integrate),
        potentials=by_name(potentials, "`potentials`"),
        weights=copy.deepcopy(by_name(weights) if isinstance(weights, Mapping) else weights),
        jacobian=jacobian,
        jeffreys=jeffreys,
        quadrature=quadrature,
    )
    with progress("Fitting", progressbar):
        problem = build_problem(model, request, data)
        problem.reject_missing_levels()
        # New data for a model that has been fitted before are a refit, which Newton does alone.
        is_refit = data is not None and problem.graph.memo.get("fitted", False)
        given = by_name(initvals, "`initvals`")
        return maximise(problem, given, starts, generator(random_seed), is_refit)


def generator(seed: Seed) -> np.random.Generator:
    return np.random.default_rng(0 if seed is None else seed)
