"""A value that is exact cancellation of absorbed terms does not beat a true maximum."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pointfit as pf
from pointfit.optimize.geometry import Geometry
from pointfit.optimize.local_maxima import LocalMaxima


def test_a_weibull_mixture_is_not_drawn_to_a_density_of_one():
    """At a log scale of 1e26 and a tiny shape, the formula of each row rounds to exactly zero."""
    rng = np.random.default_rng(0)
    y = np.exp(np.array([-1.0, 2.0])[rng.binomial(1, 0.4, 100)]) * rng.weibull(2.5, 100)
    with pm.Model():
        m = pm.Flat("m", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 2])
        w, s = pm.Dirichlet("w", np.ones(2)), pm.HalfFlat("s")
        pm.Mixture("y", w, [pm.Weibull.dist(1 / s, pt.exp(m[k])) for k in (0, 1)], observed=y)
        top = pf.fit(progressbar=False).solution("The test")
    m, w, s = (top.variable(name).estimate for name in "mws")
    expected = np.log(stats.weibull_min.pdf(y[:, None], 1 / s, scale=np.exp(m)) @ w).sum()
    np.testing.assert_allclose(top.maximum.value, expected, atol=1e-6)

    found = LocalMaxima(top.restricted)
    found.add(top.maximum)
    z = np.array([1.8e26, 61.9, -10.0, 57.8])
    with np.errstate(all="ignore"):
        value = top.restricted(z, 0).value
        assert value > expected + 50
        false = replace(top.maximum, x=z, value=value, ascent=replace(top.maximum.ascent, z=z))
        found.add(replace(false, geometry=Geometry(limits=1)))
    assert found.best is top.maximum
