"""The quadratic model of a surface at a point, in units that do not depend on the user's.

The Hessian is scaled to a unit diagonal. If its Cholesky factor is well conditioned, that serves
for everything. Otherwise its eigendecomposition does, and a step within a radius is found by
Newton's method on the damping, as in Levenberg and Marquardt's method.
"""

from functools import cached_property
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

import pointfit.tolerances as tol
from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.types import Array, Derivatives, Matrix, Surface


def _scale(diagonal: Array, memory: Array | None) -> Array:
    scale = np.sqrt(np.abs(diagonal))
    if memory is not None:
        # Curvature that vanishes for one iteration must not license a huge step.
        scale = np.maximum(scale, np.minimum(memory / 2, 100 * scale))
    return np.where(scale > 1e-150, scale, 1.0)


class DenseQuadraticModel:
    """Eigenvalues count by their size, so that a step climbs even where the surface is convex."""

    def __init__(
        self, surface: Surface, z: Array, at: Derivatives, memory: Array | None = None
    ) -> None:
        self.at, self.precision = at, surface.precision
        self.scale = _scale(at.hessian.diagonal(), memory)
        self._scaled = -at.hessian / self.scale / self.scale[:, None]
        self._upper, failed = lapack.dpotrf(self._scaled)
        doubtful = tol.ILL_CONDITIONED * self.precision
        self.well_conditioned = not failed and (
            len(z) == 0 or lapack.dpocon(self._upper, 1.0)[0] > doubtful
        )
        if self.well_conditioned:
            self.newton = self.solve(at.gradient)
            self.decrement, self.definite = float(self.newton @ at.gradient), True
            return
        if np.abs(self.spectrum[1]).min() < doubtful:
            self._sharpen(surface, z)
        directions, curvatures, slopes = self.spectrum
        self.definite = bool(np.all(curvatures > self.null))
        lengths = self._lengths(0.0)
        self.newton, self.decrement = directions @ lengths, float(lengths @ slopes)

    @classmethod
    def from_root(cls, surface: Surface, z: Array, root: Array) -> "DenseQuadraticModel":
        """With a root of the inverse curvature that is known better than the Hessian gives it."""
        found = cls(surface, z, surface(z, 2))
        directions, widths, _ = np.linalg.svd(found.scale[:, None] * root)
        directions = directions / found.scale[:, None]
        found.spectrum = directions, widths**-2, found.at.gradient @ directions
        found.root, found.well_conditioned, found.definite = root, False, True
        found.newton, found.decrement = np.zeros(len(z)), 0.0
        return found

    @property
    def null(self) -> float:
        """Curvature below this is rounding error, even after a second look."""
        return self.precision**1.6

    @cached_property
    def spectrum(self) -> tuple[Array, Array, Array]:
        """Directions of unit scaled length, with the downward curvature and slope along each."""
        curvatures, vectors = np.linalg.eigh(self._scaled)
        directions = vectors / self.scale[:, None]
        return directions, curvatures, self.at.gradient @ directions

    def _sharpen(self, surface: Surface, z: Array) -> None:
        """Differentiate again along the weak directions, stretched, to resolve their curvature."""
        directions, curvatures, slopes = (part.copy() for part in self.spectrum)
        weak = np.abs(curvatures) < self.precision**0.25
        basis = directions[:, weak] / np.sqrt(np.maximum(np.abs(curvatures[weak]), self.precision))
        again = surface(z, 2, basis)
        if again.hessian is None or not np.all(np.isfinite(again.hessian)):
            return
        values, vectors = np.linalg.eigh(-again.hessian)
        whitening = vectors / np.sqrt(np.maximum(np.abs(values), 1e-13))
        # NumPy's divide-and-conquer routine can fail to converge where many lengths are equal.
        stretched = self.scale[:, None] * basis @ whitening
        _, widths, turn = linalg.svd(stretched, False, check_finite=False, lapack_driver="gesvd")
        mix = whitening @ turn.T / np.maximum(widths, 1e-150)
        directions[:, weak], slopes[weak] = basis @ mix, again.gradient @ mix
        curvatures[weak] = -np.einsum("ij,ij->j", mix, again.hessian @ mix)
        order = np.argsort(curvatures)
        self.spectrum = directions[:, order], curvatures[order], slopes[order]

    def _lengths(self, damping: float) -> Array:
        _, curvatures, slopes = self.spectrum
        curvatures = np.abs(curvatures)
        # With no curvature, a slope is either rounding error or a straight line upwards.
        real = (curvatures > self.null) | (np.abs(slopes) > tol.STRAIGHT_SLOPE)
        return np.where(real, slopes, 0.0) / (
            np.where(curvatures > self.null, curvatures, 1e-8) + damping
        )

    def solve(self, gradient: Array) -> Array:
        if not (self.well_conditioned and gradient.size):
            return self.root @ (self.root.T @ gradient)
        return (lapack.dpotrs(self._upper, (gradient.T / self.scale).T)[0].T / self.scale).T

    def step(self, radius: float) -> tuple[Array, float]:
        """The best step no longer than `radius` in scaled units, and the gain it promises."""
        if linalg.norm(self.newton * self.scale, check_finite=False) <= radius:
            return self.newton, self.decrement / 2
        directions, curvatures, slopes = self.spectrum
        damping = 0.0
        for _ in range(40):
            lengths = self._lengths(damping)
            size = linalg.norm(lengths, check_finite=False)
            if size <= 1.1 * radius:
                break
            softness = np.sum((lengths / size) ** 2 / (np.abs(curvatures) + self.null + damping))
            damping += (size / radius - 1) / softness
        return directions @ lengths, float(lengths @ (slopes - np.abs(curvatures) * lengths / 2))

    def correction(self, step: Array, gradient: Array) -> Array:
        """The way back to the crest of a curved ridge, from the gradient at the end of `step`."""
        directions, curvatures, _ = self.spectrum
        slopes = (gradient - self.at.gradient - self.at.hessian @ step) @ directions
        # Damping this strong leaves the weak directions alone, and the step's length with them.
        damping = 2 * np.linalg.norm(slopes) / np.linalg.norm(step * self.scale)
        return directions @ (slopes / (np.abs(curvatures) + damping))

    def upward(self) -> Array | None:
        """A direction in which the surface curves upwards, if there is one."""
        if self.definite:
            return None
        directions, curvatures, _ = self.spectrum
        return directions[:, 0] / np.sqrt(-curvatures[0]) if curvatures[0] < -tol.SADDLE else None

    @cached_property
    def root(self) -> Array:
        """Columns of one standard error each, whose outer product is the inverse curvature."""
        if self.well_conditioned:
            inverse = lapack.dtrtri(self._upper)[0] if len(self.scale) else self._upper
            return inverse / self.scale[:, None]
        directions, curvatures, _ = self.spectrum
        return directions / np.sqrt(np.maximum(np.abs(curvatures), self.null))

    def whiten(self, noise: Array) -> Array:
        return self.root @ noise


