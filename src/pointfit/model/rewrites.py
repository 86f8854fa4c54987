"""The few changes that a model's graphs need before they are read. The originals stay whole."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from pymc.data import MinibatchOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import EQ, GT, Mul, Second
from pytensor.tensor.basic import Alloc, Nonzero, alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import broadcast_to
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.math import Dot, neq
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import TensorType
from pytensor.xtensor.type import XTensorType

from pointfit.model.ops import kind_of

_LARGE = 200_000


def plain(graphs: Sequence[Variable]) -> list[Variable]:
    """Graphs of `pymc.dims` models, rewritten with ordinary tensors."""
    if not any(isinstance(var.type, XTensorType) for var in ancestors(graphs)):
        return list(graphs)
    tensors = [var.values if isinstance(var.type, XTensorType) else var for var in graphs]
    copies = clone_replace(tensors, copy_inputs_over=True)
    return list(rewrite_graph(copies, include=("lower_xtensor",)))


def remade(
    graphs: Sequence[Variable],
    swap: Callable[[Variable, Variable], Variable] = lambda old, new: new,
    roots: Mapping[Variable, Variable] | None = None,
) -> list[Variable]:
    """Rebuild graphs on new `roots`, letting `swap(old, new)` replace each computed variable."""
    changed = dict(roots or {})
    for node in toposort(graphs):
        outputs = node.outputs
        if not changed.keys().isdisjoint(node.inputs):
            inputs = [changed.get(var, var) for var in node.inputs]
            outputs = node.clone_with_new_inputs(inputs, strict=False).outputs
        for old, new in zip(node.outputs, outputs, strict=True):
            if (swapped := swap(old, new)) is not old:
                changed[old] = swapped
    return [changed.get(var, var) for var in graphs]


def all_rows(old: Variable, new: Variable) -> Variable:
    """A `swap` that puts all the data in place of a minibatch."""
    return old.owner.inputs[old.index] if isinstance(old.owner.op, MinibatchOp) else new


def filled_to_declared_shape(old: Variable, new: Variable) -> Variable:
    """A `swap` that spares drawing a whole series only to learn its length."""
    is_fill = kind_of(new) is Second
    if not is_fill or None in new.type.shape or not isinstance(new.type, TensorType):
        return new
    return alloc(new.owner.inputs[1], *new.type.shape)


def without_empty_entries(old: Variable, new: Variable) -> Variable:
    """A `swap` that tests a large matrix, such as one of neighbours, only where it is not zero."""
    mask = new.owner.inputs[0] if isinstance(new.owner.op, Nonzero) and new.ndim else None
    if mask is None or mask.ndim != 2 or kind_of(mask) not in (EQ, GT):
        return new
    tested, level = mask.owner.inputs
    while level.owner and isinstance(level.owner.op, DimShuffle):
        level = level.owner.inputs[0]
    factors = tested.owner.inputs if kind_of(tested) is Mul else [tested]
    large = [v for v in factors if isinstance(v, Constant) and v.data.size > _LARGE]
    if not (large and isinstance(level, Constant) and np.all(level.data > 0)):
        return new
    if not hasattr(new.owner.tag, "pointfit_entries"):
        (flat,), width = neq(large[0], 0).ravel().nonzero(), large[0].data.shape[1]
        index = flat // width, flat % width
        (kept,) = _entries(mask, index).nonzero()
        new.owner.tag.pointfit_entries = [own[kept] for own in index]
    return new.owner.tag.pointfit_entries[new.index]


def with_whole_factors(old: Variable, new: Variable) -> Variable:
    """A `swap` of L[rows] @ z, which PyMC's rewrites make, back to (L @ z)[rows]."""
    part = new.owner.inputs[0].owner if type(new.owner.op) is Dot else None
    if part is None or type(part.op) is not Subtensor or len(part.op.idx_list) > 1:
        return new
    factor, vector = part.inputs[0], new.owner.inputs[1]
    if factor.ndim != 2 or kind_of(factor) is not Cholesky:
        return new
    products = vars(factor.tag).setdefault("pointfit_products", {})
    whole = products.setdefault(vector, new.owner.op(factor, vector))
    return new.type.filter_variable(part.op(whole, *part.inputs[1:]))


def _entries(var: Variable, index: tuple[Variable, ...]) -> Variable:
    """`var[index]`, with any elementwise steps taken after the indexing."""
    if var.owner and isinstance(var.owner.op, Elemwise) and len(var.owner.outputs) == 1:
        return var.owner.op(*(_entries(source, index) for source in var.owner.inputs))
    return var[tuple(0 if one else i for i, one in zip(index, var.broadcastable, strict=True))]


def stand_ins(graphs: Sequence[Variable]) -> dict[Variable, Variable]:
    """A placeholder for each large matrix, which PyTensor's rewrites would otherwise hash."""
    matrices = (
        v for v in ancestors(graphs) if isinstance(v, Constant) and getattr(v, "ndim", 0) > 1
    )
    return {var: var.type() for var in matrices if var.data.size > _LARGE}


def stretched(data: Variable, rv: Variable) -> Variable:
    """Observations with an axis of length one, repeated along it as the variable's shape asks."""
    pairs = zip(data.type.shape, rv.type.shape, strict=False)
    repeats = [own == 1 and declared != 1 for own, declared in pairs]
    if isinstance(rv.type, XTensorType) or data.ndim != rv.ndim or not any(repeats):
        return data
    lengths = [(rv if repeat else data).shape[axis] for axis, repeat in enumerate(repeats)]
    return broadcast_to(data, lengths)


def any_length(density: Variable, value: Variable) -> Variable:
    """Drop PyMC's broadcast to the declared size, so that the data alone set the number of rows."""
    if density.owner and isinstance(density.owner.op, Alloc):
        inner = density.owner.inputs[0]
        if inner.type.ndim == density.type.ndim and value in ancestors([inner]):
            return inner
    return density
