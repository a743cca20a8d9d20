"""Turn a segment's float graph into a graph variant for each target, by passes over ONNX."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from tftrt_ext.core.segments import GraphVariant
from tftrt_ext.precision import passes, targets
from tftrt_ext.precision.guards import assumptions, guarded, without_assumptions
from tftrt_ext.precision.pass_options import PassOptions, QuantizationConfig

__all__ = ["QuantizationConfig", "guarded", "variants", "without_assumptions"]


def variants(
    model: ir.Model,
    precision: str = "FP32",
    *,
    peaks: Mapping[str, float] | None = None,
    config: QuantizationConfig | None = None,
    keep_float32: Collection[str] = (),
    approximates: bool = False,
    imprecise: Collection[str] = (),
) -> dict[str, GraphVariant]:
    """Return the graph as "float", and each target's variant if it differs. They share weights."""
    options = PassOptions(precision, peaks or {}, config, keep_float32, approximates, imprecise)
    found, assumed = _for_targets(model, options, targets.TARGETS)
    if assumed:
        plain = [target for target in targets.TARGETS if target.variant != "attention"]
        general, _ = _for_targets(model, replace(options, assumes=False), plain)
        found |= {name + assumptions.GENERAL: variant for name, variant in general.items()}
    return {"float": GraphVariant(model), **found}


def _for_targets(
    model: ir.Model, options: PassOptions, chosen: Sequence[targets.Target]
) -> tuple[dict[str, GraphVariant], assumptions.Assumptions]:
    shared = passes.run(targets.CANONICAL, model, options)
    found: dict[str, GraphVariant] = {}
    assumed = assumptions.of(shared)
    for target in chosen:
        start = found[target.follows].model if target.follows in found else shared
        if target.suits(start, options):
            result = passes.run(target.passes, start, options)
            if result is not model:
                assumptions.record(result, assumed)  # An upgrade of the opset drops them.
                found[target.variant] = target.finish(result)
    return found, assumed
