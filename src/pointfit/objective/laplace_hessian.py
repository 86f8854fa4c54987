"""The Hessian of the Laplace approximation, from each row's derivatives up to the fourth.

Let T be the slope of all the coordinates in the parameters, as the effects follow their mode. The
Hessian is T' G T + tr(S A_i S A_j) / 2. Here G is the Hessian of the rows with their multipliers
(`Slopes`), S is the covariance of the effects, and A_i is the slope of its inverse along column i.

The trace is Hutchinson's estimate, from vectors of random signs. It is exact if S is diagonal, and
for a coefficient it is a tiny share of the whole unless the groups are very small.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pointfit.algebra.kernel import Table
from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.types import Array, Derivatives, dense, summing_matrix
from pointfit.objective.effect_rows import EffectRows, joined, weighted_sum
from pointfit.objective.effects import RowEffects, Slopes

_PROBES = 4  # vectors of signs
_CHUNK_ENTRIES = 2**20  # rows times parameters that are held at once
_MOST_CHUNKS = 6  # each of which reads the whole design
_NOISE = 2e-5  # relative error of a Hessian that is as good as one from forward differences
_DISTINCT = 0.05  # share of a differenced column's curvature that the others must leave unexplained


class Estimate(NamedTuple):
    """The Hessian is off by about one of its `errors`. `tangent` is the slope of the mode."""

    gradient: Array
    hessian: Array
    errors: Array
    tangent: Array

    def noisy_columns(self) -> Array | None:
        """Those that must be differenced; None if that alone would not give an accurate Hessian."""
        if not self.errors.any():
            return np.empty(0, int)
        if not np.all((curvatures := -self.hessian.diagonal()) > 0):
            return None
        is_noisy = np.abs(self.errors.diagonal(0, 1, 2)).max(0) > _NOISE * curvatures
        order, kept = np.argsort(is_noisy, kind="stable"), np.flatnonzero(~is_noisy)
        lower, failed = lapack.dpotrf(-self.hessian[np.ix_(order, order)], lower=True)
        # A step along one axis loses as many digits as that axis is confounded with others.
        if failed or (lower.diagonal() ** 2 < _DISTINCT * curvatures[order])[len(kept) :].any():
            return None
        white = np.linalg.inv(lower[: len(kept), : len(kept)])
        errors = white @ self.errors[:, kept][:, :, kept] @ white.T
        return np.flatnonzero(is_noisy) if np.abs(errors).max(initial=0) < 2 * _NOISE else None


def _signs(pattern: Pattern) -> Array:
    shape = pattern.size, 1 if pattern.is_diagonal else _PROBES
    return np.random.default_rng(0).choice([-1.0, 1.0], shape)


def _curvatures(own: EffectRows, x: Array, slopes: Slopes) -> Table:
    """G of each row, in its predictors."""
    pairs = own.term.kernel.nonzero(combinations_with_replacement(range(own.term.width), 2))
    keys = own.term.kernel.nonzero(
        joined(pair, more) for pair in pairs for more in ((), *slopes.multipliers)
    )
    missing = tuple(key for key in keys if key not in slopes.table)
    table = slopes.table | own.table(missing, own.term.predictors(x, own.matrices))
    return {pair: table[pair] + weighted_sum(table, pair, slopes.multipliers) for pair in pairs}


def _pull_back(own: EffectRows, latent: Array, bent: list[Table], totals: Array) -> None:
    """Add to each row of `totals` a gradient that is given in the predictors."""
    for design in own.designs:
        key = (design.predictor,)
        if used := [i for i, by_row in enumerate(bent) if key in by_row]:
            stack = np.array([bent[i][key] for i in used])
            totals[np.ix_(used, design.index)] += stack @ design.matrix
    for total, by_row in zip(totals, bent, strict=True):
        for k, transposed in own.transposed.items():
            if (k,) in by_row:
                total[latent] += transposed @ by_row[k,]


def _follow(
    own: EffectRows, slopes: Slopes, curvatures: Table, moves: Table, step: Array, change: Array
) -> Table:
    """G times the `moves`, once the effects take their `step`. Adds the term's A to `change`."""
    for k, loading in own.loadings.items():
        moved = loading @ step
        moved += moves.get((k,), 0.0)
        moves[k,] = moved
    for pair, spread in zip(own.pairs, own.maps, strict=True):
        if np.ndim(by_row := weighted_sum(slopes.table, pair, moves)):
            change += spread.to_entries(by_row)
    bent = {(c,): weighted_sum(curvatures, (c,), moves) for c in range(own.term.width)}
    return {key: by_row for key, by_row in bent.items() if np.ndim(by_row)}


def estimate_hessian(effects: RowEffects, x: Array, factor: Factor, free: Array) -> Estimate:
    """At a point whose effects are at their mode."""
    rows, latent, pattern = effects.rows, effects.latent, effects.pattern
    slopes = effects.slopes(x, factor.inverse, factor.solve)
    curvatures = [_curvatures(own, x, found) for own, found in zip(rows, slopes, strict=True)]
    probes = factor.draw(_signs(pattern))
    axes = dense(summing_matrix(free, len(x)))
    tangent, products = axes.T.copy(), np.zeros((len(free), len(x)))
    crosses = (own.cross(found.table, axes) for own, found in zip(rows, slopes, strict=True))
    tangent[:, latent] = factor.solve(sum(crosses, axes[latent])).T
    pushed = np.zeros((probes.shape[1], len(free), len(latent)))  # each A_i times each probe
    length = max(_CHUNK_ENTRIES // effects.count, len(free) // _MOST_CHUNKS, 1)
    for chunk in (slice(first, first + length) for first in range(0, len(free), length)):
        steps = tangent[chunk, latent]
        changes = np.zeros((len(steps), len(pattern.keys)))
        for own, found, bend in zip(rows, slopes, curvatures, strict=True):
            each = zip(own.moves(axes[:, chunk]), steps, changes, strict=True)
            bent = [_follow(own, found, bend, *column) for column in each]
            _pull_back(own, latent, bent, products[chunk])
        for i, change in enumerate(changes, chunk.start):
            pushed[:, i] = pattern.times(change, probes).T
    traces = np.array([own @ factor.solve(own.T) / 2 for own in pushed])
    hessian = products @ tangent.T + traces.mean(0)
    at = Derivatives(0.0, effects.pull_back(slopes, free)[free], (hessian + hessian.T) / 2)
    for part, weights in effects.others:
        _, gradient, more = part.term.evaluate(x, 2, weights, axes)
        at = Derivatives(0.0, at.gradient + gradient, at.hessian + more)
    errors = (traces - traces.mean(0)) / np.sqrt(max(len(traces) - 1, 1))
    return Estimate(at.gradient, at.hessian, errors, tangent[:, latent].T)
