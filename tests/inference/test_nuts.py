"""The fallback: its compiled gradient against PyMC's, and what becomes of a run that fails."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pointfit as pf
from pointfit.algebra.native.tape import MachineCode
from pointfit.inference.sampler.gradients import Whitening, whitened_density
from pointfit.objective.restricted import RestrictedObjective


def test_the_compiled_gradient_is_that_of_scipys_density():
    rng = np.random.default_rng(0)
    X, group, y = rng.normal(size=(60, 3)), np.arange(60) % 12, rng.poisson(3, 60)
    weights = rng.integers(0, 3, 60)
    with pm.Model():
        b, log_tau, log_alpha = pm.Normal("b", shape=3), pm.Normal("t"), pm.Normal("a")
        effects = pm.math.exp(log_tau) * pm.Laplace("u", 0, 1, shape=12)
        mean = pm.math.exp(X @ (b * log_tau) + effects[group])
        pm.NegativeBinomial("y", mean, pm.math.exp(log_alpha), observed=y)
        fit = pf.fit(integrate=[], weights=weights, starts=1, progressbar=False)

    def exact(x):
        mean, alpha = np.exp(X @ x[:3] * x[3] + np.exp(x[3]) * x[5:][group]), np.exp(x[4])
        rows = stats.nbinom.logpmf(y, alpha, alpha / (alpha + mean))
        return weights @ rows + stats.norm.logpdf(x[:5]).sum() + stats.laplace.logpdf(x[5:]).sum()

    problem, origin = fit.solution("A test").problem, rng.normal(0, 0.3, 17)
    free, whitening = np.delete(np.arange(17), 1), Whitening.of(rng.normal(0, 0.1, (16, 16)))
    restricted = RestrictedObjective(problem.objective, origin, free, problem.parameters.stride)
    density = whitened_density(restricted, whitening)
    assert isinstance(density, MachineCode)

    def at(w):
        return exact(origin + np.insert(whitening.coloured(w), 1, 0))

    w = rng.normal(size=16)
    value, slope = density(w)
    assert_allclose(value, at(w))
    assert_allclose(slope, [(at(w + h) - at(w - h)) / 2e-6 for h in 1e-6 * np.eye(16)], atol=1e-5)
    assert_allclose(whitening.whitened(whitening.coloured(w)), w)


def test_an_edge_of_the_support_is_no_divergence():
    with pm.Model():
        mu = pm.Normal("mu", initval=1.0)
        pm.Potential("positive", pm.math.switch(mu > 0, 0, -np.inf))
        pm.Normal("y", mu, 1, observed=1.0)
        tree = pf.sample_posterior(pf.fit(progressbar=False), method="nuts", progressbar=False)
    exact = stats.truncnorm(-(0.5**0.5), np.inf, 0.5, 0.5**0.5)
    assert tree.posterior["mu"].mean() == pytest.approx(exact.mean(), abs=0.07)


def test_modes_that_nuts_cannot_weigh_are_refused():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0.5, 1.5) ** 2, 0.1, observed=4.0)
        fit = pf.fit(progressbar=False)
    with pytest.raises(pf.ModelError, match="cannot weigh the posterior's 2 modes"):
        pf.sample_posterior(fit, method="nuts", progressbar=False)
    check = pf.compare_posterior(fit, method="nuts", progressbar=False)
    assert list(check.table["verdict"]) == ["unclear"]
