"""Softmax, product and mixture terms agree with PyTensor's derivatives of the same graph."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pointfit.model.building import building
from pointfit.numerics.interpolation import interpolative
from pointfit.numerics.types import dense
from pointfit.objective.assembly import factory_for
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem
from pointfit.terms import mixture_route
from pointfit.terms.composite import Composite
from pointfit.terms.mixture import Mixture
from pointfit.terms.products import Products
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.softmax import SoftmaxTerm

N = 60


def many_classes(rng):
    classes = int(rng.integers(33, 40))
    eta = rng.normal(size=(N, 1)) * pm.Flat("a", shape=classes) + rng.normal(size=(N, classes))
    pm.Categorical("y", logit_p=eta, observed=rng.integers(classes, size=N))


def reference_class(rng):
    eta = rng.normal(size=(N, 5)) @ pm.Flat("B", shape=(5, 6)) + pm.Flat("a", shape=6)
    p = pm.math.softmax(pt.concatenate([pt.zeros((N, 1)), eta], axis=1), axis=-1)
    pm.Categorical("y", p, observed=rng.integers(7, size=N))


def counts_with_scaled_coefficients(rng):
    eta = rng.normal(size=(N, 5)) @ (pm.HalfFlat("tau") * pm.Flat("B", shape=(5, 6)))
    y = rng.poisson(1, (N, 6))
    pm.Multinomial("y", y.sum(1), pm.math.softmax(eta, axis=1), observed=y)


def conditional_logit_by_hand(rng):
    eta = (rng.normal(size=(N, 8, 3)) * pm.Flat("b", shape=3)).sum(-1)
    pm.Potential("y", eta[np.arange(N), rng.integers(8, size=N)] - pt.logsumexp(eta, axis=1))


def classes_by_group(rng):
    eta = pm.Flat("a", shape=(6, 17))[rng.integers(6, size=9000)]
    pm.Categorical("y", logit_p=eta, observed=rng.integers(17, size=9000))


def powers(rng):
    factors = rng.uniform(0.8, 1.2, (N, 40)) ** pm.Flat("theta", shape=40)
    pm.Poisson("y", pm.HalfFlat("mu") + 5 * factors.prod(1), observed=rng.poisson(6, N))


def long_linear_sum(rng):
    shifts = rng.normal(size=(40, N)) * (pm.Flat("theta", shape=(40, 1)) - 1)
    pm.Normal("y", pt.tanh(shifts.sum(0) / 9), observed=rng.normal(size=N))


def factors_of_any_sign(rng):
    slopes, levels = rng.normal(0, 0.2, (N, 35)), rng.choice([-1.0, 1.0], (N, 35))
    slopes[:5, :2], levels[:5, :2] = 0, 0
    factors = levels + slopes * pt.sin(pm.Flat("theta", shape=35))
    pm.Normal("y", factors.prod(1), observed=rng.normal(size=N))


def shares(count):
    return pm.Dirichlet("w", np.ones(count))


def normals(rng):
    count = int(rng.integers(2, 6))
    mu, sigma = 1e4 + pm.Flat("mu", shape=count), pm.HalfFlat("sigma", shape=count)
    pm.NormalMixture("y", shares(count), mu, sigma, observed=rng.normal(1e4, 1, N))


def one_narrow_component(rng):
    sigma = pm.HalfFlat("sigma", shape=3) * np.array([1, 0.005, 1])
    pm.NormalMixture("y", shares(3), pm.Flat("mu", shape=3), sigma, observed=rng.normal(size=N))


def multivariate(rng):
    size = int(rng.integers(2, 4))
    roots = (
        pm.LKJCholeskyCov(f"C{k}", n=size, eta=1, sd_dist=pm.Exponential.dist(1))[0] for k in (0, 1)
    )
    parts = [pm.MvNormal.dist(pm.Flat(f"m{k}", shape=size), chol=c) for k, c in enumerate(roots)]
    pm.Mixture("y", shares(2), parts, observed=rng.normal(size=(N, size)))


def two_families(rng):
    a, b = pm.HalfFlat("a", shape=2), pm.HalfFlat("b", shape=2)
    parts = [pm.Gamma.dist(a[0], b[0]), pm.LogNormal.dist(a[1], b[1])]
    pm.Mixture("y", shares(2), parts, observed=rng.gamma(2, size=N))


def latent_classes(rng):
    y, p = rng.integers(2, size=(N, 1, 12)), pm.Uniform("p", shape=(3, 12))
    answers = pm.logp(pm.Bernoulli.dist(p), y).sum(-1)
    pm.Potential("y", pt.logsumexp(pt.log(shares(3)) + answers, axis=1))


def heavy_tails(rng):
    parts = pm.StudentT.dist(4, mu=pm.Flat("mu", shape=9), sigma=pm.HalfFlat("sigma", shape=9))
    pm.Mixture("y", shares(9), parts, observed=rng.normal(size=N))


def experts(rng):
    X = rng.normal(size=(N, 5))
    w = pm.math.softmax(X[:, :1] * pm.Flat("g", shape=6), axis=1)
    parts = pm.Normal.dist(X @ pm.Flat("B", shape=(5, 6)), pm.HalfFlat("sigma", shape=6))
    pm.Mixture("y", w, parts, observed=rng.normal(size=N))


# Each model, with the term that must do its arithmetic.
MODELS = {
    many_classes: SoftmaxTerm,
    reference_class: SoftmaxTerm,
    counts_with_scaled_coefficients: SoftmaxTerm,
    conditional_logit_by_hand: SoftmaxTerm,
    classes_by_group: SoftmaxTerm,
    powers: RowTerm,
    long_linear_sum: RowTerm,
    factors_of_any_sign: Products,
    normals: Mixture,
    one_narrow_component: Mixture,
    multivariate: Mixture,
    two_families: Mixture,
    latent_classes: Mixture,
    heavy_tails: Mixture,
    experts: Mixture,
}
WITHOUT_NODES = (heavy_tails, experts)


def engine(term):
    if isinstance(term, Composite):
        return term.inner[0] if isinstance(term.outer, RowTerm) else term.outer
    return getattr(term, "faster", term)


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_term_equals_the_general_route(make, monkeypatch):
    monkeypatch.setattr(mixture_route, "_WORTH_NODES", 0)
    rng = np.random.default_rng(list(MODELS).index(make))
    with pm.Model() as model:
        make(rng)
    with building(), np.errstate(all="ignore"):
        problem = build_problem(model, Request(), {})
        factory, density = factory_for(problem.binding, problem.parameters), problem.graph.densities
        term, general = factory.term(density["y"]), factory.general(density["y"])
        assert type(engine(term)) is MODELS[make]
        if MODELS[make] is Mixture:
            assert (engine(term).nodes is None) == (make in WITHOUT_NODES)
        x, weights = rng.normal(0, 0.3, term.size), rng.integers(-1, 3, term.count) * 1.0
        basis, some = rng.normal(size=(term.size, 3)), rng.choice(term.count, 7)
        value, gradient, hessian = general.evaluate(x, 2, weights)
        found, turned = term.evaluate(x, 2, weights), term.evaluate(x, 2, weights, basis)
        assert_allclose(term.rows(x), general.rows(x), 1e-10, 1e-10)
        assert_allclose(term.take(some).rows(x), general.rows(x)[some], 1e-10, 1e-10)
        assert_allclose([found.value, term.evaluate(x, 0, weights).value], value, 1e-10)
        for own in (found.gradient, term.evaluate(x, 1, weights).gradient):
            assert_allclose(own, gradient, 1e-8, 1e-9)
        assert_allclose(weights @ term.jacobian(x), gradient, 1e-8, 1e-9)
        assert_allclose(dense(found.hessian), dense(hessian), atol=1e-6 * abs(hessian).max())
        assert_allclose(turned.gradient, gradient @ basis, 1e-8, 1e-9)
        assert_allclose(turned.hessian, basis.T @ (found.hessian @ basis), 1e-8, 1e-8)


def test_interpolation_drops_dependent_rows_only():
    x = np.random.default_rng(0).normal(size=500)
    table = np.array([x**0, x, 2 * x - 1, x + 1e-9 * x**2, x**3])
    nodes, matrix = interpolative(table.copy())
    assert len(nodes) == 4
    assert_allclose(table[:, nodes] @ matrix, table, atol=1e-13)
