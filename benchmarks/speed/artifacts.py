"""Build each model, converted model and plan that is missing, several at a time.

Each is written under another name and then renamed, so one that exists is whole.
"""

import concurrent.futures
import shutil
import sys
import threading
import time
import traceback

import keras
import numpy as np
import tensorflow as tf

import tftrt_ext
from benchmarks.speed import ceiling, processes

WARM = "warm-build", "warm-build-again"
"""The FP16 conversion twice more in one new process, with the first one's timing cache. Only the
former pays for loading TensorRT's builder."""
_WARM_WORKLOAD = "1"
_PEAK_ROWS = 2
"""FP16 watches this many examples for values that would overflow."""
_MOST_ENGINES = {"Range": 1, "Traffic": 4, "Optimal": 8}
_TF2ONNX = threading.Lock()
"""One at a time: it takes 15 GB for BERT."""


def build_all(cases, without, jobs):
    """Each job that ends starts those that waited for it."""
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:

        def job(case, name):
            if name not in without and not case.path(name).exists():
                _build_apart(case, name)
            later = ("ceiling", WARM[0]) if case.workload == _WARM_WORKLOAD else ("ceiling",)
            return [pool.submit(job, case, other) for other in later if name == "ours-fp16"]

        def start(group):
            if not all(case.path("requests").exists() for case in group):
                _apart(export, group)
            if "ours-int8" not in without and not group[0].calibration_cache.exists():
                _apart(calibrate, group[0])
            return [pool.submit(job, case, name) for case in group for name in case.conversions]

        models = dict.fromkeys(case.model for case in cases)
        pending = [pool.submit(start, [c for c in cases if c.model == name]) for name in models]
        for future in pending:
            pending += future.result()


def build_seconds(case):
    """Of `build()`, for each conversion that has been made."""
    files = {name: case.path(f"{name}.seconds") for name in (*case.conversions, *WARM)}
    return {name: float(file.read_text()) for name, file in files.items() if file.exists()}


def export(cases):
    """One model, and its requests for each case."""
    keras.backend.clear_session()  # Layers are numbered anew, as the calibration cache expects.
    with tf.device("CPU:0"):
        network = cases[0].network()
        if not cases[0].source.exists():
            _publish(cases[0].source, network.save)
    for case in cases:

        def write(folder, case=case):
            folder.mkdir()
            for index, batch in enumerate(case.make_batches(network)):
                np.savez(folder / f"{index:03d}.npz", **batch)

        if not case.path("requests").exists():
            _publish(case.path("requests"), write)


def calibrate(case):
    """One set of ranges serves all of a model's cases."""
    converter = tftrt_ext.TrtGraphConverterV2(
        case.source, precision_mode="INT8", calibration_cache=case.calibration_cache
    )
    converter.convert(case.make_calibration_batches(case.network()))


def convert(case, name):
    precision, strategy = case.conversions["ours-fp16" if name in WARM else name]
    converter = tftrt_ext.TrtGraphConverterV2(
        case.source,
        precision_mode=precision,
        dynamic_shape_profile_strategy=strategy,
        allow_build_at_runtime=False,
        max_profiles=_MOST_ENGINES[strategy],
        calibration_cache=case.calibration_cache if precision == "INT8" else None,
        require_full_conversion=True,
        optimization_level=case.level,
        timing_cache=case.timing_cache,
    )
    converter.convert()
    batches = case.batches()
    few = [{key: array[:_PEAK_ROWS] for key, array in batches[0].items()}]
    start = time.perf_counter()
    converter.build(batches, few)
    case.path(f"{name}.seconds").write_text(str(time.perf_counter() - start))
    if name not in WARM:
        converter.save(case.path(name))


def build(case, name):
    if name == "ceiling":
        _publish(case.path(name), lambda path: path.write_bytes(ceiling.build(case)))
    elif name in WARM:
        for warm in WARM:
            convert(case, warm)
        case.path(name).touch()
    else:
        convert(case, name)


def _write_onnx(case):
    _publish(case.onnx, lambda path: path.write_bytes(ceiling.to_onnx(case).SerializeToString()))


def _publish(path, write):
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    write(partial)
    partial.rename(path)


def _apart(function, *arguments):
    with processes.worker() as worker:
        worker.submit(function, *arguments).result()


def _build_apart(case, name):
    start, failure = time.perf_counter(), case.path(f"{name}.error")
    try:
        if name == "ceiling" and not case.onnx.exists():
            with _TF2ONNX:
                if not case.onnx.exists():
                    _apart(_write_onnx, case)
        _apart(build, case, name)
    except Exception as error:
        failure.write_text(f"{type(error).__name__}: {error}")
        outcome = f"failed:\n{traceback.format_exc()}"
    else:
        failure.unlink(missing_ok=True)
        outcome = f"took {time.perf_counter() - start:.0f} s"
    print(case.path(name).name, outcome, file=sys.stderr, flush=True)
