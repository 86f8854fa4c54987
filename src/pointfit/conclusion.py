"""From the maxima that a search found to a `Fit`."""

import math
from dataclasses import replace

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.cancellation import past_cancellation
from pointfit.diagnose.datasets import Readings, bounds, degrees
from pointfit.diagnose.findings import describe, explain, status_of
from pointfit.diagnose.hierarchy import with_fixed_priors
from pointfit.diagnose.kinks import past_kinks
from pointfit.diagnose.knots import past_knots
from pointfit.diagnose.reml import effect_names
from pointfit.diagnose.sandwich import sandwich, without_errors
from pointfit.diagnose.second_opinion import require_agreement
from pointfit.diagnose.solution import Solution
from pointfit.errors import Finding, listing
from pointfit.model.formula.design import DESIGNS, has_centred_intercept
from pointfit.model.inputs.covariates import covariates
from pointfit.model.inputs.labels import as_dataset
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.search import Outcome
from pointfit.result import Description, Fit, Mode


def conclude(problem: Problem, restricted: RestrictedObjective, found: Outcome) -> Fit:
    """The fit at the best maximum, or the reason why there is none."""
    if not found.maxima:
        raise explain(problem, found.failures[0])
    maxima = [past_cancellation(found.maxima[0]), *found.maxima[1:]]
    solutions = [
        Solution.observed(problem, restricted, maximum, found.initial) for maximum in maxima
    ]
    solution = past_knots(past_kinks(solutions[0]))
    require_agreement(problem, solution.x)
    if problem.request.is_sampled and len(solution.smooth.free) and not maxima[0].exact_fit:
        solution = replace(solution, design_based=sandwich(solution))
    readings = Readings(solution)
    findings = describe(solution, readings)
    modes = _distinct(list(map(_mode, solutions)))
    method, doubts = problem.objective.latent.accuracy(solution.maximum.x)
    description = _description(problem, method)
    geometry = solution.maximum.geometry
    return Fit(
        "MAP" if description.priors_used else "MLE",
        readings.dataset("estimate"),
        readings.dataset("se"),
        modes[0].loglik,
        modes[0].logp,
        float(round(problem.nobs))
        if problem.request.is_sampled and problem.nobs > 0
        else problem.nobs,
        float(
            len(solution.smooth.free)
            + geometry.limits
            + _edges(solution)
            + description.restricted_df
        ),
        status_of(findings),
        (*findings, *_remarks(solution, found, modes, description), *doubts),
        modes,
        description,
        *bounds(solution),
        solution,
        t_df=degrees(solution),
    )


def _edges(solution: Solution) -> int:
    """Dimensions on a breakpoint were estimated, except those that a prior's kink zeroes."""
    active_set, geometry = solution.maximum.active_set, solution.maximum.geometry
    zeroed = [
        c for c in active_set if c.breakpoint.kind == "kink" and not c.breakpoint.is_likelihood
    ]
    if len(zeroed) == len(active_set):
        return len(geometry.cusps)
    held = (
        len(solution.restricted.free)
        - len(solution.smooth.free)
        - geometry.limits
        - len(geometry.ridges)
    )
    return max(held - sum(len(active.rows) for active in zeroed), 0)


def _mode(solution: Solution) -> Mode:
    problem, maximum = solution.problem, solution.maximum
    joint = problem.assembly.joint
    if problem.undeclared or problem.normalisation.unknown:
        loglik = math.nan
    elif maximum.exact_fit:
        loglik = math.inf
    elif (
        problem.request.jeffreys
        or any(not part.is_likelihood for part in joint.parts)
        or joint.constant
    ):
        loglik = problem.objective.likelihood().value(maximum.x)
    else:
        loglik = maximum.value
    values = {name: solution.values(problem.quantity(name)) for name in problem.visible}
    return Mode(as_dataset(problem.parameters.axes, values), float(loglik), float(maximum.value))


def _distinct(modes: list[Mode]) -> tuple[Mode, ...]:
    """Without repeats on the natural scale, such as an angle one turn further on."""

    def repeats(a: Mode, b: Mode) -> bool:
        return all(np.allclose(a.estimate[name], b.estimate[name], 1e-7, 0) for name in a.estimate)

    return tuple(
        m
        for i, m in enumerate(modes)
        if not any(repeats(m, k) for k in modes[:i] if abs(k.logp - m.logp) < tol.TIE)
    )


