"""The posterior of a scale whose estimate is barely above zero."""

import numpy as np
import pymc as pm
from scipy import stats

import pointfit as pf


def test_a_weak_scale_has_the_posterior_of_a_grid():
    totals = np.array([5, 6, 0, 5, 2, 4])
    with pm.Model():
        u = pm.Normal("u", pm.Normal("mu", 0.5, 0.5), pm.HalfNormal("tau", 1), shape=6)
        pm.Poisson("y", 4 * pm.math.exp(u), observed=totals)
        fit = pf.fit(integrate=["u"], quadrature=1, progressbar=False)
    assert fit.se["tau"] > 3 * fit.estimate["tau"]
    draws = pf.sample_posterior(fit, progressbar=False).posterior["tau"]

    mu, tau = np.meshgrid(np.linspace(-2, 2.5, 60), np.arange(0.02, 4, 0.04))
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    rates = 4 * np.exp(mu[..., None] + tau[..., None] * z)
    density = np.prod([stats.poisson.pmf(y, rates) @ weights for y in totals], axis=0)
    density *= stats.norm.pdf(mu, 0.5, 0.5) * stats.norm.pdf(tau)
    assert abs(draws.mean() - np.average(tau, weights=density)) < 0.04
