"""Gather statistics on the GPU: TensorRT runs the probe, and TensorFlow reduces its outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tftrt_ext import precision, runtime
from tftrt_ext.build import writing
from tftrt_ext.calibration.collect.observer import Observer, Probe
from tftrt_ext.calibration.collect.statistics import BINS, Channels, Histogram
from tftrt_ext.core.profiles import Profile, Shapes
from tftrt_ext.core.segments import Binding, EngineOptions, Segment, shapes_of
from tftrt_ext.evaluation.multiply_adds import dimensions
from tftrt_ext.precision import passes
from tftrt_ext.precision.editing import copy_of
from tftrt_ext.runtime.backends import onnx_runtime

LEAST_MULTIPLY_ADDS = 5e11
"""With less work in the data, the CPU is done before the GPU's engines would be built."""
_PART_BYTES = 2**30
_MOST_PARTS = 8
"""Each part costs a build."""


class _Declined(Exception):
    """An engine did not run the request."""


def available() -> bool:
    if not tf.config.get_visible_devices("GPU"):
        return False
    return (runtime.default_backend() or "").startswith("tensorrt")


def histogram_of(tensor: tf.Tensor) -> Histogram:
    sizes = tf.abs(tf.reshape(tensor, [-1]))
    # A float32's upper half is its bin. A NaN may keep its sign, which adds BINS.
    bits = tf.bitwise.right_shift(tf.bitcast(sizes, tf.uint32), tf.constant(16, tf.uint32))
    counts = tf.raw_ops.DenseBincount(
        input=tf.cast(bits, tf.int32), size=2 * BINS, weights=tf.constant([], tf.int32)
    ).numpy()
    return Histogram.from_bins(counts[:BINS] + counts[BINS:], float(tf.reduce_max(sizes)))


def channels_of(tensor: tf.Tensor, axis: int) -> Channels:
    shape = tuple(tensor.shape)
    axis %= len(shape)
    rows = tf.reshape(tensor, (math.prod(shape[:axis]), shape[axis], -1))
    moments = tf.stack(
        [
            tf.reduce_max(tf.abs(rows), (0, 2)),
            tf.reduce_sum(rows, (0, 2)),
            tf.reduce_sum(tf.square(rows), (0, 2)),
            tf.minimum(tf.reduce_min(rows, (0, 2)), 0),
            tf.reduce_sum(tf.square(rows[..., 1:] - rows[..., :-1]), (0, 2)),
        ]
    )
    return Channels(math.prod(shape) // shape[axis], *moments.numpy().astype(float))


class GpuObserver(Observer):
    """Queue each request, since a hook may not call TensorFlow, and run them in `drain`.

    A request that the engine does not run goes to ONNX Runtime instead.
    """

    device = "GPU"

    def __init__(self, segment: Segment, probe: Probe, shapes: Collection[Shapes]) -> None:
        super().__init__(segment, probe)
        self._queue: deque[Sequence[np.ndarray]] = deque()
        self._resources = contextlib.ExitStack()
        profile = _covering(segment, shapes)
        self._parts = [
            _watching(segment, probe, places, profile, f".{segment.name}/calibration {number}")
            for number, places in enumerate(_parts(segment, probe, profile.max))
        ]
        self._loaded = self._resources.enter_context(writing.loaded(self._parts))

    def __call__(self, inputs: Sequence[np.ndarray]) -> None:
        self._queue.append(inputs)

    def drain(self) -> None:
        while self._queue:
            inputs = self._queue.popleft()
            if not self._observe(inputs):
                self.device = "CPU"
                super().__call__(inputs)

    def _observe(self, inputs: Sequence[np.ndarray]) -> bool:
        def outputs() -> Iterator[tuple[str, tf.Tensor]]:
            for part in self._parts:
                if (tensors := runtime.run(self._loaded, part.name, list(inputs))) is None:
                    raise _Declined
                # Each tensor is freed once it is reduced, before the next part runs.
                pending = deque(zip((x.name for x in part.outputs), tensors, strict=True))
                del tensors
                while pending:
                    yield pending.popleft()

        try:
            with tf.device("GPU:0"):
                shapes = shapes_of(self._segment, inputs)
                seen, _ = self._probe.reduce(shapes, outputs(), histogram_of, channels_of)
        except (_Declined, tf.errors.OpError):  # It is out of memory, or has no engine.
            return False
        self.statistics.merge(seen)
        return True

    def close(self) -> None:
        self._queue.clear()
        self._resources.close()
        super().close()


def _parts(segment: Segment, probe: Probe, largest: Shapes) -> list[list[int]]:
    """Divide the probe's added outputs among engines, each of which gives all of its own at once.

    Every engine starts from the request, so that its profile is the segment's.
    """
    try:
        found = dimensions(segment, largest, probe.tensors)
    except onnx_runtime.REFUSALS:  # The corner of a range need not be a valid request.
        found = {}
    ends = np.cumsum([4 * math.prod(found.get(name, ())) for name in probe.tensors])
    total = int(ends[-1]) if ends.size else 1
    count = min(math.ceil(total / _PART_BYTES), _MOST_PARTS)
    first = len(segment.outputs)
    parts: list[list[int]] = [[] for _ in range(max(count, 1))]
    for index in range(len(probe.output_names) - first):
        share = (ends[index] - 1) / max(total, 1) if index < ends.size else 1
        parts[min(int(share * count), len(parts) - 1)].append(first + index)
    return [part for part in parts if part] or [list(range(first))]


def _watching(
    segment: Segment, probe: Probe, places: Sequence[int], profile: Profile, name: str
) -> Segment:
    """Return an FP32 segment that gives only these outputs of the probe."""
    model = copy_of(probe.model)
    kept = [model.graph.outputs[place] for place in places]
    model.graph.outputs.clear()
    model.graph.outputs.extend(kept)
    return dataclasses.replace(
        segment,
        name=name,
        outputs=tuple(map(Binding.of, kept)),
        variants=precision.variants(passes.tidy(model)),
        precision="FP32",
        text_inputs=(),
        fallback_weights=(),
        profiles=(profile,),
        plans=(),
        options=EngineOptions(
            allow_build_at_runtime=True,
            maximum_cached_engines=0,
            workspace_bytes=segment.options.workspace_bytes,
            optimization_level=0,
        ),
        live_requests=0,
    )


def _covering(segment: Segment, seen: Collection[Shapes]) -> Profile:
    """Return a profile that spans the shapes, without the empty ones if there are others."""
    shapes = [
        entry
        for entry in seen
        if all(b.is_shape or all(dims) for b, dims in zip(segment.inputs, entry, strict=True))
    ] or seen
    return Profile.spanning(shapes)
