"""From the user's model, request and data to a problem."""

import sys
from collections.abc import Mapping
from typing import Any

import pymc as pm

from pointfit.errors import ModelError
from pointfit.graph.binding import bind
from pointfit.objective.problem import Problem, reading_data
from pointfit.objective.request import Request


def _is_on_dask(values: Any) -> bool:
    """Dask is optional, and whoever has made a collection has imported it."""
    dask = sys.modules.get("dask")
    return dask is not None and dask.is_dask_collection(values)


def pose(
    model: pm.Model | None, request: Request, data: Mapping[str, Any], transformed: bool = True
) -> Problem:
    if model is not None and not isinstance(model, pm.Model):
        raise ModelError(f"A pymc.Model is needed, not a {type(model).__name__}.")
    model = pm.modelcontext(model)
    if any(map(_is_on_dask, data.values())):
        from pointfit.objective.partitioned.problem import pose_partitioned

        return pose_partitioned(model, request, data, transformed)
    with reading_data():
        binding = bind(model, data, transformed)
    return Problem(binding, request)
