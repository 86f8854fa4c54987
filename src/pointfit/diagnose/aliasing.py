"""Coefficients that REML's data cannot tell apart, as with a repeated column or an empty cell.

REML's integral is infinite along a combination that moves no mean. As in R, each column that the
earlier ones explain is left out. Whatever depends on that choice is then reported as unidentified.
"""

import numpy as np
from pytensor.graph.basic import Variable
from scipy import linalg

import pointfit.tolerances as tol
from pointfit.diagnose.roles import mean_predictors
from pointfit.numerics.types import Array, dense
from pointfit.objective.problem import Problem
from pointfit.terms.base import LARGEST_DENSE

_LONG_STEP = 100.0  # times the response's spread, so that a column with a small part in it shows


def design_sums(
    problem: Problem, predictors: list[Variable], x: Array, coordinates: Array
) -> tuple[Array, Array, int]:
    """X'X, the sums of X's columns and its number of rows, for these linear predictors' design."""
    products, sums, rows = np.zeros((len(coordinates),) * 2), np.zeros(len(coordinates)), 0
    for predictor in predictors:
        design = problem.term(predictor).jacobian(x)[:, coordinates]
        products += dense(design.T @ design)
        sums, rows = sums + design.sum(0), rows + design.shape[0]
    return products, sums, rows


def _cross_products(problem: Problem) -> tuple[Array, Array] | None:
    """X'X for the design X with each column scaled to a mean square of one, and those scales."""
    names, parameters = problem.reml_names, problem.parameters
    own, effects = parameters.coordinates(names), set(problem.integrated_names) - set(names)
    if not 0 < len(own) <= LARGEST_DENSE:
        return None
    found = mean_predictors(problem, effects, names).values()
    if {name for chosen, _ in found for name in chosen} != set(names):
        return None
    predictors = [predictor for _, predictor in found]
    products, _, rows = design_sums(problem, predictors, parameters.generic_points(1)[0], own)
    products /= rows
    if not np.isfinite(products).all():
        return None
    scale = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    return products / scale / scale[:, None], scale


def _is_redundant(products: Array) -> Array:
    """For each column, by a Cholesky factorisation that passes over those it finds."""
    factor = np.zeros_like(products)
    for j in range(len(products)):
        column = products[j:, j] - factor[j:, :j] @ factor[j, :j]
        if column[0] > tol.ALIASED:
            factor[j:, j] = column / np.sqrt(column[0])
    return factor.diagonal() == 0


def _response_size(problem: Problem) -> float:
    return float(max((np.std(y) for y in problem.binding.responses.values()), default=0)) or 1.0


def redundant_coefficients(problem: Problem) -> tuple[tuple[str, int, float], ...]:
    """Each one's variable and flat position, and a width within which it is as good as zero."""
    if (found := _cross_products(problem)) is None:
        return ()
    spans, widths = problem.parameters.spans, tol.PINNED * _response_size(problem) / found[1]
    places = [(name, i) for name in problem.reml_names for i in range(len(spans[name]))]
    return tuple((*places[j], float(widths[j])) for j in np.flatnonzero(_is_redundant(found[0])))


def level_steps(problem: Problem) -> Array:
    """A row for each redundant coefficient: a step in it and the others that moves no mean."""
    found, own = _cross_products(problem), problem.parameters.coordinates(problem.reml_names)
    assert found is not None
    products, scale = found
    out = _is_redundant(products)
    steps = np.zeros((out.sum(), problem.parameters.size))
    steps[:, own[out]] = np.eye(out.sum())
    steps[:, own[~out]] = -linalg.solve(products[~out][:, ~out], products[~out][:, out]).T
    steps[:, own] *= _LONG_STEP * _response_size(problem) / scale
    return steps
