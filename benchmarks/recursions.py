"""Time series and ODEs beside their specialists: python benchmarks/recursions.py [SECTION ...].

`first` times first fits with their errors, each in a new process with empty compile caches.
`length` times GARCH and a Kalman filter on ever longer series. `starts` counts how often a
Lotka-Volterra fit reaches the best maximum.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import statsmodels.api as sm
from arch import arch_model
from scipy import integrate, optimize, signal
from timing import header, row, timed

import pointfit as pf

RATES, FIRST, TIMES = np.array([0.6, 0.03, 0.8, 0.025]), [30.0, 4.0], np.arange(1.0, 21)


def scan(*arguments, **options):
    return pytensor.scan(*arguments, return_updates=False, **options)


def kalman(rng, steps):
    y = signal.lfilter([1, 0.3], [1, -0.8], rng.normal(size=steps))
    phi, theta = pm.Uniform("phi", -1, 1), pm.Uniform("theta", -1, 1)
    transition, loading = pt.stack([pt.stack([phi, 1]), pt.zeros(2)]), pt.stack([1, theta])
    noise = pm.HalfFlat("variance") * pt.outer(loading, loading)

    def step(y, state, covariance, transition, noise):
        gain = covariance[:, 0] / covariance[0, 0]
        spread = transition @ (covariance - pt.outer(gain, covariance[0])) @ transition.T + noise
        return transition @ (state + gain * (y - state[0])), spread, state[0], covariance[0, 0]

    initial = [pt.zeros(2), pt.linalg.solve_discrete_lyapunov(transition, noise), None, None]
    *_, mean, variance = scan(step, [pt.as_tensor(y)], initial, [transition, noise])
    pm.Normal("y", mean, pt.sqrt(variance), observed=y)
    return lambda: sm.tsa.SARIMAX(y, order=(1, 0, 1)).fit(disp=0, cov_type="approx").llf


def switching(rng, steps):
    y = rng.normal(np.array([0, 2.5])[np.cumsum(rng.random(steps) < 0.05) % 2])
    moves = pm.Dirichlet("moves", np.ones((2, 2)))
    means = pm.Flat("means", shape=2, initval=[0, 1])
    density = pm.logp(pm.Normal.dist(means, pm.HalfFlat("sigma")), y[:, None])
    steady = pt.stack([moves[1, 0], moves[0, 1]])
    forward = scan(
        lambda now, last, moves: now + pt.logsumexp(last[:, None] + moves, 0),
        [density],
        [pt.log(steady / steady.sum())],
        [pt.log(moves)],
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))
    return lambda: sm.tsa.MarkovRegression(y, 2).fit().llf


def garch(rng, steps):
    y, variance = rng.normal(size=steps), 1.0
    for t in range(steps):
        y[t] *= variance**0.5
        variance = 0.1 + 0.1 * y[t] ** 2 + 0.8 * variance
    omega, alpha, beta = pm.HalfFlat("omega"), pm.Uniform("alpha"), pm.Uniform("beta")
    first = pt.sqrt(omega + alpha + beta)
    pm.GARCH11("y", omega=omega, alpha_1=alpha, beta_1=beta, initial_vol=first, observed=y)

    def peer():
        fit = arch_model(y, mean="Zero").fit(disp=False, backcast=1.0, cov_type="classic")
        return fit.loglikelihood + 0 * fit.std_err.sum()

    return peer


def predation(y, t, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]


def lotka_volterra(rng, _):
    def solved(p):
        return np.log(integrate.odeint(predation, FIRST, [0, *TIMES], (p,), rtol=1e-10)[1:])

    y = solved(RATES) + rng.normal(0, 0.2, (len(TIMES), 2))
    rates = pm.HalfFlat("rates", shape=4, initval=1.1 * RATES)
    solution = pm.ode.DifferentialEquation(predation, TIMES, n_states=2, n_theta=4)(FIRST, rates)
    pm.Normal("y", pt.log(solution), pm.HalfFlat("sigma"), observed=y)

    def peer():
        best = optimize.least_squares(lambda p: (solved(p) - y).ravel(), 1.1 * RATES, x_scale=RATES)
        return -y.size / 2 * (1 + np.log(4 * np.pi * best.cost / y.size))

    return peer


CASES = {
    "ARMA(1, 1) by a Kalman filter": (kalman, "SARIMAX", (1000, 100_000)),
    "Markov switching": (switching, "MarkovRegression", (2000, 100_000)),
    "GARCH(1, 1)": (garch, "arch", (5000, 1_000_000)),
    "Lotka-Volterra by pm.ode": (lotka_volterra, "least_squares", (len(TIMES),)),
}


def built(case, steps):
    with pm.Model() as model:
        return model, case(np.random.default_rng(0), steps)


def fitted(model, **options):
    fit = pf.fit(model, flat=True, progressbar=False, **options)
    pf.summary(fit)
    return fit.loglik


def measure(name, steps):
    model, peer = built(CASES[name][0], steps)
    (ours, first), (_, again) = timed(lambda: fitted(model)), timed(lambda: fitted(model))
    theirs, seconds = timed(peer)
    print(json.dumps([first, again, seconds, ours - theirs]))


def first():
    header("Model", "Steps", "First fit", "Again", "Specialist", "Its time", "Log-likelihood gain")
    for name, (_, peer, lengths) in CASES.items():
        for steps in lengths:
            with tempfile.TemporaryDirectory() as cache:
                empty = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
                command = [sys.executable, __file__, "--measure", name, str(steps)]
                ours, again, theirs, gain = json.loads(
                    subprocess.check_output(command, env=os.environ | empty)
                )
            row(name, f"{steps:,}", ours, again, peer, theirs, gain)


def length():
    lengths = (20_000, 200_000, 2_000_000)
    header("Steps", *(f"{steps:,}" for steps in lengths))
    for name, (case, _, _) in list(CASES.items())[:3]:
        fitted(built(case, 1000)[0])
        models = (built(case, steps)[0] for steps in lengths)
        row(name, *(timed(lambda model=model: fitted(model))[1] for model in models))


def starts():
    model, peer = built(lotka_volterra, 0)
    guesses, best = RATES * 3 ** np.random.default_rng(1).uniform(-1, 1, (50, 4)), peer()
    reached = sum(fitted(model, initvals={"rates": rates}) > best - 0.01 for rates in guesses)
    print(f"{reached} of 50 starts within a factor of three reach the best maximum")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        for section in sys.argv[1:] or ("first", "length", "starts"):
            {"first": first, "length": length, "starts": starts}[section]()
            print()
