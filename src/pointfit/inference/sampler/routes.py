"""Chooses the sampler by evidence: a fast route if its diagnostics pass, and otherwise NUTS."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError
from pointfit.inference import methods
from pointfit.inference.draws import require_room
from pointfit.inference.sampler.adaptation import Probe, Trial, adapt, improved
from pointfit.inference.sampler.diagnostics import Run, coverage, gaps, mixing, objections
from pointfit.inference.sampler.effects import EffectsSampler
from pointfit.inference.sampler.independence import IndependenceSampler
from pointfit.inference.sampler.mixture import Component, StudentMixture
from pointfit.inference.sampler.nuts import nuts
from pointfit.inference.sampler.tails import require_proper
from pointfit.inference.sampler.target import MOST_MODES, Peak, Target
from pointfit.numerics.types import Array
from pointfit.objective.effects import GeneralEffects
from pointfit.objective.loadings import reads
from pointfit.result import Fit
from pointfit.terms.general import GeneralTerm

_MOST_PROPOSED = 300  # coordinates; no proposal can be adapted in more
_FIRST_DF = 200.0
_LEAST_SHAPE = 4, 500  # chains and draws that are run, since fewer could not be diagnosed
_ATTEMPTS = 3  # each with a proposal fitted to the last, and twice the proposals for a draw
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


def checked_peaks(target: Target) -> list[Peak]:
    """The modes of a posterior that has been shown to be proper; none if it is too wide to tell."""
    if target.size > _MOST_PROPOSED:
        return []
    peaks = target.peaks() if target.size else [Peak(np.empty(0), np.empty((0, 0)), 0.0)]
    require_proper(target, peaks)
    return peaks


def adapted_proposal(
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


def _fast(proposal: Proposal, shape: tuple[int, int], rng: np.random.Generator) -> Run | Rejection:
    sampler, mixture, trial, rays = proposal
    objective, least, problems = sampler.target.problem.objective, 1, list[str]()
    is_cheap = objective.traits.batches and objective.units.count <= _FEW_ROWS
    for attempt in range(_ATTEMPTS):
        if not trial.efficiency > tol.LEAST_ACCEPTANCE:
            problems = [f"only {trial.efficiency:.1%} of the proposals were effective"]
            break
        wanted = _EFFECTIVE_PROPOSALS[is_cheap] / trial.efficiency
        wanted = max(wanted, _MARGIN * trial.ratio_beyond(tol.MISSED_MASS) / tol.STUCK_DRAWS)
        thin = int(np.clip(round(wanted), least, _MOST_THINNING))
        run, proposals, log_p = sampler.run(mixture, trial, shape, thin, rng)
        probes = _probe_count(len(proposals))
        trial = Trial.probed(sampler.density, Probe(mixture, rays), proposals, log_p, probes, rng)
        found = run.diagnostics | coverage(trial, thin) | mixing(run.points)
        problems = [*run.problems, *objections(found, shape[0] * shape[1])]
        if not problems:
            return replace(run, diagnostics=found)
        # If the proposals were good and the chain was slow, new ones will not help.
        is_slow = found["ess_bulk"] < _HOPELESS * thin and not any(gaps(found))
        if run.problems or is_slow or thin == _MOST_THINNING or attempt == _ATTEMPTS - 1:
            break
        mixture, least = improved(mixture, trial, may_split=True), min(2 * thin, _MOST_THINNING)
        mixture, trial = adapt(sampler.density, mixture, rays, rng)
    heaviest = trial.points[[trial.weights.argmax()] if np.isfinite(trial.log_mass) else []]
    return Rejection("; ".join(problems), sampler.points(heaviest))


def other_modes(fit: Fit, solution: Solution) -> list[Array]:
    """The posterior's modes besides the fit's best, where the sampler could look for them."""
    problem = solution.problem
    if problem.objective.traits.is_concave or not 0 < len(solution.smooth.free) <= _MOST_PROPOSED:
        return []
    try:
        methods.POSTERIOR_SAMPLE.check(fit)
    except ModelError:
        return []
    target = Target(fit, solution)
    peaks = checked_peaks(target)
    _require_all_modes(target)
    return [target.surface.point(own.z) for own in peaks[1:]]


def _require_all_modes(target: Target) -> None:
    if target.has_more_modes:
        raise ModelError(
            f"The evidence sums over the posterior's modes, and there are over {MOST_MODES}. "
            "Choose priors that allow only one sign or labelling, or use BIC from pf.compare."
        )


def log_normaliser(
    target: Target, draws: int, rng: np.random.Generator
) -> tuple[float, float, float]:
    """The log of the density's integral by importance sampling, its error, and Pareto k."""
    peaks = checked_peaks(target)
    if not (peaks and target.size):
        raise ModelError(
            f"Importance sampling needs from 1 to {_MOST_PROPOSED} parameters that are not effects."
        )
    _require_all_modes(target)
    sampler, mixture, _, rays = adapted_proposal(target, peaks, [], rng)
    density, problems = partial(sampler.unbiased_density, rng=rng), list[str]()
    for _ in range(_ATTEMPTS):
        points, probe = mixture.draw(rng, draws), Probe(mixture, rays)
        trial = Trial.probed(density, probe, points, density(points), _probe_count(draws), rng)
        found = coverage(trial, draws / _LEAST_SHAPE[1])
        if not (problems := list(gaps(found))):
            log_volume = np.linalg.slogdet(peaks[0].root)[1]
            return float(trial.log_mass + log_volume), trial.log_mass_error, found["pareto_k"]
        mixture = improved(mixture, trial, may_split=True)
    raise ModelError(
        f"Importance sampling cannot be trusted here: {'; '.join(problems)}. Take more `draws`."
    )


