"""Measures the error of an integral over effects, and names a method that would remove it.

The yardstick is quadrature where the effects split into small groups, expectation propagation
where each row has one index, and otherwise a sample of the effects.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.integration_place import (
    Error,
    Place,
    error_of,
    shift_of,
)
from pointfit.diagnose.sampled_error import sampled_error
from pointfit.numerics.types import Array
from pointfit.objective.far_modes import needed_reach
from pointfit.objective.gaussian_model import CONVERGED, ROUGH, SAFE_POINTS
from pointfit.objective.importance import is_exact
from pointfit.objective.pair_terms import pair_terms
from pointfit.objective.propagation import Propagation
from pointfit.objective.quadrature import MOST_NODES, Quadrature, gauss_hermite, node_count
from pointfit.objective.rules import Integral, Rule

_POINTS = (4, 6, 9, 13, 19, 29, 43, 65, 100, 150, 225)  # each half as many again as the last
_FIRST_POINTS = 9
_NEARBY = 1.0  # SE within which the pair terms need not be measured again
_PAIR_PULL = 2.5  # the most by which its size understates the shift of EP's next term
_HEADROOM, _CHEAP = 2.5, 2e5  # times the points that suffice; rows times nodes
_FINER = 1.3  # times the points, for a rule that can judge another
_MOST_EVALUATIONS = 3e7  # rows times nodes, for groups of several effects
_MANY_ROWS, _MANY_GROUPS, _ONE_GROUP_IN = 50_000, 2000, 10  # for a sample to be read first
_CLEAR_OF_NOISE = 4  # standard deviations of that sample's shift
_LIMIT = 2.0  # root of the deviance at the end of an interval
_WEAK_LOG_SCALE = 0.3  # SE of a log scale, above which its interval reaches far from the estimate
_LOG_STRIDE, _FARTHEST = 3.0, 45.0  # of a log scale, in the search for that end

type Reader = Callable[[int], Array]  # the value and slopes at the maximum, with so many points


def _cost(integral: Integral, points: int) -> float:
    split = integral.split
    return np.inf if split is None else node_count(split.groups, points) * split.rows


def finer_points(integral: Integral, points: int) -> list[int]:
    """The quadrature rules that can judge one with so many points."""
    if (sums := integral.split) is None:
        return []
    most = min(
        MOST_NODES, max(_MOST_EVALUATIONS / sums.rows, _POINTS[-1] * (sums.groups.largest == 1))
    )
    finer = [n for n in _POINTS if n > _FINER * points and node_count(sums.groups, n) <= most]
    # One rule alone says nothing of its own error.
    return finer if len(finer) > 1 or points >= _POINTS[0] else []


def first_rule(integral: Integral) -> Rule:
    """Laplace's method, unless its differenced Hessian costs more than quadrature's exact one."""
    sums = None if integral.laplace.effects.is_quadratic else integral.sums
    is_cheaper = sums is not None and node_count(sums.groups, _FIRST_POINTS) < len(sums.visible)
    return Rule("quadrature", _FIRST_POINTS) if is_cheaper else Rule()


def second_rule(integral: Integral) -> Rule | None:
    """One to search with where Laplace's method has no maximum, which may be its own fault."""
    if integral.laplace.effects.is_quadratic:
        return None
    if finer := finer_points(integral, 1):
        return Rule("quadrature", max(n for n in finer if n <= 2 * _FIRST_POINTS + 1))
    model, start = integral.gaussian, integral.laplace.start
    applies = model.sites and model.points_needed(start, True) and is_exact(model.marginal(), start)
    return Rule("propagation", SAFE_POINTS) if applies else None


