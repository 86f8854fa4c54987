"""Finds the covariates that were computed from earlier responses before the model saw them.

Such a covariate reaches the graph as an array of its own, so only its values can show what it is.
A moving average, a running total and a transformed lag are all found by Granger's regression: a few
earlier responses explain most of what the covariate's own past does not.

A design can do that too, as when one column is a lag of another and the noise is small. So the
same regression must fail with time reversed, with the covariate's own lags, and with responses that
were simulated and so have no bearing on it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, stats

import pointfit.tolerances as tol
from pointfit.numerics.types import Array

LONGEST_LAG = 400  # rows; over a year of daily data
_REACHES = (3, 7, 14, 30, 100, LONGEST_LAG)  # lags, tried in turn since each costs as many rows
_SEARCHED = 5000  # rows, from the end, in which repeats of the response's values are sought
_COMPARED = 500  # rows, from the end, since a lag starts with padding
_KEPT = (1.0, 0.75)  # shares of the rows; the rest may be where a panel's next series starts
_LONGEST_CYCLE = 30  # rows, as of the alternatives in a choice or the visits of a patient
_OWN_LAGS = 2  # of the covariate, which account for a trend or a cycle
_CHOSEN_LAGS = 3  # of the response: enough for those that enter and leave a window
_LAST_ROWS = 16  # compared first, to rule out most columns and lags of an exact copy
_MOST_PAIRS, _MOST_EXACT_PAIRS = 500, 10_000  # of columns that are compared

type Controls = Callable[[], Sequence[Array]]


def follows_earlier(array: Array, response: Array, controls: Controls = tuple) -> bool:
    """Whether part of the array is a function of the response's earlier rows.

    `controls` gives responses that were simulated with the array held as it is.
    """
    if not isinstance(array, np.ndarray) or min(array.size, response.size) <= tol.FEWEST_CHANGES:
        return False
    if _holds_a_lag(array, response):
        return True
    for read, every in _orders(array, response):
        y, columns = read(response), list(filter(_is_irregular, every))
        if any(_repeats_earlier_rows(x, y) for x in columns):
            return True
        for lags in sorted({min(own, len(y) // 2) for own in _REACHES}):
            past = _Past(y, lags)
            for x, kept in product(columns, _KEPT):
                left, rows = past.unexplained(x, kept)
                if not _is_less(left, 1, rows):
                    continue
                others = [
                    (x[::-1], _Past(y[::-1], lags)),
                    (x, _Past(x, min(max(lags, _LONGEST_CYCLE), len(x) // 3))),
                    *((x, _Past(read(own), lags)) for own in controls()),
                ]
                shares = (other.unexplained(own, kept)[0] for own, other in others)
                if all(_is_less(left, share, rows) for share in shares):
                    return True
    return False


def _is_irregular(x: Array) -> bool:
    """Unlike a column of a design, which hardly changes, repeats itself or counts up."""
    x = x[-_COMPARED:].astype(float)
    if not np.isfinite(x).all() or np.count_nonzero(changes := np.diff(x)) < tol.FEWEST_CHANGES:
        return False
    periods = 1 + np.flatnonzero(changes[1 : len(x) // 2] == changes[0])
    is_clock = 2 * np.count_nonzero(changes == np.median(changes)) > len(x) and np.median(changes)
    return not (is_clock or any(np.array_equal(changes[k:], changes[:-k]) for k in periods))


def precise_values(array: Array) -> Array:
    """Its distinct values that have too many digits to turn up in an unrelated array."""
    values = np.unique(array)
    with np.errstate(all="ignore"):
        scaled = values * 10 ** (tol.ROUND_DIGITS - np.ceil(np.log10(np.abs(values))))
        return values[np.abs(scaled - np.round(scaled)) > 1e-9]


def _repeats_earlier_rows(x: Array, y: Array) -> bool:
    """As a running maximum or median does, or a lag in a panel of any layout.

    Ages in months and normal scores also share values. The first have ties, and the second match
    later rows as often as earlier ones.
    """
    x, y = x[-_SEARCHED:].astype(float), y[-_SEARCHED:]
    values, source = np.unique(y, return_index=True)
    if len(values) < tol.NEARLY_ALL * len(y):
        return False
    own = precise_values(x[x != y])
    rows = np.flatnonzero(np.isin(x, own) & np.isin(x, values))
    is_earlier = source[np.searchsorted(values, x[rows])] < rows
    is_many = len(np.unique(x[rows])) >= max(tol.FEWEST_CHANGES, len(own) / 2)
    return is_many and bool(is_earlier.mean() > tol.NEARLY_ALL)


def _is_less(share: float, other: float, rows: float) -> bool:
    """By a large factor, and by a likelihood ratio that chance does not reach."""
    ratio = share / other
    return ratio < tol.LEFT_BY_LAGS and -rows / 2 * np.log(ratio) > tol.EVIDENCE_OF_LAGS


def _orders(array: Array, response: Array) -> Iterator[tuple[Callable[[Array], Array], Array]]:
    """Each way to read a series from the response, with the array's series that run beside it."""
    if response.ndim > 1 and array.shape[: response.ndim] == response.shape:
        for order in ("C", "F"):  # a panel, as one series after another
            columns = array.reshape(response.size, -1, order=order).T
            yield partial(np.ravel, order=order), columns[:_MOST_PAIRS]
    count = min(len(array), len(response))
    if abs(len(array) - len(response)) > _OWN_LAGS or count <= tol.FEWEST_CHANGES:
        return
    columns = array.reshape(len(array), -1).T[:_MOST_PAIRS]
    for j in islice(range(response[0].size), _MOST_PAIRS // len(columns)):
        # A filter's input may have a step more or less, at either end.
        for rows in (slice(count), slice(-count, None))[: 1 + (len(array) != len(response))]:
            yield partial(_column, j, rows), columns[:, rows]


def _column(j: int, rows: slice, y: Array) -> Array:
    return y.reshape(len(y), -1)[rows, j]


class _Past:
    """The earlier values of a series, as candidates in a stepwise regression."""

    def __init__(self, series: Array, lags: int) -> None:
        self._rows = min(_COMPARED, len(series) - lags)
        self._series = series[-self._rows - lags :].astype(float)

    @cached_property
    def _forms(self) -> Array:
        """The series and its usual transforms. Ranks stand in for any other monotone one."""
        y = self._series
        logs = np.log(np.abs(y) + np.abs(y[y != 0]).min(initial=np.abs(y).max() or 1))
        spreads = np.square([y - y.mean(), np.diff(y, prepend=y[0])])
        forms = np.array([y, *spreads, logs, stats.rankdata(y)])
        forms -= forms.mean(1, keepdims=True)
        return forms / (np.linalg.norm(forms, axis=1, keepdims=True) + 1e-300)

    @cached_property
    def _candidates(self) -> tuple[Array, Array]:
        """A row for each form and lag, and its squares."""
        rows = sliding_window_view(self._forms[:, :-1], self._rows, 1).reshape(-1, self._rows)
        return rows, np.square(rows)

    def unexplained(self, x: Array, kept: float) -> tuple[float, float]:
        """The share of x's residual variance that the best lags leave, and the rows behind that.

        Only the rows where x changes least are `kept`. They count by the kurtosis of the
        residuals, since a few outliers may meet by chance.
        """
        x = x[-self._rows - _OWN_LAGS :].astype(float)
        x = (x - x.mean()) / (np.linalg.norm(x - x.mean()) or 1)
        changes = np.abs(np.diff(x))[-self._rows :]
        used = 1.0 * (changes <= np.sort(changes)[int(kept * (self._rows - 1))])
        *own, residuals = sliding_window_view(x, self._rows) * used
        basis = linalg.orth(np.array([used, *own]).T).T
        residuals = residuals - basis @ residuals @ basis
        if (before := residuals @ residuals) < tol.FULLY_EXPLAINED:
            return 1.0, 0.0
        count = min(used.sum(), 3 * before**2 / np.sum(residuals**4))
        candidates, squares = self._candidates
        spare = squares @ used - np.square(candidates @ basis.T).sum(1)
        for _ in range(_CHOSEN_LAGS):
            gains = np.square(candidates @ residuals) / np.maximum(spare, tol.FULLY_EXPLAINED)
            chosen = candidates[np.argmax(gains)] * used
            chosen -= basis @ chosen @ basis
            chosen /= np.sqrt(max(chosen @ chosen, tol.FULLY_EXPLAINED))
            residuals, basis = residuals - chosen @ residuals * chosen, np.vstack([basis, chosen])
            spare -= np.square(candidates @ chosen)
        # To match a covariate that has few values is weak evidence, however exact the match.
        share = max(residuals @ residuals / before, len(np.unique(x)) ** -2.0)
        return float(share), float(count * (1 - len(basis) / used.sum()))


def _holds_a_lag(array: Array, response: Array) -> bool:
    """Whether a column of the array is a column of the response, some rows late."""
    count = len(response)
    is_wide = response[:1].size * array[:1].size > _MOST_EXACT_PAIRS
    if is_wide or array.shape[:1] != (count,) or count <= tol.FEWEST_CHANGES + 1:
        return False
    columns, last = array.reshape(count, -1), min(_LAST_ROWS, count // 2)
    for series in response.reshape(count, -1).T:
        windows = sliding_window_view(series[-last - LONGEST_LAG : -1], last)[::-1]
        for at, j in np.argwhere((windows[:, :, None] == columns[-last:]).all(1)):
            earlier = series[: -at - 1]
            is_copy = np.array_equal(columns[at + 1 :, j], earlier)
            if is_copy and np.count_nonzero(earlier[1:] != earlier[:-1]) >= tol.FEWEST_CHANGES:
                return True
    return False
