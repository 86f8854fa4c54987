"""Predictions for new rows: their means, or new observations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import cast

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors

import pointfit.tolerances as tol
from pointfit.diagnose.reml import RemlCovariance
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError, listing
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.averaging import MOST_DRAWN, SimulatedMean, has_no_mean
from pointfit.inference.covariance import Covariance, chosen
from pointfit.inference.draws import require_room
from pointfit.inference.kriging import kriged
from pointfit.inference.quantities import Quantity
from pointfit.inference.uncertainty import Uncertainty, critical_value, table, wald_interval
from pointfit.model.facts.angles import nearest_turn
from pointfit.model.formula.design import DESIGNS, Design
from pointfit.model.inputs.new_data import data_by_name
from pointfit.model.simulation.forecast import Forecast
from pointfit.model.simulation.new_table import NewTable
from pointfit.numerics.types import Array
from pointfit.objective.assembly import factory_for
from pointfit.objective.joint_model import reading_data
from pointfit.objective.problem import Problem
from pointfit.objective.request import names_in
from pointfit.optimize.progress import progress
from pointfit.result import Fit

_POINTS = 1000  # draws of the parameters
_MOST_REPEATS = 100  # draws of a row at each of them
_POINTS_FOR_SLOPE = 100  # draws of new groups, for how their variance changes
_MOST_ROWS = 100_000


def predict(
    fit: Fit,
    data: object = None,
    var_names: Sequence[str] | None = None,
    *,
    kind: str = "mean",
    new_groups: Sequence[str] = (),
    using: Uncertainty | None = None,
    ci_prob: float | None = None,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Predictions with intervals, one table row for each new row.

    A statistic that the model takes over its rows, as in ``x - x.mean()``, keeps the value that
    it had in the fit. A mean that PyMC has no formula for is simulated, and has an `mc_error`.

    Parameters
    ----------
    data : dict or DataFrame, optional
        New values for the ``pm.Data`` containers: every one that the rows read. By default, the
        rows that were fitted. For a Bambi model, a frame with the formula's columns, in which a
        group that the fit has not seen is a new group.
    var_names : list of str, optional
        Observed variables (by default, all) or Deterministics.
    kind : {"mean", "observation"}
        An interval for the mean, or a simulated one for a new observation. The "mean" of a
        categorical response is the probability of each class.
    new_groups : list of str
        Effects for which the rows belong to groups not yet seen. Their group indices are then
        any valid ones. The mean puts these effects at their centre; an observation draws them.
    """
    method = methods.PREDICTION_OF_RESPONSES if var_names is None else methods.PREDICTION
    solution, using = method.check(fit), chosen(fit, using)
    problem, groups = solution.problem, frozenset(names_in(new_groups))
    critical_value(ci_prob := using.ci_prob if ci_prob is None else ci_prob)
    if kind not in ("mean", "observation"):
        raise ModelError(f'`kind` must be "mean" or "observation", not {kind!r}.')
    names = response_names(problem, var_names, kind)
    design = DESIGNS.get(problem.graph)
    groups = groups if design is None else design.effects_named(groups)
    if unknown := groups - set(problem.parameters.names):
        raise ModelError(f"`new_groups` names {listing(unknown)}, which is not a fitted variable.")
    rng = generator(random_seed)

    def predicted(data: object, names: Sequence[str], groups: frozenset[str]) -> list[pd.DataFrame]:
        given = data_by_name(problem.graph, problem.binding.coords, data, whole_rows=False)
        problem.require_new_rows(names, given)
        rows = NewTable(problem.binding, data, problem.parameters.values(solution.x))
        forecasts = [Forecast(rows, name, groups) for name in names]
        if given and not any(forecast.reads_data for forecast in forecasts):
            raise ModelError(
                f"The prediction of {listing(names)} does not read {listing(given)}, so `data` "
                "would change nothing. A covariate must be a pm.Data container to be replaced."
            )
        drawn = problem.graph.observed if kind == "observation" else ()

        def tabulated(own: Forecast) -> pd.DataFrame:
            found = kriged(solution, rows, own, using, ci_prob, own.name in drawn)
            by_itself = _observations if own.name in drawn else _means
            return by_itself(solution, own, using, ci_prob, rng) if found is None else found

        return list(map(tabulated, forecasts))

    with progress("Predicting", True), reading_data():
        if design is None or data is None:
            return pd.concat(predicted(data, names, groups))
        return pd.concat(_of_frame(problem, design, data, n, groups, predicted) for n in names)


