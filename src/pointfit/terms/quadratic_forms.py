"""The quadratic forms r' K^-1 r and the log-determinants of a multivariate density.

With P = K^-1, a = P r and S the weighted sum of a a', the trace formulas are

    d (r' P r)   = 2 a' dr - a' dK a        d2 (r' P r)   = 2 (dr - dK a)' P (dr - dK a)
    d log det K  = tr(P dK)                 d2 log det K  = -tr(P dK P dK)

to which the terms of r and K add their own second derivatives.
"""

from contextlib import AbstractContextManager

import numpy as np
from scipy import sparse

from pointfit.model.lowering.matrices import Factorised, shared_mean
from pointfit.numerics.types import Array, Derivatives, Matrix, dense, summing_matrix
from pointfit.terms.base import Block, Term, add_up, along, assemble, widened
from pointfit.terms.matrices import Covariances, Roots
from pointfit.terms.matrix_slopes import MatrixSlopes, matrix_slopes
from pointfit.terms.route import Context
from pointfit.terms.threads import threads_for

_CHUNK = 4_000_000  # entries of the residuals' Jacobian that are held at once
_CALLS = 5e6  # Python's overhead for one Hessian, in floating-point operations


class Residuals:
    """The vectors r: the rows of `term`, or else each row of `data` minus its one row.

    `owner` says which matrix each vector goes with.
    """

    def __init__(self, term: Term, data: Array | None, owner: Array, width: int) -> None:
        self.term, self.data, self.owner, self.width = term, data, owner, width

    def values(self, x: Array) -> Array:
        own = self.term.rows(x).reshape(-1, self.width)
        return own if self.data is None else self.data - own

    def take(self, rows: Array | slice) -> "Residuals":
        if self.data is not None:
            return Residuals(self.term, self.data[rows], self.owner[rows], self.width)
        elements = np.arange(len(self.owner))[rows, None] * self.width + np.arange(self.width)
        return Residuals(self.term.take(elements.ravel()), None, self.owner[rows], self.width)

    def elements(self, chosen: Array) -> "Residuals":
        """Some elements of a single vector."""
        data = None if self.data is None else self.data[:, chosen]
        return Residuals(self.term.take(chosen), data, self.owner, len(chosen))

    def pull_back(self, x: Array, order: int, cotangents: Array) -> Derivatives:
        own = cotangents.ravel() if self.data is None else -cotangents.sum(0)
        return self.term.evaluate(x, order, own)

    def jacobian(self, x: Array) -> Matrix:
        """In the coordinates that it depends on."""
        own = self.term.jacobian(x)[:, self.term.depends]
        return own if self.data is None else np.tile(-dense(own), (len(self.owner), 1))

    def condensed(self, weights: Array) -> tuple["Residuals", Array]:
        """A few weighted vectors with the same total, mean and cross-products as all the data."""
        total, data = weights.sum(), self.data
        if data is None or len(data) <= 2 * self.width + 1 or weights.min() < 0 or not total:
            return self, weights
        mean = weights @ data / total
        spread = np.linalg.qr((data - mean) * np.sqrt(weights / total)[:, None], mode="r")
        spread *= np.sqrt(self.width)
        few = mean + np.vstack([spread, -spread])
        condensed = Residuals(self.term, few, self.owner[: len(few)], self.width)
        return condensed, np.full(len(few), total / len(few))


