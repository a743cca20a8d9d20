"""Convert whole models in FP32, and compare them with TensorFlow at shapes build() did not see.

python -m benchmarks.coverage [--offline] [model ...]
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tftrt_ext
from benchmarks import models

TOLERANCE = 1e-4
PRETRAINED = {
    "resnet50": "timm/resnet50.a1_in1k",
    "vit_b16": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased",
    "bert_base": "google-bert/bert-base-uncased",
}


@dataclasses.dataclass(frozen=True)
class Result:
    backend: str
    engines: int
    fallbacks: int
    error: float
    """The largest relative error in norm, over the unseen shapes."""
    spread: float
    """How far apart two inputs' outputs are, relative. Near 0, a small error proves nothing."""

    @property
    def passed(self) -> bool:
        agrees = self.error <= TOLERANCE and self.spread > 10 * TOLERANCE
        return agrees and self.engines == 1 and self.fallbacks == 0


def pretrained(name: str) -> models.Network:
    import keras_hub

    preset = f"hf://{PRETRAINED[name]}"
    if "bert" not in name:
        classifier = keras_hub.models.ImageClassifier.from_preset(preset, preprocessor=None)
        return models.Network(classifier, (224,) * 3 if "vit" in name else (160, 224, 256))
    backbone = keras_hub.models.Backbone.from_preset(preset)
    inputs = {n: keras.Input((None,), dtype="int32", name=n) for n in ("token_ids", "padding_mask")}
    if name == "distilbert":
        output = backbone(inputs)
    else:
        segments = {"segment_ids": keras.ops.zeros_like(inputs["token_ids"])}
        output = backbone(inputs | segments)["sequence_output"]
    return models.Network(keras.Model(inputs, output), (16, 128, 256))


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _counts() -> dict[str, tuple[str, int, int]]:
    return {s.node: (s.backend, s.engine_runs, s.fallback_runs) for s in tftrt_ext.stats()}


def measure(network: models.Network, folder: Path) -> Result:
    """Fails if any op stays in TensorFlow."""
    small, usual, large = network.sizes
    network.save(folder / "source")
    converter = tftrt_ext.TrtGraphConverterV2(
        folder / "source",
        use_dynamic_shape=True,
        allow_build_at_runtime=False,
        require_full_conversion=True,
        optimization_level=0,
    )
    converter.convert()
    converter.build([network.batch(1, small), network.batch(4, large)])
    converter.save(folder / "converted")
    loaded = [tf.saved_model.load(str(folder / name)) for name in ("converted", "source")]
    before, errors = _counts(), []
    for batch in (network.batch(2, usual, small), network.batch(3, usual)):
        actual, expected = (
            model.signatures["serving_default"](**batch)["output"].numpy() for model in loaded
        )
        errors.append(_distance(actual, expected))
    changes = [
        (backend, runs - before.get(node, ("", 0, 0))[1], falls - before.get(node, ("", 0, 0))[2])
        for node, (backend, runs, falls) in _counts().items()
    ]
    return Result(
        backend=", ".join(sorted({backend for backend, runs, _ in changes if runs})),
        engines=sum(runs > 0 for _, runs, _ in changes),
        fallbacks=sum(falls for _, _, falls in changes),
        error=float(np.max(errors)),
        spread=_distance(expected[0], expected[1]),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="model", help=", ".join(models.NAMES))
    parser.add_argument("--offline", action="store_true", help="use seeded weights throughout")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(models.NAMES):
        parser.error(f"unknown models {sorted(unknown)}; choose among {', '.join(models.NAMES)}")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    print("| Model | Weights | Backend | Engines | Fallbacks | Relative error | Spread |")
    print("|---|---|---|---|---|---|---|")
    passed = True
    for name in arguments.names or models.NAMES:
        weights = "seeded" if arguments.offline else PRETRAINED.get(name, "seeded")
        network = models.build(name) if weights == "seeded" else pretrained(name)
        with tempfile.TemporaryDirectory() as folder:
            result = measure(network, Path(folder))
        cells = weights, result.backend, result.engines, result.fallbacks
        print(
            f"| {name}",
            *cells,
            f"{result.error:.1e}",
            f"{result.spread:.2g} |",
            sep=" | ",
            flush=True,
        )
        passed &= result.passed
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
