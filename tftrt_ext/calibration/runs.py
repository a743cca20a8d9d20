"""The passes over the data: one for shapes, one for statistics."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tftrt_ext import progress
from tftrt_ext.calibration import gpu
from tftrt_ext.calibration.observer import Observer, Probe
from tftrt_ext.calibration.statistics import Statistics
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment
from tftrt_ext.data.batches import Batch
from tftrt_ext.errors import TftrtWarning
from tftrt_ext.measure.runs import Runnable

SeenShapes = Mapping[str, Counter[Shapes]]


def observe(
    staged: Runnable,
    segments: Sequence[Segment],
    batches: Iterable[tuple[str, Batch]],
    shapes: SeenShapes,
    *,
    histograms: bool,
    total: int | None = None,
) -> tuple[dict[str, Statistics], dict[str, str]]:
    """Each segment's statistics, and the kind of device that gathered them."""
    observers: dict[str, Observer] = {}
    with contextlib.ExitStack() as stack:
        for segment in segments:
            probe = Probe.of(segment.forms["float"].model, histograms=histograms)
            # Peaks alone are not worth building an engine for.
            if histograms and shapes.get(segment.name) and gpu.available():
                observer: Observer = gpu.GpuObserver(segment, probe, shapes[segment.name])
            else:
                observer = Observer(segment, probe)
            observers[segment.name] = stack.enter_context(contextlib.closing(observer))
        for key, batch in stack.enter_context(progress.bar(batches, "Calibrating", total=total)):
            staged.call(key, batch, observers)
            for observer in observers.values():
                observer.drain()

    for name, observer in observers.items():
        if observer.failure is not None:
            warnings.warn(
                f"{name}: calibration skipped requests that ONNX Runtime could not run: "
                f"{observer.failure}",
                TftrtWarning,
                stacklevel=2,
            )
    return (
        {name: observer.statistics for name, observer in observers.items()},
        {name: observer.device for name, observer in observers.items()},
    )
