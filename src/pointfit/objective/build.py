"""Builds the objective that a request asks for, from the joint density."""

from typing import NamedTuple

import numpy as np

from pointfit.errors import ModelError, listing
from pointfit.model.building import building
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.counts import CountMarginal, first_windows, lowered_sum
from pointfit.objective.discrete import DiscreteMarginal
from pointfit.objective.jeffreys import Jeffreys
from pointfit.objective.joint import Joint, Part
from pointfit.objective.joint_model import JointModel
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.normaliser import Normalisation, normalise
from pointfit.objective.priors import penalties
from pointfit.objective.rebasing import Rebased, Shear
from pointfit.objective.rules import Integral, Rule
from pointfit.objective.states import MOST_STATES, discrete_supports
from pointfit.objective.wrapper import WithPriors

_FEW_VALUES = 8  # of a discrete unknown, for which a term for each value is as fast as one for all


class Objectives(NamedTuple):
    unintegrated: Objective  # the density of everything continuous
    normalisation: Normalisation
    integral: Integral | None = None
    outside: Joint | None = None  # priors that stay outside the integral
    shear: Shear | None = None  # to the basis in which `integral` has REML's coefficients

    def to_maximise(self, problem: JointModel, near: Array | None = None) -> Objective:
        if problem.request.jeffreys:
            return Jeffreys(problem)
        if self.integral is None:
            return self.unintegrated
        found = self.integral.objective(Rule.of(problem.request), near)
        found = found if self.shear is None else Rebased(found, self.shear)
        return found if self.outside is None else WithPriors(found, self.outside)


def build_objectives(problem: JointModel) -> Objectives:
    names, parameters, request = problem.integrated_names, problem.parameters, problem.request
    discrete = [name for name in names if problem.graph.unknowns[name].is_discrete]
    continuous = [name for name in names if name not in discrete]
    plain, penalised = problem.assembly.joint, list(penalties(problem.graph, request).values())
    added = normalise(plain, parameters, continuous, penalised, problem.assembly.flat)
    if extra := [*added.parts, *_pins(problem)]:
        parts = [*plain.parts, *extra]
        plain = Joint(parts, plain.size, plain.count, plain.weights, plain.constant)
    joint: Objective = plain
    if discrete:
        has_penalty = any(name in shared for shared in penalised for name in discrete)
        joint = _summed(problem, plain, discrete, has_penalty)
        if has_penalty and isinstance(joint, DiscreteMarginal):
            added = Normalisation((*added.parts, joint.normalise()), added.unknown)
    latent = np.sort(parameters.coordinates(names))
    if request.jeffreys or not len(latent):
        return Objectives(joint, added)
    coefficients = parameters.coordinates(problem.reml_names)
    shear = None if discrete else Shear.of(problem.assembly.joint, coefficients)
    inner = joint if shear is None else shear.applied(plain)
    return Objectives(joint, added, *_integral(problem, plain, inner, latent), shear)


def _pins(problem: JointModel) -> list[Part]:
    """A narrow normal density at zero for each of REML's redundant coefficients.

    The likelihood is level in their directions, so the integral is that of the model without them.
    """
    parts = []
    for name, position, width in problem.request.aliased:
        if name in (*problem.integrated_names, *problem.request.coefficients):
            with building():
                z = problem.graph.unknowns[name].value.ravel()[position] / width
                density = -z * z / 2 - np.log(width * np.sqrt(2 * np.pi))
            parts.append(Part(name, problem.term(density)))
    return parts


def _summed(problem: JointModel, plain: Joint, names: list[str], has_penalty: bool) -> Objective:
    graph, parameters = problem.graph, problem.parameters
    if problem.request.weights is not None:
        raise ModelError("`weights` cannot be combined with summing out discrete unknowns.")
    tied = [
        n for n in parameters.names if set(names) & set(graph.unknowns_behind([graph.densities[n]]))
    ]
    if tied:
        raise ModelError(
            f"The prior of {listing(tied)} depends on a discrete unknown, which cannot be "
            "summed out. Use pm.Mixture."
        )
    supports = discrete_supports(problem.binding, parameters, names)
    listed = {name: own for name, own in supports.items() if own is not None}
    is_many = any(own is None or len(own) > _FEW_VALUES for own in supports.values())
    if is_many and not has_penalty and (sums := lowered_sum(problem, plain, names)):
        inside = {part.name for part in sums.joint.parts}
        parts = [part for part in plain.parts if part.name not in inside]
        priors = Joint(parts, plain.size, 0, None, plain.constant)
        windows = first_windows(problem, sums, supports)
        if windows.size <= MOST_STATES or len(listed) < len(names):
            found = CountMarginal(sums, windows, priors, names)
            found.require_summable(parameters.start)
            return found
    if endless := [name for name in names if name not in listed]:
        raise ModelError(
            f"`{endless[0]}` has over {MOST_STATES:,} possible values, which can be summed only if "
            "it enters smooth, elementwise formulas. Give it an upper bound with pm.Truncated."
        )
    return DiscreteMarginal(problem, plain, listed)


def _integral(
    problem: JointModel, plain: Joint, joint: Objective, latent: Array
) -> tuple[Integral, Joint | None]:
    names, parameters = problem.integrated_names, problem.parameters
    breakpoints = joint.breakpoints(parameters.start)
    inside = {
        part.name
        for part in plain.parts
        if part.is_likelihood or part.name in names or np.isin(part.term.depends, latent).any()
    }
    if rough := [c.name for c in breakpoints if c.kind != "inequality" and c.name in inside]:
        raise ModelError(
            f"Laplace's method needs a smooth density, and that of `{rough[0]}` has kinks."
        )
    outside = {breakpoint.name for breakpoint in breakpoints} - inside
    if outside:
        joint = joint.likelihood({part.name for part in plain.parts} - outside)
    marginal = LaplaceMarginal(joint, latent, names, parameters.start, parameters.stride)
    priors = [part for part in plain.parts if part.name in outside]
    kept = Joint(priors, plain.size, 0, None, plain.constant) if outside else None
    return Integral(marginal), kept
