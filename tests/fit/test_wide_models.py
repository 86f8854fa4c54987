"""Fits of many classes, many fixed effects and large mixtures, against other libraries."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.mixture import GaussianMixture

import pointfit as pf
from pointfit.numerics.types import dense
from pointfit.terms.base import Block, assemble
from pointfit.terms.design import Design, SparseGram

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_many_classes_match_statsmodels(tmp_path):
    rng = np.random.default_rng(0)
    X = sm.add_constant(rng.normal(size=(1500, 2)))
    y = (X @ rng.normal(0, 0.4, (3, 8)) + rng.gumbel(size=(1500, 8))).argmax(1)
    with pm.Model() as model:
        logits = pt.concatenate([pt.zeros((1500, 1)), X @ pm.Flat("B", shape=(3, 7))], axis=1)
        pm.Categorical("y", logit_p=logits, observed=y)
    fit, peer = pf.fit(model), sm.MNLogit(y, X).fit(disp=0, cov_type="HC0")
    assert_allclose(fit.loglik, peer.llf, 1e-12)
    assert_allclose(fit.estimate["B"], peer.params, atol=1e-6)
    assert_allclose(
        pf.summary(fit, using=pf.covariance(fit, "sandwich"))["se"], peer.bse.ravel(), 1e-3
    )
    pf.save(fit, tmp_path / "fit.nc")
    assert_allclose(pf.load(tmp_path / "fit.nc").se["B"], sm.MNLogit(y, X).fit(disp=0).bse, 1e-5)


def test_a_class_that_is_never_chosen_is_at_minus_infinity():
    y = np.repeat(np.arange(7), np.arange(10, 80, 10))
    with pm.Model():
        logits = pt.concatenate([[0.0], pm.Flat("a", shape=7)]) + np.zeros((len(y), 1))
        pm.Categorical("y", logit_p=logits, observed=y)
        fit = pf.fit()
    assert_allclose(fit.estimate["a"], [*np.log(np.arange(2, 8)), -np.inf], 1e-6)


def test_crossed_effects_with_empty_and_infinite_levels():
    rng = np.random.default_rng(1)
    group, period = np.repeat(np.arange(700), 6), np.tile(np.arange(6), 700)
    x = rng.normal(size=len(group))
    y = rng.poisson(np.exp(rng.normal(-1, 0.5, 700)[group] + 0.3 * x)) * (period != 5)
    with pm.Model():
        a, c = pm.Flat("a", shape=740), pt.concatenate([[0.0], pm.Flat("c", shape=5)])
        pm.Poisson("y", pt.exp(a[group] + c[period] + pm.Flat("b") * x), observed=y)
        fit = pf.fit()
    totals = np.bincount(group, y)
    assert_array_equal(fit.estimate["a"][:700] == -np.inf, totals == 0)
    assert fit.estimate["c"][4] == -np.inf
    assert_array_equal(np.isnan(fit.se["a"]), np.append(totals == 0, np.ones(40, bool)))
    kept = (totals[group] > 0) & (period != 5)
    columns = np.column_stack([x, pd.get_dummies(period).to_numpy(float)[:, 1:5]])[kept]
    peer = sm.ConditionalPoisson(y[kept], columns, groups=group[kept]).fit(method="newton")
    assert_allclose([fit.estimate["b"], *fit.estimate["c"][:4]], peer.params, atol=1e-6)
    assert_allclose([fit.se["b"], *fit.se["c"][:4]], peer.bse, 1e-4)


def test_binary_groups_go_to_either_infinity():
    rng = np.random.default_rng(2)
    group, y = np.repeat(np.arange(650), 3), rng.integers(2, size=1950)
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("a", shape=650)[group], observed=y)
        fit = pf.fit()
    expected = np.array([-np.inf, -np.log(2), np.log(2), np.inf])[np.bincount(group, y).astype(int)]
    assert_allclose(fit.estimate["a"], expected, 1e-6)


@pytest.mark.parametrize("columns", [2, 7])
def test_mixture_from_identical_components_matches_scikit_learn(columns):
    rng = np.random.default_rng(columns)
    means = 50 + rng.normal(0, 3, (2, columns))
    y = rng.normal(means[rng.choice(2, 4000, p=[0.3, 0.7])])
    with pm.Model():
        sd = pm.Exponential.dist(1)
        roots = [pm.LKJCholeskyCov(f"C{k}", n=columns, eta=1, sd_dist=sd)[0] for k in (0, 1)]
        centres = pm.Flat("mu", shape=(2, columns))
        parts = [pm.MvNormal.dist(centres[k], chol=roots[k]) for k in (0, 1)]
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), parts, observed=y)
        fit = pf.fit(flat=True, starts=1)
    peer = GaussianMixture(2, means_init=means, tol=1e-12, reg_covar=0, max_iter=2000).fit(y)
    assert_allclose(fit.loglik, 4000 * peer.score(y), atol=1e-5)
    assert_allclose(np.sort(fit.estimate["w"]), np.sort(peer.weights_), atol=1e-4)


@pytest.mark.parametrize("longest", [1, 2, 3])
def test_sparse_products_and_their_assembly(longest):
    rng = np.random.default_rng(longest)
    full = rng.normal(size=(200, 12)) * (rng.random((200, 12)).argsort(1) < longest)
    full[::7] = 0
    weights, index = rng.normal(size=200), rng.choice(400, 12, replace=False)
    gram = SparseGram.of(Design(0, index, sparse.csr_array(full)))(weights)
    expected = np.zeros((400, 400))
    expected[np.ix_(index, index)] = full.T * weights @ full
    assert_allclose(dense(assemble([Block(index, index, gram, False)], 400)), expected, atol=1e-12)
