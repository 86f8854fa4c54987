"""Tells a limit from a ridge, by the two sides of the profile along each weak coordinate.

| The profile is level                       | The coordinate is                                |
| ------------------------------------------ | ------------------------------------------------ |
| on both sides, or up to a jump on one      | on a ridge                                       |
| on one side, and falls gradually opposite  | at a limit, along a recession direction          |
| on neither, but along with others          | in a cone of limits, as in complete separation   |
| on neither                                 | on a closed ridge, or at a sharply curved peak   |

A limit becomes the status `infinite` or `boundary` by what it does to each parameter's value.
"""

from collections.abc import Iterator

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.faded_coordinates import judge_faded
from pointfit.diagnose.separation import unforced
from pointfit.diagnose.weak_profile import BetterPoint, Side, WeakProfile
from pointfit.numerics.quadratic import SparseQuadraticModel
from pointfit.numerics.types import Array
from pointfit.optimize.geometry import Geometry
from pointfit.optimize.trace import log

_MOST_TRACED = 30  # coordinates; the rest are judged from one point on each side
_STEPS_TRAVELLED = 25  # a step towards a limit is this share of the way that the climb came
_CONE_STEPS = (5, 25, 1000)  # a closed ridge is level for a while too, so the last is very far
_CURVED_PACE = 0.04  # e-folds for each step towards a limit, if the way there is curved
_STRETCHES = 8  # in which each half of a curved way is followed
_SETTLED_FROM = 7  # the point of a level side at which the other coordinates should be at rest
_SETTLING_RATIO = 30  # of the drift at the maximum to the drift there
_NOT_UNDERFLOWED = 22  # steps back from a limit, where separated rows still have scores
_MOST_SIGNS, _MOST_COORDINATES = 200, 500  # for the linear programs


def classify(profile: WeakProfile) -> Geometry | None:
    """None if there is a limit but the way to it cannot be followed.

    `j` is a weak coordinate's position among all the parameters, and `place` among the weak ones.
    `signs` has the way to each one's limit, or zero.
    """
    found, weak, rng = Geometry(), profile.weak, np.random.default_rng(0)
    signs, is_curved = np.zeros(len(weak)), np.zeros(len(weak), bool)
    closed: dict[int, Array] = {}  # the direction of each that falls on both sides, by its place
    steep: list[int] = []  # those that do so at once
    untraced, reach = np.zeros(len(profile.x)), np.inf
    is_open, is_aliased = np.ones(len(weak), bool), np.zeros(len(weak), bool)
    if len(weak) > _MOST_TRACED or isinstance(profile.ascent.quadratic, SparseQuadraticModel):
        signs, is_idle = judge_faded(profile)
        is_open, idle = (signs == 0) & ~is_idle, weak[is_idle]
        log.debug("%d go to a limit by themselves, and %d are idle", np.sum(signs != 0), len(idle))
        found.ridges += [np.empty(0)] * len(idle)
        untraced[idle] = rng.uniform(0.5, 1, len(idle)) * profile.unit[idle]
    for turn, place in enumerate(np.flatnonzero(is_open).tolist()):
        j, is_brief = weak[place], turn >= _MOST_TRACED
        direction = profile.along(place)
        up, down = profile.sides(j, direction, is_brief)
        log.debug("coordinate %d: upwards %s, downwards %s", j, *map(_in_words, (up, down)))
        reach = min(reach, up.reach, down.reach) if profile.is_log[j] else reach
        is_curved[place] = up.is_curved or down.is_curved
        level, other = (up, down) if up.is_level else (down, up)
        is_blocked = is_curved[place] and (up.is_blocked or down.is_blocked)
        if other.is_level or is_blocked or (level.is_level and profile.ends_in_a_jump(j, other)):
            is_aliased[place] = not profile.is_faded[place]
            found.ridges.append(np.empty(0) if is_brief else direction)
            found.witnesses += [] if is_brief else up.witnesses + down.witnesses
            untraced += is_brief * rng.uniform(0.5, 1) * profile.unit[j] * direction
        elif level.is_level:
            signs[place] = 1 if up.is_level else -1
            _require_settled(profile, j, direction, level)
        else:
            closed[place] = direction
            steep += [] if is_brief or up.points or down.points else [place]
            found.witnesses += up.witnesses + down.witnesses
    found.witnesses += [profile.x + untraced] if untraced.any() else []

    moves = signs * np.where(profile.is_log, 1.0, profile.unit / _STEPS_TRAVELLED)[weak]
    # The way that the climb was heading, in the coordinates that are not on a ridge.
    is_leaving = (signs != 0) | np.isin(range(len(weak)), list(closed))
    heading = is_leaving * profile.travel[weak] / _STEPS_TRAVELLED
    if closed and _is_cone(profile, heading):
        log.debug("together they are level along the way that the climb came: a cone of limits")
        moves, signs[list(closed)] = heading, 1
    elif len(closed) == len(steep) == 1 and signs.any():
        # On the way to a limit, a smooth rise may sharpen into the edge of the support.
        found.cusps = weak[steep]
    elif closed:
        found.singular = True
        found.ridges += closed.values()
        found.witnesses += [profile.x + profile.unit[weak[p]] / 10 * d for p, d in closed.items()]

    found.limits = int(np.count_nonzero(signs))
    if not found.limits:
        return found
    found.recession = _without_drift(profile, profile.direction(moves))
    found.unforced = _unforced(profile, found.recession, ~is_aliased)
    if (is_curved & (signs != 0)).any() or profile.restricted.constraints:
        pace = min(_CURVED_PACE, reach / (2 * tol.TO_THE_LIMIT))
        found.curve = _follow(profile, moves * np.where(is_curved & profile.is_log[weak], pace, 1))
        return found if found.curve else None
    return found


