"""The sites of expectation propagation: rows that are not Gaussian in the effects.

Such a row must read the effects through one linear index s, as in g(s). Its site is the Gaussian
stand-in q(s) = b (s - c) - a (s - c)^2 / 2, and its tilted distribution is the current normal
marginal of s times exp(g - q).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import special

from pointfit.algebra.build import call, substitute, total
from pointfit.algebra.expression import HALF, Expr, column, ordered, truth, unknown
from pointfit.algebra.kernel import compile_program, kernel_for
from pointfit.numerics.types import Array
from pointfit.objective.joint import Part
from pointfit.objective.loadings import core_point, inner_terms, reads
from pointfit.objective.quadrature import gauss_hermite
from pointfit.terms.base import Term
from pointfit.terms.composite import Composite, row_core
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.threads import in_parallel

ORDERS = (3, 4, 5, 6)  # of the Hermite moments that describe a tilted distribution's shape
_BLOCK_ENTRIES = 2**15  # rows times nodes
_LEAST_LOG_WEIGHT = -110  # of a node that is kept, which is 15 standard deviations out


def latent_predictors(term: Term, core: RowTerm, latent: Array) -> list[int]:
    is_latent = np.zeros(term.size, bool)
    is_latent[latent] = True
    inner = (np.full(own.count, reads(own, latent)) for own in inner_terms(term))
    is_latent = np.concatenate([is_latent, *inner])
    found = {k for k, position in core.scalars.items() if is_latent[position]}
    return sorted(found | {d.predictor for d in core.designs if is_latent[d.index].any()})


def is_gaussian(core: RowTerm, predictors: Sequence[int]) -> bool:
    bits, pairs = sum(1 << k for k in predictors), combinations_with_replacement(predictors, 2)
    return not any(core.kernel.derivative(pair).unknowns & bits for pair in pairs)


def single_index(formula: Expr, predictors: Sequence[int]) -> Expr | None:
    """The last node that is affine in these predictors, and through which alone they act."""
    bits = sum(1 << k for k in predictors) & formula.unknowns
    affine: dict[Expr, None] = {}
    for expr in (expr for expr in ordered([formula]) if expr.unknowns & bits):
        moving = [bool(arg.unknowns & bits) for arg in expr.args]
        is_linear = (
            expr.op in ("unknown", "add", "sub", "neg")
            or (expr.op == "mul" and sum(moving) == 1)
            or (expr.op == "div" and not moving[1])
            or (expr.op == "where" and not moving[0])
        )
        if is_linear and all(arg in affine for arg in expr.args if arg.unknowns & bits):
            affine[expr] = None

    def is_only_way(index: Expr) -> bool:
        outside = ordered([formula], lambda expr: expr is not index)
        return not any(e.op == "unknown" and e.unknowns & bits and e is not index for e in outside)

    return next((e for e in reversed(affine) if e.unknowns & bits == bits and is_only_way(e)), None)


def _with_exponents_added(formula: Expr) -> Expr:
    """exp(a) exp(b) as exp(a + b), which gives effects that multiply a rate one index."""
    done: dict[Expr, Expr] = {}
    for expr in ordered([formula]):
        args = tuple(done[arg] for arg in expr.args)
        if expr.op == "mul" and all(arg.op == "exp" for arg in args):
            done[expr] = call("exp", call("add", *(arg.args[0] for arg in args)))
        else:
            done[expr] = expr if args == expr.args else call(expr.op, *args, detail=expr.detail)
    return done[formula]


def by_index(part: Part, latent: Array) -> list[tuple[Part, Expr | None]] | None:
    """The part's rows in sets that are Gaussian, or have one index; None if some are neither.

    Rows that take different branches of one formula, as after a join, may have different indices.
    """
    term = part.term
    core = row_core(term)
    if not (core and isinstance(term, RowTerm | Composite) and reads(term, latent)):
        return [(part, None)]
    if is_gaussian(core, predictors := latent_predictors(term, core, latent)):
        return [(part, None)]
    for formula in (core.formula, _with_exponents_added(core.formula)):
        if (index := single_index(formula, predictors)) is not None:
            return [(replace(part, term=term.with_formula(formula)), index)]
    bits = sum(1 << k for k in predictors)
    tests = (
        e.args[0]
        for e in reversed(ordered([core.formula]))
        if e.op == "where" and e.unknowns & bits
    )
    if (test := next((own for own in tests if not own.unknowns), None)) is None:
        return None
    holds, found = np.broadcast_to(compile_program((test,))((), core.columns)[0], core.count), []
    for value in np.unique(holds):
        rows = np.flatnonzero(holds == value)
        branch = term.take(rows).with_formula(substitute(core.formula, {test: truth(value)}))
        units = part.unit_index[rows] if part.is_likelihood else None
        if (own := by_index(Part(part.name, branch, units), latent)) is None:
            return None
        found += own
    return found


class Tilted(NamedTuple):
    """For each row, with r = g - q. Both `slope` and `bend` vanish once the moments match."""

    log_mass: Array  # log E[exp(r)] under the marginal
    slope: Array  # its first derivative in the marginal's mean
    bend: Array  # and its second
    others: Array  # the tilted mean of the slope of g in each of its other predictors
    shape: Array  # the tilted mean of He_n / sqrt(n!) for each of the `ORDERS`, if asked for


class Sites:
    """One term's sites. `gaussian` is the term q, which reads `state` (a, b and c) in place."""

    def __init__(self, term: Term, index: Expr, weights: Array | None) -> None:
        core = row_core(term)
        assert core is not None
        self.term, self.core, self.weights = term, core, weights
        self.state = np.zeros((3, core.count))
        self._kernel = kernel_for(
            substitute(core.formula, {index: unknown(core.width)}), core.width + 1
        )
        self._others = [k for k in range(core.width) if self._kernel.root.unknowns >> k & 1]
        self.other_slopes = np.zeros((len(self._others), core.count))
        a, b, c, *slopes = map(self._column, range(3 + len(self._others)))
        offset = call("sub", index, c)
        bend = call("mul", call("mul", HALF, a), call("square", offset))
        linear = (call("mul", own, unknown(k)) for own, k in zip(slopes, self._others, strict=True))
        formula = total([call("sub", call("mul", b, offset), bend), *linear])
        self.gaussian = self._like(formula, [*self.state, *self.other_slopes])
        self.index, self._index_core = self._like(index, []), core.with_formula(index)
        self._matrices = core.matrices(slice(0, core.count))

    def _column(self, number: int) -> Expr:
        return column(len(self.core.columns) + number, -1.0, 1.0)  # finite, of either sign

    def _like(self, formula: Expr, columns: list[Array]) -> Term:
        core = self.core
        every = [*core.columns, *columns]
        own = RowTerm(formula, every, core.scalars, core.designs, core.count, core.size)
        return Composite(own, self.term.inner) if isinstance(self.term, Composite) else own

    def predictors(self, x: Array) -> list[Array]:
        return self.core.predictors(core_point(self.term, x), self._matrices)

    def index_at(self, predictors: list[Array], slopes: Sequence[int] = ()) -> Array:
        """The index, then its slope in each of these predictors."""
        return self._index_core.table(((), *((k,) for k in slopes)), predictors, None)

    def start_at(self, x: Array) -> None:
        """Taylor's expansion at `x`, as in Laplace's method, but never convex."""
        predictors = self.predictors(x)
        self.state[:2], self.state[2] = 0, self.index_at(predictors)[0]
        tilted = self.tilted(predictors, self.state[2], np.zeros(self.core.count), 1)
        self.add(np.abs(tilted.bend), tilted.slope)

    def add(self, precision: Array, slope: Array) -> None:
        """To the weighted sites."""
        self.state[:2] += self._unweighted(np.array([precision, slope]))

    def _unweighted(self, rows: Array) -> Array:
        weights = self.weights
        return rows if weights is None else rows / np.where(weights > 0, weights, np.inf)

    def recentre(self, centre: Array) -> None:
        self.state[1] -= self.state[0] * (centre - self.state[2])
        self.state[2] = centre

    def tilted(
        self,
        predictors: list[Array],
        mean: Array,
        variance: Array,
        points: int,
        shape: bool = False,
    ) -> Tilted:
        """By Gauss-Hermite quadrature over the marginal. `shape` asks for the higher cumulants."""
        z, log_weights = gauss_hermite(points)
        kept = log_weights > _LEAST_LOG_WEIGHT
        z, log_weights, last = z[kept, None], log_weights[kept, None], self.core.width
        keys = ((), (last,), (last, last), *((k,) for k in self._others))
        found = np.zeros((3 + len(self._others), self.core.count))
        orders = np.array(ORDERS if shape else (), int)[:, None]
        hermite = special.eval_hermitenorm(orders, z.T) / np.sqrt(special.factorial(orders))
        moments = np.zeros((len(orders), self.core.count))

        def fill(rows: slice, is_careful: bool = False) -> None:
            s, (a, b, c) = mean[rows] + np.sqrt(variance[rows]) * z, self.state[:, rows]
            at = [own[rows] if np.ndim(own) else own for own in predictors]
            columns = [own[rows] if own.ndim else own for own in self.core.columns]
            g, first, second, *others = self._kernel.program(keys, is_careful)([*at, s], columns)
            offset = s - c
            pull = a * offset
            table = [g - offset * (b - pull / 2), first - b + pull, second + a, *others]
            if self.weights is not None:
                weights = self.weights[rows]
                table = [np.where(weights > 0, own * weights, 0) for own in table]
            heights = table.pop(0) + log_weights
            if is_careful:
                heights[np.isnan(heights)] = -np.inf
            top = heights.max(0)
            chances = np.exp(heights - top)
            mass = chances.sum(0)
            chances /= mass
            if is_careful:
                table = [np.where(chances > 0, own, 0) for own in table]
            means = [np.einsum("kn,kn->n", np.broadcast_to(t, s.shape), chances) for t in table]
            centred = table[0] - means[0]
            means[1] += np.einsum("kn,kn,kn->n", centred, centred, chances)
            found[:, rows], moments[:, rows] = (top + np.log(mass), *means), hermite @ chances
            if not (is_careful or np.isfinite(found[:, rows].sum())):
                fill(rows, True)

        length = max(_BLOCK_ENTRIES // len(z), 256)
        list(in_parallel(fill, [slice(at, at + length) for at in range(0, len(mean), length)]))
        return Tilted(found[0], found[1], found[2], found[3:], moments)

    @contextmanager
    def sloped(self, tilted: Tilted) -> Iterator[None]:
        """A context in which `gaussian` also has the slopes of g in its other predictors."""
        self.other_slopes[:] = self._unweighted(tilted.others)
        try:
            yield
        finally:
            self.other_slopes[:] = 0
