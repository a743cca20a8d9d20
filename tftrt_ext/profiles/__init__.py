"""Turn the shapes that an engine node saw into its optimization profiles."""

from __future__ import annotations

from dataclasses import replace

from tftrt_ext.core.options import Options
from tftrt_ext.core.segments import Segment
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.partition.model import PartitionedModel
from tftrt_ext.precision import layers
from tftrt_ext.precision.editing import nodes_of
from tftrt_ext.profiles import data_dependent_profiles, dimension_names, strategies, text_lengths
from tftrt_ext.profiles.dim_origins import bounds


def choose(model: PartitionedModel, recording: Recording, options: Options) -> list[Segment]:
    """Return the model's segments, each with profiles for the shapes that it saw."""
    return [
        _as_before(model, s, s.forerunner, options)
        if s.forerunner and s.forerunner.profiles
        else _from_data(model, s, recording, options)
        for s in model.segments
    ]


def _from_data(
    model: PartitionedModel, segment: Segment, recording: Recording, options: Options
) -> Segment:
    seen: strategies.Seen = recording.node_shapes(segment.name)
    segment = dimension_names.with_equal_sizes(model, segment, seen, options)
    if options.dynamic_shape_profile_strategy == "Auto" and options.headroom:
        seen = text_lengths.with_resized(segment, recording)
    if recording.data and recording.data.is_cut:  # The size of its batches is ours, not a client's.
        seen = strategies.with_single_rows(segment, seen, options)
    segment = strategies.with_profiles(
        segment, seen, options, headroom=options.headroom, exact=_gains_from_exact(segment)
    )
    if not options.headroom:
        return segment
    origins = bounds(model, segment, recording)
    return data_dependent_profiles.with_headroom(segment, origins, options.max_profiles)


def _as_before(
    model: PartitionedModel, segment: Segment, old: Segment, options: Options
) -> Segment:
    corners = [shapes for p in old.profiles for shapes in (p.min, p.opt, p.max)]
    segment = dimension_names.with_equal_sizes(model, segment, corners, options)
    engine = replace(
        segment.options,
        pads_batch=old.options.pads_batch and segment.records.has_independent_rows,
        padding_percent=old.options.padding_percent,
        shares_weights=old.options.shares_weights,
    )
    return replace(segment, profiles=old.profiles, options=engine)


def without_headroom(segment: Segment, recording: Recording, options: Options) -> Segment:
    if segment.forerunner:
        return segment
    seen = recording.node_shapes(segment.name)
    return strategies.with_profiles(
        segment, seen, options, headroom=False, exact=_gains_from_exact(segment)
    )


def warn_of_contents(model: PartitionedModel, recording: Recording) -> None:
    for segment in model.segments:
        data_dependent_profiles.warn_of_contents(segment, bounds(model, segment, recording))


def _gains_from_exact(segment: Segment) -> bool:
    """Say whether an engine for one shape beats a range that is tuned for it.

    TensorRT 8.6 fuses masked attention only there, and any model may be rebuilt for 8.6.
    """
    model = segment.variants["float"].model
    matmuls = (node for node in nodes_of(model, "MatMul", "Einsum") if not layers.as_layer(node))
    return any(matmuls) and bool(nodes_of(model, "Softmax"))