def _in_words(side: Side) -> str:
    return "level" if side.is_level else "blocked" if side.is_blocked else "falls"


def _require_settled(profile: WeakProfile, j: int, direction: Array, side: Side) -> None:
    """Go on towards a limit if the other coordinates still drift here, but not farther out."""
    if profile.is_log[j] and len(side.points) > _SETTLED_FROM + 1:
        there, beyond = side.points[_SETTLED_FROM : _SETTLED_FROM + 2]
        early, late = (profile.drift(step).max(initial=0) for step in (direction, beyond - there))
        if early > max(tol.SETTLING / _SETTLING_RATIO, _SETTLING_RATIO * late):
            raise BetterPoint(there)


def _is_cone(profile: WeakProfile, heading: Array) -> bool:
    """Under complete separation no coordinate can leave alone, but together they can."""
    if not heading.any():
        return False
    direction = profile.direction(heading)
    longest = tol.WIDEST_UNITS / np.abs(direction[profile.is_log]).max(initial=1e-9)
    lengths = np.minimum(_CONE_STEPS, max(longest, _STEPS_TRAVELLED))
    return all(profile.visit(profile.x + k * direction).drop <= profile.level for k in lengths)


def _follow(profile: WeakProfile, moves: Array) -> tuple[Array, Array] | None:
    """Two points on a curved way to the limit, with the other coordinates kept at their best."""
    points, step = [profile.x], profile.direction(moves * tol.TO_THE_LIMIT / _STRETCHES)
    for _ in range(2 * _STRETCHES):
        ahead, drop, _ = profile.advance(points[-1], step)
        if not drop <= profile.fallen:
            return None
        step = ahead - points[-1]
        points.append(ahead)
    return points[_STRETCHES], points[-1]


def _without_drift(profile: WeakProfile, recession: Array) -> Array:
    """Without the slight drift of coordinates that in fact come to rest."""
    recession[profile.regular.free[profile.drift(recession) < tol.SETTLING]] = 0
    return profile.restricted.push_forward(profile.x, recession[profile.restricted.free])


def _unforced(profile: WeakProfile, recession: Array, may_move: Array) -> Array:
    """Coordinates that could head the other way instead, by linear programs on the scores.

    Only the weak ones that `may_move` take part: an aliased one could carry others anywhere.
    """
    objective, weak, unit = profile.restricted.objective, profile.weak[may_move], profile.unit
    is_small = 2 <= len(weak) <= _MOST_SIGNS and len(profile.x) <= _MOST_COORDINATES
    if not is_small or profile.is_log[weak].any() or len(objective.latent.coordinates):
        return np.empty(0, int)
    directions = (profile.direction(moves) for moves in np.diag(unit[profile.weak])[may_move])
    basis = np.column_stack([_without_drift(profile, direction) for direction in directions])
    heading, nearer = (recession / unit)[weak], profile.x - _NOT_UNDERFLOWED * recession

    def separated_rows() -> Iterator[Array]:
        for scores in objective.units.scores(nearer, np.hstack([basis, np.diag(unit)])):
            along, whole = np.split(scores, [len(weak)], axis=1)
            along = along[np.abs(along).sum(1) > tol.NO_PART * np.abs(whole).sum(1)]
            along = along / np.abs(along).max(1, keepdims=True)
            yield along[along.round(9) @ heading > 0]

    sizes = np.abs(basis).max(1)
    moved = np.flatnonzero(sizes > tol.NO_PART * unit)[:_MOST_SIGNS]
    signs = basis[moved] * (np.sign(recession[moved]) / sizes[moved])[:, None]
    return moved[unforced(separated_rows, heading, signs)]
