"""Effects behind linear maps: the exact algebra equals differences, and the known answers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

import pointfit as pf
from pointfit.model import rewrites
from pointfit.numerics.differences import slopes
from pointfit.numerics.types import dense
from pointfit.objective.effects import RowEffects
from pointfit.objective.linked_effects import LinkedEffects
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem
from pointfit.terms import matrices

N = 40
LAGS = np.abs(np.subtract.outer(np.arange(N), np.arange(N)))
CHAIN = (LAGS == 1) * 1


def covariance(size=N, name=""):
    scale, length = pm.HalfFlat("scale" + name), pm.HalfFlat("length" + name)
    return scale**2 * pt.exp(-LAGS[:size, :size] / length)


def counts(rng, predictor, size=N):
    pm.Poisson("y", pt.exp(pm.Flat("a") + predictor), observed=rng.poisson(3, size))


def summing_to_zero(rng):
    counts(rng, pm.HalfFlat("s") * pm.ICAR("u", W=CHAIN) + pm.Normal("v", 0, 0.3, shape=N))


def centred_on_their_mean(rng):
    u = pm.Normal("u", 0, pm.HalfFlat("s"), shape=N)
    counts(rng, u - u.mean())


def constrained_to_sum_to_zero(rng):
    counts(rng, pm.ZeroSumNormal("u", pm.HalfFlat("s"), shape=N))


def neighbours_with_a_mean(rng):
    mean, alpha = pm.Flat("b") * rng.normal(size=N), pm.Uniform("alpha", 0, 1)
    counts(rng, pm.CAR("u", mean, CHAIN, alpha, pm.HalfFlat("tau")))


def scaled_basis(rng):
    scales = pm.HalfFlat("s") * pt.exp(-pm.HalfFlat("decay") * np.arange(9) / 9)
    counts(rng, rng.normal(0, 0.3, (N, 9)) @ (scales * pm.Normal("u", shape=9)))


def correlated_in_groups(rng):
    u = pm.MvNormal("u", pm.Flat("b") * np.arange(8) / 8, covariance(8), shape=(5, 8))
    counts(rng, u.ravel())


def correlated_responses(rng):
    u = pm.Normal("u", 0, pm.HalfFlat("s"), shape=5)
    pm.MvNormal("y", u[:, None] + pt.zeros(8), covariance(8), observed=rng.normal(size=(5, 8)))


def centred_process(rng):
    counts(rng, pm.MvNormal("u", pm.Flat("b") * rng.normal(size=N), covariance()))


def known_covariance(rng):
    counts(rng, pm.HalfFlat("s") * pm.MvNormal("u", np.zeros(N), 0.6**LAGS))


def white_process(rng):
    f = pt.linalg.cholesky(covariance()) @ pm.Normal("u", shape=N)
    counts(rng, f[:30], 30)


def process_with_outliers(rng):
    f = pt.linalg.cholesky(covariance()) @ pm.Normal("u", shape=N)
    pm.StudentT("y", nu=4, mu=f, sigma=pm.HalfFlat("s"), observed=np.r_[9, rng.normal(size=N - 1)])


def two_processes_and_intercepts(rng):
    f = pt.linalg.cholesky(covariance(20)) @ pm.Normal("u", shape=20)
    g = pm.MvNormal("v", np.zeros(10), covariance(10, "2"))
    w = pm.Normal("w", 0, pm.HalfFlat("s"), shape=4)
    counts(rng, f[np.arange(N) // 2] + g[np.arange(N) % 10] + w[np.arange(N) % 4])


def scale_by_row(rng):
    scale = pt.exp(pt.sum(pt.sin(pm.Flat("b") * rng.normal(size=N))) / N)
    counts(rng, scale * pm.Normal("u", shape=N))


MODELS = [
    summing_to_zero,
    centred_on_their_mean,
    constrained_to_sum_to_zero,
    neighbours_with_a_mean,
    scaled_basis,
    correlated_in_groups,
    correlated_responses,
    centred_process,
    known_covariance,
    white_process,
    process_with_outliers,
    two_processes_and_intercepts,
    scale_by_row,
]


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_the_algebra_equals_differences_of_the_joint_density(make, monkeypatch):
    monkeypatch.setattr(rewrites, "_LARGE", 1000)
    rng = np.random.default_rng(MODELS.index(make))
    with pm.Model() as model:
        make(rng)
    names = tuple(name for name in "uvw" if name in model)
    with np.errstate(all="ignore"):
        problem = build_problem(model, Request(flat=True, integrate=names), {})
    marginal, joint = problem.objective, problem.unintegrated
    assert isinstance(marginal.effects, LinkedEffects)
    latent, size = marginal.coordinates, problem.parameters.size
    free = np.setdiff1d(np.arange(size), latent)
    x = marginal.with_modes(problem.parameters.start + rng.normal(0, 0.2, size))

    value, gradient, hessian = joint.evaluate(x, 2, np.arange(size))
    precision = -dense(hessian)[np.ix_(latent, latent)]
    np.testing.assert_allclose(gradient[latent], 0, atol=1e-7)
    expected = value - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    assert marginal.value(x) == pytest.approx(expected, abs=1e-6)

    axes = np.eye(size)[:, free]
    change = slopes(marginal.value, x, 1e-3 * axes) / 1e-3
    np.testing.assert_allclose(marginal.evaluate(x, 1, free).gradient, change, 1e-6, 1e-6)

    found, exact = marginal.covariance(x, axes), np.linalg.inv(precision)
    moves = exact @ dense(hessian)[np.ix_(latent, free)]
    np.testing.assert_allclose(found.root[latent], moves, 1e-4, 1e-6)
    variances = found.conditional().variances(np.eye(size)[latent])
    np.testing.assert_allclose(variances, exact.diagonal(), 1e-6)
    root = found.factor.draw(np.eye(len(latent)))
    np.testing.assert_allclose(root @ root.T, exact, 1e-6, 1e-8)


@pytest.mark.parametrize("white", [True, False])
def test_a_classifier_equals_scikit_learn(white, rng, monkeypatch):
    monkeypatch.setattr(matrices, "_FEWEST_TO_SAMPLE", 100)
    inputs = rng.uniform(0, 10, (200, 1))
    y = rng.random(200) < stats.logistic.cdf(3 * np.sin(inputs[:, 0]))
    with pm.Model():
        kernel = pm.HalfFlat("eta") ** 2 * pm.gp.cov.Matern32(1, pm.HalfFlat("ell"))
        f = pm.gp.Latent(cov_func=kernel).prior("f", inputs, reparameterize=white)
        pm.Bernoulli("y", logit_p=f, observed=y)
        fit = pf.fit(integrate=["f_rotated_" if white else "f"], quadrature=1)
    kernel = kernels.ConstantKernel() * kernels.Matern() + kernels.WhiteKernel(1e-6, "fixed")
    peer = GaussianProcessClassifier(kernel).fit(inputs, y)
    assert fit.state.problem.objective.units.subsamples()
    assert fit.loglik == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-5)
    mode = peer.kernel_(inputs) @ (y - peer.base_estimator_.pi_)
    np.testing.assert_allclose(fit.estimate["f"], mode, atol=2e-3)


def test_a_trend_of_running_totals_equals_the_kalman_filter(rng):
    n = 300
    slopes = rng.normal(0, 0.05, n).cumsum()
    y = (slopes + rng.normal(0, 0.5, n)).cumsum() + rng.normal(size=n)
    with pm.Model():
        slope = pt.cumsum(pm.HalfFlat("s2") * pm.Normal("z2", shape=n))
        steps = slope[:-1] + pm.HalfFlat("s1") * pm.Normal("z1", shape=n - 1)
        level = pm.Deterministic("level", pt.concatenate([[0.0], steps]).cumsum())
        pm.Normal("y", level, pm.HalfFlat("s0"), observed=y)
        fit = pf.fit(integrate=["z1", "z2"])
    assert isinstance(fit.state.problem.objective.effects, RowEffects)
    variances = [fit.estimate[name].item() ** 2 for name in ("s0", "s1", "s2")]
    peer = sm.tsa.UnobservedComponents(y, "lltrend")
    peer.ssm.initialize_known(np.zeros(2), np.diag([0, variances[2]]))
    peer.loglikelihood_burn = 0
    smoothed = peer.smooth(variances)
    assert fit.loglik == pytest.approx(smoothed.llf, abs=1e-5)
    np.testing.assert_allclose(fit.estimate["level"], smoothed.smoothed_state[0], atol=1e-5)
    shocks = smoothed.smoothed_state_disturbance[0, :-1] / variances[1] ** 0.5
    np.testing.assert_allclose(fit.estimate["z1"], shocks, atol=1e-5)


def test_walks_at_uneven_times_have_the_density_of_brownian_motion(rng):
    gaps = rng.uniform(0.2, 3, 50)
    times = gaps.cumsum()
    y = (rng.normal(0.3, np.sqrt(gaps), (3, 50))).cumsum(1) + rng.normal(size=(3, 50))
    with pm.Model():
        steps = pm.Flat("b") + pm.HalfFlat("s") * np.sqrt(gaps) * pm.Normal("z", shape=(3, 50))
        pm.Normal("y", steps.cumsum(1), pm.HalfFlat("noise"), observed=y)
        fit = pf.fit(integrate=["z"], initvals={"z": np.ones((3, 50))})
    assert fit.state.problem.graph.totals
    b, s, noise = (fit.estimate[name].item() for name in ("b", "s", "noise"))
    cov = s**2 * np.minimum.outer(times, times) + noise**2 * np.eye(50)
    exact = stats.multivariate_normal(b * np.arange(1, 51), cov).logpdf(y).sum()
    assert fit.loglik == pytest.approx(exact, abs=1e-6)
