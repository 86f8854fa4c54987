"""Certifies a regular maximum in few evaluations, where each is a pass over data on disk."""

from typing import NamedTuple

import numpy as np

from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.verdict import Failure, Maximum, certify
from pointfit.numerics.curvature import Curvature, curvature_at
from pointfit.numerics.newton import TOLERANCE, ascend, is_quadratic
from pointfit.numerics.types import Array, Matrix
from pointfit.objective.face import Face

_MOST_PASSES = 8
_AGREEMENT = 1e-3  # between foretold derivatives and the exact ones
_LAST_ERROR = 3e-7  # relative, of the Hessian that no pass confirms


class _Step(NamedTuple):
    """From the exact curvature at `z` to the curvature at the `top` of the expansion there."""

    z: Array
    here: Curvature
    top: Curvature


def _disagreement(here: Curvature, hessian: Matrix) -> float:
    """The largest relative error of `hessian` in any direction, by power iteration."""
    exact, size = here.at.hessian, 1.0
    error, direction = hessian - exact, np.random.default_rng(0).standard_normal(exact.shape[0])
    direction = here.whiten(direction)
    for _ in range(12):
        direction = here.solve(error @ direction) / size
        if not (size := np.sqrt(abs(direction @ (exact @ direction)))) > 0:
            break
    return float(size)


def _is_final(face: Face, last: _Step, step: _Step) -> bool:
    """Whether the last step landed as foretold, and this one is too short to go wrong."""
    here, sample = step.here, face.objective.rehearsal()
    if sample is None or not (
        here.decrement < min(_AGREEMENT**2 * last.here.decrement + TOLERANCE, 1)
        and _disagreement(here, last.top.at.hessian) < _AGREEMENT
    ):
        return False
    # The sample misjudges a change of curvature about as much as it does the curvature itself.
    rough = curvature_at(face.on(sample), step.z)
    if rough is None or not rough.plain:
        return False
    change = _disagreement(here, step.top.at.hessian)
    return change * _disagreement(rough, here.at.hessian) < _LAST_ERROR


def certify_frugally(face: Face, z: Array, anchor: Array) -> Maximum | Failure:
    """`certify`, by steps that each go to the top of an expansion and not of a parabola.

    If one expansion foretold the exact gradient and Hessian at its top, then the next, which has
    a thousandth as far to go, needs no pass to confirm it. A limit or a ridge never gets there:
    its curvature changes by a large share at every step.
    """
    last: _Step | None = None
    for _ in range(_MOST_PASSES):
        x = face.lift(z)
        if x is None or not len(z) or has_kinks(face, x):
            break
        expansion = face.objective.expansion(x)
        here = None if expansion is None else curvature_at(face, z)
        if last is not None and (here is None or here.at.value < last.here.at.value - 1e-6):
            return certify(face, last.z, anchor)
        if expansion is None or here is None or not here.plain:
            break
        if last is None and here.decrement < TOLERANCE:
            break
        summit = ascend(model := face.on(expansion), z, iterations=20)
        top = summit.curvature
        if not (summit.converged and top is not None and top.plain and is_quadratic(model, summit)):
            break
        step = _Step(z, here, top)
        if last is not None and _is_final(face, last, step):
            if face.objective.audit(x := face.point(summit.z)):
                break
            expansion.adopt(x)
            return Maximum(x, summit.value, face, summit)
        last, z = step, summit.z
    return certify(face, z, anchor)
