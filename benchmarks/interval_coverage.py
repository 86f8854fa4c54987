"""How often each kind of 95% interval covers the truth, with the model right and wrong.

Run `python benchmarks/interval_coverage.py`. It prints the table of docs/intervals.md, and fails
if an interval misses 95% by more than Monte Carlo error where theory says that it should not.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm

import pointfit as pf

METHODS = ("Wald", "Profile", "Sandwich", "Bootstrap")
REFITS = 199  # the 5th and the 195th in order are then the ends of a 95% interval
SLOPE = 0.5


def poisson_model():
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(2))
        rate = pm.math.exp(pm.Flat("intercept") + pm.Flat("slope") * x)
        pm.Poisson("y", rate, observed=pm.Data("counts", np.zeros(2, int)))
    return model


def normal_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=pm.Data("values", np.ones(2)))
    return model


def poisson_counts(n, rng, mixing=lambda n, rng: 1.0):
    x = rng.uniform(-1, 1, n)
    return {"x": x, "counts": rng.poisson(np.exp(1.5 + SLOPE * x) * mixing(n, rng))}


def overdispersed_counts(n, rng):
    """Negative binomial, with the same mean: the slope is still the Poisson model's target."""
    return poisson_counts(n, rng, lambda n, rng: rng.gamma(3, 1 / 3, n))


def normal_values(n, rng):
    return {"values": rng.standard_normal(n)}


@dataclass(frozen=True)
class Row:
    title: str
    model: Callable
    simulate: Callable
    n: int
    label: str
    truth: float
    valid: tuple[str, ...] = ()  # the methods that large-sample theory covers


RIGHT, WRONG = "Poisson slope, model right", "Poisson slope, data overdispersed"
ROWS = [
    Row(RIGHT, poisson_model, poisson_counts, 15, "slope", SLOPE),
    Row(RIGHT, poisson_model, poisson_counts, 400, "slope", SLOPE, METHODS),
    Row(WRONG, poisson_model, overdispersed_counts, 15, "slope", SLOPE),
    Row(WRONG, poisson_model, overdispersed_counts, 400, "slope", SLOPE, METHODS[2:]),
    Row("Normal sigma, model right", normal_model, normal_values, 15, "sigma", 1.0),
    Row("Normal sigma, model right", normal_model, normal_values, 400, "sigma", 1.0, METHODS),
]


def covers(row, model, rng):
    """Whether each method covers the truth in one data set. An end that is NaN is a miss."""
    fit = pf.fit(model, data=row.simulate(row.n, rng), starts=1, progressbar=False)
    sources = [
        pf.covariance(fit),
        pf.profile(fit, row.label, progressbar=False),
        pf.covariance(fit, "sandwich", progressbar=False),
        pf.bootstrap(fit, REFITS, random_seed=rng, progressbar=False),
    ]
    found = [pf.summary(fit, using, var_names=[row.label]).iloc[0] for using in sources]
    return [own["lower"] <= row.truth <= own["upper"] for own in found]


SIX_GROUPS = np.repeat(np.arange(6), [3, 4, 5, 6, 8, 10])
TEN_CLUSTERS = np.repeat(np.arange(10), [5, 8, 10, 12, 15, 20, 25, 35, 50, 70])


def grouped_model(groups, has_effects):
    with pm.Model() as model:
        mu = pm.Flat("intercept") + pm.Flat("slope") * pm.Data("x", np.arange(len(groups)) / 9)
        if has_effects:
            mu += pm.Normal("u", 0, pm.HalfFlat("tau"), shape=int(groups.max()) + 1)[groups]
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=pm.Data("values", np.ones(len(groups))))
    return model


def grouped_values(groups, x, rng):
    noise = rng.standard_normal(groups.max() + 1)[groups] + rng.standard_normal(len(groups))
    return {"x": x, "values": SLOPE * x + noise}


def reml_intervals(model, rng):
    """Three of the six groups are treated."""
    data = grouped_values(SIX_GROUPS, SIX_GROUPS % 2 * 1.0, rng)
    options = {"data": data, "starts": 1, "progressbar": False}
    fits = [
        pf.fit(model, integrate=names, **options) for names in (["u"], ["u", "intercept", "slope"])
    ]
    return [pf.summary(fit, var_names="slope") for fit in fits]


def jackknife_intervals(model, rng):
    """The covariate is correlated within clusters, as the noise is, and the model ignores that."""
    x = rng.standard_normal(10)[TEN_CLUSTERS] + rng.standard_normal(len(TEN_CLUSTERS))
    fit = pf.fit(model, data=grouped_values(TEN_CLUSTERS, x, rng), starts=1, progressbar=False)
    sources = (pf.covariance(fit, kind, TEN_CLUSTERS) for kind in ("sandwich", "jackknife"))
    return [pf.summary(fit, using, var_names="slope") for using in sources]


FEW_GROUPS = {
    "6 groups of 3 to 10 rows": (SIX_GROUPS, reml_intervals, "maximum likelihood, z", "REML, t"),
    "10 clusters of 5 to 70 rows": (TEN_CLUSTERS, jackknife_intervals, "sandwich", "jackknife"),
}
FEW_GROUPS_SLACK = 0.02  # these intervals are approximate, so they need only be near 95%


def few_groups(replicates):
    """Prints the second table, and returns its misses."""
    print("| Case | Large-sample interval | Small-sample interval |\n| --- | ---: | ---: |")
    misses = []
    for title, (groups, intervals, usual, small) in FEW_GROUPS.items():
        model, rng = grouped_model(groups, intervals is reml_intervals), np.random.default_rng(0)
        ends = np.array(
            [
                [own[["lower", "upper"]].iloc[0] for own in intervals(model, rng)]
                for _ in range(replicates)
            ]
        )
        shares = np.mean((ends[..., 0] <= SLOPE) & (ends[..., 1] >= SLOPE), axis=0)
        print(f"| {title} | {usual}: {shares[0]:.1%} | {small}: **{shares[1]:.1%}** |", flush=True)
        if abs(shares[1] - 0.95) > FEW_GROUPS_SLACK:
            misses.append(f"{small} covers {shares[1]:.1%} with {title}")
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--few-groups", action="store_true", help="print the other table")
    replicates = (arguments := parser.parse_args()).replicates
    if arguments.few_groups:
        sys.exit("\n".join(few_groups(replicates)) or None)
    error, misses = np.sqrt(0.95 * 0.05 / replicates), []
    print(f"| Case | n | {' | '.join(METHODS)} |\n| --- |{' ---: |' * (len(METHODS) + 1)}")
    for seed, row in enumerate(ROWS):
        model, rng = row.model(), np.random.default_rng(seed)
        shares = np.mean([covers(row, model, rng) for _ in range(replicates)], axis=0)
        cells = []
        for method, share in zip(METHODS, shares, strict=True):
            cells.append(f"**{share:.1%}**" if method in row.valid else f"{share:.1%}")
            # Three standard errors, since ten cells are checked at once.
            if method in row.valid and abs(share - 0.95) > 3 * error:
                misses.append(f"{method} covers {share:.1%} in {row.title}, n = {row.n}")
        print(f"| {row.title} | {row.n} | {' | '.join(cells)} |", flush=True)
    print(f"\n{replicates:,} replicates a row; the Monte Carlo standard error is {error:.2%}.")
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
