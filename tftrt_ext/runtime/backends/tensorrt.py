"""Drive TensorRT and TensorRT-RTX through their Python bindings. ops/tensorrt/ is the C++ twin."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import threading
from typing import Any

import ml_dtypes
import numpy as np

from tftrt_ext.bundle import plan_compression
from tftrt_ext.runtime.backends import refit, tensorrt_8
from tftrt_ext.runtime.backends.interface import (
    ONNX_TYPES,
    BackendError,
    Received,
    Spec,
    Tensor,
    items,
    keep_forever,
    view,
)

_TYPES = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}
_MISMATCH = "the inputs' shapes do not go together"


class _Errors(threading.local):
    """Hold what TensorRT has logged on this thread. It has one logger for the whole process."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.last_warning = ""

    def clear(self) -> None:
        self.messages.clear()
        self.last_warning = ""

    def require(self, result: Any, what: str) -> Any:
        if result is None or result is False:
            raise BackendError("; ".join([what, *self.messages]))
        return result


_errors = _Errors()


def _logger(trt: Any) -> Any:
    verbose = os.environ.get("TFTRT_EXT_TENSORRT_LOG", "").lower() in ("1", "true", "yes", "on")
    error, info = int(trt.ILogger.Severity.ERROR), int(trt.ILogger.Severity.INFO)

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if verbose and int(severity) <= info:
                print("tftrt_ext: TensorRT:", message, file=sys.stderr)
            # TensorRT 8.6 reports that it cannot reuse a part of the timing cache, and builds on.
            is_noise = "myelinCache.h" in message or "timing cache will not" in message
            if int(severity) <= error and not is_noise and len(_errors.messages) < 16:
                _errors.messages.append(message)
            elif severity == trt.ILogger.Severity.WARNING:
                _errors.last_warning = message

    return Logger()


def _allocator(trt: Any, spec: Spec) -> Any:
    """Take memory from TensorFlow's pool, which as a rule holds nearly all that the GPU has."""
    device = spec.device
    # A function that is read from the structure would point into it, and the structure goes.
    allocate, deallocate = (
        type(function)(ctypes.cast(function, ctypes.c_void_p).value)
        for function in (spec.allocate, spec.deallocate)
    )
    base: Any = getattr(trt, "IGpuAsyncAllocator", trt.IGpuAllocator)

    class Allocator(base):
        def allocate(self, size: int, *_: Any) -> int:
            return allocate(device, size) or 0

        def deallocate(self, memory: int, stream: int = 0) -> bool:
            deallocate(device, memory, stream)
            return True

        def reallocate(self, *_: Any) -> int:
            # 0 declines. Left out, it is remembered as missing under the address of its name,
            # which the bindings then reuse for the names of the other methods.
            return 0

        allocate_async = allocate
        deallocate_async = free = deallocate

    return Allocator()


def _monitor(trt: Any, cancelled: Any) -> Any:
    """Make the object through which the builder learns that it should stop."""

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, *_: Any) -> None:
            pass

        phase_finish = phase_start

        def step_complete(self, *_: Any) -> bool:
            return not cancelled[0]

    return Monitor()


