"""`fit`: from a PyMC model to a certified maximum."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm

from pointfit.conclusion import conclude
from pointfit.diagnose.aliasing import redundant_coefficients
from pointfit.diagnose.reml_coefficients import rule_for_coefficients
from pointfit.diagnose.reml_failures import is_receding, reject_collinearity, reject_separation
from pointfit.diagnose.roles import hierarchical_effects, reml_coefficients
from pointfit.errors import FitError, ModelError
from pointfit.maximisation import maximise
from pointfit.model.formula.design import DESIGNS
from pointfit.model.formula.entry import pymc_model
from pointfit.model.inputs.arguments import by_name
from pointfit.model.inputs.sampling_weights import with_mean_one
from pointfit.model.structure import read_model
from pointfit.objective.problem import Problem
from pointfit.objective.request import Request, names_in, never_maximised
from pointfit.optimize.progress import progress
from pointfit.optimize.search import Outcome
from pointfit.optimize.setup import build_problem
from pointfit.result import Fit
from pointfit.terms.threads import threads_for

if TYPE_CHECKING:
    import bambi

type Seed = int | np.random.Generator | None


def fit(
    model: "pm.Model | bambi.Model | None" = None,
    *,
    flat: bool | Sequence[str] = False,
    fixed: Mapping[Any, Any] | None = None,
    integrate: Sequence[str] | None = None,
    reml: bool = False,
    quadrature: int | None = None,
    potentials: Mapping[str, str] | None = None,
    weights: Any = None,
    sampling_weights: Any = None,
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
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block. It is never changed. Bambi's
        group-specific effects are integrated out unless `integrate` says otherwise.
    flat : bool or list of str
        Drop all priors, or the named ones, and keep their supports.
    fixed : dict, optional
        Hold variables or elements at these values, as in ``{"sigma": 1.0, "beta[2]": 0.0}``.
    integrate : list of str or "auto", optional
        Random effects, missing values or discrete unknowns to integrate out; "auto" finds them.
        An empty list asks for the joint local mode of a hierarchical model.
    reml : bool
        Maximise the restricted likelihood: also integrate out the coefficients that enter the
        mean linearly, under flat priors. Tests then use Student's t. It implies
        ``integrate="auto"`` and ``flat=True``, unless those arguments name variables.
    quadrature : int, optional
        Gauss-Hermite points for each integrated effect; 1 is the Laplace approximation. By
        default, the integral is made as accurate as the estimates need.
    potentials : dict, optional
        Whether each Potential is ``"likelihood"`` or ``"prior"``. Needed beside observed variables.
    weights : array or dict of arrays, optional
        A frequency weight for each row, or such weights by observed variable.
    sampling_weights : array or dict of arrays, optional
        Instead of `weights`, each row's inverse probability of selection, on any scale. The
        errors are then the design-based sandwich.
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
    if sampling_weights is not None:
        if weights is not None:
            raise ModelError("Give `weights` (frequencies) or `sampling_weights`, not both.")
        weights = with_mean_one(sampling_weights)
    model, given = pymc_model(model, data), by_name(initvals, "`initvals`")
    is_auto = isinstance(integrate, str) and integrate == "auto" and "auto" not in model.named_vars
    is_auto |= reml and integrate is None
    if (design := DESIGNS.get(read_model(model))) is not None:
        if integrate is None or is_auto:
            integrate, is_auto = design.effects or None, False
        else:
            integrate = sorted(design.effects_named(names_in(integrate)))
    request = Request(
        flat=bool(flat) if isinstance(flat, bool | np.bool_ | None) else names_in(flat),
        fixed=copy.deepcopy(by_name(fixed, "`fixed`")),
        integrate=None if integrate is None or is_auto else names_in(integrate),
        potentials=by_name(potentials, "`potentials`"),
        weights=copy.deepcopy(by_name(weights) if isinstance(weights, Mapping) else weights),
        jacobian=jacobian,
        jeffreys=jeffreys,
        quadrature=quadrature,
        is_sampled=sampling_weights is not None,
    )
    with progress("Fitting", progressbar), threads_for(0):
        if is_auto or reml:
            request = _completed(request, model, data, given, is_auto, reml)
        problem = build_problem(model, request, data)
        problem.reject_missing_levels()
        # New data for a model that has been fitted before are a refit, which Newton does alone.
        is_refit = data is not None and problem.graph.memo.get("fitted", False)

        def search(own: Problem) -> Fit:
            return maximise(own, given, starts, generator(random_seed), is_refit)

        return _by_reml(problem, search) if problem.reml_names else search(problem)


def _by_reml(problem: Problem, search: Callable[[Problem], Fit]) -> Fit:
    """Its integral over the coefficients is infinite along a repeated column or a separation."""

    def check_separation() -> None:
        plain = problem.without_reml()
        plain = plain.with_request(quadrature=1) if plain.integral else plain
        try:
            findings = search(plain).findings
        except (ModelError, FitError):
            return
        reject_separation(problem, findings)

    if is_receding(problem, problem.parameters.start):
        check_separation()
    try:
        found = search(problem)
    except (ModelError, FitError):
        if not problem.request.aliased and (aliased := redundant_coefficients(problem)):
            return _by_reml(problem.with_request(aliased=aliased), search)
        check_separation()
        reject_collinearity(problem)
        raise
    if is_receding(problem, found.solution("A fit").x):
        check_separation()
    return _with_marginal_coefficients(found)


def _with_marginal_coefficients(found: Fit) -> Fit:
    """The same maximum of a restricted likelihood, with better coefficients if it needs them."""
    solution = found.solution("A fit")
    if (rule := rule_for_coefficients(solution)) is None:
        return found
    problem, top = solution.problem.with_coefficient_rule(rule), solution.maximum
    top = replace(top, restricted=top.restricted.on(problem.objective))
    restricted = solution.restricted.on(problem.objective)
    again = conclude(problem, restricted, Outcome([top], [], solution.initial))
    return replace(again, findings=found.findings, modes=found.modes)


def _completed(
    request: Request,
    model: pm.Model,
    data: object,
    initvals: dict[str, Any],
    finds_effects: bool,
    is_reml: bool,
) -> Request:
    """The request with the names that `integrate="auto"` and `reml=True` stand for."""
    graph, effects = read_model(model), request.integrate or ()
    if finds_effects:
        effects = tuple(name for name in never_maximised(graph) if name not in request.fixed)
    if is_reml:
        request = replace(request, flat=request.flat or True)
    # Only what cannot be maximised over is integrated while the model is being read.
    unavoidable = tuple(
        n for n in effects if n in never_maximised(graph) or n not in graph.unknowns
    )
    plain = replace(request, integrate=unavoidable, quadrature=1)
    problem = build_problem(model, plain, data, for_search=False)
    if finds_effects:
        effects += tuple(hierarchical_effects(problem, initvals))
    if not is_reml:
        return replace(request, integrate=effects or None)
    coefficients = tuple(reml_coefficients(problem, effects))
    if not (coefficients or set(effects) & set(problem.improper)):
        raise ModelError(
            "REML integrates out the coefficients that the mean is linear in, and this model has "
            "none that are free and unbounded. Leave out reml=True."
        )
    flat = request.flat if isinstance(request.flat, bool) else (*request.flat, *coefficients)
    return replace(request, flat=flat, integrate=effects + coefficients, coefficients=coefficients)


def generator(seed: Seed) -> np.random.Generator:
    return np.random.default_rng(0 if seed is None else seed)
