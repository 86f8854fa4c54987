"""Reads a row as a formula in the logits of a softmax and their logsumexp, however many."""

from collections.abc import Mapping

from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax

from pointfit.algebra.build import exp, sub
from pointfit.algebra.expression import Expr
from pointfit.model.evaluation.evaluator import Evaluator, through
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.rows import ROW, Index
from pointfit.model.lowering.rules import RULES, Lowering
from pointfit.numerics.types import Array

_NORMALISING = (Softmax, LogSoftmax, LogSumExp)


def normalised_rows(var: Variable) -> Variable | None:
    """The matrix of which `var` is the softmax or the logsumexp, row by row."""
    node = var.owner
    if node is None or type(node.op) not in _NORMALISING or node.inputs[0].ndim != 2:
        return None
    return through(node.inputs[0], RULES) if node.op.axis in ((1,), (-1,)) else None


def find_logits(var: Variable, values: Evaluator) -> Variable | None:
    """The nearest such matrix behind a vector, with a row for each of its elements."""

    def inputs(own: Variable) -> list[Variable]:
        return [through(source, RULES) for source in own.owner.inputs] if own.owner else []

    if var.ndim != 1:
        return None
    found = (normalised_rows(own) for own in walk([through(var, RULES)], inputs))
    logits = next((own for own in found if own is not None and values.varies(own)), None)
    return logits if logits is not None and values.shape(logits)[0] == values.size(var) else None


class LogitReader(Lowering):
    """The logits are unknowns: `picked` has the class of each, in each row, by its number.

    The unknown numbered `normaliser` is the logsumexp of the row.
    """

    def __init__(
        self,
        values: Evaluator,
        offsets: Mapping[Variable, int],
        size: int,
        count: int,
        logits: Variable | None = None,
    ) -> None:
        super().__init__(values, offsets, size, count)
        self.logits = logits
        self.longest = self.longest if logits is None else values.shape(logits)[1]
        self.picked: dict[int, int | Array] = {}
        # Negative positions cannot be taken for those of parameters.
        self._log_total = self.source(-1)
        self.normaliser: int = self._log_total.detail

    def _lower(self, var: Variable, index: Index) -> Expr:
        if self.logits is None or self.logits not in (var, normalised_rows(var)):
            return super()._lower(var, index)
        if index[0] is not ROW:
            raise UnsupportedError("the logits of another row")
        if var.ndim == 1:
            return self._log_total
        logit = self.source(-2 - self.array(index[1]))
        self.picked[logit.detail] = self.array(index[1])
        if var is self.logits:
            return logit
        log_share = sub(logit, self._log_total)
        return exp(log_share) if type(var.owner.op) is Softmax else log_share
