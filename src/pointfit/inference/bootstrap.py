"""The bootstrap: by cases, by clusters, or from the fitted model."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pointfit.errors import ModelError
from pointfit.estimation.datasets import LARGE, labelled
from pointfit.estimation.fitting import Seed, generator
from pointfit.estimation.information import frame
from pointfit.estimation.progress import progress, quietly
from pointfit.estimation.result import Fit
from pointfit.estimation.solution import Solution
from pointfit.graph.labels import as_dataset
from pointfit.inference.quantities import Quantity, resolve
from pointfit.inference.refits import Refits, can_batch, refit_each, refit_weighted
from pointfit.inference.sandwich import cluster_codes, require_units
from pointfit.inference.uncertainty import Uncertainty, critical_value, quadratic_distance
from pointfit.numerics.types import Array, summing_matrix


class Bootstrap(Uncertainty):
    """The estimates from resampled or simulated data.

    Attributes
    ----------
    se, bias, corrected : xarray.Dataset
        `corrected` is the estimate minus the bias. An infinite refit makes the error infinite.
    draws : xarray.Dataset
        Every refit, along `draw`; NaN where one failed or left a value undetermined.
    counts : dict
        How many refits had each status, or `failed`.
    """

    def __init__(
        self, fit: Fit, kind: str, interval: str, refits: Refits, groups: Array | None
    ) -> None:
        self.fit, self.kind, self.interval = fit, kind, interval
        self.counts = dict(Counter(refits.statuses))
        self._solution, self._refits, self._groups = fit.solution("A bootstrap"), refits, groups

    def values(self, quantity: Quantity) -> Array:
        """Its rows in each refit."""
        with quietly():
            usable, term = ~np.isnan(self._refits.x[:, 0]), quantity.term
            found = np.full((len(usable), term.count), np.nan)
            found[usable] = term.rows_of_many(self._refits.x[usable])
            for i, solution in self._refits.irregular.items():
                reading = solution.read(term)
                found[i] = np.where(reading.unidentified, np.nan, reading.estimate)
            if np.isin(term.depends, self._solution.face.objective.hidden).any():
                found[:] = np.nan  # each simulation has effects of its own
            return found

    def _moments(self, quantity: Quantity, values: Array) -> tuple[Array, Array, Array]:
        estimate, own, *_ = quantity.read()
        with quietly():
            se = np.where(np.isinf(values).any(0), np.inf, np.nanstd(values, axis=0, ddof=1))
            bias = np.nanmean(values, axis=0) - estimate
        return estimate, np.where(own == 0, 0.0, se), np.where(own == 0, 0.0, bias)

    def _dataset(self, combine: Callable[[Array, Array, Array], Array]) -> xr.Dataset:
        def compute(name: str) -> Array:
            quantity = resolve(self._solution, name, "var_names")[0]
            return combine(*self._moments(quantity, self.values(quantity)))

        with quietly():
            return labelled(
                self._solution, compute, lambda name: self.fit.estimate[name].size > LARGE
            )

    @cached_property
    def se(self) -> xr.Dataset:
        return self._dataset(lambda estimate, se, bias: se)

    @cached_property
    def bias(self) -> xr.Dataset:
        return self._dataset(lambda estimate, se, bias: bias)

    @cached_property
    def corrected(self) -> xr.Dataset:
        return self._dataset(lambda estimate, se, bias: estimate - bias)

    @cached_property
    def draws(self) -> xr.Dataset:
        problem = self._solution.problem
        small = [
            n
            for n in problem.reported
            if n not in problem.graph.unknowns and self.fit.estimate[n].size <= LARGE
        ]
        quantities = resolve(self._solution, problem.visible + small, "var_names")
        return as_dataset(
            problem.parameters.axes, {str(q.name): self.values(q) for q in quantities}, ("draw",)
        )

    def assess(self, quantity: Quantity, ci_prob: float) -> tuple[Array, Array, Array, Array]:
        values = self.values(quantity)
        estimate, se, _ = self._moments(quantity, values)
        z = critical_value(ci_prob) * np.array([[-1.0], [1.0]]) * np.ones(len(se))
        count = np.sum(~np.isnan(values), axis=0)
        if self.interval == "bca":
            share = (np.sum(values < estimate, 0) + np.sum(values == estimate, 0) / 2) / count
            shift = special.ndtri(np.clip(share, 0.5 / count, 1 - 0.5 / count))
            z = shift + (shift + z) / (1 - self._acceleration(quantity) * (shift + z))
        # Order statistics, not interpolation, so that infinite refits take their proper place.
        ranks = np.nan_to_num(np.round(special.ndtr(z) * (count + 1)) - 1).clip(
            0, np.maximum(count - 1, 0)
        )
        lower, upper = np.take_along_axis(np.sort(values, axis=0), ranks.astype(int), axis=0)
        return estimate, se, lower, upper

    def _acceleration(self, quantity: Quantity) -> Array:
        """From the skewness of each unit's influence, in place of a jackknife."""
        solution, objective = self._solution, self._solution.face.objective
        basis = frame(solution)
        scores = np.vstack(list(objective.scores(solution.maximum.x, basis)))
        weights = np.ones(len(scores)) if objective.weights is None else objective.weights
        scores -= np.average(scores, axis=0, weights=weights)
        if self._groups is not None:
            scores = summing_matrix(self._groups, self._groups.max() + 1) @ (
                scores * weights[:, None]
            )
            weights = np.ones(len(scores))
        slopes = quantity.term.jacobian(solution.x) @ basis
        influences = (scores @ slope for slope in slopes)
        return np.nan_to_num(
            [weights @ own**3 / (6 * (weights @ own**2) ** 1.5) for own in influences]
        )

    def points(self, count: int, rng: np.random.Generator) -> Array:
        """The refits themselves; so there are as many as succeeded, whatever `count` is."""
        usable = self._refits.x[~np.isnan(self._refits.x[:, 0])].copy()
        hidden, solution = self._solution.face.objective.hidden, self._solution
        if len(hidden):
            noise = solution.spread.conditional().draw(rng, len(usable))
            usable = np.array([solution.face.objective.complete(x) for x in usable]) + noise
        return usable

    def distance(self, quantities: list[Quantity], targets: Array) -> tuple[float, int]:
        values = np.hstack([self.values(quantity) for quantity in quantities])
        estimate = np.concatenate([quantity.read().estimate for quantity in quantities])
        matrix = np.atleast_2d(np.cov(values[~np.isnan(values).any(1)].T))
        return quadratic_distance(estimate - targets, matrix)

    @property
    def tally(self) -> str:
        return ", ".join(
            f"{count} {status}"
            for status, count in sorted(self.counts.items(), key=lambda c: -c[1])
        )

    def __repr__(self) -> str:
        return f"<Bootstrap: {self.kind}, {self.interval} intervals; refits: {self.tally}>"


