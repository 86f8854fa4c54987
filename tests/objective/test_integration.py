"""Random effects, missing values and discrete unknowns, integrated out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from differencing import agrees
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pointfit as pf
from pointfit.objective.effects import GeneralEffects, RowEffects
from pointfit.objective.request import Request
from pointfit.optimize.setup import build_problem

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
forms = pytest.mark.parametrize("centred", [True, False])


def effects(mu, tau, size, centred):
    return pm.Normal("u", mu, tau, shape=size) if centred else mu + tau * pm.Normal("u", shape=size)


@forms
@pytest.mark.parametrize("unit", [1, 1e5, 1e-5])
def test_balanced_groups_by_ml_and_reml(centred, unit):
    with pm.Model():
        means = effects(pm.Normal("mu"), pm.HalfNormal("tau"), 3, centred)
        pm.Deterministic("means", means)
        pm.Normal(
            "y", means[np.arange(9) // 3], pm.HalfFlat("sigma"), observed=np.arange(1, 10) * unit
        )
        fit, reml = pf.fit(flat=True, integrate=["u"]), None
    with pm.Model():
        means = effects(pm.Flat("mu"), pm.HalfFlat("tau"), 3, centred)
        pm.Normal(
            "y", means[np.arange(9) // 3], pm.HalfFlat("sigma"), observed=np.arange(1, 10) * unit
        )
        reml = pf.fit(integrate=["u", "mu"])
    found = [
        fit.estimate["mu"],
        fit.se["mu"],
        fit.estimate["sigma"],
        fit.estimate["tau"],
        reml.estimate["tau"],
    ]
    assert_allclose(np.divide(found, unit), [5, 2**0.5, 1, (17 / 3) ** 0.5, (26 / 3) ** 0.5], 1e-5)
    assert (fit.objective, fit.df, fit.nobs) == ("MLE", 3, 9)
    assert_allclose(fit.estimate["means"] / unit, 5 + 17 / 18 * np.array([-3, 0, 3]), 1e-6)
    # The middle group's error has the conditional variance and its share of the mean's.
    assert fit.se["means"][1] / unit == pytest.approx(np.sqrt(17 / 54 + 2 / 18**2), 1e-4)


@forms
def test_eight_schools(centred):
    y, sd = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model():
        pm.Normal("y", effects(pm.Flat("mu"), pm.HalfFlat("tau"), 8, centred), sd, observed=y)
        with pytest.raises(pf.FitError, match="integrate="):
            pf.fit()
        fit, pooled = pf.fit(integrate=["u"]), pf.fit(integrate=["u"], fixed={"tau": 0})
    assert (fit.status, fit.estimate["tau"], pooled.status) == ("boundary", 0, "regular")
    for own in (fit, pooled):
        assert_allclose([own.estimate["mu"], own.se["mu"]], [7.6856, 4.0719], atol=1e-4)
        assert own.loglik == pytest.approx(stats.norm.logpdf(y, 7.68562, sd).sum())


def test_one_count_by_laplace_and_by_quadrature():
    with pm.Model():
        pm.Poisson("y", pt.exp(0.6 + pm.Normal("u", 0, 2)), observed=183)
        found = [pf.fit(integrate=["u"], quadrature=points).loglik for points in (1, 15)]
    assert_allclose(found, [-9.47185, -9.47139], atol=6e-6)


@forms
def test_quadrature_against_direct_integration(centred, rng):
    y = rng.binomial(4, special.expit(rng.normal(0.5, 2, 60)))
    with pm.Model():
        pm.Binomial(
            "y", 4, logit_p=effects(pm.Flat("mu"), pm.HalfFlat("tau"), 60, centred), observed=y
        )
        fit, rough = (pf.fit(integrate=["u"], quadrature=points) for points in (40, 1))
    z = np.linspace(-9, 9, 601)

    def loglik(mu, tau):
        chances = stats.binom.pmf(y[:, None], 4, special.expit(mu + tau * z))
        return np.log(integrate.trapezoid(chances * stats.norm.pdf(z), z))

    agrees(fit, loglik)
    assert [finding.kind for finding in rough.findings] == ["approximation"]


def gaussian(y, Z, covariance):
    """The exact marginal density, by dense algebra, as a function of (mu, scales..., sigma)."""

    def loglik(mu, *scales):
        cov = Z @ covariance(*scales[:-1]) @ Z.T + scales[-1] ** 2 * np.eye(len(y))
        return stats.multivariate_normal.logpdf(y - mu, cov=cov)

    return loglik


@pytest.mark.parametrize(
    ("first", "second", "nested"), [(8, 5, False), (170, 20, False), (320, 160, True)]
)
def test_two_factors(first, second, nested, rng):
    a = np.arange(max(2 * first, 100)) % first
    b = a // 2 if nested else rng.integers(second, size=len(a))
    y = 2 * rng.normal(size=first)[a] + 2 * rng.normal(size=second)[b] + rng.normal(size=len(a))
    with pm.Model():
        mu = pm.Flat("mu")
        u, v = (
            pm.Normal("u", 0, pm.HalfFlat("s"), shape=first),
            pm.HalfFlat("t") * pm.Normal("v", shape=second),
        )
        pm.Normal("y", mu + u[a] + v[b], pm.HalfFlat("sigma"), observed=y)
        fit = pf.fit(integrate=["u", "v"])
    Z = np.hstack([np.eye(first)[a], np.eye(second)[b]])
    agrees(fit, gaussian(y, Z, lambda s, t: np.diag(np.repeat([s**2, t**2], [first, second]))))


STRUCTURES = {
    "walk": (
        lambda s, n: pm.GaussianRandomWalk("u", 0, s, init_dist=pm.Normal.dist(0, 1), shape=n),
        lambda s, n: 1 + s**2 * np.minimum.outer(np.arange(n), np.arange(n)),
    ),
    "cumulative": (
        lambda s, n: s * pt.cumsum(pm.Normal("u", shape=n)),
        lambda s, n: s**2 * (1 + np.minimum.outer(np.arange(n), np.arange(n))),
    ),
    "autoregression": (
        lambda s, n: pm.AR("u", [0.6], s, init_dist=pm.Normal.dist(0, s / 0.8), shape=n),
        lambda s, n: s**2 / 0.64 * 0.6 ** np.abs(np.subtract.outer(np.arange(n), np.arange(n))),
    ),
    "zero sum": (
        lambda s, n: pm.ZeroSumNormal("u", s, shape=n),
        lambda s, n: s**2 * (np.eye(n) - 1 / n),
    ),
    "process": (
        lambda s, n: pm.MvNormal(
            "u", np.zeros(n), s**2 * 0.5 ** np.abs(np.subtract.outer(np.arange(n), np.arange(n)))
        ),
        lambda s, n: s**2 * 0.5 ** np.abs(np.subtract.outer(np.arange(n), np.arange(n))),
    ),
}


@pytest.mark.parametrize(
    ("name", "size"), [(name, 12) for name in STRUCTURES] + [("walk", 400), ("zero sum", 50)]
)
def test_structured_effects(name, size, rng):
    declare, covariance = STRUCTURES[name]
    place = np.arange(2 * size) % size
    y = rng.multivariate_normal(np.zeros(size), covariance(2.0, size))[place] + rng.normal(
        size=2 * size
    )
    with pm.Model():
        mean = pm.Flat("mu") + declare(pm.HalfFlat("s"), size)[place]
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
        fit = pf.fit(integrate=["u"])
    agrees(fit, gaussian(y, np.eye(size)[place], lambda s: covariance(s, size)))


def slopes_model(x, group, y, centred, family):
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("L", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        shape = (group.max() + 1, 2)
        u = (
            pm.MvNormal("u", np.zeros(2), chol=chol, shape=shape)
            if centred
            else (chol @ pm.Normal("u", shape=shape[::-1])).T
        )
        family("y", pm.Flat("a") + u[group, 0] + (pm.Flat("b") + u[group, 1]) * x, observed=y)
    return model


def overdispersed(name, eta, observed):
    return pm.NegativeBinomial(name, mu=pt.exp(eta), alpha=pm.HalfFlat("alpha"), observed=observed)


def test_exact_gradient_and_both_forms_of_correlated_slopes(rng):
    group, x = np.repeat(np.arange(25), 10), rng.normal(size=250)
    u = rng.multivariate_normal([0, 0], [[0.5, 0.2], [0.2, 0.3]], 25)[group]
    y = rng.poisson(np.exp(1.5 + u[:, 0] + u[:, 1] * x) * rng.gamma(5, 0.2, 250))
    models = [slopes_model(x, group, y, centred, overdispersed) for centred in (True, False)]
    for model in models:
        problem = build_problem(model, Request(integrate=("u",)), {})
        marginal, point = problem.objective, problem.parameters.start + 0.1
        free = np.setdiff1d(np.arange(len(point)), marginal.coordinates)
        peak = marginal.peak(point)
        oracle = GeneralEffects(marginal.joint, marginal.coordinates, marginal.strides)
        assert isinstance(marginal.effects, RowEffects)
        gradients = [own.gradient(peak.x, peak.factor, free) for own in (marginal.effects, oracle)]
        assert_allclose(*gradients, rtol=1e-5)
    first, second = (pf.fit(model, flat=True, integrate=["u"], quadrature=1) for model in models)
    assert first.loglik == pytest.approx(second.loglik, abs=1e-7)
    assert_allclose(first.se["L_stds"], second.se["L_stds"], rtol=1e-4)


@forms
def test_correlation_of_one(centred, rng):
    group, x = np.repeat(np.arange(20), 6), np.tile(np.linspace(-1, 1, 6), 20)
    noise = rng.normal(size=(20, 6)) @ (np.eye(6) - np.outer(x[:6], x[:6]) / (x[:6] @ x[:6]))
    y = 2 * rng.normal(size=20)[group] * (1 + x) + noise.ravel()
    fit = pf.fit(slopes_model(x, group, y, centred, pm.Normal), flat=True, integrate=["u"])
    assert (fit.status, fit.estimate["L_corr"][0, 1]) == ("boundary", pytest.approx(1, abs=1e-12))
    assert np.isnan(fit.se["L_corr"][0, 1]) and np.isfinite(fit.se["L_stds"]).all()


def test_positive_effects_are_integrated_with_their_jacobian(rng):
    y = rng.poisson(rng.gamma(3, 10, 40))
    with pm.Model():
        shape, rate = pm.HalfFlat("shape"), pm.HalfFlat("rate")
        pm.Poisson("y", pm.Gamma("u", shape, rate, shape=40), observed=y)
        fit = pf.fit(integrate=["u"], quadrature=25)
    agrees(fit, lambda shape, rate: stats.nbinom.logpmf(y, shape, rate / (1 + rate)))


def test_missing_covariate(rng):
    x = rng.normal(3, 2, 60)
    y, seen = 1 + x + rng.normal(size=60), np.arange(60) % 3 > 0
    with pm.Model():
        known = pm.Normal("x", pm.Flat("m"), pm.HalfFlat("s"), observed=np.where(seen, x, np.nan))
        pm.Normal("y", pm.Flat("b") * known, pm.HalfFlat("sigma"), observed=y)
        with pytest.raises(pf.ModelError, match="x_unobserved"):
            pf.fit()
        fit = pf.fit(integrate=["x_unobserved"])

    def loglik(m, s, b, sigma):
        both = stats.norm.logpdf(x, m, s) + stats.norm.logpdf(y, b * x, sigma)
        return np.where(seen, both, stats.norm.logpdf(y, b * m, np.hypot(b * s, sigma)))

    agrees(fit, loglik)


def test_partly_missing_vectors(rng):
    y = rng.multivariate_normal([1, 2], [[2, 1], [1, 2]], 30)
    gaps = y.copy()
    gaps[:10, 1] = np.nan
    with pm.Model():
        mean = pt.stack([pm.Flat("a"), pm.Flat("b")])
        pm.MvNormal("y", mean, np.eye(2) + pm.HalfFlat("c"), observed=gaps)
        fit = pf.fit(integrate=["y_unobserved"])

    def loglik(a, b, c):
        whole = stats.multivariate_normal.logpdf(y[10:], [a, b], np.eye(2) + c)
        return whole.sum() + stats.norm.logpdf(y[:10, 0], a, np.sqrt(1 + c)).sum()

    agrees(fit, loglik)


def test_change_point_is_summed_out(rng):
    y = rng.poisson(np.where(np.arange(30) < 12, 6, 2))
    with pm.Model():
        before = np.arange(30) < pm.DiscreteUniform("k", 1, 29)
        pm.Poisson("y", pt.switch(before, pm.HalfFlat("early"), pm.HalfFlat("late")), observed=y)
        fit = pf.fit(integrate=["k"])
    splits = np.arange(30) < np.arange(1, 30)[:, None]
    agrees(
        fit,
        lambda a, b: special.logsumexp(
            stats.poisson.logpmf(y, np.where(splits, a, b)).sum(1), b=1 / 29
        ),
    )


def test_mixture_labels_are_summed_out(rng):
    group = rng.permutation(np.repeat(np.arange(40), 3))
    y = rng.normal(3.0 * (group % 3 == 0))
    with pm.Model():
        label = pm.Bernoulli("label", pm.Uniform("p", 0, 1), shape=40)
        pm.Normal("y", pm.Flat("a") + pm.HalfFlat("gap") * label[group], 1, observed=y)
        fit = pf.fit(integrate=["label"])

    def loglik(p, a, gap):
        low, high = (np.bincount(group, stats.norm.logpdf(y, mean)) for mean in (a, a + gap))
        return np.logaddexp(np.log1p(-p) + low, np.log(p) + high)

    agrees(fit, loglik)


def test_what_cannot_be_integrated_is_refused(rng):
    with pm.Model():
        pm.Laplace("y", pm.Poisson("n", 10) * pm.Flat("slope"), 1, observed=[3, 4])
        with pytest.raises(pf.ModelError, match="possible values"):
            pf.fit(integrate=["n"])
    with pm.Model():
        pm.Normal("y", pm.Laplace("u", 0, pm.HalfFlat("b"), shape=5), observed=rng.normal(size=5))
        with pytest.raises(pf.ModelError, match="kinks"):
            pf.fit(integrate=["u"])
    with pm.Model():
        pm.Normal("y", pm.Flat("u", shape=3)[[0, 1]], pm.HalfFlat("s"), observed=[1, 2])
        assert pf.fit(integrate=["u"]).status == "unidentified"  # REML leaves the column out
    with pm.Model():
        walk = pm.GaussianRandomWalk("u", 0, pm.HalfFlat("s"), init_dist=pm.Normal.dist(), shape=20)
        pm.Poisson("y", pt.exp(walk), observed=rng.poisson(3, 20))
        with pytest.raises(pf.ModelError, match="small independent groups"):
            pf.fit(integrate=["u"], quadrature=5)
