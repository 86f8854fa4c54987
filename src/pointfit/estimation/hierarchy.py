"""Spots effects with an estimated scale, whose joint mode is plausible and wrong."""

from collections.abc import Iterator

import numpy as np

from pointfit.errors import FitError, listing
from pointfit.numerics.types import Array, dense
from pointfit.objective.assembly import factory_for
from pointfit.objective.face import Face
from pointfit.objective.problem import Problem


def reject_unintegrated_effects(problem: Problem, face: Face, x: Array) -> None:
    request, parameters = problem.request, problem.parameters
    if request.integrate == ():
        return
    books = problem.assembly
    dropped = books.dropped if request.flat is True else ()
    movable = [n for n in problem.visible if np.isin(parameters.spans[n], face.free).any()]
    candidates = [name for name in movable if name in (*books.used, *dropped)]
    found = _centred(problem, candidates, movable, x) or _non_centred(
        problem, candidates, movable, x
    )
    if found:
        effects, scales = list(found), sorted(set(found.values()))
        names = ", ".join(f'"{name}"' for name in (*(request.integrate or ()), *effects))
        raise FitError(
            f"{listing(f'`{n}`' for n in effects)} holds effects whose scale ({listing(scales)}) "
            "is estimated. Their joint density has no maximum, or a misleading one that "
            f"misjudges the scale. Integrate them out with integrate=[{names}], or pass "
            "integrate=[] for the joint local mode.",
            problem.natural(x),
        )


def _centred(
    problem: Problem, candidates: list[str], movable: list[str], x: Array
) -> dict[str, str]:
    """Variables whose prior gets taller or lower with a parameter that the likelihood lacks."""
    graph, parameters = problem.graph, problem.parameters
    terms = [graph.densities[name] for name in [*graph.observed, *graph.potential_sources]]
    direct = graph.unknowns_behind(terms)
    found = {}
    for name in candidates:
        for parent in graph.unknowns_behind([graph.densities[name]]):
            if parent != name and parent in movable and parent not in direct:
                moved = x.copy()
                moved[parameters.spans[parent]] += np.linspace(
                    0.3, 0.4, len(parameters.spans[parent])
                )
                if not abs(_peak(problem, name, moved) - _peak(problem, name, x)) < 1e-7:
                    found[name] = parent
    sizes = {
        p: sum(len(parameters.spans[n]) for n in found if found[n] == p) for p in found.values()
    }
    return {name: parent for name, parent in found.items() if sizes[parent] > 1}


def _peak(problem: Problem, name: str, x: Array) -> float:
    """The prior's log density at its own centre, on the unconstrained scale."""
    graph, parameters = problem.graph, problem.parameters
    try:
        centre = problem.binding.evaluator(parameters.values(x)).value(graph.centre(name))
        x = parameters.place(problem.binding, x, {name: centre}, "its prior")
    except (NotImplementedError, ValueError):
        return np.nan
    factory = factory_for(problem.binding, parameters)
    terms = [
        graph.densities[name],
        *([graph.log_jacobian(name)] if graph.unknowns[name].transform else []),
    ]
    return sum(term.evaluate(x, 0).value for var in terms for term, _ in factory.pieces(var))


def _non_centred(
    problem: Problem, candidates: list[str], movable: list[str], x: Array
) -> dict[str, str]:
    """Variables that the likelihood sees only as a product with a smaller one.

    Stretching such effects does to the likelihood what stretching their scale does.
    """
    spans, unknowns = problem.parameters.spans, problem.graph.unknowns
    logarithmic = np.isfinite(problem.parameters.stride)
    vectors = [n for n in candidates if len(spans[n]) > 1 and not logarithmic[spans[n]].any()]
    found = {}
    for name in vectors:
        smaller = [other for other in movable if len(spans[other]) < len(spans[name])]
        scales = [n for n in smaller if len(spans[n]) == 1 or unknowns[n].transform is not None]
        # Other effects that share the scale would add to its slope.
        others = problem.parameters.coordinates(set(vectors) - {name, *scales})
        probes = list(_probes(problem, x, spans[name], others)) if scales else []
        for scale in scales:
            ratios = np.abs([_stretch_ratios(problem, *probe, name, scale) for probe in probes])
            # 1 for a standard deviation or its log, 2 for a variance or precision.
            if any((np.abs(ratios / power - 1) < 0.05).all(0).any() for power in (0.5, 1, 2)):
                found[name] = scale
    return found


def _probes(
    problem: Problem, x: Array, effects: Array, others: Array
) -> Iterator[tuple[Array, Array]]:
    """Random points and the likelihood's gradient there, with effects of very different sizes.

    Large coefficients alone can mimic such effects, since they trade off against the noise.
    """
    likelihood = problem.assembly.joint.likelihood()
    likelihood, rng = likelihood.pilot() or likelihood, np.random.default_rng(0)
    for shrink in (1.0, 1e-4, 1e-12):
        for size in (0.3, 1e-3, 1e-7):
            noise = size * rng.uniform(-1, 1, len(x))
            point = x + noise
            point[effects], point[others] = shrink * noise[effects], 0
            value, gradient, _ = likelihood.evaluate(point, 1, np.arange(len(x)))
            if np.isfinite(value + gradient.sum()):
                break
        yield point, gradient


def _stretch_ratios(
    problem: Problem, x: Array, gradient: Array, name: str, scale: str
) -> list[float]:
    """The slope of stretching the effects, over that of stretching or shifting the scale."""
    own, other = problem.parameters.spans[name], problem.parameters.spans[scale]
    term = problem.quantity(scale)
    jacobian = dense(term.jacobian(x)[:, other])
    if not np.isfinite(jacobian).all():
        return [np.nan, np.nan]
    stretch = np.linalg.lstsq(jacobian, term.rows(x))[0]
    effects = gradient[own] @ x[own]
    return [effects / (gradient[other] @ stretch), effects / gradient[other].sum()]
