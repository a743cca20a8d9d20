"""Declare ops/engine/backend_api.h in ctypes, and put a Python backend behind it."""

from __future__ import annotations

import _thread
import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, Protocol

import ml_dtypes
import numpy as np

_TYPES = (
    *("f4", "u1", "i1", "u2", "i2", "i4", "i8", "O", "?", "f2", "f8", "u4", "u8", "c8", "c16"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz),
    *(ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
)
_NUMPY_TYPES = {number: np.dtype(kind) for number, kind in enumerate(_TYPES, 1)}
ONNX_TYPES = {dtype: number for number, dtype in _NUMPY_TYPES.items()}
"""ONNX's own packages know these too, but are slow to import."""

_Write = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)


_Memory = ctypes.c_char * (1 << 47)
"""All that follows an address. An array takes of it what its shape needs."""


def view(address: int | None, size: int) -> np.ndarray:
    """View memory that C++ owns, as bytes. Unlike `ctypes.string_at`, it may pass 2 GB."""
    return np.ndarray(size, np.uint8, _Memory.from_address(address) if address else None)


class Sink(ctypes.Structure):
    _fields_ = (("self", c_void_p), ("write", _Write))

    def send(self, data: Any) -> None:
        array = np.frombuffer(data, np.uint8)
        self.write(self.self, array.ctypes.data, array.size)


class Received:
    """Collect what C++ writes to a sink. Pass it where a sink is wanted."""

    def __init__(self) -> None:
        writes: list[bytes] = []
        self.writes = writes
        write = _Write(lambda _, data, size: writes.append(view(data, size).tobytes()))
        self._as_parameter_ = ctypes.pointer(Sink(None, write))

    @property
    def data(self) -> bytes:
        return self.writes[-1] if self.writes else b""

    def __str__(self) -> str:
        return self.data.decode(errors="replace")


class Tensor(ctypes.Structure):
    _fields_ = (
        ("raw_name", c_char_p),
        ("data", c_void_p),
        ("dims", POINTER(c_int64)),
        ("rank", c_int32),
        ("dtype", c_int32),
        ("is_shape", c_int32),
        ("on_host", c_int32),
    )

    @property
    def name(self) -> str:
        return self.raw_name.decode()

    @property
    def shape(self) -> list[int]:
        return self.dims[: self.rank] if self.rank else []

    @property
    def numpy_dtype(self) -> np.dtype:
        return _NUMPY_TYPES[self.dtype]

    def set_shape(self, shape: Sequence[int]) -> None:
        if len(shape) != self.rank:
            raise BackendError(f"{self.name} has rank {len(shape)}, not the declared {self.rank}")
        dims = self.dims
        for axis in range(self.rank):
            dims[axis] = shape[axis]

    def array(self) -> np.ndarray:
        """Return a view of a tensor that is on the host."""
        memory = _Memory.from_address(address) if (address := self.data) else None
        return np.ndarray(self.dims[: self.rank], _NUMPY_TYPES[self.dtype], memory)


class Range(ctypes.Structure):
    _fields_ = (
        ("min", POINTER(c_int64)),
        ("opt", POINTER(c_int64)),
        ("max", POINTER(c_int64)),
        ("count", c_int64),
    )


class Spec(ctypes.Structure):
    """Describe an engine to build or load. It is valid for the one call that it is given to."""

    _fields_ = (
        ("key", c_char_p),
        ("precision", c_char_p),
        ("graph", c_void_p),
        ("graph_size", c_int64),
        ("model", c_void_p),
        ("model_size", c_int64),
        ("model_path", c_char_p),
        ("weights", POINTER(Tensor)),
        ("weight_count", c_int64),
        ("float32_nodes", POINTER(c_char_p)),
        ("float32_node_count", c_int64),
        ("float16_nodes", POINTER(c_char_p)),
        ("float16_node_count", c_int64),
        ("inputs", POINTER(Tensor)),
        ("input_count", c_int64),
        ("outputs", POINTER(Tensor)),
        ("output_count", c_int64),
        ("ranges", POINTER(Range)),
        ("profile_count", c_int64),
        ("workspace_bytes", c_int64),
        ("optimization_level", c_int32),
        ("hardware_compatible", c_int32),
        ("same_compute_capability", c_int32),
        ("version_compatible", c_int32),
        ("tf32", c_int32),
        ("refittable", c_int32),
        ("will_load", c_int32),
        ("cancelled", POINTER(c_int32)),
        ("initializers", POINTER(Tensor)),
        ("initializer_count", c_int64),
        ("changed_count", c_int64),
        ("device", c_void_p),
        ("stream", c_void_p),
        ("allocate", CFUNCTYPE(c_void_p, c_void_p, c_size_t)),
        ("deallocate", CFUNCTYPE(None, c_void_p, c_void_p, c_void_p)),
        ("timings", c_void_p),
        ("read_timings", CFUNCTYPE(None, c_void_p, POINTER(Sink))),
        ("write_timings", _Write),
    )


def items(pointer: Any, count: int) -> list[Any]:
    return pointer[:count]


class BackendError(Exception):
    """A backend has failed. The message goes to C++ as it is."""


