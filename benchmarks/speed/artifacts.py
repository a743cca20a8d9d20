"""Build each model, converted model and plan that is missing, several at a time.

Each is written under another name and then renamed, so one that exists is whole.
"""

import concurrent.futures
import multiprocessing
import shutil
import sys
import time
import traceback

import numpy as np
import tensorflow as tf

import tftrt_ext
from benchmarks.speed import ceiling

CONVERSIONS = {
    "ours-fp16": ("FP16", "Range"),
    "ours-int8": ("INT8", "Range"),
    "ours-fp16-traffic": ("FP16", "Traffic"),
}
WARM = "warm-build"
"""The FP16 conversion once more, for the time that it takes with the first one's timing cache."""
_CALIBRATION_ROWS = 4
_TRAFFIC_ENGINES = 4


def conversions(case):
    return [name for name in CONVERSIONS if case.is_mixed or not name.endswith("traffic")]


def build_all(cases, without, jobs):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(jobs, context, share_gpu) as pool:
        by_model = {case.model: [c for c in cases if c.model == case.model] for case in cases}
        exports = [pool.submit(_export, group) for group in by_model.values()]

        def submit(case, name):
            return pool.submit(_build, case, name, skip=name in without)

        builds = {
            submit(case, name): (case, name)
            for done in concurrent.futures.as_completed(exports)
            for case in done.result()
            for name in conversions(case)
        }
        later = [
            submit(builds[done][0], name)
            for done in concurrent.futures.as_completed(builds)
            if builds[done][1] == "ours-fp16"
            for name in ("ceiling", WARM)
        ]
        for future in later:
            future.result()


def build_seconds(case):
    """Of `build()`, for each conversion that has been made."""
    files = {name: case.path(f"{name}.seconds") for name in (*conversions(case), WARM)}
    return {name: float(file.read_text()) for name, file in files.items() if file.exists()}


def share_gpu():
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)


def _export(cases):
    missing = [case for case in cases if not case.path("requests").exists()]
    with tf.device("CPU:0"):
        network = missing and cases[0].network()
        if missing and not cases[0].source.exists():
            _publish(cases[0].source, network.save)
    for case in missing:

        def write(folder, case=case):
            folder.mkdir()
            for index, batch in enumerate(case.make_batches(network)):
                np.savez(folder / f"{index:03d}.npz", **batch)

        _publish(case.path("requests"), write)
    return cases


def _publish(path, write):
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    write(partial)
    partial.rename(path)


def _build(case, name, skip=False):
    if skip or case.path(name).exists():
        return
    start, failure = time.perf_counter(), case.path(f"{name}.error")
    try:
        if name == "ceiling":
            _publish(case.path(name), lambda path: path.write_bytes(ceiling.build(case)))
        else:
            _convert(case, name)
    except Exception as error:
        failure.write_text(f"{type(error).__name__}: {error}")
        outcome = f"failed:\n{traceback.format_exc()}"
    else:
        failure.unlink(missing_ok=True)
        outcome = f"took {time.perf_counter() - start:.0f} s"
    print(case.path(name).name, outcome, file=sys.stderr, flush=True)


def _convert(case, name):
    precision, strategy = CONVERSIONS["ours-fp16" if name == WARM else name]
    converter = tftrt_ext.TrtGraphConverterV2(
        case.source,
        precision_mode=precision,
        dynamic_shape_profile_strategy=strategy,
        allow_build_at_runtime=False,
        max_profiles=_TRAFFIC_ENGINES,
        require_full_conversion=True,
        optimization_level=case.level,
        timing_cache=case.timing_cache,
    )
    converter.convert()
    batches = case.batches()
    few = [{key: array[:_CALIBRATION_ROWS] for key, array in b.items()} for b in batches[:8]]
    start = time.perf_counter()
    converter.build(batches, few)
    case.path(f"{name}.seconds").write_text(str(time.perf_counter() - start))
    converter.save(case.path(name))
