"""The table of estimates."""

from typing import Any

import pandas as pd

from pointfit.errors import ModelError, listing
from pointfit.estimation.progress import progress
from pointfit.estimation.result import Fit
from pointfit.graph.labels import Axes
from pointfit.inference.bootstrap import Bootstrap
from pointfit.inference.covariance import chosen
from pointfit.inference.profile import Profile
from pointfit.inference.quantities import resolve
from pointfit.inference.uncertainty import Uncertainty, table, wald_interval
from pointfit.objective.request import names_in

_SMALL = 100


def default_names(fit: Fit, effects: bool = True) -> list[str]:
    """The free variables, and the Deterministics that are small."""
    own, integrated = fit.description.parameters, fit.description.integrated
    names = [str(name) for name in fit.estimate]
    return [
        n
        for n in names
        if n in own or (effects if n in integrated else fit.estimate[n].size <= _SMALL)
    ]


def summary(
    fit: Fit,
    using: Uncertainty | None = None,
    ci_prob: float | None = None,
    *,
    var_names: Any = None,
) -> pd.DataFrame:
    """A table by label of `estimate`, `se`, `lower`, `upper`, `z` and `p`.

    Wald intervals are taken on the log or logit scale of a bounded value, so they stay inside its
    support; `z` and `p` test against zero, and are NaN where zero is not inside the support.

    Parameters
    ----------
    using : Covariance, Profile or Bootstrap, optional
        The source of the errors and intervals. A profile gives the rows that it covers.
    ci_prob : float, optional
        By default 0.95, or the level at which a profile was computed.
    var_names : list of str, optional
        Names or labels. By default, the free variables and Deterministics of up to 100 values.
    """
    if not isinstance(fit, Fit):
        raise ModelError(f"pf.summary needs the result of pf.fit, not a {type(fit).__name__}.")
    names = default_names(fit) if var_names is None else list(names_in(var_names))
    if using is None:
        return pd.concat(
            [_own_rows(fit, name, 0.95 if ci_prob is None else ci_prob) for name in names]
        )
    using = chosen(fit, using)
    with progress("Summary", True):
        profiled = isinstance(using, Profile) and var_names is None
        quantities = (
            using.quantities if profiled else resolve(fit.solution("A summary"), names, "var_names")
        )  # type: ignore[attr-defined]
        found = using.tabulate(quantities, ci_prob)
    if isinstance(using, Bootstrap) and set(using.counts) - {fit.status}:
        found.columns.name = f"refits: {using.tally}"
    return found


def _own_rows(fit: Fit, label: str, ci_prob: float) -> pd.DataFrame:
    """From the fit's own Datasets, so that a fit loaded without its model has them too."""
    for name in [label] if label in fit.estimate else fit.estimate:
        axes = Axes.of_array(fit.estimate[name])
        position = None if name == label else axes.find(label)
        if name == label or position is not None:
            estimate, se, *bounds = (
                own[name].values.ravel()
                for own in (fit.estimate, fit.se, fit.lower_bound, fit.upper_bound)
            )
            support = bounds[0], bounds[1]
            rows = table(
                axes.labels, estimate, se, wald_interval(estimate, se, support, ci_prob), support
            )
            return rows if position is None else rows.iloc[[position]]
    raise ModelError(
        f"`var_names` names `{label}`, which the fit does not have. It has: {listing(fit.estimate, 12)}."
    )
