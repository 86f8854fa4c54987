"""Starts that put each location among its data, and each width at a share of their spread."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pointfit.numerics.newton import trust_region_newton
from pointfit.numerics.types import Array
from pointfit.objective.restricted import Constraint, RestrictedObjective
from pointfit.optimize.em import has_em_steps
from pointfit.optimize.layout import Layout, LocationOrScale
from pointfit.optimize.piecewise import has_kinks
from pointfit.optimize.starts import with_held

_MOST_CYCLES = 2000  # of a period over the data
_GUESSING_BUDGET = 3e8  # floating-point operations for the guesses behind one start
_FEWEST_GUESSES, _USUAL_GUESSES, _MOST_GUESSES = 3, 4, 10
_WIDEST_COMPONENT = 1.5  # times its even share of the data's spread; the narrowest is a tenth of it
_LONGEST_SCALE, _SCALE_RANGE = 3, 100  # times the data's spread, and the ratio to the shortest
_FEWEST_CLUSTERS = 3
_ROUGH, _ROUGH_ITERATIONS = 0.1, 8  # decrement and iterations for the amplitudes of a guess


class DataDrivenStarts:
    """Each start is the best of a few guesses, once the amplitudes have been fitted to each.

    Meanwhile the locations, widths and weights are `held`.
    """

    def __init__(
        self,
        restricted: RestrictedObjective,
        initial: Array,
        layout: Layout,
        rng: np.random.Generator,
    ) -> None:
        self.restricted, self.initial, self.rng = restricted, initial, rng
        self.placeable = layout.placeable(restricted)
        self._locations = [parameter for parameter in self.placeable if not parameter.role.power]
        self.components = sum(int(np.prod(parameter.parts)) for parameter in self._locations)
        self.is_periodic = any(parameter.role.is_periodic for parameter in self.placeable)
        self._has_weights = len(layout.with_units) < len(layout.grids)
        self._placed = np.array(
            [j for parameter in self.placeable for j in parameter.term.depends], int
        )
        with_units = np.concatenate([self._placed, *layout.with_units])
        self.held = np.union1d(self._placed, np.setdiff1d(restricted.free, with_units))

    def start(self, leader: Array | None, is_thorough: bool = True) -> Array | None:
        """With a `leader`, only one of its components is moved, and any that have gone astray."""
        count = int(
            np.clip(
                _GUESSING_BUDGET // self.restricted.objective.traits.work,
                _FEWEST_GUESSES,
                _MOST_GUESSES if is_thorough else _USUAL_GUESSES,
            )
        )
        share = _WIDEST_COMPONENT * 10 ** -self.rng.random() / max(self.components, 1)
        orders = (self.rng.permutation(self.components) for _ in range(count))
        return self._best(self._targets(leader, strata, share) for strata in orders)

    def at_clusters(self) -> Array | None:
        """For a mixture of several components, which random places seldom share out rightly."""
        if not self._has_weights or self.components < _FEWEST_CLUSTERS:
            return None
        shares, width = self._locations[0].clusters(self.components, self.rng)
        return self._best(iter([self._targets(None, np.arange(len(shares)), width, None, shares)]))

    @cached_property
    def _clumps(self) -> tuple[LocationOrScale | None, list[tuple[float, float]]]:
        """Only a mixture can have a use for them: it has several locations, or a weight."""
        centres = {parameter.role.centre for parameter in self.placeable}
        parameter = next(
            (parameter for parameter in self._locations if parameter.role in centres), None
        )
        is_mixture = self.components > 1 or self._has_weights
        return parameter, parameter.clumps() if parameter is not None and is_mixture else []

    def missed_clumps(self, leader: Array) -> list[tuple[float, float]]:
        """Those with no component at their middle."""
        places = np.concatenate(
            [[], *(parameter.read(leader).ravel() for parameter in self._locations)]
        )
        return [own for own in self._clumps[1] if not np.any(np.abs(places - own[0]) < 2 * own[1])]

    def onto_clumps(self, leader: Array) -> Iterator[Array]:
        """A narrow, small component is too fine a mark for random guesses to hit."""
        parameter, clumps = self._clumps
        turns = [np.roll(np.arange(self.components), k) for k in range(min(self.components, 10))]
        for middle, width in clumps:
            assert parameter is not None
            share = width / parameter.spread.mean()
            found = self._best(self._targets(leader, strata, share, middle) for strata in turns)
            if found is not None:
                # Its weight must shrink first, or it would spread out to earn a large one.
                yield with_held(
                    self.restricted, self.restricted.point(found), self._placed, _ROUGH, 12
                )

    def _best(self, options: Iterator[dict[LocationOrScale, Array]]) -> Array | None:
        guesses = filter(None, map(self._try, options))
        return max(guesses, key=lambda guess: guess[0], default=(0, None))[1]

    def _targets(
        self,
        leader: Array | None,
        strata: Array,
        width: float,
        place: float | None = None,
        shares: Array | None = None,
    ) -> dict[LocationOrScale, Array]:
        """The components go to these `strata` of the data, or the one with stratum 0 to `place`.

        Their `width` is a share of the data's spread. `shares` fixes their places among the data.
        """
        rng, count = self.rng, self.components
        if shares is None:
            shares = (strata + rng.random(count)) / count if leader is None else rng.random(count)
        chosen = (strata == 0) | (leader is None)
        targets, moved, orders, at = {}, {}, {}, 0
        for parameter in self._locations:
            own = slice(at, at := at + int(np.prod(parameter.parts)))
            values, redrawn = (
                parameter.among_data(shares[own]),
                chosen[own].reshape(parameter.parts),
            )
            values = values if place is None else np.where(redrawn, place, values)
            if leader is not None:
                for other in self.placeable:
                    if parameter.role in (other.role, other.role.centre):
                        redrawn = redrawn | other.is_astray(leader)
                values = np.where(redrawn, values, parameter.read(leader))
            order = np.arange(values.size).reshape(values.shape)
            if parameter.is_ordered and values.size == max(values.shape):
                # Equal values cannot be ordered.
                nudge, order = 1e-3 * parameter.spread * order, np.argsort(values, None)[order]
                values = np.take(values, order) + nudge
            targets[parameter] = values
            moved[parameter.role], orders[parameter.role] = redrawn, order
        for parameter in self.placeable[len(targets) :]:
            role, sign = parameter.role, np.sign(parameter.read(self.initial))
            if role.is_periodic:
                share = _LONGEST_SCALE * min(len(role.table), _MOST_CYCLES) ** -rng.random(
                    role.shape
                )
            elif role.centre is None:
                share = _LONGEST_SCALE * _SCALE_RANGE ** -rng.random(role.shape)
            else:
                share = np.full(role.shape, width)
            sign = np.where(sign, sign, rng.choice([-1, 1], role.shape))
            values = sign * (share * parameter.spread) ** role.power
            if leader is not None and role.centre in moved and role.shape == role.centre.shape:
                values = np.where(moved[role.centre], values, parameter.read(leader))
                values = np.take(values, orders[role.centre])
            targets[parameter] = values
        return targets

    def _try(self, targets: dict[LocationOrScale, Array]) -> tuple[float, Array] | None:
        constraints = [
            Constraint(parameter.term, np.ravel(own)) for parameter, own in targets.items()
        ]
        placed = self.restricted.constrained(self.initial, constraints)
        if placed is None:
            return None
        rest = self.restricted.holding(placed.origin, self.held)
        z = rest.origin[rest.free]
        if len(z) and not (rest.costly or has_em_steps(rest) or has_kinks(rest, rest.origin)):
            z = trust_region_newton(rest, z, _ROUGH, _ROUGH_ITERATIONS).z
        x, value = rest.lift(z), rest(z, 0).value
        return (value, x[self.restricted.free]) if x is not None and np.isfinite(value) else None
