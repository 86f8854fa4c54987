"""Errors for a density that is interpolated from a table, and so bends only at the knots."""

from dataclasses import replace

import numpy as np

from pointfit.estimation.geometry import Geometry
from pointfit.estimation.information import frame
from pointfit.estimation.solution import Solution
from pointfit.numerics.differences import slopes
from pointfit.numerics.types import Array, Matrix
from pointfit.objective.face import Face
from pointfit.objective.joint import Joint


def _first_steps(solution: Solution) -> Array:
    """Columns of roughly a standard error each, for coordinates that rest on a knot too."""
    face, maximum = solution.face, solution.maximum
    z, own = maximum.x[face.free], np.searchsorted(face.free, solution.smooth.free)
    steps = np.diag(1e-6 * (np.abs(z) + 1e-3))
    steps[np.ix_(own, own)] = frame(solution)[solution.smooth.free]
    for step in steps.T:
        for _ in range(60):
            if not maximum.value - max(face(z + side * step, 0).value for side in (-1, 1)) < 0.1:
                break
            step *= 2
    return steps


def _tables_apart(face: Face, z: Array) -> tuple[Face, Matrix]:
    """The tabulated terms, and the Hessian of the rest, if the objective is their plain sum."""
    joint, nothing = face.objective, np.zeros((len(z), len(z)))
    if not isinstance(joint, Joint) or face.constraints:
        return face, nothing
    tables = [part for part in joint.parts if part.term.is_tabulated]
    rest = [part for part in joint.parts if not part.term.is_tabulated]
    hessian = face.on(joint.of_parts(rest))(z, 2).hessian if rest else nothing
    return face.on(joint.of_parts(tables)), hessian


def past_knots(solution: Solution) -> Solution:
    """Average the tables' curvature over a standard error each way."""
    maximum, face, x = solution.maximum, solution.face, solution.maximum.x
    if not solution.tables or maximum.contacts or maximum.is_degenerate:
        return solution
    z, root = x[face.free], _first_steps(solution)
    tables, hessian = _tables_apart(face, z)

    def gradient(at: Array) -> Array:
        found = tables(at, 1)
        return found.gradient if np.isfinite(found.value) else np.full(len(z), np.nan)

    settled = 0
    for _ in range(20):
        bend = -root.T @ (hessian @ root + slopes(gradient, z, root, accurate=False))
        values, vectors = np.linalg.eigh(np.nan_to_num(bend + bend.T) / 2)
        # Steps that reach another mode see no curvature, and shorter ones will.
        root, settled = (
            (root @ vectors / np.sqrt(values), settled + 1) if values[0] > 0 else (root / 4, 0)
        )
        if settled == 3:
            break
    return replace(
        solution,
        maximum=replace(maximum, geometry=Geometry()),
        smooth=face.holding(x, np.empty(0, int)),
        spread=face.objective.spread(x, face.push(x, root) * (1 if settled else np.nan)),
    )
