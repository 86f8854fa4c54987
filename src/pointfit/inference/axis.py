"""The scale along which a quantity is profiled.

A free variable that is a function of one coordinate is profiled by holding that coordinate.
Anything else is held by a constraint, on the log or logit scale that its support calls for.
"""

import numpy as np

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.inference.quantities import Quantity
from pointfit.inference.uncertainty import Link
from pointfit.numerics.types import Array, dense
from pointfit.objective.restricted import RestrictedObjective

_STEPS_BACK = 16  # from an estimate with no error to the initial point, which sets the unit


class Axis:
    """One quantity, on a scale where it can take any value."""

    def __init__(self, quantity: Quantity, by_link: bool = False) -> None:
        solution, self.term = quantity.solution, quantity.term
        self.x, restricted = solution.maximum.x, solution.restricted
        slopes = dense(self.term.jacobian(solution.x))[0]
        moved, latent = np.flatnonzero(slopes), restricted.objective.latent.coordinates
        if len(latent) and np.isin(moved, latent).any():
            what = "integrated effects"
            if quantity.name in solution.problem.reml_names:
                what = "the coefficients that REML integrates out"
            raise ModelError(
                f"`{quantity.labels[0]}` depends on {what}, which have no profile "
                "likelihood. Use the fit's own errors or a parametric bootstrap."
            )
        reading = quantity.read()
        self.estimate, natural_se = float(reading.estimate[0]), float(reading.se[0])
        # A step function, or a value that does not exist, gives no direction to set out in.
        self.is_stuck = not (len(moved) or reading.at_limit[0]) or np.isnan(
            self.term.rows(self.x)[0]
        )
        self.link = Link(*quantity.bounds())
        self.coordinate = None if by_link else _own_coordinate(quantity, moved)
        if self.coordinate is None:
            self.logarithmic = bool(self.link.below[0] or self.link.above[0])
            value = self.term.rows(self.x)
            self.origin = float(self.link.forward(value)[0])
            if self.logarithmic and not (natural_se > 0 and np.isfinite(self.origin)):
                # From a limit, start where the value still has digits to tell it from the edge.
                self.origin = float(np.clip(self.origin, *self._resolved))
            self.slopes = slopes * np.nan_to_num(self.link.slope(value), posinf=0)
            self.sign = 1.0
        else:
            self.logarithmic = bool(np.isfinite(restricted.strides[self.coordinate]))
            self.origin = self.x[self.coordinate]
            self.slopes = np.eye(1, len(slopes), self.coordinate)[0]
            self.sign = np.sign(slopes[self.coordinate] or self.natural(1) - self.natural(-1))
        se = float(np.sqrt(solution.covariance.variances(self.slopes[None])[0]))
        self.is_fixed = natural_se <= tol.NO_ERROR * abs(self.estimate) and self._is_constant(
            restricted
        )
        self.is_regular = natural_se > 0 and se > 0
        if self.is_regular:
            self.unit = se
        elif self.logarithmic:
            self.unit = 1.0
        else:
            travel = abs(self.slopes @ (self.x - solution.initial))
            self.unit = (travel or abs(self.origin) or 1.0) / _STEPS_BACK

    @property
    def _resolved(self) -> tuple[float, float]:
        """The part of a log or logit scale on which rounding does not hide the value."""
        low, high = (
            tol.RESOLVED_NEAR_A_BOUND if 0 < abs(e[0]) < np.inf else tol.END_OF_A_LOG_SCALE
            for e in (self.link.low, self.link.high)
        )
        return -low, high

    def _is_constant(self, restricted: RestrictedObjective) -> bool:
        z = self.x[restricted.free]
        elsewhere = restricted.lift(
            z + np.random.default_rng(0).uniform(0.01, 0.02, len(z)) * (1 + abs(z))
        )
        here = self.term.rows(self.x)
        return elsewhere is None or bool(
            np.allclose(self.term.rows(elsewhere), here, tol.UNCHANGED, 0)
        )

    def far_end(self, side: float) -> float:
        """Where on a log or logit scale to stop, and take the support's end for the interval's."""
        return side * (tol.END_OF_A_LOG_SCALE + max(side * self.origin, 0) * self.is_regular)

    def natural(self, t: float) -> float:
        if self.coordinate is None:
            return float(self.link.backward(np.array([t]))[0])
        x = self.x.copy()
        x[self.coordinate] = t
        return float(self.term.rows(x)[0])


def _own_coordinate(quantity: Quantity, moved: Array) -> int | None:
    """The free coordinate of which the quantity is a function alone, if there is one."""
    problem = quantity.solution.problem
    variable = problem.graph.unknowns.get(quantity.name or "")
    if (
        variable is None
        or quantity.rows is None
        or getattr(variable.transform, "ndim_supp", 0) != 0
    ):
        return None
    j = int(problem.parameters.spans[variable.name][quantity.rows[0]])
    return j if set(moved) <= {j} and j in quantity.solution.restricted.free else None
