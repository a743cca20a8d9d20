"""Convert pretrained models, load each in a new process, and compare it with the original."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import tftrt_ext
from benchmarks.accuracy import answer, inspection, models, samples
from tftrt_ext import bundle
from tftrt_ext.core.segments import Segment

_COLUMNS = (
    "Model | Conversion | Backend | Nodes | Quantized multiply-adds | Relative error | "
    "Cosine distance | Mean by example | Worst | Centred | Top-1 agreement | Where clear | "
    "Seconds to build"
)

_CLEAR_MARGIN = 1.0
_PARTS = ("test", "validation", "unfamiliar")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", choices=models.NAMES)
    add("--models", type=Path, required=True, help="where SavedModels are, or are exported to")
    add("--images", type=Path, help="crops from `python -m benchmarks.accuracy.samples FILE.npz`")
    add("--part", choices=_PARTS, default="test", help="what to measure on")
    add("--test-batches", type=int, help="test on only this many batches of 8")
    add("--precisions", nargs="+", default=["INT8"], type=str.upper)
    add("--algorithms", nargs="+", default=[None], help="calibration algorithms to compare")
    add("--max-error", type=float, help="the error budget for INT8")
    add("--baseline", action="store_true", help="also run ONNX Runtime's quantize_static")
    add("--optimization-level", type=int, default=0)
    add("--layers", type=Path, help="on a GPU, append the engine inspector's layers to this file")
    options = parser.parse_args()
    if options.part == "unfamiliar" and set(options.names) - set(models.IMAGE_MODELS):
        parser.error("--part unfamiliar has only photographs")
    return options


def data(name: str, images: Path | None, part: str) -> list[samples.Batches]:
    """The batches to calibrate on, and those to measure on."""
    if name not in models.IMAGE_MODELS:
        return [samples.sentence_batches(key) for key in ("calibration", part)]
    crops = np.load(images) if images else samples.photographs()
    return [samples.image_batches(crops[key], name) for key in ("calibration", part)]


def figures(actual: np.ndarray, expected: np.ndarray) -> list[str]:
    distances = answer.cosine_distances(expected, actual)
    # An offset that all logits share changes no probability, but shrinks a cosine distance.
    centred = [(logits - logits.mean(1, keepdims=True)).ravel() for logits in (expected, actual)]
    agrees = actual.argmax(1) == expected.argmax(1)
    second, first = np.sort(expected, axis=1)[:, -2:].T
    clear = first - second > _CLEAR_MARGIN
    return [
        f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.2g}",
        f"{answer.cosine_distances(expected.ravel(), actual.ravel())[0]:.2g}",
        f"{distances.mean():.2g}",
        f"{distances.max():.2g}",
        f"{answer.cosine_distances(*centred)[0]:.2g}",
        f"{agrees.mean():.1%}",
        f"{agrees[clear].sum()} of {clear.sum()}",
    ]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def quantized_share(segments: list[Segment]) -> str:
    total = sum(segment.records.multiply_adds for segment in segments)
    part = sum(segment.records.quantized_multiply_adds for segment in segments)
    return f"{part / total:.1%}" if total else ""


def measure(name: str, options: argparse.Namespace, scratch: Path) -> list[str]:
    """Prints a model's rows, and returns remarks to print under the table."""
    source = models.exported(name, options.models)
    calibration, test = data(name, options.images, options.part)
    test = test[: options.test_batches]
    expected = answer.logits(source, test)
    remarks = []
    for precision in options.precisions:
        quantizes = precision in ("INT8", "FP8")
        for algorithm in options.algorithms if quantizes else [None]:
            budget = options.max_error if quantizes else None
            label = ", ".join(
                filter(None, [precision, algorithm, budget and f"max_error={budget}"])
            )
            start = time.perf_counter()
            converter = tftrt_ext.TrtGraphConverterV2(
                source,
                precision_mode=precision,
                use_dynamic_shape=True,
                optimization_level=options.optimization_level,
                calibration_algorithm=algorithm,
                # The algorithms share one pass over the data. A budget must hold batches out.
                calibration_cache=None if budget else scratch / "cache.json",
                max_error=budget,
            )
            converter.convert()
            shapes = {tuple(a.shape for a in batch.values()): batch for batch in calibration + test}
            converter.build(list(shapes.values()), calibration if quantizes else None)
            seconds = f"{time.perf_counter() - start:.0f}"
            converted = scratch / f"converted{len(list(scratch.iterdir()))}"
            converter.save(converted)

            (file,) = (converted / "assets").glob("*.tftrt")
            segments = list(bundle.read(file).segments)
            actual, backend = answer.in_new_process(converted, test, scratch)
            share = quantized_share(segments)
            row(name, label, backend, len(segments), share, *figures(actual, expected), seconds)
            if result := segments[0].records.budget:
                shown = {key: value for key, value in vars(result).items() if key != "sensitivity"}
                remarks.append(f"{name}, {label}: {shown}")
            if backend != "onnxruntime" and precision == "INT8":
                on_cpu, _ = answer.in_new_process(converted, test, scratch, on_cpu=True)
                row(
                    name, label, "onnxruntime", len(segments), share, *figures(on_cpu, expected), ""
                )
                row(
                    name,
                    f"{label}, against the CPU backend",
                    backend,
                    "",
                    "",
                    *figures(actual, on_cpu),
                    "",
                )
                remarks.append(inspect(name, bundle.read(file), options.layers))

    if options.baseline and name in models.IMAGE_MODELS:
        from benchmarks.accuracy import baseline

        for per_channel, float_head in ((False, False), (True, False), (True, True)):
            actual = baseline.answers(
                segments[0],
                calibration,
                test,
                scratch,
                per_channel=per_channel,
                float_head=float_head,
            )
            label = f"quantize_static, per_channel={per_channel}" + ", float head" * float_head
            row(name, label, "", "", "", *figures(actual, expected), "")
    return remarks


def inspect(name: str, stored: bundle.Bundle, listing: Path | None) -> str:
    segment, layers = stored.segments[0], inspection.engine_layers(stored)
    if listing:
        with listing.open("a") as file:
            print(name, inspection.describe(layers), sep="\n", file=file)
    found = inspection.int8_convolutions(segment, layers)
    return (
        f"{name}: calibrated on the {segment.records.calibrated_on or 'cache'}; the engine has "
        f"{len(layers)} layers, and has {sum(found.values())} of {len(found)} convolutions in INT8."
    )


def main() -> None:
    options = parse()
    row(_COLUMNS)
    row(*["---"] * len(_COLUMNS.split("|")))
    remarks = []
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            remarks += measure(name, options, Path(scratch))
    print("", *remarks, sep="\n")


if __name__ == "__main__":
    main()
