"""Provide what the passes share: families of ops, and small edits to a copy of a graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript

FLOAT = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
INT32 = ir.DataType.INT32
BOOL = ir.DataType.BOOL


def op_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


QUANTIZED_ATTENTION = "TRT_QuantizedAttention"
ATTENTIONS = frozenset({"Attention", QUANTIZED_ATTENTION})
NORMS = op_types("LayerNormalization RMSNormalization")
MATMUL_LIKE = ATTENTIONS | op_types("Conv ConvTranspose Einsum Gemm MatMul")
COMPARISONS = op_types("Equal Greater GreaterOrEqual Less LessOrEqual")
REARRANGEMENTS = op_types(
    "DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape ReverseSequence "
    "Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze"
)
"""Ops whose outputs hold nothing but values of their first input."""
BOUNDED = NORMS | op_types(
    "Cos Erf HardSigmoid InstanceNormalization Sigmoid Sign Sin Softmax Softsign Tanh"
)
"""Ops whose results are small, however large their inputs."""
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


def name_of(item: ir.Node | ir.Value) -> str:
    assert item.name is not None
    return item.name


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the array of an initializer or of a Constant node."""
    if value is None:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float:
    """Return a constant's one element, or else NaN, which fails every comparison."""
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else np.nan


def reduces_last_axis(node: ir.Node) -> bool:
    """Say whether a reduction is over the last axis alone, and keeps it."""
    axes: list[float] = [*node.attributes.get_ints("axes", ())]
    axes = axes or [scalar(node.inputs[-1])]
    is_last = axes in ([-1], [rank_of(operand(node, 0)) - 1])
    return is_last and node.attributes.get_int("keepdims", 1) == 1


def activations(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if value.dtype == FLOAT and constant(value) is None]


def rank_of(value: ir.Value) -> int:
    assert value.shape is not None
    return len(value.shape)


def nodes_of(model: ir.Model, *kinds: str) -> list[ir.Node]:
    """Return the nodes of these kinds, nested ones too, each after the nodes that it reads."""
    return [node for node in model.graph.all_nodes() if not kinds or node.op_type in kinds]


