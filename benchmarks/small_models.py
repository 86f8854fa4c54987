"""Small simulated models of the kinds that textbooks fit, for timing a first fit."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

ROWS = 300


def _regression(likelihood):
    def declare(rng):
        X = np.column_stack([np.ones(ROWS), rng.normal(10, 3, (ROWS, 4))])
        signal = (X[:, 1] - X[:, 2]) / 6
        with pm.Model() as model:
            likelihood(X @ pm.Flat("beta", shape=5), signal + rng.standard_t(5, ROWS), rng)
        return model

    return declare


def _counts(noisy, rng):
    return rng.poisson(np.exp(np.clip(noisy / 2 + 1, -5, 4)))


def _scale(name="sigma"):
    return pm.HalfFlat(name)


def _ordinal(eta, noisy, _):
    ordered = pm.distributions.transforms.ordered
    cuts = pt.concatenate([[0.0], pm.HalfFlat("cuts", shape=2, transform=ordered, initval=[1, 2])])
    pm.OrderedLogistic("y", eta, cuts, compute_p=False, observed=np.digitize(noisy, [-1, 0, 1]))


def _mixture(rng):
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu", shape=2, initval=[-1, 4]), pm.HalfFlat("sigma", shape=2)
        y = rng.normal(4 * (rng.random(ROWS) < 0.4))
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), mu, sigma, observed=y)
    return model


def _multivariate(rng):
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("L", n=4, eta=1, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", pm.Flat("mu", shape=4), chol=chol, observed=rng.normal(size=(50, 4)))
    return model


def _saturation(rng):
    dose = np.repeat([0.02, 0.1, 0.3, 1, 3], 3)
    with pm.Model() as model:
        y = rng.normal(200 * dose / (0.1 + dose), 10)
        pm.Normal("y", _scale("top") * dose / (_scale("half") + dose), _scale(), observed=y)
    return model


SMALL = {
    "Linear": _regression(lambda eta, y, _: pm.Normal("y", eta, _scale(), observed=y)),
    "Logistic": _regression(lambda eta, y, _: pm.Bernoulli("y", logit_p=eta, observed=y > 0)),
    "Probit": _regression(
        lambda eta, y, _: pm.Bernoulli("y", pm.math.invprobit(eta), observed=y > 0)
    ),
    "Negative binomial": _regression(
        lambda eta, y, rng: pm.NegativeBinomial(
            "y", mu=pt.exp(eta), alpha=_scale(), observed=_counts(y, rng)
        )
    ),
    "Student-t": _regression(
        lambda eta, y, _: pm.StudentT("y", nu=_scale("nu"), mu=eta, sigma=_scale(), observed=y)
    ),
    "Tobit": _regression(
        lambda eta, y, _: pm.Censored(
            "y", pm.Normal.dist(eta, _scale()), 0, None, observed=np.maximum(y, 0)
        )
    ),
    "Ordinal": _regression(_ordinal),
    "Mixture": _mixture,
    "Multivariate normal": _multivariate,
    "Nonlinear mean": _saturation,
}
