"""Metropolis within Gibbs for a model with effects, in coordinates that remove its funnel.

With m and R the mode and covariance root of the effects given the other parameters theta, write

    u = m(theta) + R(theta) e,      p(theta, e) = p(theta, u) det R(theta).

Under the posterior, e is nearly standard normal whatever theta is. A sweep proposes theta from its
marginal with e held, and then new e for each independent group. Both steps are accepted by the
exact density, so Laplace's error costs speed and never accuracy.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pointfit.inference.sampler.conditionals import Conditionals, Normals, conditionals
from pointfit.inference.sampler.diagnostics import Run
from pointfit.inference.sampler.independence import BURN_IN, IndependenceSampler, Offers
from pointfit.inference.sampler.mixture import log_student, log_sum
from pointfit.inference.sampler.target import Peak, Target
from pointfit.numerics.types import Array, summing_matrix
from pointfit.objective.restricted import on_evaluation
from pointfit.terms.base import span
from pointfit.terms.threads import in_parallel

_LINEAR_RANGE = 4.0  # SE of theta, beyond which a linear prediction is held
_LEAST_DF, _DF_PER_EFFECT = 6, 4  # of the t distribution that a group's proposals preserve
_LOW_ACCEPTANCE = 0.3  # of the effects, below which their steps are shortened
_WARM_UP, _WARM_CHAINS = 25, 8  # sweeps and chains of the effects alone, at the mode
_BLOCK_ENTRIES, _LONGEST_BLOCK = 2**18, 256  # of the approximations that are held at once
_IMPORTANCE_DRAWS = 16, 0.1  # of the effects for each theta: at least, and for each group
_CENTRAL = 0.9  # share of the proposals, at which the effects must have an approximation


@dataclass
class State:
    """By chain: theta's approximation, the standardised effects, and the density of each group."""

    normals: Normals
    noise: Array
    groups: Array
    points: Array


class Sweeps(NamedTuple):
    """By chain and step."""

    lp: Array
    moved: Array
    laplace: Array
    failed: Array


