"""Checks of a prediction: that its parameters are valid, and that its mean is that of its draws."""

import math
from collections.abc import Iterator

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.math import All

import pointfit.tolerances as tol
from pointfit.model.evaluation.evaluator import through, value_inputs
from pointfit.numerics.types import Array

_DRAWS = 2000  # over all rows; enough to show an error of a fifth of a standard deviation
_FEWEST_DRAWS = 100
_MOST_VALUES = 500_000  # in those draws, since a long vector is slow to draw
_SETTLED = 30  # draws that must share the variance, or it says little about the error of a mean


def parameter_checks(density: Variable) -> Iterator[tuple[str, Variable]]:
    """Each condition that a density puts on its parameters, by element, after PyMC's message."""
    seen, stack = set(), [density]
    while stack:
        if (var := stack.pop()) in seen:
            continue
        seen.add(var)
        stack += value_inputs(var)
        if var.owner and isinstance(var.owner.op, CheckParameterValue):
            for condition in var.owner.inputs[1:]:
                yield from ((var.owner.op.msg, part) for part in _conjuncts(condition))


def _conjuncts(condition: Variable) -> Iterator[Variable]:
    node = (condition := through(condition)).owner
    if node and isinstance(node.op, All | MakeVector | ScalarFromTensor | TensorFromScalar):
        for source in node.inputs:
            yield from _conjuncts(source)
    else:
        yield condition


def draws_to_check(rows: int, values_in_row: int) -> int:
    """How many draws of each row `contradicts_mean` needs."""
    total = max(min(_DRAWS, _MOST_VALUES // values_in_row), _FEWEST_DRAWS)
    return max(math.ceil(total / rows), 2)


@np.errstate(all="ignore")
def contradicts_mean(draws: Array, means: Array, is_angle: bool) -> bool:
    """A t test over all rows, for each element of a row. `draws` is (draw, row, element).

    Rare events and heavy tails leave the variance to a few draws, and then nothing is shown.
    """
    gaps, count = draws - means.astype(float), draws.shape[0] * draws.shape[1]
    if is_angle:
        if np.cos(gaps).mean() < -tol.CONTRADICTED_MEAN / np.sqrt(count):  # the opposite direction
            return True
        gaps = np.sin(gaps)
    squares = np.square(gaps - gaps[0] - (gaps - gaps[0]).mean(0))
    effective = np.square(squares.sum((0, 1))) / np.square(squares).sum((0, 1))
    is_far = np.abs(gaps.mean((0, 1))) > tol.CONTRADICTED_MEAN * gaps.std((0, 1)) / np.sqrt(count)
    return bool(np.any(is_far & (effective > min(_SETTLED, count / 5))))
