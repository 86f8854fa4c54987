"""An endless variety of starts, around the user's and around the best maximum so far."""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np

from pointfit.estimation.geometry import FAR
from pointfit.estimation.starts import from_data, with_scales_held
from pointfit.estimation.verdict import Maximum
from pointfit.numerics.types import Array
from pointfit.objective.face import Face

_MOST_COMPONENTS = 12


def scatter(
    face: Face,
    start: Array,
    leader: Maximum | None,
    is_doubtful: bool,
    grids: Sequence[Array],
    rng: np.random.Generator,
) -> Iterator[Array]:
    """`grids` has the coordinates of each variable, in its shape."""
    logarithmic = np.isfinite(face.stride)
    best = start if leader is None else _ordinary(face, start, leader)
    width = _width(face, best)
    informed = from_data(face, np.where(logarithmic & (start > best), start, best), rng)
    yield np.where(logarithmic, start, 2 * start - best)
    for turn in count():
        noise, kind = rng.standard_normal(len(start)), turn % 7
        if kind in (0, 2, 4):
            moved = best + noise * width * {0: 1.0, 2: 3.0, 4: 8.0}[kind]
        elif kind == 1:
            moved = np.where(start == 0, noise * np.abs(best), start * np.exp(noise))
        elif kind == 3:
            some = rng.random(len(start)) < 0.6
            moved = np.where(start == 0, best, start) * np.exp(2.5 * noise * some)
        else:
            moved = np.where(rng.random(len(start)) < 0.5, best, start) * (1 + 0.3 * noise)
        scales = (start if kind % 2 else best) + noise * (1 + kind / 4)
        z = np.where(logarithmic, scales, moved)
        yield z if leader else with_scales_held(face, z)
        if is_doubtful or not turn:
            yield from islice(informed, 1)
        if is_doubtful and leader is not None:
            yield from _split(face, start, leader, grids, rng)


def _split(
    face: Face, start: Array, leader: Maximum, grids: Sequence[Array], rng: np.random.Generator
) -> Iterator[Array]:
    """Put a copy of one component in place of another, a dead one if there is any.

    That is a saddle, and the ascent finds the best way to part the two by itself.
    """
    counts = [count for grid in grids for count in grid.shape if 1 < count <= _MOST_COMPONENTS]
    if not counts or (origin := face.lift(start)) is None:
        return
    count, x = rng.choice(counts), leader.x.copy()
    is_dead = np.zeros(count)
    tables = []
    for grid in grids:
        if count in grid.shape:
            tables.append(table := np.moveaxis(grid, grid.shape.index(count), 0).reshape(count, -1))
            is_dead += (np.isin(table, face.free) & ~np.isin(table, leader.face.free)).sum(1)
        elif np.isfinite(face.strides[grid]).all() and grid.shape[-1:] in ((count - 1,), ()):
            x[grid] = origin[grid]  # the weights
    source, *_, target = np.argsort(is_dead + rng.random(count))
    for table in tables:
        x[table[target]] = x[table[source]]
    yield x[face.free]


def _ordinary(face: Face, start: Array, leader: Maximum) -> Array:
    """The maximum, with whatever went to a limit brought back."""
    z, escape = leader.x[face.free], leader.geometry.escape
    if escape is None:
        return z
    return np.where(np.abs(FAR * escape[face.free]) > 0.1 * np.abs(z - start), start, z)


def _width(face: Face, centre: Array) -> Array:
    """The uncertainty that a single observation would leave."""
    at, objective = face(centre, 2), face.objective
    fallback = np.maximum(np.abs(centre), 1.0)
    if not np.isfinite(at.value):
        return fallback
    rows = objective.units if objective.weights is None else objective.weights.sum()
    width = np.sqrt(max(rows, 4) / np.abs(at.hessian.diagonal()))
    return np.where(np.isfinite(width), width, fallback)
