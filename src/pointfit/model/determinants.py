"""Logarithms of determinants that neither overflow nor underflow.

PyTensor writes them as log(abs(det)), and leaves it to its compiler to make that stable.
"""

from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.summary import Det

from pointfit.model.ops import kind_of


class LogDeterminant(Op):
    """Of a matrix. Unless it `is_absolute`, a negative determinant gives NaN."""

    __props__ = ("is_absolute",)
    gufunc_signature = "(m,m)->()"

    def __init__(self, is_absolute: bool) -> None:
        self.is_absolute = is_absolute

    def make_node(self, matrix: Variable) -> Apply:  # type: ignore[override]
        return Apply(self, [matrix], [pt.dscalar()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        sign, size = np.linalg.slogdet(inputs[0])
        outputs[0][0] = np.asarray(size if self.is_absolute or sign >= 0 else np.nan)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * pt.linalg.inv(inputs[0]).T]

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[()]]:
        return [()]


def _argument(var: Variable, kind: type) -> Variable | None:
    return var.owner.inputs[0] if kind_of(var) is kind else None


def with_stable_determinants(old: Variable, new: Variable) -> Variable:
    """A `swap` for `remade`."""
    if (inside := _argument(new, ps.Log)) is None:
        return new
    signed = _argument(inside, ps.Abs)
    matrix = _argument(inside if signed is None else signed, Det)
    if matrix is None or not new.dtype == matrix.dtype == "float64":
        return new
    return Blockwise(LogDeterminant(signed is not None))(matrix)
