"""A `bambi.Model` given straight to `fit`: its names, its priors, new frames and the export."""

import bambi
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special

import pointfit as pf

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:bambi")

RNG, N = np.random.default_rng(0), 240
DATA = pd.DataFrame(
    {
        "x": RNG.normal(20, 2, N),
        "a": RNG.choice(list("pqr"), N),
        "g": RNG.integers(100, 112, N),
        "n": RNG.integers(3, 9, N),
    }
)
ETA = 0.5 * (DATA["x"] - 21) + (DATA["a"] == "q")
DATA["y"] = ETA + 2 * RNG.normal(size=112)[DATA["g"]] + RNG.normal(size=N)
DATA["d"], DATA["k"] = (
    RNG.binomial(1, special.expit(ETA)),
    RNG.binomial(DATA["n"], special.expit(ETA)),
)
DATA["c"] = RNG.poisson(DATA["n"] * np.exp(ETA))
NEW = DATA.iloc[[7, 3]].assign(x=[17.0, 22.0])


def test_the_intercept_is_on_the_datas_scale_and_the_model_is_left_unbuilt():
    model = bambi.Model("c ~ x + a + offset(np.log(n))", DATA, family="poisson")
    fit = pf.fit(model, flat=True)
    peer = smf.poisson("c ~ x + a", DATA, exposure=DATA["n"]).fit(disp=False)
    rows = pf.summary(fit)
    assert list(rows.index) == ["Intercept", "x", "a[q]", "a[r]"] and not model.built
    order = ["Intercept", "x", "a[T.q]", "a[T.r]"]
    assert_allclose(rows[["estimate", "se"]].T, [peer.params[order], peer.bse[order]], 1e-6)
    assert_allclose(pf.predict(fit, NEW)["estimate"], peer.predict(NEW, exposure=NEW["n"]), 1e-6)


@pytest.mark.parametrize("prior", [None, bambi.Prior("Cauchy", alpha=3, beta=0.1)])
def test_the_prior_stays_on_the_centred_intercept(prior):
    model = bambi.Model("d ~ x", DATA, "bernoulli", prior and {"Intercept": prior})
    ours = pf.fit(model)
    model.build()
    theirs = pf.fit(model.backend.model)
    shifted = theirs.estimate["Intercept"] - DATA["x"].mean() * theirs.estimate["x"]
    assert_allclose([ours.estimate["Intercept"], ours.logp], [shifted, theirs.logp], 1e-6)
    assert [f.kind for f in theirs.findings] == ["centred"] and not ours.findings


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("d ~ x + a", "bernoulli"),
        ("p(k, n) ~ scale(x)", "binomial"),
        ("a ~ x", "categorical"),
        ("y ~ bs(x, df=4) + (a|g)", "gaussian"),
        (bambi.Formula("y ~ 1", "sigma ~ x"), "gaussian"),
    ],
)
def test_bambi_predicts_from_the_export_what_we_do(formula, family):
    model = bambi.Model(formula, DATA, family=family)
    fit = pf.fit(model, flat=True, progressbar=False)
    draws, ours = pf.to_arviz(fit, draws=1000), pf.predict(fit, NEW)
    model.predict(draws, data=NEW)
    theirs = draws.posterior[model.family.likelihood.parent].median(("chain", "draw"))
    assert np.all(np.abs(theirs.values.ravel() - ours["estimate"]) < 0.25 * ours["se"])


def test_seen_and_unseen_groups_are_predicted_together(tmp_path):
    model = bambi.Model("y ~ x + (1|g)", DATA)
    fit, peer = pf.fit(model, reml=True), smf.mixedlm("y ~ x", DATA, groups="g").fit()
    new = NEW.assign(g=[999, 104])
    expected = peer.predict(new) + np.array([0, peer.random_effects[104].item()])
    assert_allclose(pf.predict(fit, new)["estimate"], expected, atol=1e-3)
    typical = pf.predict(fit, {"x": new["x"].tolist()}, new_groups=["g"])
    assert_allclose(typical["estimate"], peer.predict(new), atol=1e-3)
    spread = pf.predict(fit, new, kind="observation")["se"]
    assert spread.iloc[0] > np.sqrt(peer.cov_re.iloc[0, 0]) > spread.iloc[1]
    pf.save(fit, tmp_path / "fit.nc", draws=5)
    assert_allclose(
        pf.predict(pf.load(tmp_path / "fit.nc", model), new), pf.predict(fit, new), 1e-4
    )


