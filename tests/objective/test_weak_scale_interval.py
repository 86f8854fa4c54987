"""The integral must be accurate as far as a weak scale's interval reaches."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special, stats

import pointfit as pf


def test_the_profile_of_a_small_variance_is_the_exact_one():
    y = np.repeat([[0, 0], [0, 1], [1, 1]], [10, 19, 10], axis=0)
    with pm.Model():
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), shape=(len(y), 1))
        pm.Bernoulli("y", logit_p=pm.Flat("a") + u, observed=y)
        fit = pf.fit(integrate=["u"])

    def loglik(tau):  # at a = 0, by symmetry
        same = stats.norm.expect(lambda z: special.expit(tau * z) ** 2)
        return 20 * np.log(same) + 19 * np.log(0.5 - same)

    level = 20 * np.log(10 / 39) + 19 * np.log(19 / 78) - stats.chi2.ppf(0.95, 1) / 2
    upper = optimize.brentq(lambda tau: loglik(tau) - level, 0.5, 5)
    assert pf.profile(fit, "tau").table.loc["tau", "upper"] == pytest.approx(upper, rel=1e-3)
