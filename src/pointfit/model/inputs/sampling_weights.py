"""Sampling weights, on the one scale at which they are used."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pointfit.errors import ModelError
from pointfit.model.inputs.arguments import by_name
from pointfit.model.inputs.frames import Labelled, first_rows, read_numbers
from pointfit.numerics.types import Array

_WHAT = "`sampling_weights`"


def with_mean_one(given: object) -> object:
    """The same weights, labels and all, scaled to add up to the number of rows that have any.

    The count of observations, and the pull of a prior, are then those of the sample.
    """
    is_by_name = isinstance(given, Mapping)
    columns = {
        key: _read(own) for key, own in (by_name(given) if is_by_name else {"": given}).items()
    }
    every = np.concatenate([column.values for column in columns.values()])
    if not every.any():
        raise ModelError(f"{_WHAT} are all zero, so there are no data to fit.")
    scaled = {key: _scaled(own, every[every > 0].mean()) for key, own in columns.items()}
    return scaled if is_by_name else scaled[""]


def _read(given: object) -> Labelled:
    if hasattr(given, "__dask_graph__"):
        raise ModelError(f"{_WHAT} are not available for Dask data. Fit data that are in memory.")
    column = read_numbers(given, _WHAT)
    if column.values.ndim != 1:
        raise ModelError(f"{_WHAT} needs one number for each row, not shape {column.values.shape}.")
    if (bad := ~(np.isfinite(column.values) & (column.values >= 0))).any():
        raise ModelError(
            f"{_WHAT} must be finite and not negative, but are not in {first_rows(bad)}."
        )
    return column


def _scaled(column: Labelled, mean: float) -> Array | pd.Series:
    values, labels = column.values / mean, column.labels[0]
    return values if labels is None else pd.Series(values, labels)
