"""The one call of `pymc.find_MAP`, on a problem that has been scaled and whitened for it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import better_optimize  # noqa: F401  find_MAP would otherwise import it in the first fit
import numpy as np
import pymc as pm
import pytensor.link.c.exceptions  # noqa: F401  as would PyTensor, with all of setuptools

from pointfit.model.evaluation.operations import INTERPRETED
from pointfit.model.stand_in import standing_in
from pointfit.numerics.quadratic import DenseQuadraticModel, QuadraticModel, quadratic_model_at
from pointfit.numerics.types import Array, Derivatives, Surface

_LARGEST_TRUST_REGION = 150  # coordinates, up to which SciPy's exact trust region is the faster
# Its gradient is whitened, so these tolerances are in standard errors. Newton's method finishes.
_QUASI_NEWTON = {"method": "L-BFGS-B", "maxiter": 15, "gtol": 0.1}
_TRUST_REGION = {"method": "trust-exact", "maxiter": 25, "gtol": 0.01, "max_trust_radius": 1e8}


class _Whitened:
    """The surface around a start, in coordinates where its curvature there is about one."""

    def __init__(self, surface: Surface, start: Array, here: QuadraticModel) -> None:
        self.surface, self.start, self.level = surface, start, here.at.value
        self.is_dense = isinstance(here, DenseQuadraticModel)
        self.second_order = (
            self.is_dense and len(start) <= _LARGEST_TRUST_REGION and not surface.costly
        )
        self.basis = (
            here.root if isinstance(here, DenseQuadraticModel) and here.well_conditioned else None
        )
        self.scale = here.scale
        self.best, self.best_value = start, here.at.value
        self.error: BaseException | None = None
        self._last = np.zeros(len(start)), here.at

    def _whiten(self, slopes: Array) -> Array:
        return slopes / self.scale if self.basis is None else slopes @ self.basis

    def _at(self, w: Array) -> Derivatives | None:
        if not np.array_equal(w, self._last[0]):
            z = self.start + (w / self.scale if self.basis is None else self.basis @ w)
            at = Derivatives(-np.inf)
            # A leap on a log scale lands on a plateau, from which nothing comes back.
            if np.all(np.abs(z - self.best) <= self.surface.stride):
                try:
                    at = self.surface(z, 2 if self.second_order else 1)
                except BaseException as error:  # find_MAP would swallow it
                    self.error = error
                    raise
            if not all(np.isfinite(part).all() for part in at if part is not None):
                at = Derivatives(-np.inf)
            if at.value > self.best_value:
                self.best, self.best_value = z, at.value
            self._last = w.copy(), at
        return self._last[1] if np.isfinite(self._last[1].value) else None

    def value_and_gradient(self, w: Array) -> tuple[float, Array]:
        at = self._at(w)
        if at is None:
            return -(abs(self.level) + abs(self.best_value) + 1e3), np.zeros(len(w))
        return at.value - self.level, self._whiten(at.gradient)

    def loss_hessian(self, w: Array) -> Array:
        at = self._at(w)
        return np.eye(len(w)) if at is None else -self._whiten(self._whiten(at.hessian).T)


@contextmanager
def _interruptible(whitened: _Whitened) -> Iterator[None]:
    """find_MAP answers Ctrl-C by returning its current point, so note that it happened."""
    previous = signal.getsignal(signal.SIGINT)
    ours = (
        threading.current_thread() is threading.main_thread()
        and previous is signal.default_int_handler
    )

    def interrupted(*_: object) -> None:
        whitened.error = KeyboardInterrupt()
        raise whitened.error

    if ours:
        signal.signal(signal.SIGINT, interrupted)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, previous)
        if whitened.error is not None:
            raise whitened.error


def climb(surface: Surface, start: Array) -> Array:
    """The highest point that find_MAP reaches from `start`. Its verdict is not used."""
    here = quadratic_model_at(surface, start)
    if here is None or not len(start):
        return start
    whitened = _Whitened(surface, start, here)
    options: dict[str, object] = dict(_QUASI_NEWTON)
    if whitened.second_order:
        radius = float(np.clip(np.sqrt(here.decrement), 1.0, 1e6)) if here.well_conditioned else 1.0
        options = _TRUST_REGION | {"hess": whitened.loss_hessian, "initial_trust_radius": radius}
    with standing_in(whitened.value_and_gradient, len(start)) as model, _interruptible(whitened):
        pm.find_MAP(
            model=model,
            use_grad=True,
            use_hess=False,
            use_hessp=False,
            jitter=False,
            return_inferencedata=False,
            progressbar=False,
            random_seed=0,
            compile_kwargs={"mode": INTERPRETED},
            **options,
        )
    return whitened.best
