"""A Bambi model as a PyMC model of our own, with Bambi's variables, priors and likelihood.

It differs from the one that Bambi builds in two ways. The design is held in containers, so that new
rows can be predicted. And the intercept is on the data's own scale, which Bambi arranges only after
sampling; its prior is shifted to match.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial

import bambi
import formulae.terms
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from bambi.backend import model_components, terms
from bambi.backend.pymc import PyMCModel
from bambi.backend.utils import (
    get_distribution_from_likelihood,
    get_distribution_from_prior,
    noncentered_default_for,
)
from bambi.families.multivariate import Multinomial, MultivariateFamily
from bambi.families.univariate import Categorical
from bambi.utils import get_aliased_name
from pytensor.tensor import TensorVariable

from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.formula.design import ROWS, Design, GroupTerm, Source
from pointfit.model.formula.statistics import NewColumns
from pointfit.numerics.types import Array


def build(spec: bambi.Model) -> tuple[pm.Model, Design]:
    backend, response = PyMCModel(), spec.response_term
    parent = spec.conditional_parameters[spec.family.likelihood.parent]
    # The frame of a design has lost the rows that `dropna` dropped.
    own = parent.design.common or parent.design.group or parent.design.response
    in_order = [column for column in spec.data if column in own.data]  # formulae's order varies
    is_fitted = spec.data[in_order].notna().all(axis=1).to_numpy()
    design = Design(own.data[in_order].reset_index(drop=True), is_fitted)
    # The frame's own labels, so that a column of it matches as `weights` or `cluster`.
    is_usable = (labels := own.data.index).is_unique and labels.nlevels == 1
    coords = {**response.coords, ROWS: labels if is_usable else np.arange(len(labels))}
    with pm.Model(coords=coords, model=None) as backend.model:
        for name, component in spec.conditional_parameters.items():
            backend.components[name] = _Predictor(component, spec, design)
        for name, component in spec.marginal_parameters.items():
            backend.components[name] = model_components.ConstantComponent(component)
            backend.components[name].build(backend, spec)
        _Response(response, spec.family, design).build(backend, spec)
        backend.build_potentials(spec)
    # As Bambi's own, these predictions are a probability or a rate, before trials or censoring.
    is_plain = response.data.squeeze().ndim == 1 or isinstance(spec.family, MultivariateFamily)
    design.mean = get_aliased_name(response if is_plain else parent)
    return backend.model, design


def _container(design: Design, name: str, source: Source, values: Array) -> TensorVariable:
    design.sources[name] = source
    return pm.Data(name, values, dims=(ROWS, *[None] * (values.ndim - 1)))


def _columns(design: Design, own: Iterable[formulae.terms.Term]) -> frozenset[str]:
    """Those that the terms read. It notes the levels of any that they take as categories."""
    columns: set[str] = set()
    for part in (part for term in own for part in getattr(term, "components", ())):
        read = part.var_names & set(design.frame)
        columns |= read
        if part.kind == "categoric" and len(read) == 1:
            present = design.frame[name := min(read)].drop_duplicates().sort_values().tolist()
            is_own = set(part.levels) == set(present)
            if is_own or not pd.api.types.is_float_dtype(design.frame[name]):
                design.levels[name] = list(part.levels) if is_own else present
    return frozenset(columns)


def _matrix(own: list[NewColumns], frame: pd.DataFrame) -> Array:
    return np.hstack([columns(frame) for columns in own])


def _index(factor: formulae.terms.Term, frame: pd.DataFrame) -> Array:
    """The position of each row's group, or -1. Bambi would form a column for each group."""
    codes = []
    for part in factor.components:
        values = part.call.eval(frame, part.env) if hasattr(part, "call") else frame[part.name]
        values = values if hasattr(values, "dtype") else values.data
        codes.append(_positions(pd.Index(part.levels), pd.Index(np.asarray(values))))
    shape = [len(part.levels) for part in factor.components]
    return np.where(np.min(codes, axis=0) < 0, -1, np.ravel_multi_index(codes, shape, "clip"))


def _positions(levels: pd.Index, values: pd.Index) -> Array:
    """A label may be a number in one frame and text in another, as 308 and "308" are."""
    found = levels.get_indexer(values)
    if (found >= 0).all() or levels.inferred_type == values.inferred_type:
        return found
    known, asked = (pd.Index(pd.to_numeric(own, errors="coerce")) for own in (levels, values))
    places = np.flatnonzero(known.notna() & ~known.duplicated(keep=False))
    return np.where(found < 0, np.append(places, -1)[known[places].get_indexer(asked)], found)


