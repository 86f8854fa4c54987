"""Runs the scans and ODEs of a simulation as compiled loops, which ask NumPy for each draw."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pointfit.algebra.build import call, total
from pointfit.algebra.expression import Expr
from pointfit.algebra.functions import Foreign
from pointfit.algebra.native.schedule import Schedule
from pointfit.algebra.native.stages import Read, Ring, Stage, make_stage
from pointfit.model.evaluation.evaluator import Evaluator, value_inputs
from pointfit.model.evaluation.operations import Value, dtype_of
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.elements import ElementReader
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.recursions.base import Loop
from pointfit.model.recursions.bodies import is_recursion
from pointfit.model.recursions.loops import Loops
from pointfit.model.recursions.ode import OdeLoop
from pointfit.model.recursions.reader import LoopReader
from pointfit.model.recursions.scan import CoupledSeriesError, ScanLoop
from pointfit.numerics.types import Array

_FEWEST_STEPS = 20  # that repay a compilation
_drawing = threading.local()


def _draw(op: RandomVariable, step: float, *parameters: float) -> float:
    return op.rng_fn(_drawing.rng, *map(np.asarray, parameters), None)


def _drawn(rows: ElementReader, var: Variable, index: Index) -> Expr:
    """A draw is a function of the step too, so that it is neither folded nor shared."""
    op, node = var.owner.op, var.owner
    assert isinstance(rows, _Reader)
    is_shared = rows.has_batch and not any(isinstance(entry, Each) for entry in index)
    if op.ndim_supp or any(op.ndims_params) or is_shared or not rows.is_in_step(var):
        raise UnsupportedError("a draw that is not one number for each step of each series")
    given = [rows.broadcast(own, index) for own in op.dist_params(node)]
    function = Foreign("draw", partial(_draw, op), lambda _: None, (op, len(rows.draws)))
    rows.draws.append(var)
    return call("foreign", rows.data(np.arange(rows.count)), *given, detail=function)


class _Reader(LoopReader):
    """Reads the scan's real inputs from a ring, so that one loop serves all their values."""

    rules = LoopReader.rules | {RandomVariable: _drawn}
    inputs: Ring
    draws: list[Variable]
    has_batch = False

    def _parameter(self, offset: int, var: Variable, index: Index) -> Expr:
        if var not in self.offsets or self.inner:
            raise UnsupportedError("an operation that has no rule")
        flat = (
            np.ravel_multi_index(tuple(map(self.array, index)), self.values.shape(var))
            if index
            else 0
        )
        return self.cell(Read(self.inputs, offset + flat, 0))


@dataclass(frozen=True)
class _Compiled:
    loop: Loop
    schedule: Schedule
    lengths: list[int]  # of the outputs that it gives, which may keep only their last steps


def _is_real(var: Variable) -> bool:
    return dtype_of(var).startswith("float")


def _scan(node: Apply, reader: _Reader) -> tuple[Loop, list[Expr]]:
    """The loop, and its last values, to read which it must run to the end."""
    loop = ScanLoop(node, reader, may_batch=False)
    loop.rows.has_batch = loop.series > 1  # type: ignore[attr-defined]
    return loop, [
        loop.read(reader, node.outputs[k], (depth + loop.length - 1, *index))
        for k, depth in enumerate(loop.depths)
        for index in np.ndindex(loop.shapes[k])
        if (axis := loop.axes[k]) is None or index[axis] == loop.series - 1
    ]


def _ode(node: Apply, reader: _Reader) -> tuple[Loop, list[Expr]]:
    loop = OdeLoop(node, reader)
    return loop, [loop.read(reader, node.outputs[0], (node.op.n_times - 1, 0))]


def _compile(node: Apply, given: Sequence[Value]) -> _Compiled:
    own = Apply(node.op, [v.type() for v in node.inputs], [v.type() for v in node.outputs])
    inputs = dict(zip(own.inputs, given, strict=True))
    reals = list(filter(_is_real, own.inputs))
    ends = np.cumsum([0, *(np.size(inputs[var]) for var in reals)]).tolist()
    generators = [var for var in own.inputs if isinstance(var.type, RandomType)]
    values, loops = Evaluator(inputs, {}, [*reals, *generators]), Loops(())
    reader = _Reader(values, dict(zip(reals, ends, strict=False)), ends[-1], 1, loops)
    reader.inputs, reader.draws = Ring(1, ends[-1]), []
    loop, last = (_scan if isinstance(own.op, Scan) else _ode)(own, reader)
    loops.known[own] = loop
    loops.lower_pending()

    def stage(outputs: list[Expr], count: int) -> Stage:
        return make_stage(outputs, reader.reads, reader.columns, count)

    loop.fill(stage)
    outputs = loop.outputs(np.empty((0, loop.ring.width)))
    lengths = [values.shape(var)[0] for var in outputs]
    if any(n > len(array) for n, array in zip(lengths, outputs.values(), strict=True)):
        raise UnsupportedError("an output with room for more steps")
    result = Ring(1, stages=[stage([total(last)], 1)])
    return _Compiled(loop, Schedule(reader.inputs, result), lengths)


def _compiled(node: Apply, given: Sequence[Value]) -> _Compiled | None:
    """The loop for these shapes and whole numbers; the node keeps the last that it needed."""
    key = [
        np.shape(value) if _is_real(var) else np.asarray(value).tobytes()
        for var, value in zip(node.inputs, given, strict=True)
        if dtype_of(var)
    ]
    if getattr(node.tag, "pointfit_loop", (None, None))[:2] != (node, key):
        try:
            is_short = isinstance(node.op, Scan) and given[0] < _FEWEST_STEPS
            compiled = None if is_short else _compile(node, given)
        except (UnsupportedError, CoupledSeriesError, RecursionError):
            compiled = None
        node.tag.pointfit_loop = node, key, compiled
    return node.tag.pointfit_loop[2]


def _run(node: Apply, given: Sequence[Value]) -> list[Value] | None:
    untraced = node.op.outer_untraced_sit_sot(given) if isinstance(node.op, Scan) else []
    are_generators = all(isinstance(own, np.random.Generator) for own in untraced)
    if not are_generators or (compiled := _compiled(node, given)) is None:
        return None
    _drawing.rng = next(iter(untraced), None)
    reals = [np.ravel(v) for var, v in zip(node.inputs, given, strict=True) if _is_real(var)]
    records = compiled.schedule.trajectories(np.concatenate([np.empty(0), *reals]))
    outputs: list[Array] = list(compiled.loop.outputs(records[compiled.loop.ring]).values())
    kept = zip(node.outputs, outputs, compiled.lengths, strict=False)
    return [
        *(own[-n:] if _is_real(var) else own[-n:].astype(var.dtype) for var, own, n in kept),
        *untraced,
    ]


def value_with_compiled_scans(values: Evaluator, var: Variable) -> Value:
    """`values.value(var)`, many times faster if a long scan or an ODE lies behind it."""
    if getattr(var.tag, "pointfit_scans", (None,))[0] is not var:
        behind = filter(is_recursion, walk([var], value_inputs))
        var.tag.pointfit_scans = var, list(dict.fromkeys(own.owner for own in behind))
    for node in var.tag.pointfit_scans[1]:
        if not any(map(values.has_value, node.outputs)):
            given = [value_with_compiled_scans(values, own) for own in node.inputs]
            for output, value in zip(node.outputs, _run(node, given) or (), strict=False):
                values.remember(output, value)
    return values.value(var)