class TensorRt:
    on_gpu = True
    runs_to_learn_shapes = False

    def __init__(self, name: str) -> None:
        self.trt = trt = importlib.import_module(name.replace("-", "_"))
        self.name = name
        self.version: str = trt.__version__
        self.portable_plans = name == "tensorrt-rtx"
        number = tuple(int(part) for part in self.version.split(".")[:2])
        if not self.portable_plans and number < (8, 6):
            raise BackendError(f"TensorRT {self.version} is too old. Install 8.6 or later")
        self.strongly_typed = self.has_int64 = self.portable_plans or number >= (10, 0)
        # The parser's op came with this layer, in TensorRT 10.14.
        self.has_attention = hasattr(trt, "IAttention")
        self._logger = _logger(trt)
        self._idle_builders: dict[int | None, list[Any]] = {}
        self._runtimes: dict[tuple[int, int], Any] = {}
        # Creating or destroying a builder or a runtime holds the GIL while it waits for a lock in
        # TensorRT, whose owner may need the GIL to log. So they are made one at a time, and kept.
        self._creation_lock = threading.Lock()
        self._timings_lock = threading.Lock()

    def _create(self, kind: Any, spec: Spec) -> Any:
        try:
            created = kind(self._logger)
        except TypeError:  # What the bindings make of a null pointer. The reason is in the log.
            created = None
            if not _errors.messages:  # TensorRT 8.6 only warns that CUDA did not start.
                _errors.messages.append(_errors.last_warning)
        _errors.require(created, f"TensorRT cannot create its {kind.__name__.lower()}")
        keep_forever(created)
        if spec.device:
            created.gpu_allocator = allocator = _allocator(self.trt, spec)
            keep_forever(allocator)
        return created

    def build(self, spec: Spec) -> Any:
        _errors.clear()
        with self._creation_lock:
            idle = self._idle_builders.setdefault(spec.device, [])
            builder = idle.pop() if idle else self._create(self.trt.Builder, spec)
        try:
            return self._build(builder, spec)
        finally:
            idle.append(builder)

    def _build(self, builder: Any, spec: Spec) -> Any:
        trt = self.trt
        typing = "STRONGLY_TYPED" if self.strongly_typed else "EXPLICIT_BATCH"
        network = builder.create_network(
            1 << int(getattr(trt.NetworkDefinitionCreationFlag, typing))
        )
        parser = trt.OnnxParser(network, self._logger)  # It owns weights until the build ends.
        _parse(parser, spec)

        config = builder.create_builder_config()
        self._configure(config, spec)
        if spec.cancelled and self.strongly_typed:
            config.progress_monitor = monitor = _monitor(trt, spec.cancelled)  # noqa: F841
        if not self.strongly_typed:
            nodes = {name.decode() for name in items(spec.float32_nodes, spec.float32_node_count)}
            halves = {name.decode() for name in items(spec.float16_nodes, spec.float16_node_count)}
            tensorrt_8.configure(trt, network, config, spec.precision.decode(), nodes, halves)
        for index in range(spec.profile_count if network.num_inputs else 0):
            profile = builder.create_optimization_profile()
            _fill_profile(profile, index, network, spec)
            _errors.require(config.add_optimization_profile(profile) >= 0, "the profile is invalid")
        # TensorRT-RTX times nothing: it chooses its kernels when a plan is loaded.
        stored = _read_timings(spec)
        timings = None if self.portable_plans else _use_timings(config, stored)

        plan = builder.build_serialized_network(network, config)
        _errors.require(plan, "TensorRT cannot build the engine")
        if timings is not None:
            with self._timings_lock:
                _write_timings(timings, stored, config, spec)
        return plan

    def _configure(self, config: Any, spec: Spec) -> None:
        trt = self.trt
        if not spec.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)  # It is set by default.
        config.builder_optimization_level = spec.optimization_level
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if spec.workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, spec.workspace_bytes)
        if spec.hardware_compatible and not self.portable_plans:
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        elif spec.same_compute_capability and not self.portable_plans:
            level = trt.HardwareCompatibilityLevel.SAME_COMPUTE_CAPABILITY
            config.hardware_compatibility_level = level
        # Without it, a small request needs as much scratch memory as its profile's largest.
        if resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None):
            config.set_preview_feature(resize, True)
        if spec.version_compatible and not self.portable_plans:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if spec.refittable:
            config.set_flag(trt.BuilderFlag.REFIT)
            if self.strongly_typed:
                config.set_flag(trt.BuilderFlag.STRIP_PLAN)

    def refit(self, spec: Spec, plan: np.ndarray) -> Any:
        engine = self._deserialize(spec, plan)
        self._refit(engine, spec)
        # A stripped plan stays as it is, now that it is known to take these weights.
        return plan if self.strongly_typed else engine.serialize()

    def _refit(self, engine: Any, spec: Spec) -> None:
        try:
            with self._creation_lock:
                refit.refit_engine(self.trt, self._logger, engine, spec)
        except BackendError as error:
            _errors.require(False, str(error))

    def _deserialize(self, spec: Spec, plan: np.ndarray) -> Any:
        trt = self.trt
        _errors.clear()
        key = spec.device, spec.version_compatible
        with self._creation_lock:
            if key not in self._runtimes:
                self._runtimes[key] = self._create(trt.Runtime, spec)
                # A version-compatible plan carries the runtime that it was built with.
                self._runtimes[key].engine_host_code_allowed = bool(spec.version_compatible)
        runtime = self._runtimes[key]
        engine = runtime.deserialize_cuda_engine(plan_compression.expanded(_lent(plan)))
        return _errors.require(engine, "TensorRT cannot load the plan")

    def load(self, spec: Spec, plan: np.ndarray) -> _TensorRtEngine:
        trt, engine = self.trt, self._deserialize(spec, plan)
        if spec.refittable and self.strongly_typed and engine.refittable:
            self._refit(engine, spec)
        names = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
        for tensor in items(spec.inputs, spec.input_count) + items(spec.outputs, spec.output_count):
            name = tensor.name
            found = name in names and len(engine.get_tensor_shape(name)) == tensor.rank
            _errors.require(found, f"the engine has no {name} of rank {tensor.rank}")
            tensor.dtype = ONNX_TYPES[np.dtype(_TYPES[engine.get_tensor_dtype(name).name])]
            tensor.on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        return _TensorRtEngine(self, engine, spec.stream)


