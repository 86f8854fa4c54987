"""Why a restricted likelihood may have no maximum: separation, or columns too nearly alike."""

from pointfit.diagnose.aliasing import collinear_coefficients
from pointfit.errors import Finding, FitError, ModelError, listing
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem

_FADING = 0.5  # fall of the log-determinant in one Newton step; an exponential tail's is 1


def is_receding(problem: Problem, x: Array) -> bool:
    """Whether what passes for the coefficients' mode is a point on an endless, rising tail.

    The slope vanishes there too, but the curvature then keeps fading with each Newton step.
    """
    if not problem.reml_names or problem.integral is None:
        return False
    laplace = problem.integral.laplace
    if laplace.effects.is_quadratic or (peak := laplace.peak(x)) is None:
        return False
    after = laplace.effects.given(peak.x)(peak.x[laplace.coordinates])
    factor = after.pattern.factor(after.negative_hessian)
    return factor is None or factor.logdet < peak.factor.logdet - _FADING


def reject_separation(problem: Problem, findings: tuple[Finding, ...]) -> None:
    """If the `findings` of the same fit without REML have a coefficient at infinity."""
    axes = problem.parameters.axes
    labels = {label for name in problem.reml_names for label in axes[name].labels}
    infinite = (label for own in findings if own.kind == "infinite" for label in own.parameters)
    if endless := [label for label in infinite if label in labels]:
        raise FitError(
            f"The likelihood keeps rising without a maximum in {listing(endless)} (separation), "
            "so REML's integral over the coefficients is infinite. Fit without REML, which reports "
            "that limit and the other estimates; or leave out the rows that are predicted "
            "perfectly, and their column."
        ) from None


def reject_collinearity(problem: Problem) -> None:
    """For a fit that has failed, in a model whose columns could not be rebased."""
    if problem.shear is None and (labels := collinear_coefficients(problem)):
        raise ModelError(
            f"The column of {listing(labels)} is so nearly a combination of the earlier ones that "
            "REML cannot integrate over it in this model. Centre the covariates, or fit without "
            "REML."
        ) from None