class Context(Protocol):
    def reshape(self, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        """Set the outputs' shapes, and return the size of the scratch memory."""

    def enqueue(
        self, inputs: list[Tensor], outputs: list[Tensor], scratch: int, size: int, stream: int
    ) -> None: ...

    def inspect(self) -> str: ...


class Engine(Protocol):
    def create_context(self, profile: int) -> Context: ...


class Backend(Protocol):
    """Build and load plans, as the header describes. No member may call TensorFlow."""

    name: str
    version: str
    on_gpu: bool
    strongly_typed: bool
    has_int64: bool
    has_attention: bool
    portable_plans: bool
    runs_to_learn_shapes: bool

    def build(self, spec: Spec) -> Any:
        """Return the plan, as any kind of buffer."""

    def load(self, spec: Spec, plan: np.ndarray) -> Engine: ...

    def refit(self, spec: Spec, plan: np.ndarray) -> Any: ...


_FLAGS = (
    "on_gpu",
    "strongly_typed",
    "has_int64",
    "has_attention",
    "portable_plans",
    "runs_to_learn_shapes",
)
_Tensors, _Sink = POINTER(Tensor), POINTER(Sink)
_FUNCTIONS = {
    "build": CFUNCTYPE(c_int32, POINTER(Spec), _Sink, _Sink),
    "load": CFUNCTYPE(c_void_p, POINTER(Spec), c_void_p, c_size_t, _Sink),
    "create_context": CFUNCTYPE(c_void_p, c_void_p, c_int32, _Sink),
    "inspect": CFUNCTYPE(c_int32, c_void_p, _Sink, _Sink),
    "reshape": CFUNCTYPE(c_int32, c_void_p, _Tensors, _Tensors, POINTER(c_int64), _Sink),
    "enqueue": CFUNCTYPE(c_int32, c_void_p, _Tensors, _Tensors, c_void_p, c_int64, c_void_p, _Sink),
    "release_context": CFUNCTYPE(None, c_void_p),
    "release_engine": CFUNCTYPE(None, c_void_p),
    "refit": CFUNCTYPE(c_int32, POINTER(Spec), c_void_p, c_size_t, _Sink, _Sink),
}


class Table(ctypes.Structure):
    """Mirror the header's `TftrtBackend`."""

    _fields_ = (
        ("name", c_char_p),
        ("family", c_char_p),
        ("version", c_char_p),
        *((flag, c_int32) for flag in _FLAGS),
        *_FUNCTIONS.items(),
    )


def keep_forever(thing: object) -> None:
    """Keep alive what C++ or TensorRT may still point to while the interpreter is torn down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def guarded(function: Callable[..., int]) -> Callable[..., int]:
    """Turn an exception, which cannot cross C++, into 0 and a message to the last argument."""

    def call(*arguments: Any) -> int:
        try:
            return function(*arguments[:-1])
        except BaseException as error:
            known = isinstance(error, BackendError)
            message = str(error) if known else f"{type(error).__name__}: {error}"
            arguments[-1].contents.send(message.encode(errors="replace"))
            if isinstance(error, KeyboardInterrupt):
                threading.Timer(0.1, _thread.interrupt_main).start()
            return 0

    return call


def export(backend: Backend) -> Table:
    """Make a table for C++, which lasts as long as the process."""
    adapter = _Adapter(backend)
    functions = {
        name: kind(adapter.release if "release" in name else guarded(getattr(adapter, name)))
        for name, kind in _FUNCTIONS.items()
    }
    table = Table(
        name=backend.name.encode(),
        family=backend.name.encode(),
        version=".".join(backend.version.split(".")[:3]).encode(),
        **{flag: getattr(backend, flag) for flag in _FLAGS},
        **functions,
    )
    keep_forever(table)
    return table


class _Adapter:
    """Return C++ numbers as handles to engines and contexts."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._handles = itertools.count(1)
        self._held: dict[int, tuple[Any, int, int]] = {}
        """Each engine or context is held with its number of inputs and of outputs."""

    def _hold(self, thing: Engine | Context, input_count: int, output_count: int) -> int:
        handle = next(self._handles)
        self._held[handle] = thing, input_count, output_count
        return handle

    def release(self, handle: int) -> None:
        del self._held[handle]

    def build(self, spec: Any, plan: Any) -> int:
        plan.contents.send(self._backend.build(spec.contents))
        return 1

    def refit(self, spec: Any, plan: int, size: int, result: Any) -> int:
        result.contents.send(self._backend.refit(spec.contents, view(plan, size)))
        return 1

    def load(self, pointer: Any, plan: int, size: int) -> int:
        spec = pointer.contents
        engine = self._backend.load(spec, view(plan, size))
        return self._hold(engine, spec.input_count, spec.output_count)

    def inspect(self, handle: int, json: Any) -> int:
        json.contents.send(self._held[handle][0].inspect().encode())
        return 1

    def create_context(self, handle: int, profile: int) -> int:
        engine, input_count, output_count = self._held[handle]
        return self._hold(engine.create_context(profile), input_count, output_count)

    def reshape(self, handle: int, inputs: Any, outputs: Any, scratch_size: Any) -> int:
        context, input_count, output_count = self._held[handle]
        scratch_size[0] = context.reshape(items(inputs, input_count), items(outputs, output_count))
        return 1

    def enqueue(
        self, handle: int, inputs: Any, outputs: Any, scratch: int, size: int, stream: int
    ) -> int:
        context, input_count, output_count = self._held[handle]
        tensors = items(inputs, input_count), items(outputs, output_count)
        context.enqueue(*tensors, scratch or 0, size, stream or 0)
        return 1
