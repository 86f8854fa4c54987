"""The inner problem of a Laplace approximation: the joint density as a function of the effects."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple, Protocol

import numpy as np

from pointfit.algebra.kernel import Table
from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.differences import Differencer, slopes
from pointfit.numerics.types import Array, dense, summing_matrix
from pointfit.objective.base import Objective
from pointfit.objective.effect_rows import EffectRows, joined, weighted_sum
from pointfit.objective.joint import Joint
from pointfit.terms.rowwise import RowTerm

MOST_PAIRS = 4e7


class System(Protocol):
    """Factors minus the Hessian in the effects, from values that are stored as on a `Pattern`."""

    diagonal: Array

    def factor(self, values: Array) -> Factor | None: ...


class Inner(NamedTuple):
    """The joint density, its gradient in the effects, and minus its Hessian in them."""

    value: float
    gradient: Array
    pattern: System
    negative_hessian: Array


class Effects(Protocol):
    is_quadratic: bool
    count: int  # of the rows that one evaluation of the inner problem reads

    def given(self, x: Array) -> Callable[[Array], Inner]:
        """The inner problem as a function of the effects, with all else as in `x`."""

    def gradient(self, x: Array, factor: Factor, free: Array) -> Array:
        """The gradient of the Laplace approximation, at a point whose effects are at their mode."""

    def cross(self, x: Array, directions: Array) -> Array:
        """How the gradient in the effects changes along each column."""


class Slopes(NamedTuple):
    """What one term adds to the gradient of the approximation, at the mode of the effects.

    To first order, a row's share of the approximation is its density f plus each of the
    `multipliers` times the derivative of f by that key. Its slopes are the `cotangents`.
    """

    table: Table
    multipliers: Table
    cotangents: list[Array]


class RowEffects:
    """Exact, from each row's third derivatives and the inverse Hessian on its own pattern."""

    def __init__(
        self,
        joint: Joint,
        latent: Array,
        rows: list[EffectRows],
        more: Sequence[tuple[Array, Array]] = (),
    ) -> None:
        """The pattern also has room for `more` entries."""
        self.joint, self.latent, self.rows = joint, latent, rows
        self.count = sum(own.term.count for own in rows)
        pairs = zip(joint.parts, joint.row_weights, strict=True)
        self.others = [
            (p, weights) for p, weights in pairs if not any(p.term is own.term for own in rows)
        ]
        entries = [own.entries() for own in rows]
        every = [*more, *(place for own in entries for pairs in own for place in pairs.places)]
        i, j = (np.concatenate([np.empty(0, int), *(place[k] for place in every)]) for k in (0, 1))
        self.pattern = Pattern(i, j, len(latent))
        for own, found in zip(rows, entries, strict=True):
            own.maps = [pairs.onto(self.pattern) for pairs in found]
        self.is_quadratic = not any(
            set(key) <= own.loadings.keys() for own in rows for key in own.third
        )

    @classmethod
    def of(cls, joint: Objective, latent: Array) -> "RowEffects | None":
        if not isinstance(joint, Joint):
            return None
        rows = []
        for part, weights in zip(joint.parts, joint.row_weights, strict=True):
            if np.isin(part.term.depends, latent).any():
                if not isinstance(part.term, RowTerm):
                    return None
                rows.append(EffectRows(part.term, weights, latent))
        affordable = sum(own.pair_count for own in rows) < MOST_PAIRS
        return cls(joint, latent, rows) if affordable else None

    def with_others_of(self, joint: Joint) -> "RowEffects":
        """For a joint density that lacks some parts, none of which reads the effects."""
        same = copy(self)
        same.joint, same.others = joint, [pair for pair in self.others if pair[0] in joint.parts]
        return same

    def levels(self) -> Array | None:
        """For each unit, which level of the factor with the most levels it is in."""
        parts = {id(part.term): part for part in self.joint.parts if part.is_likelihood}
        best = None
        for own in (own for own in self.rows if id(own.term) in parts):
            for loading in own.loadings.values():
                for ends in (loading.indptr[:-1], loading.indptr[1:] - 1) if loading.nnz else ():
                    used = loading.indices[ends.clip(0, loading.nnz - 1)]
                    found = np.zeros(self.joint.count, int)
                    found[parts[id(own.term)].unit_index] = (np.cumsum(np.bincount(used) > 0) - 1)[
                        used
                    ]
                    best = found if best is None or found.max() > best.max() else best
        return best

    def offsets(self, x: Array) -> Callable[[Array], list[list[Any]]]:
        """Each term's linear predictors as a function of the effects."""
        outer = x.copy()
        outer[self.latent] = 0
        bases = [own.term.predictors(outer, own.matrices) for own in self.rows]

        def predictors(u: Array) -> list[list[Any]]:
            return [
                [
                    base + own.loadings[k] @ u if k in own.loadings else base
                    for k, base in enumerate(found)
                ]
                for own, found in zip(self.rows, bases, strict=True)
            ]

        return predictors

    def given(self, x: Array) -> Callable[[Array], Inner]:
        predictors = self.offsets(x)
        rest = self.joint.constant + sum(
            p.term.evaluate(x, 0, weights).value for p, weights in self.others
        )

        def inner(u: Array) -> Inner:
            value, gradient, negative_hessian = (
                rest,
                np.zeros(len(u)),
                np.zeros(len(self.pattern.keys)),
            )
            for own, at in zip(self.rows, predictors(u), strict=True):
                table = own.table(own.inner_keys, at)
                value += table[()].sum()
                for k, transposed in own.transposed.items():
                    gradient += transposed @ table[k,]
                for pair, spread in zip(own.pairs, own.maps, strict=True):
                    negative_hessian -= spread.to_entries(table[pair])
            return Inner(value, gradient, self.pattern, negative_hessian)

        return inner

    def slopes(self, x: Array, inverse: Array, solve: Callable[[Array], Array]) -> list[Slopes]:
        """From the inverse Hessian on the pattern, and a way to multiply by all of it."""
        halved = inverse.copy()
        halved[self.pattern.diagonal] /= 2
        found, total = [], np.zeros(len(self.latent))
        for own in self.rows:
            table = own.table(own.outer_keys, own.term.predictors(x, own.matrices))
            every = [(c,) for c in range(own.term.width)]
            leverages: Table = {
                pair: spread.to_rows(halved)
                for pair, spread in zip(own.pairs, own.maps, strict=True)
                if any(joined(pair, c) in table for c in every)
            }
            for c in every if leverages else ():
                table[c] += weighted_sum(table, c, leverages)
            for k, transposed in own.transposed.items():
                total += transposed @ table[k,]
            found.append(Slopes(table, leverages, [table[c] for c in every]))
        # The mode moves with the parameters; one solve accounts for that in all of them.
        adjoint = solve(total)
        for own, (table, multipliers, cotangents) in zip(self.rows, found, strict=True):
            moves: Table = {(k,): loading @ adjoint for k, loading in own.loadings.items()}
            for predictor, cotangent in enumerate(cotangents):
                cotangent += weighted_sum(table, (predictor,), moves)
            multipliers |= moves
        return found

    def pull_back(self, by_row: list[Slopes], free: Array | None = None) -> Array:
        """The gradient of the rows, which need be right only in the `free` coordinates."""
        total, is_free = np.zeros(self.joint.size), np.full(self.joint.size, free is None)
        is_free[[] if free is None else free] = True
        for own, (_, _, cotangents) in zip(self.rows, by_row, strict=True):
            for predictor, position in own.term.scalars.items():
                total[position] += cotangents[predictor].sum()
            for design, matrix in zip(own.term.designs, own.matrices, strict=True):
                if is_free[design.index].any():
                    total[design.index] += cotangents[design.predictor] @ matrix
        return total

    def gradient(self, x: Array, factor: Factor, free: Array) -> Array:
        total = self.pull_back(self.slopes(x, factor.inverse, factor.solve), free)
        for part, weights in self.others:
            total += part.term.evaluate(x, 1, weights).gradient
        return total[free]

    def cross(self, x: Array, directions: Array) -> Array:
        found = np.zeros((len(self.latent), directions.shape[1]))
        for own in self.rows if directions.size else ():
            table = own.table(own.mixed, own.term.predictors(x, own.matrices))
            found += own.cross(table, directions)
        return found


