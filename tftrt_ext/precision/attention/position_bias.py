"""Keep the digits of a bias that grows with the position, as ALiBi's does.

At 2,000 tokens it passes 1,000, where FP16 rounds to whole numbers. A softmax sees only differences
within a row, so each row is shifted in FP32 until its top is 0. The keys that have any weight are
then near 0. Attention that is left as written stays in FP32 from the bias to the softmax instead.
"""

from __future__ import annotations

import onnx_ir as ir

from tftrt_ext.precision.bounds import Bounds
from tftrt_ext.precision.editing import (
    FLOAT,
    REARRANGEMENTS,
    Ops,
    activations,
    constant,
    name_of,
    nodes_of,
    op_types,
    operand,
    operands,
)
from tftrt_ext.precision.fp16 import fp32_rules
from tftrt_ext.precision.pass_options import PassOptions

_REASON = "it computes with a bias that grows with the position"
_FAR = 64.0
"""From here on, FP16 rounds a score to sixteenths."""
_ARITHMETIC = op_types("Abs Add Cast Div Max Min Mul Neg Sub Where")
_SOFTMAXES = ("LogSoftmax", "Softmax")
_DEPTH = 16


def is_far_from_zero(bias: ir.Value | None, options: PassOptions) -> bool:
    """Say whether a bias follows the positions, and may get large.

    A learned table of relative positions does not, since it is small near each query.
    """
    if bias is None or bias.dtype != FLOAT or tuple(bias.shape or ())[-1:] in ((), (1,)):
        return False
    bounds = Bounds()

    def holds_positions(x: ir.Value, depth: int) -> bool:
        if (table := constant(x)) is not None:
            is_absolute = table.size > 1 and (_is_per_key(x) or _is_per_key(bias))
            return is_absolute and _FAR <= bounds[x].peak <= fp32_rules.HALF_MAX
        node = x.producer()
        if node is None:  # An input's later values have no bound. A mask peaks at 0 or 1.
            return _is_per_key(bias) and options.peaks.get(name_of(x), 0.0) > 1
        if not depth or fp32_rules.SHIFTED in node.metadata_props:
            return False
        if node.op_type in ("CumSum", "Range"):
            return True
        if _casts_integers(node) and options.peaks.get(name_of(x)) != 1 and bounds[x].peak >= _FAR:
            return True  # They may be positions that the request brings. A mask peaks at 1.
        return any(holds_positions(source, depth - 1) for source in _sources(node))

    return holds_positions(bias, _DEPTH) and bounds[bias].peak >= _FAR


def _is_per_key(x: ir.Value) -> bool:
    """Say whether it differs along the keys, and is the same for every query."""
    queries, keys = [1, 1, *list(x.shape or ())][-2:]
    return queries == 1 and keys != 1


def _casts_integers(node: ir.Node) -> bool:
    source = operand(node, 0).dtype if node.op_type == "Cast" else None
    return source is not None and source.is_integer() and node.outputs[0].dtype == FLOAT


def _sources(node: ir.Node) -> list[ir.Value]:
    """Return the operands whose size shows in the result, if the node is light arithmetic."""
    if node.op_type in REARRANGEMENTS:
        return [operand(node, 0)]
    if node.op_type == "Where":
        return operands(node)[1:]
    return operands(node) if node.op_type in _ARITHMETIC else []


def shifted(ops: Ops, total: ir.Value) -> ir.Value:
    """Shift the sum of such a bias and the mask, since a hidden key must not be a row's top."""
    exact = ops.marking(fp32_rules.EXACT, _REASON)
    return fp32_rules.as_shifted(exact.Sub(total, exact.largest(total)))


def pin_unshifted(model: ir.Model, options: PassOptions) -> bool:
    """Keep in FP32 each such bias that still reaches a softmax, and its way there."""
    if options.precision == "FP32":
        return False
    scores: set[ir.Value] = set()
    way = []
    for node in reversed(nodes_of(model)):
        is_step = node.outputs[0] in scores and fp32_rules.SHIFTED not in node.metadata_props
        if node.op_type in _SOFTMAXES or (is_step and _sources(node)):
            scores.update(_sources(node) or activations(node))
            way.append(node)
    offset: set[ir.Value] = set()
    for node in reversed(way):
        is_sum = node.op_type in ("Add", "Sub")
        if is_sum and any(is_far_from_zero(x, options) for x in operands(node)):
            node.metadata_props.setdefault(fp32_rules.EXACT, _REASON)
        elif offset.isdisjoint(operands(node)):
            continue
        node.metadata_props.setdefault(fp32_rules.PIN, _REASON)
        offset.update(() if node.op_type in _SOFTMAXES else node.outputs)
    return bool(offset)
