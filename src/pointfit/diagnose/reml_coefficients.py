"""Whether REML's joint mode is near enough to stand for its coefficients, and if not, what does."""

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.integration_error import measure
from pointfit.diagnose.integration_place import Place
from pointfit.diagnose.reml import effect_names
from pointfit.diagnose.solution import Solution
from pointfit.objective.coefficients import climb_coefficients
from pointfit.objective.importance import is_exact
from pointfit.objective.rules import Rule

_MOST_RULES = 4  # that are tried


def rule_for_coefficients(solution: Solution) -> Rule | None:
    """How to integrate the effects for the coefficients' sake; None if their joint mode will do."""
    problem, x = solution.problem, solution.x
    if not (problem.reml_names and effect_names(problem)) or problem.request.quadrature == 1:
        return None
    assert problem.integral is not None
    if is_exact(problem.integral.laplace, x):
        return None
    full, own = problem.without_reml(), problem.parameters.coordinates(problem.reml_names)
    assert full.integral is not None
    rule, found = Rule(), None
    for _ in range(_MOST_RULES):
        restricted, top = climb_coefficients(full.integral.objective(rule, x), x, own)
        if not top.converged or top.quadratic is None:
            break
        place = Place(full.integral, rule, restricted, top.z, top.quadratic)
        shift = np.linalg.norm(np.linalg.solve(place.root, top.z - x[own]))
        found, error = rule if shift > tol.HARMLESS_SHIFT else None, measure(place, is_final=False)
        if error.shift <= tol.HARMLESS_SHIFT or error.better is None:
            break
        rule = error.better
    return found
