"""Discrete unknowns, summed out exactly."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, product
from typing import Any

import numpy as np
from scipy import special

import pointfit.tolerances as tol
from pointfit.errors import ModelError, listing
from pointfit.numerics.types import Array, Derivatives, dense, summing_matrix
from pointfit.objective.base import Latent, NoEffects, Objective, Traits, Units
from pointfit.objective.joint import COSTLY, Joint, Part, embedded, restrict
from pointfit.objective.joint_model import JointModel
from pointfit.objective.normaliser import Normaliser
from pointfit.objective.states import MOST_STATES
from pointfit.terms.base import add_up, refuse_if_too_dense
from pointfit.terms.breakpoints import Breakpoint, find_breakpoints

type State = tuple[tuple[int, ...], ...]  # the elements of each variable

_FEW_STATES = 64  # that are summed jointly even if the rows would split


class DiscreteMarginal(Objective, Units):
    """Each unit is a block of rows, whose likelihood is a sum over the states of its own unknowns.

    Either all rows are one block, or block i has element i of each discrete variable.
    """

    def __init__(self, problem: JointModel, base: Joint, supports: dict[str, list[int]]) -> None:
        self.problem, parameters, graph = problem, problem.parameters, problem.graph
        self.names = names = list(supports)
        self._shapes = [parameters.axes[name].shape for name in names]
        self._supports = list(supports.values())
        self._sizes = list(map(math.prod, self._shapes))
        self._inside = {
            name
            for name in graph.densities
            if name in names or set(names) & set(graph.unknowns_behind([graph.densities[name]]))
        } & {*names, *graph.potential_sources}
        self._priors = Joint(
            [p for p in base.parts if not self._is_inside(p)], base.size, 0, None, base.constant
        )
        self.size, self._is_normalised = base.size, False
        self.weights, self._base = None, base
        refuse_if_too_dense(self.size)
        self._arrange(parameters.generic_points(1)[0])

    @property
    def traits(self) -> Traits:
        own = self._base.traits
        work = 3 * own.work * len(self._states)
        return Traits(self.size, own.precision, work, costly=work > COSTLY)

    @property
    def units(self) -> Units:
        return self

    @property
    def latent(self) -> Latent:
        return NoEffects("an exact sum")

    def _arrange(self, x: Array) -> None:
        """List the states, and split the rows into blocks if they can be, as seen at `x`."""
        pairs, size = list(zip(self._supports, self._sizes, strict=True)), self._sizes[0]
        log_count = sum(length * math.log(len(support)) for support, length in pairs)
        may_split = size > 1 and len(set(self._sizes)) == 1 and log_count > math.log(_FEW_STATES)
        blocks = None
        if may_split and math.prod(map(len, self._supports)) <= MOST_STATES:
            self._use(product(*([(k,) * size for k in support] for support in self._supports)))
            blocks = self._decode(size, x)
        self._is_split = blocks is not None
        if blocks is None:
            if log_count > math.log(MOST_STATES):
                raise self._entangled()
            self._use(product(*(product(support, repeat=length) for support, length in pairs)))
            blocks = np.zeros(sum(part.term.count for part in self._parts[0]), int)
        self._blocks, summed = blocks, size if self._is_split else 1
        self.count = max(int(blocks.max()) + 1, summed)
        self._free_blocks = np.arange(self.count) >= summed

    def _use(self, states: Iterable[State]) -> None:
        self._states = list(states)
        self._parts = list(map(self._parts_for, self._states))
        self._breakpoints: list[Breakpoint] | None = None

    @property
    def _ends(self) -> Array:
        return np.cumsum([part.term.count for part in self._parts[0]])[:-1]

    def _prior_mass(self) -> DiscreteMarginal:
        """The log of the total prior mass of the states."""
        mass, kept = copy.copy(self), [part.name in self.names for part in self._parts[0]]
        mass._parts = [list(compress(parts, kept)) for parts in self._parts]
        mass._blocks = np.concatenate(list(compress(np.split(self._blocks, self._ends), kept)))
        mass._priors, mass.weights, mass._is_normalised = Joint([], self.size, 0), None, True
        mass._is_split = False
        return mass

    def normalise(self) -> Part:
        """Divide by the prior mass, which a Potential has changed. Returns the term that does."""
        mass, priors = self._prior_mass(), self._priors
        depends = np.unique(np.concatenate([p.term.depends for own in mass._parts for p in own]))
        part = Part(self.names[-1], Normaliser(mass, depends, self.problem.parameters.start))
        self._priors = Joint([*priors.parts, part], self.size, 0, None, priors.constant)
        self._is_normalised = True
        return part

    def _entangled(self) -> ModelError:
        return ModelError(
            f"{listing(self.names)} cannot be summed out: there are over {MOST_STATES:,} joint "
            "states, and they do not split so that each row depends on one element."
        )

    def _is_inside(self, part: Part) -> bool:
        return part.is_likelihood or part.name in self._inside

    def _parts_for(self, state: State | Array) -> list[Part]:
        unknowns = self.problem.graph.unknowns
        values = {
            unknowns[n].value: np.reshape(v, shape)
            for n, v, shape in zip(self.names, state, self._shapes, strict=True)
        }
        joint = self.problem.assemble(self.problem.binding.with_inputs(values)).joint
        return list(filter(self._is_inside, joint.parts))

    @staticmethod
    def _rows(parts: list[Part], x: Array) -> Array:
        return np.concatenate([part.term.rows(x) for part in parts])

    def _pure(self, x: Array) -> Array:
        """The rows in each state that gives all elements one value."""
        return np.array([self._rows(parts, x) for parts in self._parts])

    def _mixed(self, choice: Array, x: Array) -> Array:
        """The rows when each element has the state that `choice` gives it."""
        return self._rows(
            self._parts_for(np.array(self._states)[choice, :, range(len(choice))].T), x
        )

    def _splits(self, blocks: Array, x: Array) -> bool:
        """Whether a random mixture of states gives each row the value that its block predicts."""
        pure, size = self._pure(x), self._sizes[0]
        choice = np.random.default_rng(0).integers(len(pure), size=size)
        states = np.where(blocks < size, choice[np.minimum(blocks, size - 1)], 0)
        expected = pure[states, np.arange(len(blocks))]
        return np.allclose(self._mixed(choice, x), expected, rtol=1e-10, equal_nan=True)

    def _decode(self, size: int, x: Array) -> Array | None:
        """Which element each row reads, found by giving elements different states and watching."""
        pure, elements = self._pure(x), np.arange(size)
        blocks = np.full(pure.shape[1], -1)
        for other in range(1, len(pure)):
            telling = (blocks < 0) & (pure[other] != pure[0])
            if telling.any():
                blocks[telling] = 0
                for bit in range(max(size - 1, 1).bit_length()):
                    rows = self._mixed(other * (elements >> bit & 1), x)
                    took_other = (rows == pure[other]) | (
                        np.abs(rows - pure[other]) < np.abs(rows - pure[0])
                    )
                    blocks[telling & took_other] += 1 << bit
        blocks = np.minimum(blocks, size - 1)
        # A row that is alike in every state is a block alone.
        blocks[blocks < 0] = size + np.arange(np.sum(blocks < 0))
        return blocks if self._splits(blocks, x) else None

    def _by_block(self, x: Array) -> tuple[Array, Array]:
        """Each block's log-likelihood, and the posterior probability of each state in it."""
        table = np.array(
            [np.bincount(self._blocks, self._rows(parts, x), self.count) for parts in self._parts]
        )
        table = np.where(np.isnan(table), -np.inf, table)
        table[1:, self._free_blocks] = -np.inf
        total = special.logsumexp(table, axis=0)
        return total, np.exp(table - total)

    def states(self, x: Array) -> tuple[Array, Array, Array]:
        """Values by state and element, probabilities by state and block, each element's block."""
        values, size = np.array([np.concatenate(state) for state in self._states]), self._sizes[0]
        block = np.arange(values.shape[1]) % (size if self._is_split else 1)
        return values, self._by_block(x)[1], block

    def parts_by_state(self) -> Iterator[tuple[list[Part], list[Array]]]:
        """The terms in each state, with the block of each term's rows."""
        return ((parts, np.split(self._blocks, self._ends)) for parts in self._parts)

    def _state_scores(
        self, x: Array, chances: Array, basis: Array | None
    ) -> Iterator[tuple[list[Part], Array, Array]]:
        adding = summing_matrix(self._blocks, self.count)
        for parts, chance in zip(self._parts, chances, strict=True):
            if chance.max() > 1e-18:
                scores = adding @ np.vstack([dense(part.term.jacobian(x)) for part in parts])
                scores[chance == 0] = 0
                yield parts, chance, scores if basis is None else scores @ basis

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        total, chances = self._by_block(x)
        weights = np.ones(self.count) if self.weights is None else self.weights
        value = float(weights[weights > 0] @ total[weights > 0]) + self._priors.constant
        if not np.isfinite(value):
            return Derivatives(-np.inf)
        full = embedded(basis, free, self.size)
        found = [part.term.evaluate(x, order, None, full) for part in self._priors.parts]
        if not order:
            return Derivatives(value + sum(own.value for own in found))
        mean: Any = 0.0
        hessian: Any = 0.0
        for parts, chance, scores in self._state_scores(x, chances, full):
            mean = mean + scores * chance[:, None]
            if order == 2:
                hessian = hessian + scores.T @ (scores * (chance * weights)[:, None])
                for part, own in zip(
                    parts, np.split((chance * weights)[self._blocks], self._ends), strict=True
                ):
                    hessian = hessian + dense(part.term.evaluate(x, 2, own, full).hessian)
        hessian = hessian - mean.T @ (mean * weights[:, None]) if order == 2 else None
        summed = add_up([Derivatives(value, weights @ mean, hessian), *found])
        return summed if basis is not None else restrict(summed, free)

    def contributions(self, x: Array) -> dict[str, Array]:
        return {self._parts[0][0].name: self._by_block(x)[0]} | self._priors.contributions(x)

    def likelihood(self, keep: Collection[str] = ()) -> DiscreteMarginal:
        other = copy.copy(self)
        other._priors = self._priors.likelihood({*keep, *self.names})
        return self if other._priors is self._priors else other

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        states = self._state_scores(x, self._by_block(x)[1], basis)
        yield sum(scores * chance[:, None] for _, chance, scores in states)  # type: ignore[misc]

    def reweighted(self, weights: Array) -> DiscreteMarginal:
        other = copy.copy(self)
        other.weights, other._breakpoints = weights, None
        return other

    def labels(self, by_row: Array) -> Array:
        found = np.zeros(self.count, by_row.dtype)
        for part, blocks in zip(self._parts[0], np.split(self._blocks, self._ends), strict=True):
            if part.is_likelihood:
                found[blocks] = by_row[part.unit_index]
                if (found[blocks] != by_row[part.unit_index]).any():
                    raise ModelError("`cluster` separates rows that share a discrete unknown.")
        return found

    def landmarks(self) -> tuple[Array, list[Array]]:
        return Joint([p for parts in self._parts[:50] for p in parts], self.size, 0).landmarks()

    def breakpoints(self, x: Array) -> list[Breakpoint]:
        """A state's kinks count by its posterior probability. Its inequalities bind no sum."""
        if self._breakpoints is None:
            self._breakpoints = [
                replace(
                    breakpoint,
                    name=part.name,
                    is_likelihood=part.is_likelihood,
                    chances=partial(self._chances, state, blocks),
                )
                for state, parts in enumerate(self._parts)
                for part, blocks in zip(parts, np.split(self._blocks, self._ends), strict=True)
                for breakpoint in find_breakpoints(part.term, x)
                if breakpoint.kind != "inequality"
            ]
        return [*self._breakpoints, *self._priors.breakpoints(x)]

    def _chances(self, state: int, blocks: Array, x: Array) -> Array:
        weights = 1.0 if self.weights is None else self.weights
        return (self._by_block(x)[1][state] * weights)[blocks]

    def check_derivatives(self, x: Array) -> bool:
        """Also checks, at `x`, what was learnt about the states near the start."""
        changed = self._is_split and not self._splits(self._blocks, x)
        if changed:
            self._arrange(x)
        log_mass = 0.0 if self._is_normalised else self._prior_mass().value(x)
        if np.isfinite(log_mass) and abs(log_mass) > 100 * tol.MISSING_MASS * sum(self._sizes):
            raise ModelError(
                f"The states of {listing(self.names)} that were found have a prior mass of "
                f"{math.exp(log_mass):.6g}, not 1, so they cannot be summed out. Use one "
                "pm.Categorical over all the states."
            )
        terms = [part.term for parts in self._parts for part in parts]
        return bool(
            changed
            + sum(term.check_derivatives(x) for term in terms)
            + self._priors.check_derivatives(x)
        )
