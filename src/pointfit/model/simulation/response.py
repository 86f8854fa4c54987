"""The distribution of each observation, given the parameters and all else that it reads."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import _default_transform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.type import RandomType

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.model.building import building
from pointfit.model.evaluation.operations import passes_through
from pointfit.model.inputs.binding import Binding
from pointfit.model.simulation.forecast import flattened, without_histories
from pointfit.numerics.types import Array

type Function = Callable[[Array], Array]

UNDERIVABLE = (NotImplementedError, RuntimeError, TypeError, ValueError)  # as PyMC may say it
_HELD = 2_000_000  # values that are drawn at once
_PILOT, _MOMENT_DRAWS = 21, 2000
_MOST_COUNTS = 2000  # to each side of the median, in a sum over a discrete distribution
_SPACINGS, _REACH = (0.16, 0.05), 7.0  # of the trapezoid rule in arcsinh(z), tried in turn
_NEGLIGIBLE = 1e-13  # share of a second moment that ends a sum
_REFINABLE = 1e-2  # a larger miss is an atom or an edge, which a finer rule would not mend


class Response:
    """An observed variable at one `point`, which has a value for each free variable."""

    def __init__(self, binding: Binding, name: str, point: Mapping[Variable, Array]) -> None:
        self.binding, self.name, self.point = binding, name, point
        self.values, own = binding.responses[name], binding.graph.observed[name]
        self.is_discrete, rv = own.is_discrete, self.in_values(own.rv)
        while passes_through(rv.owner):
            rv = rv.owner.inputs[0]
        self.support_axes: int = rv.owner.op.ndim_supp or 0
        batch = self.values.shape[: self.values.ndim - self.support_axes]
        with building():
            self.rv = rv if own.present else self.in_values(change_dist_size(rv, batch))

    @property
    def is_series(self) -> bool:
        """Whether it is drawn step by step, by a loop or a running sum over random values."""
        nodes = (var.owner for var in ancestors([flattened(self.rv)]) if var.owner)
        return any(
            isinstance(node.op, CumOp | Scan)
            and not getattr(getattr(node.op, "info", None), "as_while", False)  # rejection sampling
            and any(isinstance(var.type, RandomType) for var in ancestors(node.inputs))
            for node in nodes
        )

    def in_values(self, var: Variable) -> Variable:
        graph = self.binding.graph
        others = {own.rv: own.value for name, own in graph.random.items() if name != self.name}
        return graph.in_values([var], others)[0]

    def function(self, build: Callable[[Variable], Variable], leading: int = 0) -> Function | None:
        """A graph of candidate values, as a function; None if PyMC cannot derive it."""
        shape = (None,) * leading + tuple(1 if n == 1 else None for n in self.values.shape)
        value = pt.tensor(dtype="int64" if self.is_discrete else "float64", shape=shape)
        try:
            with building():
                graph = self.in_values(build(value))
        except UNDERIVABLE:
            return None
        return lambda own: self.binding.evaluator({**self.point, value: own}).value(graph)

    def draws(self, count: int, rng: np.random.Generator) -> Iterator[Array]:
        """In blocks along a first axis."""
        blocks = min(1 + count * self.values.size // _HELD, count)
        with building():
            many = change_dist_size(self.rv, (-(-count // blocks),), expand=True)
        sampler = without_histories(self.in_values(many))
        for _ in range(blocks):
            try:
                yield self.binding.evaluator(self.point, rng=rng).value(sampler)
            except NotImplementedError as error:
                raise ModelError(f"`{self.name}` cannot be simulated: {error}") from error

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The mean and variance: from the density where a rule finds all its mass, else drawn."""
        rng = np.random.default_rng(0)
        pilot = np.sort(np.concatenate(list(self.draws(_PILOT, rng))), axis=0)
        centre = pilot[len(pilot) // 2]
        sums = np.zeros((3, *centre.shape))
        for spacing in () if self.support_axes else _SPACINGS[: 1 if self.is_discrete else None]:
            sums = self._sums(pilot, spacing)
            if not tol.WHOLE_MASS < np.abs(sums[0] - 1).max() < _REFINABLE:
                break
        if (is_drawn := ~(np.abs(sums[0] - 1) < tol.WHOLE_MASS)).any():
            drawn = np.zeros_like(sums)
            for block in self.draws(_MOMENT_DRAWS, rng):
                drawn += [np.sum((block - centre * 1.0) ** k, axis=0) for k in range(3)]
            sums = np.where(is_drawn, drawn, sums)
        shift = sums[1] / sums[0]
        return centre + shift, sums[2] / sums[0] - shift**2

    def _sums(self, pilot: Array, spacing: float) -> Array:
        """The mass, and the first two moments about the pilot's median."""
        centre = pilot[len(pilot) // 2] * 1.0
        sums = np.zeros((3, *centre.shape))
        for side in (-1, 1):
            for values, chances in self._nodes(pilot, side, spacing):
                chances = np.where(np.isfinite(chances), chances, 0)
                gaps = np.where(chances > 0, values - centre, 0)
                sums += (terms := np.array([chances, chances * gaps, chances * gaps * gaps]))
                if np.all(terms[::2] <= _NEGLIGIBLE * sums[::2]):
                    break
        return sums

    @cached_property
    def _density(self) -> Function | None:
        return self.function(lambda value: pm.logp(self.rv, value, warn_rvs=False))

    def _nodes(self, pilot: Array, side: int, spacing: float) -> Iterator[tuple[Array, Array]]:
        """Values outwards from the median, and their probabilities."""
        if (density := self._density) is None:
            return
        low, middle, high = pilot[np.array([1, 3, 5]) * len(pilot) // 6]
        if self.is_discrete:
            for step in range(side < 0, _MOST_COUNTS):
                yield (values := middle + side * step), np.exp(density(values))
            return
        forward, backward, jacobian = self._unbounded
        middle, width = forward(middle), (forward(high) - forward(low)) / 2
        for t in side * np.arange(spacing / 2, _REACH, spacing):
            z = middle + width * np.sinh(t)
            size = width * np.cosh(t) * spacing
            yield (values := backward(z)), np.exp(density(values) + jacobian(z)) * size

    @cached_property
    def _unbounded(self) -> list[Function]:
        """To a scale with no ends and back, and the log Jacobian of the way back."""
        with building():
            transform = _default_transform(self.rv.owner.op, self.rv)
        found = [
            self.function(partial(_applied, getattr(transform, step), self.rv))
            for step in (("forward", "backward", "log_jac_det") if transform else ())
        ]
        steps = [own for own in found if own is not None]
        return steps if len(steps) == 3 else [np.asarray, np.asarray, np.zeros_like]


def _applied(step: Callable[..., Variable], rv: Variable, value: Variable) -> Variable:
    return step(value, *rv.owner.inputs)