def _description(problem: Problem, method: str) -> Description:
    graph, request, roles = problem.graph, problem.request, problem.assembly
    imputed = {
        name.removesuffix("observed") + "unobserved"
        for name, own in graph.observed.items()
        if own.present
    }
    effects, design = set(effect_names(problem)), DESIGNS.get(graph)
    normalised = listing(part.name for part in problem.normalisation.parts)
    return Description(
        modelled=tuple(roles.first_unit),
        conditioned_on=tuple(design.columns if design else covariates(problem.binding)),
        parameters=tuple(problem.visible),
        priors_used=roles.used + (("Jeffreys",) if request.jeffreys else ()),
        priors_dropped=roles.dropped,
        fixed=tuple(request.fixed),
        integrated=request.integrate or (),
        left_out=tuple(n for n in graph.unknowns if n not in graph.relevant and n not in imputed),
        method=f"{method}, after normalising the density of {normalised}" if normalised else method,
        data_digest=problem.digest,
        restricted_df=len(problem.parameters.coordinates(problem.reml_names))
        - len(request.aliased),
        coefficients=tuple(problem.reml_names),
        by_effect=tuple(
            name
            for name in problem.reported
            if effects and effects.intersection(graph.unknowns_behind([graph.natural(name)]))
        ),
        is_sampled=request.is_sampled,
    )


def _has_fractional_frequencies(problem: Problem) -> bool:
    request = problem.request
    if request.weights is None or request.is_sampled:
        return False
    units = problem.objective.units if problem.is_partitioned else problem.assembly.joint
    return not units.weight_totals()[1]


def _remarks(
    solution: Solution, found: Outcome, modes: tuple[Mode, ...], description: Description
) -> list[Finding]:
    """Findings that leave the status as it is."""
    problem, remarks = solution.problem, list(without_errors(solution, solution.errors))
    if _has_fractional_frequencies(problem):
        cause = (
            "`weights` count repeated rows, but are not whole numbers. The errors are those of "
            f"{problem.nobs:.6g} observations."
        )
        remedy = "If they are survey or inverse-probability weights, pass them as sampling_weights."
        remarks.append(Finding("weights", (), cause, remedy))
    if has_centred_intercept(problem.binding):
        cause = (
            "Bambi centred the predictors of this model, so `Intercept` is the one at their means, "
            "and Bambi's predict would misread an export."
        )
        remedy = "Pass the bambi.Model itself to pf.fit, not its backend."
        remarks.append(Finding("centred", ("Intercept",), cause, remedy))
    if undeclared := problem.undeclared:
        cause = (
            f"The Potential {listing(undeclared)} may be likelihood or prior, so the "
            "log-likelihood is unknown."
        )
        remedy = f'Declare it, as in potentials={{"{undeclared[0]}": "likelihood"}} or "prior".'
        remarks.append(Finding("potential", tuple(undeclared), cause, remedy))
    if unknown := problem.normalisation.unknown:
        cause = (
            f"The density of {listing(unknown)} has a constant that cannot be found, so the "
            "log-likelihood is unknown."
        )
        remedy = "Declare the effects by a distribution alone, with its usual transform."
        remarks.append(Finding("potential", unknown, cause, remedy))
    may_be_reml = problem.request.flat is True and problem.integrated_names
    if may_be_reml and (kept := with_fixed_priors(problem, solution.restricted, solution.initial)):
        cause = (
            f"{listing(kept)} is integrated over its own prior, which has nothing to estimate "
            "and which flat=True does not drop."
        )
        remedy = "If it holds coefficients, take it out of `integrate` and pass reml=True."
        remarks.append(Finding("prior", tuple(kept), cause, remedy))
    if unused := description.left_out:
        cause = f"Nothing observed depends on {listing(unused)}, so it is left out of the fit."
        remarks.append(Finding("unused", unused, cause, "If it should matter, check the model."))
    if len(modes) > 1:
        gap = modes[0].logp - modes[1].logp
        rival = "is just as high" if gap < tol.SAME_HEIGHT else f"is lower by {gap:.3g}"
        cause = f"There are at least {len(modes)} local maxima; the next {rival}."
        remarks.append(
            Finding("modes", (), cause, "The errors describe this one alone; see fit.modes.")
        )
    if unbounded := next((failure for failure in found.failures if failure.culprit), None):
        names = tuple(problem.parameters.owners(unbounded.runaway))
        cause = (
            f"The density of `{unbounded.culprit}` is unbounded at the edge of the support of "
            f"{listing(names)}."
        )
        remarks.append(
            Finding("unbounded", names, cause, "This is the best interior maximum that was found.")
        )
    return remarks
