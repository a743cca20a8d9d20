"""Memory and time of ResNet-18's INT8 build, on some batches and on ten times as many."""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.accuracy import models


def build(source: Path, count: int) -> tuple[float, float]:
    """Seconds in build(), and the process's peak resident memory in MiB."""
    import tftrt_ext

    rng = np.random.default_rng(0)
    one_shot = (rng.normal(size=(4, 224, 224, 3)) for _ in range(count))
    converter = tftrt_ext.TrtGraphConverterV2(source, precision_mode="INT8", use_dynamic_shape=True)
    converter.convert()
    start = time.perf_counter()
    converter.build(one_shot)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--batches", type=int, default=10)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")

    def in_new_process(function, *arguments):
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()

    source = in_new_process(models.exported, "resnet18", options.models)
    print("| Batches | Seconds | Peak MiB |\n|---|---|---|")
    for count in (options.batches, 10 * options.batches):
        seconds, memory = in_new_process(build, source, count)
        print(f"| {count} | {seconds:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
