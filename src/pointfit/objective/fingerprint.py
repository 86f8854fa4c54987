"""What two fits must have in common for their likelihoods to be compared, in a few numbers."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.subtensor import AdvancedSubtensor
from scipy import sparse

import pointfit.tolerances as tol
from pointfit.model.axes.axis_map import AxisMap, axis_map
from pointfit.model.axes.dependence import data_columns
from pointfit.model.axes.linear_predictors import linear_predictors
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.evaluation.operations import is_product
from pointfit.model.facts.violations import scalar_name
from pointfit.model.inputs.binding import hashed
from pointfit.model.inputs.new_data import is_uniform
from pointfit.numerics.types import Array, dense, scale_rows
from pointfit.objective.problem import Problem

_MOST_COVARIATES = 16  # of each term; one in common is enough to tell how the rows were ordered


class Response(NamedTuple):
    values: float  # a hash of them that ignores their order
    order: int  # a checksum that does not
    is_discrete: bool


class Covariate(NamedTuple):
    values: float
    with_response: float  # a hash of which response each value stands beside


@dataclass(frozen=True)
class Fingerprint:
    """`design` is the log-determinant of X'X for the fixed effects of a REML fit, and the length
    of a hash of the response projected on X. Both are the same for any basis of equal volume.
    """

    responses: tuple[Response, ...]
    covariates: tuple[Covariate, ...]
    order: int
    has_potentials: bool
    design: tuple[float, ...]

    @classmethod
    def from_record(cls, record: Mapping[str, Sequence]) -> Self:
        """From JSON, which has only lists."""
        responses = tuple(Response(*own) for own in record["responses"])
        covariates = tuple(Covariate(*own) for own in record["covariates"])
        rest = record["order"], record["has_potentials"], tuple(record["design"])
        return cls(responses, covariates, *rest)  # type: ignore[arg-type]

    def shares_responses(self, other: Self) -> bool:
        """For Potentials, which do not say what they model: one's candidates for that must all be
        in the other, and some must be candidates in both.
        """
        if not (self.responses and other.responses):
            return not (self.responses or other.responses)
        common = [(a, b) for a in self.responses for b in other.responses if _close(a[0], b[0])]
        in_order = all(
            not a.is_discrete or any(c is a and a.order == b.order for c, b in common)
            for a, _ in common
        )
        return bool(common) and in_order and (self._lies_in(other) or other._lies_in(self))

    def _lies_in(self, other: Self) -> bool:
        known = [own[0] for own in (*other.responses, *other.covariates)]
        return all(any(_close(own.values, each) for each in known) for own in self.responses)

    def has_same_rows(self, other: Self, same_names: bool) -> bool:
        """For responses that hold the same values: whether another order is only a shuffle."""
        if self.order == other.order:
            return True
        shared = [(a, b) for a in self.covariates for b in other.covariates if _close(a[0], b[0])]
        if shared:
            return any(_close(a.with_response, b.with_response) for a, b in shared)
        if not all(own.is_discrete for own in self.responses):
            return True  # no two samples of real numbers are the same by chance
        # Without covariates, a likelihood is the same in any order.
        return same_names and not (self.covariates and other.covariates)

    def has_same_design(self, other: Self) -> bool:
        pairs = zip(self.design, other.design, strict=False)
        return all(abs(a - b) < tol.SAME_DESIGN for a, b in pairs)


def _close(a: float, b: float) -> bool:
    return abs(a - b) <= tol.SAME_CHECKSUM * abs(a)


def fingerprint(problem: Problem) -> Fingerprint | None:
    """None for rows that are on Dask."""
    if problem.is_partitioned:
        return None
    binding, axes = problem.binding, axis_map(problem.graph)
    values = problem.traced()
    responses, covariates, order = [], [], 0
    for name in problem.assembly.first_unit:
        weights, rows = _row_weights(problem, name, values)
        if name in binding.responses:
            own = [binding.responses[name]]
        else:
            own = list(_modelled(axes, name, values))
        own = [array for array in own if array.size and array.size % len(rows) == 0]
        pairing = np.zeros(len(weights))
        for array in own:
            hashes = hashed(array).reshape(len(rows), -1).sum(1)
            pairing += np.bincount(rows, hashes, len(weights))
            in_order = np.ravel(array).astype(float) + 0.0
            order, total = zlib.crc32(in_order, order), float(hashes @ weights[rows])
            responses.append(Response(total, zlib.crc32(in_order), not (in_order % 1).any()))
        weights = weights * (np.bincount(rows, minlength=len(weights)) > 0)
        columns = data_columns(binding, axes.rows_of(name))
        varying = (c for c in columns if len(c) == len(weights) and not is_uniform(c, 0))
        modelled = [hashed(c) @ weights[rows] for a in own for c in a.reshape(len(rows), -1).T]
        for hashes in map(hashed, islice(varying, _MOST_COVARIATES)):
            if not any(_close(hashes @ weights, total) for total in modelled):
                covariates.append(
                    Covariate(float(hashes @ weights), float(hashes * pairing @ weights))
                )
    has_potentials = bool(problem.assembly.first_unit.keys() - binding.responses.keys())
    design = _design(problem, values) if problem.reml_names else ()
    return Fingerprint(tuple(responses), tuple(covariates), order, has_potentials, design)


def _row_weights(problem: Problem, name: str, values: Evaluator) -> tuple[Array, Array]:
    """The weight of each row of a term, and the rows that hold its observations in turn."""
    assembly, own = problem.assembly, problem.graph.observed.get(name)
    length, first = assembly.layout.lengths[name], assembly.first_unit[name]
    weights = assembly.joint.weights
    weights = np.ones(length) if weights is None else weights[first : first + length]
    if own is not None and own.present and name not in assembly.indivisible:
        mask = values.value(own.present[0])
        if mask.dtype == bool and len(mask) == length:
            return weights, np.nonzero(mask)[0]
    return weights, np.arange(length)


def _modelled(axes: AxisMap, name: str, values: Evaluator) -> Iterator[Array]:
    """The data of a Potential that may be its response: all but those that only multiply a
    coefficient, unless that leaves none.
    """
    readers: dict[Variable, list[Variable]] = {}
    graph = axes.in_order(axes.graph.densities[name])
    for var in graph:
        for source in flow.values if (flow := axes.flows[var]) else ():
            readers.setdefault(source, []).append(var)
    rows = axes.sources({axes.of(axis) for axis in axes.row_axes(name)}) - axes.anchored

    def is_by_row(var: Variable) -> bool:
        return not rows.isdisjoint(axes.classes(var).values())

    def only_multiplies(var: Variable) -> bool:
        if not values.varies(var):
            return all(map(only_multiplies, readers.get(var, [])))
        node = var.owner
        factors = [own for own in node.inputs if values.varies(own)]
        is_scaling = scalar_name(var) == "Mul" or is_product(node.op)
        is_index = isinstance(node.op, AdvancedSubtensor)
        return (is_scaling or is_index) and not any(map(is_by_row, factors))

    data = {
        var: array
        for var in graph
        if var.owner is None and not values.varies(var) and is_by_row(var)
        if isinstance(array := values.value(var), np.ndarray)
        if not (isinstance(var, Constant) and is_uniform(array, 0))
    }
    return (data[var] for var in [var for var in data if not only_multiplies(var)] or data)


def _design(problem: Problem, values: Evaluator) -> tuple[float, ...]:
    own, x = problem.parameters.coordinates(problem.reml_names), problem.parameters.start
    effects = set(problem.integrated_names) - set(problem.reml_names)
    products, projection = np.zeros((len(own), len(own))), np.zeros(len(own))
    is_beside_responses = True
    for name in problem.assembly.first_unit:
        y, (weights, rows) = (
            problem.binding.responses.get(name),
            _row_weights(problem, name, values),
        )
        for var in linear_predictors(problem.graph, name, problem.reml_names, effects, values):
            slopes = sparse.csr_array(problem.term(var).jacobian(x))[:, own]
            places = np.arange(values.size(var)).reshape(values.shape(var))
            if y is None or not _broadcasts(places.shape, y.shape):
                products, is_beside_responses = products + dense(slopes.T @ slopes), False
                continue
            slopes = slopes[np.broadcast_to(places, y.shape).ravel()]
            weighted = scale_rows(slopes, np.repeat(weights[rows], y.size // len(rows)))
            products += dense(weighted.T @ slopes)
            projection += weighted.T @ (hashed(y) / 2**19 - 1)
    scale = np.sqrt(products.diagonal()) + 1e-300
    products, projection = products / scale / scale[:, None], projection / scale
    volume = float(np.linalg.slogdet(products)[1] + 2 * np.log(scale).sum())
    length = float(projection @ np.linalg.lstsq(products, projection)[0])
    return (volume, length) if is_beside_responses else (volume,)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(own in (1, wanted) for own, wanted in pairs)
