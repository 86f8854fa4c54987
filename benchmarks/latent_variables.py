"""Item response and abundance models beside their peers, and the cost of the default accuracy.

girth must be installed. It gives no standard errors, and our times include them.
"""

import girth
import numpy as np
import pymc as pm
from scipy import optimize, special
from timing import header, row, timed

import pointfit as pf


def fitted(model, **options):
    return timed(lambda: pf.fit(model, flat=True, progressbar=False, **options))


def two_parameter(rng, people, items):
    slopes, ability = rng.uniform(0.7, 2, items), rng.normal(size=(people, 1))
    y = rng.logistic(slopes * (ability - rng.normal(size=items))) > 0
    with pm.Model() as model:
        gap = pm.Normal("ability", shape=(people, 1)) - pm.Flat("difficulty", shape=items)
        pm.Bernoulli("y", logit_p=pm.HalfFlat("slope", shape=items) * gap, observed=y)
    ours = fitted(model, integrate=["ability"], quadrature=21)[1]
    return ours, timed(lambda: girth.twopl_mml(y.T.astype(int)))[1]


def graded(rng, people, items):
    scores = rng.logistic(rng.uniform(0.7, 2, items) * rng.normal(size=(people, 1)))
    y = np.digitize(scores + rng.normal(0, 0.3, items), [-1.2, 0, 1.2])
    with pm.Model() as model:
        ordered, first = pm.distributions.transforms.ordered, np.tile([-1.0, 0, 1], (items, 1))
        cuts = pm.Normal("cuts", shape=(items, 3), transform=ordered, initval=first)
        eta = pm.HalfFlat("slope", shape=items) * pm.Normal("ability", shape=(people, 1))
        pm.OrderedLogistic("y", eta, cuts, observed=y, compute_p=False)
    ours = fitted(model, integrate=["ability"], quadrature=21)[1]
    return ours, timed(lambda: girth.grm_mml(y.T + 1))[1]


def abundance(rng, sites, visits):
    """The peer sums to a fixed 60, with a formula that was simplified for this model alone."""
    cover, effort = rng.normal(size=(sites, 1)), rng.normal(size=(sites, visits))
    y = rng.binomial(rng.poisson(np.exp(1 + 0.5 * cover)), special.expit(0.6 * effort))
    with pm.Model() as model:
        a, b = pm.Flat("a", shape=2), pm.Flat("b", shape=2)
        present = pm.Poisson("present", pm.math.exp(a[0] + a[1] * cover))
        pm.Binomial("y", present, logit_p=b[0] + b[1] * effort, observed=y)
    n = np.arange(61)
    with np.errstate(divide="ignore"):
        ways = np.log(special.comb(n, y[..., None])).sum(1) - special.gammaln(n + 1)

    def loss(theta):
        rate, odds = theta[0] + theta[1] * cover, theta[2] + theta[3] * effort
        unseen = rate + special.log_expit(-odds).sum(1, keepdims=True)
        total = special.logsumexp(ways + n * unseen, axis=1).sum()
        return np.exp(rate).sum() - (y * odds).sum() - total

    fit, ours = fitted(model, integrate=["present"])
    found, theirs = timed(lambda: optimize.minimize(loss, np.zeros(4)))
    assert abs(fit.loglik + found.fun) < 1e-3
    return ours, theirs


def default_against_laplace(rng, rows, levels):
    x, picks = rng.normal(size=rows), [rng.integers(count, size=rows) for count in levels]
    effects = sum(rng.normal(0, 0.7, pick.max() + 1)[pick] for pick in picks)
    with pm.Model() as model:
        eta, names = pm.Flat("a") + pm.Flat("b") * x, [f"u{k}" for k in range(len(levels))]
        for name, pick, count in zip(names, picks, levels, strict=True):
            eta += pm.Normal(name, 0, pm.HalfFlat(f"{name}_scale"), shape=count)[pick]
        pm.Bernoulli("y", logit_p=eta, observed=rng.logistic(0.4 * x + effects) > 0)
    plain = fitted(model, integrate=names, quadrature=1)[1]
    fit, seconds = fitted(model, integrate=names)
    return plain, seconds, fit.description.method.partition(",")[0]


def main():
    rng = np.random.default_rng(0)
    two_parameter(rng, 100, 4)
    header("Model", "Size", "pointfit (s)", "Peer (s)", "Peer")
    for name, case, sizes, peer in [
        ("2PL", two_parameter, [(2000, 20), (20_000, 20)], "girth"),
        ("Graded response", graded, [(1000, 10), (10_000, 10)], "girth"),
        ("N-mixture", abundance, [(300, 4), (3000, 4)], "NumPy"),
    ]:
        for size in sizes:
            row(name, f"{size[0]:,} x {size[1]}", *case(rng, *size), peer)
    print()
    header("Binary rows", "Levels", "quadrature=1 (s)", "Default (s)", "Method")
    for rows, levels in [(200_000, [5000]), (50_000, [1000, 50]), (200_000, [5000, 2000])]:
        crossed = " x ".join(f"{count:,}" for count in levels)
        row(f"{rows:,}", crossed, *default_against_laplace(rng, rows, levels))


if __name__ == "__main__":
    main()
