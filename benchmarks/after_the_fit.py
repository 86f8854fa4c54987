"""What each step from a fit to a table costs, in fits of the same model, at two sizes.

Run `python benchmarks/after_the_fit.py`. The times are CPU seconds of a second call.
"""

import time
import warnings
from functools import partial

import bambi
import numpy as np
import pandas as pd
from scipy import special
from timing import header, row

import pointfit as pf


def frame(rows):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, 6)), columns=[f"x{i}" for i in range(6)])
    data["a"], data["b"] = rng.choice(list("pqrs"), rows), rng.choice(["no", "yes"], rows)
    data["g"] = rng.integers(max(rows // 100, 15), size=rows)
    eta = data["x0"] - data["x1"] + (data["a"] == "q")
    data["y"] = eta + rng.normal(size=rows)[data["g"]] + rng.normal(size=rows)
    data["d"], data["w"] = rng.binomial(1, special.expit(eta)), rng.uniform(1, 9, rows)
    return data


def cpu_seconds(function):
    function()
    began = time.process_time()
    function()
    return time.process_time() - began


def steps(fit, data):
    return {
        "anova": lambda: pf.anova(fit),
        "marginal_means, pairwise": lambda: pf.marginal_means(fit, "a", "pairwise"),
        "marginal_effects": lambda: pf.marginal_effects(fit, ["x0", "b"]),
        "predict, 100 new rows": lambda: pf.predict(fit, data[:100]),
        "jackknife, own units": lambda: pf.covariance(fit, "jackknife", progressbar=False),
        "jackknife, 10 clusters": lambda: pf.covariance(
            fit, "jackknife", data["g"] % 10, progressbar=False
        ),
        "influence": lambda: pf.influence(fit),
        "quantile residuals": lambda: pf.residuals(fit),
        "Pearson residuals": lambda: pf.residuals(fit, "pearson"),
        "simulate, 100 draws": lambda: pf.simulate(fit, 100),
        "table": lambda: pf.table({"fit": fit}),
    }


def main():
    warnings.simplefilter("ignore")
    terms, columns = "x0 + x1 + x2 + x3 + x4 + x5 + a*b", {}
    for rows in (300, 100_000):
        data = frame(rows)
        cases = {
            "logistic": (bambi.Model(f"d ~ {terms}", data, family="bernoulli"), {"flat": True}),
            "REML": (bambi.Model(f"y ~ {terms} + (1|g)", data), {"reml": True}),
        }
        for name, (model, options) in cases.items():
            run = partial(pf.fit, model, progressbar=False, **options)
            seconds, own = cpu_seconds(run), steps(run(), data)
            ratios = {step: f"{cpu_seconds(call) / seconds:.2g}" for step, call in own.items()}
            columns[f"{name}, {rows:,} rows"] = {"the fit, in seconds": f"{seconds:.2g}", **ratios}
    header("Step", *columns)
    for step, cells in pd.DataFrame(columns).iterrows():
        row(step, *cells)


if __name__ == "__main__":
    main()
