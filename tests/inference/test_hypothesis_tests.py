import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import pointfit as pf

NULL = {"beta[age]": 0.0, "beta[z]": 0.0}


@pytest.fixture(scope="module")
def small(logistic):
    return pf.fit(logistic.model, fixed=NULL)


def glm(case, columns):
    return sm.GLM(case.y, case.X[:, columns], sm.families.Binomial()).fit(tol=1e-12)


def test_likelihood_ratio(logistic, small):
    reference, found = sm.Logit(logistic.y, logistic.X).fit(disp=0), pf.lr_test(small, logistic.fit)
    assert_allclose([found.statistic, found.pvalue], [reference.llr, reference.llr_pvalue], 1e-5)
    assert found.df == 2


def test_wald_in_each_way_of_stating_the_null(logistic, small):
    reference = glm(logistic, [0, 1, 2]).wald_test(np.eye(3)[1:], scalar=True)
    for null in (NULL, list(NULL), lambda beta: beta[1:], [*NULL, lambda beta: beta[1:].sum()]):
        found = pf.wald_test(logistic.fit, null)
        assert_allclose([found.statistic, found.df], [reference.statistic, 2], 1e-6)
    assert_allclose(pf.wald_test(small, logistic.fit).pvalue, reference.pvalue, 1e-5)


def test_wald_with_each_kind_of_uncertainty(logistic, small):
    fit = logistic.fit
    robust = sm.Logit(logistic.y, logistic.X).fit(disp=0, cov_type="HC0")
    statistic = robust.wald_test(np.eye(3)[1:], scalar=True).statistic
    assert_allclose(pf.wald_test(fit, NULL, pf.covariance(fit, "sandwich")).statistic, statistic)
    assert_allclose(pf.wald_test(fit, NULL, pf.bootstrap(fit, 2000)).statistic, statistic, 0.2)
    assert_allclose(pf.wald_test(fit, NULL, pf.profile(fit)).statistic, robust.llr, 1e-5)


@pytest.mark.parametrize("kind", ["observed", "expected"])
def test_score_in_each_way_of_stating_the_null(logistic, small, kind):
    reference = glm(logistic, [0]).score_test(exog_extra=logistic.X[:, 1:])
    for arguments in ([small], [logistic.fit, NULL], [small, logistic.fit]):
        found = pf.score_test(*arguments, kind=kind)
        assert_allclose([found.statistic, found.pvalue], np.ravel(reference[:2]), 1e-5)


def test_score_is_on_the_natural_scale():
    with pm.Model():
        pm.Binomial("y", 20, pm.Uniform("p"), observed=14)
        fit = pf.fit(fixed={"p": 0.4})
    score = 14 / 0.4 - 6 / 0.6
    assert_allclose(pf.score_test(fit).statistic, score**2 / (14 / 0.4**2 + 6 / 0.6**2))
    assert_allclose(pf.score_test(fit, kind="expected").statistic, score**2 * 0.4 * 0.6 / 20)


def counts_fit(y, **more):
    with pm.Model():
        mu = pm.HalfFlat("mu")
        if "alpha" in more:
            pm.NegativeBinomial("y", mu=mu, alpha=pm.HalfFlat("alpha"), observed=y)
        elif "psi" in more:
            pm.ZeroInflatedPoisson("y", pm.Uniform("psi"), mu, observed=y)
        else:
            pm.Poisson("y", mu, observed=y)
        return pf.fit()


@pytest.mark.parametrize("extra", ["alpha", "psi"])
def test_a_null_on_the_boundary_halves_the_p_value(extra):
    y = [0, 0, 0, 0, 0, 1, 2, 2, 3, 4, 6]
    found = pf.lr_test(counts_fit(y), counts_fit(y, **{extra: True}))
    assert_allclose(found.pvalue, stats.chi2.sf(found.statistic, 1) / 2)
    assert extra in found.method


def test_a_positive_parameter_with_an_interior_null_does_not():
    y = np.random.default_rng(0).gamma(1.5, 1, 30)
    with pm.Model():
        pm.Exponential("y", pm.HalfFlat("rate"), observed=y)
        small = pf.fit()
    with pm.Model():
        pm.Gamma("y", pm.HalfFlat("shape"), pm.HalfFlat("rate"), observed=y)
        found = pf.lr_test(small, pf.fit())
    assert_allclose(found.pvalue, stats.chi2.sf(found.statistic, 1))


def test_a_renamed_scale_is_not_taken_for_a_boundary():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 30))
    with pm.Model():
        pm.Normal("y", 0, pm.HalfFlat("s0"), observed=y)
        small = pf.fit()
    with pm.Model():
        pm.Normal("y", pm.Flat("b") * x, pm.HalfFlat("s1"), observed=y)
        found = pf.lr_test(small, pf.fit())
    assert_allclose(found.pvalue, stats.chi2.sf(found.statistic, 1))


