"""The frozen result of a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, singledispatch

import pandas as pd
import xarray as xr

from pointfit.diagnose.reml import effective_df
from pointfit.diagnose.solution import Solution
from pointfit.errors import Finding, ModelError
from pointfit.objective.fingerprint import Fingerprint, fingerprint
from pointfit.optimize.progress import quietly


@singledispatch
def as_text(result: object) -> str:
    """How a result prints. The report layer registers the real thing."""
    return object.__repr__(result)


@singledispatch
def as_html(result: object) -> str:
    """How a result shows in a notebook."""
    raise NotImplementedError


@dataclass(frozen=True)
class Mode:
    """A local maximum: its free variables, log-likelihood and objective."""

    estimate: xr.Dataset
    loglik: float
    logp: float


@dataclass(frozen=True)
class Description:
    """What was maximised, by the names of the variables in each role."""

    modelled: tuple[str, ...]
    conditioned_on: tuple[str, ...]
    parameters: tuple[str, ...]
    priors_used: tuple[str, ...]
    priors_dropped: tuple[str, ...]
    fixed: tuple[str, ...]
    integrated: tuple[str, ...]
    left_out: tuple[str, ...]
    method: str  # how the effects were integrated
    data_digest: str
    restricted_df: int  # coefficients with flat priors that were integrated out, as in REML
    coefficients: tuple[str, ...] = ()  # the variables that hold those
    by_effect: tuple[str, ...] = ()  # the other integrated variables, and what depends on them
    is_sampled: bool = False  # whether the weights are sampling weights


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A certified maximum. A number that does not exist is NaN or inf, with a finding.

    Attributes
    ----------
    objective : {"MLE", "MAP"}
    estimate, se : xarray.Dataset
        Over the free variables and Deterministics, on the natural scale.
    loglik : float
        The log-likelihood with all its constants and no prior; marginal if effects were integrated.
    logp : float
        The value that was maximised.
    nobs, df : float
        The number of observations, and of identified free dimensions with REML's coefficients.
    status : {"regular", "boundary", "infinite", "unidentified", "nonsmooth"}
    findings : tuple of Finding
        What is irregular, why, and what to do.
    modes : tuple of Mode
        The distinct local maxima that were found, best first.
    description : Description
        Which variables played which role.
    t_df : xarray.Dataset or None
        Under REML, Satterthwaite's degrees of freedom for each value.
    """

    objective: str
    estimate: xr.Dataset
    se: xr.Dataset
    loglik: float
    logp: float
    nobs: float
    df: float
    status: str
    findings: tuple[Finding, ...]
    modes: tuple[Mode, ...]
    description: Description
    lower_bound: xr.Dataset
    upper_bound: xr.Dataset
    state: Solution | None = None  # None once loaded without the model
    stored: Mapping[str, xr.Dataset] = field(default_factory=dict)  # what a file had instead
    stored_fingerprint: Fingerprint | None = None
    t_df: xr.Dataset | None = None
    stored_edf: Mapping[str, float] | None = None

    @property
    def conditional(self) -> bool:
        """Whether the likelihood conditions on covariates, as opposed to being joint."""
        return bool(self.description.conditioned_on)

    @property
    def aic(self) -> float:
        return self._criterion(2)

    @property
    def bic(self) -> float:
        return self._criterion(math.log(self.nobs))

    def _criterion(self, penalty: float) -> float:
        """Sampling weights make a pseudo-likelihood, for which the penalty would be wrong."""
        return math.nan if self.description.is_sampled else penalty * self.df - 2 * self.loglik

    @property
    def edf(self) -> pd.Series:
        """The effective degrees of freedom of each integrated variable, such as a smooth."""
        return pd.Series(self._edf, dtype=float, name="edf")

    @cached_property
    def _edf(self) -> Mapping[str, float]:
        if self.stored_edf is not None or not self.description.integrated:
            return self.stored_edf or {}
        solution = self.solution("fit.edf")
        with quietly():
            return effective_df(solution.problem, solution.x, solution.covariance.conditional())

    @property
    def cross_entropy(self) -> float:
        """The negative log-likelihood for each observation, in nats."""
        return -self.loglik / self.nobs

    @cached_property
    def fingerprint(self) -> Fingerprint | None:
        if self.state is None:
            return self.stored_fingerprint
        with quietly():
            return fingerprint(self.solution("A comparison").problem)

    def solution(self, purpose: str) -> Solution:
        """The model and data behind the fit, once they are known to be unchanged."""
        if self.state is None:
            raise ModelError(f"{purpose} needs the model. Load the fit with pf.load(path, model).")
        self.state.problem.binding.verify()
        return self.state

    def __deepcopy__(self, memo: object) -> "Fit":
        return self

    def __getstate__(self) -> dict[str, object]:
        """A pickled fit keeps its numbers but not its model, like one loaded without it."""
        edf = self.stored_edf if self.state is None else self._edf
        return vars(self) | {
            "state": None,
            "stored_fingerprint": self.fingerprint,
            "stored_edf": edf,
        }

    def __copy__(self) -> "Fit":
        return self

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
