"""Covariates that were computed from earlier responses, outside the model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import signal, special, stats

import pointfit as pf
from pointfit.model.inputs.lags import follows_earlier

NOISE = np.random.default_rng(0).normal(size=(3, 150))
SERIES = pd.Series(signal.lfilter([1], [1, -0.6], NOISE[0]))
COUNTS = pd.Series(np.random.default_rng(1).poisson(3, 150))
SUMMARIES = {
    "moving average": lambda y: y.rolling(7, min_periods=1).mean(),
    "exponential average": lambda y: y.ewm(alpha=0.2).mean(),
    "mean so far": lambda y: y.expanding().mean(),
    "log of a weekly total": lambda y: np.log(20 + y.rolling(7, min_periods=1).sum()),
    "running maximum": lambda y: (y + 0.0).rolling(3, min_periods=1).max(),
    "square": np.square,
    "threshold": lambda y: 1.0 * (y > y.median()),
    "seasonal": lambda y: 2 * y.shift(11, fill_value=0) + 1,
    "within a panel": lambda y: y.groupby(y.index // 10).cumsum(),
}


def regression(design, y):
    with pm.Model():
        mean = pm.Flat("a") + design @ pm.Flat("b", shape=design.shape[1])
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
        return pf.fit()


@pytest.mark.parametrize("y", [SERIES, COUNTS], ids=["continuous", "counts"])
@pytest.mark.parametrize("name", SUMMARIES)
def test_summaries_of_earlier_responses_are_recognised(name, y):
    assert follows_earlier(SUMMARIES[name](y).to_numpy()[:-1], y.to_numpy()[1:])


def test_lags_are_recognised_in_panels_of_other_layouts():
    by_time = np.random.default_rng(2).normal(size=1500)  # three waves of 500
    assert follows_earlier(np.r_[np.zeros(500), by_time[:-500]], by_time)
    panel = COUNTS.to_numpy().reshape(15, 10)
    assert follows_earlier(np.log1p(panel[:, :-1]), panel[:, 1:])


def test_a_moving_average_is_not_held_fixed():
    average = SUMMARIES["moving average"](SERIES).to_numpy()
    fit = regression(np.c_[NOISE[1, 1:], average[:-1]], SERIES.to_numpy()[1:])
    for simulation in (pf.simulate, lambda fit: pf.bootstrap(fit, 5, kind="parametric")):
        with pytest.raises(pf.ModelError, match="its own lags, or a function of them"):
            simulation(fit)


def test_lags_of_a_covariate_that_all_but_sets_the_response_are_held_fixed():
    design = np.c_[NOISE[1, 1:], NOISE[1, :-1]]
    y = design @ [5, 0.5] + NOISE[2, 1:] / 10
    assert follows_earlier(design, y)  # so it is the simulated responses that clear it
    drawn = pf.simulate(regression(design, y), 50)["y"]
    assert_allclose(
        drawn.mean("draw"), sm.OLS(y, sm.add_constant(design)).fit().predict(), atol=0.06
    )


def test_unrelated_columns_and_designs_are_not_taken_for_lags():
    rng = np.random.default_rng(3)
    for n in (15, 30, 200):
        time = np.arange(n)
        others = [rng.standard_cauchy(n), rng.normal(size=n).cumsum(), rng.random(n) < 0.3]
        design = np.column_stack([time, time**3, time % 4, time // 5, *others])
        for y in (rng.lognormal(0, 2, n), rng.normal(size=n).cumsum(), rng.integers(2, size=n)):
            assert not follows_earlier(design, y)
    firms = sm.datasets.grunfeld.load().data
    assert not follows_earlier(firms[["year", "value"]].to_numpy(), firms["capital"].to_numpy())
    x, y = NOISE[1], NOISE[1] + NOISE[2] / 3
    assert not follows_earlier(x[np.argsort(y)], np.sort(y))
    assert not follows_earlier(*special.ndtri(stats.rankdata([x, y], axis=1) / 151))
    months = np.sort(rng.integers(800, 1200, 400))
    assert not follows_earlier((months - rng.integers(1, 99, 400)) / 12, months / 12)
    assert not follows_earlier(np.minimum(y, 1), y)  # a row may read its own value
