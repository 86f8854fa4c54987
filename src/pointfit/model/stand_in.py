"""A PyMC model of one flat vector whose density is a Python function, for PyMC's own algorithms."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.transform import freeze_model
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pointfit.model.building import building, letting_others_build
from pointfit.numerics.types import Array

type Density = Callable[[Array], tuple[float, Array]]  # the value and its gradient

_current: ContextVar[Density] = ContextVar("pointfit_density")


class _Density(Op):
    __props__ = ()

    def make_node(self, w: Variable) -> Apply:  # type: ignore[override]
        return Apply(self, [w], [pt.dscalar(), w.type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        with letting_others_build():
            value, outputs[1][0] = _current.get()(inputs[0])
        outputs[0][0] = np.asarray(value, float)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]


@lru_cache(maxsize=64)
def _model(size: int, thread: int) -> pm.Model:
    """One for each thread, since a model keeps its compiled functions and their storage."""
    with pm.Model(model=None) as model:
        pm.Potential("density", _Density()(pm.Flat("w", shape=size))[0])  # type: ignore[index]
    return freeze_model(model)


@contextmanager
def standing_in(density: Density, size: int) -> Iterator[pm.Model]:
    """The model, whose one variable `w` has this density for as long as the block lasts."""
    token = _current.set(density)
    try:
        with building():
            yield _model(size, threading.get_ident())
    finally:
        _current.reset(token)
