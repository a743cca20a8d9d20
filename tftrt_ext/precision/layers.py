"""Find a graph's convolutions and MatMuls, which of them can be quantized, and their cost."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tftrt_ext.core import multiply_adds
from tftrt_ext.precision.editing import (
    FLOAT,
    FLOAT16,
    MATMUL_LIKE,
    REARRANGEMENTS,
    constant,
    made_by,
    name_of,
    operand,
)

_NARROW = 16
_NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class Layer:
    """Describe a convolution or a MatMul of an activation and constant weights."""

    node: ir.Node
    data_index: int
    weights: np.ndarray | None
    """They are None where the graph quantizes them itself."""
    output_axis: int
    """The weights' axis of output channels."""

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def data(self) -> ir.Value:
        return operand(self.node, self.data_index)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def channel_axis(self) -> int | None:
        """Return the activation's axis of input channels, for the layers that have a plain one."""
        if self.weights is None or self.data_index != 0:
            return None
        if self.node.op_type == "Conv":
            return 1
        plain = self.weights.ndim == 2 and not self.node.attributes.get_int("transA", 0)
        return -1 if plain else None


def find_layers(model: ir.Model) -> list[Layer]:
    """Find the layers. A MatMul of two activations is none: Q/DQ would break fused attention.

    Nor is one of two constants, which no request computes.
    """
    found = filter(None, map(as_layer, model.graph))
    return [layer for layer in found if constant(layer.data) is None]


def as_layer(node: ir.Node) -> Layer | None:
    if node.op_type not in MATMUL_LIKE - {"Einsum"} or node.outputs[0].dtype not in (
        FLOAT,
        FLOAT16,
    ):
        return None
    if "keep_float32" in node.metadata_props:  # Such as a Fourier transform.
        return None
    for index in (1,) if node.op_type.startswith("Conv") else (1, 0):
        weights = constant(operand(node, index))
        if weights is None and _is_quantized_constant(operand(node, index)):
            return Layer(node, 1 - index, None, 0)
        if weights is not None and weights.ndim >= 2 and weights.size:
            return Layer(node, 1 - index, weights, _output_axis(node, index, weights.ndim))
    return None


def _output_axis(node: ir.Node, index: int, rank: int) -> int:
    if node.op_type.startswith("Conv"):
        return int(node.op_type == "ConvTranspose")
    transposed = node.attributes.get_int("transB" if index else "transA", 0)
    return rank - 1 if bool(index) != bool(transposed) else rank - 2


def _dequantizer(value: ir.Value) -> ir.Node | None:
    while node := made_by(value, "Cast", *REARRANGEMENTS):
        value = operand(node, 0)
    return made_by(value, "DequantizeLinear")


def _is_quantized_constant(value: ir.Value) -> bool:
    node = _dequantizer(value)
    if node is None:
        return False
    node = made_by(operand(node, 0), "QuantizeLinear") or node
    return constant(operand(node, 0)) is not None


def quantized_matmuls(model: ir.Model) -> list[str]:
    """Return the convolutions and MatMuls that read both operands through Q/DQ."""
    return [
        name_of(node)
        for node in model.graph
        if node.op_type in MATMUL_LIKE
        and len(node.inputs) > 1
        and _dequantizer(operand(node, 0))
        and _dequantizer(operand(node, 1))
    ]


def worthwhile(layers: list[Layer], work: Mapping[str, int]) -> list[Layer]:
    """Return the layers that 8 bits make faster.

    If there is none, speed is not at stake, and all are kept, since 8 bits were asked for.
    """
    total = sum(work.values())
    chosen = [
        layer
        for layer in layers
        if not _is_narrow(layer)
        and not (_is_vector(layer) and work.get(layer.name, total) < _NEGLIGIBLE_SHARE * total)
    ]
    return chosen or layers


def _is_narrow(layer: Layer) -> bool:
    if layer.weights is None:
        return False
    if layer.is_convolution:
        # A three-channel stem and a depthwise convolution count as wide. TensorRT has kernels
        # for both, and in float they would cost a reformat of the network's largest tensors.
        return max(layer.weights.shape[:2]) < _NARROW
    return min(layer.weights.shape[-2:]) < _NARROW


def _is_vector(layer: Layer) -> bool:
    """Say whether a layer reads one row for each example, as a classifier's head does."""
    shape = layer.data.shape
    if shape is None:
        return False
    rows = shape[2:] if layer.is_convolution else shape[1:-1]
    return all(size == 1 for size in rows)


def matching(model: ir.Model, patterns: Iterable[str]) -> set[str]:
    """Return the nodes whose name or op type, in TensorFlow or in ONNX, fits a shell pattern."""
    patterns = tuple(patterns)
    found = set()
    for node in model.graph if patterns else ():
        origin = node.metadata_props
        labels = (name_of(node), node.op_type, origin.get("tf_node", ""), origin.get("tf_op", ""))
        if any(
            label == pattern or fnmatch.fnmatchcase(label, pattern)
            for label in labels
            for pattern in patterns
        ):
            found.add(name_of(node))
    return found


def count_multiply_adds(node: ir.Node, inputs: list[list[int]], output: list[int]) -> int:
    """Count the work of one node, given its operands' and its result's dimensions."""
    text, flag = node.attributes.get_string("equation", ""), node.attributes.get_int("transA")
    return multiply_adds.count(node.op_type, inputs, output, equation=text, transposed=bool(flag))
