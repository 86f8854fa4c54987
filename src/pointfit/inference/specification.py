"""White's information-matrix test: is the model right enough for its own standard errors?

If the model is right, the scores' variance B equals the negative Hessian A. The statistic is
n |A^(-1/2) B A^(-1/2) - I|^2 / 2, in the Frobenius norm, for n units. Its p-value is its rank among
the same statistics of data simulated from the fit.
"""

import numpy as np

from pointfit.diagnose.information import covariance_root
from pointfit.diagnose.sandwich import meat
from pointfit.diagnose.solution import Solution
from pointfit.fit import Seed, generator
from pointfit.inference import methods
from pointfit.inference.hypotheses import TestResult
from pointfit.inference.refits import maximise_again
from pointfit.inference.uncertainty import require_draws
from pointfit.optimize.progress import progress
from pointfit.result import Fit


def _mismatch(solution: Solution) -> float:
    """The statistic, along a basis in which the negative Hessian is the identity."""
    basis = covariance_root(solution)
    gap = meat(solution, basis).matrix - np.eye(basis.shape[1])
    return float(solution.restricted.objective.units.count * np.square(gap).sum() / 2)


def information_test(
    fit: Fit, draws: int = 199, *, random_seed: Seed = None, progressbar: bool = True
) -> TestResult:
    """Compare the curvature with the scores' variance. A small p-value calls for the sandwich.

    The statistic's distribution is simulated from `draws` refits, because the chi-squared
    approximation rejects true models far too often at any usual sample size.
    """
    require_draws(draws)
    null = []
    with progress("Testing", progressbar, draws) as advance:
        solution = methods.INFORMATION_TEST.check(fit)
        problem, statistic = solution.problem, _mismatch(solution)
        for rng in generator(random_seed).spawn(draws):
            other = problem.simulated(solution.x, rng)
            top = maximise_again(solution, other.objective)
            if top is not None and top.is_regular:
                refitted = Solution.observed(other, top.restricted, top, solution.initial)
                null.append(_mismatch(refitted))
            advance(1)
    pvalue = (1 + np.sum(np.array(null) >= statistic)) / (1 + len(null))
    size = len(solution.smooth.free)
    method = f"Information-matrix test ({len(null)} regular refits of {draws})"
    return TestResult(statistic, size * (size + 1) // 2, float(pvalue), method)
