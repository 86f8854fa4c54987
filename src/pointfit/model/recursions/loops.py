"""The scans and ODEs of one term, as a rule for their outputs."""

from collections.abc import Collection
from functools import partial

from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan

from pointfit.algebra.expression import Expr
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.evaluation.steps import depths, has_plain_steps
from pointfit.model.lowering.elements import SHORT
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.recursions.base import Loop
from pointfit.model.recursions.bodies import initial_values
from pointfit.model.recursions.ode import OdeLoop
from pointfit.model.recursions.reader import LoopReader
from pointfit.model.recursions.scan import ScanLoop, at_place, plain_step


def _unrolled(rows: LoopReader, var: Variable, index: Index) -> Expr:
    """A short scan inside a step, such as the substeps of an integrator, written out."""
    node, values = var.owner, rows.values
    if values.varies(node.inputs[0]) or values.value(node.inputs[0]) > SHORT:
        raise UnsupportedError("a long scan inside a scan")
    if isinstance(index[0], Each):
        return rows.select(index, 0, values.shape(var)[0], lambda chosen: rows.at(var, chosen))
    time = index[0] - depths(node)[var.index]
    if time < 0:
        return rows.at(initial_values(node, var.index), index)
    for earlier in range(time):  # in order, so that the recursion stays shallow
        rows.at(var, (index[0] - time + earlier, *index[1:]))
    step = plain_step(node, time)
    values.declare_step(step)
    for own, (array, offset) in step.reads.items():
        rows.placeholders[own] = partial(at_place, rows, array, time + offset)
    return rows.at(step.results[var.index], index[1:])


def _forgets(node: Apply, values: Evaluator) -> bool:
    """Whether a rewrite has shortened an output."""
    lengths = zip(node.outputs, depths(node), strict=False)
    return has_plain_steps(node) and any(
        values.shape(var)[0] != depth + values.value(node.inputs[0]) for var, depth in lengths
    )


class Loops:
    """The rule for the outputs of recursions. Those in `coupled` have no batch of few series."""

    def __init__(self, coupled: Collection[Apply]) -> None:
        self.coupled = coupled
        self.known: dict[Apply, Loop] = {}

    def __call__(self, rows: LoopReader, var: Variable, index: Index) -> Expr:
        node, is_scan = var.owner, isinstance(var.owner.op, Scan)
        if node not in self.known:
            if rows.is_in_step(var):
                if not is_scan:
                    raise UnsupportedError("an ODE inside a scan")
                return _unrolled(rows, var, index)
            if is_scan and _forgets(node, rows.values):
                raise UnsupportedError("a scan that keeps only its last steps")
            may_batch = node not in self.coupled
            self.known[node] = ScanLoop(node, rows, may_batch) if is_scan else OdeLoop(node, rows)
        return self.known[node].read(rows, var, index)

    def lower_pending(self) -> None:
        while sum(loop.lower_pending() for loop in list(self.known.values())):
            pass
