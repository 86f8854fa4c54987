"""`sample_posterior` beside nutpie, by the time for each effective draw from a declared model.

    python benchmarks/posterior.py [--all] [--keep FILE] [--reference FOLDER] [NAME ...]

Each tool runs in a new process with empty caches, and our time includes the fit. The effective
draws are the least bulk ESS among the free variables. `--all` adds the large cases and those that
fall back to NUTS. `--keep` stores nutpie's figures and reuses them. `--reference` takes the cases
from a folder that has `models.py` and `cases/NAME/data.csv`.

nutpie has 4 chains of 1,000 + 1,000 iterations. Where that is slow it is cut short, in its favour:

- On 100,000 rows it runs 100 + 100. The rest are charged at the gradients of an iteration after
  tuning, so its costly first iterations count once. Its mean ESS is scaled up, not its least.
- On a reference case it is stopped after 5 s of sampling, and credited with 4,000 effective draws.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from posterior_cases import mixed, regression, shrinkage, skewed_rates
from timing import header, row, verdict

# By name: the model, and the target ratio.
CASES = {
    "logistic 500 x 10": (partial(regression, "logistic", 500, 10), 30),
    "negbin 500 x 10": (partial(regression, "negbin", 500, 10), 30),
    "logistic 5,000 x 10": (partial(regression, "logistic", 5000, 10), 30),
    "negbin 5,000 x 10": (partial(regression, "negbin", 5000, 10), 30),
    "poisson, 300 effects": (partial(mixed, "poisson", 300), 3),
    "logistic, 300 effects": (partial(mixed, "logistic", 300), 3),
    "logistic 100,000 x 10": (partial(regression, "logistic", 100_000, 10), 30),
    "negbin 100,000 x 10": (partial(regression, "negbin", 100_000, 10), 30),
    "poisson, 5,000 effects": (partial(mixed, "poisson", 5000, each=5), 3),
    "logistic, 5,000 effects": (partial(mixed, "logistic", 5000, each=5), 3),
    "NUTS: 250 skewed rates": (partial(skewed_rates, 250), 1),
    "NUTS: logistic 2,000 x 400": (partial(regression, "logistic", 2000, 400), 1),
    "NUTS: shrinkage 200 x 100": (partial(shrinkage, 200, 100), 1),
}
USUAL = list(CASES)[:6]
LONG, SHORT = [name for name in CASES if "100,000" in name], 100  # and nutpie's iterations there
PATIENCE = 5  # seconds of sampling on a reference case, after which nutpie is stopped
MOST_ELEMENTS = 300  # of a variable, whose ESS is computed


def declared(name, reference):
    if not reference:
        return CASES[name][0]()
    import pandas as pd

    sys.path.insert(0, reference)
    data = pd.read_csv(Path(reference, "cases", name, "data.csv"))
    return getattr(__import__("models"), name)(data), {"integrate": "auto"}


def effective_draws(model, tree):
    from arviz_stats.base import array_stats

    arrays = [tree.posterior[rv.name].values for rv in model.free_RVs]
    flat = [a.reshape(*a.shape[:2], -1)[..., :MOST_ELEMENTS] for a in arrays]
    return array_stats.ess(np.moveaxis(np.concatenate(flat, -1), -1, 0))


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def by_pointfit(name, reference):
    import pointfit as pf

    model, options = declared(name, reference)
    gc.collect()  # of what the imports left, as before every timing here
    began = clocks()
    try:
        tree = pf.sample_posterior(pf.fit(model, progressbar=False, **options), progressbar=False)
    except pf.ModelError as error:
        return {"refusal": str(error)}
    return {"seconds": list(clocks() - began), "ess": effective_draws(model, tree).min()}


def by_nutpie(name, reference):
    import nutpie

    model, count = declared(name, reference)[0], SHORT if name in LONG else 1000
    gc.collect()
    began = clocks()
    compiled = nutpie.compile_pymc_model(model)
    ready = clocks()
    options = {"chains": 4, "seed": 0, "progress_bar": False, "blocking": False}
    running = nutpie.sample(compiled, tune=count, draws=count, **options)
    try:
        tree = running.wait(timeout=PATIENCE if reference else None)
    except TimeoutError:
        seconds = clocks() - began
        running.cancel()
        return {"seconds": list(seconds), "ess": 4000, "stopped": True}
    sampling, ess = clocks() - ready, effective_draws(model, tree)
    tuning, drawing = (
        int(tree[g]["n_steps"].sum()) for g in ("warmup_sample_stats", "sample_stats")
    )
    sampling *= 1 + (2000 - 2 * count) / count * drawing / (tuning + drawing)
    ess = ess.mean() * 1000 / count if name in LONG else ess.min()
    return {"seconds": list(ready - began + sampling), "ess": ess, "stopped": False}


def in_new_process(tool, name, reference):
    with tempfile.TemporaryDirectory() as empty:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={empty}", "NUMBA_CACHE_DIR": empty}
        command = [sys.executable, __file__, "--tool", tool, "--reference", reference, name]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--reference", default="")
    parser.add_argument("--tool", help=argparse.SUPPRESS)
    given = parser.parse_args()
    reference = given.reference
    if given.tool:
        run = by_nutpie if given.tool == "nutpie" else by_pointfit
        print(json.dumps(run(given.names[0], reference)))
        return
    usual = list(CASES) if given.all else USUAL
    names = given.names or (sorted(os.listdir(Path(reference, "cases"))) if reference else usual)
    kept = json.loads(given.keep.read_text()) if given.keep and given.keep.exists() else {}
    header("Case", "pointfit s", "ESS", "nutpie s", "ESS", "By the clock", "By CPU time")
    for name in names:
        ours = in_new_process("pointfit", name, reference)
        if "refusal" in ours:
            row(name, ours["refusal"])
            continue
        theirs = kept[name] = kept.get(name) or in_new_process("nutpie", name, reference)
        if given.keep:
            given.keep.write_text(json.dumps(kept))
        ratios = np.divide(theirs["seconds"], ours["seconds"]) * ours["ess"] / theirs["ess"]
        cells = [ours["seconds"][0], round(ours["ess"]), theirs["seconds"][0]]
        cells.append("stopped" if theirs["stopped"] else round(theirs["ess"]))
        cells += [verdict(ratio, 1 if reference else CASES[name][1]) for ratio in ratios]
        row(name, *cells)


if __name__ == "__main__":
    main()