class GeneralEffects:
    """For any objective: the log-determinant is differenced along the moving mode."""

    is_quadratic, count = False, 2**40  # it takes a whole Hessian each time

    def __init__(self, joint: Objective, latent: Array, strides: Array) -> None:
        self.joint, self.latent, self.strides = joint, latent, strides
        self._differencer = Differencer()

    def given(self, x: Array) -> Callable[[Array], Inner]:
        def inner(u: Array) -> Inner:
            point = x.copy()
            point[self.latent] = u
            value, gradient, hessian = self.joint.evaluate(point, 2, self.latent)
            return Inner(value, gradient, *Pattern.of(-hessian))

        return inner

    def _logdet(self, x: Array) -> float:
        at = self.given(x)(x[self.latent])
        factor = at.pattern.factor(at.negative_hessian)
        return np.nan if factor is None else factor.logdet

    def _steps(self, x: Array, directions: Array) -> Array:
        """Lengths along the columns over which the joint density hardly bends."""
        return self._differencer.lengths(self.joint.value, x, directions) / 4

    def gradient(self, x: Array, factor: Factor, free: Array) -> Array:
        axes = dense(summing_matrix(free, len(x)))
        gradient = self.joint.evaluate(x, 1, np.concatenate([free, self.latent])).gradient
        axes[self.latent] = factor.solve(self.cross(x, axes))
        found = gradient[: len(free)] + gradient[len(free) :] @ axes[self.latent]
        lengths = np.minimum(self._steps(x, axes), 1e-3 * self.strides[free])
        return found - slopes(self._logdet, x, axes * lengths, accurate=False) / lengths / 2

    def cross(self, x: Array, directions: Array) -> Array:
        def gradient(point: Array) -> Array:
            return self.joint.evaluate(point, 1, self.latent).gradient

        if not directions.shape[1]:
            return np.zeros((len(self.latent), 0))
        lengths = self._steps(x, directions) / 30
        return slopes(gradient, x, directions * lengths, accurate=False) / lengths
