"""Draws new responses for a likelihood that reads its own observations.

They are drawn a step at a time, and each step is written back before the next. An order of steps is
right if the chain rule holds along it: the density of each step when it was drawn is the one that
it has in the finished data set.

Each step evaluates the whole graph, which makes the time quadratic. So a long series is first tried
by sweeps, a Picard iteration: all its steps are drawn again and again from the same random numbers,
each time reading the last sweep. The fixed point is the series that single steps would give, and
the sweeps that it takes depend on the series' memory, not on its length.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from pytensor.graph.basic import Variable

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.model.evaluation.evaluator import Evaluator, value_inputs
from pointfit.model.inputs.binding import Binding
from pointfit.model.simulation.scans import value_with_compiled_scans
from pointfit.numerics.types import Array

_FEWEST_TO_SWEEP = 200  # steps
_CUTS = 32  # steps at which the chain rule is checked in a series that was swept
_TRIALS = 3  # data sets on which an order of steps is checked
_INSTEAD = (
    "Put the series in one pm.Data container, in time order, and use that or its slices for "
    "`observed=` and to compute the lags or the filter in the model. Or use a method that "
    "needs no simulation."
)

type Step = tuple[str, tuple[slice | int, ...]]  # an observed variable, and a part of it
type Inputs = dict[Variable, Array]


class SeriesSampler:
    """`places` has, for each response that the likelihood reads, its container and positions."""

    def __init__(
        self,
        binding: Binding,
        draws: Mapping[str, Variable],
        places: Mapping[str, tuple[Variable, Array]],
    ) -> None:
        self.binding, self._draws, self.places = binding, draws, places
        self._value = {name: own.value for name, own in binding.graph.observed.items()}
        self._plans: dict[bytes, tuple[list[Step], bool]] = {}

    def simulate(self, point: Inputs, rng: np.random.Generator) -> Binding:
        """The model's data, with new responses and the containers that hold them."""
        key = b"".join(np.asarray(value).tobytes() for value in point.values())
        if key not in self._plans:
            self._plans[key] = self._plan(point)
        steps, by_sweeps = self._plans[key]
        # Each sweep settles at least one more step.
        inputs = self._swept(point, rng, len(steps) + 1) if by_sweeps else None
        if inputs is None:
            *_, (_, inputs) = self._walk(steps, point, rng)
        return self.binding.with_inputs(inputs)

    def _plan(self, point: Inputs) -> tuple[list[Step], bool]:
        """The first order of steps that is right, and whether sweeps are the faster way."""
        for steps in self._candidates():
            swept = None
            if len(steps) >= _FEWEST_TO_SWEEP:
                with suppress(ModelError):  # a sweep may leave the support on its way
                    swept = self._swept(point, np.random.default_rng(0), len(steps) // 2)
            if swept is not None and self._obeys_at_cuts(steps, point, swept):
                return steps, True
            if swept is None and self._obeys_chain_rule(steps, point):
                return steps, False
        raise refusal(min(self.places), "its rows read later rows, or the whole response")

    def _candidates(self) -> Iterator[list[Step]]:
        """One whole variable after another; or all of them together along an axis."""
        shapes = {name: response.shape for name, response in self.binding.responses.items()}
        yield [(name, ()) for name in shapes]
        for axis in range(min(len(shapes[name]) for name in self.places)):
            yield [
                (name, (slice(None),) * axis + (t,))
                for t in range(max(shapes[name][axis] for name in self.places))
                for name in self.places
                if t < shapes[name][axis]
            ] + [(name, ()) for name in shapes if name not in self.places]

    def _start(self, point: Inputs, rng: np.random.Generator) -> tuple[Inputs, Inputs]:
        """Copies of what the draws change; and what all steps share, such as new effects."""
        containers, draws = [own for own, _ in self.places.values()], list(self._draws.values())
        changed = (*self._value.values(), *containers)
        shared = unchanging(self.binding.evaluator(point, containers + draws, rng), draws)
        return {var: self.binding.inputs[var].copy() for var in changed}, point | shared

    def _draw(self, step: Step, inputs: Inputs, held: Inputs, rng: np.random.Generator) -> None:
        name, part = step
        others = {draw: inputs[self._value[n]] for n, draw in self._draws.items() if n != name}
        values = self.binding.evaluator(held | inputs | others, rng=rng)
        response = inputs[self._value[name]]
        response[part] = drawn(values, self._draws[name], name, response)[part]

    def _write_back(self, step: Step, inputs: Inputs) -> None:
        name, part = step
        if name in self.places:
            container, positions = self.places[name]
            np.put(inputs[container], positions[part], inputs[self._value[name]][part])

    def _walk(
        self, steps: list[Step], point: Inputs, rng: np.random.Generator
    ) -> Iterator[tuple[Step | None, Inputs]]:
        """The inputs after each step is drawn but not yet written back; and the finished ones."""
        inputs, held = self._start(point, rng)
        for step in steps:
            self._draw(step, inputs, held, rng)
            yield step, inputs
            self._write_back(step, inputs)
        yield None, inputs

    def _swept(self, point: Inputs, rng: np.random.Generator, most: int) -> Inputs | None:
        """The finished inputs, unless the `most` sweeps do not settle them."""
        (inputs, held), seed = self._start(point, rng), rng.integers(2**63)
        for _ in range(most):
            same_numbers, is_settled = np.random.default_rng(seed), True
            for name, value in self._value.items():
                before = inputs[value].copy()
                self._draw((name, ()), inputs, held, same_numbers)
                self._write_back((name, ()), inputs)
                rounding = tol.SETTLED_SERIES * (np.abs(before) + np.abs(before).mean())
                is_settled &= bool(np.all(np.abs(inputs[value] - before * 1.0) <= rounding))
            if is_settled:
                return inputs
        return None

    def _density(self, step: Step, inputs: Inputs) -> Array:
        """NaN if the step has no density of its own."""
        name, part = step
        density = self.binding.graph.densities[name]
        if len(part) > density.type.ndim:
            return np.array(np.nan)
        return np.asarray(value_with_compiled_scans(self.binding.evaluator(inputs), density))[
            part
        ].copy()

    def _obeys_chain_rule(self, steps: list[Step], point: Inputs) -> bool:
        rng = np.random.default_rng(0)
        for _ in range(_TRIALS):
            before = []
            for step, inputs in self._walk(steps, point, rng):
                if step is not None:
                    before.append(self._density(step, point | inputs))
                    if np.isnan(before[-1]).any():
                        return False
            after = {name: self._density((name, ()), point | inputs) for name in self._draws}
            if not all(
                _is_same(own, after[n][part]) for (n, part), own in zip(steps, before, strict=True)
            ):
                return False
        return True

    def _obeys_at_cuts(self, steps: list[Step], point: Inputs, finished: Inputs) -> bool:
        """The chain rule at some of the steps. Sweeps do not rely on the order of the others."""
        inputs = finished | {
            own: self.binding.inputs[own].copy() for own, _ in self.places.values()
        }
        cuts = {0, *np.random.default_rng(0).choice(len(steps), _CUTS).tolist()}
        for i, step in enumerate(steps):
            if i in cuts and not _is_same(
                *(self._density(step, point | own) for own in (inputs, finished))
            ):
                return False
            self._write_back(step, inputs)
        return True


def _is_same(density: Array, other: Array) -> bool:
    return np.allclose(density, other, tol.SAME_STEP_DENSITY, 0)


def unchanging(values: Evaluator, draws: Sequence[Variable]) -> dict[Variable, Array]:
    """The largest parts of these graphs that do not vary with the evaluator's parameters."""
    seen, stack = set(draws), [own for draw in draws for own in value_inputs(draw)]
    found = {}
    while stack:
        if (var := stack.pop()) not in seen and values.varies(var):
            stack += value_inputs(var)
        elif var not in seen and hasattr(var.type, "ndim"):
            found[var] = value_with_compiled_scans(values, var)
        seen.add(var)
    return found


def drawn(values: Evaluator, draw: Variable, name: str, like: Array) -> Array:
    """New values of an observed variable, with the type and shape of its data."""
    try:
        return np.asarray(value_with_compiled_scans(values, draw), like.dtype).reshape(like.shape)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise ModelError(f"New values of `{name}` cannot be simulated: {error}") from error


def refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"New values of `{name}` cannot be simulated, because {reason}. {_INSTEAD}")
