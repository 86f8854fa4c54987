"""Spreads the refits of a fit in memory over the workers of a Dask client."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pointfit.diagnose.solution import Solution
from pointfit.inference.refits import Refits
from pointfit.inference.resampling import Job, Scheme
from pointfit.maximisation import refit
from pointfit.model.building import pytensor_lock
from pointfit.model.inputs.packing import pack, unpack
from pointfit.objective.problem import Problem


def client_for(solution: Solution) -> Any:
    """The client that is Dask's scheduler, if any. Rows that are on Dask use it by themselves."""
    # From inside a task, waiting for other tasks could leave no thread to run them.
    nested = threading.current_thread() is not threading.main_thread()
    if "distributed" not in sys.modules or nested or solution.problem.is_partitioned:
        return None
    from dask.base import get_scheduler

    return getattr(get_scheduler(), "__self__", None)


@dataclass
class _Replica:
    """The scheme as a worker holds it: sent as bytes, and built again on first use."""

    packed: bytes

    def __reduce__(self) -> tuple[type["_Replica"], tuple[bytes]]:
        return _Replica, (self.packed,)

    @cached_property
    def scheme(self) -> Scheme:
        binding, parameters, request, x, initial, kind, settings = unpack(self.packed)
        solution = refit(Problem(binding, request, parameters), x, initial).solution("A refit")
        # The very same point, so that a seed simulates the very same data.
        return kind(replace(solution, maximum=replace(solution.maximum, x=x)), *settings)


def _run(job: Job, replica: _Replica) -> Refits:
    with np.errstate(all="ignore"):
        with pytensor_lock:
            scheme = replica.scheme
        with nullcontext() if scheme.is_stateless else pytensor_lock:
            return scheme.run(job)


def on_workers(client: Any, scheme: Scheme, jobs: Sequence[Job]) -> Iterator[Refits]:
    """Each job's refits, in order. The model and data go once to each worker."""
    solution, problem = scheme.solution, scheme.solution.problem
    state = problem.request, solution.maximum.x, solution.initial, type(scheme), scheme.settings
    replica = client.submit(_Replica, pack(problem.binding, problem.parameters, *state), pure=False)
    for future in client.map(_run, jobs, replica=replica, pure=False):
        yield future.result()
