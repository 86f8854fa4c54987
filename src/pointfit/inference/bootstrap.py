"""The bootstrap: by cases, by clusters, or from the fitted model.

`resampling.py` makes the data sets and `refits.py` fits them; this module reads the refits. An end
of a percentile interval is their quantile at Phi(z), for the normal critical value z. The
bias-corrected and accelerated (BCa) interval takes it at Phi(b + (b + z) / (1 - a (b + z))), where
Phi(b) is the share of refits below the estimate and a is the acceleration.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

import pointfit.tolerances as tol
from pointfit.diagnose.information import covariance_root
from pointfit.errors import ModelError
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.draws import require_room, usual_names
from pointfit.inference.quantities import Quantity, by_variable, resolve
from pointfit.inference.refits import Refits
from pointfit.inference.resampling import Cases, Simulations
from pointfit.inference.uncertainty import (
    Uncertainty,
    critical_value,
    quadratic_distance,
    require_draws,
)
from pointfit.inference.workers import client_for, on_workers
from pointfit.model.inputs.labels import as_dataset
from pointfit.numerics.types import Array, summing_matrix
from pointfit.optimize.progress import progress, quietly
from pointfit.result import Fit


class Bootstrap(Uncertainty):
    """The estimates from resampled or simulated data.

    Attributes
    ----------
    se, bias, corrected : xarray.Dataset
        `corrected` is the estimate minus the bias. An infinite refit makes the error infinite.
        All are NaN for a value that has no error in the fit, where the bootstrap is not valid.
    draws : xarray.Dataset
        Every refit, along `draw`; NaN where one failed or left a value undetermined.
    counts : dict
        How many refits had each status, or `failed`.
    succeeded : numpy.ndarray
        Whether each refit found a maximum.
    """

    _pickled = ("interval", "counts", "succeeded", "se", "bias", "corrected", "draws", "rows")

    def __init__(
        self, fit: Fit, kind: str, interval: str, refits: Refits, groups: Array | None
    ) -> None:
        self.fit, self.kind, self.interval = fit, kind, interval
        self.counts = dict(Counter(refits.statuses))
        self.succeeded = ~np.isnan(refits.x[:, 0])
        self._solution, self._refits, self._groups = fit.solution("A bootstrap"), refits, groups

    @cached_property
    def _points(self) -> Array:
        """The refits that succeeded. A simulated data set has effects of its own, so any effects
        are drawn anew, given the real data and the refit's other parameters.
        """
        points, objective = self._refits.x[self.succeeded], self._solution.restricted.objective
        rng, nothing = np.random.default_rng(0), np.zeros((points.shape[1], 0))
        for x in points if len(objective.latent.coordinates) else ():
            x[:] = (
                objective.latent.with_modes(x)
                + objective.latent.covariance(x, nothing).draw(rng, 1)[0]
            )
        return points

    def _has_effects(self, quantity: Quantity) -> Array:
        slopes = quantity.term.jacobian(self._solution.x)[
            :, self._solution.restricted.objective.latent.coordinates
        ]
        return np.asarray(abs(slopes).sum(1)).ravel() > 0

    def values(self, quantity: Quantity) -> Array:
        """Its rows in each refit."""
        require_room(len(self.succeeded), quantity.term.count)
        with quietly():
            values = np.full((len(self.succeeded), quantity.term.count), np.nan)
            values[self.succeeded] = quantity.term.rows_of_many(self._points)
            maximised = ~self._has_effects(quantity) if self._refits.irregular else None
            for i, refit in self._refits.irregular.items():
                jacobian = quantity.term.jacobian(refit.x)
                estimate, _, unidentified = refit.classify(quantity.term, jacobian)
                values[i, maximised] = np.where(unidentified, np.nan, estimate)[maximised]
            return values

    def _unwrapped(self, quantity: Quantity) -> Array:
        return quantity.near_estimate(self.values(quantity))

    def _moments(self, quantity: Quantity, values: Array) -> tuple[Array, Array, Array]:
        estimate, fitted_se, *_ = quantity.read()
        with quietly():
            se = np.where(np.isinf(values).any(0), np.inf, np.nanstd(values, axis=0, ddof=1))
            bias = np.nanmean(values, axis=0) - estimate
        if len(self._solution.restricted.objective.latent.coordinates):
            bias[self._has_effects(quantity)] = np.nan
        # The fit's own error is zero for what is fixed, and NaN at a limit or on a ridge.
        return (
            estimate,
            np.where(fitted_se > 0, se, fitted_se),
            np.where(fitted_se > 0, bias, fitted_se),
        )

    def _dataset(self, combine: Callable[[Array, Array, Array], Array]) -> xr.Dataset:
        return by_variable(self._solution, lambda q: combine(*self._moments(q, self._unwrapped(q))))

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
        quantities = resolve(self._solution, usual_names(problem), "var_names")
        values = {str(quantity.name): self.values(quantity) for quantity in quantities}
        return as_dataset(problem.parameters.axes, values, ("draw",))

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Its summary, for use once the model is gone."""
        names = usual_names(self._solution.problem)
        with quietly():
            return self.tabulate(resolve(self._solution, names, "var_names"), None)

    def assess(self, quantity: Quantity, ci_prob: float) -> tuple[Array, Array, Array, Array]:
        values = self._unwrapped(quantity)
        estimate, se, bias = self._moments(quantity, values)
        z = critical_value(ci_prob) * np.array([[-1.0], [1.0]]) * np.ones(len(se))
        count = np.sum(~np.isnan(values), axis=0)
        if self.interval == "bca":
            share = (np.sum(values < estimate, 0) + np.sum(values == estimate, 0) / 2) / count
            shift = special.ndtri(np.clip(share, 0.5 / count, 1 - 0.5 / count))
            moved = shift + (shift + z) / (1 - self._acceleration(quantity) * (shift + z))
            z = np.where(np.isnan(bias), z, moved)
        # Order statistics, not interpolation, so that infinite refits take their proper place.
        ranks = np.nan_to_num(np.round(special.ndtr(z) * (count + 1)) - 1)
        ranks = ranks.clip(0, np.maximum(count - 1, 0)).astype(int)
        ends = np.take_along_axis(np.sort(values, axis=0), ranks, axis=0)
        lower, upper = np.where(se > 0, ends, estimate + se)
        return estimate, se, lower, upper

    def _acceleration(self, quantity: Quantity) -> Array:
        """sum(u^3) / (6 sum(u^2)^1.5), from each unit's influence u in place of a jackknife."""
        solution, objective = self._solution, self._solution.restricted.objective
        basis = covariance_root(solution)
        scores = np.vstack(list(objective.units.scores(solution.maximum.x, basis)))
        weights = (
            np.ones(len(scores)) if objective.units.weights is None else objective.units.weights
        )
        scores -= np.average(scores, axis=0, weights=weights)
        if self._groups is not None:
            adding = summing_matrix(self._groups, self._groups.max() + 1)
            scores = adding @ (scores * weights[:, None])
            weights = np.ones(len(scores))
        slopes = quantity.term.jacobian(solution.x) @ basis
        influences = (scores @ slope for slope in slopes)
        return np.nan_to_num([weights @ u**3 / (6 * (weights @ u**2) ** 1.5) for u in influences])

    def points(self, count: int, rng: np.random.Generator) -> Array:
        """The refits themselves; so there are as many as succeeded, whatever `count` is."""
        return self._points.copy()

    def root(self, quantity: Quantity) -> Array:
        values = self.values(quantity)
        values = values[np.isfinite(values).all(1)]
        return (values - values.mean(0)).T / np.sqrt(len(values) - 1)

    def distance(self, quantities: list[Quantity], targets: Array) -> tuple[float, int]:
        values = list(map(self._unwrapped, quantities))
        estimate, se, _ = np.hstack(list(map(self._moments, quantities, values)))
        draws = np.hstack(values)
        matrix = np.atleast_2d(np.cov(draws[~np.isnan(draws).any(1)].T))
        return quadratic_distance(estimate - targets, matrix * (se > 0))

    @property
    def tally(self) -> str:
        return ", ".join(f"{n} {status}" for status, n in Counter(self.counts).most_common())

    def __repr__(self) -> str:
        return f"<Bootstrap: {self.kind}, {self.interval} intervals; refits: {self.tally}>"


