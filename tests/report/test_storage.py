"""pf.save and pf.load."""

import dataclasses
import datetime
import shutil
from pathlib import Path

import arviz as az
import bambi
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.sparse as ps
import pytest
import xarray as xr
from report_cases import CASES, aliased, case, regression, regression_data
from scipy import sparse

import pointfit as pf

VERSION_1 = Path(__file__).with_name("version_1.nc")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "map.nc"
    pf.save(case("map")[1], path, draws=50)
    return path


def assert_same(loaded, fit):
    assert str(loaded) == str(fit)
    assert loaded._repr_html_() == fit._repr_html_()
    pd.testing.assert_frame_equal(pf.summary(loaded), pf.summary(fit), check_exact=True)
    for name in ("estimate", "se"):
        xr.testing.assert_equal(getattr(loaded, name), getattr(fit, name))
    assert (loaded.findings, loaded.description) == (fit.findings, fit.description)
    for ours, theirs in zip(loaded.modes, fit.modes, strict=True):
        xr.testing.assert_equal(ours.estimate, theirs.estimate)
        np.testing.assert_equal((ours.loglik, ours.logp), (theirs.loglik, theirs.logp))
    for name in ("loglik", "logp", "nobs", "df", "aic", "bic"):
        np.testing.assert_equal(getattr(loaded, name), getattr(fit, name))


@pytest.mark.parametrize("name", CASES)
def test_everything_survives_with_and_without_the_model(name, path):
    _, fit = case(name)
    pf.save(fit, path, draws=20)
    alone, joined = pf.load(path), pf.load(path, CASES[name][0]())
    assert_same(alone, fit)
    assert_same(joined, fit)
    draws = pf.to_arviz(fit, draws=20).posterior.to_dataset()
    xr.testing.assert_equal(pf.to_arviz(alone, draws=20).posterior.to_dataset(), draws)
    np.testing.assert_allclose(pf.covariance(joined).matrix, pf.covariance(fit).matrix, 1e-4, 1e-5)


def test_with_its_model_a_fit_does_everything(saved):
    fit, loaded = case("map")[1], pf.load(saved, regression())
    for compute in (
        lambda f: pf.summary(f, pf.profile(f, "sigma")),
        lambda f: pf.summary(f, pf.bootstrap(f, 20)),
        lambda f: pf.predict(f, {"X": np.eye(3)}),
    ):
        pd.testing.assert_frame_equal(compute(loaded), compute(fit), rtol=1e-4)


def test_without_its_model_a_fit_says_what_it_lacks(saved):
    loaded = pf.load(saved)
    for use in (pf.profile, pf.covariance, lambda f: pf.to_arviz(f, log_likelihood=True)):
        with pytest.raises(pf.ModelError, match=r"pf\.load\(path, model\)"):
            use(loaded)
    with pytest.warns(UserWarning, match="only 50 draws"):
        assert list(pf.to_arviz(loaded, var_names="sigma").posterior) == ["sigma"]


def test_a_loaded_fit_saves_again_over_its_own_file(saved, path):
    shutil.copy(saved, path)
    pf.save(pf.load(path), path)
    pf.save(pf.load(path, regression()), path)
    assert_same(pf.load(path, regression()), case("map")[1])


def test_arviz_and_xarray_open_the_file(path):
    _, fit = case("map")
    pf.save(fit, path)
    rows = az.summary(az.from_netcdf(path), var_names=["beta"], kind="stats", round_to="none")
    np.testing.assert_allclose(rows["sd"], fit.se["beta"], rtol=0.05)
    xr.testing.assert_equal(xr.load_dataset(path, group="estimate"), fit.estimate)


def changed(**data):
    model = regression()
    pm.set_data(data, model)
    return model


def test_another_model_or_other_data_are_refused(saved):
    X, y = regression_data()
    nudge = np.arange(40) == 7
    relabelled = regression()
    relabelled.set_dim("term", 3, ["one", "dose", "age"])
    for model, message in [
        (regression(prior_sd=9.0), "a prior, a covariate"),
        (changed(response=y + 1e-9 * nudge), "observations of y"),
        (changed(X=X + 1e-4 * nudge[:, None]), "a prior, a covariate"),
        (changed(response=y[::-1]), "a prior, a covariate"),
        (relabelled, "labels `beta`"),
        (aliased(), "free variables"),
    ]:
        with pytest.raises(pf.ModelError, match=f"differ from the saved.*{message}"):
            pf.load(saved, model)


def test_a_model_that_agrees_only_at_the_maximum_is_refused(path):
    def build(scale, power):
        with pm.Model() as model:
            m = pm.Flat("m")
            pm.Deterministic("shifted", m + power)
            pm.Normal("y", scale * m, 1, observed=[-1.0, 1.0])
        return model

    pf.save(pf.fit(build(1, 1)), path, draws=1)
    for model in (build(2, 1), build(1, 2)):
        with pytest.raises(pf.ModelError, match="differ"):
            pf.load(path, model)


