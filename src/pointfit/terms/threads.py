"""Runs blocks of rows on all cores, with BLAS held to one thread meanwhile."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from pointfit.model.building import SharedContext, silently
from pointfit.numerics.types import Matrix

_LOCKED = 500  # `@` keeps the interpreter's lock if its result has no more entries than this
_LONG = 4096
_WORTH_THREADS = 2e9  # floating-point operations in one call


class _Grant(NamedTuple):
    """The cores that BLAS had at first, and whether it is now held to one."""

    cores: int
    is_held: bool


_granted: ContextVar[_Grant | None] = ContextVar("pointfit_cores", default=None)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_process_limit = SharedContext(lambda: _blas().limit(limits=1))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context in which BLAS leaves the other cores to us. Each working thread must enter it.

    OpenBLAS has one limit for the process, which the last thread to leave restores. MKL and
    OpenMP have one for each thread.
    """
    with _process_limit, _blas().limit(limits=1):
        yield


@contextmanager
def threads_for(work: float) -> Iterator[None]:
    """Holds BLAS to one thread, unless its largest call takes this much `work` to repay more.

    NumPy and SciPy each have a pool whose threads spin between calls. Small calls that alternate
    between the two can take fifty times as long as on one thread. Blocks of rows keep their cores,
    and a costly call within this block gets its threads back.
    """
    granted, is_held = _granted.get(), work <= _WORTH_THREADS
    was_held = granted is not None and granted.is_held
    if is_held == was_held or (cores := usable_cores()) < 2:
        yield
        return
    token = _granted.set(_Grant(cores, is_held))
    try:
        with one_blas_thread() if is_held else _blas().limit(limits=cores):
            yield
    finally:
        _granted.reset(token)


@cache
def _allowed_cores() -> int:
    """BLAS counts the machine's cores, and does not see a container's quota."""
    return joblib.cpu_count()


def usable_cores() -> int:
    """As many as BLAS would use, so that the user's limits on threads hold for us too."""
    if (granted := _granted.get()) is not None:
        return granted.cores
    wanted = max((library.num_threads for library in _blas().lib_controllers), default=1)
    return min(wanted, _allowed_cores())


@cache
def _pool(process: int, cores: int) -> ThreadPoolExecutor:
    """A pool does not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(cores, thread_name_prefix="pointfit")


def in_parallel[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """The results in order, so that sums do not depend on the number of cores."""
    nested = threading.current_thread() is not threading.main_thread()
    if len(items) < 2 or nested or usable_cores() < 2:
        yield from map(function, items)
        return

    def run(item: T) -> R:
        with np.errstate(all="ignore"), silently(), one_blas_thread():
            return function(item)

    pool = _pool(os.getpid(), usable_cores())
    with one_blas_thread():
        yield from pool.map(run, items)


def cross_product(a: Matrix, b: Matrix) -> Matrix:
    """`a.T @ b` for a vector or matrix `a`, computed so that other threads can run meanwhile."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or len(b) < _LONG:
        return a.T @ b
    if a.flags.forc and b.flags.forc:
        return np.dot(a.T, b)
    # `np.dot` would copy these, so make the result of `@` larger: one for each stack of rows.
    stacks = _LOCKED // max(a[0].size * b.shape[1], 1) + 1
    length = len(b) // stacks
    left, right = (own[: stacks * length].reshape(stacks, length, -1) for own in (a, b))
    rest = a[stacks * length :].T @ b[stacks * length :]
    return (left.mT @ right).sum(0).reshape(rest.shape) + rest
