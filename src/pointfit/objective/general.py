"""The general route: any graph, by the best derivatives that it has and that pass a check."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pointfit.graph.evaluator import Evaluator
from pointfit.graph.programs import Programs
from pointfit.numerics.differences import Differencer, slope, slopes
from pointfit.numerics.special import strong_product
from pointfit.numerics.types import DIFFERENCED, EXACT, Array, Derivatives, Matrix
from pointfit.objective.term import Block, Term, assemble, refuse_if_too_dense, widened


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
        self._data = [values.value(source) for source in programs.data]
        self._shapes = [values.shape(source) for source in programs.parameters]
        spans = [offsets[v] + np.arange(values.size(v)) for v in programs.parameters]
        self.depends = np.concatenate([np.empty(0, int), *spans])
        self._ends = np.cumsum([0, *map(len, spans)])
        self._trusted = 1 if programs.loops else 2  # the highest order of exact derivative to use
        self._differencer = Differencer(accurate=not programs.loops)
        data_size = sum(np.size(array) for array in self._data)
        self.work = 4 * len(self.depends) * (1e6 + 300 * (self.count + data_size))

    @property
    def precision(self) -> float:
        return EXACT if self._trusted == 2 else DIFFERENCED

    def _unpack(self, local: Array) -> list[Array]:
        ends = self._ends
        return [local[ends[i] : ends[i + 1]].reshape(s) for i, s in enumerate(self._shapes)]

    def _run(self, kind: str, local: Array, *extras: Any) -> list[Array] | None:
        program = self.programs.get(kind)
        if program is None:
            return None
        try:
            return [np.ravel(part) for part in program(*self._unpack(local), *self._data, *extras)]
        except np.linalg.LinAlgError:
            return None

    def _rows(self, local: Array) -> Array:
        found = self._run("rows", local)
        return np.full(self.count, np.nan) if found is None else found[0]

    def _value(self, local: Array, weights: Array) -> float:
        return float(strong_product(weights, self._rows(local)).sum())

    def _gradient(self, local: Array, weights: Array) -> Derivatives:
        found = self._run("gradient", local, weights) if self._trusted else None
        if found is None:
            return Derivatives(self._value(local, weights), np.full(len(local), np.nan))
        value = float(strong_product(weights, found[0]).sum())
        return Derivatives(value, np.concatenate([np.empty(0), *found[1:]]))

    def _push(self, kind: str, local: Array, weights: Array, directions: Array) -> Array | None:
        """The exact `bend` or `slope` along each direction, if there is one and it is finite."""
        columns = []
        for direction in directions.T if self._trusted == 2 else ():
            found = self._run(kind, local, weights, *self._unpack(direction))
            if found is None or not all(np.isfinite(part).all() for part in found):
                return None
            columns.append(np.concatenate(found))
        return np.column_stack(columns) if columns else None

    def rows(self, x: Array) -> Array:
        points = x[..., self.depends].reshape(int(np.prod(x.shape[:-1])), -1)
        return np.reshape([self._rows(point) for point in points], (*x.shape[:-1], self.count))

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        local, own = x[self.depends], np.ones(self.count) if weights is None else weights
        if order == 0:
            return Derivatives(self._value(local, own))
        if basis is None:
            where, size, directions = self.depends, self.size, None
        else:
            where, size = np.flatnonzero(basis[self.depends].any(0)), basis.shape[1]
            directions = basis[np.ix_(self.depends, where)]
        value, part, bend = self._local(local, own, order, directions)
        gradient = np.zeros(size)
        gradient[where] = part
        if order == 1:
            return Derivatives(value, gradient)
        hessian = assemble([Block(where, where, bend, False)] if len(where) else [], size)
        is_dense = basis is None or isinstance(hessian, np.ndarray)
        return Derivatives(value, gradient, hessian if is_dense else hessian.toarray())

    def _local(
        self, local: Array, weights: Array, order: int, directions: Array | None
    ) -> Derivatives:
        value, gradient, _ = self._gradient(local, weights)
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
        bends = self._push("bend", local, weights, directions)
        if bends is not None:
            hessian = directions.T @ bends
            return Derivatives(value, gradient @ directions, (hessian + hessian.T) / 2)
        self._trusted = 1
        hessian = self._differencer.hessian(
            total, lambda point: self._gradient(point, weights).gradient, local, directions
        )
        return Derivatives(value, gradient @ directions, hessian)

    def _steps(self, local: Array) -> Array:
        ones = np.ones(self.count)
        return self._differencer.lengths(lambda p: self._value(p, ones), local, np.eye(len(local)))

    def jacobian(self, x: Array) -> Matrix:
        local, found = x[self.depends], None
        if self.count <= len(local):
            found = np.array([self._gradient(local, row).gradient for row in np.eye(self.count)])
        if found is None or not np.isfinite(found).all():
            found = self._push("slope", local, np.ones(self.count), np.eye(len(local)))
        if found is None and len(local):
            steps = self._steps(local)
            found = slopes(self._rows, local, np.diag(steps)) / steps
        return widened(
            np.zeros((self.count, 0)) if found is None else found, self.depends, self.size
        )

    def audit(self, x: Array) -> bool:
        local, ones, trusted = x[self.depends], np.ones(self.count), self._trusted
        value, gradient, _ = self._gradient(local, ones)
        if not (len(local) and np.isfinite(gradient).all()):
            return False
        # One random direction, a hundredth of a standard error long, exposes a fault in any.
        rng = np.random.default_rng(0)
        steps = self._steps(local)
        step = steps * rng.uniform(0.3, 1, len(local)) * rng.choice([-1, 1], len(local))
        step /= np.sqrt(len(local))
        change = slope(lambda point: self._value(point, ones), local, step)
        if abs(change - gradient @ step) > 1e-7 + 1e-6 * abs(change) + 1e-13 * abs(value):
            self._trusted = 0
        elif (bend := self._push("bend", local, ones, step[:, None])) is not None:
            turn = slope(lambda point: self._gradient(point, ones).gradient, local, step) * steps
            if np.abs(turn - bend[:, 0] * steps).max() > 1e-4 * np.abs(turn).max() + 1e-12:
                self._trusted = 1
        return self._trusted != trusted
