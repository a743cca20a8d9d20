"""Measure a converted model against its original ops: how far off it is, and how much faster."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_ext import progress, runtime
from tftrt_ext.core.graph import TensorSpec
from tftrt_ext.errors import InputError
from tftrt_ext.measure import timing
from tftrt_ext.measure.staged import run_signature
from tftrt_ext.savedmodel import locate, signatures
from tftrt_ext.savedmodel.source import check_ops
from tftrt_ext.tools.rebuilding import require_bundles

Batch = Mapping[str, np.ndarray]

TOLERANCES = {"FP32": 1e-6, "FP16": 1e-4, "BF16": 1e-3, "INT8": 1e-2, "FP8": 1e-2}
"""The largest cosine distance that passes, by the model's lowest precision."""
_MOST_TIMED_SHAPES = 4


class Converted:
    def __init__(self, folder: Path, tags: Sequence[str] | None = None) -> None:
        bundles = require_bundles(folder)
        proto = locate.read_proto(folder)
        self._folder = folder
        self._graph = proto.meta_graphs[signatures.choose_meta_graph(proto, tags, folder)]
        check_ops(self._graph, folder)
        self.tags = list(self._graph.meta_info_def.tags)
        self.keys = {name: key for stored in bundles for name, key in stored.keys.items()}
        # A node that calibrates live may switch to 8 bits between two requests.
        self.tolerance = max(
            TOLERANCES["INT8" if segment.live_requests else segment.precision]
            for stored in bundles
            for segment in stored.segments
        )

    def inputs(self, keys: Sequence[str] | None) -> dict[str, dict[str, TensorSpec]]:
        chosen = signatures.choose(self._graph, keys, self._folder)
        return {key: signatures.inputs(self._graph, key) for key in chosen}

    def check_original(self, folder: Path, keys: Sequence[str]) -> None:
        proto = locate.read_proto(folder)
        graph = proto.meta_graphs[signatures.choose_meta_graph(proto, self.tags, folder)]
        check_ops(graph, folder)
        for key in signatures.choose(graph, keys, folder):
            if signatures.inputs(graph, key) != signatures.inputs(self._graph, key):
                raise InputError(
                    f"{folder} takes other inputs than {self._folder}. "
                    "Give the model that it was converted from."
                )

    def load(self) -> Any:
        return tf.saved_model.load(str(self._folder), self.tags)

    def run(
        self,
        model: Any,
        key: str,
        batch: Batch,
        engines: Collection[str],
        order: list[str] | None = None,
    ) -> dict[str, np.ndarray]:
        """With only these nodes on their engines. `order` gets the others as they are called."""
        log = [] if order is None else order
        hooks = {
            node_key: lambda _, name=name: log.append(name)
            for name, node_key in self.keys.items()
            if name not in engines
        }
        return run_signature(model.signatures[key], batch, hooks)

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Once the block ends, the list says how the nodes failed to answer it from engines."""

        def counts() -> Counter[tuple[str, str]]:
            rows = [row for row in runtime.stats() if row.node in self.keys]
            runs = Counter({("", ""): sum(row.engine_runs for row in rows)})
            return runs + Counter(
                {(r.node, why): n for r in rows for why, n in r.fallback_reasons.items()}
            )

        problems: list[str] = []
        before = counts()
        yield problems
        added = counts() - before
        if not added:
            problems.append("no engine ran")
        problems += [
            f"{node} fell back {n} time(s): {why}" for (node, why), n in added.items() if node
        ]

    def backend(self) -> str:
        used = {row.backend for row in runtime.stats() if row.node in self.keys and row.backend}
        return ", ".join(sorted(used)) or "no backend"


def accuracy(
    converted: Converted, batches: Iterable[tuple[str, Batch]], tolerance: float | None = None
) -> dict[str, Any]:
    """The worst error of each output. Both sides are loaded apart, so that their state is too."""
    limit = converted.tolerance if tolerance is None else tolerance
    model, reference = converted.load(), converted.load()
    worst: dict[tuple[str, str], dict[str, Any]] = {}
    failing: tuple[str, Batch, list[str]] | None = None
    requests = 0
    with (
        converted.watching() as problems,
        _true_float32(),
        progress.bar(batches, "Verifying") as pending,
    ):
        for key, batch in pending:
            requests += 1
            order: list[str] = []
            expected = converted.run(reference, key, batch, (), order)
            for name, row in _compare(
                converted.run(model, key, batch, converted.keys), expected
            ).items():
                kept = worst.setdefault((key, name), {"signature": key, "output": name, **row})
                for figure in ("error", "largest_difference"):
                    kept[figure] = max(kept[figure], row[figure])
                if row["error"] > limit and failing is None:
                    failing = key, batch, list(dict.fromkeys(order))
    first = _first_to_diverge(converted, *failing, limit) if failing else None
    if failing:
        problems.append(
            f"the first node that diverges is {first}"
            if first
            else "the error did not recur: is the model random?"
        )
    return {
        "passed": not problems,
        "backend": converted.backend(),
        "requests": requests,
        "tolerance": limit,
        "outputs": [worst[key] for key in sorted(worst)],
        "first_diverging_node": first,
        "problems": problems,
    }


def _first_to_diverge(
    converted: Converted, key: str, batch: Batch, order: Sequence[str], limit: float
) -> str | None:
    """Engines are switched on in running order, until an output's error passes the limit."""
    model = converted.load()
    with _true_float32():
        expected = converted.run(model, key, batch, ())
        for count, name in enumerate(order, 1):
            rows = _compare(converted.run(model, key, batch, order[:count]), expected)
            if any(row["error"] > limit for row in rows.values()):
                return name
    return None


