"""Multiply constants at conversion, since TensorRT 8.6 would do so in each request.

TensorFlow's graph can hide that both factors are constant, as when DeBERTa cuts its table of
positions by sizes that only the lowering knows.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from tftrt_ext.precision.editing import RESHAPES, Editor, constant, name_of, operand, operands
from tftrt_ext.precision.pass_options import PassOptions

_FOLLOWING = (*RESHAPES, "Add", "Div", "Mul", "Transpose")


def fold(model: ir.Model, options: PassOptions) -> bool:
    editor = Editor(model, in_place=True)
    folded: set[ir.Value] = set()
    for node in model.graph:
        follows = node.op_type in _FOLLOWING and not folded.isdisjoint(operands(node))
        if not (node.op_type == "MatMul" or follows) or node.outputs[0].is_graph_output():
            continue
        arrays = {name_of(x): array for x in operands(node) if (array := constant(x)) is not None}
        if len(arrays) < len(set(operands(node))):
            continue
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=model.opset_imports)
        # NumPy has no BLAS routine for float16.
        wide = {k: x.astype("float32") if x.dtype == "float16" else x for k, x in arrays.items()}
        dtype = arrays[name_of(operand(node, 0))].dtype
        result = np.asarray(*evaluator.run(None, wide)).astype(dtype)
        if result.size <= sum(array.size for array in arrays.values()):
            folded.add(value := editor.constant(f"{node.outputs[0].name}/folded", result))
            node.outputs[0].replace_all_uses_with(value)
    return bool(folded)
