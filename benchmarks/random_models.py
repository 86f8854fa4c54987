"""Random regular models in awkward units: `python benchmarks/random_models.py [count [first]]`.

Each is checked against SciPy's density, maximised on standardised, uncorrelated columns.
"""

import sys
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import pointfit as pf

# The PyMC likelihood, SciPy's, the true extra parameters, and how a change in the response's
# units acts: on the predictor and first extra ("scale"), on the intercept ("log"), or not at all.
FAMILIES = {
    "normal": (lambda e, s: pm.Normal.dist(e, s), lambda e, s: stats.norm(e, s), [1], "scale"),
    "logistic": (
        lambda e, s: pm.Logistic.dist(e, s),
        lambda e, s: stats.logistic(e, s),
        [1],
        "scale",
    ),
    "gumbel": (lambda e, s: pm.Gumbel.dist(e, s), lambda e, s: stats.gumbel_r(e, s), [1], "scale"),
    "student": (
        lambda e, s, n: pm.StudentT.dist(n, mu=e, sigma=s),
        lambda e, s, n: stats.t(n, e, s),
        [1, 2.5],
        "scale",
    ),
    "gamma": (
        lambda e, a: pm.Gamma.dist(a, a / pt.exp(e)),
        lambda e, a: stats.gamma(a, scale=np.exp(e) / a),
        [3],
        "log",
    ),
    "weibull": (
        lambda e, a: pm.Weibull.dist(a, pt.exp(e)),
        lambda e, a: stats.weibull_min(a, scale=np.exp(e)),
        [2],
        "log",
    ),
    "lognormal": (
        lambda e, s: pm.LogNormal.dist(e, s),
        lambda e, s: stats.lognorm(s, scale=np.exp(e)),
        [0.5],
        "log",
    ),
    "logit": (
        lambda e: pm.Bernoulli.dist(logit_p=e),
        lambda e: stats.bernoulli(special.expit(e)),
        [],
        None,
    ),
    "probit": (
        lambda e: pm.Bernoulli.dist(pm.math.invprobit(e)),
        lambda e: stats.bernoulli(special.ndtr(e)),
        [],
        None,
    ),
    "cloglog": (
        lambda e: pm.Binomial.dist(5, 1 - pt.exp(-pt.exp(e))),
        lambda e: stats.binom(5, -np.expm1(-np.exp(e))),
        [],
        None,
    ),
    "poisson": (lambda e: pm.Poisson.dist(pt.exp(e)), lambda e: stats.poisson(np.exp(e)), [], None),
    "negbin": (
        lambda e, a: pm.NegativeBinomial.dist(mu=5 * pt.exp(e), alpha=a),
        lambda e, a: stats.nbinom(a, a / (a + 5 * np.exp(e))),
        [1.5],
        None,
    ),
    "beta": (
        lambda e, k: pm.Beta.dist(mu=pm.math.invlogit(e), nu=k),
        lambda e, k: stats.beta(k * special.expit(e), k * special.expit(-e)),
        [10],
        None,
    ),
}


def _maximise(loglik, point):
    """Newton's method by differences, from the truth, where the problem is well scaled."""
    for _ in range(25):
        covariance = np.linalg.inv(-approx_hess3(point, loglik, 5e-4))
        step = covariance @ np.ravel(approx_fprime(point, loglik, 1e-5, centered=True))
        step = (
            step
            if np.linalg.eigvalsh(covariance)[0] > 0
            else 0.01 * np.sign(np.ravel(approx_fprime(point, loglik)))
        )
        while not loglik(point + step) > loglik(point) - 1e-9:
            step /= 2
        point = point + step
        if np.abs(step).max() < 1e-6:
            break
    return point, covariance


def check(seed):
    """Raise if the fit is wrong or raises a false alarm."""
    rng = np.random.default_rng(seed)
    ours, theirs, extras, units = FAMILIES[list(FAMILIES)[seed % len(FAMILIES)]]
    columns = int(rng.integers(1, 7))
    rows, correlation = (
        int(np.exp(rng.uniform(np.log(150), np.log(20_000)))),
        rng.choice([0, 0.5, 0.9, 0.99, 0.999]),
    )
    Z = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns))])
    mixing = np.eye(columns + 1)
    mixing[1:, 1:] = np.linalg.cholesky(correlation + (1 - correlation) * np.eye(columns)).T
    mixing[0, 1:] = rng.choice([0, 3, 100]) * rng.normal(size=columns)
    mixing[:, 1:] *= 10 ** rng.uniform(-6, 6, columns)
    truth = rng.normal(size=columns + 1) * 0.5 / np.sqrt(columns + 1)
    y = theirs(Z @ truth, *extras).rvs(random_state=rng)
    unit = 10 ** rng.uniform(-6, 6) if units else 1

    with pm.Model() as model:
        scales = [pm.HalfFlat(f"extra{i}") for i in range(len(extras))]
        dist = ours(Z @ mixing @ pm.Flat("beta", shape=columns + 1), *scales)
        model.register_rv(dist, "y", observed=y * unit)
    fit = pf.fit(model, progressbar=False)

    def loglik(point):
        dist = theirs(Z @ point[: columns + 1], *np.exp(point[columns + 1 :]))
        return (dist.logpdf(y) if units or y.dtype.kind == "f" else dist.logpmf(y)).sum()

    point, covariance = _maximise(loglik, np.append(truth, np.log(extras)))
    back = np.diag(np.append(np.zeros(columns + 1), np.exp(point[columns + 1 :])))
    back[: columns + 1, : columns + 1] = np.linalg.inv(mixing)
    estimate = back @ np.append(point[: columns + 1], np.ones(len(extras)))
    se = np.sqrt((back @ covariance @ back.T).diagonal())
    if units == "scale":
        estimate[: columns + 2], se[: columns + 2] = (
            unit * estimate[: columns + 2],
            unit * se[: columns + 2],
        )
    estimate[0] += np.log(unit) if units == "log" else 0
    table = pf.summary(fit).iloc[np.roll(np.arange(len(se)), -len(extras))]
    assert (fit.status, fit.findings) == ("regular", ()), (
        f"false alarm: {fit.status} {fit.findings}"
    )
    assert abs(fit.loglik + rows * np.log(unit) - loglik(point)) < 1e-5, "wrong log-likelihood"
    assert np.abs((table["estimate"] - estimate) / se).max() < 1e-3, "wrong estimate"
    assert np.abs(table["se"] / se - 1).max() < 1e-3, "wrong standard error"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count, first = [*map(int, sys.argv[1:]), *[1000, 0][len(sys.argv) - 1 :]]
    failed = 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failed += 1
            print(
                f"seed {seed}, {list(FAMILIES)[seed % len(FAMILIES)]}: {error!r}"[:250], flush=True
            )
    print(f"{count - failed} of {count} right, with no false alarm")
    sys.exit(failed > 0)
