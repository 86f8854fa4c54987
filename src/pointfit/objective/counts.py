"""Discrete unknowns with many or unbounded values, such as an abundance, summed out.

The unknown is lowered as if it were a parameter. One formula then serves for all its values, and
the graph shows which rows read which element. `discrete.py` takes the models that have no such
formula, as when the unknown is an index.
"""

import copy
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from pointfit.errors import ModelError, listing
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.rules import Lowering
from pointfit.numerics.types import Array, Derivatives
from pointfit.objective.base import Latent, NoEffects, Objective, Traits, Units
from pointfit.objective.joint import COSTLY, Joint, Part
from pointfit.objective.joint_model import JointModel
from pointfit.objective.loadings import inner_terms
from pointfit.objective.node_sum import NodeSum
from pointfit.objective.states import MOST_STATES
from pointfit.objective.windows import Follower, Windows
from pointfit.terms.base import add_up
from pointfit.terms.breakpoints import Breakpoint, find_breakpoints
from pointfit.terms.factory import TermFactory
from pointfit.terms.lowered import rowwise_term

_FIRST_REACH = 8  # values on each side of an unknown's initial value
_ROW_WORK = 600  # floating-point operations for a row in one state, with the windows' moves
_SAME_SUM = 1e-9  # nats for one group


def lowered_sum(problem: JointModel, plain: Joint, names: list[str]) -> NodeSum | None:
    """The likelihood and the unknowns' own densities, over the parameters and then the unknowns."""
    graph, parameters, summed = problem.graph, problem.parameters, set(names)
    inputs = parameters.values(parameters.start) | dict(problem.binding.inputs)
    offsets, size = dict(parameters.offsets), parameters.size
    for name in names:
        offsets[graph.unknowns[name].value] = size
        size += parameters.axes[name].size
    values = problem.binding.evaluator(inputs, offsets)
    factory, parts = TermFactory(values, offsets, size, {}), list[Part]()
    for part in plain.parts:
        density = graph.densities.get(part.name)
        is_read = density is not None and summed & set(graph.unknowns_behind([density]))
        if density is None or not (part.is_likelihood or is_read):
            continue
        is_whole = sum(other.name == part.name for other in plain.parts) == 1
        if not (is_whole and values.size(density) == part.term.count):
            return None
        rows = Lowering(values, offsets, size, part.term.count)
        try:
            rows.at(density, rows.every(density))
        except (UnsupportedError, RecursionError):
            return None
        if summed & set(graph.unknowns_behind([own.var for own in rows.inner])):
            return None
        if (term := rowwise_term(factory, density)) is None:
            return None
        parts.append(replace(part, term=term))
    latent = np.arange(parameters.size, size)
    point = np.concatenate([parameters.start, _initial(problem, names)])
    kinks = (own for part in parts for own in find_breakpoints(part.term, point))
    if any(k.kind != "inequality" and k.position.depends.min() < latent[0] for k in kinks):
        return None
    return NodeSum.of(Joint(parts, size, plain.count), latent)


def _initial(problem: JointModel, names: list[str]) -> Array:
    idle, unknowns = problem.parameters.idle, problem.graph.unknowns
    return np.concatenate([np.ravel(idle[unknowns[name].value]) for name in names]).astype(float)


def first_windows(
    problem: JointModel, sums: NodeSum, supports: dict[str, list[int] | None]
) -> Windows:
    """The whole of each support that is known, and otherwise the values near the initial one."""
    sizes = [problem.parameters.axes[name].size for name in supports]
    ends = [(np.nan, np.nan) if own is None else (own[0], own[-1]) for own in supports.values()]
    (low, high), initial = np.repeat(ends, sizes, axis=0).T, _initial(problem, list(supports))
    movable, by_slot = np.isnan(low), sums.groups.by_slot
    low = by_slot(np.where(movable, initial - _FIRST_REACH, low))
    high = by_slot(np.where(movable, initial + _FIRST_REACH, high))
    return Windows.covering(low, high, by_slot(movable) > 0, by_slot(np.ones(len(initial))) > 0)


