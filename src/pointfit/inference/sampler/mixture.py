"""The proposal: a mixture of multivariate t distributions, fitted to weighted points by EM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special
from scipy.cluster.vq import kmeans2

from pointfit.numerics.types import Array

# Each component gives this share to a Cauchy distribution with its centre and shape, so that the
# ratio of the posterior to the proposal stays bounded even under a Cauchy prior.
_DEFENSIVE = 0.04
_DEGREES = np.array([1.0, 2, 4, 8, 16, 40, 200])  # of freedom, from which a component chooses
_LEAST_SHARE = 0.01  # of a component, so that a small mode is still visited
_EM_STEPS = 6
_MOST_CLUSTERS, _POINTS_PER_PARAMETER = 64, 6  # of a mixture that is fitted to draws
_CLUSTER_DF, _SINGULAR = 4.0, 1e12  # and the condition number of a cluster with no shape


def log_sum(rows: Array) -> Array:
    """Over the first axis; SciPy's `logsumexp` takes ten times as long on short arrays."""
    top = rows.max(0)
    top = np.where(np.isfinite(top), top, 0.0)
    return top + np.log(np.exp(rows - top).sum(0))


def log_student(squares: Array, df: Array | float, size: Array | int) -> Array:
    """The standard multivariate t density, at points with these squared lengths."""
    constant = special.gammaln((df + size) / 2) - special.gammaln(df / 2)
    return constant - size / 2 * np.log(df * np.pi) - (df + size) / 2 * np.log1p(squares / df)


@dataclass(frozen=True, eq=False)
class Component:
    share: float
    centre: Array
    root: Array  # of the scale matrix
    df: float

    @cached_property
    def whitening(self) -> Array:
        return np.linalg.inv(self.root).T

    def whitened(self, points: Array) -> Array:
        return (points - self.centre) @ self.whitening

    def squares(self, points: Array) -> Array:
        white = self.whitened(points)
        return np.einsum("ij,ij->i", white, white)

    @cached_property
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
        least = min(_LEAST_SHARE, 1 / len(components) / 4)
        shares = np.array([max(own.share / total, least) for own in components])
        self.shares, self.size = shares / shares.sum(), len(components[0].centre)
        pairs = zip(components, self.shares, strict=True)
        self.components = [replace(own, share=share) for own, share in pairs]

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
        return StudentMixture([*self.components, replace(nearest, centre=centre, share=share)])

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
            half = replace(own, share=own.share / 2, root=own.root - 0.25 * np.outer(step, unit))
            halves += [replace(half, centre=own.centre + side * step) for side in (-0.7, 0.7)]
        return StudentMixture(halves)


def covering(points: Array, root: Array, rng: np.random.Generator) -> StudentMixture:
    """A mixture for unweighted draws, with as many components as they can determine.

    It starts from k-means on the standardised columns of `points @ root.T`.
    """
    count, size = points.shape
    wanted = count // (_POINTS_PER_PARAMETER * (size + 1) * (size + 2) // 2)
    columns = points @ root.T
    columns /= np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1.0)
    labels = kmeans2(columns, int(np.clip(wanted, 1, _MOST_CLUSTERS)), minit="++", rng=rng)[1]
    components = []
    for label in np.unique(labels):
        own = points[labels == label]
        gaps = own - own.mean(0)
        scale = gaps.T @ gaps / len(own)
        # A chain that was stuck leaves too few distinct points to show a shape.
        is_shaped = np.linalg.cond(scale) < _SINGULAR
        scale = scale if is_shaped else scale + np.eye(size) / len(own)
        components.append(Component(len(own), own.mean(0), np.linalg.cholesky(scale), _CLUSTER_DF))
    return StudentMixture(components)


def _refitted(own: Component, squares: Array, points: Array, memberships: Array) -> Component:
    """One M step. The last shape counts as a few points, so the new one is never singular."""
    size, total = len(own.centre), memberships.sum()
    if not (spread := np.square(memberships.sum(0)).sum()) > 0:
        return replace(own, share=0.0)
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
