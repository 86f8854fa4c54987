"""The interface behind `using=`, and the Wald interval that stays inside a support."""

from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

import pointfit.tolerances as tol
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference.quantities import Quantity
from pointfit.numerics.symmetric import inverse_root
from pointfit.numerics.types import Array
from pointfit.result import Fit


def critical_value(ci_prob: float) -> float:
    if not (isinstance(ci_prob, float | np.floating) and 0 < ci_prob < 1):
        raise ModelError(f"`ci_prob` must lie between 0 and 1, such as 0.95, not {ci_prob!r}.")
    return float(special.ndtri(0.5 + ci_prob / 2))


def _quantile(ci_prob: float, df: Array | None) -> Array | float:
    normal = critical_value(ci_prob)
    if df is None:
        return normal
    return np.where(np.isinf(df), normal, special.stdtrit(df, 0.5 + ci_prob / 2))


def two_sided(statistic: Array, df: Array | None) -> Array:
    """The p-value under Student's t, or under the normal without `df`."""
    below = -np.abs(statistic)
    return 2 * (special.ndtr(below) if df is None else special.stdtr(df, below))


def require_draws(draws: int) -> None:
    if not (isinstance(draws, int | np.integer) and draws >= 2):
        raise ModelError(f"`draws` must be a whole number from 2 up, not {draws!r}.")


class Link:
    """Maps a support onto the whole line: by logit, log or not at all."""

    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = low, high
        self.below, self.above = np.isfinite(low), np.isfinite(high)

    def _choose(self, both: Array, below: Array, above: Array, neither: Array | float) -> Array:
        bounded = np.where(self.above, both, below)
        return np.where(self.below, bounded, np.where(self.above, above, neither))

    def forward(self, value: Array) -> Array:
        up, down = np.log(value - self.low), -np.log(self.high - value)
        return self._choose(up + down, up, down, value)

    def backward(self, t: Array) -> Array:
        between = self.low * special.expit(-t) + self.high * special.expit(t)
        return self._choose(between, self.low + np.exp(t), self.high - np.exp(-t), t)

    def slope(self, value: Array) -> Array:
        up, down = 1 / (value - self.low), 1 / (self.high - value)
        return self._choose(up + down, up, down, 1.0)


def wald_interval(
    estimate: Array, se: Array, bounds: tuple[Array, Array], ci_prob: float, df: Array | None = None
) -> tuple[Array, Array]:
    """g^-1(g(estimate) +- z se g'(estimate)), where the link g maps the support onto the line."""
    link = Link(*bounds)
    with np.errstate(all="ignore"):
        centre, half = link.forward(estimate), _quantile(ci_prob, df) * se * link.slope(estimate)
        lower, upper = (
            np.where(se == 0, estimate, link.backward(centre + k * half)) for k in (-1, 1)
        )
    return lower, upper


def table(
    labels: list[str],
    estimate: Array,
    se: Array,
    interval: tuple[Array, Array],
    bounds: tuple[Array, Array],
    df: Array | None = None,
) -> pd.DataFrame:
    """The standard columns. A test against zero needs zero to be inside the support."""
    with np.errstate(all="ignore"):
        testable = (bounds[0] < 0) & (bounds[1] > 0) & (se > 0) & np.isfinite(se)
        z = np.where(testable, estimate / se, np.nan)
    columns = {"estimate": estimate, "se": se, "lower": interval[0], "upper": interval[1]}
    columns |= {"z": z} if df is None else {"z": z, "df": np.where(se > 0, df, np.nan)}
    return pd.DataFrame(columns | {"p": two_sided(z, df)}, index=labels)


class Uncertainty(ABC):
    """A covariance, a profile or a bootstrap of one fit."""

    fit: Fit
    kind: str
    ci_prob = 0.95
    _pickled: tuple[str, ...] = ()  # the attributes that a pickle keeps

    @cached_property
    def _solution(self) -> Solution:
        return self.fit.solution(f"This use of a {type(self).__name__}")

    def __getstate__(self) -> dict[str, object]:
        """Like a pickled fit, it keeps its numbers but not the model."""
        state = {}
        for name in ("fit", "kind", "ci_prob", *self._pickled):
            with suppress(ModelError):  # too large to be formed
                state[name] = getattr(self, name)
        return state

    @property
    def has_model(self) -> bool:
        """False once it has been pickled."""
        return self.fit.state is not None

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @abstractmethod
    def assess(self, quantity: Quantity, ci_prob: float) -> tuple[Array, Array, Array, Array]:
        """The estimate, standard error and interval ends of each row."""

    @abstractmethod
    def points(self, count: int, rng: np.random.Generator) -> Array:
        """Draws of the unconstrained vector, one in each row."""

    @abstractmethod
    def distance(self, quantities: list[Quantity], targets: Array) -> tuple[float, int]:
        """A chi-squared statistic for the rows being equal to `targets`, and its degrees."""

    def degrees(self, quantity: Quantity) -> Array | None:
        """Those of Student's t for each row; None if the reference distribution is the normal."""
        return None

    def denominator(self, quantities: list[Quantity]) -> float | None:
        """The second degrees of freedom of an F test of the rows; None for a chi-squared test."""
        return None

    def root(self, quantity: Quantity) -> Array:
        """A matrix R whose R R' is the covariance of the rows, for simultaneous intervals."""
        raise ModelError(
            "Adjusted contrasts need the correlations of the estimates. Give `using` the result "
            "of pf.covariance or pf.bootstrap."
        )

    def tabulate(self, quantities: list[Quantity], ci_prob: float | None) -> pd.DataFrame:
        frames, ci_prob = [], self.ci_prob if ci_prob is None else ci_prob
        for quantity in quantities:
            estimate, se, lower, upper = self.assess(quantity, ci_prob)
            bounds, df = quantity.bounds(), self.degrees(quantity)
            frames.append(table(quantity.labels, estimate, se, (lower, upper), bounds, df))
        return pd.concat(frames)


def quadratic_distance(gap: Array, covariance: Array) -> tuple[float, int]:
    """gap' inverse(covariance) gap, where redundant rows count once."""
    scale = np.sqrt(covariance.diagonal())
    if not np.all(np.isfinite(gap * scale) & (scale > 0)):
        raise ModelError(
            "A Wald test needs a standard error for everything that it tests, and one of these is "
            "fixed, on a boundary, infinite or unidentified. Use pf.lr_test."
        )
    root, kept = inverse_root(covariance, tol.REDUNDANT)
    parts = gap @ root
    # The redundant columns of the root were divided by the root of the floor.
    if np.abs(parts[~kept]).max(initial=0) * np.sqrt(tol.REDUNDANT) > tol.CONTRADICTION:
        raise ModelError("The parts of the hypothesis contradict one another or the model.")
    return float(np.sum(parts[kept] ** 2)), int(kept.sum())
