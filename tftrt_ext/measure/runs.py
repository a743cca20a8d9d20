"""The one way of running the data: through the whole model, with a hook at each engine node."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tftrt_ext import progress, runtime
from tftrt_ext.core.segments import Segment, feed
from tftrt_ext.data.batches import Batch
from tftrt_ext.errors import InputError, cause_of
from tftrt_ext.runtime.backends import onnx_runtime

Hook = Callable[[list[np.ndarray]], list[np.ndarray] | None]
"""It sees a node's inputs, and gives its outputs, or None to have the original ops answer."""
Candidate = Callable[[str, Batch], Any]
"""Any way of answering a request: a signature's key and its inputs -> its outputs."""


class Runnable(Protocol):
    def call(self, key: str, batch: Batch, hooks: Mapping[str, Hook]) -> Batch:
        """Hooks are by segment name. A node with no hook runs on its engine."""


def run(
    model: Runnable,
    batches: Iterable[tuple[str, Batch]],
    hooks: Mapping[str, Hook],
    label: str,
    total: int | None = None,
    after: Callable[[str, Batch], object] = lambda key, batch: None,
) -> None:
    """One pass. Hooks run one at a time. They may not call TensorFlow, but `after` may."""
    lock = threading.Lock()

    def alone(hook: Hook, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        with lock:
            return hook(inputs)

    hooks = {name: functools.partial(alone, hook) for name, hook in hooks.items()}
    counts: Counter[str] = Counter()
    with progress.bar(batches, label, total=total) as pending:
        for key, batch in pending:
            try:
                model.call(key, batch, hooks)
            except tf.errors.InvalidArgumentError as error:
                shapes = {name: array.shape for name, array in batch.items()}
                raise InputError(
                    f"The model's signature {key!r} refuses batch {counts[key]}, whose shapes are "
                    f"{shapes}: {cause_of(error.message)}"
                ) from error
            counts[key] += 1
            after(key, batch)


def original_ops(inputs: list[np.ndarray]) -> None:
    """The hook that keeps a node off its engine."""


def simulated(segment: Segment, model: ir.Model) -> Hook:
    """The hook that answers from this graph of the segment, on ONNX Runtime."""
    session = onnx_runtime.session(model)
    return lambda x: session.run(None, feed(segment, x)) if all(map(np.size, x)) else None


def run_signature(function: Any, batch: Mapping[str, Any], hooks: Mapping[str, Hook]) -> Batch:
    """Hooks are by their nodes' keys. A ragged or sparse output comes back as its parts."""
    with contextlib.ExitStack() as stack:
        for key, hook in hooks.items():
            stack.enter_context(runtime.intercept(key, hook))
        outputs = function(**{name: tf.constant(value) for name, value in batch.items()})
        return {
            name if i == 0 else f"{name}/{i}": part.numpy()
            for name, value in outputs.items()
            for i, part in enumerate(tf.nest.flatten(value, expand_composites=True))
        }
