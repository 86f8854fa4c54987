"""Sweeps over every value of a partition, in blocks that stay in the processor's cache."""

from typing import Any

import numpy as np
from scipy import sparse

from pointfit.numerics.types import Array
from pointfit.objective.partitioned.recipe import Rows

_BLOCK_VALUES = 2**18
_WORD = 2**64


def _as_table(array: Any) -> Array:
    return np.asarray(array.sum(1) if sparse.issparse(array) else array).reshape(array.shape[0], -1)


def _blocks(table: Array) -> list[slice]:
    length = max(_BLOCK_VALUES // max(table.shape[1], 1), 256)
    return [slice(at, at + length) for at in range(0, len(table), length)]


def extreme_rows(array: Any) -> Array:
    """For each column, a row with its lowest value and one with its highest, or with a NaN."""
    table, found = _as_table(array), []
    for rows in _blocks(table):
        columns = np.array(table[rows].T, order="C")
        found += [rows.start + columns.argmin(1), rows.start + columns.argmax(1)]
    candidates, every = np.array(found), np.arange(table.shape[1])
    values = table[candidates, every]
    return candidates[[values.argmin(0), values.argmax(0)], every].ravel()


def fingerprint(rows: Rows) -> int:
    """A sum of each row's hash, so that the order and partitioning of the rows do not matter."""
    hashes, total = np.zeros(len(rows), np.uint64), 0
    for array in [*rows.arrays.values(), *([] if rows.weights is None else [rows.weights])]:
        table = _as_table(array)
        for block in _blocks(table):
            hashes[block] += table[block].view(f"u{table.itemsize}").sum(1, dtype=np.uint64)
            total += int(np.count_nonzero(table[block] < 0))  # two sign bits in a row cancel
        hashes ^= hashes >> np.uint64(31)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return (total + int(hashes.sum())) % _WORD


def combined(fingerprints: list[int]) -> int:
    return sum(fingerprints) % _WORD
