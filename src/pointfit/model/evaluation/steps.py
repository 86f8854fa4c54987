"""The step of a scan, as a graph on placeholders and on the scan's own constant inputs."""

from typing import NamedTuple

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort


class Step(NamedTuple):
    """At step t, a placeholder in `reads` stands for `array[t + offset]`.

    There is one of the `results` for each output that the scan traces: `output[t + depth]`.
    `carried` pairs the placeholder of each other output, such as a generator, with its first value.
    """

    reads: dict[Variable, tuple[Variable, int]]
    results: list[Variable]
    carried: dict[Variable, Variable]


def has_plain_steps(node: Apply) -> bool:
    """Whether the scan neither stops by itself nor is the gradient of another."""
    return not (node.op.info.as_while or node.op.info.n_mit_mot)


def depths(node: Apply) -> list[int]:
    """How many initial values each traced output starts with."""
    info = node.op.info
    return [-min(taps) for taps in info.tap_array] + [0] * info.n_nit_sot


def step_of(node: Apply, copy: int = 0) -> Step:
    """Each `copy` has placeholders of its own."""
    if getattr(node.tag, "pointfit_steps", (None,))[0] is not node:
        node.tag.pointfit_steps = node, {}
    steps = node.tag.pointfit_steps[1]
    if copy not in steps:
        steps[copy] = _step(node)
    return steps[copy]


def _step(node: Apply) -> Step:
    op, inner = node.op, node.op.inner_inputs
    arrays = [(sequence, 0) for sequence in op.outer_seqs(node.inputs)]
    for output, taps in zip(node.outputs, op.info.tap_array, strict=False):
        arrays += [(output, tap - min(taps)) for tap in taps]
    untraced = op.inner_untraced_sit_sot(inner)
    copies = {var: var.type() for var in (*inner[: len(arrays)], *untraced)}
    reads = dict(zip(copies.values(), arrays, strict=False))
    carried = dict(
        zip(map(copies.get, untraced), op.outer_untraced_sit_sot(node.inputs), strict=True)
    )
    copies |= zip(op.inner_non_seqs(inner), op.outer_non_seqs(node.inputs), strict=True)
    results = op.inner_outputs[: len(depths(node))]
    for own in toposort(results):
        inputs = [copies.get(var, var) for var in own.inputs]
        made = Apply(own.op, inputs, [var.type() for var in own.outputs])
        copies |= zip(own.outputs, made.outputs, strict=True)
    return Step(reads, [copies.get(var, var) for var in results], carried)
