"""Hand TensorRT's parser 16-bit weights as constants, while a bundle holds them once, in FP32.

The parser does not fold a Cast. So a stored graph names the rounded weight in the Cast's place, and
ops/bundle/parser_model.cc rounds it when an engine is built. Reading puts the Cast back.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tftrt_ext.bundle.weights import INLINE_BYTES

_SHORT = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def fold(variant: str, model: ir.Model) -> tuple[ir.Model, dict[str, ir.DataType]]:
    """Return a copy without those Casts, and the type to which each large weight is still owed."""
    if variant.split()[0] not in ("strong", "attention", "typed"):  # The others add no Casts.
        return model, {}
    model, owed = model.clone(), {}
    graph = model.graph
    for node in [node for node in graph if node.op_type == "Cast"]:
        (source,), (result,) = node.inputs, node.outputs
        tensor = None if source is None else source.const_value
        to = ir.DataType(node.attributes["to"].as_int())
        if source is None or tensor is None or result.is_graph_output():
            continue
        if tensor.dtype != ir.DataType.FLOAT or to not in _SHORT:
            continue
        array, name = tensor.numpy(), str(result.name)
        if tensor.nbytes > INLINE_BYTES:
            owed[name] = to
        else:
            with np.errstate(over="ignore"):
                array = array.astype(to.numpy())
        weight = ir.val(name, to, array.shape)
        weight.const_value = ir.Tensor(array, name=name)
        result.replace_all_uses_with(weight)
        graph.remove(node, safe=True)
        graph.register_initializer(weight)
        if not source.uses() and not source.is_graph_output():
            del graph.initializers[str(source.name)]
    return model, owed


def restore(model: ir.Model, owed: Mapping[str, ir.DataType]) -> None:
    """Put a Cast after each of these initializers, which hold FP32."""
    for name, to in owed.items():
        stored = model.graph.initializers.pop(name)
        assert stored.const_value is not None
        array, wide = stored.const_value.numpy(), f"{name}/float32"
        source = ir.val(
            wide, ir.DataType.FLOAT, array.shape, const_value=ir.Tensor(array, name=wide)
        )
        result = ir.val(name, to, array.shape)
        stored.replace_all_uses_with(result)
        model.graph.register_initializer(source)
        cast = ir.node("Cast", [source], {"to": int(to)}, outputs=[result], name=f"{name}/cast")
        model.graph.insert_before(model.graph[0], cast)
