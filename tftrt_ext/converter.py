"""The public class. It calls the stages in order, and holds none of their logic."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from tftrt_ext import calibration, options, report
from tftrt_ext.core.graph import TensorSpec
from tftrt_ext.core.segments import EngineOptions, Segment
from tftrt_ext.data import warmup as warmup_file
from tftrt_ext.data.sources import Data
from tftrt_ext.errors import InputError, StateError, TftrtWarning
from tftrt_ext.export import engines, writing
from tftrt_ext.measure.requests import Requests
from tftrt_ext.measure.staged import Staged
from tftrt_ext.options import TrtConversionParams
from tftrt_ext.partition import planning
from tftrt_ext.savedmodel import output
from tftrt_ext.savedmodel.source import Source
from tftrt_ext.tuning import race, strategies

PathLike = str | os.PathLike[str]


class TrtGraphConverterV2:
    """Replaces the supported subgraphs of a SavedModel with TensorRT engines.

    Call `convert()`, then `build()` with data, then `save()`. The positional arguments are
    TF-TRT's. docs/api.md describes every argument.
    """

    def __init__(
        self,
        input_saved_model_dir: PathLike | None = None,
        input_saved_model_tags: str | Iterable[str] | None = None,
        input_saved_model_signature_key: str | Sequence[str] | None = None,
        use_dynamic_shape: bool | None = None,
        dynamic_shape_profile_strategy: str | None = None,
        max_workspace_size_bytes: int = options.DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
        precision_mode: str = "FP32",
        minimum_segment_size: int = 3,
        maximum_cached_engines: int = 1,
        use_calibration: bool = True,
        allow_build_at_runtime: bool = True,
        conversion_params: TrtConversionParams | None = None,
        *,
        max_profiles: int = 8,
        calibration_algorithm: str | None = None,
        calibration_cache: PathLike | IO[Any] | None = None,
        live_calibration_requests: int = 0,
        max_error: float | None = None,
        error_metric: Callable[..., float] | None = None,
        keep_float: Sequence[str] = (),
        require_full_conversion: bool = False,
        never_slower: bool = False,
        backend: str | None = None,
        optimization_level: int = 3,
        timing_cache: PathLike | None = None,
        hardware_compatible: bool = False,
        version_compatible: bool = False,
    ) -> None:
        params = conversion_params or TrtConversionParams(
            max_workspace_size_bytes,
            precision_mode,
            minimum_segment_size,
            maximum_cached_engines,
            use_calibration,
            allow_build_at_runtime,
        )
        self._settings = calibration.Settings(
            params.precision_mode,
            bool(params.use_calibration),
            calibration_algorithm,
            calibration_cache,
            live_calibration_requests,
            max_error,
            error_metric,
            keep_float,
        )
        self._strategy = strategies.select(use_dynamic_shape, dynamic_shape_profile_strategy)
        self._max_profiles = options.whole_number("max_profiles", max_profiles, 1)
        self._engine_options = EngineOptions(
            bool(params.allow_build_at_runtime),
            options.whole_number("maximum_cached_engines", params.maximum_cached_engines, 0),
            self._strategy == strategies.BATCH_ONLY,
            options.workspace_bytes(params.max_workspace_size_bytes),
            options.whole_number("optimization_level", optimization_level, 0, 5),
            bool(hardware_compatible),
            bool(version_compatible),
        )
        self._minimum_segment_size = options.whole_number(
            "minimum_segment_size", params.minimum_segment_size, -1
        )
        self._require_full = require_full_conversion
        self._never_slower = never_slower
        self._backend = engines.check_backend(backend)
        self._timing_cache = timing_cache

        if input_saved_model_dir is None:
            raise InputError("input_saved_model_dir is required: the folder of a SavedModel.")
        self._source = Source(input_saved_model_dir, input_saved_model_tags)
        self._signatures = self._source.choose_signatures(input_saved_model_signature_key)
        self._planned: planning.ModelPlan | None = None
        self._staged: Staged | None = None
        self._requests = Requests()
        self._calibration_data: Data | None = None
        self._is_ready = False
        """Whether the staged segments are in the precision that was asked for."""

    def convert(self, calibration_input_fn: Any = None) -> ConvertedFunction:
        """Replace segments with engine nodes, and return the converted signature."""
        if self._staged is not None:
            raise StateError("convert() was already called. Make a new converter to start again.")
        plan = self._plan()
        data = self._data(calibration_input_fn, "calibration_input_fn")
        self._staged = Staged(plan, plan.segments)
        self._calibration_data = data
        if data is not None and self._strategy == strategies.BATCH_ONLY:
            try:  # TF-TRT calibrates here in this mode, so its scripts may never call build().
                self._prepare(data, data)
            except BaseException:
                self._staged = self._calibration_data = None
                data.close()
                raise
        report.log_conversion(self._staged.plan)
        return ConvertedFunction(self)

    def build(self, input_fn: Any = None, calibration_input_fn: Any = None) -> None:
        """Collect profiles, then calibrate, then build an engine for each profile.

        Either argument alone serves for both shapes and calibration, except that calibration data
        given to `convert()` wins over `input_fn`.
        """
        self._converted("build")
        with contextlib.ExitStack() as stack:
            for_shapes = self._data(input_fn, "input_fn", stack)
            for_ranges = self._data(calibration_input_fn, "calibration_input_fn", stack)
            for_ranges = for_ranges or self._calibration_data or for_shapes
            self._prepare(for_shapes or for_ranges, for_ranges, with_plans=True)

    def save(
        self,
        output_saved_model_dir: PathLike,
        save_gpu_specific_engines: bool = True,
        options: object = None,
        *,
        warmup: bool = False,
    ) -> None:
        """Write the converted SavedModel, atomically. `options` is accepted, and has no effect."""
        self._converted("save")
        destination = Path(os.fsdecode(output_saved_model_dir))
        output.check_destination(destination, self._source.folder)
        staged = self._finished()
        if not self._is_ready:
            raise StateError(
                f"{self._settings.precision} needs calibration data. "
                "Call build(calibration_input_fn) before save()."
            )
        if self._require_full:
            report.require_complete(staged.plan)
        segments = staged.segments
        requests = self._requests.for_each_profile(segments)
        if segments and not requests and (warmup or self._never_slower):
            wish = "warmup" if warmup else "never_slower"
            raise StateError(f"{wish} needs requests. Call build() with data before save().")
        if not save_gpu_specific_engines:
            segments = tuple(dataclasses.replace(segment, plans=()) for segment in segments)
        with output.atomic_folder(destination) as folder:
            writing.save(staged.plan, segments, folder)
            report.write(self._report(segments), folder)
            if warmup and requests:
                warmup_file.add(folder, requests)

    def summary(
        self,
        line_length: int = 160,
        detailed: bool = True,
        print_fn: Callable[[str], object] | None = None,
    ) -> None:
        """Print the engine nodes, their profiles and plans, and what stayed out and why."""
        self._converted("summary")
        for line in report.text(self._report(), line_length, detailed=detailed):
            (print_fn or print)(line)

    def _report(self, segments: Sequence[Segment] = ()) -> report.Report:
        staged, shapes = self._finished(), self._requests.typical_shapes()
        return report.describe(staged.plan, segments or staged.segments, shapes)

    def _inputs(self) -> dict[str, dict[str, TensorSpec]]:
        return {key: self._source.inputs(key) for key in self._signatures}

    def _needs_calibration(self) -> bool:
        segments = self._converted("save").segments
        return not self._is_ready and calibration.needs_data(segments, self._settings)

    def _build_on_made_up(self, requests: Any) -> None:
        """As `build()`, but no 8-bit range comes from these values."""
        with contextlib.ExitStack() as stack:
            data = self._data(requests, "input_fn", stack)
            self._prepare(data, None if self._settings.quantizes else data, with_plans=True)

    def _has_cached_shapes(self) -> bool:
        return bool(calibration.cached_shapes(self._converted("build").segments, self._settings))

    def _converted(self, method: str) -> Staged:
        if self._staged is None:
            raise StateError(f"Call convert() before {method}().")
        return self._staged

    def _finished(self) -> Staged:
        """The model with all that can be done to it without data."""
        if not self._is_ready and not self._needs_calibration():
            self._prepare(None, None)
        return self._converted("save")

    def _data(
        self, source: Any, name: str, stack: contextlib.ExitStack | None = None
    ) -> Data | None:
        if source is None:
            return None
        data = Data(source, self._inputs(), default=self._signatures[0], name=name)
        return stack.enter_context(data) if stack else data

    def _plan(self, data: Data | None = None) -> planning.ModelPlan:
        ranks = planning.open_ranks(self._source, self._signatures, data or ())
        if self._planned is not None and ranks == self._planned.ranks:
            return self._planned
        policy = planning.Policy(
            self._minimum_segment_size,
            # In TF-TRT, a minimum_segment_size of -1 turns conversion off.
            options.most_engines() if self._minimum_segment_size >= 0 else 0,
            options.denied_ops(),
            self._engine_options,
            self._settings.precision,
        )
        plan = planning.plan_model(self._source, self._signatures, policy, ranks)
        plan = calibration.identify(plan, self._settings)
        awaits_ranks = data is None and planning.open_inputs(self._source, self._signatures)
        if self._require_full and not awaits_ranks:
            report.require_complete(plan)
        if not plan.segments and not awaits_ranks:
            message = "Nothing could be converted, so the model is unchanged. summary() says why."
            warnings.warn(message, TftrtWarning, stacklevel=3)
        self._planned = plan
        return plan

    def _prepare(
        self,
        for_shapes: Data | None,
        for_ranges: Data | None,
        *,
        with_plans: bool = False,
    ) -> None:
        """Profiles, then precision, then plans. A failure leaves the converter as it was."""
        plan, settings, requests = self._plan(for_shapes), self._settings, Requests()
        with Staged(plan, plan.segments) as watched:
            segments: Sequence[Segment] = plan.segments
            if for_shapes is not None:
                seen = calibration.collect_shapes(requests.watch(watched), segments, for_shapes)
            elif (seen := calibration.cached_shapes(segments, settings) or {}) == {} and with_plans:
                raise InputError(
                    "build() needs data to see shapes in. Pass input_fn or calibration_input_fn."
                )
            segments = [
                strategies.with_profiles(
                    s, seen.get(s.name, {}), self._strategy, self._max_profiles
                )
                for s in segments
            ]
            segments = calibration.apply(watched, segments, for_ranges, seen, settings)
        if with_plans:
            engines.warn_of_unreached(segments, quantized=settings.quantizes)
            segments = engines.with_plans(
                segments,
                backend=self._backend,
                timing_cache=self._timing_cache,
                must_build=self._require_full,
            )
            if self._never_slower:
                plan, segments = race.keep_winners(plan, segments, requests)
        self._staged, self._requests, self._is_ready = Staged(plan, segments), requests, True


class ConvertedFunction:
    """The converted signature, as it stands when it is called: `build()` changes what it runs.

    Other attributes, such as `structured_outputs`, are those of the `ConcreteFunction`.
    """

    def __init__(self, converter: TrtGraphConverterV2) -> None:
        self._converter = converter

    def _function(self) -> Any:
        return self._converter._finished().function(self._converter._signatures[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = self._converter._source.inputs(self._converter._signatures[0])
        if len(args) > len(names):
            raise TypeError(f"The signature takes {list(names)}, but got {len(args)} arguments.")
        return self._function()(**dict(zip(names, args, strict=False)), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._function(), name)
