"""Puts what is irregular about a maximum into words, under the user's labels."""

from collections.abc import Mapping

import numpy as np

from pointfit.algebra.expression import ordered
from pointfit.diagnose.solution import Reading, Solution
from pointfit.errors import Finding, FitError, listing
from pointfit.model.inputs.binding import first_rows
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.maximum import Failure, Maximum
from pointfit.terms.breakpoints import Breakpoint
from pointfit.terms.composite import row_core

_MOST_DIRECTIONS = 5
_ON_A_KINK = "Such values have no Wald error, and the other errors take them as known."
_STATUSES = ("infinite", "nonsmooth", "boundary", "unidentified")


def status_of(findings: list[Finding]) -> str:
    kinds = {finding.kind for finding in findings}
    return next((status for status in _STATUSES if status in kinds), "regular")


def rough_status(solution: Solution, maximum: Maximum) -> str:
    """The status of a refit, without the labels that findings need."""
    geometry, problem = maximum.geometry, solution.problem
    if geometry.limits:
        found = Solution.observed(problem, solution.restricted, maximum, solution.initial)
        ends = [found.values(problem.quantity(name)) for name in problem.visible]
        if not np.isfinite(np.concatenate(ends)).all():
            return "infinite"
    touched = [active.breakpoint for active in maximum.active_set]
    is_rough = any(b.kind == "kink" or _moves_with_response(solution, b) for b in touched)
    if is_rough or len(geometry.cusps) or solution.is_kinked:
        return "nonsmooth"
    if geometry.limits or touched:
        return "boundary"
    return "unidentified" if geometry.ridges else "regular"


class _Table:
    """The readings of the maximised variables, end to end."""

    def __init__(self, solution: Solution, readings: Mapping[str, Reading]) -> None:
        problem = solution.problem
        self.solution, self.names = solution, problem.visible
        self.labels = np.array(
            [s for n in self.names for s in problem.parameters.axes[n].labels], object
        )
        self.all = Reading(
            *map(np.concatenate, zip(*(readings[n] for n in self.names), strict=True))
        )

    def values(self, chosen: Array) -> str:
        pairs = zip(self.labels[chosen], self.all.estimate[chosen], strict=True)
        return listing(
            f"{label} = {value:+g}" if np.isinf(value) else f"{label} = {value:g}"
            for label, value in pairs
        )

    def change(self, direction: Array) -> Array:
        quantity, x = self.solution.problem.quantity, self.solution.x
        return np.concatenate([quantity(name).jacobian(x) @ direction for name in self.names])


def describe(solution: Solution, readings: Mapping[str, Reading]) -> list[Finding]:
    aliased = [_aliased(solution.problem, readings)] if solution.problem.request.aliased else []
    if solution.maximum.is_regular and not (_has_kinked_likelihood(solution) or solution.tables):
        return aliased
    table = _Table(solution, readings)
    found = [*_limits(table), *_breakpoints(table), *_hidden_kinks(table), *_ridges(table)]
    return found + aliased


def _aliased(problem: Problem, readings: Mapping[str, Reading]) -> Finding:
    axes = problem.parameters.axes
    loose = tuple(
        axes[name].labels[i]
        for name in problem.reml_names
        for i in np.flatnonzero(readings[name].unidentified)
    )
    zeroed = listing(axes[name].labels[i] for name, i, _ in problem.request.aliased)
    cause = (
        f"The data do not determine {listing(loose)}, as with a repeated column or an empty cell. "
        f"The estimate shown is the one with {zeroed} at zero."
    )
    remedy = "Drop that column; pf.derive estimates the combinations that the data determine."
    return Finding("unidentified", loose, cause, remedy)


