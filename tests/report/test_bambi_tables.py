"""A Bambi model's graph, fitted as the manual says, gives statsmodels' table."""

import bambi
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import pointfit as pf


def graph_of(formula, data, **options):
    model = bambi.Model(formula, data, center_predictors=False, **options)
    model.build()
    return model.backend.model


def test_glm():
    survey = sm.datasets.anes96.load().data
    fit = pf.fit(graph_of("vote ~ selfLR + age", survey, family="bernoulli"), flat=True)
    theirs = smf.logit("vote ~ selfLR + age", survey).fit(disp=False)
    rows = pf.summary(fit).loc[theirs.params.index]
    np.testing.assert_allclose(rows[["estimate", "se"]].T, [theirs.params, theirs.bse], 1e-5)
    assert fit.aic == pytest.approx(theirs.aic)


def test_mixed_model():
    panel = sm.datasets.grunfeld.load().data.eval("y = log(invest)").eval("x = log(value)")
    fit = pf.fit(graph_of("y ~ x + (1|firm)", panel), flat=True, integrate=["1|firm_offset"])
    theirs = smf.mixedlm("y ~ x", panel, groups="firm").fit(reml=False)
    labels = ["Intercept", "x", "1|firm_sigma", "1|firm[IBM]"]
    expected = [*theirs.fe_params, theirs.cov_re.iloc[0, 0] ** 0.5, *theirs.random_effects["IBM"]]
    np.testing.assert_allclose(pf.summary(fit).loc[labels, "estimate"], expected, atol=1e-3)
    assert fit.loglik == pytest.approx(theirs.llf, abs=1e-5)
