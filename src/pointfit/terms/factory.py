"""Makes a term from a graph variable, by the fastest route that its structure allows."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pointfit.algebra.expression import ZERO
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.programs import Programs
from pointfit.model.lowering.canonical import has_other_algebra, is_covariance, respelt, spellings
from pointfit.model.lowering.splitting import split_sum, unsplit
from pointfit.numerics.types import Array
from pointfit.terms.base import Term
from pointfit.terms.coloured import coloured_term
from pointfit.terms.gaussian import gaussian_term
from pointfit.terms.general import GeneralTerm
from pointfit.terms.lowered import generic_point, rowwise_term
from pointfit.terms.matrices import gram_term
from pointfit.terms.mixture_route import mixture_term
from pointfit.terms.products import product_term
from pointfit.terms.recursion import recursion_term
from pointfit.terms.route import Route
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.softmax import softmax_term

# Tried in order; the general route takes whatever none of them does. Register a new kind here.
ROUTES: list[Route] = [
    recursion_term,
    softmax_term,
    mixture_term,
    product_term,
    gaussian_term,
    gram_term,
    coloured_term,
    rowwise_term,
]


@dataclass(frozen=True)
class TermFactory:
    """`offsets` places each free variable in a vector of `size`; `memo` outlives the data."""

    values: Evaluator
    offsets: Mapping[Variable, int]
    size: int
    memo: dict[Hashable, Any]

    def term(self, var: Variable) -> Term:
        """The elements of `var`, flattened."""
        return self.structured(var) or self.general(var)

    def structured(self, var: Variable) -> Term | None:
        """By the first of the `ROUTES` that takes it."""
        term = next(filter(None, (route(self, var) for route in ROUTES)), None)
        if term is not None:
            term.source = var
        return term

    def general(self, var: Variable) -> GeneralTerm:
        key = ("programs", var, frozenset(self.offsets))
        if key not in self.memo:
            self.memo[key] = Programs(var, self.values)
        term = GeneralTerm(var, self.memo[key], self.values, self.offsets, self.size)
        term.source = var
        return term

    def elements(self, var: Variable, picks: tuple[int | Array, ...]) -> Term:
        if (term := rowwise_term(self, var, picks)) is not None:
            return term
        chosen = np.ravel_multi_index(np.broadcast_arrays(*picks), self.values.shape(var))
        return self.term(var).take(chosen)

    def nothing(self) -> Term:
        return RowTerm(ZERO, [], {}, [], 0, self.size)

    def narrowed(self, var: Variable) -> tuple["TermFactory", Array]:
        behind, offsets, positions = set(ancestors([var])), {}, np.empty(0, int)
        for source in (source for source in self.offsets if source in behind):
            offsets[source] = len(positions)
            own = self.offsets[source] + np.arange(self.values.size(source))
            positions = np.concatenate([positions, own])
        return TermFactory(self.values, offsets, len(positions), self.memo), positions

    def _is_covariance(self, matrix: Variable) -> bool:
        """At a random point, where an analytic function is symmetric only if it always is."""
        point = generic_point(self)
        return is_covariance(self.general(matrix).rows(point).reshape(self.values.shape(matrix)))

    def pieces(self, var: Variable) -> list[tuple[Term, tuple[int, ...]]]:
        """Terms whose rows add up to a log density, each with its shape."""
        if ("has algebra", var) not in self.memo:
            self.memo["has algebra", var] = has_other_algebra(var)
        has_algebra = self.memo["has algebra", var]
        if has_algebra and (recipes := spellings(var, self.values, self._is_covariance)):
            key = "respelt", var, frozenset(recipes)
            if key not in self.memo:
                self.memo[key] = respelt(var, recipes)
            found = self.pieces(self.memo[key])
            if len(found) == 1:  # the second opinion then reads what the user wrote
                found[0][0].source = var
            return found
        has_rows = var.type.ndim and not all(var.type.broadcastable)
        whole = self.structured(var) if has_rows else None
        if whole is None:
            # What is split depends on the sizes of the matrices, which the data may set.
            kept = unsplit(var, self.values) if has_algebra else frozenset()
            if ("split", var, kept) not in self.memo:
                self.memo["split", var, kept] = split_sum(var, self.values, kept)
            parts = self.memo["split", var, kept]
            terms = [term for part in parts if (term := self.structured(part))]
            if len(terms) == len(parts):
                return list(zip(terms, map(self.values.shape, parts), strict=True))
            whole = self.structured(var) if var.type.ndim and not has_rows else None
        return [(whole or self.general(var), self.values.shape(var))]
