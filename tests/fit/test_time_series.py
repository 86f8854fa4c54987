"""Models with a recursion, on real series, against statsmodels and arch."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from arch import arch_model
from arch.data import sp500
from numpy.testing import assert_allclose
from scipy import integrate, optimize, signal, stats
from statsmodels.stats.sandwich_covariance import S_hac_simple
from statsmodels.tools.numdiff import approx_fprime, approx_hess3
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

import pointfit as pf
from pointfit.model.recursions.scan import ScanLoop
from pointfit.terms.general import GeneralTerm

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")

NILE = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
MACRO = sm.datasets.macrodata.load_pandas().data
GROWTH = 100 * np.diff(np.log(MACRO["realgdp"].to_numpy()))


def scan(step, sequences=None, initial=None, constants=None, **options):
    return pytensor.scan(step, sequences, initial, constants, return_updates=False, **options)


def vector(table, names):
    return np.concatenate([np.ravel(table[name]) for name in names.split()])


def errors(covariance, names):
    return vector(covariance.se, names)


@pytest.fixture(autouse=True)
def no_compiled_scan(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("the general route was taken")

    monkeypatch.setattr(GeneralTerm, "__init__", refuse)


def arma(y):
    with pm.Model() as model:
        mean, phi, theta = pm.Flat("mean"), pm.Uniform("phi", -1, 1), pm.Uniform("theta", -1, 1)
        variance = pm.HalfFlat("variance")
        transition = pt.stack([pt.stack([phi, 1]), pt.zeros(2)])
        noise = variance * pt.outer(pt.stack([1, theta]), pt.stack([1, theta]))

        def step(error, state, covariance, transition, noise):
            gain = covariance[:, 0] / covariance[0, 0]
            filtered = covariance - pt.outer(gain, covariance[0])
            state_after = transition @ (state + gain * (error - state[0]))
            return (
                state_after,
                transition @ filtered @ transition.T + noise,
                state[0],
                covariance[0, 0],
            )

        series = pm.Data("series", y)
        first = pt.linalg.solve_discrete_lyapunov(transition, noise)
        *_, level, spread = scan(
            step, [series - mean], [pt.zeros(2), first, None, None], [transition, noise]
        )
        pm.Normal("y", mean + level, pt.sqrt(spread), observed=series)
    return model


def test_arma_by_a_kalman_filter():
    names, fit = "mean phi theta variance", pf.fit(arma(GROWTH))
    peer = sm.tsa.SARIMAX(GROWTH, np.ones(len(GROWTH)), order=(1, 0, 1))
    theirs = peer.fit(disp=0, cov_type="approx", pgtol=1e-10, factr=10)
    assert fit.loglik == pytest.approx(theirs.llf, abs=1e-6) and fit.nobs == len(GROWTH)
    assert_allclose(vector(fit.estimate, names), theirs.params, 1e-3)
    assert_allclose(vector(fit.se, names), theirs.bse, 1e-3)
    robust = peer.smooth(theirs.params, cov_type="robust_approx")
    assert_allclose(errors(pf.covariance(fit, "sandwich"), names), robust.bse, 1e-3)


def test_markov_switching():
    y = MACRO["tbilrate"].to_numpy()
    with pm.Model():
        first = pm.Uniform("first", shape=2)  # the chance of moving to the first regime
        mean = pm.Flat(
            "mean", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
        )
        density = pm.logp(pm.Normal.dist(mean, pt.sqrt(pm.HalfFlat("variance"))), y[:, None])
        moves, steady = pt.stack([first, 1 - first], 1), pt.stack([first[1], 1 - first[0]])
        forward = scan(
            lambda now, last, moves: now + pt.logsumexp(last[:, None] + moves, 0),
            [density],
            [pt.log(steady / steady.sum())],
            [pt.log(moves)],
        )
        pm.Potential("y", pt.logsumexp(forward[-1]))
        fit = pf.fit(flat=True)
    peer, names = sm.tsa.MarkovRegression(y, 2), "first mean variance"
    theirs = peer.fit([0.9, 0.1, 4, 9, 3], gtol=1e-8)
    assert fit.loglik == pytest.approx(theirs.llf, abs=1e-6) and fit.nobs == len(y)
    assert_allclose(vector(fit.estimate, names), theirs.params, 1e-3)
    assert_allclose(vector(fit.se, names), theirs.bse, 1e-3)
    robust = peer.smooth(theirs.params, cov_type="robust")
    assert_allclose(errors(pf.covariance(fit, "sandwich"), names), robust.bse, 1e-3)


def test_exponential_smoothing():
    with pm.Model():
        alpha, first = pm.Uniform("alpha"), pm.Flat("first")
        level = scan(
            lambda y, last, a: last + a * (y - last), [pt.as_tensor(NILE[:-1])], [first], [alpha]
        )
        pm.Normal("y", pt.concatenate([[first], level]), pm.HalfFlat("sigma"), observed=NILE)
        fit = pf.fit()
    theirs = ETSModel(NILE).fit(disp=0, pgtol=1e-10, factr=10)
    assert fit.loglik == pytest.approx(theirs.llf, abs=1e-6)
    assert_allclose(vector(fit.estimate, "alpha first"), theirs.params, 1e-3)
    assert_allclose(vector(fit.se, "alpha first"), theirs.bse, 1e-3)


def test_a_local_level_with_missing_years():
    y = np.where(np.arange(100) // 20 == 1, np.nan, NILE)

    def step(y, level, variance, variances):
        spread, is_missing = variance + variances[0], pt.isnan(y)
        gain, error = (
            pt.switch(is_missing, 0, variance / spread),
            pt.switch(is_missing, 0, y - level),
        )
        density = pt.switch(is_missing, 0, pm.logp(pm.Normal.dist(0, pt.sqrt(spread)), error))
        return level + gain * error, variance * (1 - gain) + variances[1], density

    with pm.Model():
        initial = [np.float64(1000), np.float64(1e6), None]
        pm.Potential("y", scan(step, [pt.as_tensor(y)], initial, [pm.HalfFlat("v", shape=2)])[2])
        fit = pf.fit(flat=True)
    peer = sm.tsa.UnobservedComponents(y, "llevel")
    peer.ssm.initialize_known([1000], [[1e6]])
    peer.loglikelihood_burn = 0
    theirs = peer.smooth(fit.estimate["v"].values, cov_type="approx")
    assert fit.loglik == pytest.approx(theirs.llf, abs=1e-6)
    assert_allclose(peer.score(theirs.params) * theirs.bse, 0, atol=1e-4)
    assert_allclose(fit.se["v"], theirs.bse, 1e-3)


@pytest.fixture(scope="module")
def returns():
    return 100 * sp500.load()["Adj Close"].pct_change().dropna().to_numpy()[:1500]


def garch(y, start=1.0):
    with pm.Model() as model:
        omega, alpha, beta = pm.HalfFlat("omega"), pm.Uniform("alpha"), pm.Uniform("beta")
        first = pt.sqrt(omega + (alpha + beta) * start)
        pm.GARCH11("y", omega=omega, alpha_1=alpha, beta_1=beta, initial_vol=first, observed=y)
    return model


def test_garch_with_bollerslev_wooldridge_errors(returns, tmp_path):
    names, fit = "omega alpha beta", pf.fit(garch(returns))
    peer = arch_model(returns, mean="Zero")
    classic, robust = (
        peer.fit(disp=False, backcast=1.0, cov_type=kind, tol=1e-12)
        for kind in ("classic", "robust")
    )
    assert fit.loglik == pytest.approx(classic.loglikelihood, abs=1e-6) and fit.nobs == 1500
    assert_allclose(vector(fit.estimate, names), classic.params, 1e-3)
    assert_allclose(vector(fit.se, names), classic.std_err, 3e-3)
    assert_allclose(errors(pf.covariance(fit, "sandwich"), names), robust.std_err, 3e-3)
    with pytest.raises(pf.ModelError, match="steps of a series"):
        pf.bootstrap(fit, 10)


def test_simulated_garch_has_standard_normal_shocks(returns):
    fit = pf.fit(garch(returns))
    omega, alpha, beta = vector(fit.estimate, "omega alpha beta")
    draws = [fit.state.problem.simulate(fit.state.x, np.random.default_rng(k)) for k in (0, 0, 1)]
    first, again, other = (own["y"] for own in draws)
    assert np.array_equal(first, again) and not np.isin(other, first).any()
    variance = signal.lfilter([1], [1, -beta], omega + np.r_[alpha + beta, alpha * first[:-1] ** 2])
    assert stats.kstest(first / np.sqrt(variance), "norm").pvalue > 0.01
    assert abs(np.corrcoef(first**2 / variance, variance)[0, 1]) < 0.08


def test_a_batch_of_series_has_a_unit_for_each(returns):
    panel = returns.reshape(6, -1)
    fit = pf.fit(garch(panel))

    def loglik(parameters):
        fixed = (arch_model(y, mean="Zero") for y in panel)
        total = 0
        for model, y in zip(fixed, panel, strict=True):
            bounds, variance = model.volatility.variance_bounds(y), np.empty(len(y))
            model.volatility.compute_variance(parameters, y, variance, 1.0, bounds)
            total += model.distribution.loglikelihood([], y, variance)
        return total

    estimate = vector(fit.estimate, "omega alpha beta")
    assert fit.loglik == pytest.approx(loglik(estimate)) and fit.nobs == 1500
    covariance = np.linalg.inv(-approx_hess3(estimate, loglik, 1e-5))
    assert_allclose(vector(fit.se, "omega alpha beta"), np.sqrt(covariance.diagonal()), 1e-3)
    assert not fit.state.problem.assembly.ordered and fit.state.problem.objective.units.count == 6


def test_a_custom_distribution_with_two_lags():
    def series(constant, rho, sigma, size):
        def step(older, last, rng, constant, rho, sigma):
            rng, y = pm.Normal.dist(
                constant + rho[0] * last + rho[1] * older, sigma, rng=rng, return_next_rng=True
            )
            return y, rng

        initial = {"initial": pt.as_tensor(GROWTH[:2]), "taps": [-2, -1]}
        generator = pytensor.shared(np.random.default_rng(0))
        return scan(
            step, None, [initial, generator], [constant, rho, sigma], n_steps=len(GROWTH) - 2
        )[0]

    with pm.Model():
        given = pm.Flat("constant"), pm.Flat("rho", shape=2), pm.HalfFlat("sigma")
        pm.CustomDist("y", *given, dist=series, observed=GROWTH[2:])
        fit = pf.fit()
    theirs = sm.OLS(GROWTH[2:], sm.add_constant(np.c_[GROWTH[1:-1], GROWTH[:-2]]))
    newey_west = theirs.fit(cov_type="HAC", cov_kwds={"maxlags": 4})
    assert_allclose(vector(fit.estimate, "constant rho"), newey_west.params, 1e-6)
    ours = pf.covariance(fit, "sandwich", lags=4)
    assert_allclose(errors(ours, "constant rho"), newey_west.bse, 1e-5)


def test_a_step_that_captures_a_random_variable_is_refused():
    with pm.Model():
        rate = pm.Uniform("rate")
        levels = scan(lambda y, last: rate * last + y, [pt.as_tensor(GROWTH)], [pm.Flat("first")])
        pm.Potential("y", -(levels**2).sum())
        with pytest.raises(pf.ModelError, match=r"`rate`.*non_sequences"):
            pf.fit(flat=True)


def predation(y, t, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]


def test_lotka_volterra_from_a_distant_start(rng):
    times, first, truth = np.arange(1.0, 25), [30.0, 4.0], np.array([0.6, 0.03, 0.8, 0.025])

    def solved(p):
        return integrate.odeint(predation, first, [0, *times], (p,), rtol=1e-11, atol=1e-11)[1:]

    y = np.log(solved(truth)) + rng.normal(0, 0.2, (24, 2))
    best = optimize.least_squares(lambda p: (np.log(solved(p)) - y).ravel(), truth, x_scale=truth)
    with pm.Model():
        system = pm.ode.DifferentialEquation(predation, times, n_states=2, n_theta=4)
        solution = system(first, pm.HalfFlat("p", shape=4))
        pm.Normal("y", pt.log(solution), pm.HalfFlat("sigma"), observed=y)
        fit = pf.fit(initvals={"p": truth * [0.35, 2.5, 0.4, 1]})
    assert_allclose(fit.estimate["p"], best.x, 1e-4)


def test_an_ode_has_robust_errors_and_simulates_without_its_own_solver(rng, monkeypatch):
    times = np.arange(1, 31) / 10
    y = 5 * np.exp(-0.8 * times) + rng.normal(0, 0.1, 30)
    with pm.Model():
        system = pm.ode.DifferentialEquation(
            lambda y, t, p: -p[0] * y, times, n_states=1, n_theta=1
        )
        first, rate, sigma = (pm.HalfFlat(name) for name in ("first", "rate", "sigma"))
        pm.Normal("y", system([first], [rate])[:, 0], sigma, observed=y)
        monkeypatch.setattr(pm.ode.DifferentialEquation, "perform", None)
        ours = pf.fit()
    with pm.Model():
        first, rate, sigma = (pm.HalfFlat(name) for name in ("first", "rate", "sigma"))
        pm.Normal("y", first * pt.exp(-rate * times), sigma, observed=y)
        closed = pf.fit()
    options = {"kind": "parametric", "random_seed": 0}
    for method in (lambda f: pf.covariance(f, "sandwich"), lambda f: pf.bootstrap(f, 5, **options)):
        found, expected = (pf.summary(fit, using=method(fit))["se"] for fit in (ours, closed))
        assert_allclose(found, expected, 1e-4)


def test_the_second_opinion_finds_a_wrong_step(monkeypatch, returns):
    lower = ScanLoop.lower_pending

    def wrongly(self):
        found = lower(self)
        self.steps[0] = self.initial[0]
        return found

    monkeypatch.setattr(ScanLoop, "lower_pending", wrongly)
    with pytest.raises(pf.FitError, match="but PyMC gives"):
        pf.fit(garch(returns[:100]), fixed={"alpha": 0.1, "beta": 0.8})


@pytest.mark.parametrize("lags", [None, 3])
def test_the_units_of_a_few_long_series_are_their_steps(returns, lags):
    names, batch = "omega alpha beta", returns.reshape(3, 500)
    fit = pf.fit(garch(batch))

    def steps(values):
        omega, alpha, beta = values
        variances = [np.full(3, omega + alpha + beta)]
        for y in batch.T[:-1]:
            variances.append(omega + alpha * y**2 + beta * variances[-1])
        return stats.norm.logpdf(batch.T, scale=np.sqrt(variances)).sum(1)

    at = vector(fit.estimate, names)
    bread = np.linalg.inv(approx_hess3(at, lambda values: steps(values).sum()))
    meat = S_hac_simple(approx_fprime(at, steps, centered=True), lags or 0)
    found = errors(pf.covariance(fit, "sandwich", lags=lags), names)
    assert_allclose(found, np.sqrt((bread @ meat @ bread).diagonal()), 2e-3)
