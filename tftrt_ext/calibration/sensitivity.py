"""Rank layers in one pass, by the error that quantizing each alone makes in its own output."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.calibration.quantization import Quantization
from tftrt_ext.core.segments import feed
from tftrt_ext.data.batches import Batch
from tftrt_ext.measure.runs import Runnable
from tftrt_ext.precision.editing import FLOAT, Editor, name_of
from tftrt_ext.precision.quantize import quantize
from tftrt_ext.runtime.backends import onnx_runtime


def measure(
    staged: Runnable,
    quantizations: Mapping[str, Quantization],
    batches: Sequence[tuple[str, Batch]],
) -> dict[tuple[str, str], float]:
    """(segment, layer) -> the power of its error, relative to that of its output."""
    totals = {
        name: np.zeros(2 * len(quantization.layers)) for name, quantization in quantizations.items()
    }
    sessions = {
        name: onnx_runtime.session(_with_twins(quantization))
        for name, quantization in quantizations.items()
        if quantization.layers
    }
    lock = threading.Lock()

    def record(name: str, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        if name not in sessions or not all(np.size(array) for array in inputs):
            return None
        segment = quantizations[name].segment
        outputs = sessions[name].run(None, feed(segment, inputs))
        with lock:
            totals[name] += np.array(outputs[len(segment.outputs) :])
        return outputs[: len(segment.outputs)]

    for key, batch in batches:
        staged.call(key, batch, {name: functools.partial(record, name) for name in quantizations})
    return {
        (name, layer.name): float(np.nan_to_num(noise / signal)) if signal else 0.0
        for name, quantization in quantizations.items()
        for layer, (noise, signal) in zip(
            quantization.layers, totals[name].reshape(-1, 2), strict=True
        )
    }


def _with_twins(quantization: Quantization) -> ir.Model:
    """The float graph, with a quantized twin and two sums of squares beside each layer."""
    editor = Editor(quantization.model)
    twins = []
    for layer in quantization.layers:
        node = editor.nodes[layer.name]
        exact = node.outputs[0]
        result = ir.val(editor.fresh(f"{exact.name}/twin"), exact.dtype, exact.shape)
        twin = ir.node(
            node.op_type,
            node.inputs,
            dict(node.attributes),
            outputs=[result],
            name=editor.fresh(f"{node.name}/twin"),
        )
        editor.graph.insert_before(node, twin)
        twins.append(name_of(twin))
        error = editor.derive("Sub", [exact, result], "error")
        for value in (error, exact):
            power = editor.derive(
                "ReduceSumSquare", [editor.cast(value, FLOAT)], "power", keepdims=0
            )
            power.shape = ir.Shape(())
            editor.graph.outputs.append(power)
    choice = dataclasses.replace(quantization.choice(), layers=tuple(twins))
    return quantize(editor.model, choice, quantization.settings.precision)
