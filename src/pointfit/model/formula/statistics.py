"""Terms such as `I(x - np.mean(x))`, whose statistics must keep their fitted values on new rows.

formulae remembers only those of its own transforms, such as `scale` and `bs`.
"""

import copy
from functools import cached_property

import numpy as np
import pandas as pd
from formulae.environment import Environment
from formulae.terms import Term
from formulae.terms.call_resolver import LazyCall, LazyOperator, LazyValue

import pointfit.tolerances as tol
from pointfit.errors import ModelError
from pointfit.numerics.types import Array

type _Node = LazyCall | LazyOperator | LazyValue

_PROBED_ROWS = 12


def _argument(node: _Node, frame: pd.DataFrame, env: Environment) -> _Node:
    """Its value, if that has no rows."""
    value = node.eval(frame, env)
    if np.isscalar(value) or (hasattr(value, "shape") and value.shape[:1] != (len(frame),)):
        return LazyValue(value, str(node))
    return _with_values(node, frame, env)


def _with_values(node: _Node, frame: pd.DataFrame, env: Environment) -> _Node:
    if not isinstance(node, LazyCall | LazyOperator):
        return node
    node = copy.copy(node)
    node.args = [_argument(own, frame, env) for own in node.args]
    if isinstance(node, LazyCall):
        node.kwargs = {name: _argument(own, frame, env) for name, own in node.kwargs.items()}
    return node


class NewColumns:
    """The columns of a term, with the value that each row would have had among the fitted ones."""

    def __init__(self, term: Term, fitted: pd.DataFrame) -> None:
        self._given, self._fitted = term, fitted
        self._has_calls = any(hasattr(part, "call") for part in term.components)

    @cached_property
    def _term(self) -> Term:
        term = copy.copy(self._given)
        term.components = [copy.copy(part) for part in term.components]
        for part in (part for part in term.components if hasattr(part, "call")):
            part.call = _with_values(part.call, self._fitted, part.env)
        return term

    def _evaluate(self, frame: pd.DataFrame) -> Array:
        return np.column_stack([self._term.eval_new_data(frame)]).astype(float)

    @cached_property
    def _is_row_wise(self) -> bool:
        """A statistic inside the user's own function cannot be held, so a few rows test for one."""
        whole = self._evaluate(self._fitted)
        rows = np.random.default_rng(0).permutation(len(whole))
        rows = rows[: min(_PROBED_ROWS, len(whole) // 2)]
        try:
            part = self._evaluate(self._fitted.iloc[rows])
        except ValueError:  # such as a reference level that these rows lack
            return True
        return part.shape == whole[rows].shape and bool(
            np.all(np.abs(part - whole[rows]) <= tol.SAME_COLUMN * np.abs(whole).max(0))
        )

    def __call__(self, frame: pd.DataFrame) -> Array:
        read = self._given.var_names.intersection(self._fitted)
        is_new = not all(np.array_equal(frame[name], self._fitted[name]) for name in read)
        if is_new and self._has_calls and not self._is_row_wise:
            raise ModelError(
                f"`{self._given.name}` gives each row a value that depends on the other rows. "
                "Compute it as a column of the frame, or use `scale` or `center`."
            )
        return self._evaluate(frame)
