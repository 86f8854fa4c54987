"""Matrices whose entries depend on the parameters."""

from copy import copy
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse
from scipy.linalg import lapack

from pointfit.errors import ModelError
from pointfit.model.evaluation.evaluator import through
from pointfit.model.lowering.matrices import gram_factor
from pointfit.numerics.types import Array, Derivatives, Matrix, dense
from pointfit.terms.base import Term
from pointfit.terms.general import right_order
from pointfit.terms.route import Context
from pointfit.terms.rowwise import RowTerm
from pointfit.terms.threads import in_parallel

_LARGEST = 10_000  # rows of a matrix, whose derivatives then take several gigabytes
_FEWEST_TO_SAMPLE = 800  # rows of a matrix
_BLOCK = 2**16  # entries whose slopes are found at once, within the cache
_CHECKED = 20  # entries of the diagonal
_TILE = 200  # rows of a square that stays in the cache


class Covariances:
    """A stack of `count` symmetric matrices, each with `size` rows.

    `entries` gives their lower triangles, as a term of the parameters at `positions` alone.
    """

    def __init__(self, context: Context, var: Variable) -> None:
        *batch, self.size, _ = context.values.shape(var)
        self.count, self.var = int(np.prod(batch)), var
        if self.size > _LARGEST:
            raise ModelError(
                f"The model factors a dense matrix of {self.size:,} rows, and the limit is "
                f"{_LARGEST:,}. Use a basis such as pm.gp.HSGP, or a sparse precision."
            )
        self._below = np.tri(self.size, dtype=bool)
        own, self.positions = context.narrowed(var)
        stack = np.broadcast_to(self._below, (*batch, self.size, self.size))
        self.entries = own.elements(var, np.nonzero(stack))
        starts = (np.ravel(context.values.value(source)) for source in own.offsets)
        self._start = np.concatenate([np.empty(0), *starts])
        if not _is_accurate(self.entries, self._start, self.diagonal):
            self.entries = own.general(var).take(np.flatnonzero(stack))
        self._known: tuple[Array, Array, Roots | None] | None = None

    def _places(self, rows: Array, cols: Array) -> Array:
        high = np.maximum(rows, cols)
        return high * (high + 1) // 2 + np.minimum(rows, cols)

    def representatives(self) -> Array | None:
        """A fifth of the rows of one large matrix, which stand for it in a search.

        Half are random, and show long length scales. The rest are the closest neighbours of some
        of those, and show short ones.
        """
        if self.count > 1 or self.size < _FEWEST_TO_SAMPLE or not self.entries.takes_cheaply:
            return None
        seeds = np.random.default_rng(0).choice(self.size, self.size // 10, replace=False)
        hubs = seeds[: len(seeds) // 2]
        near = self.entries.take(self._places(hubs[:, None], np.arange(self.size)).ravel())
        closeness = near.rows(self._start).reshape(len(hubs), -1)
        closeness[:, seeds] = -np.inf
        return np.union1d(seeds, np.argpartition(closeness, -2)[:, -2:])

    def principal(self, chosen: Array) -> "Covariances":
        """The one matrix, in these sorted rows and columns alone."""
        some, (rows, cols) = copy(self), np.tril_indices(len(chosen))
        some.size, some._below, some._known = len(chosen), np.tri(len(chosen), dtype=bool), None
        some.entries = self.entries.take(self._places(chosen[rows], chosen[cols]))
        return some

    @property
    def diagonal(self) -> Array:
        """Where a matrix's diagonal lies among its entries."""
        return np.cumsum(np.arange(1, self.size + 1)) - 1

    def lower(self, packed: Array) -> Array:
        """From the entries along the last axis, to matrices with zeros above the diagonal."""
        full = np.zeros((*packed.shape[:-1], self.count, self.size, self.size))
        flat, rows = (
            full.reshape(-1, self.size, self.size),
            packed.reshape(-1, self.diagonal[-1] + 1),
        )
        if len(flat) > self.size:
            flat[:, self._below] = rows
        else:  # a mask is several times faster alone than beside a slice
            for matrix, row in zip(flat, rows, strict=True):
                matrix[self._below] = row
        return full

    def cotangent(self, symmetric: Array) -> Array:
        """The derivative in each entry, from that in a whole matrix, read below its diagonal."""
        packed = symmetric[0][self._below][None] if self.count == 1 else symmetric[:, self._below]
        packed *= 2
        packed[:, self.diagonal] /= 2
        return packed.ravel()

    def _at(self, x: Array) -> tuple[Array, "Roots | None"]:
        own, known = x[self.positions], self._known
        if known is None or not np.array_equal(known[0], own):
            lower = self.lower(self.entries.rows(own))
            known = self._known = own, lower, Roots.of(lower.copy())
        return known[1:]

    def triangles(self, x: Array) -> Array:
        """The matrices, with zeros above the diagonal."""
        return self._at(x)[0]

    def roots(self, x: Array) -> "Roots | None":
        """None unless every matrix is positive definite."""
        return self._at(x)[1]

    def pull_back(self, x: Array, order: int, symmetric: Array) -> Derivatives:
        """Derivatives at `positions` of the inner product of the matrices with these."""
        found = self.entries.evaluate(x[self.positions], order, self.cotangent(symmetric))
        return found if order < 2 else found._replace(hessian=dense(found.hessian))

    def packed(self, x: Array) -> Array:
        """The entries of the first matrix."""
        return self.triangles(x)[0][self._below]

    def packed_slopes(self, x: Array) -> Array:
        """The derivative of the entries in each parameter at `positions`."""
        entries, own = self.entries, x[self.positions]
        if not isinstance(entries, RowTerm) or entries.count <= _BLOCK:
            return dense(entries.jacobian(own)).T
        packed = np.empty((len(own), entries.count))

        def fill(at: int) -> None:
            rows = slice(at, at + _BLOCK)
            packed[:, rows] = dense(entries.take(rows).jacobian(own)).T

        list(in_parallel(fill, range(0, entries.count, _BLOCK)))
        return packed

    def slopes(self, x: Array) -> Array:
        """The derivative of the stack in each parameter at `positions`."""
        return mirrored(self.lower(self.packed_slopes(x)))

    def slopes_against(self, x: Array, vectors: Array, owner: Array, symmetric: Array) -> Array:
        """A row of -a' dK a for each vector a, then one of <symmetric, dK> for each matrix."""
        slopes = self.slopes(x)
        forms = np.empty((len(vectors), len(slopes)))
        for column, slope in zip(forms.T, slopes, strict=True):
            column[:] = -np.einsum("rd,rd->r", _products(slope, vectors, owner), vectors)
        return np.vstack([forms, np.einsum("pbij,bij->bp", slopes, symmetric)])


def _is_accurate(entries: Term, start: Array, diagonal: Array) -> bool:
    """A kernel's second derivatives cancel at zero distance, unless its inputs are data."""
    if not entries.takes_cheaply or (isinstance(entries, RowTerm) and not entries.designs):
        return True
    x = start + np.random.default_rng(0).uniform(0.1, 0.2, len(start))
    with np.errstate(all="ignore"):
        return right_order(entries.take(diagonal[:_CHECKED]), x, 2) == 2


def _products(stack: Array, vectors: Array, owner: Array) -> Array:
    """Each vector, multiplied by its own matrix of the stack."""
    return vectors @ stack[0].T if len(stack) == 1 else np.matvec(stack[owner], vectors)


def mirrored(lower: Array) -> Array:
    """Fill in the zeros above the diagonal, tile by tile so as to stay within the cache."""
    for at in range(0, lower.shape[-1], _TILE):
        own = slice(at, at + _TILE)
        lower[..., own, own] += np.tril(lower[..., own, own], -1).mT
        for tile in (slice(before, before + _TILE) for before in range(0, at, _TILE)):
            lower[..., tile, own] = lower[..., own, tile].mT
    return lower


class Roots:
    """A stack of lower Cholesky factors."""

    def __init__(self, lower: Array) -> None:
        self.lower = lower
        self.half_logdets = np.log(np.diagonal(lower, 0, 1, 2)).sum(1)

    @classmethod
    def of(cls, lower: Array) -> "Roots | None":
        """From the lower triangles of the matrices, which are overwritten."""
        for matrix in lower:
            if lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)[1]:
                return None
        found = cls(lower)
        return found if np.isfinite(found.half_logdets).all() else None

    def whiten(self, vectors: Array, owner: Array, transposed: bool = False) -> Array:
        """Divide each vector by its own factor, or by the transpose of that."""
        if not len(vectors):
            return vectors
        if len(self.lower) == 1:
            return lapack.dtrtrs(self.lower[0].T, vectors.T, trans=not transposed)[0].T
        return _products(self._inverses.mT if transposed else self._inverses, vectors, owner)

    @cached_property
    def _inverses(self) -> Array:
        return np.linalg.inv(self.lower)

    @cached_property
    def precisions(self) -> Array:
        inverses = self.lower.copy()
        for matrix in inverses:
            lapack.dpotri(matrix.T, overwrite_c=True)
        return mirrored(inverses)


class Gram(Term):
    """The entries of A @ A.T, where `factor` has those of A, which has `height` rows."""

    def __init__(self, factor: Term, height: int) -> None:
        self.factor, self.height, self.width = factor, height, factor.count // height
        self.count, self.size, self.depends = height**2, factor.size, factor.depends
        self.is_stateless = factor.is_stateless
        self.work = factor.work + len(self.depends) * self.count * self.width

    @property
    def precision(self) -> float:
        return self.factor.precision

    def _matrix(self, x: Array) -> Array:
        return self.factor.rows(x).reshape(*x.shape[:-1], self.height, self.width)

    def rows(self, x: Array) -> Array:
        matrix = self._matrix(x)
        return (matrix @ matrix.mT).reshape(*x.shape[:-1], self.count)

    def evaluate(
        self, x: Array, order: int, weights: Array | None = None, basis: Array | None = None
    ) -> Derivatives:
        own = (np.ones(self.count) if weights is None else weights).reshape(self.height, -1)
        both, matrix = own + own.T, self._matrix(x)
        cotangent = both @ matrix
        value = np.vdot(cotangent, matrix) / 2
        if not order:
            return Derivatives(value)
        found = self.factor.evaluate(x, order, cotangent.ravel(), basis)._replace(value=value)
        if order == 1:
            return found
        slopes = self.factor.jacobian(x)
        slopes = slopes if basis is None else slopes @ basis
        if sparse.issparse(slopes):
            turned = sparse.kron(both, sparse.eye_array(self.width), "csr") @ slopes
        else:
            turned = (both @ slopes.reshape(self.height, -1)).reshape(slopes.shape)
        return found._replace(hessian=found.hessian + slopes.T @ turned)

    def jacobian(self, x: Array) -> Matrix:
        matrix, slopes = self._matrix(x), self.factor.jacobian(x)
        if sparse.issparse(slopes):
            half = sparse.kron(sparse.eye_array(self.height), matrix, "csr") @ slopes
        else:
            half = (matrix @ slopes.reshape(self.height, self.width, -1)).reshape(self.count, -1)
        return half + half[np.arange(self.count).reshape(self.height, -1).T.ravel()]

    def check_derivatives(self, x: Array) -> bool:
        return self.factor.check_derivatives(x)


def gram_term(context: Context, var: Variable) -> Term | None:
    factor = gram_factor(through(var), context.values)
    return None if factor is None else Gram(context.term(factor), context.values.shape(factor)[0])
