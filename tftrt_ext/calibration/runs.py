"""The passes over the data: one for shapes, one for statistics."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from tftrt_ext import progress
from tftrt_ext.calibration import gpu
from tftrt_ext.calibration.observer import Observer, Probe
from tftrt_ext.calibration.statistics import Statistics
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment, shapes_of
from tftrt_ext.data.batches import Batch
from tftrt_ext.data.sources import Data
from tftrt_ext.errors import InputError, TftrtWarning, cause_of

Hook = Callable[[list[np.ndarray]], list[np.ndarray] | None]
SeenShapes = Mapping[str, Counter[Shapes]]


class Runnable(Protocol):
    """The rewritten model. A hook sees each call of an engine node, and may answer it."""

    def call(self, key: str, batch: Batch, hooks: Mapping[str, Hook]) -> dict[str, np.ndarray]: ...


def collect_shapes(
    staged: Runnable, segments: Sequence[Segment], data: Data
) -> dict[str, Counter[Shapes]]:
    """How often each engine node saw each set of shapes."""
    seen: dict[str, Counter[Shapes]] = {segment.name: Counter() for segment in segments}
    lock = threading.Lock()

    def record(segment: Segment, inputs: list[np.ndarray]) -> None:
        with lock:
            seen[segment.name][shapes_of(segment, inputs)] += 1

    hooks = {segment.name: functools.partial(record, segment) for segment in segments}
    counts: Counter[str] = Counter()
    with progress.bar(data, "Collecting shapes", total=data.count) as batches:
        for key, batch in batches:
            try:
                staged.call(key, batch, hooks)
            except tf.errors.InvalidArgumentError as error:
                shapes = {name: array.shape for name, array in batch.items()}
                raise InputError(
                    f"The model's signature {key!r} refuses batch {counts[key]}, whose shapes are "
                    f"{shapes}: {cause_of(error.message)}"
                ) from error
            counts[key] += 1
    return seen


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
