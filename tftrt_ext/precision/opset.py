"""Raise a graph's opset from 17, in place.

ONNX's own converter would serialize the weights. Only three families of ops change their form
between 17 and 22; the others merely gain types and optional attributes.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import Editor, operands

_IR_VERSIONS = {19: 9, 22: 10}
_GRID_SAMPLE_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def upgrade(editor: Editor, version: int) -> None:
    before = editor.graph.opset_imports[""]
    if before >= version:
        return
    for node in ir.traversal.RecursiveGraphIterator(editor.graph):
        attributes = node.attributes
        if node.op_type.startswith("Reduce") and "axes" in attributes:
            axes = np.array(attributes.pop("axes").as_ints(), np.int64)
            node.resize_inputs(2)
            node.replace_input_with(1, editor.constant(f"{node.name}/axes", axes))
        elif node.op_type == "Split" and len(operands(node)) == 1:
            attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
        elif node.op_type == "GridSample" and version >= 20 and "mode" in attributes:
            mode = attributes["mode"].as_string()
            attributes["mode"] = ir.AttrString("mode", _GRID_SAMPLE_MODES.get(mode, mode))
        node.version = None
    editor.graph.opset_imports[""] = version
    editor.model.ir_version = max(editor.model.ir_version, _IR_VERSIONS[version])
