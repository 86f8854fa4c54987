"""Losses are likelihoods: each MLE below is the minimum of a familiar loss."""

import numpy as np
import pymc as pm
from scipy import special
from sklearn.linear_model import LogisticRegression, QuantileRegressor
from sklearn.metrics import log_loss

import pointfit as pf

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(201), rng.normal(size=(201, 2))])
truth = np.array([1.0, 2.0, -1.0])
y = X @ truth + rng.normal(0, 0.5, 201)
y[np.argsort(X[:, 1])[-8:]] -= 25  # outliers, where they do the most harm

# Gaussian noise is squared error.
with pm.Model():
    pm.Normal("y", X @ pm.Flat("beta", shape=3), pm.HalfFlat("sigma"), observed=y)
    squared = pf.fit().estimate["beta"].values
np.testing.assert_allclose(squared, np.linalg.lstsq(X, y)[0], rtol=1e-6)

# Laplace noise is absolute error, which the outliers hardly move.
with pm.Model():
    pm.Laplace("y", X @ pm.Flat("beta", shape=3), pm.HalfFlat("scale"), observed=y)
    absolute = pf.fit().estimate["beta"].values
median = QuantileRegressor(alpha=0, fit_intercept=False).fit(X, y)
np.testing.assert_allclose(absolute, median.coef_, rtol=1e-6)
print(f"Slope: true {truth[1]}, squared error {squared[1]:.2f}, absolute error {absolute[1]:.2f}")
assert abs(absolute[1] - truth[1]) < 0.2 < 1 < abs(squared[1] - truth[1])

# Bernoulli outcomes are the logistic loss.
unpenalised = LogisticRegression(alpha=0, fit_intercept=False, solver="newton-cg", tol=1e-10)
passed = rng.binomial(1, special.expit(X @ truth))
with pm.Model():
    pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=3), observed=passed)
    fit = pf.fit()
loss = log_loss(passed, unpenalised.fit(X, passed).predict_proba(X))
print(f"Bernoulli: {fit.cross_entropy:.6f} nats a row; logistic loss {loss:.6f}")
np.testing.assert_allclose(fit.estimate["beta"], unpenalised.coef_[0], rtol=1e-5)
np.testing.assert_allclose(fit.cross_entropy, loss)

# A softmax is cross-entropy. The weights sum to zero over the classes, to be identified.
label = np.argmax(X @ rng.normal(size=(3, 4)) + rng.gumbel(size=(201, 4)), axis=1)
with pm.Model():
    pm.Categorical("y", logit_p=X @ pm.ZeroSumNormal("W", shape=(3, 4)), observed=label)
    fit = pf.fit(flat=True)
loss = log_loss(label, unpenalised.fit(X, label).predict_proba(X))
print(f"Softmax:   {fit.cross_entropy:.6f} nats a row; cross-entropy {loss:.6f}")
np.testing.assert_allclose(fit.estimate["W"], unpenalised.coef_.T, atol=1e-5)
np.testing.assert_allclose(fit.cross_entropy, loss)
