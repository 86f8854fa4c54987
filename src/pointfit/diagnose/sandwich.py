"""The two parts of a sandwich covariance, A^-1 B A^-1.

The bread A is the negative Hessian, and the meat B is the variance of the total score, estimated
from the units' scores s_i. Both are taken along a basis of the fit's regular directions, in which
the fit's own covariance is the identity.

    Huber-White   B = sum of s_i s_i'
    one way       B = sum of S_g S_g', where S_g is the total score of cluster g
    two ways      B = B(first) + B(second) - B(their cells)
    Newey-West    B = G_0 + sum over lags l <= L of (1 - l / (L + 1)) (G_l + G_l'),
                  where G_l = sum of s_t s_(t-l)'
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

import pointfit.tolerances as tol
from pointfit.data.scores import score_sums
from pointfit.diagnose.batches import regrouped_scores
from pointfit.diagnose.information import covariance_root
from pointfit.diagnose.solution import Solution
from pointfit.errors import Finding, ModelError, listing
from pointfit.model.inputs.arguments import cluster_ways
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, Matrix
from pointfit.objective.problem import Problem
from pointfit.objective.row_layout import cluster_of_units
from pointfit.terms.breakpoints import Breakpoint

WITHOUT_UNITS = 'Use the observed information, pf.profile or a bootstrap with kind="parametric".'
_OFF_THE_KINK = 10 * tol.ROW_ON_A_KINK  # SE; far enough for the side to be certain


class Meat(NamedTuple):
    """The variance of the total score, and the directions in which no unit's score varies.

    A coefficient with only one row or cluster behind it is such a direction: its residuals sum to
    zero, whatever its true error.
    """

    matrix: Array
    blind: Array


@dataclass(frozen=True, kw_only=True)
class PartialCovariance(FactoredCovariance):
    """A covariance with no error for the rows of a Jacobian that `lacks` marks."""

    lacks: Callable[[Matrix], Array]

    def variances(self, jacobian: Matrix) -> Array:
        return np.where(self.lacks(jacobian), np.nan, super().variances(jacobian))


def sandwich(
    solution: Solution, cluster: object = None, lags: int | None = None
) -> FactoredCovariance:
    """A two-way sum can have negative eigenvalues, which stand for zero unless they prevail."""
    basis = covariance_root(solution)
    matrix, blind = meat(solution, basis, cluster, lags)
    values, vectors = np.linalg.eigh(matrix)
    vectors, slopes = np.linalg.solve(bread(solution, basis), vectors), basis[solution.smooth.free]
    if np.any((np.square(slopes @ vectors) @ values <= 0) & ~is_blind(slopes, blind)):
        raise ModelError(
            "The two-way sum gives a negative variance, as it can with few clusters. Cluster each "
            "way alone, and take the larger error."
        )
    root = basis @ (vectors * np.sqrt(np.maximum(values, 0)))
    found = solution.restricted.objective.latent.covariance(solution.maximum.x, root)
    if not blind.size:
        return found
    return PartialCovariance(**vars(found), lacks=lambda rows: is_blind(rows @ basis, blind))


def without_errors(solution: Solution, covariance: FactoredCovariance) -> tuple[Finding, ...]:
    """Names the parameters that the covariance has too few rows or clusters for."""
    if not isinstance(covariance, PartialCovariance):
        return ()
    problem, labels = solution.problem, []
    for name in (*problem.reml_names, *problem.visible):
        lacking = covariance.lacks(problem.quantity(name).jacobian(solution.x))
        labels += [problem.parameters.axes[name].labels[i] for i in np.flatnonzero(lacking)]
    cause = f"Too few rows or clusters bear on ({listing(labels)}) for such an error."
    remedy = "Use the observed information for those."
    if problem.request.is_sampled:
        remedy = "Merge them with other levels."
    return (Finding("sandwich", tuple(labels), cause, remedy),) if labels else ()


def require_units(count: float, needed: int, what: str = "rows") -> None:
    """Refuse a count of rows or clusters, which is known only once they have been read."""
    if count <= needed:
        raise ModelError(
            f"Too few independent {what}: {count:g}, for {needed} parameters. There must be more "
            f"{what} than parameters. {WITHOUT_UNITS}"
        )


def unit_labels(solution: Solution, cluster: object) -> Sequence[object]:
    """For each way of clustering, a column with the cluster of each unit."""
    problem, ways = solution.problem, [] if cluster is None else cluster_ways(cluster)
    if len(ways) > 2:
        raise ModelError("`cluster` needs a label for each row, or two such columns.")
    if not ways and problem.request.is_sampled:
        # A sampled row is one draw whatever its weight, as a cluster is.
        return [np.arange(solution.restricted.objective.units.count)]
    if not ways or problem.is_partitioned:
        return ways  # on Dask the units are the rows, and each partition reads its own labels
    return list(map(solution.restricted.objective.units.labels, row_clusters(problem, ways)))


def row_clusters(problem: Problem, ways: Sequence[object]) -> list[Array]:
    """For each way of clustering, the number of each row's cluster."""
    joint, layout = problem.assembly.joint, problem.assembly.layout
    counts = {name: np.zeros(length, bool) for name, length in layout.lengths.items()}
    for part, weights in zip(joint.parts, joint.row_weights, strict=True):
        if part.is_likelihood:
            rows = part.unit_index - problem.assembly.first_unit[part.name]
            counts[part.name][rows if weights is None else rows[weights > 0]] = True
    columns = [layout.clusters(problem.binding, way) for way in ways]
    return [cluster_of_units(layout, column, counts) for column in columns]