def _lent(data: Any) -> memoryview:
    """Wrap data in a view, since some bindings ask for a buffer after they release the GIL.

    An array would then allocate, which crashes Python 3.12. A view has nothing left to do.
    """
    return memoryview(data)


def _parse(parser: Any, spec: Spec) -> None:
    model, path = _lent(view(spec.model, spec.model_size)), spec.model_path.decode()
    # Later parsers read weights where they are. Earlier ones open the bundle as external data.
    if hasattr(parser, "load_initializer"):
        parsed = (
            parser.load_model_proto(model, path)
            and all(
                parser.load_initializer(weight.name, weight.data, weight.array().nbytes)
                for weight in items(spec.weights, spec.weight_count)
            )
            and parser.parse_model_proto()
        )
    else:
        parsed = parser.parse(model, path)
    errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
    _errors.require(parsed, "; ".join(["TensorRT cannot parse the graph", *errors]))


def _fill_profile(profile: Any, index: int, network: Any, spec: Spec) -> None:
    positions = {spec.inputs[at].name: at for at in range(spec.input_count)}
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = tensor.name
        at = _errors.require(positions.get(name), f"the segment has no input {name}")
        given, limits = spec.inputs[at], spec.ranges[index * spec.input_count + at]
        bounds = [items(bound, limits.count) for bound in (limits.min, limits.opt, limits.max)]
        if tensor.is_shape_tensor:
            problem = f"the values of {name} decide a shape, but it is no shape input"
            _errors.require(bool(given.is_shape), problem)
            profile.set_shape_input(name, *bounds)
        elif not given.is_shape and given.rank:
            profile.set_shape(name, *bounds)


def _read_timings(spec: Spec) -> bytes:
    received = Received()
    spec.read_timings(spec.timings, received)
    return received.data


def _use_timings(config: Any, stored: bytes) -> Any:
    timings = config.create_timing_cache(_lent(stored))
    if timings is None or not config.set_timing_cache(timings, False):  # They are another GPU's.
        timings = config.create_timing_cache(_lent(b""))
        config.set_timing_cache(timings, False)
        _errors.clear()
    return timings


