"""Finds the arrays that a recursion reads and that were computed from a response beforehand.

NumPy's `y[:-1] ** 2` and `y` reach the graph as two arrays that are linked only by value. Such an
array cannot follow a new response, as a covariate need not.
"""

from collections.abc import Iterable, Iterator
from itertools import islice, product

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan

import pointfit.tolerances as tol
from pointfit.model.evaluation.evaluator import value_inputs
from pointfit.model.inputs.lags import LONGEST_LAG, precise_values
from pointfit.numerics.types import Array

_COMPARED = 300  # steps
_SPARE_SHIFT = 2  # steps, beyond those that a difference in length explains
_MOST_PAIRS = 200  # of series that are compared, for each pair of axes


def arrays_in_scans(roots: Iterable[Variable]) -> list[Variable]:
    """The data arrays behind the scans in these graphs, and those that their steps capture."""

    def inputs(var: Variable) -> list[Variable]:
        return [*value_inputs(var), *(var.owner.op.inner_outputs if is_scan(var) else ())]

    def is_scan(var: Variable) -> bool:
        return var.owner is not None and isinstance(var.owner.op, Scan)

    behind = walk(list(filter(is_scan, walk(roots, value_inputs))), inputs)
    return [
        var
        for var in behind
        if isinstance(var, Constant | SharedVariable) and getattr(var.type, "ndim", 0) > 0
    ]


def is_computed_from(array: Array, response: Array) -> bool:
    """Whether the array holds the response, its changes, its totals, or a simple function of it."""
    if not isinstance(array, np.ndarray) or min(array.size, response.size) <= tol.FEWEST_IN_A_COPY:
        return False
    array, response = np.asarray(array, float), np.asarray(response, float)
    if _shares_values(array, response):
        return True
    with np.errstate(all="ignore"):
        return any(
            _is_function(*pair)
            for x, y in _aligned(array, response)
            for pair in ((x, y), (np.diff(x), y[1:]), (x[1:], np.diff(y)))
        )


def _shares_values(array: Array, response: Array) -> bool:
    """Measurements with many digits are recognised in any order, as in a padded panel."""
    values = np.unique(response.ravel()[:_COMPARED])
    return int(np.isin(precise_values(values), array).sum()) > max(
        len(values) / 2, tol.FEWEST_IN_A_COPY
    )


def _series(array: Array) -> list[Array]:
    """Each way to read the array as rows that run in time."""
    along = [np.moveaxis(array, k, -1).reshape(-1, n) for k, n in enumerate(array.shape)]
    return along + [array.ravel(order)[None] for order in ("C", "F") if array.ndim > 1]


def _aligned(array: Array, response: Array) -> Iterator[tuple[Array, Array]]:
    for xs, ys in product(_series(array), _series(response)):
        extra = xs.shape[1] - ys.shape[1]
        if abs(extra) > min(LONGEST_LAG, xs.shape[1], ys.shape[1]):
            continue
        near = range(-_SPARE_SHIFT, _SPARE_SHIFT + 1)
        shifts = {end + k for end in (0, extra) for k in near}
        # From the end, since a lag starts with padding.
        for (y, x), shift in product(islice(product(ys, xs), _MOST_PAIRS), shifts):
            end = min(len(y), len(x) - shift)
            first = max(0, -shift, end - _COMPARED) + _SPARE_SHIFT
            if end - first > tol.FEWEST_IN_A_COPY:
                yield x[first + shift : end + shift], y[first:end]


def _turns(values: Array) -> int:
    signs = np.sign(np.diff(values))
    return int(np.count_nonzero(np.diff(signs[signs != 0])))


def _is_function(x: Array, y: Array) -> bool:
    """Whether x is y rescaled, or a function of y that turns at most once, such as a square."""
    known = np.isfinite(x) & np.isfinite(y)
    x, y = x[known], y[known]
    order = np.argsort(y)
    moves, is_new = np.diff(x[order]) != 0, np.diff(y[order]) != 0
    if (moves & ~is_new).any() or _turns(x[order]) > 1:
        return False
    # A treatment with a few levels and a large effect also sorts the response.
    if _turns(x) >= tol.FEWEST_TURNS and 3 * moves.sum() >= is_new.sum():
        return True
    changes = int(np.count_nonzero(np.diff(x)))
    return changes >= tol.FEWEST_IN_A_COPY and 1 - abs(np.corrcoef(x, y)[0, 1]) < tol.RESCALED_COPY
