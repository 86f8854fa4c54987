"""An interpolative decomposition: a table's columns as combinations of a few of them."""

import numpy as np
from scipy import linalg

from pointfit.numerics.types import Array

_DEPENDENT = 1e-13  # what elimination leaves of a row, relative to its largest entry
_BLOCK = 2**14


def interpolative(table: Array) -> tuple[Array, Array]:
    """Columns `nodes` and a matrix A, such that `table` is `table[:, nodes] @ A`.

    Gaussian elimination with partial pivoting chooses the nodes, which keeps the entries of A near
    one or below. A overwrites the table.
    """
    nodes: list[int] = []
    for row in table:
        size, done = np.abs(row).max(), table[: len(nodes)]
        if nodes:
            row -= linalg.solve_triangular(done[:, nodes], row[nodes], "T") @ done
            row[nodes] = 0
        pivot = int(np.abs(row).argmax())
        if abs(row[pivot]) > _DEPENDENT * size:
            table[len(nodes)] = row / row[pivot]
            nodes.append(pivot)
    table = table[: len(nodes)]
    inverse = linalg.solve_triangular(table[:, nodes], np.eye(len(nodes)))
    for at in range(0, table.shape[1], _BLOCK):
        table[:, at : at + _BLOCK] = inverse @ table[:, at : at + _BLOCK]
    return np.array(nodes), table
