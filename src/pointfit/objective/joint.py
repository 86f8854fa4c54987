"""The plain log density of a model: the sum of its terms."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from pointfit.algebra.kernel import compile_program
from pointfit.algebra.shape import always_impossible
from pointfit.numerics.types import EXACT, Array, Derivatives, Matrix, dense, summing_matrix
from pointfit.objective.base import Latent, NoEffects, Objective, Traits, Units
from pointfit.objective.prefixes import representative_share
from pointfit.terms.base import ALWAYS_DENSE, Term, add_up
from pointfit.terms.breakpoints import Breakpoint, find_breakpoints
from pointfit.terms.composite import row_core
from pointfit.terms.gaussian import GaussianTerm
from pointfit.terms.threads import in_parallel

_LARGEST_SMALL_HESSIAN = 600
COSTLY = 3e7  # floating-point operations for a Hessian
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER = 2000, 100  # at least, in a subsample
_SPACING = 17  # of a systematic sample; a prime is unlikely to match a period of the data
_FEWEST_TO_SAMPLE = 12_000  # rows
_CALL = 2e5  # Python's overhead for one term, in floating-point operations


@dataclass(frozen=True, eq=False)
class Part:
    """A term of the density. `units` gives each row's unit, in ascending order, for a likelihood.

    A whole number there says that the rows are consecutive units from that one on.
    """

    name: str
    term: Term
    units: Array | int | None = None

    @property
    def is_likelihood(self) -> bool:
        return self.units is not None

    @property
    def unit_index(self) -> Array:
        assert self.units is not None
        return (
            self.units + np.arange(self.term.count) if isinstance(self.units, int) else self.units
        )

    def row_weights(self, weights: Array | None) -> Array | None:
        if weights is None or self.units is None:
            return None
        if isinstance(self.units, int):
            return weights[..., self.units : self.units + self.term.count]
        return weights[..., self.units]

    def impossible_rows(self) -> Array:
        """Rows that the data rule out, whatever the parameters."""
        core, ruled_out = row_core(self.term), np.zeros(self.term.count, bool)
        if core is None:
            return ruled_out
        return ruled_out | compile_program((always_impossible(core.formula),))((), core.columns)[0]

    def of_units(self, units: Array) -> "Part":
        """Only the rows of these sorted units, which are numbered anew."""
        if self.units is None:
            return self
        if isinstance(self.units, int):
            first, last = np.searchsorted(units, [self.units, self.units + self.term.count])
            rows = units[first:last] - self.units
            gaps = np.diff(rows)
            is_even = len(gaps) and (gaps == gaps[0]).all()
            taken = self.term.take(slice(rows[0], rows[-1] + 1, gaps[0]) if is_even else rows)
            return Part(self.name, taken, int(first))
        rows = np.flatnonzero(np.isin(self.units, units))
        return Part(self.name, self.term.take(rows), np.searchsorted(units, self.units[rows]))


def restrict(found: Derivatives, free: Array) -> Derivatives:
    """Keep the `free` coordinates, and store the Hessian in the form that is fastest to factor."""
    if found.gradient is None:
        return found
    whole, hessian = len(free) == found.gradient.shape[-1] and _ascending(free), found.hessian
    if sparse.issparse(hessian):
        hessian = hessian if whole else sparse.csr_array(hessian)[free][:, free]
        if len(free) <= _LARGEST_SMALL_HESSIAN or 8 * hessian.nnz > len(free) ** 2:
            hessian = hessian.toarray()
    elif hessian is not None and not whole:
        hessian = hessian[..., free[:, None], free]
    return Derivatives(found.value, found.gradient if whole else found.gradient[..., free], hessian)


def _ascending(index: Array) -> bool:
    return bool((index[1:] > index[:-1]).all())


def embedded(basis: Array | None, free: Array, size: int) -> Array | None:
    if basis is None:
        return None
    full = np.zeros((size, basis.shape[1]))
    full[free] = basis
    return full


class Joint(Objective, Units):
    """`constant` is the log density of the priors that are flat."""

    def __init__(
        self,
        parts: Sequence[Part],
        size: int,
        count: int,
        weights: Array | None = None,
        constant: float = 0.0,
    ) -> None:
        self.parts, self.size, self.count = list(parts), size, count
        self.weights, self.constant = weights, constant
        self.row_weights = [part.row_weights(weights) for part in parts]
        self._breakpoints: list[Breakpoint] | None = None

    @cached_property
    def _traits(self) -> Traits:
        terms = [part.term for part in self.parts]
        work = sum(term.work + _CALL for term in terms)
        return Traits(
            self.size,
            EXACT,
            work,
            costly=work > COSTLY,
            is_concave=all(term.is_concave for term in terms),
            is_stateless=all(term.is_stateless for term in terms),
            batches=all(term.batches for term in terms),
        )

    @property
    def traits(self) -> Traits:
        # A term's precision falls if its derivatives fail their check.
        precision = max((part.term.precision for part in self.parts), default=EXACT)
        return self._traits._replace(precision=precision)

    @property
    def units(self) -> Units:
        return self

    @property
    def latent(self) -> Latent:
        return NoEffects()

    def labels(self, by_row: Array) -> Array:
        return by_row

    def evaluate(
        self, x: Array, order: int, free: Array, basis: Array | None = None
    ) -> Derivatives:
        basis = embedded(basis, free, self.size)
        pairs = zip(self.parts, self.row_weights, strict=True)
        if basis is None:
            total = add_up([part.term.within(x, order, weights, free) for part, weights in pairs])
        else:
            total = add_up([p.term.evaluate(x, order, weights, basis) for p, weights in pairs])
        total = total._replace(value=total.value + self.constant)
        return total if basis is not None else restrict(total, free)

    def contributions(self, x: Array) -> dict[str, Array]:
        found: dict[str, list[Array]] = {}
        for part, weights in zip(self.parts, self.row_weights, strict=True):
            rows = part.term.rows(x)
            found.setdefault(part.name, []).append(
                rows if weights is None else rows[..., weights > 0]
            )
        return {name: np.concatenate(rows, axis=-1) for name, rows in found.items()}

    def likelihood(self, keep: Collection[str] = ()) -> "Joint":
        parts = [part for part in self.parts if part.is_likelihood or part.name in keep]
        if len(parts) == len(self.parts) and not self.constant:
            return self
        return self.of_parts(parts)

    def of_parts(self, parts: Sequence[Part]) -> "Joint":
        return Joint(parts, self.size, self.count, self.weights)

    def reweighted(self, weights: Array | None) -> "Joint":
        return Joint(self.parts, self.size, self.count, weights, self.constant)

    def of_units(self, units: Array) -> "Joint":
        weights = None if self.weights is None else self.weights[units]
        parts = [part.of_units(units) for part in self.parts]
        return Joint(parts, self.size, len(units), weights, self.constant)

    @property
    def is_rowwise(self) -> bool:
        return all(part.term.takes_cheaply for part in self.parts if part.is_likelihood)

    def scores(self, x: Array, basis: Array) -> Iterator[Array]:
        length = (
            max(2**19 // min(self.size + 1, ALWAYS_DENSE), 1) if self.is_rowwise else self.count
        )
        likelihood = self.likelihood()

        def block(first: int) -> Array:
            units = np.arange(first, min(first + length, self.count))
            own = likelihood.of_units(units) if length < self.count else likelihood
            parts = [_by_unit(part, x, len(units)) for part in own.parts]
            return sum(parts[1:], parts[0]) @ basis

        return in_parallel(block, range(0, self.count, length))

    def _sample(self, units: Array) -> "Joint":
        """These units, weighted to stand for all of them."""
        some = self.of_units(units)
        weights = np.ones(len(units)) if some.weights is None else some.weights
        return some.reweighted(weights * self.count / len(units))

    def subsamples(self) -> Sequence["Joint"]:
        return self._subsamples

    @cached_property
    def _subsamples(self) -> Sequence["Joint"]:
        """A random sample; and, of very many rows, a systematic one, which needs no copy."""
        costliest = max(self.parts, key=lambda part: part.term.work)
        term = costliest.term
        if costliest.is_likelihood and isinstance(term, GaussianTerm) and (few := term.marginal()):
            parts = [replace(part, term=few) if part is costliest else part for part in self.parts]
            return [Joint(parts, self.size, self.count, self.weights, self.constant)]
        wanted = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_PARAMETER * self.size)
        if self.count < max(_FEWEST_TO_SAMPLE, 3 * wanted):
            return []
        if not self.is_rowwise:
            return self._prefixes(wanted / self.count)
        samples = [np.sort(np.random.default_rng(0).choice(self.count, wanted, replace=False))]
        if self.count >= 2 * _SPACING * wanted and self.traits.costly:
            samples.append(np.arange(0, self.count, _SPACING))
        return list(map(self._sample, samples))

    def _prefixes(self, least: float) -> Sequence["Joint"]:
        """The first steps of a costly series; and, of a very long one, a longer run of them."""
        parts = [part for part in self.parts if part.is_likelihood]
        in_order = all(part.term.is_sequential or row_core(part.term) for part in parts)
        share = (
            in_order and self.traits.costly and representative_share([p.term for p in parts], least)
        )
        if not share:
            return []
        shares = [share, 1 / _SPACING] if 2 * _SPACING * share <= 1 else [share]
        firsts = ([p.unit_index[: 1 + int(own * p.term.count)] for p in parts] for own in shares)
        return [self._sample(np.unique(np.concatenate(units))) for units in firsts]

    def landmarks(self) -> tuple[Array, list[Array]]:
        cores = [core for p in self.parts if p.is_likelihood and (core := row_core(p.term))]
        direct = [j for core in cores for j in core.scalars.values() if j < self.size]
        columns = [c for core in cores for c in core.columns if c.ndim and c.dtype != bool]
        return np.unique(np.array(direct, int)), columns

    def breakpoints(self, x: Array) -> list[Breakpoint]:
        if self._breakpoints is None:
            self._breakpoints = [
                replace(
                    breakpoint, name=part.name, is_likelihood=part.is_likelihood, weights=weights
                )
                for part, weights in zip(self.parts, self.row_weights, strict=True)
                for breakpoint in find_breakpoints(part.term, x)
            ]
        return self._breakpoints

    def check_derivatives(self, x: Array) -> bool:
        return sum(part.term.check_derivatives(x) for part in self.parts) > 0


def _by_unit(part: Part, x: Array, units: int) -> Matrix:
    jacobian = part.term.jacobian(x)
    if isinstance(part.units, int) and part.term.count == units:
        return jacobian
    summed = summing_matrix(part.unit_index, units) @ jacobian
    return summed if part.term.size > ALWAYS_DENSE else dense(summed)