def meat(solution: Solution, basis: Array, cluster: object = None, lags: int | None = None) -> Meat:
    """Scores are centred, since a prior keeps their sum from zero."""
    labels = unit_labels(solution, cluster)
    sides = [_meat_at(solution, x, basis, labels, lags) for x in _sides(solution, basis)]
    return Meat(np.mean([side.matrix for side in sides], axis=0), sides[0].blind)


def _meat_at(
    solution: Solution, x: Array, basis: Array, labels: Sequence[object], lags: int | None
) -> Meat:
    scores = None if labels else regrouped_scores(solution.problem, x, basis, lags is not None)
    if scores is None and lags is None:
        return _clustered(solution, x, basis, labels)
    if scores is None:
        scores = np.vstack(list(solution.restricted.objective.units.scores(x, basis)))
    return _newey_west(scores, 0 if lags is None else lags)


def _kinks(solution: Solution, basis: Array) -> list[tuple[Breakpoint, Array, Array]]:
    """The likelihood's kinks, each with its rows' residuals and their slopes along the basis."""
    x, kinks = solution.maximum.x, []
    for breakpoint in solution.restricted.objective.breakpoints(x):
        if breakpoint.kind == "kink" and breakpoint.is_likelihood:
            residuals, slopes = breakpoint.position.rows(x), breakpoint.position.jacobian(x) @ basis
            is_on = np.abs(residuals) < tol.ROW_ON_A_KINK * np.linalg.norm(slopes, axis=1)
            kinks.append((breakpoint, np.where(is_on, 0, residuals), slopes))
    return kinks


def _sides(solution: Solution, basis: Array) -> list[Array]:
    """The maximum; or, if it passes through some rows, a point just to each side of them.

    Rounding would otherwise choose the side, and with it the sign of those rows' scores.
    """
    x = solution.maximum.x
    on = [slopes[residuals == 0] for _, residuals, slopes in _kinks(solution, basis)]
    if not sum(map(len, on)):
        return [x]
    slopes = np.vstack(on)
    step = basis @ np.linalg.lstsq(slopes, _OFF_THE_KINK * np.linalg.norm(slopes, axis=1))[0]
    return [x + step, x - step]