def bootstrap(
    fit: Fit,
    draws: int = 1000,
    kind: str = "cases",
    cluster: Any = None,
    *,
    interval: str = "percentile",
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Bootstrap:
    """Refit to new data, many times. A seed gives the same result on any number of cores.

    Parameters
    ----------
    kind : {"cases", "parametric"}
        Resample the rows, or simulate from the fitted model.
    cluster : array, optional
        A label for each row, to resample whole clusters.
    interval : {"percentile", "bca"}
    """
    solution = fit.solution("A bootstrap")
    if kind not in ("cases", "parametric") or interval not in ("percentile", "bca"):
        raise ModelError(
            '`kind` must be "cases" or "parametric", and `interval` "percentile" or "bca".'
        )
    if not (isinstance(draws, int | np.integer) and draws >= 2):
        raise ModelError(f"`draws` must be a whole number from 2 up, not {draws!r}.")
    if solution.maximum.exact_fit:
        raise ModelError("The model fits exactly, so there is no variation to bootstrap.")
    if kind == "parametric" and (
        cluster is not None or solution.problem.request.weights is not None
    ):
        raise ModelError('A parametric bootstrap takes no `cluster` or weights. Use kind="cases".')
    groups = _groups(solution, cluster) if kind == "cases" else None
    objective = solution.face.objective
    batch = (
        int(np.clip(2**16 // objective.units, 1, 128))
        if kind == "cases" and can_batch(solution)
        else 1
    )
    sizes = np.diff([*range(0, draws, batch), draws])

    def run(job: tuple[int, np.random.Generator]) -> Refits:
        count, rng = job
        if kind == "cases":
            return refit_weighted(
                solution, _resample(objective.weights, objective.units, groups, count, rng)
            )
        problem = solution.problem
        return refit_each(
            solution, [problem.with_responses(problem.simulate(solution.x, rng)).objective]
        )

    parts, jobs = [], list(zip(sizes, generator(random_seed).spawn(len(sizes)), strict=True))
    with progress("Bootstrap", progressbar, draws) as advance:
        for part in objective.each(run, jobs) if kind == "cases" else map(run, jobs):
            parts.append(part)
            advance(len(part.x))
    found = Bootstrap(fit, kind, interval, Refits.joined(parts), groups)
    if found.counts.get("failed", 0) > draws / 2:
        raise ModelError(
            f"Most refits found no maximum ({found.tally}), so the rest are no guide. Use pf.profile."
        )
    return found


def _groups(solution: Solution, cluster: Any) -> Array | None:
    objective, needed = solution.face.objective, len(solution.smooth.free)
    weights = objective.weights
    if weights is not None and cluster is None and (weights % 1).any():
        raise ModelError("Resampling cases needs weights that are whole numbers of rows.")
    require_units(solution, objective.units if weights is None else weights.sum(), 1)
    objective.reweighted(np.ones(objective.units) if weights is None else weights)  # refuses early
    if cluster is None:
        return None
    ways = cluster_codes(solution, cluster)
    if len(ways) > 1:
        raise ModelError("The bootstrap takes one way of clustering; pf.covariance takes two.")
    require_units(solution, ways[0].max() + 1, needed, "clusters")
    return ways[0]


def _resample(
    weights: Array | None, units: int, groups: Array | None, count: int, rng: np.random.Generator
) -> Array:
    if groups is None and weights is not None:
        return rng.multinomial(int(weights.sum()), weights / weights.sum(), count).astype(float)
    size = units if groups is None else groups.max() + 1
    picks = rng.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
    times = np.bincount(picks.ravel(), minlength=count * size).reshape(count, size).astype(float)
    return times if groups is None else times[:, groups] * (1.0 if weights is None else weights)
