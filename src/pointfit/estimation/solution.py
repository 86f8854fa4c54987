"""Reads any quantity at a maximum: its value or limit, and its standard error where one exists."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pointfit.estimation.verdict import Maximum
from pointfit.numerics.curvature import SparseCurvature
from pointfit.numerics.spread import Spread
from pointfit.numerics.types import Array, Matrix
from pointfit.objective.face import Face
from pointfit.objective.problem import Problem
from pointfit.objective.term import Term

_FAR = 40.0
_BLOCK = 2**21


class Reading(NamedTuple):
    """Values and errors, with the reason for each error that is NaN."""

    estimate: Array
    se: Array
    at_limit: Array
    unidentified: Array
    pinned: Array


def limit_of(term: Term, x: Array, escape: Array) -> Array:
    """Where each row goes along `escape`: a finite end if its steps shrink, else +-inf."""
    here, near, far = (term.rows(x + k * _FAR * escape) for k in range(3))
    first, second = near - here, far - near
    endless = (
        np.isinf(near) | np.isinf(far) | ((np.abs(second) > 0.5 * np.abs(first)) & (first != 0))
    )
    end = np.where(np.abs(far) < 0.05 * np.abs(first), 0.0, far)
    return np.where(endless, np.copysign(np.inf, first), end)


@dataclass(frozen=True, eq=False)
class Solution:
    """A maximum of a problem. `face` is what was searched; `smooth` is where `spread` lives."""

    problem: Problem
    face: Face
    maximum: Maximum
    anchor: Array
    smooth: Face
    spread: Spread

    @classmethod
    def observed(cls, problem: Problem, face: Face, maximum: Maximum, anchor: Array) -> "Solution":
        """With the covariance that the curvature at the maximum gives."""
        smooth, x, here = maximum.face, maximum.x, maximum.summit.curvature
        assert here is not None
        if isinstance(here, SparseCurvature):
            spread = Spread(np.zeros((len(x), 0)), here.factor, smooth.tangent(x))
        else:
            root = smooth.push(x, here.root) * (not maximum.exact_fit)
            spread = smooth.objective.spread(x, root)
        return cls(problem, face, maximum, anchor, smooth, spread)

    @cached_property
    def x(self) -> Array:
        return self.face.objective.complete(self.maximum.x)

    @cached_property
    def _held(self) -> Array:
        """The coordinates that corners took away."""
        contacts = self.maximum.contacts
        return np.setdiff1d(self.face.free, self.smooth.free) if contacts else np.empty(0, int)

    @property
    def is_kinked(self) -> bool:
        return any(corner.kind != "wall" for corner in self.face.objective.corners(self.maximum.x))

    def on_face(self, points: Array) -> Array:
        """Points near the maximum, moved onto any curved constraints."""
        if self.smooth.constraints:
            for x in points:
                if (lifted := self.smooth.lift(x[self.smooth.free])) is not None:
                    x[self.smooth.pivots] = lifted[self.smooth.pivots]
        return points

    def values(self, term: Term) -> Array:
        if self.maximum.geometry.escape is None:
            return term.rows(self.x)
        return self.read(term).estimate

    def read(self, term: Term, spread: Spread | None = None) -> Reading:
        length = max(_BLOCK // min(len(self.x) + 1, 300), 1)
        if term.count <= length or not term.takes_cheaply:
            return self._read(term, spread or self.spread)
        blocks = [term.take(slice(at, at + length)) for at in range(0, term.count, length)]
        readings = [self._read(block, spread or self.spread) for block in blocks]
        return Reading(*map(np.concatenate, zip(*readings, strict=True)))

    def _read(self, term: Term, spread: Spread) -> Reading:
        x, geometry = self.x, self.maximum.geometry
        estimate, jacobian = term.rows(x), term.jacobian(x)
        se = np.sqrt(spread.variances(jacobian))
        nothing = np.zeros(term.count, bool)
        if self.maximum.is_regular:
            return Reading(estimate, se, nothing, nothing, nothing)
        own = se if spread is self.spread else np.sqrt(self.spread.variances(jacobian))
        noticeable = 1e-3 * own + 1e-10 * np.abs(estimate) * self.maximum.exact_fit
        unidentified = nothing.copy()
        for witness in geometry.witnesses:
            elsewhere = term.rows(self.face.objective.complete(witness))
            unidentified |= ~(np.abs(elsewhere - estimate) <= noticeable + 1e-9 * np.abs(estimate))
        at_limit = nothing
        if geometry.escape is not None:
            moved = np.abs(term.rows(x + _FAR * geometry.escape) - estimate)
            at_limit = ~(np.maximum(moved, np.abs(jacobian @ geometry.escape)) <= noticeable)
            limit = limit_of(term, x, geometry.escape)
            unidentified &= ~at_limit
            estimate = np.where(at_limit, limit, estimate)
        pinned = self._pinned(jacobian, own) & ~at_limit & ~unidentified
        se = np.where(at_limit | unidentified | pinned, np.nan, se)
        return Reading(estimate, se, at_limit, unidentified, pinned)

    def _pinned(self, jacobian: Matrix, se: Array) -> Array:
        """Rows that would move if the corners let them, and that do not move along the face."""
        if not len(self._held):
            return np.zeros(len(se), bool)
        touches = np.asarray(abs(jacobian[:, self._held]).sum(1)).ravel() > 0
        bound = np.linalg.norm(abs(jacobian) @ np.abs(self.spread.root), axis=1)
        return touches & (se <= 1e-8 * bound) & (not self.maximum.exact_fit)

    def variable(self, name: str, spread: Spread | None = None) -> Reading:
        """`read`, with what is known only of free variables: ties, and signs that are not forced."""
        term = self.problem.quantity(name)
        found, span = self.read(term, spread), self.problem.parameters.spans.get(name)
        geometry = self.maximum.geometry
        if span is None or geometry.escape is None:
            return found
        estimate, se, at_limit, unidentified, _ = found
        transform = self.problem.graph.unknowns[name].transform
        if transform is None:
            unforced = np.isin(span, geometry.unforced)
            estimate, se = np.where(unforced, np.nan, estimate), np.where(unforced, np.nan, se)
            at_limit, unidentified = at_limit | unforced, unidentified & ~unforced
        elif self.problem.graph.unknowns[name].is_ordered:
            gaps = np.diff(term.rows(self.x + _FAR * geometry.escape))
            closes = (np.abs(gaps) <= 1e-20 * np.abs(se[1:])) | (gaps == 0)
            tied = np.append(closes, False) | np.append(False, closes)
            estimate = estimate.copy()
            for i in np.flatnonzero(closes):
                estimate[i + 1] = estimate[i]
            se, at_limit = np.where(tied, np.nan, se), at_limit | tied
        return Reading(estimate, se, at_limit, unidentified, found.pinned)
