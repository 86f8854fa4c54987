"""Leave-one-out by Pareto-smoothed importance sampling, from normal draws or from the posterior."""

from collections.abc import Sequence

import arviz as az
import numpy as np
import xarray as xr

from pointfit.errors import ModelError
from pointfit.inference import methods
from pointfit.inference.draws import (
    approximate_posterior,
    importance_sample,
    posterior_problem,
    require_room,
)
from pointfit.inference.sampler.tree import posterior_groups
from pointfit.numerics.types import Array, summing_matrix
from pointfit.objective.counts import CountMarginal
from pointfit.objective.discrete import DiscreteMarginal
from pointfit.objective.joint import Part
from pointfit.objective.problem import Problem
from pointfit.objective.states import discrete_supports
from pointfit.result import Fit

_DRAWS = 4000  # as many as a usual run of NUTS gives
_TIE_BREAK = 1e-6  # nats of noise in each log importance ratio; far below the Monte Carlo error


def from_normal(fit: Fit, rng: np.random.Generator) -> dict[str, float]:
    solution = methods.LEAVE_ONE_OUT.check(fit)
    problem, target = solution.problem, posterior_problem(solution, keep_dropped=False)
    points, log_p, log_q = importance_sample(solution, target, _DRAWS, rng)
    possible = np.isfinite(log_p)
    points, log_p, log_q = points[possible], log_p[possible], log_q[possible]
    rows, weights = _log_likelihood(problem, points[None])
    groups = {
        "posterior": approximate_posterior(solution, points, problem.visible),
        "log_likelihood": rows,
    }
    # ArviZ cannot smooth ratios that are all equal, as they are when the approximation is exact.
    log_p = log_p + _TIE_BREAK * rng.standard_normal(len(log_p))
    tree = xr.DataTree.from_dict(groups)
    found = az.loo_approximate_posterior(tree, log_p[None], log_q[None], pointwise=True)
    return _totals(found.elpd_i.values, found.pareto_k.values, weights)


def from_posterior(fit: Fit, rng: np.random.Generator) -> dict[str, float]:
    methods.POSTERIOR_LEAVE_ONE_OUT.check(fit)
    groups, problem, points = posterior_groups(fit, random_seed=rng, keep_dropped=False).trusted()
    rows, weights = _log_likelihood(problem, points)
    rows = rows + _TIE_BREAK * rng.standard_normal(points.shape[:2])[..., None]
    continuous = groups["posterior"][[n for n in groups["posterior"] if n in problem.reported]]
    tree = xr.DataTree.from_dict({"posterior": continuous, "log_likelihood": rows})
    found = az.loo(tree, pointwise=True)
    return _totals(found.elpd_i.values, found.pareto_k.values, weights)


def _totals(elpd: Array, pareto_k: Array, weights: Array) -> dict[str, float]:
    """A row of weight w is w observations, each of which is left out alone."""
    spread = weights @ np.square(elpd - np.average(elpd, weights=weights))
    return {"elpd_loo": weights @ elpd, "se_loo": spread**0.5, "pareto_k": float(pareto_k.max())}


def _log_likelihood(problem: Problem, points: Array) -> tuple[xr.Dataset, Array]:
    """Each row's log density given the parameters and the other rows, and each row's weight."""
    flat, summed = np.concatenate(points), problem.unintegrated
    if isinstance(summed, CountMarginal | DiscreteMarginal):
        rows = _with_unknowns_summed(problem, summed, flat)
        weights = np.ones(rows.shape[1])
    else:
        terms = {n: problem.term(problem.graph.densities[n]) for n in problem.assembly.first_unit}
        require_room(len(flat), sum(term.count for term in terms.values()))
        weights = np.concatenate([_weights(problem, n, term.count) for n, term in terms.items()])
        rows = np.hstack([term.rows_of_many(flat) for term in terms.values()])[:, weights > 0]
        weights = weights[weights > 0]
    values = rows.reshape(*points.shape[:2], -1)
    return xr.Dataset({"rows": (("chain", "draw", "row"), values)}), weights


def _weights(problem: Problem, name: str, count: int) -> Array:
    joint = problem.assembly.joint
    if joint.weights is None:
        return np.ones(count)
    pairs = zip(joint.parts, joint.row_weights, strict=True)
    weights = next((w for p, w in pairs if p.name == name and p.term.count == count), None)
    if weights is None or ((weights > 0) & (weights < 1)).any():
        raise ModelError(
            f"Leave-one-out removes one observation from a row, so each row of `{name}` needs a "
            "weight of zero or at least one. Compare by AIC."
        )
    return weights


def _with_unknowns_summed(
    problem: Problem, summed: CountMarginal | DiscreteMarginal, points: Array
) -> Array:
    """The sum over the states with a row, divided by the sum without it."""
    joint = problem.assembly.joint
    if isinstance(summed, CountMarginal):
        if summed.count == joint.count == problem.assembly.nobs and _shares_none(summed):
            likelihood = summed.likelihood()
            return np.array([next(iter(likelihood.contributions(x).values())) for x in points])
        supports = discrete_supports(problem.binding, problem.parameters, summed.names)
        listed = {name: own for name, own in supports.items() if own is not None}
        if len(listed) < len(supports):
            raise ModelError(
                "Leave-one-out needs a bounded support for a discrete unknown that several rows "
                "share. Give it one, or compare by AIC."
            )
        summed = DiscreteMarginal(problem, joint, listed)
    require_room(len(points), joint.count)
    whole = without = np.array(-np.inf)
    for parts, blocks in summed.parts_by_state():
        prior, rows, block = _by_observation(parts, blocks, points, summed.count)
        adder = summing_matrix(block, summed.count)
        # An impossible row cannot be subtracted from a sum, so such rows are counted apart.
        is_impossible = ~np.isfinite(rows)
        rows = np.where(is_impossible, 0.0, rows)
        total = (prior + (adder @ rows.T).T)[:, block]
        impossible = (adder @ is_impossible.T).T[:, block]
        whole = np.logaddexp(whole, np.where(impossible > 0, -np.inf, total))
        without = np.logaddexp(without, np.where(impossible > is_impossible, -np.inf, total - rows))
    return whole - without


def _shares_none(summed: CountMarginal) -> bool:
    """Whether no two rows read one unknown."""
    try:
        summed.labels(np.arange(summed.count))
    except ModelError:
        return False
    return True


def _by_observation(
    parts: Sequence[Part], blocks: Sequence[Array], points: Array, count: int
) -> tuple[Array, Array, Array]:
    """In one state: each block's log prior, each observation's log density, and its block."""
    prior, rows, block = np.zeros((len(points), count)), dict[str, Array](), dict[str, Array]()
    for part, own in zip(parts, blocks, strict=True):
        values = part.term.rows_of_many(points)
        if not part.is_likelihood:
            prior += (summing_matrix(own, count) @ values.T).T
        elif np.array_equal(block.setdefault(part.name, own), own):
            rows[part.name] = rows.get(part.name, 0.0) + values
        else:
            raise ModelError(f"Leave-one-out cannot tell the rows of `{part.name}` apart.")
    prior[np.isnan(prior)] = -np.inf
    return prior, np.hstack(list(rows.values())), np.concatenate(list(block.values()))
