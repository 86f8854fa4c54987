"""The proposal: a mixture of multivariate t distributions, fitted to weighted points by EM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from pointfit.numerics.types import Array

# Each component gives this share to a Cauchy distribution with its centre and shape, so that the
# ratio of the posterior to the proposal stays bounded even under a Cauchy prior.
_DEFENSIVE = 0.04
_DEGREES = np.array([1.0, 2, 4, 8, 16, 40, 200])  # of freedom, from which a component chooses
_LEAST_SHARE = 0.01  # of a component, so that a small mode is still visited
_EM_STEPS = 6


def log_sum(rows: Array) -> Array:
    """Over the first axis; SciPy's `logsumexp` takes ten times as long on short arrays."""
    top = rows.max(0)
    top = np.where(np.isfinite(top), top, 0.0)
    return top + np.log(np.exp(rows - top).sum(0))


def log_student(squares: Array, df: Array | float, size: Array | int) -> Array:
    """The standard multivariate t density, at points with these squared lengths."""
    constant = special.gammaln((df + size) / 2) - special.gammaln(df / 2)
    return constant - size / 2 * np.log(df * np.pi) - (df + size) / 2 * np.log1p(squares / df)


class Component(NamedTuple):
    share: float
    centre: Array
    root: Array  # of the scale matrix
    df: float

    def whitened(self, points: Array) -> Array:
        return (points - self.centre) @ np.linalg.inv(self.root).T

    def squares(self, points: Array) -> Array:
        white = self.whitened(points)
        return np.einsum("ij,ij->i", white, white)

    @property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(self.root)[1])

    def log_parts(self, squares: Array) -> Array:
        """The density of its body and of its defensive part, each times its share."""
        size, height = len(self.centre), np.log(self.share) - self.log_volume
        body = log_student(squares, self.df, size) + np.log1p(-_DEFENSIVE)
        return height + np.array([body, log_student(squares, 1.0, size) + np.log(_DEFENSIVE)])


class StudentMixture:
    def __init__(self, components: Sequence[Component]) -> None:
        total = sum(own.share for own in components)
        shares = np.array([max(own.share / total, _LEAST_SHARE) for own in components])
        self.shares, self.size = shares / shares.sum(), len(components[0].centre)
        pairs = zip(components, self.shares, strict=True)
        self.components = [own._replace(share=share) for own, share in pairs]

    def _log_parts(self, points: Array) -> Array:
        return np.vstack([own.log_parts(own.squares(points)) for own in self.components])

    def log_density(self, points: Array) -> Array:
        return log_sum(self._log_parts(points))

    def draw(self, rng: np.random.Generator, count: int, is_balanced: bool = False) -> Array:
        """Independent draws, unless `is_balanced`.

        Then the noise comes in opposite pairs and has exactly the unit covariance. That removes
        most of the Monte Carlo error from the moments to which the next mixture is fitted.
        """
        chosen, points = rng.choice(len(self.shares), count, p=self.shares), []
        for number, own in enumerate(self.components):
            wanted = int(np.sum(chosen == number))
            is_paired = is_balanced and wanted > 8 * self.size
            noise = rng.standard_normal(((wanted + 1) // 2 if is_paired else wanted, self.size))
            if is_paired:
                noise = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / len(noise))).T
            df = np.where(rng.random(len(noise)) < _DEFENSIVE, 1.0, own.df)
            steps = (noise * np.sqrt(df / rng.chisquare(df))[:, None]) @ own.root.T
            points.append(
                own.centre + (np.vstack([steps, -steps]) if is_paired else steps)[:wanted]
            )
        return rng.permutation(np.vstack(points))

    @property
    def parameter_count(self) -> float:
        return len(self.components) * (self.size + 1) * (self.size + 2) / 2

    def fitted(self, points: Array, weights: Array, steps: int = _EM_STEPS) -> "StudentMixture":
        """EM from this mixture, with `weights` that sum to one."""
        mixture = self
        for _ in range(steps):
            squares = [own.squares(points) for own in mixture.components]
            pairs = list(zip(mixture.components, squares, strict=True))
            parts = np.array([own.log_parts(square) for own, square in pairs])
            memberships = weights * np.exp(parts - log_sum(np.concatenate(parts)))
            mixture = StudentMixture(
                [
                    _refitted(*pair, points, own)
                    for pair, own in zip(pairs, memberships, strict=True)
                ]
            )
        return mixture

    def with_component(self, centre: Array, share: float) -> "StudentMixture":
        """One more, with the shape of the component that is highest there."""
        nearest = self.components[self._log_parts(centre[None]).argmax() // 2]
        return StudentMixture([*self.components, nearest._replace(centre=centre, share=share)])

    def split(self, points: Array, weights: Array) -> "StudentMixture":
        """Each large component as two, which lie along the direction in which it is most skewed."""
        parts, halves = self._log_parts(points), []
        for own, membership in zip(
            self.components, np.exp(parts - log_sum(parts))[::2], strict=True
        ):
            white = own.whitened(points)
            skew = (weights * membership * np.log1p(own.squares(points))) @ white
            if own.share * len(self.components) < 0.5 or not skew.any():
                halves.append(own)
                continue
            unit = skew / np.linalg.norm(skew)
            step = own.root @ unit
            half = own._replace(share=own.share / 2, root=own.root - 0.25 * np.outer(step, unit))
            halves += [half._replace(centre=own.centre + side * step) for side in (-0.7, 0.7)]
        return StudentMixture(halves)


def _refitted(own: Component, squares: Array, points: Array, memberships: Array) -> Component:
    """One M step. The last shape counts as a few points, so the new one is never singular."""
    size, total = len(own.centre), memberships.sum()
    if not (spread := np.square(memberships.sum(0)).sum()) > 0:
        return own._replace(share=0.0)
    df = _DEGREES[np.argmax(log_student(squares, _DEGREES[:, None], size) @ memberships[0])]
    degrees = np.array([[df], [1.0]])
    pull = (memberships * (degrees + size) / (degrees + squares)).sum(0)
    pull /= pull.sum()
    white = own.whitened(points)
    mean = pull @ white
    white -= mean
    count = total**2 / spread
    trust = count / (count + size + 2)
    scale = trust * (white.T * pull) @ white + (1 - trust) * np.eye(size)
    root = own.root @ np.linalg.cholesky(scale)
    return Component(total, own.centre + own.root @ mean, root, df)