@contextlib.contextmanager
def _true_float32() -> Iterator[None]:
    """By default TensorFlow's GPU kernels round FP32 products to 10 bits."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(enabled)


def _compare(actual: Batch, expected: Batch) -> dict[str, dict[str, Any]]:
    return {
        name: compare(np.asarray(actual[name]), np.asarray(want)) for name, want in expected.items()
    }


def compare(actual: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """Floats by cosine distance, and other values by the share of them that differ."""
    is_float = "float" in expected.dtype.name
    metric = "cosine distance" if is_float else "share that differs"
    if actual.shape != expected.shape:
        return {"metric": metric, "error": math.inf, "largest_difference": math.inf}
    if not is_float:
        differs = float(np.mean(actual != expected)) if expected.size else 0.0
        return {"metric": metric, "error": differs, "largest_difference": float(differs > 0)}
    got, want = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(want)
    if not (
        np.isfinite(got[finite]).all()
        and np.array_equal(got[~finite], want[~finite], equal_nan=True)
    ):
        return {"metric": metric, "error": math.inf, "largest_difference": math.inf}
    got, want = got[finite], want[finite]
    # For vectors of equal norm this is the cosine distance. Unlike that, it also sees a wrong
    # scale, which is all that can be wrong with a single number.
    lengths = np.linalg.norm(got) * np.linalg.norm(want)
    squared = float(np.sum((got - want) ** 2))
    error = squared / (2 * lengths) if lengths else float(squared > 0)
    return {
        "metric": metric,
        "error": float(error),
        "largest_difference": float(np.abs(got - want).max(initial=0)),
    }


def speed(
    converted: Converted, original: Path, batches: Iterable[tuple[str, Batch]]
) -> dict[str, Any]:
    """For the smallest and largest requests and a few between, with inputs on the device."""
    by_shapes: dict[object, tuple[str, Batch]] = {}
    for key, batch in batches:
        by_shapes.setdefault((key, *(array.shape for array in batch.values())), (key, batch))
        if len(by_shapes) > _MOST_TIMED_SHAPES:
            ordered = sorted(by_shapes, key=lambda shapes: _size(by_shapes[shapes][1]))
            del by_shapes[ordered[len(ordered) // 2]]
    converted.check_original(original, [key for key, _ in by_shapes.values()])
    models = tf.saved_model.load(str(original), converted.tags), converted.load()
    rows = []
    for key, batch in sorted(by_shapes.values(), key=lambda request: _size(request[1])):
        inputs = {name: tf.identity(tf.constant(array)) for name, array in batch.items()}
        with converted.watching() as problems:
            calls = [functools.partial(model.signatures[key], **inputs) for model in models]
            before, after = timing.median_milliseconds(calls)
        rows.append(
            {
                "signature": key,
                "shapes": {name: array.shape for name, array in batch.items()},
                "before_ms": before,
                "after_ms": after,
                "problem": "; ".join(problems) or None,
            }
        )
    return {"backend": converted.backend(), "device": device_name(), "requests": rows}


def _size(batch: Batch) -> int:
    return sum(array.size for array in batch.values())


def device_name() -> str:
    gpus = tf.config.list_physical_devices("GPU")
    return (
        tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
        if gpus
        else "CPU"
    )
