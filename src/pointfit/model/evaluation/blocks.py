"""Evaluates a large elementwise graph in blocks of rows, so that no step of it is held whole."""

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from pointfit.model.evaluation.evaluator import Evaluator, is_fill, through
from pointfit.model.evaluation.operations import runner
from pointfit.numerics.types import Array

_LARGE, _BLOCK = 2**20, 2**16  # elements


def value_by_blocks(values: Evaluator, var: Variable) -> Array:
    """For a test of a large matrix, such as PyMC's that one of neighbours is symmetric."""

    def is_step(own: Variable) -> bool:
        is_plain = own.owner and isinstance(own.owner.op, Elemwise) and not is_fill(own)
        return bool(is_plain) and not values.has_value(own) and values.size(own) >= _LARGE

    def part(own: Variable, rows: slice, known: dict[Variable, Array]) -> Array:
        if not is_step(own := through(own)):
            whole = values.value(own)
            return whole if len(whole) == 1 else whole[rows]
        if own not in known:
            inputs = (part(source, rows, known) for source in own.owner.inputs)
            known[own] = runner(own.owner)(*inputs)[own.index]
        return known[own]

    if not is_step(through(var)):
        return values.value(var)
    count, length = values.shape(var)[0], max(_BLOCK * values.shape(var)[0] // values.size(var), 1)
    with np.errstate(all="ignore"):
        blocks = (part(var, slice(at, at + length), {}) for at in range(0, count, length))
        return np.concatenate(list(blocks))
