"""The usual panels of residuals."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from pointfit.errors import ModelError, listing
from pointfit.fit import Seed
from pointfit.inference.covariates import Covariates
from pointfit.inference.residuals import fitted_mean, residuals
from pointfit.model.simulation.response import Response
from pointfit.numerics.types import Array
from pointfit.optimize.progress import quietly
from pointfit.report.canvas import literal, panels
from pointfit.result import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_POINTS = 5000  # in a panel; the lines and the extremes are of all the rows
_MOST_BINS, _ROWS_PER_BIN = 15, 20
_LAGS = 20


def _thinned(values: Array) -> Array:
    """The positions of evenly spaced ranks, and of both tails in full."""
    order, tail = np.argsort(values), _MOST_POINTS // 10
    if len(order) <= _MOST_POINTS:
        return order
    middle = np.linspace(tail, len(order) - tail - 1, _MOST_POINTS - 2 * tail).astype(int)
    return order[np.r_[:tail, middle, -tail:0]]


def _against(ax: "Axes", across: Array, values: Array, label: str) -> None:
    """With the quartiles in bins, which should follow the dotted lines."""
    shown = _thinned(values)
    ax.scatter(across[shown], values[shown], 8, alpha=0.4, linewidths=0)
    count = int(np.clip(len(values) // _ROWS_PER_BIN, 1, _MOST_BINS))
    bins, quartiles = np.array_split(np.argsort(across, kind="stable"), count), [0.25, 0.5, 0.75]
    lines = [np.quantile(values[own], quartiles) for own in bins]
    ax.plot([np.median(across[own]) for own in bins], lines, color="C1")
    for level in special.ndtri(quartiles):
        ax.axhline(level, color="grey", linestyle=":")
    ax.set(xlabel=label, ylabel="quantile residual")


def _normal_quantiles(ax: "Axes", values: Array) -> None:
    ranks, shown = np.argsort(np.argsort(values)), _thinned(values)
    ax.scatter(special.ndtri((ranks[shown] + 0.5) / len(values)), values[shown], 8, linewidths=0)
    ax.axline((0, 0), slope=1, color="grey", linestyle=":")
    ax.set(xlabel="normal quantile", ylabel="quantile residual")


def _autocorrelations(ax: "Axes", values: Array) -> None:
    own, lags = values - values.mean(), np.arange(1, min(_LAGS, len(values) // 2) + 1)
    ax.vlines(lags, 0, [own[lag:] @ own[:-lag] / (own @ own) for lag in lags])
    for level in special.ndtri([0.025, 0.975]) / np.sqrt(len(values)):
        ax.axhline(level, color="grey", linestyle=":")
    ax.set(xlabel="lag, in the order of the rows", ylabel="autocorrelation")


def plot_residuals(fit: Fit, var_name: str | None = None, random_seed: Seed = None) -> "Figure":
    """Quantile residuals against normal quantiles, the mean and the row, and their autocorrelation.

    Parameters
    ----------
    var_name : str, optional
        An observed variable; by default the first.
    """
    found = residuals(fit, random_seed=random_seed)
    name = str(next(iter(found))) if var_name is None else var_name
    if name not in found:
        raise ModelError(f"`var_name` must be one of: {listing(found, 12)}.")
    solution, values = fit.solution("pf.plot_residuals"), found[name].values.ravel()
    problem, known = solution.problem, np.isfinite(values)
    with quietly():
        if Response(problem.binding, name, problem.parameters.values(solution.x)).is_series:
            y = problem.binding.responses[name]
            across, label = np.roll(y, 1, axis=-1), "previous value"
        else:
            # A mean that follows the groups' modes would share their noise with the residuals.
            centred = Covariates(problem).group_effects([])
            across, label = fitted_mean(solution, name, centred), "fitted mean"
    figure, axes = panels([name] * 4)
    _normal_quantiles(axes[0], values[known])
    _against(axes[1], np.ravel(across)[known], values[known], label)
    _against(axes[2], np.flatnonzero(known), values[known], "row")
    _autocorrelations(axes[3], values[known])
    figure.suptitle(literal(name))
    return figure
