"""Reads any quantity at a maximum: its value or limit, and its standard error where one exists."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

import pointfit.tolerances as tol
from pointfit.diagnose.aliasing import level_steps
from pointfit.diagnose.degeneracy import Degeneracy
from pointfit.diagnose.reml import RemlCovariance
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.newton import is_quadratic, trust_region_newton
from pointfit.numerics.quadratic import SparseQuadraticModel
from pointfit.numerics.types import Array, Matrix, touches
from pointfit.objective.problem import Problem
from pointfit.objective.restricted import RestrictedObjective
from pointfit.optimize.maximum import Maximum
from pointfit.terms.base import Term
from pointfit.terms.breakpoints import Breakpoint

_BLOCK = 2**21


class Reading(NamedTuple):
    """Values and errors, with the reason for each error that is NaN."""

    estimate: Array
    se: Array
    at_limit: Array
    unidentified: Array
    pinned: Array


@dataclass(frozen=True, eq=False)
class Solution:
    """A maximum of a problem. `restricted` was searched, and `covariance` is along `smooth`."""

    problem: Problem
    restricted: RestrictedObjective
    maximum: Maximum
    initial: Array
    smooth: RestrictedObjective
    covariance: FactoredCovariance
    design_based: FactoredCovariance | None = None  # the sandwich, under sampling weights

    @classmethod
    def observed(
        cls, problem: Problem, restricted: RestrictedObjective, maximum: Maximum, initial: Array
    ) -> "Solution":
        """With the covariance that the curvature at the maximum gives."""
        smooth, x, here = maximum.restricted, maximum.x, maximum.ascent.quadratic
        assert here is not None
        if isinstance(here, SparseQuadraticModel):
            covariance = FactoredCovariance(np.zeros((len(x), 0)), here.factor, smooth.tangent(x))
        else:
            root = smooth.push_forward(x, here.root) * (not maximum.exact_fit)
            covariance = smooth.objective.latent.covariance(x, root)
        return cls(problem, restricted, maximum, initial, smooth, covariance)

    @cached_property
    def x(self) -> Array:
        return self.restricted.objective.latent.with_modes(self.maximum.x)

    @cached_property
    def errors(self) -> FactoredCovariance:
        """The covariance that the fit reports, which need not be the inverse of its curvature."""
        return self.design_based or self.as_reported(self.covariance)

    def as_reported(self, covariance: FactoredCovariance) -> FactoredCovariance:
        is_reml = bool(self.problem.reml_names)
        return RemlCovariance.of(covariance, self.problem, self.x) if is_reml else covariance

    @cached_property
    def _held(self) -> Array:
        """The coordinates that breakpoints took away."""
        active_set, cusps = self.maximum.active_set, self.maximum.geometry.cusps
        return np.setdiff1d(self.restricted.free, self.smooth.free) if active_set else cusps

    @cached_property
    def breakpoints(self) -> list[Breakpoint]:
        """Those of the objective, without any kink that no row comes near."""
        every = self.restricted.objective.breakpoints(self.maximum.x)
        if not self.maximum.is_regular:
            return every
        return [
            breakpoint
            for breakpoint in every
            if breakpoint.kind != "kink" or self._is_near(breakpoint)
        ]

    def _is_near(self, breakpoint: Breakpoint) -> bool:
        jump, _, distance = breakpoint.kinks(self.x)
        se = np.sqrt(self.covariance.variances(breakpoint.position.jacobian(self.x)))
        return bool(np.any((jump != 0) & (np.abs(distance) <= tol.NEAR_A_KINK * se)))

    @property
    def is_kinked(self) -> bool:
        return bool(self.tables) or any(
            breakpoint.kind != "inequality" for breakpoint in self.breakpoints
        )

    @property
    def tables(self) -> list[str]:
        """The terms that are interpolated between the knots of a table."""
        parts = self.problem.assembly.joint.parts
        moving = (part for part in parts if part.term.is_tabulated)
        return [
            part.name for part in moving if np.isin(part.term.depends, self.restricted.free).any()
        ]

    def on_constraints(self, points: Array) -> Array:
        """Points near the maximum, moved onto any curved constraints."""
        if self.smooth.constraints:
            for x in points:
                if (lifted := self.smooth.lift(x[self.smooth.free])) is not None:
                    x[self.smooth.pivots] = lifted[self.smooth.pivots]
        return points

    def values(self, term: Term) -> Array:
        if self.maximum.geometry.recession is None:
            return term.rows(self.x)
        return self.read(term).estimate

    def read(self, term: Term, covariance: FactoredCovariance | None = None) -> Reading:
        term.check_derivatives(self.x)
        length = max(_BLOCK // min(len(self.x) + 1, 300), 1)
        if term.count <= length or not term.takes_cheaply:
            return self._read(term, covariance or self.errors)
        blocks = [term.take(slice(at, at + length)) for at in range(0, term.count, length)]
        readings = [self._read(block, covariance or self.errors) for block in blocks]
        return Reading(*map(np.concatenate, zip(*readings, strict=True)))

    def _read(self, term: Term, covariance: FactoredCovariance) -> Reading:
        estimate, jacobian = term.rows(self.x), term.jacobian(self.x)
        se = np.sqrt(covariance.variances(jacobian))
        nothing = np.zeros(term.count, bool)
        if (se == 0).any() and len(term.depends):
            se[self._moves_nearby(term, estimate) & (se == 0)] = np.nan
        if self.is_regular:
            return Reading(estimate, se, nothing, nothing, nothing)
        own = np.sqrt(self.covariance.variances(jacobian))
        estimate, at_limit, unidentified = self.degeneracy.classify(term, jacobian)
        pinned = self._pinned(jacobian, own) & ~at_limit & ~unidentified
        se = np.where(at_limit | unidentified | pinned, np.nan, se)
        return Reading(estimate, se, at_limit, unidentified, pinned)

    def _moves_nearby(self, term: Term, estimate: Array) -> Array:
        """A step function has no slope, which does not make it certain."""
        return ~np.isclose(term.rows_of_many(self._nearby), estimate, 1e-9, 1e-12).all(0)

    @cached_property
    def _nearby(self) -> Array:
        return self.on_constraints(self.x + 2 * self.covariance.draw(np.random.default_rng(0), 16))

    @property
    def is_regular(self) -> bool:
        """Unlike the maximum's own verdict, this allows for a ridge in REML's coefficients."""
        return self.maximum.is_regular and not self.problem.request.aliased

    @cached_property
    def witnesses(self) -> list[Array]:
        """Other points that fit just as well, with any effects at their modes."""
        complete = self.restricted.objective.latent.with_modes
        found = list(map(complete, self.maximum.geometry.witnesses))
        if self.problem.request.aliased:
            found += list(self.x + level_steps(self.problem))
        return found

    @cached_property
    def degeneracy(self) -> Degeneracy:
        maximum = self.maximum
        geometry = replace(maximum.geometry, witnesses=self.witnesses)
        elsewhere = [(other.x, other.covariance) for other in self._elsewhere()]
        return Degeneracy(self.x, self.covariance, geometry, maximum.exact_fit, elsewhere)

    def _elsewhere(self) -> list["Solution"]:
        """The fit at other points of its ridge. An error that differs there means nothing."""
        maximum = self.maximum
        if (
            not maximum.geometry.ridges
            or maximum.active_set
            or self.restricted.objective.traits.is_concave
            or self.is_kinked
        ):
            return []
        found = []
        for x in maximum.geometry.witnesses[:6]:
            restricted = maximum.restricted.holding(x, np.empty(0, int))
            ascent = trust_region_newton(restricted, x[restricted.free], iterations=20)
            if ascent.converged and is_quadratic(restricted, ascent):
                there = replace(
                    maximum, x=restricted.point(ascent.z), restricted=restricted, ascent=ascent
                )
                found.append(Solution.observed(self.problem, self.restricted, there, self.initial))
        return found

    def _pinned(self, jacobian: Matrix, se: Array) -> Array:
        """Rows that would move if the breakpoints let them, and cannot while they hold."""
        if not len(self._held):
            return np.zeros(len(se), bool)
        bound = np.linalg.norm(abs(jacobian) @ np.abs(self.covariance.root), axis=1)
        return touches(jacobian, self._held) & (se <= 1e-8 * bound) & (not self.maximum.exact_fit)

    def variable(self, name: str, covariance: FactoredCovariance | None = None) -> Reading:
        """`read`, with what only free variables have: ties, and signs that are not forced."""
        term = self.problem.quantity(name)
        found, span = self.read(term, covariance), self.problem.parameters.spans.get(name)
        geometry = self.maximum.geometry
        if span is None or geometry.recession is None:
            return found
        estimate, se, at_limit, unidentified, _ = found
        transform = self.problem.graph.unknowns[name].transform
        if transform is None:
            unforced = np.isin(span, geometry.unforced)
            estimate, se = np.where(unforced, np.nan, estimate), np.where(unforced, np.nan, se)
            at_limit, unidentified = at_limit | unforced, unidentified & ~unforced
        elif self.problem.graph.unknowns[name].is_ordered:
            gaps = np.diff(term.rows(geometry.beyond(self.x)[0]))
            closes = (np.abs(gaps) <= 1e-20 * np.abs(se[1:])) | (gaps == 0)
            tied = np.append(closes, False) | np.append(False, closes)
            estimate = estimate.copy()
            for i in np.flatnonzero(closes):
                estimate[i + 1] = estimate[i]
            se, at_limit = np.where(tied, np.nan, se), at_limit | tied
        return Reading(estimate, se, at_limit, unidentified, found.pinned)