class CountMarginal(Objective, Units):
    """Each unit is a group of rows that share unknowns. `priors` do not read the unknowns."""

    def __init__(self, sums: NodeSum, windows: Windows, priors: Joint, names: list[str]) -> None:
        self._unweighted = self.sums = sums
        self.priors, self.names, self._follower = priors, names, Follower(sums, windows)
        self.count, self.weights = sums.units.count, None

    @property
    def traits(self) -> Traits:
        sums, own = self.sums, self.sums.joint.traits
        by_state = _ROW_WORK * sums.rows + sums.count * len(sums.visible) ** 2
        work = 3 * own.work + self._follower.windows.size * by_state + self.priors.traits.work
        precision = max(own.precision, self.priors.traits.precision)
        return Traits(self.priors.size, precision, work, costly=work > COSTLY)

    @property
    def units(self) -> Units:
        return self

    @property
    def latent(self) -> Latent:
        is_cut = self._follower.windows.movable.any()
        return NoEffects(
            "a sum over all values that are not negligible" if is_cut else "an exact sum"
        )

    def _padded(self, x: Array) -> Array:
        return np.concatenate([x, np.zeros(len(self.sums.latent))])

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        point = self._padded(x)
        if (sums := self._follower.evaluate(self.sums, point, order)) is None:
            return Derivatives(-np.inf)
        found = [self.sums.derivatives(point, sums, order, free, basis)]
        found += [self.priors.evaluate(x, order, free, basis)] if self.priors.parts else []
        if not np.isfinite(value := sum(own.value for own in found)):
            return Derivatives(-np.inf)
        return add_up(found)._replace(value=value + self.priors.constant * (not self.priors.parts))

    def contributions(self, x: Array) -> dict[str, Array]:
        own, point = self._unweighted, self._padded(x)
        sums = self._follower.evaluate(own, point, 0)
        values = np.full(own.count, -np.inf) if sums is None else sums.values
        by_unit = np.bincount(own.unit_of_group, values, self.count)
        for part in own.rest.parts:
            units = own.units.of_unit[part.unit_index]
            by_unit += np.bincount(units, part.term.rows(point), self.count)
        return {own.joint.parts[0].name: by_unit} | self.priors.contributions(x)

    def states(self, x: Array) -> tuple[Array, Array, Array]:
        """Values by state and element, probabilities by state and group, each element's group."""
        own, point = self._unweighted, self._padded(x)
        self._follower.evaluate(own, point, 0)
        found, (group, slot) = self._follower.windows, (own.groups.of_effect, own.groups.slot)
        # A stride is good for the sum, but would leave out values that are as likely as the rest.
        every = Windows.covering(found.start, found.end, found.movable, found.used, MOST_STATES)
        sums = own.evaluate(point, every.place, every.size, 0)
        assert sums is not None
        steps = np.indices(every.lengths).reshape(len(every.lengths), -1).T[:, slot]
        values = every.start[group, slot] + every.stride[group, slot] * steps
        return values.astype(int), np.nan_to_num(sums.chances), group

    def likelihood(self, keep: Collection[str] = ()) -> "CountMarginal":
        other = copy.copy(self)
        other.priors = self.priors.of_parts([p for p in self.priors.parts if p.name in keep])
        return other

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        own, point = self._unweighted, self._padded(x)
        sums = self._follower.evaluate(own, point, 1)
        assert sums is not None
        yield own.scores(point, sums, np.pad(basis, ((0, len(own.latent)), (0, 0))))

    def reweighted(self, weights: Array) -> "CountMarginal":
        other = copy.copy(self)
        other.weights, other.sums = weights, self._unweighted.reweighted(weights)
        other._follower = copy.copy(self._follower)
        return other

    def labels(self, by_row: Array) -> Array:
        return self.sums.units.labels(by_row)

    def landmarks(self) -> tuple[Array, list[Array]]:
        direct, columns = self.sums.joint.landmarks()
        return direct[direct < self.priors.size], columns

    def breakpoints(self, x: Array) -> list[Breakpoint]:
        """A state's inequalities bind no sum, and models with kinks go to `discrete.py`."""
        return self.priors.breakpoints(x)

    @cached_property
    def _prior(self) -> tuple[NodeSum, Follower]:
        """The unknowns' own densities, in the same groups."""
        joint, groups = self._unweighted.joint, self._unweighted.groups
        parts = [part for part in joint.parts if not part.is_likelihood]
        sums = NodeSum(Joint(parts, joint.size, 0), self.sums.latent, groups)
        return sums, Follower(sums, self._follower.windows, to_sum=False)

    def _finds_other_modes(self, x: Array) -> bool:
        """A window sees only its own mode, so sum once over all that the prior allows."""
        follower, (prior, of_prior) = self._follower, self._prior
        here = follower.evaluate(self._unweighted, x, 0)
        if here is None or of_prior.evaluate(prior, x, 0) is None:
            return False
        own, other = follower.windows, of_prior.windows
        low, high = np.minimum(own.start, other.start), np.maximum(own.end, other.end)
        longest = int(follower.most ** (1 / len(own.lengths)))
        wide = Windows.covering(low, high, own.movable, own.used, longest)
        found = self._unweighted.evaluate(x, wide.place, wide.size, 0)
        assert found is not None
        low, high = wide.occupied(found.chances)
        is_beyond = ((low < own.start) | (high > own.end)) & own.movable
        is_missed = is_beyond.any(1) & (found.values > here.values + _SAME_SUM)
        if is_missed.any():
            low = np.where(is_missed[:, None], np.minimum(low - wide.stride, own.start), own.start)
            high = np.where(is_missed[:, None], np.maximum(high + wide.stride, own.end), own.end)
            follower.windows = Windows.covering(low, high, own.movable, own.used, longest)
        return bool(is_missed.any())

    def require_summable(self, x: Array) -> None:
        follower = self._follower
        if follower.evaluate(self.sums, self._padded(x), 0) is None and follower.is_exceeded:
            raise ModelError(
                f"{listing(self.names)} cannot be summed out: over {follower.most:,.0f} possible "
                "values or combinations of them count. Give it an upper bound with pm.Truncated."
            )

    def check_derivatives(self, x: Array) -> bool:
        point = self._padded(x)
        changed = self._follower.windows.movable.any() and self._finds_other_modes(point)
        inner = [term for part in self.sums.joint.parts for term in inner_terms(part.term)]
        replaced = sum(term.check_derivatives(point) for term in inner)
        return bool(changed + replaced + self.priors.check_derivatives(x))
