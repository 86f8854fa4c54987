"""Naive Bayes maximises the joint likelihood of label and features; logistic regression only the
likelihood of the label given the features. Both agree with scikit-learn."""

import numpy as np
import pymc as pm
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB

import pointfit as pf

rng = np.random.default_rng(0)
labels = rng.binomial(1, 0.4, 2400)
# The features share a cause, so they are not independent within a class as Naive Bayes assumes.
features = labels[:, None] * [1.5, 0.5, 1.0] + rng.normal(size=(2400, 1))
features += rng.normal(0, 0.6, (2400, 3))
X, y, X_new, y_new = features[:400], labels[:400], features[400:], labels[400:]

with pm.Model():
    pm.Bernoulli("label", pm.Uniform("share"), observed=y)
    mean, sd = pm.Flat("mean", shape=(2, 3)), pm.HalfFlat("sd", shape=(2, 3))
    pm.Normal("features", mean[y], sd[y], observed=X)
    bayes = pf.fit()

with pm.Model():
    logit = pm.Flat("a") + pm.Data("features", X) @ pm.Flat("b", shape=3)
    pm.Bernoulli("label", logit_p=logit, observed=y, shape=logit.shape)
    logistic = pf.fit()

print(bayes, logistic, sep="\n\n", end="\n\n")
assert logistic.conditional and not bayes.conditional

# Bayes' rule turns the joint model into a classifier.
share, mean, sd = (bayes.estimate[name].values for name in ("share", "mean", "sd"))
joint = np.log([1 - share, share]) + stats.norm.logpdf(X_new[:, None], mean, sd).sum(-1)
ours = {
    "Naive Bayes": special.softmax(joint, axis=1)[:, 1],
    "logistic": pf.predict(logistic, {"features": X_new})["estimate"],
}
theirs = [GaussianNB(var_smoothing=0), LogisticRegression(alpha=0, solver="newton-cg", tol=1e-10)]
for (name, chance), other in zip(ours.items(), theirs, strict=True):
    np.testing.assert_allclose(chance, other.fit(X, y).predict_proba(X_new)[:, 1], atol=1e-5)
    print(f"{name}: held-out loss {log_loss(y_new, chance):.3f}")

# Naive Bayes counts the shared cause three times, and pays for it.
assert log_loss(y_new, ours["logistic"]) < log_loss(y_new, ours["Naive Bayes"])
