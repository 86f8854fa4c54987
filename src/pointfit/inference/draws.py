"""Draws from a fit's approximation on the natural scale, and their densities."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pointfit.diagnose.datasets import LARGE, Readings
from pointfit.diagnose.information import covariance_root
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference.sampler.batches import values_at
from pointfit.model.inputs.labels import Axes, as_dataset
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem

_MOST_VALUES = 250_000_000
SAMPLE_DIMS = ("chain", "draw")


def has_room(count: int, size: int) -> bool:
    return count * size <= _MOST_VALUES


def require_room(count: int, size: int) -> None:
    if not has_room(count, size):
        raise ModelError(
            f"{count:,} draws of {size:,} values would need {count * size / 1.25e8:.0f} GB. "
            f"Ask for at most {_MOST_VALUES // size:,} draws."
        )


def usual_names(problem: Problem) -> list[str]:
    """The free variables, and the Deterministics that are not large."""
    axes = problem.parameters.axes
    return [
        name
        for name in problem.reported
        if name in problem.graph.unknowns or axes[name].size <= LARGE
    ]


def natural_draws(problem: Problem, points: Array, names: Sequence[str]) -> dict[str, Array]:
    """Flat values for points of shape (chain, draw, coordinate)."""
    flat = points.reshape(-1, points.shape[-1])
    require_room(len(flat), sum(problem.parameters.axes[name].size for name in names))
    return {
        name: problem.quantity(name).rows_of_many(flat).reshape(*points.shape[:2], -1)
        for name in names
    }


def approximate_posterior(solution: Solution, points: Array, names: Sequence[str]) -> xr.Dataset:
    """A value at a limit stays at it, and one that the data do not determine is NaN."""
    values, readings = natural_draws(solution.problem, points[None], names), Readings(solution)
    for name, draws in values.items():
        if not solution.is_regular or name in solution.problem.request.fixed:
            reading = readings[name]
            still = np.isnan(reading.se) | (reading.se == 0)
            constant = np.where(reading.unidentified, np.nan, reading.estimate)
            resting = (np.ptp(draws, axis=1) == 0) | np.isinf(constant) | (constant == 0)
            values[name] = np.where(still & resting | reading.unidentified, constant, draws)
    return with_sample_coords(as_dataset(solution.problem.parameters.axes, values, SAMPLE_DIMS))


def with_sample_coords(draws: xr.Dataset) -> xr.Dataset:
    return draws.assign_coords({dim: np.arange(draws.sizes[dim]) for dim in SAMPLE_DIMS})


def pointwise_loglik(problem: Problem, points: Array) -> xr.Dataset:
    """For each draw, each observation's log density, given any effects."""
    problem.require_in_memory("The pointwise log-likelihood")
    summed = problem.parameters.axes.keys() - set(problem.reported)
    if problem.request.weights is not None or summed:
        raise ModelError(
            "Pointwise log-likelihoods are not available with weights or summed-out unknowns. "
            'pf.compare(fits, loo="posterior") allows for both.'
        )
    graph, values, axes = problem.graph, {}, {}
    shapes = problem.binding.evaluator(problem.parameters.values(points[0]))
    for name in problem.assembly.first_unit:
        shape = shapes.shape(graph.densities[name])
        axes[name] = Axes.of(
            name, shape, graph.dims.get(name, ())[: len(shape)], problem.binding.coords
        )
        require_room(len(points), axes[name].size)
        values[name] = problem.term(graph.densities[name]).rows_of_many(points)[None]
    return with_sample_coords(as_dataset(axes, values, SAMPLE_DIMS))


def posterior_problem(solution: Solution, keep_dropped: bool = True) -> Problem:
    """The model's own posterior over the unconstrained vector, which is what a sampler sees."""
    request = solution.problem.request
    return solution.problem.with_request(
        jacobian=True,
        flat=not keep_dropped and request.flat,
        jeffreys=not keep_dropped and request.jeffreys,
    )


def importance_sample(
    solution: Solution, target: Problem, count: int, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Normal draws of what was maximised, and their log densities under `target` and the normal."""
    basis = covariance_root(solution)
    noise = rng.standard_normal((count, basis.shape[1]))
    points = solution.on_constraints(solution.x + noise @ basis.T)
    return points, values_at(target.objective, points), -np.square(noise).sum(1) / 2
