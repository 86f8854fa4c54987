"""`save` and `load`: what a file holds of a fit."""

import os
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pointfit.errors import Finding, ModelError
from pointfit.inference.draws import usual_names
from pointfit.model.formula.design import DESIGNS
from pointfit.objective.fingerprint import Fingerprint
from pointfit.optimize.progress import progress
from pointfit.report import netcdf
from pointfit.report.export import DATA_GROUPS, data_groups, drawn_groups, require_count
from pointfit.report.revival import OWN_DATA, revive, snapshot, tuples_in
from pointfit.report.summary import require_fit
from pointfit.result import Description, Fit, Mode
from pointfit.terms.gaussian import covariances_in

_TABLES = ("estimate", "se", "lower_bound", "upper_bound")
_SCALARS = ("objective", "loglik", "logp", "nobs", "df", "status")
_LARGEST_DETERMINISTIC = 100_000  # values; a larger one would make up most of the file
_DRAWN_VALUES = 5_000_000  # 40 MB of draws
_FACTORING, _FEWEST_DRAWS = 3e10, 100  # each draw of a latent process takes the cube of its size
_USUAL_DRAWS = 4000
_MODE = "local_maximum"


def save(
    fit: Fit,
    path: str | os.PathLike[str],
    *,
    include_data: bool | None = None,
    deterministics: bool = True,
    draws: int | None = None,
) -> None:
    """Write the fit to one netCDF file, which ArviZ and xarray can open too. Nothing is pickled.

    An interrupted save leaves any earlier file whole.

    Parameters
    ----------
    include_data : bool, optional
        By default the file holds only what the model cannot supply again: `weights`, and arrays
        given as ``data=``. True adds ArviZ's `observed_data` and `constant_data`. False leaves
        out the ``data=`` arrays too, and `load` then needs them.
    deterministics : bool
        Keep Deterministics of up to 100,000 values. One with a value for each row can give away
        the data.
    draws : int, optional
        How many draws to keep for `to_arviz`. By default 4,000, or fewer if they would pass 40 MB
        or each needs a large factorisation.
    """
    require_fit(fit, "pf.save")
    if draws is not None:
        require_count(draws)
    about = fit.description
    names = [
        name
        for name, values in fit.estimate.items()
        if name in (*about.parameters, *about.integrated)
        or (deterministics and values.size <= _LARGEST_DETERMINISTIC)
    ]
    record = {name: getattr(fit, name) for name in _SCALARS} | {
        "pointfit_version": version("pointfit"),
        "description": asdict(about),
        "findings": [asdict(finding) for finding in fit.findings],
        "modes": [[mode.loglik, mode.logp] for mode in fit.modes],
        "edf": fit.stored_edf if fit.state is None else fit.edf.to_dict(),
        "fingerprint": fit.fingerprint and asdict(fit.fingerprint),
    }
    with progress("Saving", True):
        groups = {table: getattr(fit, table)[names] for table in _TABLES}
        groups |= {} if fit.t_df is None else {"t_df": fit.t_df[names]}
        groups["modes"] = xr.concat([mode.estimate for mode in fit.modes], _MODE, data_vars="all")
        if fit.state is None:
            groups |= _kept_groups(fit, names, draws)
        else:
            groups |= _fresh_groups(fit, names, draws, bool(include_data))
        if include_data is False:
            groups = {n: g for n, g in groups.items() if n not in (OWN_DATA, *DATA_GROUPS)}
        netcdf.write(Path(path).expanduser(), record, groups)


def _fresh_groups(
    fit: Fit, names: list[Any], draws: int | None, with_data: bool
) -> dict[str, xr.Dataset]:
    solution = fit.solution("pf.save")
    groups = snapshot(solution) | (data_groups(solution.problem) if with_data else {})
    design = DESIGNS.get(solution.problem.graph)
    usual = {*usual_names(solution.problem), *(design.needed if design else ())}
    drawn = [name for name in names if name in usual]
    size = max(sum(fit.estimate[name].size for name in drawn), len(solution.x), 1)
    terms = map(solution.problem.quantity, drawn)
    work = sum(own.size**3 for term in terms for own in covariances_in(term))
    most = np.clip(_FACTORING // (work + 1), _FEWEST_DRAWS, _USUAL_DRAWS)
    count = draws or int(np.clip(_DRAWN_VALUES // size, 1, most))
    # A fit with no usable approximation is still worth keeping; to_arviz says what is missing.
    with suppress(ModelError):
        groups |= drawn_groups(fit, None, count, drawn)
    return groups


def _kept_groups(fit: Fit, names: list[Any], draws: int | None) -> dict[str, xr.Dataset]:
    groups = dict(fit.stored)
    if (posterior := groups.get("posterior")) is not None:
        groups["posterior"] = posterior[[n for n in names if n in posterior]].isel(
            draw=slice(draws)
        )
    return groups


def load(
    path: str | os.PathLike[str],
    model: pm.Model | None = None,
    *,
    data: object = None,
    weights: Any = None,
) -> Fit:
    """Read a saved fit. Its numbers are the saved ones: no new search is made.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        Without it, the fit prints, summarises and exports. With it, the fit does everything,
        once the model has been shown to have the same objective and the same maximum.
    data : dict, optional
        The fit's ``data=``, if the file does not hold it: Dask or sparse arrays, or anything
        left out by ``include_data=False``.
    weights : optional
        The `weights` of a fit to Dask data. The file holds those of any other fit.

    Raises
    ------
    ModelError
        If the file is damaged, foreign or from a newer version, or the model or data differ.
    """
    if model is None and not (data is None and weights is None):
        raise ModelError("`data` and `weights` need the model: pf.load(path, model, data=...).")
    record, groups = netcdf.read(Path(path).expanduser())
    stacked, tables = groups.pop("modes"), {table: groups.pop(table) for table in _TABLES}
    saved = Fit(
        **{name: record[name] for name in _SCALARS},
        **tables,  # type: ignore[arg-type]
        description=Description(**tuples_in(record["description"])),
        findings=tuple(Finding(**tuples_in(finding)) for finding in record["findings"]),
        modes=tuple(
            Mode(stacked.isel({_MODE: i}, missing_dims="ignore"), *heights)
            for i, heights in enumerate(record["modes"])
        ),
        t_df=groups.pop("t_df", None),
        stored_edf=record.get("edf"),
        stored=groups,
        stored_fingerprint=(kept := record.get("fingerprint")) and Fingerprint.from_record(kept),
    )
    if model is None:
        return saved
    with progress("Loading", True):
        return revive(saved, model, data, weights)