def bootstrap(
    fit: Fit,
    draws: int = 1000,
    kind: str = "cases",
    cluster: object = None,
    *,
    interval: str = "percentile",
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Bootstrap:
    """Refit to new data, many times. A seed gives the same result on any number of cores.

    While a `distributed.Client` is Dask's scheduler, its workers do the refits.

    Parameters
    ----------
    kind : {"cases", "parametric"}
        Resample the rows, or simulate from the fitted model.
    cluster : array, optional
        A label for each row, to resample whole clusters.
    interval : {"percentile", "bca"}
    """
    if kind not in ("cases", "parametric") or interval not in ("percentile", "bca"):
        raise ModelError(
            '`kind` must be "cases" or "parametric", and `interval` "percentile" or "bca".'
        )
    require_draws(draws)
    if kind == "parametric":
        if cluster is not None:
            raise ModelError('A parametric bootstrap takes no `cluster`. Use kind="cases".')
        method = methods.PARAMETRIC_BOOTSTRAP
    else:
        method = methods.CASE_BOOTSTRAP if cluster is None else methods.CLUSTER_BOOTSTRAP
    with quietly():
        solution = method.check(fit)
        if interval == "bca":
            (methods.BCA if cluster is None else methods.CLUSTER_BCA).check(fit)
    require_room(draws, len(solution.x))
    parts = []
    with progress("Bootstrap", progressbar, draws) as advance:
        scheme = Cases(solution, cluster) if kind == "cases" else Simulations(solution)
        jobs, client = scheme.jobs(draws, generator(random_seed)), client_for(solution)
        for part in scheme.run_all(jobs) if client is None else on_workers(client, scheme, jobs):
            parts.append(part)
            advance(len(part.x))
    result = Bootstrap(fit, kind, interval, Refits.joined(parts), scheme.groups)
    if result.succeeded.mean() < tol.FEWEST_SUCCESSES:
        raise ModelError(
            f"Most refits found no maximum ({result.tally}), so the rest are no guide. "
            "Use pf.profile."
        )
    return result
