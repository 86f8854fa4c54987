"""pointfit beside the specialised tools, in one run: `python benchmarks/speed.py [section ...]`.

Our time runs from a declared model to estimates and standard errors, graph building included.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import glum
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import statsmodels.api as sm
from scipy import special, stats
from sklearn import linear_model
from small_models import SMALL
from statsmodels.miscmodels.ordinal_model import OrderedModel
from timing import header, peak_megabytes, raw_design, row, timed, verdict

import pointfit as pf

warnings.simplefilter("ignore")


def ours(declare, repeats=3):
    """The fit and its best time, on a newly declared model each time, and the first time too."""
    runs = [timed(partial(pf.fit, declare(), progressbar=False)) for _ in range(repeats)]
    assert runs[0][0].status in ("regular", "nonsmooth")
    return runs[0][0], min(seconds for _, seconds in runs), runs[0][1]


def find_map(model):
    return pm.find_MAP(
        model=model,
        compute_hessian=True,
        return_inferencedata=True,
        jitter=False,
        progressbar=False,
    )


def shortfall(fit, model, found):
    """How far below our maximum find_MAP stopped, in log density."""
    point = {name: found.posterior[name].values[0, 0] for name in fit.description.parameters}
    held = pf.fit(model, fixed=point, progressbar=False)
    gap = fit.loglik - held.loglik
    assert gap > -1e-6 * (1 + abs(fit.loglik)) or fit.objective == "MAP"
    return gap


def regression(X, likelihood, width=None):
    with pm.Model() as model:
        shape = X.shape[1] if width is None else (X.shape[1], width)
        likelihood(X @ pm.Flat("beta", shape=shape))
    return model


def glms(rng):
    X, signals = raw_design(rng, 1_000_000, 50)
    options = {"solver": "newton-cholesky", "tol": 1e-8, "fit_intercept": False}
    cases = {
        "Logistic": (
            rng.random(len(X)) < special.expit(signals[:, 0]),
            lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y),
            ("binomial", linear_model.LogisticRegression(C=np.inf, **options), sm.Logit),
        ),
        "Poisson": (
            rng.poisson(np.exp(signals[:, 0] / 2)),
            lambda eta, y: pm.Poisson("y", pt.exp(eta), observed=y),
            ("poisson", linear_model.PoissonRegressor(alpha=0, **options), sm.Poisson),
        ),
    }
    header("1,000,000 x 50", "pointfit (first)", "glum", "scikit-learn", "statsmodels", "Ratio")
    for name, (y, likelihood, (family, learner, statsmodel)) in cases.items():
        fit, seconds, first = ours(lambda y=y, f=likelihood: regression(X, lambda eta: f(eta, y)))

        def with_glum(y=y, family=family):
            found = glum.GeneralizedLinearRegressor(
                family=family, alpha=0, gradient_tol=1e-6, scale_predictors=True
            ).fit(X[:, 1:], y * 1.0)
            return np.append(found.intercept_, found.coef_)

        def with_statsmodels(y=y, statsmodel=statsmodel, fit=fit):
            found = statsmodel(y * 1.0, X, check_rank=False).fit(disp=0)
            np.testing.assert_allclose(fit.se["beta"], found.bse, rtol=1e-5)
            return found.params

        times = []
        for peer in (
            with_glum,
            lambda y=y, own=learner: own.fit(X, y).coef_.ravel(),
            with_statsmodels,
        ):
            beta, took = timed(peer, 2)
            np.testing.assert_allclose((beta - fit.estimate["beta"]) / fit.se["beta"], 0, atol=0.05)
            times.append(took)
        row(name, f"{seconds:.3g} ({first:.3g})", *times, verdict(min(times) / seconds, 4))


def several_channels(rng):
    X, signals = raw_design(rng, 500_000, 20)
    counts = rng.poisson(np.exp(1 + signals[:, 0] / 2) * rng.gamma(2, 0.5, len(X)))
    classes = (signals + rng.gumbel(size=signals.shape)).argmax(1)
    grades = np.digitize(signals[:, 0] + rng.logistic(size=len(X)), [-1.5, -0.5, 0.5, 1.5])

    def negative_binomial(eta):
        pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=pm.HalfFlat("alpha"), observed=counts)

    def softmax(eta):
        pm.Categorical(
            "y", logit_p=pt.concatenate([pt.zeros((len(X), 1)), eta], 1), observed=classes
        )

    def ordinal(eta):
        cuts = pm.Flat("cuts", shape=4, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", eta, cuts, compute_p=False, observed=grades)

    # statsmodels' ordinal model needs standardised columns to converge, so it is given them.
    standard = (X[:, 1:] - X[:, 1:].mean(0)) / X[:, 1:].std(0)
    cases = {
        "Negative binomial": (
            lambda: regression(X, negative_binomial),
            lambda: sm.NegativeBinomial(counts, X, check_rank=False).fit(method="newton", disp=0),
        ),
        "Softmax, 5 classes": (
            lambda: regression(X, softmax, 4),
            lambda: sm.MNLogit(classes, X, check_rank=False).fit(disp=0),
        ),
        "Ordinal, 5 grades": (
            lambda: regression(np.ascontiguousarray(X[:, 1:]), ordinal),
            lambda: OrderedModel(grades, standard, distr="logit").fit(method="bfgs", disp=0),
        ),
    }
    header("500,000 x 20", "pointfit (first)", "statsmodels", "Ratio")
    for name, (declare, peer) in cases.items():
        fit, seconds, first = ours(declare)
        found, took = timed(peer)
        assert -1e-5 < fit.loglik - found.llf < 0.01
        row(name, f"{seconds:.3g} ({first:.3g})", took, verdict(took / seconds, 4))


def against_find_map(title, cases, target):
    header(title, "pointfit (first)", "find_MAP (first)", "Its shortfall in log density", "Ratio")
    for name, declare in cases.items():
        fit, seconds, first = ours(declare)
        (found, took), (_, again) = (timed(partial(find_map, declare())) for _ in range(2))
        row(
            name,
            f"{seconds:.3g} ({first:.3g})",
            f"{min(took, again):.3g} ({took:.3g})",
            shortfall(fit, declare(), found),
            verdict(min(took, again) / seconds, target),
        )


def no_specialist(rng):
    X, signals = raw_design(rng, 200_000, 20)
    heavy = 50 + 10 * signals[:, 0] + 5 * rng.standard_t(4, len(X))
    lives = np.exp(3 + signals[:, 0] / 2) * rng.weibull(1.5, len(X))

    def student(eta):
        pm.StudentT("y", nu=pm.HalfFlat("nu"), mu=eta, sigma=pm.HalfFlat("sigma"), observed=heavy)

    def weibull(eta):
        life = pm.Weibull.dist(pm.HalfFlat("shape"), pt.exp(eta))
        pm.Censored("y", life, lower=None, upper=30, observed=np.minimum(lives, 30))

    cases = {
        "Student-t": lambda: regression(X, student),
        "Censored Weibull": lambda: regression(X, weibull),
    }
    against_find_map("200,000 x 20", cases, 30)


def general_route(rng):
    level = np.cumsum(rng.normal(0, 0.5, 1000)) + rng.normal(size=1000)
    x = np.sort(rng.uniform(0, 10, 400))
    wave = np.sin(x) + rng.normal(0, 0.3, 400)

    def state_space():
        def kalman(y, mean, variance, noise, drift):
            total = variance + drift + noise
            gain, error = 1 - noise / total, y - mean
            return (
                mean + gain * error,
                gain * noise,
                -(pt.log(2 * np.pi * total) + error**2 / total) / 2,
            )

        with pm.Model() as model:
            scales = [pm.HalfFlat("noise") ** 2, pm.HalfFlat("drift") ** 2]
            first = [np.float64(0), np.float64(100), None]
            pm.Potential(
                "y",
                pytensor.scan(kalman, pt.as_tensor(level), first, scales, return_updates=False)[2],
            )
        return model

    def process():
        with pm.Model() as model:
            cov = pm.HalfFlat("eta") ** 2 * pm.gp.cov.Matern52(1, pm.HalfFlat("length"))
            pm.gp.Marginal(cov_func=cov).marginal_likelihood(
                "y", x[:, None], wave, pm.HalfFlat("sigma")
            )
        return model

    against_find_map(
        "General route",
        {"Kalman filter by scan, 1,000 steps": state_space, "Marginal GP, 400 points": process},
        1,
    )


def lasso(rng):
    X = rng.standard_normal((10_000, 500)) + 0.7 * rng.standard_normal((10_000, 1))
    y = X[:, :50] @ rng.normal(size=50) + rng.standard_normal(10_000)

    def declare():
        with pm.Model() as model:
            pm.Normal("y", pm.Flat("a") + X @ pm.Laplace("beta", 0, 0.01, shape=500), 1, observed=y)
        return model

    fit, seconds, first = ours(declare)
    header(
        "10,000 x 500",
        "pointfit (first)",
        "scikit-learn",
        "With its Gram option",
        "Ratio to its default",
    )
    times = []
    for gram in (False, True):
        for tolerance in 10.0 ** -np.arange(4, 15):
            peer = linear_model.Lasso(0.01, tol=tolerance, max_iter=10**6, precompute=gram)
            found, took = timed(lambda peer=peer: peer.fit(X, y))
            if np.allclose(found.coef_, fit.estimate["beta"], rtol=1e-5, atol=1e-9):
                break
        else:
            raise AssertionError("the answers differ")
        times.append(took)
    row("Lasso", f"{seconds:.3g} ({first:.3g})", *times, verdict(times[0] / seconds, 0.5))


def first_fit(name, tool):
    """Run in a new process, with an empty compile cache."""
    model = SMALL[name](np.random.default_rng(0))
    print(json.dumps(timed(lambda: pf.fit(model) if tool == "pointfit" else find_map(model))[1]))


def cold(_):
    header("First fit in a new process", "pointfit", "find_MAP", "Ratio")
    ratios = []
    for name in SMALL:
        times = []
        for tool in ("pointfit", "find_MAP"):
            with tempfile.TemporaryDirectory() as cache:
                settings = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
                command = [sys.executable, __file__, "first_fit", name, tool]
                times.append(
                    json.loads(subprocess.check_output(command, env=os.environ | settings))
                )
        ratios.append(times[1] / times[0])
        row(name, *times, verdict(ratios[-1], 1))
    row("Geometric mean", "", "", verdict(stats.gmean(ratios), 10))


def new_data(rng):
    header("500 rows, new `data=`", "pointfit", "Repeated find_MAP", "Ratio")
    likelihoods = {
        "Logistic": lambda eta, y: pm.Bernoulli("y", logit_p=eta, observed=y),
        "Negative binomial": lambda eta, y: pm.NegativeBinomial(
            "y", mu=pt.exp(eta), alpha=pm.HalfFlat("alpha"), observed=y
        ),
    }
    for name, likelihood in likelihoods.items():

        def draw(name=name):
            X = np.column_stack([np.ones(500), rng.normal(size=(500, 5))])
            counts = rng.poisson(np.exp(X[:, 1] / 2) * rng.gamma(2, 0.5, 500))
            return {"X": X, "Y": np.minimum(counts, 1) if name == "Logistic" else counts}

        with pm.Model() as model:
            data = {key: pm.Data(key, values) for key, values in draw().items()}
            likelihood(data["X"] @ pm.Flat("beta", shape=6), data["Y"])
        times = []
        for _ in range(8):
            fresh = draw()
            fit, seconds = timed(lambda m=model, d=fresh: pf.fit(m, data=d))
            pm.set_data(fresh, model=model)
            found, took = timed(lambda m=model: find_map(m))
            assert shortfall(fit, model, found) < 1e-3
            times.append((seconds, took))
        seconds, took = np.median(times[1:], axis=0)
        row(name, seconds, took, verdict(took / seconds, 20))


def scaling(rng):
    header("Logistic, 50 columns", "Seconds", "Peak extra memory (MB)", "Data (MB)")
    for rows in (400_000, 4_000_000):
        X, signals = raw_design(rng, rows, 50)
        y = rng.random(rows) < special.expit(signals[:, 0])

        def declare(X=X, y=y):
            return regression(X, lambda eta: pm.Bernoulli("y", logit_p=eta, observed=y))

        seconds, model = ours(declare)[1], declare()
        peak = peak_megabytes(partial(pf.fit, model, progressbar=False))
        row(f"{rows:,} rows", seconds, peak, X.nbytes // 10**6)


SECTIONS = [glms, several_channels, no_specialist, lasso, general_route, new_data, scaling, cold]

if __name__ == "__main__":
    if sys.argv[1:2] == ["first_fit"]:
        first_fit(*sys.argv[2:])
    for section in SECTIONS:
        if sys.argv[1:2] != ["first_fit"] and section.__name__ in (
            sys.argv[1:] or [section.__name__]
        ):
            section(np.random.default_rng(1))
            print()
