"""Simulate from every PyMC distribution that can be observed, fit it, and check the answer.

The check uses none of pointfit's derivatives: it differences PyMC's own compiled density.
"""

import sys
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import pointfit as pf

RING = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)
PRIORS = {"r": pm.Flat, "p": pm.HalfFlat, "u": lambda name: pm.Uniform(name, 0, 1)}


def cov(a, b):
    return a * np.eye(3) + b * np.ones((3, 3))


def shares(u, v):
    return pt.stack([u, (1 - u) * v, (1 - u) * (1 - v)])


def series(kind, *args, **options):
    return kind.dist(*args, init_dist=pm.Normal.dist(), steps=15, **options)


def vector_walk(kind, **options):
    return kind.dist(init_dist=pm.MvNormal.dist(np.zeros(3), np.eye(3)), steps=8, **options)


# Each name's parameters are real (r), positive (p) or in the unit interval (u).
# A plain entry passes them by keyword; the others have a function that builds the distribution.
CASES = {
    "AR": ("rp", [0.6, 2], lambda a, s: series(pm.AR, pt.stack([a]), s, ar_order=1)),
    "AsymmetricLaplace": ("ppr", {"kappa": 1.5, "b": 2, "mu": 3}),
    "Bernoulli": ("u", {"p": 0.3}),
    "Beta": ("pp", {"alpha": 2, "beta": 5}),
    "BetaBinomial": ("pp", [2, 3], lambda a, b: pm.BetaBinomial.dist(a, b, 20)),
    "Binomial": ("u", [0.3], lambda p: pm.Binomial.dist(12, p)),
    "CAR": ("up", [0.6, 2], lambda a, t: pm.CAR.dist(np.zeros(5), RING, a, t)),
    "Categorical": ("uu", [0.2, 0.6], lambda u, v: pm.Categorical.dist(shares(u, v))),
    "Cauchy": ("rp", {"alpha": 40, "beta": 3}),
    "Censored": ("rp", [1, 2], lambda m, s: pm.Censored.dist(pm.Normal.dist(m, s), -1, 3)),
    "ChiSquared": ("p", {"nu": 4.5}),
    "CustomDist": (
        "rp",
        [1, 0.5],
        lambda m, s: pm.CustomDist.dist(
            m, s, dist=lambda m, s, size: pt.exp(pm.Logistic.dist(m, s, size=size))
        ),
    ),
    "Dirichlet": ("ppp", [2, 3, 5], lambda *a: pm.Dirichlet.dist(pt.stack(a))),
    "DirichletMultinomial": (
        "ppp",
        [2, 3, 5],
        lambda *a: pm.DirichletMultinomial.dist(30, pt.stack(a)),
    ),
    "DiscreteWeibull": ("up", {"q": 0.9, "beta": 1.4}),
    "EulerMaruyama": (
        "rp",
        [-0.5, 1],
        lambda a, s: series(pm.EulerMaruyama, 0.5, lambda x, a, s: (a * x, s), (a, s)),
    ),
    "ExGaussian": ("rpp", {"mu": 5, "sigma": 1, "nu": 2}),
    "Exponential": ("p", {"lam": 0.01}),
    "GARCH11": ("puu", [0.5, 0.4, 0.4], lambda w, a, b: pm.GARCH11.dist(w, a, b, 1.0, steps=15)),
    "Gamma": ("pp", {"alpha": 3, "beta": 0.02}),
    "GaussianRandomWalk": ("rp", [0.3, 2], lambda m, s: series(pm.GaussianRandomWalk, m, s)),
    "Geometric": ("u", {"p": 0.2}),
    "Gumbel": ("rp", {"mu": 100, "beta": 15}),
    "HalfCauchy": ("p", {"beta": 7}),
    "HalfNormal": ("p", {"sigma": 7}),
    "HalfStudentT": ("pp", {"nu": 3, "sigma": 2}),
    "HurdleGamma": ("upp", {"psi": 0.7, "alpha": 3, "beta": 2}),
    "HurdleLogNormal": ("urp", {"psi": 0.7, "mu": 1, "sigma": 0.5}),
    "HurdleNegativeBinomial": ("upp", {"psi": 0.7, "mu": 5, "alpha": 2}),
    "HurdlePoisson": ("up", {"psi": 0.7, "mu": 3}),
    "InverseGamma": ("pp", {"alpha": 4, "beta": 9}),
    "KroneckerNormal": (
        "pp",
        [1, 0.5],
        lambda a, b: pm.KroneckerNormal.dist(
            mu=np.zeros(6), covs=[cov(a, b), np.eye(2)], sigma=0.3
        ),
    ),
    "Kumaraswamy": ("pp", {"a": 2, "b": 4}),
    "Laplace": ("rp", {"mu": 3, "b": 2}),
    "LKJCorr": ("p", [3], lambda eta: pm.LKJCorr.dist(3, eta)),
    "LogNormal": ("rp", {"mu": 8, "sigma": 0.6}),
    "Logistic": ("rp", {"mu": -30, "s": 4}),
    "LogitNormal": ("rp", {"mu": 0.5, "sigma": 1.2}),
    "MatrixNormal": (
        "pp",
        [1, 0.5],
        lambda a, b: pm.MatrixNormal.dist(np.zeros((3, 2)), rowcov=cov(a, b), colcov=np.eye(2)),
    ),
    "Mixture": (
        "upp",
        [0.3, 2, 12],
        lambda w, a, b: pm.Mixture.dist([w, 1 - w], pm.Poisson.dist(pt.stack([a, a + b]))),
    ),
    "Moyal": ("rp", {"mu": 4, "sigma": 2}),
    "Multinomial": ("uu", [0.2, 0.6], lambda u, v: pm.Multinomial.dist(9, shares(u, v))),
    "MvGaussianRandomWalk": (
        "pp",
        [1, 0.5],
        lambda a, b: vector_walk(pm.MvGaussianRandomWalk, mu=np.zeros(3), cov=cov(a, b)),
    ),
    "MvNormal": ("rpp", [4, 1, 0.5], lambda m, a, b: pm.MvNormal.dist(m * np.ones(3), cov(a, b))),
    "MvStudentT": (
        "ppp",
        [4, 1, 0.5],
        lambda n, a, b: pm.MvStudentT.dist(n, mu=np.zeros(3), scale=cov(a, b)),
    ),
    "MvStudentTRandomWalk": (
        "ppp",
        [4, 1, 0.5],
        lambda n, a, b: vector_walk(pm.MvStudentTRandomWalk, nu=n, mu=np.zeros(3), scale=cov(a, b)),
    ),
    "NegativeBinomial": ("pu", {"n": 3, "p": 0.3}),
    "Normal": ("rp", {"mu": 1e4, "tau": 0.01}),
    "NormalMixture": (
        "urpp",
        [0.3, 0, 5, 1],
        lambda w, m, d, s: pm.NormalMixture.dist([w, 1 - w], pt.stack([m, m + d]), s),
    ),
    "OrderedLogistic": ("rp", [0.5, 2], lambda e, c: pm.OrderedLogistic.dist(e, pt.stack([0, c]))),
    "OrderedMultinomial": (
        "rp",
        [0.5, 2],
        lambda e, c: pm.OrderedMultinomial.dist(e, pt.stack([0, c]), 8),
    ),
    "OrderedProbit": ("rp", [0.5, 1], lambda e, c: pm.OrderedProbit.dist(e, pt.stack([0, c]))),
    "Pareto": ("pp", {"alpha": 3, "m": 20}),
    "Poisson": ("p", {"mu": 2500}),
    "RandomWalk": (
        "rp",
        [0.3, 2],
        lambda m, s: series(pm.RandomWalk, innovation_dist=pm.Logistic.dist(m, s)),
    ),
    "Rice": ("pp", {"nu": 4, "sigma": 1.5}),
    "SkewNormal": ("rpr", {"mu": 2, "sigma": 3, "alpha": 3}),
    "SkewStudentT": ("pprp", {"a": 3, "b": 1.5, "mu": 1, "sigma": 2}),
    "StickBreakingWeights": ("p", [3], lambda a: pm.StickBreakingWeights.dist(a, 4)),
    "StudentT": ("prp", {"nu": 4, "mu": 500, "sigma": 20}),
    "Triangular": ("u", [0.3], lambda c: pm.Triangular.dist(0, 1, c)),
    "Truncated": ("pp", [3, 1], lambda a, b: pm.Truncated.dist(pm.Gamma.dist(a, b), 1, 8)),
    "TruncatedNormal": (
        "rp",
        [1, 1.5],
        lambda m, s: pm.TruncatedNormal.dist(m, s, lower=0, upper=6),
    ),
    "Uniform": ("rr", {"lower": -4, "upper": 9}),
    "VonMises": ("up", {"mu": 0.5, "kappa": 4}),
    "Wald": ("pp", {"mu": 3, "lam": 5}),
    "Weibull": ("pp", {"alpha": 1.7, "beta": 900}),
    "Wishart": ("ppp", [6, 1, 0.5], lambda n, a, b: pm.Wishart.dist(2 + n, cov(a, b))),
    "ZeroInflatedBinomial": ("uu", [0.7, 0.4], lambda s, p: pm.ZeroInflatedBinomial.dist(s, 10, p)),
    "ZeroInflatedNegativeBinomial": ("upp", {"psi": 0.7, "mu": 8, "alpha": 3}),
    "ZeroInflatedPoisson": ("up", {"psi": 0.7, "mu": 3}),
    "ZeroSumNormal": ("p", [2], lambda s: pm.ZeroSumNormal.dist(s, shape=4)),
}

