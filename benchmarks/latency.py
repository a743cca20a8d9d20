"""Small requests from NumPy arrays to NumPy arrays: the first answer, one call, and many threads.

python -m benchmarks.latency [resnet50 hf_bert hub_vit ranker] [--work FOLDER] [--torch-python P]
python -m benchmarks.latency --converted MODEL --requests A.npz [B.npz ...] [--source MODEL]

Each contender has a process of its own, and they take turns. Models that benchmarks.speed has left
in the work folder are used again.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.speed import kernels
from benchmarks.speed.cases import Case

_THREADS = 8
_TORCH_TWINS = ("resnet50", "hf_bert", "hf_gpt2", "hf_vit")


def _function(kind, job):
    """Takes arrays by name, and returns once the answer is on the host."""
    if kind == "torch":
        from benchmarks.speed import in_torch as t

        case = Case(*job["case"])
        twin = Case(case.name.replace("hub_", "hf_"), *job["case"][1:])
        compiled = next(iter(t.compiled(twin, kind)[0].values()))
        return lambda **batch: compiled.call(t._tensors(batch, t.torch.float16), wait=True)
    import tensorflow as tf

    if kind in ("load", "signature"):
        import tftrt_ext
    if kind == "load":
        return tftrt_ext.load(job["converted"])
    if kind == "xla-fp16":
        from benchmarks.speed import in_tensorflow

        function = next(iter(in_tensorflow.xla(Case(*job["case"]), kind)[0].values()))._function
    else:
        loaded = tf.saved_model.load(job["converted" if kind == "signature" else "source"])
        function = lambda **batch: loaded.signatures["serving_default"](**batch)  # noqa: E731
        function = tf.function(function, jit_compile=True) if kind == "xla" else function
    return lambda **batch: [value.numpy() for value in function(**batch).values()]


def _times(function, batch, calls):
    stamps = [time.perf_counter()]
    for _ in range(calls):
        function(**batch)
        stamps.append(time.perf_counter())
    return np.diff(stamps)


def _rate(function, batch, threads, calls):
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(2):  # The first round makes each lane's context and graph.
            start = time.perf_counter()
            list(pool.map(lambda _: _times(function, batch, calls), range(threads)))
    return threads * calls / (time.perf_counter() - start)


def _from_cpp(job, batches):
    from serving.loader import Loader

    for batch in batches:
        with Loader(job["converted"]) as loader:
            loader.add(batch)
            loader.ask(f"threads {_THREADS} 20")
            asked = {n: float(*loader.ask(f"threads {n} {job['calls']}")) for n in (1, _THREADS)}
            row = {f"per_s_from_{n}": 1000 * n * job["calls"] / ms for n, ms in asked.items()}
            yield row | {"fallbacks": loader.metrics()["fallback_runs"]}


def _measure(kind, job, batches):
    function = _function(kind, job)
    function(**batches[0])
    row = {"first_answer_s": time.time() - job["start"]}
    tf = sys.modules.get("tensorflow")
    has_gpu = tf and tf.config.list_logical_devices("GPU")
    for batch in batches:
        calls = int(np.clip(0.5 / _times(function, batch, 10)[-1], 10, job["calls"]))
        row["waited_ms"] = 1000 * np.median(_times(function, batch, calls))
        if has_gpu:
            row["held_mb"] = tf.config.experimental.get_memory_info("GPU:0")["current"] / 2**20
        if kind in ("load", "signature"):
            row |= {f"per_s_from_{n}": _rate(function, batch, n, calls) for n in (1, _THREADS)}
            row["fallbacks"] = sum(n.fallback_runs for n in sys.modules["tftrt_ext"].stats())
        if kind == "load":
            row["is_direct"] = function.signatures["serving_default"].is_direct
            row["lane_runs"] = sys.modules["tftrt_ext"].runtime.lane_runs()
        yield row
        row = {}
    # Last, since the profiler slows every later call.
    for batch in batches if kind == "load" and has_gpu else ():
        runner = types.SimpleNamespace(queued=lambda calls, b=batch: _times(function, b, calls))
        yield {"kernels_and_copies_ms": sum(k["ms"] for k in kernels.profile(runner, 20, True))}


def _ranker(case):
    """A deep and cross network over 26 categories and 13 numbers. Gives its requests."""
    import keras

    words, layers, random = 100 if case.small else 10_000, keras.layers, np.random.default_rng(0)
    if not case.source.exists():
        inputs = keras.Input((26,), dtype="int64", name="ids"), keras.Input((13,), name="numbers")
        tables = [layers.Embedding(words, 32)(inputs[0][:, field]) for field in range(26)]
        crossed = features = layers.Concatenate()([*tables, inputs[1]])
        for _ in range(3):
            crossed += features * layers.Dense(features.shape[-1])(crossed)
        tower = [layers.Dense(width, "relu") for width in (1024, 512, 256)]
        scores = keras.Sequential([*tower, layers.Dense(8)])(crossed)
        keras.Model(list(inputs), scores).export(str(case.source), verbose=False)
    return [
        {"ids": random.integers(0, words, (rows, 26)), "numbers": random.random((rows, 13), "f4")}
        for rows in (32, 64 if case.small else 2048)
    ]


def _prepare(name, options):
    """Exports and converts what the work folder lacks. Gives the job."""
    from benchmarks import library

    case = Case(name, options.work, options.layers, options.small)
    if name == "ranker":
        batches = _ranker(case)
    else:
        batches = case.workloads()[next(iter(case.shapes()))]
        if not case.source.exists():
            library.build(name, case.size).save(case.source)
    files = [case.path(f"request-{index}.npz") for index in range(len(batches))]
    for file, batch in zip(files, batches, strict=True):
        np.savez(file, **batch)
    if not (converted := case.path("ours-fp16")).exists():
        converted = case.path("exact-fp16")
    if not converted.exists():
        import tftrt_ext

        converter = tftrt_ext.TrtGraphConverterV2(
            case.source, None, None, True, "Optimal", precision_mode="FP16"
        )
        converter.convert()
        converter.build(batches)
        converter.save(converted)
    yield {"source": str(case.source), "converted": str(converted), "requests": [*map(str, files)]}


def _child(kind, job):
    if kind == "prepare":
        rows = _prepare(job.pop("name"), argparse.Namespace(**job))
    else:
        batches = [dict(np.load(file)) for file in job["requests"]]
        rows = _from_cpp(job, batches) if kind == "cpp" else _measure(kind, job, batches)
    for row in rows:
        print("row", json.dumps(row), flush=True)


def _ask(kind, job, python=None):
    """The rows of a new process. One that fails says why, and the others go on."""
    ours = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME") if python else ()
    environment = {key: value for key, value in os.environ.items() if key not in ours}
    command = [*shlex.split(python or sys.executable), "-m", "benchmarks.latency", "--child", kind]
    done = subprocess.run(
        [*command, json.dumps(job | {"start": time.time()})],
        cwd=Path(__file__).parents[1],
        env=environment | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(f"{kind} failed: {done.stderr[-1500:]}", file=sys.stderr)
    return [json.loads(line[4:]) for line in done.stdout.splitlines() if line.startswith("row ")]


def compare(name, job, kinds, torch_python=None):
    """Prints a line for each contender and request, then the ratios that matter."""
    count = len(job["requests"])
    tables = [{} for _ in range(count)]
    for kind in kinds:
        for index, row in enumerate(_ask(kind, job, torch_python if kind == "torch" else None)):
            tables[index % count].setdefault(kind, {}).update(row)
    for file, table in zip(job["requests"], tables, strict=True):
        print(name, {key: array.shape for key, array in np.load(file).items()})
        ours = table.get("load", {}).get("waited_ms")
        for kind, row in table.items():
            if ours and "waited_ms" in row and kind != "load":
                row["over_load"] = row["waited_ms"] / ours
            if row.get("kernels_and_copies_ms"):
                row["over_kernels_and_copies"] = ours / row["kernels_and_copies_ms"]
            if "per_s_from_1" in row:
                row["threads_gain"] = row[f"per_s_from_{_THREADS}"] / row["per_s_from_1"]
            print(f"  {kind:10}", *(f"{key}={value:.4g}" for key, value in row.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["resnet50", "hf_bert", "hub_vit", "ranker"])
    parser.add_argument("--work", type=os.path.abspath, default="build/speed")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script")
    parser.add_argument("--converted", type=os.path.abspath)
    parser.add_argument("--source", type=os.path.abspath)
    parser.add_argument("--requests", type=os.path.abspath, nargs="+", help="one in each .npz")
    parser.add_argument("--only", type=lambda text: text.split(","), help="contenders, as load,xla")
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--torch-python")
    options = parser.parse_args()
    if bool(options.converted) != bool(options.requests):
        parser.error("--converted and --requests go together")
    for name in [options.converted] if options.converted else options.names:
        job, kinds = vars(options), ["load", "signature", "cpp"]
        if not options.converted:
            Path(options.work).mkdir(parents=True, exist_ok=True)
            if not (prepared := _ask("prepare", job | {"name": name})):
                continue
            job = job | prepared[0] | {"case": [name, options.work, options.layers, options.small]}
            kinds += ["xla-fp16"] * (name != "ranker")
            kinds += ["torch"] * bool(
                options.torch_python and name.replace("hub_", "hf_") in _TORCH_TWINS
            )
        kinds += ["original", "xla"] * bool(job["source"])
        kinds = [kind for kind in kinds if kind in (options.only or kinds)]
        compare(name, job, kinds, options.torch_python)


if __name__ == "__main__":
    _child(sys.argv[2], json.loads(sys.argv[3])) if sys.argv[1:2] == ["--child"] else main()
