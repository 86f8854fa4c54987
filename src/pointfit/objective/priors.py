"""The part that each prior plays in the objective: used, dropped or flat."""

import numpy as np

from pointfit.algebra.shape import where_possible
from pointfit.errors import ModelError
from pointfit.model.building import building
from pointfit.model.facts.flatness import is_constant_inside
from pointfit.model.inputs.binding import Binding
from pointfit.model.parameters import Parameters
from pointfit.model.rewrites import plain
from pointfit.model.structure import Declared, ModelGraph
from pointfit.objective.joint import Part
from pointfit.objective.request import Request
from pointfit.terms.base import Term
from pointfit.terms.composite import is_flat, row_core
from pointfit.terms.factory import TermFactory
from pointfit.terms.inequalities import inequality_terms
from pointfit.terms.rowwise import RowTerm


def penalties(graph: ModelGraph, request: Request) -> dict[str, list[str]]:
    """The prior Potentials that belong to the density of integrated variables, and to which."""
    listed = () if isinstance(request.flat, bool) else request.flat
    found = {
        name: [n for n in graph.unknowns_behind([graph.densities[name]]) if n in request.integrate]
        for name in graph.potential_sources
        if request.integrate and request.role(graph, name) == "prior" and name not in listed
    }
    return {name: integrated for name, integrated in found.items() if integrated}


def prior_parts(
    factory: TermFactory, binding: Binding, parameters: Parameters, request: Request
) -> tuple[list[Part], float, dict[str, list[str]]]:
    """The terms of the priors, the total height of the flat ones, and the names in each role."""
    graph, parts, constant = binding.graph, [], 0.0
    roles: dict[str, list[str]] = {"used": [], "dropped": [], "flat": []}
    integrated, owners = request.integrate or (), penalties(graph, request)
    penalised = {name for names in owners.values() for name in names}
    potentials = [n for n in graph.potential_sources if request.role(graph, n) != "likelihood"]
    for name in [*graph.relevant, *potentials]:
        own, density = graph.unknowns.get(name), graph.densities[name]
        if name in request.fixed and set(graph.unknowns_behind([density])) <= set(request.fixed):
            continue
        if own is not None and graph.is_transformed:
            _require_room(own, factory)
        terms = [term for term, _ in factory.pieces(density)]
        is_always_possible = all(isinstance(t, RowTerm) and t.formula.is_finite for t in terms)
        flat = all(map(is_flat, terms))
        flat = flat or (not is_always_possible and is_constant_inside(density, factory.values))
        height = sum(_height(term, parameters) for term in terms) if flat else np.nan
        if name in request.coefficients and request.drops(name):  # REML gives it a flat prior
            roles["flat"].append(name)
            roles["dropped"] += [] if flat else [name]
            terms = []
        elif name in integrated or name in owners:
            roles["flat"] += [name] if flat and own and name not in penalised else []
        elif np.isfinite(height):
            roles["flat"].append(name)
            constant, terms = constant + height, []
        elif request.drops(name):
            roles["dropped"].append(name)
            terms = []
        else:
            roles["used"].append(name)
        # A search sees the edge of a support only in a plain row-wise formula.
        shows_support = terms and all(isinstance(term, RowTerm) for term in terms)
        if not (shows_support or is_always_possible or name in integrated or name in owners):
            inequalities = inequality_terms(factory, binding, parameters, name)
            terms += [
                inequality for inequality in inequalities if not terms or row_core(inequality)
            ]
        needs_jacobian = (name in integrated or request.jacobian) and name not in request.fixed
        if own is not None and own.transform and needs_jacobian:
            jacobians = [term for term, _ in factory.pieces(graph.log_jacobian(name))]
            terms += jacobians
            if name not in integrated and not all(map(is_flat, jacobians)):
                roles["used"].append(f"Jacobian of {name}")
        # A penalty takes the name of its effects, since the marginal likelihood keeps those.
        parts += [Part(owners[name][-1] if name in owners else name, term) for term in terms]
    return parts, constant, roles


def _require_room(own: Declared, factory: TermFactory) -> None:
    """Refuse a variable that is tied by an equation, such as a sum, that no transform keeps."""
    op = own.rv.owner.op
    if own.transform is not None or own.is_discrete or not getattr(op, "ndim_supp", 0):
        return
    with building():
        usual = own.usual_transform
        free = None if usual is None else plain([usual.forward(own.value, *own.rv.owner.inputs)])[0]
    if free is not None and factory.values.size(free) < factory.values.size(own.value):
        raise ModelError(
            f"The elements of `{own.name}` are tied by an equation, such as their sum, which only "
            "a transform can keep. Leave out default_transform=None."
        )


def _height(term: Term, parameters: Parameters) -> float:
    """The value of a flat term inside its support."""
    core = row_core(term)
    is_plain = core is not None and is_flat(term)
    inside = core.with_formula(where_possible(core.formula)) if core and is_plain else term
    return inside.evaluate(np.resize(parameters.start, inside.size), 0).value
