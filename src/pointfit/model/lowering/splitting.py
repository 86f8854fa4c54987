"""Undoes the sums in a log density, so that a random walk or a summed Potential has rows."""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.evaluation.operations import is_product, truncates
from pointfit.model.lowering.matrices import (
    SMALL_MATRIX,
    factorisations,
    possibly_nonzero,
    unshuffled,
)
from pointfit.model.lowering.rules import RULES

type Kept = frozenset[Variable]


def unsplit(var: Variable, values: Evaluator) -> Kept:
    """The sums that the Gaussian route takes whole."""
    sums = ((own.forms, own.half_logdet) for own in factorisations(var, values))
    return frozenset(own for pair in sums for own in pair if own is not None)


def split_sum(var: Variable, values: Evaluator, kept: Kept = frozenset()) -> list[Variable]:
    """Tensors whose elements add up to those of `var`. A leading axis that survives stays first."""
    if not _is_single(var):
        return _pieces(var, values, kept)
    pieces = _aligned(_pieces(var, values, kept), values)
    return pieces if not var.ndim else [p if p is through(var) else p[None] for p in pieces]


def _is_single(var: Variable) -> bool:
    return all(var.type.broadcastable)


def _pieces(var: Variable, values: Evaluator, kept: Kept) -> list[Variable]:
    if through(var).owner is None:  # which may be a pymc.dims value, and so not a plain tensor
        return [var]
    var = through(var, RULES)  # a logsumexp that is written out would look like a kink
    if var in kept:
        return [var]
    node, is_single = var.owner, _is_single(var)
    op = node.op
    kind = type(getattr(op, "scalar_op", None))
    if isinstance(op, CheckParameterValue):
        # The check that a matrix is positive definite stays with the piece that factors it.
        pieces = _pieces(node.inputs[0], values, kept)
        first, *others = sorted(pieces, key=lambda piece: kept.isdisjoint(ancestors([piece])))
        return [op(first, *node.inputs[1:]), *others]
    if isinstance(op, Sum) and not truncates(node) and (is_single or 0 not in op.axis):
        return _pieces(node.inputs[0], values, kept) if var.ndim == 0 else [node.inputs[0]]
    if isinstance(op, Sum) and not truncates(node):
        others = [axis for axis in range(node.inputs[0].ndim) if axis not in op.axis]
        return [node.inputs[0].transpose(*others, *op.axis)]
    if isinstance(op, DimShuffle) and is_single:
        source = unshuffled(var)
        if source.owner and is_product(source.owner.op):
            return _inner_product(source, values) or [var]
        return _pieces(node.inputs[0], values, kept)
    if not isinstance(op, Elemwise) or kind not in (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv):
        return [var]
    if var.dtype == "bool" or any(v.broadcastable != var.broadcastable for v in node.inputs):
        return [var]
    parts = [_pieces(source, values, kept) for source in node.inputs]
    deeper = [
        i
        for i, part in enumerate(parts)
        if any(not _is_single(p) if is_single else p.ndim > var.ndim for p in part)
    ]
    if not deeper:
        return [var]
    if kind in (ps.Mul, ps.TrueDiv):
        if not is_single or len(deeper) > 1 or (kind is ps.TrueDiv and deeper != [0]):
            return [var]
        factors = [source.squeeze() if source.ndim else source for source in node.inputs]
        before, after = factors[: deeper[0]], factors[deeper[0] + 1 :]
        return [op(*before, piece, *after) for piece in parts[deeper[0]]]
    if kind is not ps.Add:
        parts[-1] = [-piece for piece in parts[-1]]
    return [piece for part in parts for piece in part]


def _inner_product(product: Variable, values: Evaluator) -> list[Variable]:
    """The terms of `a @ b`. If a matrix has mixed them, they are those of a @ Q @ b, or none."""
    factors = [unshuffled(var) for var in product.owner.inputs]
    length = values.shape(product.owner.inputs[0])[-1]
    for var in ancestors(factors):
        mixes = var.owner and is_product(var.owner.op) and values.varies(var)
        if mixes and values.shape(var.owner.inputs[0])[-1] >= length:
            return _bilinear_terms(factors[0], factors[1], values) if length > SMALL_MATRIX else []
    if product.dtype == "bool":
        return []
    first, second = (
        var.squeeze(tuple(axis for axis in range(var.ndim) if axis != var.ndim + along))
        for var, along in zip(product.owner.inputs, (-1, -2), strict=True)
    )
    return [first * second]


def _bilinear_terms(first: Variable, second: Variable, values: Evaluator) -> list[Variable]:
    """a[i] Q[i, j] b[j], wherever Q may be nonzero."""
    for mixed, vector in ((first, second), (second, first)):
        if mixed.owner is None or not is_product(mixed.owner.op) or vector.ndim != 1:
            continue
        left, right = mixed.owner.inputs
        # The product is (a @ Q) or (Q @ a), with a vector that has been given a second axis.
        other, matrix = (left, right) if unshuffled(left).ndim == 1 else (right, left.mT)
        if (other := unshuffled(other)).ndim == 1 and matrix.ndim == 2:
            mask = possibly_nonzero(matrix, values)
            rows, cols = pt.broadcast_to(mask, matrix.shape).nonzero()
            return [other[rows] * matrix[rows, cols] * vector[cols]]
    return []


def _row_sources(piece: Variable, values: Evaluator) -> set[Variable]:
    """The arrays that the piece reads element by element, each in the piece's own order."""

    def inputs(var: Variable) -> list[Variable]:
        op = var.owner.op if var.owner else None
        in_order = isinstance(op, DimShuffle) and list(op.shuffle) == sorted(op.shuffle)
        if in_order or isinstance(op, Elemwise | CheckParameterValue):
            return [through(source) for source in var.owner.inputs]
        return []

    size = values.size(piece)
    reached = walk([piece], inputs)
    return {var for var in reached if size > 1 and values.size(var) == size}


def _aligned(pieces: list[Variable], values: Evaluator) -> list[Variable]:
    """Add up pieces that run over the same rows: they share an array, not merely a length."""
    groups: list[tuple[Variable, set[Variable]]] = []
    for piece in pieces:
        sources = _row_sources(piece, values) if len(pieces) > 1 else set()
        for other, known in list(groups):
            if sources & known and values.shape(other) == values.shape(piece):
                groups = [group for group in groups if group[0] is not other]
                piece, sources = other + piece, sources | known
        groups.append((piece, sources))
    return [piece for piece, _ in groups]
