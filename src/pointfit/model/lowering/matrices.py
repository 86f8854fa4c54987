"""Finds the matrix algebra in a graph that is too large to write out element by element."""

from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.tensor.basic import AllocDiag, ExtractDiag
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Sum

from pointfit.model.evaluation.evaluator import Evaluator, through, value_inputs
from pointfit.model.evaluation.operations import is_product, reduced_axes
from pointfit.model.ops import kind_of, op_of, unpadded

SMALL_MATRIX = 6  # rows, up to which a factorisation is written out


class Factorised(NamedTuple):
    """What a density reads of the Cholesky factor L of `matrix`. Any part may be absent."""

    matrix: Variable
    residuals: Variable | None  # vectors r along the last axis
    forms: Variable | None  # the squared length of each solve(L, r)
    half_logdet: Variable | None  # the sum of the logs of L's diagonal
    checks: tuple[Variable, ...]  # that this diagonal is positive


def node_of(var: Variable | None, kind: type) -> Apply | None:
    """The node behind `var`, past any renamings and inner graphs, if it has this Op."""
    if var is None or kind_of(var := through(var)) is not kind:
        return None
    return var.owner


def unshuffled(var: Variable) -> Variable:
    while node := node_of(var, DimShuffle):
        var = node.inputs[0]
    return through(var)


def lower_factor(var: Variable) -> Variable | None:
    node = node_of(unpadded(var, through), Cholesky)
    return node.outputs[0] if node and op_of(node.out).lower else None


def _along_last(var: Variable | None, kind: type) -> Variable | None:
    node = node_of(var, kind)
    is_last = node and reduced_axes(node) == (node.inputs[0].ndim - 1,)
    return node.inputs[0] if node and is_last else None


def _is_number(var: Variable, number: float, values: Evaluator) -> bool:
    is_literal = not (values.varies(var) or values.is_data(var)) and values.size(var) == 1
    return is_literal and bool(values.value(var) == number)


def _diagonal_of(var: Variable) -> Variable | None:
    node = node_of(var, ExtractDiag)
    if node is None or node.op.offset:
        return None
    last = node.inputs[0].ndim - 1
    return (
        lower_factor(node.inputs[0]) if (node.op.axis1, node.op.axis2) == (last - 1, last) else None
    )


def _form(var: Variable, values: Evaluator) -> tuple[Variable, Variable] | None:
    squares = _along_last(var, Sum)
    power = node_of(squares, ps.Pow)
    square = power if power and _is_number(power.inputs[1], 2, values) else node_of(squares, ps.Sqr)
    solve = square and node_of(square.inputs[0], SolveTriangular)
    if not solve:
        return None
    op, factor = op_of(solve.out), lower_factor(solve.inputs[0])
    is_plain = op.lower and op.b_ndim == 1 and not op.unit_diagonal
    return (factor, solve.inputs[1]) if is_plain and factor is not None else None


def factorisations(var: Variable, values: Evaluator) -> list[Factorised]:
    """Each large Cholesky factor that `var` reads through quadratic forms or its determinant."""

    def inputs(own: Variable) -> list[Variable]:
        is_padded = node_of(own, DimShuffle) is not None  # as a factor of a known matrix may be
        return value_inputs(own) if values.varies(own) or is_padded else []

    factors = (own for own in walk([var], inputs) if node_of(own, Cholesky) is not None)
    if not any(values.shape(factor)[-1] > SMALL_MATRIX for factor in factors):
        return []
    found: dict[Variable, Factorised] = {}

    def known(factor: Variable) -> Factorised:
        return found.get(factor) or Factorised(factor.owner.inputs[0], None, None, None, ())

    for own in walk([var], inputs):
        if through(own) is not own or not values.varies(own):
            continue
        logs = node_of(_along_last(own, Sum), ps.Log)
        is_sign = node_of(own, ps.GT) and _is_number(own.owner.inputs[1], 0, values)
        if form := _form(own, values):
            found[form[0]] = known(form[0])._replace(forms=own, residuals=form[1])
        elif logs and (factor := _diagonal_of(logs.inputs[0])) is not None:
            found[factor] = known(factor)._replace(half_logdet=own)
        elif is_sign and (factor := _diagonal_of(own.owner.inputs[0])) is not None:
            found[factor] = known(factor)._replace(checks=(*known(factor).checks, own))
    return [
        own
        for factor, own in found.items()
        if values.shape(factor)[-1] > SMALL_MATRIX and (own.forms, own.half_logdet) != (None, None)
    ]


def shared_mean(residuals: Variable, values: Evaluator) -> tuple[Variable, Variable] | None:
    """The data and the mean, if the residuals are rows of data minus one vector."""
    node, shape = node_of(residuals, ps.Sub), values.shape(residuals)
    if node is None or values.varies(data := node.inputs[0]) or values.shape(data) != shape:
        return None
    mean = node.inputs[1]
    return (data, mean) if values.size(mean) == values.shape(mean)[-1] == shape[-1] else None


def gram_factor(var: Variable, values: Evaluator) -> Variable | None:
    """A, if `var` is the single large matrix A @ A.T."""
    if var.owner is None or not is_product(var.owner.op):
        return None
    left, right = (unpadded(own, through) for own in var.owner.inputs)
    for factor, other in ((left, right), (right, left)):
        node = node_of(other, DimShuffle)
        if node and node.op.new_order == (1, 0) and through(node.inputs[0]) is factor:
            height, width = values.shape(left)
            behind = (v for v in ancestors([left]) if v.owner is None and values.varies(v))
            # With few parameters it holds a kernel's distances, which are better written out.
            is_free = sum(map(values.size, behind)) >= height
            return left if height > SMALL_MATRIX and width > 1 and is_free else None
    return None


def coloured(var: Variable, values: Evaluator) -> tuple[Variable, Variable] | None:
    """K and z, if `var` is cholesky(K) @ z for one large K and one vector z that both vary."""
    if var.owner is None or not is_product(var.owner.op):
        return None
    factor, vector = lower_factor(var.owner.inputs[0]), var.owner.inputs[1]
    if factor is None or not (values.varies(factor) and values.varies(vector)):
        return None
    size = values.shape(factor)[-1]
    is_single = values.size(factor) == size**2 and values.size(vector) == size
    return (factor.owner.inputs[0], vector) if is_single and size > SMALL_MATRIX else None


def possibly_nonzero(var: Variable, values: Evaluator) -> Variable:
    """A graph of the data alone that is false where `var` is zero, whatever the parameters."""
    if not values.varies(var):
        return pt.neq(var, 0)
    node = through(var, [AllocDiag]).owner
    if node is not None and isinstance(node.op, AllocDiag | DimShuffle):
        inner = possibly_nonzero(node.inputs[0], values)
        return pt.neq(node.op(inner.astype(node.inputs[0].dtype)), 0)
    kind = type(node.op.scalar_op) if node and isinstance(node.op, Elemwise) else None
    if node and kind in (ps.Add, ps.Sub, ps.Neg, ps.Mul):
        masks = [possibly_nonzero(source, values) for source in node.inputs]
        combine = pt.and_ if kind is ps.Mul else pt.or_
        return masks[0] if len(masks) == 1 else combine(*masks)
    if node and kind is ps.TrueDiv:
        return pt.and_(possibly_nonzero(node.inputs[0], values), _everywhere(node.inputs[1]))
    return _everywhere(var)


def _everywhere(var: Variable) -> Variable:
    lengths = [1 if one else var.shape[axis] for axis, one in enumerate(var.broadcastable)]
    return pt.ones(lengths, "bool")
