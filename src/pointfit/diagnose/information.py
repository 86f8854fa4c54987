"""Covariances that do not come from the curvature at the maximum."""

import numpy as np

from pointfit.diagnose.solution import Solution
from pointfit.numerics.types import Array, dense, selecting_matrix
from pointfit.objective.expectation import Expectation
from pointfit.objective.problem import Problem
from pointfit.terms.base import refuse_if_too_dense
from pointfit.terms.design import weighted_product


def covariance_root(solution: Solution) -> Array:
    """Columns of one standard error each that span the regular directions of what was maximised."""
    spread, latent = solution.covariance, solution.restricted.objective.latent.coordinates
    refuse_if_too_dense(len(solution.smooth.free))
    if spread.factor is not None and not len(latent):
        return spread.carrier @ spread.factor.draw(np.eye(spread.carrier.shape[1]))
    root = spread.root.copy()
    root[latent] = 0
    return root


def transform_curvature(problem: Problem, x: Array, gradient: Array, basis: Array) -> Array:
    """What the transforms add to a function's Hessian, given its gradient in all coordinates."""
    parameters, unknowns = problem.parameters, problem.graph.unknowns
    bent = [problem.quantity(n).depends for n in problem.visible if unknowns[n].transform]
    if not bent:
        return np.zeros((basis.shape[1],) * 2)
    names = parameters.owners(np.concatenate(bent))
    own = np.intersect1d(parameters.coordinates(names), np.flatnonzero(basis.any(1)))
    terms = [problem.quantity(name) for name in names]
    slopes = np.vstack([dense(term.jacobian(x)[:, own]) for term in terms])
    scale = np.linalg.norm(slopes, axis=1) + 1e-300
    natural = np.linalg.lstsq(slopes.T / scale, gradient[own])[0] / scale
    cotangents = np.split(natural, np.cumsum([term.count for term in terms])[:-1])
    pairs = zip(terms, cotangents, strict=True)
    return np.sum(
        [term.evaluate(x, 2, cotangent, basis).hessian for term, cotangent in pairs], axis=0
    )


def prior_curvature(solution: Solution, basis: Array) -> Array:
    """What the priors add to the likelihood's information, on the scale that was maximised."""
    problem, objective, x = solution.problem, solution.restricted.objective, solution.maximum.x
    if not (problem.assembly.used or problem.request.jeffreys):
        return np.zeros((basis.shape[1],) * 2)
    moved = np.flatnonzero(basis.any(1))
    both = objective, objective.likelihood()
    whole, own = (o.evaluate(x, 2, moved, basis[moved]) for o in both)
    curvature = own.hessian - whole.hessian
    if problem.request.jacobian:
        return curvature
    whole, own = (o.evaluate(x, 1, moved) for o in both)
    gradient = np.zeros(len(x))
    gradient[moved] = whole.gradient - own.gradient
    return curvature + transform_curvature(problem, x, gradient, basis)


def root_with_coefficients(solution: Solution) -> Array:
    """Columns of one standard error, for the maximised parameters and REML's coefficients."""
    problem, basis = solution.problem, covariance_root(solution)
    if not len(own := problem.parameters.coordinates(problem.reml_names)):
        return basis
    picks = selecting_matrix(own, len(basis))
    root = np.linalg.cholesky(solution.covariance.conditional().covariance(picks))
    basis[own] = solution.covariance.root[own]
    return np.hstack([basis, picks.T @ root])


def simulated_information(
    problem: Problem, x: Array, basis: Array, draws: int, rng: np.random.Generator
) -> Array:
    """The information of each of `draws` simulated data sets, along the columns of `basis`."""
    kinked = any(
        breakpoint.kind == "kink" for breakpoint in problem.objective.likelihood().breakpoints(x)
    )
    found, free = [], np.flatnonzero(basis.any(1))
    for _ in range(draws):
        objective = problem.with_responses(problem.simulate(x, rng)).objective.likelihood()
        if kinked:
            scores = np.vstack(list(objective.units.scores(x, basis)))
            weights = (
                np.ones(len(scores)) if objective.units.weights is None else objective.units.weights
            )
            found.append(weighted_product(scores, weights, scores))
        else:
            found.append(-objective.evaluate(x, 2, free, basis[free]).hessian)
    return np.array(found)


def expected_information(
    solution: Solution, basis: Array, draws: int, rng: np.random.Generator
) -> Array:
    """Along `basis`: a stack of one exact matrix, or of one for each simulated data set."""
    problem, x = solution.problem, solution.x
    problem.require_in_memory("The expected information", 'Use kind="observed" or "sandwich".')
    exact = None if problem.request.integrate else Expectation(problem).at(x, basis)
    if exact is not None:
        return exact[None]
    return simulated_information(problem, x, basis, draws, rng)
