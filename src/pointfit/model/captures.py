"""Refuses a scan whose step function has captured a random variable of the model.

PyTensor then copies the variable into the step, where it is drawn anew from its prior. PyMC cannot
replace it by a value, so a Potential would be random, and would not depend on the parameter.
"""

import pymc as pm
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pointfit.errors import ModelError, listing


def reject_captured_variables(model: pm.Model) -> None:
    graphs = ancestors([*model.basic_RVs, *model.potentials])
    scans = (var.owner for var in graphs if var.owner and isinstance(var.owner.op, Scan))
    generators = {var for node in scans for var in node.inputs if isinstance(var.type, RandomType)}
    if names := [f"`{rv.name}`" for rv in model.basic_RVs if generators & set(rv.owner.inputs)]:
        raise ModelError(
            f"The step function of a scan uses {listing(names)} from outside, so PyTensor would "
            "draw new values at each step. Pass whatever depends on a random variable in "
            "`non_sequences`; `strict=True` checks that."
        )
