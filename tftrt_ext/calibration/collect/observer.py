"""Run a segment's float graph with its inner tensors as extra outputs, and reduce them."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tftrt_ext.calibration.collect.stages import Stages
from tftrt_ext.calibration.collect.statistics import Channels, Histogram, Statistics
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment, feed, shapes_of
from tftrt_ext.precision import layers
from tftrt_ext.precision.editing import FLOAT, Editor, consumers, name_of
from tftrt_ext.precision.fp16 import watched_tensors
from tftrt_ext.precision.int8 import placement

Example = tuple[list[np.ndarray], list[np.ndarray]]
"""A segment's inputs, and its float graph's results."""


@dataclass(frozen=True)
class Probe:
    """Extend the float graph's outputs with the measured tensors, and then with the peaks."""

    model: ir.Model
    tensors: tuple[str, ...]
    peaks: tuple[str, ...]
    channel_axes: Mapping[str, int]

    @classmethod
    def of(cls, model: ir.Model, *, histograms: bool) -> Probe:
        tensors = tuple(placement.measured_tensors(model)) if histograms else ()
        whole = set(tensors)
        editor = Editor(model)
        peaks = {
            name: editor.values[name]
            for name in watched_tensors.tensors(model)
            if name not in whole
        }
        for name, source in watched_tensors.fractions(model).items():
            ops, x = editor.before(editor.graph[0]), editor.values[source]
            peaks[name] = ops.Sub(x, ops.Floor(x))
        for name, source in watched_tensors.row_tops(model).items():
            x = editor.values[source]
            peaks[name] = editor.cast(editor.before(consumers(x)[0][0]).largest(x), FLOAT)
        for name in tensors:
            value = editor.cast(editor.values[name], FLOAT)
            editor.graph.outputs.append(editor.derive("Identity", [value], "seen"))
        for value in peaks.values():
            sizes = editor.derive("Abs", [value], "abs")
            if sizes.shape is None or len(sizes.shape):
                sizes = editor.derive("ReduceMax", [sizes], "peak", keepdims=0)
                sizes.shape = ir.Shape(())
            editor.graph.outputs.append(sizes)
        return cls(editor.model, tensors, tuple(peaks), channel_axes(model, whole))

    def reduce(
        self,
        shapes: Shapes,
        outputs: Iterable[tuple[str, Any]],
        histogram_of: Callable[[Any], Histogram] = Histogram.of,
        channels_of: Callable[[Any, int], Channels] = Channels.of,
    ) -> tuple[Statistics, dict[str, Any]]:
        """Reduce one request's outputs as they come. Return the segment's own outputs too."""
        watched = [*self.tensors, *self.peaks]
        extra = self.output_names[len(self.output_names) - len(watched) :]
        names, has_histogram = dict(zip(extra, watched, strict=True)), set(self.tensors)
        seen, others = Statistics(Counter([shapes])), {}
        for output, tensor in outputs:
            if (name := names.get(output)) is None:
                others[output] = tensor
            elif name not in has_histogram:
                peak = float(tensor)
                seen.peaks[name] = math.inf if math.isnan(peak) else max(peak, 0.0)
            elif 0 not in tuple(tensor.shape):
                histogram = seen.groups.setdefault(shapes, {})[name] = histogram_of(tensor)
                seen.peaks[name] = histogram.peak
                if name in self.channel_axes:
                    seen.channels[name] = channels_of(tensor, self.channel_axes[name])
        return seen, others

    @functools.cached_property
    def output_names(self) -> list[str]:
        return [name_of(value) for value in self.model.graph.outputs]


def channel_axes(model: ir.Model, tensors: set[str]) -> dict[str, int]:
    """Return the channel axis of each of the tensors whose consumers agree on one."""
    wanted: dict[str, set[int | None]] = {}
    for layer in layers.find_layers(model):
        wanted.setdefault(name_of(layer.data), set()).add(layer.channel_axis)
    axes = {}
    for name, value in ir.convenience.create_value_mapping(model.graph).items():
        axis, *others = wanted.get(name, {1})  # The rest stand between convolutions.
        if name not in tensors or axis is None or others or value.shape is None:
            continue
        if name in wanted or isinstance(value.shape[axis], int):
            axes[name] = axis
    return axes


class Observer:
    """Gather a segment's statistics with ONNX Runtime. Call it from one thread at a time."""

    device = "CPU"

    def __init__(self, segment: Segment, probe: Probe, *, keeps_example: bool = False) -> None:
        self.statistics = Statistics()
        self.example: Example | None = None
        """The largest request, if one is to be kept."""
        self.failure: str | None = None
        """Why a request could not be observed, if any could not."""
        self.is_refused = False
        """Whether it is the graph that ONNX Runtime refuses. It is then not tried again."""
        self._segment, self._probe, self._keeps_example = segment, probe, keeps_example
        self._session: Any = None

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Record a request, and return the float graph's outputs for it."""
        if self.is_refused:
            return None
        try:
            self._session = self._session or Stages(self._probe.model)
            outputs = self._session.run(feed(self._segment, inputs))
            seen, own = self._probe.reduce(shapes_of(self._segment, inputs), outputs)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            self.is_refused = self._session is None
            # Some of its kernels refuse an empty tensor, which has nothing to record anyway.
            if self.is_refused or all(np.size(array) for array in inputs):
                self.failure = str(error)
            return None
        self.statistics.merge(seen)
        results = [own[name] for name in self._probe.output_names[: len(self._segment.outputs)]]
        if self._keeps_example and _size(inputs) > _size(self.example[0] if self.example else ()):
            self.example = [*map(np.array, inputs)], [*map(np.array, results)]
        return results

    def drain(self) -> None:
        """Finish what the calls since the last drain left to the caller's thread."""

    def close(self) -> None:
        self._session = None


def _size(arrays: Sequence[np.ndarray]) -> int:
    return sum(map(np.size, arrays))
