"""Inference after rows were dropped, left missing or censored."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import pointfit as pf

rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": rng.uniform(1, 3, 80), "g": rng.integers(12, size=80)})
FRAME["y"] = np.where(np.arange(80) % 7, rng.poisson(FRAME["x"] ** 2), np.nan)
KEPT = FRAME.dropna()


@pytest.mark.parametrize("weights", [None, 1 + np.arange(80) % 3])
def test_averages_are_over_the_rows_that_have_a_response(weights):
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):
        rate = pm.math.exp(pm.Flat("a") + pm.Flat("b") * pm.Data("x", FRAME["x"]))
        pm.Poisson("y", rate, observed=FRAME["y"].to_numpy())
        fit = pf.fit(weights=weights)
    repeated = FRAME if weights is None else FRAME.loc[FRAME.index.repeat(weights)]
    theirs = smf.poisson("y ~ x", repeated.dropna()).fit(disp=False)
    slope = theirs.get_margeff()
    found = pf.marginal_effects(fit, "x").iloc[0]
    assert_allclose([found["estimate"], found["se"]], [*slope.margeff, *slope.margeff_se], 1e-5)
    at_two = pf.marginal_means(fit, {"x": [2.0]})["estimate"]
    assert_allclose(at_two, theirs.predict({"x": [2.0]}), 1e-6)


@pytest.mark.parametrize(
    ("frame", "cluster"), [(FRAME, FRAME["g"].to_numpy()), (FRAME, FRAME["g"]), (KEPT, FRAME["g"])]
)
def test_clusters_may_still_have_the_dropped_rows(frame, cluster):
    fit = pf.fit(bambi.Model("y ~ x", frame, family="poisson", dropna=True), flat=True)
    options = {"groups": KEPT["g"], "use_correction": False}
    theirs = smf.poisson("y ~ x", KEPT).fit(disp=False, cov_type="cluster", cov_kwds=options)
    found = pf.summary(fit, using=pf.covariance(fit, "sandwich", cluster))
    assert_allclose(found.loc[["Intercept", "x"], "se"], theirs.bse, 1e-5)
    pd.testing.assert_frame_equal(pf.influence(fit, cluster), pf.influence(fit, KEPT["g"]))
    with pytest.raises(pf.ModelError, match="a label for each of the 68 rows"):
        pf.covariance(fit, "sandwich", np.arange(79))


def test_a_new_row_of_a_censored_response_is_not_censored():
    y = np.random.default_rng(1).normal(size=400)
    frame = pd.DataFrame({"y": y.clip(-2, 0.5), "side": "none"})
    frame.loc[y > 0.5, "side"], frame.loc[y < -2, "side"] = "right", "left"
    fit = pf.fit(bambi.Model("censored(y, side) ~ 1", frame), flat=True)
    data = stats.CensoredData(
        y[(y > -2) & (y < 0.5)], left=[-2] * sum(y < -2), right=[0.5] * sum(y > 0.5)
    )
    theirs = stats.norm.fit(data)
    assert_allclose([fit.estimate["Intercept"], fit.estimate["sigma"]], theirs, atol=1e-3)
    found = pf.predict(fit, frame[:3], kind="observation")
    assert_allclose(found[["lower", "upper"]], [stats.norm.interval(0.95, *theirs)] * 3, atol=0.06)
