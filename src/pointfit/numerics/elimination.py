"""Chooses how a sparse symmetric matrix is factored, from the graph of its links."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pointfit.errors import ModelError
from pointfit.numerics.types import Array

_ALL_DENSE = 150  # coordinates; up to here, LAPACK takes less time than a sparse analysis
_LARGEST_BORDER = 8000  # coordinates in the dense complement, which then takes half a gigabyte
_SPARSE_FILL = 0.05  # share of the complement's entries, below which a sparse factor may pay
_SPARSE_WORK = 0.03  # a banded factor's work over size^3, above which the dense one is as fast
_HUB = 10  # times the root of the size: the links of a node that an ordering will leave to the end
_PEELINGS = 40  # rounds of removing leaves and chains, before what is left counts as the core
_GREEDY_ROUNDS = 3  # of choosing unlinked nodes; later ones add few


def unlinked_nodes(a: Array, b: Array, size: int) -> Array | None:
    """A mask of nodes with no link a < b among them, to eliminate before a dense factor.

    None if the rest would not fill in, so that a sparse factor of the whole is better.
    """
    if len(a) and size <= _ALL_DENSE:
        return np.zeros(size, bool)
    degree = np.bincount(a, minlength=size) + np.bincount(b, minlength=size)
    alone = max(_least_linked(a, b, degree), _longest_run(a, b, size), key=np.sum)
    rest = size - alone.sum()
    fill = np.sum(degree[alone].astype(float) ** 2) + 2 * np.sum(~alone[a] & ~alone[b])
    if rest <= _ALL_DENSE:
        return alone
    if fill < _SPARSE_FILL * rest**2 and not _fills_in(a, b, size, rest):
        return None
    if rest > _LARGEST_BORDER and fill < _SPARSE_FILL * rest**2:
        raise ModelError(
            f"The model links {rest:,} parameters so widely that their Hessian has no sparse "
            f"factor, and the limit for a dense one is {_LARGEST_BORDER:,}."
        )
    return alone if rest <= _LARGEST_BORDER else None


def _fills_in(a: Array, b: Array, size: int, rest: int) -> bool:
    """Whether a sparse factor would take about as much work as a dense one, as for random links.

    Hubs and tree-like parts cause little fill; of the others, the bandwidth is the measure.
    """
    for _ in range(_PEELINGS):
        degree = np.bincount(a, minlength=size) + np.bincount(b, minlength=size)
        core = (degree > 2) & (degree < _HUB * np.sqrt(size))
        kept = core[a] & core[b]
        if kept.all():
            break
        a, b = a[kept], b[kept]
    if not len(a):
        return False
    links = sparse.csr_array((np.ones(len(a), bool), (a, b)), shape=(size, size))
    place = np.argsort(reverse_cuthill_mckee(links + links.T, symmetric_mode=True))
    widths = np.zeros(size)
    np.maximum.at(widths, np.maximum(place[a], place[b]), np.abs(place[a] - place[b]))
    return bool(widths @ widths > _SPARSE_WORK * float(rest) ** 3)


def _least_linked(a: Array, b: Array, degree: Array) -> Array:
    """Nodes with no link (a, b) among them, chosen greedily by their degree."""
    later = np.where(degree[a] <= degree[b], b, a)
    alone, undecided = np.zeros(len(degree), bool), np.ones(len(degree), bool)
    for _ in range(_GREEDY_ROUNDS):
        chosen = undecided.copy()
        chosen[later[undecided[a] & undecided[b]]] = False
        alone |= chosen
        undecided &= ~chosen
        undecided[b[chosen[a]]] = undecided[a[chosen[b]]] = False
    return alone


def _longest_run(a: Array, b: Array, size: int) -> Array:
    """Consecutive nodes with no link a < b among them, such as the levels of one factor."""
    nodes, nearest = np.arange(size), np.full(size, -1)
    np.maximum.at(nearest, b, a)
    barrier = np.maximum.accumulate(nearest)
    last = np.argmax(nodes - barrier) if size else 0
    return (barrier[last : last + 1] < nodes) & (nodes <= last)
