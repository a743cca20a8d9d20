"""Define the steps from data to a choice for each layer, in their order."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

from tftrt_ext.calibration import algorithms
from tftrt_ext.calibration.cache import matching
from tftrt_ext.calibration.collect import gpu
from tftrt_ext.calibration.collect.observer import Observer, Probe
from tftrt_ext.calibration.corrections import equalization, headroom, smoothing
from tftrt_ext.calibration.quantization import NO_RANGE, Quantization
from tftrt_ext.calibration.search import budget, first_layers
from tftrt_ext.calibration.state import Calibration, Step
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.data.batches import Batch
from tftrt_ext.errors import warn
from tftrt_ext.evaluation.multiply_adds import multiply_adds
from tftrt_ext.precision import layers
from tftrt_ext.precision.int8 import placement


def observe(calibration: Calibration) -> None:
    """Gather each segment's statistics. FP16 needs only the peaks, and one example."""
    histograms = calibration.options.quantizes
    has_signal, is_cached = calibration.recording.has_signal, calibration.stored is not None
    is_needless = (is_cached and not has_signal) or not calibration.options.use_calibration
    if not calibration.recording or (histograms and is_needless):
        return
    observers: dict[str, Observer] = {}

    def after(key: str, batch: Batch) -> None:
        for observer in observers.values():
            observer.drain()

    with contextlib.ExitStack() as stack:
        for q in calibration.quantizations:
            probe = Probe.of(q.model, histograms=histograms)
            # Peaks alone are not worth building an engine for.
            if histograms and q.shapes and gpu.available() and _repays_engines(q):
                observer: Observer = gpu.GpuObserver(q.segment, probe, q.shapes)
            else:
                observer = Observer(q.segment, probe, keeps_example=not histograms)
            observers[q.name] = stack.enter_context(contextlib.closing(observer))
        calibration.run(observers, "Calibrating", after=after)
    if is_cached and not _outdates_cache(calibration, observers):
        return
    for q, observer in zip(calibration.quantizations, observers.values(), strict=True):
        q.statistics, q.device, q.example = observer.statistics, observer.device, observer.example
        q.statistics.shapes = q.shapes or q.statistics.shapes
        if observer.failure is not None:
            warn(
                f"{q.name}: calibration skipped requests that ONNX Runtime could not run: "
                f"{observer.failure}"
            )
    if histograms and not has_signal:  # TF-TRT scripts give zeros as input_fn.
        calibration.writes_cache = False
        for q in calibration.quantizations:
            q.statistics.groups.clear()


def _repays_engines(q: Quantization) -> bool:
    """Say whether the data is enough work to be worth building engines that observe it."""
    return sum(_work(q).values()) * q.shapes.total() >= gpu.LEAST_MULTIPLY_ADDS


def _outdates_cache(calibration: Calibration, observers: Mapping[str, Observer]) -> bool:
    """Check the cache against the data, and drop it if it does not fit.

    `input_fn` may give real shapes with arbitrary values. Then neither side can be trusted, so the
    layers on which they disagree stay in float.
    """
    algorithm, data = calibration.options.range_algorithm, calibration.recording.data
    misfits = {
        q: matching.misfits(
            q.stated or algorithms.choose_ranges(q.statistics, algorithm),
            algorithms.choose_ranges(observers[q.name].statistics, algorithm),
        )
        for q in calibration.quantizations
    }
    if not (worst := next((x for found in misfits.values() for x in found.items()), None)):
        return False
    problem = (
        f"{calibration.options.calibration_cache} does not fit the data, in which {worst[0]!r} "
        f"takes {worst[1]:.2g} times its range."
    )
    if data and data.name == "input_fn":
        warn(
            f"{problem} The layers that read such tensors stay in float. Pass real data as "
            "calibration_input_fn to replace the cache, or zeros as input_fn to rely on it."
        )
        for q, found in misfits.items():
            reads = (at for at in layers.find_layers(q.model) if at.data.name in found)
            q.in_float |= {at.name: "the calibration cache does not fit the data" for at in reads}
        return False
    warn(f"{problem} {'It is replaced' if calibration.writes_cache else 'It is not used'}.")
    calibration.stored = calibration.budget = None
    for q in calibration.quantizations:
        q.stated = {}
    return True


def choose_ranges(calibration: Calibration) -> None:
    for q in calibration.quantizations:
        q.measured = algorithms.choose_ranges(q.statistics, calibration.options.range_algorithm)
        q.trained = placement.trained_ranges(q.model)
        q.stated = {**q.measured, **q.stated, **q.trained}
        q.ranges, q.channels = dict(q.stated), dict(q.statistics.channels)


def choose_layers(calibration: Calibration) -> None:
    for q in calibration.quantizations:
        q.work, found = _work(q), layers.find_layers(q.model)
        wanted = {layer.name for layer in layers.worthwhile(found, q.work)}
        earlier = _earlier_float_layers(q)
        if q.segment.forerunner:
            wanted = {layer.name for layer in found}
        for layer in found:
            if layer.name in q.excluded:
                q.in_float[layer.name] = "keep_float names it"
            elif layer.name in earlier:
                q.in_float[layer.name] = earlier[layer.name]
            elif layer.node.metadata_props.get("tf_node") in q.segment.records.growing:
                q.in_float[layer.name] = "its input grows with the length of a loop"
            elif layer.data.name not in q.ranges:
                q.in_float[layer.name] = NO_RANGE
            elif layer.name not in wanted and layer.data.name not in q.trained:
                q.in_float[layer.name] = "it is too small to gain from 8 bits"


def _earlier_float_layers(q: Quantization) -> dict[str, str]:
    """Return the layers that the forerunner left in float, each with its reason.

    They are matched by position, since an export may number its layers anew.
    """
    if not (old := q.segment.forerunner):
        return {}
    reasons = {layer.name: layer.reason for layer in old.records.layers}
    pairs = zip(*map(layers.find_layers, (q.model, old.variants["float"].model)), strict=True)
    found = {new.name: reasons.get(before.name, "it was so before") for new, before in pairs}
    return {name: why for name, why in found.items() if why and why != NO_RANGE}


STEPS: list[Step] = [
    observe,
    choose_ranges,
    choose_layers,
    equalization.equalize,
    smoothing.smooth,
    headroom.widen,
    first_layers.spare,
    budget.meet,
    budget.quantize_attention,
]


def _work(q: Quantization) -> dict[str, int]:
    """Count each layer's multiply-adds at the shapes that bring the most input."""

    def weight(entry: Shapes) -> tuple[int, Shapes]:
        pairs = zip(q.segment.inputs, entry, strict=True)
        return q.shapes[entry] * sum(math.prod(dims) for b, dims in pairs if not b.is_shape), entry

    try:
        return multiply_adds(q.segment, max(q.shapes, key=weight)) if q.shapes else {}
    except Exception:  # ONNX Runtime may refuse inputs of zeros. The share then goes unreported.
        return {}
