"""A model, its data, the user's request and the objective: everything that a fit is a fit of."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.covariates import reject_missing_levels
from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.build import build_objectives
from pointfit.objective.coefficients import MarginalCoefficients
from pointfit.objective.joint_model import JointModel, reading_data
from pointfit.objective.request import Request
from pointfit.objective.rules import Rule


class Problem(JointModel):
    """`objective` is what is maximised, and `unintegrated` is the same before Laplace's method."""

    def __init__(
        self, binding: Binding, request: Request, parameters: Parameters | None = None
    ) -> None:
        super().__init__(binding, request, parameters)
        with reading_data():
            self._built = build_objectives(self)
            self.unintegrated, self.normalisation, self.integral, _, self.shear = self._built
            self.objective = self._to_maximise()

    def with_rule(self, rule: Rule, near: Array | None = None) -> "Problem":
        """The same with its effects integrated by another method. `near` has their modes."""
        other = copy.copy(self)
        other.request = replace(self.request, rule=tuple(rule))
        other.objective = other._to_maximise(near)
        return other

    def _to_maximise(self, near: Array | None = None) -> Objective:
        return self._completed(self._built.to_maximise(self, near))

    def _completed(self, found: Objective) -> Objective:
        if not (self.request.coefficient_rule and self.reml_names):
            return found
        coefficients = self.parameters.coordinates(self.reml_names)
        return MarginalCoefficients(found, self._for_coefficients, coefficients, self.shear)

    def _for_coefficients(self) -> Objective:
        return self.without_reml(Rule(*self.request.coefficient_rule)).objective

    def with_coefficient_rule(self, rule: Rule) -> "Problem":
        """The same objective, with REML's coefficients taken from the marginal likelihood."""
        other = copy.copy(self)
        other.request = replace(self.request, coefficient_rule=tuple(rule))
        other.objective = other._completed(self.objective)
        return other

    def without_reml(self, rule: Rule | None = None) -> "Problem":
        """With the coefficients left free, and any effects integrated by `rule` or by Laplace."""
        kept = tuple(name for name in self.integrated_names if name not in self.reml_names)
        return self.with_request(
            integrate=kept,
            coefficients=tuple(self.reml_names),
            quadrature=None,
            rule=tuple(rule or Rule()),
            coefficient_rule=(),
        )

    def plain_loglik(self, x: Array) -> float:
        """By Laplace's method for any effects, so that it is the same whatever rule was chosen."""
        own = self.objective if self.integral is None else self.integral.laplace
        return own.likelihood().value(x)

    def reject_missing_levels(self) -> None:
        with self.at_hand(), reading_data():
            reject_missing_levels(self.binding, self.traced())

    @contextmanager
    def at_hand(self) -> Iterator[Objective]:
        """The objective over the rows that are in memory."""
        yield self.objective

    def with_responses(self, responses: Mapping[str, Array]) -> "Problem":
        values = {self.graph.observed[name].value: array for name, array in responses.items()}
        return Problem(self.binding.with_inputs(values), self.request, self.parameters)

    def simulated(self, x: Array, rng: np.random.Generator) -> "Problem":
        return Problem(self.simulate_data(x, rng), self.request, self.parameters)

    def with_request(self, **changes: Any) -> "Problem":
        return Problem(self.binding, replace(self.request, **changes), self.parameters)
