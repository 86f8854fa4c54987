"""Laplace's method, with exact gradients, for effects that reach the rows through linear maps.

The rows read working coordinates w = c + M y. The sparse M holds coefficients such as `scale * z`.
Most of y is the effects u themselves; the rest is totals of them, or Gaussian processes. If A is
minus the Hessian of the rows in w, that in u is T' A T for the whole map T from u to w.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from pointfit.numerics.cholesky import Factor, Pattern
from pointfit.numerics.congruence import SparseMap, WithTotals
from pointfit.numerics.differences import slopes
from pointfit.numerics.types import Array
from pointfit.numerics.whitened import DenseFactor, Whitened
from pointfit.objective.base import Objective
from pointfit.objective.effect_rows import EffectRows
from pointfit.objective.effects import MOST_PAIRS, Inner, RowEffects
from pointfit.objective.gaussian_rows import GaussianRows
from pointfit.objective.joint import Joint
from pointfit.objective.links import Links, NotLinearError, Process, find_links
from pointfit.terms.coloured import Coloured
from pointfit.terms.gaussian import GaussianTerm

_STEP = 1e-4  # standard errors, or e-folds, for the change of the mode with the parameters


class _Setting(NamedTuple):
    """What the parameters other than the effects decide."""

    point: Array  # the extended vector with no effects
    slopes: Array  # the entries of M
    system: Pattern | WithTotals | Whitened
    means: Array  # of the effects, where a process is centred
    curvature: Array | float  # of the Gaussian terms, on the pattern


class LinkedEffects:
    def __init__(self, joint: Joint, latent: Array, strides: Array, links: Links) -> None:
        self.joint, self.latent, self.strides, self.links = joint, latent, strides, links
        noise = [own.effects for own in links.processes if own.centred is None]
        self._direct = np.setdiff1d(np.arange(len(latent)), np.concatenate([[], *noise]))
        made = [own.places for own in links.processes if own.centred is None]
        made += [places for _, places in links.totals]
        self._y = np.concatenate([latent[self._direct], *made])
        self.working = np.concatenate([self._y, *(places for _, places in links.sparse)])
        self._number = np.full(links.size, -1)
        self._number[self.working] = np.arange(len(self.working))
        self.gaussians = []
        for part, loading in links.gaussians:
            assert isinstance(part.term, GaussianTerm)
            if GaussianRows.pair_count(part.term, loading) > MOST_PAIRS:
                raise NotLinearError
            loading = loading[:, self._direct]
            loading.resize((loading.shape[0], len(self.working)))
            self.gaussians.append(GaussianRows(part.term, part.row_weights(joint.weights), loading))
        extended = Joint(links.rows, links.size, joint.count, joint.weights)
        pairs = zip(extended.parts, extended.row_weights, strict=True)
        rows = [EffectRows(part.term, weights, self.working) for part, weights in pairs]  # type: ignore[arg-type]
        if sum(own.pair_count for own in rows) > MOST_PAIRS:
            raise NotLinearError
        self.rows = RowEffects(extended, self.working, rows, [g.entries for g in self.gaussians])
        self.is_quadratic, self.count = self.rows.is_quadratic, self.rows.count
        for own in self.gaussians:
            own.attach(self.rows.pattern)
        self._map = self._sparse_map() if links.sparse else None
        self._pattern = self.rows.pattern if self._map is None else self._map.image
        self._system: Pattern | WithTotals = self._pattern
        if links.totals:
            self._system = WithTotals(self._pattern, np.column_stack([v for v, _ in links.totals]))
        self._known: tuple[Array, _Setting | None] | None = None

    @classmethod
    def of(
        cls, joint: Objective, latent: Array, start: Array, strides: Array
    ) -> "LinkedEffects | None":
        if not isinstance(joint, Joint):
            return None
        try:
            return cls(joint, latent, strides, find_links(joint, latent, start))
        except NotLinearError:
            return None

    def with_others_of(self, joint: Joint) -> "LinkedEffects":
        """For a joint density that lacks some parts, none of which reads the effects."""
        same, others = copy(self), [part for part in self.links.others if part in joint.parts]
        same.joint, same.links = joint, replace(self.links, others=others)
        return same

    def _sparse_map(self) -> SparseMap:
        own, linear = np.arange(len(self._y)), self.links.sparse
        rows = [own, *(self._number[places[term.rows]] for term, places in linear)]
        cols = [own, *(self._number[self.latent[term.cols]] for term, _ in linear)]
        return SparseMap(self.rows.pattern, np.concatenate(rows), np.concatenate(cols), len(own))

    def _setting(self, x: Array) -> _Setting | None:
        outer, known = x.copy(), self._known
        outer[self.latent] = 0
        if known is None or not np.array_equal(known[0], outer):
            known = self._known = outer, self._settle(outer)
        return known[1]

    def _settle(self, outer: Array) -> _Setting | None:
        links, means = self.links, np.zeros(len(self.latent))
        system = self._whitened(outer) if links.processes else self._system
        curvatures = [own.negative_hessian(outer) for own in self.gaussians]
        if system is None or any(own is None for own in curvatures):
            return None
        for own in (own for own in links.processes if own.centred is not None):
            means[own.effects] = -own.centred.forms.residuals.values(outer)[0]  # type: ignore[union-attr]
        point = np.concatenate([outer, *(term.rows(outer) for term, _ in links.inner)])
        entries = [np.ones(len(self._y)), *(term.values(outer) for term, _ in links.sparse)]
        return _Setting(point, np.concatenate(entries), system, means, sum(curvatures))  # type: ignore[arg-type]

    def _whitened(self, x: Array) -> Whitened | None:
        processes, size = self.links.processes, len(self.latent)
        roots = [own.matrices.roots(x) for own in processes]
        lowers = [own.lower[0] for own in roots if own is not None]
        if len(lowers) < len(roots):
            return None
        pairs = list(zip(processes, lowers, strict=True))
        if np.array_equal(processes[0].effects, np.arange(size)):
            matrix = lowers[0]
        else:
            matrix = np.zeros((size, size))
            matrix[np.arange(len(self._direct)), self._direct] = 1
            for own, lower in pairs:
                matrix[np.ix_(self._number[own.places], own.effects)] = lower
        white = np.concatenate([own.effects for own in processes])
        centred = [(own.effects, lower) for own, lower in pairs if own.centred is not None]
        product = processes[0].matrices.triangles(x)[0] if matrix is lowers[0] else None
        return Whitened(self._pattern, matrix, white, centred, product)

    def _forward(self, at: _Setting, u: Array) -> tuple[Array, Array]:
        """The change of y and of w with the effects."""
        if isinstance(at.system, Whitened):
            y = at.system.times(at.system.whiten(u))
            y[: len(self._direct)] = u[self._direct]
        else:
            y = at.system.forward(u) if isinstance(at.system, WithTotals) else u
        return y, y if self._map is None else self._map.forward(at.slopes, y)

    def _in_y(self, at: _Setting, gradient: Array) -> Array:
        return gradient if self._map is None else self._map.backward(at.slopes, gradient)

    def _backward(self, at: _Setting, gradient: Array, u: Array) -> tuple[float, Array]:
        """The log density of the processes, and the whole gradient in u from the rest's in w."""
        system, gradient = at.system, self._in_y(at, gradient)
        if not isinstance(system, Whitened):
            return 0.0, system.backward(gradient) if isinstance(system, WithTotals) else gradient
        noise, white = system.whiten(u - at.means)[system.white], system.times(gradient, True)
        white[system.white] -= noise
        return -noise @ noise / 2 - system.log_jacobian, system.whiten(white, transposed=True)

    def _gaussian(self, x: Array, u: Array) -> tuple[float, Array | float]:
        point = x.copy()
        point[self.latent] = u
        found = [own.value_and_gradient(point) for own in self.gaussians]
        return sum(value for value, _ in found), sum(gradient for _, gradient in found)

    def _in_working(self, x: Array, at: _Setting) -> Callable[[Array], Inner]:
        """All but the processes, with derivatives in w, as a function of the effects."""
        rows, weights = self.rows.given(at.point), self.joint.weights
        others = (p.term.evaluate(x, 0, p.row_weights(weights)).value for p in self.links.others)
        rest = self.joint.constant + sum(others) + sum(p.constant for p in self.links.processes)

        def inner(u: Array) -> Inner:
            found = rows(at.point[self.working] + self._forward(at, u)[1])
            value, gradient = self._gaussian(x, u)
            return found._replace(
                value=found.value + value + rest,
                gradient=found.gradient + gradient,
                negative_hessian=found.negative_hessian + at.curvature,
            )

        return inner

    def given(self, x: Array) -> Callable[[Array], Inner]:
        if (at := self._setting(x)) is None:
            return lambda u: Inner(-np.inf, u, self._pattern, u)
        working = self._in_working(x, at)

        def inner(u: Array) -> Inner:
            found = working(u)
            value, gradient = self._backward(at, found.gradient, u)
            matrix = found.negative_hessian
            matrix = matrix if self._map is None else self._map.congruent(at.slopes, matrix)
            return Inner(found.value + value, gradient, at.system, matrix)

        return inner

    def covariances(self, x: Array, factor: Factor) -> Array:
        """Those of w, on the pattern of `rows`."""
        if self._map is None or (at := self._setting(x)) is None:
            return factor.inverse
        return self._map.spread(at.slopes, np.zeros(len(self.rows.pattern.keys)), factor.inverse)[0]

    def gradient(self, x: Array, factor: Factor, free: Array) -> Array:
        at, links, u = self._setting(x), self.links, x[self.latent]
        assert at is not None
        here, point = self._in_working(x, at)(u), at.point.copy()
        point[self.working] += self._forward(at, u)[1]
        inverse, matrix, by_entry = factor.inverse, here.negative_hessian, np.empty(0)
        if self._map is not None:
            inverse, by_entry = self._map.spread(at.slopes, matrix, inverse)
        adjoints: list[Array] = []

        def solve(gradient: Array) -> Array:
            whole = self._backward(at, gradient + self._gaussian(x, u)[1], u)[1]
            adjoints.extend(self._forward(at, factor.solve(whole)))
            return adjoints[1]

        extended = self.rows.pull_back(self.rows.slopes(point, inverse, solve))
        total = extended[: len(x)]
        for part in links.others:
            total += part.term.evaluate(x, 1, part.row_weights(self.joint.weights)).gradient
        for gaussian in self.gaussians:
            total += gaussian.pull_back(x, inverse, adjoints[1])
        made = {int(own.places[0]) for own in links.processes}
        for term, places in links.inner:
            if not (isinstance(term, Coloured) and places[0] in made):
                total += term.evaluate(x, 1, extended[places]).gradient
        if self._map is not None:
            by_entry = here.gradient[self._map.rows] * adjoints[0][self._map.cols] - by_entry / 2
            ends = np.cumsum([len(self._y), *(len(term.rows) for term, _ in links.sparse)])
            for (linear, _), own in zip(links.sparse, np.split(by_entry, ends)[1:], strict=False):
                total += 0 if linear.is_constant else linear.pull_back(x, own)
        cotangents = [extended[own.places] for own in links.processes]
        for process, cotangent in zip(links.processes, cotangents, strict=True):
            assert isinstance(factor, DenseFactor)
            gradient = self._in_y(at, here.gradient)
            total += self._through_process(x, process, factor, gradient, cotangent)
        return total[free]

    def _through_process(
        self,
        x: Array,
        process: Process,
        factor: DenseFactor,
        gradient: Array,
        cotangent: Array,
    ) -> Array:
        """The derivative in K is (a c' + c a' - a a' - A + A S A) / 2, and that in the mean is c.

        a is the gradient of the rows in the process, c is that of the whole approximation, and S
        is the covariance of y.
        """
        total, own = np.zeros(len(x)), self._number[process.places]
        if len(process.matrices.positions):
            slope = gradient[own]
            lower = factor.reduction(own)
            blas.dsyr2(-1.0, slope, cotangent - slope / 2, a=lower.T, overwrite_a=True)
            found = process.matrices.pull_back(x, 1, lower[None])
            total[process.matrices.positions] = -found.gradient / 2
        if process.centred is not None:
            total -= process.centred.forms.residuals.pull_back(x, 1, cotangent[None]).gradient
        return total

    def cross(self, x: Array, directions: Array) -> Array:
        """By differences, for directions that are about a standard error long."""
        if not directions.shape[1]:
            return np.zeros((len(self.latent), 0))
        is_log = np.isfinite(self.strides)
        lengths = _STEP / np.abs(directions[is_log]).max(0, initial=1.0)

        def gradient(point: Array) -> Array:
            return self.given(point)(point[self.latent]).gradient

        return slopes(gradient, x, directions * lengths, accurate=False) / lengths
