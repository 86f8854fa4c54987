"""The textbook estimates: coin, Poisson, Exponential and Normal. A boundary, and a bias."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pointfit as pf

counts, waits = np.array([2, 0, 3, 1, 4]), np.array([0.4, 2.1, 0.9, 1.6])
heights = np.array([1.62, 1.75, 1.68, 1.81, 1.70])

with pm.Model() as coin:
    pm.Bernoulli("tosses", pm.Uniform("p"), observed=[1, 1, 0])
with pm.Model() as poisson:
    pm.Poisson("counts", pm.HalfFlat("mean"), observed=counts)
with pm.Model() as exponential:
    pm.Exponential("waits", pm.HalfFlat("rate"), observed=waits)
with pm.Model() as normal:
    pm.Normal("heights", pm.Flat("mu"), pm.math.sqrt(pm.HalfFlat("variance")), observed=heights)

textbook = [  # the model, its parameter, and the formulas for the estimate and its error
    (coin, "p", 2 / 3, np.sqrt(2 / 3 * 1 / 3 / 3)),
    (poisson, "mean", counts.mean(), np.sqrt(counts.mean() / 5)),
    (exponential, "rate", 1 / waits.mean(), 1 / waits.mean() / np.sqrt(4)),
    (normal, "variance", heights.var(), heights.var() * np.sqrt(2 / 5)),
]
figure, axes = plt.subplots(1, 4, figsize=(12, 3), sharey=True, layout="constrained")
for ax, (model, name, estimate, se) in zip(axes, textbook, strict=True):
    fit = pf.fit(model)
    print(f"{name:>8} = {fit.estimate[name].item():.4f} +- {fit.se[name].item():.4f}")
    np.testing.assert_allclose([fit.estimate[name], fit.se[name]], [estimate, se], rtol=1e-5)

    loglik = pf.likelihood(model).loglik
    grid = np.linspace(0.01, 1 if name == "p" else 4, 100) * (1 if name == "p" else estimate)
    ax.plot(grid, [np.exp(loglik({**fit.estimate, name: value}) - fit.loglik) for value in grid])
    ax.axvline(estimate, color="C1", linestyle="--")
    ax.set_xlabel(name)
axes[0].set_ylabel("likelihood, over its maximum")
(output := Path(__file__).parent / "output").mkdir(exist_ok=True)
figure.savefig(output / "closed_forms.png")

# Three heads: the maximum is on the edge, where no standard error exists. A profile still works.
heads = pf.fit(coin, data={"tosses": [1, 1, 1]})
interval = pf.profile(heads).table.loc["p"]
print(f"\n{heads}\n\nProfile interval: {interval['lower']:.3f} to {interval['upper']:g}")
assert heads.status == "boundary" and heads.estimate["p"] == 1 and np.isnan(heads.se["p"])
np.testing.assert_allclose(-3 * np.log(interval["lower"]), 1.959964**2 / 2, rtol=1e-4)

# The MLE of a variance divides by n, so on average it is (n - 1) / n of the truth.
refits = pf.bootstrap(pf.fit(normal), 500, "parametric", progressbar=False)
share = refits.draws["variance"].mean().item() / heights.var()
print(f"\nThe variance's MLE averages {share:.2f} of the truth; theory says 4/5.")
assert abs(share - 4 / 5) < 0.08
