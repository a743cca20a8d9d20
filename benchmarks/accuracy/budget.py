"""Convert with a budget of changed labels, and count those that change on fresh crops."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import tftrt_ext
from benchmarks.accuracy import answer, inspection, models, samples
from tftrt_ext import bundle

_FRESH_SEED = 1000


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy.budget", description=__doc__
    )
    add = parser.add_argument
    add("names", nargs="+", choices=models.IMAGE_MODELS)
    add("--models", type=Path, required=True, help="where SavedModels are, or are exported to")
    add("--max-error", type=float, default=0.02, help="the share of labels that may change")
    add("--examples", type=int, default=640, help="how many crops build() is given")
    add("--fresh", type=int, default=2000, help="how many others the result is measured on")
    add("--seeds", nargs="+", type=int, default=[1], help="one conversion, on other crops, each")
    return parser.parse_args()


def measure(name: str, seed: int, options: argparse.Namespace, scratch: Path) -> list[object]:
    source = models.exported(name, options.models)
    start = time.perf_counter()
    converter = tftrt_ext.TrtGraphConverterV2(
        source,
        precision_mode="INT8",
        use_dynamic_shape=True,
        max_error=options.max_error,
        error_metric="top1",
    )
    converter.convert()
    converter.build(samples.image_batches(samples.of_one_kind(options.examples, seed), name))
    seconds = time.perf_counter() - start
    converter.save(scratch / "converted")
    (file,) = (scratch / "converted" / "assets").glob("*.tftrt")
    segments = bundle.read(file).segments
    result = segments[0].records.budget

    fresh = samples.image_batches(samples.of_one_kind(options.fresh, _FRESH_SEED), name)
    actual, backend = answer.in_new_process(scratch / "converted", fresh, scratch)
    changed = actual.argmax(1) != answer.remembered(source, fresh).argmax(1)
    return [
        name,
        seed,
        backend,
        inspection.quantized_share(segments),
        result.evidence.examples,
        f"{result.initial_error:.2%}",
        f"{result.error:.2%}",
        f"{changed.mean():.2%} ({changed.sum()} of {changed.size})",
        f"{seconds:.0f}",
    ]


def main() -> None:
    options = parse()
    print(
        "| Model | Seed | Backend | Quantized multiply-adds | Held out | Changed before the search "
        "| After it | On fresh crops | Seconds to build |\n" + "|---" * 9 + "|"
    )
    for name in options.names:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                cells = measure(name, seed, options, Path(scratch))
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
