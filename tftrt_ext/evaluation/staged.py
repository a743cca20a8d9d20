"""Run the model as converted so far, from a temporary folder that is loaded at the first call."""

from __future__ import annotations

import contextlib
import functools
import gc
import tempfile
import weakref
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_ext import bundle, runtime
from tftrt_ext.build import writing
from tftrt_ext.core.segments import feed, shapes_of
from tftrt_ext.data.batches import Batch, as_tensor
from tftrt_ext.errors import StateError, cause_of, writing_to
from tftrt_ext.evaluation import class_scores
from tftrt_ext.evaluation.comparison import Runner
from tftrt_ext.partition.model import PartitionedModel
from tftrt_ext.runtime.backends import onnx_runtime
from tftrt_ext.savedmodel.io import folders, output
from tftrt_ext.savedmodel.layouts.object_layout import binds_only_constants

Hook = Callable[[list[np.ndarray]], list[np.ndarray] | None]
"""It sees a node's inputs, and gives its outputs, or None to have the original ops answer."""


class Staged(contextlib.AbstractContextManager["Staged"]):
    """Run a partitioned model on state of its own, so that no call changes the saved model."""

    def __init__(self, partitioned: PartitionedModel) -> None:
        self.partitioned = partitioned
        self._stand_ins: dict[str, Any] | None = None
        self._cleanup = contextlib.ExitStack()
        weakref.finalize(self, self._cleanup.close)

    @functools.cached_property
    def _folder(self) -> Path:
        return self._cleanup.enter_context(folders.scratch())

    @functools.cached_property
    def bundle(self) -> bundle.Bundle | None:
        if not self.partitioned.changes:
            return None
        with writing_to(tempfile.gettempdir()):
            return writing.write_bundle(self.partitioned.segments, self._folder, compact=False)

    @functools.cached_property
    def _model(self) -> Any:
        source = self.partitioned.source
        proto = writing.rewrite(self.partitioned, self.bundle)
        with writing_to(tempfile.gettempdir()):
            output.carry_files(source, self._folder, link=True)
            output.write_graph(proto, self._folder)
        skip = binds_only_constants(proto.meta_graphs[source.index])
        options = tf.saved_model.LoadOptions(experimental_skip_checkpoint=skip)
        return tf.saved_model.load(str(self._folder), source.tags, options)

    @functools.cached_property
    def class_scores(self) -> frozenset[tuple[str, str]]:
        return class_scores.find(self.partitioned.source.meta_graph, self.partitioned.signatures)

    def function(self, key: str) -> Any:
        return self._model.signatures[key]

    def key_of(self, node: str) -> str:
        """Load the model, and return the key under which the runtime holds a node's segment."""
        assert self._model is not None and self.bundle is not None
        return self.bundle.keys[node]

    def call(self, key: str, batch: Batch, hooks: Mapping[str, Hook]) -> Batch:
        function = self.function(key)
        keys = self.bundle.keys if self.bundle else {}
        while True:
            given = {keys[name]: self._backed(name, hook) for name, hook in hooks.items()}
            try:
                return run_signature(function, batch, given)
            except tf.errors.OpError as error:
                if not lacks_kernel(error):
                    raise
                if self._stand_ins is not None:
                    raise StateError(
                        f"TensorFlow cannot run the signature {key!r} here: "
                        f"{cause_of(error.message)} Convert on a machine that runs the model."
                    ) from error
                self._stand_ins = {}

    def runner(self, engines: Collection[str] = ()) -> Runner:
        """Return the model with only these nodes on their engines."""
        names = (s.name for s in self.partitioned.segments if s.name not in engines)
        return functools.partial(self.call, hooks=dict.fromkeys(names, original_ops))

    def _backed(self, name: str, hook: Hook) -> Hook:
        """Back a hook with the float graph, once TensorFlow has lacked an original op's kernel."""
        if (sessions := self._stand_ins) is None:
            return hook
        (segment,) = (segment for segment in self.partitioned.segments if segment.name == name)
        if name not in sessions:
            sessions[name] = onnx_runtime.session(segment.variants["float"].model)

        def answer(inputs: list[np.ndarray]) -> list[np.ndarray] | None:
            fits = all(map(np.size, inputs)) and segment.conditions.hold(shapes_of(segment, inputs))
            if (outputs := hook(inputs)) is None and fits:
                return sessions[name].run(None, feed(segment, inputs))
            return outputs

        return answer

    def __exit__(self, *_: object) -> None:
        was_loaded = "_model" in vars(self)
        for name in ("_model", "bundle", "_folder"):
            vars(self).pop(name, None)
        if was_loaded:
            gc.collect()  # A loaded model is full of cycles, and holds a copy of the weights.
        self._cleanup.close()


def original_ops(inputs: list[np.ndarray]) -> None:
    """Keep a node off its engine, as its hook."""


def lacks_kernel(error: tf.errors.OpError) -> bool:
    """Recognise a missing kernel, as for NCHW on a CPU, which pooling calls a wrong argument."""
    return isinstance(error, tf.errors.UnimplementedError) or "only supports NHWC" in error.message


def run_signature(function: Any, batch: Mapping[str, Any], hooks: Mapping[str, Hook]) -> Batch:
    """Call a signature with hooks by node key. A ragged or sparse output comes as its parts."""
    with contextlib.ExitStack() as stack:
        for key, hook in hooks.items():
            stack.enter_context(runtime.intercept(key, hook))
        outputs = function(**{name: as_tensor(value) for name, value in batch.items()})
        return {
            name if i == 0 else f"{name}/{i}": part.numpy()
            for name, value in outputs.items()
            for i, part in enumerate(tf.nest.flatten(value, expand_composites=True))
        }