def _basis(term: bambi.terms.HSGPTerm, columns: NewColumns, frame: pd.DataFrame) -> Array:
    """A Gaussian process's basis functions; with `by`, those of each level in turn."""
    values, scale = columns(frame), term.maximum_distance
    scale = scale if term.scale_predictors else 1
    if term.by_levels is None:
        processes, level = [term.hsgp], np.zeros(len(values), int)
    else:
        processes, level = [term.hsgp[own] for own in term.by_levels], values[:, -1].astype(int)
        values = values[:, :-1]
    centred = (values - np.reshape(term.mean, (len(processes), -1))[level]) / scale
    bases = (Evaluator({}, {}).value(own.prior_linearized(centred)[0]) for own in processes)
    return np.hstack([basis * (level == i)[:, None] for i, basis in enumerate(bases)])


class _Predictor(model_components.DistributionalComponent):
    """The linear predictor of one parameter of the likelihood, built into the current model."""

    def __init__(
        self,
        component: bambi.model_components.DistributionalComponent,
        spec: bambi.Model,
        design: Design,
    ) -> None:
        super().__init__(component)
        self.spec, self.design, self.model = spec, design, pm.Model.get_context()
        self.is_multivariate = isinstance(spec.family, MultivariateFamily | Categorical)
        pieces = [
            *self._common(),
            *map(self._offset, component.offset_terms.values()),
            *map(self._smooth, component.hsgp_terms.values()),
            *map(self._group, component.group_specific_terms.values()),
        ]
        self.output = sum(pieces[1:], pieces[0])

    def _data(
        self,
        name: str,
        own: list[formulae.terms.Term],
        evaluate: Callable[..., Array],
        values: Array,
    ) -> TensorVariable:
        source = Source(_columns(self.design, own), evaluate)
        return _container(self.design, f"{name}_data", source, values)

    def _declared[T](self, term: T) -> T:
        coords = term.coords.items()  # type: ignore[attr-defined]
        self.model.add_coords({dim: own for dim, own in coords if dim not in self.model.coords})
        return term

    def _common(self) -> Iterable[TensorVariable]:
        common, first = list(self.component.common_terms.values()), len(self.model.free_RVs)
        shift = None
        if common:
            built = [self._declared(terms.CommonTerm(term)).build(self.spec) for term in common]
            coefficients, own = pt.concatenate(built), [term.term for term in common]
            values = np.column_stack([term.data for term in common]).astype(float)
            evaluate = partial(_matrix, [NewColumns(term, self.design.frame) for term in own])
            yield self._data(self.component.name, own, evaluate, values) @ coefficients
            shift = values.mean(0) @ coefficients if self.spec.center_predictors else None
        for term in common:
            names = (f"{self.component.name} {part.name}" for part in term.term.components)
            self.design.factors[get_aliased_name(term)] = frozenset(names)
        if self.has_intercept:
            intercept = self._intercept(shift)
            self.model.free_RVs.insert(first, self.model.free_RVs.pop())  # tables list it first
            yield intercept
        if len(self.component.terms) == self.has_intercept:  # nothing else tells the rows' number
            zeros = _zeros(self.design.frame)
            yield self._by_row(self._data(f"{self.component.name}_rows", [], _zeros, zeros))

    def _intercept(self, shift: TensorVariable | None) -> TensorVariable:
        term = self.component.intercept_term
        prior, name = term.prior, get_aliased_name(term)
        dims = tuple(self.spec.response_term.coords) if self.is_multivariate else None
        distribution = get_distribution_from_prior(prior)
        if shift is None or distribution is pm.Flat:
            return distribution(name, **prior.args, dims=dims)
        if distribution in (pm.Normal, pm.StudentT, pm.Laplace, pm.Logistic):  # `mu` is a location
            return distribution(
                name, **prior.args | {"mu": prior.args.get("mu", 0) - shift}, dims=dims
            )

        def shifted(shift: TensorVariable, size: TensorVariable) -> TensorVariable:
            return distribution.dist(**prior.args, size=size) - shift

        return pm.CustomDist(name, shift, dist=shifted, dims=dims)

    def _by_row(self, values: TensorVariable) -> TensorVariable:
        return values[..., None] if self.is_multivariate else values

    def _column(self, name: str, term: formulae.terms.Term, values: Array) -> TensorVariable:
        columns = NewColumns(term, self.design.frame)

        def evaluate(frame: pd.DataFrame) -> Array:
            return columns(frame).reshape(-1, *values.shape[1:])

        return self._by_row(self._data(name, [term], evaluate, values.astype(float)))

    def _offset(self, term: bambi.terms.OffsetTerm) -> TensorVariable:
        return self._column(term.name, term.term, np.ravel(term.data))

    def _smooth(self, term: bambi.terms.HSGPTerm) -> TensorVariable:
        name = get_aliased_name(term)
        self._declared(terms.HSGPTerm(term)).build(self.spec)
        self.design.smooths.append(self.model.free_RVs[-1].name)
        self.design.needed.append(f"{name}_weights")
        weights = self.model[f"{name}_weights"]
        if term.by_levels is not None:
            weights = pt.concatenate([weights[:, i] for i in range(len(term.by_levels))])
        basis = partial(_basis, term, NewColumns(term.term, self.design.frame))
        return self._data(name, [term.term], basis, basis(self.design.frame)) @ weights

    def _group(self, term: bambi.terms.GroupSpecificTerm) -> TensorVariable:
        name, factor, first = get_aliased_name(term), term.term.factor, len(self.model.free_RVs)
        noncentered = noncentered_default_for(self.spec, self.component.name)
        effects = self._declared(terms.GroupSpecificTerm(term, noncentered)).build(self.spec)
        free = (rv.name for rv in self.model.free_RVs[first:])
        own = tuple(rv for rv in free if rv in (name, f"{name}_offset"))
        index = self._data(
            f"{name}_group", [factor], partial(_index, factor), np.ravel(term.group_index)
        )
        self.design.groups[name] = GroupTerm(own, index.name, _columns(self.design, [factor]))
        self.design.needed.append(name)
        if term.kind == "intercept":
            return effects[index]
        has_columns = effects.ndim - self.is_multivariate > 1
        values = np.reshape(term.predictor, (len(self.design.frame), *[-1] * has_columns))
        product = effects[index] * self._column(name, term.term.expr, values)
        return product.sum(1) if has_columns else product


