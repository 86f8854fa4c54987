"""Lowers the right-hand side of a `pm.ode.DifferentialEquation`."""

import numpy as np
from pytensor.graph.basic import Apply, Variable

from pointfit.algebra.build import add
from pointfit.algebra.expression import ZERO, Expr, ordered
from pointfit.algebra.native.ode import Integration
from pointfit.algebra.native.stages import Read, Ring
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.elements import SHORT
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.recursions.base import Loop, StageMaker
from pointfit.model.recursions.bodies import break_times, system_of
from pointfit.model.recursions.reader import LoopReader
from pointfit.numerics.types import Array


class OdeLoop(Loop):
    def __init__(self, node: Apply, rows: LoopReader) -> None:
        super().__init__(node)
        size, system, once = node.op.n_states, system_of(node), rows.other(1)
        if size > SHORT:
            raise UnsupportedError("a large system of equations")
        self.scratch = Ring(size + 1, 1)
        cells = [once.cell(Read(self.scratch, 0, slot)) for slot in range(size + 1)]
        rows.values.declare(system.state, np.zeros(size))
        rows.values.declare(system.time, np.zeros(()))
        once.placeholders[system.state] = lambda index: cells[once.array(index[0])]
        once.placeholders[system.time] = lambda _: cells[size]
        self.initial = [add(ZERO, once.at(node.inputs[0], (k,))) for k in range(size)]
        self.steps = [add(ZERO, once.at(system.slopes, (k,))) for k in range(size)]
        tests = (expr.args[0] for expr in ordered(self.steps) if expr.op == "where")
        if any(test.unknowns & ~cells[size].unknowns for test in tests):
            # The sensitivities jump where the right-hand side does, and the equations miss that.
            raise UnsupportedError("equations that switch at a time that depends on a parameter")
        self.breaks = break_times(node, rows.values)

    def read(self, rows: LoopReader, var: Variable, index: Index) -> Expr:
        if var.index:
            raise UnsupportedError("an ODE's own sensitivities")
        if isinstance(index[1], Each):
            return rows.select(index, 1, len(self.steps), lambda chosen: rows.at(var, chosen))
        return rows.cell(Read(self.ring, rows.array(index[0]) + 1, index[1]))

    def fill(self, stage: StageMaker) -> None:
        times = np.array([self.node.op.t0, *self.node.op.times], float)
        self.ring.width = len(self.steps)
        slopes = stage(self.steps, 1)
        integration = Integration.of(slopes, self.scratch, self.ring, times, self.breaks)
        self.ring.stages = [stage(self.initial, 1), integration]

    def outputs(self, records: Array) -> dict[Variable, Array]:
        solution = np.full((self.node.op.n_times, self.ring.width), np.nan)
        solution[: len(records[1:])] = records[1:]
        return {self.node.outputs[0]: solution}
