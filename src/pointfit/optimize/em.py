"""The EM algorithm, as the first part of a climb on a mixture with sufficient statistics.

Far from a maximum the Hessian of a mixture is indefinite, and Newton's method creeps. The M-step
has no such trouble, and costs the same for any number of rows: it maximises a weighted sum over
each component's nodes. EM slows down near the maximum, where Newton's method takes over.
"""

import numpy as np

from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.quadratic import QuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.joint import Joint, Part
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.piecewise import has_kinks
from pointfit.terms.composite import is_flat
from pointfit.terms.mixture import Mixture
from pointfit.terms.mixture_route import Shortcut

_MOST_STEPS, _NEWTON_ITERATIONS = 40, 15
_SLOW = 1e-3  # nats for each row that a step must gain for another to follow
_ROUGH = 1e-2  # decrement for each row at which an M-step ends


def _mixtures(restricted: RestrictedObjective) -> dict[Part, Mixture]:
    """Those that have nodes, in a plain sum of terms."""
    parts = restricted.objective.parts if type(restricted.objective) is Joint else []
    terms = {p: p.term.faster if isinstance(p.term, Shortcut) else p.term for p in parts}
    return {part: own for part, own in terms.items() if isinstance(own, Mixture) and own.nodes}


def has_em_steps(restricted: RestrictedObjective) -> bool:
    return bool(_mixtures(restricted))


def has_twins(restricted: RestrictedObjective, x: Array) -> bool:
    """Whether two components are the same at `x`. No gradient would ever part them."""
    return any(
        len({term.rows(x).tobytes() for term in own.nodes.components}) < len(own.components)
        for own in _mixtures(restricted).values()
        if own.nodes
    )


def has_empty_component(restricted: RestrictedObjective, x: Array, is_hard: bool = False) -> bool:
    """Whether one is responsible for fewer rows than it has sufficient statistics."""
    expected = (own.complete_data(x, None, is_hard) for own in _mixtures(restricted).values())
    return any(totals.min() < len(loads) for (_, totals), (_, loads), *_ in expected)


def _expected(joint: Joint, mixtures: dict[Part, Mixture], x: Array, is_hard: bool) -> Joint:
    """The E-step: each mixture is replaced by its expected complete-data density.

    Terms that only mark a support are left out, since the result is checked against the whole.
    """
    parts = [part for part in joint.parts if part not in mixtures and not is_flat(part.term)]
    weights = [np.ones(joint.count) if joint.weights is None else joint.weights]
    for part, mixture in mixtures.items():
        for term, loads in mixture.complete_data(x, part.row_weights(joint.weights), is_hard):
            parts.append(Part(part.name, term, sum(map(len, weights))))
            weights.append(loads)
    return Joint(parts, joint.size, sum(map(len, weights)), np.concatenate(weights))


def _maximised(
    surface: RestrictedObjective, z: Array, model: QuadraticModel | None, tolerance: float
) -> tuple[Array, QuadraticModel | None, float]:
    """The M-step and its gain. The last step's Hessian serves for as long as it predicts well."""
    at = surface(z, 1)
    if model is not None and model.well_conditioned and np.isfinite(at.value):
        step = model.solve(at.gradient)
        gain, promised = surface(z + step, 0).value - at.value, step @ at.gradient / 2
        if np.all(np.abs(step) < surface.stride) and promised / 2 < gain < 1.5 * promised:
            return z + step, model, gain
    top = trust_region_newton(surface, z, tolerance, _NEWTON_ITERATIONS)
    return top.z, top.quadratic, top.value - at.value


def partitioned(restricted: RestrictedObjective, z: Array) -> Array:
    """Each component fitted to the rows that it is likeliest for, as in k-means.

    Wide components that differ only a little would share all the rows, and merge again.
    """
    joint, mixtures, x = restricted.objective, _mixtures(restricted), restricted.lift(z)
    if not (mixtures and isinstance(joint, Joint)) or x is None or has_kinks(restricted, x):
        return z
    if has_empty_component(restricted, x, is_hard=True):
        return z
    surface = restricted.on(_expected(joint, mixtures, x, True))
    moved = _maximised(surface, z, None, _ROUGH * joint.weight_totals()[0].sum())[0]
    return moved if restricted(moved, 0).value > restricted(z, 0).value else z


def em_steps(restricted: RestrictedObjective, z: Array) -> Array:
    """A point at least as high as `z`, which is `z` itself if there is no such mixture."""
    joint, mixtures, x = restricted.objective, _mixtures(restricted), restricted.lift(z)
    if not (mixtures and len(z) and isinstance(joint, Joint)) or x is None:
        return z
    if has_kinks(restricted, x):
        return z
    start, model, rows = z, None, joint.weight_totals()[0].sum()
    for _ in range(_MOST_STEPS):
        surface = restricted.on(_expected(joint, mixtures, x, False))
        z, model, gain = _maximised(surface, z, model, _ROUGH * rows)
        if not gain > _SLOW * rows or (x := restricted.lift(z)) is None:
            break
    return z if restricted(z, 0).value > restricted(start, 0).value else start
