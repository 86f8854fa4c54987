"""Covariances of a fit: observed, expected, outer-product, sandwich and jackknife.

Each is held as a root R in the unconstrained coordinates. By the delta method, a quantity with the
Jacobian J then has the covariance J R R' J', so no matrix over all the quantities is ever needed.
"""

from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

import pointfit.tolerances as tol
from pointfit.diagnose.information import (
    covariance_root,
    expected_information,
    prior_curvature,
)
from pointfit.diagnose.reml import RemlCovariance
from pointfit.diagnose.sandwich import PartialCovariance, meat, sandwich, without_errors
from pointfit.errors import Finding, ModelError
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.effect_draws import with_effects_redrawn
from pointfit.inference.jackknife import jackknife
from pointfit.inference.quantities import Quantity, by_variable, resolve, solution_of
from pointfit.inference.uncertainty import (
    Uncertainty,
    quadratic_distance,
    require_draws,
    wald_interval,
)
from pointfit.numerics.covariance import FactoredCovariance
from pointfit.numerics.symmetric import inverse_root
from pointfit.numerics.types import Array
from pointfit.optimize.progress import progress, quietly
from pointfit.result import Fit
from pointfit.terms.base import LARGEST_DENSE, Term
from pointfit.terms.combination import Combination

_KINDS = ("observed", "expected", "opg", "sandwich", "jackknife")


class Covariance(Uncertainty):
    """A normal approximation to a fit's uncertainty.

    Attributes
    ----------
    kind : str
    se : xarray.Dataset
    matrix : pandas.DataFrame
        Over the variables that were maximised and REML's coefficients, on the natural scale.
    t_df : xarray.Dataset or None
        The degrees of freedom of Student's t, under REML or for a jackknife.
    mc_error : float
        The largest relative Monte Carlo error of a standard error; 0 when nothing was simulated.
    findings : tuple of Finding
        Names any values that a sandwich has too few rows or clusters for. Their errors are NaN.
    """

    _pickled = ("mc_error", "findings", "se", "matrix", "t_df")

    def __init__(
        self,
        fit: Fit,
        kind: str,
        spread: FactoredCovariance | None = None,
        mc_error: float = 0.0,
        df: float | None = None,
    ) -> None:
        self.fit, self.kind, self.mc_error, self._df = fit, kind, mc_error, df
        self._solution = solution_of(fit, "A covariance")
        self.spread = spread or self._solution.errors
        self._last_degrees: tuple[Term, Array] | None = None

    def _read(self, quantity: Quantity) -> tuple[Array, Array]:
        return quantity.read(self.spread)[:2]

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        return without_errors(self._solution, self.spread)

    def degrees(self, quantity: Quantity) -> Array | None:
        term = quantity.term
        if not isinstance(self.spread, RemlCovariance):
            return None if self._df is None else np.full(term.count, self._df)
        if self._last_degrees is None or self._last_degrees[0] is not term:
            self._last_degrees = term, self.spread.degrees(term)
        return self._last_degrees[1]

    def denominator(self, quantities: list[Quantity]) -> float | None:
        """Under REML, Fai and Cornelius's: F has the mean of its independent squared t's."""
        if not isinstance(self.spread, RemlCovariance):
            return self._df
        values, vectors = np.linalg.eigh(self._between(quantities)[1])
        rank = self.distance(quantities, self._between(quantities)[0])[1]
        ends = np.cumsum([quantity.term.count for quantity in quantities])[:-1]
        blocks = np.split(vectors[:, len(values) - rank :].T, ends, axis=1)
        parts = [(block, own.term) for block, own in zip(blocks, quantities, strict=True)]
        each = self.spread.degrees(Combination(parts))
        if np.allclose(each, each[0], tol.SAME_DEGREES, 0):
            return float(each.mean())
        return 2.0 if each.min() <= 2 else float(2 + 1 / np.mean(1 / (each - 2)))

    @cached_property
    def t_df(self) -> xr.Dataset | None:
        if self._df is None and not isinstance(self.spread, RemlCovariance):
            return None
        return by_variable(self._solution, lambda quantity: np.asarray(self.degrees(quantity)))

    @cached_property
    def se(self) -> xr.Dataset:
        return by_variable(self._solution, lambda quantity: self._read(quantity)[1])

    @cached_property
    def matrix(self) -> pd.DataFrame:
        with quietly():
            problem = self._solution.problem
            quantities = resolve(self._solution, problem.reml_names + problem.visible, "var_names")
            labels = [label for quantity in quantities for label in quantity.labels]
            return pd.DataFrame(self._between(quantities)[1], labels, labels)

    def _between(self, quantities: list[Quantity]) -> tuple[Array, Array]:
        count = sum(quantity.term.count for quantity in quantities)
        if count > LARGEST_DENSE:
            raise ModelError(
                f"A covariance matrix of {count:,} values is past the limit of {LARGEST_DENSE:,}. "
                "Use `.se`, or pf.derive for the combinations that matter."
            )
        estimate, se = map(np.concatenate, zip(*map(self._read, quantities), strict=True))
        slopes = [sparse.csr_array(q.term.jacobian(self._solution.x)) for q in quantities]
        exists = np.where(np.isnan(se), np.nan, se > 0)
        matrix = self.spread.covariance(sparse.vstack(slopes, "csr"))
        return estimate, matrix * exists * exists[:, None]

    def assess(self, quantity: Quantity, ci_prob: float) -> tuple[Array, Array, Array, Array]:
        estimate, se = self._read(quantity)
        df = self.degrees(quantity)
        return estimate, se, *wald_interval(estimate, se, quantity.bounds(), ci_prob, df)

    def points(self, count: int, rng: np.random.Generator) -> Array:
        points = self._solution.on_constraints(self._solution.x + self.spread.draw(rng, count))
        if self.spread.factor is not None:
            points = with_effects_redrawn(self._solution, points, rng)
        if isinstance(self.spread, PartialCovariance):
            points[:, self.spread.lacks(sparse.eye_array(points.shape[1], format="csr"))] = np.nan
        return points

    def root(self, quantity: Quantity) -> Array:
        values, vectors = np.linalg.eigh(self._between([quantity])[1])
        return vectors * np.sqrt(np.maximum(values, 0))

    def distance(self, quantities: list[Quantity], targets: Array) -> tuple[float, int]:
        estimate, matrix = self._between(quantities)
        return quadratic_distance(estimate - targets, matrix)

    def __repr__(self) -> str:
        simulated = f", simulated to within {self.mc_error:.1%}" if self.mc_error else ""
        title = f"<Covariance: {self.kind}{simulated}; see .se and .matrix>"
        return "\n".join([title, *map(str, self.findings)])


