"""The mean and the random draws of a variable, for rows that the model was not declared with."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.moments.means import mean
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import CircularTransform, _default_transform
from pymc.exceptions import UndefinedMomentException
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter, out2in
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from pointfit.errors import ModelError
from pointfit.model.axes.axis_map import axis_map
from pointfit.model.axes.axis_rules import ndim
from pointfit.model.building import building
from pointfit.model.evaluation.operations import inlined, passes_through
from pointfit.model.inputs.frames import first_rows
from pointfit.model.inputs.labels import Axes
from pointfit.model.rewrites import remade
from pointfit.model.simulation.checks import contradicts_mean, draws_to_check, parameter_checks
from pointfit.model.simulation.new_rows import NewRows, with_row_wise_factors
from pointfit.model.simulation.new_table import ChangedTable, NewTable
from pointfit.numerics.types import Array


class Forecast:
    """An observed variable or Deterministic on a new `table`, as graphs over its binding.

    The variables in `new_groups` are not taken from the fit.
    """

    def __init__(self, table: NewTable, name: str, new_groups: frozenset[str]) -> None:
        self.graph, self.binding = table.binding.graph, table.binding
        self.name, self.new_groups, self._table = name, new_groups, table
        self._own = self.graph.observed.get(name)
        if self._own is not None and self._own.present and not isinstance(table, ChangedTable):
            raise ModelError(
                f"`{name}` had missing values. Predict a Deterministic of its mean instead."
            )
        declared = self.graph.variables[name] if self._own is None else self._own.rv
        self._source = self._in_values(declared)
        while self._own is not None and passes_through(self._source.owner):
            self._source = self._source.owner.inputs[0]  # left on top by a `pymc.dims` model
        self.is_multivariate = self._own is not None and self._source.owner.op.ndim_supp > 0
        self.distribution = None if self._own is None else self._source.owner.op
        self.shape, self.new_axes, self.reads_data = self._checked_shape()
        self.size = math.prod(self.shape)
        if self._own is not None and table.given:
            self._require_valid_parameters()

    def _in_values(self, graph: Variable) -> Variable:
        """As a function of the values of all the other variables."""
        others = [own for name, own in self.graph.random.items() if name != self.name]
        return self.graph.in_values([graph], {own.rv: own.value for own in others})[0]

    def _traced(self, graph: Variable, leading: int = 0) -> tuple[Variable, NewRows]:
        """`graph` has the variable's axes, after some `leading` ones."""
        graph = with_row_wise_factors(graph)
        axes = axis_map(self.graph).extended([graph])
        like = self.graph.variables[self.name] if self._own is None else self._own.value
        axes.match(like, graph, range(ndim(like)), leading)
        return graph, NewRows(axes, self._table.seeds, self._table.copies)

    def _for_new_rows(
        self, graph: Variable, leading: int = 0, redrawn: frozenset[str] = frozenset()
    ) -> Variable:
        # PyMC resizes a CustomDist from the parameters that it was declared with, which brings
        # the priors back. So values go in once more, after all that PyMC does with the graph.
        if self._own is not None:
            graph = self._in_values(graph)
        graph, rows = self._traced(self.graph.centred(graph, self.new_groups - redrawn), leading)
        return rows.rewritten(graph)

    def _checked_shape(self) -> tuple[tuple[int, ...], list[int], bool]:
        """The shape, which axes of it are new, and whether any of the given data bear on it."""
        table = self._table
        source, rows = self._traced(self.graph.centred(self._source, self.new_groups))
        parts = [source] if self._own is None else list(parameters_of(source))
        # A parameter with no rows, such as `x.std()`, is read whole by each row.
        rewritten = {p: rows.rewritten(p) for p in parts if rows.new_axes(p) or self._own is None}
        table.require_whole_rows(self.name, rows)
        table.require_values(parts)
        table.require_known_groups(list(rewritten.values()))
        if not (rows.is_exact or (self._own and self._own.present)):  # which has the fitted rows
            table.require_own_rows(self.name, rows, rewritten)
        new_axes = rows.new_axes(source)
        reads_data = bool(new_axes or table.given.intersection(ancestors(parts)))
        values = table.binding.evaluator(table.point)
        if self._own is None:
            return values.shape(rewritten[source]), list(new_axes), reads_data
        shape = list(table.fitted.inputs[self._own.value].shape)
        arrays = {**rewritten, **{seed: seed for seed, _ in table.seeds}}
        for axis in new_axes:
            own = rows.axes.of((source, axis))
            lengths = (
                values.shape(new)[at]
                for old, new in arrays.items()
                for at, other in rows.axes.classes(old).items()
                if other == own
            )
            shape[axis] = next(lengths, None) or values.shape(rows.rewritten(self._own.data))[axis]
        return tuple(shape), list(new_axes), reads_data

    @property
    def parameters(self) -> list[Variable]:
        """Those of the distribution, for the new rows."""
        source, rows = self._traced(self.graph.centred(self._source, self.new_groups))
        return [rows.rewritten(p) if rows.new_axes(p) else p for p in parameters_of(source)]

    def _require_valid_parameters(self) -> None:
        """The formula for a mean has none of the checks that the density has."""
        table, value = self._table, pt.tensor(dtype=self._source.type.dtype, shape=self.shape)
        with building():
            density = pm.logp(self._in_values(self._resized()), value, warn_rvs=False)
        point = {**table.point, value: np.zeros(self.shape, value.dtype)}
        values, by_row = self.binding.evaluator(point, [value]), {var for var, _ in table.seeds}
        for message, check in parameter_checks(self._in_values(density)):
            sources = table.given.intersection(ancestors([check]))
            if not sources or values.varies(check):
                continue
            check = with_row_wise_factors(self.graph.centred(check, self.new_groups))
            rows = NewRows(axis_map(self.graph).extended([check]), table.seeds, table.copies)
            if not (new_axes := rows.new_axes(check)) and sources & by_row:
                continue  # of a statistic, which keeps its fitted value
            if not np.all(holds := values.value(rows.rewritten(check))):
                axis = min(new_axes, default=None)
                where = (
                    "" if axis is None else f" in {first_rows(np.moveaxis(holds, axis, 0) == 0)}"
                )
                raise ModelError(
                    f"`data` gives `{self.name}` invalid parameters{where}: its distribution "
                    f"needs {message}."
                )

    @cached_property
    def _transform(self) -> object:
        if self._own is None:
            return None
        with building():
            return _default_transform(self._source.owner.op, self._source)

    @property
    def period(self) -> float:
        """One turn, if PyMC takes the distribution's support for a circle; else 0."""
        return 2 * np.pi if isinstance(self._transform, CircularTransform) else 0.0

    @property
    def is_unbounded(self) -> bool:
        """Whether PyMC takes the distribution's support for the whole line."""
        return self._own is not None and not self._own.is_discrete and self._transform is None

    def labels(self, shape: tuple[int, ...]) -> list[str]:
        """New rows go by their positions; all else keeps the model's coordinates."""
        declared = enumerate(self.graph.dims.get(self.name, ()))
        dims = tuple(None if axis in self.new_axes else dim for axis, dim in declared)
        dims += (f"{self.name}_dim",) * (len(shape) - len(dims))  # Bambi's name for the classes
        return Axes.of(self.name, shape, dims, self.binding.coords).labels

    def _resized(self, *leading: int) -> Variable:
        batch = self.shape[: len(self.shape) - self._source.owner.op.ndim_supp]
        with building():
            return change_dist_size(self._source, (*leading, *batch))

    @cached_property
    def mean(self) -> Variable | None:
        """A graph of the mean, or of each class's probability; None if there is no formula.

        Some of PyMC's formulas give a central value that is not the mean, so draws check them.
        """
        if self._own is None:
            return self._for_new_rows(self._source)
        rv = self._resized()
        with building():
            try:
                found = mean(rv)
            except NotImplementedError:
                return None
            except UndefinedMomentException:
                if not self._own.is_discrete:
                    raise ModelError(
                        f'`{self.name}` has no mean. Use kind="observation", or pf.derive.'
                    ) from None
                chances = rv.owner.inputs[-1]  # of classes, which are its one parameter
                found = pt.broadcast_to(chances, (*self.shape, chances.shape[-1]))
                return self._for_new_rows(found)
        found = self._for_new_rows(found)
        return None if self._is_contradicted(found) else found

    def _is_contradicted(self, formula: Variable) -> bool:
        point, rng = self._table.point, np.random.default_rng(0)
        each = math.prod(self.shape[len(self.shape) - self._source.owner.op.ndim_supp :])
        try:
            sampler = self.sampler(draws_to_check(self.size // each, each), centred=True)
            draws = self.draw(sampler, point, rng)
        except (ModelError, ValueError, NotImplementedError):  # no sampler, or none this far out
            return False
        means = np.broadcast_to(self.binding.evaluator(point).value(formula), self.shape)
        return contradicts_mean(
            draws.reshape(len(draws), -1, each), means.reshape(-1, each), bool(self.period)
        )

    def density(self, values: Array) -> Variable:
        """A graph of the log density of each of several values for each row."""
        with building():
            # With the values in first, PyMC does not take a prior for part of the distribution.
            rv = self._in_values(self._resized(len(values)))
            return self._for_new_rows(pm.logp(rv, values, warn_rvs=False), leading=1)

    def sampler(self, count: int, centred: bool = False) -> Variable:
        """A graph of `count` draws; new groups have their effects drawn too, unless `centred`."""
        redrawn = frozenset() if centred else self.new_groups
        draws = self._for_new_rows(self._resized(count), 1, redrawn)
        return without_histories(self._with_effects_drawn(draws, redrawn))

    def _with_effects_drawn(self, graph: Variable, names: frozenset[str]) -> Variable:
        for name in reversed([name for name in self.graph.unknowns if name in names]):
            own = self.graph.unknowns[name]
            placeholder, forward = self.graph.unconstrain(name)
            others = {o.rv: o.value for o in self.graph.random.values() if o is not own}
            (draw,) = self.graph.in_values([own.rv], others)
            (value,) = remade([forward], roots={placeholder: draw})
            (graph,) = remade([graph], roots={own.value: value})
        return graph

    def draw(
        self, sampler: Variable, point: Mapping[Variable, Array], rng: np.random.Generator
    ) -> Array:
        try:
            return np.reshape(
                self.binding.evaluator(point, rng=rng).value(sampler), (-1, self.size)
            )
        except NotImplementedError as error:
            raise ModelError(f"New values of `{self.name}` cannot be simulated: {error}") from error


def parameters_of(rv: Variable) -> Iterator[Variable]:
    """The inputs of a distribution, and of those that it is made of, without sizes."""
    op = rv.owner.op
    size = op.size_param(rv.owner) if getattr(op, "extended_signature", True) else None
    for source in rv.owner.inputs:
        if source.owner and isinstance(source.owner.op, RandomVariable | SymbolicRandomVariable):
            yield from parameters_of(source) if hasattr(source.type, "ndim") else ()
        elif source is not size and hasattr(source.type, "ndim"):
            yield source


def has_loop(graphs: Sequence[Variable]) -> bool:
    ops = [var.owner.op for var in ancestors(graphs) if var.owner]
    inner = (op.inner_outputs for op in ops if isinstance(op, OpFromGraph))
    return any(isinstance(op, Scan) for op in ops) or any(map(has_loop, inner))


@node_rewriter([OpFromGraph])
def _inline(graph: FunctionGraph, node: Apply) -> Sequence[Variable]:
    return inlined(node)


def flattened(var: Variable) -> Variable:
    """A copy with every inner graph written out, except the body of a loop."""
    with building():
        return rewrite_graph(var, include=(), custom_rewrite=out2in(_inline), clone=True)


def without_histories(draws: Variable) -> Variable:
    """The same draws from loops that keep only the steps that are used.

    As PyMC builds it, a rejection sampler sets aside room for 10,000 tries at each value.
    """
    if not has_loop([draws]):
        return draws
    with building():
        return rewrite_graph(
            flattened(draws), include=("ShapeOpt", "canonicalize", "scan_save_mem")
        )
