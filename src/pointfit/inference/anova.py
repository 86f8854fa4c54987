"""Type II tests: each term, given all the others except the interactions that contain it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

import pointfit.tolerances as tol
from pointfit.diagnose.aliasing import design_of, level_steps
from pointfit.diagnose.reml import effect_names
from pointfit.diagnose.roles import coefficient_candidates, mean_predictors
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference import methods
from pointfit.inference.covariance import chosen
from pointfit.inference.covariates import Covariates
from pointfit.inference.hypotheses import wald
from pointfit.inference.quantities import Quantity
from pointfit.inference.uncertainty import Uncertainty
from pointfit.model.formula.design import DESIGNS
from pointfit.numerics.collinearity import collinear_columns, stacked
from pointfit.numerics.types import Array, dense, selecting_matrix
from pointfit.objective.assembly import factory_for
from pointfit.optimize.progress import progress
from pointfit.result import Fit
from pointfit.terms.base import refuse_if_too_dense
from pointfit.terms.combination import Linear


class _ModelTerm(NamedTuple):
    factors: frozenset[str]
    coordinates: Array


class _Design:
    """The mean's design matrix X, by its `products` X'X, column `sums` and number of `rows`.

    Its columns are the `coordinates`, which lack any that are fixed, or `left_out` as aliased.
    """

    def __init__(self, solution: Solution) -> None:
        problem, effects = solution.problem, effect_names(solution.problem)
        self.solution, self.parameters = solution, problem.parameters
        found = mean_predictors(problem, effects, coefficient_candidates(problem, effects)).values()
        self.predictors = [predictor for _, predictor in found]
        own = np.unique(self.parameters.coordinates(name for names, _ in found for name in names))
        self.left_out = np.array(
            [self.parameters.spans[n][i] for n, i, _ in problem.request.aliased], int
        )
        estimated = np.union1d(solution.restricted.free, problem.objective.latent.coordinates)
        self.estimated = np.setdiff1d(estimated, self.left_out)
        self.coordinates = own = np.intersect1d(own, self.estimated)
        refuse_if_too_dense(len(own))
        self.matrix = design_of(problem, self.predictors, solution.x, own)

    @cached_property
    def spread(self) -> Array:
        """The inverse of X'X, by way of columns that are not nearly collinear."""
        found, basis = collinear_columns(self.matrix), np.eye(len(self.coordinates))
        basis[:, found.columns] = found.steps * ~found.is_redundant
        apart = self.matrix @ sparse.csr_array(basis)
        return basis @ _inverse(dense(apart.T @ apart)) @ basis.T

    def constant_in(self, coordinates: Array) -> Array | None:
        """The values of these coefficients that add a constant to the predictor, if any do."""
        if not np.isin(coordinates, self.coordinates).all():
            return None
        own = np.searchsorted(self.coordinates, coordinates)
        ones = np.ones((self.matrix.shape[0], 1))
        found = collinear_columns(stacked([self.matrix[:, own].T, ones.T]).T)
        is_constant = len(own) in found.columns[found.is_redundant]
        return -found.steps[:-1, -1] if is_constant else None

    def _signature(self, data: dict[str, Array]) -> Array:
        """A random projection of each column."""
        binding = self.solution.problem.binding.with_data(data, new_rows=True)
        total, rng = np.zeros(self.parameters.size), np.random.default_rng(0)
        for term in map(factory_for(binding, self.parameters).term, self.predictors):
            total += term.evaluate(self.solution.x, 1, rng.random(term.count) - 0.5).gradient
        return total[self.coordinates]

    def terms(self) -> dict[str, _ModelTerm]:
        """Columns that read the same covariates are a term; those that read none go by variable."""
        covariates, base = Covariates(self.solution.problem), self._signature({})
        reads: list[list[str]] = [[] for _ in base]
        rounding = tol.SAME_COLUMN * np.sqrt((self.matrix * self.matrix).sum(0))
        for name, covariate in covariates.items():
            shuffled = np.random.default_rng(1).permutation(covariate.values)
            moved = np.abs(self._signature(covariates.changed({name: shuffled})) - base) > rounding
            for i in np.flatnonzero(moved):
                reads[i].append(name)
        found: dict[str, list[int]] = {}
        for coordinate, names in zip(self.coordinates, reads, strict=True):
            if names or self.constant_in(np.array([coordinate])) is None:
                label = ":".join(names or self.parameters.owners(coordinate))
                found.setdefault(label, []).append(coordinate)
        return {s: _ModelTerm(frozenset(s.split(":")), np.array(own)) for s, own in found.items()}


