"""NUTS on the model's posterior, started at the fit and whitened by its covariance."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import batched
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pointfit.algebra.native.tape import MachineCode
from pointfit.errors import ModelError
from pointfit.inference.sampler.diagnostics import Run
from pointfit.inference.sampler.gradients import Whitening, whitened_density
from pointfit.inference.sampler.target import Target, root_or_scales
from pointfit.model.building import SharedContext
from pointfit.model.evaluation.operations import INTERPRETED
from pointfit.model.stand_in import Density, standing_in
from pointfit.numerics.types import Array
from pointfit.objective.joint import Joint
from pointfit.objective.restricted import RestrictedObjective, on_evaluation
from pointfit.terms.threads import one_blas_thread, usable_cores

_TUNE = 400  # draws; fewer than usual, since the fit has done most of the adaptation
_WORTH_THREADS = 20_000  # rows, over which NumPy releases the interpreter's lock for long enough
_POLL = 0.2  # seconds between updates of the progress bar
_OURS = ("model", "nuts_sampler", "initvals", "step", "var_names", "return_inferencedata")
NUTPIE_KNOWS = {"tune", "target_accept", "cores"}


@contextmanager
def _without_log() -> Iterator[None]:
    """PyMC's log would speak of the stand-in variable; the result reports the same problems."""
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


_hushed = SharedContext(_without_log)


def check_options(options: dict[str, Any]) -> None:
    if taken := [name for name in _OURS if name in options]:
        raise ModelError(
            f"`{taken[0]}` cannot be set here. Run pm.sample and pass its result as `idata`."
        )


class Nuts:
    """`root` whitens the target's free coordinates, if it is known; with effects, the fit does."""

    def __init__(self, target: Target, root: Array | None, progressbar: bool) -> None:
        own, x, joint = target.surface, target.mode.x, target.problem.unintegrated
        free = np.union1d(own.free, target.latent)
        self._joint = RestrictedObjective(joint, x, free, own.strides, own.constraints, own.pivots)
        if root is None or len(target.latent):
            root = root_or_scales(target.mode, free)
        self._whitening, self._progressbar = Whitening.of(root), bool(progressbar)
        self._density = whitened_density(self._joint, self._whitening)
        self._is_parallel = isinstance(self._density, MachineCode) or (
            isinstance(joint, Joint)
            and joint.count > _WORTH_THREADS
            and all(part.term.is_stateless for part in joint.parts)
        )
        self._has_edges = bool(target.problem.graph.potential_sources or joint.breakpoints(x))

    def run(
        self, starts: Array, draws: int, rng: np.random.Generator, options: dict[str, Any]
    ) -> Run:
        """A chain from near each row of `starts`, which are whole vectors."""
        joint = self._joint
        first = self._whitening.whitened((starts - joint.origin)[:, joint.free])
        is_nutpie = options.keys() <= NUTPIE_KNOWS
        options = {"tune": _TUNE} | options | {"draws": draws, "cores": 1}
        traces = (self._by_nutpie if is_nutpie else self._by_pymc)(first, rng, options)
        w = np.concatenate([own.posterior["w"].values for own in traces])
        stats = {
            str(name): np.concatenate([own["sample_stats"][str(name)].values for own in traces])
            for name, array in traces[0]["sample_stats"].data_vars.items()
            if array.ndim == 2 and array.dtype != object
        }
        z = joint.origin[joint.free] + self._whitening.coloured(w)
        points = np.array([[joint.point(draw) for draw in chain] for chain in z])
        if self._has_edges:  # a trajectory that ends at the edge of the support biases nothing
            error = stats["divergence_energy_error" if is_nutpie else "max_energy_error"]
            stats["diverging"] = stats["diverging"] & np.isfinite(error)
        method = f"NUTS ({'nutpie' if is_nutpie else 'PyMC'})"
        return Run(method, points, stats, {"divergences": float(stats["diverging"].sum())})

    def _by_nutpie(
        self, starts: Array, rng: np.random.Generator, options: dict[str, Any]
    ) -> list[xr.DataTree]:
        """Each chain has its own sampler, since nutpie's threads would race for the starts."""
        import nutpie

        options |= {"chains": 1, "save_warmup": False, "progress_bar": False, "blocking": False}
        seeds, traces = rng.integers(2**31, size=len(starts)).tolist(), list[xr.DataTree]()
        models = [_nutpie_model(self._density, _jittered(self._density, s, rng)) for s in starts]
        width = usable_cores() if self._is_parallel else 1
        with one_blas_thread() if width > 1 else nullcontext():
            for wave in batched(zip(models, seeds, strict=True), width, strict=False):
                running = [nutpie.sample(model, seed=seed, **options) for model, seed in wave]
                try:
                    traces += map(_finished, running)
                except BaseException:
                    for own in running:
                        with suppress(Exception):  # one that has finished cannot be cancelled
                            own.cancel()
                    raise
        return traces

    def _by_pymc(
        self, starts: Array, rng: np.random.Generator, options: dict[str, Any]
    ) -> list[xr.DataTree]:
        if options.get("backend") is None:  # all that is compiled is one call of the density
            given = options.get("compile_kwargs") or {}
            options["compile_kwargs"] = {"mode": INTERPRETED} | given
        options |= {"nuts_sampler": "pymc", "compute_convergence_checks": False}
        options |= {"initvals": [{"w": own} for own in starts], "progressbar": self._progressbar}
        with standing_in(self._density, starts.shape[1]) as model, _hushed:
            return [pm.sample(model=model, random_seed=rng, chains=len(starts), **options)]


def _jittered(density: Density, start: Array, rng: np.random.Generator) -> Array:
    """Up to a standard error away, or as near as it must be to be possible."""
    step = rng.uniform(-1, 1, len(start))
    while step.any() and not np.isfinite(density(start + step)[0]):
        step /= 4
    return start + step


def _finished(running: Any) -> xr.DataTree:
    while True:
        with suppress(TimeoutError):
            return running.wait(timeout=_POLL)
        on_evaluation.get()()


def _nutpie_model(density: Density, start: Array) -> Any:
    """Of one vector `w`. Machine code goes where nutpie keeps its own, and so needs no Python."""
    from nutpie.compile_pymc import CompiledPyMCModel
    from nutpie.compiled_pyfunc import from_pyfunc

    size = len(start)
    if not isinstance(density, MachineCode):
        return from_pyfunc(
            size,
            lambda: density,
            lambda *seeds: lambda w: {"w": np.array(w)},
            [np.dtype(float)],
            [(size,)],
            ["w"],
            make_initial_point_fn=lambda seed: start.copy(),
        )

    def function(name: str) -> Any:
        return SimpleNamespace(address=density.engine.get_function_address(name), owner=density)

    return CompiledPyMCModel(
        compiled_logp_func=function("density"),
        compiled_expand_func=function("copy"),
        initial_point_func=lambda seed: start.copy(),
        user_data=density.workspace(),
        shape_info=(["w"], [slice(0, size)], [(size,)]),
        n_expanded=size,
        _n_dim=size,
        _shapes={"w": (size,)},
        dims={},
        _coords={},
        shared_data={},
        shared_var_keys={},
        logp_func=None,
        expand_func=None,
    )
