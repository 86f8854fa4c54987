"""Models for the posterior benchmarks. Each function returns a model and the arguments of `fit`."""

import numpy as np
import pymc as pm
from scipy import special


def regression(family, rows, columns):
    """Standardised, independent columns: the case in which NUTS does best."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    X[:, 0] = 1
    eta = X @ rng.normal(0, 1 / np.sqrt(columns), columns)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2.5, shape=columns)
        if family == "logistic":
            pm.Bernoulli("y", logit_p=X @ beta, observed=rng.binomial(1, special.expit(eta)))
        else:
            y = rng.negative_binomial(3, 3 / (3 + np.exp(eta)))
            alpha = pm.Exponential("alpha", 0.1)
            pm.NegativeBinomial("y", mu=pm.math.exp(X @ beta), alpha=alpha, observed=y)
    return model, {}


def mixed(family, groups, centred=False, each=10):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), each)
    X = rng.standard_normal((len(group), 3))
    X[:, 0] = 1
    eta = X @ [0.3, 0.5, -0.3] + rng.normal(0, 0.7, groups)[group]
    with pm.Model() as model:
        beta, tau = pm.Normal("beta", 0, 2.5, shape=3), pm.HalfNormal("tau", 1)
        u = pm.Normal("u", 0, tau if centred else 1, shape=groups)
        mean = X @ beta + (u[group] if centred else tau * u[group])
        if family == "logistic":
            pm.Bernoulli("y", logit_p=mean, observed=rng.binomial(1, special.expit(eta)))
        else:
            pm.Poisson("y", pm.math.exp(mean), observed=rng.poisson(np.exp(eta)))
    return model, {"integrate": ["u"]}


def skewed_rates(count):
    """No normal or t distribution is near the product of so many skewed posteriors."""
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1.2, 1, shape=count), observed=np.arange(count) % 2)
    return model, {}


def shrinkage(rows, columns):
    """A normal-gamma prior on each coefficient, whose trajectories are long."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, columns))
    with pm.Model() as model:
        beta = pm.Normal("z", shape=columns) * pm.Gamma("scale", 2, 10, shape=columns)
        pm.Bernoulli("y", logit_p=X @ beta, observed=rng.binomial(1, special.expit(X[:, 0])))
    return model, {"integrate": [], "jacobian": True}
