"""Simulation of a likelihood that reads its own observations, as an autoregression does.

New responses must also go where the model reads them. They are drawn a step at a time, and each
step is written back before the next. An order of steps is right if the chain rule holds along it:
the density of each step when it was drawn is the one that it has in the finished data set.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.model.axes.axis_rules import ndim
from pointfit.model.evaluation.evaluator import Evaluator, through, value_inputs
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.containers import uncast
from pointfit.model.inputs.copies import arrays_in_scans, is_computed_from
from pointfit.model.inputs.lags import follows_earlier
from pointfit.model.inputs.new_data import describe
from pointfit.model.simulation.scans import value_with_compiled_scans
from pointfit.numerics.types import Array

_PICKS = Subtensor | AdvancedSubtensor | DimShuffle | Reshape
_TRIALS = 3  # data sets on which an order of steps is checked
_INSTEAD = (
    "Put the series in one pm.Data container, in time order, and use that or its slices for "
    "`observed=` and to compute the lags or the filter in the model. Or use a method that "
    "needs no simulation."
)

type Step = tuple[str, tuple[slice | int, ...]]  # an observed variable, and a part of it


class _Selection(NamedTuple):
    """Some elements of a data array. `in_place` if each bears only on its own position."""

    var: Variable
    source: Variable
    in_place: bool


class Feedback:
    """`places` has, for each response that the likelihood reads, its container and positions."""

    def __init__(self, binding: Binding, draws: Sequence[Variable]) -> None:
        graph = binding.graph
        self.binding, self._draws = binding, dict(zip(graph.observed, draws, strict=True))
        self._values = binding.evaluator(parameters=[own.value for own in graph.unknowns.values()])
        self._reads = {name: list(self._selections(graph.densities[name])) for name in self._draws}
        self._densities = [graph.densities[name] for name in self._draws]
        self._orders: dict[bytes, list[Step]] = {}
        self.places: dict[str, tuple[Variable, Array]] = {}
        for name, own in graph.observed.items():
            size, data = binding.responses[name].size, through(uncast(through(own.data)))
            pieces = [s for s in self._selections(data) if self._values.size(s.var) >= size]
            # A change score `after - before` can vary while `before` stays as it is.
            if pieces and all(self._is_read(name, piece) for piece in pieces):
                if pieces[0].var is not data or pieces[0].source not in graph.containers.values():
                    raise _refusal(
                        name,
                        f"it comes from {describe(pieces[0].source)}, which the "
                        "likelihood also reads, and cannot be written back there",
                    )
                self.places[name] = pieces[0].source, self._positions(pieces[0])
            self._reject_copies_in_filters(name, {piece.source for piece in pieces})

    def _selections(self, root: Variable) -> Iterator[_Selection]:
        responses = {own.value for own in self.binding.graph.observed.values()}
        seen, stack = set(), [(root, True)]
        while stack:
            var, in_place = stack.pop()
            if (var := through(var), in_place) in seen:
                continue
            seen.add((var, in_place))
            source = self._source(var)
            if source is not None and source not in responses and ndim(source):
                yield _Selection(var, source, in_place)
            if var.owner is None:
                continue
            op = var.owner.op
            if source is not None:  # the indices are data too, as the states of a Markov chain are
                while var.owner is not None:
                    stack += [(own, in_place) for own in var.owner.inputs[1:]]
                    var = through(var.owner.inputs[0])
            elif isinstance(op, CheckAndRaise):
                stack.append((var.owner.inputs[0], in_place))
            else:
                keeps = in_place and isinstance(op, Elemwise | DimShuffle)
                stack += [(own, keeps) for own in value_inputs(var)]

    def _source(self, var: Variable) -> Variable | None:
        """The data array that a variable only picks elements from."""
        if self._values.varies(var):
            return None
        while var.owner and isinstance(var.owner.op, _PICKS):
            var = through(var.owner.inputs[0])
        return var if isinstance(var, Constant) or var in self.binding.inputs else None

    def _positions(self, selection: _Selection) -> Array:
        def numbered(var: Variable) -> Array:
            if (var := through(var)) is selection.source:
                return np.arange(self._values.size(var)).reshape(self._values.shape(var))
            inner = var.owner.inputs[0]
            indices = {own: self._values.value(own) for own in var.owner.inputs[1:]}
            return self.binding.evaluator({**indices, inner: numbered(inner)}).value(var)

        return np.asarray(numbered(selection.var), int)

    def _is_read(self, name: str, piece: _Selection) -> bool:
        """A row may read its own value, as a censoring time does, which then stays as it is."""
        reads = [(n, s) for n, own in self._reads.items() for s in own if s.source is piece.source]
        ours = self._positions(piece) if reads else np.empty(0)
        for reader, read in reads:
            theirs = self._positions(read)
            is_own = reader == name and read.in_place and np.array_equal(ours, theirs)
            if not is_own and np.isin(theirs, ours).any():
                return True
        return False

    def reject_computed_lags(self, controls: Callable[[], Sequence[Mapping[str, Array]]]) -> None:
        """NumPy's `y[:-1]`, or a moving average of it, is linked to `y` only by value.

        `controls` gives responses that were drawn with all that the likelihood reads held.
        """
        written, drawn_once = {source for source, _ in self.places.values()}, cache(controls)

        def controls_of(name: str) -> list[Array]:
            return [own[name] for own in drawn_once()]

        reads = {read.var: read.source for own in self._reads.values() for read in own}
        reads |= {var: var for var in arrays_in_scans(self._densities)}
        for name, response in self.binding.responses.items():
            for var, source in reads.items():
                array, own = self._values.value(var), partial(controls_of, name)
                if source not in written and follows_earlier(array, response, own):
                    reason = f"it reads its own lags, or a function of them, in {describe(source)}"
                    raise _refusal(name, reason)

    def _reject_copies_in_filters(self, name: str, sources: set[Variable]) -> None:
        """A filter would go on reading the old series. The `sources` are linked by the graph."""
        densities, response = self.binding.graph.densities, self.binding.responses[name]
        is_placeholder = response.dtype.kind == "f" and len(np.unique(response)) == 1
        if is_placeholder and arrays_in_scans([densities[name]]):
            raise _refusal(name, "it is a constant, and the series is in the data of a scan")
        # A convolution, or a product with a matrix of weights, is a filter too.
        copies = [
            read.source
            for read in self._reads[name]
            if not read.in_place and np.array_equal(self._values.value(read.var), response)
            if len(np.unique(response)) > tol.FEWEST_CHANGES
        ]
        for var in [*copies, *arrays_in_scans(self._densities)]:
            if var not in sources and is_computed_from(self._values.value(var), response):
                reason = f"a filter reads {describe(var)}, which was computed from the old ones"
                raise _refusal(name, reason)

    def simulate(self, point: Mapping[Variable, Array], rng: np.random.Generator) -> Binding:
        """The model's data, with new responses and the containers that hold them."""
        key = b"".join(np.asarray(value).tobytes() for value in point.values())
        if key not in self._orders:
            right = (steps for steps in self._candidates() if self._obeys_chain_rule(steps, point))
            if (order := next(right, None)) is None:
                raise _refusal(min(self.places), "its rows read later rows, or the whole response")
            self._orders[key] = order
        *_, (_, inputs) = self._walk(self._orders[key], point, rng)
        return self.binding.with_inputs(inputs)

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

    def _walk(
        self, steps: list[Step], point: Mapping[Variable, Array], rng: np.random.Generator
    ) -> Iterator[tuple[Step | None, dict[Variable, Array]]]:
        """The inputs after each step is drawn but not yet written back; and the finished ones."""
        value = {name: own.value for name, own in self.binding.graph.observed.items()}
        containers = [container for container, _ in self.places.values()]
        inputs = {var: self.binding.inputs[var].copy() for var in [*value.values(), *containers]}
        # Whatever the responses do not change, such as new effects, is shared by all the steps.
        draws = list(self._draws.values())
        held = {
            **point,
            **unchanging(self.binding.evaluator(point, containers + draws, rng), draws),
        }
        for name, part in steps:
            others = {draw: inputs[value[n]] for n, draw in self._draws.items() if n != name}
            values = self.binding.evaluator(held | inputs | others, rng=rng)
            response = inputs[value[name]]
            response[part] = drawn(values, self._draws[name], name, response)[part]
            yield (name, part), inputs
            if name in self.places:
                container, positions = self.places[name]
                np.put(inputs[container], positions[part], response[part])
        yield None, inputs

    def _obeys_chain_rule(self, steps: list[Step], point: Mapping[Variable, Array]) -> bool:
        densities, rng = self.binding.graph.densities, np.random.default_rng(0)
        for _ in range(_TRIALS):
            before = []
            for step, inputs in self._walk(steps, point, rng):
                values = self.binding.evaluator({**point, **inputs})
                if step is not None:
                    if len(step[1]) > densities[step[0]].type.ndim:
                        return False
                    before.append(
                        np.array(value_with_compiled_scans(values, densities[step[0]]))[
                            step[1]
                        ].copy()
                    )
            for (name, part), density in zip(steps, before, strict=True):
                after = np.asarray(values.value(densities[name]))[part]
                if not np.allclose(density, after, tol.SAME_STEP_DENSITY, 0):
                    return False
        return True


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


def _refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"New values of `{name}` cannot be simulated, because {reason}. {_INSTEAD}")
