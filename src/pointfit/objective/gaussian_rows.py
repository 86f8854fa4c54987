"""A Gaussian term's share of Laplace's method, when its residuals are linear in the effects."""

import numpy as np
from scipy import sparse

from pointfit.numerics.cholesky import Pattern
from pointfit.numerics.pairs import row_pairs
from pointfit.numerics.types import Array, Matrix
from pointfit.terms.gaussian import GaussianTerm
from pointfit.terms.quadratic_forms import outer_sums


class GaussianRows:
    """The residuals are `loading @ u` plus what the other parameters give. P is their precision."""

    def __init__(self, term: GaussianTerm, weights: Array | None, loading: Matrix) -> None:
        self.term, self.weights, self.loading = term, weights, loading
        self.matrices, self.residuals = term.forms.matrices, term.forms.residuals
        self.scales = -term.power * (np.ones(term.count) if weights is None else weights)
        width = self.matrices.size
        vector, a, b = np.indices((term.count, width, width)).reshape(3, -1)
        pair, i, j, product = row_pairs(loading[vector * width + a], loading[vector * width + b])
        place = (self.residuals.owner[vector] * width + a) * width + b
        self.entries, self._place = (i, j), place[pair]
        self._products = product * self.scales[vector[pair]]
        self._spread: Matrix = None
        self._halves = np.empty(0)

    @staticmethod
    def pair_count(term: GaussianTerm, loading: Matrix) -> float:
        lengths = np.diff(loading.indptr).reshape(term.count, -1).sum(1).astype(float)
        return float(np.square(lengths.clip(term.forms.matrices.size)).sum())

    def attach(self, pattern: Pattern) -> None:
        shape = self.matrices.count * self.matrices.size**2, len(pattern.keys)
        places = self._place, pattern.find(*self.entries)
        self._spread = sparse.csr_array((self._products, places), shape)
        self._halves = np.where(pattern.rows == pattern.cols, 1, 0.5)

    def negative_hessian(self, x: Array) -> Array | None:
        """Z' P Z on the pattern, which does not depend on the effects."""
        roots = self.matrices.roots(x)
        return None if roots is None else roots.precisions.ravel() @ self._spread * self._halves

    def _solved(self, x: Array, vectors: Array) -> Array:
        roots, owner = self.matrices.roots(x), self.residuals.owner
        assert roots is not None
        return roots.whiten(roots.whiten(vectors, owner), owner, transposed=True)

    def value_and_gradient(self, x: Array) -> tuple[float, Array]:
        solved = self._solved(x, self.residuals.values(x)) * self.scales[:, None]
        return self.term.evaluate(x, 0, self.weights).value, -solved.ravel() @ self.loading

    def pull_back(self, x: Array, inverse: Array, adjoint: Array) -> Array:
        """The gradient of its value, plus its slope along `adjoint`, minus tr(H^-1 Z' P Z) / 2."""
        matrices, owner, roots = self.matrices, self.residuals.owner, self.matrices.roots(x)
        assert roots is not None
        here = self._solved(x, self.residuals.values(x))
        moved = self._solved(x, (self.loading @ adjoint).reshape(here.shape))
        total = self.residuals.pull_back(x, 1, -self.scales[:, None] * (here + moved)).gradient
        if len(matrices.positions):
            precisions, weighted = roots.precisions, self.scales[:, None] * here
            scatter = outer_sums(here + 2 * moved, weighted, owner, matrices.count)
            spread = precisions @ (self._spread @ inverse).reshape(precisions.shape) @ precisions
            counts = np.bincount(owner, self.scales, matrices.count)[:, None, None]
            cotangent = (scatter + scatter.mT) / 2 + spread - counts * precisions
            total[matrices.positions] += matrices.pull_back(x, 1, cotangent / 2).gradient
        return total
