"""Whether the priors, and the posterior, can be normalised."""

from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm

from pointfit.diagnose.solution import Solution
from pointfit.diagnose.verdict import certify
from pointfit.inference.draws import posterior_problem
from pointfit.model.building import building
from pointfit.model.structure import Declared
from pointfit.optimize.first_point import restrict_problem
from pointfit.optimize.maximum import Maximum

_JUST_OUTSIDE = 1e-6  # relative distance past the end of a transform's range; clear of rounding

# The search that shows a posterior to be proper also finds the sampler's start, so it is kept.
_modes: WeakKeyDictionary[Solution, Solution | None] = WeakKeyDictionary()


def improper_priors(solution: Solution, normalisable: list[str]) -> list[str]:
    """The variables and Potentials whose priors are improper, dropped or not normalised."""
    problem = solution.problem
    graph, request = problem.graph, problem.request
    free = [graph.unknowns[name] for name in problem.parameters.names if name not in request.fixed]
    potentials = [name for name in graph.potential_sources if name not in normalisable]
    names = [
        *problem.improper,
        *problem.assembly.dropped,
        *(variable.name for variable in free if _is_cut_short(solution, variable)),
        *(name for name in potentials if request.role(graph, name) != "likelihood"),
        *["Jeffreys"] * request.jeffreys,
    ]
    return list(dict.fromkeys(names))


def _is_cut_short(solution: Solution, variable: Declared) -> bool:
    """Whether a transform leaves out part of the prior, which PyMC then does not renormalise."""
    if variable.transform is None or getattr(variable.transform, "ndim_supp", 0) != 0:
        return variable.is_ordered
    problem = solution.problem
    values = problem.binding.evaluator(problem.parameters.values(solution.x))
    for side, end in zip((-1, 1), problem.support(variable.name, solution.x), strict=True):
        beyond = (end + side * _JUST_OUTSIDE * (1 + np.abs(end))).reshape(
            problem.parameters.axes[variable.name].shape
        )
        with building():
            density = problem.graph.in_values([pm.logp(variable.rv, beyond)])[0]
        if np.isfinite(values.value(density) + beyond).any():
            return True
    return False


def posterior_mode(solution: Solution) -> Solution | None:
    """A finite maximum in the bulk of the posterior, or None if it has none.

    A regular fit serves as it is. Otherwise the posterior is maximised, since its priors and
    Jacobian may well give it an interior mode where the fit had none. Under proper priors
    it may lie on a ridge, which cannot then be endless.
    """
    if solution.maximum.is_regular and not solution.problem.request.jeffreys:
        return solution
    if solution not in _modes:
        problem = posterior_problem(solution)
        restricted = restrict_problem(problem, solution.maximum.x)
        top = certify(restricted, solution.initial[restricted.free], solution.initial)
        is_proper = not (problem.improper or problem.graph.potential_sources)
        geometry = top.geometry if isinstance(top, Maximum) else None
        is_open = geometry is None or geometry.limits or (geometry.ridges and not is_proper)
        if isinstance(top, Maximum) and not is_open:
            _modes[solution] = Solution.observed(problem, restricted, top, solution.initial)
        else:
            _modes[solution] = None
    return _modes[solution]
