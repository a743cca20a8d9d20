"""Build a plan for each profile of each segment."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from tftrt_ext import progress, runtime
from tftrt_ext.build import inspection, refitting, writing
from tftrt_ext.core.options import Options
from tftrt_ext.core.segments import Plan, Segment
from tftrt_ext.errors import InputError, StateError, warn
from tftrt_ext.partition.model import PartitionedModel


def check_backend(name: str | None) -> str | None:
    if name is not None and name not in runtime.BACKENDS:
        raise InputError(f"backend {name!r} is unknown. Use one of {', '.join(runtime.BACKENDS)}.")
    return name


def warn_of_unreached(
    partitioned: PartitionedModel, fed: Collection[str], options: Options
) -> None:
    """Warn of each node that got no profile. `fed` are the signatures that had data."""
    segments, quantized = partitioned.segments, options.quantizes and not options.is_auto
    for segment in (segment for segment in segments if not segment.profiles):
        cause = (
            "or only with empty tensors or sizes that its ops leave to TensorFlow, such as a loop "
            "of zero steps"
        )
        advice = "Give typical data for each signature and branch"
        if fed and (keys := partitioned.signatures_of(segment.name)).isdisjoint(fed):
            cause = f"since the signature {min(keys)!r} got none"
            advice = (
                "Give that signature data too, or convert only the others, with "
                "input_saved_model_signature_key"
            )
        floats = " and stays in float" * (quantized and segment.precision not in ("INT8", "FP8"))
        warn(
            f"The data never reached {segment.name}, {cause}. So it has no profile{floats}. "
            f"{advice}."
        )


def with_plans(segments: Sequence[Segment], options: Options) -> list[Segment]:
    """Build the plans. A profile that the builder refuses gets a message in `build_errors`."""
    backend = options.backend
    if not any(segment.profiles for segment in segments):
        return list(segments)
    if (backend or runtime.default_backend()) is None:
        warn(
            "There is a GPU but no TensorRT, so no plans were built, and here the model runs on "
            f"TensorFlow's own kernels. {runtime.install_hint()}"
        )
        return list(segments)

    def build(loaded: runtime.Loaded, segment: Segment) -> Segment:
        refitted = refitting.refitted_plans(loaded, segment, backend)
        bar.update(len(refitted))
        results = [*refitted] or runtime.build_plans(
            loaded,
            segment.name,
            backend=backend,
            timing_cache=options.timing_cache,
            progress=bar.update,
        )
        plans = tuple(result for result in results if isinstance(result, Plan))
        segment = dataclasses.replace(segment, plans=plans)
        return segment.with_records(
            build_errors=tuple(
                f"the builder refused profile {profile}: {result}"
                for profile, result in zip(segment.profiles, results, strict=True)
                if isinstance(result, str)
            ),
            was_refitted=bool(refitted),
            plan_checks=(),
            plan_contents=tuple(
                inspection.contents(segment, plan, _layers(loaded, segment, plan, backend))
                for plan in plans
                if plan.target.startswith("tensorrt")
            ),
        )

    segments = [refitting.with_earlier_names(segment, backend) for segment in segments]
    total = sum(len(segment.profiles) for segment in segments)
    with (
        writing.loaded(segments) as loaded,
        progress.bar(None, "Building engines", total=total, unit="engine") as bar,
    ):
        return [build(loaded, segment) for segment in segments]


def _layers(loaded: runtime.Loaded, segment: Segment, plan: Plan, backend: str | None) -> list[Any]:
    try:
        return runtime.inspect_plan(loaded, segment.name, plan, backend=backend)["Layers"]
    except StateError:  # As for TensorRT-RTX, which builds where there is no GPU to load on.
        return []


def report_problems(segment: Segment, must_build: bool) -> None:
    """Warn of refused profiles, and of plans that are not in the precision asked for."""
    for error in segment.records.build_errors:
        if must_build:
            raise InputError(f"require_full_conversion is set, but for {segment.name} {error}")
        warn(f"{segment.name}: {error}")
    wide = [found for found in segment.records.plan_contents if (found.float32_share or 0) > 0.5]
    if wide and segment.precision != "FP32":
        cause = inspection.why_mostly_float32(segment, segment.plans[0].target)
        warn(
            f"{segment.name} was asked to be {segment.precision}, but {wide[0].float32_share:.0%} "
            f"of the weights of its plan for {segment.profiles[wide[0].profile]} are in FP32, by "
            f"{wide[0].read_from}. {cause}"
        )
