"""What a PyMC model declares, as graphs of its parameters and data. The model is never changed."""

from collections.abc import Callable, Collection, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self
from weakref import WeakKeyDictionary

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV, support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Ordered, ZeroSumTransform, _default_transform
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import SimplexTransform
from pymc.logprob.utils import CheckParameterValue, replace_rvs_by_values
from pymc.model.core import BaseModel
from pymc.pytensorf import rvs_in_graph
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorType

from pointfit.errors import ModelError
from pointfit.model.building import building
from pointfit.model.captures import reject_captured_variables
from pointfit.model.determinants import with_stable_determinants
from pointfit.model.evaluation.evaluator import through
from pointfit.model.minibatch import over_all_batches, total_size_factor
from pointfit.model.omissions import omitted
from pointfit.model.rewrites import (
    all_rows,
    any_length,
    filled_to_declared_shape,
    plain,
    remade,
    stand_ins,
    stretched,
    with_whole_factors,
    without_empty_entries,
)
from pointfit.model.running_totals import Total, find_totals, in_totals


class _SmoothSimplex(SimplexTransform):
    """PyMC's transform without the `max`, which would look like a kink."""

    def backward(self, value: Any, *inputs: Any) -> Any:
        full = pt.concatenate([value, -pt.sum(value, -1, keepdims=True)], axis=-1)
        return pt.special.softmax(full, axis=-1)


@dataclass(frozen=True, eq=False)
class Declared:
    """A random variable: `value` stands for it in every graph, on the unconstrained scale."""

    name: str
    rv: TensorVariable
    value: TensorVariable
    transform: Any = None
    data: Any = None  # for an observed variable, the graph of its observations
    present: Any = None  # and, if some were missing, the mask of those that are not

    @property
    def is_discrete(self) -> bool:
        return not self.rv.type.dtype.startswith("float")

    @property
    def usual_transform(self) -> Any:
        """The one that PyMC would give it, which covers its whole support."""
        with building():
            return _default_transform(self.rv.owner.op, self.rv)

    @property
    def is_cut_short(self) -> bool:
        """Whether its transform leaves out part of its support, and so of its prior's mass."""
        # A user's own distribution has no usual transform, so the one given is taken to fit it.
        is_given = self.transform is not None and not self.is_custom
        return self.is_ordered or (is_given and self.usual_transform is None)

    @property
    def is_custom(self) -> bool:
        return isinstance(self.rv.owner.op, CustomDistRV | CustomSymbolicDistRV)

    @property
    def is_ordered(self) -> bool:
        chain = getattr(self.transform, "transform_list", [self.transform])
        return any(isinstance(link, Ordered) for link in chain)


