"""The integral of the posterior's density, by importance sampling from the sampler's proposals."""

from functools import partial

import numpy as np

from pointfit.errors import ModelError
from pointfit.inference.sampler.adaptation import Probe, Trial, improved
from pointfit.inference.sampler.diagnostics import LEAST_SHAPE, coverage, gaps
from pointfit.inference.sampler.metropolis import ATTEMPTS, probe_count, proposal_from_peaks
from pointfit.inference.sampler.modes import MOST_MODES, MOST_PROPOSED, checked_modes
from pointfit.inference.sampler.target import Peak, Target


def every_peak(target: Target) -> list[Peak]:
    """As the evidence needs them; none if the posterior is too wide to look."""
    modes = checked_modes(target)
    if modes.has_more:
        raise ModelError(
            f"The evidence sums over the posterior's modes, and there are over {MOST_MODES}. "
            "Choose priors that allow only one sign or labelling, or use BIC from pf.compare."
        )
    return modes.peaks


def log_normaliser(
    target: Target, draws: int, rng: np.random.Generator
) -> tuple[float, float, float]:
    """The log of the integral, its Monte Carlo error, and Pareto k."""
    if not 0 < target.size <= MOST_PROPOSED:
        raise ModelError(
            f"Importance sampling needs from 1 to {MOST_PROPOSED} parameters that are not effects."
        )
    peaks = every_peak(target)
    sampler, mixture, _, rays = proposal_from_peaks(target, peaks, [], rng)
    density, problems = partial(sampler.unbiased_density, rng=rng), list[str]()
    for _ in range(ATTEMPTS):
        points, probe = mixture.draw(rng, draws), Probe(mixture, rays)
        trial = Trial.probed(density, probe, points, density(points), probe_count(draws), rng)
        found = coverage(trial, draws / LEAST_SHAPE[1])
        if not (problems := list(gaps(found))):
            log_volume = np.linalg.slogdet(peaks[0].root)[1]
            return float(trial.log_mass + log_volume), trial.log_mass_error, found["pareto_k"]
        mixture = improved(mixture, trial, may_split=True)
    raise ModelError(
        f"Importance sampling cannot be trusted here: {'; '.join(problems)}. Take more `draws`."
    )
