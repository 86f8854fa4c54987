"""NUTS on the model's posterior, started at the fit and whitened by its covariance."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pointfit.errors import ModelError
from pointfit.inference.sampler.diagnostics import Run
from pointfit.inference.sampler.target import Target, whitening
from pointfit.model.building import SharedContext
from pointfit.model.evaluation.operations import INTERPRETED
from pointfit.model.stand_in import Density, standing_in
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.progress import quietly

_TUNE = 400  # draws; fewer than usual, since the fit has done most of the adaptation
_OURS = ("model", "nuts_sampler", "initvals", "step", "var_names", "return_inferencedata")
_NUTPIE_KNOWS = {"tune", "target_accept", "cores"}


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


def nuts(
    target: Target,
    starts: Array,
    root: Array | None,
    draws: int,
    rng: np.random.Generator,
    progressbar: bool,
    options: dict[str, Any],
) -> Run:
    """A chain from near each row of `starts`, which are whole vectors.

    `root` whitens the target's free coordinates, if it is known; with effects, the fit does.
    """
    own, x = target.surface, target.mode.x
    free = np.union1d(own.free, target.latent)
    joint = target.problem.unintegrated
    restricted = RestrictedObjective(joint, x, free, own.strides, own.constraints, own.pivots)
    scale = whitening(target.mode, free) if root is None or len(target.latent) else root

    def place(w: Array) -> Array:
        return x[free] + (w @ scale.T if scale.ndim == 2 else w * scale)

    def density(w: Array) -> tuple[float, Array]:
        value, gradient, _ = restricted(place(w), 1)
        if not np.isfinite(value):
            return -np.inf, np.zeros(len(w))
        return float(value), gradient @ scale if scale.ndim == 2 else gradient * scale

    gaps = (starts - x)[:, free]
    first = np.linalg.solve(scale, gaps.T).T if scale.ndim == 2 else gaps / scale
    options = {"tune": _TUNE} | options | {"draws": draws, "chains": len(starts), "cores": 1}
    is_nutpie = options.keys() <= {*_NUTPIE_KNOWS, "draws", "chains"}
    if is_nutpie:
        trace = _by_nutpie(density, first, rng, progressbar, options)
    else:
        trace = _by_pymc(density, first, rng, progressbar, options)
    z = place(trace.posterior["w"].values)
    points = np.array([[restricted.point(draw) for draw in chain] for chain in z])
    stats = {str(n): a.values for n, a in trace["sample_stats"].data_vars.items() if a.ndim == 2}
    method = f"NUTS ({'nutpie' if is_nutpie else 'PyMC'})"
    return Run(method, points, stats, {"divergences": float(stats["diverging"].sum())})


def _jittered(density: Density, start: Array, rng: np.random.Generator) -> Array:
    """Up to a standard error away, or as near as it must be to be possible."""
    step = rng.uniform(-1, 1, len(start))
    while step.any() and not np.isfinite(density(start + step)[0]):
        step /= 4
    return start + step


def _by_nutpie(
    density: Density,
    starts: Array,
    rng: np.random.Generator,
    progressbar: bool,
    options: dict[str, Any],
) -> xr.DataTree:
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    def in_its_thread(w: Array) -> tuple[float, Array]:
        with quietly():
            return density(w)

    size, points = starts.shape[1], cycle([_jittered(density, own, rng) for own in starts])
    model = from_pyfunc(
        size,
        lambda: in_its_thread,
        lambda *seeds: lambda w: {"w": np.array(w)},
        [np.dtype(float)],
        [(size,)],
        ["w"],
        make_initial_point_fn=lambda seed: next(points),
    )
    seed = int(rng.integers(2**31))
    return nutpie.sample(
        model, seed=seed, progress_bar=bool(progressbar), save_warmup=False, **options
    )


def _by_pymc(
    density: Density,
    starts: Array,
    rng: np.random.Generator,
    progressbar: bool,
    options: dict[str, Any],
) -> xr.DataTree:
    if options.get("backend") is None:  # all that is compiled is one call of `density`
        options["compile_kwargs"] = {"mode": INTERPRETED} | (options.get("compile_kwargs") or {})
    options |= {"nuts_sampler": "pymc", "compute_convergence_checks": False}
    options |= {"initvals": [{"w": own} for own in starts], "progressbar": progressbar}
    with standing_in(density, starts.shape[1]) as model, _hushed:
        return pm.sample(model=model, random_seed=rng, **options)
