"""The shape of the set on which a supremum is reached, and the limits of quantities along it."""

from dataclasses import dataclass, field, replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.types import Array
from pointfit.terms.base import Term


@dataclass
class Geometry:
    """Seen from one point `x` of that set."""

    recession: Array | None = None  # the direction in which the supremum is approached
    curve: tuple[Array, Array] | None = None  # two points on the way there, if the way bends
    limits: int = 0  # how many dimensions go to a limit
    ridges: list[Array] = field(default_factory=list)  # directions along which nothing changes
    witnesses: list[Array] = field(default_factory=list)  # other points that are just as high
    unforced: Array = field(default_factory=lambda: np.empty(0, int))  # may head either way
    cusps: Array = field(default_factory=lambda: np.empty(0, int))  # fall steeply on both sides
    singular: bool = False  # some ridge is flat only over a limited range

    def moved(self, step: Array) -> "Geometry":
        """The same shape around a point that is `step` away."""
        curve = self.curve and (self.curve[0] + step, self.curve[1] + step)
        return replace(self, curve=curve, witnesses=[x + step for x in self.witnesses])

    def beyond(self, x: Array) -> tuple[Array, Array]:
        """Two points that are one and two equal stretches towards the limit."""
        assert self.recession is not None
        return self.curve or (
            x + tol.TO_THE_LIMIT * self.recession,
            x + 2 * tol.TO_THE_LIMIT * self.recession,
        )

    def limit(self, term: Term, x: Array, noticeable: Array | float = 0.0) -> Array:
        """Where each row is heading: a finite end if its steps shrink, and otherwise +-inf."""
        here, near, far = map(term.rows, (x, *self.beyond(x)))
        first, second = near - here, far - near
        steady = (np.abs(second) > tol.CONVERGING * np.abs(first)) & (np.abs(first) > noticeable)
        if self.curve:  # too short to arrive, so extrapolate by Aitken's method
            far = far + np.nan_to_num(
                np.where(
                    np.abs(second) < tol.CONVERGING * np.abs(first), second**2 / (first - second), 0
                )
            )
        end = np.where(np.abs(far) < tol.VANISHED * np.abs(first), 0.0, far)
        return np.where(np.isinf(near) | np.isinf(far) | steady, np.copysign(np.inf, first), end)
