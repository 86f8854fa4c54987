"""A maximum of a marginal likelihood, as a place at which to compare methods of integration.

A finer method's gradient there, in units of the standard errors, is the distance by which that
method would move the estimates.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.quadratic import QuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.restricted import RestrictedObjective
from pointfit.objective.rules import Integral, Rule

MEASURING = 1e9  # floating-point operations (half a second) for a slope in every direction
_REMOVING = 1e10  # and to remove a harmless shift by differences; it grows as the shift squared
_MOST_REMOVING = 1e11
_SWEEPS, _SWEEP_WORK = 8, 1500  # of EP from nearby sites; floating-point operations for a row
_STEP = 0.1  # SE, for the slope of a term that has only a value


class Error(NamedTuple):
    """The `shift` of the estimates in standard errors, and the `gap` in log-likelihood.

    `better` is a rule that removes most of it, if one can be afforded. An error that could not be
    measured has an infinite shift.
    """

    shift: float = 0.0
    gap: float = 0.0
    better: Rule | None = None
    left: tuple[float, float] | None = None  # the shift and gap of `better`, if they are known


@dataclass(frozen=True)
class Place:
    """A maximum under `rule`, at `z` on `restricted`, with the curvature there."""

    integral: Integral
    rule: Rule
    restricted: RestrictedObjective
    z: Array
    curvature: QuadraticModel

    @cached_property
    def x(self) -> Array:
        return self.integral.laplace.with_modes(self.restricted.point(self.z))

    @cached_property
    def root(self) -> Array:
        """Uncorrelated steps of one standard error in z."""
        return self.curvature.whiten(np.eye(len(self.z)))

    def reading(self, objective: Objective) -> Array:
        """The value, then the slopes along `root`."""
        value, gradient, _ = self.restricted.on(objective)(self.z, min(len(self.z), 1))
        if not np.isfinite(value):
            return np.full(1 + len(self.z), np.nan)
        return np.append(value, gradient @ self.root if len(self.z) else [])

    @cached_property
    def own(self) -> Array:
        return self.reading(self.integral.objective(self.rule._replace(offset=0), self.x))

    def beside(self, direction: Array) -> tuple[Array, float]:
        """A nearby point along a unit combination of the `root`, and the distance to it."""
        step = self.root @ direction
        length = _STEP / max(1.0, np.max(np.abs(step) / self.restricted.stride))
        x = self.restricted.lift(self.z + length * step)
        return self.x if x is None else x, length

    @property
    def pass_work(self) -> float:
        laplace = self.integral.laplace
        return laplace.joint.traits.work + 1e3 * len(laplace.coordinates)

    @property
    def solve_work(self) -> float:
        """Of EP from nearby sites."""
        rows = self.integral.laplace.joint.units.count
        return _SWEEPS * (self.pass_work + _SWEEP_WORK * rows)

    @property
    def is_large(self) -> bool:
        """Whether a slope of EP in every direction costs more than a routine check may."""
        return len(self.z) * self.solve_work > MEASURING

    def affordable(self, shift: float) -> float:
        """The work for each value of a term that is differenced to remove `shift`."""
        values = len(self.z) * (len(self.z) + 16) + 2
        budget = min(_REMOVING * (shift / tol.HARMLESS_SHIFT) ** 2, _MOST_REMOVING)
        return budget / values


def shift_of(difference: Array) -> float:
    return float(np.nan_to_num(np.linalg.norm(difference[1:]), nan=np.inf))


def error_of(difference: Array, better: Rule | None) -> Error:
    return Error(shift_of(difference), float(np.nan_to_num(difference[0])), better)
