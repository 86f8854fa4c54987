"""Refuses a posterior that has a mode but cannot be normalised.

Along each coordinate with a flat prior or in a density that the user wrote, the marginal density is
followed outwards, by Laplace's method over the other coordinates. Its mass for each doubling of the
distance must fall.
"""

import numpy as np

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.inference.sampler.target import Peak, Target
from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.quadratic import DenseQuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.terms.composite import is_flat, row_core

_REACH = 8.0  # SE at which a parabola has fallen by 32 nats
_PARABOLIC = 20.0, 60.0  # nats; a fall between these on both sides is like the parabola's
_FARTHEST, _FARTHEST_LOG = 1e9, 60.0  # in SE; and on a log scale, where rounding would take over
_ROUGH, _MOST_STEPS = 1e-2, 25  # Newton's decrement and steps at each distance
_STILL_FALLING = 0.05  # nats for each doubling of the distance, at the end of the way
_ROUNDS_TO_AN_END = 36.0  # a logit whose value cannot be told from the end of its interval
_OVERFLOW = 350.0  # a value whose exponential can no longer be squared


def require_proper(target: Target, peaks: list[Peak]) -> None:
    """Also sets the target's limits on a log scale, at the point where no mass is left.

    Beyond it, the Jacobian of a flat prior may raise the density again without bound.
    """
    problem, free = target.problem, target.surface.free
    is_improper = np.isin(free, problem.parameters.coordinates(problem.improper))
    doubtful = np.flatnonzero(is_improper | np.isin(free, _under_own_densities(problem)))
    if not len(doubtful) or (problem.objective.traits.is_concave and not len(target.latent)):
        return
    peak = max(peaks, key=lambda own: own.log_mass)
    se = np.linalg.norm(peak.root[doubtful], axis=1)
    lines = peak.root[doubtful] @ peak.root.T / se[:, None]
    falls = peak.value - np.array([target.values(peak.z + s * _REACH * lines) for s in (-1, 1)])
    is_parabolic = ((_PARABOLIC[0] < falls) & (falls < _PARABOLIC[1])).all(0)
    for j, line, is_plain in zip(doubtful, lines, is_parabolic, strict=True):
        for end, side in enumerate((-1, 1)):
            distance = _REACH if is_plain else _emptied(target, peak, int(j), side * line)
            if distance is None:
                raise ModelError(
                    "The posterior is improper: its mass does not run out as "
                    f"`{problem.parameters.owners(free[[j]])[0]}` {('falls', 'grows')[end]}. "
                    "Give it a proper prior."
                )
            if target.surface.is_log_scale[j] and is_improper[j]:
                outermost = max(side * own.z[j] for own in peaks)
                target.limits[end, j] = side * (outermost + distance * line[j])


def _under_own_densities(problem: Problem) -> Array:
    """The coordinates in a density that the user wrote, which need not have a finite integral."""
    graph = problem.graph
    custom = [name for name in problem.parameters.names if graph.unknowns[name].is_custom]
    parts = (p for p in problem.assembly.joint.parts if p.name in graph.potential_sources)
    read = [part.term.depends for part in parts if not is_flat(part.term)]
    return np.concatenate([problem.parameters.coordinates(custom), *read])


def _may_be_cut_off(target: Target) -> bool:
    """Whether a Potential has an edge, or no formula that would show one."""
    joint = target.problem.assembly.joint
    edged = {own.name for own in joint.breakpoints(target.mode.x)}
    edged |= {part.name for part in joint.parts if row_core(part.term) is None}
    return not edged.isdisjoint(target.problem.graph.potential_sources)


def _emptied(target: Target, peak: Peak, j: int, line: Array) -> float | None:
    """The distance in SE at which the marginal of coordinate `j` has no mass left, if any."""
    surface, others = target.surface, np.arange(target.size) != j
    is_log = surface.is_log_scale[j]
    farthest = _FARTHEST_LOG / abs(line[j]) if is_log else _FARTHEST
    z, slope, last, distance = peak.z, line, 0.0, 2.0
    top = mass = previous = peak.log_mass - np.log(abs(line[j]))
    level = before = peak.value  # the heights at the last two distances
    while last < farthest:
        held = z.copy()
        held[j] += (distance - last) * line[j]
        starts = np.array([z + (distance - last) * slope, held])
        if not np.isfinite((heights := target.values(starts)).max()):
            if is_log and abs(held[j]) > _ROUNDS_TO_AN_END:
                break
            # A level shelf below the peak that ends only where floating point does is endless.
            is_shelf = abs(level - before) < _STILL_FALLING < peak.value - level
            is_overflow = abs(held[j]) > _OVERFLOW and not _may_be_cut_off(target)
            return None if is_shelf and is_overflow else distance
        there, height, log_volume = starts[heights.argmax()].copy(), heights.max(), None
        if others.any():
            rest = surface.holding(surface.point(there), surface.free[[j]])
            ascent = trust_region_newton(rest, there[others], _ROUGH, _MOST_STEPS)
            there[others], height = ascent.z, ascent.value
            if ascent.converged and isinstance(ascent.quadratic, DenseQuadraticModel):
                root = ascent.quadratic.root
                log_volume = np.linalg.slogdet(root.T @ root)[1] / 2
        if log_volume is None or not np.isfinite(log_volume):
            log_volume = peak.log_mass - peak.value - np.log(abs(line[j]))
        previous, mass = mass, height + log_volume + np.log(distance)
        top, before, level = max(top, mass), level, height
        if mass < top - tol.DEEP_VALLEY:
            return distance
        slope, z, last = (there - z) / (distance - last), there, distance
        # Long steps on a log scale could cross a valley unseen.
        distance += min(distance, max(1 / abs(line[j]), distance / 4)) if is_log else distance
    return np.inf if mass < previous - _STILL_FALLING else None
