"""Rules for the small linear systems of a filter, written out by Gaussian elimination."""

import math
from collections.abc import Callable
from functools import reduce
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Variable
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.linear_control import SolveBilinearDiscreteLyapunov
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.summary import Det

from pointfit.algebra.build import call, div, mul, neg, sub, total, where
from pointfit.algebra.expression import ONE, ZERO, Expr, constant
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.elements import ElementReader, Rule
from pointfit.model.lowering.rows import Each, Index
from pointfit.model.ops import op_of

type Table = list[list[Expr]]

_LARGEST_SYSTEM = 9  # equations; the code grows as their cube
_LARGEST_LYAPUNOV = 2  # states; a larger one is faster by LAPACK, in `terms/linear_system.py`
_solved: WeakKeyDictionary[ElementReader, dict[tuple[Variable, Index], Table]] = WeakKeyDictionary()


def _eliminate(matrix: Table, right: Table, is_definite: bool = False) -> tuple[Table, Expr]:
    """The solution and the determinant. Rows are pivoted unless the matrix must be definite."""
    size, sign = len(matrix), ONE
    rows = [[*own, *other] for own, other in zip(matrix, right, strict=True)]
    for k in range(size):
        if is_definite:
            rows[k][k] = where(call("lt", ZERO, rows[k][k]), rows[k][k], constant(math.nan))
        for i in () if is_definite else range(k + 1, size):
            if rows[i][k] is not ZERO:
                swaps = call("lt", call("abs", rows[k][k]), call("abs", rows[i][k]))
                for j in range(k, len(rows[k])):
                    upper, lower = rows[k][j], rows[i][j]
                    rows[k][j], rows[i][j] = where(swaps, lower, upper), where(swaps, upper, lower)
                sign = where(swaps, neg(sign), sign)
        for i in range(k + 1, size):
            factor = div(rows[i][k], rows[k][k])
            for j in range(k + 1, len(rows[k])):
                rows[i][j] = sub(rows[i][j], mul(factor, rows[k][j]))
    solution = [row[size:] for row in rows]
    for i in reversed(range(size)):
        for j, value in enumerate(solution[i]):
            known = total(mul(rows[i][k], solution[k][j]) for k in range(i + 1, size))
            solution[i][j] = div(sub(value, known), rows[i][i])
    return solution, reduce(mul, (rows[k][k] for k in range(size)), sign)


def _table(rows: ElementReader, var: Variable, batch: Index, ndim: int = 2) -> Table:
    """A matrix, or a vector as one column."""
    lengths = rows.values.shape(var)[-ndim:]
    if max(lengths) > _LARGEST_SYSTEM:
        raise UnsupportedError("a large linear system")
    columns = [(j,) for j in range(lengths[1])] if ndim == 2 else [()]
    return [[rows.broadcast(var, (*batch, i, *j)) for j in columns] for i in range(lengths[0])]


def _solve(rows: ElementReader, var: Variable, batch: Index) -> Table:
    op = op_of(var)
    matrix = _table(rows, var.owner.inputs[0], batch)
    right, each = _table(rows, var.owner.inputs[1], batch, op.b_ndim), range(len(matrix))
    kind = "factor" if type(op) is CholeskySolve else op.assume_a
    if kind not in ("gen", "sym", "pos", "factor"):
        raise UnsupportedError(f"a system that is assumed to be {kind}")
    if kind != "gen":  # only one triangle is read
        pick = (max, min) if op.lower else (min, max)
        matrix = [[matrix[pick[0](i, j)][pick[1](i, j)] for j in each] for i in each]
    if kind == "factor":
        lower = [[matrix[i][j] if j <= i else ZERO for j in each] for i in each]
        for i in each:
            known = [
                total(mul(lower[i][k], right[k][j]) for k in range(i)) for j in range(len(right[i]))
            ]
            right[i] = [div(sub(a, b), lower[i][i]) for a, b in zip(right[i], known, strict=True)]
        matrix = [[lower[j][i] for j in each] for i in each]
    return _eliminate(matrix, right, kind == "pos")[0]


def _inverse(rows: ElementReader, var: Variable, batch: Index) -> Table:
    matrix = _table(rows, var.owner.inputs[0], batch)
    each = range(len(matrix))
    return _eliminate(matrix, [[ONE if i == j else ZERO for j in each] for i in each])[0]


def _determinant(rows: ElementReader, var: Variable, batch: Index) -> Table:
    matrix = _table(rows, var.owner.inputs[0], batch)
    return [[_eliminate(matrix, [[] for _ in matrix])[1]]]


def _lyapunov(rows: ElementReader, var: Variable, batch: Index) -> Table:
    """X = A X A' + Q, as a linear system in the entries of X."""
    a, q = (_table(rows, own, batch) for own in var.owner.inputs)
    size = len(a)
    if size > _LARGEST_LYAPUNOV:
        raise UnsupportedError("a large Lyapunov equation")
    pairs = [(i, j) for i in range(size) for j in range(size)]
    matrix = [
        [sub(ONE if (i, j) == (k, m) else ZERO, mul(a[i][k], a[j][m])) for k, m in pairs]
        for i, j in pairs
    ]
    entries = _eliminate(matrix, [[q[i][j]] for i, j in pairs])[0]
    return [[entries[i * size + j][0] for j in range(size)] for i in range(size)]


def _rule(whole: Callable[[ElementReader, Variable, Index], Table], ndim: int | None) -> Rule:
    """One entry of a result with `ndim` axes of its own, or as many as its right-hand side."""

    def rule(rows: ElementReader, var: Variable, index: Index) -> Expr:
        op = op_of(var)
        first = len(index) - (op.b_ndim if ndim is None else ndim)
        entry = [0, 0]
        for axis, own in enumerate(index[first:], first):
            if isinstance(own, Each):
                length = rows.values.shape(var)[axis]
                return rows.select(index, axis, length, lambda chosen: rows.at(var, chosen))
            entry[axis - first] = own
        known, batch = _solved.setdefault(rows, {}), index[:first]
        if (var, batch) not in known:
            known[var, batch] = whole(rows, var, batch)
        return known[var, batch][entry[0]][entry[1]]

    return rule


MATRIX_RULES: dict[type, Rule] = {
    Solve: _rule(_solve, None),
    CholeskySolve: _rule(_solve, None),
    MatrixInverse: _rule(_inverse, 2),
    Det: _rule(_determinant, 0),
    SolveBilinearDiscreteLyapunov: _rule(_lyapunov, 2),
}
