"""The likelihood of a model as an object to evaluate, with no fitting."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pointfit.errors import ModelError, listing
from pointfit.model.formula.entry import pymc_model
from pointfit.model.inputs.arguments import by_name
from pointfit.model.inputs.covariates import reject_unusable
from pointfit.model.inputs.labels import as_dataset
from pointfit.model.inputs.packing import pack, unpack
from pointfit.numerics.types import Array, Derivatives, dense
from pointfit.objective.joint import Joint
from pointfit.objective.problem import Problem
from pointfit.objective.request import Request
from pointfit.optimize.progress import quietly
from pointfit.optimize.setup import build_problem
from pointfit.terms.base import refuse_if_too_dense


class Likelihood:
    """A point is a dict or Dataset with every free variable on its natural scale.

    Derivatives are in those natural values, each element taken as free, even in a simplex.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._joint = problem, problem.assembly.joint.likelihood()

    def __reduce__(self) -> tuple[Callable[[bytes], "Likelihood"], tuple[bytes]]:
        problem = self._problem
        problem.require_in_memory("Pickling a likelihood")
        return _unpickled, (pack(problem.binding, problem.parameters, problem.request),)

    def _evaluate(self, joint: Joint, point: Mapping[Any, Any], order: int) -> Derivatives:
        parameters, point = self._problem.parameters, by_name(point)
        self._problem.binding.verify()
        read = parameters.owners(np.concatenate([part.term.depends for part in joint.parts]))
        if missing := [name for name in read if name not in point]:
            raise ModelError(f"The point has no value for {listing(missing)}.")
        if unknown := point.keys() - self._problem.graph.variables.keys():
            raise ModelError(f"The point names {listing(unknown)}, which the model does not have.")
        x = parameters.start.copy()
        for name in read:
            values = parameters.shaped(name, point[name], "point").ravel()
            if np.isnan(values).any():
                raise ModelError(f"The point has NaN for `{name}`.")
            x[parameters.spans[name]] = values
        with quietly():
            if order:
                joint.check_derivatives(x)
            at = joint.evaluate(x, order, np.arange(len(x)))
        if order and not np.isfinite(at.value):
            raise ModelError(
                "The likelihood is zero or undefined at this point, so it has no derivatives."
            )
        return at

    def loglik(self, point: Mapping[Any, Any]) -> float:
        """With all constants and no prior."""
        return float(self._evaluate(self._joint, point, 0).value)

    def score(self, point: Mapping[Any, Any], rows: Any = None) -> xr.Dataset:
        """The gradient, summed over all rows or over `rows`: positions, a slice or a mask."""
        gradient = self._evaluate(
            self._joint if rows is None else self._some(rows), point, 1
        ).gradient
        parameters = self._problem.parameters
        return as_dataset(
            parameters.axes, {n: gradient[span] for n, span in parameters.spans.items()}
        )

    def information(self, point: Mapping[Any, Any]) -> pd.DataFrame:
        """The observed information: minus the Hessian."""
        parameters = self._problem.parameters
        refuse_if_too_dense(parameters.size)
        labels = [label for name in parameters.names for label in parameters.axes[name].labels]
        return pd.DataFrame(-dense(self._evaluate(self._joint, point, 2).hessian), labels, labels)

    def _some(self, rows: Any) -> Joint:
        if whole := self._problem.assembly.indivisible:
            raise ModelError(f"`{whole[0]}` is one joint density, so it has no score by rows.")
        self._problem.require_in_memory("A score by `rows`")
        self._problem.assembly.layout.require_known()
        if not isinstance(rows, slice):
            rows = np.atleast_1d(rows) if np.size(rows) else slice(0)
        try:
            picked: Array = np.arange(self._joint.count)[rows]
        except IndexError as error:
            raise ModelError(f"`rows` must pick among {self._joint.count} rows: {error}") from error
        units, times = np.unique(picked, return_counts=True)
        some = self._joint.of_units(units)
        return some.reweighted(times * (1.0 if some.weights is None else some.weights))


def _unpickled(packed: bytes) -> Likelihood:
    binding, parameters, request = unpack(packed)
    with quietly():
        return Likelihood(Problem(binding, request, parameters))


def likelihood(
    model: pm.Model | None = None,
    *,
    data: object = None,
    weights: Any = None,
    potentials: Mapping[str, str] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Likelihood:
    """The model's `.loglik`, `.score` and `.information` at any point.

    The arguments are those of `fit`; `fixed` gives the values of discrete unknowns.
    """
    request = Request(
        fixed=by_name(fixed), integrate=(), potentials=by_name(potentials), weights=weights
    )
    with quietly():
        problem = build_problem(
            pymc_model(model, data), request, data, transformed=False, for_search=False
        )
    if undeclared := problem.undeclared:
        raise ModelError(
            f"Say whether `{undeclared[0]}` is likelihood or prior, with "
            f'potentials={{"{undeclared[0]}": ...}}.'
        )
    if continuous := [
        name for name in request.fixed if name.partition("[")[0] in problem.parameters.names
    ]:
        raise ModelError(
            f"`fixed` is for discrete unknowns here; give {listing(continuous)} in the point."
        )
    reject_unusable(problem.binding)
    problem.reject_missing_levels()
    return Likelihood(problem)
