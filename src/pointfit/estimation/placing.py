"""Starts that put each location among its data, and each width at a share of their spread."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointfit.estimation.cornering import has_kinks
from pointfit.graph.roles import Role, find_roles
from pointfit.numerics.newton import ascend
from pointfit.numerics.types import Array
from pointfit.objective.assembly import factory_for
from pointfit.objective.face import Constraint, Face
from pointfit.objective.problem import Problem
from pointfit.objective.term import Term


@dataclass(frozen=True, eq=False)
class _Dial:
    """A role, with the term that gives its values."""

    role: Role
    term: Term
    is_ordered: bool

    def read(self, x: Array) -> Array:
        return self.term.rows(x).reshape(self.role.shape)

    @cached_property
    def parts(self) -> tuple[int, ...]:
        """The shape of its components. One with several columns has a value for each."""
        lengths = zip(self.role.shape, self.role.table.shape[1:], strict=True)
        return tuple(own if columns == 1 else 1 for own, columns in lengths)

    def among_data(self, shares: Array) -> Array:
        table = self.role.table
        rows = (shares.reshape(1, *self.parts) * len(table)).astype(int)
        return np.take_along_axis(table, rows, 0)[0]

    @cached_property
    def spread(self) -> Array:
        spread = self.role.table.std(0)
        shared = tuple(axis for axis, length in enumerate(self.role.shape) if length == 1)
        return spread.mean(shared, keepdims=True) + np.zeros(self.role.shape)

    def is_astray(self, x: Array) -> Array:
        values, table = self.read(x), self.role.table
        if self.role.power:
            share = np.abs(values) ** (1 / self.role.power) / self.spread
            return ~((share > 1e-3) & (share < 5))
        return ~(np.abs(values - table.mean(0)) < np.ptp(table, axis=0))


class Layout:
    """What the model's structure says about where its parameters may lie."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.grids = list(map(problem.parameters.grid, problem.parameters.spans))

    @cached_property
    def with_units(self) -> list[Array]:
        """A probability or correlation has none, and to rescale one can switch a state off."""
        problem, parameters = self._problem, self._problem.parameters
        ends = {name: problem.support(name, parameters.start) for name in parameters.spans}
        return [parameters.spans[n] for n in ends if np.abs(ends[n]).max(initial=0) > 1]

    def dials(self, face: Face) -> list[_Dial]:
        problem, found = self._problem, []
        graph, parameters = problem.graph, problem.parameters
        densities = [graph.densities[name] for name in problem.assembly.first_unit]
        unused = face.free
        values = factory_for(problem.binding, parameters).values
        for role in find_roles(densities, values, parameters):
            term = problem.term(role.var)
            if np.isin(term.depends, unused).any():
                owners = [graph.unknowns[name] for name in parameters.owners(term.depends)]
                found.append(_Dial(role, term, any(own.is_ordered for own in owners)))
                unused = np.setdiff1d(unused, term.depends)
        return found


class Placer:
    """Each start is the best of a few guesses, once the amplitudes have been fitted to each."""

    def __init__(self, face: Face, anchor: Array, layout: Layout, rng: np.random.Generator) -> None:
        self.face, self.anchor, self.rng = face, anchor, rng
        self.dials = layout.dials(face)
        self._locations = [dial for dial in self.dials if not dial.role.power]
        self.components = sum(int(np.prod(dial.parts)) for dial in self._locations)
        self.is_periodic = any(dial.role.is_periodic for dial in self.dials)
        set_here = np.concatenate([np.empty(0, int), *(dial.term.depends for dial in self.dials)])
        amplitudes = np.setdiff1d(np.concatenate([set_here, *layout.with_units]), set_here)
        self._held = np.setdiff1d(face.free, amplitudes)

    def start(self, leader: Array | None, is_thorough: bool = True) -> Array | None:
        """With a `leader`, only one of its components is moved, and any that have gone astray."""
        count = int(np.clip(3e8 // self.face.objective.work, 3, 10 if is_thorough else 4))
        narrowness = self.rng.random()
        guesses = (self._try(self._targets(leader, narrowness)) for _ in range(count))
        return max(filter(None, guesses), key=lambda guess: guess[0], default=(0, None))[1]

    def _targets(self, leader: Array | None, narrowness: float) -> dict[_Dial, Array]:
        rng, count = self.rng, max(self.components, 1)
        strata = rng.permutation(count)
        shares = (strata + rng.random(count)) / count if leader is None else rng.random(count)
        chosen = (strata == 0) | (leader is None)
        targets, moved, orders, at = {}, {}, {}, 0
        for dial in self._locations:
            own = slice(at, at := at + int(np.prod(dial.parts)))
            values, redrawn = dial.among_data(shares[own]), chosen[own].reshape(dial.parts)
            if leader is not None:
                for other in self.dials:
                    if dial.role in (other.role, other.role.centre):
                        redrawn = redrawn | other.is_astray(leader)
                values = np.where(redrawn, values, dial.read(leader))
            order = np.arange(values.size).reshape(values.shape)
            if dial.is_ordered and values.size == max(values.shape):
                # Equal values cannot be ordered.
                nudge, order = 1e-3 * dial.spread * order, np.argsort(values, None)[order]
                values = np.take(values, order) + nudge
            targets[dial] = values
            moved[dial.role], orders[dial.role] = redrawn, order
        for dial in self.dials[len(targets) :]:
            role, sign = dial.role, np.sign(dial.read(self.anchor))
            if role.is_periodic:
                share = 3 * len(role.table) ** -rng.random(role.shape)
            elif role.centre is None:
                share = 3 * 100 ** -rng.random(role.shape)
            else:
                share = np.full(role.shape, 1.5 * 10**-narrowness / count)
            sign = np.where(sign, sign, rng.choice([-1, 1], role.shape))
            values = sign * (share * dial.spread) ** role.power
            if leader is not None and role.centre in moved and role.shape == role.centre.shape:
                values = np.where(moved[role.centre], values, dial.read(leader))
                values = np.take(values, orders[role.centre])
            targets[dial] = values
        return targets

    def _try(self, targets: dict[_Dial, Array]) -> tuple[float, Array] | None:
        constraints = [Constraint(dial.term, np.ravel(own)) for dial, own in targets.items()]
        placed = self.face.constrained(self.anchor, constraints)
        if placed is None:
            return None
        rest = self.face.holding(placed.origin, self._held)
        z = rest.origin[rest.free]
        if len(z) and not (rest.costly or has_kinks(rest, rest.origin)):
            z = ascend(rest, z, 0.1, 8).z
        x, value = rest.lift(z), rest(z, 0).value
        return (value, x[self.face.free]) if x is not None and np.isfinite(value) else None
