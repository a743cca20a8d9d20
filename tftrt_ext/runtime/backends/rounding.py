"""Rewrite a graph so that ONNX Runtime rounds and overflows as the graph's precision should.

The CPU has few kernels for 16 bits, so casts around FP32 ops stand in for them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from tftrt_ext.bundle import weights

_TYPES = {"FP16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16}
_UNTOUCHED = ("Constant", "DequantizeLinear", "QuantizeLinear", "Scan", "Shape", "Size")
_EXACT = (
    *("Abs", "Concat", "Expand", "Gather", "Identity", "Max", "MaxPool", "Min", "Neg", "Pad"),
    *("Relu", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", "Where"),
)
"""Their results need no rounding if their operands have had it."""
_MARKS = ("float32", "guard")
"""The metadata of a pinned node, and of one that computes the guard."""


def rounded(
    graph: bytes, arrays: Mapping[str, np.ndarray], precision: str, float32_nodes: Collection[str]
) -> bytes:
    """Make each unpinned node read and give values of that precision, and sum in FP32.

    The graph is one from `weights.split`, and the arrays are its weights.
    """
    model = onnx.ModelProto.FromString(graph)
    if precision not in _TYPES and not _has_halves(model.graph, arrays):
        return graph
    typed = onnx.shape_inference.infer_shapes(weights.declare(graph, arrays)).graph
    if precision in _TYPES:
        floats = _of_type(typed, TensorProto.FLOAT)
        _round(model.graph, floats, _TYPES[precision], float32_nodes, {})
    if halves := _of_type(typed, TensorProto.FLOAT16):
        _widen_halves(model.graph, halves)
    return model.SerializeToString(deterministic=True)


def spell_out_sigmoids(graph: onnx.GraphProto) -> None:
    """Keep the digits of small sigmoids, which ONNX Runtime's own kernel flushes to 0."""
    nodes: list[onnx.NodeProto] = []
    for body in _bodies(graph):
        spell_out_sigmoids(body)
    for node in graph.node:
        if node.op_type != "Sigmoid":
            nodes.append(node)
            continue
        one, negated, odds, total = (f"{node.output[0]}/step {n}" for n in range(4))
        nodes += [
            helper.make_node("Constant", [], [one], value_float=1.0),
            helper.make_node("Neg", node.input, [negated]),
            helper.make_node("Exp", [negated], [odds]),
            helper.make_node("Add", [odds, one], [total]),
            helper.make_node("Div", [one, total], node.output),
        ]
    if len(nodes) > len(graph.node):
        _replace_nodes(graph, nodes)


def _bodies(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [a.g for node in graph.node for a in node.attribute if a.HasField("g")]


def _has_halves(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> bool:
    """Say whether an input, a weight or a cast is float16, which needs no shape inference."""
    casts = (a.i for node in graph.node for a in node.attribute if a.name == "to")
    return (
        TensorProto.FLOAT16 in casts
        or bool(_of_type(graph, TensorProto.FLOAT16))
        or any(array.dtype == np.float16 for array in arrays.values())
        or any(_has_halves(body, {}) for body in _bodies(graph))
    )


def _of_type(graph: onnx.GraphProto, dtype: int) -> set[str]:
    values = (*graph.input, *graph.value_info, *graph.output)
    found = {x.name for x in values if x.type.tensor_type.elem_type == dtype}
    found |= {x.name for x in graph.initializer if x.data_type == dtype}
    return found.union(*(_of_type(body, dtype) for body in _bodies(graph)))


def _widen_halves(graph: onnx.GraphProto, halves: set[str]) -> None:
    """Have the model's own float16 ops compute in FP32 between explicit casts.

    ONNX Runtime would add such casts itself, but it drops those between two ops, and with them the
    rounding and the overflow that TensorFlow has.
    """
    for body in _bodies(graph):
        _widen_halves(body, halves)
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        after = []
        if node.op_type not in ("Cast", *_UNTOUCHED) and not halves.isdisjoint(node.input):
            first = next(filter(None, node.output))
            for index, name in enumerate(node.input):
                if name in halves:
                    node.input[index] = wide = f"{first}/operand {index} in 32 bits"
                    nodes.append(helper.make_node("Cast", [name], [wide], to=TensorProto.FLOAT))
            for index, name in enumerate(node.output):
                if name in halves:
                    node.output[index] = wide = f"{name}/in 32 bits"
                    after.append(helper.make_node("Cast", [wide], [name], to=TensorProto.FLOAT16))
        nodes += [node, *after]
    _replace_nodes(graph, nodes)


def _round(
    graph: onnx.GraphProto,
    floats: set[str],
    dtype: int,
    pinned: Collection[str],
    short: dict[str, str],
) -> None:
    """Add the casts that round. `short` names the rounded copy of each tensor that has one."""
    nodes: list[onnx.NodeProto] = []

    def through(source: str, result: str) -> None:
        between = f"{result}/in 16 bits"
        nodes.append(helper.make_node("Cast", [source], [between], to=dtype))
        nodes.append(helper.make_node("Cast", [between], [result], to=TensorProto.FLOAT))

    for node in graph.node:
        for attribute in (a for a in node.attribute if a.HasField("g")):
            _round(attribute.g, floats, dtype, pinned, dict(short))
        is_marked = any(entry.key in _MARKS for entry in node.metadata_props)
        if is_marked or node.name in pinned or node.op_type in _UNTOUCHED:
            nodes.append(node)
            continue
        # Rounding the rows that it looks up spares a rounded copy of the whole table.
        is_lookup = node.op_type == "Gather" and node.input[0] not in short
        for index, name in () if is_lookup else enumerate(node.input):
            if name in floats and not (node.op_type == "Resize" and index):
                if name not in short:
                    short[name] = f"{name}/rounded for {node.output[0]}"
                    through(name, short[name])
                node.input[index] = short[name]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in floats:
                short[name] = name
                if is_lookup or node.op_type not in _EXACT:
                    node.output[index] = f"{name}/before rounding"
                    through(node.output[index], name)
    _replace_nodes(graph, nodes)


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
