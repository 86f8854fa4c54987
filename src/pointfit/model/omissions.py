"""The terms that PyMC leaves out of two of its densities, which an observed variable needs.

For integrated effects the mass of any density is computed. That cannot be done for data: a user's
own density may be a composite likelihood, which is not meant to have a mass of one.
"""

from functools import singledispatch

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import CARRV, ICARRV
from pytensor.graph.op import Op
from pytensor.tensor import TensorVariable

import pointfit.tolerances as tol


@singledispatch
def omitted(op: Op, *parameters: TensorVariable) -> TensorVariable | None:
    """What must be added to PyMC's log density of one draw."""
    return None


def _degrees(neighbours: TensorVariable) -> TensorVariable:
    return neighbours.sum(-1).astype("float64")


@omitted.register
def _(op: CARRV, mean: TensorVariable, neighbours: TensorVariable, *_: object) -> TensorVariable:
    return pt.log(_degrees(neighbours) / (2 * np.pi)).sum(-1) / 2


@omitted.register
def _(op: ICARRV, neighbours: TensorVariable, sigma: TensorVariable, *_: object) -> TensorVariable:
    """Half the log pseudo-determinant, and the Jacobian of the sum that PyMC constrains."""
    degrees = _degrees(neighbours)
    values = pt.linalg.eigh(pt.diag(degrees) - neighbours)[0]
    logs = pt.switch(values > tol.ZERO_IN_A_LAPLACIAN, pt.log(values / (2 * np.pi)), 0)
    rank = pt.sum(values > tol.ZERO_IN_A_LAPLACIAN)
    return (logs.sum() + pt.log(degrees.size.astype("float64"))) / 2 - rank * pt.log(sigma)
