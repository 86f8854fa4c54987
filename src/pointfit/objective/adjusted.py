"""An objective plus a small, smooth adjustment that has only a value, as Jeffreys' is."""

from collections.abc import Callable, Iterator

import numpy as np

from pointfit.numerics.differences import from_values, slopes
from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.objective.base import Objective, Traits
from pointfit.objective.wrapper import Wrapper

_PRECISION = 1e-11
_STEP = 0.02  # of the differences, in the base's standard errors


def whitened_steps(hessian: Matrix, strides: Array, length: float) -> Array:
    """Uncorrelated steps of `length` standard errors, or of that share of a stride if less."""
    hessian = dense(hessian)
    floor = np.where(np.isfinite(strides), 1.0, 1e-300)
    scale = np.sqrt(np.maximum(np.abs(hessian.diagonal()), floor))
    values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    steps = vectors / np.sqrt(np.maximum(np.abs(values), 1e-12)) / scale[:, None]
    return length * steps / np.maximum(1, np.abs(steps / strides[:, None]).max(0, initial=0))


class Adjusted(Wrapper):
    """The adjustment is differenced in steps of a small share of the base's standard errors."""

    def __init__(
        self, base: Objective, adjustment: Callable[[Array], float], strides: Array
    ) -> None:
        super().__init__(base)
        self.adjustment, self.strides = adjustment, strides
        self._frames: dict[bytes, Array] = {}

    @property
    def traits(self) -> Traits:
        own = super().traits
        differences = 2 * (own.size - len(self.latent.coordinates) + 1) ** 2
        return own._replace(precision=_PRECISION, work=own.work * differences, costly=True)

    def differences(self, x: Array, steps: Array, order: int) -> Derivatives:
        """The adjustment's derivatives along the columns of `steps`."""
        return from_values(self.adjustment, x, steps, order)

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        found = self.base.evaluate(x, order, free)
        if not (order and len(free) and np.isfinite(found.value)):
            return found._replace(
                value=found.value + (self.adjustment(x) if np.isfinite(found.value) else 0)
            )
        key = free.tobytes()
        if order == 2 or key not in self._frames:
            hessian = (found if order == 2 else self.base.evaluate(x, 2, free)).hessian
            if not np.isfinite(hessian.sum()):
                return Derivatives(-np.inf)
            self._frames[key] = whitened_steps(hessian, self.strides[free], _STEP)
        steps = np.zeros((len(x), len(free)))
        steps[free] = self._frames[key]
        extra, back = self.differences(x, steps, order), np.linalg.inv(steps[free])
        gradient = found.gradient + extra.gradient @ back
        hessian = None if order == 1 else dense(found.hessian) + back.T @ extra.hessian @ back
        if basis is not None:
            gradient, hessian = (
                gradient @ basis,
                None if hessian is None else basis.T @ hessian @ basis,
            )
        return Derivatives(found.value + extra.value, gradient, hessian)

    def adjustment_by_unit(self, x: Array) -> Array | None:
        """The adjustment as a sum over the units, if it is part of their likelihood."""
        return None

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        if self.adjustment_by_unit(x) is None:
            return super().scores(x, basis)
        extra = slopes(self.adjustment_by_unit, x, 0.01 * basis) / 0.01
        blocks = super().scores(x, basis)
        return (scores + extra for scores in blocks)
