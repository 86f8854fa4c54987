"""Whether two fits can be compared, and how the smaller sits inside the larger."""

from collections.abc import Sequence

import numpy as np

from pointfit.errors import ModelError, listing
from pointfit.estimation.preparation import fixed_values
from pointfit.estimation.result import Fit
from pointfit.estimation.solution import Solution
from pointfit.graph.labels import Axes
from pointfit.numerics.newton import ascend

_FAR = 16.0  # on a log scale, near enough to the edge for the likelihood to have settled


def require_comparable(fits: Sequence[Fit]) -> None:
    for fit in fits:
        if np.isnan(fit.loglik):
            raise ModelError(
                "A fit has no log-likelihood, because a Potential is undeclared. See its findings."
            )
    if len({fit.description.data_digest for fit in fits}) > 1:
        sizes = listing(f"{fit.nobs:g}" for fit in fits)
        raise ModelError(
            f"The fits are to different data (observations or weights differ; n = {sizes}), so their "
            "likelihoods cannot be compared."
        )
    if len({fit.description.restricted_df for fit in fits}) > 1:
        raise ModelError(
            "REML likelihoods compare only between fits with the same fixed effects. Take those out of `integrate`."
        )


def _elements(fit: Fit) -> dict[str, float]:
    arrays = [fit.estimate[name] for name in fit.description.parameters]
    return {
        label: value
        for a in arrays
        for label, value in zip(Axes.of_array(a).labels, a.values.ravel(), strict=True)
    }


def _held(solution: Solution) -> dict[str, float]:
    axes = solution.problem.parameters.axes
    return {
        axes[name].labels[i]: v
        for name, own in fixed_values(solution.problem).items()
        for i, v in own.items()
    }


def restrictions(small: Fit, large: Fit) -> dict[str, float]:
    """The values at which `large` becomes `small`: what that holds fixed, and zero for what it lacks."""
    require_comparable([small, large])
    inner, outer = small.solution("This test"), large.solution("This test")
    known, already = _elements(small), _held(outer)
    found = {label: 0.0 for label in _elements(large) if label not in known} | _held(inner)
    found = {label: value for label, value in found.items() if label not in already}
    problem, values = outer.problem, _elements(large) | known | found
    point = {
        n: np.reshape(
            [values[s] for s in problem.parameters.axes[n].labels], problem.parameters.axes[n].shape
        )
        for n in problem.visible
    }
    try:
        x = problem.parameters.place(
            problem.binding, outer.maximum.x, point, "the smaller fit", edges=True
        )
        nested = abs(problem.objective.likelihood().value(x) - small.loglik) < 1e-4
    except ModelError:
        nested = False
    if not (found and nested):
        raise ModelError(
            "The first fit is not the second with some values fixed or zero. State the restriction "
            'on the larger fit, as in (large, {"beta[2]": 0}), or use pf.lr_test.'
        )
    return found


def boundary_parameters(small: Fit, large: Fit) -> list[str]:
    """Labels of `large` that must be at an end of their support for it to become `small`."""
    solution = large.solution("A likelihood-ratio test")
    problem, held, known = (
        solution.problem,
        _held(small.solution("A likelihood-ratio test")),
        _elements(small),
    )
    already, found = _held(solution), []
    for name in problem.visible:
        if problem.graph.unknowns[name].transform is None:
            continue
        slopes = problem.quantity(name).jacobian(solution.x)
        rows = zip(
            problem.parameters.axes[name].labels, *problem.support(name, solution.x), strict=True
        )
        for i, (label, low, high) in enumerate(rows):
            if label in already:
                continue
            if label in held:
                at_edge = held[label] in (low, high)
            else:
                # A correlation has an interior null; for the rest, see whether an edge fits as well.
                j = int(abs(slopes[[i]]).argmax())
                at_edge = (
                    label not in known and low >= 0 and _edge_reaches(solution, j, small.loglik)
                )
            found += [label] if at_edge else []
    return found


def _edge_reaches(solution: Solution, j: int, level: float) -> bool:
    for side in (-1, 1):
        x = solution.maximum.x.copy()
        for distance in np.linspace(4, _FAR, 4):
            x[j] = solution.anchor[j] + side * distance
            face = solution.face.holding(x, np.array([j]))
            summit = ascend(face, x[face.free], 1e-6, 30)
            if not summit.value > level - 1e3 / distance**2:
                break
            x = face.point(summit.z)
        else:
            if summit.value > level - 0.01:
                return True
    return False
