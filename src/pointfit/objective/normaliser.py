"""Makes the density of integrated effects integrate to one, whatever the other parameters are.

A marginal likelihood is the integral of p(y | u) p(u | theta) over u. If the model gives only
g(u, theta), as with a penalty or PyMC's ICAR, then p is g / Z(theta), where Z is the integral of g.
Without Z the estimate of theta is wrong. For a Gaussian g, Laplace's method gives Z exactly; an
improper one is integrated over the directions that it constrains (the pseudo-determinant).
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from scipy import linalg, sparse
from scipy.sparse.linalg import eigsh

import pointfit.tolerances as tol
from pointfit.errors import ModelError, listing
from pointfit.model.parameters import Parameters
from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.objective.adjusted import Adjusted
from pointfit.objective.base import Objective
from pointfit.objective.effects import RowEffects
from pointfit.objective.joint import Joint, Part
from pointfit.objective.laplace import LaplaceMarginal
from pointfit.objective.links import is_normal
from pointfit.terms.base import Block, Term, along, assemble

_LARGEST_DENSE = 1500  # effects whose null space is found by a dense eigendecomposition
_RULE_STEP, _RULE_REACH = 1 / 16, 3.5  # of the double-exponential rule, in its own variable
_RULE_AGREEMENT = 1e-3  # with twice the step, whose error is about the root of this step's


class Normaliser(Term):
    """One row: minus the log of `mass`, an integral that depends on the coordinates `depends`."""

    count = 1

    def __init__(self, mass: Objective, depends: Array, origin: Array, offset: float = 0) -> None:
        self.mass, self.depends, self.origin, self.offset = mass, depends, origin, offset
        self.size, self.work = mass.traits.size, mass.traits.work if len(depends) else 0.0
        self._constant = None if len(depends) else mass.value(origin)

    @property
    def precision(self) -> float:
        return self.mass.traits.precision if len(self.depends) else super().precision

    def _point(self, x: Array) -> Array:
        point = self.origin.copy()
        point[self.depends] = x[self.depends]
        return point

    def rows(self, x: Array) -> Array:
        values = [self.evaluate(point, 0).value for point in x.reshape(-1, self.size)]
        return np.reshape(values, (*x.shape[:-1], 1))

    def within(self, x: Array, order: int, weights: Array | None, free: Array) -> Derivatives:
        wanted = np.intersect1d(self.depends, free) if order else self.depends[:0]
        found = Derivatives(self._constant)
        if self._constant is None:
            found = self.mass.evaluate(self._point(x), order if len(wanted) else 0, wanted)
        value = -found.value - self.offset if np.isfinite(found.value) else -np.inf
        gradient, blocks = np.zeros(self.size), []
        if len(wanted) and np.isfinite(value):
            gradient[wanted] = -found.gradient
            blocks = [Block(wanted, wanted, -found.hessian, False)] if order == 2 else []
        hessian = assemble(blocks, self.size) if order == 2 else None
        return Derivatives(value, gradient if order else None, hessian)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        return along(self.within(x, order, None, self.depends), basis)

    def jacobian(self, x: Array) -> Matrix:
        return self.evaluate(x, 1).gradient[None]

    def effect_scores(self, x: Array, basis: Array) -> tuple[Array, Array] | None:
        if not len(self.depends):
            return None
        laplace = self.mass.base if isinstance(self.mass, Adjusted) else self.mass
        assert isinstance(laplace, LaplaceMarginal)
        own = np.zeros(basis.shape)
        own[self.depends] = basis[self.depends]
        first = np.unique(laplace.groups.of_effect, return_index=True)[1]
        return laplace.coordinates[first], -np.vstack(
            list(self.mass.units.scores(self._point(x), own))
        )

    def check_derivatives(self, x: Array) -> bool:
        return bool(len(self.depends)) and self.mass.check_derivatives(self._point(x))


@dataclass(frozen=True)
class Normalisation:
    """The terms to add, and the variables whose density has a mass that cannot be found."""

    parts: tuple[Part, ...] = ()
    unknown: tuple[str, ...] = ()


def normalise(
    joint: Joint,
    parameters: Parameters,
    names: Sequence[str],
    penalised: Collection[Collection[str]],
    flat: Collection[str],
) -> Normalisation:
    """For the continuous integrated `names`. Each set in `penalised` shares a prior Potential."""
    blocks = [{name} for name in names]
    for shared in penalised:
        joined = [block for block in blocks if not block.isdisjoint(shared)]
        blocks = [b for b in blocks if b not in joined] + [set().union(*joined)] * bool(joined)
    parts, unknown = [], []
    for block in blocks:
        members = [name for name in names if name in block]
        has_penalty = any(not block.isdisjoint(shared) for shared in penalised)
        op = parameters.graph.unknowns[members[0]].rv.owner.op
        is_pymcs = not (has_penalty or isinstance(op, CustomDistRV | CustomSymbolicDistRV))
        if any(parameters.graph.unknowns[n].is_cut_short and n not in flat for n in members):
            unknown += members
            continue
        # PyMC's univariate densities are whole, and a flat one is meant to be improper.
        if (is_pymcs and not getattr(op, "ndim_supp", 0)) or block <= set(flat):
            continue
        density = Joint([part for part in joint.parts if part.name in block], joint.size, 0)
        if is_normal(density, np.sort(parameters.coordinates(members)), parameters.start):
            continue
        found = _normaliser(density, parameters, members, is_pymcs)
        if found is None and has_penalty:
            _refuse_if_estimates_suffer(density, parameters, members)
            unknown += members
        elif found is not None and not _is_one(found, parameters, members):
            parts.append(Part(members[-1], found))
    return Normalisation(tuple(parts), tuple(unknown))


def _others(density: Joint, own: Array) -> Array:
    return np.setdiff1d(np.concatenate([part.term.depends for part in density.parts]), own)


def _refuse_if_estimates_suffer(density: Joint, parameters: Parameters, names: list[str]) -> None:
    if len(others := _others(density, parameters.coordinates(names))):
        raise ModelError(
            f"The prior Potential on {listing(names)} cannot be normalised, since it is neither "
            "Gaussian nor a sum over single effects. That would bias "
            f"{listing(parameters.owners(others))}. Declare the effects by a distribution, or call "
            'the Potential "likelihood" if it should be used as it stands.'
        )


def _is_one(found: Normaliser, parameters: Parameters, names: list[str]) -> bool:
    level = tol.SAME_MASS * len(parameters.coordinates(names))
    return not len(found.depends) and abs(found.evaluate(found.origin, 0).value) < level


def _normaliser(
    density: Joint, parameters: Parameters, names: list[str], only_gaussian: bool
) -> Normaliser | None:
    own = np.sort(parameters.coordinates(names))
    points = [x for x in parameters.generic_points(3) if np.isfinite(density.value(x))]
    if len(points) < 2:
        return None
    origin, offset = points[0], 0.0
    mass: Objective | None = None

    def laplace(latent: Array) -> LaplaceMarginal:
        return LaplaceMarginal(density, latent, names, parameters.start, parameters.stride)

    whole = laplace(own)
    if whole.effects.is_quadratic or _is_gaussian(density, origin, own):
        mass = whole
        if whole.peak(origin) is None:
            null = _null_space(-density.evaluate(origin, 2, own).hessian)
            if not all(_is_level_along(density, x, own, null) for x in points):
                return None
            # Hold a coordinate for each null direction: pdet(Q) = det(Q_rest) / det(N_held)^2.
            held = linalg.qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]
            mass, offset = laplace(np.delete(own, held)), np.linalg.slogdet(null[held])[1]
    elif not only_gaussian:
        mass = _by_quadrature(whole, origin)
    if mass is None or not np.isfinite(values := [mass.value(x) for x in points]).all():
        return None
    # An analytic function that is the same at random points is constant.
    is_constant = np.ptp(values) < tol.SAME_MASS * len(own)
    return Normaliser(mass, own[:0] if is_constant else _others(density, own), origin, offset)


def _is_gaussian(density: Joint, x: Array, own: Array) -> bool:
    """Whether the Hessian in the effects predicts their gradient far away."""
    here, far = density.evaluate(x, 2, own), x.copy()
    far[own] += np.random.default_rng(0).standard_normal(len(own))
    change = here.hessian @ (far - x)[own]
    miss = density.evaluate(far, 1, own).gradient - here.gradient - change
    return bool(np.linalg.norm(miss) <= 1e-6 * np.linalg.norm(change))


def _null_space(precision: Matrix) -> Array:
    """Orthonormal columns."""
    size, level = precision.shape[0], tol.NULL_PRECISION * abs(precision).max()
    if size <= _LARGEST_DENSE or not sparse.issparse(precision):
        values, vectors = np.linalg.eigh(dense(precision))
        return vectors[:, values < level]
    for count in (8, 64, 512):
        values, vectors = eigsh(precision, count, sigma=-1e3 * level, v0=np.sin(np.arange(size)))
        if values.max() > level:
            break
    return vectors[:, values < level]


def _is_level_along(density: Joint, x: Array, own: Array, null: Array) -> bool:
    moved = x.copy()
    moved[own] += 100 * null @ np.random.default_rng(0).uniform(0.5, 1, null.shape[1])
    is_level = np.isclose(density.value(moved), density.value(x), 1e-7, 1e-5)
    return bool(0 < null.shape[1] < len(own) and is_level)


class _DoubleExponential(Adjusted):
    """Integrates each independent effect by the trapezoid rule in t, for u = sinh(pi/2 sinh t)."""

    base: LaplaceMarginal

    def __init__(self, base: LaplaceMarginal) -> None:
        super().__init__(base, lambda x: float(self.corrections(x).sum()), base.strides)

    def corrections(self, x: Array, step: float = _RULE_STEP) -> Array:
        """The log ratio of each integral to its Laplace approximation."""
        groups, peak = self.base.groups, self.base.peak(x)
        if peak is None:
            return np.full(groups.count, np.nan)
        density, mode = groups.densities(peak.x), peak.x[self.base.coordinates]
        width, top = peak.factor.draw(np.ones(len(mode))), density(mode)
        t = np.arange(-_RULE_REACH, _RULE_REACH + step / 2, step)
        inner = np.pi / 2 * np.sinh(t)
        weights = step * np.pi / 2 * np.cosh(t) * np.cosh(inner) / np.sqrt(2 * np.pi)
        heights = (np.nan_to_num(np.exp(density(mode + z * width) - top)) for z in np.sinh(inner))
        return np.log(sum(w * height for w, height in zip(weights, heights, strict=True)))

    def adjustment_by_unit(self, x: Array) -> Array:
        return self.corrections(x)


def _by_quadrature(laplace: LaplaceMarginal, x: Array) -> Objective | None:
    if not isinstance(laplace.effects, RowEffects) or laplace.groups.largest > 1:
        return None
    mass = _DoubleExponential(laplace)
    gap = mass.corrections(x) - mass.corrections(x, 2 * _RULE_STEP)
    return mass if np.all(np.abs(gap) < _RULE_AGREEMENT) else None
