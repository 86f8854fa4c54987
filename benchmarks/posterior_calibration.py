"""Simulation-based calibration of `sample_posterior`.

    python benchmarks/posterior_calibration.py [REPLICATES] [MODEL ...]

Parameters are drawn from the prior and data from the model, both by NumPy. If the draws are exact,
the rank of each true value among them is uniform. The log-likelihood is ranked too, since it shows
errors in the joint distribution. A model passes if no chi-squared test rejects at 1%, after
Bonferroni's correction. A replicate that is refused counts as a failure.
"""

import sys
import warnings
from collections import Counter

import joblib
import numpy as np
import pymc as pm
from scipy import special, stats
from timing import header, row

import pointfit as pf

RANKED, BINS = 99, 10
X, GROUP = np.linspace(-1.5, 1.5, 24), np.arange(24) % 6


class Regression:
    options = ()

    @staticmethod
    def declare():
        logit = pm.Normal("a", 0, 1.5) + pm.Normal("b", 0, 1.5) * X
        pm.Bernoulli("y", logit_p=logit, observed=np.arange(24) % 2)

    @staticmethod
    def prior(rng):
        return {"a": rng.normal(0, 1.5), "b": rng.normal(0, 1.5)}

    @staticmethod
    def simulate(rng, a, b):
        return rng.binomial(1, special.expit(a + b * X))

    @staticmethod
    def loglik(y, a, b):
        return stats.bernoulli.logpmf(y, special.expit(a + b * X)).sum()


class Mixed:
    options = (("integrate", ["u"]), ("quadrature", 1))

    @staticmethod
    def declare():
        u = pm.Normal("u", pm.Normal("mu", 0.5, 0.5), pm.HalfNormal("tau", 1), shape=6)
        pm.Poisson("y", pm.math.exp(u[GROUP]), observed=GROUP)

    @staticmethod
    def prior(rng):
        mu, tau = rng.normal(0.5, 0.5), abs(rng.normal())
        return {"mu": mu, "tau": tau, "u": rng.normal(mu, tau, 6)}

    @staticmethod
    def simulate(rng, mu, tau, u):
        return rng.poisson(np.exp(u[GROUP]))

    @staticmethod
    def loglik(y, mu, tau, u):
        return np.sum(y * u[GROUP] - np.exp(u[GROUP]))


class Mixture:
    """The labels are not ordered, so the posterior has two modes of unequal mass."""

    options = ()

    @staticmethod
    def declare():
        w, mu = pm.Beta("w", 3, 2), pm.Normal("mu", 0, 3, shape=2)
        pm.NormalMixture("y", pm.math.stack([w, 1 - w]), mu, 1.0, observed=X)

    @staticmethod
    def prior(rng):
        return {"w": rng.beta(3, 2), "mu": rng.normal(0, 3, 2)}

    @staticmethod
    def simulate(rng, w, mu):
        return rng.normal(np.where(rng.random(24) < w, *mu))

    @staticmethod
    def loglik(y, w, mu):
        return np.log(np.exp(-((y[:, None] - mu) ** 2) / 2) @ [w, 1 - w]).sum()


MODELS = {"regression": Regression, "mixed": Mixed, "mixture": Mixture}


def replicate(case, model, seed):
    """The method that was used, and the rank of each true value."""
    rng = np.random.default_rng([seed, 1])
    truth = case.prior(rng)
    y = case.simulate(rng, **truth)
    try:
        fit = pf.fit(model, data={"y": y}, progressbar=False, **dict(case.options))
        tree = pf.sample_posterior(fit, 500, random_seed=seed, progressbar=False)
    except (pf.ModelError, pf.FitError) as error:
        return f"refused ({seed}: {str(error)[:60]})", None
    draws = {name: np.concatenate(tree.posterior[name].values)[::20][:RANKED] for name in truth}
    logliks = [case.loglik(y, **{n: own[i] for n, own in draws.items()}) for i in range(RANKED)]
    ranks = [np.ravel(np.sum(draws[name] < value, axis=0)) for name, value in truth.items()]
    return tree.attrs["method"], np.hstack([*ranks, np.sum(logliks < case.loglik(y, **truth))])


def replicates(name, seeds):
    warnings.simplefilter("ignore")
    with pm.Model() as model:
        MODELS[name].declare()
    return [replicate(MODELS[name], model, int(seed)) for seed in seeds]


def main():
    count, cores = int(sys.argv[1]) if sys.argv[1:] else 500, joblib.cpu_count()
    header("Model", "Replicates by method", "Quantities", "Least p", "Passes")
    for name in sys.argv[2:] or MODELS:
        jobs = (joblib.delayed(replicates)(name, range(at, count, cores)) for at in range(cores))
        found = [one for part in joblib.Parallel(cores)(jobs) for one in part]
        ranks = np.array([own for _, own in found if own is not None])
        counts = [np.bincount(own * BINS // (RANKED + 1), minlength=BINS) for own in ranks.T]
        least = float(stats.chisquare(counts, axis=1).pvalue.min())
        methods = ", ".join(f"{n} {key}" for key, n in Counter(m for m, _ in found).items())
        passes = least * len(counts) > 0.01 and len(ranks) == count
        row(name, methods, len(counts), least, "yes" if passes else "NO")


if __name__ == "__main__":
    main()
