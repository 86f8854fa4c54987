"""`sample_posterior`: draws from the exact posterior, as an ArviZ DataTree."""

import warnings
from typing import Any

import xarray as xr

from pointfit.fit import Seed
from pointfit.inference.draws import pointwise_loglik, with_sample_coords
from pointfit.inference.sampler.tree import posterior_groups
from pointfit.optimize.progress import quietly
from pointfit.report.export import data_groups
from pointfit.report.netcdf import without_slashes
from pointfit.result import Fit


def sample_posterior(
    fit: Fit,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
    *,
    method: str = "auto",
    log_likelihood: bool = False,
    **sample_kwargs: Any,
) -> xr.DataTree:
    """Draws from the model's exact posterior, with all its priors, for ArviZ and PyMC.

    Metropolis proposals are made from the fit's modes and curvature. Their draws are returned
    only if they pass the diagnostics, and otherwise NUTS is run. The attributes of `sample_stats`
    hold the `method` and those diagnostics. Discrete unknowns that were summed out are drawn too,
    and the group `probabilities` has the posterior probability of each of their values.

    Parameters
    ----------
    method : {"auto", "nuts"}
        Any other keyword goes to `pymc.sample`, and forces a single run of NUTS.
    log_likelihood : bool
        Add the pointwise log-likelihood, for `arviz.loo`.

    Raises
    ------
    ModelError
        If the posterior is improper, or no sampler passes the diagnostics.
    """
    groups, problem, points = posterior_groups(
        fit, draws, chains, random_seed, progressbar, method, **sample_kwargs
    ).trusted()
    if log_likelihood:
        with quietly():
            by_chain = [pointwise_loglik(problem, chain) for chain in points]
        groups["log_likelihood"] = with_sample_coords(xr.concat(by_chain, "chain"))
    if groups["sample_stats"].attrs["has_more_modes"]:
        warnings.warn(
            "The posterior has more modes than can be listed, and the draws are from some of them. "
            "If they differ only in signs or labels, what does not depend on those is still right.",
            stacklevel=2,
        )
    groups |= data_groups(problem)
    tree = xr.DataTree.from_dict({name: without_slashes(own) for name, own in groups.items()})
    tree.attrs["method"] = groups["posterior"].attrs["method"]
    return tree
