"""Hold one conversion's state between the calls of the converter or of the command line."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from tftrt_ext import calibration, pipeline, report
from tftrt_ext.build import writing
from tftrt_ext.calibration import loop_growth
from tftrt_ext.core.graph import TensorSpec
from tftrt_ext.core.options import BATCH_ONLY, Options
from tftrt_ext.data.sources import Data
from tftrt_ext.errors import InputError, StateError, warn
from tftrt_ext.evaluation import warmup_requests
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.evaluation.staged import Staged
from tftrt_ext.like import Earlier
from tftrt_ext.partition import partitioner
from tftrt_ext.partition.model import PartitionedModel, idle_patterns, written_weights
from tftrt_ext.report import shares
from tftrt_ext.savedmodel.io.destination import ModelDestination
from tftrt_ext.savedmodel.io.source import Source


class Conversion:
    """Carry a model through conversion. A call that fails leaves the conversion as it was."""

    def __init__(
        self, source: Source, signatures: Any, options: Options, earlier: Earlier | None = None
    ) -> None:
        self.source, self.options, self._earlier = source, options, earlier
        self.signatures = tuple(source.choose_signatures(signatures))
        self.shapes, self.ranges = Recording(), Recording()
        """The last build recorded these from its data for shapes, and its data for ranges."""
        self._partitioned: PartitionedModel | None = None
        """Each build starts from this model, which is in float and has no profiles."""
        self._staged: Staged | None = None
        self._calibration_data: Data | None = None
        self._is_ready = False
        """The staged segments are in the precision that was asked for."""

    def convert(self, calibration_input_fn: Any = None) -> None:
        if self._staged is not None:
            raise StateError("convert() was already called. Make a new converter to start again.")
        partitioned = self._partition()
        with contextlib.ExitStack() as on_failure:
            data = self.data(calibration_input_fn, "calibration_input_fn", on_failure)
            # TF-TRT calibrates here in this mode, so its scripts may never call build().
            if data and self.options.dynamic_shape_profile_strategy == BATCH_ONLY:
                self._run(data, data, with_plans=self.options.is_auto)
            on_failure.pop_all()
        self._staged, self._calibration_data = self._staged or Staged(partitioned), data
        report.log_conversion(self._staged.partitioned)

    def build(
        self, shapes: Any = None, ranges: Any = None, *, made_up: bool = False, is_cut: bool = False
    ) -> None:
        """Run the pipeline. If the values of `shapes` are `made_up`, they give no 8-bit range.

        Data that `is_cut` was cut into batches by the caller, so ranges start at a batch of one.
        """
        self.staged("build")
        with contextlib.ExitStack() as stack:
            for_ranges = self.data(ranges, "calibration_input_fn", stack) or self._calibration_data
            for_shapes = None if shapes is ranges else self.data(shapes, "input_fn", stack)
            if for_shapes:
                for_shapes.is_made_up = made_up
            if for_ranges:
                for_ranges.is_cut |= is_cut
            if not (made_up and self.options.quantizes):
                for_ranges = for_ranges or for_shapes
            if not (for_shapes or for_ranges or self.has_stored_shapes()):
                raise InputError(
                    "build() needs data to see shapes in. Pass input_fn or calibration_input_fn."
                )
            self._run(for_shapes or for_ranges, for_ranges, with_plans=True)

    def save(self, destination: Path, *, plans: bool, warmup: bool) -> None:
        self.staged("save")
        target, cache = ModelDestination(destination), self.options.calibration_cache
        target.check(self.source.folder, [cache and cache.file, self.options.timing_cache])
        with target.writing(self.source.privacy) as folder:
            self.write(folder, plans=plans, warmup=warmup)

    def write(self, folder: Path, *, plans: bool, warmup: bool) -> None:
        """Fill an empty folder, which the caller then commits to its destination."""
        partitioned = self.finished().partitioned
        if not self._is_ready:
            raise StateError(
                f"{self.options.precision_mode} needs calibration data. "
                "Call build(calibration_input_fn) before save()."
            )
        if self.options.require_full_conversion:
            report.require_complete(partitioned)
        requests = self.shapes.for_each_profile(partitioned.segments)
        if partitioned.segments and not requests and (warmup or self.options.never_slower):
            wish = "warmup" if warmup else "never_slower"
            raise StateError(f"{wish} needs requests. Call build() with data before save().")
        if not plans:
            partitioned = replace(
                partitioned, segments=tuple(replace(s, plans=()) for s in partitioned.segments)
            )
        described = report.describe(partitioned, self.shapes)
        shares.check(described, self.options.min_work_share)
        writing.save(partitioned, folder)
        report.write(described, folder)
        if warmup and requests:
            warmup_requests.add(folder, partitioned, self.shapes)

    def describe(self) -> report.Report:
        self.staged("summary")
        return report.describe(self.finished().partitioned, self.shapes)

    def inputs(self) -> dict[str, dict[str, TensorSpec]]:
        return {key: self.source.inputs(key) for key in self.signatures}

    def needs_calibration(self) -> bool:
        segments = self.staged("save").partitioned.segments
        races = self.options.is_auto and bool(segments)
        return not self._is_ready and (races or calibration.needs_data(segments, self.options))

    @property
    def is_held_out(self) -> bool | None:
        """Say whether calibration never saw the test batches. It is None with no calibration."""
        records = [segment.records for segment in self.staged("save").partitioned.segments]
        if not (self.ranges and any(each.layers for each in records)):
            return None
        is_cached = any(each.algorithm and not each.calibrated_on for each in records)
        return self.ranges.is_held_out and not is_cached

    def has_stored_shapes(self) -> bool:
        """Say whether an earlier conversion or a cache gives shapes, so that data need not."""
        return bool(
            self._earlier or calibration.cached_shapes(self._partition().segments, self.options)
        )

    def staged(self, method: str) -> Staged:
        if self._staged is None:
            raise StateError(f"Call convert() before {method}().")
        return self._staged

    def finished(self) -> Staged:
        """Return the model with all that can be done to it without data."""
        if not self._is_ready and not self.needs_calibration():
            self._run(None, None, with_plans=False)
        return self.staged("save")

    def data(self, source: Any, name: str, stack: contextlib.ExitStack) -> Data | None:
        if source is None:
            return None
        return stack.enter_context(Data(source, self.inputs(), name=name))

    def _run(self, for_shapes: Data | None, for_ranges: Data | None, *, with_plans: bool) -> None:
        model = self._partition(for_shapes)
        if self.options.is_auto and model.segments and not for_shapes:
            raise InputError("AUTO needs data to time. Pass calibration_input_fn to build().")
        try:
            model, self.shapes, self.ranges = pipeline.run(
                model, self.options, for_shapes, for_ranges, with_plans=with_plans
            )
        except pipeline.LeaveOut as found:
            left_out = {**self.options.left_out, **found.args[0]}
            self.options, self._partitioned = replace(self.options, left_out=left_out), None
            return self._run(for_shapes, for_ranges, with_plans=with_plans)
        self._staged, self._is_ready = Staged(model), True

    def _partition(self, data: Data | None = None) -> PartitionedModel:
        """Partition the model, again only if the data gives ranks that its inputs leave open."""
        options = self.options
        ranks = partitioner.open_ranks(self.source, self.signatures, data or ())
        if self._partitioned is not None and ranks == self._partitioned.ranks:
            return self._partitioned
        model = partitioner.partition_model(self.source, self.signatures, options, ranks)
        is_final = data or not partitioner.open_inputs(self.source, self.signatures)
        model = calibration.identify(model, options)
        model = loop_growth.mark(model) if options.quantizes else model
        model = self._earlier.matched(model, options) if self._earlier and is_final else model
        idle = idle_patterns(model, options.keep_in_tensorflow)
        for pattern in idle if self._partitioned is None else ():
            warn(
                f"keep_in_tensorflow: {pattern!r} matches no node's name or op type. "
                "A pattern must match a whole name, as '*/dense_1/*' does."
            )
        written = written_weights(model) if options.quantizes else ()
        if written and self._partitioned is None:
            warn(
                f"{len(written)} layer(s), such as {written[0]}, get no 8 bits, since a function "
                "of the model may write their weights. To serve it without its training "
                "functions, pass drop_other_signatures=True."
            )
        if is_final:
            if options.require_full_conversion:
                report.require_complete(model)
            if not model.segments:
                warn("Nothing could be converted, so the model is unchanged. summary() says why.")
        self._partitioned = model
        return model
