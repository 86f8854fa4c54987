"""Whole analyses against R's tables, where those are at hand."""

import json
import runpy
from pathlib import Path

import bambi
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pointfit as pf

ROOT = Path(__file__).parents[3] / "shared" / "reference" / "analyses"
pytestmark = pytest.mark.skipif(not ROOT.exists(), reason="the reference answers are absent")


def analysis(name):
    data = pd.read_csv(ROOT / name / "data.csv")
    return data, json.loads((ROOT / name / "expected.json").read_text())


def reml_fit(name):
    data, expected = analysis(name)
    model, _ = runpy.run_path(str(ROOT / name / "model.py"))["build"](data)
    return pf.fit(model, reml=True, progressbar=False), expected


def test_sleepstudy_has_lmertests_table():
    fit, expected = reml_fit("sleepstudy")
    rows = pf.summary(fit, var_names="beta")
    for ours, theirs in {"estimate": "coef", "se": "se", "df": "df", "p": "p"}.items():
        assert_allclose(rows[ours], list(expected[theirs].values()), 2e-3 if ours == "p" else 1e-4)
    assert fit.aic == pytest.approx(expected["aic"], abs=1e-5)
    printed = [line.split()[0] for line in str(fit).split("\n\n")[1].splitlines()[1:-1]]
    assert printed[:2] == ["beta[Intercept]", "beta[Days]"] and printed[-1] == "L_corr[1,"


def test_oats_has_lmertests_f_table_and_emmeans_contrasts():
    data, expected = analysis("oats")
    model = bambi.Model("Y ~ Variety*N + (1|Block/Variety)", data.astype({"N": str}))
    fit = pf.fit(model, reml=True, progressbar=False)
    assert_allclose(pf.anova(fit), pd.DataFrame(expected["anova"]).iloc[:, [2, 0, 1, 3]], 1e-4)
    means, theirs = pf.marginal_means(fit, "Variety"), pd.DataFrame(expected["emmeans"])
    assert list(means.index) == list(theirs["Variety"])
    assert_allclose(means[["estimate", "se", "df", "lower", "upper"]], theirs.iloc[:, 1:], 1e-4)
    pairs, theirs = pf.marginal_means(fit, "Variety", "pairwise"), pd.DataFrame(expected["pairs"])
    assert list(pairs.index) == list(theirs["contrast"])
    assert_allclose(pairs[["estimate", "se", "df", "z", "p"]], theirs.iloc[:, 1:], 1e-4)


@pytest.mark.parametrize("name", ["orthodont_mmrm", "ovary_ar1"])
def test_correlated_errors_have_nlmes_errors(name):
    fit, expected = reml_fit(name)
    assert_allclose(fit.estimate["beta"], pd.Series(expected["coef"]), 1e-5)
    assert_allclose(fit.se["beta"], pd.Series(expected["se"]), 1e-4)
    assert fit.loglik == pytest.approx(expected["reml_loglik"], abs=1e-5)


def test_a_smooth_has_mgcvs_edf_and_errors():
    fit, expected = reml_fit("mcycle_gam")
    assert fit.edf.sum() == pytest.approx(expected["edf"], abs=1e-4) and fit.edf["beta"] == 2
    curve = pf.predict(fit).iloc[expected["rows"]]
    assert_allclose(curve[["estimate", "se"]].T, [expected["fit"], expected["se"]], 1e-4)


def test_sampling_weights_have_design_based_errors():
    data, expected = analysis("cps_sampling_weights")
    model, _ = runpy.run_path(str(ROOT / "cps_sampling_weights" / "model.py"))["build"](data)
    fit = pf.fit(model, sampling_weights=data["w"])
    theirs = [list(expected[key].values()) for key in ("coef", "se")]
    assert_allclose(np.array([fit.estimate["beta"], fit.se["beta"]]), theirs, 1e-5)
    assert fit.nobs == pytest.approx(expected["rows"])