def _probe_count(proposals: int) -> int:
    return max(int(_PROBES[0] * proposals), _PROBES[1])


class Sample(NamedTuple):
    run: Run
    reason: str  # why the fast route was not taken
    modes: int  # that the sampler knew of
    relabellings: int  # modes that were left out


def sample(
    target: Target,
    shape: tuple[int, int],
    rng: np.random.Generator,
    progressbar: bool,
    nuts_options: dict[str, Any] | None,
    keeps_labels: bool = False,
) -> Sample:
    """`nuts_options` force NUTS. `keeps_labels` leaves out the relabellings of the fit's mode."""
    require_room(shape[0] * shape[1], target.problem.parameters.size)
    peaks, excluded = list[Peak](), list[Peak]()
    for peak in checked_peaks(target):
        is_copy = keeps_labels and any(target.is_relabelling(peak, of) for of in peaks)
        (excluded if is_copy else peaks).append(peak)
    starts = _large_modes(target, peaks)
    if nuts_options is not None:
        reason = "NUTS was asked for"
    elif not (peaks and target.size):
        reason = f"{target.size:,} parameters are not effects"
    elif _has_costly_modes(target):
        reason = "the effects are not in a form whose conditional mode is quick to find"
    else:
        padded = max(shape[0], _LEAST_SHAPE[0]), max(shape[1], _LEAST_SHAPE[1])
        found = _fast(adapted_proposal(target, peaks, excluded, rng), padded, rng)
        if isinstance(found, Run):
            kept = slice(shape[0]), slice(shape[1])
            stats = {name: own[kept] for name, own in found.stats.items()}
            found = replace(found, points=found.points[kept], stats=stats)
            return Sample(found, "", len(peaks), len(excluded))
        reason, starts = found.reason, [*starts, *found.missed]
    # NUTS cannot weigh separate modes. A chain starts at each, so that r-hat shows them.
    complete = target.problem.objective.latent.with_modes
    first = np.array([complete(starts[chain % len(starts)]) for chain in range(shape[0])])
    root = peaks[0].root if peaks else None
    run = nuts(target, first, root, shape[1], rng, progressbar, nuts_options or {})
    diagnostics = run.diagnostics | mixing(run.points)
    problems = list(objections(diagnostics, shape[0] * shape[1]))
    run = replace(run, diagnostics=diagnostics, problems=problems)
    return Sample(run, reason, max(len(peaks), 1), len(excluded))


def _has_costly_modes(target: Target) -> bool:
    """Whether each step towards the effects' mode would take a gradient for each of them."""
    integral = target.problem.integral
    if integral is None or not isinstance(integral.laplace.effects, GeneralEffects):
        return False
    terms = (part.term for part in target.problem.assembly.joint.parts)
    return any(isinstance(own, GeneralTerm) and reads(own, target.latent) for own in terms)


def _large_modes(target: Target, peaks: list[Peak]) -> list[Array]:
    level = max((own.log_mass for own in peaks), default=0) + np.log(tol.MISSED_MASS)
    return [target.surface.point(own.z) for own in peaks if own.log_mass > level] or [target.mode.x]
