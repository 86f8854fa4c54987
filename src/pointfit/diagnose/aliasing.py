"""Coefficients that REML's data cannot tell apart, as with a repeated column or an empty cell.

REML's integral is infinite along a combination that moves no mean. As in R, each column that the
earlier ones explain is left out. Whatever depends on that choice is then reported as unidentified.
"""

import numpy as np
from pytensor.graph.basic import Variable

import pointfit.tolerances as tol
from pointfit.diagnose.roles import mean_predictors
from pointfit.numerics.collinearity import Collinearity, collinear_columns, stacked
from pointfit.numerics.types import Array, Matrix
from pointfit.objective.problem import Problem
from pointfit.terms.base import LARGEST_DENSE

_LOST = 1e-8  # share of a column's sum of squares left by earlier ones, which may make REML fail
_LONG_STEP = 100.0  # times the response's spread, so that a column with a small part in it shows


def design_of(problem: Problem, predictors: list[Variable], x: Array, coordinates: Array) -> Matrix:
    """The slopes of these linear predictors, one below another."""
    return stacked([problem.term(own).jacobian(x)[:, coordinates] for own in predictors])


def _collinearity(problem: Problem) -> tuple[Collinearity, Array] | None:
    """Of the coefficients' design, with the root mean square of each column."""
    names, parameters = problem.reml_names, problem.parameters
    own, effects = parameters.coordinates(names), set(problem.integrated_names) - set(names)
    if not 0 < len(own) <= LARGEST_DENSE:
        return None
    found = mean_predictors(problem, effects, names).values()
    if {name for chosen, _ in found for name in chosen} != set(names):
        return None
    x = parameters.generic_points(1)[0]
    design = design_of(problem, [predictor for _, predictor in found], x, own)
    scale = np.sqrt((design * design).mean(0))
    return collinear_columns(design), np.where(scale > 0, scale, 1)


def _response_size(problem: Problem) -> float:
    return float(max((np.std(y) for y in problem.binding.responses.values()), default=0)) or 1.0


def _places(problem: Problem) -> list[tuple[str, int]]:
    spans = problem.parameters.spans
    return [(name, i) for name in problem.reml_names for i in range(len(spans[name]))]


def redundant_coefficients(problem: Problem) -> tuple[tuple[str, int, float], ...]:
    """Each one's variable and flat position, and a width within which it is as good as zero."""
    if (found := _collinearity(problem)) is None:
        return ()
    own, scale = found
    places, widths = _places(problem), tol.PINNED * _response_size(problem) / scale
    return tuple((*places[j], float(widths[j])) for j in map(int, own.columns[own.is_redundant]))


def collinear_coefficients(problem: Problem) -> list[str]:
    """The labels of those whose columns are not redundant, though cross-products lose them."""
    if (found := _collinearity(problem)) is None:
        return []
    places, axes, own = _places(problem), problem.parameters.axes, found[0]
    lost = own.columns[~own.is_redundant & (own.shares < _LOST)]
    return [axes[places[j][0]].labels[places[j][1]] for j in lost]


def level_steps(problem: Problem) -> Array:
    """A row for each redundant coefficient: a step in it and the others that moves no mean."""
    found, own = _collinearity(problem), problem.parameters.coordinates(problem.reml_names)
    assert found is not None
    (columns, moves, *_), scale = found
    places, left_out = _places(problem), [own[:2] for own in problem.request.aliased]
    out = np.array([places[j] in left_out for j in columns], bool)
    steps = np.zeros((out.sum(), problem.parameters.size))
    lengths = _LONG_STEP * _response_size(problem) / scale[columns[out]]
    steps[:, own] = (moves[:, out] * lengths).T
    return steps