# The other distributions have no continuous parameter, no normalised density, or need an extra.
LEFT_OUT = (
    "DiracDelta DiscreteUniform Flat HalfFlat HyperGeometric ICAR Interpolated LKJCholeskyCov "
    "PolyaGamma Simulator WishartBartlett"
)


def repeated(dist, rows):
    return change_dist_size(dist, rows, expand=True)


def simulate(dist, rng):
    rows = 60 if dist.ndim else 400
    try:
        return pm.draw(repeated(dist, rows), random_seed=rng, mode="FAST_COMPILE")
    except NotImplementedError:  # CAR has a density but no sampler
        precision = 2 * (2 * np.eye(5) - 0.6 * RING)
        return rng.multivariate_normal(np.zeros(5), np.linalg.inv(precision), rows)


def check(name, rng):
    """The fit's status, if its answer is right."""
    kinds, truth, *build = CASES[name]
    if not build:
        build = [
            lambda *values, keys=truth: getattr(pm, name).dist(
                **dict(zip(keys, values, strict=True))
            )
        ]
    truth = np.array(list(truth.values() if isinstance(truth, dict) else truth), float)
    y = simulate(build[0](*map(pt.as_tensor, truth)), rng)
    names = [f"t{i}" for i in range(len(kinds))]
    with pm.Model() as model:
        dist = build[0](*(PRIORS[kind](own) for kind, own in zip(kinds, names, strict=True)))
        model.register_rv(repeated(dist, len(y)), "y", observed=y)
    fit = pf.fit(model, progressbar=False)
    inputs = [pt.dscalar() for _ in names]
    logp = pm.logp(repeated(build[0](*inputs), len(y)), y).sum()
    if name == "CAR":  # PyMC leaves out this constant, and a log-likelihood must have it
        logp += len(y) * np.log(RING.sum(0) / (2 * np.pi)).sum() / 2
    density = pm.pytensorf.compile(inputs, logp, mode="FAST_COMPILE")
    point, se = (np.array([float(own[n]) for n in names]) for own in (fit.estimate, fit.se))
    assert abs(density(*point) - fit.loglik) < 1e-6 and fit.loglik > density(*truth)
    if fit.status == "nonsmooth":
        nearby = (
            point
            + rng.normal(size=(600, len(point))) * np.geomspace(1e-7, 0.3, 600)[:, None] * point
        )
        assert np.nanmax([density(*other) for other in nearby]) < fit.loglik + 1e-9
        return fit.status

    def standardised(steps):
        return density(*(point + steps * se))

    assert fit.status == "regular", fit.status
    zero = np.zeros(len(point))
    covariance = np.linalg.inv(-approx_hess3(zero, standardised, 1e-3))
    assert (
        np.abs(covariance @ np.ravel(approx_fprime(zero, standardised, 1e-4, centered=True))).max()
        < 1e-3
    )
    assert np.abs(np.sqrt(covariance.diagonal()) - 1).max() < 1e-3
    return fit.status


def main(names):
    every = {name for name in pm.distributions.__all__ if name[0].isupper()}
    abstract = {
        "Continuous",
        "Discrete",
        "Distribution",
        "SymbolicRandomVariable",
        "DensityDist",
        "Lognormal",
    }
    assert every - abstract == {*CASES, *LEFT_OUT.split()}, (every - abstract) ^ {
        *CASES,
        *LEFT_OUT.split(),
    }
    right = 0
    for name in names:
        try:
            outcome = check(name, np.random.default_rng(1))
            right += 1
        except Exception as error:
            outcome = f"FAILS {error!r}"[:200]
        print(f"{name:30}{outcome}", flush=True)
    print(f"{right} of {len(names)} right")
    return right != len(names)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"), pytensor.config.change_flags(cxx=""):
        sys.exit(main(sys.argv[1:] or list(CASES)))
