"""What the benchmarks share: data in raw units, timing, and Markdown rows."""

import gc
import time
import tracemalloc

import numpy as np


def raw_design(rng, rows, columns):
    """An intercept and correlated columns in mixed units; also a predictor with unit spread."""
    Z = rng.standard_normal((rows, columns))
    Z += 0.7 * rng.standard_normal((rows, 1))
    slopes = rng.normal(size=(columns, 5))
    slopes[0] = 0
    signals = Z @ slopes
    units = 10 ** rng.uniform(-2, 3, columns)
    Z += rng.uniform(-4, 4, columns)
    Z *= units
    Z[:, 0] = 1
    return Z, signals / signals.std(0)


def timed(function, repeats=1):
    """The result and the shortest of several wall-clock times."""
    best = np.inf
    for _ in range(repeats):
        gc.collect()
        began = time.perf_counter()
        result = function()
        best = min(best, time.perf_counter() - began)
    return result, best


def peak_megabytes(function):
    """The most memory that a call holds at once, beyond what was held before it."""
    gc.collect()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak // 10**6


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def verdict(ratio, target):
    return f"{ratio:.3g}x (target {target:g}x){'' if ratio >= target else ' MISSED'}"
