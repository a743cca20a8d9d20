"""Write Q/DQ pairs into a graph: symmetric, one scale for an activation, one a channel for weights.

The weights stay the float graph's own arrays. TensorRT and ONNX Runtime fold the pair on them.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision import passes
from tftrt_ext.precision.editing import (
    FLOAT,
    Editor,
    constant,
    made_by,
    magnitude,
    name_of,
    operand,
    operands,
)
from tftrt_ext.precision.job import Choice, Job, Smoothing
from tftrt_ext.precision.layers import Layer, as_layer
from tftrt_ext.precision.placement import place

_FORMATS = {"INT8": (ir.DataType.INT8, 127.0), "FP8": (ir.DataType.FLOAT8E4M3FN, 448.0)}
_SMALLEST_SCALE = 1e-30


def quantize(model: ir.Model, choice: Choice, precision: str) -> ir.Model:
    return passes.run([add_pairs], model, Job(precision, choice=choice))


def add_pairs(model: ir.Model, job: Job) -> bool:
    if (choice := job.choice) is None:
        return False
    if job.precision == "FP8":
        passes.upgrade(model, 19)
    editor = Editor(model, in_place=True)
    pairs = Pairs(editor, job.precision, choice)
    layers = [layer for name in choice.layers if (layer := as_layer(editor.nodes[name]))]
    placement = place(editor.model, layers, choice.ranges, choice.excluded)
    by_name = {layer.name: layer for layer in layers}

    for (name, index), tensor in placement.uses.items():
        node = editor.nodes[name]
        if name in by_name:
            pairs.rewire(by_name[name], placement.ranges[tensor])
        elif operand(node, index).dtype == FLOAT:
            node.replace_input_with(
                index, pairs.activation(operand(node, index), placement.ranges[tensor])
            )
    for layer in layers:
        _compute_in_float(editor, layer.node)
    return True


def weight_scales(weights: np.ndarray, axis: int, largest: float = 127.0) -> np.ndarray:
    others = tuple(index for index in range(weights.ndim) if index != axis)
    peaks = magnitude(weights, others).astype(np.float32)
    whole = np.float32(peaks.max() / largest)
    # Weights trained on one grid for the whole tensor keep it, and so lose nothing.
    if whole > 0 and all(_on_grid(part, whole) for part in (peaks, weights)):
        return np.full_like(peaks, whole)
    # An all-zero channel takes any scale. An ordinary one keeps its bias within 32 bits.
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
    return np.maximum(peaks / largest, _SMALLEST_SCALE).astype(np.float32)


def _on_grid(array: np.ndarray, step: np.floating) -> bool:
    steps = array / step
    return bool(magnitude(steps - np.rint(steps)) < 1e-3)


class Pairs:
    """Makes each pair once, however many nodes read it."""

    def __init__(self, editor: Editor, precision: str, choice: Choice) -> None:
        self._editor = editor
        self._choice = choice
        self._dtype, self._largest = _FORMATS[precision]
        self._activations: dict[tuple[ir.Value, bool], ir.Value] = {}

    def activation(
        self, value: ir.Value, limit: float, smoothing: Smoothing | None = None
    ) -> ir.Value:
        if made_by(value, "DequantizeLinear"):
            return value
        key = (value, smoothing is not None)
        if key not in self._activations:
            value = self._editor.cast(value, FLOAT)
            if smoothing is not None:
                value, limit = self._times(value, 1 / smoothing.factors), smoothing.limit
            scale = max((limit or 1.0) / self._largest, _SMALLEST_SCALE)
            self._activations[key] = self._pair(value, np.array(scale, np.float32))
        return self._activations[key]

    def rewire(self, layer: Layer, limit: float) -> None:
        """Make a layer read both of its operands through pairs."""
        node, data, weights = layer.node, layer.data, layer.weights
        smoothing = self._choice.smoothing.get(name_of(data)) if layer.channel_axis == -1 else None
        mean = self._choice.means.get(name_of(data))
        node.replace_input_with(layer.data_index, self.activation(data, limit, smoothing))
        if weights is None:
            return
        value = self._editor.cast(operand(node, 1 - layer.data_index), FLOAT)
        if smoothing is not None:
            factors = np.expand_dims(smoothing.factors, layer.output_axis)
            value, weights = self._times(value, factors), weights * factors
        scales = weight_scales(weights, layer.output_axis, self._largest)
        node.replace_input_with(1 - layer.data_index, self._pair(value, scales, layer.output_axis))
        if mean is not None and node.op_type == "Conv" and self._dtype == ir.DataType.INT8:
            self._correct_bias(node, weights, scales, mean)

    def _correct_bias(
        self, node: ir.Node, weights: np.ndarray, scales: np.ndarray, mean: np.ndarray
    ) -> None:
        """E[(W' - W) x] = (W' - W) E[x] is a constant for each channel, so the bias can undo it."""
        has_bias = len(operands(node)) > 2
        bias = constant(node.inputs[2]) if has_bias else np.zeros(len(weights), np.float32)
        groups = node.attributes.get_int("group", 1)
        if bias is None or mean.size != groups * weights.shape[1]:
            return
        kernels = weights.reshape(*weights.shape[:2], -1)
        steps = scales[:, None, None]
        error = (np.rint(kernels / steps) * steps - kernels).sum(axis=2)
        shift = error.reshape(groups, -1, error.shape[1]) @ mean.reshape(groups, -1, 1)
        corrected = (bias - shift.ravel()).astype(np.float32)
        node.resize_inputs(3)
        node.replace_input_with(2, self._editor.constant(f"{node.name}/corrected_bias", corrected))

    def _times(self, value: ir.Value, factors: np.ndarray) -> ir.Value:
        stored = self._editor.constant(f"{value.name}/factors", factors.astype(np.float32))
        return self._editor.derive("Mul", [value, stored], "smoothed")

    def _pair(self, value: ir.Value, scales: np.ndarray, axis: int | None = None) -> ir.Value:
        editor = self._editor
        if scales.size == 1:
            scales, axis = scales.reshape(()), None
        scale = editor.constant(f"{value.name}/scale", scales)
        zero = editor.constant(f"{value.name}/zero", np.zeros(scales.shape, self._dtype.numpy()))
        attributes = {} if axis is None else {"axis": axis}
        small = editor.derive(
            "QuantizeLinear", [value, scale, zero], "q", self._dtype, **attributes
        )
        return editor.derive("DequantizeLinear", [small, scale, zero], "dq", FLOAT, **attributes)


def _compute_in_float(editor: Editor, node: ir.Node) -> None:
    """Opset 17 dequantizes to FP32 only, so a layer that was in half precision is widened."""
    result = node.outputs[0]
    if result.dtype == FLOAT:
        return
    for index, value in enumerate(operands(node)):
        node.replace_input_with(index, editor.cast(value, FLOAT))
    uses = tuple(result.uses())
    restored = editor.retype(result, FLOAT)
    for reader, index in uses:
        reader.replace_input_with(index, restored)
