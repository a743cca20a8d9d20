"""Count the multiply-adds of each convolution and MatMul in a segment."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment
from tftrt_ext.precision.editing import MATMUL_LIKE, Editor, name_of, operands
from tftrt_ext.precision.layers import count_multiply_adds
from tftrt_ext.runtime.backends.onnx_runtime import session


def multiply_adds(segment: Segment, shapes: Shapes) -> dict[str, int]:
    """Count them for one request of these shapes, by the name of the ONNX node."""
    matmuls = [n for n in segment.variants["float"].model.graph if n.op_type in MATMUL_LIKE]
    asked = (name_of(value) for node in matmuls for value in (*operands(node), *node.outputs))
    found = dimensions(segment, shapes, list(dict.fromkeys(asked)))
    return {
        name_of(node): count_multiply_adds(
            node, [found[name_of(x)] for x in operands(node)], found[name_of(node.outputs[0])]
        )
        for node in matmuls
    }


def dimensions(segment: Segment, shapes: Shapes, names: Sequence[str]) -> dict[str, list[int]]:
    """Give the shapes that these tensors of the float graph have in such a request.

    Inner dimensions may be computed in the graph, so ONNX Runtime is asked for them. With the
    inputs' dimensions fixed, it folds most of them without running the layers.
    """
    if not names:
        return {}
    editor = Editor(segment.variants["float"].model)
    feed = {}
    for binding, entry in zip(segment.inputs, shapes, strict=True):
        value = editor.values[binding.name]
        assert value.dtype is not None
        if binding.is_shape:
            dims = tuple(-1 if size is None else size for size in binding.shape)
            feed[binding.name] = np.array(entry, value.dtype.numpy()).reshape(dims)
        else:
            feed[binding.name] = np.zeros(entry, value.dtype.numpy())
            value.shape = ir.Shape(entry)

    editor.graph.outputs.clear()
    for name in names:
        sizes = editor.derive("Shape", [editor.values[name]], "dimensions", ir.DataType.INT64)
        sizes.shape = None
        editor.graph.outputs.append(sizes)
    outputs = session(editor.model).run(None, feed)
    return {name: dims.tolist() for name, dims in zip(names, outputs, strict=True)}
