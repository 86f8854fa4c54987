"""The inner problem of a Laplace approximation: the joint density as a function of the effects."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from pointfit.algebra.expression import ZERO
from pointfit.algebra.kernel import Key
from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.differences import Differencer, slopes
from pointfit.numerics.pairs import Pairs, pair_count
from pointfit.numerics.types import Array, Matrix, dense, summing_matrix
from pointfit.objective.base import Objective
from pointfit.objective.joint import Joint
from pointfit.terms.base import widened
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


class _Rows:
    """One term, with a sparse map `loadings[k]` from the effects to each predictor that has any."""

    def __init__(self, term: RowTerm, weights: Array | None, latent: Array) -> None:
        self.term, self.weights = term, weights
        place = np.full(term.size, -1)
        place[latent] = np.arange(len(latent))
        self.matrices = term.matrices(slice(0, term.count))
        blocks = [
            (k, np.array([j]), np.ones((term.count, 1)))
            for k, j in term.scalars.items()
            if place[j] >= 0
        ]
        blocks += [
            (d.predictor, d.index, m) for d, m in zip(term.designs, self.matrices, strict=True)
        ]
        self.loadings: dict[int, Matrix] = {}
        for predictor, index, matrix in blocks:
            if (own := place[index] >= 0).any():
                part = widened(
                    sparse.csr_array(matrix if own.all() else matrix[:, own]),
                    place[index[own]],
                    len(latent),
                )
                self.loadings[predictor] = (
                    self.loadings[predictor] + part if predictor in self.loadings else part
                )
        self.loadings = dict(sorted(self.loadings.items()))
        self.transposed = {predictor: loading.T for predictor, loading in self.loadings.items()}

        def nonzero(keys: Iterable[Key]) -> tuple[tuple[int, ...], ...]:
            ordered = dict.fromkeys(tuple(sorted(key)) for key in keys)
            return tuple(key for key in ordered if term.kernel.derivative(key) is not ZERO)

        every = range(term.width)
        self.pairs = nonzero(combinations_with_replacement(self.loadings, 2))
        self.inner_keys = ((), *((k,) for k in self.loadings), *self.pairs)
        self.mixed = nonzero((k, c) for k in self.loadings for c in every)
        self.third = nonzero((*pair, c) for pair in self.pairs for c in every)
        self.outer_keys = (*((c,) for c in every), *self.mixed, *self.third)
        self.maps: list[Pairs] = []

    @property
    def pair_count(self) -> float:
        return sum(pair_count(self.loadings[a], self.loadings[b]) for a, b in self.pairs)

    def entries(self) -> list[Pairs]:
        """For each pair of predictors, what a row's curvature adds to the upper triangle."""
        return [Pairs(self.loadings[a], self.loadings[b]) for a, b in self.pairs]

    def table(self, keys: tuple[Key, ...], predictors: list[Any]) -> dict[Key, Array]:
        return dict(zip(keys, self.term.table(keys, predictors, self.weights), strict=True))

    def mixed_product(self, table: dict[Key, Array], c: int, moves: dict[int, Any]) -> Any:
        keys = ((min(c, k), max(c, k), move) for k, move in moves.items())
        return sum(
            (table[a, b] * move for a, b, move in keys if (a, b) in table),
            np.zeros(self.term.count),
        )


class RowEffects:
    """Exact, from each row's third derivatives and the inverse Hessian on its own pattern."""

    def __init__(
        self,
        joint: Joint,
        latent: Array,
        rows: list[_Rows],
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
                rows.append(_Rows(part.term, weights, latent))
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

    def cotangents(self, x: Array, factor: Factor) -> list[list[Array]]:
        """The derivative of the Laplace approximation in each linear predictor of each row."""
        return self.cotangents_by(x, factor.inverse, factor.solve)

    def cotangents_by(
        self, x: Array, inverse: Array, solve: Callable[[Array], Array]
    ) -> list[list[Array]]:
        """The same, from the inverse Hessian on the pattern and a way to multiply by all of it."""
        inverse = 2 * inverse
        inverse[self.pattern.diagonal] /= 2
        tables, cotangents, total = [], [], np.zeros(len(self.latent))
        for own in self.rows:
            table = own.table(own.outer_keys, own.term.predictors(x, own.matrices))
            found = [table[c,] for c in range(own.term.width)]
            for pair, spread in zip(own.pairs, own.maps, strict=True):
                keys = [
                    (c, key)
                    for c in range(own.term.width)
                    if (key := tuple(sorted((*pair, c)))) in table
                ]
                leverage = spread.to_rows(inverse) / 2 if keys else None
                for c, key in keys:
                    found[c] += table[key] * leverage
            for k, transposed in own.transposed.items():
                total += transposed @ found[k]
            tables.append(table)
            cotangents.append(found)
        # The mode moves with the parameters; one solve accounts for that in all of them.
        adjoint = solve(total)
        for own, table, found in zip(self.rows, tables, cotangents, strict=True):
            moves = {k: loading @ adjoint for k, loading in own.loadings.items()}
            for c in range(own.term.width):
                found[c] += own.mixed_product(table, c, moves)
        return cotangents

    def pull_back(self, by_row: list[list[Array]], free: Array | None = None) -> Array:
        """From `cotangents` to the gradient, which need be right only in the `free` coordinates."""
        total, is_free = np.zeros(self.joint.size), np.full(self.joint.size, free is None)
        is_free[[] if free is None else free] = True
        for own, cotangents in zip(self.rows, by_row, strict=True):
            for predictor, position in own.term.scalars.items():
                total[position] += cotangents[predictor].sum()
            for design, matrix in zip(own.term.designs, own.matrices, strict=True):
                if is_free[design.index].any():
                    total[design.index] += cotangents[design.predictor] @ matrix
        return total

    def gradient(self, x: Array, factor: Factor, free: Array) -> Array:
        total = self.pull_back(self.cotangents(x, factor), free)
        for part, weights in self.others:
            total += part.term.evaluate(x, 1, weights).gradient
        return total[free]

    def cross(self, x: Array, directions: Array) -> Array:
        found = np.zeros((len(self.latent), directions.shape[1]))
        for own in self.rows:
            table = own.table(own.mixed, own.term.predictors(x, own.matrices))
            for column, direction in zip(found.T, directions.T, strict=True):
                moves = dict(enumerate(own.term.predictors(direction, own.matrices)))
                for k, transposed in own.transposed.items():
                    column += transposed @ own.mixed_product(table, k, moves)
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
