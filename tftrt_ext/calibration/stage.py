"""Take float segments to the precision that was asked for."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tftrt_ext import precision
from tftrt_ext.calibration import steps, tensorrt_8
from tftrt_ext.calibration.cache import matching
from tftrt_ext.calibration.quantization import NO_RANGE, Quantization
from tftrt_ext.calibration.search import budget
from tftrt_ext.calibration.state import Calibration
from tftrt_ext.core.options import NO_LAYER, Options
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.records import BudgetResult, LiveSettings
from tftrt_ext.core.segments import Segment
from tftrt_ext.errors import InputError, warn
from tftrt_ext.evaluation import metric_selection
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.evaluation.staged import Staged
from tftrt_ext.precision import layers
from tftrt_ext.precision.int8 import placement

_LARGE = 1e4


def cached_shapes(segments: Sequence[Segment], options: Options) -> dict[str, Counter[Shapes]]:
    """Return the shapes that our cache holds, by node."""
    known = _start(segments, options).quantizations
    for q in known:
        if q.statistics.peaks and not q.statistics.shapes:
            warn(
                f"{q.name}: the calibration cache holds no shapes for this node, since the model "
                "was cut into other engine nodes when it was made. Pass input_fn to build()."
            )
    return {q.name: q.statistics.shapes for q in known if q.statistics.shapes}


def needs_data(segments: Sequence[Segment], options: Options) -> bool:
    if not options.quantizes or not segments:
        return False
    known = _start(segments, options)
    return known.searches or not (
        known.stored is not None
        or options.live_calibration_requests
        or not options.use_calibration
        or any(placement.trained_ranges(q.model) for q in known.quantizations)
    )


def apply(
    staged: Staged,
    segments: Sequence[Segment],
    shapes: Recording,
    ranges: Recording,
    options: Options,
) -> list[Segment]:
    """Give the segments their graph variants and records. With no data, `staged` is not used."""
    if options.precision_mode == "FP32" or not segments:
        return list(map(_in_float32, segments))
    _warn_of_idle_patterns(segments, options)
    if not ranges and needs_data(segments, options):
        wanting = "max_error" if options.has_own_budget else options.precision_mode
        raise InputError(f"{wanting} needs data. Pass calibration_input_fn to build().")
    calibration = _start(segments, options)
    calibration.staged, calibration.recording = staged, ranges
    for q in calibration.quantizations:
        q.shapes.update(shapes.node_shapes(q.name))
    if options.precision_mode == "FP16":
        steps.observe(calibration)
    if not options.quantizes:
        return [_narrow(q, ranges.is_made_up) for q in calibration.quantizations]
    if options.live_calibration_requests and calibration.stored is None:
        live = LiveSettings(options.precision_mode, options.range_algorithm, (*options.keep_float,))
        count = int(options.live_calibration_requests)
        return [
            replace(_in_float32(s), live_requests=count).with_records(live=live) for s in segments
        ]

    cached_budget = calibration.budget
    budget.check_metrics(calibration)
    for step in steps.STEPS:
        step(calibration)
    is_new = calibration.budget not in (None, cached_budget)
    if is_new or any(q.device for q in calibration.quantizations):
        _write_cache(calibration, segments)
    if calibration.budget is not None:
        _warn_of_budget(calibration.budget)
    _warn_of_missing_ranges(calibration)
    found = {"budget": calibration.budget, "tasks": budget.on_labels(calibration)}
    return [q.finish().with_records(**found) for q in calibration.quantizations]


def _in_float32(segment: Segment) -> Segment:
    return replace(segment, variants=precision.variants(segment.variants["float"].model))


def _narrow(q: Quantization, made_up: bool) -> Segment:
    mode, peaks = q.options.precision_mode, q.statistics.peaks
    if made_up:  # Such values can show that a tensor gets large, but not that it stays small.
        peaks = {name: peak for name, peak in peaks.items() if peak > _LARGE}
    remake = functools.partial(
        precision.variants,
        q.model,
        mode,
        peaks=peaks,
        keep_float32=q.excluded,
        approximates=tensorrt_8.may_approximate_gelus(q),
    )
    return replace(q.segment, variants=remake(), remake=remake, precision=mode)


def _start(segments: Sequence[Segment], options: Options) -> Calibration:
    """Start a calibration with whatever the cache holds."""
    known, file = Calibration(segments, options), options.calibration_cache
    known.stored = stored = file.read() if file else None
    if isinstance(stored, dict):
        known.writes_cache = False
        for q in known.quantizations:
            q.stated = matching.ranges_of(q.segment, stored)
        wanted = [name for q in known.quantizations for name in placement.measured_tensors(q.model)]
        if wanted and not any(q.stated for q in known.quantizations):
            raise InputError(
                f"{file} was made for another graph: it names none of "
                f"this model's tensors, such as {wanted[0]!r}. Calibrate again without it."
            )
    elif stored is not None:
        if other := matching.mismatch(stored, segments):
            raise InputError(
                f"{file} was made for {other}. Delete it to calibrate again, or name another file."
            )
        search = None if callable(options.error_metric) else stored.budget
        if search and search["request"] == _budget_request(options):
            known.budget = matching.budget_of(search["result"], segments)
        for q in known.quantizations:
            q.statistics = matching.statistics_of(q.segment, stored)
    return known


def _budget_request(options: Options) -> list[Any]:
    """Return all that a search's result depends on, besides the graph and its statistics."""
    quantile = options.error_quantile
    named = [metric_selection.by_output(options.error_metric), quantile and float(quantile)]
    return [
        None if options.max_error is None else float(options.max_error),
        options.precision_mode,
        options.range_algorithm,
        list(options.keep_float),
        options.error_metric is None,
        *(named if any(named) else ()),
    ]


