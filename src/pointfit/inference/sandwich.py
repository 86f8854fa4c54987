"""The two parts of a sandwich covariance, along a basis of the fit's regular directions."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from pointfit.errors import ModelError
from pointfit.estimation.solution import Solution
from pointfit.graph.binding import first_rows
from pointfit.numerics.types import Array, summing_matrix


def require_units(solution: Solution, count: float, needed: int, what: str = "rows") -> None:
    if whole := solution.problem.assembly.indivisible:
        raise ModelError(
            f"`{whole[0]}` is one joint density, not a sum over independent rows, so its scores say "
            'nothing about variability. Use the observed information, pf.profile or kind="parametric".'
        )
    if count <= needed:
        raise ModelError(
            f"Too few independent {what}: {count:g}, for {needed} parameters. There must be more "
            f'{what} than parameters. Use the observed information, pf.profile or kind="parametric".'
        )


def cluster_codes(solution: Solution, cluster: Any) -> list[Array]:
    """For each way of clustering, the cluster of each unit, numbered from zero."""
    rows = solution.problem.rows
    if isinstance(cluster, pd.DataFrame):
        cluster = [column for _, column in cluster.items()]
    elif isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        cluster = list(cluster.T)
    elif not (isinstance(cluster, list | tuple) and len(cluster) and np.ndim(cluster[0])):
        cluster = [cluster]
    if len(cluster) > 2 or any(np.shape(way) != (rows,) for way in cluster):
        raise ModelError(
            f"`cluster` needs a label for each of the {rows} rows, or two such columns."
        )
    ways = [pd.factorize(pd.Series(way))[0] for way in cluster]
    for way in ways:
        if (way < 0).any():
            raise ModelError(f"`cluster` has missing labels in {first_rows(way < 0)}.")
    return [pd.factorize(solution.face.objective.unit_labels(way))[0] for way in ways]


def meat(solution: Solution, basis: Array, cluster: Any = None, lags: int | None = None) -> Array:
    """The variance of the total score. Scores are centred, since a prior keeps their sum from zero."""
    objective, width = solution.face.objective, basis.shape[1]
    if lags is not None:
        return _newey_west(solution, basis, cluster, lags)
    ways = [] if cluster is None else cluster_codes(solution, cluster)
    for way in ways:
        require_units(solution, way.max() + 1, width, "clusters")
    if len(ways) == 2:
        ways.append(pd.factorize(ways[0] * (ways[1].max() + 1) + ways[1])[0])
    # The last column counts the rows, for the centring.
    sums = [np.zeros((way.max() + 1, width + 1)) for way in ways]
    products, total, count, at = np.zeros((width, width)), np.zeros(width), 0.0, 0
    for scores in objective.scores(solution.maximum.x, basis):
        rows = slice(at, at := at + len(scores))
        weights = np.ones(len(scores)) if objective.weights is None else objective.weights[rows]
        weighted = scores if objective.weights is None else scores * weights[:, None]
        total, count = total + weights @ scores, count + weights @ scores.any(1)
        if not ways:
            products += weighted.T @ scores
        for way, by_cluster in zip(ways, sums, strict=True):
            codes, present = pd.factorize(way[rows])
            adding = summing_matrix(codes, len(present))
            by_cluster[present, :-1] += adding @ weighted
            by_cluster[present, -1] += adding @ (weights * scores.any(1))
    require_units(solution, count, width, "groups" if len(objective.hidden) else "rows")
    if not ways:
        return products - np.outer(total, total) / count
    centred = [own[:, :-1] - own[:, -1:] * total / count for own in sums]
    return sum(sign * own.T @ own for sign, own in zip((1, 1, -1), centred, strict=False))


def _newey_west(solution: Solution, basis: Array, cluster: Any, lags: int) -> Array:
    objective = solution.face.objective
    if cluster is not None or solution.problem.request.weights is not None or len(objective.hidden):
        raise ModelError(
            "`lags` needs plain rows in time order: no `cluster`, weights or integrated effects."
        )
    scores = np.vstack(list(objective.scores(solution.maximum.x, basis)))
    require_units(solution, len(scores), basis.shape[1])
    if not (isinstance(lags, int | np.integer) and 0 <= lags < len(scores)):
        raise ModelError(
            f"`lags` must be a whole number from 0 to {len(scores) - 1}, not {lags!r}."
        )
    scores -= scores.mean(0)
    total = scores.T @ scores
    for lag in range(1, lags + 1):
        cross = scores[lag:].T @ scores[:-lag]
        total += (1 - lag / (lags + 1)) * (cross + cross.T)
    return total


def bread(solution: Solution, basis: Array) -> Array:
    """The curvature along the basis. At kinks it is Powell's kernel estimate."""
    objective, x = solution.face.objective, solution.maximum.x
    kinks = [
        corner for corner in objective.corners(x) if corner.kind == "kink" and corner.is_likelihood
    ]
    if not kinks:
        return np.eye(basis.shape[1])
    curvature = -objective.evaluate(x, 2, np.arange(len(x)), basis).hessian
    for corner in kinks:
        position, slopes = corner.position.rows(x), corner.position.jacobian(x) @ basis
        weights = corner.weights
        sample = (
            position
            if weights is None
            else np.repeat(position, np.round(weights * min(1, 1e6 / weights.sum())).astype(int))
        )
        width = _bandwidth(
            sample if len(sample) > 2 else position,
            len(position) if weights is None else weights.sum(),
        )
        density = stats.norm.pdf(position, scale=width)
        curvature -= slopes.T @ (slopes * (corner.kinks(x)[0] * density)[:, None])
    return curvature


def _bandwidth(residuals: Array, count: float) -> float:
    """Hall and Sheather's rule, carried from the probability scale to that of the residuals."""
    share = np.clip(np.mean(residuals < 0) + np.mean(residuals == 0) / 2, 1 / count, 1 - 1 / count)
    z = stats.norm.ppf(share)
    half = (1.96**2 * 1.5 * stats.norm.pdf(z) ** 2 / (2 * z**2 + 1) / count) ** (1 / 3)
    half = min(half, 0.9 * min(share, 1 - share))
    spread = min(residuals.std(), stats.iqr(residuals) / 1.34 or np.inf)
    # The rule gives a box's half-width; this is the normal kernel with the same variance.
    return float(
        spread * (stats.norm.ppf(share + half) - stats.norm.ppf(share - half)) / 2 / np.sqrt(3)
    )
