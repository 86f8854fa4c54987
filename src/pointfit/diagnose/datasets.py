"""Labelled estimates, errors and bounds, with the large Deterministics computed on first use."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from pointfit.diagnose.reml import RemlCovariance
from pointfit.diagnose.solution import Reading, Solution
from pointfit.model.inputs.labels import as_dataset
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array
from pointfit.optimize.first_point import fixed_values
from pointfit.terms.base import Term

LARGE, _LARGE_BESIDE_EFFECTS = 1000, 100  # values of a Deterministic
_TINY_ERROR = 1e-12  # of the estimate, or of 1 if that is more: an error that may be only rounding
_SMALL_STEP = 1e-2  # in standard errors: over it, anything smooth is linear


class _Deferred(BackendArray):
    def __init__(self, compute: Callable[[], Array], shape: tuple[int, ...]) -> None:
        self.compute, self.shape, self.dtype = compute, shape, np.dtype(float)

    def __getitem__(self, key: Any) -> Any:
        def pick(index: Any) -> Array:
            with np.errstate(all="ignore"):
                return np.array(self.compute().reshape(self.shape)[index])

        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, pick
        )

    def __deepcopy__(self, memo: Any) -> "_Deferred":
        return self

    def __reduce__(self) -> Any:
        return indexing.NumpyIndexingAdapter, (self.compute().reshape(self.shape),)


def exact_if_constant(solution: Solution, term: Term, found: Reading) -> Reading:
    """No error for what is constant but for rounding, such as a correlation matrix's diagonal.

    Its slope is rounding too, so it does not predict how the value changes. Small units do not
    pass for that.
    """
    tiny = np.flatnonzero(
        (found.se > 0) & (found.se < _TINY_ERROR * np.maximum(np.abs(found.estimate), 1))
    )
    if not len(tiny):
        return found
    some = term.take(tiny) if term.takes_cheaply else term
    rows = slice(None) if term.takes_cheaply else tiny
    steps = _SMALL_STEP * solution.covariance.draw(np.random.default_rng(0), 4)
    change = (some.rows_of_many(solution.x + steps) - some.rows_of_many(solution.x - steps)) / 2
    expected = (some.jacobian(solution.x) @ steps.T).T
    is_noise = np.linalg.norm(change - expected, axis=0) > np.linalg.norm(expected, axis=0) / 2
    se = found.se.copy()
    se[tiny[is_noise[rows]]] = 0
    return found._replace(se=se)


class Readings(Mapping[str, Reading]):
    """Each reported variable's reading under one covariance, computed once."""

    def __init__(self, solution: Solution, spread: FactoredCovariance | None = None) -> None:
        self.solution, self.covariance = solution, spread
        self._held = fixed_values(solution.problem)
        self._known: dict[str, Reading] = {}

    def __iter__(self) -> Any:
        return iter(self.solution.problem.reported)

    def __len__(self) -> int:
        return len(self.solution.problem.reported)

    def __getitem__(self, name: str) -> Reading:
        if name not in self._known:
            term = self.solution.problem.quantity(name)
            found = exact_if_constant(
                self.solution, term, self.solution.variable(name, self.covariance)
            )
            if name in self._held:
                found = Reading(*(np.array(part) for part in found))
                for position, value in self._held[name].items():
                    for part, exact in zip(found, (value, 0.0, False, False, False), strict=True):
                        part[position] = exact
            self._known[name] = found
        return self._known[name]

    def dataset(self, field: str) -> xr.Dataset:
        problem = self.solution.problem

        # Each error of a function of integrated effects may take a solve.
        most = _LARGE_BESIDE_EFFECTS if len(problem.objective.latent.coordinates) else LARGE

        def is_large(name: str) -> bool:
            return name not in problem.graph.unknowns and problem.parameters.axes[name].size > most

        return labelled(self.solution, lambda name: getattr(self[name], field), is_large)


def labelled(
    solution: Solution, compute: Callable[[str], Array], deferred: Callable[[str], bool]
) -> xr.Dataset:
    problem = solution.problem

    def later(name: str) -> Any:
        @cache
        def values() -> Array:
            problem.binding.verify()
            return compute(name)

        return indexing.LazilyIndexedArray(_Deferred(values, problem.parameters.axes[name].shape))

    arrays = {n: later(n) if deferred(n) else np.array(compute(n)) for n in problem.reported}
    return as_dataset(problem.parameters.axes, arrays)


def degrees(solution: Solution) -> xr.Dataset | None:
    """Satterthwaite's degrees of freedom for each value of a REML fit, computed on first use."""
    if not isinstance(errors := solution.errors, RemlCovariance):
        return None
    return labelled(
        solution, lambda n: errors.degrees(solution.problem.quantity(n)), lambda _: True
    )


def bounds(solution: Solution) -> tuple[xr.Dataset, xr.Dataset]:
    support = cache(lambda name: solution.problem.interval_limits(name, solution.x))
    problem = solution.problem

    def deferred(name: str) -> bool:
        """Whatever is deferred checks the large arrays anew, which costs more than these bounds."""
        return not (problem.binding.watched and name in problem.graph.unknowns)

    lower = labelled(solution, lambda name: support(name)[0], deferred)
    return lower, labelled(solution, lambda name: support(name)[1], deferred)
