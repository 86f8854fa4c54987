"""The log-determinant of a sparse precision matrix, without ever forming it densely."""

import numpy as np

from pointfit.model.building import building
from pointfit.model.evaluation.blocks import value_by_blocks
from pointfit.model.lowering.matrices import Factorised, possibly_nonzero
from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.differences import slope
from pointfit.numerics.types import DIFFERENCED, Array, Derivatives, Matrix, dense
from pointfit.terms.base import Block, Term, along, assemble
from pointfit.terms.route import Context

_FEWEST_ROWS = 150
_MOST_FILL = 0.05  # share of the entries that may be nonzero
_MOST_PARAMETERS = 50  # each costs two factorisations for a Hessian
_STEP = 1e-4  # by which a difference changes the matrix, relative to itself


class SparseDeterminant(Term):
    """One row, log det Q / 2. `entries` is Q on its `pattern`, in the parameters at `depends`.

    The gradient is tr(Q^-1 dQ) / 2 from the selected inverse, which the Hessian differences.
    """

    count = 1

    def __init__(self, entries: Term, pattern: Pattern, depends: Array, size: int) -> None:
        self.entries, self.pattern, self.depends, self.size = entries, pattern, depends, size
        self.work = 1e3 * (1 + 2 * len(depends)) * len(pattern.keys)
        self._shares = np.where(pattern.rows == pattern.cols, 0.5, 1.0)
        self._known: tuple[Array, Factor | None] | None = None

    @property
    def precision(self) -> float:
        return DIFFERENCED

    def _factor(self, own: Array) -> Factor | None:
        known = self._known
        if known is None or not np.array_equal(known[0], own):
            known = self._known = own, self.pattern.factor(self.entries.rows(own))
        return known[1]

    def rows(self, x: Array) -> Array:
        if x.ndim > 1:
            return np.apply_along_axis(self.rows, -1, x)
        factor = self._factor(x[self.depends])
        return np.array([-np.inf if factor is None else factor.logdet / 2])

    def _cotangent(self, factor: Factor | None) -> Array:
        return self._shares * (np.nan if factor is None else factor.inverse)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        weight, own = 1.0 if weights is None else weights[0], x[self.depends]
        value = weight * self.rows(x)[0]
        if not order:
            return Derivatives(value)
        found = self.entries.evaluate(own, order, weight * self._cotangent(self._factor(own)))
        gradient, hessian = np.zeros(self.size), None
        gradient[self.depends] = found.gradient
        if order == 2:
            square = dense(found.hessian) + weight * self._traces(own)
            hessian = assemble([Block(self.depends, self.depends, square, False)], self.size)
        return along(Derivatives(value, gradient, hessian), basis)

    def _traces(self, own: Array) -> Array:
        """-tr(Q^-1 dQ Q^-1 dQ) / 2."""
        values, slopes = self.entries.rows(own), dense(self.entries.jacobian(own))
        diagonal = values[self.pattern.diagonal]
        scale = np.sqrt(diagonal[self.pattern.rows] * diagonal[self.pattern.cols])
        traces = np.zeros((len(own), len(own)))

        def change(along: Array, length: float) -> Array:
            moved = slope(
                lambda q: self._cotangent(self.pattern.factor(q)), values, length * along, False
            )
            return moved @ slopes / length

        for k in np.flatnonzero(slopes.any(0)):
            length = _STEP / np.abs(slopes[:, k] / scale).max()
            traces[k] = change(slopes[:, k], length)
            # Near a singular matrix, its entries say too little about how fast its inverse moves.
            if not (size := np.sqrt(abs(traces[k, k]) / self.pattern.size) * length) < 2 * _STEP:
                traces[k] = change(slopes[:, k], length * (_STEP / size if size > 0 else _STEP))
        return (traces + traces.T) / 2

    def jacobian(self, x: Array) -> Matrix:
        return self.evaluate(x, 1).gradient[None]

    def check_derivatives(self, x: Array) -> bool:
        return self.entries.check_derivatives(x[self.depends])


def sparse_determinant(context: Context, found: Factorised) -> Term | None:
    values, shape = context.values, context.values.shape(found.matrix)
    size = shape[-1]
    if found.forms is not None or size < _FEWEST_ROWS or values.size(found.matrix) != size**2:
        return None
    with building():
        mask = possibly_nonzero(found.matrix, values)
    stored = np.broadcast_to(value_by_blocks(values, mask), shape).reshape(size, size)
    own, positions = context.narrowed(found.matrix)
    if np.count_nonzero(stored) > _MOST_FILL * size**2 or len(positions) > _MOST_PARAMETERS:
        return None
    rows, cols = np.nonzero(stored)
    pattern = Pattern(rows[rows >= cols], cols[rows >= cols], size)
    picks: tuple[int | Array, ...] = (*[0] * (len(shape) - 2), pattern.cols, pattern.rows)
    return SparseDeterminant(own.elements(found.matrix, picks), pattern, positions, context.size)