def _clustered(solution: Solution, x: Array, basis: Array, labels: Sequence[object]) -> Meat:
    objective, width = solution.restricted.objective, basis.shape[1]
    what = "groups" if len(objective.latent.coordinates) else "rows"
    products, total, count, by_cluster = score_sums(objective.units, x, basis, labels)
    sums = [way.sums for way in by_cluster]
    require_units(count, width, what)
    centred = [way_sums[:, :-1] - way_sums[:, -1:] * total / count for way_sums in sums]
    ways = [way_sums.T @ way_sums for way_sums in centred] or [
        products - np.outer(total, total) / count
    ]
    blind = [null_space(way) for way in ways[:2]]
    for way_sums, null in zip(sums, blind, strict=False):
        # With a coefficient for each cluster, the other coefficients may still have errors.
        if is_blind(basis[solution.smooth.free], null).all():
            require_units(int(np.count_nonzero(way_sums[:, -1])), width, "clusters")
    matrix = ways[0] if len(ways) == 1 else ways[0] + ways[1] - ways[2]
    return Meat(matrix, np.hstack(blind))


def is_blind(slopes: Array, blind: Array) -> Array:
    """Which of these rows of slopes along the basis have a part in a blind direction."""
    return np.linalg.norm(slopes @ blind, axis=1) > tol.BLIND_SHARE * np.linalg.norm(slopes, axis=1)


def null_space(matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return vectors[:, values <= max(tol.NO_SCORE_VARIANCE * values[-1], tol.NO_SCORES_AT_ALL)]


def _newey_west(scores: Array, lags: int) -> Meat:
    require_units(*scores.shape)
    if not (isinstance(lags, int | np.integer) and 0 <= lags < len(scores)):
        raise ModelError(
            f"`lags` must be a whole number from 0 to {len(scores) - 1}, not {lags!r}."
        )
    scores -= scores.mean(0)
    total = scores.T @ scores
    for lag in range(1, lags + 1):
        cross = scores[lag:].T @ scores[:-lag]
        total += (1 - lag / (lags + 1)) * (cross + cross.T)
    return Meat(total, null_space(total))


def bread(solution: Solution, basis: Array) -> Array:
    """The negative Hessian along the basis. At kinks it is Powell's kernel estimate.

    A kink's second derivative is its change of slope times a point mass at a zero residual. A
    normal density takes the place of that point mass.
    """
    objective, x = solution.restricted.objective, solution.maximum.x
    if not (kinks := _kinks(solution, basis)):
        return np.eye(basis.shape[1])
    sides = _sides(solution, basis)
    curvature = -np.mean(
        [objective.evaluate(s, 2, np.arange(len(x)), basis).hessian for s in sides], 0
    )
    for breakpoint, position, slopes in kinks:
        density = stats.norm.pdf(position, scale=_bandwidth(position, breakpoint.weights))
        curvature -= slopes.T @ (slopes * (breakpoint.kinks(x)[0] * density)[:, None])
    return curvature


def _bandwidth(residuals: Array, weights: Array | None) -> float:
    """Hall and Sheather's rule, carried from the probability scale to that of the residuals.

    For the quantile p of n rows, with z its normal score and phi the normal density, the half-width
    in probability is (1.96^2 * 1.5 phi(z)^2 / (2 z^2 + 1) / n)^(1/3). The residuals' spread is the
    smaller of their standard deviation and their interquartile range over a normal's, 1.34.
    """
    weights = np.ones(len(residuals)) if weights is None else weights
    count = max(weights.sum(), 2)
    share = np.clip(
        np.average(1 - np.sign(residuals), weights=weights) / 2, 1 / count, 1 - 1 / count
    )
    z = stats.norm.ppf(share)
    half = (1.96**2 * 1.5 * stats.norm.pdf(z) ** 2 / (2 * z**2 + 1) / count) ** (1 / 3)
    half = min(half, 0.9 * min(share, 1 - share))
    low, high = np.quantile(residuals, [0.25, 0.75], weights=weights, method="inverted_cdf")
    deviation = np.sqrt(np.cov(residuals, aweights=weights, ddof=0))
    spread = min(deviation, (high - low) / 1.34 or np.inf)
    box = spread * (stats.norm.ppf(share + half) - stats.norm.ppf(share - half)) / 2
    return float(box / np.sqrt(3))  # the normal kernel with the variance of the rule's box
