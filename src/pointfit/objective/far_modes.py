"""Looks for further modes of each group's effects, such as a mixture of effects has.

Quadrature rules that all stop short of a second mode agree with one another, and are all wrong.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

import pointfit.tolerances as tol
from pointfit.numerics.types import Array
from pointfit.objective.group_modes import group_modes, local_density
from pointfit.objective.node_blocks import Block
from pointfit.objective.node_sum import Nodes
from pointfit.objective.quadrature import Quadrature

_DISTANCES = 2 ** np.arange(1, 14, 0.5)  # in SD from the mode, at which the slope is looked at
_ROWS, _FEWEST_GROUPS = 5000, 50  # that are examined
_WIDTHS = 3  # of its own SD, by which the nodes must pass a mode


def needed_reach(rule: Quadrature, x: Array) -> float:
    """How far out, in SD, the nodes must go to take in the other modes that matter; or 0."""
    sums = rule.sums
    wanted = max(_ROWS * sums.count // sums.rows, _FEWEST_GROUPS)
    some, y = sums if wanted >= sums.count else sums.sample(wanted), sums.parameters(x)
    found = [own for block in some.blocks(1) for own in _other_modes(rule, block, y)]
    if not found:
        return 0.0
    reaches, gains = np.hstack(found)
    order = np.argsort(-reaches)
    matters = some.weight * np.cumsum(gains[order]) > tol.RULES_AGREE
    return float(reaches[order][matters].max(initial=0))


def _other_modes(rule: Quadrature, block: Block, y: Array) -> Iterator[Array]:
    """For each way out from the modes: the reach that each group needs, and the nats it gains."""
    if (nodes := rule.place(block, y)) is None:
        return
    is_used, strides = rule.used_slots(block), rule.slot_strides[block.groups]
    height = local_density(block, y, nodes.centre, is_used).value
    for slot, sign in product(range(is_used.shape[1]), (1, -1)):
        way = sign * nodes.root[:, :, slot] * is_used[:, [slot]]
        rising = _first_rise(block, y, nodes, way, is_used)
        if not rising.any():
            continue
        found = group_modes(block, y, nodes.centre + rising[:, None] * way, strides, is_used)
        if found is None:
            continue
        whitening = np.linalg.inv(nodes.root)
        spread = whitening @ found[1] @ whitening.mT
        distance = np.abs(whitening @ (found[0] - nodes.centre)[..., None]).max((1, 2))
        mass = local_density(block, y, found[0], is_used).value - height
        gain = np.logaddexp(0, mass + np.linalg.slogdet(spread)[1] / 2) * (distance > 1)
        yield np.array([distance + _WIDTHS * np.sqrt(spread.max((1, 2))), gain])


def _first_rise(block: Block, y: Array, nodes: Nodes, way: Array, is_used: Array) -> Array:
    """The least distance along `way` at which each group's density rises again; or 0."""
    found = np.zeros(len(way))
    for distance in _DISTANCES[::-1]:
        at = local_density(block, y, nodes.centre + distance * way, is_used)
        found[np.isfinite(at.value) & (np.sum(at.gradient * way, 1) > 0)] = distance
    return found
