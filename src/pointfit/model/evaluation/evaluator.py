"""Values and shapes of graph variables for one set of data."""

import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import BetaInc, GammaInc, GammaIncC, Log1mexp, Second
from pytensor.scan.op import Scan
from pytensor.tensor.basic import constant
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pointfit.model.evaluation.operations import inlined, passes_through, runner, widen
from pointfit.model.evaluation.steps import Step, depths, has_plain_steps, step_of
from pointfit.model.ops import kind_of

_DATA, _PARAMETERS, _TAIL = 1, 2, 4
_TAIL_OPS = (Log1mexp, GammaInc, GammaIncC, BetaInc)
_ONE = constant(1, dtype="int64")
_DEEPEST = 50  # nested requests for shapes, each of which takes up to six frames of the stack


class _TooDeepError(Exception):
    """The shape of the variable in `args` must be found first."""


def through(var: Variable, keep: Container[type] = ()) -> Variable:
    """The variable behind any renamings and inner graphs, except those of the types in `keep`."""
    while (node := var.owner) is not None:
        if passes_through(node):
            var = node.inputs[var.index]
        elif isinstance(node.op, OpFromGraph) and type(node.op) not in keep:
            var = inlined(node)[var.index]
        else:
            break
    return var


def is_fill(var: Variable) -> bool:
    return kind_of(var) is Second


def value_inputs(var: Variable) -> list[Variable]:
    """The inputs whose values matter, as opposed to their shapes alone."""
    node = var.owner
    if node is None or isinstance(node.op, Shape | Shape_i):
        return []
    if passes_through(node) or isinstance(node.op, OpFromGraph):
        return [through(var)]
    return node.inputs[1:] if is_fill(var) else node.inputs


def _missing(
    var: Variable, known: Container[Variable], needs: Callable[[Variable], list[Variable]]
) -> Iterator[tuple[Variable, list[Variable]]]:
    """What `var` needs and is not yet known, inputs first. The caller makes each one known."""
    stack = [var]
    while stack:
        top = stack[-1]
        inputs = [] if top in known else needs(top)
        if waiting := [source for source in inputs if source not in known]:
            stack += waiting
        elif stack.pop() not in known:
            yield top, inputs


