"""Load a bundle without a SavedModel around it, to run its segments and build their plans."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tftrt_ext.core.segments import Plan, Segment
from tftrt_ext.errors import InputError, StateError
from tftrt_ext.runtime import status
from tftrt_ext.runtime.backends.interface import ONNX_TYPES, Received, Tensor
from tftrt_ext.runtime.host import BACKENDS
from tftrt_ext.runtime.library import api, ops

if TYPE_CHECKING:
    from tftrt_ext.bundle import Bundle

_MAX_PARALLEL_BUILDS = 4
"""Each holds a copy of the weights."""
_TIMING_BACKENDS = (b"tensorrt-native", b"tensorrt")


class Loaded(contextlib.AbstractContextManager["Loaded"]):
    """Keep a bundle's segments and engines until it is closed or collected."""

    def __init__(self, bundle: Bundle) -> None:
        error = Received()
        holder = api.TftrtLoad(bundle.digest.encode(), os.fsencode(bundle.path), error)
        if not holder:
            raise InputError(str(error))
        self.bundle = bundle
        self._unload = weakref.finalize(self, api.TftrtUnload, holder)
        self._unload.atexit = False
        keys = bundle.keys
        self._segments = {
            segment.name: (keys[segment.name], segment) for segment in bundle.segments
        }

    def close(self) -> None:
        self._unload()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, name: str) -> tuple[str, Segment]:
        if not self._unload.alive:
            raise StateError(f"{self.bundle.path} has been closed; load it again")
        if name not in self._segments:
            raise InputError(f"{self.bundle.path} has no segment {name!r}: {list(self._segments)}")
        return self._segments[name]


def load(bundle: Bundle) -> Loaded:
    """Load a bundle. Its plans load when they are first needed."""
    return Loaded(bundle)


def engine_op(segment: Segment, key: str) -> Callable[..., Any]:
    """Return a function that gives whether an engine ran, and its outputs.

    The segment's bundle must be loaded.

    There are no original ops here, so the engine need not prove itself against them.
    """
    count = sum(not binding.is_shape for binding in segment.inputs)

    def call(*tensors: tf.Tensor) -> Any:
        return ops.tftrt_ext_trt_engine_op(
            inputs=tensors[:count],
            shape_values=tensors[count:],
            segment=key,
            unchecked=True,
            Tout=[tf.as_dtype(binding.dtype) for binding in segment.outputs],
        )

    # An eager op takes its first tensor for a member of its first list, even an empty one. It would
    # move that shape to the GPU, and the kernel reads shapes on the host.
    return call if count else tf.function(call, autograph=False)


def run(loaded: Loaded, name: str, inputs: Sequence[Any]) -> list[tf.Tensor] | None:
    """Run the op at once. Return None where it would fall back to the original ops."""
    key, segment = loaded._find(name)
    if len(inputs) != len(segment.inputs):
        raise InputError(f"{name} takes {len(segment.inputs)} inputs, not {len(inputs)}")
    tensors = [
        tf.convert_to_tensor(value, binding.dtype)
        for value, binding in zip(inputs, segment.inputs, strict=True)
    ]
    ok, outputs = engine_op(segment, key)(*tensors)
    return list(outputs) if ok else None


def redirect(key: str, loaded: Loaded, name: str) -> None:
    """Make the node with that key run the other segment from now on, and keep that loaded."""
    error = Received()
    if not api.TftrtRedirect(key.encode(), loaded._find(name)[0].encode(), error):
        raise InputError(str(error))


def build_plans(
    loaded: Loaded,
    name: str,
    *,
    backend: str | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    as_one: bool = False,
    progress: Callable[[int], object] = lambda count: None,
) -> list[Plan | str]:
    """Build a plan for each of the segment's profiles, or return the builder's message for it.

    Where the segment `shares_weights`, the plans may all have the same data. `as_one` demands it.
    `timing_cache` is a file that is read if it exists, and written with what the builds add.
    `progress` is told how many more profiles have their plans.
    """
    key, segment = loaded._find(name)
    chosen, gpu = _prepare(backend)
    timings = os.fsencode(timing_cache or "")
    total, at_once = len(segment.profiles), _builds_at_once(segment, chosen)

    cancelled = ctypes.c_int32()

    def build(first: int, count: int = 1) -> Plan | str:
        target, data, error = Received(), Received(), Received()
        if api.TftrtBuildPlan(
            key.encode(),
            first,
            count,
            chosen,
            gpu,
            timings,
            ctypes.byref(cancelled),
            target,
            data,
            error,
        ):
            progress(count)
            return Plan(first, str(target), data.data)
        return str(error)

    with ThreadPoolExecutor(at_once) as pool, contextlib.ExitStack() as stack:
        stack.callback(setattr, cancelled, "value", 1)  # On Ctrl-C, before the pool waits.
        if as_one or (total > 1 and segment.options.shares_weights and _shares_weights(chosen)):
            joint = pool.submit(build, 0, total).result()  # Ctrl-C must not land in a backend.
            if isinstance(joint, Plan):
                return [replace(joint, profile=index, index=index) for index in range(total)]
            if as_one:
                return [joint] * total
        return list(pool.map(build, range(total)))