def _inverse(matrix: Array) -> Array:
    """A generalised one, whatever the units of the columns."""
    scale = 1 / np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    return (
        np.linalg.pinv(matrix * scale * scale[:, None], tol.ALIASED, True) * scale * scale[:, None]
    )


def _terms(design: _Design) -> dict[str, _ModelTerm]:
    if (formula := DESIGNS.get(design.solution.problem.graph)) is None:
        return design.terms()
    spans = {
        n: np.intersect1d(design.parameters.spans[n], design.estimated) for n in formula.factors
    }
    return {n: _ModelTerm(formula.factors[n], own) for n, own in spans.items() if len(own)}


def _hypothesis(design: _Design, term: _ModelTerm, containing: Array) -> Array:
    """The term's coefficients as they would be without those that contain it, over all coordinates.

    Under REML that is judged by least squares and written as a unit triangle, as lmerTest does,
    since the denominator's degrees of freedom depend on the form. Otherwise it is judged by the
    fit's covariance, as car::Anova does.
    """
    solution, count = design.solution, len(term.coordinates)
    own = np.concatenate([term.coordinates, containing])
    picks = selecting_matrix(own, len(solution.x))
    if is_reml := bool(solution.problem.reml_names and np.isin(own, design.coordinates).all()):
        at = np.searchsorted(design.coordinates, own)
        spread = design.spread[np.ix_(at, at)]
    else:
        spread = solution.covariance.covariance(picks)
    rows = np.hstack([np.eye(count), -spread[:count, count:] @ _inverse(spread[count:, count:])])
    if (constant := design.constant_in(term.coordinates)) is not None:
        rows = linalg.null_space(constant[None]).T @ rows  # a mean for each level: are they equal?
    if is_reml and len(rows):
        triangle = linalg.cholesky(_inverse(rows @ spread @ rows.T))
        rows = triangle / triangle.diagonal()[:, None] @ rows
    return _estimable(design, rows @ picks, own)


def _estimable(design: _Design, matrix: Array, tested: Array) -> Array:
    """The same hypothesis, however an empty cell within the `tested` variables is filled in.

    A column that another variable repeats stays in doubt, and its term has no test.
    """
    if not len(design.left_out):
        return matrix
    owners = design.parameters.owners
    for column, step in zip(design.left_out, level_steps(design.solution.problem), strict=True):
        if set(owners(column)) <= set(owners(tested)):
            matrix[:, column] = -matrix @ step / step[column]
    return matrix


def anova(fit: Fit, using: Uncertainty | None = None) -> pd.DataFrame:
    """A type II Wald test of each term: `statistic`, `df`, `df_denominator` and `p`.

    The statistic is F under REML, with Satterthwaite's denominator, or with a jackknife. Otherwise
    it is chi-squared, and `df_denominator` is inf. The terms are Bambi's; in a PyMC model, they
    are the sets of coefficients of the mean that multiply the same ``pm.Data`` covariates.
    A term with a coefficient that has no error is NaN.
    """
    solution, using = methods.ANOVA.check(fit), chosen(fit, using)
    rows = {}
    with progress("Testing", True):
        terms = _terms(design := _Design(solution))
        for name, term in terms.items():
            containing = [own.coordinates for own in terms.values() if own.factors > term.factors]
            matrix = _hypothesis(design, term, np.concatenate([np.empty(0, int), *containing]))
            if not len(matrix):
                continue
            quantity = Quantity(solution, [name] * len(matrix), Linear(matrix))
            if not (using.assess(quantity, using.ci_prob)[1] > 0).all():
                rows[name] = np.nan, len(matrix), np.nan, np.nan
                continue
            test = wald(using, [quantity], np.zeros(len(matrix)))
            rows[name] = test.statistic, test.df, test.df_denominator or np.inf, test.pvalue
    if not rows:
        raise ModelError(
            "pf.anova finds no term: the mean is not linear in any coefficient but an intercept. "
            "Use pf.wald_test."
        )
    return pd.DataFrame.from_dict(rows, "index", columns=["statistic", "df", "df_denominator", "p"])
