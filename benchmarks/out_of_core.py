"""Fits a logistic regression from Parquet with pointfit and with dask-glm, on Dask's threads.

Run `python benchmarks/out_of_core.py`; it writes 3.3 GB to a temporary folder, and `--rows` makes
that smaller. Each fit has a process of its own, so that peak memory is its own, imports included.
The programs take turns, and the table has each one's fastest time and highest peak.
The run fails unless every answer is within a millionth of a standard error of the maximum, which
is checked by a score computed with NumPy alone.
"""

import argparse
import gc
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from scipy import special
from threadpoolctl import threadpool_limits

COLUMNS = [f"x{j}" for j in range(20)]
BETA = np.resize([0.4, -0.3, 0.2], len(COLUMNS))
FILE_ROWS = 200_000
ACCURACY = 1e-6  # standard errors

rows_read = []


def write(folder, rows):
    """An intercept and correlated covariates, one of which drifts from file to file."""
    for number, first in enumerate(range(0, rows, FILE_ROWS)):
        rng, count = np.random.default_rng(number), min(FILE_ROWS, rows - first)
        X = rng.standard_normal((count, len(COLUMNS))) + 0.5 * rng.standard_normal((count, 1))
        X[:, 0], X[:, 1] = 1, np.arange(first, first + count) * 4 / rows - 2
        frame = pd.DataFrame(X, columns=COLUMNS).assign(y=rng.binomial(1, special.expit(X @ BETA)))
        frame.to_parquet(
            folder / f"{number:05}.parquet", index=False, compression=None, use_dictionary=False
        )


def counted(partition):
    rows_read.append(len(partition))
    return partition


def read(folder):
    frame = dd.read_parquet(folder)
    return frame.map_partitions(counted, meta=frame._meta)


def with_pointfit():
    import pymc as pm
    import pytensor.link.c.exceptions  # noqa: F401  find_MAP imports it, and setuptools with it

    import pointfit as pf

    def fit(folder, lengths):
        frame = read(folder)
        with pm.Model():
            X, y = pm.Data("X", np.zeros((5, len(COLUMNS)))), pm.Data("y", np.zeros(5, int))
            pm.Bernoulli("outcome", logit_p=X @ pm.Flat("beta", shape=len(COLUMNS)), observed=y)
            found = pf.fit(data={"X": frame[COLUMNS], "y": frame["y"]}, progressbar=False)
        return found.estimate["beta"].values

    return fit


def with_dask_glm():
    from dask_glm import algorithms

    def fit(folder, lengths):
        # One array for both, with its lengths given, so that no file is read twice in a step.
        both = read(folder).to_dask_array(lengths=lengths, meta=np.empty((0, 0)))
        X, y = both[:, :-1], both[:, -1]
        # Newton is its solver with the fewest passes. The error after its last step is about the
        # square of that step, so a loose tolerance is accurate enough and spares it a pass.
        # BLAS threads would only contend with Dask's.
        with threadpool_limits(1, "blas"):
            return algorithms.newton(X, y, normalize=False, tol=1e-5)

    return fit


PROGRAMS = {
    "pointfit": with_pointfit,
    "dask-glm, Newton, one BLAS thread a task": with_dask_glm,
}


def measure(name, folder, lengths):
    fit, process, peak, done = PROGRAMS[name](), psutil.Process(), 0, threading.Event()

    # Imports are not timed: Dask's of its Parquet reader, nor the collection that they make due.
    dd.read_parquet(folder).head()
    gc.collect()

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    began, cpu = time.perf_counter(), time.process_time()
    beta = fit(folder, lengths)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    done.set()
    return np.asarray(beta), seconds, cpu, sum(rows_read) / sum(lengths), peak


def distance_from_maximum(folder, beta):
    """The length of the Newton step, in standard errors."""
    score, information = 0.0, 0.0
    for path in sorted(folder.iterdir()):
        frame = pd.read_parquet(path)
        X, y = frame[COLUMNS].to_numpy(), frame["y"].to_numpy()
        p = special.expit(X @ beta)
        score, information = score + (y - p) @ X, information + (X.T * (p * (1 - p))) @ X
    return float(np.sqrt(score @ np.linalg.solve(information, score)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = options.rows
    lengths = tuple(min(FILE_ROWS, rows - first) for first in range(0, rows, FILE_ROWS))
    print(f"Logistic regression, {rows:,} x {len(COLUMNS)}, in {len(lengths)} Parquet files\n")
    print(
        "| Program | Seconds | CPU seconds | Passes | Peak memory, GB | Error, in se | Time ratio |"
    )
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as name:
        folder, ours = Path(name), None
        write(folder, rows)
        runs = {program: [] for program in PROGRAMS}
        for program in [*PROGRAMS] * options.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs[program].append(pool.submit(measure, program, folder, lengths).result())
        for program, own in runs.items():
            beta, seconds, cpu, passes, _ = min(own, key=lambda run: run[1])
            peak = max(run[-1] for run in own)
            error, ours = distance_from_maximum(folder, beta), ours or seconds
            print(
                f"| {program} | {seconds:.1f} | {cpu:.1f} | {passes:.3g} | {peak / 1e9:.2f} "
                f"| {error:.0e} | {seconds / ours:.2f} |",
                flush=True,
            )
            if not error < ACCURACY:
                raise SystemExit(f"{program} stopped {error:.1e} standard errors from the maximum.")


if __name__ == "__main__":
    main()
