"""What a climb can end in: a certified maximum, or a failure."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from pointfit.numerics.newton import NewtonResult, rounding_noise
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.absorption import absorbed
from pointfit.optimize.geometry import Geometry
from pointfit.optimize.piecewise import ActiveConstraint


@dataclass(frozen=True)
class Maximum:
    """A certified maximum. It is regular on `restricted`, which holds whatever made it not so."""

    x: Array
    value: float
    restricted: RestrictedObjective
    ascent: NewtonResult
    active_set: list[ActiveConstraint] = field(default_factory=list)
    geometry: Geometry = field(default_factory=Geometry)
    exact_fit: bool = False

    @cached_property
    def rounding(self) -> float:
        """The rounding error of the value."""
        level = self.restricted(self.ascent.z, 0).value
        noise = max(self.ascent.noise, rounding_noise(self.restricted, self.ascent.z, level))
        # Such a value is the same far and wide, so it passes for a limit or a ridge.
        return max(noise, absorbed(self.restricted.objective, self.x) if self.is_degenerate else 0)

    @property
    def is_degenerate(self) -> bool:
        return bool(self.geometry.limits or self.geometry.ridges)

    @property
    def has_dead_part(self) -> bool:
        """A limit beside a ridge, as when a state's weight is zero and its mean is then free."""
        return bool(self.geometry.limits and self.geometry.ridges)

    @property
    def is_regular(self) -> bool:
        return not (self.active_set or self.is_degenerate or len(self.geometry.cusps))


@dataclass(frozen=True)
class Failure:
    """A climb that certified nothing. Along the `runaway` coordinates it rose without end."""

    x: Array
    value: float
    runaway: Array = field(default_factory=lambda: np.empty(0, int))
    culprit: str | None = None  # the term that grows
    rows: Array = field(default_factory=lambda: np.empty(0, int))


class Certifier(Protocol):
    """Finishes a climb from `z` and judges its end. The search is given `diagnose.verdict.certify`.

    `initial` is an ordinary point, against which a far or faded coordinate can be recognised.
    """

    def __call__(
        self, restricted: RestrictedObjective, z: Array, initial: Array, iterations: int = ...
    ) -> Maximum | Failure: ...
