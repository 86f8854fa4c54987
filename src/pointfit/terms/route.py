"""What a route has to work with when it makes a term from a graph variable."""

from collections.abc import Callable, Mapping
from typing import Protocol

from pytensor.graph.basic import Variable

from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.numerics.types import Array
from pointfit.terms.base import Term


class Context(Protocol):
    """`offsets` places each free variable in a vector of `size`."""

    @property
    def values(self) -> Evaluator: ...

    @property
    def offsets(self) -> Mapping[Variable, int]: ...

    @property
    def size(self) -> int: ...

    def term(self, var: Variable) -> Term:
        """A term for a part of the graph, by whichever route suits it."""

    def general(self, var: Variable) -> Term:
        """The same by the general route."""

    def elements(self, var: Variable, picks: tuple[int | Array, ...]) -> Term:
        """A term for the elements at these indices."""

    def nothing(self) -> Term:
        """A term with no rows."""

    def narrowed(self, var: Variable) -> tuple["Context", Array]:
        """A context with only the parameters that `var` reads, and their places in this one."""


# Gives the elements of the variable, flattened, or None if the graph is not of its kind.
type Route = Callable[[Context, Variable], Term | None]
