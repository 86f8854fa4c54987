"""Chooses the sampler by evidence. A run that fails its diagnostics leads to the next kind.

1. Metropolis, with proposals adapted from the modes.
2. NUTS, and again with shorter steps for as long as it diverges.
3. Metropolis again, with proposals fitted to the draws of NUTS.
4. NUTS again, with longer chains.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.inference.draws import has_room, require_room
from pointfit.inference.sampler.diagnostics import (
    LEAST_SHAPE,
    Run,
    least_effective,
    mixing,
    objections,
)
from pointfit.inference.sampler.metropolis import (
    Proposal,
    metropolis,
    proposal_from_draws,
    proposal_from_peaks,
)
from pointfit.inference.sampler.modes import MOST_PROPOSED, Modes, checked_modes
from pointfit.inference.sampler.nuts import Nuts
from pointfit.inference.sampler.target import Peak, Target
from pointfit.numerics.types import Array
from pointfit.objective.effects import GeneralEffects
from pointfit.objective.loadings import reads
from pointfit.terms.general import GeneralTerm

_TARGET_ACCEPT = 0.8, 0.95, 0.995  # each is tried after divergences with the one before
_MOST_COVERED = 10  # coordinates, in which a run's draws can show more than one component
_APART = 1.5  # r-hat of chains that have not met at all, which no tuning would change
_SPARE = 2.0  # by which a longer run should exceed the effective draws that it needs
_MOST_LENGTHENING = 16  # of the chains, over those that were asked for


class Sample(NamedTuple):
    """The run has `problems` if no sampler passed."""

    run: Run
    reason: str  # why the first route was not taken
    modes: Modes


def sample(
    target: Target,
    shape: tuple[int, int],
    rng: np.random.Generator,
    progressbar: bool,
    nuts_options: dict[str, Any] | None,
    keeps_labels: bool = False,
) -> Sample:
    """`nuts_options` force NUTS, and if there are any it is run once, as they say.

    `keeps_labels` leaves out the relabellings of the fit's mode.
    """
    require_room(shape[0] * shape[1], target.problem.parameters.size)
    modes = checked_modes(target, keeps_labels)
    peaks, starts, proposal = modes.peaks, _large_modes(target, modes.peaks), None
    chains, draws = shape if nuts_options else map(max, shape, LEAST_SHAPE)
    if nuts_options is not None:
        reason = "NUTS was asked for"
    elif not 0 < target.size <= MOST_PROPOSED:
        reason = f"{target.size:,} parameters are not effects"
    elif _has_costly_modes(target):
        reason = "the effects are not in a form whose conditional mode is quick to find"
    else:
        proposal = proposal_from_peaks(target, peaks, modes.relabellings, rng)
        found = metropolis(proposal, (chains, draws), rng)
        if isinstance(found, Run):
            return Sample(found.cut_to(shape), "", modes)
        reason, starts = found.reason, [*starts, *found.missed]
        if target.size > _MOST_COVERED and len(peaks) == 1:
            proposal = None  # step 3 could add nothing
    # NUTS cannot weigh separate modes. A chain starts at each, so that r-hat shows them.
    complete = target.problem.objective.latent.with_modes
    count = chains if nuts_options else max(chains, len(starts))
    first = np.array([complete(starts[chain % len(starts)]) for chain in range(count)])
    nuts = Nuts(target, peaks[0].root if peaks else None, progressbar)
    for run in _later_runs(nuts, first, (chains, draws), rng, nuts_options or {}, proposal):
        if nuts_options or not run.problems:
            break
    return Sample(run.cut_to(shape), reason, modes)


def _later_runs(
    nuts: Nuts,
    starts: Array,
    shape: tuple[int, int],
    rng: np.random.Generator,
    options: dict[str, Any],
    proposal: Proposal | None,
) -> Iterator[Run]:
    """Steps 2 to 4, for as long as there is hope."""
    count, level, thin = shape[0] * shape[1], 0, 1
    while True:
        run = nuts.run(starts, shape[1] * thin, rng, options).thinned(thin)
        found = run.diagnostics | mixing(run.points)
        yield replace(run, diagnostics=found, problems=list(objections(found, count)))
        may_shorten = found["divergences"] and level + 1 < len(_TARGET_ACCEPT)
        # A chain with divergences has missed the narrowest places, so its draws would mislead.
        if proposal is not None and not may_shorten:
            second = metropolis(proposal_from_draws(proposal, run.points, rng), shape, rng)
            if isinstance(second, Run):
                yield second
            proposal = None
        if proposal is None and not found["r_hat"] < _APART:
            return
        if found["divergences"]:
            level += 1
        else:
            effective = max(min(found["ess_bulk"], found["ess_tail"]), 1)
            thin *= max(int(np.ceil(_SPARE * least_effective(count) / effective)), 2)
        is_affordable = has_room(len(starts) * shape[1] * thin, starts.shape[1])
        if level == len(_TARGET_ACCEPT) or thin > _MOST_LENGTHENING or not is_affordable:
            return
        options = {"target_accept": _TARGET_ACCEPT[level]}


def _has_costly_modes(target: Target) -> bool:
    """Whether each step towards the effects' mode would take a gradient for each of them."""
    integral = target.problem.integral
    if integral is None or not isinstance(integral.laplace.effects, GeneralEffects):
        return False
    terms = (part.term for part in target.problem.assembly.joint.parts)
    return any(isinstance(own, GeneralTerm) and reads(own, target.latent) for own in terms)


def _large_modes(target: Target, peaks: list[Peak]) -> list[Array]:
    """The whole vector at each mode whose mass a run could not do without."""
    level = max((own.log_mass for own in peaks), default=0) + np.log(tol.MISSED_MASS)
    return [target.surface.point(own.z) for own in peaks if own.log_mass > level] or [target.mode.x]
