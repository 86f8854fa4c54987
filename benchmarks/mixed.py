"""Random effects beside glmmTMB and lme4: `python benchmarks/mixed.py`, with Rscript on PATH."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import special
from timing import header, peak_megabytes, row, timed, verdict

import pointfit as pf

SCRIPT = Path(__file__).with_suffix(".R")


def r(*arguments):
    output = subprocess.check_output(["Rscript", SCRIPT, *arguments], stderr=subprocess.DEVNULL)
    return np.array(output.split(), float)


def predictor(table, columns):
    X = np.column_stack([np.ones(len(table)), table[columns]])
    return X @ pm.Flat("beta", shape=X.shape[1])


def intercepts(name, group):
    group = pd.factorize(group)[0]
    return pm.Normal(name, 0, pm.HalfFlat(f"sd_{name}"), shape=int(group.max()) + 1)[group]


def simulate(rng, rows, groups):
    table = pd.DataFrame(
        rng.normal(size=(rows, 3)) + rng.normal(size=(rows, 1)) / 2, columns=["x1", "x2", "x3"]
    )
    table["g"] = rng.integers(groups, size=rows)
    effects = rng.multivariate_normal([0, 0], [[0.36, 0.08], [0.08, 0.1]], groups)[table["g"]]
    eta = 0.5 + 0.3 * table["x1"] - 0.2 * table["x2"] + effects[:, 0]
    table["count"], table["event"] = (
        rng.poisson(np.exp(eta)),
        1 * (rng.random(rows) < special.expit(eta)),
    )
    table["spread"] = rng.poisson(
        np.exp(eta + effects[:, 1] * table["x1"]) * rng.gamma(3, 1 / 3, rows)
    )
    table["x2"], table["x3"] = 40 + 10 * table["x2"], table["x3"] / 20
    return table


def poisson(table):
    pm.Poisson(
        "y",
        pt.exp(predictor(table, ["x1", "x2", "x3"]) + intercepts("u", table["g"])),
        observed=table["count"],
    )


def logistic(table):
    pm.Bernoulli(
        "y",
        logit_p=predictor(table, ["x1", "x2", "x3"]) + intercepts("u", table["g"]),
        observed=table["event"],
    )


def slopes(table):
    chol, _, _ = pm.LKJCholeskyCov("L", n=2, eta=1, sd_dist=pm.Exponential.dist(1))
    u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(table["g"].max() + 1, 2))[
        table["g"].to_numpy()
    ]
    eta = predictor(table, ["x1", "x2", "x3"]) + u[:, 0] + u[:, 1] * table["x1"].to_numpy()
    pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=pm.HalfFlat("alpha"), observed=table["spread"])


def crossed(table):
    mean = predictor(table, ["service"]) + intercepts("u", table["s"]) + intercepts("v", table["d"])
    pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=table["y"])


def ours(declare, table):
    with pm.Model() as model:
        declare(table)
    effects = [name for name in ("u", "v") if name in model.named_vars]
    return timed(
        lambda: pf.fit(model, flat=True, integrate=effects, quadrature=1, progressbar=False)
    )


def against_r(folder, rng):
    path, fixed = f"{folder}/rows.csv", "~ x1 + x2 + x3"
    r("export", path)
    table = simulate(rng, 100_000, 5000)
    cases = [
        (
            "Poisson, 100,000 rows, 5,000 intercepts",
            poisson,
            table,
            f"count {fixed} + (1|g)",
            "poisson",
            {"glmmTMB": 10},
        ),
        (
            "Logistic, the same",
            logistic,
            table,
            f"event {fixed} + (1|g)",
            "binomial",
            {"glmmTMB": 10},
        ),
        (
            "Negative binomial, 50,000 rows, 2,000 slopes",
            slopes,
            simulate(rng, 50_000, 2000),
            f"spread {fixed} + (x1|g)",
            "nbinom2",
            {"glmmTMB": 5},
        ),
        (
            "InstEval, 4,100 crossed",
            crossed,
            pd.read_csv(path),
            "y ~ service + (1|s) + (1|d)",
            "gaussian",
            {"glmmTMB": 2, "lmer": 1},
        ),
    ]
    header("Model", "pointfit (first)", "Peer", "Its time", "Ratio")
    for name, declare, table, formula, family, targets in cases:
        (fit, first), (_, second) = ours(declare, table), ours(declare, table)
        table.to_csv(path, index=False)
        for tool, target in targets.items():
            took, loglik, *errors = r(tool, formula, family, path)
            assert fit.status == "regular" and -1e-4 < fit.loglik - loglik < 0.01
            np.testing.assert_allclose(fit.se["beta"], errors, rtol=5e-3)
            best = min(first, second)
            row(name, f"{best:.3g} ({first:.3g})", tool, took, verdict(took / best, target))


def scaling(rng):
    header("Poisson", "Seconds", "Peak extra memory (MB)")
    for rows in (100_000, 1_000_000):
        table = simulate(rng, rows, rows // 10)
        seconds = min(ours(poisson, table)[1] for _ in range(2))
        peak = peak_megabytes(partial(ours, poisson, table))
        row(f"{rows:,} rows, {rows // 10:,} groups", seconds, peak)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        against_r(folder, np.random.default_rng(1))
    print()
    scaling(np.random.default_rng(2))
