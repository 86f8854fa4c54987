"""Undoes the sums in a log density, so that a random walk or a summed Potential has rows."""

from typing import Any

import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from pointfit.graph.evaluator import through


def split_sum(var: Any) -> list[Any]:
    """Tensors whose elements add up to those of `var`. A leading axis that survives stays first."""
    var = through(var)
    node = var.owner
    op = node.op if node else None
    kind = type(getattr(op, "scalar_op", None)).__name__
    if isinstance(op, CheckParameterValue):
        first, *others = split_sum(node.inputs[0])
        return [op(first, *node.inputs[1:]), *others]
    if isinstance(op, CAReduce) and kind == "Add" and (var.ndim == 0 or 0 not in op.axis):
        return split_sum(node.inputs[0]) if var.ndim == 0 else [node.inputs[0]]
    if isinstance(op, DimShuffle) and var.ndim == 0:
        return split_sum(node.inputs[0])
    if not isinstance(op, Elemwise) or kind not in ("Add", "Sub", "Neg", "Mul"):
        return [var]
    if any(source.broadcastable != var.broadcastable for source in node.inputs):
        return [var]
    parts = [split_sum(source) for source in node.inputs]
    deeper = [i for i, part in enumerate(parts) if any(p.ndim > var.ndim for p in part)]
    if not deeper or (kind == "Mul" and (len(deeper) > 1 or var.ndim)):
        return [var]
    if kind == "Mul":
        factor = pt.mul(*(source for i, source in enumerate(node.inputs) if i != deeper[0]))
        return [factor * piece for piece in parts[deeper[0]]]
    if kind != "Add":
        parts[-1] = [-piece for piece in parts[-1]]
    return [piece for part in parts for piece in part]
