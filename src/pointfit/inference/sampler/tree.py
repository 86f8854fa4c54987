"""A fit's posterior as the groups of a DataTree."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.draws import SAMPLE_DIMS, natural_draws, usual_names, with_sample_coords
from pointfit.inference.sampler.discrete import discrete_posterior
from pointfit.inference.sampler.nuts import NUTPIE_KNOWS, check_options
from pointfit.inference.sampler.routes import sample
from pointfit.inference.sampler.target import Target
from pointfit.model.formula.design import DESIGNS
from pointfit.model.inputs.labels import as_dataset
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.progress import progress
from pointfit.result import Fit
from pointfit.terms.threads import threads_for


class Drawn(NamedTuple):
    groups: dict[str, xr.Dataset]
    problem: Problem
    points: Array  # by chain, draw and coordinate

    def trusted(self) -> "Drawn":
        """The same, or a ModelError if the draws failed their diagnostics."""
        attrs = self.groups["sample_stats"].attrs
        if not attrs["problems"]:
            return self
        if attrs["modes"] > 1 and not attrs["r_hat"] < tol.SAMPLER_R_HAT:
            advice = (
                f"NUTS cannot weigh the posterior's {attrs['modes']} modes. Choose priors that "
                "allow only one sign or labelling."
            )
        elif attrs["divergences"]:
            advice = (
                "The posterior has a funnel or a narrow curved ridge. Reparameterise the model, "
                "integrate its effects, or give it tighter priors."
            )
        else:
            advice = "Take more `draws`, or reparameterise the model or give it tighter priors."
        raise ModelError(
            f"The posterior could not be sampled well: {attrs['problems']}. {advice} "
            "pf.compare_posterior(fit).idata has the draws, to diagnose them."
        )


def posterior_groups(
    fit: Fit,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
    method: str = "auto",
    *,
    keeps_labels: bool = False,
    keep_dropped: bool = True,
    **options: Any,
) -> Drawn:
    """`posterior` and `sample_stats`, and `probabilities` if unknowns were summed out.

    The draws may have failed their diagnostics; see `Drawn.trusted`. `keeps_labels` leaves out the
    modes that only relabel the fit's. Without `keep_dropped`, the priors are those the fit used.
    """
    for name, count in (("draws", draws), ("chains", chains)):
        if not (isinstance(count, int | np.integer) and count >= 1):
            raise ModelError(f"`{name}` must be a whole number from 1 up, not {count!r}.")
    if method not in ("auto", "nuts"):
        raise ModelError(f'`method` must be "auto" or "nuts", not {method!r}.')
    check_options(options)
    rng, forced = generator(random_seed), options if options or method == "nuts" else None
    has_own_bar = not options.keys() <= NUTPIE_KNOWS  # as PyMC's sampler does
    with progress("Sampling", progressbar and not has_own_bar):
        target = Target(fit, methods.POSTERIOR_SAMPLE.check(fit), keep_dropped)
        if not target.size + len(target.latent):
            raise ModelError("Every continuous parameter is fixed, so there is nothing to sample.")
        with threads_for(target.size**3):  # blocks of rows and chains take the cores instead
            shape = int(chains), int(draws)
            found = sample(target, shape, rng, progressbar, forced, keeps_labels)
        problem, run, modes = target.problem, found.run, found.modes
        design = DESIGNS.get(problem.graph)
        names = list(dict.fromkeys([*usual_names(problem), *(design.needed if design else ())]))
        discrete, probabilities = discrete_posterior(problem, run.points, rng)
        values = natural_draws(problem, run.points, names) | discrete
    posterior = with_sample_coords(as_dataset(problem.parameters.axes, values, SAMPLE_DIMS))
    if design:  # Bambi reads the groups from the last axis
        posterior = posterior.transpose(
            ..., *(d for d in posterior.dims if "__factor_dim" in str(d))
        )
    posterior.attrs |= {"inference_library": "pointfit", "method": run.method}
    stats = xr.Dataset({name: (SAMPLE_DIMS, own) for name, own in run.stats.items()})
    stats.attrs |= {"method": run.method, "reason": found.reason} | run.diagnostics
    stats.attrs |= {"problems": "; ".join(run.problems), "modes": max(len(modes.peaks), 1)}
    stats.attrs |= {"has_more_modes": int(modes.has_more)}
    stats.attrs |= {"relabellings": len(modes.relabellings)} if keeps_labels else {}
    groups = {"posterior": posterior, "sample_stats": with_sample_coords(stats)}
    return Drawn(
        groups | ({"probabilities": probabilities} if discrete else {}), problem, run.points
    )
