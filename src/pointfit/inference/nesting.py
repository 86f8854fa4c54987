"""Whether two fits can be compared, and how the smaller sits inside the larger."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError, listing
from pointfit.model.inputs.labels import Axes
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.first_point import fixed_values
from pointfit.result import Fit


def require_comparable(fits: Sequence[Fit]) -> None:
    _require_same_data(fits)
    for a, b in combinations(fits, 2):
        is_same = not (a.fingerprint and b.fingerprint) or a.fingerprint.has_same_design(
            b.fingerprint
        )
        if a.description.restricted_df != b.description.restricted_df or not is_same:
            raise ModelError(
                "REML likelihoods compare only between fits with the same fixed effects. "
                "Use pf.wald_test(small, large) or pf.anova(large), or fit without REML."
            )


def _require_same_data(fits: Sequence[Fit]) -> None:
    for fit in fits:
        if fit.description.is_sampled:
            raise ModelError(
                "A fit with sampling weights has no true likelihood to compare. Use pf.wald_test "
                "or pf.anova on the larger fit."
            )
        if np.isnan(fit.loglik):
            raise ModelError(
                "A fit has no log-likelihood, because a Potential is undeclared. See its findings."
            )
    for a, b in combinations(fits, 2):
        if not _have_same_data(a, b):
            sizes = listing(f"{fit.nobs:g}" for fit in fits)
            raise ModelError(
                f"The fits are to different data (observations or weights differ; n = {sizes}), "
                "so their likelihoods cannot be compared."
            )


def _have_same_data(a: Fit, b: Fit) -> bool:
    """Fits on Dask, and those in older files, have only a digest to go by."""
    is_same = a.description.data_digest == b.description.data_digest
    if a.fingerprint is None or b.fingerprint is None:
        return is_same
    if a.fingerprint.has_potentials or b.fingerprint.has_potentials:
        return not abs(a.nobs - b.nobs) > tol.SAME_NOBS * a.nobs and a.fingerprint.shares_responses(
            b.fingerprint
        )
    same_names = set(a.description.modelled) == set(b.description.modelled)
    return is_same and a.fingerprint.has_same_rows(b.fingerprint, same_names)


def estimates_by_label(fit: Fit) -> dict[str, float]:
    names = (*fit.description.coefficients, *fit.description.parameters)
    arrays = [fit.estimate[name] for name in names]
    return {
        label: value
        for a in arrays
        for label, value in zip(Axes.of_array(a).labels, a.values.ravel(), strict=True)
    }


def held_by_label(solution: Solution) -> dict[str, float]:
    axes = solution.problem.parameters.axes
    return {
        axes[name].labels[i]: v
        for name, held in fixed_values(solution.problem).items()
        for i, v in held.items()
    }


def _at_coefficients(problem: Problem, x: Array) -> float:
    """The log-likelihood, with any coefficients that REML integrates out as they are in `x`."""
    return (problem.without_reml() if problem.reml_names else problem).plain_loglik(x)


def restrictions(small: Fit, large: Fit) -> dict[str, float]:
    """The values at which `large` becomes `small`: what that holds, and zero for what it lacks."""
    _require_same_data([small, large])
    inner, outer = small.solution("This test"), large.solution("This test")
    known, already = estimates_by_label(small), held_by_label(outer)
    null = {
        label: 0.0 for label in estimates_by_label(large) if label not in known
    } | held_by_label(inner)
    null = {label: value for label, value in null.items() if label not in already}
    problem, values = outer.problem, estimates_by_label(large) | known | null
    axes = [problem.parameters.axes[name] for name in (*problem.reml_names, *problem.visible)]
    point = {axis.name: np.reshape([values[s] for s in axis.labels], axis.shape) for axis in axes}
    has_effects = inner.problem.integral is not None
    level = _at_coefficients(inner.problem, inner.x) if has_effects else small.loglik
    try:
        x = problem.parameters.place(
            problem.binding, outer.maximum.x, point, "the smaller fit", edges=True
        )
        nested = abs(_at_coefficients(problem, x) - level) < tol.SAME_LOGLIK
    except ModelError:
        nested = False
    if not (null and nested):
        raise ModelError(
            "The first fit is not the second with some values fixed or zero. State the "
            'restriction on the larger fit, as in (large, {"beta[2]": 0}), or use pf.lr_test.'
        )
    return null
