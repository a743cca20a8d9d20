"""Give a segment's graphs one more output, which says whether the others may be trusted.

The runtime reads it after each request, and has the original ops run if it is not in order.
"""

from __future__ import annotations

from dataclasses import replace

from tftrt_ext.core.segments import GraphVariant, Segment
from tftrt_ext.precision.attention import dead_rows
from tftrt_ext.precision.editing import copy_of
from tftrt_ext.precision.guards import assumptions, output, placement, underflow
from tftrt_ext.precision.tensorrt_8 import explicit_types

__all__ = ["guarded", "without_assumptions"]


def guarded(segment: Segment) -> Segment:
    """Return the segment with its guard, or as it is if it has one or needs none."""
    if segment.has_guard:
        return segment
    if not segment.options.overflow_guard:
        return without_assumptions(segment)
    plain = segment.variants["float"]
    variants = {"strong": plain, "weak": plain} | dict(segment.variants)
    del variants["float"]
    shape_inputs = {binding.name for binding in segment.inputs if binding.is_shape}
    models = {name: copy_of(variant.model) for name, variant in variants.items()}
    watches = {
        name: placement.watches(
            model, segment.precision, shape_inputs, is_typed=not name.startswith("weak")
        )
        for name, model in models.items()
    }
    magnified = {
        name: underflow.magnified_inputs(
            model, segment.precision, is_typed=not name.startswith("weak")
        )
        for name, model in models.items()
    }
    assumed = [assumptions.of(model) or dead_rows.zeroings(model) for model in models.values()]
    if not any([*watches.values(), *magnified.values(), *assumed]):
        return segment
    for name, model in models.items():
        pinned = output.add(model, watches[name], magnified[name], shape_inputs)
        if name.startswith("typed"):
            # 8.6 finds no kernel for a guard whose types are demanded.
            own = [node for node in model.graph if output.MARK in node.metadata_props]
            variants[name] = explicit_types.variant(model, own)
        elif name.startswith("weak") and segment.precision != "FP32":
            variants[name] = GraphVariant(model, (*variants[name].float32_nodes, *pinned))
        else:
            variants[name] = GraphVariant(model, variants[name].float32_nodes)
    return replace(segment, variants={"float": plain, **variants}, has_guard=True)


def without_assumptions(segment: Segment) -> Segment:
    """Return the segment with the graphs that take any mask, for use with no fallback."""
    general = {
        name.removesuffix(assumptions.GENERAL): variant
        for name, variant in segment.variants.items()
        if name.endswith(assumptions.GENERAL)
    }
    if not general:
        return segment
    return replace(segment, variants={"float": segment.variants["float"], **general})
