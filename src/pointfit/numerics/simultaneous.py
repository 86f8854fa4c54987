"""The distribution of the largest |t| among correlated estimates.

With R = A A' of rank r, the statistics are A u times a radius, where u is uniform on the sphere and
the squared radius over r has an F(r, df) distribution. Only u needs a numerical average, so the
result is smooth in t and df and repeats exactly.
"""

import numpy as np
from scipy import optimize, special, stats

import pointfit.tolerances as tol
from pointfit.numerics.types import Array

_DIRECTIONS = 2**15  # Sobol points on the sphere
_STRATA = 512  # into which their values are pooled
_NORMAL = 1e9  # degrees of freedom that stand for infinitely many


class LargestT:
    def __init__(self, root: Array) -> None:
        """`root` has a row for each estimate, and `root @ root.T` is their covariance."""
        rows = root / np.linalg.norm(root, axis=1, keepdims=True)
        vectors, values, _ = np.linalg.svd(rows, full_matrices=False)
        rows = (vectors * values)[:, values**2 > tol.DEPENDENT_CONTRAST * values[0] ** 2]
        self.count, self.rank = rows.shape
        points = special.ndtri(stats.qmc.Sobol(self.rank, seed=0).random(_DIRECTIONS).clip(1e-12))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        blocks = np.array_split(points, 1 + self.count // 64)
        reach = np.concatenate([np.abs(block @ rows.T).max(1) for block in blocks])
        self._reach = np.sort(reach).reshape(_STRATA, -1).mean(1)

    def sf(self, t: float, df: float) -> float:
        """P(max |T| > t), kept between its bounds: one test's p, and Bonferroni's."""
        df = min(df, _NORMAL)
        single = 2 * special.stdtr(df, -abs(t))
        found = special.fdtrc(self.rank, df, np.square(t / self._reach) / self.rank).mean()
        return float(np.clip(found, single, min(self.count * single, 1)))

    def critical_value(self, ci_prob: float, df: float) -> float:
        tails = (1 - ci_prob) / 2 / np.array([0.99, 1.01 * self.count])
        low, high = -special.stdtrit(min(df, _NORMAL), tails)
        return optimize.brentq(lambda t: self.sf(t, df) - 1 + ci_prob, low, high, xtol=1e-10)
