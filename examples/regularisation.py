"""Overfitting and its cure. A Gaussian prior is ridge, a Laplace prior is the lasso, and Adam
with an L2 penalty finds the same MAP, which AdamW's decoupled decay does not."""

from pathlib import Path

import numpy as np
import pymc as pm
from sklearn.linear_model import Lasso, Ridge

import pointfit as pf

rng = np.random.default_rng(0)
n, size = 30, 24
features = rng.normal(size=(1000, size))
responses = features[:, :3] @ [1.5, -1.0, 0.8] + rng.normal(size=1000)  # only three matter
X, y = features[:n], responses[:n]


def regression(prior, scale):
    with pm.Model() as model:
        beta = prior("beta", 0, pm.Data("scale", scale), shape=size)
        pm.Normal("y", X @ beta, 1, observed=y)
    return model


gaussian, laplace = regression(pm.Normal, 0.4), regression(pm.Laplace, 0.15)
fits = {"MLE": pf.fit(gaussian, flat=True), "ridge": pf.fit(gaussian), "lasso": pf.fit(laplace)}
beta = {name: fit.estimate["beta"].values for name, fit in fits.items()}
held_out = {}
for name, own in beta.items():
    errors = (features @ own - responses) ** 2
    held_out[name] = errors[n:].mean()
    print(f"{name:>5}: squared error {errors[:n].mean():.2f} fitted, {held_out[name]:.2f} held out")
assert held_out["lasso"] < held_out["ridge"] < held_out["MLE"]

ridge = Ridge(alpha=1 / 0.4**2, fit_intercept=False).fit(X, y)
lasso = Lasso(alpha=1 / (0.15 * n), fit_intercept=False, tol=1e-12).fit(X, y)
np.testing.assert_allclose(beta["ridge"], ridge.coef_, atol=1e-6)
np.testing.assert_allclose(beta["lasso"], lasso.coef_, atol=1e-6)
assert np.array_equal(beta["lasso"] == 0, lasso.coef_ == 0)  # the zeros are exact

path = {scale: pf.fit(laplace, data={"scale": scale}) for scale in np.geomspace(0.015, 2, 12)}
(output := Path(__file__).parent / "output").mkdir(exist_ok=True)
pf.plot_path(path, xlabel="scale of the Laplace prior").savefig(output / "lasso_path.png")

# A mini-batch's score, scaled up to n rows, is on average the full score.
score = pf.likelihood(gaussian).score
point = {"beta": rng.normal(size=size)}
batches = [n / 5 * score(point, rows)["beta"] for rows in rng.permutation(n).reshape(-1, 5)]
np.testing.assert_allclose(np.mean(batches, axis=0), score(point)["beta"])


def adam(l2=0.0, decay=0.0, steps=600):
    w, mean, square = np.zeros((3, size))
    for t in range(1, steps + 1):
        gradient = l2 * w - score({"beta": w})["beta"].values
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        step = mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
        w = w - 0.05 * (1 - t / steps) * (step + decay * w)
    return w


# AdamW's decay is not divided by each weight's gradient scale, so no one strength makes it ridge.
with_l2 = np.abs(adam(l2=1 / 0.4**2) - beta["ridge"]).max()
decoupled = min(np.abs(adam(decay=d) - beta["ridge"]).max() for d in (0.3, 1.0, 3.0, 1 / 0.4**2))
print(f"Largest gap from the MAP: Adam with L2 {with_l2:.1e}, best AdamW {decoupled:.1e}")
assert with_l2 < 1e-5 and decoupled > 0.03
