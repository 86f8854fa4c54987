"""The first steps of a long series as its subsample, since no step can be run without those."""

from collections.abc import Sequence

import numpy as np

from pointfit.numerics.types import Array
from pointfit.terms.base import Term
from pointfit.terms.increments import Increments
from pointfit.terms.recursion import RecursionTerm

_GROWTH = 2  # from one prefix that is tried to the next
_LARGEST_SHARE = 1 / 3  # of the series, beyond which a prefix saves too little
_COMPARED = 20_000  # values of a whole column, spread evenly
_DISTANCE = 0.1  # between the distribution functions of a column and of its prefix, at most
_UNSEEN = 0.005  # share of a column that may lie outside the range of its prefix


def representative_share(terms: Sequence[Term], least: float) -> float | None:
    """The shortest share of the steps whose data are distributed as the whole series is.

    A search on a prefix could not find a regime that starts after it. None if there is no such
    share, or if some rows do not follow the steps.
    """
    recursions = [term.total if isinstance(term, Increments) else term for term in terms]
    columns = [c for own in recursions if isinstance(own, RecursionTerm) for c in own.columns]
    while least <= _LARGEST_SHARE and columns:
        if all(_resembles(column[: 1 + int(least * len(column))], column) for column in columns):
            return least
        least *= _GROWTH
    return None


def _resembles(prefix: Array, whole: Array) -> bool:
    prefix, whole = np.sort(prefix), np.sort(whole[:: 1 + len(whole) // _COMPARED])
    ours, theirs = (np.searchsorted(own, whole, "right") / len(own) for own in (prefix, whole))
    unseen = np.mean((whole < prefix[0]) | (whole > prefix[-1]))
    return bool(np.abs(ours - theirs).max() <= _DISTANCE and unseen <= _UNSEEN)
