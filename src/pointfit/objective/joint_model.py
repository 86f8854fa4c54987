"""A model with its data and the user's request, as far as its joint density."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pointfit.errors import ModelError, listing
from pointfit.model.axes.dependence import reads_other_rows
from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.facts.angles import period_of
from pointfit.model.facts.support import declared_bounds
from pointfit.model.inputs.binding import Binding, order_free_sum
from pointfit.model.inputs.containers import whole_numbers
from pointfit.model.parameters import Parameters
from pointfit.model.simulation.feedback import Feedback
from pointfit.model.simulation.forecast import without_histories
from pointfit.model.simulation.series import drawn, unchanging
from pointfit.model.structure import ModelGraph
from pointfit.numerics.types import Array
from pointfit.objective.assembly import Assembly, assemble_joint, factory_for
from pointfit.objective.request import Request
from pointfit.terms.base import Term
from pointfit.terms.bounds import derived_bounds, formula_bounds, reach
from pointfit.terms.composite import is_flat
from pointfit.terms.increments import Increments

_CONTROLS = 3  # simulated responses, beside which the real ones' effect on a covariate is judged


@contextmanager
def reading_data() -> Iterator[None]:
    """NumPy's complaints about shapes and indices, as errors about the model's data."""
    try:
        yield
    except ModelError:
        raise
    except (ValueError, IndexError, AssertionError) as error:
        raise ModelError(
            f"The model cannot be evaluated on these data: {error}. Check that the arrays have "
            "matching lengths and that indices are in range; with `data=`, every array that has "
            "a row for each observation must be a pm.Data container and be replaced."
        ) from error


def _for_effects(binding: Binding, request: Request) -> ModelGraph:
    """The graph, in whichever coordinates make the integration cheap."""
    graph = binding.graph

    def is_usable(weight: Variable) -> bool:
        return not graph.unknowns_behind([weight]) and binding.evaluator().value(weight).all()

    return graph.with_totals(request.integrate or (), is_usable)


class JointModel:
    """`assembly` holds the joint density of the vector that `parameters` describes."""

    is_partitioned = False  # whether the rows are on Dask, with only a sample of them in `binding`
    unlisted: tuple[str, ...] = ()  # Deterministics that have values only for new rows

    def __init__(
        self, binding: Binding, request: Request, parameters: Parameters | None = None
    ) -> None:
        self.graph, self.request = binding.graph, request
        with reading_data():
            if parameters is None:
                request.check(self.graph)
            self.graph = _for_effects(binding, request)
            if self.graph is not binding.graph:
                binding, parameters = replace(binding, graph=self.graph), None
            if parameters is None:
                parameters = Parameters(binding)
            self.parameters = parameters
            self.binding = binding.with_inputs(self._held_discrete())
            self.assembly = self.assemble(self.binding)
            self._terms: dict[Variable, Term] = {}
            self._feedback: Feedback | None = None
            self._not_random: tuple[Array, dict[Variable, Array]] | None = None  # in the last draw

    @property
    def integrated_names(self) -> list[str]:
        return [name for name in self.graph.relevant if name in (self.request.integrate or ())]

    def _held_discrete(self) -> dict[Variable, Array]:
        held = {}
        for name in self.graph.relevant:
            if self.graph.unknowns[name].is_discrete and name in self.request.fixed:
                value = self.parameters.shaped(name, self.request.fixed[name], "fixed")
                held[self.graph.unknowns[name].value] = whole_numbers(value, name)
        return held

    def assemble(self, binding: Binding) -> Assembly:
        return assemble_joint(binding, self.parameters, self.request)

    def require_in_memory(self, what: str, remedy: str = "") -> None:
        """Refuse `what`, which needs every row at once, if the rows are on Dask."""

    def require_new_rows(self, names: Collection[str], data: Mapping[str, object]) -> None:
        """Refuse to predict these variables from `data` if that would read rows on Dask."""

    def traced(self) -> Evaluator:
        """The graphs at the start, knowing which of them depend on the parameters."""
        return factory_for(self.binding, self.parameters).values

    def term(self, var: Variable) -> Term:
        """Any graph of the unconstrained values, flattened."""
        if var not in self._terms:
            with reading_data():
                self._terms[var] = factory_for(self.binding, self.parameters).term(var)
        return self._terms[var]

    def quantity(self, name: str) -> Term:
        """A free variable or Deterministic on its natural scale."""
        return self.term(self.graph.natural(name))

    def natural(self, x: Array) -> dict[str, Array]:
        axes = self.parameters.axes
        return {n: self.quantity(n).rows(x).reshape(axes[n].shape) for n in self.parameters.names}

    @cached_property
    def reported(self) -> list[str]:
        """The variables that have an estimate: all but those that depend on a summed-out one."""
        summed = {n for n in self.request.integrate or () if self.graph.unknowns[n].is_discrete}
        depends = self.graph.unknowns_behind
        names = list(self.parameters.axes)
        return [
            n for n in names if not summed or not summed & set(depends([self.graph.natural(n)]))
        ]

    @property
    def nobs(self) -> float:
        return self.assembly.nobs

    @cached_property
    def linked_rows(self) -> list[str]:
        """The likelihood terms whose rows read one another through the parameters."""
        values = self.traced()
        totals = {p.name for p in self.assembly.joint.parts if isinstance(p.term, Increments)}
        names = (name for name in self.assembly.first_unit if name not in totals)
        return [name for name in names if reads_other_rows(self.binding, name, values)]

    @property
    def digest(self) -> str:
        """Equal for two problems with the same observations and weights, in any order of rows."""
        total = self._response_sum()
        return f"{self.nobs:.10g}:{total:.11g}" if self.binding.responses else f"{self.nobs:.10g}"

    def _response_sum(self) -> float:
        joint, total = self.assembly.joint, 0.0
        for name, values in self.binding.responses.items():
            by_row = next(p for p in joint.parts if p.name == name).row_weights(joint.weights)
            aligned = by_row is not None and values.size % len(by_row) == 0
            total += order_free_sum(values, by_row if aligned else None)
        return total

    @property
    def undeclared(self) -> list[str]:
        """Potentials whose role is unknown."""
        return [n for n in self.graph.potential_sources if self.request.role(self.graph, n) is None]

    @property
    def visible(self) -> list[str]:
        """The free variables that are maximised over, or fixed."""
        return [n for n in self.parameters.names if n not in (self.request.integrate or ())]

    def locate(self, label: str, argument: str) -> tuple[str, Array]:
        """The variable that a name or an element's label refers to, and the flat positions."""
        axes = self.parameters.axes
        if label in self.reported:
            return label, np.arange(axes[label].size)
        for name in self.reported:
            if (position := axes[name].find(label)) is not None:
                return name, np.array([position])
        own = axes.get(label.partition("[")[0])
        known = listing(own.labels if own else self.reported, 12)
        raise ModelError(
            f"`{argument}` names `{label}`, which the fit does not have. It has: {known}."
        )

    @cached_property
    def _draws(self) -> list[Variable]:
        """A graph of new values for each observed variable."""
        graph = self.graph
        if likelihoods := [
            n for n in graph.potential_sources if self.request.role(graph, n) != "prior"
        ]:
            raise ModelError(
                f"New data cannot be simulated, because the Potential `{likelihoods[0]}` may be "
                "part of the likelihood and has no way to draw. Use a method that needs no "
                "simulation."
            )
        redrawn = frozenset(self.integrated_names) - set(self.reml_names)
        if ("draws", redrawn) not in graph.memo:
            graph.memo["draws", redrawn] = list(map(without_histories, graph.generative(redrawn)))
        return graph.memo["draws", redrawn]

    def simulate(self, x: Array, rng: np.random.Generator) -> dict[str, Array]:
        """New responses from the model at `x`, with new values of any integrated effects.

        Each is drawn given all that it reads of the data, its own observed lags included.
        """
        if self._not_random is None or not np.array_equal(self._not_random[0], x):
            point = self.parameters.values(x) | dict(self.binding.inputs)
            streams = [var for var in ancestors(self._draws) if isinstance(var.type, RandomType)]
            point |= unchanging(self.binding.evaluator(point, streams), self._draws)
            self._not_random = x.copy(), point
        values = self.binding.evaluator(self._not_random[1], rng=rng)
        pairs = zip(self.binding.responses.items(), self._draws, strict=True)
        return {name: drawn(values, draw, name, observed) for (name, observed), draw in pairs}

    def _checked_feedback(self, x: Array) -> Feedback:
        if self._feedback is None:
            found, rng = Feedback(self.binding, self._draws), np.random.default_rng(0)
            found.reject_computed_lags(lambda: [self.simulate(x, rng) for _ in range(_CONTROLS)])
            self._feedback = found
        return self._feedback

    def simulate_data(self, x: Array, rng: np.random.Generator) -> Binding:
        """A whole new data set from the model at `x`, in which lags follow the new responses."""
        self.require_in_memory("Simulating new responses")
        if (feedback := self._checked_feedback(x)).places:
            point = self.parameters.values(x)
            return feedback.sampler.simulate(
                {var: value for var, value in point.items() if var not in self.binding.inputs}, rng
            )
        observed = self.graph.observed
        responses = {observed[name].value: own for name, own in self.simulate(x, rng).items()}
        return self.binding.with_inputs(responses)

    def support(self, name: str, x: Array) -> tuple[Array, Array]:
        """The lowest and highest value of each element of a free variable or Deterministic."""
        term, own = self.quantity(name), self.graph.unknowns.get(name)
        if own is None:
            return derived_bounds(term, self.graph.natural(name), self.traced())
        if name not in self.parameters.spans:
            return formula_bounds(term)
        low, high = declared_bounds(self.binding, name, self.parameters.axes[name].shape)
        if own.transform is None:
            return low, high
        ends = reach(term, x, self.parameters.spans[name], own.transform.ndim_supp == 0)
        return np.maximum(low, ends[0]), np.minimum(high, ends[1])

    def interval_limits(self, name: str, x: Array) -> tuple[Array, Array]:
        """The support, except that an angle's interval may pass the end of a turn."""
        if not period_of(self.graph.natural(name), self.traced()):
            return self.support(name, x)
        count = self.parameters.axes[name].size
        return np.full(count, -np.inf), np.full(count, np.inf)

    @property
    def reml_names(self) -> list[str]:
        """The integrated variables with no proper density: the fixed effects of a REML fit."""
        return [name for name in self.integrated_names if name in self.improper]

    @cached_property
    def improper(self) -> list[str]:
        """The variables whose prior is constant over an unbounded support."""
        joint = self.assembly.joint
        shaped = {p.name for p in joint.parts if not is_flat(p.term)} - set(self.assembly.flat)
        candidates = [
            n for n in self.parameters.names if n not in shaped and n not in self.request.fixed
        ]
        return [
            n for n in candidates if not np.isfinite(self.support(n, self.parameters.start)).all()
        ]
