"""Predictions averaged over the fitted rows: marginal means, contrasts and marginal effects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations, product

import numpy as np
import pandas as pd
from scipy import sparse

from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError, listing
from pointfit.inference import methods
from pointfit.inference.averaging import SimulatedMean
from pointfit.inference.covariance import chosen
from pointfit.inference.covariates import Covariate, Covariates
from pointfit.inference.prediction import mean_quantity, response_names
from pointfit.inference.quantities import Quantity
from pointfit.inference.uncertainty import Uncertainty, critical_value
from pointfit.model.simulation.forecast import Forecast
from pointfit.model.simulation.new_table import ChangedTable
from pointfit.numerics.simultaneous import LargestT
from pointfit.numerics.types import Array, Matrix
from pointfit.objective.assembly import factory_for
from pointfit.objective.joint_model import reading_data
from pointfit.objective.request import names_in
from pointfit.optimize.progress import progress
from pointfit.result import Fit
from pointfit.terms.base import Term
from pointfit.terms.combination import Combination

_MOST_CELLS = 200
_MOST_VALUES = 250_000_000  # in the changed data of all the cells, which are held together: 2 GB
_MOST_CONTRASTS = 2000
_STEP = 1e-4  # of a covariate's spread, to each side, over which a slope is differenced


class _Averages:
    """The mean of the response when some covariates are changed in the fitted rows.

    `first` is one such change. Any other sets the same covariates, and so shares its graph.
    """

    def __init__(
        self,
        solution: Solution,
        covariates: Covariates,
        first: Mapping[str, object],
        response: str | None,
    ) -> None:
        problem = solution.problem
        names = response_names(problem, None if response is None else [response])
        if len(names) > 1:
            raise ModelError(f"Name one of {listing(names)} as `response`.")
        self._solution, self._covariates, self._name = solution, covariates, names[0]
        self._centred = covariates.group_effects(list(first))
        self._forecast = forecast = self._forecast_for(first)
        if not forecast.reads_data:
            raise ModelError(f"The mean of `{self._name}` does not depend on {listing(first)}.")
        self.bounds, shape = (-np.inf, np.inf), forecast.shape
        if forecast.mean is not None:
            low, high = mean_quantity(solution, forecast).bounds()
            values = forecast.binding.evaluator(problem.parameters.values(solution.x))
            self.bounds, shape = (low.min(), high.max()), values.shape(forecast.mean)
        self.rows, places = shape[0], np.arange(shape[0])
        if (own := problem.graph.observed.get(self._name)) is not None and own.present:
            places = np.nonzero(problem.traced().value(own.present[0]))[0]  # those not missing
        self._units = problem.assembly.first_unit.get(self._name, 0) + places
        # A response with classes or columns has an average for each.
        labels = forecast.labels((1, *shape[1:]))
        self.suffixes = [""] if len(labels) == 1 else [f" [{s.partition(', ')[2]}" for s in labels]

    def _forecast_for(self, values: Mapping[str, object]) -> Forecast:
        problem, data = self._solution.problem, self._covariates.changed(values)
        table = ChangedTable(problem.binding, data, problem.parameters.values(self._solution.x))
        return Forecast(table, self._name, self._centred)

    def term(self, values: Mapping[str, object]) -> Term:
        if (mean := self._forecast.mean) is None:
            # The same draws for each value, so that their noise cancels from a difference.
            return SimulatedMean(
                self._solution, self._forecast_for(values), np.random.default_rng(0)
            )
        binding = self._forecast.binding.with_data(self._covariates.changed(values), new_rows=True)
        return factory_for(binding, self._solution.problem.parameters).term(mean)

    def averaging(self, factors: Array | float = 1.0) -> Matrix:
        """From a term's rows to the weighted mean of each column, after each row's own factor."""
        joint = self._solution.problem.assembly.joint
        weights = np.ones(self.rows) if joint.weights is None else joint.weights[self._units]
        shares = (weights * factors / weights.sum())[None]
        return sparse.csr_array(sparse.kron(shares, sparse.eye_array(len(self.suffixes))))


def _levels(covariate: Covariate, given: object) -> dict[str, object]:
    """The values to set, by label: those `given`, or else all that the covariate has."""
    if given is None and covariate.levels is not None:
        return covariate.levels
    values = np.unique(covariate.values) if given is None else np.ravel(np.array(given, object))
    if covariate.levels is None:
        if not all(isinstance(v, int | float | np.number) and np.isfinite(v) for v in values):
            raise ModelError(f"`by` needs numbers for `{covariate.name}`, not {listing(values)}.")
        return {f"{value:.10g}": value for value in values}
    if unknown := [value for value in values if str(value) not in covariate.levels]:
        raise ModelError(
            f"`{covariate.name}` has no level {listing(unknown)}. "
            f"It has: {listing(covariate.levels, 12)}."
        )
    return {str(value): covariate.levels[str(value)] for value in values}


def _cells(covariates: Covariates, by: object) -> dict[str, dict[str, object]]:
    """The values of the covariates in each combination of their levels, by its label."""
    wanted = by if isinstance(by, Mapping) else dict.fromkeys(names_in(by))
    levels = {
        covariate.name: _levels(covariate, given)
        for name, given in wanted.items()
        for covariate in covariates.named(name, "by")
    }
    if not levels or not 0 < math.prod(map(len, levels.values())) <= _MOST_CELLS:
        raise ModelError(
            f"`by` must give from 1 to {_MOST_CELLS} values. Choose them, as in "
            f'by={{"{next(iter(levels), "x")}": [1, 2, 3]}}.'
        )
    return {
        ", ".join(labels): {name: levels[name][s] for name, s in zip(levels, labels, strict=True)}
        for labels in product(*levels.values())
    }


def marginal_means(
    fit: Fit,
    by: str | Sequence[str] | Mapping[str, object],
    contrast: str | None = None,
    *,
    response: str | None = None,
    using: Uncertainty | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """The mean at each level of a covariate, averaged over the fitted rows, as in `summary`.

    The effects of groups stand at their centre, so the means are those of a typical group.

    Parameters
    ----------
    by : str, list or dict
        A column of a Bambi model's frame, a ``pm.Data`` container or a column of one. Several give
        every combination. A dict chooses the values, as in ``{"dose": [0, 10]}``.
    contrast : {"pairwise", "reference"}, optional
        The difference of each pair, first minus second; or of each level from the first. `p` and
        the intervals then hold for all the rows together, by the multivariate t.
    response : str, optional
        The observed variable or Deterministic to average, if the model has several.
    """
    solution, using = methods.AVERAGES.check(fit), chosen(fit, using)
    critical_value(ci_prob := using.ci_prob if ci_prob is None else ci_prob)
    if contrast not in (None, "pairwise", "reference"):
        raise ModelError(f'`contrast` must be "pairwise" or "reference", not {contrast!r}.')
    with progress("Averaging", True), reading_data():
        covariates = Covariates(solution.problem)
        cells = _cells(covariates, by)
        first = next(iter(cells.values()))
        size = sum(map(np.size, covariates.changed(first).values()))
        if len(cells) * size > _MOST_VALUES:
            raise ModelError(
                f"With so many rows, `by` can give at most {_MOST_VALUES // size} values at a time."
            )
        averages = _Averages(solution, covariates, first, response)
        block, each = averages.averaging(), sparse.eye_array(len(cells), format="csr")
        terms = map(averages.term, cells.values())
        means = Combination(
            [(sparse.kron(each[:, [i]], block, "csr"), t) for i, t in enumerate(terms)]
        )
        if contrast is None:
            labels = [label + suffix for label in cells for suffix in averages.suffixes]
            found = using.tabulate(
                [Quantity(solution, labels, means).within(*averages.bounds)], ci_prob
            )
        else:
            found = _contrasts(using, means, list(cells), averages.suffixes, contrast, ci_prob)
    return found.rename_axis(", ".join(first))


def _contrasts(
    using: Uncertainty,
    means: Term,
    levels: list[str],
    suffixes: list[str],
    kind: str,
    ci_prob: float,
) -> pd.DataFrame:
    solution, places = using.fit.solution("A contrast"), range(len(levels))
    pairs = list(combinations(places, 2)) if kind == "pairwise" else [(i, 0) for i in places[1:]]
    if not 0 < len(pairs) * len(suffixes) <= _MOST_CONTRASTS:
        raise ModelError(
            f"That is {len(pairs):,} contrasts; from 1 to {_MOST_CONTRASTS:,} can be made."
        )
    each = np.eye(len(levels))
    matrix = np.kron([each[i] - each[j] for i, j in pairs], np.eye(len(suffixes)))
    labels = [f"{levels[i]} - {levels[j]}{suffix}" for i, j in pairs for suffix in suffixes]
    quantity = Quantity(solution, labels, Combination([(matrix, means)])).within(-np.inf, np.inf)
    found = using.tabulate([quantity], ci_prob)
    if (usable := np.isfinite(found["z"].to_numpy())).sum() < 2:
        return found
    some = replace(quantity, term=Combination([(matrix[usable], means)]), limits=None)
    largest = LargestT(using.root(some))
    estimate, se, t = found.loc[usable, ["estimate", "se", "z"]].to_numpy().T
    df = found["df"].to_numpy()[usable] if "df" in found else np.full(len(t), np.inf)
    critical = cache(lambda df: largest.critical_value(ci_prob, df))
    half = se * [critical(float(f"{own:.6g}")) for own in df]
    found.loc[usable, ["lower", "upper"]] = np.c_[estimate - half, estimate + half]
    found.loc[usable, "p"] = list(map(largest.sf, t, df))
    return found


def marginal_effects(
    fit: Fit,
    var_names: str | Sequence[str],
    *,
    response: str | None = None,
    using: Uncertainty | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """The slope of the mean in each covariate, averaged over the fitted rows, as in `summary`.

    A covariate with levels has instead the average difference of each level from the first.

    Parameters
    ----------
    var_names : list of str
        Covariates, as for `marginal_means`. A ``pm.Data`` matrix stands for all its columns.
    """
    solution, using = methods.AVERAGES.check(fit), chosen(fit, using)
    with progress("Averaging", True), reading_data():
        covariates = Covariates(solution.problem)
        wanted = [
            own for name in names_in(var_names) for own in covariates.named(name, "var_names")
        ]
        if not wanted:
            raise ModelError(f"`var_names` must name some of: {listing(covariates, 12)}.")
        effects = (q for own in wanted for q in _effects(solution, covariates, own, response))
        return pd.concat([using.tabulate([q.within(-np.inf, np.inf)], ci_prob) for q in effects])


def _effects(
    solution: Solution, covariates: Covariates, covariate: Covariate, response: str | None
) -> list[Quantity]:
    """Differences from a `base` value, times a `factor` that makes a slope of a small one."""
    name = covariate.name
    if covariate.levels is None:
        values = covariate.values.astype(float)
        # A positive covariate may be behind a logarithm, which bends on the scale of its value.
        step = _STEP * np.minimum(values.std() or 1.0, values if values.min() > 0 else np.inf)
        base, others, factor = values - step, {name: values + step}, 1 / (2 * step)
    else:
        (first, base), *rest = covariate.levels.items()
        others, factor = {f"{name}[{label} - {first}]": own for label, own in rest}, 1.0
    averages = _Averages(solution, covariates, {name: base}, response)
    if np.size(factor) not in (1, averages.rows):  # a covariate of groups, or of missing rows too
        base, others, factor = values - step.min(), {name: values + step.min()}, np.max(factor)
    block, start = averages.averaging(factor), averages.term({name: base})
    return [
        Quantity(
            solution,
            [label + suffix for suffix in averages.suffixes],
            Combination([(block, averages.term({name: own})), (-block, start)]),
        )
        for label, own in others.items()
    ]
