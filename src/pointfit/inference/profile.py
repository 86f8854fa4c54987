"""Profile-likelihood intervals, curves and contours.

An interval holds the values at which the maximum over everything else is within z^2 / 2 of the
fit's, for the normal critical value z. Its ends come from `shortcut.py` where the likelihood is
nearly quadratic, and otherwise from `tracing.py`.
"""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import interpolate, stats

import pointfit.tolerances as tol
from pointfit.diagnose.weak_profile import BetterPoint
from pointfit.errors import FitError, ModelError
from pointfit.inference import methods
from pointfit.inference.axis import Axis
from pointfit.inference.effect_draws import with_effects_redrawn
from pointfit.inference.quantities import Quantity, resolve
from pointfit.inference.shortcut import direct_ends, has_shortcut
from pointfit.inference.tracing import End, Path
from pointfit.inference.uncertainty import Uncertainty, critical_value
from pointfit.maximisation import refit
from pointfit.numerics.types import Array
from pointfit.optimize.progress import progress, quietly
from pointfit.result import Fit

_PLOTTED = 1.25, 16  # a curve's depth over the interval's, and its points on each side
_DRAWN = 3.0, 8  # the depth and points of a curve that shapes draws; few draws are deeper
_UNBOUNDED_REACH = 8.0  # units of the axis that are shown on a side with no end


