"""Hold what the steps know and decide of one segment, and make its variants and records."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from tftrt_ext import precision
from tftrt_ext.calibration.collect.observer import Example
from tftrt_ext.calibration.collect.statistics import Channels, Statistics
from tftrt_ext.core.options import Options
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.records import LayerOutcome, Sketch
from tftrt_ext.core.segments import GraphVariant, Segment
from tftrt_ext.precision import layers, passes, targets
from tftrt_ext.precision.editing import MATMUL_LIKE, copy_of, name_of, nodes_of
from tftrt_ext.precision.fused_ops import attention
from tftrt_ext.precision.int8 import placement
from tftrt_ext.precision.int8.quantize import quantize
from tftrt_ext.precision.pass_options import PassOptions, QuantizationConfig, Smoothing

NO_RANGE = "its input has no range"
_NO_LAYER = "it has no constant weights that TensorRT quantizes"
_REPORT_BINS = 32


class Quantization:
    def __init__(self, segment: Segment, options: Options) -> None:
        self.segment, self.name, self.options = segment, segment.name, options
        self.model = segment.variants["float"].model
        """A step that changes weights puts a copy here, and updates `ranges` and `channels`."""
        self.excluded = frozenset(layers.matching(self.model, options.keep_float))
        self.shapes: Counter[Shapes] = Counter()
        self.statistics = Statistics()
        self.device: str | None = None
        """What gathered the statistics, if this build did."""
        self.example: Example | None = None
        self.measured: dict[str, float] = {}
        self.trained: dict[str, float] = {}
        self.stated: dict[str, float] = {}
        """The original graph's ranges: measured, trained, or from TensorRT's cache."""
        self.ranges: dict[str, float] = {}
        self.channels: dict[str, Channels] = {}
        self.work: dict[str, int] = {}
        self.in_float: dict[str, str] = {}
        """The layers that stay out of 8 bits, each with the reason."""
        self.equalized: list[str] = []
        self.smoothing: dict[str, Smoothing] = {}
        self.quantizes_attention = False

    def chosen(self) -> list[layers.Layer]:
        return [at for at in layers.find_layers(self.model) if at.name not in self.in_float]

    def config(self, moved: Collection[str] = ()) -> QuantizationConfig:
        measured = {
            name: seen
            for name, seen in self.channels.items()
            if name not in self.trained and seen.is_finite
        }
        return QuantizationConfig(
            tuple(layer.name for layer in self.chosen() if layer.name not in moved),
            self.ranges,
            self.excluded,
            {name: seen.total / seen.count for name, seen in measured.items()},
            self.smoothing,
            {name: seen.correlation for name, seen in measured.items()},
            self.quantizes_attention,
        )

    def simulated(self, config: QuantizationConfig) -> ir.Model:
        """Return a graph for ONNX Runtime that rounds to 8 bits wherever an engine may."""
        if not config.attention:
            return quantize(self.model, config, self.options.precision_mode)
        options = PassOptions(self.options.precision_mode, self.statistics.peaks, config)
        return passes.run([*targets.CANONICAL, attention.simulate_8_bits], self.model, options)

    def can_quantize_attention(self) -> bool:
        if not (self.chosen() and nodes_of(self.model, "Softmax")):
            return False
        config = QuantizationConfig((), {}, self.excluded, attention=True)
        options = PassOptions(self.options.precision_mode, self.statistics.peaks, config)
        return attention.simulate_8_bits(
            copy_of(passes.run(targets.CANONICAL, self.model, options)), options
        )

    def finish(self) -> Segment:
        """Return the segment with its graph variants. It is FP16 if nothing in it is quantized."""
        config = self.config()
        remake = functools.partial(
            precision.variants,
            self.model,
            self.options.precision_mode,
            peaks=self.statistics.peaks,
            config=config if config.layers else None,
        )
        variants = remake() | {"float": GraphVariant(self.segment.variants["float"].model)}
        weak = variants["weak"].model
        quantized = set(layers.quantized_matmuls(weak))
        reached = self.options.precision_mode
        if not config.layers:
            reached = "INT8" if any(n.op_type == "QuantizeLinear" for n in weak.graph) else "FP16"
        tensors = [name for name in placement.measured_tensors(self.model) if name in self.ranges]
        done = dataclasses.replace(
            self.segment, variants=variants, remake=remake, precision=reached, live_requests=0
        )
        return done.with_records(
            algorithm=self.options.range_algorithm if self.measured else None,
            calibrated_on=self.device,
            ranges={name: self.stated[name] for name in tensors},
            histograms={name: self._sketch(name) for name in tensors if name in self.measured},
            layers=tuple(
                LayerOutcome(
                    name_of(node),
                    node.metadata_props.get("tf_node", name_of(node)),
                    node.op_type,
                    self.work.get(name_of(node)),
                    node.name in quantized,
                    None if node.name in quantized else self.in_float.get(name_of(node), _NO_LAYER),
                )
                for node in self.model.graph
                if node.op_type in MATMUL_LIKE
            ),
            equalized=tuple(sorted(self.equalized)),
            smoothed=tuple(sorted(config.smoothing)),
            multiply_adds=sum(self.work.values()),
            quantized_multiply_adds=sum(self.work.get(name, 0) for name in quantized),
        )

    def _sketch(self, name: str) -> Sketch:
        whole = functools.reduce(operator.add, self.statistics.histograms(name)).rounded()
        counts = whole.linear(_REPORT_BINS) if whole.counts.size else np.zeros(_REPORT_BINS)
        return Sketch(whole.peak, tuple(math.ceil(count - 1e-6) for count in counts))
