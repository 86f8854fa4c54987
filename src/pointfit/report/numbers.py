"""Numbers as text, for tables that are read by people."""

import math

import numpy as np
import pandas as pd

_DIGITS = 5  # significant ones in an estimate
_PLAIN = 1e-4, 1e9  # sizes between which a number needs no exponent
_SMALLEST_P = 1e-300  # below which a p-value has underflowed
_RATIOS = ("z", "t", "shift", "ratio")


def number(value: float, digits: int = _DIGITS) -> str:
    """To some significant digits, with the zeros that are among them."""
    if value == 0 or not math.isfinite(value):
        return f"{value:zg}"
    if not _PLAIN[0] <= abs(value) < _PLAIN[1]:
        return f"{value:.{digits - 1}e}"
    size = math.floor(math.log10(abs(float(f"{value:.{digits - 1}e}"))))
    return f"{value:.{max(digits - 1 - size, 0)}f}"


def _cell(column: str, value: float) -> str:
    if math.isnan(value):
        return "NaN" if column == "estimate" else ""
    if column == "p":
        return f"<{_SMALLEST_P:g}" if value < _SMALLEST_P else number(value, 3)
    if column == "df":
        return "" if math.isinf(value) else f"{value:.1f}"
    return f"{value:z.2f}" if column in _RATIOS else number(value)


def _aligned(cells: list[str], space: str) -> list[str]:
    """Padded so that the decimal points are under one another."""
    ends = [len(cell.partition(".")[0]) for cell in cells]
    left = max(ends, default=0)
    right = max((len(cell) - end for cell, end in zip(cells, ends, strict=True)), default=0)
    return [
        space * (left - end) + cell + space * (right - len(cell) + end)
        for cell, end in zip(cells, ends, strict=True)
    ]


def readable(rows: pd.DataFrame, space: str = " ") -> pd.DataFrame:
    """A table of text, with a blank for an error or a test that does not exist."""
    text = rows.rename(columns={"z": "t"}) if "df" in rows else rows.copy()
    for name, column in text.items():
        if np.issubdtype(column.to_numpy().dtype, np.floating):
            text[name] = _aligned([_cell(str(name), value) for value in column], space)
    return text
