"""Sets a fit's normal approximation beside the full posterior."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

import pointfit.tolerances as tol
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError, listing
from pointfit.inference import methods
from pointfit.inference.covariance import Covariance
from pointfit.inference.draws import SAMPLE_DIMS, importance_sample, posterior_problem
from pointfit.inference.quantities import resolve
from pointfit.inference.sampler.adaptation import pareto_k as tail_shape
from pointfit.inference.sampler.tree import posterior_groups
from pointfit.inference.uncertainty import critical_value
from pointfit.numerics.types import Array
from pointfit.optimize.progress import quietly
from pointfit.result import Fit, as_html, as_text

_MOST_EFFECTS, _MOST_DERIVED = 100, 20  # values of a variable, for it to be in the table
_OWN_OPTIONS = {"draws", "chains", "random_seed", "progressbar", "method"}
_IMPORTANCE_WORK = 2e10  # floating-point operations to spend on the Pareto k
_IMPORTANCE_DRAWS = 300, 4000  # the fewest that give a tail to fit, and the most that help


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
    """Check the fit against the posterior, from `sample_posterior` unless `idata` has one.

    The approximation holds for a value if the estimate is within 0.25 posterior standard
    deviations of the posterior mean and the spreads agree within 15%. It fails only if it misses
    by more than Monte Carlo error. Other keywords go to `sample_posterior`. The modes of a mixture
    that only relabel its components count as one.
    """
    solution = methods.POSTERIOR_COMPARISON.check(fit)
    critical_value(ci_prob)
    if idata is not None and set(sample_kwargs) - {"random_seed", "progressbar"}:
        raise ModelError("Give either `idata` or options for the sampler, not both.")
    sampled_here = idata is None
    with quietly():
        if sampled_here:
            drawn = posterior_groups(fit, keeps_labels=True, **sample_kwargs)
            idata = xr.DataTree.from_dict(drawn.groups)
        _require_match(solution, idata)
        table = _table(fit, solution, idata["posterior"], ci_prob)
        pareto_k = _pareto_k(solution)
    stats: Any = idata.get("sample_stats", {})
    attrs = stats.attrs if sampled_here else {}
    # With options of their own, users may want a short run, which is judged value by value.
    if attrs.get("problems") and sample_kwargs.keys() <= _OWN_OPTIONS:
        table["verdict"] = "unclear"
    divergences = int(stats["diverging"].sum()) if "diverging" in stats else 0
    holds = bool((table["verdict"] == "holds").all() and not divergences)
    lines = [
        *_verdict(table, attrs.get("problems", "")),
        *_remarks(fit, pareto_k, divergences, sampled_here),
    ]
    lines += _on_the_sampler(fit, attrs)
    return PosteriorComparison(table, pareto_k, holds, "\n".join(lines), idata)


def _require_match(solution: Solution, idata: object) -> None:
    problem = solution.problem
    if (
        not isinstance(idata, xr.DataTree)
        or "posterior" not in idata
        or "approximation" in idata["posterior"].attrs
    ):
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
    binding = problem.binding
    containers = {name: binding.inputs.get(var) for name, var in problem.graph.containers.items()}
    for group, arrays in (("observed_data", binding.responses), ("constant_data", containers)):
        for key, other in idata[group].data_vars.items() if group in idata else ():
            fitted = arrays.get(str(key))
            if isinstance(fitted, np.ndarray) and not (
                other.size == fitted.size
                and np.allclose(other.values.ravel(), fitted.ravel(), atol=0)
            ):
                raise ModelError(f"`idata` was sampled with other values of `{key}` than the fit.")


def _table(fit: Fit, solution: Solution, posterior: Any, ci_prob: float) -> pd.DataFrame:
    problem = solution.problem
    most = dict.fromkeys(problem.visible, np.inf)
    for name in problem.reported:
        most.setdefault(name, _MOST_EFFECTS if name in problem.graph.unknowns else _MOST_DERIVED)
    names = [name for name in most if name in posterior and fit.estimate[name].size <= most[name]]
    quantities = resolve(solution, names, "var_names")
    table = Covariance(fit, "observed").tabulate(quantities, ci_prob)
    arrays = [posterior[name].transpose(*SAMPLE_DIMS, ...).values for name in names]
    pairs = zip(quantities, arrays, strict=True)
    flat = [quantity.near_estimate(a.reshape(*a.shape[:2], -1)) for quantity, a in pairs]
    draws = np.moveaxis(np.concatenate(flat, axis=-1), -1, 0).astype(float)
    se = table["se"].to_numpy()
    varies = (se > 0) | (np.isnan(se) & (np.ptp(draws, axis=(1, 2)) > 0))
    return _beside(table[varies].drop(columns=["z", "p"]), draws[varies], ci_prob)


def _beside(table: pd.DataFrame, draws: Array, ci_prob: float) -> pd.DataFrame:
    """The table with the posterior's columns, from draws by row, chain and draw."""
    mean, sd = draws.mean((1, 2)), draws.std((1, 2), ddof=1)
    lower, upper = np.quantile(draws, [0.5 - ci_prob / 2, 0.5 + ci_prob / 2], axis=(1, 2))
    chains = draws
    if draws.shape[1] == 1:
        chains = draws[..., : draws.shape[2] // 2 * 2].reshape(len(draws), 2, -1)
    table = table.assign(
        posterior_mean=mean,
        posterior_sd=sd,
        posterior_lower=lower,
        posterior_upper=upper,
        shift=(table["estimate"] - mean) / sd,
        ratio=table["se"] / sd,
        ess=array_stats.ess(draws),
        r_hat=array_stats.rhat(chains),
    )
    shift, ratio = (
        table["shift"].abs() - tol.POSTERIOR_SHIFT,
        np.abs(np.log(table["ratio"])) - np.log(tol.POSTERIOR_RATIO),
    )
    of_mean, of_sd = (array_stats.mcse(draws, method=method) / sd for method in ("mean", "sd"))
    # A tail so heavy that the spread itself is uncertain is a failure in its own right.
    beyond = ~((shift < 2 * of_mean) & (ratio < np.minimum(2 * of_sd, tol.UNCERTAIN_SPREAD)))
    outcomes = [~_is_reliable(table), (shift < 0) & (ratio < 0), beyond]
    return table.assign(verdict=np.select(outcomes, ["unclear", "holds", "fails"], "unclear"))


def _is_reliable(table: pd.DataFrame) -> pd.Series:
    return (table["r_hat"] < tol.MIXED_R_HAT) & (table["ess"] > tol.FEWEST_EFFECTIVE_DRAWS)


def _pareto_k(solution: Solution) -> float:
    if not solution.maximum.is_regular:
        return np.nan
    target = posterior_problem(solution)
    count = int(np.clip(_IMPORTANCE_WORK / target.objective.traits.work, *_IMPORTANCE_DRAWS))
    _, log_p, log_q = importance_sample(solution, target, count, np.random.default_rng(0))
    return np.inf if np.isfinite(log_p).mean() < 0.5 else tail_shape(log_p - log_q)


def _verdict(table: pd.DataFrame, problems: str) -> Iterator[str]:
    holds, fails, unclear = (table[table["verdict"] == w] for w in ("holds", "fails", "unclear"))
    if len(holds):
        where = "every parameter" if len(holds) == len(table) else listing(holds.index)
        yield f"The normal approximation holds for {where}" + "." * (not where.endswith("."))
    if len(fails):
        details = (
            f"{label} (shift {row['shift']:+.2f} sd, spread ratio {row['ratio']:.2f})"
            if row["se"] > 0
            else f"{label} (no Wald error)"
            for label, row in fails.iterrows()
        )
        yield (
            f"The normal approximation does not hold for {listing(details)}: report the "
            "posterior or a profile."
        )
    if len(unclear):
        reason = "the sampler has not converged (see r_hat and ess)"
        if problems and len(unclear) == len(table):
            reason = f"the sampler has not converged ({problems})"
        elif _is_reliable(unclear).all():
            reason = "the difference is near the limit, within Monte Carlo error"
        yield f"It is unclear for {listing(unclear.index)}: {reason}. Take more draws."


def _remarks(fit: Fit, pareto_k: float, divergences: int, sampled_here: bool) -> Iterator[str]:
    request = fit.solution("pf.compare_posterior").problem.request
    if divergences:
        yield f"The sampler had {divergences} divergences, so its posterior may itself be wrong."
    if not np.isnan(pareto_k):
        quality = (
            "close to" if pareto_k < tol.GOOD_PARETO_K else "too light in the tails to stand in for"
        )
        yield f"Pareto k is {pareto_k:.2f}: the approximation is {quality} the joint posterior."
    if dropped := fit.description.priors_dropped:
        yield (
            f"The fit dropped the priors of {listing(dropped)}, which the sampler keeps; a "
            "difference may come from them."
        )
    if request.jeffreys:
        yield "The fit has the Jeffreys penalty, which the sampler lacks."
    if not sampled_here and (request.fixed or request.weights is not None):
        yield "The fit has `fixed` values or weights, which `idata` may lack."


def _on_the_sampler(fit: Fit, attrs: Mapping[str, Any]) -> Iterator[str]:
    """`attrs` are empty for a user's own trace."""
    method = attrs.get("method", "NUTS")
    if attrs:
        yield f"The posterior was drawn by {method}."
    if attrs.get("relabellings"):
        yield "Modes that only relabel the components count as one."
    if len(fit.modes) > 1 and method.startswith("NUTS"):
        yield f"The fit found {len(fit.modes)} modes, and the sampler may have seen only one."
