"""print(fit), its HTML and pf.summary."""

from html.parser import HTMLParser

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from report_cases import CASES, ODD_LABELS, case, regression_data

import pointfit as pf


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("name", CASES)
def test_text_and_html_give_the_verdict_every_finding_and_every_parameter(name):
    _, fit = case(name)
    labels = pf.summary(fit, var_names=fit.description.parameters).index
    for text in (str(fit), " ".join(Page(fit._repr_html_()).texts)):
        flat = " ".join(text.split())
        for part in (fit.objective, fit.status, *labels, *map(str, fit.findings)):
            assert part in flat


def test_header_says_what_was_maximised():
    X, y = regression_data()
    text = str(case("mle")[1])
    assert "conditional, of y given X" in text
    assert "dropped for beta, sigma" in text
    assert f"n = 40, df = 4, log-likelihood = {sm.OLS(y, X).fit().llf:.3f}" in text
    assert "used for beta, sigma" in str(case("map")[1])
    assert "joint, of y" in str(case("simplex")[1])
    assert "Jeffreys penalty" in str(case("firth")[1])
    assert "Fixed:      beta[dose], sigma" in str(case("held")[1])


def test_print_names_what_it_leaves_out():
    assert "mu[100]" not in str(case("mle")[1])
    assert "Not shown: mu." in str(case("mle")[1])
    assert "Not shown: u." in str(case("mixed")[1])
    assert "u[H]" in pf.summary(case("mixed")[1]).index


def test_markup_in_labels_stays_text():
    page = Page(case("labels")[1]._repr_html_())
    assert not page.tags & {"b", "i"}
    for label in ODD_LABELS:
        assert f"l'été <i>[{label}, 2024-02-29]" in page.texts


def test_long_labels_are_not_cut():
    long = "a label of many words " * 5
    with pm.Model(coords={"k": [long + "1", long + "2"]}):
        pm.Normal("y", pm.Flat("m", dims="k"), 1, observed=[[1.0, 2.0]])
        fit = pf.fit()
    assert f"m[{long}2]" in str(fit)
    assert f"m[{long}2]" in fit._repr_html_()


def test_a_fit_with_every_variable_integrated_prints():
    with pm.Model():
        pm.Normal("y", pm.Normal("u", shape=2), 1, observed=[1.0, 2.0])
        assert "Not shown: u." in str(pf.fit(integrate=["u"]))


def test_summary_matches_statsmodels():
    X, y = regression_data()
    outcome = (y > 1).astype(int)
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=3), observed=outcome)
        rows = pf.summary(pf.fit(), ci_prob=0.9)
    theirs = sm.Logit(outcome, X).fit(disp=0)
    expected = [theirs.params, theirs.bse, *theirs.conf_int(0.1).T, theirs.tvalues, theirs.pvalues]
    np.testing.assert_allclose(rows.T, expected, rtol=1e-5)


def test_summary_takes_labels_and_other_sources():
    X, y = regression_data()
    _, fit = case("mle")
    rows = pf.summary(fit, pf.covariance(fit, "sandwich"), var_names=["beta[age]"])
    assert rows["se"].item() == pytest.approx(sm.OLS(y, X).fit(cov_type="HC0").bse[1], 1e-5)
    assert list(pf.summary(fit, pf.profile(fit, "sigma")).index) == ["sigma"]
    assert list(pf.summary(fit, var_names=["sigma", "beta[2]"]).index) == ["sigma", "beta[dose]"]


def test_summary_refuses_with_the_way_out():
    model, fit = case("mle")
    with pytest.raises(pf.ModelError, match=r"beta\[one\], beta\[age\]"):
        pf.summary(fit, var_names="beta[height]")
    with pytest.raises(pf.ModelError, match="between 0 and 1"):
        pf.summary(fit, ci_prob=95)
    with pytest.raises(pf.ModelError, match=r"result of pf\.fit"):
        pf.summary(model)
