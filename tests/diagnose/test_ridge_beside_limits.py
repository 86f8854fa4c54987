"""Redundant fixed effects stay unidentified, and finite, beside those of groups with only zeros."""

import numpy as np
import pymc as pm
import pytest

import pointfit as pf


@pytest.mark.parametrize("groups", [15, 400])
@pytest.mark.parametrize("is_binary", [False, True])
def test_only_the_separated_groups_are_infinite(groups, is_binary):
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(rng.normal(-0.5, 1.2, (groups, 1))), (groups, 4))
    group, time = np.indices(y.shape).reshape(2, -1)
    with pm.Model():
        eta = pm.Flat("u", shape=groups)[group] + pm.Flat("v", shape=4)[time]
        if is_binary:
            pm.Bernoulli("y", logit_p=eta, observed=y.ravel() > 0)
        else:
            pm.Poisson("y", pm.math.exp(eta), observed=y.ravel())
        fit = pf.fit()
    assert np.array_equal(np.isneginf(fit.estimate["u"]), ~y.any(1))
    assert np.array_equal(np.isposinf(fit.estimate["u"]), y.all(1) & is_binary)
    assert np.isfinite(fit.estimate["v"]).all() and np.isnan(fit.se["v"]).all()
    assert fit.df == groups + 3
