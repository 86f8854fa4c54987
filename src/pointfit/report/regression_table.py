"""Several fits side by side, as a paper shows them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pointfit.errors import ModelError, listing
from pointfit.inference.uncertainty import Uncertainty
from pointfit.model.inputs.labels import Axes
from pointfit.objective.request import names_in
from pointfit.report.display import printed_labels
from pointfit.report.numbers import number
from pointfit.report.summary import summary
from pointfit.result import Fit

_DIGITS = 3
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
)
_MARKDOWN = str.maketrans({c: f"\\{c}" for c in "\\`*_[]<>|$&~"})


class Table(pd.DataFrame):
    """A frame of text whose LaTeX and Markdown keep every name as text, which pandas' do not."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def to_latex(self, *args: object, **options: object) -> str | None:  # type: ignore[override]
        def escaped(text: object) -> str:
            own = str(text).translate(_LATEX)
            return "{}" + own if own.startswith(("[", "*")) else own  # not an option of \\

        frame = pd.DataFrame(self)
        if "escape" not in options:
            frame = frame.map(escaped).rename(index=escaped, columns=escaped)
            options |= {"escape": False}
        return frame.to_latex(*args, **options)  # type: ignore[call-overload]

    def to_markdown(self, *args: object, **options: object) -> str | None:  # type: ignore[override]
        def escaped(text: object) -> str:
            return str(text).translate(_MARKDOWN)

        frame = pd.DataFrame(self).rename(index=escaped, columns=escaped)
        options = {"disable_numparse": True} | options  # which would drop the zero of 1.50
        return frame.to_markdown(*args, **options)  # type: ignore[call-overload]


def _has(fit: Fit, label: str) -> bool:
    arrays = fit.estimate.values()
    return label in fit.estimate or any(Axes.of_array(a).find(label) is not None for a in arrays)


def _is_unbounded(fit: Fit) -> set[str]:
    """The labels of the free variables that may take any value."""
    names = (*fit.description.coefficients, *fit.description.parameters)
    return {
        label
        for name in names
        if np.isinf(fit.lower_bound[name]).all() and np.isinf(fit.upper_bound[name]).all()
        for label in Axes.of_array(fit.estimate[name]).labels
    }


def _cell(row: pd.Series, has_interval: bool) -> str:
    estimate = number(row["estimate"], _DIGITS)
    if not row["se"] > 0:
        return estimate
    if has_interval:
        return f"{estimate} [{number(row['lower'], _DIGITS)}, {number(row['upper'], _DIGITS)}]"
    return f"{estimate} ({number(row['se'], _DIGITS)})"


def _footer(fit: Fit) -> dict[str, str]:
    about = fit.description
    figures = {"log-likelihood": fit.loglik, "AIC": fit.aic, "BIC": fit.bic}
    return {
        "method": "REML" if about.restricted_df else fit.objective,
        "n": f"{fit.nobs:.10g}",
        **{k: f"{v:z.1f}" for k, v in figures.items() if not (about.is_sampled or math.isnan(v))},
        **({} if fit.status == "regular" else {"verdict": fit.status}),
    }


def table(
    fits: Mapping[str, Fit],
    exponentiate: bool = False,
    *,
    var_names: str | Sequence[str] | None = None,
    using: Mapping[str, Uncertainty] | None = None,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """A column of text for each fit, as "estimate (error)", ready for `to_latex` or `to_html`.

    Parameters
    ----------
    exponentiate : bool
        Show odds, rate or hazard ratios, as "ratio [lower, upper]". A bounded parameter such as
        a scale is left as it is.
    var_names : list of str, optional
        By default, what each fit prints.
    using : dict, optional
        The source of the errors, by the name of the fit.
    ci_prob : float, optional
        Show intervals at this level in place of errors.
    """
    if not (isinstance(fits, Mapping) and fits and all(isinstance(f, Fit) for f in fits.values())):
        raise ModelError('pf.table needs fits by name, as in {"small": fit1, "large": fit2}.')
    if not isinstance(using := using or {}, Mapping) or using.keys() - fits.keys():
        raise ModelError(f"`using` needs a dict by the names of the fits: {listing(fits)}.")
    wanted = None if var_names is None else names_in(var_names)
    if unknown := [s for s in wanted or () if not any(_has(fit, s) for fit in fits.values())]:
        raise ModelError(f"`var_names` names {listing(unknown)}, which none of the fits has.")
    columns, ratios = {}, set[str]()
    for name, fit in fits.items():
        labels = printed_labels(fit) if wanted is None else [s for s in wanted if _has(fit, s)]
        rows, unbounded = (
            summary(fit, using.get(name), ci_prob, var_names=labels),
            _is_unbounded(fit),
        )
        if exponentiate:
            with np.errstate(over="ignore"):
                ends = rows.index.isin(unbounded), ["estimate", "lower", "upper"]
                rows.loc[ends] = np.exp(rows.loc[ends])
        has_interval, ratios = exponentiate or ci_prob is not None, ratios | unbounded
        columns[name] = {label: _cell(row, has_interval) for label, row in rows.iterrows()}
    # Coefficients first, wherever they first appear.
    order = sorted(pd.DataFrame(columns).index, key=lambda label: label not in ratios)
    footer = pd.DataFrame({name: _footer(fit) for name, fit in fits.items()})
    return Table(pd.concat([pd.DataFrame(columns).loc[order], footer]).fillna(""))