def _write_cache(calibration: Calibration, segments: Sequence[Segment]) -> None:
    options, stored = calibration.options, calibration.stored
    if (file := options.calibration_cache) is None or not calibration.writes_cache:
        return
    assert not isinstance(stored, dict)
    observed = ((q.segment, q.statistics) for q in calibration.quantizations)
    stored = stored or matching.to_cache(observed, options.range_algorithm)
    if calibration.budget is not None:
        result = matching.budget_to_store(calibration.budget, segments)
        search = {"request": _budget_request(options), "result": result}
        stored = replace(stored, budget=search)
    try:
        file.write(stored)
    except OSError as error:
        if calibration.stored is None:
            warn(f"{file} could not be written: {error}")


def _warn_of_idle_patterns(segments: Sequence[Segment], options: Options) -> None:
    for pattern in options.keep_float:
        matches = (layers.matching(s.variants["float"].model, [pattern]) for s in segments)
        if pattern != NO_LAYER and not any(matches):
            warn(
                f"keep_float: {pattern!r} matches no converted node's name or op type. "
                "A pattern must match a whole name, as '*/dense_1/*' does."
            )


def _warn_of_budget(result: BudgetResult) -> None:
    name = "The default error budget" if result.is_default else f"max_error={result.max_error:g}"
    if not result.met:
        warn(
            f"{name} cannot be met: the least error reached is "
            f"{result.error:.3g}, with {len(result.moved)} layers returned to float."
        )
    if result.is_default:
        return
    if (seen := result.evidence) and seen.examples < seen.examples_needed:
        warn(
            f"max_error={result.max_error:g} was measured on {seen.examples} example(s), too few "
            f"to say that it holds on new data. That takes {seen.examples_needed} held out, so "
            f"give at least {4 * seen.examples_needed} in all, in several batches."
        )
    if not result.held_out:
        warn(
            "The error budget was measured on batches that calibration may have seen, so new data "
            "may fare worse. Give several batches of one shape, and no existing cache."
        )


def _warn_of_missing_ranges(calibration: Calibration) -> None:
    for q in calibration.quantizations:
        if not (lacking := [name for name, why in q.in_float.items() if why == NO_RANGE]):
            continue
        if isinstance(calibration.stored, dict):
            why = "the calibration cache does not name their inputs"
        elif calibration.stored is None and q.device is None:
            why = "the graph gives their inputs no range, and they were not calibrated"
        elif calibration.stored is not None:
            why = (
                "the calibration cache has no range for their inputs. Its data never reached "
                "them, or an engine node did not hold them when it was made"
            )
        elif calibration.recording and not calibration.recording.has_signal:
            why = (
                "the calibration data is all zeros, or another constant. Pass real examples as "
                "calibration_input_fn"
            )
        elif not q.statistics.groups:
            why = "the calibration data never reached this node with sizes that an engine can take"
        else:
            why = "their inputs were always empty or zero, or held NaN or infinity"
        warn(
            f"{q.name}: {len(lacking)} layer(s), such as {lacking[0]!r}, stay in float instead of "
            f"{q.options.precision_mode}: {why}."
        )
