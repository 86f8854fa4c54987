"""How results print, as text and in a notebook. Names and labels are always escaped in HTML."""

import html
import textwrap

import pandas as pd

from pointfit.errors import listing
from pointfit.estimation.result import Fit, as_html, as_text
from pointfit.inference.posterior import PosteriorComparison
from pointfit.report.summary import default_names, summary

_MOST_ROWS = 60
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
    priors = [f"used for {listing(about.priors_used)}"] if about.priors_used else []
    priors += [f"dropped for {listing(about.priors_dropped)}"] if about.priors_dropped else []
    lines = {
        "Objective": "MLE (maximum likelihood)"
        if fit.objective == "MLE"
        else "MAP (posterior mode)",
        "Likelihood": given if fit.conditional else f"joint, of {modelled}",
        "Priors": "; ".join(priors) or "all flat",
        "Fixed": listing(about.fixed),
        "Integrated": about.integrated and f"{listing(about.integrated)}, by {about.method}",
        "Fit": f"n = {fit.nobs:.10g}, df = {fit.df:g}, log-likelihood = {fit.loglik:.3f}, "
        f"AIC = {fit.aic:.2f}, BIC = {fit.bic:.2f}",
        "Verdict": fit.status,
    }
    return {key: str(line) for key, line in lines.items() if line}


def _rows(fit: Fit) -> pd.DataFrame:
    names = default_names(fit, effects=False)
    return summary(fit, var_names=names) if names else pd.DataFrame()


def _number(value: float) -> str:
    return f"{value:.5g}"


def _text_table(rows: pd.DataFrame) -> str:
    return rows.to_string(
        max_rows=_MOST_ROWS,
        float_format=_number,
        formatters={"z": "{:.2f}".format, "p": "{:.3g}".format},
    )


def _html_table(rows: pd.DataFrame) -> str:
    return rows.to_html(max_rows=_MOST_ROWS, float_format=_number, escape=True)


def _paragraphs(texts: list[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


@as_text.register
def _fit_text(fit: Fit) -> str:
    header = [f"{key + ':':<12}{line}" for key, line in _header(fit).items()]
    findings = [
        textwrap.fill(str(f), 100, initial_indent="  - ", subsequent_indent="    ")
        for f in fit.findings
    ]
    return "\n".join([*header, *findings, "", _text_table(_rows(fit))])


@as_html.register
def _fit_html(fit: Fit) -> str:
    cell = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
    header = "".join(cell.format(key, html.escape(line)) for key, line in _header(fit).items())
    findings = _paragraphs(list(map(str, fit.findings)))
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{header}</table>{findings}{_html_table(_rows(fit))}</div>'


@as_text.register
def _comparison_text(comparison: PosteriorComparison) -> str:
    return f"{_text_table(comparison.table[_COMPARED])}\n\n{comparison.verdict}"


@as_html.register
def _comparison_html(comparison: PosteriorComparison) -> str:
    body = _html_table(comparison.table[_COMPARED]) + _paragraphs(comparison.verdict.splitlines())
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
