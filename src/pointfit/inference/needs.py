"""What a method of inference may need of a fit.

A need is a function of a fit. It returns None if the fit meets it, and otherwise the rest of a
sentence that begins with the method's name. Each need is tested and worded here only; `methods.py`
says which method has which. Each docstring is printed in docs/methods.md.
"""

from collections.abc import Callable

from pointfit.diagnose.solution import Solution
from pointfit.errors import listing
from pointfit.inference.prior_mass import prior_potentials
from pointfit.inference.propriety import improper_priors, posterior_mode
from pointfit.model.structure import Declared, ModelGraph
from pointfit.result import Fit

type Need = Callable[[Fit], str | None]

_FEWEST_FOR_SKEWNESS = 3  # units; the centred scores of two are always symmetric


def _solution(fit: Fit) -> Solution:
    assert fit.state is not None, "`Method.check` has already asked for the model"
    return fit.state


def _has_effects(fit: Fit) -> bool:
    return len(_solution(fit).restricted.objective.latent.coordinates) > 0


# --- The data -------------------------------------------------------------------------------------


def in_memory(fit: Fit) -> str | None:
    """The rows are in memory, not on Dask."""
    if not _solution(fit).problem.is_partitioned:
        return None
    return (
        "is not available for Dask data, which stay in partitions. Fit data that are in memory, "
        "or a sample of them."
    )


def unweighted(fit: Fit) -> str | None:
    """The fit has no `weights`."""
    if _solution(fit).problem.request.weights is None:
        return None
    return "is not available with weights."


def true_likelihood(fit: Fit) -> str | None:
    """The fit has no `sampling_weights`."""
    if not fit.description.is_sampled:
        return None
    return (
        "needs a true likelihood, which sampling weights do not give. The fit's own errors, "
        "pf.wald_test, the jackknife and the bootstrap of cases allow for them."
    )


def independent_rows(fit: Fit) -> str | None:
    """The likelihood is a sum over rows that do not read one another."""
    problem = _solution(fit).problem
    if whole := problem.assembly.indivisible:
        return f"needs a sum over independent rows, and `{whole[0]}` is one joint density."
    if linked := problem.linked_rows:
        return (
            f"needs independent rows, and the rows of `{linked[0]}` read one another through the "
            "parameters, as in a risk set."
        )
    return None


def exchangeable_units(fit: Fit) -> str | None:
    """The units are not the steps of a series."""
    if not (ordered := _solution(fit).problem.assembly.ordered):
        return None
    return (
        f"needs units that may come in any order, and those of `{ordered[0]}` are the steps of a "
        "series, each given the ones before it."
    )


def known_units(fit: Fit) -> str | None:
    """The model shows which observed variables share their rows."""
    doubt = _solution(fit).problem.assembly.layout.doubt
    return f"needs to know the independent units. {doubt}" if doubt else None


def one_table(fit: Fit) -> str | None:
    """The observed variables are columns of one table, so the rows have one order."""
    if not any(_solution(fit).problem.assembly.first_unit.values()):
        return None
    return "needs observed variables that are columns of one table."


def enough_groups(fit: Fit) -> str | None:
    """Any integrated effects leave more independent groups than there are parameters."""
    if not _has_effects(fit):
        return None
    solution = _solution(fit)
    groups, size = solution.restricted.objective.units.count, solution.covariance.root.shape[1]
    if groups > size:
        return None
    if fit.description.restricted_df:
        return (
            "needs independent groups, and under REML the coefficients link all the rows. Fit "
            'without REML, or use pf.covariance(fit, "jackknife").'
        )
    if groups == 1:
        return (
            "needs more groups than parameters, and finds only one: the effects are crossed or "
            "linked, or reach the rows through a recursion or another term that is not row-wise."
        )
    return (
        "needs more groups than parameters. "
        f"Too few independent groups: {groups}, for {size} parameters."
    )


def several_units(fit: Fit) -> str | None:
    """There are at least three independent rows or groups."""
    if _solution(fit).restricted.objective.units.count >= _FEWEST_FOR_SKEWNESS:
        return None
    return "needs independent rows or groups."