class _Trace:
    """Both sides of one element's profile."""

    def __init__(self, quantity: Quantity) -> None:
        self.quantity, self.axis = quantity, Axis(quantity)
        self._ends: dict[float, list[End]] = {}

    @cached_property
    def paths(self) -> dict[int, Path]:
        step = np.array([self.axis.sign * self.axis.unit])
        return {side: Path([self.quantity], [self.axis], side * step) for side in (-1, 1)}

    def ends(self, depth: float) -> list[End]:
        if depth not in self._ends:
            axis, solution = self.axis, self.quantity.solution
            places: list[float | None] = [None, None]
            if axis.coordinate is not None and has_shortcut(solution):
                places = direct_ends(solution, axis.coordinate, depth)[:: int(axis.sign)]
            self._ends[depth] = [
                self._follow(side, depth) if place is None else End(axis.natural(place), "ok")
                for side, place in zip((-1, 1), places, strict=True)
            ]
        return self._ends[depth]

    def _follow(self, side: int, depth: float) -> End:
        axis = self.axis
        bound = float((axis.link.low if side < 0 else axis.link.high)[0])
        if axis.is_fixed:
            return End(axis.estimate, "fixed")
        if axis.estimate in (bound, side * np.inf):
            return End(axis.estimate, "limit")
        if axis.is_stuck:
            return End(np.nan, "failed")
        s, status = self.paths[side].reach(depth)
        if status in ("ok", "edge"):
            return End(self.paths[side].position(s)[0], status)
        return End(bound if status == "unbounded" else np.nan, status)

    def curve(self, depth: float, points: int) -> tuple[Array, Array]:
        """Places on the unbounded scale, in ascending order of value, and their signed depths."""
        depth_at = {0.0: 0.0}
        for (side, path), end in zip(self.paths.items(), self.ends(depth), strict=True):
            if end.status not in ("ok", "edge", "unbounded"):
                continue
            last = _UNBOUNDED_REACH if end.status == "unbounded" else path.reach(depth)[0]
            places = np.linspace(0, last, points // 2)
            # Near a limit the curve is flat for most of the way, so the rest go where it falls.
            while len(places) < points:
                i = np.nan_to_num(np.abs(np.diff(list(map(path.depth, places))))).argmax()
                places = np.insert(places, i + 1, places[i : i + 2].mean())
            depth_at |= {side * s: side * path.depth(s) for s in places}
        s, depths = np.array(sorted(depth_at.items())).T
        return self.axis.origin + s * self.axis.sign * self.axis.unit, depths


class Profile(Uncertainty):
    """Likelihood-ratio intervals; for a MAP, of the posterior density.

    Attributes
    ----------
    table : pandas.DataFrame
        By label: `estimate`, `lower`, `upper`, and a status for each side.
    curves : dict of pandas.DataFrame
        By label: each `value` and the `drop` in the objective there. Computed on first use.
    better : Fit or None
        A higher maximum, if profiling came upon one. The intervals are then NaN.
    """

    kind = "profile"
    _pickled = ("table", "better", "rows")

    def __init__(self, fit: Fit, quantities: list[Quantity], ci_prob: float) -> None:
        self.fit, self.quantities, self.ci_prob = fit, quantities, ci_prob
        self.better: Fit | None = None
        self._solution = fit.solution("A profile")
        self._traces: dict[tuple[str | Quantity, str], _Trace] = {}

    def __getstate__(self) -> dict[str, object]:
        """The curves cost many refits, so they are kept only if they have been computed."""
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k == "curves"}

    def _trace(self, quantity: Quantity, i: int) -> _Trace:
        key = (quantity.name or quantity, quantity.labels[i])
        if key not in self._traces:
            self._traces[key] = _Trace(quantity.element(i))
        return self._traces[key]

    def _ends(self, quantity: Quantity, i: int, ci_prob: float) -> list[End]:
        if self.better is None:
            try:
                return self._trace(quantity, i).ends(critical_value(ci_prob))
            except BetterPoint as higher:
                try:
                    self.better = refit(self._solution.problem, higher.x, self._solution.initial)
                except FitError:  # the way up ends in a spike, as when a component collapses
                    return [End(np.nan, "failed")] * 2
        return [End(np.nan, "better maximum")] * 2

    @property
    def _elements(self) -> list[tuple[Quantity, int]]:
        return [(quantity, i) for quantity in self.quantities for i in range(len(quantity.labels))]

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = {}
        for quantity, i in self._elements:
            values, statuses = zip(*self._ends(quantity, i, self.ci_prob), strict=True)
            estimate = self._trace(quantity, i).axis.estimate
            rows[quantity.labels[i]] = [estimate, *values, *statuses]
        columns = ["estimate", "lower", "upper", "lower_status", "upper_status"]
        table = pd.DataFrame.from_dict(rows, "index", columns=columns)
        if self.better is not None:
            table[columns[1:3]], table[columns[3:]] = np.nan, "better maximum"
        return table

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Its summary, for use once the model is gone."""
        with quietly():
            return self.tabulate(self.quantities, None)

    @cached_property
    def curves(self) -> dict[str, pd.DataFrame]:
        self.fit.solution("Computing the curves")
        curves, (reach, points) = {}, _PLOTTED
        with quietly():
            for quantity, i in self._elements:
                trace = self._trace(quantity, i)
                places, depths = self._guarded(
                    trace.curve, reach * critical_value(self.ci_prob), points
                )
                values = list(map(trace.axis.natural, places))
                curves[quantity.labels[i]] = pd.DataFrame({"value": values, "drop": depths**2 / 2})
        return curves

    def _guarded[*Ts, R](self, compute: Callable[[*Ts], R], *args: *Ts) -> R:
        try:
            if self.better is None:
                return compute(*args)
        except BetterPoint as higher:
            self.better = refit(self._solution.problem, higher.x, self._solution.initial)
        raise ModelError(
            "Profiling found a higher maximum than this fit's. Go on from `profile.better`."
        )

    def contour(
        self, first: Any, second: Any, ci_prob: float | None = None, points: int = 48
    ) -> pd.DataFrame:
        """The edge of the joint confidence region of two labels or expressions, as a ring."""
        with quietly():
            pair = resolve(self._solution, [first, second], "contour")
            if any(len(quantity.labels) != 1 for quantity in pair):
                raise ModelError(
                    'A contour needs two single values, such as "beta[0]" and "sigma".'
                )
            pair = [quantity.element(0) for quantity in pair]
            axes = list(map(Axis, pair))
            shape = np.diag([axis.unit for axis in axes])
            if all(axis.is_regular for axis in axes):
                joint = self._solution.covariance.covariance(
                    np.array([axis.slopes for axis in axes])
                )
                if np.linalg.det(joint) <= tol.REDUNDANT * joint[0, 0] * joint[1, 1]:
                    raise ModelError("A contour needs two values that can vary separately.")
                shape = np.linalg.cholesky(joint)
            critical_value(ci_prob := self.ci_prob if ci_prob is None else ci_prob)
            depth, ring = np.sqrt(stats.chi2.ppf(ci_prob, 2)), []
            for angle in np.linspace(0, 2 * np.pi, points, endpoint=False):
                path = Path(pair, axes, shape @ [np.cos(angle), np.sin(angle)])
                s, status = self._guarded(path.reach, depth)
                ring.append(path.position(s) if status in ("ok", "edge") else [np.nan, np.nan])
            return pd.DataFrame([*ring, ring[0]], columns=[quantity.labels[0] for quantity in pair])

    def assess(self, quantity: Quantity, ci_prob: float) -> tuple[Array, Array, Array, Array]:
        ends = [
            [end.value for end in self._ends(quantity, i, ci_prob)]
            for i in range(len(quantity.labels))
        ]
        lower, upper = np.array(ends).T * (1 if self.better is None else np.nan)
        return *quantity.read()[:2], lower, upper

    def points(self, count: int, rng: np.random.Generator) -> Array:
        """Normal draws, with each profiled coordinate bent to have its profile's quantiles."""
        solution = self._solution
        noise = solution.covariance.draw(rng, count)
        x = solution.x + noise
        for quantity, i in self._elements:
            trace = self._trace(quantity, i)
            if (j := trace.axis.coordinate) is not None and trace.axis.is_regular:
                places, depths = self._guarded(trace.curve, *_DRAWN)
                rising = np.isfinite(depths) & (
                    np.diff(depths, prepend=-np.inf) > tol.DEPTH_REACHED
                )
                place_at_depth = interpolate.make_interp_spline(depths[rising], places[rising], k=1)
                x[:, j] = place_at_depth(trace.axis.sign * noise[:, j] / trace.axis.unit)
        return with_effects_redrawn(solution, solution.on_constraints(x), rng, is_normal=False)

    def distance(self, quantities: list[Quantity], targets: Array) -> tuple[float, int]:
        """The likelihood ratio, which is the profile's own measure of distance."""
        elements = [
            quantity.element(i) for quantity in quantities for i in range(len(quantity.labels))
        ]
        axes = [Axis(element, by_link=True) for element in elements]
        for axis, target in zip(axes, targets, strict=True):
            if axis.is_fixed or not axis.link.low[0] < target < axis.link.high[0]:
                raise ModelError(
                    "A fixed value, or a null on the edge of the support, needs pf.lr_test."
                )
        pairs = zip(axes, targets, strict=True)
        way = np.array([axis.link.forward(np.array([t]))[0] - axis.origin for axis, t in pairs])
        path = Path(elements, axes, way)
        depth = [self._guarded(path.depth, s) for s in (0.25, 0.5, 1.0)][-1]
        if np.isnan(depth):
            raise ModelError(
                "No maximum was found under the hypothesis. Fit it with `fixed=` for pf.lr_test."
            )
        slopes = np.array([axis.slopes / axis.unit for axis in axes])
        if self._solution.maximum.is_regular and self._solution.covariance.root.size:
            slopes = slopes @ self._solution.covariance.root
        else:
            slopes = self._solution.restricted.pull_back(self._solution.maximum.x, slopes)
        return depth**2, int(np.linalg.matrix_rank(slopes))

    def __repr__(self) -> str:
        note = "" if self.better is None else "\nA higher maximum was found: go on from `.better`."
        return f"{self.ci_prob:.0%} profile intervals\n{self.table}{note}"


def profile(
    fit: Fit, var_names: Any = None, ci_prob: float = 0.95, *, progressbar: bool = True
) -> Profile:
    """Likelihood-ratio intervals, which hold at boundaries and for infinite estimates too.

    Parameters
    ----------
    var_names : optional
        Names, labels such as ``"beta[1]"``, or expressions as for `derive`. By default, every
        variable that was maximised.
    """
    solution = methods.PROFILE.check(fit)
    critical_value(ci_prob)
    with progress("Profiling", progressbar):
        wanted = solution.problem.visible if var_names is None else var_names
        result = Profile(fit, resolve(solution, wanted, "var_names"), ci_prob)
        _ = result.table
    if result.better is not None:
        warnings.warn("Profiling found a higher maximum: go on from `.better`.", stacklevel=2)
    return result
