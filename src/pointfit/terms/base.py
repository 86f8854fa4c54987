"""A term: a vector of rows that depends on the parameters, with the derivatives of its sum.

Log densities, Deterministics and constraints are all terms.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from pointfit.errors import ModelError
from pointfit.numerics.types import EXACT, Array, Derivatives, Matrix

ALWAYS_DENSE = 300
LARGEST_DENSE = 5000  # parameters in a Hessian that has no sparse structure


class Block(NamedTuple):
    """Part of a Hessian; if `mirrored`, its transpose is another part."""

    rows: Array
    cols: Array
    values: Matrix
    mirrored: bool


def refuse_if_too_dense(width: int) -> None:
    if width > LARGEST_DENSE:
        raise ModelError(
            f"The model couples {width:,} parameters with one another, and the limit for a dense "
            f"Hessian is {LARGEST_DENSE:,}. Index coefficients (`beta[group]`) or use a SciPy "
            "sparse design, so that each row touches few of them."
        )


def span(index: Array) -> Any:
    """The index as a slice if it is one, which NumPy reads several times faster."""
    run = index[-1] - index[0] + 1 == len(index)
    if run and (len(index) < 3 or (index[1:] > index[:-1]).all()):
        return slice(index[0], index[-1] + 1)
    return index


def _grid(rows: Array, cols: Array) -> Any:
    first, second = span(rows), span(cols)
    return (..., rows[:, None], cols) if first is rows and second is cols else (..., first, second)


def assemble(blocks: list[Block], size: int, batch: tuple[int, ...] = ()) -> Matrix:
    """Add the blocks up, sparsely if the matrix is large and they fill little of it."""
    if size <= ALWAYS_DENSE or 8 * sum(block.values.size for block in blocks) > size**2:
        hessian = np.zeros((*batch, size, size))
        for rows, cols, values, mirrored in blocks:
            values = values if isinstance(values, np.ndarray) else values.toarray()
            hessian[_grid(rows, cols)] += values
            if mirrored:
                hessian[_grid(cols, rows)] += values.swapaxes(-1, -2)
        return hessian
    parts = [_placed(block, size) for block in blocks]
    parts += [part.T.tocsr() for part, block in zip(parts, blocks, strict=True) if block.mirrored]
    return sum(sorted(parts, key=lambda part: part.nnz), sparse.csr_array((size, size)))


def _placed(block: Block, size: int) -> Matrix:
    """The block in a matrix of the whole size, with no sorting of its entries."""
    part, lengths = sparse.csr_array(block.values), np.zeros(size + 1, np.int64)
    lengths[block.rows + 1] = np.diff(part.indptr)
    if (np.diff(block.rows) < 0).any():
        part = part[np.argsort(block.rows)]
    cols, starts = (own.astype(part.indptr.dtype) for own in (block.cols, np.cumsum(lengths)))
    return sparse.csr_array((part.data, cols[part.indices], starts), (size, size))


def widened(local: Matrix, index: Array, size: int) -> Matrix:
    """Columns for the coordinates in `index`, placed among all `size` of them."""
    if size <= ALWAYS_DENSE and not sparse.issparse(local):
        full = np.zeros((len(local), size))
        full[:, index] = local
        return full
    part = sparse.csr_array(local)
    return sparse.csr_array((part.data, index[part.indices], part.indptr), (part.shape[0], size))


def add_up(parts: list[Derivatives]) -> Derivatives:
    def added(items: tuple[Any, ...]) -> Any:
        return None if items[0] is None else sum(items[1:], items[0])

    return Derivatives(*map(added, zip(*parts, strict=True)))


def along(found: Derivatives, basis: Array | None) -> Derivatives:
    """The derivatives along the columns of `basis`, if there is one."""
    if basis is None or found.gradient is None:
        return found
    hessian = None if found.hessian is None else basis.T @ (found.hessian @ basis)
    return Derivatives(found.value, found.gradient @ basis, hessian)


class Term(ABC):
    """`count` rows over a vector of `size` parameters, of which it reads those in `depends`."""

    count: int
    size: int
    depends: Array
    batches = False  # whether `evaluate` takes several points at once
    is_stateless = False  # whether threads may evaluate it at once
    is_tabulated = False  # whether it looks up a table, and so bends only at the knots
    takes_cheaply = False  # whether some of its rows cost less than all
    is_sequential = (
        False  # whether its rows follow the steps of a recursion, so the first cost less
    )
    source: Variable | None = None  # the graph that it was made from, if it has all its elements
    work = 0.0  # rough cost of one Hessian, in floating-point operations

    @property
    def precision(self) -> float:
        return EXACT

    @property
    def is_concave(self) -> bool:
        """True only if its formula proves that every row is."""
        return False

    @abstractmethod
    def rows(self, x: Array) -> Array:
        """The value of each row. Leading axes of `x` give leading axes of the result."""

    @abstractmethod
    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        """The weighted sum of the rows, with derivatives in x or along the columns of `basis`."""

    @abstractmethod
    def jacobian(self, x: Array) -> Matrix:
        """The gradient of each row."""

    def within(self, x: Array, order: int, weights: Array | None, free: Array) -> Derivatives:
        """`evaluate`, where only the derivatives in the `free` coordinates need be right."""
        return self.evaluate(x, order, weights)

    def rows_of_many(self, points: Array) -> Array:
        """`rows` for each point, a few points at a time to bound the memory."""
        parts = np.array_split(points, 1 + len(points) * self.count // 2**18)
        return np.concatenate(
            [self.rows(part) for part in parts if len(part)] or [np.empty((0, self.count))]
        )

    def effect_scores(self, x: Array, basis: Array) -> tuple[Array, Array] | None:
        """If it normalises effects: a coordinate from each group of them, and that group's share
        of the gradient along `basis`."""
        return None

    def take(self, rows: Array | slice) -> "Term":
        return Selection(self, np.arange(self.count)[rows])

    def check_derivatives(self, x: Array) -> bool:
        """Check the derivatives at `x`; return True if they were wrong and have been replaced."""
        return False


class Selection(Term):
    """Some rows of a term that can only be computed whole."""

    def __init__(self, whole: Term, chosen: Array) -> None:
        self.whole, self.chosen = whole, chosen
        self.count, self.size, self.depends = len(chosen), whole.size, whole.depends
        self.work, self.is_tabulated = whole.work, whole.is_tabulated

    @property
    def precision(self) -> float:
        return self.whole.precision

    def rows(self, x: Array) -> Array:
        return self.whole.rows(x)[..., self.chosen]

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        spread = np.bincount(self.chosen, weights, self.whole.count).astype(float)
        return self.whole.evaluate(x, order, spread, basis)

    def jacobian(self, x: Array) -> Matrix:
        return self.whole.jacobian(x)[self.chosen]

    def check_derivatives(self, x: Array) -> bool:
        return self.whole.check_derivatives(x)
