"""From a problem to its `Fit`: by a full search, or from the maximum of a related fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pointfit.conclusion import conclude
from pointfit.diagnose.findings import explain
from pointfit.diagnose.hierarchy import reject_unintegrated_effects
from pointfit.diagnose.verdict import certify
from pointfit.numerics.types import Array
from pointfit.objective.problem import Problem
from pointfit.optimize.first_point import feasible_start, prepare, restrict_problem
from pointfit.optimize.layout import Layout
from pointfit.optimize.maximum import Failure
from pointfit.optimize.search import Outcome, Search
from pointfit.optimize.surrogate import certify_by_surrogate
from pointfit.result import Fit


def maximise(
    problem: Problem,
    initvals: Mapping[str, Any],
    starts: int | None,
    rng: np.random.Generator,
    is_refit: bool,
) -> Fit:
    """The best maximum that the search finds."""
    restricted, z = prepare(problem, initvals)
    reject_unintegrated_effects(problem, restricted, restricted.point(z))
    search = Search(restricted, Layout(problem), certify, starts, rng)
    found = search.run(z, is_refit)
    if not found.maxima and ((other := feasible_start(problem, restricted)) != z).any():
        found = search.run(other)
    problem.graph.memo["fitted"] = True
    return conclude(problem, restricted, found)


def refit(problem: Problem, near: Array, initial: Array) -> Fit:
    """The maximum that is reached from a point of a related fit, with no search for others."""
    restricted = restrict_problem(problem, near)
    z, samples = restricted.origin[restricted.free], problem.objective.units.subsamples()
    found = certify_by_surrogate(restricted, z, initial, certify, samples)
    if isinstance(found, Failure):
        raise explain(problem, found)
    return conclude(problem, restricted, Outcome([found], [], initial))