def test_the_file_holds_data_only_when_needed_or_asked(path):
    X, y = regression_data()

    def holds(values):
        return values.tobytes() in path.read_bytes()

    pf.save(case("mle")[1], path, draws=1)
    assert not holds(y) and not holds(X)
    pf.save(case("mle")[1], path, draws=1, include_data=True)
    np.testing.assert_array_equal(pf.to_arviz(pf.load(path), draws=1).observed_data["y"], y)

    model, fit = case("new data")
    pf.save(fit, path, draws=1)
    assert holds(y**2) and not holds(X)
    pf.save(fit, path, draws=1, include_data=False, deterministics=False)
    assert not holds(y**2)
    assert "mu" not in pf.load(path).estimate
    with pytest.raises(pf.ModelError, match=r"its own response.*`data=`"):
        pf.load(path, model)
    again = pf.load(path, model, data={"response": y**2})
    xr.testing.assert_allclose(again.estimate, fit.estimate)


def test_replaced_observations_weights_by_name_and_a_discrete_value_survive(path):
    with pm.Model() as model:
        rate = pm.HalfFlat("rate") * pm.DiscreteUniform("k", 1, 3)
        pm.Poisson("a", rate, observed=[1, 2, 3])
        pm.Poisson("b", rate, observed=[4, 5])
    fit = pf.fit(model, fixed={"k": 2}, data={"a": [0, 1, 2]}, weights={"b": pd.Series([2, 1])})
    pf.save(fit, path, draws=1)
    loaded = pf.load(path, model)
    assert_same(loaded, fit)
    assert loaded.estimate["rate"].item() == pytest.approx(16 / 6 / 2)


def test_a_large_deterministic_is_left_to_the_model(path):
    x = np.linspace(0, 1, 100_001)
    with pm.Model() as model:
        m = pm.Flat("m")
        pm.Deterministic("line", m * x)
        pm.Normal("y", m, 1, observed=[1.0, 3.0])
    pf.save(pf.fit(model), path)
    assert path.stat().st_size < 200_000
    np.testing.assert_allclose(pf.load(path, model).estimate["line"], 2 * x)


def test_a_sparse_design_survives(path):
    X, y = regression_data()
    with pm.Model() as model:
        design = ps.as_sparse_variable(sparse.csr_matrix(X))
        pm.Normal("y", ps.dot(design, pm.Flat("b", shape=3)), 1, observed=y)
    fit = pf.fit(model)
    pf.save(fit, path, draws=1)
    assert_same(pf.load(path, model), fit)


def test_a_dask_fit_writes_no_rows_and_needs_them_again(path):
    X, y = regression_data()
    with pm.Model() as model:
        mu = pm.Data("X", X[:2]) @ pm.Flat("b", shape=3)
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=pm.Data("response", y[:2]))
    data = {"X": da.from_array(X, (10, 3)), "response": da.from_array(y, 10)}
    weights = da.from_array(1.0 + np.arange(40) % 2, 10)
    fit = pf.fit(model, data=data, weights=weights)
    pf.save(fit, path, draws=5, include_data=True)
    assert not {"fit_data", "fit_weights", "observed_data"} & set(xr.load_datatree(path))
    assert list(pf.to_arviz(fit, draws=5)) == ["posterior"]
    assert_same(pf.load(path), fit)
    assert_same(pf.load(path, model, data=data, weights=weights), fit)
    for given in ({}, {"data": data}, {"data": data | {"X": data["X"] * 2}, "weights": weights}):
        with pytest.raises(pf.ModelError, match="made on Dask data"):
            pf.load(path, model, **given)


def nested():
    with pm.Model() as model:
        with pm.Model("inner"):
            chol, *_ = pm.LKJCholeskyCov("c", n=3, eta=1, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", np.zeros(3), chol=chol, observed=regression_data()[0])
    return model


def with_dims():
    with pm.Model(coords={"k": ["a", "b"], "row": range(3)}) as model:
        rows = pmd.Data("rows", np.arange(6.0).reshape(3, 2), dims=("row", "k"))
        pmd.Normal("y", pmd.Normal("m", dims="k"), 1, observed=rows, dims=("row", "k"))
    return model


def from_bambi():
    X, y = regression_data()
    model = bambi.Model("y ~ x + (1|g)", pd.DataFrame({"y": y, "x": X[:, 1], "g": y > 1}))
    model.build()
    return model.backend.model


@pytest.mark.parametrize("build", [nested, with_dims, from_bambi])
def test_models_built_in_other_ways_survive(build, path):
    fit = pf.fit(build(), integrate=["1|g_offset"] if build is from_bambi else None)
    pf.save(fit, path, draws=5, include_data=True)
    assert_same(pf.load(path), fit)
    assert_same(pf.load(path, build()), fit)


LABELS = {
    "zone": pd.date_range("2024-03-30", periods=2, tz="Europe/Paris"),
    "day": [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)],
    "instant": pd.to_datetime(["2024-01-01 00:00:00.000000001", "2024-01-01 12:00:00.5"]),
    "quarter": pd.period_range("2024Q1", periods=2, freq="Q"),
    "band": pd.interval_range(0, 2),
    "lag": pd.to_timedelta([1, 90], unit="min"),
    "pair": [("a", 1), ("b", 2)],
    "mixed": ["0", 1],
    "dose": [0.1, 2.5],
    "words": ["", "日本語"],
}


