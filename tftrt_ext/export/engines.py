"""Build a plan for each profile of each segment."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from tftrt_ext import bundle, progress, runtime
from tftrt_ext.core.segments import Plan, Segment
from tftrt_ext.errors import InputError, TftrtWarning


def check_backend(name: str | None) -> str | None:
    if name is not None and name not in runtime.BACKENDS:
        raise InputError(f"backend {name!r} is unknown. Use one of {', '.join(runtime.BACKENDS)}.")
    return name


def warn_of_unreached(segments: Sequence[Segment], *, quantized: bool) -> None:
    for segment in segments:
        if not segment.profiles:
            floats = quantized and segment.precision not in ("INT8", "FP8")
            warnings.warn(
                f"The data never reached {segment.name}, or only with empty tensors, so it has no "
                f"profile{' and stays in float' if floats else ''}. Give data for each "
                "signature and branch.",
                TftrtWarning,
                stacklevel=5,
            )


def with_plans(
    segments: Sequence[Segment],
    *,
    backend: str | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    must_build: bool = False,
) -> list[Segment]:
    """A profile that the builder refuses gets no plan, and a message in its `build_errors`."""
    if not any(segment.profiles for segment in segments):
        return list(segments)
    if (backend or runtime.default_backend()) is None:
        warnings.warn(
            "There is a GPU but no TensorRT, so no plans were built, and here the model runs on "
            "TensorFlow's own kernels. Install it with: pip install tensorrt",
            TftrtWarning,
            stacklevel=4,
        )
        return list(segments)
    built = []
    with (
        tempfile.TemporaryDirectory(prefix="tftrt-") as folder,
        runtime.load(bundle.write(Path(folder) / "bundle", segments)) as loaded,
        progress.bar(segments, "Building engines", unit="node") as pending,
    ):
        for segment in pending:
            results = runtime.build_plans(
                loaded, segment.name, backend=backend, timing_cache=timing_cache
            )
            built.append(_with_results(segment, results, must_build))
    return built


def _with_results(segment: Segment, results: Sequence[Plan | str], must_build: bool) -> Segment:
    errors = [
        f"the builder refused profile {profile}: {result}"
        for profile, result in zip(segment.profiles, results, strict=True)
        if isinstance(result, str)
    ]
    for error in errors:
        if must_build:
            raise InputError(f"require_full_conversion is set, but for {segment.name} {error}")
        warnings.warn(f"{segment.name}: {error}", TftrtWarning, stacklevel=5)
    plans = tuple(result for result in results if isinstance(result, Plan))
    return dataclasses.replace(segment, plans=plans).with_records(build_errors=tuple(errors))
