"""Choosing between models: information criteria, leave-one-out and the evidence.

With l the log-likelihood, k its degrees of freedom, and A and B the sandwich's bread and meat:

    AICc           AIC + 2 k (k + 1) / (n - k - 1)
    TIC            2 trace(A^-1 B) - 2 l
    log evidence   by Laplace's method, log p(y, mode) + k log(2 pi) / 2 - log det(A) / 2
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, overload

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

import pointfit.tolerances as tol
from pointfit.diagnose.information import covariance_root
from pointfit.diagnose.sandwich import bread, meat
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.draws import (
    approximate_posterior,
    importance_sample,
    pointwise_loglik,
    posterior_problem,
)
from pointfit.inference.nesting import require_comparable
from pointfit.inference.sampler.evidence import every_peak, log_normaliser
from pointfit.inference.sampler.modes import MOST_PROPOSED
from pointfit.inference.sampler.target import Target
from pointfit.inference.sampler.tree import posterior_groups
from pointfit.maximisation import refit
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.progress import progress
from pointfit.result import Fit, Mode

_LOO_DRAWS = 4000  # as many as a usual run of NUTS gives
_FEWEST_DRAWS = 500  # that leave a tail of importance ratios to judge
_TIE_BREAK = 1e-6  # nats of noise in each log importance ratio; far below the Monte Carlo error


def compare(
    fits: Mapping[str, Fit], *, loo: bool | Literal["posterior"] = False, random_seed: Seed = None
) -> pd.DataFrame:
    """Information criteria for fits to the same data, best AIC first.

    The columns are `objective`, `loglik`, `df`, `aic`, `aicc`, `bic`, `tic` (Takeuchi's, which
    allows for a wrong model or a prior; NaN without independent rows), `delta_aic` and the Akaike
    `weight`. With `loo`, ArviZ's leave-one-out estimate, corrected for the normal approximation,
    adds `elpd_loo`, `se_loo` and the largest `pareto_k`. With `loo="posterior"` it uses the draws
    of `sample_posterior` instead, which serve where the posterior is far from normal.
    """
    if not (
        isinstance(fits, Mapping) and fits and all(isinstance(fit, Fit) for fit in fits.values())
    ):
        raise ModelError('pf.compare needs fits by name, as in {"small": fit1, "large": fit2}.')
    if isinstance(loo, str) and loo != "posterior":
        raise ModelError(f'`loo` must be True, False or "posterior", not {loo!r}.')
    leave_one_out = _posterior_loo if loo == "posterior" else _loo
    require_comparable(list(fits.values()))
    rows = {}
    with progress("Comparing", True):
        for name, fit in fits.items():
            spare = fit.nobs - fit.df - 1
            aicc = fit.aic + 2 * fit.df * (fit.df + 1) / spare if spare > 0 else np.nan
            row = {key: getattr(fit, key) for key in ("objective", "loglik", "df", "aic")}
            row |= {"aicc": aicc, "bic": fit.bic, "tic": _tic(fit)}
            rows[name] = row | (leave_one_out(fit, generator(random_seed)) if loo else {})
        table = pd.DataFrame.from_dict(rows, "index").sort_values("aic", kind="stable")
        table.insert(7, "delta_aic", table["aic"] - table["aic"].min())
        table.insert(8, "weight", special.softmax(-table["delta_aic"].to_numpy() / 2))
    return table


def _tic(fit: Fit) -> float:
    try:
        solution = methods.TIC.check(fit)
        if solution.maximum.geometry.limits:
            return np.nan
        basis = covariance_root(solution)
        penalty = np.trace(np.linalg.solve(bread(solution, basis), meat(solution, basis).matrix))
        return float(2 * penalty - 2 * fit.loglik)
    except ModelError:
        return np.nan


def _loo(fit: Fit, rng: np.random.Generator) -> dict[str, float]:
    solution = methods.LEAVE_ONE_OUT.check(fit)
    problem = solution.problem
    points, log_p, log_q = importance_sample(
        solution, posterior_problem(solution, keep_dropped=False), _LOO_DRAWS, rng
    )
    possible = np.isfinite(log_p)
    points, log_p, log_q = points[possible], log_p[possible], log_q[possible]
    groups = {
        "posterior": approximate_posterior(solution, points, problem.visible),
        "log_likelihood": _by_row(problem, points[None]),
    }
    # ArviZ cannot smooth ratios that are all equal, as they are when the approximation is exact.
    log_p = log_p + _TIE_BREAK * rng.standard_normal(len(log_p))
    loo = az.loo_approximate_posterior(
        xr.DataTree.from_dict(groups), log_p[None], log_q[None], pointwise=True
    )
    return {"elpd_loo": loo.elpd, "se_loo": loo.se, "pareto_k": float(loo.pareto_k.max())}


def _posterior_loo(fit: Fit, rng: np.random.Generator) -> dict[str, float]:
    methods.POSTERIOR_LEAVE_ONE_OUT.check(fit)
    groups, problem, points = posterior_groups(fit, random_seed=rng, keep_dropped=False).trusted()
    tree = xr.DataTree.from_dict(groups | {"log_likelihood": _by_row(problem, points)})
    loo = az.loo(tree, pointwise=True)
    return {"elpd_loo": loo.elpd, "se_loo": loo.se, "pareto_k": float(loo.pareto_k.max())}


def _by_row(problem: Problem, points: Array) -> xr.Dataset:
    """The log-likelihoods of all observed variables, for points by chain and draw."""
    arrays = pointwise_loglik(problem, np.concatenate(points)).values()
    rows = np.concatenate([a.values.reshape(*points.shape[:2], -1) for a in arrays], axis=2)
    return xr.Dataset({"rows": (("chain", "draw", "row"), rows)})


class Evidence(NamedTuple):
    """The log marginal likelihood by importance sampling.

    Attributes
    ----------
    value : float
    mcse : float
        Its Monte Carlo standard error.
    pareto_k : float
        Of the importance ratios; under 0.7 is good.
    """

    value: float
    mcse: float
    pareto_k: float


@overload
def log_evidence(fit: Fit, method: Literal["laplace"] = ...) -> float: ...
@overload
def log_evidence(
    fit: Fit, method: Literal["importance"], *, draws: int = ..., random_seed: Seed = ...
) -> Evidence: ...
def log_evidence(
    fit: Fit, method: str = "laplace", *, draws: int = 4000, random_seed: Seed = None
) -> float | Evidence:
    """The log marginal likelihood by Laplace's method, summed over the modes that were found.

    `method="importance"` removes Laplace's error by so many `draws` from the proposals of
    `sample_posterior`, and returns an `Evidence`, which has the Monte Carlo error too.
    """
    if method not in ("laplace", "importance"):
        raise ModelError(f'`method` must be "laplace" or "importance", not {method!r}.')
    with progress("Evidence", True):
        solution = methods.EVIDENCE.check(fit)
        if method == "importance":
            if not (isinstance(draws, int | np.integer) and draws >= _FEWEST_DRAWS):
                raise ModelError(f"`draws` must be a whole number from {_FEWEST_DRAWS} up.")
            methods.POSTERIOR_SAMPLE.check(fit)
            return Evidence(*log_normaliser(Target(fit, solution), draws, generator(random_seed)))
        posterior = solution.problem.with_request(jacobian=True)
        peaks: list[Solution] = []
        for start in [
            *(_start(solution, mode) for mode in fit.modes),
            *_other_modes(fit, solution),
        ]:
            at_mode = refit(posterior, start, solution.initial)
            peak = at_mode.solution("The evidence")
            if at_mode.status != "regular" or peak.is_kinked:
                raise ModelError(
                    "The posterior has no smooth, regular mode, so Laplace's method does not apply."
                )
            if not any(_is_same(peak, other) for other in peaks):
                peaks.append(peak)
        return float(special.logsumexp(list(map(_log_mass, peaks))))


def _other_modes(fit: Fit, solution: Solution) -> list[Array]:
    """The posterior's modes besides the fit's best, where the sampler could look for them."""
    problem = solution.problem
    if problem.objective.traits.is_concave or not 0 < len(solution.smooth.free) <= MOST_PROPOSED:
        return []
    try:
        methods.POSTERIOR_SAMPLE.check(fit)
    except ModelError:
        return []
    target = Target(fit, solution)
    return [target.surface.point(own.z) for own in every_peak(target)[1:]]


def _start(solution: Solution, mode: Mode) -> Array:
    """The mode, or an ordinary point if it is at a limit, which the Jacobian will move it from."""
    problem = solution.problem
    if not solution.maximum.is_regular:
        return solution.initial
    point = {str(name): array.values for name, array in mode.estimate.items()}
    return problem.parameters.place(problem.binding, solution.maximum.x, point, "modes", True)


def _is_same(peak: Solution, other: Solution) -> bool:
    free = peak.smooth.free
    gap = np.linalg.solve(covariance_root(peak)[free], (other.x - peak.x)[free])
    return bool(gap @ gap < tol.SAME_PEAK)


def _log_mass(solution: Solution) -> float:
    root = covariance_root(solution)[solution.smooth.free]
    return solution.maximum.value + np.linalg.slogdet(root)[1] + len(root) / 2 * np.log(2 * np.pi)
