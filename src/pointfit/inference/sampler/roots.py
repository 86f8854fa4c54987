"""Roots of the effects' conditional covariance, for a batch of points at once.

Each kind turns the negative Hessians into an array with one entry for each point, which callers
may index and assign. A Hessian that is not positive definite gets a stand-in that is: any root
gives exact draws, and a poor one only slows the chain.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pointfit.numerics.cholesky import Pattern
from pointfit.numerics.types import Array
from pointfit.objective.effects import Inner
from pointfit.objective.modes import damped_factor

_FLOOR = 1e-10  # of an eigenvalue, as a share of the largest


class Roots(Protocol):
    def of(self, inners: Sequence[Inner]) -> tuple[Array, Array]:
        """The roots, and the log determinant of each."""

    def draw(self, roots: Array, noise: Array) -> Array: ...

    def solve(self, roots: Array, right: Array) -> Array: ...


class Diagonal:
    def of(self, inners: Sequence[Inner]) -> tuple[Array, Array]:
        roots = 1 / np.sqrt(np.abs([at.negative_hessian for at in inners]))
        return roots, np.log(roots).sum(1)

    def draw(self, roots: Array, noise: Array) -> Array:
        return roots * noise

    def solve(self, roots: Array, right: Array) -> Array:
        return roots * roots * right


class Blocks:
    """A small dense block for each group, padded to one size."""

    def __init__(self, pattern: Pattern, group: Array, slot: Array) -> None:
        self._effects, self._shape = (slice(None), group, slot), (group.max() + 1, slot.max() + 1)
        self._entries = group[pattern.rows], slot[pattern.rows], slot[pattern.cols]

    def of(self, inners: Sequence[Inner]) -> tuple[Array, Array]:
        (count, width), (group, i, j) = self._shape, self._entries
        blocks = np.tile(np.eye(width), (len(inners), count, 1, 1))
        blocks[:, group, i, j] = blocks[:, group, j, i] = [at.negative_hessian for at in inners]
        lower = _cholesky(blocks)
        return np.linalg.inv(lower).mT, -np.log(np.diagonal(lower, 0, 2, 3)).sum((1, 2))

    def _times(self, matrices: Array, vectors: Array) -> Array:
        padded = np.zeros((len(vectors), *self._shape))
        padded[self._effects] = vectors
        return np.matvec(matrices, padded)[self._effects]

    def draw(self, roots: Array, noise: Array) -> Array:
        return self._times(roots, noise)

    def solve(self, roots: Array, right: Array) -> Array:
        return self._times(roots, self._times(roots.mT, right))


def _cholesky(blocks: Array) -> Array:
    """By point, so that one point's stand-in does not change another's root."""
    try:
        return np.linalg.cholesky(blocks)
    except np.linalg.LinAlgError:
        if len(blocks) > 1:
            return np.concatenate([_cholesky(half) for half in np.array_split(blocks, 2)])
        values, vectors = np.linalg.eigh(blocks)
        values = np.abs(values) + _FLOOR * np.abs(values).max(-1, keepdims=True) + _FLOOR**10
        return np.linalg.cholesky((vectors * values[..., None, :]) @ vectors.mT)


class Factors:
    """A sparse or dense factor for each point."""

    def of(self, inners: Sequence[Inner]) -> tuple[Array, Array]:
        factors = [at.pattern.factor(at.negative_hessian) or damped_factor(at) for at in inners]
        return np.array(factors, object), np.array([-own.logdet / 2 for own in factors])

    def draw(self, roots: Array, noise: Array) -> Array:
        return np.array([f.draw(own[:, None])[:, 0] for f, own in zip(roots, noise, strict=True)])

    def solve(self, roots: Array, right: Array) -> Array:
        return np.array([factor.solve(own) for factor, own in zip(roots, right, strict=True)])
