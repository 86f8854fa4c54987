"""Sets a fit's normal approximation beside the full posterior."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from pointfit.errors import ModelError, listing
from pointfit.estimation.progress import quietly
from pointfit.estimation.result import Fit, as_html, as_text
from pointfit.estimation.solution import Solution
from pointfit.inference.covariance import Covariance
from pointfit.inference.draws import SAMPLE_DIMS, importance_sample, posterior_problem
from pointfit.inference.quantities import resolve
from pointfit.inference.sampling import sample_posterior

_SHIFT, _RATIO = 0.25, 1.15  # the differences that start to matter for an interval
_SMALL = 100


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorComparison:
    """Where the normal approximation holds.

    Attributes
    ----------
    table : pandas.DataFrame
        By label: both estimates, spreads and intervals; the `shift` of the estimate in posterior
        standard deviations; the `ratio` of the spreads; the sampler's `ess` and `r_hat`; and a
        `verdict` of "holds", "fails" or "unclear".
    pareto_k : float
        Of the approximation as an importance sampler for the posterior; under 0.7 is good.
    holds : bool
        Whether it holds for every value and the sampler can be trusted.
    verdict : str
    idata : xarray.DataTree
        The posterior sample.
    """

    table: pd.DataFrame
    pareto_k: float
    holds: bool
    verdict: str
    idata: xr.DataTree

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def compare_posterior(
    fit: Fit, idata: Any = None, *, ci_prob: float = 0.95, **sample_kwargs: Any
) -> PosteriorComparison:
    """Check the fit against NUTS, which is run from the fit unless `idata` has a posterior already.

    The approximation holds for a value if the estimate is within 0.25 posterior standard deviations
    of the posterior mean and the spreads agree within 15%. It fails only if it misses by more than
    Monte Carlo error. Other keywords go to `pymc.sample`.
    """
    solution = fit.solution("pf.compare_posterior")
    if idata is not None and set(sample_kwargs) - {"random_seed", "progressbar"}:
        raise ModelError("Give either `idata` or options for the sampler, not both.")
    with quietly():
        if idata is None:
            idata = sample_posterior(solution, **{"random_seed": 0} | sample_kwargs)
        _require_match(solution, idata)
        table = _table(fit, solution, idata["posterior"], ci_prob)
        pareto_k = _pareto_k(solution)
    stats = idata["sample_stats"] if "sample_stats" in idata else {}
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    holds = bool((table["verdict"] == "holds").all() and not divergences)
    return PosteriorComparison(
        table, pareto_k, holds, _verdict(fit, table, pareto_k, divergences), idata
    )


def _require_match(solution: Solution, idata: Any) -> None:
    problem = solution.problem
    if "posterior" not in idata or "approximation" in idata["posterior"].attrs:
        raise ModelError(
            "`idata` needs a posterior from a sampler, such as the result of pm.sample."
        )
    for name in problem.visible:
        draws = idata["posterior"].data_vars.get(name)
        if name not in problem.request.fixed and (
            draws is None or draws.shape[2:] != problem.parameters.axes[name].shape
        ):
            raise ModelError(
                f"`idata` has no draws of `{name}` in the fit's shape, so it is from another model."
            )
    for name, own in problem.binding.responses.items() if "observed_data" in idata else ():
        other = idata["observed_data"].data_vars.get(name)
        if other is not None and not (
            other.size == own.size and np.allclose(other.values.ravel(), own.ravel())
        ):
            raise ModelError(f"`idata` was sampled with other values of `{name}` than the fit's.")


def _table(fit: Fit, solution: Solution, posterior: Any, ci_prob: float) -> pd.DataFrame:
    problem = solution.problem
    small = [
        n
        for n in problem.reported
        if n not in problem.graph.unknowns and fit.estimate[n].size <= _SMALL
    ]
    effects = [
        n
        for n in problem.parameters.names
        if n not in problem.visible and fit.estimate[n].size <= _SMALL
    ]
    names = [name for name in problem.visible + effects + small if name in posterior]
    table = (
        Covariance(fit, "observed")
        .tabulate(resolve(solution, names, "var_names"), ci_prob)
        .drop(columns=["z", "p"])
    )
    arrays = [posterior[name].transpose(*SAMPLE_DIMS, ...).values for name in names]
    draws = (
        np.concatenate([a.reshape(*a.shape[:2], -1) for a in arrays], axis=-1)
        .transpose(2, 0, 1)
        .astype(float)
    )
    varies = (table["se"] != 0).to_numpy() & (np.ptp(draws, axis=(1, 2)) > 0) | (
        table["se"] > 0
    ).to_numpy()
    table, draws = table[varies].copy(), draws[varies]
    mean, sd = draws.mean((1, 2)), draws.std((1, 2), ddof=1)
    lower, upper = np.quantile(draws, [0.5 - ci_prob / 2, 0.5 + ci_prob / 2], axis=(1, 2))
    table = table.assign(
        posterior_mean=mean, posterior_sd=sd, posterior_lower=lower, posterior_upper=upper
    )
    table = table.assign(
        shift=(table["estimate"] - mean) / sd, ratio=table["se"] / sd, ess=array_stats.ess(draws)
    )
    halves = (
        draws
        if draws.shape[1] > 1
        else draws[..., : draws.shape[2] // 2 * 2].reshape(len(draws), 2, -1)
    )
    table["r_hat"] = array_stats.rhat(halves)
    excess = [table["shift"].abs() - _SHIFT, np.abs(np.log(table["ratio"])) - np.log(_RATIO)]
    errors = [array_stats.mcse(draws, method=method) / sd for method in ("mean", "sd")]
    beyond = ~(excess[0] < 2 * errors[0]) | ~(excess[1] < np.minimum(2 * errors[1], 0.3))
    reliable = (table["r_hat"] < 1.05) & (table["ess"] > 100)
    within = (excess[0] < 0) & (excess[1] < 0)
    table["verdict"] = np.where(
        reliable & within, "holds", np.where(reliable & beyond, "fails", "unclear")
    )
    return table


def _pareto_k(solution: Solution) -> float:
    if not solution.maximum.is_regular:
        return np.nan
    target = posterior_problem(solution)
    count = int(np.clip(2e10 / target.objective.work, 300, 4000))
    _, log_p, log_q = importance_sample(solution, target, count, np.random.default_rng(0))
    ratios = (log_p - log_q)[np.isfinite(log_p)]
    if len(ratios) < count / 2:
        return np.inf
    # Ratios that hardly vary have no tail to fit: the approximation is exact.
    return 0.0 if np.ptp(ratios) < 1e-3 else float(array_stats.psislw(-ratios)[1])


def _verdict(fit: Fit, table: pd.DataFrame, pareto_k: float, divergences: int) -> str:
    by_verdict = {word: table[table["verdict"] == word] for word in ("holds", "fails", "unclear")}
    lines = []
    if len(by_verdict["holds"]):
        where = (
            "every parameter"
            if len(by_verdict["holds"]) == len(table)
            else listing(by_verdict["holds"].index)
        )
        lines.append(f"The normal approximation holds for {where}.")
    if len(failing := by_verdict["fails"]):
        details = (
            f"{label} (shift {row['shift']:+.2f} sd, spread ratio {row['ratio']:.2f})"
            if row["se"] > 0
            else f"{label} (no Wald error)"
            for label, row in failing.iterrows()
        )
        lines.append(
            f"The normal approximation does not hold for {listing(details)}: report the posterior or a profile."
        )
    if len(unclear := by_verdict["unclear"]):
        poor = not ((unclear["r_hat"] < 1.05) & (unclear["ess"] > 100)).all()
        reason = (
            "the sampler has not converged (see r_hat and ess)"
            if poor
            else "the difference is near the limit, within Monte Carlo error"
        )
        lines.append(f"It is unclear for {listing(unclear.index)}: {reason}. Take more draws.")
    if divergences:
        lines.append(
            f"The sampler had {divergences} divergences, so its posterior may itself be wrong."
        )
    if not np.isnan(pareto_k):
        quality = (
            "close to the joint posterior"
            if pareto_k < 0.7
            else "too light in the tails to stand in for the joint posterior"
        )
        lines.append(f"Pareto k is {pareto_k:.2f}: the approximation is {quality}.")
    if dropped := fit.description.priors_dropped:
        lines.append(
            f"The fit dropped the priors of {listing(dropped)}, which the sampler keeps; a difference may come from them."
        )
    if "Jeffreys" in fit.description.priors_used:
        lines.append("The fit has the Jeffreys penalty, which the sampler lacks.")
    return "\n".join(lines)
