"""Small regressions that several inference tests share, each with its data and its fit."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pointfit as pf


def design(rng, rows=150):
    """An intercept, an age in years and a standard normal column."""
    return np.column_stack([np.ones(rows), rng.uniform(20, 70, rows), rng.standard_normal(rows)])


def regression(X, y, observe):
    with pm.Model(coords={"term": ["one", "age", "z"]}) as model:
        observe(pm.Data("X", X) @ pm.Flat("beta", dims="term"), y)
    return SimpleNamespace(model=model, fit=pf.fit(model), X=X, y=y)


@pytest.fixture(scope="session")
def logistic():
    rng = np.random.default_rng(1)
    X = design(rng)
    y = rng.binomial(1, special.expit(X @ [-2, 0.04, 0.3]))
    return regression(X, y, lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y))


@pytest.fixture(scope="session")
def poisson():
    rng = np.random.default_rng(2)
    X = design(rng)
    y = rng.poisson(np.exp(X @ [0, 0.02, 0.1]) * rng.gamma(4, 1 / 4, len(X)))
    return regression(X, y, lambda eta, y: pm.Poisson("y", pm.math.exp(eta), observed=y))


@pytest.fixture(scope="session")
def linear():
    rng = np.random.default_rng(3)
    X = design(rng)
    y = X @ [1, 0.1, 0.2] + rng.standard_normal(len(X))
    return regression(X, y, lambda eta, y: pm.Normal("y", eta, pm.HalfFlat("sigma"), observed=y))


@pytest.fixture(scope="session")
def grouped():
    """A balanced one-way layout, which has closed forms."""
    rng = np.random.default_rng(4)
    group = np.repeat(np.arange(12), 5)
    y = 3 + 1.5 * rng.standard_normal(12)[group] + rng.standard_normal(60)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=12)
        mean = pm.Flat("mu") + u[pm.Data("group", group)]
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
    return SimpleNamespace(model=model, fit=pf.fit(model, integrate=["u"]), group=group, y=y)
