"""The recursion route: rows that read a scan or an ODE, with derivatives carried through it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable

from pointfit.algebra.expression import ordered
from pointfit.algebra.native.instructions import LANES
from pointfit.algebra.native.ode import Integration
from pointfit.algebra.native.schedule import Schedule
from pointfit.algebra.native.stages import Ring
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.rows import Inner
from pointfit.model.recursions.bodies import recursions_behind
from pointfit.model.recursions.staging import Staged, lower_recursions
from pointfit.numerics.types import DIFFERENCED, EXACT, Array, Derivatives, Matrix, dense
from pointfit.terms.base import Block, Term, assemble, widened
from pointfit.terms.composite import Total
from pointfit.terms.linear_system import linear_system_term
from pointfit.terms.route import Context

_SOLVER_CALLS = 1000  # of the right-hand side in a solution, roughly; each costs a call from Python
_CALL = 2e4  # in floating-point operations


def recursion_term(context: Context, var: Variable) -> Term | None:
    values = context.values
    if not (recursions_behind(var, values) and values.size(var)):
        return None
    try:
        staged = lower_recursions(var, values, context.offsets, context.size)
    except (UnsupportedError, RecursionError):
        return None
    except (ArithmeticError, LookupError, TypeError, ValueError):
        # If the data are at fault, PyTensor's Ops fail too. If not, a rule has met its limit.
        values.value(var)
        return None
    return RecursionTerm(staged, [_inner_term(context, own) for own in staged.inner], context.size)


def _inner_term(context: Context, inner: Inner) -> Term:
    if inner.summed is None:
        return linear_system_term(context, inner.var) or context.term(inner.var)
    term = context.term(inner.var)
    shape = context.values.shape(inner.var)
    chosen = np.ravel_multi_index(np.broadcast_arrays(*inner.summed), shape)
    return Total(term if len(chosen) == term.count else term.take(chosen))


class RecursionTerm(Term):
    """It reads the parameters, followed by the rows of the `inner` terms."""

    def __init__(self, staged: Staged, inner: Sequence[Term], size: int) -> None:
        self.staged, self.inner, self.size, self.count = staged, inner, size, staged.rows.count
        self._direct = staged.coordinates[staged.coordinates < size]
        self._indirect = staged.coordinates[len(self._direct) :] - size
        self.depends = np.unique(np.concatenate([self._direct, *(own.depends for own in inner)]))
        # Rows are computed in the order of the steps that they read, which can then be forgotten.
        self._order: Array | None = None
        listed = [
            own.number
            for own in staged.rows.records
            if own.addressing == "listed" and own.ring.stages
        ]
        if listed and (np.diff(last := np.max(listed, 0)) < 0).any():
            self._order = np.argsort(last, kind="stable")
        self.is_sequential = self._order is None
        rows = staged.rows if self._order is None else staged.rows.take(self._order)
        self._schedule = Schedule(staged.inputs, Ring(1, stages=[rows]))
        stages = [stage for ring in self._schedule.rings for stage in ring.stages]
        self.columns = [column for stage in stages for column in stage.columns if column.ndim]
        self._solves = sum(isinstance(stage, Integration) for stage in stages)
        self._outputs = [expr for stage in stages for expr in stage.body.outputs]
        self.is_stateless = not self._solves and all(own.is_stateless for own in inner)
        self.is_tabulated = any(own.is_tabulated for own in inner)

    @cached_property
    def work(self) -> float:  # type: ignore[override]
        chunks = -(-len(self.depends) * (len(self.depends) + 1) // (2 * LANES))
        own = self._schedule.operations() * (2 + 2 * chunks) + self._solves * _SOLVER_CALLS * _CALL
        return own + sum(term.work for term in self.inner)

    @cached_property
    def _is_approximate(self) -> bool:
        foreign = (expr.detail for expr in ordered(self._outputs) if expr.op == "foreign")
        return bool(self._solves) or any(own.partial(0) is None for own in foreign)

    @property
    def precision(self) -> float:
        own = DIFFERENCED if self._is_approximate else EXACT
        return max([own, *(term.precision for term in self.inner)])

    def _point(self, x: Array) -> Array:
        return np.concatenate([x, *(term.rows(x) for term in self.inner)])[self.staged.coordinates]

    def _seeds(self, x: Array, directions: Array) -> Array:
        """How each input moves along each of the directions, which are over `depends`."""
        seeds = directions[np.searchsorted(self.depends, self._direct)]
        if not self.inner:
            return seeds
        slopes = np.vstack([dense(term.jacobian(x)[:, self.depends]) for term in self.inner])
        return np.vstack([seeds, slopes[self._indirect] @ directions])

    def _blocks(
        self, point: Array, seeds: Sequence[Array] = (), strong_zeros: bool = False
    ) -> Iterator[tuple[slice | Array, Array, Array]]:
        for steps, values, tangents in self._schedule.blocks(point, seeds, strong_zeros):
            yield steps if self._order is None else self._order[steps], values, tangents

    def _sum(
        self,
        point: Array,
        weights: Array | None,
        seeds: Sequence[Array],
        strong_zeros: bool = False,
    ) -> tuple[float, Array]:
        """The weighted sum of the rows, and that of their tangents by plane and lane."""
        value, summed = 0.0, np.zeros(())
        for rows, values, tangents in self._blocks(point, seeds, strong_zeros):
            own = np.ones(len(values)) if weights is None else weights[rows]
            if weights is not None and not own.all():
                own, values, tangents = own[own != 0], values[own != 0], tangents[:, own != 0]
            value += float((own * values).sum())
            if seeds:
                chunks, _, planes, _ = tangents.shape
                summed = summed + own @ tangents.reshape(chunks, len(own), planes * LANES)
        if not seeds:
            return value, np.empty(0)
        total = summed.reshape(chunks, planes, LANES).swapaxes(0, 1).reshape(planes, -1)
        total = total[:, : seeds[0].shape[1]]
        if strong_zeros or np.isfinite(total).all() or not np.isfinite(value):
            return value, total
        return self._sum(point, weights, seeds, True)

    @np.errstate(all="ignore")
    def _along(self, x: Array, order: int, weights: Array | None, directions: Array) -> Derivatives:
        point, count = self._point(x), directions.shape[1]
        if not (order and count):
            return Derivatives(self._sum(point, weights, ())[0], np.empty(0), np.empty((0, 0)))
        seeds = self._seeds(x, directions)
        if order == 1:
            value, (gradient,) = self._sum(point, weights, [seeds])
            return Derivatives(value, gradient)
        a, b = np.tril_indices(count)
        value, (slopes, _, mixed) = self._sum(point, weights, [seeds[:, a], seeds[:, b]])
        hessian = np.empty((count, count))
        hessian[a, b] = hessian[b, a] = mixed
        if len(self._indirect) and np.isfinite(value):
            hessian += self._inner_curvature(x, point, weights, directions)
        return Derivatives(value, slopes[a == b], hessian)

    def _inner_curvature(
        self, x: Array, point: Array, weights: Array | None, directions: Array
    ) -> Array:
        """The chain rule's second term: each coefficient's Hessian, times the slope in it."""
        ends = np.cumsum([term.count for term in self.inner])
        slopes, basis = np.zeros(ends[-1]), np.zeros((self.size, directions.shape[1]))
        seeds = np.eye(len(point))[:, len(self._direct) :]
        slopes[self._indirect], basis[self.depends] = (
            self._sum(point, weights, [seeds])[1],
            directions,
        )
        pairs = zip(self.inner, np.split(slopes, ends[:-1]), strict=True)
        return np.sum([term.evaluate(x, 2, own, basis).hessian for term, own in pairs], 0)

    def _placed(
        self,
        x: Array,
        order: int,
        weights: Array | None,
        directions: Array,
        where: Array,
        size: int,
    ) -> Derivatives:
        """Derivatives along the directions, which are the coordinates `where` among `size`."""
        found = self._along(x, order, weights, directions)
        if not order:
            return Derivatives(found.value)
        gradient = np.zeros(size)
        gradient[where] = found.gradient
        blocks = [Block(where, where, found.hessian, False)] if len(where) else []
        return Derivatives(found.value, gradient, assemble(blocks, size) if order == 2 else None)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        if basis is None:
            return self.within(x, order, weights, self.depends)
        where = np.flatnonzero(basis[self.depends].any(0))
        directions = basis[np.ix_(self.depends, where)]
        found = self._placed(x, order, weights, directions, where, basis.shape[1])
        return found._replace(hessian=dense(found.hessian)) if order == 2 else found

    def within(self, x: Array, order: int, weights: Array | None, free: Array) -> Derivatives:
        wanted = np.isin(self.depends, free)
        directions = np.eye(len(wanted))[:, wanted]
        return self._placed(x, order, weights, directions, self.depends[wanted], self.size)

    def rows(self, x: Array) -> Array:
        found = np.empty((*x.shape[:-1], self.count))
        for at in np.ndindex(x.shape[:-1]):
            for rows, values, _ in self._blocks(self._point(x[at])):
                found[at][rows] = values
        return found

    def jacobian(self, x: Array) -> Matrix:
        width = len(self.depends)
        point, seeds = self._point(x), self._seeds(x, np.eye(width))
        found = np.empty((self.count, width))
        for strong_zeros in (False, True) if width else ():
            for rows, values, tangents in self._blocks(point, [seeds], strong_zeros):
                found[rows] = tangents.swapaxes(0, 1).reshape(len(values), -1)[:, :width]
            if np.isfinite(found).all():
                break
        return widened(found, self.depends, self.size)

    def take(self, rows: Array | slice) -> Term:
        """Only the steps up to the last that these rows read are run."""
        chosen = np.arange(self.count)[rows]
        if not len(chosen):
            return super().take(rows)
        staged = replace(self.staged, rows=self.staged.rows.take(chosen), running=None)
        return RecursionTerm(staged, self.inner, self.size)

    def earliest(self, count: int) -> Array:
        """The rows that read the earliest steps."""
        return np.arange(count) if self._order is None else np.sort(self._order[:count])

    def check_derivatives(self, x: Array) -> bool:
        return sum(term.check_derivatives(x) for term in self.inner) > 0

    def trajectories(self, x: Array) -> dict[Variable, Array]:
        """The outputs of each recursion, with NaN for the elements that the rows do not need."""
        records = self._schedule.trajectories(self._point(x))
        loops = (loop for loop in self.staged.loops if loop.ring in records)
        return {v: own for loop in loops for v, own in loop.outputs(records[loop.ring]).items()}
