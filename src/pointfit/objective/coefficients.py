"""REML's coefficients outside Gaussian models.

The restricted likelihood gives the variance parameters. Its own mode in the coefficients is a joint
one with the effects, which is biased towards zero as penalised quasi-likelihood is. The estimates
here maximise the likelihood with the effects integrated out, given those variance parameters. In a
Gaussian model both are generalised least squares.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

import pointfit.tolerances as tol
from pointfit.errors import Finding
from pointfit.numerics.cholesky import Factor
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.newton import NewtonResult, trust_region_newton
from pointfit.numerics.symmetric import inverse_root
from pointfit.numerics.types import Array, Derivatives, dense, summing_matrix
from pointfit.objective.base import Latent, Objective
from pointfit.objective.rebasing import Shear
from pointfit.objective.restricted import RestrictedObjective
from pointfit.objective.wrapper import Wrapper


def climb_coefficients(
    marginal: Objective, x: Array, coefficients: Array
) -> tuple[RestrictedObjective, NewtonResult]:
    """With all else as in `x`. They are unbounded, so no stride limits their steps."""
    restricted = RestrictedObjective(marginal, x, coefficients, np.full(len(x), np.inf))
    return restricted, trust_region_newton(restricted, x[coefficients], tol.CONVERGED_IF_COSTLY)


class MarginalCoefficients(Wrapper, Latent):
    """The restricted likelihood `base`, with the estimates that `marginal()` gives in its place."""

    def __init__(
        self,
        base: Objective,
        marginal: Callable[[], Objective],
        coefficients: Array,
        shear: Shear | None,
    ) -> None:
        super().__init__(base)
        self.coordinates = base.latent.coordinates
        self._build, self._coefficients = marginal, coefficients
        self._shear = shear
        self._last = np.empty(0)

    @cached_property
    def _marginal(self) -> Objective:
        return self._build()

    @property
    def latent(self) -> Latent:
        return self

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        return self.base.evaluate(x, order, free, basis)

    def uncorrected(self) -> Objective | None:
        return self.base.units.uncorrected()

    def with_modes(self, x: Array) -> Array:
        given = np.delete(np.arange(len(x)), self.coordinates)
        if not (len(self._last) and np.array_equal(self._last[given], x[given])):
            start = self.base.latent.with_modes(x)
            restricted, top = climb_coefficients(self._marginal, start, self._coefficients)
            self._last = self._marginal.latent.with_modes(restricted.point(top.z))
        return self._last

    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        """The coefficients move with the other parameters, and the effects with them all."""
        x, count, root = self.with_modes(x), len(self._coefficients), root.copy()
        root[self.coordinates] = 0
        picks = dense(summing_matrix(self._coefficients, len(x)))
        picks = picks if self._shear is None else self._shear.back(picks)
        basis = np.hstack([picks, root[:, root.any(0)]])
        free = np.flatnonzero(basis.any(1))
        hessian = self._marginal.evaluate(x, 2, free, basis[free]).hessian
        spread = inverse_root(-hessian[:count, :count], tol.SINGULAR_INFORMATION).root
        own = picks @ spread
        root[:, root.any(0)] += own @ spread.T @ hessian[:count, count:]
        whole = self._marginal.latent.covariance(x, np.hstack([own, root]))
        return _as_conditional(whole, count)

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return self.base.latent.accuracy(x)


class _Extended(Factor):
    """The factor of a matrix of some `size`, followed by an identity of any size."""

    def __init__(self, inner: Factor, size: int) -> None:
        self._inner, self._size = inner, size

    def solve(self, right: Array) -> Array:
        return np.concatenate([self._inner.solve(right[: self._size]), right[self._size :]])

    def draw(self, noise: Array) -> Array:
        return np.concatenate([self._inner.draw(noise[: self._size]), noise[self._size :]])

    def _invert(self) -> Array:
        return self._inner.inverse

    def entries(self, rows: Array, cols: Array) -> Array:
        found, inside = 1.0 * (rows == cols), np.maximum(rows, cols) < self._size
        found[inside] = self._inner.entries(rows[inside], cols[inside])
        return found


def _as_conditional(whole: FactoredCovariance, count: int) -> FactoredCovariance:
    """The same covariance, with the first columns of the root moved to its conditional part."""
    assert whole.factor is not None
    carrier = sparse.hstack([whole.carrier, sparse.csr_array(whole.root[:, :count])], "csr")
    factor = _Extended(whole.factor, whole.carrier.shape[1])
    return FactoredCovariance(whole.root[:, count:], factor, carrier)
