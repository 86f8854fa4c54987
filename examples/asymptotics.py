"""Fisher information and asymptotic normality, by simulation. Under a wrong model the fit goes to
the KL projection of the truth, and only the sandwich's intervals cover it."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pointfit as pf

rng = np.random.default_rng(0)
n, repeats, rate = 400, 200, 2.0
with pm.Model() as model:
    pm.Exponential("y", pm.HalfFlat("rate"), observed=np.ones(n))


def study(draw):
    """For each simulated data set: the estimate, and whether each interval covers `rate`."""
    for _ in range(repeats):
        fit = pf.fit(model, data={"y": draw()}, starts=1)
        wald, sandwich = (
            pf.summary(fit, using).loc["rate"] for using in (None, pf.covariance(fit, "sandwich"))
        )
        yield wald["estimate"], *(own["lower"] < rate < own["upper"] for own in (wald, sandwich))


# The Exponential closest in KL to any law has that law's mean, so both truths project onto `rate`.
truths = {
    "right model": lambda: rng.exponential(1 / rate, n),
    "wrong model": lambda: rng.gamma(0.25, 4 / rate, n),
}
information = pf.likelihood(model).information({"rate": rate}).loc["rate", "rate"]
np.testing.assert_allclose(information, n / rate**2)

figure, axes = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
found, grid = {}, np.linspace(-6, 6, 200)
for ax, (name, draw) in zip(axes, truths.items(), strict=True):
    runs = found[name] = pd.DataFrame(study(draw), columns=["estimate", "wald", "sandwich"])
    runs["z"] = (runs["estimate"] - rate) * np.sqrt(information)
    print(
        f"{name}: mean estimate {runs['estimate'].mean():.3f}, spread {runs['z'].std():.2f} of "
        f"Fisher's; coverage {runs['wald'].mean():.0%} Wald, {runs['sandwich'].mean():.0%} sandwich"
    )
    ax.hist(runs["z"], np.linspace(-6, 6, 31), density=True, alpha=0.5)
    ax.plot(grid, stats.norm.pdf(grid))
    ax.set(title=name, xlabel="error, in units of 1 / sqrt(information)")
(output := Path(__file__).parent / "output").mkdir(exist_ok=True)
figure.savefig(output / "asymptotics.png")

right, wrong = found.values()
assert stats.kstest(right["z"], "norm").pvalue > 0.01
assert right["wald"].mean() > 0.9
assert abs(wrong["estimate"].mean() - rate) < 0.05
assert wrong["wald"].mean() < 0.8 and wrong["sandwich"].mean() > 0.9
