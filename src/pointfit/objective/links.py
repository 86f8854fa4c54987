"""Finds how effects reach the rows when something lies between them, and sorts those links by kind.

The rows then read an extended vector: the parameters, followed by the coefficients of every
`Composite`. Each of those is free of the effects, or linear in them.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from pointfit.numerics.types import Array, Matrix, dense
from pointfit.objective.effect_rows import EffectRows
from pointfit.objective.joint import Joint, Part
from pointfit.terms.base import LARGEST_DENSE, Term
from pointfit.terms.coloured import Coloured
from pointfit.terms.composite import Composite, Total, row_core
from pointfit.terms.gaussian import GaussianTerm
from pointfit.terms.matrices import Covariances
from pointfit.terms.rowwise import RowTerm

_MOST_TOTALS = 30
_WHITENED_SHARE = 0.3  # of all the effects in one Gaussian vector, above which all is dense anyway


class NotLinearError(Exception):
    """The effects enter in a way that has no exact algebra here."""


class Linear:
    """A term that is linear in the effects. Its slopes in them may depend on other parameters."""

    def __init__(self, term: Term, latent: Array) -> None:
        core = row_core(term)
        inner = term.inner if isinstance(term, Composite) else ()
        if core is None or any(reads(own, latent) for own in inner):
            raise NotLinearError
        assert isinstance(term, RowTerm | Composite)
        rows, self.term = EffectRows(core, None, latent), term
        if rows.pairs:
            raise NotLinearError
        self.is_constant = not rows.mixed
        self.slopes = [term.with_formula(core.kernel.derivative((k,))) for k in rows.loadings]
        stacked = sparse.vstack(list(rows.loadings.values()), "coo")
        order = np.argsort(stacked.row % term.count, kind="stable")
        self._slope, self._loading = stacked.row[order], stacked.data[order]
        self.rows, self.cols, self._width = (
            self._slope % term.count,
            stacked.col[order],
            len(latent),
        )

    def values(self, x: Array) -> Array:
        """The entries of its Jacobian in the effects, at `rows` and `cols`."""
        return np.concatenate([own.rows(x) for own in self.slopes])[self._slope] * self._loading

    def constant(self, x: Array) -> Matrix:
        if not self.is_constant:
            raise NotLinearError
        shape = self.term.count, self._width
        matrix = sparse.csr_array((self.values(x), (self.rows, self.cols)), shape)
        matrix.eliminate_zeros()
        return matrix

    def pull_back(self, x: Array, cotangents: Array) -> Array:
        """The gradient of the weighted sum of those entries."""
        count = len(self.slopes) * self.term.count
        weights = np.bincount(self._slope, cotangents * self._loading, count)
        pairs = zip(self.slopes, np.split(weights, len(self.slopes)), strict=True)
        return sum(own.evaluate(x, 1, part).gradient for own, part in pairs)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class Process:
    """A vector mean + L z with standard normal z, where L L' is the one matrix of `matrices`.

    It lies at `places` of the extended vector, and `effects` numbers its effects among all. These
    are z, unless it is `centred`: then they are the vector itself, and that term is their density.
    """

    matrices: Covariances
    places: Array
    effects: Array
    constant: float
    centred: GaussianTerm | None = None


@dataclass
class Links:
    """`rows` read the extended vector, in which each of `inner` starts at its place."""

    size: int
    rows: list[Part] = field(default_factory=list)
    others: list[Part] = field(default_factory=list)
    inner: list[tuple[Term, Array]] = field(default_factory=list)
    sparse: list[tuple[Linear, Array]] = field(default_factory=list)
    totals: list[tuple[Array, Array]] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    gaussians: list[tuple[Part, Matrix]] = field(default_factory=list)


def reads(term: Term, coordinates: Array) -> bool:
    return bool(np.isin(term.depends, coordinates).any())


def find_links(joint: Joint, latent: Array, x: Array) -> Links:
    """Raises `NotLinearError` unless every part has one of the kinds. Any `x` will do."""
    links, composite, gaussians = Links(joint.size), [], []
    for part in joint.parts:
        term = part.term
        if not reads(term, latent):
            links.others.append(part)
        elif isinstance(term, GaussianTerm):
            gaussians.append((part, _residual_loading(term, latent, x)))
        elif row_core(term) is None:
            raise NotLinearError
        else:
            inner = term.inner if isinstance(term, Composite) else ()
            runs = [np.arange(joint.size), *(_place(links, own) for own in inner)]
            composite.append((part, np.concatenate(runs)))
    links.rows = [replace(p, term=moved(p.term, places, links.size)) for p, places in composite]
    for term, places in links.inner:
        if isinstance(term, Coloured) and reads(term, latent):
            links.processes.append(_non_centred(term, places, links, latent, x))
        elif isinstance(term, Total) and reads(term, latent):
            links.totals.append((Linear(term.whole, latent).constant(x).sum(0), places))
        elif reads(term, latent):
            links.sparse.append((Linear(term, latent), places))
    for part, loading in gaussians:
        process = None if links.totals else _centred(part, loading, latent, links.processes)
        links.processes += [process] if process else []
        links.gaussians += [] if process else [(part, loading)]
    _require_separate(links, latent)
    return links


def _place(links: Links, term: Term) -> Array:
    for known, places in links.inner:
        if known is term or (known.source is not None and known.source is term.source):
            return places
    links.inner.append((term, links.size + np.arange(term.count)))
    links.size += term.count
    return links.inner[-1][1]


def moved(term: Term, places: Array, size: int) -> RowTerm:
    """The row-wise part of a term, reading each of its coordinates from a new place."""
    core = row_core(term)
    assert core is not None
    scalars = {predictor: int(places[at]) for predictor, at in core.scalars.items()}
    designs = [replace(design, index=places[design.index]) for design in core.designs]
    return RowTerm(core.formula, core.columns, scalars, designs, core.count, size)


def _residual_loading(term: GaussianTerm, latent: Array, x: Array) -> Matrix:
    residuals = term.forms.residuals
    if np.isin(term.forms.matrices.positions, latent).any():
        raise NotLinearError
    loading = Linear(residuals.term, latent).constant(x)
    return loading if residuals.data is None else -sparse.vstack([loading] * term.count, "csr")


def _selected(loading: Matrix) -> Array | None:
    """The effects, if each row is just one of them and no two rows are the same."""
    is_plain = (np.diff(loading.indptr) == 1).all() and (loading.data == 1).all()
    is_distinct = len(np.unique(loading.indices)) == loading.shape[0]
    return loading.indices if is_plain and is_distinct else None


def is_normal(density: Joint, latent: Array, x: Array) -> bool:
    """Whether the graph shows this to be a normal density of just these effects, with mass one."""
    term = density.parts[0].term if len(density.parts) == 1 else None
    if not (isinstance(term, GaussianTerm) and term.power == -1):
        return False
    try:
        effects = _selected(_residual_loading(term, latent, x))
    except NotLinearError:
        return False
    constant = -term.forms.matrices.size * np.log(2 * np.pi) / 2
    is_whole = effects is not None and len(effects) == len(latent)
    return is_whole and np.allclose(term.constants, constant, 1e-12)


def _centred(part: Part, loading: Matrix, latent: Array, known: list[Process]) -> Process | None:
    term, effects = part.term, _selected(loading)
    assert isinstance(term, GaussianTerm)
    if effects is None or term.count > 1 or term.power != -1 or part.is_likelihood:
        return None
    is_dense = bool(known) or len(effects) > _WHITENED_SHARE * len(latent)
    is_shared = any(np.isin(effects, other.effects).any() for other in known)
    if is_shared or not is_dense or len(latent) > LARGEST_DENSE:
        return None
    return Process(term.forms.matrices, latent[effects], effects, term.constants[0], term)


def _non_centred(term: Coloured, places: Array, links: Links, latent: Array, x: Array) -> Process:
    """Takes the density of the noise out of `links.rows`, since the process stands for it."""
    effects = _selected(Linear(term.noise, latent).constant(x))
    if effects is None or np.isin(term.matrices.positions, latent).any():
        raise NotLinearError
    own, origin = np.sort(latent[effects]), np.zeros(links.size)
    densities = [part for part in links.rows if reads(part.term, own)]
    density = densities[0].term if len(densities) == 1 else None
    if not (
        isinstance(density, RowTerm)
        and not densities[0].is_likelihood
        and density.kernel.is_quadratic
        and np.array_equal(density.depends, own)
        and np.array_equal(term.noise.depends, own)
        and not term.noise.rows(origin[: term.size]).any()
    ):
        raise NotLinearError
    value, gradient, hessian = density.evaluate(origin, 2)
    is_white = (dense(hessian.diagonal())[own] == -1).all() and abs(hessian).sum() == len(own)
    if gradient.any() or not is_white:
        raise NotLinearError
    links.rows.remove(densities[0])
    return Process(term.matrices, places, effects, value)


def _require_separate(links: Links, latent: Array) -> None:
    """The noise of a process may reach the rows through that process alone."""
    noise = [own.effects for own in links.processes if own.centred is None]
    readers = [own.term for own, _ in links.sparse] + [part.term for part, _ in links.gaussians]
    readers += [own.centred for own in links.processes if own.centred is not None]
    is_shared = any(reads(term, latent[effects]) for term in readers for effects in noise)
    is_too_wide = bool(links.totals) or len(latent) > LARGEST_DENSE
    if is_shared or len(links.totals) > _MOST_TOTALS or (links.processes and is_too_wide):
        raise NotLinearError
