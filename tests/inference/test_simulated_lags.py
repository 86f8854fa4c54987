"""A simulated data set has lags of its own."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import pointfit as pf
from pointfit.model.simulation import series


def autoregression(a, b, count, rng):
    series = np.zeros((16, count))
    for t in range(1, len(series)):
        series[t] = a + b * series[t - 1] + rng.normal(size=count)
    return series


SERIES = autoregression(0, 0.8, 1, np.random.default_rng(0))[:, 0]


def regression(columns):
    with pm.Model():
        x, y = columns(pm.Data("series", SERIES))
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=y)
        return pf.fit()


def test_the_bootstrap_finds_the_bias_of_an_autoregression():
    fit = regression(lambda y: (y[:-1], y[1:]))
    a, b = (fit.estimate[name].item() for name in "ab")
    series = autoregression(a, b, 50_000, np.random.default_rng(1))
    lags = series[:-1] - series[:-1].mean(0)
    slopes = (lags * series[1:]).sum(0) / np.square(lags).sum(0)
    found = pf.bootstrap(fit, 200, "parametric", random_seed=0).bias["b"]
    error = 3 * slopes.std() / np.sqrt(200)
    assert abs(slopes.mean() - b) > 2 * error
    assert_allclose(found, slopes.mean() - b, atol=error)


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        (lambda y: (SERIES[:-1], SERIES[1:]), "its own lags"),
        (lambda y: (y[:-1], pt.tanh(y[1:])), "cannot be written back"),
        (lambda y: (y[:-2] + y[2:], y[1:-1]), "later rows"),
    ],
)
def test_lags_that_cannot_follow_are_refused_but_may_be_conditioned_on(columns, reason):
    fit = regression(columns)
    with pytest.raises(pf.ModelError, match=reason):
        pf.bootstrap(fit, 5, "parametric")
    assert_allclose(pf.covariance(fit, "expected").se["b"], fit.se["b"])


def test_another_part_of_the_same_container_is_a_covariate():
    fits = regression(lambda y: (y[:8], y[8:])), regression(lambda y: (SERIES[:8], SERIES[8:]))
    first, second = (pf.bootstrap(fit, 5, "parametric", random_seed=0).draws["b"] for fit in fits)
    assert_allclose(first, second)


def test_a_long_series_takes_fewer_sweeps_than_steps_and_has_the_right_innovations(monkeypatch):
    long = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=4000))
    with pm.Model():
        y = pm.Data("series", long)
        pm.Normal("y", pm.Flat("rho") * y[:-1], pm.HalfFlat("sigma"), observed=y[1:])
        fit = pf.fit()
    calls, drawn = [], series.drawn
    monkeypatch.setattr(series, "drawn", lambda *given: calls.append(1) or drawn(*given))
    new = pf.simulate(fit, 3)["y"].to_numpy()
    shocks = (new[:, 1:] - float(fit.estimate["rho"]) * new[:, :-1]) / float(fit.estimate["sigma"])
    assert len(calls) < 1000 and stats.kstest(shocks.ravel(), "norm").pvalue > 0.01
    others = [shocks[1], new[0, :-1], long[1:-1]]
    assert np.abs(np.corrcoef(shocks[0], others)[0, 1:]).max() < 0.05


def test_a_long_series_that_reads_ahead_is_refused():
    with pm.Model():
        y = pm.Data("series", np.random.default_rng(0).normal(size=300))
        pm.Normal("y", pm.Flat("rho") * (y[:-2] + y[2:]), 1, observed=y[1:-1])
        fit = pf.fit()
    with pytest.raises(pf.ModelError, match="read later rows"):
        pf.simulate(fit)
