"""From the user's model, request and data to a problem."""

from collections.abc import Mapping
from typing import Any

import pymc as pm

from pointfit.errors import ModelError
from pointfit.graph.binding import bind
from pointfit.objective.problem import Problem, reading_data
from pointfit.objective.request import Request


def pose(
    model: pm.Model | None, request: Request, data: Mapping[str, Any], transformed: bool = True
) -> Problem:
    if model is not None and not isinstance(model, pm.Model):
        raise ModelError(f"A pymc.Model is needed, not a {type(model).__name__}.")
    with reading_data():
        binding = bind(pm.modelcontext(model), data, transformed)
    return Problem(binding, request)
