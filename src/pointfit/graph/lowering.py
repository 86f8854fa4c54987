"""Writes one element of a tensor as a scalar formula, by following its index up the graph.

This is what finds the rows of a model: by structure, whatever the distribution is called.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, special, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape

from pointfit.algebra.build import add, call, exp, log, sub, where
from pointfit.algebra.expression import IMPOSSIBLE, TRUE, Expr
from pointfit.graph import contractions
from pointfit.graph.contractions import SHORT
from pointfit.graph.evaluator import Evaluator, is_fill, through
from pointfit.graph.operations import runner
from pointfit.graph.rows import ROW, Each, Index, Inner, RowSpace
from pointfit.graph.scalars import UnsupportedError, scalar_formula, x_log_y
from pointfit.numerics.types import Array

_SOFTMAX = (special.Softmax, special.LogSoftmax, special.LogSumExp)
_BINARY: dict[type, Callable[[Expr, Expr], Expr]] = {
    special.XLogY: lambda x, y: x_log_y(x, log(y)),
    special.XLog1PY: lambda x, y: x_log_y(x, call("log1p", y)),
    special.LogAddExp: lambda *terms: call("logsumexp", *terms),
}
_KEPT = (*_SOFTMAX, *_BINARY)
_MOVES = (
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
    Reshape,
    JoinDims,
    SplitDims,
    basic.ExtractDiag,
    basic.Split,
    extra_ops.Repeat,
)
_LARGEST_INNER = 2000


class Lowering(RowSpace):
    """`offsets` places each parameter in a vector of `size`; inner coefficients follow it."""

    def __init__(
        self, values: Evaluator, offsets: Mapping[Variable, int], size: int, count: int
    ) -> None:
        super().__init__(count)
        self.values, self.offsets, self.size = values, offsets, size
        self.inner: list[Inner] = []
        self._inner_at: dict[Any, int] = {}
        self._end = size
        self._done: dict[tuple[Variable, Index], Expr] = {}

    def every(self, var: Variable) -> Index:
        """The index that gives each element of `var` a row of its own."""
        lengths = self.values.shape(var)
        if max(lengths, default=1) == self.count:
            return tuple(ROW if length > 1 else 0 for length in lengths)
        return self.unravel(np.arange(self.count), lengths)

    def at(self, var: Variable, index: Index) -> Expr:
        key = (var, index)
        if key not in self._done:
            self._done[key] = self._lower(through(var, _KEPT), index)
        return self._done[key]

    def broadcast(self, var: Variable, index: Index) -> Expr:
        lengths = self.values.shape(var)
        index = index[len(index) - len(lengths) :]
        return self.at(var, tuple(0 if n == 1 else i for i, n in zip(index, lengths, strict=True)))

    def _lower(self, var: Variable, index: Index) -> Expr:
        if not self.values.varies(var):
            picked = self.take(np.asarray(self.values.value(var)), index)
            return self.data(picked, literal=not self.values.is_data(var))
        if var in self.offsets:
            return self._parameter(self.offsets[var], var, index)
        try:
            return self._operation(var, index)
        except UnsupportedError:
            few = self.values.size(var) <= min(self.count // 2, _LARGEST_INNER)
            if not (few and var.type.dtype.startswith("float")):
                raise
        return self._parameter(self.append(Inner(var)), var, index)

    def _parameter(self, offset: int, var: Variable, index: Index) -> Expr:
        flat = 0
        for entry, length in zip(index, self.values.shape(var), strict=True):
            flat = flat * length + self.array(entry)
        return self.source(offset + flat)

    def append(self, inner: Inner, key: Any = None) -> int:
        """Where the inner coefficients start."""
        if (inner.var, key) not in self._inner_at:
            self._inner_at[inner.var, key] = self._end
            self.inner.append(inner)
            self._end += 1 if inner.summed is not None else self.values.size(inner.var)
        return self._inner_at[inner.var, key]

    def apart(self, var: Variable) -> tuple["Lowering", Expr]:
        """Lower all of `var`, in rows of its own."""
        other = Lowering(self.values, self.offsets, self.size, self.values.size(var))
        return other, other.at(var, other.every(var))

    def select(self, index: Index, axis: int, length: int, at: Callable[[Index], Expr]) -> Expr:
        """Replace an index that varies along a short axis by a choice among its values."""
        if length > SHORT:
            raise UnsupportedError("a long axis with an index that varies")
        chosen = self.array(index[axis])
        return self._choose(chosen, lambda k, _: at((*index[:axis], k, *index[axis + 1 :])))

    def _choose(self, chosen: Any, branch: Callable[[int, Any], Expr]) -> Expr:
        if not np.ndim(chosen):
            return branch(int(chosen), True)
        first, *others = np.flatnonzero(np.bincount(chosen)).tolist()
        result = branch(first, chosen == first)
        for k in others:
            result = where(self.data(chosen == k), branch(k, chosen == k), result)
        return result

    def _operation(self, var: Any, index: Index) -> Expr:
        node = var.owner
        op, first = node.op, node.inputs[0]
        if is_fill(var):
            return self.broadcast(node.inputs[1], index)
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            return self._elementwise(op.scalar_op, node.inputs, index)
        if type(op) in _BINARY:
            return _BINARY[type(op)](*(self.broadcast(source, index) for source in node.inputs))
        if isinstance(op, DimShuffle):
            moved = dict(zip(op.new_order, index, strict=True))
            return self.at(first, tuple(moved.get(axis, 0) for axis in range(first.type.ndim)))
        if isinstance(op, CheckParameterValue):
            tests = [self._holds(test, var, index) for test in node.inputs[1:]]
            return where(_all(tests), self.at(first, index), IMPOSSIBLE)
        if isinstance(op, basic.Alloc):
            self.values.require_broadcast(first, self.values.shape(var))
            return self.broadcast(first, index)
        if isinstance(op, basic.ScalarFromTensor | basic.TensorFromScalar):
            return self.at(first, ())
        if isinstance(op, CheckAndRaise) and not any(map(self.values.varies, node.inputs[1:])):
            return self.at(first, index)
        if isinstance(op, _MOVES) and not any(map(self.values.varies, node.inputs[1:])):
            return self._moved(var, index)
        if isinstance(op, basic.Join):
            return self._joined(node.inputs, op.axis, index)
        if isinstance(op, basic.MakeVector):
            return self._choose(self.array(index[0]), lambda k, _: self.at(node.inputs[k], ()))
        if isinstance(op, subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor):
            return self._updated(node, index)
        if isinstance(op, _SOFTMAX):
            return self._softmax(op, first, index)
        return contractions.lower(self, var, index)

    def _elementwise(self, op: Any, inputs: list[Variable], index: Index) -> Expr:
        if type(op).__name__ == "Switch":
            condition = self.broadcast(inputs[0], index)
            if condition.is_constant:
                return self.broadcast(inputs[1 if condition.detail else 2], index)
        return scalar_formula(op, [self.broadcast(source, index) for source in inputs])

    def _moved(self, var: Any, index: Index) -> Expr:
        """Run the operation on grids of indices to see where each element came from."""
        source, *settings = var.owner.inputs
        lengths, run = self.values.shape(source), runner(var.owner)
        given = [self.values.value(setting) for setting in settings]
        grids = [np.broadcast_to(grid, lengths) for grid in np.indices(lengths, sparse=True)]
        origins = (self.take(np.asarray(run(grid, *given)[var.index]), index) for grid in grids)
        return self.at(source, tuple(map(self.entry, origins)))

    def _joined(self, parts: list[Variable], axis: int, index: Index) -> Expr:
        ends = np.cumsum([0] + [self.values.shape(part)[axis] for part in parts])
        position = self.array(index[axis])

        def branch(k: int, _: Any) -> Expr:
            inside = self.entry(np.clip(position, ends[k], ends[k + 1] - 1) - ends[k])
            return self.at(parts[k], (*index[:axis], inside, *index[axis + 1 :]))

        return self._choose(np.searchsorted(ends, position, side="right") - 1, branch)

    def _updated(self, node: Any, index: Index) -> Expr:
        base, update, *settings = node.inputs
        if any(map(self.values.varies, settings)):
            raise UnsupportedError("an index that depends on a parameter")
        given = [self.values.value(setting) for setting in settings]
        target = subtensor.indices_from_subtensor(given, node.op.idx_list)
        origin, lengths = np.full(self.values.shape(base), -1), self.values.shape(update)
        origin[target] = np.arange(self.values.size(update)).reshape(lengths)
        if not node.op.set_instead_of_inc and (origin >= 0).sum() != origin[target].size:
            raise UnsupportedError("an increment with repeated indices")
        picked = self.take(origin, index)

        def branch(changed: int, rows: Any) -> Expr:
            if not changed:
                return self.at(base, index)
            new = self.at(update, self.unravel(np.where(rows, picked, np.max(picked)), lengths))
            return new if node.op.set_instead_of_inc else add(self.at(base, index), new)

        return self._choose((picked >= 0) * 1, branch)

    def along(self, var: Variable, axes: Any, index: Index) -> list[Expr]:
        """The elements along short `axes`, where `index` covers the other axes."""
        lengths = self.values.shape(var)
        axes = range(len(lengths)) if axes is None else sorted(a % len(lengths) for a in axes)
        if np.prod([lengths[axis] for axis in axes]) > SHORT:
            raise UnsupportedError("a long reduction")
        elements = []
        for choice in np.ndindex(*(lengths[axis] for axis in axes)):
            full = list(index)
            for axis, k in zip(axes, choice, strict=True):
                full.insert(axis, k)
            elements.append(self.at(var, tuple(full)))
        return elements

    def _softmax(self, op: Any, logits: Variable, index: Index) -> Expr:
        if isinstance(op, special.LogSumExp):
            return call("logsumexp", *self.along(logits, op.axis, index))
        axes = range(len(index)) if op.axis is None else [a % len(index) for a in op.axis]
        others = tuple(entry for axis, entry in enumerate(index) if axis not in axes)
        norm = call("logsumexp", *self.along(logits, axes, others))
        shifted = sub(self.at(logits, index), norm)
        return exp(shifted) if isinstance(op, special.Softmax) else shifted

    def _holds(self, test: Variable, checked: Variable, index: Index) -> Expr:
        """PyMC checks all rows at once; this gives each row its own share of the check."""
        test = through(test)
        op = test.owner.op if test.owner else None
        is_all = isinstance(op, CAReduce) and type(op.scalar_op).__name__ == "AND"
        if is_all or isinstance(op, basic.MakeVector | basic.ScalarFromTensor):
            return _all([self._holds(part, checked, index) for part in test.owner.inputs])
        lengths, own = self.values.shape(test), self.values.shape(checked)
        if not self.values.varies(test) and np.all(self.values.value(test)):
            return TRUE
        if lengths == own:
            return self.at(test, index)
        if lengths[:1] == own[:1] and isinstance(index[0], Each):
            if len(lengths) == len(own) and all(
                n in (1, m) for n, m in zip(lengths, own, strict=True)
            ):
                return self.broadcast(test, index)
            return _all(self.along(test, range(1, len(lengths)), index[:1]))
        if self.values.size(test) > 1 and self.apart(test)[1] is TRUE:
            return TRUE
        return _all(self.along(test, None, ()))

    def positions(self, var: Variable) -> Array:
        """Where each element of `var` lies among the parameters and inner coefficients."""
        lengths = self.values.shape(var)
        try:
            other, formula = self.apart(var)
            if formula.op == "unknown" and not other.inner:
                found = other.sources[formula.detail]
                if isinstance(found, np.ndarray) and len(np.unique(found)) == len(found):
                    return found.reshape(lengths)
        except UnsupportedError:
            pass
        return self.append(Inner(var)) + np.arange(self.values.size(var)).reshape(lengths)


def _all(tests: list[Expr]) -> Expr:
    return reduce(lambda a, b: call("and", a, b), tests, TRUE)
