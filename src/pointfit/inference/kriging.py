"""New rows of a Gaussian vector, such as a marginal process, given the fitted rows.

The model's own mean and covariance are evaluated on the fitted rows followed by two copies of the
new ones. Two copies share all but their noise, so their covariance is that of the process alone.
"""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import MvNormalRV
from scipy import linalg

from pointfit.diagnose.solution import Solution
from pointfit.inference.quantities import Quantity
from pointfit.inference.uncertainty import Uncertainty, table, wald_interval
from pointfit.model.building import building
from pointfit.model.simulation.forecast import Forecast
from pointfit.model.simulation.new_table import NewTable
from pointfit.numerics.types import Array
from pointfit.objective.assembly import factory_for

_BLOCK = 300  # new rows at a time; their covariance grows as the square


def kriged(
    solution: Solution,
    rows: NewTable,
    forecast: Forecast,
    using: Uncertainty,
    ci_prob: float,
    has_noise: bool,
) -> pd.DataFrame | None:
    """None unless the variable is one normal vector, whose covariance the new data decide."""
    is_vector = forecast.new_axes == [0] and len(forecast.shape) == 1
    if not (is_vector and isinstance(forecast.distribution, MvNormalRV)) or forecast.new_groups:
        return None
    if {*rows.given, *map(rows.copies.get, rows.given)}.isdisjoint(
        ancestors(forecast.parameters[1:])
    ):
        return None
    blocks = []
    for block in np.split(np.arange(forecast.size), range(_BLOCK, forecast.size, _BLOCK)):
        joined = Forecast(rows.after_the_fitted(np.tile(block, 2)), forecast.name, frozenset())
        if (found := _conditional(solution, joined, len(block), using, has_noise)) is None:
            return None
        blocks.append(found)
    estimate, se = np.hstack(blocks)
    line = np.full(forecast.size, np.inf)
    interval = wald_interval(estimate, se, (-line, line), ci_prob)
    testable = (np.zeros(forecast.size),) * 2 if has_noise else (-line, line)
    return table(forecast.labels(forecast.shape), estimate, se, interval, testable)


def _conditional(
    solution: Solution, joined: Forecast, count: int, using: Uncertainty, has_noise: bool
) -> Array | None:
    """The estimates and their errors, which include those of the parameters."""
    problem = solution.problem
    y = problem.binding.inputs[problem.graph.observed[joined.name].value]
    if joined.size != len(y) + 2 * count:
        return None
    old, new, copy = slice(len(y)), slice(len(y), -count), slice(-count, None)
    mean, covariance = joined.parameters
    matrix = joined.binding.evaluator(problem.parameters.values(solution.x)).value(covariance)
    if not np.allclose(matrix[new, old], matrix[copy, old], 1e-9, 1e-9 * matrix.max()):
        return None  # it goes by the rows' positions, and new ones have none
    whitened = linalg.solve_triangular(
        np.linalg.cholesky(matrix[old, old]), matrix[old, new], lower=True
    )
    variance = matrix[new, new if has_noise else copy].diagonal() - (whitened**2).sum(0)
    with building():
        mean = pt.broadcast_to(mean, (joined.size,))
        weights = pt.linalg.solve(covariance[old, old], y - mean[old], assume_a="pos")
        graph = mean[new] + covariance[new, old] @ weights
    term = factory_for(joined.binding, problem.parameters).term(graph)
    quantity = Quantity(solution, joined.labels((count,)), term).within(-np.inf, np.inf)
    estimate, se, *_ = using.assess(quantity, using.ci_prob)
    return np.array([estimate, np.sqrt(se**2 + np.maximum(variance, 0))])
