"""Independence Metropolis. No proposal depends on the chain, so all are evaluated at once."""

from typing import NamedTuple

import numpy as np

from pointfit.inference.sampler.adaptation import Trial
from pointfit.inference.sampler.batches import values_at
from pointfit.inference.sampler.diagnostics import Run
from pointfit.inference.sampler.mixture import StudentMixture
from pointfit.inference.sampler.target import Peak, Target
from pointfit.numerics.types import Array

BURN_IN = 25  # draws; each chain starts at a point that importance resampling chose


class Offers(NamedTuple):
    """All the proposals of a run, chain after chain, and each chain's start with its density."""

    mixture: StudentMixture
    proposals: Array
    starts: Array
    start_log_p: Array
    thin: int  # proposals for each draw that is kept


class IndependenceSampler:
    """Proposals are made in coordinates y that are standard normal at the first of the `peaks`.

    Draws that are nearer to one of the `excluded` peaks than to those are rejected.
    """

    method = "independence Metropolis"

    def __init__(self, target: Target, peaks: list[Peak], excluded: list[Peak]) -> None:
        self.target, self.peaks, self.excluded = target, peaks, excluded

    def points(self, y: Array) -> Array:
        """The whole vector for each row; NaN for one that is not allowed."""
        z = self.peaks[0].z + y @ self.peaks[0].root.T
        points = self.target.lift(z)
        if self.excluded:
            kept, other = ([p.squares(z) for p in own] for own in (self.peaks, self.excluded))
            points[np.min(other, 0) < np.min(kept, 0)] = np.nan
        return points

    def density(self, y: Array) -> Array:
        """The log density that the proposals are adapted to, at each row."""
        return values_at(self.target.problem.objective, self.points(y))

    def unbiased_density(self, y: Array, rng: np.random.Generator) -> Array:
        """The log of an estimate of the density whose mean is exact."""
        return self.density(y)

    def run(
        self,
        mixture: StudentMixture,
        pilot: Trial,
        shape: tuple[int, int],
        thin: int,
        rng: np.random.Generator,
    ) -> tuple[Run, Array, Array]:
        """Chains and draws as in `shape`; also the proposals and their density."""
        count = shape[0] * (shape[1] + BURN_IN) * thin
        proposals, starts = mixture.draw(rng, count), pilot.resampled(rng, shape[0])
        offers = Offers(mixture, proposals, pilot.points[starts], pilot.log_p[starts], thin)
        run, log_p = self._chains(offers, shape, rng)
        return run, proposals, log_p

    def _chains(
        self, offers: Offers, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Run, Array]:
        """The run, and `density` at each proposal."""
        mixture, proposals, starts, start_log_p, thin = offers
        chains, steps = len(starts), len(proposals) // len(starts)
        y = np.vstack([proposals, starts])
        log_p = np.concatenate([self.density(proposals), start_log_p])
        ratios = (log_p - mixture.log_density(y)).tolist()
        slack = rng.standard_exponential(len(proposals)).tolist()
        states = np.array(
            [
                _chain(ratios, slack, len(proposals) + c, range(c * steps, (c + 1) * steps))
                for c in range(chains)
            ]
        )
        moved = states == np.arange(len(proposals)).reshape(states.shape)
        kept = states[:, (BURN_IN + 1) * thin - 1 :: thin]
        points = self.points(y[kept.ravel()]).reshape(*shape, -1)
        run = Run(self.method, points, {"lp": log_p[kept]}, {"acceptance": float(moved.mean())})
        return run, log_p[: len(proposals)]


def _chain(ratios: list[float], slack: list[float], state: int, offers: range) -> list[int]:
    """The state after each offer. `slack` is minus the log of a uniform number."""
    states = []
    for offer in offers:
        if ratios[offer] + slack[offer] > ratios[state]:
            state = offer
        states.append(state)
    return states
