"""Are strikes shorter in a boom? MLE, MAP and posterior for one Weibull regression.

Data: 62 strikes in US manufacturing (Kennan, 1985), public domain, as shipped with statsmodels.
"""

from pathlib import Path

import numpy as np
import pymc as pm
from scipy import optimize, stats

import pointfit as pf

# Each strike's length in days, by the unanticipated industrial production at its start.
STRIKES = {
    0.01138: [7, 9, 13, 14, 26, 29, 52, 130],
    0.02299: [9, 37, 41, 49, 52, 119],
    -0.03957: [3, 17, 19, 28, 72, 99, 104, 114, 152, 153, 216],
    -0.05467: [15, 61, 98],
    0.00535: [2, 25, 85],
    0.07427: [3, 10],
    0.0645: [1, 2, 2, 3, 3, 4, 8, 11, 22, 23, 27, 32, 33, 35, 43, 43, 44, 100],
    -0.10443: [5, 49],
    -0.007: [2, 12, 12, 21, 21, 27, 38, 42, 117],
}
days = np.concatenate(list(STRIKES.values()))
output = np.repeat(list(STRIKES), list(map(len, STRIKES.values())))

with pm.Model() as model:
    a, b, shape = pm.Normal("a", 3, 2), pm.Normal("b", 0, 10), pm.HalfNormal("shape", 2)
    pm.Weibull("days", shape, pm.math.exp(a + b * pm.Data("output", output)), observed=days)

mle = pf.fit(model, flat=True)  # the priors are dropped
print(mle, end="\n\n")

mode = pf.fit(model)  # the priors are used
print(mode, end="\n\n")

comparison = pf.compare_posterior(mode, draws=500, progressbar=False)
print(comparison, end="\n\n")

figure = pf.plot_approximation(mode, comparison)
path = Path(__file__).parent / "output" / "quickstart.png"
path.parent.mkdir(exist_ok=True)
figure.savefig(path)
print(f"Saved {path}")


def loss(t):
    return -stats.weibull_min.logpdf(days, t[2], scale=np.exp(t[0] + t[1] * output)).sum()


reference = optimize.minimize(loss, [3, 0, 1], method="Nelder-Mead", tol=1e-9).x
np.testing.assert_allclose([mle.estimate[name] for name in ("a", "b", "shape")], reference, 1e-5)
assert "fails" not in set(comparison.table["verdict"])