def test_refusals(logistic, poisson, small):
    for test in (pf.lr_test, pf.wald_test, pf.score_test):
        with pytest.raises(pf.ModelError, match="different data"):
            test(small, poisson.fit)
    with pytest.raises(pf.ModelError, match="nested"):
        pf.lr_test(logistic.fit, small)
    with pytest.raises(pf.ModelError, match="nothing to test"):
        pf.score_test(logistic.fit)
    with pytest.raises(pf.ModelError, match="another fit"):
        pf.wald_test(logistic.fit, NULL, pf.covariance(small))
    with pytest.raises(pf.ModelError, match="`hypothesis`"):
        pf.wald_test(logistic.fit, [])
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("a"), observed=logistic.y)
        with pytest.raises(pf.ModelError, match="MAP"):
            pf.lr_test(pf.fit(), logistic.fit)


def test_compare(logistic, small):
    table = pf.compare({"small": small, "large": logistic.fit})
    references = glm(logistic, [0, 1, 2]), glm(logistic, [0])
    aic, df = np.array([r.aic for r in references]), np.array([3, 1])
    assert list(table.index) == ["large", "small"]
    assert_allclose(table["aic"], aic)
    assert_allclose(table["bic"], [r.bic_llf for r in references])
    assert_allclose(table["aicc"], aic + 2 * df * (df + 1) / (150 - df - 1))
    assert_allclose(table["weight"], special.softmax(-aic / 2), 1e-6)


def test_tic_counts_the_overdispersion(poisson):
    model = sm.Poisson(poisson.y, poisson.X)
    plain, robust = model.fit(disp=0), model.fit(disp=0, cov_type="HC0")
    penalty = np.trace(np.linalg.solve(plain.cov_params(), robust.cov_params()))
    assert_allclose(pf.compare({"a": poisson.fit})["tic"], 2 * penalty - 2 * plain.llf)


@pytest.fixture(scope="module")
def conjugate():
    y = np.random.default_rng(0).normal(1, 1, 20)
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 2), 1, observed=y)
        return y, pf.fit()


def test_leave_one_out_of_a_conjugate_model(conjugate):
    y, fit = conjugate
    precision = 1 / 4 + 19
    exact = stats.norm.logpdf(y, (y.sum() - y) / precision, np.sqrt(1 + 1 / precision)).sum()
    assert_allclose(pf.compare({"a": fit}, loo=True)["elpd_loo"], exact, atol=0.06)


def test_evidence_of_a_conjugate_model(conjugate):
    y, fit = conjugate
    assert_allclose(pf.log_evidence(fit), stats.multivariate_normal.logpdf(y, cov=np.eye(20) + 4))


def test_evidence_with_a_uniform_prior_and_with_two_modes():
    with pm.Model():
        pm.Binomial("y", 400, pm.Uniform("p"), observed=150)
        assert_allclose(pf.log_evidence(pf.fit()), -np.log(401), atol=0.005)
    with pm.Model():
        pm.Normal("y", pm.Normal("t", 0, 2) ** 2, 0.05, observed=4.0)
        found = pf.log_evidence(pf.fit())
    assert_allclose(found, stats.chi2.logpdf(4, 1, scale=4), atol=0.005)


def test_evidence_needs_proper_priors(logistic):
    with pytest.raises(pf.ModelError, match="proper priors"):
        pf.log_evidence(logistic.fit)


def test_evidence_of_a_simplex():
    with pm.Model():
        pm.Multinomial("y", 600, pm.Dirichlet("p", [1.0, 2, 3]), observed=[100, 200, 300])
        found = pf.log_evidence(pf.fit())
    exact = stats.dirichlet_multinomial.logpmf([100, 200, 300], [1, 2, 3], 600)
    assert_allclose(found, exact, atol=0.005)


@pytest.mark.parametrize("transform", ["log", "ordered"])
def test_evidence_refuses_a_prior_that_a_transform_cuts_short(transform):
    with pm.Model(), pytest.raises(pf.ModelError, match="not normalised"):
        own = getattr(pm.distributions.transforms, transform)
        pm.Normal("y", pm.Normal("m", shape=2, transform=own, initval=[1, 2]), 1, observed=[2, 5])
        pf.log_evidence(pf.fit())


def test_a_mixture_component_cannot_be_tested_by_chi_squared():
    y = np.random.default_rng(0).normal(np.repeat([0, 2.5], [80, 20]))
    with pm.Model():
        pm.Normal("y", pm.Flat("m"), 1, observed=y)
        small = pf.fit()
    with pm.Model(), pytest.raises(pf.ModelError, match="mean nothing under the null"):
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), pm.Flat("mu", shape=2), 1, observed=y)
        pf.lr_test(small, pf.fit())
