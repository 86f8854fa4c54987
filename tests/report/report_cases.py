"""One small model of each kind that a report has to cope with, and its arguments to pf.fit."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm

import pointfit as pf

ODD_LABELS = ["âge moyen", "<b>&bold</b>", "$5 to $10", r"$\nope_{$"]


def regression_data():
    rng = np.random.default_rng(1)
    X = np.column_stack([np.ones(40), rng.normal(size=(40, 2))])
    return X, X @ [1.0, 2.0, 0.0] + rng.normal(size=40)


def regression(prior_sd=10.0):
    X, y = regression_data()
    with pm.Model(coords={"term": ["one", "age", "dose"], "row": np.arange(100, 140)}) as model:
        beta = pm.Normal("beta", 0, prior_sd, dims="term")
        sigma = pm.HalfNormal("sigma", 5)
        mu = pm.Deterministic("mu", pm.Data("X", X, dims=("row", "term")) @ beta, dims="row")
        pm.Normal("y", mu, sigma, observed=pm.Data("response", y, dims="row"), dims="row")
    return model


def odd_labels():
    days = pd.date_range("2024-02-28", periods=2)
    coords = {"a/b kind": ODD_LABELS, "day": days, "treated": [False, True]}
    y = np.random.default_rng(2).normal(size=(6, 4, 2))
    with pm.Model(coords=coords) as model:
        level = pm.Flat("l'été <i>", dims=("a/b kind", "day"))
        spread = pm.HalfFlat("$cost_$", dims="treated")
        pm.Normal("y", level, spread, observed=y)
    return model


def mixed():
    rng = np.random.default_rng(3)
    group = np.repeat(np.arange(8), 5)
    y = 1 + 1.5 * rng.normal(size=8)[group] + rng.normal(size=40)
    with pm.Model(coords={"site": list("ABCDEFGH")}) as model:
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), dims="site")
        pm.Normal("y", pm.Flat("mu") + u[group], pm.HalfFlat("sigma"), observed=y)
    return model


def shares():
    with pm.Model(coords={"colour": ["red", "green", "blue"]}) as model:
        pm.Multinomial("y", 12, pm.Dirichlet("p", np.ones(3), dims="colour"), observed=[1, 3, 8])
    return model


def all_heads():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Uniform("p"), observed=np.ones(5, int))
        pm.Normal("z", pm.Flat("mu"), 1, observed=[0.0, 1.0, 2.0, 3.0])
    return model


def separated():
    x, y = np.array([0, 0, 0, 0, 1, 1, 1]), [0, 1, 0, 1, 1, 1, 1]
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("b") * x, observed=y)
    return model


def aliased():
    with pm.Model() as model:
        total = pm.Deterministic("total", pm.Flat("a") + pm.Flat("b"))
        pm.Normal("y", total, pm.HalfFlat("sigma"), observed=[1.0, 2.0, 4.0, 5.0])
    return model


def lasso():
    X, y = regression_data()
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Laplace("beta", 0, 0.05, shape=3), 1, observed=y)
    return model


def edge():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfFlat("top"), observed=[0.5, 2.0, 3.5])
    return model


def two_peaks():
    with pm.Model() as model:
        pm.Cauchy("y", pm.Flat("m"), 1, observed=[-6.0, -5.5, 5.0, 5.5, 6.0])
    return model


def exact():
    x = np.arange(5.0)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("b") * x, pm.HalfFlat("sigma"), observed=2 * x)
    return model


def penalised():
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Potential("pull", -(mu**2))
        pm.Normal("y", mu, 1, observed=[1.0, 2.0, 4.0])
    return model


CASES = {
    "map": (regression, {}),
    "mle": (regression, {"flat": True}),
    "held": (regression, {"flat": ["beta"], "fixed": {"beta[dose]": 0.0, "sigma": np.array(1.0)}}),
    "weighted": (regression, {"flat": True, "weights": np.arange(40) % 3}),
    "new data": (regression, {"flat": True, "data": {"response": regression_data()[1] ** 2}}),
    "labels": (odd_labels, {}),
    "mixed": (mixed, {"integrate": ["u"], "quadrature": 3}),
    "simplex": (shares, {}),
    "boundary": (all_heads, {}),
    "infinite": (separated, {}),
    "firth": (separated, {"jeffreys": True}),
    "unidentified": (aliased, {}),
    "lasso": (lasso, {}),
    "edge": (edge, {}),
    "modes": (two_peaks, {"starts": 12}),
    "exact": (exact, {}),
    "potential": (penalised, {"potentials": {"pull": "prior"}}),
    "undeclared": (penalised, {}),
}


@cache
def case(name):
    """The model and its fit."""
    build, arguments = CASES[name]
    model = build()
    return model, pf.fit(model, **arguments)
