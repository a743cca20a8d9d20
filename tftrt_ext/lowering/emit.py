"""Values -> an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.lowering import dims, onnx_ops
from tftrt_ext.lowering.peephole import ancestors
from tftrt_ext.lowering.value import Value

PORT = "Port"
"""A pseudo-op: the second result of its operand's node."""


def shape_deciding(values: Sequence[Value]) -> set[Value]:
    """Those of a graph's values whose contents some shape depends on."""
    roots = [
        operand
        for value in values
        for index, operand in enumerate(value.inputs)
        if operand is not None and index in onnx_ops.SHAPE_OPERANDS.get(value.op, ())
    ]
    return set(ancestors(roots, stop="Shape"))


def _have_unrelated_sizes(a: Value, b: Value) -> bool:
    """Whether along some axis, their free sizes come from different inputs."""
    pairs = ((dims.origins(m), dims.origins(n)) for m, n in zip(a.shape, b.shape, strict=False))
    return a.rank == b.rank and any(ours and theirs and not ours & theirs for ours, theirs in pairs)


class _Names:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        return stem if count == 1 else f"{stem}#{count}"


def to_model(
    values: Sequence[Value], inputs: Sequence[Value], outputs: Mapping[Value, str]
) -> ir.Model:
    """`values` are all that the outputs need, operands first."""
    value_names, node_names = _Names(), _Names()
    reserved = {x: value_names.fresh(str(x.name)) for x in inputs}
    reserved |= {x: value_names.fresh(name) for x, name in outputs.items()}
    deciding = shape_deciding(values)
    seconds = {value.operand(): value for value in values if value.op == PORT}
    made: dict[Value, ir.Value] = {}
    nodes, initializers = [], []
    sizes: dict[dims.Dim, str] = {}

    def size(dim: dims.Dim) -> int | str:
        """Equal dimensions have one name, from which TensorRT knows that they are."""
        return dim if isinstance(dim, int) else sizes.setdefault(dim, f"size{len(sizes)}")

    def declare(value: Value) -> ir.Value:
        stem = f"{value.node.name if value.node else ''}/{value.op or 'constant'}"
        made[value] = ir.Value(
            name=reserved.get(value) or value_names.fresh(value.name or stem),
            type=ir.TensorType(ir.DataType(onnx_ops.type_code(value.dtype))),
            shape=ir.Shape([size(dim) for dim in value.shape]),
        )
        made[value].metadata_props.update(value.metadata)
        return made[value]

    for value in inputs:
        declare(value)
    for value in values:
        if value.const is not None:
            initializer = declare(value)
            contents = np.asarray(value.const, order="C")
            initializer.const_value = ir.Tensor(contents, name=initializer.name)
            initializers.append(initializer)
        elif value.op and value.op != PORT:
            assert value.node is not None
            results = [declare(value)]
            if value.op == "TopK":
                unread = Value(value.graph, "int64", value.shape, PORT, node=value.node)
                results.append(declare(seconds.get(value, unread)))
            metadata = {"tf_node": value.node.name, "tf_op": value.node.op}
            if value.float32_only or value in deciding:
                metadata["keep_float32"] = "1"
            if value.op == "Add" and _have_unrelated_sizes(value.operand(0), value.operand(1)):
                metadata["unrelated_sizes"] = "1"
            node = ir.node(
                value.op,
                [None if x is None else made[x] for x in value.inputs],
                {
                    k: ir.tensor(v) if isinstance(v, np.ndarray) else v
                    for k, v in value.attrs.items()
                },
                outputs=results,
                name=node_names.fresh(f"{value.node.name}/{value.op}"),
                metadata_props=metadata,
            )
            nodes.append(node)
    graph = ir.Graph(
        [made[x] for x in inputs],
        [made[x] for x in outputs],
        nodes=nodes,
        initializers=initializers,
        opset_imports={"": onnx_ops.OPSET},
        name="segment",
    )
    return ir.Model(graph, ir_version=onnx_ops.IR_VERSION, producer_name="tftrt_ext")
