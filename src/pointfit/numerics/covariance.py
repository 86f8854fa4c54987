"""A normal distribution's covariance, held as factors so that it never needs to be dense."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pointfit.numerics.cholesky import Factor
from pointfit.numerics.pairs import row_pairs
from pointfit.numerics.types import Array, Matrix, dense

_CHUNK = 4_000_000
_LARGE = 100_000  # entries of a dense Jacobian, which is then not worth a sparse copy


@dataclass(frozen=True)
class FactoredCovariance:
    """`root @ root.T`, plus the inverse of a sparse precision pushed through `carrier`."""

    root: Array
    factor: Factor | None = None
    carrier: Matrix = None

    def variances(self, jacobian: Matrix) -> Array:
        """The delta-method variance of each row."""
        total = np.square(jacobian @ self.root).sum(-1)
        if self.factor is None:
            return total
        if isinstance(jacobian, np.ndarray) and jacobian.size > _LARGE:
            return total + self.factor.forms(self.carrier.T @ jacobian.T)
        part = sparse.csr_array(jacobian @ self.carrier)
        unsolved = np.diff(part.indptr) > 16
        short = np.flatnonzero(~unsolved)
        row, a, b, product = row_pairs(part[short], part[short])
        entries = self.factor.entries(a, b)
        unsolved[short[row[np.isnan(entries)]]] = True
        extra = np.bincount(short[row], product * entries, len(total)) * 1.0
        rest = np.flatnonzero(unsolved)
        for rows in np.array_split(rest, 1 + len(rest) * self.carrier.shape[1] // _CHUNK):
            extra[rows] = self.factor.forms(dense(part[rows]).T) if len(rows) else 0
        return total + extra

    def covariance(self, jacobian: Matrix) -> Array:
        image = jacobian @ self.root
        total = image @ image.T
        if self.factor is not None:
            part = jacobian @ self.carrier
            total += part @ self.factor.solve(dense(part).T)
        return total

    def conditional(self) -> "FactoredCovariance":
        """The sparse part alone."""
        return FactoredCovariance(self.root[:, :0], self.factor, self.carrier)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Centred draws, one in each row."""
        draws = rng.standard_normal((count, self.root.shape[1])) @ self.root.T
        if self.factor is not None:
            noise = rng.standard_normal((self.carrier.shape[1], count))
            draws += (self.carrier @ self.factor.draw(noise)).T
        return draws
