"""The general route: any graph, by the best derivatives that it has and that pass a check."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.operations import FailedAssertionError
from pointfit.model.evaluation.programs import Programs
from pointfit.numerics.differences import Differencer, fitted_lengths, slope, slopes
from pointfit.numerics.special import strong_product
from pointfit.numerics.types import (
    DIFFERENCED,
    EXACT,
    Array,
    Derivatives,
    Matrix,
    dense,
    summing_matrix,
)
from pointfit.terms.base import Block, Term, assemble, refuse_if_too_dense, widened

_BATCH_ENTRIES = 2**21
_FEW = 40


class GeneralTerm(Term):
    """Uses Hessian-vector products, else differences of the gradient, else of the value."""

    def __init__(
        self,
        var: Variable,
        programs: Programs,
        values: Evaluator,
        offsets: Mapping[Variable, int],
        size: int,
    ) -> None:
        self.programs, self.count, self.size = programs, values.size(var), size
        values.check_assertions(var)
        self._data = [values.value(source) for source in programs.data]
        self._shapes = [values.shape(source) for source in programs.parameters]
        spans = [offsets[v] + np.arange(values.size(v)) for v in programs.parameters]
        self.depends = np.concatenate([np.empty(0, int), *spans])
        ends = np.cumsum([0, *map(len, spans)])
        self._spans, self._all = list(map(slice, ends, ends[1:])), tuple(range(len(spans)))
        self._trusted = 1 if programs.loops else 2  # the highest order of exact derivative to use
        self.is_tabulated = programs.tabulates
        self._differencer, self._checked_at = Differencer(), np.empty(0)
        self._bulk = max(1, programs.bulk(var, values))
        self.work = 2e7 + len(self.depends) * self._bulk * (1e5 if programs.loops else 1e3)

    @property
    def precision(self) -> float:
        return EXACT if self._trusted == 2 and not self._is_few else DIFFERENCED

    @property
    def _is_few(self) -> bool:
        """Through a factorisation, a few differences cost less than building the exact product."""
        return self.programs.factorises and len(self.depends) <= _FEW

    def _unpack(self, local: Array, which: tuple[int, ...]) -> list[Array]:
        batch = local.shape[:-1]
        return [local[..., self._spans[i]].reshape((*batch, *self._shapes[i])) for i in which]

    def _run(self, kind: str, moving: tuple[int, ...], local: Array, *extras: Any) -> Any:
        program = self.programs.get(kind, moving)
        try:
            return program and program(*self._unpack(local, self._all), *self._data, *extras)
        except (np.linalg.LinAlgError, FailedAssertionError, AssertionError):
            return None
        except Exception:
            # PyTensor's derivatives may fail where the value does not, as in a branch not taken.
            if kind == "rows":
                raise
            return None

    def _rows(self, local: Array) -> Array:
        # Compiling a loop takes far longer than a fit, so the gradient's program serves for both.
        shares = self.programs.loops and self._trusted and self._all
        found = self._run("gradient", self._all, local, np.ones(self.count)) if shares else None
        found = found or self._run("rows", (), local)
        return np.full(self.count, np.nan) if found is None else found[0]

    def _value(self, local: Array, weights: Array) -> float:
        return float(strong_product(weights, self._rows(local)).sum())

    def _moving(self, directions: Array | None) -> tuple[int, ...]:
        """The parameters that the directions move. Leaving out the rest can save most work."""
        if directions is None or self.programs.loops:
            return self._all
        return tuple(i for i in self._all if directions[self._spans[i]].any())

    def _scattered(self, parts: list[Array], moving: tuple[int, ...], *batch: int) -> Array:
        found = np.zeros((*batch, len(self.depends)))
        for i, part in zip(moving, parts, strict=True):
            found[..., self._spans[i]] = np.reshape(part, (*batch, -1))
        return found

    def _gradient(self, local: Array, weights: Array, moving: tuple[int, ...]) -> Derivatives:
        found = self._run("gradient", moving, local, weights) if self._trusted and moving else None
        if found is None:
            return Derivatives(
                self._value(local, weights), np.full(len(local), np.nan if moving else 0)
            )
        value = float(strong_product(weights, found[0]).sum())
        return Derivatives(value, self._scattered(found[1:], moving))

    def _push(self, kind: str, local: Array, weights: Array, directions: Array) -> Array | None:
        """The exact program of this `kind` along each direction, if it exists and is finite."""
        moving, columns = self._moving(directions), []
        if self._trusted < 2 or not moving:
            return None
        batches = -(-directions.shape[1] * self._bulk // _BATCH_ENTRIES)
        for batch in np.array_split(directions.T, min(batches, directions.shape[1])):
            found = self._run(kind, moving, local, weights, *self._unpack(batch, moving))
            if found is None or not all(np.isfinite(part).all() for part in found):
                return None
            columns.append(
                found[0] if kind == "slope" else self._scattered(found, moving, len(batch))
            )
        return np.vstack(columns).T

    def rows(self, x: Array) -> Array:
        points = x[..., self.depends].reshape(int(np.prod(x.shape[:-1])), -1)
        return np.reshape([self._rows(point) for point in points], (*x.shape[:-1], self.count))

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        if order == 0:
            own = np.ones(self.count) if weights is None else weights
            return Derivatives(self._value(x[self.depends], own))
        if basis is None:
            return self._placed(x, order, weights, None, self.depends, self.size)
        where = np.flatnonzero(basis[self.depends].any(0))
        found = self._placed(
            x, order, weights, basis[np.ix_(self.depends, where)], where, basis.shape[1]
        )
        return found if order == 1 else found._replace(hessian=dense(found.hessian))

    def within(self, x: Array, order: int, weights: Array | None, free: Array) -> Derivatives:
        wanted = np.isin(self.depends, free)
        if wanted.all() or not order:
            return self.evaluate(x, order, weights)
        refuse_if_too_dense(len(wanted) if order == 2 else 0)
        directions = dense(summing_matrix(np.flatnonzero(wanted), len(wanted)))
        # This is the Hessian of integrated effects, whose log-determinant is differenced in turn.
        return self._placed(x, order, weights, directions, self.depends[wanted], self.size, True)

    def _placed(
        self,
        x: Array,
        order: int,
        weights: Array | None,
        directions: Array | None,
        where: Array,
        size: int,
        exact: bool = False,
    ) -> Derivatives:
        """Derivatives along the directions, which are the coordinates `where` among `size`."""
        own = np.ones(self.count) if weights is None else weights
        value, part, curvature = self._local(x[self.depends], own, order, directions, exact)
        gradient = np.zeros(size)
        gradient[where] = part
        blocks = [Block(where, where, curvature, False)] if len(where) else []
        return Derivatives(value, gradient, assemble(blocks, size) if order == 2 else None)

    def _local(
        self, local: Array, weights: Array, order: int, directions: Array | None, exact: bool
    ) -> Derivatives:
        moving = self._moving(directions)
        value, gradient, _ = self._gradient(local, weights, moving)
        usable = np.isfinite(gradient).all()
        if order == 1 and usable:
            return Derivatives(value, gradient if directions is None else gradient @ directions)
        refuse_if_too_dense(len(local))
        directions = np.eye(len(local)) if directions is None else directions
        count = directions.shape[1]
        if not np.isfinite(value) or not count:
            return Derivatives(value, np.full(count, np.nan), np.full((count, count), np.nan))

        def total(point: Array) -> float:
            return self._value(point, weights)

        if not usable:
            self._trusted = min(self._trusted, 1)
            return self._differencer.from_values(total, local, directions, order)
        differenced = self._is_few and not exact
        curvatures = None if differenced else self._push("bend", local, weights, directions)
        if curvatures is not None:
            hessian = directions.T @ curvatures
            return Derivatives(value, gradient @ directions, (hessian + hessian.T) / 2)
        self._trusted = self._trusted if differenced else 1
        hessian = self._differencer.hessian(
            total, lambda point: self._gradient(point, weights, moving).gradient, local, directions
        )
        return Derivatives(value, gradient @ directions, hessian)

    def _steps(self, local: Array) -> Array:
        ones = np.ones(self.count)
        return self._differencer.lengths(lambda p: self._value(p, ones), local, np.eye(len(local)))

    def jacobian(self, x: Array) -> Matrix:
        local, found = x[self.depends], None
        if self.count <= min(len(local), 3) or (self._trusted < 2 and self.count <= 4 * len(local)):
            found = np.array(
                [self._gradient(local, row, self._all).gradient for row in np.eye(self.count)]
            )
        if found is None or not np.isfinite(found).all():
            found = self._push("slope", local, np.ones(self.count), np.eye(len(local)))
        if found is None and len(local):
            steps = self._steps(local) / 100
            found = slopes(self._rows, local, np.diag(steps)) / steps
        return widened(
            np.zeros((self.count, 0)) if found is None else found, self.depends, self.size
        )

    def check_derivatives(self, x: Array) -> bool:
        before, few = self._trusted, self._is_few
        is_new, self._checked_at = not np.array_equal(x, self._checked_at), x.copy()
        if is_new and before and self.programs.get("gradient", self._all):
            right = right_order(self, x, 1 if few else before)
            self._trusted = before if few and right else right
        return self._trusted != before


def right_order(term: Term, x: Array, highest: int, may_move: bool = True) -> int:
    """The highest order up to which the term's derivatives agree with differences.

    One random direction, a hundredth of a standard error long, exposes a fault in any.
    """
    rng, depends = np.random.default_rng(0), term.depends
    weights = rng.uniform(0.5, 1.5, term.count)

    def value(point: Array) -> float:
        return term.evaluate(point, 0, weights).value

    if not (len(depends) and np.isfinite(level := value(x))):
        return highest
    # Among many coordinates, a few groups are enough to find each one's scale roughly.
    groups = np.zeros((len(x), min(len(depends), 40)))
    groups[depends, np.arange(len(depends)) % 40] = rng.uniform(0.3, 1, len(depends)) * rng.choice(
        [-1, 1], len(depends)
    )
    step = groups @ fitted_lengths(value, x, groups, np.full(groups.shape[1], 1e-3))
    step = step[:, None] / np.sqrt(groups.shape[1])
    exact = term.evaluate(x, highest, weights, step)

    def agrees(function: Any, claimed: float, relative: float, absolute: float) -> bool:
        # A kink within a long step is no fault of the derivative, so a short one may vouch for it.
        changes = (slope(function, x, step[:, 0] * share) / share for share in (1, 1e-2, 1e-4))
        return any(abs(claimed - change) <= relative * abs(change) + absolute for change in changes)

    def gradient(point: Array) -> float:
        return term.evaluate(point, 1, weights, step).gradient[0]

    if not agrees(value, exact.gradient[0], 1e-6, 1e-7 + 1e-13 * abs(level)):
        # On a kink no slope can agree, but just beside it a right one does.
        return min(right_order(term, x + step[:, 0] / 7, highest, False), 1) if may_move else 0
    return highest if highest < 2 or agrees(gradient, exact.hessian[0, 0], 1e-4, 1e-10) else 1