class ModelGraph:
    """Everything about a model that does not depend on the values of its data."""

    def __init__(self, model: pm.Model, transformed: bool) -> None:
        self.signature, self.is_transformed = _signature(model), transformed
        self.dims = {name: tuple(dims) for name, dims in model.named_vars_to_dims.items() if dims}
        self.containers = {var.name: var for var in model.data_vars}
        self.dim_lengths = dict(model.dim_lengths)
        self.variables = dict(model.named_vars)
        self._initvals = dict(model.rvs_to_initial_values)
        self._deterministics = {var.name: var for var in model.deterministics}
        self.potential_sources = {var.name: var for var in model.potentials}
        if not model.observed_RVs and not model.potentials:
            raise ModelError(
                "The model has no observed variable and no Potential, so it has no likelihood. "
                "Was `observed=` forgotten?"
            )
        self.unknowns = {rv.name: self._unknown(model, rv, transformed) for rv in model.free_RVs}
        self.observed = {rv.name: self._observation(model, rv) for rv in model.observed_RVs}
        self.random = self.unknowns | self.observed
        self._values = {d.rv: d.value for d in self.random.values()}
        self._transforms = {d.rv: d.transform for d in self.random.values()}
        self._aliases = {rv: self.observed[rv.name].value for rv in model.observed_RVs}
        reject_captured_variables(model)
        self.totals: Sequence[Total] = ()  # the values that stand for running totals
        self.densities = self._densities(model)
        declared = [*model.basic_RVs, *model.potentials, *model.deterministics]
        observations = [d.data for d in self.observed.values()]
        self.roots = [
            var
            for var in ancestors([*declared, *observations, *self.densities.values()])
            if isinstance(var, Constant | SharedVariable) and not isinstance(var.type, RandomType)
        ]
        self.memo: dict[Hashable, Any] = {}  # compiled programs and other graphs derived from these

    def with_totals(self, names: Collection[str], is_usable: Callable[[Variable], bool]) -> Self:
        """With those of the named effects that `cumsum` adds up in the coordinates of the sums."""
        unknowns = (self.unknowns[name] for name in names)
        effects = {v.value: v.name for v in unknowns if not (v.transform or v.is_discrete)}
        if self.totals or not effects:
            return self
        with building():
            totals = find_totals(list(self.densities.values()), effects, is_usable)
            key = "totals", tuple((total.value, total.axis, len(total.weights)) for total in totals)
            if totals and key not in self.memo:
                changed = self.memo[key] = copy(self)
                changed.memo, changed.totals = {}, totals
                densities = in_totals(list(self.densities.values()), totals)
                changed.densities = dict(zip(self.densities, densities, strict=True))
                for total, weight in ((t, weight) for t in totals for weight in t.weights):
                    name = effects[total.value]
                    logs = pt.broadcast_to(pt.log(abs(weight)), total.value.shape)
                    core = range(changed.densities[name].ndim, logs.ndim)
                    changed.densities[name] -= logs.sum(tuple(core)) if core else logs
        return self.memo[key] if totals else self

    @staticmethod
    def _unknown(model: pm.Model, rv: TensorVariable, transformed: bool) -> Declared:
        if not transformed:
            return Declared(rv.name, rv, rv.type(rv.name))
        transform = model.rvs_to_transforms[rv]
        transform = _SmoothSimplex() if type(transform) is SimplexTransform else transform
        return Declared(rv.name, rv, model.rvs_to_values[rv], transform)

    def _observation(self, model: pm.Model, rv: TensorVariable) -> Declared:
        whole = rv.owner.inputs[0] if isinstance(rv.owner.op, MinibatchRandomVariable) else rv
        whole, data = remade([whole, *plain([model.rvs_to_values[rv]])], all_rows)
        data = stretched(data, whole)
        joined = self._deterministics.get(rv.name.removesuffix("_observed"))
        join = None if joined is None else through(joined).owner
        present = join.inputs[2:] if join and join.inputs[1:2] == [rv] else None
        return Declared(rv.name, whole, whole.type(rv.name), data=data, present=present)

    def _densities(self, model: pm.Model) -> dict[str, TensorVariable]:
        hidden = stand_ins(list(self._values))
        rvs = remade(list(self._values), roots=hidden)
        try:
            terms = transformed_conditional_logp(
                rvs,
                rvs_to_values=dict(zip(rvs, self._values.values(), strict=True)),
                rvs_to_transforms=dict(zip(rvs, self._transforms.values(), strict=True)),
                jacobian=False,
            )
        except (NotImplementedError, RuntimeError, TypeError) as error:
            raise ModelError(f"PyMC cannot derive this model's density: {error}") from error
        terms = remade(terms, without_empty_entries, {new: old for old, new in hidden.items()})
        terms = remade(remade(terms, with_whole_factors), with_stable_determinants)
        potentials = self.in_values(list(self.potential_sources.values()))
        potentials = list(map(over_all_batches, potentials, self.potential_sources))
        names = [*self.random, *self.potential_sources]
        found = dict(zip(names, [*plain(terms), *potentials], strict=True))
        for name, own in self.unknowns.items():
            if type(own.transform) is ZeroSumTransform:
                found[name] = self._without_own_check(found[name], own)
        for rv in model.observed_RVs:
            own = self.observed[rv.name]
            density = any_length(found[rv.name], own.value)
            if (missing := self._omitted(own.rv)) is not None:
                density = density + missing
            factor = total_size_factor(rv, own.data, own.value)
            found[rv.name] = density if factor is None else density * factor
        return found

    def _without_own_check(self, density: TensorVariable, own: Declared) -> TensorVariable:
        """The transform keeps the sum at zero, so a check of that would only test its rounding."""
        node = density.owner
        is_check = isinstance(node.op, CheckParameterValue) and own.usual_transform is not None
        is_own = is_check and self.unknowns_behind(node.inputs[1:]) == [own.name]
        return node.inputs[0] if is_own else density

    def _omitted(self, rv: TensorVariable) -> Any:
        op = rv.owner.op
        found = omitted(op, *op.dist_params(rv.owner)) if isinstance(op, RandomVariable) else None
        return None if found is None else self.in_values([found])[0]

    def in_values(
        self, graphs: Sequence[Variable], values: dict[Any, Any] | None = None
    ) -> list[Any]:
        """The graphs as functions of the unconstrained values instead of the random variables."""
        if not graphs:
            return []
        values = self._values | self._aliases if values is None else values
        # A value that is in the graphs already is a total, and must not be differenced again.
        hidden = {total.value: total.value.type() for total in self.totals}
        with building():
            replaced = replace_rvs_by_values(
                remade(graphs, roots=hidden) if hidden else graphs,
                rvs_to_values=values,
                rvs_to_transforms=self._transforms,
            )
            found = in_totals(remade(plain(replaced), with_stable_determinants), self.totals)
            return remade(found, roots={v: k for k, v in hidden.items()}) if hidden else found

    def _remembered(self, key: Hashable, graph: Any) -> Any:
        if key not in self.memo:
            with building():
                self.memo[key] = self.in_values([graph()])[0]
        return self.memo[key]

    def natural(self, name: str) -> TensorVariable:
        """A free variable or Deterministic, on the scale that the user declared."""
        source = self.unknowns[name].rv if name in self.unknowns else self._deterministics[name]
        return self._remembered(("natural", name), lambda: source)

    def log_jacobian(self, name: str) -> TensorVariable:
        own = self.unknowns[name]
        return self._remembered(
            ("jacobian", name), lambda: own.transform.log_jac_det(own.value, *own.rv.owner.inputs)
        )

    def unconstrain(self, name: str) -> tuple[TensorVariable, TensorVariable]:
        """A placeholder for the natural value, and the graph that makes it unconstrained."""
        own = self.unknowns[name]
        natural = self.memo.setdefault(("placeholder", name), own.rv.type())
        if own.transform is None:
            totals = [total for total in self.totals if total.value is own.value]
            return natural, reduce(lambda steps, total: total.forward(steps), totals, natural)
        forward = own.transform.forward
        return natural, self._remembered(
            ("forward", name), lambda: forward(natural, *own.rv.owner.inputs)
        )

    def centre(self, name: str) -> TensorVariable:
        """A central value of a free variable's prior, given the variables that it depends on."""
        return self._remembered(("centre", name), lambda: support_point(self.unknowns[name].rv))

    def centred(self, graph: Any, names: Collection[str]) -> Any:
        """A graph of values, with the named variables at the centres of their priors."""
        for name in reversed([name for name in self.unknowns if name in names]):
            natural, forward = self.unconstrain(name)
            value = self.unknowns[name].value
            with building():
                centre = (
                    graph_replace(
                        forward, {natural: natural.type.filter_variable(self.centre(name))}
                    )
                    if forward is not natural
                    else self.centre(name)
                )
                graph = graph_replace(
                    graph, {value: value.type.filter_variable(centre)}, strict=False
                )
        return graph

    def generative(self, redrawn: frozenset[str]) -> list[Any]:
        """Draws of the observed variables, with each free one at its value unless `redrawn`."""
        held = {own.rv: own.value for name, own in self.unknowns.items() if name not in redrawn}
        with building():
            sized = remade([own.rv for own in self.observed.values()], self._resized)
        return self.in_values(sized, held)

    def _resized(self, old: Variable, new: Variable) -> Variable:
        """An observed variable with the size of its data, which may not be the declared one."""
        own = next((own for own in self.observed.values() if own.rv is old), None)
        if own is None or own.present or isinstance(old.type, XTensorType):
            return new
        return change_dist_size(new, tuple(own.value.shape)[: old.ndim - old.owner.op.ndim_supp])

    @cached_property
    def starts(self) -> dict[str, TensorVariable]:
        """PyMC's initial point, on the unconstrained scale."""
        with building():
            graphs = make_initial_point_expression(
                free_rvs=[own.rv for own in self.unknowns.values()],
                rvs_to_transforms=self._transforms,
                initval_strategies=self._initvals,
                return_transformed=True,
            )
            # PyMC works on clones of the containers, which `data=` would not reach.
            own = {id(v.container): v for v in self.roots if isinstance(v, SharedVariable)}
            clones = (v for v in ancestors(graphs) if isinstance(v, SharedVariable))
            roots = {v: own.get(id(v.container), v) for v in clones}
            graphs = remade(graphs, filled_to_declared_shape, roots)
            return dict(zip(self.unknowns, plain(graphs), strict=True))

    def unknowns_behind(self, graphs: Sequence[Variable]) -> list[str]:
        """The free variables that the graphs depend on, directly or not."""
        found = set(ancestors(graphs))
        return [name for name, own in self.unknowns.items() if {own.rv, own.value} & found]

    @cached_property
    def relevant(self) -> list[str]:
        """The free variables that something observed depends on. The others integrate to one."""
        sources = list(self.potential_sources.values())
        for own in self.observed.values():
            op = own.rv.owner.op
            entangled = isinstance(op, PartialObservedRV) and op.ndim_supp > 0
            sources += own.rv.owner.outputs if entangled else [own.rv]
        return self.unknowns_behind(sources)

    @cached_property
    def deterministics(self) -> list[str]:
        """Those that are functions of the relevant parameters and the data alone."""
        behind = {name: self.unknowns_behind([var]) for name, var in self._deterministics.items()}
        known = [name for name in behind if set(self.relevant).issuperset(behind[name])]
        return [name for name in known if not rvs_in_graph(self.natural(name))]


def _signature(model: pm.Model) -> list[Any]:
    settings = [*model.rvs_to_transforms.values(), *model.rvs_to_initial_values.values()]
    return [*model.named_vars.values(), *model.rvs_to_values.values(), *settings]


_graphs: WeakKeyDictionary[pm.Model, dict[bool, ModelGraph]] = WeakKeyDictionary()


def model_in_use(model: Any) -> pm.Model:
    """The given model, or else that of the enclosing `with` block."""
    if model is not None and not isinstance(model, BaseModel):
        raise ModelError(f"A pymc.Model is needed, not a {type(model).__name__}.")
    return pm.modelcontext(model)


def read_model(model: pm.Model, transformed: bool = True) -> ModelGraph:
    """The model's graphs, built once for as long as the model stays as it is."""
    graphs = _graphs.setdefault(model, {})
    known = graphs.get(transformed)
    if known is None or list(map(id, known.signature)) != list(map(id, _signature(model))):
        with building():
            known = graphs[transformed] = ModelGraph(model, transformed)
    return known
