"""Which variables `integrate="auto"` and `reml=True` integrate out, and which are coefficients."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

import pointfit.tolerances as tol
from pointfit.diagnose.hierarchy import unintegrated_effects
from pointfit.model.axes.linear_predictors import linear_parts
from pointfit.model.inputs.binding import Binding
from pointfit.model.simulation.forecast import parameters_of
from pointfit.model.simulation.moments import underlying_mean
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.first_point import prepare

_MOST_SWEEPS, _SETTLED = 3000, 1e-13  # of a series towards its mean, and the last relative change


def hierarchical_effects(problem: Problem, initvals: dict[str, object]) -> list[str]:
    """The variables that the hierarchy check would refuse to maximise over."""
    restricted, z = prepare(problem, initvals)
    return unintegrated_effects(problem, restricted, restricted.point(z))[0]


def mean_predictors(
    problem: Problem, effects: Collection[str], candidates: list[str]
) -> dict[str, tuple[list[str], Variable]]:
    """For each likelihood term, the coefficients of its mean and their linear predictor.

    They are the candidates that a parameter of the distribution is linear in, or else those that
    share one linear predictor behind a link. `effects` stand at their centres, so that a
    coefficient in their mean is found, and one that only scales them is not.
    """
    graph, found = problem.graph, {}
    sizes = {name: len(problem.parameters.spans[name]) for name in candidates}
    for term in problem.assembly.first_unit:
        own = graph.observed.get(term)
        sources = _sources(problem, term)
        mean = None if own is None else underlying_mean(own.rv)
        graphs = graph.centred(graph.in_values(sources + [mean] * (mean is not None)), effects)
        roots = graphs[: len(sources)]
        means = graphs[len(sources) :] or roots
        moving = _moving(problem, problem.binding, means, *_near_start(problem, means, candidates))
        moving = [name for name in moving if name in candidates]
        for is_direct in (True, False):
            chosen: list[str] = []
            for name in sorted(moving, key=lambda name: -sizes[name]):
                parts = _linear_parts(problem, roots, [*chosen, name])
                if len(parts) == 1 and (parts[0] in roots or not is_direct):
                    chosen.append(name)
                    found[term] = [name for name in moving if name in chosen], parts[0]
            # The shape of a skewed distribution may be direct where the mean has a link.
            if chosen and (len(chosen) == len(moving) or _is_largest(chosen, sizes, moving)):
                break
    return found


def _is_largest(chosen: list[str], sizes: dict[str, int], moving: list[str]) -> bool:
    return sum(sizes[name] for name in chosen) >= max(sizes[name] for name in moving)


def _linear_parts(problem: Problem, roots: list[Variable], names: list[str]) -> list[Variable]:
    """With only the named variables taken as unknown, so that slopes may read the others."""
    graph, parameters = problem.graph, problem.parameters
    unknown = [graph.unknowns[name].value for name in names]
    inputs = parameters.values(parameters.start) | dict(problem.binding.inputs)
    return linear_parts(graph, roots, names, problem.binding.evaluator(inputs, unknown))


def _moving(
    problem: Problem, binding: Binding, graphs: list[Variable], here: Array, there: Array
) -> list[str]:
    """The variables that change the graphs' values on going alone from one point to the other.

    To read a variable is not enough: a scale may cancel, or multiply effects that are at zero.
    """
    parameters = problem.parameters

    def values(moved: Array) -> Array:
        x = here.copy()
        x[moved] = there[moved]
        at = binding.evaluator(parameters.values(x))
        return np.concatenate([np.ravel(at.value(graph)) for graph in graphs])

    base = values(np.empty(0, int))
    rounding = tol.UNMOVED_MEAN * np.abs(base[np.isfinite(base)]).max(initial=0)
    return [
        name
        for name in problem.graph.unknowns_behind(graphs)
        if name in parameters.spans
        if not np.allclose(values(parameters.spans[name]), base, 0, rounding, equal_nan=True)
    ]


def _near_start(problem: Problem, graphs: list[Variable], names: list[str]) -> Array:
    """Two generic points, so near the start that raw covariates cannot saturate a link."""
    parameters = problem.parameters
    points, start = parameters.generic_points(2), parameters.start
    before = problem.binding.evaluator(parameters.values(start))
    for name in set(problem.graph.unknowns_behind(graphs)).intersection(names):
        span, x = parameters.spans[name], start.copy()
        x[span] = points[0, span]
        after = problem.binding.evaluator(parameters.values(x))
        changes = (
            np.nanmax(np.abs(after.value(part) - before.value(part)), initial=0)
            for part in _linear_parts(problem, graphs, [name])
        )
        points[:, span] = start[span] + (points[:, span] - start[span]) / max([1.0, *changes])
    return points


def _without_noise(problem: Problem, mean: Variable, response: str, x: Array) -> Binding:
    """The data, with each copy of the response that its mean reads replaced by that mean."""
    binding, point = problem.binding, problem.parameters.values(x)
    y, read = binding.responses[response], set(ancestors([mean]))
    inputs = [var for var, own in binding.inputs.items() if var in read and np.array_equal(own, y)]
    constants = [id(v.data) for v in read if isinstance(v, Constant) and np.array_equal(v.data, y)]
    for _ in range(_MOST_SWEEPS if inputs or constants else 0):
        values = binding.evaluator(point).value(mean)
        if np.shape(values) != y.shape or np.allclose(values, y, _SETTLED, 0):
            break
        y, frozen = values, {**binding.frozen, **dict.fromkeys(constants, values)}
        binding = replace(binding, frozen=frozen).with_inputs(dict.fromkeys(inputs, y))
    return binding


def variance_parameters(
    problem: Problem, effects: Collection[str], x: Array, nearby: Array
) -> list[str]:
    """The maximised variables that move no parameter in which REML's coefficients appear."""
    graph, moving = problem.graph, set()
    for term in problem.assembly.first_unit:
        for root in graph.centred(graph.in_values(_sources(problem, term)), effects):
            if set(graph.unknowns_behind([root])).intersection(problem.reml_names):
                is_observed = term in graph.observed
                binding = _without_noise(problem, root, term, x) if is_observed else problem.binding
                moving.update(_moving(problem, binding, [root], x, nearby))
    return [name for name in problem.visible if name not in moving]


def _sources(problem: Problem, term: str) -> list[Variable]:
    """The parameters of an observed variable's distribution, or a Potential as a whole."""
    own = problem.graph.observed.get(term)
    return [problem.graph.potential_sources[term]] if own is None else list(parameters_of(own.rv))


def coefficient_candidates(problem: Problem, effects: Collection[str]) -> list[str]:
    """The unbounded variables that are neither effects nor held whole."""
    return [
        name
        for name in problem.parameters.names
        if name not in effects and name not in problem.request.fixed
        if not problem.graph.unknowns[name].is_ordered
        if not np.isfinite(problem.support(name, problem.parameters.start)).any()
    ]


def reml_coefficients(problem: Problem, effects: Collection[str]) -> list[str]:
    candidates = coefficient_candidates(problem, effects)
    found = mean_predictors(problem, effects, candidates).values()
    return [name for name in candidates if any(name in names for names, _ in found)]
