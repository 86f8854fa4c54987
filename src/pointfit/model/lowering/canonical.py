"""Rewrites the other ways to spell a Gaussian density as the one that the Gaussian route knows.

That one is the squared length of solve(L, r) and the sum of log diag(L), for L = cholesky(K).
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import AllocDiag, Eye
from pytensor.tensor.linalg.decomposition.eigen import Eigvalsh
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot, Sum
from scipy.linalg import lapack

import pointfit.tolerances as tol
from pointfit.model.determinants import LogDeterminant
from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.lowering.matrices import SMALL_MATRIX, lower_factor, node_of, unshuffled
from pointfit.model.ops import kind_of, op_of
from pointfit.model.rewrites import remade
from pointfit.numerics.types import Array

_LARGEST_SPECTRUM = 500  # rows of a matrix whose eigenvalues cost less than its factorisations


class Part(NamedTuple):
    """The product of `scales` with r' K^-1 r; or, with no `vector` r, log det K."""

    matrix: Variable
    vector: Variable | None = None
    scales: Sequence[Variable] = ()


def _solved(var: Variable) -> tuple[Variable, Variable] | None:
    """K and r, if `var` is K^-1 r."""
    if node := node_of(var, Solve):
        return node.inputs[0], node.inputs[1]
    node = node_of(var, CholeskySolve)
    if node and (factor := lower_factor(node.inputs[0])) is not None:
        is_lower = op_of(node.out).lower
        return (factor.owner.inputs[0], node.inputs[1]) if is_lower else None
    operands = list(map(unshuffled, node.inputs)) if (node := node_of(var, Dot)) else []
    for matrix, vector in zip(operands, operands[::-1], strict=True):
        if inverse := node_of(matrix, MatrixInverse):
            return inverse.inputs[0], vector
    return None


def _unscaled(var: Variable) -> tuple[Variable, list[Variable]]:
    var = through(var)
    if node := node_of(var, ps.Neg):
        inner, scales = _unscaled(node.inputs[0])
        return inner, [*scales, pt.constant(-1.0)]
    factors = node.inputs if (node := node_of(var, ps.Mul)) else []
    if len(vectors := [v for v in factors if not all(v.broadcastable)]) != 1:
        return var, []
    inner, scales = _unscaled(vectors[0])
    return inner, [*scales, *(v.squeeze() for v in factors if v is not vectors[0])]


def _form(var: Variable) -> Part | None:
    node = node_of(var, Dot)
    if node is None or not all(var.broadcastable):
        return None
    (first, a), (second, b) = (_unscaled(unshuffled(v)) for v in node.inputs)
    if first is second and first.ndim == 1 and (solve := node_of(first, SolveTriangular)):
        op, factor = op_of(solve.out), lower_factor(solve.inputs[0])
        if op.lower and not op.unit_diagonal and factor is not None:
            return Part(factor.owner.inputs[0], solve.inputs[1], a + b)
    for solved, vector in ((first, second), (second, first)):
        if vector.ndim == 1 and (pair := _solved(solved)):
            other, c = _unscaled(pair[1])
            if equal_computations([other], [vector]):
                return Part(through(pair[0]), vector, a + b + c)
    return None


def is_covariance(matrix: Array) -> bool:
    if not np.abs(matrix - matrix.T).max() <= tol.SYMMETRIC * np.abs(matrix).max():
        return False
    return not lapack.dpotrf(matrix)[1]


def has_other_algebra(var: Variable) -> bool:
    """A quick test, which rules out `spellings` for most graphs."""
    return any("linalg" in kind_of(own).__module__ for own in ancestors([var]))


def _without_diagonal_products(var: Variable) -> Variable:
    if (node := node_of(var, Dot)) is None:
        return var
    for k, operand in enumerate(node.inputs):
        if operand.owner and type(operand.owner.op) is AllocDiag and not operand.owner.op.offset:
            scales, other = operand.owner.inputs[0], _without_diagonal_products(node.inputs[1 - k])
            return other * (scales[None] if k else scales[:, None])
    return var


def _spectral(var: Variable, values: Evaluator) -> Variable | None:
    """I - a M, if `var` is the sum of log(1 - a e) over the eigenvalues e of a large, fixed M."""
    node = node_of(var, Sum) if not var.ndim else None
    for kind in (ps.Log, ps.Sub):
        node = node and node_of(node.inputs[0], kind)
    if not node or not (product := node_of(node.inputs[1], ps.Mul)) or len(product.inputs) != 2:
        return None
    one, (scale, spectrum) = node.inputs[0], sorted(product.inputs, key=values.varies)[::-1]
    eigen = node_of(unshuffled(spectrum), Eigvalsh)
    if not eigen or values.varies(spectrum) or not all(scale.broadcastable + one.broadcastable):
        return None
    matrix, *metric = eigen.inputs
    is_plain = all(node_of(own, Eye) for own in metric) and matrix.ndim == 2
    if not is_plain or values.shape(matrix)[0] <= _LARGEST_SPECTRUM:
        return None
    identity = pt.eye(matrix.shape[0], dtype="int8")
    return one.squeeze() * identity - scale.squeeze() * _without_diagonal_products(matrix)


def spellings(
    var: Variable, values: Evaluator, is_usable: Callable[[Variable], bool]
) -> dict[Variable, Part]:
    """Each part that is spelt otherwise, if its matrix `is_usable` as a covariance."""
    graph = [own for own in ancestors([var]) if own.owner and values.varies(own)]
    found = {}
    for own in graph:
        form = _form(own)
        is_large = form and form.matrix.ndim == 2 and values.shape(form.matrix)[0] > SMALL_MATRIX
        if form and is_large and is_usable(form.matrix):
            found[own] = form
    covariances = {form.matrix for form in found.values()}
    for own in graph:
        if (node := node_of(own, LogDeterminant)) and through(node.inputs[0]) in covariances:
            found[own] = Part(through(node.inputs[0]))
        elif (matrix := _spectral(own, values)) is not None:
            found[own] = Part(matrix)
    return found


def respelt(var: Variable, parts: dict[Variable, Part]) -> Variable:
    known: list[Variable] = [
        own for own in ancestors([var]) if own.owner and lower_factor(own) is own
    ]
    factors = {through(own.owner.inputs[0]): own for own in known}

    def swap(old: Variable, new: Variable) -> Variable:
        if old not in parts:
            return new
        matrix, vector, scales = parts[old]
        factor = factors.setdefault(through(matrix), pt.linalg.cholesky(matrix))
        if vector is None:
            return 2 * pt.log(pt.diagonal(factor)).sum(-1)
        length = pt.square(pt.linalg.solve_triangular(factor, vector, lower=True)).sum(-1)
        return reduce(mul, scales, length)[(None,) * old.ndim]

    return remade([var], swap)[0]
