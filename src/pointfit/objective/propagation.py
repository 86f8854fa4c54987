"""Expectation propagation (EP), for crossed, chained and otherwise linked effects.

Each row that is not Gaussian in the effects gets a Gaussian stand-in, its site. The sites are
updated together until each one gives its index the same mean and variance as the true row would.
The log-likelihood is then that of the Gaussian model, which Laplace's method gives exactly, plus
each row's log E[exp(g - q)]. That is stationary in the sites, so its gradient holds them fixed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from pointfit.errors import Finding
from pointfit.numerics.differences import GradientDifferencer
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.base import Traits
from pointfit.objective.gaussian_model import CONVERGED, GaussianModel, Moments
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.refinement import Refinement

_CONVERGED_IF_COSTLY = 1e-8  # mismatch, for a large model's gradient that is not differenced
_PRECISION = 1e-11  # of the Hessian
_SWEEPS = 5  # for a gradient, as a rough measure of the work
_CENTRAL_WORK = 2e8  # floating-point operations, below which central differences are affordable


class Propagation(Refinement):
    """`points` is the size of the rule for each row's tilted moments."""

    def __init__(
        self,
        base: LaplaceMarginal,
        points: int,
        model: GaussianModel | None = None,
        tolerance: float | None = None,
    ) -> None:
        super().__init__(base)
        self.points, self.model = points, model or GaussianModel(base)
        is_small = base.traits.work < _CENTRAL_WORK
        self.tolerance = tolerance or (CONVERGED if is_small else _CONVERGED_IF_COSTLY)
        self._differencer = GradientDifferencer(central=is_small)

    def on(self, base: LaplaceMarginal) -> "Propagation":
        return Propagation(base, self.points, GaussianModel(base, self.model))

    @property
    def traits(self) -> Traits:
        return Traits(self.base.size, _PRECISION, _SWEEPS * self.base.traits.work, costly=True)

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        if order == 2:
            exact = Propagation(self.base, self.points, self.model, CONVERGED)
            return exact.differenced(self._differencer, x, free, basis)
        if (found := self.model.solve(x, self.points, self.tolerance)) is None:
            return Derivatives(-np.inf)
        with self._sloped(found) as marginal:
            gaussian = marginal.evaluate(found.peak.x, order, free, basis)
        excess = sum(own.log_mass.sum() for own in found.tilted)
        return gaussian._replace(value=gaussian.value + excess)

    @contextmanager
    def _sloped(self, found: Moments) -> Iterator[LaplaceMarginal]:
        """The Gaussian model, with EP's gradient."""
        with ExitStack() as stack:
            for own, tilted in zip(self.model.sites, found.tilted, strict=True):
                stack.enter_context(own.sloped(tilted))
            yield found.marginal

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        own = self._likelihood
        assert isinstance(own, Propagation)
        found = own.model.solve(x, self.points, CONVERGED)
        assert found is not None
        with own._sloped(found) as marginal:
            return iter(list(marginal.scores(found.peak.x, basis)))

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return "expectation propagation", []
