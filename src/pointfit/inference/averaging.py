"""The mean of a response that has no formula for it, as a smooth function of the parameters."""

import numpy as np
from scipy import special

import pointfit.tolerances as tol
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.model.simulation.forecast import Forecast
from pointfit.numerics.types import Array, Derivatives, Matrix, dense, scale_rows, summing_matrix
from pointfit.objective.assembly import factory_for
from pointfit.terms.base import Term

_STRATA = 400
_MOST_ROWS = 10_000
_SHORTEST_TAIL = 50  # draws, for an estimate of that index
_SUSPECTS = 8  # columns whose tails are measured
MOST_DRAWN = 20_000_000  # values held at once, over all rows
_DRAWS_IN_STRATUM = (11, 1001)  # odd, so that each has a middle one


def has_no_mean(draws: Array) -> bool:
    """By Hill's estimate of the tail index, for the columns whose largest draw stands out most."""
    sizes = np.abs(np.subtract(draws, draws[0], dtype=float))
    suspects = np.argsort(sizes.mean(0) / (sizes.max(0) + 1e-300))[:_SUSPECTS]
    for column in draws.T[suspects].astype(float):
        distances = np.sort(np.abs(column - np.median(column)))
        length = int(min(3 * np.sqrt(len(column)), np.count_nonzero(distances) / 10))
        if length >= _SHORTEST_TAIL:
            tail = np.log(distances[-length:])
            if np.mean(tail - tail[0]) > tol.HEAVIEST_TAIL:
                return True
    return False


class SimulatedMean(Term):
    """Draws at the estimate, pooled into equally likely strata, and reweighted for other values.

    Drawing again at each value would add noise as large as the standard error that is wanted.
    """

    def __init__(self, solution: Solution, forecast: Forecast, rng: np.random.Generator) -> None:
        moving_support = any(
            active.breakpoint.kind == "inequality" and active.breakpoint.is_likelihood
            for active in solution.maximum.active_set
        )
        if forecast.is_multivariate or forecast.period or moving_support:
            raise ModelError(
                f'`{forecast.name}` has no formula for its mean. Use kind="observation".'
            )
        if forecast.size > _MOST_ROWS:
            raise ModelError(
                f"The mean of `{forecast.name}` is simulated, and takes at most {_MOST_ROWS:,} "
                "rows at a time."
            )
        parameters, self.count = solution.problem.parameters, forecast.size
        each = int(np.clip(MOST_DRAWN // (_STRATA * self.count), *_DRAWS_IN_STRATUM))
        sampler = forecast.sampler(_STRATA * each, centred=True)
        draws = forecast.draw(sampler, parameters.values(solution.x), rng)
        if has_no_mean(draws):
            raise ModelError(
                f"`{forecast.name}` has so heavy a tail that its mean is infinite or cannot be "
                'simulated. Use kind="observation", or pf.derive.'
            )
        self.mc_error = draws.std(0) / np.sqrt(len(draws))
        self.is_positive = bool(draws.min() >= 0)
        strata = np.sort(draws, axis=0).reshape(_STRATA, each, self.count)
        middles = strata[:, each // 2].reshape(_STRATA, *forecast.shape)
        self._means = strata.mean(1)
        self._density = factory_for(forecast.binding, parameters).term(forecast.density(middles))
        self._at_estimate = self._density.rows(solution.x)
        self._adding = summing_matrix(np.tile(np.arange(self.count), _STRATA), self.count)
        self.size, self.depends = self._density.size, self._density.depends

    def _shares(self, x: Array) -> Array:
        ratios = self._density.rows(x) - self._at_estimate
        return special.softmax(ratios.reshape(*x.shape[:-1], _STRATA, self.count), axis=-2)

    def _pulls(self, x: Array) -> Array:
        """The slope of each row's mean in the log density of each of its strata."""
        return self._shares(x) * (self._means - self.rows(x))

    def rows(self, x: Array) -> Array:
        if x.ndim > 1:
            return np.array([self.rows(point) for point in x])
        return (self._shares(x) * self._means).sum(0)

    def jacobian(self, x: Array) -> Matrix:
        return self._adding @ scale_rows(self._density.jacobian(x), self._pulls(x).ravel())

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        weights = np.ones(self.count) if weights is None else weights
        value, cotangents = weights @ self.rows(x), (self._pulls(x) * weights).ravel()
        found = self._density.evaluate(x, order, cotangents, basis)._replace(value=value)
        if order < 2:
            return found
        scores = self._density.jacobian(x)
        scores = dense(scores if basis is None else scores @ basis)
        scores -= self._adding.T @ (self._adding @ scale_rows(scores, self._shares(x).ravel()))
        return found._replace(hessian=found.hessian + scores.T @ scale_rows(scores, cotangents))
