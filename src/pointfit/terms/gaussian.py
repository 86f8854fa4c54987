"""The Gaussian route: densities that read a large Cholesky factor.

The forms and log-determinants become coefficients, and the rest is lowered row by row. So the route
serves a multivariate t as well. Where the rest is linear, the term is Gaussian.
"""

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pointfit.algebra.shape import switching_functions
from pointfit.model.lowering.matrices import factorisations
from pointfit.numerics.types import Array, Derivatives, Matrix
from pointfit.terms.base import Term, along
from pointfit.terms.coloured import Coloured
from pointfit.terms.composite import Composite
from pointfit.terms.design import Design
from pointfit.terms.lowered import Given, rowwise_term
from pointfit.terms.matrices import Covariances
from pointfit.terms.quadratic_forms import QuadraticForms, Residuals
from pointfit.terms.route import Context
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.sparse_determinant import sparse_determinant


class GaussianTerm(Term):
    """Row i is `constants[i] + power * (form i / 2 + half the log-determinant of its matrix)`.

    `power` is -1 for a normal density.
    """

    takes_cheaply = True

    def __init__(self, forms: QuadraticForms, constants: Array, power: float) -> None:
        self.forms, self.constants, self.power = forms, constants, power
        self.count, self.size, self.depends = len(constants), forms.size, forms.depends
        self.work = forms.work
        self._condensed: tuple[Array | None, float, Residuals, Array, Array] | None = None

    @property
    def precision(self) -> float:
        return self.forms.precision

    def rows(self, x: Array) -> Array:
        own, owner = self.forms.rows(x), self.forms.residuals.owner
        forms, half_logdets = own[..., : self.count], own[..., self.count + owner]
        return self.constants + self.power * (forms / 2 + half_logdets)

    def _total(self, x: Array, order: int, weights: Array | None, moves: bool) -> Derivatives:
        known, residuals = self._condensed, self.forms.residuals
        if known is None or known[0] is not weights:
            own = np.ones(self.count) if weights is None else weights
            by_matrix = np.bincount(residuals.owner, own, self.forms.matrices.count)
            few = residuals.condensed(own)
            known = self._condensed = weights, float(own @ self.constants), *few, by_matrix
        _, constant, residuals, own, by_matrix = known
        with self.forms.threads():
            found = self.forms.total(
                x, order, residuals, self.power / 2 * own, self.power * by_matrix, moves
            )
        return found._replace(value=found.value + constant)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        return along(self._total(x, order, weights, True), basis)

    def within(self, x: Array, order: int, weights: Array | None, free: Array) -> Derivatives:
        return self._total(
            x, order, weights, bool(np.isin(self.forms.matrices.positions, free).any())
        )

    def jacobian(self, x: Array) -> Matrix:
        own = self.forms.jacobian(x)
        return self.power * (own[: self.count] / 2 + own[self.count + self.forms.residuals.owner])

    def take(self, rows: Array | slice) -> "GaussianTerm":
        forms = QuadraticForms(self.forms.matrices, self.forms.residuals.take(rows))
        return GaussianTerm(forms, self.constants[rows], self.power)

    def marginal(self) -> "GaussianTerm | None":
        """Up to a constant, the density of a few elements of one long vector."""
        matrices = self.forms.matrices
        if self.count > 1 or (chosen := matrices.representatives()) is None:
            return None
        forms = QuadraticForms(matrices.principal(chosen), self.forms.residuals.elements(chosen))
        return GaussianTerm(forms, self.constants * len(chosen) / matrices.size, self.power)

    def check_derivatives(self, x: Array) -> bool:
        return self.forms.check_derivatives(x)


class Elliptical(Composite):
    """Any other function of the forms, such as a multivariate t. The forms come first."""

    def take(self, rows: Array | slice) -> Composite:
        """Leaves out the vectors that these rows do not read."""
        outer, (forms, *others) = self.outer.take(rows), self.inner
        assert isinstance(outer, RowTerm) and isinstance(forms, QuadraticForms)
        is_kept = np.ones(outer.size, bool)
        vectors = is_kept[self.size :][: len(forms.residuals.owner)]
        vectors[:] = False
        is_kept[list(outer.scalars.values())] = True
        for design, matrix in zip(outer.designs, outer.matrices(), strict=True):
            is_kept[design.index[abs(matrix).sum(0) > 0]] = True
        places = np.cumsum(is_kept) - 1
        scalars = {predictor: int(places[at]) for predictor, at in outer.scalars.items()}
        designs = [
            Design(own.predictor, places[own.index[used]], matrix[:, used])
            for own, matrix in zip(outer.designs, outer.matrices(), strict=True)
            if (used := is_kept[own.index]).any()
        ]
        if len(designs) < len(outer.designs):
            return Composite(outer, self.inner)
        some = QuadraticForms(forms.matrices, forms.residuals.take(np.flatnonzero(vectors)))
        size = int(is_kept.sum())
        outer = RowTerm(outer.formula, outer.columns, scalars, designs, outer.count, size)
        return Elliptical(outer, [some, *others])


def gaussian_term(context: Context, var: Variable) -> Term | None:
    given = []
    for found in factorisations(var, context.values):
        own = sparse_determinant(context, found) or QuadraticForms.of(context, found)
        pairs = (found.forms, 0), (found.half_logdet, own.count - _stack(context, found.matrix))
        given.append(Given(own, {v: at for v, at in pairs if v is not None}, found.checks))
    term = rowwise_term(context, var, given=given) if given else None
    if not isinstance(term, Composite) or not isinstance(term.inner[0], QuadraticForms):
        return term
    return _as_gaussian(term) or Elliptical(term.outer, term.inner)


def covariances_in(term: Term) -> list[Covariances]:
    if isinstance(term, Composite):
        return [own for inner in term.inner for own in covariances_in(inner)]
    term = term.forms if isinstance(term, GaussianTerm) else term
    return [term.matrices] if isinstance(term, QuadraticForms | Coloured) else []


def _stack(context: Context, matrix: Variable) -> int:
    return int(np.prod(context.values.shape(matrix)[:-2]))


def _as_gaussian(term: Composite) -> GaussianTerm | None:
    outer, (forms, *others) = term.outer, term.inner
    if others or not (isinstance(forms, QuadraticForms) and _is_linear(outer)):
        return None
    count, owner, origin = outer.count, forms.residuals.owner, np.zeros(outer.size)
    if len(owner) != count:
        return None
    slopes = sparse.csr_array(outer.jacobian(origin))
    power = 2 * slopes[0, term.size]
    # A determinant that is data has gone into the constants already.
    is_data = not len(forms.matrices.positions)
    columns = term.size + np.column_stack([np.arange(count), count + owner]).ravel()
    entries = np.tile([power / 2, 0 if is_data else power], count)
    expected = sparse.csr_array((entries, columns, 2 * np.arange(count + 1)), slopes.shape)
    if not power < 0 or (slopes != expected).nnz:
        return None
    constants = outer.rows(origin)
    if is_data:
        constants -= power * forms.rows(origin[: term.size])[count + owner]
    return GaussianTerm(forms, constants, power)


def _is_linear(term: Term) -> bool:
    if not isinstance(term, RowTerm):
        return False
    slopes = (term.kernel.derivative((k,)) for k in range(term.width))
    return not (any(slope.unknowns for slope in slopes) or switching_functions(term.formula))
