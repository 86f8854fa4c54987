"""Choosing between models: information criteria, leave-one-out and the evidence."""

from collections.abc import Mapping

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from pointfit.errors import ModelError, listing
from pointfit.estimation.fitting import Seed, generator, refit
from pointfit.estimation.information import frame
from pointfit.estimation.progress import progress
from pointfit.estimation.result import Fit
from pointfit.estimation.solution import Solution
from pointfit.inference.draws import (
    approximate_posterior,
    importance_sample,
    pointwise_loglik,
    posterior_problem,
)
from pointfit.inference.nesting import require_comparable
from pointfit.inference.sandwich import bread, meat


def compare(
    fits: Mapping[str, Fit], *, loo: bool = False, random_seed: Seed = None
) -> pd.DataFrame:
    """Information criteria for fits to the same data, best AIC first.

    The columns are `objective`, `loglik`, `df`, `aic`, `aicc`, `bic`, `tic` (Takeuchi's, which
    allows for a wrong model or a prior; NaN without independent rows), `delta_aic` and the Akaike
    `weight`. With `loo`, ArviZ's leave-one-out estimate, corrected for the normal approximation,
    adds `elpd_loo`, `se_loo` and the largest `pareto_k`.
    """
    if not (
        isinstance(fits, Mapping) and fits and all(isinstance(fit, Fit) for fit in fits.values())
    ):
        raise ModelError('pf.compare needs fits by name, as in {"small": fit1, "large": fit2}.')
    require_comparable(list(fits.values()))
    rows = {}
    with progress("Comparing", True):
        for name, fit in fits.items():
            spare = fit.nobs - fit.df - 1
            aicc = fit.aic + 2 * fit.df * (fit.df + 1) / spare if spare > 0 else np.nan
            rows[name] = {
                "objective": fit.objective,
                "loglik": fit.loglik,
                "df": fit.df,
                "aic": fit.aic,
            }
            rows[name] |= {"aicc": aicc, "bic": fit.bic, "tic": _tic(fit)}
            rows[name] |= _loo(fit, generator(random_seed)) if loo else {}
        found = pd.DataFrame.from_dict(rows, "index").sort_values("aic", kind="stable")
        found.insert(7, "delta_aic", found["aic"] - found["aic"].min())
        found.insert(8, "weight", special.softmax(-found["delta_aic"].to_numpy() / 2))
    return found


def _tic(fit: Fit) -> float:
    try:
        solution = fit.solution("TIC")
        if solution.maximum.geometry.limits:
            return np.nan
        basis = frame(solution)
        return float(
            2 * np.trace(np.linalg.solve(bread(solution, basis), meat(solution, basis)))
            - 2 * fit.loglik
        )
    except ModelError:
        return np.nan


def _loo(fit: Fit, rng: np.random.Generator) -> dict[str, float]:
    solution = fit.solution("Leave-one-out")
    problem = solution.problem
    if fit.status != "regular" or problem.request.integrate or problem.assembly.indivisible:
        raise ModelError(
            "Leave-one-out needs regular fits with independent rows and no integrated effects."
        )
    points, log_p, log_q = importance_sample(
        solution, posterior_problem(solution, keep_dropped=False), 4000, rng
    )
    possible = np.isfinite(log_p)
    points, log_p, log_q = points[possible], log_p[possible], log_q[possible]
    rows = np.hstack(
        [a.values.reshape(len(points), -1) for a in pointwise_loglik(problem, points).values()]
    )
    groups = {
        "posterior": approximate_posterior(solution, points, problem.visible),
        "log_likelihood": xr.Dataset({"rows": (("chain", "draw", "row"), rows[None])}),
    }
    # ArviZ cannot smooth ratios that are all equal, as they are when the approximation is exact.
    log_p = log_p + 1e-6 * rng.standard_normal(len(log_p))
    found = az.loo_approximate_posterior(
        xr.DataTree.from_dict(groups), log_p[None], log_q[None], pointwise=True
    )
    return {"elpd_loo": found.elpd, "se_loo": found.se, "pareto_k": float(found.pareto_k.max())}


def log_evidence(fit: Fit) -> float:
    """The log marginal likelihood by Laplace's method, on the unconstrained scale, over all modes."""
    solution = fit.solution("The evidence")
    problem, request = solution.problem, solution.problem.request
    potentials = [
        n for n in problem.graph.potential_sources if request.role(problem.graph, n) != "likelihood"
    ]
    improper = [
        *problem.improper,
        *problem.assembly.dropped,
        *potentials,
        *["Jeffreys"] * request.jeffreys,
    ]
    if improper:
        raise ModelError(
            f"The evidence needs proper priors, and those of {listing(dict.fromkeys(improper))} are "
            "improper, dropped or not normalised. Give them proper priors, or use BIC from pf.compare."
        )
    if set(request.fixed) - set(problem.graph.unknowns):
        raise ModelError("The evidence allows only whole free variables in `fixed`.")
    with progress("Evidence", True):
        posterior = problem.with_request(jacobian=True)
        starts = [solution.maximum.x] + [
            problem.parameters.place(
                problem.binding,
                solution.maximum.x,
                {n: a.values for n, a in mode.estimate.items()},
                "modes",
                True,
            )
            for mode in fit.modes[1:]
        ]
        peaks = [refit(posterior, x, solution.anchor) for x in starts]
        if (
            any(peak.status != "regular" or peak.solution("").is_kinked for peak in peaks)
            or solution.is_kinked
        ):
            raise ModelError(
                "The posterior has no smooth, regular mode, so Laplace's method does not apply."
            )
        distinct = {
            tuple(np.round(peak.solution("").x / (np.abs(solution.x) + 1e-9), 4)): peak
            for peak in peaks
        }
        return float(special.logsumexp([_volume(peak.solution("")) for peak in distinct.values()]))


def _volume(solution: Solution) -> float:
    root = frame(solution)[solution.smooth.free]
    return solution.maximum.value + np.linalg.slogdet(root)[1] + len(root) / 2 * np.log(2 * np.pi)
