"""Place the casts at a loop's entrance, since TensorRT-RTX moves some across it, and then fails."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_ext.precision.editing import (
    FLOAT,
    Editor,
    before_rearranging,
    consumers,
    made_by,
    nodes_of,
    operand,
)
from tftrt_ext.precision.pass_options import PassOptions

_SHORT = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def narrow_sequences(model: ir.Model, options: PassOptions) -> bool:
    """Feed a `Scan` a sequence in 16 bits if it was made in them, or if its step wants no more."""
    scans = nodes_of(model, "Scan") if options.precision != "FP32" else []
    editor = Editor(model, in_place=True)
    for scan in scans:
        items = scan.attributes["body"].as_graph().inputs
        for index in range(len(items) - scan.attributes["num_scan_inputs"].as_int(), len(items)):
            item, sequence = items[index], operand(scan, index)
            if item.dtype != FLOAT:
                continue
            casts = [node for node, _ in consumers(item) if _is_narrowing(node)]
            if (wide := made_by(sequence, "Cast")) and operand(wide, 0).dtype in _SHORT:
                sequence = operand(wide, 0)
            elif casts and len(casts) == len(consumers(item)):
                sequence = editor.before(scan).cast(sequence, casts[0].outputs[0].dtype)
            else:
                continue
            scan.replace_input_with(index, sequence)
            uses, item.type = consumers(item), sequence.type
            restored = editor.cast(item, FLOAT)
            for node, place in uses:
                if node in casts and node.outputs[0].dtype == item.dtype:
                    node.outputs[0].replace_all_uses_with(item)
                else:
                    node.replace_input_with(place, restored)
    return bool(scans)


def _is_narrowing(node: ir.Node) -> bool:
    result = node.outputs[0]
    return node.op_type == "Cast" and result.dtype in _SHORT and not result.is_graph_output()


def hold_casts_back(model: ir.Model, options: PassOptions) -> bool:
    """Add 0 after a cast to FP32, to keep the cast ahead of a recurrent layer."""
    found = [node for node in nodes_of(model, "GRU", "LSTM") if _is_widened(operand(node, 0))]
    editor = Editor(model, in_place=True)
    for node in found:
        node.replace_input_with(0, editor.before(node).Add(operand(node, 0), 0.0))
    return bool(found)


def _is_widened(x: ir.Value) -> bool:
    x = before_rearranging(x)
    return x.dtype == FLOAT and made_by(x, "Cast") is not None
