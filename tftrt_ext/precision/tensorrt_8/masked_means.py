"""Take the epsilon out of a masked mean, where it would be a text encoder's only need for FP32.

Sentence embeddings end in `sum(x * mask) / max(sum(mask), 1e-9)`, and on TensorRT 8.6 that one FP32
node puts the whole model in FP32. The count is a whole number, so the epsilon matters only where it
is 0. A sum of 0 then gives 0, and any other an infinity, which the guard reports as an overflow.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from tftrt_ext.precision.editing import (
    BOOL,
    FLOAT,
    Editor,
    before_rearranging,
    made_by,
    name_of,
    nodes_of,
    operand,
    operands,
    rank_of,
    scalar,
)
from tftrt_ext.precision.fp16 import saturation
from tftrt_ext.precision.fp16.fp32_rules import HALF_MAX, HALF_TINY, HEADROOM
from tftrt_ext.precision.pass_options import PassOptions


class _Divisor(NamedTuple):
    tokens: ir.Value
    is_clamped: bool
    """Whether the epsilon is a lower bound. Otherwise it is added."""


def drop_epsilons(model: ir.Model, options: PassOptions) -> bool:
    if options.precision in ("FP32", "BF16"):
        return False
    found = [
        (node, divisor)
        for node in nodes_of(model, "Div")
        if (divisor := _divisor(operand(node, 1))) and _is_mean(node, divisor.tokens, options)
    ]
    editor = Editor(model, in_place=True)
    for node, (count, is_clamped) in found:
        ops = editor.before(node)
        count = ops.Relu(count) if is_clamped else count
        is_zero = ops.marking(saturation.EXEMPT, "1").Equal(operand(node, 0), 0)
        is_empty = ops.And(ops.Equal(count, 0), is_zero)
        node.replace_input_with(1, ops.Where(is_empty, ops.constant(1, FLOAT), count))
    return bool(found)


def _divisor(value: ir.Value) -> _Divisor | None:
    """Find a count under an epsilon, and under any upper bound that FP16 cannot reach."""
    node = made_by(value, "Add", "Clip", "Max", "Min")
    if node is None or value.dtype != FLOAT or len(node.inputs) != 2 + (node.op_type == "Clip"):
        return None
    x, *numbers = operands(node)
    if not math.isnan(scalar(x)) and node.op_type != "Clip":
        x, numbers = numbers[0], [x]
    if rank_of(x) != rank_of(value):
        return None
    if node.op_type == "Min":
        return _divisor(x) if scalar(numbers[0]) > HALF_MAX else None
    is_open = node.op_type != "Clip" or scalar(numbers[-1]) > HALF_MAX
    if not (is_open and 0 < scalar(numbers[0]) < HALF_TINY):
        return None
    while (upper := made_by(x, "Min")) and scalar(upper.inputs[-1]) > HALF_MAX:
        x = operand(upper, 0)
    return _Divisor(x, node.op_type != "Add")


def _is_mean(division: ir.Node, count: ir.Value, options: PassOptions) -> bool:
    """Say whether the count is a sum of whole numbers, and the data had no huge quotient."""
    total = made_by(before_rearranging(count), "ReduceSum")
    peak = options.peaks.get(name_of(division.outputs[0]), 0.0)
    if total is None or division.name in options.keep_float32 or peak * HEADROOM > HALF_MAX:
        return False
    cast = made_by(before_rearranging(operand(total, 0)), "Cast")
    source = operand(cast, 0).dtype if cast else None
    return source is not None and (source == BOOL or source.is_integer())
