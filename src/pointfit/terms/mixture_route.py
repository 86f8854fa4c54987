"""The mixture route: a logsumexp over components, each of which is a term of its own."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.special import LogAddExp, LogSumExp

from pointfit.algebra.shape import switching_functions
from pointfit.model.building import building
from pointfit.model.evaluation.evaluator import through
from pointfit.model.evaluation.scalars import UnsupportedError
from pointfit.model.lowering.logits import normalised_rows
from pointfit.model.lowering.rows import ROW
from pointfit.model.lowering.rules import RULES
from pointfit.model.lowering.statistics import StatisticsReader
from pointfit.numerics.interpolation import interpolative
from pointfit.numerics.types import Array, Derivatives, Matrix
from pointfit.terms.base import Term
from pointfit.terms.composite import row_core
from pointfit.terms.general import GeneralTerm
from pointfit.terms.lowered import rowwise_term
from pointfit.terms.mixture import Mixture, Nodes
from pointfit.terms.route import Context
from pointfit.terms.rowwise import RowTerm

_WIDEST_COMPONENT = 600  # parameters; their scores are held dense
_FEW_STATISTICS = 16
_LARGEST_TABLE = 2**26  # entries in the sufficient statistics of all the rows
# A row's formula takes about width^2 operations for its Hessian, each with an overhead worth so
# many rows. A mixture is faster above this total; or, without nodes, above this width.
_ROWS_PER_CALL, _WORTH_NODES, _WORTH_SPLITTING = 2000, 6e5, 16


class Shortcut(RowTerm):
    """A row-wise term that keeps its formula to be read, and leaves the arithmetic to `faster`."""

    def __init__(self, plain: RowTerm, faster: Mixture) -> None:
        super().__init__(
            plain.formula, plain.columns, plain.scalars, plain.designs, plain.count, plain.size
        )
        self.faster, self.work, self.batches = faster, faster.work, False

    @property
    def precision(self) -> float:
        return self.faster.precision

    def take(self, rows: Array | slice) -> RowTerm:
        plain = super().take(rows)
        return Shortcut(plain, self.faster.take(rows)) if _pays(plain, self.faster) else plain

    def rows(self, x: Array) -> Array:
        return self.faster.rows(x)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        return self.faster.evaluate(x, order, weights, basis)

    def jacobian(self, x: Array, is_sparse: bool = False) -> Matrix:
        return self.faster.jacobian(x)


def _pays(plain: RowTerm, mixture: Mixture | None) -> bool:
    """With no mixture yet, whether one might."""
    is_large = (plain.count + _ROWS_PER_CALL) * plain.width**2 > _WORTH_NODES
    return plain.width > _WORTH_SPLITTING or (is_large and (not mixture or bool(mixture.nodes)))


def mixture_term(context: Context, var: Variable) -> Term | None:
    """By the row-wise route where that is the faster."""
    if var.ndim != 1 or (parts := _parts(context, var)) is None:
        return None
    plain = rowwise_term(context, var)
    core = row_core(plain) if plain else None
    if core and not _pays(core, None):
        return plain
    mixture = _mixture(context, *parts)
    if core is None or mixture is None:
        return mixture or plain
    if not _pays(core, mixture) or (core is not plain and switching_functions(core.formula)):
        return plain
    return Shortcut(core, mixture) if core is plain else mixture


def _addends(var: Variable) -> list[Variable]:
    var = through(var, RULES)
    is_sum = var.owner and isinstance(var.owner.op, Elemwise)
    if is_sum and type(var.owner.op.scalar_op) is ps.Add:
        return [own for source in var.owner.inputs for own in _addends(source)]
    return [var]


def _parts(context: Context, var: Variable) -> tuple[Variable, Variable] | None:
    """A vector of log weights, with the mixture's checks, and the components in columns."""
    values, var = context.values, through(var, RULES)
    check = var.owner if var.owner and isinstance(var.owner.op, CheckParameterValue) else None
    top = through(check.inputs[0], RULES) if check else var
    if not (top.owner and type(top.owner.op) in (LogSumExp, LogAddExp) and values.varies(top)):
        return None
    with building():
        if type(top.owner.op) is LogAddExp:
            is_whole = all(values.shape(own) == values.shape(top) for own in top.owner.inputs)
            joint = pt.stack(top.owner.inputs, axis=1) if is_whole else None
        else:
            joint = normalised_rows(top)
        if joint is None or values.shape(joint)[0] < 2 or values.shape(joint)[1] < 2:
            return None
        addends, count = _addends(joint), values.shape(joint)[1]
        shared = [own[0] for own in addends if values.shape(own)[0] == 1]
        first, *others = (own for own in addends if values.shape(own)[0] > 1)
        shares, columns = sum(shared, pt.zeros(count)), sum(others, first)
        if values.shape(columns) != values.shape(joint):
            return None
        return check.op(shares, *check.inputs[1:]) if check else shares, columns


def _component(context: Context, columns: Variable, k: int) -> Term | None:
    """By any route, if the components were joined from graphs of their own."""
    node, count = columns.owner, context.values.shape(columns)
    if node and isinstance(node.op, Join) and node.op.axis == 1 and len(node.inputs) == count[1]:
        part = through(node.inputs[k], RULES)
        if part.owner and isinstance(part.owner.op, DimShuffle):
            part = part.owner.inputs[0]
        return context.term(part) if context.values.size(part) == count[0] else None
    return rowwise_term(context, columns, (np.arange(count[0]), k))


def _mixture(context: Context, shares: Variable, columns: Variable) -> Mixture | None:
    terms = [context.term(shares)]
    for k in range(terms[0].count):
        term = _component(context, columns, k)
        if term is None or not term.takes_cheaply or len(term.depends) > _WIDEST_COMPONENT:
            return None
        terms.append(term)
    if isinstance(terms[0], GeneralTerm):
        return None
    return Mixture(terms[0], terms[1:], _nodes(context, columns, terms[1:]))


def _nodes(context: Context, columns: Variable, components: list[Term]) -> Nodes | None:
    """If there are sufficient statistics, and not many more of them than there are scores."""
    count = components[0].count
    scores = max(len(term.depends) for term in components)
    most = min(max(2 * scores, _FEW_STATISTICS), _LARGEST_TABLE // count)
    reader = StatisticsReader(context.values, context.offsets, context.size, count)
    try:
        with np.errstate(all="ignore"):
            formulas = [reader.at(columns, (ROW, k)) for k in range(len(components))]
            rows, matrix = interpolative(reader.statistics(formulas, most))
    except (UnsupportedError, RecursionError):
        return None
    return Nodes([term.take(rows) for term in components], matrix)