def test_new_rows_bring_their_own_trials():
    fit = pf.fit(bambi.Model("p(k, n) ~ x", DATA, family="binomial"), flat=True)
    counts = pf.predict(fit, NEW.assign(n=[10, 1000]), kind="observation")["estimate"]
    assert_allclose(counts, pf.predict(fit, NEW)["estimate"] * [10, 1000])


def test_bad_frames_are_refused_by_column():
    incomplete = DATA.assign(x=DATA["x"].where(DATA.index > 4))
    fit = pf.fit(bambi.Model("y ~ x + a", incomplete, dropna=True), flat=True)
    assert fit.nobs == N - 5 and len(pf.marginal_means(fit, "a")) == 3
    frames = {
        "needs the column a": NEW.drop(columns="a"),
        r"levels \(z\) in 'a'": NEW.assign(a="z"),
        "`x` has missing values in row 1": NEW.assign(x=[1, np.nan]),
    }
    for message, frame in frames.items():
        with pytest.raises(pf.ModelError, match=message):
            pf.predict(fit, frame)


def test_columns_of_a_sorted_frame_match_its_rows(tmp_path):
    frames = DATA, DATA.sort_values("x")
    models = [bambi.Model("y ~ x", frame) for frame in frames]
    fits = [
        pf.fit(m, flat=True, sampling_weights=f["n"]) for m, f in zip(models, frames, strict=True)
    ]
    errors = [
        pf.covariance(fit, "sandwich", own["g"]).se["x"]
        for fit, own in zip(fits, frames, strict=True)
    ]
    assert_allclose(*errors, 1e-6)
    assert list(pf.residuals(fits[1])["__obs__"]) == list(frames[1].index)
    pf.save(fits[1], tmp_path / "fit.nc", draws=5)
    assert_allclose(
        pf.predict(pf.load(tmp_path / "fit.nc", models[1]), NEW), pf.predict(fits[0], NEW), 1e-4
    )


def test_a_statistic_in_a_formula_keeps_its_fitted_value():
    formula = "y ~ I(x - np.mean(x)) + I(n > np.median(n))"
    fit, peer = pf.fit(bambi.Model(formula, DATA), flat=True), smf.ols(formula, DATA).fit()
    rows = [0, 1, 2]
    assert_allclose(pf.predict(fit, DATA.iloc[rows])["estimate"], peer.fittedvalues[rows], 1e-6)
    slope = peer.params["I(x - np.mean(x))"]
    assert_allclose(pf.marginal_effects(fit, "x")["estimate"], slope, 1e-6)


def test_a_function_that_mixes_the_rows_is_refused_only_where_its_column_changes():
    own = {"standard": lambda x: (x - x.mean()) / x.std()}
    fit = pf.fit(bambi.Model("y ~ standard(x) + n", DATA, extra_namespace=own), flat=True)
    with pytest.raises(pf.ModelError, match="depends on the other rows"):
        pf.predict(fit, NEW)
    slope = smf.ols("y ~ x + n", DATA).fit().params["n"]
    assert_allclose(pf.marginal_effects(fit, "n")["estimate"], slope, 1e-6)


@pytest.mark.parametrize("fitted, asked", [(int, str), (str, int), (str, float)])
def test_a_group_is_the_same_as_a_number_and_as_text(fitted, asked):
    fit = pf.fit(bambi.Model("y ~ (1|g)", DATA.astype({"g": fitted})), reml=True)
    found = pf.predict(fit, {"g": [asked(103), asked(7)]})["estimate"]
    effect = fit.estimate["1|g"].sel(g__factor_dim="103").item()
    assert_allclose(found, fit.estimate["Intercept"].item() + np.array([effect, 0]))


def test_influence_has_the_labels_of_the_frame():
    frame = DATA.iloc[::-4]
    found = pf.influence(pf.fit(bambi.Model("y ~ 1", frame), flat=True))["Intercept"]
    pulls = (frame["y"] - frame["y"].mean()) / (len(frame) - 1)
    assert_allclose(found[frame.index], pulls, atol=1e-6)
