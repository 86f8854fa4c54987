"""Wide models and mixtures beside their peers: `python benchmarks/wide.py [case ...]`.

Each time runs from a declared model to its table of estimates and errors. scikit-learn makes one
start and gives no errors. A case's size is multiplied by ten if its name is followed by `x10`.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import pyfixest
import pymc as pm
import pytensor.tensor as pt
import statsmodels.api as sm
from iminuit import Minuit
from scipy import stats
from sklearn.mixture import GaussianMixture
from timing import header, row, timed

import pointfit as pf


def classes(rng, scale):
    """Multinomial logit, 30,000 rows, 25 classes, 8 columns"""
    rows = 30_000 * scale
    X = sm.add_constant(rng.normal(size=(rows, 7)))
    y = (X @ rng.normal(0, 0.3, (8, 25)) + rng.gumbel(size=(rows, 25))).argmax(1)
    logits = pt.concatenate([pt.zeros((rows, 1)), X @ pm.Flat("B", shape=(8, 24))], axis=1)
    pm.Categorical("y", logit_p=logits, observed=y)
    return "statsmodels", lambda: sm.MNLogit(y, X).fit(disp=0).llf, lambda fit: fit.loglik


def nuisances(rng, scale):
    """Counts in 500 bins, each a product over 150 nuisance parameters"""
    bins = 500 * scale
    slopes, signal = rng.normal(0, 0.01, (bins, 150)), 30 * rng.random(bins) ** 4
    y = rng.poisson(signal + 400 * np.prod(1 + slopes * rng.normal(size=150), axis=1))
    theta = pm.Flat("theta", shape=150)
    pm.Normal("auxiliary", theta, observed=np.zeros(150))
    mean = pm.Flat("mu", initval=1.0) * signal + 400 * pt.prod(1 + slopes * theta, axis=1)
    pm.Poisson("y", mean, observed=y)

    def background(p):
        return 400 * np.prod(1 + slopes * p[1:], axis=1)

    def loss(p):
        return p[1:] @ p[1:] / 2 - stats.poisson.logpmf(y, p[0] * signal + background(p)).sum()

    def gradient(p):
        residuals = 1 - y / (p[0] * signal + (own := background(p)))
        return np.r_[
            residuals @ signal, p[1:] + (residuals * own) @ (slopes / (1 + slopes * p[1:]))
        ]

    def peer():
        minuit = Minuit(loss, np.r_[1.0, np.zeros(150)], grad=gradient)
        minuit.errordef = 0.5
        return minuit.migrad().hesse().values[0]

    return "iminuit", peer, lambda fit: float(fit.estimate["mu"])


def _poisson_effects(rng, rows, level, **counts):
    table = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["u", "v"])
    truth, eta = level + table.to_numpy() @ [0.2, -0.1], table.to_numpy() @ pm.Flat("b", shape=2)
    for number, (name, count) in enumerate(counts.items()):
        table[name] = codes = rng.integers(count, size=rows)
        truth += rng.normal(0, 0.5, count)[codes]
        free = pm.Flat(name, shape=count - number)
        eta += (pt.concatenate([[0.0], free]) if number else free)[codes]
    table["y"] = rng.poisson(np.exp(truth))
    pm.Poisson("y", pt.exp(eta), observed=table["y"])
    formula = "y ~ u + v | " + " + ".join(counts)
    return (
        "pyfixest",
        lambda: pyfixest.fepois(formula, table, vcov="iid").coef()["u"],
        lambda fit: float(fit.estimate["b"][0]),
    )


def effects(rng, scale):
    """Poisson, 200,000 rows, 20,000 fixed effects, of which about 1,400 are infinite"""
    return _poisson_effects(rng, 200_000 * scale, -1.2, unit=20_000 * scale)


def two_way(rng, scale):
    """Poisson, 2,000,000 rows, 40,000 and 500 fixed effects"""
    return _poisson_effects(rng, 2_000_000 * scale, 0, unit=40_000 * scale, period=500)


def _against_em(y, count):
    peer = GaussianMixture(count, tol=1e-9, max_iter=2000, reg_covar=0, random_state=0)
    return "scikit-learn", lambda: len(y) * peer.fit(y).score(y), lambda fit: fit.loglik


def mixture(rng, scale):
    """Three overlapping normal components, 100,000 rows"""
    y = rng.normal(rng.choice([10, 13, 16.5], 100_000 * scale, p=[0.3, 0.45, 0.25]))
    centres, widths = pm.Flat("mu", shape=3), pm.HalfFlat("sigma", shape=3)
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), centres, widths, observed=y)
    return _against_em(y[:, None], 3)


def clusters(rng, scale):
    """Three normal components in 4 dimensions, 200,000 rows"""
    y = rng.normal(rng.normal(0, 1.5, (3, 4))[rng.integers(3, size=200_000 * scale)])
    sd = pm.Exponential.dist(1)
    roots = [pm.LKJCholeskyCov(f"C{k}", n=4, eta=1, sd_dist=sd)[0] for k in range(3)]
    parts = [pm.MvNormal.dist(pm.Flat(f"mu{k}", shape=4), chol=c) for k, c in enumerate(roots)]
    pm.Mixture("y", pm.Dirichlet("w", np.ones(3)), parts, observed=y)
    return _against_em(y, 3)


CASES = {own.__name__: own for own in (classes, nuisances, effects, two_way, mixture, clusters)}


def measure(name):
    case, scale = CASES[name.removesuffix("x10")], 10 if name.endswith("x10") else 1
    with pm.Model() as model:
        library, peer, compared = case(np.random.default_rng(0), scale)

    def ours():
        pf.summary(fit := pf.fit(model, flat=True, progressbar=False))
        return compared(fit)

    (found, seconds), (expected, theirs) = timed(ours), timed(peer)
    label = case.__doc__ + (", times ten" if scale > 1 else "")
    row(label, seconds, library, theirs, theirs / seconds, found - expected)


if __name__ == "__main__":
    header("Model", "pointfit (s)", "Peer", "Peer (s)", "Ratio", "Difference in the answer")
    with warnings.catch_warnings(action="ignore"):
        for name in sys.argv[1:] or CASES:
            measure(name)