def measure(place: Place, is_final: bool) -> Error:
    """If the rule `is_final`, it is enough to know whether its error is harmless."""
    integral, (method, size, _) = place.integral, place.rule
    if integral.laplace.effects.is_quadratic:
        return Error()
    if method == "laplace":
        integral.confirm_split(place.x)
    if method in ("laplace", "quadrature"):
        finer = finer_points(integral, size)
        if finer or size > 1:
            reach = _needed_reach(place)
            wide = [n for n in (size, *finer) if gauss_hermite(n)[0].max() >= reach]
            if not wide:
                return Error(np.inf, 0.0, Rule("quadrature", finer[-1]) if finer else None)
            finer = [n for n in wide if n > size]
        if finer:
            read = _reader_of_a_sample(place, finer[0]) or partial(_reading, place)
            return _by_quadrature(place, read, finer, is_final)
    if method == "quadrature" and size >= _POINTS[0]:
        # No finer rule is within reach, so the step from a coarser one must bound the error.
        coarser = place.reading(integral.objective(Rule(method, 3 * size // 4), place.x))
        # The finest rule of all fails only where no number of points would do.
        has_failed = size == _POINTS[-1] and not _agree(place.own, coarser)
        return Error(np.inf if has_failed else shift_of(place.own - coarser))
    if (
        method not in ("sampling", "expansion")
        and (found := _by_propagation(place, is_final)) is not None
    ):
        return found
    return Error() if is_exact(integral.laplace, place.x) else sampled_error(place, is_final)


def shift_of_upper_limits(place: Place, finer: Rule, scales: Array) -> float:
    """The most, in standard errors, by which `finer` would move the upper limit of a weak scale.

    Laplace's method is exact at a scale of zero, so its error near there says nothing of its error
    where a profile goes. `scales` are log coordinates. This is 0 unless `finer` is cheap.
    """
    if _cost(place.integral, finer.size) >= _CHEAP:
        return 0.0
    laplace, sd = place.integral.laplace, np.full(len(place.x), np.inf)
    sd[place.restricted.free] = np.linalg.norm(place.root, axis=1)
    top, shift = laplace.value(place.x), 0.0
    for i in scales[~(sd[scales] < _WEAK_LOG_SCALE)]:
        if (x := _upper_limit(place, i, top)) is not None:
            gap = place.integral.objective(finer, laplace.with_modes(x)).value(x) - laplace.value(x)
            shift = max(shift, float(np.nan_to_num(abs(gap), posinf=0)) / _LIMIT)
    return shift


def _upper_limit(place: Place, i: int, top: float) -> Array | None:
    """The point that is higher in coordinate i alone, until Laplace's likelihood rules it out."""
    unit = np.arange(len(place.x)) == i

    def is_inside(gap: float) -> bool:
        return top - place.integral.laplace.value(place.x + gap * unit) < _LIMIT**2 / 2

    low = 0.0
    while is_inside(low + _LOG_STRIDE):
        if (low := low + _LOG_STRIDE) > _FARTHEST:
            return None
    for half in _LOG_STRIDE / 2 ** np.arange(1, 7):
        low += half * is_inside(low + half)
    return place.x + low * unit


def _needed_reach(place: Place) -> float:
    if (sums := place.integral.sums) is None:
        return 0.0
    return needed_reach(Quadrature(place.integral.laplace, 1, sums, place.x), place.x)


def _agree(first: Array, second: Array) -> bool:
    return (
        shift_of(first - second) < tol.RULES_AGREE and abs(first[0] - second[0]) < tol.RULES_AGREE
    )


def _reading(place: Place, points: int) -> Array:
    if points == place.rule.size:
        return place.own
    return place.reading(place.integral.objective(Rule("quadrature", points), place.x))


def _reader_of_a_sample(place: Place, finer: int) -> Reader | None:
    """Some of very many groups can show that an error matters, though never that it does not."""
    sums, x = place.integral.sums, place.x
    if sums is None or sums.rows < _MANY_ROWS or sums.count < _MANY_GROUPS or not len(place.z):
        return None
    some, beside = sums.sample(sums.count // _ONE_GROUP_IN), map(place.beside, np.eye(len(place.z)))
    basis = np.column_stack([(there - x) / length for there, length in beside])

    @cache
    def by_group(points: int) -> Array:
        found = Quadrature(place.integral.laplace, points, some, x).by_group(x, basis)
        return np.full((some.count, 1 + len(place.z)), np.nan) if found is None else found

    change = by_group(finer) - by_group(place.rule.size)
    noise = shift_of(change.std(0)) * np.sqrt(some.count)
    if not tol.HARMLESS_SHIFT + _CLEAR_OF_NOISE * noise < shift_of(change.sum(0)) < np.inf:
        return None
    return lambda points: by_group(points).sum(0)


def _by_quadrature(place: Place, read: Reader, finer: list[int], is_final: bool) -> Error:
    """More points, until two rules agree."""
    rules, readings = [place.rule], [read(place.rule.size)]
    for points in finer:
        rules.append(Rule("quadrature", points))
        readings.append(read(points))
        whole = readings[-1] - readings[0]
        if _agree(*readings[-2:]):
            # A profile goes where the integral is harder, so take more points if they are cheap.
            wider = [
                n for n in finer if n <= _HEADROOM * points and _cost(place.integral, n) < _CHEAP
            ]
            enough = rules[max(len(rules) - 2, 1)].size
            return error_of(whole, Rule("quadrature", max([enough, *wider])))
        if is_final and not shift_of(whole) < 10 * tol.HARMLESS_SHIFT:
            break
    return error_of(readings[-1] - readings[0], rules[-1])


def _pairs(place: Place, rough: Propagation, first: Array) -> Array:
    """The value and slopes of EP's next term. `first` is what EP itself adds to Laplace's."""
    found, directions = np.zeros(len(first)), np.eye(len(place.z))
    if place.is_large:
        # The next term pulls much as the first did, and about in proportion to its size.
        found[0] = pair_terms(rough, place.x)
        found[1:] = first[1:] * min(_PAIR_PULL * abs(found[0]) / max(abs(first[0]), 1e-300), 1)
        if not shift_of(found) > tol.HARMLESS_SHIFT:
            return np.nan_to_num(found)
        directions, found[1:] = first[None, 1:] / shift_of(first), 0
    exact = Propagation(rough.base, rough.points, rough.model, CONVERGED)
    found[0] = pair_terms(exact, place.x)
    for direction in directions:
        there, length = place.beside(direction)
        found[1:] += direction * (pair_terms(exact, there) - found[0]) / length
    return np.nan_to_num(found)


def _by_propagation(place: Place, is_final: bool) -> Error | None:
    """None if EP does not apply, or does not settle."""
    integral, x, (method, size, _) = place.integral, place.x, place.rule
    model, is_used = integral.gaussian, method in ("propagation", "pair terms")
    if not model.sites or (points := model.points_needed(x, is_rough=not is_used)) is None:
        return None
    if not is_exact(model.marginal(), x):
        return None
    if is_used and points > size:
        return Error(np.inf, 0.0, Rule(method, points))
    propagation = Propagation(integral.laplace, size if is_used else points, model, ROUGH)
    own = place.own if method == "propagation" else place.reading(propagation)
    if not np.isfinite(own).all():
        return None
    if is_final and shift_of(own - place.own) > tol.HARMLESS_SHIFT:
        return error_of(own - place.own, None)
    laplace = place.reading(integral.laplace) if is_used else place.own
    first = own - laplace
    pairs = np.zeros(len(own)) if is_final and place.is_large else _pairs(place, propagation, first)
    if method == "pair terms":
        # The terms of the expansion shrink about geometrically.
        return Error(shift_of(pairs) ** 2 / max(shift_of(first + pairs), shift_of(pairs), 1e-300))
    error = error_of(pairs + own - place.own, None)
    if is_final or error.shift <= tol.HARMLESS_SHIFT:
        return error
    points = size if is_used else model.points_needed(x, is_rough=False) or points
    if (
        shift_of(pairs) > tol.HARMLESS_SHIFT / 2
        and place.affordable(shift_of(pairs)) > place.solve_work
    ):
        return error._replace(better=Rule("pair terms", points))
    if is_used:
        return error
    left = (shift_of(pairs), pairs[0]) if place.is_large and error.shift < _NEARBY else None
    return error._replace(better=Rule("propagation", points), left=left)