class Evaluator:
    """Computes variables on demand and remembers them; make a new one to let them go.

    `inputs` gives the value of every placeholder and shared variable, and `frozen` a stand-in for
    each constant array, by its id. Random draws come from `rng`.
    """

    def __init__(
        self,
        inputs: Mapping[Variable, Any],
        frozen: Mapping[int, Any],
        parameters: Collection[Variable] = (),
        rng: np.random.Generator | None = None,
    ) -> None:
        self._values = dict(inputs)
        self._frozen, self._rng = frozen, rng
        self._shapes: dict[Variable, tuple[int, ...]] = {}
        self._depth = 0
        self._origins = dict.fromkeys(inputs, _DATA) | dict.fromkeys(parameters, _PARAMETERS)

    def has_value(self, var: Variable) -> bool:
        return var in self._values

    def remember(self, var: Variable, value: Any) -> None:
        """Take a value that was computed elsewhere."""
        self._values[var] = value

    def declare(self, var: Variable, value: Any) -> None:
        """Add a placeholder that counts as a parameter, such as the state inside a loop."""
        self._values[var], self._origins[var] = value, _PARAMETERS

    def declare_step(self, step: Step) -> None:
        """Declare the placeholders of a scan's step, with values that have the right shapes."""
        for var, (array, _) in step.reads.items():
            self.declare(var, np.zeros(self.shape(array)[1:], var.type.dtype))
        for var, first in step.carried.items():
            self.declare(var, self.value(first))

    def varies(self, var: Variable) -> bool:
        """Whether the value depends on a parameter."""
        return bool(self._origin(var) & _PARAMETERS)

    def is_data(self, var: Variable) -> bool:
        """Whether the value can differ between two data sets for one model."""
        return bool(self._origin(var) & _DATA)

    def has_tail(self, var: Variable) -> bool:
        """Whether a tail probability lies behind it, which PyTensor's own Ops may round away."""
        return bool(self._origin(var) & _TAIL)

    def _origin(self, var: Variable) -> int:
        origins = self._origins
        for top, inputs in _missing(var, origins, value_inputs):
            origins[top] = _DATA if top.owner and not inputs else 0
            if inputs and kind_of(top) in _TAIL_OPS:
                origins[top] = _TAIL
            for source in inputs:
                origins[top] |= origins[source]
        return origins[var]

    def value(self, var: Variable) -> Any:
        with np.errstate(all="ignore"):
            for top, inputs in _missing(var, self._values, self._needs):
                self._compute(top, [self._values[source] for source in inputs])
        return self._values[var]

    def _needs(self, var: Variable) -> list[Variable]:
        """`ifelse` is lazy: the branch that it does not take may be impossible to compute."""
        node = var.owner
        if node is None or type(node.op) is not IfElse:
            return value_inputs(var)
        return [self.branch(var)] if node.inputs[0] in self._values else node.inputs[:1]

    def branch(self, var: Variable) -> Variable:
        """The input that an output of `ifelse` stands for."""
        test, *branches = var.owner.inputs
        return branches[var.index + (0 if self.value(test) else len(branches) // 2)]

    def check_assertion(self, node: Apply) -> None:
        """Raise if one of the assertion's conditions fails whatever the parameters are."""
        if not isinstance(node.op, CheckParameterValue):
            runner(node)(None, *(self.value(v) for v in node.inputs[1:] if not self.varies(v)))

    def check_assertions(self, var: Variable) -> None:
        """`check_assertion` for each one behind `var`, other than those in a branch of `ifelse`."""

        def needs(wanted: Variable) -> list[Variable]:
            lazy = wanted.owner is not None and type(wanted.owner.op) is IfElse
            return wanted.owner.inputs[:1] if lazy else value_inputs(wanted)

        seen: set[Variable] = set()
        for top, inputs in _missing(var, seen, needs):
            seen.add(top)
            if inputs and isinstance(top.owner.op, CheckAndRaise):
                self.check_assertion(top.owner)

    def _compute(self, var: Variable, inputs: list[Any]) -> None:
        node = var.owner
        if node is None:
            self._values[var] = self._root(var)
        elif isinstance(node.op, Shape | Shape_i):
            shape = np.array(self.shape(node.inputs[0]), np.int64)
            self._values[var] = shape if isinstance(node.op, Shape) else shape[node.op.i]
        elif passes_through(node) or isinstance(node.op, OpFromGraph | IfElse):
            self._values[var] = inputs[0]
        elif is_fill(var):
            self._values[var] = np.broadcast_to(inputs[0], self.shape(var))
        else:
            for output, value in zip(node.outputs, runner(node)(*inputs), strict=True):
                self._values.setdefault(output, value)

    def _root(self, var: Variable) -> Any:
        if isinstance(var.type, RandomType):
            return self._rng.spawn(1)[0] if self._rng else np.random.default_rng(0)
        if isinstance(var, Constant):
            value = self._frozen.get(id(var.data), var.data)
            return widen(value) if np.ndim(value) < 2 else value
        if isinstance(var, SharedVariable):
            return var.get_value(borrow=True)
        raise KeyError(f"{var} has no value")

    def size(self, var: Variable) -> int:
        return math.prod(self.shape(var))

    def shape(self, var: Variable) -> tuple[int, ...]:
        if var in self._shapes:
            return self._shapes[var]
        if self._depth >= _DEEPEST:
            raise _TooDeepError(var)
        # Shapes are found by recursion, and a graph may be deeper than Python's stack. The
        # outermost call therefore settles the deep variable first, and then starts again.
        waiting = [var]
        self._depth += 1
        try:
            while waiting:
                try:
                    self._shapes[waiting[-1]] = self._find_shape(waiting[-1])
                    waiting.pop()
                except _TooDeepError as deep:
                    if self._depth > 1:
                        raise
                    waiting.append(deep.args[0])
        finally:
            self._depth -= 1
        return self._shapes[var]

    def _find_shape(self, var: Any) -> tuple[int, ...]:
        node = var.owner
        if var in self._values or node is None:
            return np.shape(self.value(var))
        if not getattr(var.type, "ndim", 0):
            return ()
        if not node.inputs:
            return np.shape(self.value(var))
        op, first = node.op, node.inputs[0]
        if type(op) is IfElse:
            return self.shape(self.branch(var))
        if passes_through(node) or isinstance(op, OpFromGraph):
            return self.shape(through(var))
        if isinstance(op, CheckParameterValue):
            return self.shape(first)
        if isinstance(op, Elemwise):
            return self._broadcast(node.inputs)
        if isinstance(op, DimShuffle):
            return tuple(1 if axis == "x" else self.shape(first)[axis] for axis in op.new_order)
        if isinstance(op, CAReduce):
            return tuple(n for axis, n in enumerate(self.shape(first)) if axis not in op.axis)
        if type(op) is Scan and has_plain_steps(node) and var.index < len(depths(node)):
            return self._scan_shape(var)
        lengths = _symbolic_shape(var)
        if lengths is None:
            return np.shape(self.value(var))
        return tuple(int(self.value(n) if isinstance(n, Variable) else n) for n in lengths)

    def _scan_shape(self, var: Variable) -> tuple[int, ...]:
        """PyTensor's own rule often asks the output itself, which would run the loop."""
        node = var.owner
        if (position := var.index - len(node.op.info.tap_array)) < 0:
            return self.shape(node.inputs[1 + node.op.info.n_seqs + var.index])
        step = step_of(node)
        if not self._values.keys() >= step.reads.keys() | step.carried.keys():
            self.declare_step(step)
        length = self.value(node.op.outer_nitsot(node.inputs)[position])
        return int(length), *self.shape(step.results[var.index])

    def _broadcast(self, inputs: list[Variable]) -> tuple[int, ...]:
        shapes = {self.shape(var) for var in inputs}
        if len(shapes) == 1:
            return shapes.pop()
        shape = np.broadcast_shapes(*shapes)
        for var in inputs:
            self.require_broadcast(var, shape)
        return shape

    def require_broadcast(self, var: Variable, shape: tuple[int, ...]) -> None:
        """As in PyTensor, only an axis that was declared with length one may be stretched."""
        axes = zip(self.shape(var)[::-1], var.type.shape[::-1], shape[::-1], strict=False)
        if any(
            length != wanted and (length, declared) != (1, 1) for length, declared, wanted in axes
        ):
            raise ValueError(f"shape {self.shape(var)} does not match {shape}")


def _symbolic_shape(var: Any) -> Any:
    node = var.owner
    if getattr(node.tag, "pointfit_shapes", (None,))[0] is not node:
        given = [
            [_ONE if n == 1 else Shape_i(axis)(source) for axis, n in enumerate(source.type.shape)]
            if hasattr(source.type, "shape")
            else None
            for source in node.inputs
        ]
        try:
            shapes = node.op.infer_shape(node, given)
        except Exception:  # an Op may refuse to infer its shape in any way it likes
            shapes = [None] * len(node.outputs)
        # An Op that does not know a length may answer with that of its own output.
        lengths = [n for shape in shapes for n in shape or () if isinstance(n, Variable)]
        circular = not set(node.outputs).isdisjoint(ancestors(lengths, node.inputs))
        node.tag.pointfit_shapes = node, [None] * len(shapes) if circular else shapes
    return node.tag.pointfit_shapes[1][var.index]