def _zeros(frame: pd.DataFrame) -> Array:
    return np.zeros(len(frame))


class _Response(terms.ResponseTerm):
    """With a proportion's trials and any censoring in containers, since new rows have others."""

    def __init__(
        self, term: bambi.terms.ResponseTerm, family: bambi.Family, design: Design
    ) -> None:
        if isinstance(family, Categorical | Multinomial):
            # Bambi's zeros for the reference class are as long as the fitted rows.
            family = copy.copy(family)
            family.transform_backend_eta = lambda eta, _: pt.concatenate(
                [pt.zeros_like(eta[:, :1]), eta], 1
            )
        super().__init__(term, family)
        self.design = design

    def build_distribution(self, kwargs: dict[str, object], backend: PyMCModel) -> TensorVariable:
        if not self.term.is_censored:
            return super().build_distribution(kwargs, backend)
        if hasattr(self.family, "transform_backend_kwargs"):
            kwargs = self.family.transform_backend_kwargs(kwargs)
        kwargs = self.robustify_dims(backend, kwargs)
        dims, (y, side) = kwargs.pop("dims", None), np.asarray(kwargs.pop("observed")).T
        lower, upper = self._limit("lower", y, side, -1), self._limit("upper", y, side, 1)
        uncensored = get_distribution_from_likelihood(self.family.likelihood).dist(**kwargs)
        return pm.Censored(self.name, uncensored, lower, upper, observed=y, dims=dims)

    def _limit(self, name: str, y: Array, side: Array, sign: int) -> TensorVariable | None:
        """That of each row which is censored on this side. A new row has none."""
        if not (side == sign).any():
            return None
        source = Source(frozenset(), lambda frame: np.full(len(frame), sign * np.inf))
        values = np.where(side == sign, y, sign * np.inf)
        return _container(self.design, f"{name}_limit_data", source, values)

    def robustify_dims(self, backend: PyMCModel, kwargs: dict[str, object]) -> dict[str, object]:
        own = self.term.term
        if own.kind == "proportion" and isinstance(trials := kwargs.get("n"), np.ndarray):
            column = getattr(own.components[0].call.args[1], "name", "")
            columns = frozenset({column}).intersection(self.design.frame)
            source = Source(columns, own.eval_new_data)
            kwargs["n"] = _container(self.design, "trials_data", source, trials)
        return super().robustify_dims(backend, kwargs)
