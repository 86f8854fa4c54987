"""The table of estimates."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pointfit.errors import ModelError, listing
from pointfit.inference.bootstrap import Bootstrap
from pointfit.inference.covariance import Covariance, chosen
from pointfit.inference.profile import Profile
from pointfit.inference.quantities import resolve
from pointfit.inference.uncertainty import Uncertainty, table, wald_interval
from pointfit.model.inputs.labels import Axes
from pointfit.numerics.types import Array
from pointfit.objective.request import names_in
from pointfit.optimize.progress import progress
from pointfit.result import Fit


def require_fit(fit: object, caller: str) -> None:
    if not isinstance(fit, Fit):
        raise ModelError(f"{caller} needs the result of pf.fit, not a {type(fit).__name__}.")


def default_names(fit: Fit, effects: bool = True, largest: int = 100) -> list[str]:
    """REML's coefficients, the other free variables, and the Deterministics that are small."""
    about = fit.description

    def is_listed(name: str) -> bool:
        if name in about.parameters or name in about.integrated:
            return effects or name in about.parameters
        return fit.estimate[name].size <= largest and (effects or name not in about.by_effect)

    others = (name for name in map(str, fit.estimate) if name not in about.coefficients)
    return [*about.coefficients, *filter(is_listed, others)]


def summary(
    fit: Fit,
    using: Uncertainty | None = None,
    ci_prob: float | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """A table by label of `estimate`, `se`, `lower`, `upper`, `z` and `p`.

    Wald intervals are taken on the log or logit scale of a bounded value, so they stay inside its
    support; `z` and `p` test against zero, and are NaN where zero is not inside the support.
    Under REML or with a jackknife there is also `df`, and `z` is then Student's t.

    Parameters
    ----------
    using : Covariance, Profile or Bootstrap, optional
        The source of the errors and intervals. A profile gives the rows that it covers.
    ci_prob : float, optional
        By default 0.95, or the level at which a profile was computed.
    var_names : list of str, optional
        Names or labels. By default, the free variables and Deterministics of up to 100 values.
    """
    require_fit(fit, "pf.summary")
    names = default_names(fit) if var_names is None else list(names_in(var_names))
    if not names:
        nothing = np.empty(0)
        return table([], nothing, nothing, (nothing, nothing), (nothing, nothing))
    if using is None:
        return pd.concat([_wald_rows(fit, n, 0.95 if ci_prob is None else ci_prob) for n in names])
    is_whole_profile = isinstance(using, Profile) and var_names is None
    if isinstance(using, Uncertainty) and not using.has_model:
        found = _pickled_rows(fit, using, None if is_whole_profile else names, ci_prob)
    else:
        using = chosen(fit, using)
        with progress("Summary", True):
            if isinstance(using, Profile) and is_whole_profile:
                quantities = using.quantities
            else:
                quantities = resolve(fit.solution("A summary"), names, "var_names")
            found = using.tabulate(quantities, ci_prob)
    if isinstance(using, Bootstrap) and set(using.counts) - {fit.status}:
        found.columns.name = f"refits: {using.tally}"
    return found


def _pickled_rows(
    fit: Fit, using: Uncertainty, names: list[str] | None, ci_prob: float | None
) -> pd.DataFrame:
    """From the numbers that a pickle keeps; `names` is None for all that it has."""
    own, free = using.fit, list(fit.description.parameters)
    is_same = (own.description, own.logp) == (fit.description, fit.logp)
    if not (is_same and own.estimate[free].equals(fit.estimate[free])):
        raise ModelError("`using` was computed from another fit.")
    ci_prob = using.ci_prob if ci_prob is None else ci_prob
    if isinstance(using, Covariance):
        return pd.concat([_wald_rows(fit, name, ci_prob, using) for name in names or ()])
    labels = [label for name in names or () for label in recorded(fit, name)[0]]
    rows = vars(using).get("rows")
    if rows is None or ci_prob != using.ci_prob or not set(labels).issubset(rows.index):
        raise ModelError(
            f"`using` was pickled, and keeps only the {using.ci_prob:.0%} intervals that it had. "
            "Anything else needs the model: compute it again from a fit that has one."
        )
    return rows.copy() if names is None else rows.loc[labels]


def recorded(
    fit: Fit, label: str, errors: xr.Dataset | None = None
) -> tuple[list[str], Array, Array, tuple[Array, Array]]:
    """The labels, estimates, errors and supports of a variable or one of its elements.

    They come from the fit's own Datasets, so a fit that was loaded without its model has them too.
    """
    errors = fit.se if errors is None else errors
    for name in [label] if label in fit.estimate else fit.estimate:
        axes = Axes.of_array(fit.estimate[name])
        position = None if name == label else axes.find(label)
        if name == label or position is not None:
            rows = slice(None) if position is None else slice(position, position + 1)
            estimate, se, low, high = (
                own[name].values.ravel()[rows]
                for own in (fit.estimate, errors, fit.lower_bound, fit.upper_bound)
            )
            return axes.labels[rows], estimate, se, (low, high)
    owner = fit.estimate.get(label.partition("[")[0])
    known = listing(fit.estimate if owner is None else Axes.of_array(owner).labels, 12)
    raise ModelError(f"`var_names` names `{label}`, which the fit does not have. It has: {known}.")


def _wald_rows(
    fit: Fit, label: str, ci_prob: float, using: Covariance | None = None
) -> pd.DataFrame:
    source = fit if using is None else using
    labels, estimate, se, support = recorded(fit, label, source.se)
    degrees = vars(source).get("t_df")  # an older pickle has none
    df = None if degrees is None else recorded(fit, label, degrees)[2]
    interval = wald_interval(estimate, se, support, ci_prob, df)
    return table(labels, estimate, se, interval, support, df)
