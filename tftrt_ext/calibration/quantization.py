"""Statistics and settings -> a segment's choice, its forms and its records."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from tftrt_ext import precision
from tftrt_ext.calibration import algorithms, equalization, smoothing
from tftrt_ext.calibration.settings import Settings
from tftrt_ext.calibration.statistics import Statistics
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.records import LayerOutcome, Sketch
from tftrt_ext.core.segments import Form, Segment
from tftrt_ext.measure.work import multiply_adds
from tftrt_ext.precision import layers, placement
from tftrt_ext.precision.editing import PRODUCTS, name_of
from tftrt_ext.precision.quantize import Choice, Smoothing

_REPORT_BINS = 32


class Quantization:
    """How one segment is quantized, before the error budget takes any layer out."""

    def __init__(
        self,
        segment: Segment,
        settings: Settings,
        statistics: Statistics,
        shapes: Counter[Shapes],
        given_ranges: Mapping[str, float] | None = None,
    ) -> None:
        self.segment, self.settings, self.statistics = segment, settings, statistics
        self.model = segment.forms["float"].model
        self.excluded = frozenset(layers.matching(self.model, settings.keep_float))
        self.measured = algorithms.choose_ranges(statistics, settings.range_algorithm)
        self.trained = placement.trained_ranges(self.model)
        self.stated = {**self.measured, **(given_ranges or {}), **self.trained}
        self.ranges = dict(self.stated)
        self.work = _work(segment, shapes)

        found = layers.find_layers(self.model)
        wanted = {layer.name for layer in layers.worthwhile(found, self.work)}
        self.reasons = {
            name_of(node): "it has no constant weights that TensorRT quantizes"
            for node in self.model.graph
            if node.op_type in PRODUCTS
        }
        """Why each product that is not among `layers` stays in float."""
        self.layers = []
        for layer in found:
            if layer.name in self.excluded:
                self.reasons[layer.name] = "keep_float names it"
            elif layer.data.name not in self.ranges:
                self.reasons[layer.name] = "its input has no range"
            elif layer.name not in wanted and layer.data.name not in self.trained:
                self.reasons[layer.name] = "it is too small to gain from 8 bits"
            else:
                self.reasons[layer.name] = "the error budget moved it"
                self.layers.append(layer)

        self.channels = dict(statistics.channels)
        self.equalized: list[str] = []
        self.smoothing: dict[str, Smoothing] = {}
        if settings.precision == "INT8":
            self._equalize()
            free = [layer for layer in self.layers if layer.data.name not in self.trained]
            self.smoothing = smoothing.choose(free, self.channels, self.ranges)

    def _equalize(self) -> None:
        """From here on, `model` and what is known of it describe the equalized graph."""
        names = [layer.name for layer in self.layers]
        free = {name: limit for name, limit in self.measured.items() if name not in self.trained}
        self.model, divided = equalization.equalize(self.model, names, self.channels, free)
        for name, factors in divided.items():
            if name in self.channels and name in self.ranges:
                self.channels[name] = seen = self.channels[name].divided_by(factors)
                self.ranges[name] = min(self.ranges[name], float(seen.peak.max()))
                self.equalized.append(name)
        found = {layer.name: layer for layer in layers.find_layers(self.model)}
        self.layers = [found[name] for name in names]

    def choice(self, moved: Collection[str] = ()) -> Choice:
        return Choice(
            tuple(layer.name for layer in self.layers if layer.name not in moved),
            self.ranges,
            self.excluded,
            {
                name: seen.total / seen.count
                for name, seen in self.channels.items()
                if name not in self.trained and np.isfinite(seen.total).all()
            },
            self.smoothing,
        )

    def finish(self, moved: Collection[str] = ()) -> Segment:
        """The segment with its forms. It is FP16 if nothing in it is quantized."""
        choice = self.choice(moved)
        forms = precision.forms(
            self.model,
            self.settings.precision,
            peaks=self.statistics.peaks,
            choice=choice if choice.layers else None,
        )
        forms["float"] = Form(self.segment.forms["float"].model)
        weak = forms["weak"].model
        quantized = set(layers.quantized_products(weak))
        reached = self.settings.precision
        if not choice.layers:
            reached = "INT8" if any(n.op_type == "QuantizeLinear" for n in weak.graph) else "FP16"
        tensors = [name for name in placement.measured_tensors(self.model) if name in self.ranges]
        done = dataclasses.replace(self.segment, forms=forms, precision=reached, live_requests=0)
        return done.with_records(
            algorithm=self.settings.range_algorithm if self.measured else None,
            ranges={name: self.stated[name] for name in tensors},
            histograms={name: self._sketch(name) for name in tensors if name in self.measured},
            layers=tuple(
                LayerOutcome(
                    name_of(node),
                    node.metadata_props.get("tf_node", name_of(node)),
                    node.op_type,
                    self.work.get(name_of(node)),
                    node.name in quantized,
                    None if node.name in quantized else self.reasons[name_of(node)],
                )
                for node in self.model.graph
                if node.op_type in PRODUCTS
            ),
            equalized=tuple(sorted(self.equalized)),
            smoothed=tuple(sorted(choice.smoothing)),
            multiply_adds=sum(self.work.values()),
            quantized_multiply_adds=sum(self.work.get(name, 0) for name in quantized),
        )

    def _sketch(self, name: str) -> Sketch:
        whole = functools.reduce(operator.add, self.statistics.histograms(name))
        counts = whole.linear(_REPORT_BINS) if whole.counts.size else np.zeros(_REPORT_BINS)
        return Sketch(whole.peak, tuple(math.ceil(count - 1e-6) for count in counts))


def _work(segment: Segment, shapes: Counter[Shapes]) -> dict[str, int]:
    """At the shapes that bring the most input, whatever the order they came in."""

    def weight(entry: Shapes) -> tuple[int, Shapes]:
        pairs = zip(segment.inputs, entry, strict=True)
        return shapes[entry] * sum(math.prod(dims) for b, dims in pairs if not b.is_shape), entry

    if not shapes:
        return {}
    try:
        return multiply_adds(segment, max(shapes, key=weight))
    except Exception:  # ONNX Runtime may refuse inputs of zeros. The share then goes unreported.
        return {}
