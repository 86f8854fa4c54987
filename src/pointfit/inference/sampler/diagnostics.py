"""What a run of a sampler gives, and the evidence on which it is accepted."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from arviz_stats.base import array_stats

import pointfit.tolerances as tol
from pointfit.inference.sampler.adaptation import Trial, pareto_k
from pointfit.numerics.types import Array

LEAST_SHAPE = 4, 500  # chains and draws that are run, since fewer could not be diagnosed
_SUSPECTS = 2  # coordinates that are examined for each sign of slow mixing
_COLUMNS = 64  # that are screened at once


@dataclass(frozen=True)
class Run:
    """`points` are by chain, draw and coordinate; `stats` by chain and draw."""

    method: str
    points: Array
    stats: dict[str, Array]
    diagnostics: dict[str, float]
    problems: list[str] = field(default_factory=list)

    def _taken(self, index: tuple[slice, slice]) -> "Run":
        stats = {name: own[index] for name, own in self.stats.items()}
        return replace(self, points=self.points[index], stats=stats)

    def cut_to(self, shape: tuple[int, int]) -> "Run":
        return self._taken((slice(shape[0]), slice(shape[1])))

    def thinned(self, step: int) -> "Run":
        return self._taken((slice(None), slice(None, None, step)))


def mixing(points: Array) -> dict[str, float]:
    """The worst r-hat and effective sample sizes.

    Ranking thousands of coordinates would take longer than drawing them, so those are examined
    whose values or extremes are most autocorrelated, or whose chains differ most.
    """
    blocks = (points[..., at : at + _COLUMNS] for at in range(0, points.shape[-1], _COLUMNS))
    signs = np.hstack([_signs(block) for block in blocks])
    moving = np.flatnonzero(np.isfinite(signs).all(0))
    if not len(moving):
        return {"r_hat": np.inf, "ess_bulk": 0.0, "ess_tail": 0.0}
    suspects = moving[np.unique(np.argsort(signs[:, moving])[:, -_SUSPECTS:])]
    draws = np.moveaxis(points[..., suspects], -1, 0)
    if draws.shape[1] == 1:
        draws = draws[..., : draws.shape[2] // 2 * 2].reshape(len(draws), 2, -1)
    return {
        "r_hat": float(array_stats.rhat(draws).max()),
        "ess_bulk": float(array_stats.ess(draws).min()),
        "ess_tail": float(array_stats.ess(draws, method="tail", prob=(0.05, 0.95)).min()),
    }


def _signs(points: Array) -> Array:
    """Three signs of slow mixing for each coordinate; NaN for one that does not move."""

    def lagged(values: Array) -> Array:
        return np.einsum("cdk,cdk->k", values[:, 1:], values[:, :-1]) / values[..., 0].size

    scores = points - points[0, 0]
    scores -= scores.mean((0, 1))
    scores /= np.sqrt(np.einsum("cdk,cdk->k", scores, scores) / scores[..., 0].size)
    halves = np.vstack([half.mean(1) for half in np.array_split(scores, 2, axis=1)])
    return np.array([lagged(scores), halves.var(0), lagged(np.square(scores))])


def coverage(trial: Trial, thin: float) -> dict[str, float]:
    """How well the proposals cover the posterior, if `thin` of them are made for each draw.

    A chain stays at a point for about as many proposals as its importance ratio. Where that is
    many draws, a run may by chance hold none, and its own diagnostics would not notice.
    """
    return {
        "thinning": thin,
        "pareto_k": pareto_k(trial.log_ratios),
        "largest_ratio": float(np.exp(trial.log_ratios.max() - trial.log_mass)),
        "missed_mass": trial.mass_beyond(tol.STUCK_DRAWS * thin),
    }


def least_effective(count: int) -> float:
    return max(tol.SAMPLER_ESS_SHARE * min(count, tol.USUAL_DRAWS), tol.FEWEST_EFFECTIVE_DRAWS)


def objections(found: dict[str, float], count: int) -> Iterator[str]:
    """Why a run of `count` draws with these diagnostics cannot be trusted."""
    if found.get("divergences", 0):
        yield f"{found['divergences']:.0f} divergences"
    if not found["r_hat"] < tol.SAMPLER_R_HAT:
        yield f"r-hat is {found['r_hat']:.3f}"
    for key, name in (("ess_bulk", "bulk"), ("ess_tail", "tail")):
        if not found[key] > least_effective(count):
            yield f"the {name} has {found[key]:.0f} effective draws"
    if "pareto_k" not in found:
        return
    if not found["acceptance"] > tol.LEAST_ACCEPTANCE:
        yield f"{found['acceptance']:.1%} of the proposals were accepted"
    yield from gaps(found)


def gaps(found: dict[str, float]) -> Iterator[str]:
    """Why proposals with this `coverage` cannot be trusted."""
    is_harmless = found["largest_ratio"] < tol.HARMLESS_RATIO * found["thinning"]
    if not (found["pareto_k"] < tol.GOOD_PARETO_K or is_harmless):
        yield f"Pareto k is {found['pareto_k']:.2f}"
    if not found["missed_mass"] < tol.MISSED_MASS:
        yield f"the proposals seldom reach {found['missed_mass']:.1%} of the posterior"
