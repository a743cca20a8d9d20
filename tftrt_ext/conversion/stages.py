"""Call the stages in order. The converter and the command line both work through this."""

from __future__ import annotations

import contextlib
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tftrt_ext import calibration, options, report
from tftrt_ext.core.graph import TensorSpec
from tftrt_ext.core.segments import EngineOptions, Segment
from tftrt_ext.data import warmup as warmup_file
from tftrt_ext.data.sources import Data
from tftrt_ext.errors import InputError, StateError, TftrtWarning
from tftrt_ext.export import engines, writing
from tftrt_ext.measure.requests import Requests, SeenShapes
from tftrt_ext.measure.staged import Staged
from tftrt_ext.partition import planning
from tftrt_ext.savedmodel import output
from tftrt_ext.savedmodel.source import Source
from tftrt_ext.tuning import race, sizes, strategies


@dataclass(kw_only=True, eq=False)
class Conversion:
    source: Source
    signatures: tuple[str, ...]
    settings: calibration.Settings
    strategy: str
    max_profiles: int
    engine_options: EngineOptions
    minimum_segment_size: int
    size_is_given: bool
    require_full: bool
    never_slower: bool
    backend: str | None
    timing_cache: str | os.PathLike[str] | None
    headroom: bool = True
    """Whether profiles may reach beyond the shapes that were seen."""

    _planned: planning.ModelPlan | None = None
    """In float, with no profiles. Each build starts from it."""
    _staged: Staged | None = None
    _requests: Requests = field(default_factory=Requests)
    _calibration_data: Data | None = None
    _is_ready: bool = False
    """Whether the staged segments are in the precision that was asked for."""

    def convert(self, calibration_input_fn: Any = None) -> None:
        if self._staged is not None:
            raise StateError("convert() was already called. Make a new converter to start again.")
        plan = self._plan()
        data = self.data(calibration_input_fn, "calibration_input_fn")
        self._staged, self._calibration_data = Staged(plan), data
        if data is not None and self.strategy == strategies.BATCH_ONLY:
            try:  # TF-TRT calibrates here in this mode, so its scripts may never call build().
                self._prepare(data, data)
            except BaseException:
                self._staged = self._calibration_data = None
                data.close()
                raise
        report.log_conversion(self._staged.plan)

    def build(self, shapes: Any = None, ranges: Any = None, *, made_up: bool = False) -> None:
        """No 8-bit range comes from values that are `made_up`."""
        self.staged("build")
        with contextlib.ExitStack() as stack:
            for_shapes = self.data(shapes, "input_fn", stack)
            for_ranges = self.data(ranges, "calibration_input_fn", stack) or self._calibration_data
            if not (made_up and self.settings.quantizes):
                for_ranges = for_ranges or for_shapes
            self._prepare(for_shapes or for_ranges, for_ranges, with_plans=True, made_up=made_up)

    def save(self, destination: Path, *, plans: bool, warmup: bool) -> None:
        self.staged("save")
        output.check_destination(destination, self.source.folder)
        plan = self.finished().plan
        if not self._is_ready:
            raise StateError(
                f"{self.settings.precision} needs calibration data. "
                "Call build(calibration_input_fn) before save()."
            )
        if self.require_full:
            report.require_complete(plan)
        requests = self._requests.for_each_profile(plan.segments)
        if plan.segments and not requests and (warmup or self.never_slower):
            wish = "warmup" if warmup else "never_slower"
            raise StateError(f"{wish} needs requests. Call build() with data before save().")
        if not plans:
            plan = replace(plan, segments=tuple(replace(s, plans=()) for s in plan.segments))
        with output.atomic_folder(destination) as folder:
            writing.save(plan, folder)
            report.write(report.describe(plan, self._requests.typical_shapes()), folder)
            if warmup and requests:
                warmup_file.add(folder, requests)

    def describe(self) -> report.Report:
        self.staged("summary")
        return report.describe(self.finished().plan, self._requests.typical_shapes())

    def inputs(self) -> dict[str, dict[str, TensorSpec]]:
        return {key: self.source.inputs(key) for key in self.signatures}

    def needs_calibration(self) -> bool:
        segments = self.staged("save").plan.segments
        return not self._is_ready and calibration.needs_data(segments, self.settings)

    def cached_shapes(self) -> SeenShapes:
        return calibration.cached_shapes(self._plan().segments, self.settings) or {}

    def staged(self, method: str) -> Staged:
        if self._staged is None:
            raise StateError(f"Call convert() before {method}().")
        return self._staged

    def finished(self) -> Staged:
        """The model with all that can be done to it without data."""
        if not self._is_ready and not self.needs_calibration():
            self._prepare(None, None)
        return self.staged("save")

    def data(
        self, source: Any, name: str, stack: contextlib.ExitStack | None = None
    ) -> Data | None:
        if source is None:
            return None
        data = Data(source, self.inputs(), name=name)
        return stack.enter_context(data) if stack else data

    def _plan(self, data: Data | None = None) -> planning.ModelPlan:
        ranks = planning.open_ranks(self.source, self.signatures, data or ())
        if self._planned is not None and ranks == self._planned.ranks:
            return self._planned
        policy = planning.Policy(
            self.minimum_segment_size,
            # In TF-TRT, a minimum_segment_size of -1 turns conversion off.
            options.most_engines() if self.minimum_segment_size >= 0 else 0,
            options.denied_ops(),
            self.engine_options,
            self.settings.precision,
            thrifty=not (self.size_is_given or self.require_full),
            settles=not self.require_full,
        )
        plan = planning.plan_model(self.source, self.signatures, policy, ranks)
        plan = calibration.identify(plan, self.settings)
        awaits_ranks = data is None and planning.open_inputs(self.source, self.signatures)
        if self.require_full and not awaits_ranks:
            report.require_complete(plan)
        if not plan.segments and not awaits_ranks:
            message = "Nothing could be converted, so the model is unchanged. summary() says why."
            warnings.warn(message, TftrtWarning, stacklevel=4)
        self._planned = plan
        return plan

    def _prepare(
        self,
        for_shapes: Data | None,
        for_ranges: Data | None,
        *,
        with_plans: bool = False,
        made_up: bool = False,
    ) -> None:
        """Profiles, then precision, then plans. A failure leaves the conversion as it was."""
        plan, settings, requests = self._plan(for_shapes), self.settings, Requests()
        with Staged(plan) as staged:
            if for_shapes is not None:
                seen = requests.collect(staged, plan.segments, for_shapes)
            elif not (seen := self.cached_shapes()) and with_plans:
                raise InputError(
                    "build() needs data to see shapes in. Pass input_fn or calibration_input_fn."
                )
            segments = [
                sizes.with_equal_sizes(plan, s, seen.get(s.name, {}), eight_bits=settings.quantizes)
                for s in plan.segments
            ]
            segments = [self._with_profiles(segment, seen) for segment in segments]
            segments = calibration.apply(
                staged, segments, for_ranges, seen, settings, made_up=made_up
            )
        if with_plans:
            engines.warn_of_unreached(segments, quantized=settings.quantizes)
            segments = engines.with_plans(
                segments,
                backend=self.backend,
                timing_cache=self.timing_cache,
                must_build=self.require_full,
                # Only the builder knows for certain which unseen shapes a graph accepts.
                second_try=lambda segment: self._with_profiles(segment, seen, headroom=False),
            )
        plan = replace(plan, segments=tuple(segments))
        if with_plans and self.never_slower:
            plan = race.keep_winners(plan, requests)
        self._staged, self._requests, self._is_ready = Staged(plan), requests, True

    def _with_profiles(self, segment: Segment, seen: SeenShapes, headroom: bool = True) -> Segment:
        shapes: strategies.Seen = seen.get(segment.name, {})
        return strategies.with_profiles(
            segment, shapes, self.strategy, self.max_profiles, headroom=headroom and self.headroom
        )
