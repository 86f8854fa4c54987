"""The mass of a prior that Potentials have reshaped, or of which `fixed` has taken a slice.

The evidence is the posterior's integral divided by this mass. The mass is the mean, over draws
from the declared priors, of exp(Potentials) times the density of the values that are held.
"""

from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from scipy import special

from pointfit.errors import ModelError, listing
from pointfit.inference.sampler.adaptation import effective_count
from pointfit.model.building import building
from pointfit.model.simulation.series import unchanging
from pointfit.numerics.types import Array
from pointfit.objective.priors import penalties
from pointfit.objective.problem import Problem
from pointfit.optimize.first_point import fixed_values
from pointfit.terms.composite import is_flat, row_core

_BATCH, _MOST_DRAWS = 1000, 40_000
_ENOUGH, _FEWEST = 2500, 400  # effective draws; the second leaves an error of 0.05 nats


def prior_potentials(problem: Problem) -> list[str]:
    """Those declared as priors, and those that only bound the parameters and read no data."""
    graph, request = problem.graph, problem.request

    def is_constraint(name: str) -> bool:
        core = row_core(term := problem.term(graph.densities[name]))
        return core is not None and is_flat(term) and not any(map(np.ndim, core.columns))

    of_effects = penalties(graph, request)  # which the objective normalises if it can
    roles = {n: request.role(graph, n) for n in graph.potential_sources if n not in of_effects}
    return [n for n, role in roles.items() if role == "prior" or (not role and is_constraint(n))]


class _Factor(NamedTuple):
    """Elements of a log density, as a graph of the random variables."""

    graph: Variable
    positions: list[int] | slice


def log_prior_mass(problem: Problem, x: Array, rng: np.random.Generator) -> tuple[float, float]:
    """With its Monte Carlo error. `problem` has the Jacobians, and `x` the held values."""
    graph, held, fixed = problem.graph, fixed_values(problem), problem.request.fixed
    names = prior_potentials(problem)
    factors = [_Factor(graph.potential_sources[name], slice(None)) for name in names]
    constant, natural = 0.0, problem.natural(x) if held else {}
    for name, elements in held.items():
        own, positions = graph.unknowns[name], list(elements)
        if name in fixed and set(graph.unknowns_behind([graph.densities[name]])) <= set(fixed):
            continue  # the objective leaves this density out
        with building():
            factors.append(_Factor(pm.logp(own.rv, natural[name], warn_rvs=False), positions))
        if own.transform is not None and name not in fixed:
            constant += problem.term(graph.log_jacobian(name)).rows(x)[positions].sum()
        names.append(name)
    parents = graph.unknowns_behind([own.graph for own in factors])
    given = {own.rv: problem.binding.inputs[own.value] for own in graph.observed.values()}
    given |= {graph.unknowns[name].rv: natural[name] for name in held if name in fixed}
    drawn = [name for name in parents if name not in fixed]

    # What no draw changes is computed once.
    rvs = [graph.unknowns[name].rv for name in drawn]
    roots = [*rvs, *(own.graph for own in factors)]
    streams = [var for var in ancestors(roots) if isinstance(var.type, RandomType)]
    given |= unchanging(problem.binding.evaluator(given, streams), roots)

    def log_weight() -> float:
        values = problem.binding.evaluator(given, rng=rng)
        for name in drawn:  # parents first
            draw = np.array(values.value(rv := graph.unknowns[name].rv))
            np.put(draw, list(held.get(name, ())), list(held.get(name, {}).values()))
            values.remember(rv, draw)
        return sum(float(np.ravel(values.value(g))[positions].sum()) for g, positions in factors)

    if not drawn:
        return constant + log_weight(), 0.0
    logs, count = np.empty(0), 0.0
    while count < _ENOUGH and len(logs) < _MOST_DRAWS:
        logs = np.append(logs, [log_weight() for _ in range(_BATCH)])
        count = effective_count(logs) if np.isfinite(logs.max()) else 0.0
    if not count > _FEWEST:
        raise ModelError(
            f"The evidence needs the mass that {listing(names)} leave to the prior, and too few "
            "draws from it fall there. Declare the restricted prior itself, as with pm.Truncated."
        )
    error = np.sqrt(max(1 / count - 1 / len(logs), 0))
    return float(constant + special.logsumexp(logs) - np.log(len(logs))), float(error)