def _limits(table: _Table) -> list[Finding]:
    found, maximum = [], table.solution.maximum
    endless = table.all.at_limit & ~np.isfinite(table.all.estimate)
    edge = table.all.at_limit & ~endless
    if endless.any():
        unforced = np.isnan(table.all.estimate)
        cause = "The likelihood keeps rising without a maximum"
        cause += (
            f" towards {table.values(endless & ~unforced)}." if (endless & ~unforced).any() else "."
        )
        if unforced.any():
            cause += f" The data do not even fix the sign of {listing(table.labels[unforced])}."
        logarithmic = table.solution.restricted.is_log_coordinate
        is_scale = np.abs(maximum.geometry.recession[logarithmic]).max(initial=0) > 0.1  # type: ignore[index]
        observed = table.solution.problem.graph.observed.values()
        if is_scale or (observed and not any(own.is_discrete for own in observed)):
            remedy = "A simpler limiting model fits as well: use it, or add a prior."
        elif table.solution.problem.integrated_names:
            remedy = "Some rows are predicted perfectly (separation): fit with a prior."
        else:
            remedy = (
                "Some rows are predicted perfectly (separation): fit with jeffreys=True or a prior."
            )
        remedy += " pf.profile gives a one-sided interval."
        found.append(Finding("infinite", tuple(table.labels[endless]), cause, remedy))
    if maximum.exact_fit and edge.any():
        cause = (
            f"The model fits the data exactly, so {table.values(edge)} and the likelihood is "
            "infinite."
        )
        remedy = (
            "There is no noise to measure: check for a copy of the response among the predictors."
        )
        found.append(Finding("boundary", tuple(table.labels[edge]), cause, remedy))
    elif edge.any() or (maximum.geometry.limits and not found):
        cause = f"The maximum is on the edge of the support, at {table.values(edge) or 'a limit'}."
        remedy = "No Wald error exists there; pf.profile gives a one-sided interval."
        found.append(Finding("boundary", tuple(table.labels[edge]), cause, remedy))
    return found


def _has_kinked_likelihood(solution: Solution) -> bool:
    return any(
        breakpoint.kind != "inequality" and breakpoint.is_likelihood
        for breakpoint in solution.breakpoints
    )


def _moves_with_response(solution: Solution, breakpoint: Breakpoint) -> bool:
    """Whether an inequality is the edge of the data's support, and not a limit on a parameter."""
    response = solution.problem.binding.responses.get(breakpoint.name)
    if response is None or response.dtype.kind != "f":
        return False
    core = row_core(breakpoint.position)
    used = [e.detail[0] for e in ordered([breakpoint.switching.position]) if e.op == "column"]
    same = any(
        core and np.array_equal(np.unique(core.columns[k]), np.unique(response)) for k in used
    )
    return same or np.ptp(response) == 0


def _breakpoints(table: _Table) -> list[Finding]:
    solution, found = table.solution, []
    pinned = table.all.pinned
    labels = tuple(table.labels[pinned])
    touched = [active.breakpoint for active in solution.maximum.active_set]
    is_held = any(breakpoint.kind == "kink" and breakpoint.is_likelihood for breakpoint in touched)
    where = f", at {table.values(pinned)}" if pinned.any() else ""
    for breakpoint in solution.breakpoints:
        name = breakpoint.name
        rests = breakpoint in touched
        if breakpoint.kind == "jump":
            cause = (
                f"The density of `{name}` jumps at a threshold, which is placed between two data "
                "values."
            )
            found.append(
                Finding(
                    "nonsmooth",
                    tuple(table.labels[table.all.unidentified]),
                    cause,
                    "The other errors take it as known; pf.bootstrap does not.",
                )
            )
        elif breakpoint.kind == "kink" and breakpoint.is_likelihood and not is_held:
            cause = (
                f"The likelihood of `{name}` has kinks, so the errors come from the expected "
                "information."
            )
            remedy = 'If its shape is only a working model, use pf.covariance(fit, "sandwich").'
            found.append(Finding("nonsmooth", tuple(table.labels), cause, remedy))
        elif rests and breakpoint.kind == "kink":
            role = "likelihood" if breakpoint.is_likelihood else "prior"
            cause = f"The maximum is on a kink of the {role} of `{name}`{where}."
            found.append(Finding("nonsmooth", labels, cause, _ON_A_KINK))
        elif rests and breakpoint.is_likelihood and _moves_with_response(solution, breakpoint):
            cause = (
                f"The support of `{name}` depends on the parameters, and the data touch its "
                f"edge{where}."
            )
            found.append(
                Finding(
                    "nonsmooth", labels, cause, "No Wald error exists for an edge; use pf.profile."
                )
            )
        elif rests:
            cause = f"The maximum is on the edge of the parameters that `{name}` allows{where}."
            found.append(
                Finding(
                    "boundary", labels, cause, "The errors take that edge as known; use pf.profile."
                )
            )
    return list({finding.cause: finding for finding in found}.values())


