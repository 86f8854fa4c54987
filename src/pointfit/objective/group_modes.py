"""Newton's method for the effects of many small groups at once, each with its own step length."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from pointfit.numerics.types import Array
from pointfit.objective.node_blocks import Block

_MOST_STEPS = 200
_CONVERGED = 1e-16  # decrement of one group
_NEARLY = 1e-10  # decrement below which a step that gains no digits has met the rounding error
_ROUNDING = 1e-11  # share of a group's log density that a step may lose
_REACH = 30.0  # of a step, in the group's standard deviations; it grows while steps succeed


class Local(NamedTuple):
    """Each group's log density, with its gradient and minus its Hessian in the effects."""

    value: Array
    gradient: Array
    curvature: Array


def local_density(block: Block, y: Array, u: Array, is_used: Array) -> Local:
    size = u.shape[1]
    value, gradient = np.zeros(len(u)), np.zeros((size, len(u)))
    curvature = np.eye(size)[..., None] * ~is_used.T
    for own in block.terms:
        pairs = own.kernel.nonzero(combinations_with_replacement(own.loadings, 2))
        table = own.checked_table(((), *((k,) for k in own.loadings), *pairs), y, u)
        value += own.add_up(table[()])
        for k, loading in own.loadings.items():
            gradient += own.add_up(loading * table[k,])
        for a, b in pairs:
            part = own.add_up(own.loadings[a][:, None] * (own.loadings[b] * table[a, b]))
            curvature -= part if a == b else part + part.swapaxes(0, 1)
    is_finite = np.isfinite(value + gradient.sum(0) + curvature.sum((0, 1)))
    return Local(np.where(is_finite, value, -np.inf), gradient.T, curvature.transpose(2, 0, 1))


def _inverse(curvature: Array) -> tuple[Array, bool]:
    """With eigenvalues counted by their size, so that steps climb; and whether all are positive."""
    if curvature.shape[1] == 1:
        return 1 / np.maximum(np.abs(curvature), 1e-300), bool((curvature > 0).all())
    scale = np.sqrt(np.maximum(np.abs(np.diagonal(curvature, axis1=1, axis2=2)), 1e-300))
    values, vectors = np.linalg.eigh(curvature / scale[:, None] / scale[..., None])
    vectors /= scale[..., None]
    inverse = vectors / np.maximum(np.abs(values), 1e-14)[:, None] @ vectors.mT
    return inverse, bool((values > 0).all())


def group_modes(
    block: Block, y: Array, u: Array, strides: Array, is_used: Array
) -> tuple[Array, Array] | None:
    """The modes from `u`, and the inverse curvature there; None unless each is a regular one.

    `is_used` marks the slots that hold an effect. The others get a variance of 1.
    """
    at = local_density(block, y, u, is_used)
    if not np.isfinite(at.value.sum()):
        return None
    reach, previous = np.full(len(u), _REACH), np.full(len(u), np.inf)
    is_done = np.zeros(len(u), bool)
    for _ in range(_MOST_STEPS):
        inverse, is_regular = _inverse(at.curvature)
        step = np.einsum("gij,gj->gi", inverse, at.gradient)
        decrement = np.einsum("gi,gi->g", step, at.gradient)
        is_done |= (decrement < _CONVERGED) | ((previous / 100 < decrement) & (decrement < _NEARLY))
        if is_done.all():
            return (u + step, inverse) if is_regular else None
        length = np.minimum(np.sqrt(decrement), reach)
        step *= np.divide(length, np.sqrt(decrement), where=length > 0, out=length * 0)[:, None]
        step = np.clip(step, -strides, strides)
        there = local_density(block, y, u + step, is_used)
        rose = there.value > at.value - _ROUNDING * (1 + np.abs(at.value))
        reach = np.where(rose, np.maximum(reach, 4 * length), length / 4)
        u, previous = np.where(rose[:, None], u + step, u), decrement
        at = Local(*(np.where(rose, new.T, old.T).T for new, old in zip(there, at, strict=True)))
    return None
