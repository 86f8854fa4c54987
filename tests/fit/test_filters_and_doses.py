"""Filters that read a copy of their response, and equations with short inputs."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import pointfit as pf
from pointfit.model.inputs.copies import is_computed_from

SERIES = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=60))
COUNTS = np.random.default_rng(1).poisson(2, 60)
PANEL = SERIES.reshape(4, 15).round(2)


def smoothed(inputs, observed, captured=False):
    def step(own, level, memory):
        return memory * level + (pt.constant(inputs)[own] if captured else own)

    with pm.Model() as model:
        sequence = pt.arange(59) if captured else pt.as_tensor(inputs)
        level = pytensor.scan(
            step, [sequence], [np.float64(0)], [pm.Uniform("memory", -1, 1)], return_updates=False
        )
        pm.Normal("y", pm.Flat("b") * level, 1, observed=observed)
    return model


@pytest.mark.parametrize("captured", [False, True])
def test_a_filter_of_a_plain_array_is_not_simulated_with_it_held_fixed(captured):
    model = smoothed(SERIES[:-1], SERIES[1:], captured)
    fit = pf.fit(model, flat=True)
    with pytest.raises(pf.ModelError, match="Put the series in one"):
        pf.bootstrap(fit, 5, kind="parametric")
    with pytest.raises(pf.ModelError, match="computed from its old values"):
        pf.fit(model, flat=True, data={"y": -SERIES[1:]})


def test_residuals_that_are_observed_as_zeros_are_not_simulated():
    with pm.Model():
        shocks = pytensor.scan(
            lambda y, shock, theta: y - theta * shock,
            [pm.Data("series", SERIES)],
            [np.float64(0)],
            [pm.Uniform("theta", -1, 1)],
            return_updates=False,
        )
        pm.Normal("zeros", shocks, 1, observed=np.zeros(60))
        fit = pf.fit(flat=True)
    with pytest.raises(pf.ModelError, match="it is a constant"):
        pf.simulate(fit)


def test_a_filter_of_a_covariate_is_simulated():
    x = np.random.default_rng(2).normal(size=60)
    fit = pf.fit(smoothed(x, SERIES + signal.lfilter([2], [1, -0.5], x)), flat=True)
    mean = signal.lfilter([float(fit.estimate["b"])], [1, -float(fit.estimate["memory"])], x)
    assert_allclose(pf.simulate(fit, 100, random_seed=0)["y"].mean("draw"), mean, atol=0.4)


@pytest.mark.parametrize(
    ("array", "response"),
    [
        (SERIES.astype("float32"), SERIES),
        ((SERIES[:-1] - 0.3) ** 2, SERIES),
        (np.r_[0, np.minimum(SERIES[:-1], 0) ** 2], SERIES),
        (np.exp(SERIES), SERIES[12:]),
        (np.cumsum(SERIES), SERIES),
        (np.diff(SERIES), SERIES),
        (SERIES[::-1], SERIES),
        (np.log1p(COUNTS[:-1]), COUNTS),
        (np.eye(2)[COUNTS % 2], COUNTS % 2),
        (np.cumsum(COUNTS[:10]), np.cumsum(COUNTS[:10])),
        (PANEL.T[:-1], PANEL),
        (PANEL.T, PANEL.ravel()),
    ],
)
def test_functions_of_a_response_are_recognised(array, response):
    assert is_computed_from(array, response)


def test_covariates_are_not_taken_for_the_response():
    rng, time = np.random.default_rng(3), np.arange(60)
    treated = time % 2
    assert not is_computed_from(treated, 20 * treated + SERIES)
    assert not is_computed_from(time, np.cumsum(COUNTS + 1))
    for _ in range(20):
        assert not is_computed_from(rng.poisson(2, (60, 3)), COUNTS)
        assert not is_computed_from(SERIES + rng.normal(0, 0.3, 60), SERIES)


DOSES, SHORT = np.array([24.0, 48.0]), 0.002


@pytest.mark.parametrize(
    "rate",
    [
        lambda t: sum(pt.switch((t > at) & (t < at + SHORT), 1 / SHORT, 0) for at in DOSES),
        lambda t: ((t >= DOSES) * (t < DOSES + SHORT)).sum() / SHORT,
        lambda t: (t % 24 < SHORT) * (t > 1) / SHORT,
        lambda t: sum(
            pt.exp(-(((t - at - SHORT / 2) / 0.01) ** 2)) / (0.01 * np.sqrt(np.pi)) for at in DOSES
        ),
    ],
)
def test_a_solver_does_not_step_over_a_short_dose(rate):
    times = np.array([6, 12, 23, 30, 36, 47, 70.0])
    since = times[:, None] - np.r_[0, DOSES + SHORT / 2]
    amount = ((since > 0) * np.exp(-0.05 * since)).sum(1)
    with pm.Model():
        system = pm.ode.DifferentialEquation(
            lambda y, t, p: [rate(t) - p[0] * y[0]], times, n_states=1, n_theta=1
        )
        solution = system([1.0], [pm.HalfFlat("k", initval=0.08)])
        pm.Normal("y", solution[:, 0], 0.1, observed=amount)
        fit = pf.fit(starts=1)
    slopes = ((since > 0) * since * np.exp(-0.05 * since)).sum(1)
    assert_allclose([fit.estimate["k"], fit.se["k"]], [0.05, 0.1 / np.linalg.norm(slopes)], 1e-5)
    assert_allclose(pf.residuals(fit, "response")["y"], 0, atol=1e-5)


def test_nor_does_it_on_the_general_route():
    def slopes(y, t, p):
        return [(t > p[1]) * (t < p[1] + 0.01) * 100 - pt.switch(y[0] > 0, p[0] * y[0], 0)]

    times = np.array([10, 30, 70.0])
    with pm.Model() as model:
        system = pm.ode.DifferentialEquation(slopes, times, n_states=1, n_theta=2)
        pm.Potential("last", system([1.0], pm.Flat("p", shape=2))[-1, 0])
    found = pf.likelihood(model).loglik({"p": [0.02, 41.3]})
    assert found == pytest.approx(np.exp(-0.02 * np.array([70, 70 - 41.305])).sum(), 1e-6)
