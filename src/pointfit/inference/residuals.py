"""Checks of a fit against its data: residuals, simulated responses and influence."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pointfit.diagnose.reml import effect_names
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.draws import require_room
from pointfit.inference.jackknife import changes
from pointfit.inference.quantile_residuals import RANK_DRAWS, quantile_residuals, ranked
from pointfit.model.inputs.labels import Axes, as_dataset
from pointfit.model.simulation.forecast import Forecast
from pointfit.model.simulation.new_table import NewTable
from pointfit.model.simulation.response import Response
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.progress import progress
from pointfit.result import Fit

_KINDS = ("quantile", "response", "pearson")


def _labelled(
    problem: Problem, values: dict[str, Array], leading: tuple[str, ...] = ()
) -> xr.Dataset:
    dims, coords = problem.graph.dims, problem.binding.coords
    responses = problem.binding.responses.items()
    axes = {name: Axes.of(name, y.shape, dims.get(name, ()), coords) for name, y in responses}
    return as_dataset(axes, values, leading)


def _is_summed(problem: Problem) -> bool:
    """Whether any discrete unknowns were summed out."""
    return any(problem.graph.unknowns[name].is_discrete for name in problem.integrated_names)


def _simulated(solution: Solution, name: str, rng: np.random.Generator) -> Iterator[Array]:
    """Blocks of one data set each, with the discrete unknowns drawn anew."""
    return (solution.problem.simulate(solution.x, rng)[name][None] for _ in range(RANK_DRAWS))


def _simulated_moments(solution: Solution, name: str) -> tuple[Array, Array]:
    y = solution.problem.binding.responses[name]
    gaps = (own[0] - y * 1.0 for own in _simulated(solution, name, generator(None)))
    first, second = sum(np.array([gap, gap**2]) for gap in gaps) / np.array(RANK_DRAWS)
    return y + first, second - first**2


def _by_simulation(solution: Solution, name: str, kind: str, rng: np.random.Generator) -> Array:
    """Discrete unknowns that were summed out have no values, so the residuals are simulated."""
    y = solution.problem.binding.responses[name]
    if kind == "quantile":
        return ranked(y, _simulated(solution, name, rng), rng)
    mean, variance = _simulated_moments(solution, name)
    return (y - mean) / (np.sqrt(variance) if kind == "pearson" else 1)


def fitted_mean(solution: Solution, name: str, centred: Collection[str] = ()) -> Array:
    """Of each observation, with any effects at their modes unless they are `centred`."""
    if _is_summed(solution.problem):
        return _simulated_moments(solution, name)[0]
    binding, point = solution.problem.binding, solution.problem.parameters.values(solution.x)
    if not binding.graph.observed[name].present:
        forecast = Forecast(NewTable(binding, None, point), name, frozenset(centred))
        if forecast.mean is not None:
            mean = forecast.binding.evaluator(point).value(forecast.mean)
            if np.shape(mean) == forecast.shape:  # not the probabilities of classes
                return mean
    return Response(binding, name, point).moments[0]


def residuals(fit: Fit, kind: str = "quantile", random_seed: Seed = None) -> xr.Dataset:
    """A residual for each observation, by observed variable.

    Parameters
    ----------
    kind : {"quantile", "response", "pearson"}
        Quantile residuals are independent and standard normal if the model is right. They are
        random for a discrete or censored value, and are given one draw of any integrated effects.
        Each step of a series, or element of a Gaussian vector, is given those before it.
        The others are the observation less its mean, and that over its standard deviation, with
        any effects at their modes.
    """
    solution, rng = methods.RESIDUALS.check(fit), generator(random_seed)
    if kind not in _KINDS:
        raise ModelError(f"`kind` must be one of {', '.join(_KINDS)}, not {kind!r}.")
    problem, x, found = solution.problem, solution.x, {}
    with progress("Residuals", True):
        if _is_summed(problem):
            return _labelled(
                problem, {n: _by_simulation(solution, n, kind, rng) for n in problem.graph.observed}
            )
        if kind == "quantile" and effect_names(problem):
            # Modes follow their rows too closely. A draw from the effects' conditional
            # distribution is as good as their true values.
            x = x + solution.covariance.conditional().draw(rng, 1)[0]
        for name, y in problem.binding.responses.items():
            response = Response(problem.binding, name, problem.parameters.values(x))
            if kind == "quantile":
                found[name] = quantile_residuals(response, lambda g: problem.term(g).rows(x), rng)
                continue
            if response.is_series:
                raise ModelError(f'`{name}` is a series, so its residuals must be "quantile" ones.')
            found[name] = y - fitted_mean(solution, name)
            if kind == "pearson":
                found[name] = found[name] / np.sqrt(response.moments[1])
    return _labelled(problem, found)


def simulate(fit: Fit, draws: int = 1, random_seed: Seed = None) -> xr.Dataset:
    """New responses for the fitted rows, along `draw`, with the parameters at their estimates.

    Integrated effects are drawn anew each time, and a series reads its own simulated lags.
    """
    solution, rng = methods.SIMULATION.check(fit), generator(random_seed)
    if not (isinstance(draws, int | np.integer) and draws >= 1):
        raise ModelError(f"`draws` must be a whole number from 1 up, not {draws!r}.")
    problem, observed = solution.problem, solution.problem.binding.responses
    require_room(draws, sum(y.size for y in observed.values()))
    found = {name: np.empty((draws, *y.shape), y.dtype) for name, y in observed.items()}
    with progress("Simulating", True):
        for i in range(draws):
            for name, y in problem.simulate_data(solution.x, rng).responses.items():
                found[name][i] = y
    return _labelled(problem, found, ("draw",)).assign_coords(draw=np.arange(draws))


def influence(fit: Fit, cluster: object = None) -> pd.DataFrame:
    """Each estimate less its value without each unit in turn (DFBETA), with a column by label.

    The units are the rows, or the groups of rows that share an integrated effect, under the
    model's labels for them. A value is NaN if nothing else determines it. Among many units, those
    that matter least are not refitted but found by a Newton step.

    Parameters
    ----------
    cluster : array, optional
        A label for each row, to leave out whole clusters.
    """
    solution = (methods.JACKKNIFE if cluster is None else methods.CLUSTER_JACKKNIFE).check(fit)
    with progress("Influence", True):
        values, labels, units = changes(solution, cluster, each_matters=True)
    return pd.DataFrame(0 - values, units.labels, labels)
