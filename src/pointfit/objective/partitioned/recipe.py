"""What a worker needs to turn a partition's rows into their likelihood."""

import copy
import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import cloudpickle
import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import toposort

from pointfit.graph.binding import Binding, as_numbers
from pointfit.graph.parameters import Parameters
from pointfit.numerics.types import Array
from pointfit.objective.assembly import Assembly, assemble_joint
from pointfit.objective.composite import Composite, Total
from pointfit.objective.joint import Joint
from pointfit.objective.partitioned.alignment import Chunks
from pointfit.objective.problem import reading_data
from pointfit.objective.request import Request
from pointfit.objective.rowwise import RowTerm
from pointfit.objective.term import Term

WEIGHTS = "<weights>"  # in brackets, to keep it apart from the model's own names

# PyTensor's graphs, settings and compiled functions are not safe to share between threads.
_pytensor = threading.RLock()


@dataclass(frozen=True)
class Rows:
    """Some rows in memory: the model's arrays by name, and each row's weight."""

    arrays: Mapping[str, Any]
    weights: Array | None = None

    def __len__(self) -> int:
        return next(iter(self.arrays.values())).shape[0]

    @property
    def counts(self) -> Array:
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, rows: Any) -> "Rows":
        weights = None if self.weights is None else self.weights[rows]
        return Rows({name: array[rows] for name, array in self.arrays.items()}, weights)


def _is_stateless(term: Term) -> bool:
    if isinstance(term, Composite):
        return all(map(_is_stateless, term.inner))
    return _is_stateless(term.whole) if isinstance(term, Total) else isinstance(term, RowTerm)


@dataclass(frozen=True, eq=False)
class Recipe:
    """`binding` has the data that all rows share; a partition brings the arrays in `names`."""

    binding: Binding
    names: tuple[str, ...]
    request: Request = field(default_factory=Request)
    parameters: Parameters | None = None

    def bind(self, arrays: Mapping[str, Any]) -> Binding:
        with _pytensor, reading_data():
            return self.binding.with_data(arrays)

    def read(self, chunks: Chunks) -> Rows:
        """The chunks as the numbers that the model would hold."""
        graph, binding = self.binding.graph, self.bind({name: chunks[name] for name in self.names})
        inputs = {n: graph.observed[n].value for n in graph.observed} | graph.containers
        arrays = {name: binding.inputs[inputs[name]] for name in self.names}
        if WEIGHTS not in chunks:
            return Rows(arrays)
        return Rows(arrays, np.asarray(as_numbers(chunks[WEIGHTS], "`weights`"), float))

    def assemble(self, arrays: Mapping[str, Any]) -> Assembly:
        assert self.parameters is not None
        with _pytensor, reading_data():
            return assemble_joint(self.bind(arrays), self.parameters, self.request)

    @contextmanager
    def likelihood(self, rows: Rows) -> Iterator[Joint]:
        """The weighted likelihood of these rows, for this thread to use."""
        # Arrays of one row would be read as separate data sets, not as columns of one table.
        arrays = rows.take([0, 0]).arrays if len(rows) == 1 else rows.arrays
        joint = self.assemble(arrays).joint.likelihood()
        joint = joint.restricted(np.arange(1)) if len(rows) == 1 else joint
        with nullcontext() if all(_is_stateless(p.term) for p in joint.parts) else _pytensor:
            yield joint.reweighted(rows.weights)

    @cached_property
    def _pickled(self) -> bytes:
        graph, parameters = copy.copy(self.binding.graph), copy.copy(self.parameters)
        graph.memo = {}
        if parameters is not None:
            parameters.graph = graph
        # Arrays are frozen by id, which a pickle does not keep.
        held = self.binding.frozen
        constants = [var.data for var in graph.roots if isinstance(var, Constant)]
        frozen = [(data, held[id(data)]) for data in constants if id(data) in held]
        binding = replace(self.binding, graph=graph, frozen={}, watched=())
        with _pytensor:
            # With the nodes in order first, a deep graph does not overflow the stack.
            nodes = list(toposort(list(graph.densities.values())))
            return cloudpickle.dumps((nodes, binding, frozen, self.names, self.request, parameters))

    def __reduce__(self) -> Any:
        return _restore, (self._pickled,)


@lru_cache(maxsize=8)
def _restore(pickled: bytes) -> Recipe:
    """A worker keeps the model from one pass to the next, with all that it has compiled."""
    with _pytensor:
        _, binding, frozen, *rest = pickle.loads(pickled)
    recipe = Recipe(replace(binding, frozen={id(data): kept for data, kept in frozen}), *rest)
    recipe.__dict__["_pickled"] = pickled
    return recipe
