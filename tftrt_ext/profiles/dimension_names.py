"""Give one name to the dimensions that meet in a segment's graph and are equal in the data.

A graph cannot know that a mask is as long as its text. Without knowing, every later size is a
formula that TensorRT cannot see through, which costs it its fusions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from tftrt_ext import lowering
from tftrt_ext.core.options import Options
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import GraphVariant, Segment
from tftrt_ext.lowering.walk import Axis
from tftrt_ext.partition.model import PartitionedModel


def with_equal_sizes(
    partitioned: PartitionedModel, segment: Segment, seen: Collection[Shapes], options: Options
) -> Segment:
    """Lower the segment again with those dimensions equal. If they differ, a request falls back."""
    shapes = [entry for entry in seen if segment.conditions.hold(entry)]
    function, at = partitioned.place_of(segment.name)
    graph, eight_bits = function.analysis.graph, options.precision_mode in ("INT8", "FP8")
    label: dict[Axis, Axis] = {}
    for (a, first), (b, second) in segment.records.meeting_axes:
        ours = [entry[a][first] for entry in shapes if len(entry[a]) > first]
        # Ones may be there to be broadcast.
        if (
            ours == [entry[b][second] for entry in shapes if len(entry[b]) > second]
            and max(ours, default=1) > 1
        ):
            pair = (at.tensors[a], first), (at.tensors[b], second)
            kept, merged = (label.setdefault(axis, axis) for axis in pair)
            label = {axis: kept if old == merged else old for axis, old in label.items()}
    if not label:
        return segment
    try:
        lowered = lowering.lower(graph, at.region, eight_bits=eight_bits, equal=label)
    except lowering.Refused:
        return segment
    if tuple(binding for _, binding in lowered.inputs) != segment.inputs:
        return segment
    return dataclasses.replace(
        segment,
        variants={"float": GraphVariant(lowered.model)},
        conditions=lowered.conditions,
        text_inputs=lowered.text_inputs,
        text_outputs=lowered.text_outputs,
    ).with_records(has_independent_rows=lowered.has_independent_rows)
