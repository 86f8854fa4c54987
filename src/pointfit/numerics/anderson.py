"""Anderson acceleration of a fixed-point iteration."""

from collections import deque

import numpy as np

from pointfit.numerics.types import Array

_MEMORY = 5  # steps
_SETBACK = 4.0  # growth of the squared residual that discredits the memory
_LEAST_DAMPING = 1 / 16


class Anderson:
    """Proposes each step from the mixture of recent ones whose residual is the least."""

    def __init__(self, damping: float = 1.0) -> None:
        self.damping = damping
        self._steps: deque[Array] = deque(maxlen=_MEMORY)
        self._changes: deque[Array] = deque(maxlen=_MEMORY)
        self._last: tuple[Array, Array] | None = None

    def step(self, residual: Array) -> Array:
        """`residual` is the plain iteration's step, from where the last proposal led."""
        if self._last is not None:
            taken, before = self._last
            if residual @ residual > _SETBACK * (before @ before):
                self.damping = max(self.damping / 2, _LEAST_DAMPING)
                self._steps.clear()
                self._changes.clear()
            else:
                self._steps.append(taken)
                self._changes.append(residual - before)
        step = self.damping * residual
        if self._steps:
            changes = np.array(self._changes)
            gram = changes @ changes.T
            scale = np.sqrt(gram.diagonal()) + 1e-300
            gram = gram / scale / scale[:, None]
            shares = np.linalg.lstsq(gram, changes @ residual / scale, 1e-10)[0] / scale
            for share, taken, change in zip(shares, self._steps, changes, strict=True):
                step -= share * (taken + self.damping * change)
        self._last = step, residual
        return step
