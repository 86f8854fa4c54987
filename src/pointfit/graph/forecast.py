"""The mean and the random draws of a variable, for rows that the model was not declared with."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean
from pymc.distributions.shape_utils import change_dist_size
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pointfit.errors import ModelError, listing
from pointfit.graph.binding import Binding
from pointfit.graph.structure import building
from pointfit.numerics.types import Array

_MOST_CLASSES = 32


class Forecast:
    """`point` has the value of every free variable; those in `new_groups` are not taken from it."""

    def __init__(
        self,
        binding: Binding,
        data: Mapping[str, Any],
        name: str,
        point: Mapping[Variable, Array],
        new_groups: frozenset[str],
    ) -> None:
        self.graph, self.name, self.new_groups, self._point = binding.graph, name, new_groups, point
        self.binding = binding.with_data(data, respond=False)
        self._own = self.graph.observed.get(name)
        if self._own is None:
            return
        if self._own.present:
            raise ModelError(
                f"`{name}` had missing values. Predict a Deterministic of its mean instead."
            )
        self.binding = self.binding.with_inputs(
            {
                self.graph.observed[key].value: np.asarray(data[key])
                for key in data.keys() & self.graph.observed.keys()
            }
        )
        self.shape = self._new_shape(binding, data)
        self.size = math.prod(self.shape)
        support = self._own.rv.owner.op.ndim_supp
        self._batch = self.shape[: len(self.shape) - support]
        self._count = pt.lscalar()
        with building():
            self._rv = change_dist_size(self._own.rv, self._batch)
            many = change_dist_size(self._own.rv, (self._count, *self._batch))
        self._draws = self.graph.in_values([many], self._held(redrawn=new_groups))[0]

    def _held(self, redrawn: frozenset[str]) -> dict[Any, Any]:
        others = {
            n: own for n, own in self.graph.random.items() if n != self.name and n not in redrawn
        }
        return {own.rv: own.value for own in others.values()}

    def _new_shape(self, old: Binding, data: Mapping[str, Any]) -> tuple[int, ...]:
        assert self._own is not None
        shape = old.inputs[self._own.value].shape
        parameters = self._own.rv.owner.op.dist_params(self._own.rv.owner)
        used = set(ancestors(parameters, [own.rv for own in self.graph.unknowns.values()]))
        by_row = {
            name: var
            for name, var in self.graph.containers.items()
            if var in used and shape[:1] and old.inputs[var].shape[:1] == shape[:1]
        }
        if data and by_row.keys() - data.keys() and by_row.keys() & data.keys():
            raise ModelError(
                f"`data` also needs new rows for {listing(by_row.keys() - data.keys())}."
            )
        lengths = [
            self.binding.inputs[var].shape[0] for name, var in by_row.items() if name in data
        ]
        return (lengths[0], *shape[1:]) if lengths else shape

    def mean(self) -> Any:
        """A graph of the mean, or of each class's probability; None if PyMC has no formula."""
        with building():
            found = self.graph.variables[self.name] if self._own is None else self._formula()
            if found is None:
                return None
            found = self.graph.in_values([found], self._held(frozenset()))[0]
            return self.graph.centred(found, self.new_groups)

    def _formula(self) -> Any:
        try:
            return mean(self._rv)
        except NotImplementedError:
            return None
        except UndefinedMomentException:
            if self._rv.dtype.startswith("float"):
                raise ModelError(
                    f'`{self.name}` has no mean. Use kind="observation", or pf.derive.'
                ) from None
        values = self.binding.evaluator(self._point)
        last = self.graph.in_values([self._rv.owner.inputs[-1]])[0]
        classes = range(min(values.shape(last)[-1], _MOST_CLASSES))
        return pt.stack(
            [pt.exp(pm.logp(self._rv, np.full(self._batch, k))) for k in classes], axis=-1
        )

    def draw(self, point: Mapping[Variable, Array], count: int, rng: np.random.Generator) -> Array:
        values = self.binding.evaluator({**point, self._count: np.int64(count)}, rng=rng)
        try:
            return np.reshape(values.value(self._draws), (count, self.size))
        except NotImplementedError as error:
            raise ModelError(f"New values of `{self.name}` cannot be simulated: {error}") from error
