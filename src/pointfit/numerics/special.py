"""Special functions that stay accurate in the tails, written for NumPy's vector instructions."""

from functools import reduce

import numpy as np
from scipy import special

from pointfit.numerics.types import Array

type Real = Array | float

_ASYMPTOTIC = 1e3  # argument from which a few terms of Stirling's series give every digit
_LOG_HALF = -0.693  # where 1 - exp(x) starts to cancel, and expm1 takes over from log1p
_LARGEST = 1e308  # a finite stand-in for an infinite maximum, since inf - inf is NaN
_MANY_VALUES = 200  # from which our polygamma's dozens of array operations beat SciPy's one
_MANY_COUNTS = 64  # from which a table of the distinct counts may repay its cost


def softplus(x: Real) -> Array:
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def sigmoid(x: Real) -> Array:
    return 1.0 / (1.0 + np.exp(-x))


def log1mexp(x: Real) -> Array:
    return np.where(x < _LOG_HALF, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def logerfc(x: Real) -> Array:
    return special.log_ndtr(-np.sqrt(2.0) * x) + np.log(2.0)


def inverse_mills_ratio(z: Array) -> Array:
    """The normal density over the normal CDF, which is the slope of the log CDF."""
    return np.sqrt(2 / np.pi) / special.erfcx(-np.sqrt(0.5) * z)


def _shifted_sum(terms: tuple[Real, ...]) -> tuple[Array, Array]:
    top = np.clip(reduce(np.maximum, terms), -_LARGEST, _LARGEST)
    return top, reduce(np.add, (np.exp(term - top) for term in terms))


def logsumexp(*terms: Real) -> Array:
    top, total = _shifted_sum(terms)
    return top + np.log(total)


def softmax_weight(term: Real, *terms: Real) -> Array:
    """exp(term - logsumexp(*terms)). The weights add up to one, however large the terms are."""
    top, total = _shifted_sum(terms)
    return np.exp(term - top) / total


def polygamma(order: int, x: Real) -> Array:
    """The polygamma function, with log-gamma as order -1."""
    if order < 1:
        return special.gammaln(x) if order < 0 else special.psi(x)
    if order > 2 or np.size(x) < _MANY_VALUES or np.min(x) <= 0:
        return (-1) ** (order + 1) * special.gamma(order + 1) * special.zeta(order + 1, x)
    return polygamma_by_series(order, x)


def polygamma_by_series(order: int, x: Real) -> Array:
    """Order 1 or 2, for x > 0, by ten steps of the recurrence and then Stirling's series.

    That takes 8 ns a value, where SciPy's zeta takes 140.
    """
    near = 0.0
    for shift in range(10):
        r = 1.0 / (x + shift)
        near = near + (r * r if order == 1 else r * r * r)
    r = 1.0 / (x + 10.0)
    bernoulli = np.array([7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6])
    if order == 1:
        return near + r * (1 + r * (0.5 + r * np.polyval(bernoulli, r * r)))
    series = np.polyval(bernoulli * np.arange(15, 2, -2), r * r)
    return -2 * near - r * r * (1 + r * (1 + r * series))


def polygamma_gap(order: int, a: Real, d: Real) -> Array:
    """polygamma(a + d) - polygamma(a), without the cancellation that a large `a` causes."""
    if np.ndim(d) == 1 and np.size(d) > _MANY_COUNTS and np.shape(a)[-1:] in ((), (1,)):
        counts = np.asarray(d).astype(np.intp)
        top = counts.max()
        if top < len(counts) // 2 and counts.min() >= 0 and (counts == d).all():
            return _gap(order, a, np.arange(top + 1.0))[..., counts]
    return _gap(order, a, d)


def _gap(order: int, a: Real, d: Real) -> Array:
    if order > 2 or not np.any(a > _ASYMPTOTIC):
        return polygamma(order, a + d) - polygamma(order, a)
    return gap_at_any_size(order, a, d)


def gap_at_any_size(order: int, a: Real, d: Real) -> Array:
    """For large arguments, Stirling's series, with the terms for a + d and a paired off."""
    b = a + d
    direct = polygamma(order, b) - polygamma(order, a)
    first = d / a / b  # 1/a - 1/b
    second = first * (1 / a + 1 / b)
    third = first * (1 / a**2 + 1 / (a * b) + 1 / b**2)
    if order == -1:
        series = (a - 0.5) * np.log1p(d / a) + d * (np.log(b) - 1) - first / 12 + third / 360
    elif order == 0:
        series = np.log1p(d / a) + first / 2 + second / 12
    elif order == 1:
        series = -first - second / 2 - third / 6
    else:
        series = second + third + second * (1 / a**2 + 1 / b**2) / 2
    return np.where(np.minimum(a, b) > _ASYMPTOTIC, series, direct)


def strong_product(a: Real, b: Real) -> Array:
    """A product in which zero wins over inf and NaN, as it does in a chain rule's dead branch."""
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def strong_quotient(a: Real, b: Real) -> Array:
    return np.where((a == 0) | np.isinf(b), 0.0, a / b)