def _own_kind(fit: Fit) -> str:
    return "sandwich" if isinstance(fit, Fit) and fit.description.is_sampled else "observed"


def chosen(fit: Fit, using: Uncertainty | None) -> Uncertainty:
    """The argument `using`, checked; by default the fit's own covariance."""
    if using is None:
        return Covariance(fit, _own_kind(fit))
    if not isinstance(using, Uncertainty):
        given = "a fit. pf.lr_test compares two" if isinstance(using, Fit) else repr(using)
        raise ModelError(
            f"`using` needs the result of pf.covariance, pf.profile or pf.bootstrap, not {given}."
        )
    if not using.has_model:
        raise ModelError(
            "`using` was pickled, so it has its numbers but not the model, and only pf.summary can "
            "use it. Compute it again from a fit that has its model."
        )
    if using.fit is not fit:
        raise ModelError("`using` was computed from another fit.")
    return using


def covariance(
    fit: Fit,
    kind: str = "observed",
    cluster: object = None,
    lags: int | None = None,
    *,
    draws: int = 200,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Covariance:
    """The covariance of a fit. For a MAP, every kind includes the prior's curvature.

    Parameters
    ----------
    kind : {"observed", "expected", "opg", "sandwich", "jackknife"}
        The fit's own; Fisher information; the outer product of the scores; the sandwich, which
        holds when the model is wrong (HC0, with no small-sample factor); or the jackknife, which
        does so with few clusters too. It leaves out each of G rows, groups or clusters in turn,
        takes (G - 1) / G of the squares about the estimate, and has G - 1 degrees of freedom.
    cluster : array, or two arrays, optional
        A label for each row, for clustered errors. A sandwich may be clustered two ways.
    lags : int, optional
        For Newey-West sandwich errors, with the rows in time order.
    draws, random_seed
        The data sets to simulate when the expected information has no exact sum.
    """
    if kind not in _KINDS:
        raise ModelError(f"`kind` must be one of {', '.join(_KINDS)}, not {kind!r}.")
    if kind != "sandwich" and (lags is not None or (cluster is not None and kind != "jackknife")):
        raise ModelError('`cluster` and `lags` need kind="sandwich"; "jackknife" takes `cluster`.')
    if cluster is not None and lags is not None:
        raise ModelError("`lags` needs plain rows in time order, with no `cluster`.")
    require_draws(draws)
    solution = methods.OBSERVED_INFORMATION.check(fit)
    is_known = not len(solution.smooth.free) and not (kind == "jackknife" and fit.t_df)
    if kind == "observed" or solution.maximum.exact_fit or is_known:
        return Covariance(fit, _own_kind(fit) if kind == "observed" else kind)
    with progress("Covariance", progressbar):
        _method(kind, cluster, lags).require_needs(fit)
        if kind == "jackknife":
            spread, df = jackknife(solution, cluster)
            return Covariance(fit, kind, spread, df=df)
        if kind == "sandwich":
            return Covariance(fit, kind, sandwich(solution, cluster, lags))
        basis = covariance_root(solution)
        if kind == "opg":
            stack = meat(solution, basis).matrix[None]
        else:
            stack = expected_information(solution, basis, draws, generator(random_seed))
        information = stack.mean(0) + prior_curvature(solution, basis)
        root, is_positive = inverse_root(information, tol.SINGULAR_INFORMATION)
        if not is_positive.all():
            raise ModelError(
                f"The {kind} information is singular here, so it gives no errors. "
                "Use pf.bootstrap or pf.profile."
            )
        error = _monte_carlo_error(stack, basis[solution.smooth.free] @ root, root)
        spread = solution.restricted.objective.latent.covariance(solution.maximum.x, basis @ root)
        return Covariance(fit, kind, solution.as_reported(spread), error)


def _method(kind: str, cluster: object, lags: int | None) -> methods.Method:
    if kind == "jackknife":
        return methods.JACKKNIFE if cluster is None else methods.CLUSTER_JACKKNIFE
    if kind != "sandwich":
        return methods.OUTER_PRODUCT if kind == "opg" else methods.EXPECTED_INFORMATION
    if lags is not None:
        return methods.NEWEY_WEST
    return methods.SANDWICH if cluster is None else methods.CLUSTER_SANDWICH


def _monte_carlo_error(stack: Array, images: Array, root: Array) -> float:
    """The largest relative error of a standard error, from a stack of simulated informations.

    To first order a variance is v'Iv for a fixed v, so its error is that of a mean over the stack.
    A standard error has half the relative error of its variance.
    """
    if len(stack) == 1:
        return 0.0
    v = images @ root.T
    variances = np.einsum("dja,ja->dj", v @ stack, v)
    spread = np.nanmax(variances.std(0, ddof=1) / np.square(images).sum(1))
    return float(spread / 2 / np.sqrt(len(stack)))
