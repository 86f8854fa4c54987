"""Finds where a likelihood reads its own observations, as an autoregression does.

New responses must go there too. Where they cannot, simulation is refused.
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
from pointfit.model.axes.axis_rules import ndim
from pointfit.model.evaluation.evaluator import through, value_inputs
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.containers import uncast
from pointfit.model.inputs.copies import arrays_in_scans, is_computed_from
from pointfit.model.inputs.lags import follows_earlier
from pointfit.model.inputs.new_data import describe
from pointfit.model.simulation.series import SeriesSampler, refusal
from pointfit.numerics.types import Array

_PICKS = Subtensor | AdvancedSubtensor | DimShuffle | Reshape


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
        self.places: dict[str, tuple[Variable, Array]] = {}
        for name, own in graph.observed.items():
            size, data = binding.responses[name].size, through(uncast(through(own.data)))
            pieces = [s for s in self._selections(data) if self._values.size(s.var) >= size]
            # A change score `after - before` can vary while `before` stays as it is.
            if pieces and all(self._is_read(name, piece) for piece in pieces):
                if pieces[0].var is not data or pieces[0].source not in graph.containers.values():
                    raise refusal(
                        name,
                        f"it comes from {describe(pieces[0].source)}, which the "
                        "likelihood also reads, and cannot be written back there",
                    )
                self.places[name] = pieces[0].source, self._positions(pieces[0])
            self._reject_copies_in_filters(name, {piece.source for piece in pieces})
        self.sampler = SeriesSampler(binding, self._draws, self.places)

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
                    raise refusal(name, reason)

    def _reject_copies_in_filters(self, name: str, sources: set[Variable]) -> None:
        """A filter would go on reading the old series. The `sources` are linked by the graph."""
        densities, response = self.binding.graph.densities, self.binding.responses[name]
        is_placeholder = response.dtype.kind == "f" and len(np.unique(response)) == 1
        if is_placeholder and arrays_in_scans([densities[name]]):
            raise refusal(name, "it is a constant, and the series is in the data of a scan")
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
                raise refusal(name, reason)
