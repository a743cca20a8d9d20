"""ONNX -> ONNX passes that turn a segment's float graph into its lower-precision forms."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from tftrt_ext.core.segments import Form
from tftrt_ext.precision.clips import without_clips
from tftrt_ext.precision.editing import FLOAT, FLOAT16, name_of
from tftrt_ext.precision.guards import float32_inputs, float32_nodes
from tftrt_ext.precision.masks import with_small_masks
from tftrt_ext.precision.narrow import narrow
from tftrt_ext.precision.non_finite import with_non_finite_hidden
from tftrt_ext.precision.quantize import Choice, quantize

__all__ = ["Choice", "float_forms", "forms"]


def float_forms(model: ir.Model) -> dict[str, Form]:
    """The forms of an FP32 graph. It has a "weak" one only where TensorRT 8.6 needs another."""
    model = without_clips(model)
    weak = with_non_finite_hidden(model)
    return {"float": Form(model)} | ({} if weak is model else {"weak": Form(weak)})


def forms(
    model: ir.Model,
    precision: str,
    *,
    peaks: Mapping[str, float] | None = None,
    choice: Choice | None = None,
    keep_float32: Collection[str] = (),
) -> dict[str, Form]:
    """The "float", "weak" and "strong" forms of a graph, over the same weights."""
    weak = without_clips(model if choice is None else quantize(model, choice, precision))
    half = precision != "BF16"
    if half:
        weak = with_small_masks(weak, peaks or {}, keep_float32)
    kept = float32_nodes(weak, peaks or {}, keep_float32, narrow_range=half)
    pinned = tuple(
        name_of(node)
        for node in weak.graph
        if node.name in kept
        and node.op_type not in ("QuantizeLinear", "DequantizeLinear")
        and any(value.dtype == FLOAT for value in node.outputs)
    )
    pinned += tuple(float32_inputs(weak, peaks or {}))
    strong = narrow(weak, FLOAT16 if half else ir.DataType.BFLOAT16, kept)
    weak = with_non_finite_hidden(weak)
    return {"float": Form(model), "weak": Form(weak, pinned), "strong": Form(strong)}