def variant_for(segment: Segment, backend: str | None = None) -> str:
    """Name the graph variant that this backend tries first, as `ChooseVariants` does in C++."""
    table = api.TftrtFindBackend(_prepare(backend)[0], False, Received()).contents
    wishes = ["attention"] * table.has_attention
    if table.strongly_typed:
        wishes.append("strong")
    else:
        wishes += ["typed", "weak"] if table.on_gpu else ["weak"]
    return next((name for name in wishes if name in segment.variants), "float")


def refit_plan(
    loaded: Loaded,
    name: str,
    plan: Plan,
    changed: Mapping[str, np.ndarray],
    same: Mapping[str, np.ndarray],
    *,
    backend: str | None = None,
) -> bytes | str:
    """Give the plan the segment's weights, or return the reason why TensorRT cannot.

    The two mappings hold all float initializers of the graph variant that the backend takes.
    """
    key, _ = loaded._find(name)
    arrays = {name: np.ascontiguousarray(x) for name, x in (*changed.items(), *same.items())}
    tensors = (Tensor * len(arrays))()
    for tensor, (label, array) in zip(tensors, arrays.items(), strict=True):
        tensor.raw_name, tensor.data = label.encode(), array.ctypes.data
        tensor.dims, tensor.rank = (ctypes.c_int64 * array.ndim)(*array.shape), array.ndim
        tensor.dtype = ONNX_TYPES[array.dtype]
    data, result, error = bytes(plan.data), Received(), Received()
    given = plan.target.encode(), data, len(data), tensors, len(arrays), len(changed)
    with ThreadPoolExecutor(1) as pool:  # Ctrl-C must not land in a backend.
        done = pool.submit(
            api.TftrtRefitPlan, key.encode(), *given, *_prepare(backend), result, error
        )
    return result.data if done.result() else str(error)


def _shares_weights(backend: bytes) -> bool:
    if setting := os.environ.get("TFTRT_EXT_SHARE_WEIGHTS"):
        return setting.lower() in ("1", "true", "yes", "on")
    return bool(api.TftrtFindBackend(backend, False, Received()).contents.strongly_typed)


def _builds_at_once(segment: Segment, backend: bytes) -> int:
    if setting := os.environ.get("TFTRT_EXT_BUILD_JOBS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"TFTRT_EXT_BUILD_JOBS is {setting!r}. Set it to 1 or more.")
        return int(setting)
    # Builds that time kernels finish no sooner together, and spoil each other's timings.
    times_kernels = backend in _TIMING_BACKENDS and segment.options.optimization_level > 0
    return 1 if times_kernels else min(_MAX_PARALLEL_BUILDS, os.cpu_count() or 1)


def inspect_plan(loaded: Loaded, name: str, plan: Plan, *, backend: str | None = None) -> Any:
    """Return the engine inspector's parsed JSON: each layer with its tactic and formats."""
    key, _ = loaded._find(name)
    chosen, gpu = _prepare(backend)
    data, text, error = bytes(plan.data), Received(), Received()
    stored = plan.target.encode(), data, len(data), plan.index
    if not api.TftrtInspectPlan(key.encode(), *stored, chosen, gpu, text, error):
        raise StateError(f"cannot inspect the plan of {name}: {error}")
    try:
        return json.loads(str(text), strict=False)  # 8.6 leaves control characters in names.
    except ValueError:  # It may say nothing of a plan that holds several profiles.
        raise StateError(f"TensorRT's inspector gives no account of the plan of {name}") from None


def machine(backend: str | None = None) -> str:
    """Name the backend's version and the GPU's model, for `Plan.checked_on`."""
    name = Received()
    api.TftrtMachine(*_prepare(backend), name)
    return str(name)


def _prepare(backend: str | None) -> tuple[bytes, int | None]:
    """Return the backend's name, and the address of the runtime's GPU if there is one."""
    name = backend or status.default_backend()
    if name is None:
        reasons = "; ".join(f"{n}: {status.backend_info(n).why_not}" for n in BACKENDS[:-1])
        raise StateError(f"there is a GPU, but no TensorRT to build engines with ({reasons})")
    if why_not := status.backend_info(name).why_not:
        raise StateError(f"the backend {name} cannot be used: {why_not}")
    if name == "onnxruntime" or not status.has_gpu():
        return name.encode(), None
    with tf.init_scope(), tf.device("GPU"):
        return name.encode(), int(ops.tftrt_ext_device_address())
