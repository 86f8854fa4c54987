"""The row-wise engine: exact derivatives of a sum over rows in one pass, by blocks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pointfit.algebra.expression import Expr, columns_read
from pointfit.algebra.kernel import Key, kernel_for
from pointfit.algebra.shape import is_concave, where_possible
from pointfit.numerics.types import (
    DIFFERENCED,
    EXACT,
    Array,
    Derivatives,
    Matrix,
    dense,
    scale_rows,
)
from pointfit.terms.base import (
    ALWAYS_DENSE,
    Block,
    Term,
    assemble,
    refuse_if_too_dense,
    span,
    widened,
)
from pointfit.terms.design import Design, SparseGram, weighted_product
from pointfit.terms.threads import cross_product, in_parallel

_BLOCK_ENTRIES = 2**20
_WORTH_A_TEST = 50  # rows, whose dead branch costs more than to test for it
_ALL = slice(None)


class RowTerm(Term):
    """Row i is `formula(predictors of i, columns of i)`, and each predictor is linear in x.

    A linear predictor is one parameter (`scalars` maps it to its position) or a sum of `designs`.
    """

    takes_cheaply = is_stateless = True

    def __init__(
        self,
        formula: Expr,
        columns: Sequence[Any],
        scalars: dict[int, int],
        designs: Sequence[Design],
        count: int,
        size: int,
    ) -> None:
        self.formula, self.columns, self.scalars, self.designs = formula, columns, scalars, designs
        self.count, self.size = count, size
        self.width = len(scalars) + len({design.predictor for design in designs})
        self.kernel = kernel_for(formula, self.width)
        self._positions = np.array(list(scalars.values()), int)
        self.scalar_bits = sum(1 << number for number in scalars)  # as in `Expr.unknowns`
        self.batches = size <= ALWAYS_DENSE and not any(design.is_sparse for design in designs)
        breadth = sum(len(design.index) for design in designs if not design.is_sparse)
        self._breadth = breadth
        self.work = count * (breadth**2 + 100 * self.width**2)
        # A sparse design's results are as long as it is wide, so its blocks must not be shorter.
        widest = max((len(design.index) for design in designs if design.is_sparse), default=0)
        length = max(min(max(_BLOCK_ENTRIES // (breadth + 1), 2048), 32768), 2 * widest)
        pieces = -(-count // length)
        length = -(-count // (pieces + pieces % 2 if pieces > 1 else 1)) if count else 1
        self.blocks = [slice(at, min(at + length, count)) for at in range(0, count, length)]
        self._sparse_blocks: dict[tuple[int, int | None, int | None], Matrix] = {}
        self._fixed_hessian: tuple[Any, Matrix] | None = None

    @cached_property
    def depends(self) -> Array:  # type: ignore[override]
        read = np.concatenate([self._positions, *(design.index for design in self.designs)])
        return np.flatnonzero(np.bincount(read))

    @property
    def precision(self) -> float:
        return DIFFERENCED if self.kernel.is_differenced else EXACT

    @property
    def is_concave(self) -> bool:
        return is_concave(self.formula)

    @cached_property
    def _is_level(self) -> bool:
        """As for a term that only marks the edge of a support."""
        return not where_possible(self.formula).unknowns

    def is_shared(self, expr: Expr) -> bool:
        """Whether it is the same in every row, since it reads only scalars."""
        if expr.unknowns & ~self.scalar_bits:
            return False
        return not any(self.columns[number].ndim for number in columns_read(expr))

    @cached_property
    def switches(self) -> tuple[Expr, ...]:
        """Tests of scalars, whose branches are computed only if they are taken."""
        is_worthwhile = self.scalars and self.count >= _WORTH_A_TEST
        return self.kernel.switches(self.is_shared) if is_worthwhile else ()

    def with_formula(self, formula: Expr) -> "RowTerm":
        return RowTerm(formula, self.columns, self.scalars, self.designs, self.count, self.size)

    def take(self, rows: Array | slice) -> "RowTerm":
        count = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        designs = [design.take(rows) for design in self.designs]
        return RowTerm(self.formula, self.columns_of(rows), self.scalars, designs, count, self.size)

    def columns_of(self, rows: Array | slice) -> list[Any]:
        return [column[rows] if column.ndim else column for column in self.columns]

    def matrices(self, rows: slice = _ALL) -> list[Matrix]:
        return [self._block(number, rows) for number in range(len(self.designs))]

    def _block(self, number: int, rows: slice) -> Matrix:
        """A slice of a sparse matrix is a copy, so it is kept."""
        design, key = self.designs[number], (number, rows.start, rows.stop)
        if design.is_sparse and key not in self._sparse_blocks:
            self._sparse_blocks[key] = design.block(rows)
        return self._sparse_blocks[key] if design.is_sparse else design.block(rows)

    def predictors(self, x: Array, matrices: list[Matrix]) -> list[Any]:
        found: list[Any] = [None] * self.width
        for predictor, position in self.scalars.items():
            found[predictor] = x[position] if x.ndim == 1 else x[..., position, None]
        for design, matrix in zip(self.designs, matrices, strict=True):
            part = matrix @ x[design.index] if x.ndim == 1 else x[..., design.index] @ matrix.T
            earlier = found[design.predictor]
            found[design.predictor] = part if earlier is None else earlier + part
        return found

    def partials(
        self,
        keys: tuple[Key, ...],
        predictors: list[Any],
        rows: slice = _ALL,
        weights: Array | None = None,
        table: Array | None = None,
    ) -> tuple[Array, Array]:
        """The weighted derivatives of each row in its predictors, key by key, and their sums."""
        batch = next((c.shape[:-1] for c in predictors if np.ndim(c) > 1), ())
        batch = batch or (() if weights is None else weights.shape[:-1])
        if table is None:
            table = np.empty((len(keys), *batch, len(range(self.count)[rows])))
        columns, kernel = self.columns_of(rows), self.kernel
        if self.switches:
            kernel = kernel.settled(self.switches, predictors, columns)
        for strong_zeros in (False, True):
            for place, output in enumerate(kernel.program(keys, strong_zeros)(predictors, columns)):
                table[place] = output
            if weights is not None:
                table *= weights
            sums = table.sum(-1)
            if not np.isnan(sums.sum()):
                break
            if weights is not None:
                table[:, np.broadcast_to(weights == 0, table.shape[1:])] = 0
                sums = table.sum(-1)
            if not np.isnan(sums).any() or (keys[0] == () and not np.isfinite(sums[0]).any()):
                break
        return table, sums

    def table(self, keys: tuple[Key, ...], predictors: list[Any], weights: Array | None) -> Array:
        """`partials` for linear predictors that are given whole, computed block by block."""
        if len(self.blocks) < 2 or not keys:
            return self.partials(keys, predictors, _ALL, weights)[0]
        table = np.empty((len(keys), self.count))

        def fill(rows: slice) -> None:
            own = [predictor[rows] if np.ndim(predictor) else predictor for predictor in predictors]
            self.partials(
                keys, own, rows, None if weights is None else weights[rows], table[:, rows]
            )

        list(in_parallel(fill, self.blocks))
        return table

    def rows(self, x: Array) -> Array:
        def block(rows: slice) -> Array:
            return self.partials(((),), self.predictors(x, self.matrices(rows)), rows)[0][0]

        values = np.empty((*x.shape[:-1], self.count))
        for rows, part in zip(self.blocks, in_parallel(block, self.blocks), strict=True):
            values[..., rows] = part
        return values

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        if order and basis is None and x.ndim == 1 and self._is_level:
            zeros = np.zeros(self.size), assemble([], self.size)
            return Derivatives(self._evaluate(x, 0, weights, None).value, *zeros[:order])
        if (
            order == 2
            and basis is None
            and x.ndim == 1
            and self.work > 1e7
            and self.kernel.is_quadratic
        ):
            known = self._fixed_hessian
            if known is None or known[0] is not weights:
                found = self._evaluate(x, 2, weights, None)
                self._fixed_hessian = weights, found.hessian
                return found
            return self._evaluate(x, 1, weights, None)._replace(hessian=known[1])
        return self._evaluate(x, order, weights, basis)

    def _evaluate(
        self, x: Array, order: int, weights: Array | None, basis: Array | None
    ) -> Derivatives:
        keys, batch = self.kernel.keys(order), x.shape[:-1]
        if order == 2:
            refuse_if_too_dense(self._breadth)
        pairs = self._pairs if order == 2 and basis is None else []
        curvatures = {at: np.empty(self.count) for at, a, b in pairs if a == b and self._grams[a]}

        def block(rows: slice) -> list[Any]:
            matrices = self.matrices(rows)
            own = None if weights is None else weights[..., rows]
            table, sums = self.partials(keys, self.predictors(x, matrices), rows, own)
            if basis is not None and order:
                return [sums, *self._along(keys, table, matrices, basis)]
            for place, kept in curvatures.items():
                kept[rows] = table[place]
            return [sums, *self._products(keys, table, matrices)] if order else [sums]

        totals: list[Any] = []
        for parts in in_parallel(block, self.blocks or [slice(0, 0)]):
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
        sums, *products = totals
        if basis is not None or not order:
            return Derivatives(sums[0], *products[:order])
        gradient = np.zeros((*batch, self.size))
        for predictor, position in self.scalars.items():
            gradient[..., position] = sums[1 + predictor]
        for design, part in zip(self.designs, products, strict=False):
            gradient[..., design.index] += part
        if order == 1:
            return Derivatives(sums[0], gradient)
        blocks = self._scalar_block(keys, sums)
        for (place, a, b), values in zip(pairs, products[len(self.designs) :], strict=True):
            other = self._positions[~b : ~b + 1] if b < 0 else self.designs[b].index
            if a == b and (gram := self._grams[a]):
                values = gram(curvatures[place])
            blocks.append(Block(self.designs[a].index, other, values, a != b))
        return Derivatives(sums[0], gradient, assemble(blocks, self.size, batch))

    @cached_property
    def _grams(self) -> list[SparseGram | None]:
        """Over many blocks, sparse products would take longer to add up than to compute."""
        return [SparseGram.of(design) if len(self.blocks) > 1 else None for design in self.designs]

    @cached_property
    def _pairs(self) -> list[tuple[int, int, int]]:
        """Each product in the Hessian: its key's place, a design, and a design or ~scalar."""
        place = {key: i for i, key in enumerate(self.kernel.keys(2))}
        predictors = [design.predictor for design in self.designs]
        partners = [
            *enumerate(predictors),
            *((~s, predictor) for s, predictor in enumerate(self.scalars)),
        ]
        return [
            (place[key], a, b)
            for a, first in enumerate(predictors)
            for b, second in partners
            if (b < 0 or b >= a) and (key := (min(first, second), max(first, second))) in place
        ]

    def _products(self, keys: tuple[Key, ...], table: Array, matrices: list[Matrix]) -> list[Any]:
        def total(place: int, matrix: Matrix) -> Array:
            return cross_product(table[place].T, matrix)

        pairs = zip(self.designs, matrices, strict=True)
        found: list[Matrix] = [total(1 + design.predictor, own) for design, own in pairs]
        for place, a, b in self._pairs if len(keys[-1]) == 2 else ():
            if b < 0:
                found.append(total(place, matrices[a])[..., None])
            elif a == b and self._grams[a]:
                found.append(0.0)
            else:
                found.append(weighted_product(matrices[a], table[place], matrices[b]))
        return found

    def _scalar_block(self, keys: tuple[Key, ...], sums: Array) -> list[Block]:
        slot = {predictor: s for s, predictor in enumerate(self.scalars)}
        values = np.zeros((*sums.shape[1:], len(slot), len(slot)))
        for place, key in enumerate(keys):
            if len(key) == 2 and key[0] in slot and key[1] in slot:
                i, j = slot[key[0]], slot[key[1]]
                values[..., i, j] = values[..., j, i] = sums[place]
        return [Block(self._positions, self._positions, values, False)] if slot else []

    def _along(
        self, keys: tuple[Key, ...], table: Array, matrices: list[Matrix], basis: Array
    ) -> list[Array]:
        """Turn the designs before multiplying, which halves the digits lost to collinearity."""
        shape = (table.shape[-1], basis.shape[1])
        turned = [np.broadcast_to(c.T, shape) for c in self.predictors(basis.T, matrices)]
        cotangents = (cross_product(table[1 + k], own) for k, own in enumerate(turned))
        gradient = sum(cotangents, np.zeros(shape[1]))
        half = np.zeros((shape[1], shape[1]))
        for k, own in enumerate(turned):
            seconds = [(key[1], w) for key, w in zip(keys, table, strict=True) if key[:-1] == (k,)]
            if seconds:
                bent = sum(turned[c] * (w / (1 + (c == k)))[:, None] for c, w in seconds)
                half += cross_product(own, bent)
        return [gradient, half + half.T]

    def jacobian(self, x: Array, is_sparse: bool = False) -> Matrix:
        """A small model's is dense, unless `is_sparse` asks otherwise."""
        matrices = self.matrices(slice(0, self.count))
        table, _ = self.partials(self.kernel.keys(1), self.predictors(x, matrices))
        scalars = table[[1 + predictor for predictor in self.scalars]].T
        result = widened(csr_array(scalars) if is_sparse else scalars, self._positions, self.size)
        for design, matrix in zip(self.designs, matrices, strict=True):
            part = scale_rows(matrix, table[1 + design.predictor])
            if isinstance(result, np.ndarray):
                result[:, span(design.index)] += dense(part)
            else:
                result = result + widened(csr_array(part), design.index, self.size)
        return result
