"""The converter's calibration stage: float segments in, segments in the asked precision out."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tftrt_ext import precision
from tftrt_ext.calibration import budget, cache, matching, runs
from tftrt_ext.calibration.quantization import Quantization
from tftrt_ext.calibration.runs import SeenShapes
from tftrt_ext.calibration.settings import Settings
from tftrt_ext.calibration.statistics import Statistics
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.records import BudgetResult, LiveSettings
from tftrt_ext.core.segments import Segment
from tftrt_ext.data.batches import Batch
from tftrt_ext.data.sources import Data
from tftrt_ext.errors import InputError, TftrtWarning
from tftrt_ext.measure.runs import Runnable
from tftrt_ext.precision import layers, placement


@dataclasses.dataclass
class _Known:
    """What a build knows of its segments, by their names."""

    statistics: dict[str, Statistics] = dataclasses.field(default_factory=dict)
    ranges: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    """From a cache in TensorRT's format."""
    budget: BudgetResult | None = None
    devices: dict[str, str] = dataclasses.field(default_factory=dict)
    stored: cache.Cache | None = None
    is_cached: bool = False


def cached_shapes(
    segments: Sequence[Segment], settings: Settings
) -> dict[str, Counter[Shapes]] | None:
    """The shapes that our cache holds, if there is one."""
    known = _read_cache(segments, settings)
    shapes = {name: seen.shapes for name, seen in known.statistics.items() if seen.shapes}
    for name, seen in known.statistics.items():
        if seen.peaks and not seen.shapes:
            _warn(
                f"{name}: the calibration cache holds no shapes for this node, since the model was "
                "cut into other engine nodes when it was made. Pass input_fn to build()."
            )
    return shapes or None


def needs_data(segments: Sequence[Segment], settings: Settings) -> bool:
    if not settings.quantizes or not segments:
        return False
    known = _read_cache(segments, settings)
    if settings.max_error is not None:
        return known.budget is None
    return not (
        known.is_cached
        or settings.live_requests
        or not settings.use_calibration
        or _has_trained_ranges(segments)
    )


def apply(
    staged: Runnable,
    segments: Sequence[Segment],
    data: Data | None,
    shapes: SeenShapes | None,
    settings: Settings,
) -> list[Segment]:
    """The segments with their forms and records. With no data, `staged` is not touched."""
    if settings.precision == "FP32" or not segments:
        return list(segments)
    _warn_of_idle_patterns(segments, settings)
    if settings.quantizes:
        return _quantize(staged, segments, data, shapes or {}, settings)
    seen: dict[str, Statistics] = {}
    if data is not None and settings.precision == "FP16":
        seen, _ = runs.observe(staged, segments, data, {}, histograms=False, total=data.count)
    return [
        _narrow(segment, settings, seen.get(segment.name, Statistics())) for segment in segments
    ]


def _narrow(segment: Segment, settings: Settings, seen: Statistics) -> Segment:
    model = segment.forms["float"].model
    kept = layers.matching(model, settings.keep_float)
    forms = precision.forms(model, settings.precision, peaks=seen.peaks, keep_float32=kept)
    return dataclasses.replace(segment, forms=forms, precision=settings.precision)


