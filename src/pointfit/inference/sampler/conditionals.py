"""The density of the effects given the other parameters, and its normal approximation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pointfit.inference.sampler.batches import TILE, values_at
from pointfit.inference.sampler.roots import Blocks, Diagonal, Factors, Roots
from pointfit.numerics.types import Array, Matrix, summing_matrix
from pointfit.objective.base import Objective
from pointfit.objective.effects import Inner, RowEffects
from pointfit.objective.joint import Joint
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.terms.base import span

_NEAR_ENOUGH = 1e-3  # Newton's decrement, before a last step that is not checked
_CLEAR_OF_ROUNDING = 1e6  # the same where one step is exact, but for the rounding of its gain
_MOST_STEPS = 40
_LARGEST_BLOCK = 48  # effects in a group, for NumPy's stacked factorisations to be the faster


class Normals(NamedTuple):
    """By point. `laplace` is minus infinity where there is no approximation."""

    x: Array  # with the effects at their conditional mode
    roots: Array
    rest: Array  # the terms that read no effect, and the log determinant of the root
    laplace: Array

    def take(self, points: Array | slice) -> "Normals":
        return Normals(*(own[points] for own in self))

    def put(self, points: Array, other: "Normals") -> None:
        for own, new in zip(self, other, strict=True):
            own[points] = new


class Conditionals:
    """For any effects, as one group. `joint` is the density of everything."""

    def __init__(self, marginal: LaplaceMarginal, joint: Objective) -> None:
        self.effects, self.joint, self.latent = marginal.effects, joint, marginal.coordinates
        self.roots: Roots = Factors()
        self.group, self.count = np.zeros(len(self.latent), int), 1
        self.batch = 1  # points that are worth approximating at once
        self.is_large = False  # whether each chain is worth a thread

    def by_group(self, points: Array) -> Array:
        """By point, the log density of each group's effects and rows."""
        return values_at(self.joint, points)[:, None]

    def _rest(self, points: Array) -> Array:
        return np.zeros(len(points))

    def _inner(self, points: Array) -> Sequence[Inner]:
        return [self.effects.given(x)(x[self.latent]) for x in points]

    def _peak_values(self, points: Array, climbed: Array) -> Array:
        """The sum of `by_group` at modes where the inner problem has the values `climbed`."""
        return values_at(self.joint, points)

    def placed(self, normals: Normals, noise: Array) -> Array:
        """The points whose effects are this far from their modes, in standard units."""
        points = normals.x.copy()
        points[:, self.latent] += self.roots.draw(normals.roots, noise)
        return points

    def normals(self, points: Array, template: Normals | None) -> Normals:
        """By Newton's method from each point's own effects, with steps halved until they gain.

        The result for a point depends on nothing but that point, which keeps the chain exact.
        Where it fails, the `template` fills the arrays.
        """
        points, latent, none = points.copy(), self.latent, np.full(len(points), -np.inf)
        usable = np.flatnonzero(np.isfinite(points).all(1))
        rest, best, log_volume = none.copy(), none.copy(), none.copy()
        rest[usable] = self._rest(points[usable])
        roots = None if template is None else np.repeat(template.roots, len(points), 0)
        steps, gains = np.zeros((len(points), len(latent))), np.zeros(len(points))
        active = np.flatnonzero(rest > -np.inf)
        enough = _CLEAR_OF_ROUNDING if self.effects.is_quadratic else _NEAR_ENOUGH
        for _ in range(_MOST_STEPS):
            if not len(active):
                break
            trial = points[active]
            trial[:, latent] += steps[active]
            inners = self._inner(trial)
            values = np.array([_checked_value(at) for at in inners])
            has_gained = values > best[active]
            steps[active[~has_gained]] /= 4
            if len(moved := active[has_gained]):
                inners = [at for at, own in zip(inners, has_gained, strict=True) if own]
                found, log_volume[moved] = self.roots.of(inners)
                roots = found if roots is None else roots
                gradient = np.array([at.gradient for at in inners])
                points[moved], best[moved], roots[moved] = (
                    trial[has_gained],
                    values[has_gained],
                    found,
                )
                steps[moved] = self.roots.solve(found, gradient)
                gains[moved] = np.einsum("ij,ij->i", steps[moved], gradient) / 2
            active = active[(2 * gains[active] > enough) & (best[active] > -np.inf)]
        else:
            steps[active], gains[active] = 0, 0
        assert roots is not None
        points[:, latent] += steps
        laplace = self._peak_values(points, best + gains) + rest + log_volume
        laplace = np.where(np.isfinite(laplace), laplace, -np.inf)
        return Normals(points, roots, rest + log_volume, laplace)

    def has_failed(self, normals: Normals) -> Array:
        """Whether a point has no approximation although its density may be positive."""
        failed = np.isinf(normals.laplace) & np.isfinite(normals.x).all(1)
        failed[failed] = self._rest(normals.x[failed]) > -np.inf
        return failed


