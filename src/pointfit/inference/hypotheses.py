"""Likelihood-ratio, Wald and score tests."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from pointfit.errors import ModelError, listing
from pointfit.estimation.fitting import Seed, generator, refit
from pointfit.estimation.information import expected_information, inverse_root
from pointfit.estimation.preparation import build_face
from pointfit.estimation.progress import progress
from pointfit.estimation.result import Fit
from pointfit.graph.binding import as_numbers
from pointfit.inference.covariance import chosen
from pointfit.inference.nesting import boundary_parameters, require_comparable, restrictions
from pointfit.inference.quantities import resolve
from pointfit.inference.uncertainty import Uncertainty
from pointfit.numerics.types import dense


@dataclass(frozen=True)
class TestResult:
    """A test's `statistic`, its degrees of freedom `df`, its `pvalue`, and its `method` in words."""

    __test__ = False  # not a class for pytest to collect

    statistic: float
    df: int
    pvalue: float
    method: str

    def __str__(self) -> str:
        return f"{self.method}: statistic {self.statistic:.5g}, df {self.df}, p = {self.pvalue:.4g}"


def _chi_squared(statistic: float, df: int, method: str) -> TestResult:
    return TestResult(statistic, df, float(stats.chi2.sf(statistic, df)), method)


def _require_mle(fit: Fit, test: str) -> None:
    if fit.objective != "MLE":
        raise ModelError(
            f"{test} needs maximum likelihood fits, and this is a MAP (priors on "
            f"{listing(fit.description.priors_used)}). Fit with flat=True, or use pf.log_evidence."
        )


def lr_test(small: Fit, large: Fit) -> TestResult:
    """Test a model against a larger one that contains it.

    When the null lies on a boundary, as a variance of zero does, the p-value comes from the
    half-and-half mixture of chi-squared distributions, which is conservative for several.
    """
    for fit in (small, large):
        _require_mle(fit, "A likelihood-ratio test")
    require_comparable([small, large])
    df, statistic = round(large.df - small.df), 2 * (large.loglik - small.loglik)
    if df < 1 or not -1e-4 < statistic < np.inf:
        raise ModelError(
            f"The first fit (df {small.df:g}, log-likelihood {small.loglik:.6g}) must be nested in the "
            f"second (df {large.df:g}, {large.loglik:.6g}). Check the order, or use pf.compare."
        )
    statistic = statistic if statistic > 1e-7 else 0.0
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
    """Test restrictions by their distance from the estimate.

    Parameters
    ----------
    hypothesis
        A dict of values by label, as for `fixed`; or labels or expressions that are zero under
        the null. ``wald_test(small, large)`` tests what `small` holds fixed or leaves out.
    """
    with progress("Testing", True):
        if isinstance(hypothesis, Fit):
            fit, hypothesis = hypothesis, restrictions(fit, hypothesis)
        solution, using = fit.solution("A Wald test"), chosen(fit, using)
        valued = isinstance(hypothesis, Mapping)
        quantities = resolve(solution, list(hypothesis) if valued else hypothesis, "hypothesis")
        targets = []
        for quantity, value in zip(
            quantities, hypothesis.values() if valued else [0.0] * len(quantities), strict=True
        ):
            target = np.ravel(as_numbers(value, "`hypothesis`")).astype(float)
            if len(target) not in (1, len(quantity.labels)):
                raise ModelError(
                    f"`hypothesis` has {len(target)} values for {listing(quantity.labels)}."
                )
            low, high = quantity.bounds()
            if not np.all((low < target) & (target < high)):
                raise ModelError(
                    f"The null for {listing(quantity.labels)} is not inside its support, where a Wald "
                    "test does not hold. Use pf.lr_test."
                )
            targets.append(np.broadcast_to(target, len(quantity.labels)))
        return _chi_squared(
            *using.distance(quantities, np.concatenate(targets)), f"Wald test ({using.kind})"
        )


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
    _require_mle(fit, "A score test")
    if kind not in ("observed", "expected"):
        raise ModelError(f'`kind` must be "observed" or "expected", not {kind!r}.')
    with progress("Testing", True):
        if isinstance(hypothesis, Fit):
            fit, hypothesis = hypothesis, restrictions(fit, hypothesis)
        null = wide = fit.solution("A score test")
        if hypothesis is None:
            problem = wide.problem.with_request(fixed={})
        else:
            problem, held = wide.problem, wide.problem.request.fixed
            listed = [hypothesis] if isinstance(hypothesis, str) else hypothesis
            added = dict(listed) if isinstance(listed, Mapping) else dict.fromkeys(listed, 0.0)
            narrow = problem.with_request(fixed={**held, **added})
            null = refit(narrow, wide.maximum.x, wide.anchor).solution("A score test")
        face, x = build_face(problem, null.maximum.x), null.maximum.x
        df = len(face.free) - len(null.face.free)
        if df < 1:
            raise ModelError(
                "There is nothing to test: give a `hypothesis`, or a fit with `fixed` values."
            )
        at = face(x[face.free], 2)
        on_edge = np.abs(x[face.free][np.isfinite(face.stride)]).max(initial=0) >= 29
        if on_edge or not null.maximum.is_regular or problem.assembly.used or null.is_kinked:
            raise ModelError(
                "A score test needs a smooth, regular MLE inside the support under the null. Use pf.lr_test."
            )
        information = -dense(at.hessian) + _transform_bend(problem, face, x, at.gradient)
        if kind == "expected":
            information = expected_information(
                null, dense(face.tangent(x)), 200, generator(random_seed)
            ).mean(0)
        try:
            root = inverse_root(information, "")
        except ModelError:
            raise ModelError(
                'The information is not positive definite under the null. Use kind="expected" or pf.lr_test.'
            ) from None
        return _chi_squared(float(np.sum((at.gradient @ root) ** 2)), df, f"Score test ({kind})")


def _transform_bend(problem: Any, face: Any, x: Any, gradient: Any) -> Any:
    """What the transforms add to the Hessian away from a maximum, to leave the natural one."""
    tangent, bend = dense(face.tangent(x)), 0.0
    terms = [problem.quantity(name) for name in problem.visible]
    slopes = np.vstack([term.jacobian(x) @ tangent for term in terms])
    scale = np.linalg.norm(slopes, axis=1) + 1e-300
    pulls = np.linalg.lstsq(slopes.T / scale, gradient)[0] / scale
    for term, pull in zip(
        terms, np.split(pulls, np.cumsum([t.count for t in terms])), strict=False
    ):
        bend = bend + term.evaluate(x, 2, pull, tangent).hessian
    return bend
