"""Times the bootstrap, the profile and the sandwich beside statsmodels and iminuit.

Run `python benchmarks/inference_speed.py`; add `--cpu` on a busy machine, to count CPU seconds.
Each time is the best of a few runs, and the run fails if the answers disagree.
"""

import argparse
import time
import warnings

import numpy as np
import pymc as pm
import statsmodels.api as sm
from iminuit import Minuit
from scipy import special, stats

import pointfit as pf

DRAWS = 1000


def best_of(work, clock, repeats=3):
    times = []
    for _ in range(repeats):
        began = clock()
        result = work()
        times.append(clock() - began)
    return min(times), result


def regression(rows, width, rng):
    """A design with an intercept, and its linear predictor."""
    X = rng.standard_normal((rows, width))
    X[:, 0] = 1
    return X, X @ (np.resize([0.8, -0.6, 0.4], width) / np.sqrt(width / 3))


def logistic(rows, width, rng):
    X, eta = regression(rows, width, rng)
    y = rng.binomial(1, special.expit(eta))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=width), observed=y)
    return model, X, y


def negative_binomial(rows, width, rng):
    X, eta = regression(rows, width, rng)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(eta)))
    with pm.Model() as model:
        mu = pm.math.exp(X @ pm.Flat("beta", shape=width))
        pm.NegativeBinomial("y", mu=mu, alpha=pm.HalfFlat("alpha"), observed=y)
    return model, X, y


def time_bootstrap(title, build, family, clock, rng):
    model, X, y = build(500, 5, rng)
    fit = pf.fit(model)
    start = family(y, X).fit(disp=0).params

    def loop():
        picks = rng.integers(len(y), size=(DRAWS, len(y)))
        return [family(y[i], X[i]).fit(start_params=start, disp=0).params for i in picks]

    ours, found = best_of(lambda: pf.bootstrap(fit, DRAWS, progressbar=False), clock)
    theirs, draws = best_of(loop, clock, 2)
    # The ratio of two bootstrap errors from 1,000 draws each has a standard deviation of 3%.
    np.testing.assert_allclose(found.se["beta"], np.std(draws, 0, ddof=1)[:5], rtol=0.12)
    return f"Bootstrap, 1,000 refits, {title}, 500 x 5", ours, "statsmodels", theirs, 2


def time_profile(clock, rng):
    model, X, y = logistic(5000, 10, rng)
    fit = pf.fit(model)

    def cost(beta):
        eta = X @ beta
        return np.sum(np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta)))) - y @ eta

    minuit = Minuit(cost, np.zeros(10), grad=lambda beta: (special.expit(X @ beta) - y) @ X)
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.migrad().hesse()
    ours, found = best_of(lambda: pf.profile(fit, progressbar=False).table, clock, 5)
    theirs, _ = best_of(lambda: minuit.minos(cl=0.95), clock, 5)
    ends = [[e.min + e.lower, e.min + e.upper] for e in minuit.merrors.values()]
    slack = 0.01 * stats.norm.ppf(0.975) * float(fit.se["beta"].max())  # MINOS's own tolerance
    np.testing.assert_allclose(found[["lower", "upper"]], ends, atol=slack)
    return "All profile intervals, logistic, 5,000 x 10", ours, "iminuit MINOS", theirs, 2


def time_sandwich(clock, rng):
    model, X, y = logistic(1_000_000, 50, rng)
    fitting, fit = best_of(lambda: pf.fit(model, progressbar=False), clock, 2)
    ours, se = best_of(lambda: pf.covariance(fit, "sandwich", progressbar=False).se, clock, 2)
    start = fit.estimate["beta"].values
    reference = sm.Logit(y, X).fit(start_params=start, cov_type="HC0", disp=0)
    np.testing.assert_allclose(se["beta"], reference.bse, rtol=1e-5)
    return "Sandwich errors, logistic, 1,000,000 x 50", ours, "the fit itself", fitting, 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, not elapsed time")
    clock = time.process_time if parser.parse_args().cpu else time.perf_counter
    rng = np.random.default_rng(0)
    warnings.filterwarnings("ignore", module="statsmodels")
    rows = [
        time_bootstrap("logistic", logistic, sm.Logit, clock, rng),
        time_bootstrap("negative binomial", negative_binomial, sm.NegativeBinomial, clock, rng),
        time_profile(clock, rng),
        time_sandwich(clock, rng),
    ]
    print("| Work | pointfit (s) | Beside | Its time (s) | Speed-up | Target |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    for work, ours, rival, theirs, target in rows:
        print(
            f"| {work} | {ours:.3f} | {rival} | {theirs:.3f} | {theirs / ours:.1f}x | {target}x |"
        )


if __name__ == "__main__":
    main()
