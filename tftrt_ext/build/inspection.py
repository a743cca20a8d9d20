"""Inspect what a plan holds, since a builder that is asked for FP16 may silently give FP32."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tftrt_ext.core.records import PlanContents
from tftrt_ext.core.segments import Plan, Segment
from tftrt_ext.precision import layers
from tftrt_ext.precision.attention import canonicalize
from tftrt_ext.precision.editing import FLOAT, name_of, nodes_of
from tftrt_ext.precision.fp16 import fp32_rules

_FUSED_KERNEL = re.compile(rb"mha0|_mha_v\d")
"""How TensorRT 8.6, and later versions, name a kernel of fused attention."""
_NUMBER = re.compile(r"\b(\d[\d.]*(e[+-]\d+)?|inf)\b")
_MOST_CODE = 4_000_000
"""The bytes that a plan is taken to hold besides its weights."""


def variant_of(segment: Segment, target: str = "") -> ir.Model:
    """Return the graph variant that this builder, or else a recent one, is given."""
    name = "weak" if target.startswith("tensorrt 8.") else "strong"
    return segment.variants.get(name, segment.variants["float"]).model


def contents(segment: Segment, plan: Plan, inspected: Sequence[Mapping[str, Any]]) -> PlanContents:
    """Describe a plan. `inspected` are the engine inspector's layers, if the plan loads."""
    found = layers.find_layers(segment.variants["float"].model)
    weights = {layer.name: layer.weights.size for layer in found if layer.weights is not None}
    readings = {
        "the engine inspector": _by_inspector(inspected, sum(weights.values())),
        "its size": _by_size(segment, len(plan.data), sum(weights.values())),
        "its graph's types": _by_types(segment, plan.target, weights),
    }
    source = next((name for name, share in readings.items() if share is not None), None)
    fuses = None
    if attentions(segment):
        fuses = _FUSED_KERNEL.search(plan.data) is not None
    return PlanContents(plan.profile, readings.get(source or ""), source, fuses)


def _by_inspector(inspected: Sequence[Mapping[str, Any]], total: int) -> float | None:
    """Read the FP32 share from the inspector, which cannot see into compiled regions."""
    counts: Counter[str] = Counter()
    for layer in inspected:
        if isinstance(weights := layer.get("Weights"), Mapping):
            counts[weights.get("Type", "")] += weights.get("Count", 0)
    return counts["Float"] / counts.total() if counts.total() > 0.9 * total else None


def _by_size(segment: Segment, size: int, total: int) -> float | None:
    """Estimate the FP32 share from the plan's size, where that leaves no doubt of the verdict."""
    arrays = segment.variants["float"].model.graph.initializers.values()
    others = sum(v.const_value.size for v in arrays if v.const_value is not None) - total
    width = 1 if segment.precision in ("INT8", "FP8") else 2
    is_joint = any(plan.index for plan in segment.plans)  # It may hold a weight in two layouts.
    if is_joint or (4 - width) * total < 3 * _MOST_CODE:
        return None
    most, least = (
        min(max((size - rest - width * total) / ((4 - width) * total), 0), 1)
        for rest in (width * others, 4 * others + _MOST_CODE)
    )
    if least <= 0.5 < most:
        return None
    return round(most if most > 0.5 else least, 2)


def _by_types(segment: Segment, target: str, weights: Mapping[str, int]) -> float | None:
    """Read the FP32 share from the graph's types, which a strongly typed builder must obey."""
    if target.startswith("tensorrt 8.") or not weights:
        return None
    wide = {
        name_of(n) for n in nodes_of(variant_of(segment, target)) if n.outputs[0].dtype == FLOAT
    }
    wide -= set(layers.quantized_matmuls(variant_of(segment, target)))
    return sum(size for name, size in weights.items() if name in wide) / sum(weights.values())


def pins(segment: Segment, target: str = "") -> dict[str, list[str]]:
    """Return the TensorFlow nodes that stay in FP32, by reason."""
    pinned = fp32_rules.pins(variant_of(segment, target)).items()
    return by_reason((x.metadata_props.get("tf_node", name_of(x)), why) for x, why in pinned)


def by_reason(reasons: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group nodes by reason. Reasons that differ only in their numbers go by the first."""
    first: dict[str, str] = {}
    found: dict[str, dict[str, None]] = {}
    for node, reason in reasons:
        found.setdefault(first.setdefault(_NUMBER.sub("", reason), reason), {})[node] = None
    return {reason: list(nodes) for reason, nodes in found.items()}


def attentions(segment: Segment) -> list[dict[str, str | None]]:
    """List each softmax that follows a MatMul, with the reason if it was not rewritten."""
    marks = (node.metadata_props for node in nodes_of(variant_of(segment), "Softmax"))
    return [
        {
            "node": mark.get("tf_node"),
            "left_because": None if why == canonicalize.RECOGNISED else why,
        }
        for mark in marks
        if (why := mark.get(canonicalize.VERDICT))
    ]


def why_mostly_float32(segment: Segment, target: str) -> str:
    causes = [f"{nodes[0]} stays in FP32: {why}" for why, nodes in pins(segment, target).items()]
    if not causes:
        return "The builder found FP32 kernels faster, or had no others at this optimization level."
    is_left_to_8_6 = target.startswith("tensorrt 8.") and "typed" not in segment.variants
    spreads = " TensorRT 8.6 then computes the whole region around it so." * is_left_to_8_6
    return f"{'; '.join(causes[:3])}.{spreads}"
