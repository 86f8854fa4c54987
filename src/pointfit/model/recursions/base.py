"""What a scan and an ODE have in common: a ring of records, and the formulas that fill it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from pytensor.graph.basic import Apply, Variable

from pointfit.algebra.expression import Expr
from pointfit.algebra.native.stages import Ring, Stage
from pointfit.model.lowering.rows import Index
from pointfit.model.recursions.reader import LoopReader
from pointfit.numerics.types import Array

type StageMaker = Callable[[list[Expr], int], Stage]


class Loop(ABC):
    """Its ring has `depth` initial records for each of its `series`, and then one for each step."""

    depth = series = 1
    is_coupled = False  # whether a series reads another

    def __init__(self, node: Apply) -> None:
        self.node, self.ring = node, Ring(0)
        self.initial: list[Expr] = []
        self.steps: list[Expr] = []

    @abstractmethod
    def read(self, rows: LoopReader, var: Variable, index: Index) -> Expr: ...

    def lower_pending(self) -> bool:
        """Lower the elements that have been read since the last call; return whether any were."""
        return False

    @abstractmethod
    def fill(self, stage: StageMaker) -> None:
        """Give the ring its stages."""

    @abstractmethod
    def outputs(self, records: Array) -> dict[Variable, Array]:
        """The node's outputs, with NaN for what was not computed."""
