"""State each node's type for TensorRT 8.6, where one FP32 node would cost the whole model.

8.6 compiles dense layers and what lies between them as one region. If it is left to choose, one
pinned node or Q/DQ pair puts all of that region in FP32. It does honour casts, if the builder
demands each layer's type too. Other graphs are left to its choice, which is at times an FP32 kernel
that is faster.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from tftrt_ext.core.segments import GraphVariant
from tftrt_ext.precision import layers
from tftrt_ext.precision.editing import FLOAT, FLOAT16, consumers, name_of, nodes_of
from tftrt_ext.precision.fp16 import cast_to_16_bits, fp32_rules
from tftrt_ext.precision.pass_options import PassOptions

_TRUSTED = (
    *(fp32_rules.FOR_A_NORM, fp32_rules.FOR_A_SUM, fp32_rules.FOR_SQUARES),
    *(fp32_rules.FOR_A_PLAN, fp32_rules.FOR_THE_DATA, fp32_rules.FOR_A_PROBABILITY),
    *map(fp32_rules.FOR_AN_OP.format, ("Log", "LogSoftmax", "Sqrt")),
)
"""A graph is typed only if every FP32 node's reason starts with one of these.

The constants of a typed graph are not pinned, so no reason may rest on a constant's exact value,
as a mask's or an angle's does. 8.6 answered wrongly for one whose mask was in FP32.
"""


def are_needed(model: ir.Model, options: PassOptions) -> bool:
    """Say whether a graph with its pins gets types. Loops and INT8 convolutions get none."""
    pinned, quantized = fp32_rules.pins(model), _quantized(model)
    if options.precision not in ("FP16", "INT8") or not (pinned or quantized):
        return False
    if not all(isinstance(x, ir.Node) and why.startswith(_TRUSTED) for x, why in pinned.items()):
        return False
    if nodes_of(model, "GRU", "LSTM", "Scan"):
        return False
    convolutions = nodes_of(model, "Conv", "ConvTranspose")
    sizes = {x.node: x.weights.size for x in layers.find_layers(model) if x.weights is not None}
    is_dense = 2 * sum(sizes.get(node, 0) for node in convolutions) <= sum(sizes.values())
    return is_dense and bool(nodes_of(model, "MatMul")) and quantized.isdisjoint(convolutions)


def add_casts(model: ir.Model, options: PassOptions) -> bool:
    """Narrow the graph, except for Q/DQ pairs and their layers, which 8.6 reads only in FP32."""
    common.LiftConstantsToInitializersPass(size_limit=0)(model)
    return cast_to_16_bits.narrow(model, options, spared=_quantized(model))


def variant(model: ir.Model, untyped: Collection[ir.Node] = ()) -> GraphVariant:
    """List the nodes of each type. The builder chooses for `untyped` and quantized ones."""
    free = {*_quantized(model), *untyped}
    nodes = [node for node in model.graph if node not in free]
    of_type = (
        tuple(name_of(node) for node in nodes if node.outputs[0].dtype == dtype)
        for dtype in (FLOAT, FLOAT16)
    )
    return GraphVariant(model, *of_type)


def _quantized(model: ir.Model) -> set[ir.Node]:
    pairs = nodes_of(model, "DequantizeLinear", "QuantizeLinear")
    return {*pairs, *(reader for node in pairs for reader, _ in consumers(node.outputs[0]))}