def _checked_value(at: Inner) -> float:
    is_finite = np.isfinite(at.value) and np.isfinite(at.gradient.sum() + at.negative_hessian.sum())
    return at.value if is_finite else -np.inf


def _times(matrix: Matrix, vectors: Array) -> Array:
    """The matrix times each row of `vectors`."""
    if isinstance(matrix, np.ndarray):
        return vectors @ matrix.T
    return np.ascontiguousarray((matrix @ vectors.T).T)


class RowConditionals(Conditionals):
    """For effects that enter their rows directly, and so split into independent groups."""

    effects: RowEffects

    def __init__(self, marginal: LaplaceMarginal, joint: Joint) -> None:
        super().__init__(marginal, joint)
        effects, groups = self.effects, marginal.groups
        used, self.group = np.unique(groups.of_effect, return_inverse=True)
        number = np.full(groups.count, len(used))  # the last bin is for rows with no effect
        number[used], self.count = np.arange(len(used)), len(used)
        self._adders = [
            summing_matrix(number[own], self.count + 1).tocsr() for own in groups.of_row
        ]
        others = [p for p in joint.parts if not any(p.term is own.term for own in effects.rows)]
        self._others = Joint(others, joint.size, joint.count, joint.weights, joint.constant)
        self.batch, self.is_large = max(TILE // effects.count, 1), effects.count > TILE // 2
        if len(effects.pattern.keys) == len(self.latent):
            self.roots = Diagonal()
        elif (width := groups.slot.max() + 1) <= _LARGEST_BLOCK:
            self.roots = Blocks(effects.pattern, self.group, groups.slot)
            self.batch = max(min(self.batch, 8 * TILE // (self.count * width**2)), 1)

    def _predictors(self, points: Array) -> list[list[Any]]:
        found = []
        for own in self.effects.rows:
            predictors: list[Any] = [None] * own.term.width
            for k, position in own.term.scalars.items():
                predictors[k] = points[:, position, None]
            for design, matrix in zip(own.term.designs, own.matrices, strict=True):
                part = _times(matrix, points[:, span(design.index)])
                earlier = predictors[design.predictor]
                predictors[design.predictor] = part if earlier is None else earlier + part
            found.append(predictors)
        return found

    def by_group(self, points: Array) -> Array:
        triples = zip(self.effects.rows, self._predictors(points), self._adders, strict=True)
        total = np.zeros((len(points), self.count + 1))
        for own, at, adder in triples:
            total += _times(adder, own.term.partials(((),), at, weights=own.weights)[0][0])
        return total

    def _rest(self, points: Array) -> Array:
        return values_at(self._others, points)

    def _peak_values(self, points: Array, climbed: Array) -> Array:
        return climbed

    def _inner(self, points: Array) -> Sequence[Inner]:
        return [
            at
            for first in range(0, len(points), self.batch)
            for at in self._inner_tile(points[first : first + self.batch])
        ]

    def _inner_tile(self, points: Array) -> list[Inner]:
        pattern, count = self.effects.pattern, len(points)
        values, gradient = np.zeros(count), np.zeros((count, len(self.latent)))
        hessian = np.zeros((count, len(pattern.keys)))
        for own, at in zip(self.effects.rows, self._predictors(points), strict=True):
            rows, sums = own.term.partials(own.inner_keys, at, weights=own.weights)
            table = dict(zip(own.inner_keys, rows, strict=True))
            values += sums[0]
            for k, transposed in own.transposed.items():
                gradient += _times(transposed, table[k,])
            for pair, spread in zip(own.pairs, own.maps, strict=True):
                hessian -= [spread.to_entries(weights) for weights in table[pair]]
        return [Inner(v, g, pattern, h) for v, g, h in zip(values, gradient, hessian, strict=True)]


def conditionals(marginal: LaplaceMarginal, joint: Objective) -> Conditionals:
    if isinstance(marginal.effects, RowEffects) and isinstance(joint, Joint):
        return RowConditionals(marginal, joint)
    return Conditionals(marginal, joint)
