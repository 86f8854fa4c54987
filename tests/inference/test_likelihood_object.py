import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf


def test_it_agrees_with_statsmodels_away_from_the_maximum(logistic):
    beta, reference = np.array([0.1, -0.01, 0.5]), sm.Logit(logistic.y, logistic.X)
    found, point = pf.likelihood(logistic.model), {"beta": beta}
    assert_allclose(found.loglik(point), reference.loglike(beta))
    assert_allclose(found.score(point)["beta"], reference.score(beta))
    assert_allclose(found.information(point), -reference.hessian(beta))
    assert_allclose(found.loglik(logistic.fit.estimate), logistic.fit.loglik)
    for rows in ([3, 3, 100], slice(10, 20), logistic.y == 1, []):
        expected = reference.score_obs(beta)[rows].sum(0)
        assert_allclose(found.score(point, rows)["beta"], expected)


def test_it_is_on_the_natural_scale_and_has_no_prior():
    y = np.array([1.0, 2, 6])
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), pm.Exponential("sigma", 1), observed=y)
        found, point = pf.likelihood(), {"mu": 1.0, "sigma": 2.0}
    assert_allclose(found.loglik(point), stats.norm.logpdf(y, 1, 2).sum())
    assert_allclose(found.score(point)["sigma"], -3 / 2 + 26 / 8)
    assert_allclose(found.information(point), [[3 / 4, 12 / 8], [12 / 8, 78 / 16 - 3 / 4]])
    assert found.loglik({"mu": 1.0, "sigma": -1.0}) == -np.inf
    with pytest.raises(pf.ModelError, match="no derivatives"):
        found.score({"mu": 1.0, "sigma": -1.0})
    with pytest.raises(pf.ModelError, match="no value for sigma"):
        found.loglik({"mu": 1.0})
    with pytest.raises(pf.ModelError, match="NaN"):
        found.loglik({"mu": np.nan, "sigma": 1.0})
    with pytest.raises(pf.ModelError, match="among 3 rows"):
        found.score(point, [3])


@pytest.mark.parametrize("size", [1, 1000])
def test_the_softmax_score_is_onehot_minus_softmax(size):
    y, logits = np.array([0, 2, 1, 2]), size * np.random.default_rng(0).standard_normal((4, 3))
    with pm.Model():
        pm.Categorical("y", logit_p=pm.Flat("logits", shape=(4, 3)), observed=y)
        found, point = pf.likelihood(), {"logits": logits}
    assert_allclose(found.loglik(point), special.log_softmax(logits, 1)[range(4), y].sum())
    expected = np.eye(3)[y] - special.softmax(logits, 1)
    assert_allclose(found.score(point)["logits"], expected, atol=1e-12)


def test_logits_of_a_thousand_do_not_overflow():
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("a", shape=4), observed=[0, 1, 0, 1])
        found, point = pf.likelihood(), {"a": [1000, 1000, -1000, -1000]}
    assert found.loglik(point) == -2000
    assert_allclose(found.score(point)["a"], [-1, 0, 0, 1])
    assert_allclose(found.information(point), 0, atol=1e-300)


def test_weights_and_new_data(poisson):
    weights, beta = np.arange(10.0), np.array([0.1, 0.01, 0.2])
    data = {"X": poisson.X[:10], "y": poisson.y[:10]}
    found = pf.likelihood(poisson.model, data=data, weights=weights)
    scores = weights[:, None] * sm.Poisson(data["y"], data["X"]).score_obs(beta)
    assert_allclose(found.score({"beta": beta}, [2, 5])["beta"], scores[[2, 5]].sum(0))