class QuadraticForms(Term):
    """Each vector's form, followed by half the log-determinant of each matrix."""

    def __init__(self, matrices: Covariances, residuals: Residuals) -> None:
        self.matrices, self.residuals, self.size = matrices, residuals, residuals.term.size
        self.count = len(residuals.owner) + matrices.count
        self.depends = np.union1d(matrices.positions, residuals.term.depends)
        moving = 1.0 + len(matrices.positions)
        algebra = moving * matrices.count * matrices.size**2 * (4 * matrices.size + moving)
        self.work = matrices.entries.work + residuals.term.work + algebra + _CALLS

    @classmethod
    def of(cls, context: Context, found: Factorised) -> "QuadraticForms":
        values, matrices = context.values, Covariances(context, found.matrix)
        if found.forms is None or found.residuals is None:
            none = Residuals(context.nothing(), None, np.empty(0, int), matrices.size)
            return cls(matrices, none)
        shape, width = values.shape(found.forms), matrices.size
        stack = np.arange(matrices.count).reshape(values.shape(found.matrix)[:-2])
        owner = np.broadcast_to(stack, shape).ravel()
        if matrices.count == 1 and (pair := shared_mean(found.residuals, values)):
            data = np.asarray(values.value(pair[0]), float).reshape(-1, width)
            return cls(matrices, Residuals(context.term(pair[1]), data, owner, width))
        grids = np.indices(values.shape(found.residuals), sparse=True)
        picks = tuple(np.broadcast_to(grid, (*shape, width)).ravel() for grid in grids)
        term = context.elements(found.residuals, picks)
        return cls(matrices, Residuals(term, None, owner, width))

    @property
    def precision(self) -> float:
        return max(self.matrices.entries.precision, self.residuals.term.precision)

    def threads(self) -> AbstractContextManager[None]:
        size, moving = self.matrices.size, len(self.matrices.positions)
        return threads_for(max(size**3 / 3, (size * moving) ** 2))

    def rows(self, x: Array) -> Array:
        if x.ndim > 1:
            return np.apply_along_axis(self.rows, -1, x)
        with self.threads():
            if (roots := self.matrices.roots(x)) is None:
                return np.full(self.count, np.inf)
            white = roots.whiten(self.residuals.values(x), self.residuals.owner)
        return np.concatenate([np.einsum("rd,rd->r", white, white), roots.half_logdets])

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        own = np.ones(self.count) if weights is None else weights
        by_vector, by_matrix = np.split(own, [-self.matrices.count])
        with self.threads():
            found = self.total(x, order, *self.residuals.condensed(by_vector), by_matrix)
        return along(found, basis)

    def total(
        self,
        x: Array,
        order: int,
        residuals: Residuals,
        weights: Array,
        by_matrix: Array,
        moves_matrices: bool = True,
    ) -> Derivatives:
        """The weighted sum of the forms of `residuals` and of the halved log-determinants."""
        matrices, owner, size = self.matrices, residuals.owner, self.size
        if (roots := matrices.roots(x)) is None:
            nowhere = np.full(size, np.nan), assemble([], size)
            return Derivatives(np.inf * (weights.sum() + by_matrix.sum()), *nowhere[:order])
        white = roots.whiten(residuals.values(x), owner)
        value = weights @ np.einsum("rd,rd->r", white, white) + by_matrix @ roots.half_logdets
        if not order:
            return Derivatives(value)
        solved = roots.whiten(white, owner, transposed=True)
        parts = [residuals.pull_back(x, order, 2 * weights[:, None] * solved)]
        gradient, blocks, slopes, where = np.zeros(size), [], None, matrices.positions
        if moves_matrices and len(where):
            scatter = outer_sums(solved, weights[:, None] * solved, owner, matrices.count)
            found = matrices.pull_back(
                x, order, by_matrix[:, None, None] / 2 * roots.precisions - scatter
            )
            gradient[where] = found.gradient
            if order == 2:
                slopes = matrix_slopes(matrices, roots, x, len(solved))
                traces = slopes.traces(scatter, solved, weights, by_matrix)
                blocks.append(Block(where, where, found.hessian + traces, False))
        if order == 2 and len(residuals.term.depends):
            blocks += self._residual_blocks(x, roots, residuals, weights, solved, slopes)
        parts.append(Derivatives(0, gradient, assemble(blocks, size) if order == 2 else None))
        return add_up(parts)._replace(value=value)

    def _residual_blocks(
        self,
        x: Array,
        roots: Roots,
        residuals: Residuals,
        weights: Array,
        solved: Array,
        slopes: MatrixSlopes | None,
    ) -> list[Block]:
        """2 dr' P dr and -2 dr' P dK a."""
        where, width = residuals.term.depends, residuals.width
        if residuals.data is not None:  # every vector moves alike, so only their sum matters
            residuals, solved = residuals.take(slice(1)), (weights @ solved)[None]
            weights, scales = weights.sum(keepdims=True), np.ones(1)
        else:
            scales = weights
        breadth = width * (min(self.size, 300) + len(self.matrices.positions) + width)
        length, square, cross = max(_CHUNK // breadth, 1), 0, 0
        for rows in (slice(at, at + length) for at in range(0, len(weights), length)):
            some = residuals.take(rows) if len(weights) > length else residuals
            jacobian = some.jacobian(x)
            square += jacobian.T @ _times(roots.precisions, some.owner, weights[rows], jacobian)
            if slopes is not None:
                moves = slopes.times(solved[rows], some.owner)
                moves = moves.reshape(-1, moves.shape[-1])
                cross += jacobian.T @ _times(roots.precisions, some.owner, scales[rows], moves)
        blocks = [Block(where, where, 2 * square, False)]
        mixed = Block(where, self.matrices.positions, -2 * cross, True)
        return blocks if slopes is None else [*blocks, mixed]

    def jacobian(self, x: Array) -> Matrix:
        matrices, residuals, owner = self.matrices, self.residuals, self.residuals.owner
        if (roots := matrices.roots(x)) is None:
            return widened(
                np.full((self.count, len(self.depends)), np.nan), self.depends, self.size
            )
        solved = roots.whiten(roots.whiten(residuals.values(x), owner), owner, transposed=True)
        by_matrix = matrices.slopes_against(x, solved, owner, roots.precisions / 2)
        if residuals.data is None:
            adding = summing_matrix(np.repeat(np.arange(len(owner)), matrices.size), self.count)
            by_vector = adding.multiply(2 * solved.ravel()).tocsr() @ residuals.jacobian(x)
        else:
            slopes = residuals.take(slice(1)).jacobian(x)
            by_vector = np.vstack([2 * solved, np.zeros((1, matrices.size))]) @ slopes
        return widened(by_matrix, matrices.positions, self.size) + widened(
            by_vector, residuals.term.depends, self.size
        )

    def check_derivatives(self, x: Array) -> bool:
        entries, own = self.matrices.entries, x[self.matrices.positions]
        return entries.check_derivatives(own) | self.residuals.term.check_derivatives(x)


def outer_sums(left: Array, right: Array, owner: Array, count: int) -> Array:
    """For each matrix, the sum of the outer products of the rows that it owns."""
    if count == 1:
        return (left.T @ right)[None]
    products = (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
    return (summing_matrix(owner, count) @ products).reshape(count, left.shape[1], -1)


def _times(precisions: Array, owner: Array, weights: Array, columns: Matrix) -> Matrix:
    """The block diagonal matrix of each vector's weighted precision, times `columns`."""
    count, width = len(owner), precisions.shape[-1]
    if sparse.issparse(columns) and count > 1:
        blocks = precisions[owner] * weights[:, None, None], np.arange(count), np.arange(count + 1)
        return sparse.bsr_array(blocks).tocsr() @ columns
    own = precisions if len(precisions) == 1 else precisions[owner]
    product = own @ dense(columns).reshape(count, width, -1) * weights[:, None, None]
    return product.reshape(count * width, -1)
