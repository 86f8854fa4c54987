"""Rules for PyMC's checks of parameters, a model's own assertions, and `ifelse`."""

import math
from functools import reduce

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import All

from pointfit.algebra.build import call, where
from pointfit.algebra.expression import IMPOSSIBLE, TRUE, Expr, constant
from pointfit.model.evaluation.blocks import value_by_blocks
from pointfit.model.evaluation.evaluator import through
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.contractions import softmax_axes
from pointfit.model.lowering.elements import ElementReader
from pointfit.model.lowering.idioms import note_mixture
from pointfit.model.lowering.rows import Each, Index


def checked(rows: ElementReader, var: Variable, index: Index) -> Expr:
    value, *tests = var.owner.inputs
    holds = _all([_holds(rows, test, var, index) for test in tests])
    note_mixture(rows, var, index)
    return where(holds, rows.at(value, index), IMPOSSIBLE)


def asserted(rows: ElementReader, var: Variable, index: Index) -> Expr:
    """Data that fail an assertion are refused. Parameters that do leave the model undefined."""
    value, *tests = var.owner.inputs
    rows.values.check_assertion(var.owner)
    holds = _all([_holds(rows, test, var, index) for test in tests])
    return where(holds, rows.at(value, index), constant(math.nan))


def branched(rows: ElementReader, var: Variable, index: Index) -> Expr:
    test, *branches = var.owner.inputs
    if not rows.values.varies(test):
        return rows.at(rows.values.branch(var), index)
    first, second = branches[var.index :: len(branches) // 2]
    if rows.values.shape(first) != rows.values.shape(second):
        raise UnsupportedError("a shape that depends on a parameter")
    return where(rows.at(test, ()), rows.at(first, index), rows.at(second, index))


def _holds(rows: ElementReader, test: Variable, checked: Variable, index: Index) -> Expr:
    """PyMC checks all rows at once; this gives each row its own share of the check."""
    test = through(test)
    op = test.owner.op if test.owner else None
    if isinstance(op, All | MakeVector | ScalarFromTensor):
        return _all([_holds(rows, part, checked, index) for part in test.owner.inputs])
    lengths, checked_shape = rows.values.shape(test), rows.values.shape(checked)
    if not rows.values.varies(test) and np.all(value_by_blocks(rows.values, test)):
        return TRUE
    if _bounds_a_share(rows, test):
        return TRUE
    if lengths == checked_shape:
        return rows.at(test, index)
    if len(index) > 1 and lengths[: len(index)] == checked_shape:
        return _all(rows.along(test, range(len(index), len(lengths)), index))
    if lengths[:1] == checked_shape[:1] and isinstance(index[0], Each):
        if len(lengths) == len(checked_shape) and all(
            n in (1, m) for n, m in zip(lengths, checked_shape, strict=True)
        ):
            return rows.broadcast(test, index)
        return _all(rows.along(test, range(1, len(lengths)), index[:1]))
    if rows.values.size(test) > 1 and rows.apart(test)[1] is TRUE:
        return TRUE
    return _all(rows.along(test, None, ()))


def _bounds_a_share(rows: ElementReader, test: Variable) -> bool:
    """Whether the test is that a softmax is at least 0, or at most 1."""
    node = test.owner
    kind = type(node.op.scalar_op) if node and isinstance(node.op, Elemwise) else None
    if kind not in (ps.GE, ps.LE):
        return False
    low, high = node.inputs if kind is ps.LE else node.inputs[::-1]
    if not rows.values.varies(low):
        return bool(softmax_axes(high) and np.all(rows.values.value(low) <= 0))
    is_data = not rows.values.varies(high)
    return bool(is_data and softmax_axes(low) and np.all(rows.values.value(high) >= 1))


def _all(tests: list[Expr]) -> Expr:
    return reduce(lambda a, b: call("and", a, b), tests, TRUE)