# --- The model ------------------------------------------------------------------------------------


def simulable(fit: Fit) -> str | None:
    """No part of the likelihood is a Potential, so new data can be drawn."""
    problem = _solution(fit).problem
    for name in problem.graph.potential_sources:
        if problem.request.role(problem.graph, name) != "prior":
            return (
                f"needs new data, which cannot be simulated: the Potential `{name}` may be part "
                "of the likelihood and has no way to draw."
            )
    return None


def observed_variable(fit: Fit) -> str | None:
    """The model has an observed variable, not only Potentials."""
    return None if _solution(fit).problem.graph.observed else "finds no observed variable."


def no_effects(fit: Fit) -> str | None:
    """No continuous effects are integrated out."""
    if not _has_effects(fit):
        return None
    return "needs independent rows, and rows that share integrated effects are not."


def nothing_summed(fit: Fit) -> str | None:
    """No discrete unknowns are summed out."""
    problem = _solution(fit).problem
    if not any(problem.graph.unknowns[n].is_discrete for n in problem.request.integrate or ()):
        return None
    return "is not available once discrete unknowns have been summed out."


def no_priors(fit: Fit) -> str | None:
    """The fit is a maximum of the likelihood alone."""
    if fit.objective == "MLE":
        return None
    return (
        "needs maximum likelihood fits, and this is a MAP (priors on "
        f"{listing(fit.description.priors_used)}). Fit with flat=True."
    )


def proper_priors(fit: Fit) -> str | None:
    """Every prior integrates to one."""
    problem = _solution(fit).problem
    if not (names := improper_priors(_solution(fit), prior_potentials(problem))):
        return None
    undeclared = set(names) & set(problem.graph.potential_sources) - set(problem.request.potentials)
    return (
        f"needs proper priors, and those of {listing(names)} are improper, dropped or not "
        "normalised." + ' `potentials=` says whether a Potential is a "prior".' * bool(undeclared)
    )


def density_of_fixed(fit: Fit) -> str | None:
    """`fixed` holds only free variables, or elements that have priors of their own."""
    problem = _solution(fit).problem
    graph = problem.graph
    for label in problem.request.fixed:
        own = graph.unknowns.get(name := problem.locate(label, "fixed")[0])
        if own is None or not (label == name or _has_separate_elements(graph, own)):
            return f"needs the prior density of `{label}` in `fixed`, which has none of its own."
    return None


def _has_separate_elements(graph: ModelGraph, own: Declared) -> bool:
    if getattr(own.rv.owner.op, "ndim_supp", 1) or getattr(own.transform, "ndim_supp", 0):
        return False
    behind = graph.unknowns_behind([graph.log_jacobian(own.name)]) if own.transform else []
    return set(behind) <= {own.name}


def proper_posterior(fit: Fit) -> str | None:
    """The posterior has a mode to start a sampler from."""
    if posterior_mode(_solution(fit)) is not None:
        return None
    return (
        "has nothing to sample: the posterior is improper along a direction that the data leave "
        "open. Give the parameters proper priors."
    )


# --- The maximum ----------------------------------------------------------------------------------


def residual_variation(fit: Fit) -> str | None:
    """The model does not fit the data exactly."""
    if not _solution(fit).maximum.exact_fit:
        return None
    return "needs some variation, and the model fits exactly, so its likelihood is infinite."


def regular(fit: Fit) -> str | None:
    """The fit's status is `"regular"`."""
    if fit.status == "regular":
        return None
    return f'needs a regular fit, and the status of this one is "{fit.status}".'


def no_kinks(fit: Fit) -> str | None:
    """No kink or moving edge is near the maximum."""
    if fit.status != "nonsmooth":
        return None
    return "needs an estimate that moves smoothly with the data, and this fit is nonsmooth."


def smooth_maximum(fit: Fit) -> str | None:
    """The maximum is an interior stationary point, with no kink near it."""
    solution = _solution(fit)
    if solution.maximum.is_regular and not solution.is_kinked:
        return None
    return "needs a smooth, regular maximum inside the support."