class EffectsSampler(IndependenceSampler):
    method = "Metropolis within Gibbs on the marginal"

    def __init__(
        self, target: Target, peaks: list[Peak], excluded: list[Peak], rng: np.random.Generator
    ) -> None:
        super().__init__(target, peaks, excluded)
        assert target.problem.integral is not None and target.problem.shear is None
        marginal, size = target.problem.integral.laplace, target.size
        self.given: Conditionals = conditionals(marginal, target.problem.unintegrated)
        self._adder = summing_matrix(self.given.group, self.given.count).tocsr()
        self._sizes = np.bincount(self.given.group)
        self._df = _LEAST_DF + _DF_PER_EFFECT * self._sizes
        self._block = int(np.clip(_BLOCK_ENTRIES // len(target.latent), 1, _LONGEST_BLOCK))
        self._block = self._block if self.given.batch > 1 else 1
        x = marginal.with_modes(self.points(np.zeros((1, size)))[0])
        basis = target.surface.push_forward(x, peaks[0].root)
        # The effects' modes at y = 0 and their slopes in y, to start Newton's method.
        self._modes, self._slopes = (
            x[target.latent],
            marginal.covariance(x, basis).root[target.latent],
        )
        self._centre = self.given.normals(x[None], None)
        self._step_length, self._error_slope = 1.0, np.zeros(size)
        self._warm_noise = self._warm_up(rng)
        self._error_slope = self._laplace_error()

    def _normals(self, y: Array) -> Normals:
        points = self.points(y)
        points[:, self.given.latent] = self._modes + _within_linear_range(y) @ self._slopes.T
        return self.given.normals(points, self._centre)

    def density(self, y: Array) -> Array:
        """Laplace's marginal, with the slope of its error."""
        blocks = [y[at : at + self._block] for at in range(0, len(y), self._block)]
        each = in_parallel if self.given.is_large else map
        found = np.concatenate(list(each(lambda own: self._normals(own).laplace, blocks)))
        return found + _within_linear_range(y) @ self._error_slope

    def _state(self, normals: Normals, noise: Array) -> State:
        points = self.given.placed(normals, noise)
        return State(normals, noise, self.given.by_group(points), points)

    def _warm_up(self, rng: np.random.Generator) -> Array:
        """Draws of the standardised effects at the mode. Also tunes the length of their steps."""
        noise = rng.standard_normal((_WARM_CHAINS, len(self.given.latent)))
        state = self._state(self._centre.take(np.zeros(_WARM_CHAINS, int)), noise)
        for _ in range(_WARM_UP):
            shortfall = self._move_effects(state, rng) - _LOW_ACCEPTANCE
            self._step_length = min(self._step_length * np.exp(2 * shortfall), 1.0)
        return state.noise

    def _laplace_error(self) -> Array:
        """The slope of the exact marginal less that of Laplace's, by Fisher's identity."""
        errors = []
        for y in np.vstack([np.eye(self.target.size), -np.eye(self.target.size)]):
            normals = self._normals(y[None])
            groups = self._state(normals.take(np.zeros(_WARM_CHAINS, int)), self._warm_noise).groups
            errors.append(groups.sum(1).mean() + normals.rest[0] - normals.laplace[0])
        ahead, behind = np.reshape(errors, (2, -1))
        return np.nan_to_num((ahead - behind) / 2, nan=0.0, posinf=0.0, neginf=0.0)

    def _squares(self, noise: Array) -> Array:
        """The squared length of each group's part."""
        return (self._adder @ np.square(noise).T).T

    def _by_effect(self, values: Array) -> Array:
        return values[:, self.given.group]

    def _move_effects(self, state: State, rng: np.random.Generator) -> float:
        """A Crank-Nicolson step that preserves a t distribution, for each group by itself.

        At full length it is nearly an independent draw. Returns the share that was accepted.
        """
        df, sizes, count = self._df, self._sizes, self.given.count
        before = df + self._squares(state.noise)
        scale = np.sqrt(before / rng.chisquare(df + sizes, before.shape))
        noise = self._step_length * self._by_effect(scale) * rng.standard_normal(state.noise.shape)
        noise += np.sqrt(1 - self._step_length**2) * state.noise
        offer, after = self._state(state.normals, noise), df + self._squares(noise)
        gain = (offer.groups - state.groups)[:, :count] + (df + sizes) / 2 * np.log(after / before)
        accepted = (gain + rng.standard_exponential(gain.shape) > 0) & (
            offer.groups[:, :count] < np.inf
        )
        moves, latent = self._by_effect(accepted), span(self.given.latent)
        state.noise = np.where(moves, noise, state.noise)
        state.points[:, latent] = np.where(moves, offer.points[:, latent], state.points[:, latent])
        state.groups[:, :count] = np.where(
            accepted, offer.groups[:, :count], state.groups[:, :count]
        )
        return float(moves.mean())

    def _sweeps(
        self, y: Array, log_q: Array, thin: int, kept: Array, rng: np.random.Generator
    ) -> Sweeps:
        """Chains that start at y[:, 0] and are offered the rest. Their draws go into `kept`."""
        chains, steps = log_q.shape[0], log_q.shape[1] - 1
        state = self._state(
            self._normals(y[:, 0]),
            rng.permutation(self._warm_noise)[np.arange(chains) % _WARM_CHAINS],
        )
        own_q, lp = log_q[:, 0].copy(), np.empty(kept.shape[:2])
        moved, failed = np.zeros((2, chains, steps), bool)
        laplace, length = np.empty((chains, steps)), max(self._block // chains, 1)
        for first in range(0, steps, length):
            block = slice(first, min(first + length, steps))
            normals = self._normals(np.concatenate(y[:, 1:][:, block].swapaxes(0, 1)))
            laplace[:, block] = normals.laplace.reshape(-1, chains).T
            failed[:, block] = self.given.has_failed(normals).reshape(-1, chains).T
            on_evaluation.get()()
            for at, step in enumerate(range(block.start, block.stop)):
                offer = self._state(
                    normals.take(slice(at * chains, (at + 1) * chains)), state.noise
                )
                gain = (
                    (offer.groups - state.groups).sum(1) + offer.normals.rest - state.normals.rest
                )
                gain += own_q - log_q[:, step + 1] + rng.standard_exponential(chains)
                go = moved[:, step] = (gain > 0) & np.isfinite(gain + offer.normals.laplace)
                state.normals.put(go, offer.normals.take(go))
                state.groups[go], state.points[go] = offer.groups[go], offer.points[go]
                own_q[go] = log_q[go, step + 1]
                self._move_effects(state, rng)
                draw, between = divmod(step + 1, thin)
                if not between and draw > BURN_IN:
                    kept[:, draw - BURN_IN - 1] = state.points
                    lp[:, draw - BURN_IN - 1] = state.groups.sum(1) + state.normals.rest
        return Sweeps(lp, moved, laplace, failed)

    def _chains(
        self, offers: Offers, shape: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Run, Array]:
        mixture, proposals, starts, _, thin = offers
        chains, steps = len(starts), len(proposals) // len(starts)
        y = np.hstack([starts[:, None], proposals.reshape(chains, steps, -1)])
        log_q = mixture.log_density(np.concatenate(y)).reshape(chains, -1)
        points = np.empty((*shape, self.target.problem.parameters.size))
        width = 1 if self.given.is_large else chains
        batches = [slice(at, at + width) for at in range(0, chains, width)]

        def sweeps(job: tuple[slice, np.random.Generator]) -> Sweeps:
            batch, own = job
            return self._sweeps(y[batch], log_q[batch], thin, points[batch], own)

        jobs = list(zip(batches, rng.spawn(len(batches)), strict=True))
        found = Sweeps(*map(np.concatenate, zip(*in_parallel(sweeps, jobs), strict=True)))
        is_central = log_q[:, 1:] > np.quantile(log_q, 1 - _CENTRAL)
        has_failed = found.failed[is_central].any()
        problems = ["the effects have no mode at some proposals"] if has_failed else []
        acceptance = {"acceptance": float(found.moved.mean())}
        run = Run(self.method, points, {"lp": found.lp}, acceptance, problems)
        return run, found.laplace.ravel() + _within_linear_range(proposals) @ self._error_slope

    def unbiased_density(self, y: Array, rng: np.random.Generator) -> Array:
        """By importance sampling of each group's effects."""
        given, found = self.given, np.full(len(y), -np.inf)
        count = max(_IMPORTANCE_DRAWS[0], int(_IMPORTANCE_DRAWS[1] * given.count))
        for at, own in enumerate(y):
            if (normals := self._normals(own[None])).laplace[0] == -np.inf:
                continue
            scale = np.sqrt(self._df / rng.chisquare(self._df, (count, given.count)))
            noise = self._by_effect(scale) * rng.standard_normal((count, len(given.latent)))
            groups = self._state(normals.take(np.zeros(count, int)), noise).groups
            groups[:, : given.count] -= log_student(self._squares(noise), self._df, self._sizes)
            groups[np.isnan(groups)] = -np.inf
            found[at] = np.sum(log_sum(groups) - np.log(count)) + normals.rest[0]
        return found


def _within_linear_range(y: Array) -> Array:
    return np.clip(y, -_LINEAR_RANGE, _LINEAR_RANGE)
