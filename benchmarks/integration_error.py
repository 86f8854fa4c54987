"""How far default fits with random effects lie from the exact MLE: python integration_error.py [N].

Each design is simulated N times. The exact likelihood is integrated here in NumPy: each group's
effect on a fine grid, and a crossed factor by quasi-random importance sampling. Distances are the
largest over the parameters, in the exact standard errors.
"""

import sys
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import pointfit as pf

GRID = np.linspace(-6, 6, 49)
DRAWS = 128


@dataclass(frozen=True)
class Design:
    groups: int
    rows: int  # in each group
    intercept: float
    scale: float
    is_binary: bool = True
    crossed: int = 0  # levels of a second factor


DESIGNS = {
    "binary pairs": Design(200, 2, 0.0, 2.5),
    "sparse counts": Design(300, 3, -2.5, 1.5, is_binary=False),
    "crossed binary, 2 rows": Design(150, 2, 0.0, 2.0, crossed=6),
    "crossed binary, 6 rows": Design(50, 6, -0.5, 1.5, crossed=6),
    "crossed sparse counts": Design(100, 3, -2.0, 1.3, is_binary=False, crossed=6),
}


class Data:
    def __init__(self, design, rng):
        self.design, shape = design, (design.groups, design.rows)
        self.x, self.level = rng.normal(size=shape), rng.integers(design.crossed or 1, size=shape)
        eta = design.intercept + 0.7 * self.x + rng.normal(0, design.scale, (design.groups, 1))
        if design.crossed:
            eta += rng.normal(0, 1, design.crossed)[self.level]
        draw = rng.binomial(1, special.expit(eta)) if design.is_binary else rng.poisson(np.exp(eta))
        self.y, self.names = draw, ["a", "b", "s", "t"][: 3 + bool(design.crossed)]

    def fit(self, quadrature):
        design = self.design
        with pm.Model():
            eta = pm.Flat("a") + pm.Flat("b") * self.x
            eta += pm.Normal("u", 0, pm.HalfFlat("s"), shape=design.groups)[:, None]
            if design.crossed:
                eta += pm.Normal("v", 0, pm.HalfFlat("t"), shape=design.crossed)[self.level]
            if design.is_binary:
                pm.Bernoulli("y", logit_p=eta, observed=self.y)
            else:
                pm.Poisson("y", pm.math.exp(eta), observed=self.y)
            effects = ["u", "v"][: 1 + bool(design.crossed)]
            return pf.fit(integrate=effects, quadrature=quadrature, progressbar=False)

    def given(self, theta, means):
        """The log-likelihood for each row of means of the second factor's levels."""
        grid = GRID if self.design.is_binary else np.linspace(-6, 6, 161)
        eta = (theta[1] * self.x + means[:, self.level])[..., None]
        u, y = theta[2] * grid, self.y[..., None]
        rate, is_binary = np.exp(eta), self.design.is_binary
        cumulant = np.log((1 + rate * np.exp(u)).prod(2)) if is_binary else rate.sum(2) * np.exp(u)
        by_group = (y * eta).sum(2) + y.sum(1) * u - cumulant - grid**2 / 2
        top = by_group.max(-1)
        return (top + np.log(np.exp(by_group - top[..., None]).sum(-1))).sum(-1)

    def exact(self, near):
        """The log-likelihood up to a constant, accurate around the parameters `near`."""
        if not (size := self.design.crossed):
            return lambda theta: self.given(theta, np.array([[theta[0]]]))[0]

        def joint(theta, means):
            return self.given(theta, means) + stats.norm.logpdf(means, theta[0], theta[3]).sum(1)

        def loss(means):
            return -joint(near, means[None])[0]

        mode = optimize.minimize(loss, np.full(size, near[0])).x
        root = 1.1 * np.linalg.cholesky(np.linalg.inv(approx_hess3(mode, loss)))
        noise = stats.norm.ppf(stats.qmc.Sobol(size, seed=0).random(DRAWS))
        noise = np.vstack([noise, -noise])
        means, proposal = mode + noise @ root.T, -(noise**2).sum(1) / 2
        return lambda theta: special.logsumexp(joint(theta, means) - proposal)

    def mle(self, start):
        """By Newton's method from a point within a fraction of a standard error."""
        loglik, theta = self.exact(start), start
        covariance = np.linalg.inv(-approx_hess3(start, loglik, 1e-3))
        for _ in range(3):
            theta = theta + covariance @ approx_fprime(theta, loglik, 1e-6)
        return theta, np.sqrt(covariance.diagonal())


def estimates(fit, names):
    return np.array([fit.estimate[name].item() for name in names])


def main(repeats):
    print(f"{'':24}{'Laplace':>16}{'default':>16}{'seconds':>9}")
    print(f"{'':24}{'median  largest':>16}{'median  largest':>16}{'':9}  methods")
    for name, design in DESIGNS.items():
        distances, seconds, methods = [], [], Counter()
        for seed in range(repeats):
            data, began = Data(design, np.random.default_rng(seed)), time.process_time()
            try:
                fit = data.fit(None)
            except pf.FitError:
                methods["refused"] += 1
                continue
            seconds.append(time.process_time() - began)
            if fit.status != "regular":  # a scale of zero has no standard error to measure by
                methods[fit.status] += 1
                continue
            methods[fit.solution("The method").problem.request.rule[0]] += 1
            found = [estimates(own, data.names) for own in (data.fit(1), fit)]
            exact, se = data.mle(found[1])
            distances.append(np.abs((found - exact) / se).max(1))
        cells = np.column_stack([np.median(distances, 0), np.max(distances, 0)]).ravel()
        figures = "".join(f"{cell:8.2f}" for cell in cells)
        used = ", ".join(f"{method} {count}" for method, count in methods.most_common())
        print(f"{name:24}{figures}{np.median(seconds):9.2f}  {used}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
