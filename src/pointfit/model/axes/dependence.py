"""Whether the rows of a likelihood are independent units, and which terms have the same ones."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Constant, Variable
from scipy import sparse

from pointfit.model.axes.axis_map import AxisClass, AxisMap, axis_map
from pointfit.model.axes.axis_rules import Axis, ndim
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.operations import runner
from pointfit.model.inputs.binding import Binding
from pointfit.model.inputs.new_data import is_uniform
from pointfit.model.recursions.bodies import is_recursion, steps_of
from pointfit.numerics.types import Array


def same_rows(binding: Binding, a: str, b: str) -> bool | None:
    """Whether two terms of equal length are columns of one table; None if the model is silent."""
    axes = axis_map(binding.graph)
    dims = [next(iter(axes.declared_dims(name)), None) for name in (a, b)]
    if all(dims):
        return dims[0] == dims[1]
    ours, theirs = axes.rows_of(a), axes.rows_of(b)
    if ours is None or theirs is None:
        return None
    if ours == theirs:
        return True
    if axes.dims(ours) and axes.dims(theirs):
        return False
    # An array that is written into the model twice is two constants, but one input.
    known: dict[bytes, list[Array]] = {}
    for column in data_columns(binding, ours):
        known.setdefault(_key(column), []).append(column)
    for column in data_columns(binding, theirs):
        others = known.get(_key(column), ())
        if any(np.array_equal(column, other) for other in others) and not is_uniform(column, 0):
            return True
    return None


def _key(column: Array) -> bytes:
    return column[:: 1 + len(column) // 16].astype(float).tobytes()


def data_columns(binding: Binding, rows: AxisClass | None) -> Iterator[Array]:
    """Each column of each dense data array that lies along these rows."""
    axes, values = axis_map(binding.graph), binding.evaluator()
    for var in axes.flows:
        if isinstance(var, Constant) or var in binding.inputs:
            for axis in (axis for axis, own in axes.classes(var).items() if own == rows):
                if isinstance(array := values.value(var), np.ndarray) and array.size:
                    yield from np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def reads_other_rows(binding: Binding, name: str, values: Evaluator) -> bool:
    """Whether a row's density combines what the parameters make of other rows.

    A Cox model's risk set does. A statistic of the data alone, such as `x.mean()`, does not; nor
    does a recursion, in which each row is a density given the earlier ones.
    """
    axes = axis_map(binding.graph)
    is_potential = name in binding.graph.potential_sources
    return any(_reads_others(axes, rows, values, is_potential) for rows in axes.row_axes(name))


def _reads_others(axes: AxisMap, rows: Axis, values: Evaluator, is_potential: bool) -> bool:
    graph, own, count = axes.in_order(rows[0]), axes.of(rows), values.shape(rows[0])[rows[1]]
    cut_from, picked_from = axes.sources({own}), axes.sources({own}, gathers=True)
    # Any axis that enters a loop might be its rows, but not one that is shorter than its steps.
    steps = (steps_of(var.owner, values) for var in graph if is_recursion(var))
    shortest = min(count, min(steps, default=0))
    for var in graph:
        flow = axes.flows[var]
        for source, axis in _combined(axes, var, values):
            if shortest and values.shape(source)[axis] < shortest:
                continue
            other = axes.of((source, axis))
            # A table that is shorter than the rows, or that parameters lie along, is of groups.
            may_be_rows = other not in axes.anchored and values.shape(source)[axis] >= count
            if other in cut_from or (may_be_rows and other in picked_from):
                if (flow and flow.is_known) or _moves_other_rows(var, source, axis, values):
                    return True
            elif may_be_rows and is_potential and _has_shared_sets(axes, graph, own, other, values):
                return True
    return False


def _combined(axes: AxisMap, var: Variable, values: Evaluator) -> list[Axis]:
    """The axes along which an Op may combine functions of the parameters into a real number."""
    flow = axes.flows[var]
    if flow is None or is_recursion(var):
        return []
    if "float" not in getattr(var.type, "dtype", ""):
        return []
    every = [(source, axis) for source in flow.inputs for axis in axes.classes(source)]
    return [axis for axis in (flow.mixed if flow.is_known else every) if values.varies(axis[0])]


def _moves_other_rows(var: Variable, source: Variable, axis: int, values: Evaluator) -> bool:
    """For a black box: whether a change in one row of an input shows in another row."""
    before = np.asarray(values.value(var))
    moved = np.array(values.value(source), float)
    if before.shape[:1] != (length := moved.shape[axis],):
        return True
    row = np.moveaxis(moved, axis, 0)[length // 2 : length // 2 + 1]
    row += 1e-3 * (np.abs(row) + 1e-3)
    inputs = [moved if each is source else values.value(each) for each in var.owner.inputs]
    after = runner(var.owner)(*inputs)[var.index]
    same = np.isclose(before, after, 1e-12, 0, equal_nan=True)
    return not np.delete(same, length // 2, 0).all()


def _has_shared_sets(
    axes: AxisMap, graph: list[Variable], rows: AxisClass, items: AxisClass, values: Evaluator
) -> bool:
    """Whether a data matrix of rows by items lets two rows read the same item's prediction.

    That is how risk sets look when the events were picked out before the graph was built.
    """
    classes = {var: list(axes.classes(var).values()) for var in graph}
    with_items = [var for var in graph if items in classes[var]]
    if not any(values.varies(var) and rows not in classes[var] for var in with_items):
        return False
    for var in with_items:
        if ndim(var) == 2 and rows in classes[var] and not values.varies(var):
            matrix = values.value(var)
            members = (
                matrix != 0 if sparse.issparse(matrix) else np.isfinite(matrix) & (matrix != 0)
            )
            if members.sum(classes[var].index(rows)).max() > 1:
                return True
    return False
