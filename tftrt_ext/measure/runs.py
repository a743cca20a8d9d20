"""The one way of running the data: through the whole model, with a hook at each engine node."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np
import tensorflow as tf

from tftrt_ext import progress
from tftrt_ext.data.batches import Batch
from tftrt_ext.errors import InputError, cause_of

Hook = Callable[[list[np.ndarray]], list[np.ndarray] | None]
"""It sees a node's inputs, and gives its outputs, or None to have the original ops answer."""
Batches = Iterable[tuple[str, Batch]]
"""Each with the key of its signature."""


class Runnable(Protocol):
    def call(self, key: str, batch: Batch, hooks: Mapping[str, Hook]) -> Batch:
        """Hooks are by segment name. A node with no hook runs on its engine."""


def answers(
    model: Runnable,
    batches: Batches,
    hooks: Mapping[str, Hook],
    label: str | None = None,
    total: int | None = None,
) -> Iterator[Batch]:
    """The outputs for each batch. Hooks run one at a time, and may not call TensorFlow."""
    lock = threading.Lock()

    def alone(hook: Hook, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        with lock:
            return hook(inputs)

    hooks = {name: functools.partial(alone, hook) for name, hook in hooks.items()}
    counts: Counter[str] = Counter()
    bar = progress.bar(batches, label, total=total) if label else contextlib.nullcontext(batches)
    with bar as pending:
        for key, batch in pending:
            try:
                yield model.call(key, batch, hooks)
            except tf.errors.InvalidArgumentError as error:
                shapes = {name: array.shape for name, array in batch.items()}
                raise InputError(
                    f"The model's signature {key!r} refuses batch {counts[key]}, whose shapes are "
                    f"{shapes}: {cause_of(error.message)}"
                ) from error
            counts[key] += 1
