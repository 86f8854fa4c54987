"""What the user asks about: a variable, one of its elements, or any expression of them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pymc.pytensorf import rvs_in_graph

from pointfit.errors import ModelError, listing
from pointfit.estimation.datasets import Readings
from pointfit.estimation.solution import Reading, Solution
from pointfit.graph.labels import Axes
from pointfit.graph.structure import building
from pointfit.numerics.spread import Spread
from pointfit.numerics.types import Array
from pointfit.objective.support import formula_bounds
from pointfit.objective.term import Term


@dataclass(frozen=True, eq=False)
class Quantity:
    """Labelled rows of a term. If they belong to a reported variable, `name` and `rows` say so."""

    solution: Solution
    labels: list[str]
    term: Term
    name: str | None = None
    rows: Array | None = None

    def read(self, spread: Spread | None = None) -> Reading:
        if self.name is None:
            return self.solution.read(self.term, spread)
        return Reading(*(part[self.rows] for part in Readings(self.solution, spread)[self.name]))

    def bounds(self) -> tuple[Array, Array]:
        if self.name is None:
            return formula_bounds(self.term)
        low, high = self.solution.problem.support(self.name, self.solution.x)
        return low[self.rows], high[self.rows]

    def element(self, i: int) -> "Quantity":
        rows = None if self.rows is None else self.rows[i : i + 1]
        term = self.term if self.term.count == 1 else self.term.take(slice(i, i + 1))
        return Quantity(self.solution, self.labels[i : i + 1], term, self.name, rows)


def resolve(
    solution: Solution, given: Any, argument: str, title: str = "derived"
) -> list[Quantity]:
    """Labels, PyTensor expressions or functions of the variables; alone, in a list or by name."""
    if isinstance(given, Mapping):
        return [
            q for key, item in given.items() for q in resolve(solution, item, argument, str(key))
        ]
    if isinstance(given, list | tuple):
        titles = [title if len(given) == 1 else f"{title}_{i}" for i in range(len(given))]
        return [
            q
            for item, own in zip(given, titles, strict=True)
            for q in resolve(solution, item, argument, own)
        ]
    problem = solution.problem
    if problem.graph.variables.get(getattr(given, "name", None)) is given:
        given = given.name
    if isinstance(given, str):
        name, rows = problem.locate(given, argument)
        labels, term = problem.parameters.axes[name].labels, problem.quantity(name)
        term = term if len(rows) == term.count else term.take(rows)
        return [Quantity(solution, [labels[i] for i in rows], term, name, rows)]
    return [_expression(solution, given, argument, title)]


def _expression(solution: Solution, given: Any, argument: str, title: str) -> Quantity:
    problem, graph = solution.problem, solution.problem.graph
    with building():
        if callable(given):
            wanted = list(inspect.signature(given).parameters)
            by_name = set(wanted) <= set(graph.variables)
            given = given(*map(graph.variables.get, wanted)) if by_name else given(graph.variables)
        given = pt.stack(list(given)) if isinstance(given, list | tuple) else given
    if not hasattr(given, "owner"):
        raise ModelError(
            f"`{argument}` needs a label, a PyTensor expression of the model's variables, or a "
            f"function that returns one, not a {type(given).__name__}."
        )
    var = graph.in_values([given])[0]
    unfitted = set(graph.unknowns_behind([var])) - set(problem.reported)
    if unfitted or rvs_in_graph(var):
        raise ModelError(
            f"`{argument}` depends on {listing(unfitted) or 'a variable of another model'}, "
            "which this fit did not estimate."
        )
    shape = problem.binding.evaluator(problem.parameters.values(solution.x)).shape(var)
    name = given.name if title == "derived" and given.name else title
    return Quantity(solution, Axes.of(name, shape, (), {}).labels, problem.term(var))
