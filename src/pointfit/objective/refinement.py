"""What the methods that improve on Laplace's have in common."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property

from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.differences import GradientDifferencer
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.base import Latent, Objective
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.wrapper import Wrapper


class Refinement(Wrapper, Latent):
    """A better value for the integral. The effects' modes and errors stay those of Laplace."""

    base: LaplaceMarginal

    def __init__(self, base: LaplaceMarginal) -> None:
        self.base, self.coordinates = base, base.coordinates

    @abstractmethod
    def on(self, base: LaplaceMarginal) -> "Refinement":
        """The same method for another density of the same effects."""

    @property
    def latent(self) -> Latent:
        return self

    def with_modes(self, x: Array) -> Array:
        return self.base.with_modes(x)

    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        return self.base.covariance(x, root)

    @cached_property
    def _likelihood(self) -> "Refinement":
        own = self.base.likelihood()
        return self if own is self.base else self.on(own)

    def likelihood(self, keep: Collection[str] = ()) -> Objective:
        return self._likelihood

    def subsamples(self) -> Sequence[Objective]:
        return self.base.subsamples() or [self.base]

    def differenced(
        self, differencer: GradientDifferencer, x: Array, free: Array, basis: Array | None
    ) -> Derivatives:
        """The derivatives, with the Hessian from differences of the gradient."""
        here = self.evaluate(x, 1, free)
        if here.gradient is None:
            return here

        def gradient(z: Array) -> Array:
            point = x.copy()
            point[free] = z
            found = self.evaluate(point, 1, free).gradient
            return z * float("nan") if found is None else found

        strides, key = self.base.strides[free], free.tobytes()
        hessian = differencer.hessian(gradient, x[free], here.gradient, strides, key, basis)
        slopes = here.gradient if basis is None else here.gradient @ basis
        return Derivatives(here.value, slopes, hessian)