def test_labels_of_any_type_survive(path):
    with pm.Model(coords=LABELS) as model:
        total = sum(pm.Normal(f"m_{dim}", dims=dim) for dim in LABELS)
        pm.Normal("y", total, 1, observed=[1.0, 2.0])
    fit = pf.fit(model)
    pf.save(fit, path, draws=1)
    assert_same(pf.load(path), fit)
    assert_same(pf.load(path, model), fit)


def test_an_interrupted_save_leaves_the_old_file(saved, path, monkeypatch):
    def interrupted(tree, target, **options):
        Path(target).write_bytes(b"half a file")
        raise KeyboardInterrupt

    shutil.copy(saved, path)
    monkeypatch.setattr(xr.DataTree, "to_netcdf", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pf.save(case("mle")[1], path)
    assert path.read_bytes() == saved.read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_damaged_files_are_refused(saved, path):
    whole, estimate = saved.read_bytes(), case("map")[1].estimate["beta"].values
    for content in (
        b"",
        b"a,b\n1,2\n",
        whole[: len(whole) // 2],
        whole.replace(estimate.tobytes(), np.nextafter(estimate, 9).tobytes()),
        whole.replace(b'"regular"', b'"unknown"'),
        whole.replace(b"dose", b"dosa"),
    ):
        path.write_bytes(content)
        with pytest.raises(pf.ModelError, match="damaged"):
            pf.load(path)


def test_damage_anywhere_is_caught_before_hdf5_reads_it(saved, path):
    whole = saved.read_bytes()
    for at in range(0, len(whole) - 100, 97):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :])
        with pytest.raises(pf.ModelError, match="damaged"):
            pf.load(path)


def test_a_copy_by_xarray_loads_and_an_edited_one_does_not(saved, path):
    xr.load_datatree(saved).to_netcdf(path)
    assert_same(pf.load(path), case("map")[1])
    with h5py.File(path, "r+") as file:
        file["se/beta"][0] = 0.01
    with pytest.raises(pf.ModelError, match="damaged"):
        pf.load(path)


def test_foreign_newer_and_missing_files_are_told_apart(saved, path):
    with pytest.raises(FileNotFoundError):
        pf.load(path)
    with pytest.raises(FileNotFoundError, match="no directory"):
        pf.save(case("map")[1], path / "inner.nc", draws=1)
    pf.to_arviz(case("map")[1], draws=5).to_netcdf(path)
    with pytest.raises(pf.ModelError, match="not a pointfit file"):
        pf.load(path)
    shutil.copy(saved, path)
    with h5py.File(path, "r+") as file:
        file.attrs["pointfit_format_version"] = 2
    with pytest.raises(pf.ModelError, match=r"version 2.*Upgrade"):
        pf.load(path)


def version_1_model():
    with pm.Model(coords={"ward": ["Nord", "Süd"]}) as model:
        rate = pm.Gamma("rate", 2, 1, dims="ward")
        pm.Poisson("cases", rate, observed=[[2, 0], [5, 0], [3, 0]])
    return model


def test_a_version_1_file_still_loads():
    """Written by save(fit(version_1_model(), flat=True, weights=[1, 2, 1]), draws=10). Keep it."""
    for fit in (pf.load(VERSION_1), pf.load(VERSION_1, version_1_model())):
        assert (fit.objective, fit.status, fit.nobs) == ("MLE", "boundary", 8)
        rows = pf.summary(fit)
        np.testing.assert_allclose(rows.loc["rate[Nord]"][:2], [15 / 4, 15**0.5 / 4], 1e-6)
        assert rows.loc["rate[Süd]", "estimate"] == 0
        assert pf.to_arviz(fit, draws=10).posterior["rate"].shape == (1, 10, 2)


def test_a_fit_that_an_earlier_version_judged_otherwise_opens_with_its_model(path):
    model = version_1_model()
    fit = pf.fit(model)
    pf.save(dataclasses.replace(fit, status="unidentified", se=2 * fit.se), path, draws=10)
    loaded = pf.load(path, model)
    assert loaded.status == "unidentified"
    xr.testing.assert_equal(loaded.se, 2 * fit.se)
