"""The distribution function of each step of a series, given the steps before it.

PyMC derives a series' density by solving each step for its random input, given the observed past.
The same derivation gives any other function of that input, if the input's "density" is made to be
that function. Whatever Jacobian PyMC adds is found by a further derivation with a function of zero.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logcdf, _logprob
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from pointfit.model.evaluation.evaluator import Evaluator
from pointfit.model.rewrites import remade
from pointfit.model.simulation.forecast import flattened, has_loop

type Reading = Callable[..., TensorVariable]


class _Probe(RandomVariable):
    """Stands in for a scalar random variable, with `reading` as its density. It is never drawn."""

    __props__ = (*RandomVariable.__props__, "source", "reading")

    def __init__(self, source: RandomVariable, reading: Reading) -> None:
        super().__init__(name=source.name, signature=source.signature, dtype=source.dtype)
        self.source, self.reading = source, reading


@_logprob.register(_Probe)
def _read(
    op: _Probe,
    values: list[Variable],
    rng: Variable,
    size: Variable,
    *parameters: Variable,
    **_: object,
) -> TensorVariable:
    return op.reading(op.source, values[0], rng, size, *parameters)


def _at_most(op: RandomVariable, value: TensorVariable, *inputs: Variable) -> TensorVariable:
    return _logcdf(op, value, *inputs)


def _less(op: RandomVariable, value: TensorVariable, *inputs: Variable) -> TensorVariable:
    return _logcdf(op, value - 1, *inputs)


def _nothing(op: RandomVariable, value: TensorVariable, *inputs: Variable) -> TensorVariable:
    return pt.zeros_like(value, dtype="float64")


def _probed(graphs: list[Variable], reading: Reading) -> list[Variable]:
    def swap(old: Variable, new: Variable) -> Variable:
        op, node = new.owner.op, new.owner
        if node not in made:
            made[node] = node
            if isinstance(op, RandomVariable) and not op.ndim_supp:
                made[node] = _Probe(op, reading).make_node(*node.inputs)
            elif isinstance(op, Scan):
                body = op.fgraph.unfreeze()
                loop = Scan(body.inputs, _probed(body.outputs, reading), op.info, mode=op.mode)
                made[node] = loop.make_node(*node.inputs)
        return made[node].outputs[new.index]

    made: dict[Apply, Apply] = {}
    return remade(graphs, swap)


def _derived(series: Variable, value: TensorVariable, values: Evaluator) -> TensorVariable:
    """PyMC's derivation, which is given a start and the loop that follows it one at a time."""
    op, inputs = series.owner.op, series.owner.inputs
    if isinstance(op, DimShuffle) and sorted(op.shuffle) == list(range(series.ndim)):
        inner = value.dimshuffle(np.argsort(op.shuffle).tolist())
        return _derived(inputs[0], inner, values).dimshuffle(op.shuffle)
    if not (isinstance(op, Join) and has_loop([series])):
        return pm.logp(series, value, warn_rvs=False)
    known: dict[Variable, Variable] = {}
    found, start = [], 0
    for part in inputs:
        end = start + values.shape(part)[op.axis]
        own, start = value[(slice(None),) * op.axis + (slice(start, end),)], end
        given = remade([part], lambda old, new: known.get(old, new))[0]
        found.append(_derived(given, own, values))
        while isinstance(part.owner.op, DimShuffle) and not part.owner.op.drop:
            order = list(part.owner.op.new_order)
            kept = [order.index(axis) for axis in range(part.owner.inputs[0].ndim)]
            part, own = (
                part.owner.inputs[0],
                pt.specify_broadcastable(own, *part.owner.op.augment).dimshuffle(kept),
            )
        known[part] = pt.specify_shape(own, part.type.shape)
    return pt.concatenate(found, op.axis)


def one_step_logcdf(rv: Variable, value: TensorVariable, values: Evaluator) -> list[Variable]:
    """log P(Y_t < y_t | past) and log P(Y_t <= y_t | past); just one if the series is continuous.

    `values` has the data and parameters, which set the lengths of the parts of the series.
    """
    flat = flattened(rv)

    def derived(reading: Reading) -> TensorVariable:
        return _derived(_probed([flat], reading)[0], value, values)

    if value.dtype.startswith("int"):
        return [derived(_less), derived(_at_most)]
    return [derived(_at_most) - derived(_nothing)]
