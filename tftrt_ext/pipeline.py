"""Run the stages of `build()`, in their order. Each takes values and returns new ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tftrt_ext import calibration, profiles
from tftrt_ext.autotune import compiled_source, race
from tftrt_ext.build import plan_building
from tftrt_ext.core.options import Options
from tftrt_ext.core.segments import Segment
from tftrt_ext.data.sources import Data
from tftrt_ext.evaluation import plan_check, samples
from tftrt_ext.evaluation.recording import Recording, record
from tftrt_ext.evaluation.staged import Staged
from tftrt_ext.partition import exclusions, size_limits
from tftrt_ext.partition.model import PartitionedModel
from tftrt_ext.precision import guarded
from tftrt_ext.profiles import padding


class LeaveOut(Exception):
    """The model must be cut again around these nodes, which the argument maps to their reasons."""


def run(
    model: PartitionedModel,
    options: Options,
    for_shapes: Data | None,
    for_ranges: Data | None,
    *,
    with_plans: bool,
) -> tuple[PartitionedModel, Recording, Recording]:
    """Take a model's float segments to their profiles, precision and plans.

    The recordings of the data for shapes and of the data for ranges come with the result.
    """
    with Staged(
        model if options.require_full_conversion else size_limits.lifted(model)
    ) as original:
        ranges = record(original, for_ranges, options)
        shapes = ranges if for_shapes is for_ranges else record(original, for_shapes, options)
        seen = {
            name: [*shapes.node_shapes(name), *ranges.node_shapes(name)] for name in shapes.shapes
        }
        if too_large := size_limits.broken(model, seen) - set(options.left_out):
            raise LeaveOut(dict.fromkeys(too_large, exclusions.OVERSIZED))
        shapes = shapes or Recording(shapes=calibration.cached_shapes(model.segments, options))
        segments = profiles.choose(model, shapes, options)
        runs_engines = with_plans and plan_check.is_possible(options.backend)
        races = with_plans and (options.is_auto or options.never_slower)
        candidates = {
            each.precision_mode: calibration.apply(original, segments, shapes, ranges, each)
            for each in options.candidates
        }
        if races and (rivalled := race.rivalled_by_fp16(candidates, options)):
            narrowed = calibration.apply(original, segments, shapes, ranges, options.as_fp16())
            candidates["FP16"] = [segment for segment in narrowed if segment.name in rivalled]
        # The calibration data comes first, since TF-TRT's scripts give zeros for the shapes.
        inputs = samples.collect(original, segments, [ranges, shapes] * (runs_engines or races))
    candidates = {name: list(map(guarded, segments)) for name, segments in candidates.items()}
    if options.is_auto:
        candidates["INT8"] = [s for s in candidates["INT8"] if s.precision == "INT8"]
    if with_plans:
        real = {} if (ranges or shapes).is_made_up else inputs
        for precision, segments in candidates.items():
            candidates[precision] = _with_plans(model, segments, shapes, real, options)
    model = replace(model, segments=tuple(next(iter(candidates.values()))))
    if with_plans:
        plan_building.warn_of_unreached(model, shapes.typical_shapes(), options)
    if races:
        model = race.keep_winners(model, candidates, inputs, ranges or shapes, options)
        model = compiled_source.keep_winners(model, [ranges, shapes])
    profiles.warn_of_contents(model, shapes)
    return model, shapes, ranges


def _with_plans(
    model: PartitionedModel,
    segments: Sequence[Segment],
    shapes: Recording,
    real: Mapping[str, Sequence[samples.Sample]],
    options: Options,
) -> list[Segment]:
    """Build a plan for each profile, check it, and time how far its batches may be padded."""
    built = plan_building.with_plans(segments, options)
    # Only the builder knows for certain which unseen shapes a graph accepts.
    refused = [s for s in built if s.records.build_errors]
    narrower = [profiles.without_headroom(s, shapes, options) for s in refused]
    retried = [
        new for new, old in zip(narrower, refused, strict=True) if new.profiles != old.profiles
    ]
    second = {s.name: s for s in plan_building.with_plans(retried, options)}
    built = plan_check.with_checked_plans([second.get(s.name, s) for s in built], options, real)
    # A builder that refuses the NMS layer must not cost the network its engine.
    doubtful = [s.name for s in built if s.waits_for_host and s.records.build_errors]
    if doubtful and not options.require_full_conversion:
        names = model.nodes_in(doubtful, "CombinedNonMaxSuppression") - set(options.left_out)
        if names:
            raise LeaveOut(dict.fromkeys(names, exclusions.REFUSED))
    for segment in built:
        plan_building.report_problems(segment, options.require_full_conversion)
    if race.obstacle(options.backend):
        return built
    return [padding.with_padding(segment, real.get(segment.name, ())) for segment in built]