def _quantize(
    staged: Runnable,
    segments: Sequence[Segment],
    data: Data | None,
    shapes: SeenShapes,
    settings: Settings,
) -> list[Segment]:
    if data is None and needs_data(segments, settings):
        wanting = settings.precision if settings.max_error is None else "max_error"
        raise InputError(f"{wanting} needs data. Pass calibration_input_fn to build().")
    known = _read_cache(segments, settings)
    if settings.live_requests and not known.is_cached:
        return [_await_requests(segment, settings) for segment in segments]

    held_out = budget.HoldOut(data.count if data else None)
    searches = settings.max_error is not None and known.budget is None
    calibrates = data is not None and settings.use_calibration and not known.is_cached
    if data is not None and calibrates:
        kept = held_out.split(data) if searches else data
        known.statistics, known.devices = runs.observe(
            staged, segments, _warning_of_zeros(kept), shapes, histograms=True, total=data.count
        )
        for name, seen in known.statistics.items():
            seen.shapes = Counter(shapes.get(name, seen.shapes))

    quantizations = {
        segment.name: Quantization(
            segment,
            settings,
            known.statistics.get(segment.name, Statistics()),
            shapes.get(segment.name, Counter()),
            known.ranges.get(segment.name),
        )
        for segment in segments
    }
    if data is not None and searches:
        if calibrates:
            batches, unseen = held_out.batches, held_out.is_unseen
        else:
            stride = max(1, (data.count or 0) // budget.HELD_OUT_BATCHES)
            batches = list(itertools.islice(data, 0, stride * budget.HELD_OUT_BATCHES, stride))
            unseen = not known.is_cached
        known.budget = budget.search(staged, quantizations, batches, settings, unseen)
    if known.statistics and (calibrates or searches):
        _write_cache(known, segments, settings)
    if known.budget is not None:
        _warn_of_budget(known.budget)
    _warn_of_missing_ranges(quantizations, known, settings)
    return [_finish(quantization, known) for quantization in quantizations.values()]


def _finish(quantization: Quantization, known: _Known) -> Segment:
    name = quantization.segment.name
    moved = {layer for at, layer in known.budget.moved if at == name} if known.budget else ()
    done = quantization.finish(moved)
    return done.with_records(budget=known.budget, calibrated_on=known.devices.get(name))


def _await_requests(segment: Segment, settings: Settings) -> Segment:
    live = LiveSettings(settings.precision, settings.range_algorithm, tuple(settings.keep_float))
    waiting = dataclasses.replace(segment, live_requests=int(settings.live_requests))
    return waiting.with_records(live=live)


def _has_trained_ranges(segments: Sequence[Segment]) -> bool:
    return any(placement.trained_ranges(segment.forms["float"].model) for segment in segments)


def _read_cache(segments: Sequence[Segment], settings: Settings) -> _Known:
    stored = settings.cache_reader.read() if settings.cache_reader else None
    if stored is None or settings.cache is None:
        return _Known()
    if isinstance(stored, cache.TensorRTCache):
        ranges = {segment.name: matching.ranges_of(segment, stored.ranges) for segment in segments}
        wanted = [n for s in segments for n in placement.measured_tensors(s.forms["float"].model)]
        if wanted and not any(ranges.values()):
            raise InputError(
                f"{cache.describe(settings.cache)} was made for another graph: it names none of "
                f"this model's tensors, such as {wanted[0]!r}. Calibrate again without it."
            )
        return _Known(ranges=ranges, is_cached=True)

    if other := matching.mismatch(stored, segments):
        raise InputError(
            f"{cache.describe(settings.cache)} was made for {other}. "
            "Delete it to calibrate again, or name another file."
        )
    result = None
    same_search = stored.budget and stored.budget["request"] == _budget_request(settings)
    if stored.budget and same_search and settings.error_metric is None:
        result = matching.budget_of(stored.budget["result"], segments)
    statistics = {segment.name: matching.statistics_of(segment, stored) for segment in segments}
    return _Known(statistics, budget=result, stored=stored, is_cached=True)


def _budget_request(settings: Settings) -> list[Any]:
    """All that a search's result depends on, besides the graph and its statistics."""
    return [
        None if settings.max_error is None else float(settings.max_error),
        settings.precision,
        settings.range_algorithm,
        list(settings.keep_float),
        settings.error_metric is None,
    ]


def _write_cache(known: _Known, segments: Sequence[Segment], settings: Settings) -> None:
    if settings.cache is None:
        return
    observed = ((segment, known.statistics[segment.name]) for segment in segments)
    stored = known.stored or matching.to_cache(observed, settings.range_algorithm)
    if known.budget is not None:
        result = matching.budget_to_store(known.budget, segments)
        search = {"request": _budget_request(settings), "result": result}
        stored = dataclasses.replace(stored, budget=search)
    try:
        cache.write(settings.cache, stored)
    except OSError as error:
        if not known.is_cached:
            _warn(f"{cache.describe(settings.cache)} could not be written: {error}")


def _warn_of_idle_patterns(segments: Sequence[Segment], settings: Settings) -> None:
    for pattern in settings.keep_float:
        if not any(layers.matching(s.forms["float"].model, [pattern]) for s in segments):
            _warn(
                f"keep_float: {pattern!r} matches no converted node's name or op type. "
                "A pattern must match a whole name, as '*/dense_1/*' does."
            )


def _warning_of_zeros(batches: Iterable[tuple[str, Batch]]) -> Iterator[tuple[str, Batch]]:
    """TF-TRT scripts give zeros as `input_fn`, which calibrates if nothing else does."""
    has_values = has_content = False
    for key, batch in batches:
        has_values = has_values or any(array.size for array in batch.values())
        has_content = has_content or any(array.any() for array in batch.values())
        yield key, batch
    if has_values and not has_content:
        _warn(
            "The calibration data is all zeros, so its ranges will clip real requests. "
            "Pass real examples as calibration_input_fn."
        )


def _warn_of_budget(result: BudgetResult) -> None:
    if not result.met:
        _warn(
            f"max_error={result.max_error:g} cannot be met: the least error reached is "
            f"{result.error:.3g}, with {len(result.moved)} layers returned to float."
        )
    if not result.held_out:
        _warn(
            "The error budget was measured on batches that calibration may have seen, so new data "
            "may fare worse. Give several batches of one shape, and no existing cache."
        )


def _warn_of_missing_ranges(
    quantizations: Mapping[str, Quantization], known: _Known, settings: Settings
) -> None:
    for name, quantization in quantizations.items():
        lacking = [
            layer.name
            for layer in layers.find_layers(quantization.model)
            if layer.data.name not in quantization.ranges
            and layer.name not in quantization.excluded
        ]
        if not lacking:
            continue
        if name in known.ranges:
            why = "the calibration cache does not name their inputs"
        elif name not in known.statistics:
            why = "the graph gives their inputs no range, and they were not calibrated"
        elif known.stored is not None:
            why = (
                "the calibration cache has no range for their inputs. Its data never reached "
                "them, or an engine node did not hold them when it was made"
            )
        elif not quantization.statistics.groups:
            why = "the calibration data never reached this node"
        else:
            why = "their inputs were always empty, or held NaN or infinity"
        _warn(
            f"{name}: {len(lacking)} layer(s), such as {lacking[0]!r}, stay in float instead of "
            f"{settings.precision}: {why}."
        )


def _warn(message: str) -> None:
    warnings.warn(message, TftrtWarning, stacklevel=4)
