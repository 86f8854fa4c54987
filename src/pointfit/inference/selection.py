"""Choosing between models: information criteria, leave-one-out and the evidence.

With l the log-likelihood, k its degrees of freedom, and A and B the sandwich's bread and meat:

    AICc           AIC + 2 k (k + 1) / (n - k - 1)
    TIC            2 trace(A^-1 B) - 2 l
    log evidence   by Laplace's method, log p(y, mode) + k log(2 pi) / 2 - log det(A) / 2
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, overload

import numpy as np
import pandas as pd
from scipy import special

import pointfit.tolerances as tol
from pointfit.diagnose.information import covariance_root
from pointfit.diagnose.sandwich import bread, meat
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.draws import importance_sample
from pointfit.inference.leave_one_out import from_normal, from_posterior
from pointfit.inference.nesting import require_comparable
from pointfit.inference.prior_mass import log_prior_mass, prior_potentials
from pointfit.inference.sampler.evidence import every_peak, log_normaliser
from pointfit.inference.sampler.modes import MOST_PROPOSED
from pointfit.inference.sampler.target import Target
from pointfit.maximisation import refit
from pointfit.numerics.types import Array
from pointfit.optimize.progress import progress
from pointfit.result import Fit, Mode

_FEWEST_DRAWS = 500  # that leave a tail of importance ratios to judge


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
    leave_one_out = from_posterior if loo == "posterior" else from_normal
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
    `sample_posterior`, and returns an `Evidence`, which has the Monte Carlo error too. The prior
    is renormalised for any constraints, and conditioned on any `fixed` values.
    """
    if method not in ("laplace", "importance"):
        raise ModelError(f'`method` must be "laplace" or "importance", not {method!r}.')
    if not (isinstance(draws, int | np.integer) and draws >= _FEWEST_DRAWS):
        raise ModelError(f"`draws` must be a whole number from {_FEWEST_DRAWS} up.")
    with progress("Evidence", True):
        solution = methods.EVIDENCE.check(fit)
        posterior, rng = solution.problem.with_request(jacobian=True), generator(random_seed)
        mass, mass_error = log_prior_mass(posterior, solution.x, rng)
        if method == "importance":
            methods.POSTERIOR_SAMPLE.check(fit)
            value, error, pareto_k = log_normaliser(Target(fit, solution), draws, rng)
            return Evidence(value - mass, float(np.hypot(error, mass_error)), pareto_k)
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
                    ' Use method="importance".'
                )
            if not any(_is_same(peak, other) for other in peaks):
                peaks.append(peak)
        masses = np.array(list(map(_log_mass, peaks)))
        if prior_potentials(posterior):  # which may cut off part of each normal
            samples = (importance_sample(own, posterior, draws, rng)[1] for own in peaks)
            masses += np.log([np.isfinite(own).mean() for own in samples])
        return float(special.logsumexp(masses) - mass)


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
