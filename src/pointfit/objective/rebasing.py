"""REML's integral in a basis where no coefficient's column nearly repeats the others.

Laplace's method factors X'WX, which loses twice the digits that collinearity costs X. So such a
column, as of a raw year or a time stamp, is replaced by its residual on the earlier ones. That is a
shear, whose determinant is 1, so the integral is the same. Everything inside the `Integral` is in
the new basis, and `Rebased` turns its modes and their covariance back.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pointfit.errors import Finding
from pointfit.numerics.collinearity import collinear_columns, stacked
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, Derivatives, Matrix, summing_matrix
from pointfit.objective.base import Latent, Objective, Traits
from pointfit.objective.joint import Joint
from pointfit.objective.wrapper import Wrapper
from pointfit.terms.base import LARGEST_DENSE, Term
from pointfit.terms.composite import Composite
from pointfit.terms.design import Design
from pointfit.terms.gaussian import GaussianTerm
from pointfit.terms.quadratic_forms import QuadraticForms, Residuals
from pointfit.terms.rowwise import RowTerm


def _as_designs(term: RowTerm, coordinates: Array) -> tuple[dict[int, int], list[Design]]:
    """Its scalars and designs, with any scalar among the `coordinates` as a column of ones."""
    scalars = {k: at for k, at in term.scalars.items() if at not in coordinates}
    ones = np.ones((term.count, 1))
    more = [Design(k, np.array([at]), ones) for k, at in term.scalars.items() if k not in scalars]
    return scalars, [*term.designs, *more]


def _columns(term: RowTerm, coordinates: Array) -> list[Matrix]:
    """For each linear predictor that reads these coordinates, its slopes in them."""
    found: dict[int, Matrix] = {}
    place = np.full(term.size, -1)
    place[coordinates] = np.arange(len(coordinates))
    for design in _as_designs(term, coordinates)[1]:
        if len(read := np.flatnonzero(place[design.index] >= 0)):
            spread = summing_matrix(place[design.index[read]], len(coordinates)).T
            own = design.block(slice(0, term.count))[:, read] @ spread
            key = design.predictor
            found[key] = found[key] + own if key in found else own
    return list(found.values())


def _changed(term: Term, coordinates: Array, change: Callable[[RowTerm], RowTerm]) -> Term | None:
    """With a `change` to each row-wise term in it that reads the coordinates, if no other does."""
    if not np.isin(term.depends, coordinates).any():
        return term
    if isinstance(term, RowTerm):
        return change(term)
    if isinstance(term, Composite):
        if any(np.isin(own.depends, coordinates).any() for own in term.inner):
            return None
        outer = _changed(term.outer, coordinates, change)
        return None if outer is None else Composite(outer, term.inner)
    if isinstance(term, GaussianTerm):
        matrices, old = term.forms.matrices, term.forms.residuals
        if np.isin(matrices.positions, coordinates).any():
            return None
        if (own := _changed(old.term, coordinates, change)) is None:
            return None
        forms = QuadraticForms(matrices, Residuals(own, old.data, old.owner, old.width))
        return GaussianTerm(forms, term.constants, term.power)
    return None


@dataclass(frozen=True)
class Shear:
    """A unit of coordinate `moved[k]` in the new basis is the move `steps[:, k]` in the old."""

    moved: Array
    steps: Matrix

    @classmethod
    def of(cls, joint: Joint, coefficients: Array) -> "Shear | None":
        """None if it is not needed, or if a term that has no designs reads the coefficients."""
        if not 1 < len(coefficients) <= LARGEST_DENSE:
            return None
        blocks: list[Matrix] = []

        def note(term: RowTerm) -> RowTerm:
            blocks.extend(_columns(term, coefficients))
            return term

        if any(_changed(p.term, coefficients, note) is None for p in joint.parts) or not blocks:
            return None
        found = collinear_columns(stacked(blocks))
        if not (is_moved := ~found.is_redundant).any():
            return None
        steps = sparse.csr_array(found.steps[:, is_moved])
        steps = sparse.csr_array(summing_matrix(coefficients, joint.size) @ steps)
        return cls(coefficients[found.columns[is_moved]], steps)

    def back(self, values: Matrix) -> Matrix:
        """A point, or the columns of a matrix, from the new basis to the old."""
        change = self.steps - summing_matrix(self.moved, self.steps.shape[0])
        return values + change @ values[self.moved]

    def applied(self, joint: Joint) -> Joint:
        read = np.flatnonzero(np.diff(self.steps.indptr))
        parts = []
        for part in joint.parts:
            term = _changed(part.term, read, lambda own: self._term(own, read))
            assert term is not None
            parts.append(replace(part, term=term))
        return Joint(parts, joint.size, joint.count, joint.weights, joint.constant)

    def _term(self, term: RowTerm, read: Array) -> RowTerm:
        (scalars, old), designs = _as_designs(term, read), []
        residuals: dict[int, Array] = {}
        for design in old:
            if not np.isin(design.index, read).any():
                designs.append(design)
                continue
            matrix, key = design.block(slice(0, term.count)), design.predictor
            own = np.flatnonzero(np.isin(design.index, read))
            steps = self.steps[design.index[own]].toarray()
            residuals[key] = residuals.get(key, 0) + matrix[:, own] @ steps
            if len(kept := np.flatnonzero(~np.isin(design.index, self.moved))):
                designs.append(Design(key, design.index[kept], matrix[:, kept]))
        order = np.argsort(self.moved)
        designs += [Design(key, self.moved[order], own[:, order]) for key, own in residuals.items()]
        return RowTerm(term.formula, term.columns, scalars, designs, term.count, term.size)


class Rebased(Wrapper, Latent):
    """The marginal likelihood `base`, whose integrated coordinates are in the `shear`'s basis."""

    def __init__(self, base: Objective, shear: Shear) -> None:
        super().__init__(base)
        self.shear, self.coordinates = shear, base.latent.coordinates

    def around(self, base: Objective) -> Objective:
        return self if base is self.base else Rebased(base, self.shear)

    @property
    def traits(self) -> Traits:
        return self.base.traits

    @property
    def latent(self) -> Latent:
        return self

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        return self.base.evaluate(x, order, free, basis)

    def rough_derivatives(self, x: Array, free: Array) -> Derivatives | None:
        return self.base.units.rough_derivatives(x, free)

    def likelihood(self, keep: Collection[str] = ()) -> Objective:
        return self.around(self.base.likelihood(keep))

    def subsamples(self) -> Sequence[Objective]:
        return list(map(self.around, self.base.units.subsamples()))

    def uncorrected(self) -> Objective | None:
        own = self.base.units.uncorrected()
        return None if own is None else self.around(own)

    def with_modes(self, x: Array) -> Array:
        mode = self.base.latent.with_modes(x)
        return x if mode is x else self.shear.back(mode)

    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        own, back = self.base.latent.covariance(x, root), self.shear.back
        return FactoredCovariance(back(own.root), own.factor, back(sparse.csr_array(own.carrier)))

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return self.base.latent.accuracy(x)