def _write_timings(timings: Any, started_from: bytes, config: Any, spec: Spec) -> None:
    """Store the timings, with any that other builds have stored in the meantime."""
    stored = _read_timings(spec)
    latest = None if stored == started_from else config.create_timing_cache(_lent(stored))
    if latest is not None:
        timings.combine(latest, False)
    data = np.frombuffer(timings.serialize(), np.uint8)
    spec.write_timings(spec.timings, data.ctypes.data, data.size)


class _TensorRtEngine:
    def __init__(self, backend: TensorRt, engine: Any, stream: int) -> None:
        self.backend = backend
        self.engine = engine
        self._stream = stream
        self._lock = threading.Lock()

    def create_context(self, profile: int) -> _TensorRtContext:
        trt = self.backend.trt
        _errors.clear()
        with self._lock:
            if self.backend.strongly_typed:
                strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
                context = self.engine.create_execution_context(strategy)
            else:
                context = self.engine.create_execution_context_without_device_memory()
            _errors.require(context, "TensorRT cannot create an execution context")
            if context.active_optimization_profile != profile:
                context.set_optimization_profile_async(profile, self._stream)
            chosen = context.active_optimization_profile == profile
            _errors.require(chosen, f"TensorRT cannot select the plan's profile {profile}")
        # Plans keep their layers' details for the inspector, but a request should not format them.
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
        return _TensorRtContext(self, context)


class _TensorRtContext:
    """Run an engine on one profile. C++ releases an engine's contexts before the engine."""

    def __init__(self, engine: _TensorRtEngine, context: Any) -> None:
        self._engine, self._context = engine, context
        # Only strongly typed versions can say how much less the present shapes need.
        self._fixed_scratch = (
            None if engine.backend.strongly_typed else engine.engine.device_memory_size
        )
        self._takes_size = hasattr(context, "set_device_memory")

    def inspect(self) -> str:
        trt, engine = self._engine.backend.trt, self._engine.engine
        inspector = engine.create_engine_inspector()
        if engine.num_optimization_profiles > 1:
            self._context.nvtx_verbosity = trt.ProfilingVerbosity.DETAILED  # It may limit it.
            inspector.execution_context = self._context
        return inspector.get_engine_information(trt.LayerInformationFormat.JSON)

    def _bind(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            bound = self._context.set_tensor_address(tensor.name, tensor.data)
            _errors.require(bound, "TensorRT refused a tensor's address")

    def reshape(self, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        context = self._context
        _errors.clear()
        for tensor in inputs:
            if not tensor.is_shape and tensor.rank:
                shaped = context.set_input_shape(tensor.name, tensor.shape)
                _errors.require(shaped, f"TensorRT refused {tensor.name}")
        self._bind(inputs)
        # In 8.6, infer_shapes() crashes where it should raise. Asking for a shape infers them too.
        if self._fixed_scratch is None:
            try:
                context.infer_shapes()
            except RuntimeError:
                _errors.require(False, _MISMATCH)
        shapes = [context.get_tensor_shape(tensor.name) for tensor in outputs]
        _errors.require(not _errors.messages, _MISMATCH)
        for tensor, shape in zip(outputs, shapes, strict=True):
            tensor.set_shape(shape)
        if self._fixed_scratch is None:
            size = context.update_device_memory_size_for_shapes()  # An error gives 0 too.
            _errors.require(not _errors.messages, "TensorRT cannot size its scratch memory")
            return size
        return self._fixed_scratch

    def enqueue(
        self, inputs: list[Tensor], outputs: list[Tensor], scratch: int, size: int, stream: int
    ) -> None:
        _errors.clear()
        self._bind(inputs + outputs)
        if self._takes_size:
            self._context.set_device_memory(scratch, size)
        else:
            self._context.device_memory = scratch
        # After a refusal the context keeps its last buffer, which TensorFlow has since reused.
        _errors.require(not _errors.messages, "TensorRT refused the scratch memory")
        _errors.require(self._context.execute_async_v3(stream), "TensorRT cannot run the engine")
