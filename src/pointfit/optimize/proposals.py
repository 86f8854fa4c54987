"""Where to start another climb: a list of proposals, which take turns.

Each proposal is a method that returns a start, or None where it does not apply. To add one, write
the method and name it in `Proposals.__init__`.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, cycle

import numpy as np
from scipy import special
from scipy.stats import qmc

import pointfit.tolerances as tol
from pointfit.numerics.quadratic import DenseQuadraticModel
from pointfit.numerics.types import Array
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.data_driven import DataDrivenStarts
from pointfit.optimize.em import has_em_steps, partitioned
from pointfit.optimize.far_starts import beyond_a_valley, rises
from pointfit.optimize.layout import Layout
from pointfit.optimize.local_maxima import LocalMaxima
from pointfit.optimize.maximum import Maximum

_MOST_COMPONENTS = 12  # along an axis that may index the components of a mixture
_RADII = (1.0, 3.0, 8.0)  # of random moves, in the uncertainty that a single row would leave
_STRATA = 4  # random moves in one Latin hypercube
_GUESSES, _GUESS_ROWS = (30, 300), 3e5  # guesses from the data: their limits, and their total rows
_MOST_FAR = 2  # starts beyond a valley, from each best maximum
_MOST_REFLECTED, _MOST_LINES = 100, 8  # coordinates, for those starts to be looked for
_COLUMN_SAMPLE = 200  # values drawn from each data column


class Proposals:
    """`initial` is the initial point, and `found` is the search so far."""

    def __init__(
        self,
        restricted: RestrictedObjective,
        initial: Array,
        layout: Layout,
        found: LocalMaxima,
        rng: np.random.Generator,
    ) -> None:
        self.restricted, self.initial, self.layout, self.found, self.rng = (
            restricted,
            initial,
            layout,
            found,
            rng,
        )
        self.start, self.is_log_scale = initial[restricted.free], restricted.is_log_scale
        self._radii = cycle(_RADII)
        self._noise = self._latin_hypercubes()
        self.kinds: list[Callable[[], Array | None]] = [
            self.among_the_data,
            self.one_component_moved,
            self.around_the_best,
            self.at_the_magnitudes_of_the_data,
            self.among_the_data,
            self.one_component_moved,
            self.one_component_copied,
        ]
        if has_em_steps(restricted) and self.data_driven.components > 1:
            # From a start that is far from the data, a large mixture climbs slowly to nothing.
            far = self.around_the_best, self.at_the_magnitudes_of_the_data
            self.kinds = [kind for kind in self.kinds if kind not in far]

    def __iter__(self) -> Iterator[tuple[str, Array]]:
        """Each start, without end, with the name of its proposal."""
        for kind in chain([self.at_the_centres_of_clusters], cycle(self.kinds)):
            if (z := kind()) is not None:
                yield kind.__name__.replace("_", " "), z

    @cached_property
    def data_driven(self) -> DataDrivenStarts:
        return DataDrivenStarts(self.restricted, self.initial, self.layout, self.rng)

    @property
    def _is_doubtful(self) -> bool:
        """Whether there is any sign yet that one climb is not enough."""
        maxima = self.found.maxima
        return len(maxima) != 1 or maxima[0].is_degenerate or self.data_driven.is_periodic

    def _latin_hypercubes(self) -> Iterator[Array]:
        """Standard normal vectors, a few of which cover the range of every coordinate."""
        sampler = qmc.LatinHypercube(len(self.start), rng=self.rng)
        while True:
            yield from special.ndtri(sampler.random(_STRATA))

    def _best(self) -> Array:
        """The best maximum, with whatever went to a limit brought back; or the initial point."""
        if (leader := self.found.best) is None:
            return self.start
        z, recession = leader.x[self.restricted.free], leader.geometry.recession
        if recession is None:
            return z
        escaped = np.abs(tol.TO_THE_LIMIT * recession[self.restricted.free]) > 0.1 * np.abs(
            z - self.start
        )
        return np.where(escaped, self.start, z)

    def at_the_centres_of_clusters(self) -> Array | None:
        z = self.data_driven.at_clusters()
        return None if z is None else partitioned(self.restricted, z)

    def among_the_data(self) -> Array | None:
        z = self.data_driven.start(None, self._is_doubtful) if self.data_driven.placeable else None
        return None if z is None else partitioned(self.restricted, z)

    def one_component_moved(self) -> Array | None:
        leader, data_driven = self.found.best, self.data_driven
        if (
            leader is None
            or not data_driven.placeable
            or not (self._is_doubtful or data_driven.components > 1)
        ):
            return None
        return data_driven.start(leader.x, self._is_doubtful)

    def around_the_best(self) -> Array:
        best, radius = self._best(), next(self._radii)
        widths = np.where(self.is_log_scale, radius ** (1 / 3), radius * self._row_widths(best))
        return best + next(self._noise) * widths

    def _row_widths(self, centre: Array) -> Array:
        """The uncertainty that a single observation would leave."""
        at, objective = self.restricted(centre, 2), self.restricted.objective
        fallback = np.maximum(np.abs(centre), 1.0)
        if not np.isfinite(at.value):
            return fallback
        rows = (
            objective.units.count
            if objective.units.weights is None
            else objective.units.weights.sum()
        )
        widths = np.sqrt(max(rows, 4) / np.abs(at.hessian.diagonal()))
        return np.where(np.isfinite(widths), widths, fallback)

    def at_the_magnitudes_of_the_data(self) -> Array | None:
        """The best of many guesses that put a location near some value, or a rate at its inverse.

        It does not apply to a plain linear predictor.
        """
        restricted, rng, best = self.restricted, self.rng, self._best()
        coordinates, columns = restricted.objective.units.landmarks()
        own = np.flatnonzero(np.isin(restricted.free, coordinates))
        is_log = self.is_log_scale[own]
        if not columns or (is_log.all() and len(own) < 3):
            return None
        samples = [rng.choice(column, _COLUMN_SAMPLE) for column in columns]
        values = np.nan_to_num(samples, posinf=0, neginf=0)
        spreads = values.std(1, keepdims=True) * np.geomspace(0.05, 1, _COLUMN_SAMPLE)
        rates = 1 / np.where(spreads > 0, 20 * spreads, 1)
        pool = np.concatenate([values, values, spreads, rates]).ravel()
        count = int(np.clip(_GUESS_ROWS // restricted.objective.units.count, *_GUESSES))
        count = (
            count
            if restricted.objective.traits.batches
            else _GUESSES[0] // (1 + 4 * restricted.costly)
        )
        base = np.where(self.is_log_scale, np.maximum(self.start, best), best)
        guesses, drawn = np.tile(base, (count, 1)), rng.choice(pool, (count, len(own)))
        drawn = np.where(is_log, np.log(np.abs(drawn) + 1e-300), drawn)
        guesses[:, own] = np.where(is_log & (rng.random(drawn.shape) < 0.5), base[own], drawn)
        return guesses[
            np.argmax(np.nan_to_num(restricted.values(guesses), nan=-np.inf, posinf=-np.inf))
        ]

    def one_component_copied(self) -> Array | None:
        """A copy of one component in place of another, a dead one if there is any.

        That is a saddle, and the ascent finds the best way to part the two by itself.
        """
        restricted, leader, grids = self.restricted, self.found.best, self.layout.grids
        counts = [count for grid in grids for count in grid.shape if 1 < count <= _MOST_COMPONENTS]
        if leader is None or not (counts and self._is_doubtful):
            return None
        count, x = self.rng.choice(counts), leader.x.copy()
        dead_coordinates, tables = np.zeros(count), []
        for grid in grids:
            if count in grid.shape:
                table = np.moveaxis(grid, grid.shape.index(count), 0).reshape(count, -1)
                is_held = np.isin(table, restricted.free) & ~np.isin(table, leader.restricted.free)
                dead_coordinates += is_held.sum(1)
                tables.append(table)
            elif np.isfinite(restricted.strides[grid]).all() and grid.shape[-1:] in (
                (count - 1,),
                (),
            ):
                x[grid] = self.initial[grid]  # the weights
        source, *_, target = np.argsort(dead_coordinates + self.rng.random(count))
        for table in tables:
            x[table[target]] = x[table[source]]
        return x[restricted.free]

    def once(self) -> Iterator[tuple[str, Array]]:
        """Starts that are worth one try, when the best maximum is as good as known."""
        leader = self.found.best
        if leader is not None:
            mirrored = np.where(self.is_log_scale, self._best(), 2 * self.start - self._best())
            is_new = not self.is_log_scale.all()
            if is_new and self.restricted(mirrored, 0).value > leader.value - 1:
                yield "mirror image of the best", mirrored
        for z in self.data_driven.onto_clumps(self.initial if leader is None else leader.x):
            yield "on a clump of the data", z
        # Each gain is built on, since several squares may each have the wrong sign.
        seen = None
        while (leader := self.found.best) is not seen and leader is not None:
            seen = leader
            for z in self._far_from(leader)[:_MOST_FAR]:
                yield "beyond a valley", z

    def _far_from(self, leader: Maximum) -> list[Array]:
        """Changes of sign that are about as high, then rises along each nonlinear parameter."""
        restricted, model, data_driven = self.restricted, leader.ascent.quadratic, self.data_driven
        free, objective = restricted.free, restricted.objective
        if data_driven.components > 1 or data_driven.is_periodic:  # their own starts find the rest
            return []
        if restricted.costly or len(free) > _MOST_REFLECTED or self.is_log_scale.all():
            return []
        if not isinstance(model, DenseQuadraticModel) or model.root.shape != (len(free),) * 2:
            return []

        def heights(points: Array) -> Array:
            blocks = int(min(1 + len(points) * objective.units.count // _GUESS_ROWS, len(points)))
            found = np.concatenate(list(map(restricted.values, np.array_split(points, blocks))))
            return np.nan_to_num(found, nan=-np.inf, neginf=-np.inf)

        mode = leader.x[free]
        signs = np.unique(np.where(self.is_log_scale, 1.0, self.layout.reflections(free)), axis=0)
        turned = beyond_a_valley(heights, mode * signs, mode, model.root, leader.value)
        starts = [mode * signs[at] for at, _ in sorted(turned, key=lambda own: -own[1])]
        bent = np.flatnonzero(np.isin(free, objective.units.landmarks()[0]) & ~self.is_log_scale)
        if objective.traits.batches and 0 < len(bent) <= _MOST_LINES:
            starts += list(rises(heights, mode, model.root, bent))
        return starts
