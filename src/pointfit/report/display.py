"""How results print, as text and in a notebook. Names and labels are always escaped in HTML."""

import html
import textwrap

import numpy as np
import pandas as pd

from pointfit.errors import listing
from pointfit.inference.posterior import PosteriorComparison
from pointfit.model.inputs.labels import Axes
from pointfit.report.numbers import readable
from pointfit.report.summary import default_names, summary
from pointfit.result import Fit, as_html, as_text

_MOST_ROWS = 60
_FIGURE_SPACE = "\N{FIGURE SPACE}"  # as wide as a digit, and not collapsed by a browser
_SHORT = 20  # a longer Deterministic, usually one value a row, would bury the parameters
_COMPARED = [
    "estimate",
    "posterior_mean",
    "shift",
    "ratio",
    "lower",
    "upper",
    "posterior_lower",
    "posterior_upper",
    "verdict",
]


def _header(fit: Fit) -> dict[str, str]:
    about = fit.description
    modelled = listing(about.modelled)
    given = f"conditional, of {modelled} given {listing(about.conditioned_on)}"
    used = [name for name in about.priors_used if name != "Jeffreys" or name in fit.estimate]
    priors = [f"used for {listing(used)}"] if used else []
    priors += ["Jeffreys penalty"] if len(used) < len(about.priors_used) else []
    priors += [f"dropped for {listing(about.priors_dropped)}"] if about.priors_dropped else []
    objective = "MLE (maximum likelihood)" if fit.objective == "MLE" else "MAP (posterior mode)"
    if about.restricted_df:
        objective = "REML (restricted maximum likelihood)"
        objective = objective if fit.objective == "MLE" else "MAP of the REML likelihood"
    effects = [name for name in about.integrated if name not in about.coefficients]
    sizes = f"n = {fit.nobs:.10g}, df = {fit.df:g}"
    criteria = f"log-likelihood = {fit.loglik:z.3f}, AIC = {fit.aic:.2f}, BIC = {fit.bic:.2f}"
    lines = {
        "Objective": objective,
        "Likelihood": given if fit.conditional else f"joint, of {modelled}",
        "Priors": "; ".join(priors) or "all flat",
        "Fixed": listing(about.fixed),
        "Integrated": effects and f"{listing(effects)}, by {about.method}",
        "Weights": about.is_sampled and "sampling weights, with design-based errors",
        "Fit": sizes if about.is_sampled else f"{sizes}, {criteria}",
        "Verdict": fit.status,
    }
    return {key: str(line) for key, line in lines.items() if line}


def _printed_names(fit: Fit) -> list[str]:
    names = default_names(fit, effects=False, largest=_SHORT)
    # PyMC reports a packed Cholesky factor a second time, as scales and correlations.
    names = [name for name in names if not {f"{name}_stds", f"{name}_corr"} <= set(names)]
    return sorted(names, key=lambda name: _is_correlation(fit, name))


def printed_labels(fit: Fit) -> list[str]:
    return [label for name in _printed_names(fit) for label in _distinct_labels(fit, name)]


def _body(fit: Fit) -> tuple[pd.DataFrame, list[str]]:
    """The table, and a note of anything that it leaves out."""
    names = _printed_names(fit)
    rest = [str(name) for name in fit.estimate if name not in names]
    note = f"Not shown: {listing(rest)}. See pf.summary(fit, var_names=...)."
    return summary(fit, var_names=printed_labels(fit)), [note] if rest else []


def _is_correlation(fit: Fit, name: str) -> bool:
    values = fit.estimate[name].values
    is_square = values.ndim == 2 and len(values) == values.shape[1] > 1
    return is_square and np.allclose(values, values.T) and np.allclose(values.diagonal(), 1)


def _distinct_labels(fit: Fit, name: str) -> list[str]:
    """The whole variable; or, of a correlation matrix, the part below the diagonal."""
    if not _is_correlation(fit, name):
        return [name]
    axes = Axes.of_array(fit.estimate[name])
    return [axes.labels[i] for i in np.flatnonzero(np.tri(axes.shape[0], k=-1))]


def _text_table(rows: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        text = readable(rows).to_string(max_rows=_MOST_ROWS)
    return "\n".join(line.rstrip() for line in text.splitlines())


def _html_table(rows: pd.DataFrame) -> str:
    return readable(rows, _FIGURE_SPACE).to_html(escape=True, max_rows=_MOST_ROWS)


def _paragraphs(texts: list[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


def _literal(body: str) -> str:
    """Keeps a notebook from typesetting what lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


@as_text.register
def _fit_text(fit: Fit) -> str:
    header = [f"{key + ':':<12}{line}" for key, line in _header(fit).items()]
    findings = [
        textwrap.fill(
            str(f), 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
        )
        for f in fit.findings
    ]
    rows, notes = _body(fit)
    return "\n".join([*header, *findings, "", _text_table(rows), *notes])


@as_html.register
def _fit_html(fit: Fit) -> str:
    cell = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
    header = "".join(cell.format(key, html.escape(line)) for key, line in _header(fit).items())
    findings = _paragraphs(list(map(str, fit.findings)))
    rows, notes = _body(fit)
    return _literal(f"<table>{header}</table>{findings}{_html_table(rows)}{_paragraphs(notes)}")


@as_text.register
def _comparison_text(comparison: PosteriorComparison) -> str:
    return f"{_text_table(comparison.table[_COMPARED])}\n\n{comparison.verdict}"


@as_html.register
def _comparison_html(comparison: PosteriorComparison) -> str:
    verdict = _paragraphs(comparison.verdict.splitlines())
    return _literal(_html_table(comparison.table[_COMPARED]) + verdict)
