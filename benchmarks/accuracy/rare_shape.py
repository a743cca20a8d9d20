"""INT8's error on a shape seen once, in a model whose activations grow with the input's size."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tftrt_ext
from benchmarks.accuracy import answer
from tftrt_ext import bundle

_COMMON, _RARE = 16, 32


def export(folder: Path) -> None:
    """Random weights. The sum over the image is four times as large at the rare size."""
    rng = np.random.default_rng(0)
    kernel = rng.normal(0, 1 / 12, (3, 3, 16, 64)).astype(np.float32)
    hidden, last = (rng.normal(0, 1 / 8, s).astype(np.float32) for s in ((64, 512), (512, 64)))

    @tf.function(input_signature=[tf.TensorSpec((None, None, None, 16), name="images")])
    def model(images):
        x = tf.nn.relu(tf.nn.conv2d(images, kernel, 4, "SAME"))
        return tf.nn.relu(tf.reduce_sum(x, (1, 2)) @ hidden) @ last

    tf.saved_model.save(tf.Module(), str(folder), signatures=model)


def main() -> None:
    rng = np.random.default_rng(1)

    def batches(size: int, count: int) -> list[dict[str, np.ndarray]]:
        return [{"images": x} for x in rng.normal(size=(count, 8, size, size, 16)).astype("f")]

    common, rare = batches(_COMMON, 100), batches(_RARE, 1)
    test = batches(_COMMON, 16) + batches(_RARE, 16)
    print("| Calibrated on | Tested on | Relative error | Cosine distance |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        export(scratch / "model")
        expected = answer.logits(scratch / "model", test)
        for label, data in (("both", common + rare), ("common", common)):
            converter = tftrt_ext.TrtGraphConverterV2(
                scratch / "model", precision_mode="INT8", use_dynamic_shape=True
            )
            converter.convert()
            converter.build(common[:1] + rare, data)
            converter.save(scratch / label)
            (file,) = (scratch / label / "assets").glob("*.tftrt")
            (segment,) = bundle.read(file).segments
            if not all(layer.quantized for layer in segment.records.layers):
                raise SystemExit(f"Some layers stayed in float: {segment.records.layers}")
            actual, _ = answer.in_new_process(scratch / label, test, scratch)
            halves = zip(
                ("common", "rare"), np.split(actual, 2), np.split(expected, 2), strict=True
            )
            for shape, got, wanted in halves:
                error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
                distance = answer.cosine_distances(wanted, got).mean()
                print(f"| {label} | {shape} | {error:.2g} | {distance:.2g} |", flush=True)


if __name__ == "__main__":
    main()
