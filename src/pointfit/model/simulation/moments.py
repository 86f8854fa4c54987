"""The graph of a distribution's mean, for finding out what moves it."""

from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.moments.means import mean
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pointfit.model.building import building
from pointfit.model.evaluation.operations import passes_through


def underlying_mean(rv: Variable) -> Variable | None:
    """The mean; or, if censoring or the like hides it, that of the distribution underneath."""
    while passes_through(rv.owner):
        rv = rv.owner.inputs[0]
    try:
        with building():
            return mean(rv)
    except (NotImplementedError, UndefinedMomentException):
        inner = [
            source
            for source in rv.owner.inputs
            if source.owner and isinstance(source.owner.op, RandomVariable | SymbolicRandomVariable)
            if hasattr(source.type, "ndim") and source.name is None
        ]
        return underlying_mean(inner[0]) if len(inner) == 1 else None
