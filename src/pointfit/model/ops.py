"""Which Op is behind a variable, whether it is applied plainly, elementwise or to a batch."""

from collections.abc import Callable

from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise


def op_of(var: Variable) -> Op:
    """The Op for one element or one matrix of a computed variable."""
    op = var.owner.op
    if isinstance(op, Elemwise):
        return op.scalar_op
    return op.core_op if isinstance(op, Blockwise) else op


def kind_of(var: Variable) -> type:
    """Its class; `NoneType` for an input."""
    return type(var.owner and op_of(var))


def unpadded(var: Variable, behind: Callable[[Variable], Variable] = lambda var: var) -> Variable:
    """The variable without the leading axes that broadcasting gave it.

    `behind` may look past further Ops at each step, as `evaluator.through` does.
    """
    while kind_of(var := behind(var)) is DimShuffle and var.owner.op.is_left_expand_dims:
        var = var.owner.inputs[0]
    return var
