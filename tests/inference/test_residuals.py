"""Residuals against closed forms, and against the standard normal where they are random."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import signal, special, stats

import pointfit as pf

N = 500
x = np.random.default_rng(0).normal(size=N)


def fitted(build, **options):
    with pm.Model():
        build(pm.Flat("a") + pm.Flat("b") * x)
        return pf.fit(progressbar=False, **options)


def numbers(fit):
    return {name: values.values for name, values in fit.estimate.items()}


def assert_standard_normal(values):
    values = np.ravel(values)
    assert stats.kstest(values, "norm").pvalue > 0.01 and abs(values.std() - 1) < 0.08


def test_counts_fall_between_their_distribution_functions(rng):
    y = rng.poisson(np.exp(x))
    fit = fitted(lambda eta: pm.Poisson("y", pt.exp(eta), observed=y))
    peer = sm.GLM(y, sm.add_constant(x), sm.families.Poisson()).fit()
    found = pf.residuals(fit)["y"].values
    level, law = special.ndtr(found), stats.poisson(peer.mu)
    assert np.all((law.cdf(y - 1) - 1e-7 < level) & (level < law.cdf(y) + 1e-7))
    assert_standard_normal(found)
    assert_allclose(pf.residuals(fit, "response")["y"], peer.resid_response, atol=1e-6)
    assert_allclose(pf.residuals(fit, "pearson")["y"], peer.resid_pearson, atol=1e-6)


def test_a_skewed_response_has_its_variance_and_an_outlier_its_size(rng):
    y = rng.gamma(0.8, np.exp(x))
    y[0] = 150 * np.exp(x[0])
    fit = fitted(lambda eta: pm.Gamma("y", k := pm.HalfFlat("k"), k / pt.exp(eta), observed=y))
    own = numbers(fit)
    law = stats.gamma(own["k"], scale=np.exp(own["a"] + own["b"] * x) / own["k"])
    assert_allclose(pf.residuals(fit)["y"], stats.norm.isf(law.sf(y)), atol=1e-6)
    assert_allclose(pf.residuals(fit, "pearson")["y"], (y - law.mean()) / law.std(), 1e-4)


def test_a_censored_value_is_spread_over_its_tail(rng):
    y = (x + rng.normal(size=N)).clip(-0.5, 1)
    fit = fitted(lambda mu: pm.Censored("y", pm.Normal.dist(mu, 1), -0.5, 1, observed=y))
    plain, found = y - numbers(fit)["a"] - numbers(fit)["b"] * x, pf.residuals(fit)["y"].values
    inside = (y > -0.5) & (y < 1)
    assert_allclose(found[inside], plain[inside], atol=1e-8)
    assert np.all(np.sign(found - plain)[~inside] == np.sign(y[~inside]))
    assert_standard_normal(found)


def test_small_groups_do_not_shrink_them(rng):
    group = np.arange(N) // 2
    y = x + 2 * rng.normal(size=N // 2)[group] + rng.normal(size=N)

    def build(mu):
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=N // 2)
        pm.Normal("y", mu + u[group], pm.HalfFlat("sigma"), observed=y)

    fit = fitted(build, reml=True)
    found = pf.residuals(fit)["y"].values
    assert_standard_normal(found)
    assert abs(np.corrcoef(found[::2], found[1::2])[0, 1]) < 0.15
    assert pf.residuals(fit, "pearson")["y"].std() < 0.8
    new, own = pf.simulate(fit, 400)["y"], numbers(fit)
    assert new.dims[0] == "draw"
    assert_allclose(new.var("draw").mean(), own["tau"] ** 2 + own["sigma"] ** 2, 0.03)


def test_without_a_distribution_function_they_are_simulated(rng):
    y = stats.skewnorm.rvs(4, x, random_state=rng)
    right = fitted(lambda mu: pm.SkewNormal("y", mu=mu, sigma=1, alpha=4, observed=y))
    exact = stats.skewnorm.cdf(y, 4, numbers(right)["a"] + numbers(right)["b"] * x)
    assert np.abs(special.ndtr(pf.residuals(right)["y"]) - exact).max() < 0.08


def test_summed_labels_agree_with_the_mixture(rng):
    y = x + 4 * (rng.random(N) < 0.3) + rng.normal(size=N)
    fit = fitted(
        lambda mu: pm.Normal("y", mu + 4 * pm.Bernoulli("z", 0.3, shape=N), 1, observed=y),
        integrate="auto",
        starts=1,
    )
    gap = y - numbers(fit)["a"] - numbers(fit)["b"] * x
    exact = 0.7 * special.ndtr(gap) + 0.3 * special.ndtr(gap - 4)
    assert np.abs(special.ndtr(pf.residuals(fit)["y"]) - exact).max() < 0.08


def test_a_gaussian_vector_is_whitened(rng):
    cov = np.array([[1, 8.0], [8, 100]])
    y = rng.multivariate_normal([0, 0], cov, 40)
    with pm.Model():
        pm.MvNormal("y", pm.Flat("mu", shape=2), cov, observed=y)
        found = pf.residuals(pf.fit())["y"]
    assert_allclose(found, np.linalg.solve(np.linalg.cholesky(cov), (y - y.mean(0)).T).T, atol=1e-6)


def test_series_are_one_step_ahead(rng):
    y = signal.lfilter([1], [1, -0.5, -0.3], rng.normal(size=(2, 100)))
    with pm.Model():
        start = pm.Normal.dist(0, 2, shape=(2, 2))
        pm.AR("y", pm.Flat("rho", shape=2), 1, init_dist=start, observed=y)
        fit = pf.fit()
    rho = numbers(fit)["rho"]
    steps = y[:, 2:] - rho[0] * y[:, 1:-1] - rho[1] * y[:, :-2]
    assert_allclose(pf.residuals(fit)["y"], np.c_[y[:, :2] / 2, steps], atol=1e-8)
    with pytest.raises(pf.ModelError, match="is a series"):
        pf.residuals(fit, "pearson")

    with pm.Model():
        pm.GARCH11("y", pm.HalfFlat("omega"), 0.2, 0.5, 1.0, observed=y[0])
        fit = pf.fit()
    variance = [1.0]
    for value in y[0, :-1]:
        variance.append(numbers(fit)["omega"] + 0.2 * value**2 + 0.5 * variance[-1])
    assert_allclose(pf.residuals(fit)["y"], y[0] / np.sqrt(variance), atol=1e-8)


@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_a_series_of_counts_is_one_step_ahead(rng):
    y = [0]
    for _ in range(200):
        y.append(rng.poisson(1 + 0.6 * y[-1]))
    y = np.array(y)

    def counts(slope, size):
        def step(last, slope):
            new = pm.Poisson.dist(1 + slope * last)
            return new, pm.pytensorf.collect_default_updates([new])

        start = pt.zeros((), dtype="int64")
        return pytensor.scan(step, outputs_info=[start], non_sequences=[slope], n_steps=200)[0]

    with pm.Model():
        pm.CustomDist("y", pm.Uniform("slope"), dist=counts, observed=y[1:], dtype="int64")
        fit = pf.fit()
    level, law = (
        special.ndtr(pf.residuals(fit)["y"]),
        stats.poisson(1 + numbers(fit)["slope"] * y[:-1]),
    )
    assert np.all((law.cdf(y[1:] - 1) - 1e-9 < level) & (level < law.cdf(y[1:]) + 1e-9))
