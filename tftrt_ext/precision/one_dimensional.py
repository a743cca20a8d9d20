"""Keep the activations between 1-D convolutions in the four axes that the convolutions have.

TensorRT fuses nothing across a reshape, and stores its operand in a plain layout. So each reshape
between two convolutions would cost two copies, beside a kernel for the activation.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import RESHAPES, Editor, Ops, constant, made_by, nodes_of, operand
from tftrt_ext.precision.pass_options import PassOptions
from tftrt_ext.precision.rows.row_wise import ELEMENTWISE, PAIR

_WINDOWS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")
_HEIGHT = 2


def keep_four_axes(model: ir.Model, options: PassOptions) -> bool:
    images = {
        node.outputs[0]: operand(node, 0) for node in nodes_of(model, *RESHAPES) if _is_cut(node)
    }
    if not images:
        return False
    editor = Editor(model, in_place=True)
    for node in nodes_of(model):
        result = node.outputs[0]
        if result.is_graph_output() or not any(x in images for x in node.inputs):
            continue
        if node.op_type in RESHAPES and result.shape == images[operand(node, 0)].shape:
            result.replace_all_uses_with(images[operand(node, 0)])
        elif _follows(node, images):
            images[_with_height(node, images, editor.before(node))] = result
    model.graph.sort()
    return True


def _is_cut(node: ir.Node) -> bool:
    """Say whether a reshape only takes the height of 1 from a convolution's or pooling's result."""
    dims = list(operand(node, 0).shape or ())
    is_named = all(isinstance(dim, int) or dim.value is not None for dim in dims)
    if not (made_by(operand(node, 0), *_WINDOWS) and is_named and len(dims) == 4):
        return False
    return dims.pop(_HEIGHT) == 1 and dims == list(node.outputs[0].shape or ())


def _follows(node: ir.Node, images: dict[ir.Value, ir.Value]) -> bool:
    """Say whether an elementwise node reads only such results, of its own shape, and constants."""
    is_per_tensor = node.op_type in PAIR and operand(node, 1).shape == ()
    return (node.op_type in ELEMENTWISE or is_per_tensor) and all(
        x is None or (x.shape == node.outputs[0].shape if x in images else constant(x) is not None)
        for x in node.inputs
    )


def _with_height(node: ir.Node, images: dict[ir.Value, ir.Value], ops: Ops) -> ir.Value:
    """Give the node four axes, and return its result with three, which its readers get."""
    result, shape = node.outputs[0], node.outputs[0].shape
    for index, x in enumerate(node.inputs):
        if x in images:
            node.replace_input_with(index, images[x])
            result.shape = images[x].shape
        elif (array := constant(x)) is not None and array.ndim > 1:
            node.replace_input_with(index, ops.constant(np.expand_dims(array, -2), None))
    readers = list(result.uses())
    cut = ops.Squeeze(result, np.array([_HEIGHT]))
    cut.shape = shape
    for reader, index in readers:
        reader.replace_input_with(index, cut)
    return cut
