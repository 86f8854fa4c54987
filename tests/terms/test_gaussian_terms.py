"""The terms for large matrices equal the general route, and give the known answers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pointfit as pf
from pointfit.model.building import building
from pointfit.model.lowering import canonical
from pointfit.numerics.differences import slopes
from pointfit.numerics.types import dense
from pointfit.objective.assembly import factory_for
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem
from pointfit.terms import matrices, matrix_slopes
from pointfit.terms.base import add_up
from pointfit.terms.general import GeneralTerm

D = 8
LAGS = np.abs(np.subtract.outer(np.arange(D), np.arange(D)))


def decaying(lags=LAGS):
    return pm.HalfFlat("scale") ** 2 * pt.exp(-lags / pm.HalfFlat("length"))


def shared_mean(rng):
    chol = pm.LKJCholeskyCov("c", n=D, eta=2, sd_dist=pm.Exponential.dist(1), compute_corr=False)
    chol = pm.math.expand_packed_triangular(D, chol)
    pm.MvNormal("y", pm.Flat("mu", shape=D), chol=chol, observed=rng.normal(size=(30, D)))


def factors(rng):
    loadings = pm.Flat("w", shape=(D, 2))
    cov = loadings @ loadings.T + pt.diag(pm.HalfFlat("psi", shape=D) ** 2)
    pm.MvNormal("y", np.zeros(D), cov, observed=rng.normal(size=(5, D)))


def nonlinear_mean(rng):
    mean = pt.exp(pm.Flat("b") * rng.normal(size=(12, D))) + pm.Flat("a", shape=D)
    pm.MvNormal("y", mean, decaying(), observed=rng.normal(size=(12, D)))


def own_matrices(rng):
    times = rng.uniform(0, 9, (10, D))
    cov = decaying(np.abs(times[:, :, None] - times[:, None])) + 0.1 * np.eye(D)
    pm.MvNormal("y", pm.Flat("b") * times, cov, observed=rng.normal(size=(10, D)))


def known_matrix(rng):
    mean = pm.Flat("b") * rng.normal(size=(3, D))
    pm.MvNormal("y", mean, 0.5**LAGS, observed=rng.normal(size=(3, D)))


def heavy_tails(rng):
    nu, mu = 2 + pm.HalfFlat("nu"), pm.Flat("mu", shape=D)
    pm.MvStudentT("y", nu=nu, mu=mu, scale=decaying(), observed=rng.normal(size=(25, D)))


def process(rng):
    inputs = rng.uniform(size=(40, 2))
    kernel = pm.HalfFlat("eta") ** 2 * pm.gp.cov.Matern52(2, pm.HalfFlat("ell", shape=2))
    gp = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(pm.Flat("a")), cov_func=kernel)
    gp.marginal_likelihood("y", X=inputs, y=rng.normal(size=40), sigma=pm.HalfFlat("s"))


def unknown_inputs(rng):
    inputs = pm.Flat("x", shape=(D, 2))
    cov = pm.gp.cov.Matern52(2, 1.0)(inputs) + 0.1 * np.eye(D)
    pm.MvNormal("y", np.zeros(D), cov, observed=rng.normal(size=(3, D)))


def dense_precision(rng):
    pm.MvNormal("y", pm.Flat("a") * np.ones(D), tau=decaying(), observed=rng.normal(size=D))


def sparse_precision(rng):
    links = np.eye(160, k=1) + np.eye(160, k=-1)
    tau = pm.HalfFlat("t") * (2 * np.eye(160) - pm.Uniform("alpha", 0, 1) * links)
    pm.MvNormal("y", pm.Flat("a") * np.ones(160), tau=tau, observed=rng.normal(size=160))


def spelt_with_a_solve(rng):
    cov, residuals = decaying(), rng.normal(size=D) - pm.Flat("a")
    form = -0.5 * residuals @ pt.linalg.solve(cov, residuals)
    pm.Potential("y", form - pt.linalg.slogdet(cov)[1] / 2)


def spelt_with_an_inverse(rng):
    cov, residuals = decaying(), rng.normal(size=D) - pm.Flat("a")
    pm.Potential("y", -(residuals @ pt.linalg.inv(cov) @ residuals) - pt.log(pt.linalg.det(cov)))


def spelt_with_a_factor(rng):
    factor = pt.linalg.cholesky(decaying())
    white = pt.linalg.solve_triangular(factor, rng.normal(size=D) - pm.Flat("a"), lower=True)
    pm.Potential("y", -pt.dot(white, white) / 2 - pt.log(pt.diag(factor)).sum())


def neighbours(rng):
    links = np.eye(160, k=1) + np.eye(160, k=-1)
    mean = pm.Flat("a") * np.ones(160)
    pm.CAR(
        "y", mean, links, pm.Uniform("alpha", 0, 1), pm.HalfFlat("t"), observed=rng.normal(size=160)
    )


def coloured_noise(rng):
    mean = pt.linalg.cholesky(decaying()) @ pm.Flat("z", shape=D)
    pm.Poisson("y", pt.exp(mean), observed=rng.poisson(2, D))


MODELS = [
    shared_mean,
    factors,
    nonlinear_mean,
    own_matrices,
    known_matrix,
    heavy_tails,
    process,
    unknown_inputs,
    dense_precision,
    sparse_precision,
    spelt_with_a_solve,
    spelt_with_an_inverse,
    spelt_with_a_factor,
    neighbours,
    coloured_noise,
]


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_terms_equal_the_general_route(make, monkeypatch):
    monkeypatch.setattr(matrices, "_TILE", 16)
    monkeypatch.setattr(matrix_slopes, "_LARGE", 16)
    monkeypatch.setattr(canonical, "_LARGEST_SPECTRUM", 100)
    rng = np.random.default_rng(MODELS.index(make))
    with pm.Model() as model:
        make(rng)
    with building(), np.errstate(all="ignore"):
        problem = build_problem(model, Request(flat=True), {})
        factory = factory_for(problem.binding, problem.parameters)
        general = factory.general(problem.graph.densities["y"])
    terms = [part.term for part in problem.assembly.joint.parts if part.name == "y"]
    assert not any(isinstance(term, GeneralTerm) for term in terms)
    x = problem.parameters.start + rng.normal(0, 0.3, problem.parameters.size)
    is_whole = len(terms) == 1 and terms[0].count > 1
    for weights in (None, rng.uniform(0, 2, general.count), rng.normal(size=general.count)):
        weights = weights if is_whole else None
        ours = add_up([term.evaluate(x, 2, weights) for term in terms])
        theirs = general.evaluate(x, 1, weights)
        np.testing.assert_allclose(ours.value, theirs.value, 1e-10)
        np.testing.assert_allclose(ours.gradient, theirs.gradient, 1e-7, 1e-8)
        steps = rng.normal(0, 1e-4, (len(x), 3))
        change = slopes(lambda at, w=weights: general.evaluate(at, 1, w).gradient, x, steps)
        np.testing.assert_allclose(ours.hessian @ steps, change, 1e-5, 1e-9)
    if is_whole:
        (term,), rows = terms, np.array([2, 0])
        np.testing.assert_allclose(term.rows(x), general.rows(x), 1e-10)
        change = slopes(general.rows, x, steps)
        np.testing.assert_allclose(dense(term.jacobian(x)) @ steps, change, 1e-6, 1e-11)
        np.testing.assert_allclose(term.take(rows).rows(x), general.rows(x)[rows], 1e-10)


def test_a_free_covariance_has_its_closed_form(rng):
    y = rng.normal(size=(300, 12)) @ rng.normal(size=(12, 12)) + 1e4
    with pm.Model():
        chol, *_ = pm.LKJCholeskyCov("c", n=12, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", pm.Flat("mu", shape=12, initval=np.full(12, 1e4)), chol=chol, observed=y)
        fit = pf.fit(flat=True)
    exact = stats.multivariate_normal(y.mean(0), np.cov(y.T, bias=True))
    assert fit.loglik == pytest.approx(exact.logpdf(y).sum(), abs=1e-6)
    np.testing.assert_allclose(fit.se["mu"], y.std(0) / 300**0.5, 1e-4)
    np.testing.assert_allclose(fit.se["c_stds"], y.std(0) / 600**0.5, 1e-4)


def test_a_process_that_is_searched_on_a_few_points_equals_scikit_learn(rng, monkeypatch):
    monkeypatch.setattr(matrices, "_FEWEST_TO_SAMPLE", 100)
    inputs = rng.uniform(0, 10, (320, 1))
    y = np.sin(2 * inputs[:, 0]) + rng.normal(0, 0.3, 320)
    with pm.Model():
        kernel = pm.HalfFlat("eta") ** 2 * pm.gp.cov.Matern32(1, pm.HalfFlat("ell"))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", inputs, y, pm.HalfFlat("s"))
        fit = pf.fit()
    kernel = kernels.ConstantKernel() * kernels.Matern() + kernels.WhiteKernel()
    peer = GaussianProcessRegressor(kernel, alpha=1e-6).fit(inputs, y)
    assert fit.state.problem.objective.units.subsamples()
    assert fit.loglik == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-5)
    assert fit.estimate["ell"] == pytest.approx(np.exp(peer.kernel_.theta[1]), 1e-3)


def test_a_determinant_far_below_the_smallest_double_keeps_its_digits(rng):
    links = np.roll(np.eye(120), 1, 0)
    y = 1e4 * np.linalg.solve(np.eye(120) - 0.5 * links, rng.normal(size=120))
    with pm.Model():
        whitening = (np.eye(120) - pm.Uniform("rho", -1, 1) * links) / pm.HalfFlat("s", initval=1e4)
        pm.Potential("y", pt.linalg.slogdet(whitening)[1] - pt.sum((whitening @ y) ** 2) / 2)
        fit = pf.fit()
    lagged = links @ y  # the determinant is 1 - rho^120, so this is least squares
    assert fit.estimate["rho"] == pytest.approx(lagged @ y / (lagged @ lagged), 1e-6)


def test_a_matrix_past_the_limit_is_refused(rng, monkeypatch):
    monkeypatch.setattr(matrices, "_LARGEST", 20)
    with pm.Model(), pytest.raises(pf.ModelError, match="dense matrix of 40 rows"):
        process(rng)
        pf.fit()
