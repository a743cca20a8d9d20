"""Take every Clip out of a graph that holds Q/DQ pairs.

TensorRT 8.6 moves a QuantizeLinear above a Clip, and then clips the integers at the float bounds.
It does the same to a Relu and a Min, which it first joins into a Clip. The pair usually saturates
at the upper bound anyway, so that ReLU6 is a plain Relu, which fuses everywhere.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import FLOAT, FLOAT16, Editor, constant, operand, readers


def without_clips(model: ir.Model) -> ir.Model:
    """An equivalent graph, or the same one if it lacks pairs or clips."""
    kinds = {node.op_type for node in model.graph}
    if "QuantizeLinear" not in kinds or not kinds & {"Clip", "Min"}:
        return model
    editor = Editor(model)
    for node in list(editor.graph):
        if node.op_type == "Clip" and node.outputs[0].dtype in (FLOAT, FLOAT16):
            _replace(editor, node)
    for node in editor.graph:
        if node.op_type == "Relu" and any(n.op_type == "Min" for n, _ in readers(node.outputs[0])):
            dtype = node.outputs[0].dtype or FLOAT
            node.op_type = "Max"
            node.resize_inputs(2)
            node.replace_input_with(1, editor.constant("zero", np.zeros((), dtype.numpy())))
    return editor.finish()


def _replace(editor: Editor, node: ir.Node) -> None:
    x, (low, high) = operand(node, 0), (*node.inputs[1:], None, None)[:2]
    least, most = constant(low), constant(high)
    steps: list[tuple[str, ir.Value | None]] = []
    if low is not None:
        steps.append(("Relu", None) if least is not None and least == 0 else ("Max", low))
    if high is not None and not (most is not None and most >= _saturation(node.outputs[0])):
        steps.append(("Min", high))
    *first, (op_type, bound) = steps or [("Identity", None)]
    for first_type, first_bound in first:
        name = editor.fresh(f"{node.name}/low")
        result = ir.val(name, x.dtype, x.shape)
        inputs = [x] if first_bound is None else [x, first_bound]
        editor.graph.insert_before(node, ir.node(first_type, inputs, outputs=[result], name=name))
        x = result
    node.op_type = op_type
    node.resize_inputs(1 if bound is None else 2)
    node.replace_input_with(0, x)
    if bound is not None:
        node.replace_input_with(1, bound)


def _saturation(value: ir.Value) -> float:
    """A bound from which on every reader of the tensor sees the largest integer."""
    bound = math.inf if value.is_graph_output() else 0.0
    for node, _ in readers(value):
        scale = constant(node.inputs[1]) if node.op_type == "QuantizeLinear" else None
        if scale is None or node.outputs[0].dtype != ir.DataType.INT8:
            return math.inf
        bound = max(bound, float(scale.max()) * 126.75)
    return bound
