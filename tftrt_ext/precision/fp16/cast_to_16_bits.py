"""Cast a graph to 16 bits for a strongly typed builder. Its inputs and outputs keep their types."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision import passes
from tftrt_ext.precision.editing import (
    FLOAT,
    FLOAT16,
    Editor,
    constant,
    made_by,
    nodes_of,
    operand,
)
from tftrt_ext.precision.fp16 import fp32_rules
from tftrt_ext.precision.pass_options import PassOptions

_PAIR = ("QuantizeLinear", "DequantizeLinear")


def narrow(model: ir.Model, options: PassOptions, spared: Collection[ir.Node] = ()) -> bool:
    """Cast every node to 16 bits, except those that are pinned or `spared`."""
    if options.precision == "FP32":
        return False
    dtype = ir.DataType.BFLOAT16 if options.precision == "BF16" else FLOAT16
    if dtype == ir.DataType.BFLOAT16:
        passes.upgrade(model, 22)  # The first in which convolution and pooling take it.
    elif any(node not in spared for node in nodes_of(model, *_PAIR)):
        passes.upgrade(model, 19)  # The first in which scales may be halves.
    editor = Editor(model, in_place=True)
    nodes = nodes_of(model)
    narrowed = {
        n for n in nodes if fp32_rules.PIN not in n.metadata_props and _can_narrow(n, dtype)
    }.difference(spared)
    # Weights are prepared and quantized from their full precision. Only the DQ gives 16 bits.
    for node in nodes:
        if node.op_type == "QuantizeLinear" and (chain := _constant_chain(operand(node, 0))):
            narrowed.difference_update([node, *(value.producer() for value in chain)])
    _narrow_scales(editor, nodes, narrowed)

    for value in list(editor.values.values()):
        if value.dtype != FLOAT:
            continue
        uses = tuple(value.uses())
        producer = value.producer()
        short: ir.Value | None = None
        full = value
        if producer is not None and producer in narrowed:
            short, full = value, editor.retype(value, dtype)
            if producer.op_type == "Cast":
                producer.attributes["to"] = ir.AttrInt64("to", int(dtype))
        for consumer, index in uses:
            if consumer in narrowed and not (consumer.op_type == "Resize" and index > 0):
                short = short or editor.cast(value, dtype)
                consumer.replace_input_with(index, short)
            elif consumer.op_type not in ("Shape", "Size"):
                consumer.replace_input_with(index, full)
    _drop_idle_casts(editor)
    return True


def _can_narrow(node: ir.Node, dtype: ir.DataType) -> bool:
    if node.op_type in ("Constant", "If", "Loop", "Scan", "Shape", "Size"):
        return False
    if node.op_type in _PAIR:
        return dtype == FLOAT16 and constant(node.inputs[1]) is not None
    # TensorRT has no ConvTranspose in BF16, and ONNX no Einsum.
    return dtype == FLOAT16 or node.op_type not in ("ConvTranspose", "Einsum")


def _constant_chain(value: ir.Value) -> list[ir.Value]:
    """Return the values from an initializer up to this one, or none if it comes from no such."""
    chain = [value]
    while len(chain) < 3 and (node := made_by(chain[-1], "Cast")):
        chain.append(operand(node, 0))
    return chain if constant(chain[-1]) is not None else []


def _narrow_scales(editor: Editor, nodes: list[ir.Node], narrowed: set[ir.Node]) -> None:
    """Round up each scale that will be a half, on both sides of its pair, so that they agree."""
    made: dict[tuple[ir.Value, bool], ir.Value] = {}
    rounded = {operand(node, 1) for node in narrowed if node.op_type in _PAIR}
    for node in nodes:
        if node.op_type not in _PAIR or (scale := operand(node, 1)) not in rounded:
            continue
        key = (scale, node in narrowed)
        if key not in made:
            exact = np.asarray(constant(scale))
            half = exact.astype(np.float16)
            half = np.where(half < exact, np.nextafter(half, np.float16(np.inf)), half)
            stored = half if node in narrowed else half.astype(np.float32)
            made[key] = editor.constant(f"{scale.name}/rounded", stored)
        node.replace_input_with(1, made[key])


def _drop_idle_casts(editor: Editor) -> None:
    for node in nodes_of(editor.model):
        result = node.outputs[0]
        is_idle = node.op_type == "Cast" and result.dtype == operand(node, 0).dtype
        if is_idle and not result.is_graph_output():
            result.replace_all_uses_with(operand(node, 0))
