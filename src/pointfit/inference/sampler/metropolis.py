"""The fast route: a proposal is adapted, and its run is kept only if the diagnostics pass."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.inference.sampler.adaptation import Probe, Trial, adapt, improved
from pointfit.inference.sampler.diagnostics import Run, coverage, gaps, mixing, objections
from pointfit.inference.sampler.effects import EffectsSampler
from pointfit.inference.sampler.independence import IndependenceSampler
from pointfit.inference.sampler.mixture import Component, StudentMixture, covering
from pointfit.inference.sampler.target import Peak, Target
from pointfit.numerics.types import Array

ATTEMPTS = 3  # each with a proposal fitted to the last, and twice the proposals for a draw
_FIRST_DF = 200.0
_MOST_THINNING = 24
_MARGIN = 2  # by which the thinning exceeds the least that the last trial would have passed with
_FEW_ROWS = 1000  # for which a proposal costs less than to diagnose and store a draw
_EFFECTIVE_PROPOSALS = {False: 1.1, True: 2.2}  # for each draw, by whether the rows are so few
_HOPELESS = 30  # effective draws for each step of thinning, below which more steps would not pay
_PROBES = 0.1, 400  # for each proposal of a run, and at least


class Proposal(NamedTuple):
    """A sampler, the mixture that was adapted for it, and that mixture's trial."""

    sampler: IndependenceSampler
    mixture: StudentMixture
    pilot: Trial
    rays: Array  # the directions in which to probe


class Rejection(NamedTuple):
    """Why the fast route failed, and the point, if any, that its proposals covered worst."""

    reason: str
    missed: Array


def proposal_from_peaks(
    target: Target, peaks: list[Peak], excluded: list[Peak], rng: np.random.Generator
) -> Proposal:
    if len(target.latent):
        sampler: IndependenceSampler = EffectsSampler(target, peaks, excluded, rng)
    else:
        sampler = IndependenceSampler(target, peaks, excluded)
    first, top = peaks[0], max(own.log_mass for own in peaks)
    inverse = np.linalg.inv(first.root)
    components = [
        Component(
            np.exp(own.log_mass - top), inverse @ (own.z - first.z), inverse @ own.root, _FIRST_DF
        )
        for own in peaks
    ]
    # Each coordinate moves alone, and with the others following as its covariance says.
    rays = np.vstack([inverse.T, first.root])
    return Proposal(sampler, *adapt(sampler.density, StudentMixture(components), rays, rng), rays)


def proposal_from_draws(last: Proposal, points: Array, rng: np.random.Generator) -> Proposal:
    """From chains that have followed a curved ridge, or explored one mode each.

    They need not have the right shares, since the importance weights set those.
    """
    sampler, first = last.sampler, last.sampler.peaks[0]
    z = np.concatenate(points)[:, sampler.target.surface.free]
    mixture = covering(np.linalg.solve(first.root, (z - first.z).T).T, first.root, rng)
    return Proposal(sampler, *adapt(sampler.density, mixture, last.rays, rng), last.rays)


def probe_count(proposals: int) -> int:
    return max(int(_PROBES[0] * proposals), _PROBES[1])


def metropolis(
    proposal: Proposal, shape: tuple[int, int], rng: np.random.Generator
) -> Run | Rejection:
    sampler, mixture, trial, rays = proposal
    objective, least, problems = sampler.target.problem.objective, 1, list[str]()
    is_cheap = objective.traits.batches and objective.units.count <= _FEW_ROWS
    for attempt in range(ATTEMPTS):
        if not trial.efficiency > tol.LEAST_ACCEPTANCE:
            problems = [f"only {trial.efficiency:.1%} of the proposals were effective"]
            break
        wanted = _EFFECTIVE_PROPOSALS[is_cheap] / trial.efficiency
        wanted = max(wanted, _MARGIN * trial.ratio_beyond(tol.MISSED_MASS) / tol.STUCK_DRAWS)
        thin = int(np.clip(round(wanted), least, _MOST_THINNING))
        run, proposals, log_p = sampler.run(mixture, trial, shape, thin, rng)
        probes = probe_count(len(proposals))
        trial = Trial.probed(sampler.density, Probe(mixture, rays), proposals, log_p, probes, rng)
        found = run.diagnostics | coverage(trial, thin) | mixing(run.points)
        problems = [*run.problems, *objections(found, shape[0] * shape[1])]
        if not problems:
            return replace(run, diagnostics=found)
        # If the proposals were good and the chain was slow, new ones will not help.
        is_slow = found["ess_bulk"] < _HOPELESS * thin and not any(gaps(found))
        if run.problems or is_slow or thin == _MOST_THINNING or attempt == ATTEMPTS - 1:
            break
        mixture, least = improved(mixture, trial, may_split=True), min(2 * thin, _MOST_THINNING)
        mixture, trial = adapt(sampler.density, mixture, rays, rng)
    heaviest = trial.points[[trial.weights.argmax()] if np.isfinite(trial.log_mass) else []]
    return Rejection("; ".join(problems), sampler.points(heaviest))
