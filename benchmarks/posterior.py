"""`sample_posterior` beside nutpie, by the time for each effective draw from a declared model.

    python benchmarks/posterior.py [--all] [--keep FILE] [--reference FOLDER] [NAME ...]

Each tool runs in a new process with empty caches, and our time includes the fit. The effective
draws are the least bulk ESS among the free variables. `--all` adds the large cases, on which nutpie
runs a share of its 1,000 + 1,000 iterations, and its sampling time and ESS are scaled up. `--keep`
stores nutpie's figures and reuses them. `--reference` takes the cases from a folder that has
`models.py` and `cases/NAME/data.csv`, and also compares the verdicts with those from NUTS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from posterior_cases import mixed, regression
from timing import header, row, verdict

# By name: the model, the target ratio, and the share of its iterations that nutpie runs.
CASES = {
    "logistic 500 x 10": (partial(regression, "logistic", 500, 10), 30, 1),
    "negbin 500 x 10": (partial(regression, "negbin", 500, 10), 30, 1),
    "logistic 5,000 x 10": (partial(regression, "logistic", 5000, 10), 30, 1),
    "negbin 5,000 x 10": (partial(regression, "negbin", 5000, 10), 30, 1),
    "poisson, 300 effects": (partial(mixed, "poisson", 300), 3, 1),
    "logistic, 300 effects": (partial(mixed, "logistic", 300), 3, 1),
    "logistic 100,000 x 10": (partial(regression, "logistic", 100_000, 10), 30, 0.2),
    "negbin 100,000 x 10": (partial(regression, "negbin", 100_000, 10), 30, 0.1),
    "poisson, 5,000 effects": (partial(mixed, "poisson", 5000, each=5), 3, 0.25),
    "logistic, 5,000 effects": (partial(mixed, "logistic", 5000, each=5), 3, 0.25),
}
PATIENCE = 10  # seconds of sampling on a reference case, after which nutpie is stopped
MOST_ELEMENTS = 300  # of a variable, whose ESS is computed


def declared(name, reference):
    if not reference:
        return CASES[name][0]()
    import pandas as pd

    sys.path.insert(0, reference)
    data = pd.read_csv(Path(reference, "cases", name, "data.csv"))
    return getattr(__import__("models"), name)(data), {"integrate": "auto"}


def least_ess(model, tree):
    from arviz_stats.base import array_stats

    arrays = [tree.posterior[rv.name].values for rv in model.free_RVs]
    flat = [a.reshape(*a.shape[:2], -1)[..., :MOST_ELEMENTS] for a in arrays]
    return float(array_stats.ess(np.moveaxis(np.concatenate(flat, -1), -1, 0)).min())


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def by_pointfit(name, reference):
    import pointfit as pf

    model, options = declared(name, reference)
    began = clocks()
    try:
        tree = pf.sample_posterior(pf.fit(model, progressbar=False, **options), progressbar=False)
    except pf.ModelError as error:
        return {"refusal": str(error)}
    return {"seconds": list(clocks() - began), "ess": least_ess(model, tree)}


def by_nutpie(name, reference):
    import nutpie

    (model, options), share = declared(name, reference), 1 if reference else CASES[name][2]
    began, count = clocks(), int(1000 * share)
    compiled = nutpie.compile_pymc_model(model)
    ready = clocks()
    sample = partial(nutpie.sample, compiled, chains=4, tune=count, seed=0, progress_bar=False)
    running = sample(draws=count, blocking=False)
    try:
        tree = running.wait(timeout=PATIENCE if reference else None)
    except TimeoutError:  # it is then credited with as many effective draws as draws
        running.cancel()
        tree = None
    sampling = clocks() - ready
    ess = 4000 if tree is None else least_ess(model, tree) / share
    found = {"seconds": list(ready - began + sampling / share), "ess": ess, "stopped": tree is None}
    if reference:
        is_quick = tree is not None and sampling[1] < 2 and ess > 400
        found["verdicts"] = verdicts(model, options, sample(draws=4000) if is_quick else None)
    return found


def verdicts(model, options, trace):
    """From a long run of nutpie; where that would be slow, from NUTS whitened by the fit."""
    import pointfit as pf

    fit = pf.fit(model, progressbar=False, **options)
    nuts = {} if trace else {"method": "nuts", "draws": 1500, "tune": 200}
    try:
        return dict(pf.compare_posterior(fit, trace, progressbar=False, **nuts).table["verdict"])
    except pf.ModelError:
        return {}


def agreement(name, reference, theirs):
    """How many verdicts are equal, how many are unclear on one side, and how many are opposite."""
    import pointfit as pf

    model, options = declared(name, reference)
    fit = pf.fit(model, progressbar=False, **options)
    ours = pf.compare_posterior(fit, progressbar=False).table["verdict"]
    pairs = [{ours[label], word} for label, word in theirs.items()]
    same, opposite = sum(len(own) == 1 for own in pairs), pairs.count({"holds", "fails"})
    return f"{same} / {len(pairs) - same - opposite} / {opposite}"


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
    usual = [name for name, case in CASES.items() if given.all or case[2] == 1]
    names = given.names or (sorted(os.listdir(Path(reference, "cases"))) if reference else usual)
    kept = json.loads(given.keep.read_text()) if given.keep and given.keep.exists() else {}
    columns = ["Case", "pointfit s", "ESS", "nutpie s", "ESS", "By the clock", "By CPU time"]
    header(*columns, *["Verdicts: same / unclear / opposite"] * bool(reference))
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
        row(name, *cells, *([agreement(name, reference, theirs["verdicts"])] if reference else []))


if __name__ == "__main__":
    main()
