"""The values over which a discrete unknown with a long support is summed.

Each element has a window that follows its posterior, until the terms at both ends are negligible.
A very wide posterior is smooth, so every h-th value times h gives its sum. That is the trapezoid
rule, and it is accepted only if the odd and the even terms give the same answer.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.types import Array
from pointfit.objective.node_blocks import Block
from pointfit.objective.node_sum import Nodes, NodeSum, Sums
from pointfit.objective.states import MOST_STATES

_MARGIN = 2  # negligible values at each end; two, since the support may skip every other one
_SLACK = 0.1  # share of a window that is added, so that small steps need no new one
_GROWTH = 3  # lengths by which an end that is not negligible moves out
_ODD_AND_EVEN = 1e-7  # their difference; the error of both together is far smaller
_STRIDED_LENGTH = 128  # values, beyond which a stride is tried
_MOST_MOVES = 30  # of the windows for one point, which take them beyond 1e15
_MOST_SEARCHES = 3  # for a possible value, once some point has had one
_MOST_ENTRIES = 5e7  # rows times states in one group


@dataclass(frozen=True)
class Windows:
    """By group and slot, the values `start + stride * arange(length)`; `lengths` is by slot.

    Only those that are `movable` follow the posterior. A slot that is not `used` holds nothing.
    """

    start: Array
    stride: Array
    lengths: tuple[int, ...]
    movable: Array
    used: Array
    longest: int = _STRIDED_LENGTH

    @classmethod
    def covering(
        cls, low: Array, high: Array, movable: Array, used: Array, longest: int = _STRIDED_LENGTH
    ) -> "Windows":
        widths = np.where(used, high - low + 1, 1)
        lengths = np.where(movable, np.minimum(widths, longest), widths).max(0)
        # An odd stride meets both odd and even values.
        stride = np.ceil(widths / lengths) // 2 * 2 + 1
        return cls(low, stride, tuple(map(int, lengths)), movable, used, longest)

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    @property
    def end(self) -> Array:
        return self.start + self.stride * (np.array(self.lengths) - 1)

    @cached_property
    def _points(self) -> Array:
        return np.indices(self.lengths, float).reshape(len(self.lengths), -1).T

    def place(self, block: Block, y: Array) -> Nodes:
        stride, used = self.stride[block.groups], self.used[block.groups]
        log_weights = np.log(np.where(used, stride, 1 / np.array(self.lengths))).sum(1)
        root = stride[:, None] * np.eye(stride.shape[1])
        every = np.broadcast_to(log_weights, (self.size, len(stride)))
        return Nodes(self.start[block.groups], root, self._points, every)

    def _marginals(self, chances: Array) -> list[Array]:
        table, slots = np.nan_to_num(chances).reshape(*self.lengths, -1), range(len(self.lengths))
        return [table.sum(tuple(k for k in slots if k != slot)) for slot in slots]

    def occupied(self, chances: Array) -> tuple[Array, Array]:
        """The lowest and highest values that count; the ends, if no value is possible."""
        counts = [own > tol.NEGLIGIBLE_STATE for own in self._marginals(chances)]
        below = np.column_stack([own.argmax(0) for own in counts])
        above = np.column_stack([own[::-1].argmax(0) for own in counts])
        return self.start + self.stride * below, self.end - self.stride * above

    def following(self, chances: Array, to_sum: bool = True) -> tuple["Windows", bool]:
        """Windows that suit this posterior, and whether the present ones will do."""
        (low, high), margin = self.occupied(chances), _MARGIN * self.stride
        cut_low, cut_high = low - margin < self.start, high + margin > self.end
        signs = [(-1.0) ** np.arange(length) for length in self.lengths]
        pairs = zip(signs, self._marginals(chances), strict=True)
        gaps = np.abs(np.column_stack([own @ marginal for own, marginal in pairs]))
        is_coarse = self.movable & (self.stride > 1) & (gaps > _ODD_AND_EVEN) & to_sum
        is_cut = self.movable & (cut_low | cut_high)
        span, slack = self.end - self.start, np.ceil(_SLACK * (high - low))
        low = np.where(self.movable, low - margin - _GROWTH * span * cut_low, self.start)
        high = np.where(self.movable, high + margin + slack + _GROWTH * span * cut_high, self.end)
        will_do = not (is_cut | is_coarse).any()
        needs_more = (is_coarse & ~is_cut & (2 * (high - low) > span)).any()
        longest = 2 * self.longest if needs_more else self.longest
        found = self.covering(low, high, self.movable, self.used, longest)
        if 2 * max(found.lengths) < longest > _STRIDED_LENGTH:
            found = replace(found, longest=longest // 2)
        return self if will_do and 3 * found.size > 2 * self.size else found, will_do


class Follower:
    """Sums with windows that follow the posterior from one point to the next."""

    def __init__(self, sums: NodeSum, windows: Windows, to_sum: bool = True) -> None:
        self.windows, self.to_sum, self.has_possible_point = windows, to_sum, False
        self.most = min(MOST_STATES, _MOST_ENTRIES * sums.count / sums.rows)
        self.is_exceeded = False

    def evaluate(self, sums: NodeSum, x: Array, order: int) -> Sums | None:
        """None if the sum is zero, or needs too many states."""
        windows, searches, wanted = self.windows, 0, order
        for _ in range(_MOST_MOVES):
            self.is_exceeded = windows.size > self.most
            if (
                self.is_exceeded
                or (found := sums.evaluate(x, windows.place, windows.size, wanted)) is None
            ):
                return None
            if not windows.movable.any():
                return found
            moved, will_do = windows.following(found.chances, self.to_sum)
            if will_do and wanted == order:
                self.windows, self.has_possible_point = moved, True
                return found
            searches += self.has_possible_point and not np.isfinite(found.values).all()
            if searches > _MOST_SEARCHES:
                return None
            windows, wanted = moved, order * will_do
        return None
