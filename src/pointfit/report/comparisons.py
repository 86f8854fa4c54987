"""Plots that set several fits side by side. Each returns its Matplotlib figure."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

from pointfit.errors import ModelError, listing
from pointfit.inference.profile import Profile
from pointfit.inference.uncertainty import Uncertainty, critical_value
from pointfit.objective.request import names_in
from pointfit.optimize.progress import quietly
from pointfit.report.canvas import draws_by_label, finite, literal, panels, sample_of
from pointfit.report.summary import recorded, require_fit, summary
from pointfit.result import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ["estimate", "lower", "upper"]
_MOST_ROWS, _MOST_NAMED = 200, 10  # labels that stay legible; colours in Matplotlib's cycle


def plot_forest(results: Any, var_names: Any = None, ci_prob: float = 0.95) -> "Figure":
    """Estimates and intervals of several fits and posteriors, in one ArviZ forest plot.

    The intervals are those of `summary`, and a posterior has its median and equal tails. An
    arrowhead marks an infinite estimate or end; a point with no line has no interval.

    Parameters
    ----------
    results : dict
        By name: a Fit; a Covariance, Profile or Bootstrap, for its intervals; or a posterior from
        `pymc.sample` or `compare_posterior`. A single one needs no dict.
    var_names : list of str, optional
        Names or labels. By default, the variables that the fits maximised.
    """
    named = isinstance(results, Mapping) and not isinstance(results, xr.DataTree)
    tables = _tables(results if named else {"fit": results}, var_names, ci_prob)
    labels = list(dict.fromkeys(label for rows in tables.values() for label in rows.index))
    if len(labels) > _MOST_ROWS:
        raise ModelError(f"This would draw {len(labels)} rows. Choose fewer with `var_names`.")
    exact = np.array([rows.reindex(labels)[_COLUMNS] for rows in tables.values()], float)
    known = finite(exact) if np.isfinite(exact).any() else np.zeros(1)
    margin = 0.1 * (np.ptp(known) or 1.0)
    shown = xr.DataArray(
        exact.clip(known.min() - margin, known.max() + margin),
        {
            "model": list(map(literal, tables)),
            "parameter": list(map(literal, labels)),
            "ci_bound": _COLUMNS,
        },
    ).to_dataset(name="value")
    point = shown.sel(ci_bound="estimate", drop=True).where(np.isfinite(exact[..., 0]))
    height = 1.2 + len(labels) * (0.2 + 0.13 * len(tables))
    with quietly():
        collection = az.plot_forest(
            point.expand_dims(draw=1),
            sample_dims="draw",
            labels=["parameter"],
            backend="matplotlib",
            stats={"twig": shown.sel(ci_bound=["lower", "upper"]), "point_estimate": point},
            visuals={"trunk": False, "twig": {"width": 1.8}, "ticklabels": False},
            figure_kwargs={"figsize": (8, height), "layout": "constrained"},
        )
    figure, (names, ax) = collection.viz["figure"].item(), collection.viz["plot"].values.ravel()
    names.set_axis_off()
    places = collection.get_aes_as_dataset("y")["value"].transpose("model", "parameter").values
    colours = collection.get_aes_as_dataset("color")["mapping"].values
    for model, row, column in np.argwhere(np.isinf(exact)):
        marker = ">" if exact[model, row, column] > 0 else "<"
        end = shown["value"].values[model, row, column]
        ax.plot(end, places[model, row], marker, color=colours[model], markersize=8, zorder=3)
    ax.set_xlabel(f"estimate and {ci_prob:.0%} interval")
    if named:
        handles = [ax.plot([], [], color=colour)[0] for colour in colours]
        figure.legend(
            handles, list(map(literal, tables)), loc="outside upper center", ncols=4, frameon=False
        )
    return figure


def plot_path(
    fits: Mapping[float, Fit], var_names: Any = None, xlabel: str = "prior scale"
) -> "Figure":
    """The coefficient path: each estimate as a prior tightens.

    Parameters
    ----------
    fits : dict
        Fits by the prior's scale, or by any other number that varies between them.
    var_names : list of str, optional
        Names or labels. By default, the variables that were maximised.
    """
    numbers = int | float | np.integer | np.floating
    if not (isinstance(fits, Mapping) and fits and all(isinstance(key, numbers) for key in fits)):
        raise ModelError("pf.plot_path needs fits by number, as in {0.1: fit1, 1.0: fit2}.")
    for fit in fits.values():
        require_fit(fit, "pf.plot_path")
    tables = _tables(dict(sorted(fits.items(), key=lambda item: item[0])), var_names, 0.95)
    path = pd.DataFrame({scale: rows["estimate"] for scale, rows in tables.items()}).T
    figure, (ax,) = panels(["path"])
    figure.set_size_inches(7, 4)
    ax.axhline(0, color="0.7", linewidth=0.8)
    lines = ax.plot(path.index, path.to_numpy(), marker=".")
    ax.set(xlabel=literal(xlabel), ylabel="estimate", xscale="log" if min(fits) > 0 else "linear")
    # More names than colours would mislead, so the legend keeps the largest coefficients.
    named = np.sort(np.argsort(-path.abs().max().to_numpy())[:_MOST_NAMED])
    for i, line in enumerate(lines):
        line.set(
            color=f"C{named.searchsorted(i)}" if i in named else "0.8", zorder=2 + (i in named)
        )
    names = [literal(path.columns[i]) for i in named]
    figure.legend([lines[i] for i in named], names, loc="outside right upper", frameon=False)
    return figure


def _tables(results: Mapping[Any, Any], var_names: Any, ci_prob: float) -> dict[Any, pd.DataFrame]:
    """For each result, the wanted rows that it has."""
    critical_value(ci_prob)
    wanted = _usual(list(results.values())) if var_names is None else names_in(var_names)
    by_result = {
        key: {name: rows for name in wanted if len(rows := _rows(result, name, ci_prob))}
        for key, result in results.items()
    }
    missing = [
        name for name in wanted if not any(name in by_name for by_name in by_result.values())
    ]
    if not wanted or (missing and var_names is not None):
        raise ModelError(f"There is nothing to draw for {listing(missing) or 'these results'}.")
    nothing = pd.DataFrame(columns=_COLUMNS, dtype=float)
    tables = {key: pd.concat([nothing, *by_name.values()]) for key, by_name in by_result.items()}
    return {key: rows[~rows.index.duplicated()] for key, rows in tables.items()}


def _usual(results: Sequence[Any]) -> list[str]:
    fits = [getattr(result, "fit", result) for result in results]
    about = [fit.description for fit in fits if isinstance(fit, Fit)]
    names = [name for own in about for name in (*own.coefficients, *own.parameters)]
    return list(dict.fromkeys(names or [str(n) for result in results for n in sample_of(result)]))


def _rows(result: Any, name: str, ci_prob: float) -> pd.DataFrame:
    if not isinstance(result, Fit | Uncertainty):
        levels = [0.5, 0.5 - ci_prob / 2, 0.5 + ci_prob / 2]
        draws = draws_by_label(sample_of(result), [name])
        quantiles = {
            n: np.quantile(values, levels, method="nearest") for n, values in draws.items()
        }
        return pd.DataFrame.from_dict(quantiles, "index", columns=_COLUMNS)
    fit, using = (result, None) if isinstance(result, Fit) else (result.fit, result)
    labels: list[str] = []
    with suppress(ModelError):  # fits of different models need not share every variable
        labels = recorded(fit, name)[0]
    if isinstance(using, Profile):
        return summary(fit, using, ci_prob).filter(labels, axis="index")[_COLUMNS]
    return summary(fit, using, ci_prob, var_names=[name] if labels else [])[_COLUMNS]
