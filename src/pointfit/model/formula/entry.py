"""The argument `model`, which may be Bambi's."""

import sys

import pymc as pm

from pointfit.errors import ModelError
from pointfit.model.building import building
from pointfit.model.formula.design import DESIGNS
from pointfit.model.structure import model_in_use, read_model


def pymc_model(model: object, data: object = None) -> pm.Model:
    """The model to fit. A Bambi model is left as it is, built or not."""
    bambi = sys.modules.get("bambi")  # optional, and whoever has such a model has imported it
    if bambi is None or not isinstance(model, bambi.Model):
        return model_in_use(model)
    if data is not None:
        raise ModelError("A Bambi model holds its own data. Build another on the new frame.")
    from pointfit.model.formula.builder import build

    with building():
        built, design = build(model)
    DESIGNS[read_model(built)] = design
    return built
