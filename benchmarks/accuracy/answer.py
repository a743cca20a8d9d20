"""Load a SavedModel in a process of its own, and answer batches with it."""

from __future__ import annotations

import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np


def in_new_process(
    model: Path, batches: list[dict[str, np.ndarray]], scratch: Path, *, on_cpu: bool = False
) -> tuple[np.ndarray, str]:
    """The logits, and the backend that gave them. It is an error if any request fell back."""
    file = scratch / "exchange.pickle"
    file.write_bytes(pickle.dumps(batches))
    cpu = {"CUDA_VISIBLE_DEVICES": "", "TFTRT_EXT_BACKEND": "onnxruntime"} if on_cpu else {}
    command = [sys.executable, "-m", __spec__.name, str(model), str(file)]
    subprocess.run(command, check=True, env=os.environ | cpu)
    return pickle.loads(file.read_bytes())


def logits(model: Path, batches: list[dict[str, np.ndarray]]) -> np.ndarray:
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
    loaded = tf.saved_model.load(str(model))
    function = loaded.signatures["serving_default"]
    answers = (function(**tf.nest.map_structure(tf.constant, batch)) for batch in batches)
    return np.concatenate([value for answer in answers for value in answer.values()])


def remembered(model: Path, batches: list[dict[str, np.ndarray]]) -> np.ndarray:
    """The original's logits, which are kept in a file beside it."""
    digest = hashlib.sha256(b"".join(x.tobytes() for batch in batches for x in batch.values()))
    file = model.with_name(f"{model.name}.{digest.hexdigest()[:16]}.npy")
    if not file.exists():
        np.save(file, logits(model, batches))
    return np.load(file)


def cosine_distances(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """By the textbook's formula, for each example, so that it owes nothing to the package."""
    rows = (np.atleast_2d(x).astype(np.float64) for x in (expected, actual))
    a, b = (x.reshape(len(x), -1) for x in rows)
    return 1 - np.sum(a * b, 1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))


def _main(model: Path, file: Path) -> None:
    import tftrt_ext

    result = logits(model, pickle.loads(file.read_bytes()))
    rows = tftrt_ext.stats()
    if not any(row.engine_runs for row in rows) or any(row.fallback_runs for row in rows):
        sys.exit(f"The engines did not answer every request: {rows}")
    file.write_bytes(pickle.dumps((result, next(row.backend for row in rows if row.engine_runs))))


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
