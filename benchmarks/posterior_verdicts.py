"""The verdicts of `compare_posterior` beside those from long runs of nutpie on the PyMC model.

    python benchmarks/posterior_verdicts.py [--draws N] FOLDER KEPT [NAME ...]

FOLDER has `models.py` and `cases/NAME/data.csv`. nutpie's draws are kept in the folder KEPT, and
are made only if they are not there. A verdict is "unclear" within Monte Carlo error of a limit.
"""

import argparse
import os
from pathlib import Path

import nutpie
import xarray as xr
from posterior import declared, effective_draws
from timing import header, row

import pointfit as pf


def long_run(model, file, draws):
    if not file.exists():
        compiled = nutpie.compile_pymc_model(model)
        options = {"adaptation": "low_rank", "target_accept": 0.9, "progress_bar": False}
        tree = nutpie.sample(
            compiled, chains=4, tune=max(draws // 7, 200), draws=draws, seed=0, **options
        )
        groups = {"posterior": tree.posterior, "sample_stats": tree.sample_stats}
        groups = {name: own.to_dataset().drop_attrs() for name, own in groups.items()}
        groups["sample_stats"] = groups["sample_stats"][["diverging"]]
        xr.DataTree.from_dict(groups).to_netcdf(file)
    return xr.load_datatree(file)


def main(reference, kept, names, draws):
    Path(kept).mkdir(exist_ok=True)
    header("Case", "NUTS: ESS", "Divergences", "Same", "Unclear on one side", "Opposite")
    for name in names or sorted(os.listdir(Path(reference, "cases"))):
        model, options = declared(name, reference)
        fit = pf.fit(model, progressbar=False, **options)
        try:
            ours = pf.compare_posterior(fit, progressbar=False).table["verdict"]
        except pf.ModelError as error:
            row(name, str(error))
            continue
        tree = long_run(model, Path(kept, f"{name}.nc"), draws)
        theirs = pf.compare_posterior(fit, tree).table["verdict"]
        pairs = [{ours[label], word} for label, word in theirs.items()]
        same, opposite = sum(len(own) == 1 for own in pairs), pairs.count({"holds", "fails"})
        ess, divergences = effective_draws(model, tree).min(), tree.sample_stats["diverging"].sum()
        row(name, round(ess), int(divergences), same, len(pairs) - same - opposite, opposite)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("reference")
    parser.add_argument("kept")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--draws", type=int, default=4000, help="in each of four chains")
    main(**vars(parser.parse_args()))
