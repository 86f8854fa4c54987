"""Predictions keep what was fitted, replace what was given, and refuse a mixture of the two."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.ops import wrap_py
from scipy import integrate, special, stats

import pointfit as pf

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
RNG = np.random.default_rng(0)
x, z = RNG.normal(20, 4, 40), RNG.normal(size=40)
y = 2 + 0.3 * x + RNG.normal(size=40)
NEW = np.array([25.0, 31.0, 40.0])


def line(column, observed=y):
    with pm.Model():
        mu = pm.Deterministic("mu", pm.Flat("a") + pm.Flat("b") * column(pm.Data("x", x)))
        pm.Normal("y", mu, 1, observed=observed)
        return pf.fit()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(15))
def test_random_tables(seed):
    runpy.run_path(str(BENCHMARKS / "random_tables.py"))["check"](seed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["CustomDist", "OrderedProbit", "SkewNormal"])
def test_distribution(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    with pytensor.config.change_flags(cxx=""):
        runpy.run_path(str(BENCHMARKS / "predictions.py"))["check"](name, np.random.default_rng(1))


def test_a_logit_normal_is_predicted_from_the_fit():
    with pm.Model():
        mu = pm.Normal("a", 5, 1) + pm.Normal("b", 5, 1) * pm.Data("z", z)
        pm.LogitNormal("y", mu, pm.HalfNormal("s"), observed=special.expit(y / 8 - 2))
        fit = pf.fit(flat=True)
    normal = stats.norm(fit.estimate["a"].item(), fit.estimate["s"].item())
    mean = integrate.quad(lambda t: special.expit(t) * normal.pdf(t), *normal.interval(1 - 1e-12))[
        0
    ]
    found = pf.predict(fit, {"z": [0.0]}).iloc[0]
    assert_allclose(found["estimate"], mean, atol=4 * found["mc_error"])
    assert_allclose(found["se"], mean * (1 - mean) * fit.se["a"].item(), 0.05)
    drawn = pf.predict(fit, {"z": [0.0]}, kind="observation").iloc[0]
    assert_allclose(drawn[["lower", "upper"]], special.expit(normal.interval(0.95)), 0.02)


def test_a_statistic_inside_a_custom_distribution_is_kept():
    def dist(a, b, x, size):
        return pm.Normal.dist(a + b * (x - x.mean()), 1, size=size)

    with pm.Model():
        pm.CustomDist("y", pm.Flat("a"), pm.Flat("b"), pm.Data("x", x), dist=dist, observed=y)
        fit = pf.fit()
    assert_allclose(
        pf.predict(fit, {"x": NEW})["estimate"], np.polyval(np.polyfit(x, y, 1), NEW), 1e-3
    )


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("kind", ["missing", "Potential", "summed Potential", "wide"])
def test_the_fitted_mean_is_kept_however_the_response_is_declared(kind):
    with pm.Model():
        own = pm.Data("x", x)
        mu = pm.Deterministic("mu", pm.Flat("a") + pm.Flat("b") * (own - own.mean()))
        if "Potential" in kind:
            rows = pm.logp(pm.Normal.dist(mu, 1), y)
            pm.Potential("ll", rows.sum() if "summed" in kind else rows)
        else:
            pm.Normal("y", mu, 1, observed=np.r_[np.nan, y[1:]] if kind == "missing" else [y, y])
        fit = pf.fit()
    used = slice(kind == "missing", None)
    expected = np.polyval(np.polyfit(x[used], y[used], 1), NEW)
    assert_allclose(pf.predict(fit, {"x": NEW}, "mu")["estimate"], expected)


def test_orthogonal_columns_are_those_of_the_fit():
    X, new = np.vander(z, 3), np.vander([0.5, 2.0], 3)
    with pm.Model():
        Q, _ = pt.linalg.qr(pm.Data("X", X), mode="economic")
        pm.Normal("y", Q @ pm.Flat("b", shape=3), 1, observed=y)
        fit = pf.fit()
    assert_allclose(pf.predict(fit, {"X": new})["estimate"], new @ np.polyfit(z, y, 2))


def test_a_scale_that_is_a_statistic_is_kept():
    with pm.Model():
        own = pm.Data("x", x)
        pm.LogNormal("y", pm.Flat("b") * own, own.std() / 10, observed=y)
        fit = pf.fit()
    expected = np.exp(fit.estimate["b"].item() * NEW + x.var() / 200)
    assert_allclose(pf.predict(fit, {"x": NEW})["estimate"], expected)


def test_a_black_box_that_goes_row_by_row_is_predicted():
    root = wrap_py([pt.dvector], [pt.dvector])(np.sqrt)
    fit = line(lambda own: root(own / own.max()))
    expected = np.polyval(np.polyfit(np.sqrt(x), y, 1), np.sqrt(NEW))
    assert_allclose(pf.predict(fit, {"x": NEW})["estimate"], expected)


@pytest.mark.parametrize(
    ("column", "reference"),
    [
        (pt.cumsum, np.cumsum),
        (lambda v: v + pt.concatenate([[0], v[:-1]]), lambda v: v + np.r_[0, v[:-1]]),
        (lambda v: v + pt.arange(v.shape[0]), lambda v: v + np.arange(len(v))),
    ],
)
def test_a_series_is_predicted_only_as_a_continuation(column, reference):
    fit, longer = line(column), np.r_[x, NEW]
    expected = np.polyval(np.polyfit(reference(x), y, 1), reference(longer))
    assert_allclose(pf.predict(fit, {"x": longer})["estimate"], expected)
    for new in (NEW, x[::-1]):
        with pytest.raises(pf.ModelError, match="reads other rows"):
            pf.predict(fit, {"x": new})


def test_ranks_among_new_rows_are_refused():
    fit = line(lambda own: pt.argsort(pt.argsort(own)))
    for new in (NEW, np.r_[x, 0.0]):
        with pytest.raises(pf.ModelError, match="reads other rows"):
            pf.predict(fit, {"x": new})


def test_a_column_that_no_container_takes_is_not_dropped():
    with pm.Model():
        pm.Normal("y", pm.Flat("c") * pm.Data("z", z) + pm.Flat("b") * x, 1, observed=y)
        fit = pf.fit()
    for frame in ({"x": x[::-1], "z": z[::-1]}, {"x": x + 1, "z": z}, {"x": NEW, "y": NEW}):
        with pytest.raises(pf.ModelError, match=r"pm\.Data|new rows for z"):
            pf.predict(fit, pd.DataFrame(frame))


def test_data_that_the_prediction_does_not_read_are_refused():
    with pm.Model():
        pm.Data("unused", 1.0)
        pm.Normal("y", pm.Flat("b") * x, 1, observed=y)
        with pytest.raises(pf.ModelError, match="does not read unused"):
            pf.predict(pf.fit(), {"unused": 2.0})


def test_an_effect_for_each_fitted_row_is_not_lent_to_new_rows():
    with pm.Model(coords={"row": range(40)}):
        eta = pm.Flat("b") * pm.Data("z", z, dims="row") + pm.Normal("u", dims="row")
        pm.Normal("y", eta, 1, observed=y, dims="row")
        fit = pf.fit(integrate=["u"])
    with pytest.raises(pf.ModelError, match="`u` has a value for each fitted row"):
        pf.predict(fit, {"z": z[::-1]})
    found = pf.predict(fit, {"z": z[:3]}, new_groups=["u"])
    assert_allclose(found["estimate"], z[:3] * (z @ y) / (z @ z))


def test_a_panel_keeps_its_units_and_takes_new_times():
    X, Y = x.reshape(4, 10), y.reshape(4, 10)
    with pm.Model():
        own = pm.Data("X", X)
        within = own - own.mean(1, keepdims=True)
        pm.Normal("y", pm.Flat("u", shape=4)[:, None] + pm.Flat("b") * within, 1, observed=Y)
        fit = pf.fit()
    found = pf.predict(fit, {"X": X[:, :4]})["estimate"].to_numpy()
    centred = X - X.mean(1, keepdims=True)
    expected = Y.mean(1, keepdims=True) + centred * np.sum(centred * Y) / np.sum(centred**2)
    assert_allclose(found, expected[:, :4].ravel())


def test_a_mean_that_does_not_exist_is_not_simulated():
    with pm.Model():
        pm.HalfCauchy("y", pm.HalfFlat("s"), observed=np.abs(z))
        fit = pf.fit()
    with pytest.raises(pf.ModelError, match="heavy a tail"):
        pf.predict(fit, {"y": [0.0]})
    median = pf.predict(fit, {"y": [0.0]}, kind="observation")["estimate"]
    assert_allclose(median, fit.estimate["s"], 0.03)
