"""The density and gradient that NUTS calls, in coordinates that the fit has whitened."""

from math import isfinite
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pointfit.algebra.native.tape import Cells, Tape
from pointfit.model.stand_in import Density
from pointfit.numerics.types import Array, selecting_matrix
from pointfit.objective.joint import Joint
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.progress import quietly
from pointfit.terms.base import Term
from pointfit.terms.composite import Composite, Total
from pointfit.terms.rowwise import RowTerm

_ROUND_ENOUGH = 2.0  # factor by which an eigenvalue of the correlations may differ from one
# Beyond these, NumPy's vector instructions gain more than its calls cost.
_MOST_ROWS, _MOST_ENTRIES = 20_000, 2_000_000


class Whitening(NamedTuple):
    """The root `diag(scale) (I + axes diag(stretch) axes')` of a covariance.

    It leaves alone the directions that are nearly round, so it is cheap if most of them are.
    """

    scale: Array
    axes: Array
    stretch: Array

    @classmethod
    def of(cls, root: Array) -> "Whitening":
        """From any root, or from the scales alone."""
        if root.ndim == 1:
            return cls(root, np.empty((len(root), 0)), np.empty(0))
        scale = np.linalg.norm(root, axis=1)
        axes, spreads, _ = np.linalg.svd(root / scale[:, None])
        kept = np.abs(2 * np.log(spreads)) > np.log(_ROUND_ENOUGH)
        return cls(scale, axes[:, kept], spreads[kept] - 1)

    def _stretched(self, w: Array, stretch: Array) -> Array:
        return w + (w @ self.axes * stretch) @ self.axes.T if len(stretch) else w

    def coloured(self, w: Array) -> Array:
        return self._stretched(w, self.stretch) * self.scale

    def whitened(self, step: Array) -> Array:
        return self._stretched(step / self.scale, 1 / (1 + self.stretch) - 1)

    def slope(self, gradient: Array) -> Array:
        return self._stretched(gradient * self.scale, self.stretch)


def whitened_density(restricted: RestrictedObjective, whitening: Whitening) -> Density:
    """Around the origin of `restricted`. It is `MachineCode` if the terms allow that."""
    centre, joint = restricted.origin[restricted.free], restricted.objective

    def by_numpy(w: Array) -> tuple[float, Array]:
        with quietly():
            value, gradient, _ = restricted(centre + whitening.coloured(w), 1)
            if not isfinite(value):
                return -np.inf, np.zeros(len(w))
            return float(value), whitening.slope(gradient)

    if not isinstance(joint, Joint) or restricted.constraints:
        return by_numpy
    if not all(_suits_a_tape(part.term) for part in joint.parts):
        return by_numpy
    tape = _recorded(joint, restricted, whitening)
    return by_numpy if tape.calls_python else tape.compiled()


def _suits_a_tape(term: Term) -> bool:
    if isinstance(term, Composite):
        return all(map(_suits_a_tape, (term.outer, *term.inner)))
    if isinstance(term, Total):
        return _suits_a_tape(term.whole)
    if not isinstance(term, RowTerm) or term.count > _MOST_ROWS:
        return False
    return sum(matrix.size for matrix in term.matrices()) <= _MOST_ENTRIES


def _recorded(joint: Joint, restricted: RestrictedObjective, whitening: Whitening) -> Tape:
    tape, (scale, axes, stretch) = Tape(len(restricted.free)), whitening
    placing = selecting_matrix(restricted.free, joint.size).T @ sparse.diags_array(scale)
    x = tape.product(restricted.origin[:, None], tape.one)
    tape.add_product(x, placing, tape.input)
    tape.add_product(x, placing @ (axes * stretch), tape.product(axes.T, tape.input))
    tape.add_product(tape.output, np.full((1, 1), joint.constant), tape.one)
    for part, weights in zip(joint.parts, joint.row_weights, strict=True):
        _record(tape, part.term, x, rows := tape.cells(part.term.count))
        # A sparse matrix passes over a row of no weight, which may be impossible.
        adder = np.ones((1, rows.length)) if weights is None else sparse.csr_array(weights[None])
        tape.add_product(tape.output, adder, rows)
    return tape


def _record(tape: Tape, term: Term, x: Cells, rows: Cells) -> None:
    if isinstance(term, Total):
        _record(tape, term.whole, x, each := tape.cells(term.whole.count))
        tape.add_product(rows, np.ones((1, each.length)), each)
    elif isinstance(term, Composite):
        extended, used = tape.cells(term.outer.size), x.length
        tape.add_product(extended.part(0, used), sparse.eye_array(used), x)
        for inner in term.inner:
            _record(tape, inner, x, extended.part(used, inner.count))
            used += inner.count
        _record(tape, term.outer, extended, rows)
    else:
        assert isinstance(term, RowTerm)
        predictors = {number: x.part(place, 1) for number, place in term.scalars.items()}
        for design, matrix in zip(term.designs, term.matrices(), strict=True):
            if design.predictor not in predictors:
                predictors[design.predictor] = tape.cells(term.count)
            coefficients = tape.product(selecting_matrix(design.index, x.length), x)
            tape.add_product(predictors[design.predictor], matrix, coefficients)
        formulas = list(map(term.kernel.derivative, term.kernel.keys(1)))
        tape.add_rows(rows, formulas, predictors, term.columns)
