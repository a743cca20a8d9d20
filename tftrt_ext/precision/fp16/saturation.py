"""Find the saturating activations whose last digits a later op magnifies or ranks.

FP16 rounds the sigmoid of 9 to 1, and that of -18 to 0. Mostly that is as good as the exact value.
But it makes a logarithm infinite, and it makes the likeliest or the unlikeliest classes tie.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from tftrt_ext.precision.bounds import Bounds
from tftrt_ext.precision.editing import (
    COMPARISONS,
    REARRANGEMENTS,
    RESHAPES,
    activations,
    before_rearranging,
    constant,
    made_by,
    op_types,
    operand,
    operands,
    reduces_last_axis,
    scalar,
)

EXEMPT = "saturation_exempt"
"""The metadata of a comparison that a pass added, and whose operands may saturate."""
SOURCES = op_types("Elu Erf Sigmoid Softmax Tanh")
_PASSING = REARRANGEMENTS | op_types(
    "Abs Add AveragePool Clip Concat CumSum Max MaxPool Min Neg Pad ReduceMax ReduceMean "
    "ReduceMin ReduceProd ReduceSum Resize Sub TopK Where"
)
_SENSITIVE_NEAR_ZERO = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0}
"""The index of the operand whose error each of these ops magnifies where it is near 0."""
_ALWAYS_SENSITIVE = {"Atanh": 0, "NonMaxSuppression": 1, "TopK": 0}
"""The index of the operand whose last digits each of these ops needs, whatever its bounds."""
_FAR_FROM_ZERO = 1 / 16


def steps(nodes: Sequence[ir.Node], bounds: Bounds) -> Iterator[ir.Node]:
    """Yield each such activation, and the nodes between it and the op that needs its digits."""
    saturating: set[ir.Value] = set()
    for node in nodes:
        if node.op_type in SOURCES or _passes_on(node, saturating):
            saturating.add(node.outputs[0])
    needed: set[ir.Value] = set()
    for node in reversed(nodes):
        if node.outputs[0] in needed:
            yield node
            needed.update(() if node.op_type in SOURCES else saturating.intersection(node.inputs))
        if found := saturating.intersection(_sensitive_operands(node, bounds)):
            yield node
            needed |= found


def _passes_on(node: ir.Node, saturating: set[ir.Value]) -> bool:
    """Say whether an operand's saturation carries over to the node's result.

    In a product, each other factor must be a probability, a mask or a constant. That leaves out
    gates, as in SiLU.
    """
    if saturating.isdisjoint(node.inputs):
        return False
    if node.op_type in ("Div", "Mul"):
        return all(
            x in saturating or made_by(before_rearranging(x), "Cast") for x in activations(node)
        )
    if node.op_type == "MatMul":  # It may add up groups of classes.
        return any((w := constant(x)) is not None and w.min(initial=0) >= 0 for x in node.inputs)
    return node.op_type in _PASSING


def _sensitive_operands(node: ir.Node, bounds: Bounds) -> list[ir.Value]:
    if node.op_type in _ALWAYS_SENSITIVE:
        return [operand(node, _ALWAYS_SENSITIVE[node.op_type])]
    if node.op_type in COMPARISONS:
        is_harmless = EXEMPT in node.metadata_props or _is_decided_in_half(*operands(node))
        return [] if is_harmless else operands(node)
    if node.op_type not in _SENSITIVE_NEAR_ZERO or (
        node.op_type == "Pow" and scalar(node.inputs[1]) >= 0.5
    ):
        return []
    low, high = bounds[x := operand(node, _SENSITIVE_NEAR_ZERO[node.op_type])]
    return [x] if low < _FAR_FROM_ZERO and high > -_FAR_FROM_ZERO else []


def _is_decided_in_half(x: ir.Value, other: ir.Value) -> bool:
    """Say whether a comparison asks for the sign of a tanh, or for a softmax's likeliest class."""
    if scalar(other) == 0:
        return made_by(before_rearranging(x), "Elu", "Erf", "Tanh") is not None
    top = made_by(other, "ReduceMax")
    if not (top and operand(top, 0) is x and reduces_last_axis(top)):
        return False
    classes = tuple(x.shape or ())[-1:]
    while step := made_by(x, "Identity", *RESHAPES):
        x = operand(step, 0)
    return made_by(x, "Softmax") is not None and tuple(x.shape or ())[-1:] == classes
