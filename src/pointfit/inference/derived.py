"""Functions of the parameters, and predictions for new rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pointfit.errors import ModelError, listing
from pointfit.estimation.fitting import Seed, generator
from pointfit.estimation.progress import progress
from pointfit.estimation.result import Fit
from pointfit.estimation.solution import Solution
from pointfit.graph.binding import as_numbers, first_rows
from pointfit.graph.forecast import Forecast
from pointfit.graph.labels import Axes
from pointfit.graph.parameters import by_name
from pointfit.inference.covariance import chosen
from pointfit.inference.quantities import Quantity, resolve
from pointfit.inference.uncertainty import Uncertainty, critical_value, table
from pointfit.numerics.types import Array
from pointfit.objective.assembly import factory_for
from pointfit.objective.problem import reading_data
from pointfit.objective.request import names_in

_MOST_SIMULATED = 100_000_000


def derive(
    fit: Fit, expression: Any, using: Uncertainty | None = None, ci_prob: float | None = None
) -> pd.DataFrame:
    """The estimate, error and interval of any function of the parameters, as in `summary`.

    Parameters
    ----------
    expression
        A PyTensor expression of the model's variables; a function that builds one from
        variables named as its arguments, as in ``lambda a, b: a / b``; or a dict of these.
    """
    with progress("Deriving", True):
        solution = fit.solution("pf.derive")
        return chosen(fit, using).tabulate(resolve(solution, expression, "expression"), ci_prob)


def predict(
    fit: Fit,
    data: Mapping[str, Any] | None = None,
    var_names: Sequence[str] | None = None,
    *,
    kind: str = "mean",
    new_groups: Sequence[str] = (),
    using: Uncertainty | None = None,
    ci_prob: float | None = None,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Predictions with intervals, one table row for each new row.

    Parameters
    ----------
    data : dict or DataFrame, optional
        New values for the ``pm.Data`` containers. By default, the rows that were fitted.
    var_names : list of str, optional
        Observed variables (by default, all) or Deterministics.
    kind : {"mean", "observation"}
        An interval for the mean, or a simulated one for a new observation. The "mean" of a
        categorical response is the probability of each class.
    new_groups : list of str
        Effects for which the rows belong to groups not yet seen. Their group indices are then
        any valid ones. The mean puts these effects at their centre; an observation draws them.
    """
    solution, using = fit.solution("pf.predict"), chosen(fit, using)
    problem, data = solution.problem, by_name(None if data is None else dict(data.items()))
    if kind not in ("mean", "observation"):
        raise ModelError(f'`kind` must be "mean" or "observation", not {kind!r}.')
    if unknown := set(names_in(new_groups)) - set(problem.parameters.names):
        raise ModelError(f"`new_groups` names {listing(unknown)}, which is not a fitted variable.")
    if problem.parameters.axes.keys() - set(problem.reported):
        raise ModelError(
            "Predictions are not available once discrete unknowns have been summed out."
        )
    for name, values in data.items():
        array = as_numbers(values, f"`{name}`")
        if isinstance(array, np.ndarray) and np.isnan(array).any():
            raise ModelError(f"`{name}` has NaN in {first_rows(np.isnan(array))}.")
    names = list(problem.graph.observed) if var_names is None else list(names_in(var_names))
    if not names or set(names) - {*problem.graph.observed, *problem.reported}:
        raise ModelError(
            f"`var_names` must name some of: {listing([*problem.graph.observed, *problem.reported], 12)}."
        )
    rng, frames = generator(random_seed), []
    with progress("Predicting", True), reading_data():
        for name in names:
            forecast = Forecast(
                problem.binding,
                data,
                name,
                problem.parameters.values(solution.x),
                frozenset(names_in(new_groups)),
            )
            observation = kind == "observation" and name in problem.graph.observed
            tabulate = _observations if observation else _means
            frames.append(
                tabulate(
                    solution, forecast, using, using.ci_prob if ci_prob is None else ci_prob, rng
                )
            )
    return pd.concat(frames)


def _means(
    solution: Solution,
    forecast: Forecast,
    using: Uncertainty,
    ci_prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    mean = forecast.mean()
    if mean is None:
        return _simulated_means(solution, forecast, using, ci_prob, rng)
    factory = factory_for(forecast.binding, solution.problem.parameters)
    labels = Axes.of(forecast.name, factory.values.shape(mean), (), {}).labels
    return using.tabulate([Quantity(solution, labels, factory.term(mean))], ci_prob)


def _simulate(
    solution: Solution, forecast: Forecast, points: Array, each: int, seeds: Any
) -> Array:
    if len(points) * each * forecast.size > _MOST_SIMULATED:
        most = _MOST_SIMULATED // (len(points) * each)
        raise ModelError(
            f"This prediction is simulated, and takes at most {most:,} rows at a time."
        )
    values = solution.problem.parameters.values
    pairs = zip(points, seeds, strict=True)
    return np.stack(
        [forecast.draw(values(x), each, np.random.default_rng(seed)) for x, seed in pairs]
    )


def _unidentified(solution: Solution, forecast: Forecast) -> Any:
    """Rows whose draws differ between points that fit the data equally well."""
    points = np.array([solution.x, *solution.maximum.geometry.witnesses])
    draws = _simulate(solution, forecast, points, 20, [0] * len(points)).mean(1)
    return ~np.isclose(draws, draws[0], rtol=1e-3).all(0)


def _simulated_means(
    solution: Solution,
    forecast: Forecast,
    using: Uncertainty,
    ci_prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """With no formula for the mean, average the same random numbers at each parameter value."""
    critical_value(ci_prob)
    points, seed = using.points(400, rng)[:400], int(rng.integers(2**62))
    estimate = _simulate(
        solution,
        forecast,
        solution.x[None],
        min(200_000, max(2000, 10**7 // forecast.size)),
        [seed],
    ).mean(1)[0]
    means = np.array(
        [
            _simulate(solution, forecast, x[None], 500, [seed]).mean(1)[0]
            for x in [solution.x, *points]
        ]
    )
    return _from_draws(
        solution, forecast, estimate, means[1:] - means[0] + estimate, ci_prob, "linear"
    )


def _observations(
    solution: Solution,
    forecast: Forecast,
    using: Uncertainty,
    ci_prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    points = using.points(1000, rng)
    each = int(np.clip(2e7 // (len(points) * forecast.size), 1, 100))
    draws = _simulate(solution, forecast, points, each, rng.integers(2**62, size=len(points)))
    draws = draws.reshape(-1, forecast.size)
    found = _from_draws(solution, forecast, draws.mean(0), draws, ci_prob, "inverted_cdf")
    if (mean := forecast.mean()) is not None and not forecast.new_groups:
        term = factory_for(forecast.binding, solution.problem.parameters).term(mean)
        if term.count == forecast.size:
            found["estimate"] = solution.values(term) + 0 * found["se"]
    return found


def _from_draws(
    solution: Solution,
    forecast: Forecast,
    estimate: Array,
    draws: Array,
    ci_prob: float,
    method: Any,
) -> pd.DataFrame:
    critical_value(ci_prob)
    known = np.where(_unidentified(solution, forecast), np.nan, 1.0)
    lower, upper = (
        np.quantile(draws, [0.5 - ci_prob / 2, 0.5 + ci_prob / 2], axis=0, method=method) * known
    )
    labels = Axes.of(forecast.name, forecast.shape, (), {}).labels
    untestable = np.zeros(forecast.size), np.zeros(forecast.size)
    return table(labels, estimate, draws.std(0) * known, (lower, upper), untestable)
