"""Requests a second and their latency through Triton, for a converted model and its original.

python -m benchmarks.triton [--model resnet50] [--precision INT8] [--clients 1 16] [--seconds 20]

Both run in Triton's Python backend with the same config. It needs serving/triton-requirements.txt.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tftrt_ext
from benchmarks import library
from serving import triton_client

ROWS, LENGTH, WARM_SECONDS = (1, 16), 128, 5


def publish(folder, name, size, precision):
    """Gives the repository, with the models `converted` and `original`."""
    source, repository = folder / "source", folder / "repository"
    library.build(name, size).save(source)
    converter = tftrt_ext.TrtGraphConverterV2(
        source, precision_mode=precision, dynamic_shape_profile_strategy="Auto"
    )
    converter.convert()
    converter.build([library.request(name, size, rows, LENGTH) for rows in ROWS])
    converter.save(folder / "converted")
    tftrt_ext.export_model(folder / "converted", repository, "triton", triton_backend="python")
    skipped = shutil.ignore_patterns("saved_model")
    shutil.copytree(repository / "converted", repository / "original", ignore=skipped)
    shutil.copytree(source, repository / "original/1/saved_model")
    return repository


def drive(server, model, request, clients, seconds):
    """Each client waits for its answer, then asks again. Gives the rate and the latencies."""
    inputs, start = triton_client.inputs_of(request), time.perf_counter()

    def client(_):
        latencies = []
        while (sent := time.perf_counter()) < start + seconds:
            server.client.infer(model, inputs)
            latencies.append(time.perf_counter() - sent)
        return latencies

    with ThreadPoolExecutor(clients) as pool:
        latencies = np.concatenate(list(pool.map(client, range(clients))))
    return len(latencies) / (time.perf_counter() - start), 1000 * latencies


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=library.NAMES, default="resnet50")
    parser.add_argument("--tiny", action="store_true", help="small inputs and one layer, for a CPU")
    parser.add_argument("--precision", default="INT8")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=20)
    flags = parser.parse_args()
    size = library.TINY if flags.tiny else library.FULL
    request = library.request(flags.model, size, 1, LENGTH)
    strict = {"TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION": "false"}  # No fallback is timed.
    with tempfile.TemporaryDirectory(prefix="tftrt-") as folder:
        repository = publish(Path(folder), flags.model, size, flags.precision)
        print(f"Engines run on {tftrt_ext.runtime.default_backend()}. Times are in ms.")
        print("| Model | Clients | Requests a second | Median | 99th percentile | Rows a batch |")
        with triton_client.serving(repository, **strict) as server:
            for clients in flags.clients:
                for model in ("original", "converted"):
                    drive(server, model, request, clients, WARM_SECONDS)
                    before = server.counters(model)
                    rate, latencies = drive(server, model, request, clients, flags.seconds)
                    batches = (server.counters(model) - before)["nv_inference_exec_count"]
                    figures = rate, *np.percentile(latencies, [50, 99]), len(latencies) / batches
                    print(
                        "|", model, "|", clients, *(f"| {x:.1f}" for x in figures), "|", flush=True
                    )


if __name__ == "__main__":
    main()
