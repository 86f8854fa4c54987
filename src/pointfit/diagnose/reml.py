"""The errors of a REML fit, their degrees of freedom, and the effective size of its effects.

The error of a coefficient or an effect takes the variance parameters as known, as in lme4 and mgcv.
Student's t then allows for their being estimated, with Satterthwaite's degrees of freedom:

    df = 2 v^2 / (g' V g)

Here v is the variance of the quantity, g its gradient in the variance parameters, and V their
covariance. Only a Gaussian model's variance parameters can be taken as known, since only they are
asymptotically independent of the coefficients. The error of any other parameter, such as a cutpoint
or the midpoint of a curve, is passed on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pointfit.diagnose.roles import variance_parameters
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.types import Array, Matrix, scale_rows, selecting_matrix, touches
from pointfit.objective.importance import is_exact
from pointfit.objective.problem import Problem
from pointfit.terms.base import Term

_STEP = 1e-3  # SE of a variance parameter, to each side, over which a variance is differenced
_MOST_DEGREES = 1e8  # beyond which the slope of a variance is only rounding


@dataclass(frozen=True, kw_only=True)
class RemlCovariance(FactoredCovariance):
    """Its draws keep the movement of the effects with the variance parameters; its errors do not.

    Without that movement a non-centred effect would take on the error of its scale, so a quantity
    that reads an effect is conditional on the variance parameters altogether.
    """

    problem: Problem
    x: Array

    @classmethod
    def of(cls, joint: FactoredCovariance, problem: Problem, x: Array) -> "RemlCovariance":
        return cls(**vars(joint), problem=problem, x=x)

    @cached_property
    def _effects(self) -> Array:
        return self.problem.parameters.coordinates(effect_names(self.problem))

    @cached_property
    def _own_root(self) -> Array:
        """Of the maximised parameters alone."""
        root = self.root.copy()
        root[self.problem.objective.latent.coordinates] = 0
        return root

    @cached_property
    def _roots(self) -> tuple[Array, Array]:
        """With the variance parameters held; and with them free, but moving nothing else."""
        problem, latent = self.problem, self.problem.objective.latent
        if not self.is_gaussian:
            return self.root, self.root
        nearby = self.x + self.draw(np.random.default_rng(0), 1)[0] / 10
        names = variance_parameters(problem, effect_names(problem), self.x, nearby)
        known, held = problem.parameters.coordinates(names), self._own_root.copy()
        held[known] = 0
        held = latent.covariance(self.x, held).root if held.any() else held
        free = held.copy()
        free[known] = self._own_root[known]
        return held, free

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the joint density is Gaussian in all that is integrated."""
        assert self.problem.integral is not None
        return is_exact(self.problem.integral.laplace, self.x)

    def _image(self, jacobian: Matrix) -> Array:
        held, free = self._roots
        return np.where(touches(jacobian, self._effects)[:, None], jacobian @ held, jacobian @ free)

    def variances(self, jacobian: Matrix) -> Array:
        return np.square(self._image(jacobian)).sum(1) + self.conditional().variances(jacobian)

    def covariance(self, jacobian: Matrix) -> Array:
        image = self._image(jacobian)
        return image @ image.T + self.conditional().covariance(jacobian)

    @cached_property
    def _neighbours(self) -> list[list[tuple[Array, FactoredCovariance]]]:
        """The point and the conditional covariance, to each side along each column of the root."""
        latent, nothing = self.problem.objective.latent, self.root[:, :0]
        return [
            [(x, latent.covariance(x, nothing)) for x in (self.x + step, self.x - step)]
            for step in _STEP * self._own_root.T
        ]

    def degrees(self, term: Term, scatter: Callable[[Array], Array] | None = None) -> Array:
        """Satterthwaite's degrees of freedom of each row; inf for a variance parameter.

        `scatter` gives a further variance at any point, such as that of a new observation.
        """
        if not (scatter or np.isin(term.depends, self.problem.objective.latent.coordinates).any()):
            return np.full(term.count, np.inf)
        further = scatter or (lambda _: np.zeros(term.count))
        jacobian, moves = term.jacobian(self.x), np.isin(term.depends, self._effects).any()
        noise = np.zeros(term.count)
        for pair in self._neighbours:
            up, down = (
                own.variances(term.jacobian(x) if moves else jacobian) + further(x)
                for x, own in pair
            )
            noise += np.square((up - down) / (2 * _STEP))
        with np.errstate(all="ignore"):
            degrees = 2 * np.square(self.variances(jacobian) + further(self.x)) / noise
        return np.where(degrees < _MOST_DEGREES, degrees, np.inf)


def effect_names(problem: Problem) -> list[str]:
    """The continuous integrated variables that have a distribution of their own."""
    names = [name for name in problem.integrated_names if name in problem.parameters.spans]
    return [name for name in names if name not in problem.reml_names]


def effective_df(problem: Problem, x: Array, given: FactoredCovariance) -> dict[str, float]:
    """For each integrated variable, its size less tr(C Q). They add up to the hat matrix's trace.

    C is the covariance of the effects `given` the other parameters, and Q is the curvature of the
    variable's own density, which is zero for a coefficient under REML.
    """
    joint, latent, found = problem.assembly.joint, problem.objective.latent.coordinates, {}
    for name in (name for name in problem.integrated_names if name in problem.parameters.spans):
        found[name] = float(len(problem.parameters.spans[name]))
        if name in problem.reml_names:
            found[name] -= sum(own == name for own, *_ in problem.request.aliased)
            continue
        parts = [part for part in joint.parts if part.name == name]
        own = np.intersect1d(latent, np.concatenate([part.term.depends for part in parts]))
        curvature = -joint.of_parts(parts).evaluate(x, 2, own).hessian
        picks = selecting_matrix(own, len(x))
        found[name] = max(found[name] - _trace(given, picks, curvature), 0.0)
    return found


def _trace(covariance: FactoredCovariance, picks: Matrix, other: Matrix) -> float:
    """The trace of `other` times the covariance of the coordinates that `picks` selects."""
    if not sparse.issparse(other):
        return float(np.sum(covariance.covariance(picks) * other))
    # Only the entries that `other` has are needed, and each follows from the variance of a sum.
    entries, sd = sparse.coo_array(other), np.sqrt(covariance.variances(picks))
    standard = sparse.csr_array(scale_rows(picks, 1 / sd))
    correlations = covariance.variances(standard[entries.row] + standard[entries.col]) / 2 - 1
    return float(entries.data @ (correlations * sd[entries.row] * sd[entries.col]))
