"""A walk that is integrated in its running totals predicts as its smoother does."""

import numpy as np
import pymc as pm
from numpy.testing import assert_allclose

import pointfit as pf


def test_predictions_of_a_summed_walk():
    rng = np.random.default_rng(0)
    y = rng.normal(size=40).cumsum() + rng.normal(size=40)
    with pm.Model():
        time = pm.Data("time", np.arange(40))
        level = (pm.HalfFlat("step") * pm.Normal("z", shape=50)).cumsum()
        pm.Normal("y", level[time], 1, observed=y, shape=time.shape)
        fit = pf.fit(integrate=["z"])
    prior = fit.estimate["step"].item() ** 2 * np.minimum.outer(*[np.arange(1, 51)] * 2)
    smoothed = prior[:, :40] @ np.linalg.solve(prior[:40, :40] + np.eye(40), y)
    assert_allclose(pf.predict(fit)["estimate"], smoothed[:40], atol=1e-6)
    assert_allclose(pf.predict(fit, {"time": [3, 49]})["estimate"], smoothed[[3, 49]], atol=1e-6)
    assert_allclose(pf.residuals(fit, "response")["y"], y - smoothed[:40], atol=1e-6)
