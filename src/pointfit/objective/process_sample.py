"""A few points of a Gaussian process, on which a search costs a hundredth as much."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from pointfit.algebra.expression import unknown
from pointfit.numerics.types import Array
from pointfit.objective.joint import Joint, Part
from pointfit.objective.linked_effects import LinkedEffects
from pointfit.objective.links import Process, moved, reads
from pointfit.terms.base import Term
from pointfit.terms.coloured import Coloured
from pointfit.terms.composite import Composite
from pointfit.terms.design import Design
from pointfit.terms.gaussian import GaussianTerm
from pointfit.terms.quadratic_forms import QuadraticForms, Residuals
from pointfit.terms.rowwise import RowTerm


def process_sample(effects: LinkedEffects) -> tuple[Joint, Array] | None:
    """The joint density of those points and of the units that read no others, and its effects.

    It is always centred: only the other parameters are carried from it to the whole model.
    """
    joint, links = effects.joint, effects.links
    if len(links.processes) != 1 or links.sparse or links.gaussians:
        return None
    (process,), latent = links.processes, effects.latent
    if (chosen := process.matrices.representatives()) is None:
        return None
    places, is_kept = latent[process.effects], np.ones(joint.count, bool)
    left_out = np.isin(effects.working, np.delete(process.places, chosen)).astype(float)
    for part, rows in zip(links.rows, effects.rows.rows, strict=True):
        touches = sum(abs(loading) @ left_out for loading in rows.loadings.values())
        if np.any(touches) and not part.is_likelihood:
            return None
        is_kept[part.unit_index[touches > 0] if part.is_likelihood else []] = False
    parts = [
        replace(part, term=_centred(part.term, process, places))
        for part in joint.parts
        if part.is_likelihood or not reads(part.term, places)
    ]
    if not is_kept.any():
        return None
    forms = QuadraticForms(
        process.matrices.principal(chosen), _residuals(process, places, joint.size).elements(chosen)
    )
    constant = np.array([-len(chosen) * np.log(2 * np.pi) / 2])
    name = next(p.name for p in joint.parts if not p.is_likelihood and reads(p.term, places))
    parts.append(Part(name, GaussianTerm(forms, constant, -1)))
    whole = Joint(parts, joint.size, joint.count, joint.weights, joint.constant)
    return whole.of_units(np.flatnonzero(is_kept)), np.setdiff1d(latent, np.delete(places, chosen))


def _residuals(process: Process, places: Array, size: int) -> Residuals:
    if process.centred is not None:
        return process.centred.forms.residuals
    design = Design(0, places, sparse.eye_array(len(places), format="csr"))
    term = RowTerm(unknown(0), [], {}, [design], len(places), size)
    return Residuals(term, None, np.zeros(1, int), len(places))


def _centred(term: Term, process: Process, places: Array) -> Term:
    """The term, reading the process from the `places` of its noise."""
    if not isinstance(term, Composite):
        return term
    inner: list[Term] = []
    size, targets = term.size, [np.arange(term.size)]
    for own in term.inner:
        if isinstance(own, Coloured) and own.matrices.var is process.matrices.var:
            targets.append(places)
        else:
            targets.append(size + np.arange(own.count))
            inner, size = [*inner, own], size + own.count
    outer = moved(term, np.concatenate(targets), size)
    return Composite(outer, inner) if inner else outer
