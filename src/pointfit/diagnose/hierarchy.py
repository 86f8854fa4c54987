"""Spots effects with an estimated scale, whose joint mode is plausible and wrong.

The graph says which parameters scale which effects: through the effects' prior (centred), or as a
factor on every path to the data (non-centred). Such a scale is estimated from the effects alone if
it can change while the rest of the likelihood stays as it is. That is not so for the prior of a
ridge regression, which is fixed or tied to the noise.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import linalg

import pointfit.tolerances as tol
from pointfit.errors import FitError, listing
from pointfit.model.building import building
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.facts.scaling import Path, Scaling
from pointfit.numerics.types import Array, dense, summing_matrix
from pointfit.objective.assembly import factory_for
from pointfit.objective.base import smallest_sample
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.terms.factory import TermFactory

type Function = Callable[[Array], float]

_FEWEST_SCALARS = 3  # that count as effects when they share a factor; two are just a product
_STEP = 1e-4  # as a share of a coordinate's size, over which a first-order change is measured


def reject_unintegrated_effects(
    problem: Problem, restricted: RestrictedObjective, x: Array
) -> None:
    if (integrated := problem.request.integrate) == ():
        return
    effects, scales = unintegrated_effects(problem, restricted, x)
    if effects:
        names = ", ".join(f'"{name}"' for name in (*(integrated or ()), *effects))
        raise FitError(
            f"{listing(f'`{n}`' for n in effects)} holds effects whose scale ({listing(scales)}) "
            "is estimated. Their joint density has no maximum, or a misleading one that "
            f'misjudges the scale. Integrate them out with integrate=[{names}] or "auto", or pass '
            "integrate=[] for the joint local mode.",
            problem.natural(x),
        )


def unintegrated_effects(
    problem: Problem, restricted: RestrictedObjective, x: Array
) -> tuple[list[str], list[str]]:
    """The effects that would be maximised over, and the parameters that scale them."""
    request = problem.request
    model, roles = _Hierarchy(problem, restricted.free, x), problem.assembly
    shaped = {*roles.used, *(roles.dropped if request.flat is True else ())}
    # A flat prior between bounds is a distribution too.
    shaped |= {n for n in model.movable if n in roles.flat and problem.graph.unknowns[n].transform}
    found: dict[str, list[str]] = {}
    shares: dict[str, float] = {}  # how much of a hierarchy each variable makes
    for name in model.movable:
        penalties = [n for n in model.penalties(name) if n in shaped]
        if name in shaped or penalties:
            centred, size = model.centred(name, penalties), len(problem.parameters.spans[name])
            found[name] = centred or model.non_centred(name)
            shares[name] = size / (2 if centred or size > 1 else _FEWEST_SCALARS)

    def is_shared(scale: str) -> bool:
        return sum(shares[name] for name in found if scale in found[name]) >= 1

    effects = [name for name in found if any(map(is_shared, found[name]))]
    return effects, sorted({scale for name in effects for scale in found[name]})


def with_fixed_priors(problem: Problem, restricted: RestrictedObjective, x: Array) -> list[str]:
    """The integrated variables whose own prior no other parameter shapes or scales."""
    graph, model = problem.graph, _Hierarchy(problem, restricted.free, x)
    return [
        name
        for name in problem.parameters.names
        if name in problem.integrated_names
        and name not in problem.assembly.flat
        and graph.unknowns_behind([graph.densities[name]]) == [name]
        and not (model.penalties(name) or model.scaled(name))
    ]


class _Hierarchy:
    """`free` are the coordinates that are estimated, and `start` is a possible point."""

    def __init__(self, problem: Problem, free: Array, start: Array) -> None:
        self.problem, self.graph, self.parameters = problem, problem.graph, problem.parameters
        self.free, self.start = free, start
        self._scaled: dict[str, Path | None] = {}
        spans = self.parameters.spans
        self.movable = [name for name in problem.visible if np.isin(spans[name], free).any()]

    @cached_property
    def factory(self) -> TermFactory:
        return factory_for(self.problem.binding, self.parameters)

    @cached_property
    def sizes(self) -> Array:
        is_pure = self.parameters.is_log_scale | (self.start == 0)
        return np.where(is_pure, 1.0, np.abs(self.start))

    @cached_property
    def point(self) -> Array:
        """A possible point at which nothing vanishes by coincidence."""
        shift = np.random.default_rng(0).uniform(0.05, 0.3, len(self.start)) * self.sizes
        joint = self.problem.assembly.joint
        sample = smallest_sample(joint)
        points = (self.start + shift * share for share in (1, 1e-3, 1e-7))
        return next((x for x in points if np.isfinite(sample.value(x))), self.start)

    def penalties(self, name: str) -> list[str]:
        """The Potentials that may be part of this variable's prior."""
        graph, request = self.graph, self.problem.request
        return [
            potential
            for potential in graph.potential_sources
            if request.role(graph, potential) != "likelihood"
            and name in graph.unknowns_behind([graph.densities[potential]])
        ]

    def _others(self, name: str, graphs: list[object]) -> list[str]:
        return [n for n in self.graph.unknowns_behind(graphs) if n != name and n in self.movable]

    def centred(self, name: str, penalties: list[str]) -> list[str]:
        """The parameters that are free to make the variable's prior narrower."""
        densities, spans = self.graph.densities, self.parameters.spans
        parents = self._others(name, [densities[name]])
        found = self._free_among(parents, self._peak(name), self.point) if parents else []
        if parents and not found and self.graph.unknowns[name].transform is not None:
            # The bounds of an interval set its width, which its transform then hides.
            jacobian = self.factory.term(self.graph.log_jacobian(name))
            middle = self.point.copy()
            middle[spans[name]] = 0
            found = self._free_among(parents, lambda x: jacobian.rows(x).sum(), middle)
        for penalty in penalties:
            others = self._others(name, [densities[penalty]])
            if smaller := [n for n in others if len(spans[n]) < len(spans[name])]:
                found += self._free_among(smaller, self._sharpness(name, penalty), self.point)
        return found

    def scaled(self, name: str) -> Path | None:
        """What scales a variable that is centred on zero, wherever it is used."""
        graph, parameters, binding = self.graph, self.parameters, self.problem.binding
        if name not in self._scaled:
            span, value = parameters.spans[name], graph.unknowns[name].value
            scalars = sum(len(own) == 1 for own in parameters.spans.values())
            # Scalars may have been declared one by one, and then stacked.
            count = len(span) if len(span) > 1 else (scalars - 1) * (scalars > _FEWEST_SCALARS)
            if count < 2 or len(parameters.names) < 2:
                return None
            given = parameters.values(self.start) | dict(binding.inputs)

            def at(effects: Array | float) -> Evaluator:
                full = np.broadcast_to(effects, np.shape(given[value]))
                return binding.evaluator(given | {value: full}, parameters.offsets)

            users = [n for n in graph.densities if n != name and n not in self.penalties(name)]
            users = [n for n in users if n not in graph.unknowns or n in graph.relevant]
            responses = [own.value for own in graph.observed.values()]
            with building():
                scaling = Scaling(value, at, parameters.offsets, responses, count)
                self._scaled[name] = scaling.scaled([graph.densities[n] for n in users])
        return self._scaled[name]

    def non_centred(self, name: str) -> list[str]:
        """The parameters that are free to stretch the variable before the data see it."""
        if (path := self.scaled(name)) is None:
            return []
        factors: list[object] = list(path.factors)
        terms = [self.factory.term(factor) for factor in factors]

        def size(x: Array) -> float:
            # Unequal weights, since a correlation changes a factor but not its sum of squares.
            squares = (np.square(term.rows(x)) for term in terms)
            return sum(np.log(own @ (2 + np.sin(np.arange(len(own))))) for own in squares)

        scales, without = self._others(name, factors), self.point.copy()
        # Other effects would pass for a part of the likelihood that needs the scale.
        for other in (n for n in self.parameters.names if n not in scales):
            span, own = self.parameters.spans[other], self.scaled(other)
            is_plain = self.graph.unknowns[other].transform is None
            if is_plain and (own is not None or len(span) > 1) and not np.any(own and own.zero):
                without[span] = self._centre(other)
            elif own is not None:
                without[span] = np.ravel(own.zero)
        return self._free_among(scales, size, without)

    def _centre(self, name: str) -> Array | float:
        """Of the prior of a variable with no transform."""
        values = self.problem.binding.evaluator(self.parameters.values(self.point))
        try:
            return np.ravel(values.value(self.graph.centre(name)))
        except (NotImplementedError, ValueError):
            return 0.0

    def _peak(self, name: str) -> Function:
        """The prior's log density at its own centre, on the unconstrained scale."""
        graph, parameters, binding = self.graph, self.parameters, self.problem.binding
        jacobian = [graph.log_jacobian(name)] if graph.unknowns[name].transform else []
        pieces = map(self.factory.pieces, [graph.densities[name], *jacobian])
        terms = [term for own in pieces for term, _ in own]

        def peak(x: Array) -> float:
            try:
                centre = binding.evaluator(parameters.values(x)).value(graph.centre(name))
                x = parameters.place(binding, x, {name: centre}, "its prior")
            except (NotImplementedError, ValueError):
                return np.nan
            return sum(term.evaluate(x, 0).value for term in terms)

        return peak

    def _sharpness(self, name: str, penalty: str) -> Function:
        """A second difference of a Potential in the variable, which a mere shift leaves alone."""
        span, step = self.parameters.spans[name], np.zeros(len(self.start))
        step[span] = 10 * np.random.default_rng(1).standard_normal(len(span))
        terms = [term for term, _ in self.factory.pieces(self.graph.densities[penalty])]

        def sharpness(x: Array) -> float:
            a, b, c = (sum(t.evaluate(x + k * step, 0).value for t in terms) for k in (-1, 0, 1))
            return float(np.log(abs(a - 2 * b + c) + 1e-9 * abs(a - c) + 1e-300))

        return sharpness

    def _free_among(self, names: list[str], width: Function, x: Array) -> list[str]:
        """The variables that change a width, if they can while the likelihood at `x` stays put.

        An unknown change counts as one.
        """
        rng = np.random.default_rng(0)

        def change(coordinates: Array, direction: Array) -> float:
            step = np.zeros(len(x))
            step[coordinates] = _STEP * self.sizes[coordinates] * direction
            return abs(width(x + step) - width(x - step)) / _STEP

        spans = {name: np.intersect1d(self.parameters.spans[name], self.free) for name in names}
        changes = {name: change(own, rng.uniform(0.5, 1, len(own))) for name, own in spans.items()}
        if not (
            names := [name for name in names if not changes[name] < 100 * tol.NEGLIGIBLE_SLOPE]
        ):
            return []
        own = np.concatenate([spans[name] for name in names])
        unseen = self._unseen(own, x)
        direction = unseen @ rng.uniform(0.5, 1, unseen.shape[1])
        level = (
            100 * tol.NEGLIGIBLE_SLOPE * np.nan_to_num(max(changes[name] for name in names), nan=1)
        )
        return names if direction.any() and not change(own, direction) < level else []

    def _unseen(self, coordinates: Array, x: Array) -> Array:
        """The directions among these coordinates that move no row of the likelihood."""
        likelihood = smallest_sample(self.problem.assembly.joint.likelihood())
        gradient = likelihood.evaluate(x, 1, coordinates).gradient
        if not gradient.any():
            return np.eye(len(coordinates))
        basis = dense(summing_matrix(coordinates, len(x))) * self.sizes[coordinates]
        triangle = np.zeros((1, len(coordinates)))
        for scores in likelihood.units.scores(x, basis):
            rows = np.nan_to_num(scores / np.abs(scores).max(1, keepdims=True), posinf=0, neginf=0)
            triangle = np.linalg.qr(np.vstack([triangle, rows]), "r")
        return linalg.null_space(triangle, tol.NEGLIGIBLE_SLOPE)
