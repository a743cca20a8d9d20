"""Rank layers in one pass, by the error that quantizing each alone makes in its own output."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.calibration.quantization import Quantization
from tftrt_ext.calibration.state import Calibration
from tftrt_ext.data.batches import Batch
from tftrt_ext.measure import runs
from tftrt_ext.measure.staged import Hook
from tftrt_ext.precision.editing import FLOAT, Editor, name_of
from tftrt_ext.precision.quantize import quantize


def measure(
    calibration: Calibration, batches: Sequence[tuple[str, Batch]]
) -> dict[tuple[str, str], float]:
    """(segment, layer) -> the power of its error, relative to that of its output."""
    totals = {
        (q.name, at.name): np.zeros(2) for q in calibration.quantizations for at in q.chosen()
    }

    def recording(q: Quantization) -> Hook:
        answer, count = runs.simulated(q.segment, _with_twins(q)), len(q.segment.outputs)
        own = [total for (name, _), total in totals.items() if name == q.name]

        def record(inputs: list[np.ndarray]) -> list[np.ndarray] | None:
            outputs = answer(inputs) or []
            for total, powers in zip(own, np.reshape(outputs[count:], (-1, 2)), strict=False):
                total += powers
            return outputs[:count] or None

        return record

    hooks = {
        q.name: recording(q) if q.chosen() else runs.original_ops for q in calibration.quantizations
    }
    runs.run(calibration.staged, batches, hooks, "Ranking layers")
    return {
        at: float(np.nan_to_num(noise / signal)) if signal else 0.0
        for at, (noise, signal) in totals.items()
    }


def _with_twins(quantization: Quantization) -> ir.Model:
    """The float graph, with a quantized twin and two sums of squares beside each layer."""
    editor = Editor(quantization.model)
    twins = []
    for layer in quantization.chosen():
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
