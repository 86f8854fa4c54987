"""Posteriors whose mass lies far from the fit, against grids."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pointfit as pf


def log_integral(grid, log_density):
    return special.logsumexp(log_density) + np.log(grid[1] - grid[0])


def assert_evidence(fit, exact):
    assert pf.log_evidence(fit, "importance").value == pytest.approx(exact, abs=0.03)
    assert pf.log_evidence(fit) == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("centre", [0.0, 7.0])
def test_two_roots_thousands_of_errors_apart(centre):
    with pm.Model():
        pm.Normal("y", (pm.Normal("a", centre + 2, 20) - centre) ** 2, 0.3, observed=400.0)
        fit = pf.fit(progressbar=False)
    draws = pf.sample_posterior(fit, progressbar=False).posterior["a"].values
    assert np.mean(draws > centre) == pytest.approx(special.expit(0.2), abs=0.035)
    grid = np.linspace(-21, 21, 40001)
    heights = stats.norm.logpdf(grid, 2, 20) + stats.norm.logpdf(400, grid**2, 0.3)
    assert_evidence(fit, log_integral(grid, heights))


@pytest.mark.parametrize("centre", [0.0, 1.0])
def test_every_combination_of_roots(centre):
    with pm.Model():
        pm.Normal("y", (pm.Normal("a", centre, 3, shape=4) - centre) ** 2, 0.5, observed=[9.0] * 4)
        fit = pf.fit(progressbar=False)
    signs = pf.sample_posterior(fit, progressbar=False).posterior["a"].values > centre
    counts = np.bincount((signs @ 2 ** np.arange(4)).ravel(), minlength=16)
    assert counts / 4000 == pytest.approx(1 / 16, abs=0.02)
    grid = np.linspace(-5, 5, 2001)
    heights = stats.norm.logpdf(grid, 0, 3) + stats.norm.logpdf(9, grid**2, 0.5)
    assert_evidence(fit, 4 * log_integral(grid, heights))


def test_both_signs_of_a_product():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 2) * pm.Normal("b", 0, 2), 0.5, observed=9.0)
        fit = pf.fit(progressbar=False)
    grid = np.linspace(-15, 15, 3001)
    heights = stats.norm.logpdf(grid, 0, 2) + stats.norm.logpdf(9, 0, np.hypot(2 * grid, 0.5))
    found = pf.log_evidence(fit, "importance").value
    assert found == pytest.approx(log_integral(grid, heights), abs=0.04)


def test_too_many_modes_are_not_passed_over():
    with pm.Model():
        y = np.repeat(10.0 * np.arange(5), 4) + np.tile([-1, -0.3, 0.3, 1], 5)
        pm.NormalMixture("y", np.full(5, 0.2), pm.Normal("mu", 20, 20, shape=5), 1, observed=y)
        fit = pf.fit(progressbar=False)
    with pytest.raises(pf.ModelError, match="over 64"):
        pf.log_evidence(fit, "importance")
    with pytest.warns(UserWarning, match="more modes than can be listed"):
        pf.sample_posterior(fit, progressbar=False)


def test_a_flat_prior_on_the_log_of_a_group_scale_is_improper():
    """The likelihood tends to that of no effects as the scale falls, and so never to zero."""
    with pm.Model():
        theta = pm.Normal("theta", pm.Flat("mu"), pm.math.exp(pm.Flat("log_tau")), shape=8)
        pm.Normal("y", theta, 10, observed=1.5 * np.array([28, 8, -3, 7, -1, 1, 18, 12]))
        fit = pf.fit(integrate=["theta"], progressbar=False)
    with pytest.raises(pf.ModelError, match=r"improper.*`log_tau` falls"):
        pf.sample_posterior(fit, progressbar=False)


@pytest.mark.parametrize("side", [0, 1])
def test_a_potential_can_make_a_posterior_improper(side):
    """The likelihood is positive at both ends, where 1 / distance has no finite integral."""
    with pm.Model():
        t = pm.Uniform("t", 0, 30)
        pm.Potential("scale", -pm.math.log(30 - t if side else t))
        y = 1.5 * np.array([28, 8, -3, 7, -1, 1, 18, 12])
        pm.Normal("y", pm.Normal("mu", 0, 50), pm.math.sqrt(100 + t * t), observed=y)
        fit = pf.fit(jacobian=True, progressbar=False)
    with pytest.raises(pf.ModelError, match="improper"):
        pf.sample_posterior(fit, progressbar=False)


@pytest.mark.parametrize("centre", [0.0, 7.0])
@pytest.mark.parametrize("start", [-1.0, 1.0])
def test_a_fit_finds_both_roots_of_a_square(centre, start):
    with pm.Model():
        a = pm.Normal("a", centre + 2, 5, initval=centre + start)
        pm.Normal("y", (a - centre) ** 2, 0.3, observed=400.0)
        fit = pf.fit(progressbar=False)
    roots = [float(mode.estimate["a"]) - centre for mode in fit.modes]
    assert roots == pytest.approx([20, -20], abs=0.01)


def test_a_fit_finds_the_best_sign_of_each_square():
    signs = np.array([1, -1, -1, 1, -1])
    with pm.Model():
        a = pm.Normal("a", signs, 5, shape=5, initval=np.ones(5))
        pm.Normal("y", a**2, 0.3, observed=np.full(5, 400.0))
        assert pf.fit(progressbar=False).estimate["a"].values == pytest.approx(20 * signs, abs=0.01)


def test_both_narrow_ridges_of_a_product_get_their_shares():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0.3, 2) * pm.Normal("b", 0, 2), 0.1, observed=5.0)
        draws = pf.sample_posterior(pf.fit(progressbar=False), progressbar=False).posterior["a"]
    grid = np.linspace(-10, 10, 4001)
    mass = stats.norm.pdf(grid, 0.3, 2) * stats.norm.pdf(5, 0, np.hypot(2 * grid, 0.1))
    for cut in (-3, -1.5, 0, 1.5, 3):
        assert (draws < cut).mean() == pytest.approx(mass[grid < cut].sum() / mass.sum(), abs=0.035)