def _hidden_kinks(table: _Table) -> list[Finding]:
    solution, pinned = table.solution, table.all.pinned
    if len(solution.maximum.geometry.cusps):
        cause = f"The density comes to a point at {table.values(pinned) or 'the maximum'}."
        return [Finding("nonsmooth", tuple(table.labels[pinned]), cause, _ON_A_KINK)]
    if not solution.tables:
        return []
    cause = f"The density of {listing(solution.tables)} is interpolated from a table."
    if not (solution.maximum.active_set or solution.maximum.is_degenerate):
        cause += " The errors come from its curvature averaged over a standard error."
    return [Finding("nonsmooth", tuple(table.labels), cause, "pf.profile needs no curvature.")]


def _ridges(table: _Table) -> list[Finding]:
    geometry, loose = table.solution.maximum.geometry, table.all.unidentified
    found = []
    remedy = (
        "Fix or remove one of them, or add a prior; pf.derive estimates the combinations that "
        "the data determine."
    )
    for direction in [d for d in geometry.ridges if len(d)][:_MOST_DIRECTIONS]:
        change = np.where(loose, table.change(direction), 0.0)
        spreads = np.abs(change) > 1e-9 * np.abs(change).max(initial=0)
        if not spreads.any():
            continue
        change = change / change[spreads][0]
        along = dict(zip(table.labels[spreads], map(float, change[spreads]), strict=True))
        moves = listing(f"{label} by {step:+.4g}" for label, step in along.items())
        extent = "for some distance " if geometry.singular else ""
        cause = (
            f"The data do not determine {listing(along)}: the fit stays the same {extent}when "
            f"moving {moves}. The estimate shown is one of many."
        )
        found.append(Finding("unidentified", tuple(along), cause, remedy, along))
    named = {label for finding in found for label in finding.parameters}
    rest = tuple(label for label in table.labels[loose] if label not in named)
    if rest or (geometry.ridges and not found and not geometry.limits):
        cause = (
            f"The data do not determine {listing(rest) or 'every direction'}. The estimate shown "
            "is one of many."
        )
        found.append(Finding("unidentified", rest, cause, remedy))
    return found


def _rows_on_an_edge(problem: Problem, x: Array) -> tuple[str, Array] | None:
    """Rows that are possible at `x`, but for no small move of the parameters either way."""
    steps = np.random.default_rng(0).normal(0, 1e-6, (2, len(x))) * (1e-3 + np.abs(x))
    for part in (part for part in problem.assembly.joint.parts if part.is_likelihood):
        beside = [np.isfinite(part.term.rows(x + step)) for step in (*steps, *-steps)]
        if (bad := np.isfinite(part.term.rows(x)) & ~np.any(beside, axis=0)).any():
            rows = part.unit_index[bad] - problem.assembly.first_unit[part.name]
            return part.name, np.bincount(rows) > 0
    return None


def explain(problem: Problem, failure: Failure) -> FitError:
    """Why no maximum was certified."""
    point, names = (
        problem.natural(failure.x),
        listing(f"`{n}`" for n in problem.parameters.owners(failure.runaway)),
    )
    if failure.culprit is None and (edge := _rows_on_an_edge(problem, failure.x)):
        return FitError(
            f"`{edge[0]}` is on the very edge of its support in {first_rows(edge[1])}, where its "
            "density is zero or infinite for almost any parameters. Model such values apart, as a "
            "hurdle or censored distribution does, or correct them if they were rounded.",
            point,
        )
    if failure.culprit is None:
        return FitError(
            "No maximum could be certified: the search was still rising, or stopped where the "
            "density is not smooth. The likelihood may have no maximum. Try `initvals`, more "
            "`starts`, or priors; the highest point reached is in this error's `best_point`.",
            point,
        )
    if failure.culprit in problem.graph.unknowns:
        hyper = failure.culprit not in problem.parameters.owners(failure.runaway)
        remedy = (
            f'Integrate it out with integrate=["{failure.culprit}"].'
            if hyper
            else (
                f'Choose a bounded prior, drop it with flat=["{failure.culprit}"], '
                "or pass jacobian=True."
            )
        )
        return FitError(
            f"The density of the prior of `{failure.culprit}` is unbounded as {names} nears the "
            f"edge of its support, so there is no mode. {remedy}",
            point,
        )
    return FitError(
        f"The likelihood of `{failure.culprit}` is unbounded: as {names} nears the edge of its "
        f"support, the density collapses onto rows {listing(failure.rows)}, and no interior "
        f"maximum was found. Put a prior on {names} that keeps it from the edge, or simplify the "
        "model.",
        point,
    )