def magnitude(array: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    """Return the largest absolute value, with no copy of the array."""
    return np.maximum(array.max(axis=axis, initial=0), -array.min(axis=axis, initial=0))


def made_by(value: ir.Value, *kinds: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type in kinds else None


def before_rearranging(value: ir.Value) -> ir.Value:
    """Return the earliest tensor whose elements this one only selects or moves."""
    while node := made_by(value, *REARRANGEMENTS):
        value = operand(node, 0)
    return value


def weights_of(node: ir.Node) -> np.ndarray | None:
    """Return a layer's second operand, if it is a constant that is at most cast or quantized."""
    value = operand(node, 1)
    while step := made_by(value, "Cast", "DequantizeLinear", "QuantizeLinear"):
        value = operand(step, 0)
    weights = constant(value)
    return weights if weights is not None and weights.dtype.kind == "f" else None


def consumers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return the uses of a value's contents, as opposed to its shape."""
    return [(node, index) for node, index in value.uses() if node.op_type not in ("Shape", "Size")]


def only_consumer(value: ir.Value, *kinds: str) -> ir.Node | None:
    found = consumers(value)
    if len(found) != 1 or value.is_graph_output():
        return None
    return found[0][0] if not kinds or found[0][0].op_type in kinds else None


def copy_of(model: ir.Model) -> ir.Model:
    """Copy a model, but share its weights."""
    return ir.Model(model.graph.clone(), ir_version=model.ir_version)


class Editor:
    """Add to a copy of a model, or with `in_place` to the model itself."""

    def __init__(self, model: ir.Model, *, in_place: bool = False) -> None:
        self.model = model if in_place else copy_of(model)
        self.graph = self.model.graph
        self.nodes = {name_of(node): node for node in nodes_of(self.model)}
        self.values = ir.convenience.create_value_mapping(self.graph)
        self.made: dict[object, ir.Value] = {}
        self._taken = {*self.nodes, *self.values}
        self._count = 0

    def fresh(self, name: str) -> str:
        if name in self._taken:
            self._count += 1
            return self.fresh(f"{name}_{self._count}")
        self._taken.add(name)
        return name

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        name = self.fresh(name)
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def derive(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        suffix: str,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node that reads one tensor, then constants. Its output has that tensor's shape."""
        source = inputs[0]
        name = self.fresh(f"{source.name}/{suffix}")
        shape = None if source.shape is None else source.shape.copy()
        result = ir.val(name, dtype or source.dtype, shape)
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=self.fresh(f"{name}_op"))
        producer = source.producer()
        graph = source.graph if isinstance(source.graph, ir.Graph) else self.graph
        if producer is not None:
            producer.append(node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return result

    def before(self, node: ir.Node) -> Ops:
        """Return a builder for ops that stand ahead of a node, and are named after it."""
        return Ops(self, node, {})

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        return self.derive("Cast", [value], dtype.name.lower(), dtype, to=int(dtype))

    def retype(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Give a node's output another type, and return it cast back to the type it had.

        If it is an output of the graph, the cast takes over its place and its name.
        """
        before, name = value.dtype, name_of(value)
        assert before is not None
        value.type = ir.TensorType(dtype)
        restored = self.cast(value, before)
        if value.is_graph_output():
            outputs = value.graph.outputs if value.graph is not None else []
            for index, output in enumerate(outputs):
                if output is value:
                    outputs[index] = restored
            value.name = self.fresh(f"{name}/{dtype.name.lower()}")
            restored.name = name
        return restored


_INHERITED = ("tf_node", "tf_op", "float32")


class Ops(onnxscript.BuilderBase):
    """Add nodes with their types and shapes, as in `ops.Add(x, 1)`.

    Equal ops give one value, so that all of a model's layers share what is computed from one mask.
    """

    def __init__(self, editor: Editor, anchor: ir.Node, metadata: dict[str, str]) -> None:
        features = onnxscript.BuilderFeature
        super().__init__(features=features.CAST_INPUTS | features.INFER_SHAPES)
        self._editor, self._anchor = editor, anchor
        origin = {k: v for k, v in anchor.metadata_props.items() if k in _INHERITED}
        self._metadata = origin | metadata
        self.version = editor.graph.opset_imports[""]

    def __getattr__(self, op_type: str) -> Any:
        return functools.partial(self.op, op_type)

    def op(self, op_type: str, /, *inputs: Any, **attributes: Any) -> Any:
        plain = (x.tobytes() if isinstance(x, np.ndarray) else x for x in inputs)
        shapes = (np.shape(x) if isinstance(x, np.ndarray) else None for x in inputs)
        key = self._anchor.graph, op_type, *zip(plain, shapes, strict=True), repr(attributes)
        if key not in self._editor.made:
            name = self._editor.fresh(f"{self._anchor.name}/{op_type}")
            self._editor.made[key] = result = ir.Value(name=name)
            self.call_op(op_type, inputs, attributes, "", self.version, [result], name)
        return self._editor.made[key]

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return x if dtype is None or x.dtype == dtype else self.Cast(x, to=int(dtype))

    def like(self, node: ir.Node, x: ir.Value) -> ir.Value:
        """Apply the node's op, on another first input."""
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return self.op(node.op_type, x, *node.inputs[1:], **attributes)

    def before(self, node: ir.Node) -> Ops:
        return Ops(self._editor, node, {})

    def marking(self, key: str, text: str) -> Ops:
        return Ops(self._editor, self._anchor, {key: text})

    def with_rank(self, x: ir.Value, rank: int) -> ir.Value:
        missing = rank - rank_of(x)
        return self.Unsqueeze(x, np.arange(missing)) if missing else x

    def largest(self, x: ir.Value, axis: int | None = None) -> ir.Value:
        """Take the maximum along an axis, by default the last, and keep the axis."""
        axes = [rank_of(x) - 1 if axis is None else axis]
        return (
            self.ReduceMax(x, axes=axes) if self.version < 18 else self.ReduceMax(x, np.array(axes))
        )

    def redefine(self, op_type: str, *inputs: ir.Value) -> None:
        """Make the node itself another op, so that its name and its output's stay."""
        self._anchor.op_type = op_type
        self._anchor.attributes.clear()
        self._anchor.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            self._anchor.replace_input_with(index, value)

    def _add_node(self, node: ir.Node) -> None:
        node.metadata_props.update(self._metadata)
        self._anchor.prepend(node)

    def _promote_constant(self, value: Any, dtype: ir.DataType | None) -> ir.Value:
        array = np.asarray(value, None if dtype is None else dtype.numpy())
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._editor.made:
            self._editor.made[key] = self._editor.constant(f"{self._anchor.name}/constant", array)
        return self._editor.made[key]

    def constant(self, value: Any, dtype: ir.DataType | None) -> ir.Value:
        return self._promote_constant(value, dtype)

    def _add_initializer(self, value: ir.Value) -> None:
        self._editor.graph.register_initializer(value)

    def _record_opset(self, domain: str, version: int | None) -> None:
        """Do nothing, since the graph imports the opset already."""
