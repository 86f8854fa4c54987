"""The values that discrete unknowns can take, found by adding up their prior mass."""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np
from pytensor.graph.basic import Variable

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.model.inputs.binding import Binding
from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array

MOST_STATES = 5000


def discrete_supports(
    binding: Binding, parameters: Parameters, names: list[str]
) -> dict[str, list[int] | None]:
    """For each variable, the values that some element can take for some state of its parents.

    None if they are too many to list.
    """
    graph, supports = binding.graph, dict[str, list[int] | None]()
    points = [parameters.values(x) for x in parameters.generic_points(1)]
    points.append(parameters.values(parameters.start))
    for name in names:
        parents = [n for n in graph.unknowns_behind([graph.densities[name]]) if n in supports]
        values, found = [graph.unknowns[parent].value for parent in parents], set[int]()
        given_by = [own for parent in parents if (own := supports[parent]) is not None]
        if len(given_by) < len(parents):
            supports[name] = None
            continue
        is_long = False
        for state in product(*given_by):
            given = {
                v: np.full(parameters.idle[v].shape, k) for v, k in zip(values, state, strict=True)
            }
            tries = (_possible(binding, name, {**p, **binding.inputs, **given}) for p in points)
            own_values = next((own for own in tries if own != set()), set())
            is_long, found = is_long or own_values is None, found | (own_values or set())
        if is_long:
            supports[name] = None
            continue
        # A sum of several parents can take values between those that equal parents give.
        supports[name] = (
            list(range(min(found), max(found) + 1)) if parents and found else sorted(found)
        )
        if not found:
            raise ModelError(
                f"No possible value of `{name}` was found, so it cannot be summed out."
            )
    return supports


def _possible(binding: Binding, name: str, point: Mapping[Variable, Array]) -> set[int] | None:
    own, density = binding.graph.unknowns[name], binding.graph.densities[name]
    start = point[own.value]

    def log_mass(k: int) -> Array:
        values = binding.evaluator({**point, own.value: np.full(start.shape, k)})
        return np.nan_to_num(values.value(density), nan=-np.inf, neginf=-np.inf)

    centre = int(start.min())
    if any(np.isfinite(log_mass(centre + side * 2 * MOST_STATES)).any() for side in (-1, 1)):
        return None
    return _scan(log_mass, centre, np.shape(log_mass(centre)) == start.shape)


def _scan(log_mass: Callable[[int], Array], centre: int, is_elementwise: bool) -> set[int]:
    """Step outwards until both ends are impossible and each element's mass adds up to one."""
    found, mass = set[int](), np.zeros(())
    for distance in range(2 * MOST_STATES):
        ends = {k: log_mass(k) for k in {centre - distance, centre + distance}}
        possible = {k for k, own in ends.items() if np.isfinite(own).any()}
        found, mass = found | possible, mass + sum(map(np.exp, ends.values()))
        is_whole = np.all(mass > 1 - tol.MISSING_MASS) if is_elementwise else bool(found)
        if is_whole and not possible:
            break
    return found
