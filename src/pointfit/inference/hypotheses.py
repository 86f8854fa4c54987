"""Likelihood-ratio, Wald and score tests of q restrictions.

Under the null each statistic is chi-squared with q degrees of freedom:

    likelihood ratio   2 (l_large - l_small)
    Wald               d' V^-1 d, for the estimates' distance d from the null and their covariance V
    score              g' I^-1 g, for the gradient g and the information I at the null's maximum
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import pointfit.tolerances as tol
from pointfit.diagnose.information import expected_information, transform_curvature
from pointfit.errors import ModelError, listing
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.boundaries import boundary_parameters
from pointfit.inference.covariance import chosen
from pointfit.inference.nesting import require_comparable, restrictions
from pointfit.inference.quantities import Quantity, resolve
from pointfit.inference.uncertainty import Uncertainty
from pointfit.maximisation import refit
from pointfit.model.inputs.arguments import by_name, in_shape
from pointfit.model.inputs.frames import read_numbers
from pointfit.model.parameters import EDGE
from pointfit.numerics.symmetric import inverse_root
from pointfit.numerics.types import Array, dense
from pointfit.objective.problem import Problem
from pointfit.objective.request import names_in
from pointfit.optimize.first_point import restrict_problem
from pointfit.optimize.progress import progress
from pointfit.result import Fit
from pointfit.terms.base import refuse_if_too_dense

_SIMULATIONS = 200  # data sets for an expected information, as in pf.covariance


@dataclass(frozen=True)
class TestResult:
    """A test's `statistic`, degrees of freedom `df` and `pvalue`, and its `method` in words.

    An F test, as under REML or with a jackknife, also has `df_denominator`.
    """

    __test__ = False  # not a class for pytest to collect

    statistic: float
    df: int
    pvalue: float
    method: str
    df_denominator: float | None = None

    def __str__(self) -> str:
        value = f"statistic {self.statistic:.5g}, df {self.df}"
        if self.df_denominator is not None:
            value = f"F {self.statistic:.5g}, df {self.df} and {self.df_denominator:.4g}"
        p = f"= {self.pvalue:.4g}" if self.pvalue else "< 1e-300"
        return f"{self.method}: {value}, p {p}"


def _chi_squared(statistic: float, df: int, method: str) -> TestResult:
    return TestResult(statistic, df, float(stats.chi2.sf(statistic, df)), method)


def lr_test(small: Fit, large: Fit) -> TestResult:
    """Test a model against a larger one that contains it.

    When the null lies on a boundary, as a variance of zero does, the p-value comes from the
    half-and-half mixture of chi-squared distributions, which is conservative for several.
    """
    for fit in (small, large):
        methods.LR_TEST.check(fit)
    require_comparable([small, large])
    df, statistic = round(large.df - small.df), 2 * (large.loglik - small.loglik)
    if df < 1 or not -tol.SAME_LOGLIK < statistic < np.inf:
        raise ModelError(
            f"The first fit (df {small.df:g}, log-likelihood {small.loglik:.6g}) must be nested "
            f"in the second (df {large.df:g}, {large.loglik:.6g}). Check the order, or use "
            "pf.compare."
        )
    statistic = statistic if statistic > tol.ZERO_DEVIANCE else 0.0
    with progress("Testing", True):
        edges = boundary_parameters(small, large)
    if not edges:
        return _chi_squared(statistic, df, "Likelihood-ratio test")
    fewer = stats.chi2.sf(statistic, df - 1) if df > 1 else float(statistic == 0)
    pvalue = float(fewer + stats.chi2.sf(statistic, df)) / 2
    return TestResult(
        statistic, df, pvalue, f"Likelihood-ratio test with {listing(edges)} on the boundary"
    )


def wald_test(fit: Fit, hypothesis: Any, using: Uncertainty | None = None) -> TestResult:
    """Test restrictions by their distance from the estimate: by F under REML or a jackknife.

    Parameters
    ----------
    hypothesis
        A dict of values by label, as for `fixed`; or labels or expressions that are zero under
        the null. ``wald_test(small, large)`` tests what `small` holds fixed or leaves out.
    """
    methods.WALD_TEST.check(fit)
    with progress("Testing", True):
        if isinstance(hypothesis, Fit):
            fit, hypothesis = hypothesis, restrictions(fit, hypothesis)
        solution, using = fit.solution("A Wald test"), chosen(fit, using)
        valued = isinstance(hypothesis, Mapping | pd.Series)
        hypothesis = dict(hypothesis.items()) if valued else hypothesis
        quantities = resolve(solution, list(hypothesis) if valued else hypothesis, "hypothesis")
        values = hypothesis.values() if valued else [0.0] * len(quantities)
        targets = np.concatenate(list(map(_target, quantities, values)))
        return wald(using, quantities, targets)


def wald(using: Uncertainty, quantities: list[Quantity], targets: Array) -> TestResult:
    """Chi-squared; or F, the same over its degrees of freedom, where errors have a t."""
    (statistic, df), method = using.distance(quantities, targets), f"Wald test ({using.kind})"
    if (denominator := using.denominator(quantities)) is None:
        return _chi_squared(statistic, df, method)
    if np.isinf(denominator):
        return TestResult(statistic / df, df, float(stats.chi2.sf(statistic, df)), method, np.inf)
    pvalue = float(stats.f.sf(statistic / df, df, denominator))
    return TestResult(statistic / df, df, pvalue, method, denominator)


def _target(quantity: Quantity, value: object) -> Array:
    given, labels = read_numbers(value, "`hypothesis`"), quantity.labels
    axes = quantity.solution.problem.parameters.axes.get(quantity.name or "")
    is_labelled = any(part is not None for part in given.labels + given.dims)
    if is_labelled and axes is not None and axes.size == len(labels):
        target = in_shape(given, axes, "hypothesis").ravel()
    else:
        target = np.ravel(given.values).astype(float)
    if len(target) not in (1, len(labels)):
        raise ModelError(f"`hypothesis` has {len(target)} values for {listing(labels)}.")
    low, high = quantity.bounds()
    if not np.all((low < target) & (target < high)):
        raise ModelError(
            f"The null for {listing(labels)} is not inside its support, where a Wald test does "
            "not hold. Use pf.lr_test."
        )
    return quantity.near_estimate(np.broadcast_to(target, len(labels)))


def score_test(
    fit: Fit, hypothesis: Any = None, *, kind: str = "observed", random_seed: Seed = None
) -> TestResult:
    """Test restrictions by the slope of the likelihood where they hold.

    Parameters
    ----------
    hypothesis : optional
        By default, whatever `fit` holds fixed. Or a dict of values or list of zeros by label,
        to be imposed on `fit`; or a larger fit, as in ``score_test(small, large)``.
    kind : {"observed", "expected"}
        The information that scales the slope.
    """
    methods.SCORE_TEST.check(fit)
    if kind not in ("observed", "expected"):
        raise ModelError(f'`kind` must be "observed" or "expected", not {kind!r}.')
    with progress("Testing", True):
        if isinstance(hypothesis, Fit):
            require_comparable([fit, hypothesis])
            fit, hypothesis = hypothesis, restrictions(fit, hypothesis)
        problem, null_fit = _under_null(fit, hypothesis)
        null = methods.SCORE_TEST_NULL.check(null_fit)
        restricted, x = restrict_problem(problem, null.maximum.x), null.maximum.x
        df = len(restricted.free) - len(null.restricted.free)
        if df < 1:
            raise ModelError(
                "There is nothing to test: give a `hypothesis`, or a fit with `fixed` values."
            )
        on_edge = np.abs(x[restricted.free][restricted.is_log_scale]).max(initial=0) >= EDGE - 1
        if on_edge or problem.assembly.used:
            raise ModelError(
                "A score test needs a null inside the support, on values that have no prior. "
                "Use pf.lr_test."
            )
        refuse_if_too_dense(len(restricted.free))
        at, tangent = restricted(x[restricted.free], 2), dense(restricted.tangent(x))
        if kind == "expected":
            information = expected_information(
                null, tangent, _SIMULATIONS, generator(random_seed)
            ).mean(0)
        else:
            gradient = np.zeros(len(x))
            gradient[restricted.free] = at.gradient
            information = transform_curvature(problem, x, gradient, tangent) - dense(at.hessian)
        root, is_positive = inverse_root(information, tol.SINGULAR_INFORMATION)
        if not is_positive.all():
            raise ModelError(
                "The information is not positive definite under the null. Use pf.lr_test"
                + (' or kind="expected".' if kind == "observed" else ".")
            )
        return _chi_squared(float(np.sum((at.gradient @ root) ** 2)), df, f"Score test ({kind})")


def _under_null(fit: Fit, hypothesis: Any) -> tuple[Problem, Fit]:
    """The problem without the restrictions, and the maximum with them."""
    solution = fit.solution("A score test")
    problem = solution.problem
    held = problem.request.fixed
    if hypothesis is None:
        discrete = {n for n, rv in problem.graph.unknowns.items() if rv.is_discrete}
        return problem.with_request(fixed={n: held[n] for n in discrete & set(held)}), fit
    if not isinstance(hypothesis, Mapping | pd.Series):
        if callable(hypothesis):
            raise ModelError("A score test takes labels. Make the expression a Deterministic.")
        hypothesis = dict.fromkeys(names_in(hypothesis), 0.0)
    narrow = problem.with_request(fixed={**held, **by_name(hypothesis)})
    return problem, refit(narrow, solution.maximum.x, solution.initial)
