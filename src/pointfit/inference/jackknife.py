"""The estimates without each unit in turn: the jackknife, and each unit's influence.

A refit for every unit would cost as many fits as there are units. So each estimate is first
predicted by one Newton step, -(H - H_g)^-1 s_g, from the unit's score s_g and its share H_g of the
curvature H. The units that move it most are then refitted exactly, in growing batches, until the
error that the last batch showed would be negligible over all the rest.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

import pointfit.tolerances as tol
from pointfit.diagnose.information import root_with_coefficients
from pointfit.diagnose.reml import effect_names
from pointfit.diagnose.sandwich import PartialCovariance, is_blind, null_space
from pointfit.diagnose.solution import Solution
from pointfit.errors import ModelError, listing
from pointfit.inference.leave_out import LeaveOut
from pointfit.inference.refits import Refits, can_batch
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, Matrix, dense, touches
from pointfit.terms.base import Term

_FIRST_BATCH = 4  # units that are always refitted
_FEW = 20  # units, up to which all are refitted one by one if the rows are few
_CHEAP_ROWS = 400_000  # rows times units, up to which refits in one batch cost about a fit
_LARGEST_BATCH = 2_000_000  # weights that are held at once
_MOST_BLIND_REFITS = 500  # units, if there is no prediction and all must be refitted
_MOST_CURVATURES = 5e7  # entries in all the H_g
_UNITS_PER_PARAMETER = 500  # beyond which H_g is, on average, too small to matter
_STEP = 1e-4  # SE over which the scores are differenced for H_g


class Changes(NamedTuple):
    """Each estimate without a unit, less the estimate; NaN where it then has none."""

    values: Array  # a row for each unit, and a column for each label
    labels: list[str]
    units: LeaveOut


def _names(solution: Solution) -> list[str]:
    """The variables that are estimated, as opposed to effects."""
    return solution.problem.reml_names + solution.problem.visible


def _terms(solution: Solution) -> list[Term]:
    return [solution.problem.quantity(name) for name in _names(solution)]


def _slopes(solution: Solution) -> Matrix:
    return sparse.vstack(
        [sparse.csr_array(t.jacobian(solution.x)) for t in _terms(solution)], "csr"
    )


def _predicted(units: LeaveOut, x: Array, basis: Array) -> tuple[Array, Array, Array]:
    """The steps along the basis, which to distrust, and the directions that no unit sees."""
    count, width = len(units.copies), basis.shape[1]
    nothing = np.zeros((width, 0))
    if (scores := units.scores(x, basis)) is None:
        if count > _MOST_BLIND_REFITS:
            raise ModelError(
                f"These effects do not split into independent groups, so each of {count:,} "
                f"clusters needs a refit, and the limit is {_MOST_BLIND_REFITS}."
            )
        return np.zeros((count, width)), np.ones(count, bool), nothing
    if count > _UNITS_PER_PARAMETER * width:
        return -scores, np.zeros(count, bool), null_space(scores.T @ scores)
    if count * width**2 > _MOST_CURVATURES:
        raise ModelError(
            f"Leaving out each of {count:,} units is too costly with {width:,} parameters. "
            'Use kind="sandwich".'
        )
    moved = [units.scores(x + _STEP * column, basis) for column in basis.T]
    slopes = (np.stack(moved, axis=-1) - scores[..., None]) / _STEP  # type: ignore[arg-type]
    remaining = np.eye(width) + (slopes + slopes.swapaxes(1, 2)) / 2
    # Gershgorin's bound clears most units without an eigenvalue.
    doubtful = np.flatnonzero(~(np.abs(slopes).sum(2).max(1) < 1 - tol.TRUSTED_CURVATURE))
    is_weak = np.zeros(count, bool)
    lowest = np.linalg.eigvalsh(np.nan_to_num(remaining[doubtful]))[:, 0]
    is_weak[doubtful] = lowest < tol.TRUSTED_CURVATURE
    remaining[is_weak] = np.eye(width)
    return -np.linalg.solve(remaining, scores[..., None])[..., 0], is_weak, nothing


def _natural(solution: Solution, refits: Refits) -> Array:
    """A row of natural values for each refit; NaN for one that it does not determine."""
    terms = _terms(solution)
    values = np.hstack([term.rows_of_many(refits.x) for term in terms])
    for i, degeneracy in refits.irregular.items():
        readings = [degeneracy.classify(term, term.jacobian(refits.x[i])) for term in terms]
        values[i] = np.concatenate([np.where(lost, np.nan, own) for own, _, lost in readings])
    return values


def _along(solution: Solution, steps: Array, basis: Array) -> Array:
    """The natural values at the ends of the steps, a few at a time."""
    blocks = np.array_split(steps, 1 + steps.shape[0] * len(basis) // _LARGEST_BATCH)
    return np.vstack([_natural(solution, Refits(solution.x + own @ basis.T, [])) for own in blocks])


def _refitted(solution: Solution, units: LeaveOut, chosen: Array) -> Array:
    """The natural values without each of the chosen units."""
    found, blocks = [], min(1 + len(chosen) * units.rows // _LARGEST_BATCH, len(chosen))
    for some in np.array_split(chosen, blocks):
        refits = units.refit(some)
        if len(failed := some[np.equal(refits.statuses, "failed")]):
            raise ModelError(f"No maximum was found without {listing(units.labels[failed])}.")
        found.append(_natural(solution, refits))
    return np.vstack(found)


def changes(solution: Solution, cluster: object, each_matters: bool = False) -> Changes:
    """Exact enough for their sum of squares; or, if `each_matters`, one by one."""
    units, basis = LeaveOut(solution, cluster), root_with_coefficients(solution)
    axes = solution.problem.parameters.axes
    labels = [label for name in _names(solution) for label in axes[name].labels]
    estimate = np.concatenate([solution.values(term) for term in _terms(solution)])
    slopes = dense(_slopes(solution) @ basis)
    se = np.linalg.norm(slopes, axis=1)
    per_se = np.divide(1, se, np.zeros_like(se), where=se > 0)

    def sizes(rows: Array) -> Array:
        return np.linalg.norm(np.nan_to_num(rows * per_se, posinf=0, neginf=0), axis=1)

    batch = max(_FIRST_BATCH, _CHEAP_ROWS // units.rows * can_batch(solution))
    if len(units.copies) <= max(batch, min(_FEW, _CHEAP_ROWS // units.rows)):
        found, blind = np.zeros((len(units.copies), len(labels))), np.zeros((basis.shape[1], 0))
        is_weak = np.ones(len(found), bool)  # with no prediction to trust
    else:
        steps, is_weak, blind = _predicted(units, solution.x, basis)
        found = _along(solution, steps, basis) - estimate
    order = np.argsort(-np.where(is_weak, np.inf, sizes(found)), kind="stable")
    done, batch = 0, batch + int(is_weak.sum())
    while done < len(order):
        own, done, batch = order[done : done + batch], done + batch, 2 * batch
        predicted, found[own] = found[own], _refitted(solution, units, own) - estimate
        # The smaller half of the batch is the guide to those that are smaller still.
        last = slice(-max(min(len(own) // 2, int(np.sum(~is_weak[own]))), 1), None)
        errors = np.abs(found[own] - predicted)[last]
        exact, missed = sizes(found[own][last]), sizes(errors)
        squares = np.square(sizes(found)) * units.copies
        # The relative miss, times the share of the sum of squares that is still only predicted.
        rest = squares[order[done:]].sum()
        is_done = missed @ exact * rest <= tol.JACKKNIFE_ERROR * (exact @ exact) * squares.sum()
        largest = np.fmax.reduce(np.abs(found))
        if is_done and not (each_matters and (errors > tol.INFLUENCE_ERROR * largest).any()):
            break
    found[:, is_blind(slopes, blind)] = np.nan
    return Changes(found, labels, units)


def jackknife(solution: Solution, cluster: object) -> tuple[FactoredCovariance, float]:
    """The covariance, and its degrees of freedom.

    The root is chosen so that the delta method gives back the changes on the natural scale.
    """
    values, _, units = changes(solution, cluster)
    problem, basis, slopes = solution.problem, root_with_coefficients(solution), _slopes(solution)
    images, count = dense(slopes @ basis), float(units.copies.sum())
    errors = np.concatenate([solution.variable(name).se for name in _names(solution)])
    has_error, is_known = errors > 0, np.isfinite(values).all(0)
    scale = np.divide(1, errors, np.zeros_like(errors), where=has_error)
    weighted = np.where(has_error & is_known, values, 0) * scale
    weighted *= np.sqrt(units.copies * (count - 1) / count)[:, None]
    root = basis @ np.linalg.lstsq(images * scale[:, None], np.linalg.qr(weighted, "r").T)[0]
    lacking = np.unique(slopes[np.flatnonzero(has_error & ~is_known)].nonzero()[1])
    if problem.reml_names:  # the effects' own errors would need the coefficients' model-based ones
        found = FactoredCovariance(root)
        lacking = np.append(lacking, problem.parameters.coordinates(effect_names(problem)))
    else:
        found = solution.restricted.objective.latent.covariance(solution.maximum.x, root)
    if len(lacking):
        found = PartialCovariance(**vars(found), lacks=lambda rows: touches(rows, lacking))
    return found, count - 1