class _Analysis:
    """The pattern of a symmetric sparse matrix, for any other that is stored in the same way."""

    def __init__(self, matrix: Matrix) -> None:
        self._starts, self._columns = matrix.indptr, matrix.indices
        rows = np.repeat(
            np.arange(matrix.shape[0], dtype=matrix.indices.dtype), np.diff(matrix.indptr)
        )
        self._kept = np.flatnonzero(rows >= matrix.indices)
        rows, cols = rows[self._kept], matrix.indices[self._kept]
        self.pattern = Pattern(rows, cols, matrix.shape[0])
        self._places = self.pattern.find(rows, cols)

    def fits(self, matrix: Matrix) -> bool:
        pairs = (self._starts, matrix.indptr), (self._columns, matrix.indices)
        return all(np.array_equal(*pair) for pair in pairs)

    def values(self, matrix: Matrix) -> Array:
        values = np.zeros(len(self.pattern.keys))
        values[self._places] = matrix.data[self._kept]
        return values


# An analysis costs several factorisations. It lasts as long as a surface that has used it.
_analyses: WeakValueDictionary[tuple[int, int], _Analysis] = WeakValueDictionary()
_last_used: WeakKeyDictionary[Surface, _Analysis] = WeakKeyDictionary()


def _analysis_for(surface: Surface, matrix: Matrix) -> _Analysis:
    found = _analyses.get(key := (matrix.shape[0], matrix.nnz))
    if found is None or not found.fits(matrix):
        found = _analyses[key] = _Analysis(matrix)
    _last_used[surface] = found
    return found


class SparseQuadraticModel:
    """The same for thousands of coordinates, by a sparse factor that is damped until it exists."""

    def __init__(self, surface: Surface, at: Derivatives, memory: Array | None = None) -> None:
        self.at, hessian = at, at.hessian.tocsr()
        hessian.sum_duplicates()  # which leaves one triangle in the order of its pattern
        self._analysis = _analysis_for(surface, hessian)
        self._pattern, self._values = self._analysis.pattern, -self._analysis.values(hessian)
        diagonal = self._values[self._pattern.diagonal]
        self.scale = _scale(diagonal, memory)
        damping = 0.0
        while (factor := self.damped(damping)) is None or self.weakness(
            factor
        ).min() < tol.NO_PIVOT:
            damping = max(1e-12, 10 * damping)
        self.factor = factor
        self.definite = self.well_conditioned = (
            damping == 0 and self.weakness(factor).min() > tol.WEAK_PIVOT
        )
        self.newton = self.solve(at.gradient)
        self.decrement = float(self.newton @ at.gradient)

    def damped(self, damping: float) -> Factor | None:
        values = self._values.copy()
        values[self._pattern.diagonal] += damping * self.scale**2
        return self._pattern.factor(values)

    def weakness(self, factor: Factor) -> Array:
        """The share of each coordinate's curvature that earlier ones do not explain."""
        return factor.pivots / self.scale**2

    def solve(self, gradient: Array) -> Array:
        return self.factor.solve(gradient)

    def step(self, radius: float) -> tuple[Array, float]:
        share = min(1.0, radius / max(float(np.linalg.norm(self.newton * self.scale)), 1e-300))
        return share * self.newton, self.decrement * share * (1 - share / 2)

    def upward(self) -> Array | None:
        return None

    def whiten(self, noise: Array) -> Array:
        return self.factor.draw(noise)


type QuadraticModel = DenseQuadraticModel | SparseQuadraticModel


def quadratic_model_at(
    surface: Surface, z: Array, at: Derivatives | None = None, memory: Array | None = None
) -> QuadraticModel | None:
    """The quadratic model, or None where a derivative is not finite."""
    at = surface(z, 2) if at is None else at
    if not np.isfinite(at.value):
        return None
    is_sparse = sparse.issparse(at.hessian)
    if not np.isfinite(at.gradient.sum() + (at.hessian.data if is_sparse else at.hessian).sum()):
        return None
    return (
        SparseQuadraticModel(surface, at, memory)
        if is_sparse
        else DenseQuadraticModel(surface, z, at, memory)
    )
