"""Whether two fits can be compared, and how the smaller sits inside the larger."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pointfit.errors import ModelError, listing
from pointfit.estimation.preparation import fixed_values
from pointfit.estimation.result import Fit
from pointfit.estimation.solution import Solution
from pointfit.graph.labels import Axes
from pointfit.numerics.newton import ascend
from pointfit.numerics.types import Array, dense
from pointfit.objective.composite import row_core
from pointfit.objective.face import Face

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
            f"The fits are to different data (observations or weights differ; n = {sizes}), so "
            "their likelihoods cannot be compared."
        )
    marks = [_fixed_effects_mark(fit.state) for fit in fits if fit.state is not None]
    is_same = np.allclose(marks, marks[:1], 1e-8, 0)
    if len({fit.description.restricted_df for fit in fits}) > 1 or not is_same:
        raise ModelError(
            "REML likelihoods compare only between fits with the same fixed effects. "
            "Take those out of `integrate`."
        )


def _fixed_effects_mark(solution: Solution) -> float:
    """A number that differs between two designs for the fixed effects that REML integrates out."""
    problem, mark = solution.problem, 0.0
    if not problem.request.integrate:
        return mark
    own = problem.parameters.coordinates(problem.restricted)
    for part in problem.assembly.joint.parts:
        core, y = row_core(part.term), problem.binding.responses.get(part.name)
        if core is not None and y is not None and y.size == core.count:
            mark += np.isin(list(core.scalars.values()), own).sum() * float(y.sum()) ** 2
            for design, matrix in zip(core.designs, core.matrices(), strict=True):
                mark += np.square(y.ravel() @ matrix)[np.isin(design.index, own)].sum()
    return mark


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
    """The values at which `large` becomes `small`: what that holds, and zero for what it lacks."""
    require_comparable([small, large])
    inner, outer = small.solution("This test"), large.solution("This test")
    known, already = _elements(small), _held(outer)
    found = {label: 0.0 for label in _elements(large) if label not in known} | _held(inner)
    found = {label: value for label, value in found.items() if label not in already}
    problem, values = outer.problem, _elements(large) | known | found
    axes = [problem.parameters.axes[name] for name in problem.visible]
    point = {own.name: np.reshape([values[s] for s in own.labels], own.shape) for own in axes}
    try:
        x = problem.parameters.place(
            problem.binding, outer.maximum.x, point, "the smaller fit", edges=True
        )
        nested = abs(problem.objective.likelihood().value(x) - small.loglik) < 1e-4
    except ModelError:
        nested = False
    if not (found and nested):
        raise ModelError(
            "The first fit is not the second with some values fixed or zero. State the "
            'restriction on the larger fit, as in (large, {"beta[2]": 0}), or use pf.lr_test.'
        )
    return found


def boundary_parameters(small: Fit, large: Fit) -> list[str]:
    """Labels of `large` that must be at an end of their support for it to become `small`."""
    inner, outer = (fit.solution("A likelihood-ratio test") for fit in (small, large))
    ours, theirs, held = _bounded(inner), _bounded(outer), _held(inner)
    found = [label for label, own in theirs.items() if held.get(label) in (own.low, own.high)]
    has_effects = bool(len(outer.face.objective.hidden))
    lost = len(inner.maximum.geometry.ridges) > len(outer.maximum.geometry.ridges)
    # A correlation has an interior null. The rest may be new, or the smaller fit's by other names.
    known, common = _elements(small), _elements(large)
    added = [label for label, own in theirs.items() if label not in known and own.low >= 0]
    if len(added) > sum(label not in common and own.low >= 0 for label, own in ours.items()):
        for label in added:
            if (edge := _edge(outer, theirs[label].coordinate, small.loglik)) is not None:
                found.append(label)
                lost = lost or (not has_effects and _loses_parameters(outer, *edge))
    # The correlations of an effect with no variance are lost too, but its covariances are not.
    if lost and not has_effects:
        raise ModelError(
            "Some parameters of the larger model mean nothing under the null, as a mixture "
            "component's do at weight zero, so the statistic is not chi-squared. Use pf.compare."
        )
    return found


class _Bounded(NamedTuple):
    low: float
    high: float
    coordinate: int  # the one that moves it most


def _bounded(solution: Solution) -> dict[str, _Bounded]:
    """The elements that are not held, of the variables that have a transform."""
    problem, held = solution.problem, _held(solution)
    found: dict[str, Any] = {}
    for name in problem.visible:
        if problem.graph.unknowns[name].transform is not None:
            leading = dense(abs(problem.quantity(name).jacobian(solution.x)).argmax(axis=1))
            rows = zip(*problem.support(name, solution.x), leading.ravel(), strict=True)
            found |= dict(zip(problem.parameters.axes[name].labels, rows, strict=True))
    return {label: _Bounded(*row) for label, row in found.items() if label not in held}


def _edge(solution: Solution, j: int, level: float) -> tuple[Face, Array] | None:
    """A point with coordinate `j` at an end of its range that fits as well as `level`."""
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
                return face, x
    return None


def _loses_parameters(solution: Solution, face: Face, x: Array) -> bool:
    """Whether a coordinate that the data determine at the maximum has no curvature at `x`."""
    top = solution.maximum.x
    before = face.holding(top, np.empty(0, int))(top[face.free], 2).hessian.diagonal()
    after = face(x[face.free], 2).hessian.diagonal()
    stayed = np.isinf(face.stride) | (np.abs(x - top)[face.free] < 4)
    return bool(np.any(stayed & (np.abs(after) < 1e-4 * np.abs(before))))
