"""Writes two tables of methods.md from the needs: `uv run python docs/build_methods.py`.

A cell is "no" if the method declares a need that the kind of fit does not meet.
tests/inference/test_method_table.py checks `UNMET` on a fit of each kind, and runs every cell.
"""

import inspect
import re
from pathlib import Path

from pointfit.inference import methods, needs

PAGE = Path(__file__).with_name("methods.md")


def needs_of(*declared):
    return [need for method in declared for need in method.needs]


ROWS = {
    "Observed information": needs_of(methods.OBSERVED_INFORMATION),
    "Expected information": needs_of(methods.EXPECTED_INFORMATION),
    "Outer product": needs_of(methods.OUTER_PRODUCT),
    "Sandwich": needs_of(methods.SANDWICH),
    "Cluster sandwich": needs_of(methods.CLUSTER_SANDWICH),
    "Newey-West": needs_of(methods.NEWEY_WEST),
    "Jackknife, influence": needs_of(methods.JACKKNIFE),
    "Profile": needs_of(methods.PROFILE),
    "Bootstrap of cases": needs_of(methods.CASE_BOOTSTRAP),
    "Parametric bootstrap": needs_of(methods.PARAMETRIC_BOOTSTRAP),
    "Predicted mean": needs_of(methods.PREDICTION_OF_RESPONSES),
    "Predicted observation": needs_of(methods.PREDICTION_OF_RESPONSES),
    "Marginal means and effects": needs_of(methods.AVERAGES, methods.PREDICTION_OF_RESPONSES),
    "Residuals": needs_of(methods.RESIDUALS),
    "Tests by term": needs_of(methods.ANOVA),
    "Likelihood-ratio test": needs_of(methods.LR_TEST),
    "Wald test": needs_of(methods.WALD_TEST),
    "Score test": needs_of(methods.SCORE_TEST, methods.SCORE_TEST_NULL),
    "Information-matrix test": needs_of(methods.INFORMATION_TEST),
    "AIC and BIC": [needs.true_likelihood],
    "Leave-one-out": needs_of(methods.LEAVE_ONE_OUT),
    "Evidence": needs_of(methods.EVIDENCE),
    "Posterior comparison": needs_of(methods.POSTERIOR_COMPARISON, methods.POSTERIOR_SAMPLE),
}

FLAT = {needs.proper_priors}
IRREGULAR = {*FLAT, needs.regular, needs.smooth_maximum}
UNMET = {
    "MLE": FLAT,
    "MAP": {needs.no_priors},
    "Jeffreys": {*FLAT, needs.no_priors},
    "Weights": {*FLAT, needs.unweighted},
    "Survey": {*FLAT, needs.unweighted, needs.true_likelihood},
    "Boundary": IRREGULAR,
    "Infinite": {*IRREGULAR, needs.proper_posterior},
    "Ridge": {*IRREGULAR, needs.proper_posterior},
    "Kinks": {*IRREGULAR, needs.no_kinks},
    "Effects": {*FLAT, needs.no_effects},
    "REML": {*FLAT, needs.no_effects, needs.enough_groups},
    "Summed": {*FLAT, needs.nothing_summed},
    "Joint": {*FLAT, needs.independent_rows},
    "Potential": {*FLAT, needs.simulable, needs.observed_variable},
    "Dask": {*FLAT, needs.in_memory},
}

NEEDS = list(dict.fromkeys(need for row in ROWS.values() for need in row))


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def page():
    cells = [
        [name, *("no" if unmet.intersection(row) else "yes" for unmet in UNMET.values())]
        for name, row in ROWS.items()
    ]
    users = [
        [inspect.getdoc(need).rstrip("."), ", ".join(name for name in ROWS if need in ROWS[name])]
        for need in NEEDS
    ]
    text = PAGE.read_text(encoding="utf-8")
    for header, rows in ((["Method", *UNMET], cells), (["Need", "Methods"], users)):
        old = re.search(rf"^\| {header[0]} \| {header[1]} \|.*\n(\|.*\n)+", text, re.MULTILINE)
        text = text.replace(old[0], table(header, rows))
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
