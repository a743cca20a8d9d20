"""Run checked inputs, either through TensorFlow or straight on the engines."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_ext.graph.tf_internals import load_function
from tftrt_ext.runtime.program import Place, Program
from tftrt_ext.savedmodel import input_asserts
from tftrt_ext.savedmodel.direct_call import DirectCall

Results = dict[str, Any]


class ThroughTensorFlow:
    def __init__(
        self, function: Callable[[list[tf.Tensor]], Results], place: Place, *, as_tensors: bool
    ) -> None:
        self._function, self._device, self._as_tensors = function, place.name, as_tensors

    def __call__(self, inputs: Sequence[Any]) -> Results:
        with tf.device(self._device):
            outputs = self._function([_tensor(value) for value in inputs])
            convert = _on_current_device if self._as_tensors else _array
            return {name: convert(value) for name, value in outputs.items()}


class Direct:
    """Run the engines directly. TensorFlow is set up only when one of them misses a request."""

    def __init__(
        self, direct_call: DirectCall, bundles: Sequence[Path], place: Place, *, as_tensors: bool
    ) -> None:
        self._program = Program(place, as_tensors=as_tensors)
        for step, bundle in zip(direct_call.steps, bundles, strict=True):
            self._program.add_step(step.key, bundle, step.inputs, step.output_count)
        for name, (value, dtype) in direct_call.results.items():
            self._program.add_result(name, value, np.dtype(tf.as_dtype(dtype).as_numpy_dtype))
        self._guards, self._constants = direct_call.guards, list(direct_call.constants)
        self._missed = ThroughTensorFlow(_LazyFunction(direct_call), place, as_tensors=as_tensors)

    def __call__(self, inputs: list[Any]) -> Results:
        if self._guards and not input_asserts.hold(self._guards, inputs):
            return self._missed(inputs)
        return self._program.run(inputs + self._constants) or self._missed(inputs)


class _LazyFunction:
    def __init__(self, direct_call: DirectCall) -> None:
        self._direct_call = direct_call
        self._lock = threading.Lock()
        self._function: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]] | None = None

    def __call__(self, inputs: list[tf.Tensor]) -> Results:
        with self._lock:
            self._function = self._function or load_function(self._direct_call.functions)
        return dict(zip(self._direct_call.results, self._function(inputs), strict=True))


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return tf.constant(value, tf.string if value.dtype == object else None)


def _on_current_device(value: Any) -> Any:
    """Bring back an output of an engine node that was moved to the host."""
    return (
        tf.identity(value) if isinstance(value, tf.Tensor) and value.dtype != tf.string else value
    )


def _array(value: Any) -> Any:
    """Convert an output to an array. A TF1 signature's sparse tensor stays as it is."""
    if not isinstance(value, tf.Tensor):
        return value
    return np.asarray(value.numpy(), object if value.dtype == tf.string else None)
