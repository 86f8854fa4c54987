"""Discrete unknowns, summed out exactly."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from pointfit.errors import Finding, ModelError, listing
from pointfit.numerics.types import Array, Derivatives, dense, summing_matrix
from pointfit.objective.base import Objective
from pointfit.objective.joint import Joint, Part, embedded, restrict
from pointfit.objective.term import add_up, refuse_if_too_dense

if TYPE_CHECKING:
    from pointfit.objective.problem import Problem

_MOST_STATES = 5000


class Summed(Objective):
    """Each unit is a block of rows, whose likelihood is a sum over the states of its own unknowns.

    Either all rows are one block, or block i has element i of each discrete variable.
    """

    def __init__(self, problem: Problem, names: list[str]) -> None:
        self.problem, self.names, parameters = problem, names, problem.parameters
        graph = problem.graph
        if problem.request.weights is not None:
            raise ModelError("`weights` cannot be combined with summing out discrete unknowns.")
        tied = [
            n
            for n in parameters.names
            if set(names) & set(graph.unknowns_behind([graph.densities[n]]))
        ]
        if tied:
            raise ModelError(
                f"The prior of {listing(tied)} depends on a discrete unknown, which cannot be "
                "summed out. Use pm.Mixture."
            )
        self._shapes = [parameters.axes[name].shape for name in names]
        self._supports = [_support(problem, name) for name in names]
        sizes = list(map(math.prod, self._shapes))
        every = sum(
            size * math.log(len(support))
            for size, support in zip(sizes, self._supports, strict=True)
        )
        together = every <= math.log(_MOST_STATES if max(sizes) == 1 or len(set(sizes)) > 1 else 64)
        if together:
            states = product(
                *(product(s, repeat=size) for s, size in zip(self._supports, sizes, strict=True))
            )
        elif len(set(sizes)) == 1 and math.prod(map(len, self._supports)) <= _MOST_STATES:
            states = product(*([(k,) * sizes[0] for k in support] for support in self._supports))
        else:
            raise self._entangled()
        self._states = [np.array(state) if not together else state for state in states]
        self._parts = list(map(self._parts_for, self._states))
        base = problem.assembly.joint
        self._priors = Joint(
            [p for p in base.parts if not self._is_inside(p)], base.size, 0, None, base.constant
        )
        self._blocks = (
            np.zeros(sum(p.term.count for p in self._parts[0]), int)
            if together
            else self._decode(sizes[0])
        )
        self.size, self.units = base.size, int(self._blocks.max()) + 1
        self._free_blocks = np.arange(self.units) >= (1 if together else sizes[0])
        self._ends = np.cumsum([part.term.count for part in self._parts[0]])[:-1]
        self.precision, self.work = base.precision, 3 * base.work * len(self._states)
        refuse_if_too_dense(self.size)

    def _entangled(self) -> ModelError:
        return ModelError(
            f"{listing(self.names)} cannot be summed out: there are over {_MOST_STATES:,} joint "
            "states, and they do not split so that each row depends on one element."
        )

    def _is_inside(self, part: Part) -> bool:
        return part.is_likelihood or part.name in self.names

    def _parts_for(self, state: Any) -> list[Part]:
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

    def _decode(self, size: int) -> Array:
        """Which element each row reads, found by giving elements different states and watching."""
        rng, start = np.random.default_rng(0), self.problem.parameters.start
        x = start + rng.uniform(0.01, 0.1, len(start)) * np.where(
            np.isfinite(self.problem.parameters.stride), 1, np.maximum(np.abs(start), 1e-6)
        )
        pure = np.array([self._rows(parts, x) for parts in self._parts])
        states, elements = np.array(self._states), np.arange(size)

        def mixed(choice: Array) -> Array:
            return self._rows(self._parts_for(states[choice, :, elements].T), x)

        blocks = np.full(pure.shape[1], -1)
        for other in range(1, len(pure)):
            telling = (blocks < 0) & (pure[other] != pure[0])
            if telling.any():
                blocks[telling] = 0
                for bit in range(max(size - 1, 1).bit_length()):
                    rows = mixed(other * (elements >> bit & 1))
                    took_other = (rows == pure[other]) | (
                        np.abs(rows - pure[other]) < np.abs(rows - pure[0])
                    )
                    blocks[telling & took_other] += 1 << bit
        blocks = np.minimum(blocks, size - 1)
        choice = rng.integers(len(pure), size=size)
        if not np.allclose(
            mixed(choice), pure[choice[blocks], np.arange(len(blocks))], rtol=1e-10, equal_nan=True
        ):
            raise self._entangled()
        # A row that is alike in every state is a block alone.
        blocks[blocks < 0] = size + np.arange(np.sum(blocks < 0))
        return blocks

    def _by_block(self, x: Array) -> tuple[Array, Array]:
        """Each block's log-likelihood, and the posterior probability of each state in it."""
        table = np.array(
            [np.bincount(self._blocks, self._rows(parts, x), self.units) for parts in self._parts]
        )
        table = np.where(np.isnan(table), -np.inf, table)
        table[1:, self._free_blocks] = -np.inf
        total = special.logsumexp(table, axis=0)
        return total, np.exp(table - total)

    def _state_scores(
        self, x: Array, chances: Array, basis: Array | None
    ) -> Iterator[tuple[list[Part], Array, Array]]:
        adding = summing_matrix(self._blocks, self.units)
        for parts, chance in zip(self._parts, chances, strict=True):
            if chance.max() > 1e-18:
                scores = adding @ np.vstack([dense(part.term.jacobian(x)) for part in parts])
                scores[chance == 0] = 0
                yield parts, chance, scores if basis is None else scores @ basis

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        total, chances = self._by_block(x)
        weights = np.ones(self.units) if self.weights is None else self.weights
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

    def likelihood(self, keep: Collection[str] = ()) -> Summed:
        other = copy.copy(self)
        other._priors = self._priors.likelihood(keep)
        return self if other._priors is self._priors else other

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        states = self._state_scores(x, self._by_block(x)[1], basis)
        yield sum(scores * chance[:, None] for _, chance, scores in states)  # type: ignore[misc]

    def reweighted(self, weights: Array) -> Summed:
        other = copy.copy(self)
        other.weights = weights
        return other

    def unit_labels(self, labels: Array) -> Array:
        found = np.zeros(self.units, labels.dtype)
        for part, blocks in zip(self._parts[0], np.split(self._blocks, self._ends), strict=True):
            if part.is_likelihood:
                found[blocks] = labels[part.unit_index]
                if (found[blocks] != labels[part.unit_index]).any():
                    raise ModelError("`cluster` separates rows that share a discrete unknown.")
        return found

    def integration(self, x: Array) -> tuple[str, list[Finding]]:
        return "an exact sum", []


def _support(problem: Problem, name: str) -> list[int]:
    """The values that some element can take, by stepping outwards until the prior is zero."""
    own, parameters = problem.graph.unknowns[name], problem.parameters
    point, density = parameters.values(parameters.start), problem.graph.densities[name]
    start = point[own.value]
    if set(problem.graph.unknowns_behind([density])) & (
        set(problem.request.integrate or ()) - {name} - set(parameters.names)
    ):
        point = point | {v: np.maximum(values, 1) for v, values in parameters.idle.items()}

    def is_possible(k: int) -> bool:
        values = problem.binding.evaluator(point | {own.value: np.full(start.shape, k)})
        return bool(np.isfinite(values.value(density)).any())

    low, high = int(start.min()), int(start.max())
    if is_possible(high + 2 * _MOST_STATES) or is_possible(low - 2 * _MOST_STATES):
        raise ModelError(
            f"`{name}` has over {_MOST_STATES:,} possible values, so it cannot be summed out. "
            "Give it an upper bound with pm.Truncated."
        )
    while is_possible(low - 1) or is_possible(low - 2):
        low -= 1
    while is_possible(high + 1) or is_possible(high + 2):
        high += 1
    return list(range(low, high + 1))
