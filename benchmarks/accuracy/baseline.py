"""ONNX Runtime's own static quantizer, on the same ONNX graph and the same data."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime import quantization

from benchmarks.accuracy.samples import Batches
from tftrt_ext.core.segments import Segment


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Batches) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def answers(
    segment: Segment,
    calibration: Batches,
    test: Batches,
    scratch: Path,
    *,
    per_channel: bool,
    float_head: bool,
) -> np.ndarray:
    """For a model that is one segment with one input. Other options are at their defaults."""
    (binding,) = segment.inputs

    def feeds(batches: Batches) -> Batches:
        return [{binding.name: array} for batch in batches for array in batch.values()]

    original, quantized = scratch / "float.onnx", scratch / "static.onnx"
    ir.save(segment.forms["float"].model, original)
    nodes = list(segment.forms["float"].model.graph)
    last = max(index for index, node in enumerate(nodes) if node.op_type in ("Gemm", "MatMul"))
    head = [node.name for node in nodes[last:]] if float_head else None
    logging.disable(logging.WARNING)  # It advises a preprocessing step that lowering has done.
    try:
        reader = _Reader(feeds(calibration))
        quantization.quantize_static(
            original, quantized, reader, per_channel=per_channel, nodes_to_exclude=head
        )
    finally:
        logging.disable(logging.NOTSET)
    session = onnxruntime.InferenceSession(quantized, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, feed)[0] for feed in feeds(test)])
