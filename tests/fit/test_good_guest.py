"""A fit leaves the process as it found it, keeps to its limits, and can be sent elsewhere."""

import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import threadpoolctl
from numpy.testing import assert_allclose

import pointfit as pf
from pointfit.optimize.progress import quietly
from pointfit.terms import threads

SAMPLES = np.random.default_rng(0).normal(size=(8, 30))


def normal(y, name="mu"):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat(name), pm.HalfFlat("s"), observed=y)
    return model


def test_fits_in_threads_are_right_and_leave_the_settings_alone():
    def settings():
        config = pytensor.config
        return config.cxx, config.mode, list(warnings.filters), threadpoolctl.threadpool_info()

    models = list(map(normal, SAMPLES))
    pf.fit(models[0])
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(pf.fit, models))
    assert settings() == before
    assert_allclose([fit.estimate["s"] for fit in fits], SAMPLES.std(1))


def test_a_fit_hides_only_its_own_threads_warnings():
    other = threading.Thread(target=warnings.warn, args=["the user's"])
    with warnings.catch_warnings(record=True, action="always") as seen, quietly():
        warnings.warn("ours", stacklevel=1)
        other.start()
        other.join()
    assert [str(own.message) for own in seen] == ["the user's"]


class ThreadLocalBlas(threadpoolctl.LibController):
    """Like MKL, it has a limit for each thread."""

    user_api = internal_api = prefix = filepath = "blas"

    def __init__(self):
        self.limits = threading.local()

    def get_num_threads(self):
        return getattr(self.limits, "count", 64)

    def set_num_threads(self, count):
        self.limits.count = count

    def get_version(self):
        return None


def test_workers_keep_to_one_blas_thread_and_to_the_quota(monkeypatch):
    blas = ThreadLocalBlas()
    controller = threadpoolctl.ThreadpoolController._from_controllers([blas])
    monkeypatch.setattr(threads, "_blas", lambda: controller)
    monkeypatch.setattr(threads, "_allowed_cores", lambda: 2)
    both = threading.Barrier(2, timeout=30)

    def work(_):
        both.wait()
        return blas.num_threads, threading.get_ident()

    limits, workers = zip(*threads.in_parallel(work, range(8)), strict=True)
    assert set(limits) == {1} and len(set(workers)) == 2
    assert blas.num_threads == 64


def test_results_pickle_with_their_numbers():
    y = SAMPLES[0]
    fit = pf.fit(model := normal(y))
    results = pf.covariance(fit, "sandwich"), pf.profile(fit), pf.bootstrap(fit, 20)
    sandwich, profile, bootstrap = pickle.loads(pickle.dumps(results))
    assert_allclose([sandwich.se["mu"] ** 2, sandwich.matrix.iloc[0, 0]], y.var() / 30)
    pd.testing.assert_frame_equal(profile.table, results[1].table)
    assert bootstrap.draws.equals(results[2].draws) and "20 regular" in repr(bootstrap)
    for call in (lambda: profile.curves, lambda: pf.summary(profile.fit, profile, 0.5)):
        with pytest.raises(pf.ModelError, match="needs the model"):
            call()
    for before, after in zip(results, (sandwich, profile, bootstrap), strict=True):
        for own in (fit, after.fit):
            pd.testing.assert_frame_equal(pf.summary(own, after), pf.summary(fit, before))
        with pytest.raises(pf.ModelError, match="pickled"):
            pf.derive(fit, lambda mu: mu**2, after)
    with pytest.raises(pf.ModelError, match="another fit"):
        pf.summary(pf.fit(normal(SAMPLES[1])), sandwich)
    likelihood = pickle.loads(pickle.dumps(pf.likelihood(model)))
    assert_allclose(likelihood.loglik({"mu": 0, "s": 1}), -(y @ y + 30 * np.log(2 * np.pi)) / 2)


def test_what_would_not_fit_in_memory_is_refused():
    with pm.Model():
        pm.Normal("y", pm.Flat("u", shape=6000), 1, observed=np.ones(6000))
        fit = pf.fit()
    with pytest.raises(pf.ModelError, match="5,000"):
        pf.score_test(fit, {"u": 0.0})
    with pytest.raises(pf.ModelError, match="GB"):
        pf.bootstrap(fit, 10**6, "parametric")


def test_a_variable_named_draw_does_not_vanish_from_an_export():
    with pytest.raises(pf.ModelError, match="`draw`"):
        pf.to_arviz(pf.fit(normal(SAMPLES[0], "draw")))


@pytest.mark.parametrize("options", [{"backend": "numba"}, {"compile_kwargs": {}}])
def test_the_samplers_own_options_pass_through(options):
    fit = pf.fit(normal(SAMPLES[0]))
    found = pf.compare_posterior(fit, draws=20, tune=20, chains=1, progressbar=False, **options)
    assert found.idata["posterior"].sizes["draw"] == 20
