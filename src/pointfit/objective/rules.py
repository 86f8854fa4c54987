"""The methods of integrating continuous effects, and the objective that each one gives."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from pointfit.errors import Finding
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.adjusted import Adjusted
from pointfit.objective.base import Latent, Objective, Traits
from pointfit.objective.gaussian_model import CONVERGED, GaussianModel
from pointfit.objective.importance import log_mean_weight, second_order_terms
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.node_sum import NodeSum
from pointfit.objective.opaque_groups import OpaqueGroups
from pointfit.objective.pair_terms import pair_terms
from pointfit.objective.propagation import Propagation
from pointfit.objective.quadrature import Quadrature, require_few_nodes
from pointfit.objective.request import Request
from pointfit.objective.wrapper import Wrapper

type Method = Literal["laplace", "quadrature", "propagation", "pair terms", "sampling", "expansion"]

_PRECISION = 1e-10  # of an objective with a term that is found by iteration


class Rule(NamedTuple):
    """`size` counts the method's points, or its pairs of draws.

    `offset` is a measured error of the log-likelihood that is too nearly constant to move the
    estimates. It is added back, so that fits by different methods can be compared.
    """

    method: Method = "laplace"
    size: int = 1
    offset: float = 0.0

    @classmethod
    def of(cls, request: Request) -> "Rule":
        if request.quadrature is None:
            return cls(*request.rule)
        return cls() if request.quadrature == 1 else cls("quadrature", int(request.quadrature))


class Integral:
    """One density and its effects, with the work that the methods share."""

    def __init__(self, laplace: LaplaceMarginal, with_priors: "Integral | None" = None) -> None:
        self.laplace, self._with_priors = laplace, with_priors

    @cached_property
    def sums(self) -> NodeSum | None:
        return NodeSum.of(self.laplace.joint, self.laplace.coordinates)

    @cached_property
    def split(self) -> NodeSum | OpaqueGroups | None:
        """The effects in independent groups, if it is known which rows each group has."""
        return self.sums or OpaqueGroups.of(self.laplace)

    def confirm_split(self, x: Array) -> None:
        """Groups that were probed near the start must also hold at a maximum."""
        if isinstance(self.split, OpaqueGroups) and not self.split.splits_at(x):
            self.split = None

    @cached_property
    def gaussian(self) -> GaussianModel:
        like = None if self._with_priors is None else self._with_priors.gaussian
        return GaussianModel(self.laplace, like)

    @cached_property
    def likelihood(self) -> "Integral":
        own = self.laplace.likelihood()
        return self if own is self.laplace else Integral(own, self)

    def objective(self, rule: Rule, near: Array | None = None) -> Objective:
        """`near` is a point whose effects are close to their modes."""
        method, size, offset = rule
        if offset:
            return _Offset(self, rule, self.objective(Rule(method, size), near))
        if method == "quadrature" and isinstance(split := self.split, OpaqueGroups):
            require_few_nodes(split.groups, size)
            correction = partial(split.correction, points=size)
            name = f"adaptive quadrature with {size} points"
            return _Corrected(self, rule, self.laplace, correction, name)
        if method == "quadrature":
            return Quadrature(self.laplace, size, self.sums, near)
        if method == "sampling":
            name = f"importance sampling with {2 * size:,} draws"
            weight = partial(log_mean_weight, self.laplace, pairs=size)
            return _Corrected(self, rule, self.laplace, weight, name)
        if method == "expansion":

            def term(x: Array) -> float:
                return float(second_order_terms(self.laplace, x, size).mean())

            return _Corrected(self, rule, self.laplace, term, "Laplace's method to second order")
        if method == "laplace":
            return self.laplace
        if method == "propagation":
            return Propagation(self.laplace, size, self.gaussian)
        own = Propagation(self.laplace, size, self.gaussian, CONVERGED)
        name = "expectation propagation with pairwise corrections"
        return _Corrected(self, rule, own, partial(pair_terms, own), name)


class _ByRule(Wrapper, Latent):
    """An objective that adds a term to another marginal likelihood of the same effects."""

    def __init__(self, integral: Integral, rule: Rule, base: Objective) -> None:
        self.base, self.integral, self.rule = base, integral, rule
        self.coordinates = integral.laplace.coordinates

    @property
    def latent(self) -> Latent:
        return self

    def with_modes(self, x: Array) -> Array:
        return self.base.latent.with_modes(x)

    def covariance(self, x: Array, root: Array) -> FactoredCovariance:
        return self.base.latent.covariance(x, root)

    @cached_property
    def _likelihood(self) -> Objective:
        own = self.integral.likelihood
        return self if own is self.integral else own.objective(self.rule)

    def likelihood(self, keep: Collection[str] = ()) -> Objective:
        return self._likelihood


class _Offset(_ByRule):
    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        found = self.base.evaluate(x, order, free, basis)
        return found._replace(value=found.value + self.rule.offset)

    def subsamples(self) -> Sequence[Objective]:
        return self.base.units.subsamples()

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        method, findings = self.base.latent.accuracy(x)
        return f"{method}, with {self.rule.offset:+.3g} to correct the log-likelihood", findings


class _Corrected(_ByRule, Adjusted):
    """The term is costly and small, so it gets the fewest differences that will do."""

    def __init__(
        self,
        integral: Integral,
        rule: Rule,
        base: Objective,
        term: Callable[[Array], float],
        name: str,
    ) -> None:
        Adjusted.__init__(self, base, term, integral.laplace.strides)
        _ByRule.__init__(self, integral, rule, base)
        self.name = name

    @property
    def traits(self) -> Traits:
        return super().traits._replace(precision=_PRECISION)

    def differences(self, x: Array, steps: Array, order: int) -> Derivatives:
        term, centre = self.adjustment, self.adjustment(x)
        ahead, behind = np.array([(term(x + step), term(x - step)) for step in steps.T]).T
        hessian = np.diag(ahead + behind - 2 * centre)
        for i, j in zip(*np.tril_indices(len(ahead) * (order == 2), -1), strict=True):
            both = term(x + steps[:, i] + steps[:, j])
            hessian[i, j] = hessian[j, i] = both - ahead[i] - ahead[j] + centre
        return Derivatives(centre, (ahead - behind) / 2, hessian)

    def subsamples(self) -> Sequence[Objective]:
        return self.base.units.subsamples() or [self.base]

    def uncorrected(self) -> Objective:
        return self.base

    def accuracy(self, x: Array) -> tuple[str, list[Finding]]:
        return self.name, []
