"""What the search and inference need from the function that they maximise.

An `Objective` has eight members, all abstract. Two of them lead to its parts: the independent
`Units` of its likelihood, and its `Latent` variables. A class may be its own part.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pointfit.errors import Finding
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, Derivatives
from pointfit.terms.breakpoints import Breakpoint


class Traits(NamedTuple):
    """Facts about an objective that choose between algorithms."""

    size: int  # of the vector of all parameters
    precision: float  # relative error of its Hessian
    work: float  # rough cost of one Hessian, in floating-point operations
    costly: bool  # whether a Hessian costs several gradients, so that few should be taken
    is_concave: bool = False  # True only if the formulas prove it
    is_stateless: bool = False  # whether threads may evaluate it at once
    batches: bool = False  # whether `evaluate` takes several points at once
    reads_disk: bool = False  # whether each evaluation is a pass over rows that are not in memory


class Objective(ABC):
    """A log density over the vector of all parameters."""

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @property
    @abstractmethod
    def units(self) -> "Units": ...

    @property
    @abstractmethod
    def latent(self) -> "Latent": ...

    @abstractmethod
    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        """Derivatives in the `free` coordinates, or along the columns of a `basis` over them."""

    @abstractmethod
    def contributions(self, x: Array) -> dict[str, Array]:
        """The rows that add up to the value, by the name of their variable."""

    @abstractmethod
    def likelihood(self, keep: Collection[str] = ()) -> "Objective":
        """The same without its priors, other than those named in `keep`."""

    @abstractmethod
    def breakpoints(self, x: Array) -> list[Breakpoint]:
        """Wherever the density may have a kink or a jump, or an inequality may bind."""

    @abstractmethod
    def check_derivatives(self, x: Array) -> bool:
        """Check the derivatives at `x`; return True if some were wrong and have been replaced."""

    def value(self, x: Array) -> float:
        return float(self.evaluate(x, 0, np.empty(0, int)).value)


class Piece(NamedTuple):
    """The units of one partition, with their part of each column of labels."""

    units: "Units"
    labels: list[Array]
    number: int = 0


class Units(ABC):
    """The independent units of a likelihood: rows, or groups of rows that share a latent variable.

    The defaults of `reduce` and `weight_totals` are for units in memory. The other members that
    have a default are shortcuts: to leave one out costs time, never accuracy.
    """

    count: int
    weights: Array | None  # how many times each unit counts; None for once

    @abstractmethod
    def labels(self, by_row: Array) -> Array:
        """A label for each unit, from one for each row of the data."""

    @abstractmethod
    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        """The unweighted gradient of each unit's log-likelihood, along `basis`, in blocks."""

    @abstractmethod
    def reweighted(self, weights: Array) -> Objective:
        """The whole objective, with these weights for the units."""

    def reduce[T](
        self,
        work: Callable[[Piece], T],
        merge: Callable[[list[T]], T],
        labels: Sequence[object] = (),
    ) -> T:
        """One pass: `work` on each partition, merged in order. Memory is a single partition.

        Each column of `labels` has a label for each unit, and is cut as the units are.
        """
        return work(Piece(self, [np.asarray(column) for column in labels]))

    def weight_totals(self) -> tuple[Array, bool]:
        """The weight of each partition, and whether every unit's weight is a whole number."""
        if self.weights is None:
            return np.array([float(self.count)]), True
        return self.weights.sum(keepdims=True), not (self.weights % 1).any()

    def subsamples(self) -> Sequence[Objective]:
        """Much cheaper objectives with nearly the same maximum, from the smallest up."""
        return ()

    def uncorrected(self) -> Objective | None:
        """The objective without a small term that is differenced, and so too noisy to judge by."""
        return None

    def remember(self, x: Array, value: float) -> None:  # noqa: B027
        """Take this as the objective's value at `x`, if that would cost a pass over a disk."""

    def head_start(self, x: Array) -> Array:
        """A start at least as good as `x`, for the climb on all the units."""
        return x

    def rough_derivatives(self, x: Array, free: Array) -> Derivatives | None:
        """With a Hessian that is only good enough to step by, if that costs much less."""
        return None

    def landmarks(self) -> tuple[Array, list[Array]]:
        """Coordinates that enter the rows directly, and the data columns that they meet there."""
        return np.empty(0, int), []


class Latent(ABC):
    """The variables that an objective integrates or sums out."""

    coordinates: Array  # of the continuous ones, in the vector of all parameters

    @abstractmethod
    def with_modes(self, x: Array) -> Array:
        """The point with each latent coordinate at its conditional mode."""

    @abstractmethod
    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        """The covariance of all coordinates, from a root of that of the maximised ones."""

    @abstractmethod
    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        """The name of the method, and any doubt about its accuracy at `x`."""


class NoEffects(Latent):
    """For an objective with no continuous latent variable."""

    coordinates = np.empty(0, int)

    def __init__(self, method: str = "") -> None:
        self.method = method

    def with_modes(self, x: Array) -> Array:
        return x

    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        return FactoredCovariance(root)

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return self.method, []


def smallest_sample(objective: Objective) -> Objective:
    """The cheapest objective that can stand for this one."""
    return next(iter(objective.units.subsamples()), objective)
