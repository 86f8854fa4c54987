"""Builds the objective that a request asks for, from the joint density."""

import numpy as np

from pointfit.errors import ModelError
from pointfit.numerics.types import Array
from pointfit.objective.adjusted import Quadrature
from pointfit.objective.base import Objective
from pointfit.objective.discrete import DiscreteMarginal
from pointfit.objective.jeffreys import Jeffreys
from pointfit.objective.joint import Joint
from pointfit.objective.joint_model import JointModel
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.normaliser import Normalisation, normalise
from pointfit.objective.priors import penalties
from pointfit.objective.wrapper import WithPriors


def build_objectives(problem: JointModel) -> tuple[Objective, Objective, Normalisation]:
    """The density of everything continuous, the objective to maximise, and what was normalised."""
    names, parameters, request = problem.integrated_names, problem.parameters, problem.request
    discrete = [name for name in names if problem.graph.unknowns[name].is_discrete]
    continuous = [name for name in names if name not in discrete]
    plain, penalised = problem.assembly.joint, list(penalties(problem.graph, request).values())
    added = normalise(plain, parameters, continuous, penalised, problem.assembly.flat)
    if added.parts:
        parts = [*plain.parts, *added.parts]
        plain = Joint(parts, plain.size, plain.count, plain.weights, plain.constant)
    joint: Objective = plain
    if discrete:
        joint = summed = DiscreteMarginal(problem, plain, discrete)
        if any(name in shared for shared in penalised for name in discrete):
            added = Normalisation((*added.parts, summed.normalise()), added.unknown)
    if request.jeffreys:
        return joint, Jeffreys(problem), added
    latent = np.sort(parameters.coordinates(names))
    return joint, _integrated(problem, plain, joint, latent) if len(latent) else joint, added


def _integrated(problem: JointModel, plain: Joint, joint: Objective, latent: Array) -> Objective:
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
    points = int(problem.request.quadrature or 1)
    found = marginal if points == 1 else Quadrature(marginal, points)
    if not outside:
        return found
    priors = [part for part in plain.parts if part.name in outside]
    return WithPriors(found, Joint(priors, plain.size, 0, None, plain.constant))
