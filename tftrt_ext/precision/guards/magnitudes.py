"""Extend the bounds through layers with weights, norms and Q/DQ pairs, to rule out overflow."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.bounds import Bounds, Interval
from tftrt_ext.precision.editing import (
    ATTENTIONS,
    NORMS,
    made_by,
    op_types,
    operand,
    operands,
    weights_of,
)
from tftrt_ext.precision.fused_ops import rms_norms

_AVERAGES = op_types("AveragePool GlobalAveragePool GlobalMaxPool ReduceMean Resize Trilu")
_ROWS_AT_A_TIME = 4096


class Magnitudes(Bounds):
    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        found = (norm for norm in rms_norms.find(model) if norm.epsilon > 0)
        self.rms_norms = {norm.last.outputs[0]: norm.gain for norm in found}
        """The result of each such norm that is written out, with its gain."""

    def _compute(self, value: ir.Value) -> Interval:
        node = value.producer()
        op = node.op_type if node else ""
        if node is None or op == "Constant":
            return super()._compute(value)
        if op == "Mul" and len(set(node.inputs)) == 1:
            peak = self[operand(node, 0)].peak
            return Interval(0, peak * peak)
        if op in _AVERAGES or (op == "Pad" and len(operands(node)) < 3):
            low, high = self[operand(node, 0)]
            return Interval(min(low, 0), max(high, 0))
        if op == "ReduceSum" and self[operand(node, 0)].low >= 0:
            return Interval(0, math.inf)
        if op == "Sqrt":
            return Interval(*(math.sqrt(max(end, 0)) for end in self[operand(node, 0)]))
        if op == "Reciprocal" and (x := self[operand(node, 0)]).low > 0:
            return Interval(1 / x.high, 1 / x.low)
        most = self._peak(node, value)
        return super()._compute(value) if most is None else Interval(-most, most)

    def _peak(self, node: ir.Node, value: ir.Value) -> float | None:
        peaks = [self[x].peak for x in operands(node)]
        if (gain := self.rms_norms.get(value)) is not None:
            return math.sqrt(gain.size) * float(np.nan_to_num(np.abs(gain).max(), nan=math.inf))
        if node.op_type in NORMS:
            shape = list(value.shape or [None])[node.attributes.get_int("axis", -1) :]
            sizes = [size if isinstance(size, int) else math.inf for size in shape]
            return _times(math.sqrt(math.prod(sizes)), peaks[1]) + sum(peaks[2:])
        if node.op_type in ("Ceil", "Floor", "Round"):
            return peaks[0] + 1
        if node.op_type == "DequantizeLinear":
            return peaks[1] * (256 if operand(node, 0).dtype == ir.DataType.INT8 else 448)
        if node.op_type in ATTENTIONS:
            return peaks[2]
        if node.op_type == "RotaryEmbedding":
            return _times(peaks[0], peaks[1] + peaks[2])
        if node.op_type == "LSTM" and value is not node.outputs[-1]:
            return 1.0
        if node.op_type == "MatMul" and made_by(_uncast(operand(node, 0)), "Softmax"):
            return peaks[1]
        if node.op_type in ("Conv", "MatMul") and peaks[0] < math.inf:
            return _times(peaks[0], _gain(node)) + sum(peaks[2:])
        return None


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0.0


def _uncast(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Cast"):
        value = operand(node, 0)
    return value


def _gain(node: ir.Node) -> float:
    """Return the largest sum of one output's absolute weights, with room for their rounding."""
    weights = weights_of(node)
    if weights is None or weights.ndim < 2 or not weights.size:
        return math.inf
    if node.op_type == "Conv":
        columns = weights.reshape(len(weights), -1).T
    else:
        columns = weights.reshape(-1, weights.shape[-1])
    parts = range(0, len(columns), _ROWS_AT_A_TIME)
    sums = sum(np.abs(columns[i : i + _ROWS_AT_A_TIME]).sum(0, np.float32) for i in parts)
    gain = 2 * float(np.max(sums))
    return math.inf if math.isnan(gain) else gain