def _of_frame(
    problem: Problem,
    design: Design,
    frame: object,
    name: str,
    groups: frozenset[str],
    predicted: Callable[[object, Sequence[str], frozenset[str]], list[pd.DataFrame]],
) -> pd.DataFrame:
    """Through a formula's design. Each row takes as new the groups that the fit has not seen."""
    graph = problem.graph
    read = set(ancestors([graph.variables[name]]))
    idle = {term.container for term in design.groups.values() if groups.issuperset(term.effects)}
    wanted = [own for own in design.sources if graph.containers[own] in read]
    containers = design.containers(frame, [own for own in wanted if own not in idle])
    count = design.count(frame)
    containers |= {own: np.zeros(count, int) for own in wanted if own in idle}
    unseen, data = design.unseen(containers), design.with_any_group(containers)
    patterns, of_row = np.unique(
        np.c_[np.zeros(count, bool), *unseen.values()], axis=0, return_inverse=True
    )
    tables = [
        predicted(data, [name], groups | set(compress(unseen, own[1:])))[0] for own in patterns
    ]
    chosen_rows = np.repeat(of_row.ravel(), len(tables[0]) // count) * len(tables[0])
    return pd.concat(tables).iloc[chosen_rows + np.arange(len(tables[0]))]


def response_names(
    problem: Problem, var_names: Sequence[str] | None, kind: str = "mean"
) -> Sequence[str]:
    """The variables to predict; by default, the observed ones."""
    if var_names is None and kind == "mean" and (design := DESIGNS.get(problem.graph)):
        return [design.mean]
    names = list(problem.graph.observed) if var_names is None else names_in(var_names)
    known = [*problem.graph.observed, *problem.reported, *problem.unlisted]
    if not names or set(names) - set(known):
        raise ModelError(f"`var_names` must name some of: {listing(known, 12)}.")
    return names


def mean_quantity(solution: Solution, forecast: Forecast) -> Quantity:
    factory = factory_for(forecast.binding, solution.problem.parameters)
    shape = factory.values.shape(forecast.mean)
    labels, term = forecast.labels(shape), factory.term(forecast.mean)
    found = Quantity.of_graph(solution, labels, term, forecast.mean, factory.values)
    return found.within(0, 1) if len(shape) > len(forecast.shape) else found


def _means(
    solution: Solution,
    forecast: Forecast,
    using: Uncertainty,
    ci_prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    if forecast.mean is not None:
        return using.tabulate([mean_quantity(solution, forecast)], ci_prob)
    term = SimulatedMean(solution, forecast, rng)
    quantity = Quantity(solution, forecast.labels(forecast.shape), term)
    quantity = quantity.within(0 if term.is_positive else -np.inf, np.inf)
    return using.tabulate([quantity], ci_prob).assign(mc_error=term.mc_error)


def _observations(
    solution: Solution,
    forecast: Forecast,
    using: Uncertainty,
    ci_prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    if forecast.size > _MOST_ROWS:
        raise ModelError(f"New observations are simulated, at most {_MOST_ROWS:,} rows at a time.")
    spread = using.spread if isinstance(using, Covariance) else None
    is_normal = isinstance(spread, RemlCovariance) and spread.is_gaussian and forecast.is_unbounded
    if is_normal and forecast.mean is not None and not solution.witnesses:
        return _by_students_t(solution, forecast, cast(RemlCovariance, spread), ci_prob, rng)
    require_room(_POINTS, len(solution.x))
    points, values = using.points(_POINTS, rng)[:_POINTS], solution.problem.parameters.values
    if np.isnan(points).any():
        raise ModelError("`using` leaves some parameters without errors; see its findings.")
    sampler = forecast.sampler(
        int(np.clip(MOST_DRAWN // (len(points) * forecast.size), 1, _MOST_REPEATS))
    )
    draws = np.vstack([forecast.draw(sampler, values(x), rng) for x in points])
    estimate, at_limit = _centre(solution, forecast, draws)
    draws = nearest_turn(draws, estimate, forecast.period)
    known = np.where(at_limit | _unidentified(solution, forecast, rng), np.nan, 1.0)
    tails = [0.5 - ci_prob / 2, 0.5 + ci_prob / 2]
    lower, upper = np.quantile(draws, tails, axis=0, method="inverted_cdf") * known
    untestable = np.zeros(forecast.size), np.zeros(forecast.size)
    labels = forecast.labels(forecast.shape)
    return table(labels, estimate, draws.std(0) * known, (lower, upper), untestable)


def _by_students_t(
    solution: Solution,
    forecast: Forecast,
    spread: RemlCovariance,
    ci_prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """The error of the mean plus the scatter about it, with Satterthwaite's degrees of freedom."""
    mean, seed = mean_quantity(solution, forecast), rng.integers(2**63)
    # One call draws each new group once.
    calls, fewer = (_POINTS, _POINTS_FOR_SLOPE) if forecast.new_groups else (1, 1)
    count = np.clip(MOST_DRAWN // forecast.size, _POINTS, _POINTS * _MOST_REPEATS) // calls
    sampler = forecast.sampler(int(count))

    def variance(x: Array, calls: int) -> Array:
        point, same = solution.problem.parameters.values(x), np.random.default_rng(seed)
        return np.vstack([forecast.draw(sampler, point, same) for _ in range(calls)]).var(0)

    scatter = variance(solution.x, calls)
    correction = scatter / variance(solution.x, fewer)
    df = spread.degrees(mean.term, lambda x: correction * variance(x, fewer))
    estimate, se = mean.read(spread)[:2]
    sd, line = np.sqrt(se**2 + scatter), np.full(forecast.size, np.inf)
    interval = wald_interval(estimate, sd, (-line, line), ci_prob, df)
    untestable = np.zeros(forecast.size), np.zeros(forecast.size)
    return table(mean.labels, estimate, sd, interval, untestable)


def _centre(solution: Solution, forecast: Forecast, draws: Array) -> tuple[Array, Array | bool]:
    """The mean, or the median where there is none; and the rows whose mean is at a limit.

    Draws would take such a mean for certain, as they would a rate of zero after a few zeros.
    """
    with suppress(ModelError):  # there is no mean
        if forecast.mean is None:
            if forecast.period:
                return np.angle(np.exp(1j * draws).sum(0)), False
            if not has_no_mean(draws):
                return draws.mean(0), False
        elif (own := mean_quantity(solution, forecast)).term.count == forecast.size:  # not classes
            reading = own.read()
            return reading.estimate, reading.at_limit
    return np.quantile(draws, 0.5, axis=0, method="inverted_cdf").astype(float), False


def _unidentified(solution: Solution, forecast: Forecast, rng: np.random.Generator) -> Array | bool:
    """Rows whose density differs between points that fit the data equally well."""
    if not solution.witnesses:
        return False
    parameters = solution.problem.parameters
    draws = forecast.draw(forecast.sampler(4, centred=True), parameters.values(solution.x), rng)
    density = forecast.density(draws.reshape(4, *forecast.shape))
    points = np.array([solution.x, *solution.witnesses])
    first, *rest = factory_for(forecast.binding, parameters).term(density).rows(points)
    differs = ~(np.abs(np.array(rest) - first) < tol.SAME_ON_A_RIDGE).reshape(
        len(rest) * 4, -1
    ).all(0)
    return np.repeat(differs, forecast.size // len(differs))
