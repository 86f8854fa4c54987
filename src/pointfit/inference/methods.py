"""The methods of inference, each with what it needs of a fit.

A method calls `check` once, before any work. The tables in docs/methods.md are written from these
declarations by docs/build_methods.py.
"""

from dataclasses import dataclass

from pointfit.diagnose.sandwich import WITHOUT_UNITS
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference import needs
from pointfit.inference.needs import Need
from pointfit.inference.quantities import solution_of
from pointfit.result import Fit


@dataclass(frozen=True)
class Method:
    """`subject` begins the message of a refusal, and `instead` ends it."""

    subject: str
    needs: tuple[Need, ...] = ()
    instead: str = ""

    def check(self, fit: Fit) -> Solution:
        """The solution behind the fit, or a ModelError for the first need that it does not meet."""
        solution = solution_of(fit, self.subject)
        self.require_needs(fit)
        return solution

    def require_needs(self, fit: Fit) -> None:
        """As `check`, for a fit whose data are already known to be unchanged."""
        for need in self.needs:
            if (reason := need(fit)) is not None:
                raise ModelError(f"{self.subject} {reason} {self.instead}".rstrip())


# Scores by cluster need independent units. Scores by unit must also know which those are.
_CLUSTER_SCORES = (needs.independent_rows, needs.enough_groups)
_UNIT_SCORES = (*_CLUSTER_SCORES, needs.known_units)
_SIMULATION = (needs.in_memory, needs.simulable)

OBSERVED_INFORMATION = Method("A covariance")
EXPECTED_INFORMATION = Method(
    "The expected information",
    (needs.true_likelihood, *_SIMULATION),
    'Use kind="observed" or "sandwich".',
)
OUTER_PRODUCT = Method("The outer product", (needs.true_likelihood, *_UNIT_SCORES), WITHOUT_UNITS)
SANDWICH = Method("A sandwich", _UNIT_SCORES, WITHOUT_UNITS)
CLUSTER_SANDWICH = Method("A cluster sandwich", _CLUSTER_SCORES, WITHOUT_UNITS)
NEWEY_WEST = Method(
    "A sandwich with `lags`",
    (needs.in_memory, needs.unweighted, needs.no_effects, *_UNIT_SCORES, needs.one_table),
    "Use the observed information or pf.profile.",
)

_LEAVING_OUT = (needs.in_memory, needs.residual_variation, needs.no_kinks, needs.independent_rows)
JACKKNIFE = Method(
    "A jackknife",
    (*_LEAVING_OUT, needs.exchangeable_units, needs.known_units),
    'Use pf.bootstrap, or kind="sandwich".',
)
CLUSTER_JACKKNIFE = Method(JACKKNIFE.subject, _LEAVING_OUT, JACKKNIFE.instead)

PROFILE = Method("A profile", (needs.true_likelihood, needs.residual_variation))

_RESAMPLING = (needs.residual_variation, needs.no_effects, needs.independent_rows)
CASE_BOOTSTRAP = Method(
    "A bootstrap of cases",
    (*_RESAMPLING, needs.exchangeable_units, needs.known_units),
    WITHOUT_UNITS,
)
CLUSTER_BOOTSTRAP = Method("A bootstrap of clusters", _RESAMPLING, WITHOUT_UNITS)
PARAMETRIC_BOOTSTRAP = Method(
    "A parametric bootstrap",
    (needs.residual_variation, *_SIMULATION, needs.unweighted),
    'Use kind="cases".',
)
_SKEWNESS = (needs.in_memory, needs.independent_rows, needs.several_units)
BCA = Method('interval="bca"', (*_SKEWNESS, needs.known_units), 'Use interval="percentile".')
CLUSTER_BCA = Method(BCA.subject, _SKEWNESS, BCA.instead)

PREDICTION = Method("pf.predict", (needs.nothing_summed,))
PREDICTION_OF_RESPONSES = Method(
    PREDICTION.subject,
    (*PREDICTION.needs, needs.observed_variable),
    "Name Deterministics in `var_names`.",
)

AVERAGES = Method("An average of predictions", (needs.in_memory, needs.nothing_summed))

RESIDUALS = Method("pf.residuals", (needs.in_memory, needs.observed_variable))
SIMULATION = Method("pf.simulate", (*_SIMULATION, needs.observed_variable))

ANOVA = Method("pf.anova", (needs.in_memory, needs.nothing_summed), "Use pf.wald_test.")
LR_TEST = Method(
    "A likelihood-ratio test", (needs.true_likelihood, needs.no_priors), "Or use pf.wald_test."
)
WALD_TEST = Method("A Wald test")
SCORE_TEST = Method(
    "A score test", (needs.true_likelihood, needs.no_priors), "Or use pf.wald_test."
)
SCORE_TEST_NULL = Method(
    "Under the null, a score test", (needs.no_priors, needs.smooth_maximum), "Use pf.lr_test."
)
INFORMATION_TEST = Method(
    "The information-matrix test",
    (
        needs.in_memory,
        needs.no_priors,
        needs.regular,
        needs.unweighted,
        *_UNIT_SCORES,
        needs.simulable,
    ),
)

TIC = Method("TIC", _UNIT_SCORES)
LEAVE_ONE_OUT = Method(
    "Leave-one-out",
    (
        needs.in_memory,
        needs.regular,
        needs.true_likelihood,
        needs.no_effects,
        needs.independent_rows,
    ),
    'Use loo="posterior", or compare by AIC.',
)
POSTERIOR_LEAVE_ONE_OUT = Method(
    LEAVE_ONE_OUT.subject,
    (needs.in_memory, needs.true_likelihood, needs.independent_rows),
    "Compare by AIC.",
)
EVIDENCE = Method(
    "The evidence",
    (needs.true_likelihood, needs.proper_priors, needs.density_of_fixed),
    "Change that, or use BIC from pf.compare.",
)
POSTERIOR_COMPARISON = Method("pf.compare_posterior", (needs.in_memory, needs.true_likelihood))
POSTERIOR_SAMPLE = Method(
    "The sampler", (needs.in_memory, needs.true_likelihood, needs.proper_posterior)
)
