"""Rank layers in one pass, by the error that quantizing each alone makes in its own output."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.backends import onnx_runtime
from tftrt_ext.calibration.batches import Batch
from tftrt_ext.calibration.observer import feed
from tftrt_ext.calibration.passes import Staged
from tftrt_ext.calibration.plan import Plan
from tftrt_ext.precision.editing import FLOAT, Editor, name_of
from tftrt_ext.precision.quantize import quantize


def measure(
    staged: Staged, plans: Mapping[str, Plan], batches: Sequence[tuple[str, Batch]]
) -> dict[tuple[str, str], float]:
    """(segment, layer) -> the power of its error, relative to that of its output."""
    totals = {name: np.zeros(2 * len(plan.layers)) for name, plan in plans.items()}
    sessions = {
        name: onnx_runtime.session(_with_twins(plan)) for name, plan in plans.items() if plan.layers
    }
    lock = threading.Lock()

    def record(name: str, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        if name not in sessions or not all(np.size(array) for array in inputs):
            return None
        segment = plans[name].segment
        outputs = sessions[name].run(None, feed(segment, inputs))
        with lock:
            totals[name] += np.array(outputs[len(segment.outputs) :])
        return outputs[: len(segment.outputs)]

    for key, batch in batches:
        staged.call(key, batch, {name: functools.partial(record, name) for name in plans})
    return {
        (name, layer.name): float(np.nan_to_num(noise / signal)) if signal else 0.0
        for name, plan in plans.items()
        for layer, (noise, signal) in zip(plan.layers, totals[name].reshape(-1, 2), strict=True)
    }


def _with_twins(plan: Plan) -> ir.Model:
    """The float graph, with a quantized twin and two sums of squares beside each layer."""
    editor = Editor(plan.model)
    twins = []
    for layer in plan.layers:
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
    recipe = dataclasses.replace(plan.recipe(), layers=tuple(twins))
    return quantize(editor.model, recipe, plan.settings.precision)
