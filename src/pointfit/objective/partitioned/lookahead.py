"""Spares the pass that certifies a maximum, by taking its gradient during the pass before."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from pointfit.numerics.newton import PROBE_LENGTH, probe_signs
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.partitioned.sums import Sums

_NEAR = 0.1  # of the probe's length


@dataclass(frozen=True)
class _Probed:
    """The exact gradient `there`, a `step` from the point whose Hessian this is."""

    x: Array
    step: Array
    there: Derivatives
    hessian: Array

    def at(self, x: Array) -> Derivatives | None:
        """The certificate subtracts the same Hessian term, so it tests the measured gradient."""
        gap = x - self.x - self.step
        # Without signs, so that no flat direction can hide a long way.
        size = np.abs(self.hessian.diagonal())
        bend = self.hessian @ gap
        near = size @ gap**2 < _NEAR**2 * (size @ self.step**2)
        if not (near and abs(gap @ bend) < _NEAR**2 * abs(self.step @ self.hessian @ self.step)):
            return None
        value, gradient, _ = self.there
        return Derivatives(value + gap @ (gradient + bend / 2), gradient + bend)


class Lookahead:
    """`Sums.at`, for an ascent. The last Hessian but one tells where the probe will fall."""

    def __init__(self, sums: Sums) -> None:
        self._sums = sums
        self._plan: tuple[Array, Array] | None = None  # the free coordinates, and a step in them
        self._probed: _Probed | None = None

    def note(self, total: Derivatives, free: Array) -> None:
        """Within a standard error of the maximum, the next Newton step may be the last."""
        self._plan = None
        if not (isinstance(total.hessian, np.ndarray) and len(free)):
            return
        try:
            upper = linalg.cholesky(-total.hessian)
            distance = linalg.norm(linalg.solve_triangular(upper, total.gradient, trans="T"))
        except (linalg.LinAlgError, ValueError):
            return
        if distance < 1:
            self._plan = free, PROBE_LENGTH * linalg.solve_triangular(upper, probe_signs(len(free)))

    def at(self, x: Array, order: int, free: Array) -> Derivatives:
        sums, plan = self._sums, self._plan
        if sums.knows(x, order):
            return sums.at(x, order, None)
        probed, self._probed = self._probed, None
        if order == 1 and probed is not None and (found := probed.at(x)) is not None:
            return found
        if order == 2 and plan is not None and np.array_equal(plan[0], free):
            step = np.zeros(len(x))
            step[free] = plan[1]
            there, here = sums.read_pair(x, x + step), sums.at(x, 2, None)
            if np.isfinite(here.value + there.value):
                self._probed = _Probed(x.copy(), step, there, here.hessian)
        return sums.at(x, order, None)
