"""The search for the highest maximum: one climb by find_MAP, then scouts from other starts."""

from dataclasses import dataclass

import numpy as np

from pointfit.estimation.climb import climb
from pointfit.estimation.cornering import has_kinks
from pointfit.estimation.finds import Finds
from pointfit.estimation.frugal import certify_frugally
from pointfit.estimation.jumps import scan_jumps
from pointfit.estimation.layout import Layout
from pointfit.estimation.scouts import Scouts
from pointfit.estimation.starts import rescale
from pointfit.estimation.verdict import Failure, Maximum, certify, local_ascent
from pointfit.numerics.types import Array
from pointfit.objective.base import Objective
from pointfit.objective.face import Face


@dataclass(frozen=True)
class Search:
    """The certified maxima, best first, and the climbs that certified nothing.

    With no maxima, the first failure is the one that explains why.
    """

    maxima: list[Maximum]
    failures: list[Failure]
    anchor: Array


def search(
    face: Face,
    z: Array,
    layout: Layout,
    starts: int | None,
    rng: np.random.Generator,
    is_refit: bool = False,
) -> Search:
    pilot = face.objective.pilot()
    rough = face if pilot is None else face.on(pilot)
    given, z = z, rescale(rough, z, layout.with_units)
    anchor = face.point(z)
    rough.objective.audit(anchor)
    z = scan_jumps(rough, z, afresh=True)
    # find_MAP's methods assume a smooth surface, and a concave refit needs no second opinion.
    if not (has_kinks(rough, anchor) or (is_refit and rough.objective.is_concave)):
        z = climb(rough, z)
    scouts = Scouts(rough, anchor, layout, rng, is_sample=pilot is not None)
    finds: Finds = scouts
    if pilot is None:
        scouts.begin(z, starts)
        scouts.run(starts)
    else:
        origins = _explore(face, scouts, z, starts)
        if (scouts.maxima or scouts.failures) and scouts.is_undecided(*_weight_and_margin(rough)):
            finds = _review(face, given, origins, scouts)
        else:
            finds = _finish_on_all_rows(face, origins, anchor)
    if finds.maxima and (stuck := finds.stuck()):
        return Search([], [stuck], anchor)
    return Search(finds.ranked(), finds.failures, anchor)


def _approach(face: Face, sample: Objective, z: Array, otherwise: Array) -> Array:
    """Climb on a sample of the rows, as far as the sample can be trusted."""
    # Stopping early keeps a level that is separated in the sample alone from running away.
    tolerance = 0.02 * face.objective.units / sample.units
    edge, summit, _ = local_ascent(face.on(sample), z, tolerance, 60)
    x = edge.lift(summit.z)
    return otherwise if x is None else x


def _weight_and_margin(sample: Face) -> tuple[float, float]:
    """What a row of the sample counts for, and how far behind on it is too far to catch up."""
    weight = 1.0 if sample.objective.weights is None else sample.objective.weights.mean()
    return weight, (20 + 2 * len(sample.free)) * weight


def _review(face: Face, given: Array, origins: list[Array], pilot: Scouts) -> Finds:
    """The subsample could not tell the maxima apart, so it may have lost the user's start too."""
    larger = face.objective.rehearsal()
    wide = face if larger is None else face.on(larger)
    anchor = face.point(rescale(wide, given, pilot.layout.with_units))
    scouts = Scouts(wide, anchor, pilot.layout, pilot.rng)
    scouts.review(origins)
    if larger is None:
        return scouts
    return _finish_on_all_rows(face, _contenders(scouts), anchor)


def _explore(face: Face, scouts: Scouts, z: Array, starts: int | None) -> list[Array]:
    """The best few points of the subsample, led by the one that the user's start reaches."""
    rough = scouts.face
    first = _approach(face, rough.objective, z, scouts.anchor)
    if not (scouts.usual_count() if starts is None else starts > 1):
        return [first]
    own = scouts.begin(first[face.free], starts, 60)
    scouts.run(starts)
    return _contenders(scouts, own, first)


def _contenders(
    scouts: Scouts, own: Maximum | Failure | None = None, first: Array | None = None
) -> list[Array]:
    """A sample's points that may lead on all the rows. `first` stands for the user's `own`."""
    found = [] if own is None or first is None else [(first, own.value)]
    found += [(other.x, other.value) for other in scouts.ranked()[:3] if other is not own]
    best = max((other.value for other in scouts.maxima), default=-np.inf)
    return [x for x, value in found if value >= best - _weight_and_margin(scouts.face)[1]]


def _finish_on_all_rows(face: Face, origins: list[Array], anchor: Array) -> Finds:
    finds = Finds(face)
    for x in origins:
        if (larger := face.objective.rehearsal()) is not None:
            x = _approach(face, larger, x[face.free], x)
        x = face.objective.head_start(x) if len(origins) == 1 else x
        finds.add(certify_frugally(face, scan_jumps(face, x[face.free], nearby=True), anchor))
    if not finds.maxima:
        finds.add(found := certify(face, anchor[face.free], anchor))
        finds.failures.sort(key=lambda failure: failure is not found)
    return finds
