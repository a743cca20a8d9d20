"""Time one case's contenders in turns, and check their answers in the same run."""

import functools
import importlib.metadata
import sys
import time

import numpy as np
import tensorflow as tf

import tftrt_ext
from benchmarks.speed import artifacts, ceiling, contenders
from tftrt_ext import checks

_LIMITS = {"int8": 1e-2, "": 1e-3}
"""The largest cosine distance from the original's answer, by a part of the contender's name."""
_CALLS, _FEWEST_ROUNDS = 30, 3


def run(case, without, seconds):
    batches = case.batches()
    calls = len(batches) if case.is_mixed else _CALLS
    rows, ready, expected = {}, {}, []
    for name, make in _makers(case, batches).items():
        if name != "original" and any(
            name == left or name.startswith(f"{left} ") for left in without
        ):
            continue
        print(f"{case.model} {case.workload}: starting {name}", file=sys.stderr, flush=True)
        try:
            contender = make()
            contender.waited(calls)
            if name != "trivial":
                answers = [contender.answer(index) for index in range(len(batches))]
                expected = expected or answers
                error = max(
                    checks.compare(*pair)["error"] for pair in zip(answers, expected, strict=True)
                )
            rows[name], ready[name] = {"error": None if name == "trivial" else error}, contender
        except Exception as error:
            if name == "original":
                raise
            rows[name] = {"problem": f"did not run: {str(error).strip().splitlines()[0][:200]}"}

    waited, queued = ({name: [] for name in ready} for _ in range(2))
    deadline = time.perf_counter() + seconds
    while len(queued["original"]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, contender in ready.items():
            contender.waited(2)
            waited[name] += contender.waited(calls)
            queued[name].append(contender.queued(calls))

    for name, contender in ready.items():
        error = rows[name]["error"]
        limit = next(limit for part, limit in _LIMITS.items() if part in name)
        wrong = error is not None and not error <= limit
        rows[name] |= {
            "median_ms": np.median(waited[name]),
            "p99_ms": np.percentile(waited[name], 99),
            "queued_ms": np.median(queued[name]),
            "calls": len(waited[name]),
            "problem": f"wrong: cosine distance {error:.2g}" if wrong else contender.problem(),
        }
        contender.close()
    return {
        "model": case.model,
        "workload": case.workload,
        "contenders": rows,
        "build_seconds": artifacts.build_seconds(case),
        "setting": _setting(case),
    }


def _makers(case, batches):
    def built(name):
        if not case.path(name).exists():
            failure = case.path(f"{name}.error")
            raise RuntimeError(failure.read_text() if failure.exists() else "it is not built")
        return case.path(name)

    def ours(kind, name):
        return kind(built(name), batches)

    makers = {
        "original": lambda: contenders.Saved(case.source, batches),
        "xla": lambda: contenders.frozen_xla(case, batches),
        "ceiling": lambda: ceiling.Ceiling(built("ceiling").read_bytes(), batches),
    }
    for name in artifacts.conversions(case):
        makers[name] = functools.partial(ours, contenders.Ours, name)
        makers[f"{name} C++"] = functools.partial(ours, contenders.OursFromCpp, name)
    return makers | {"trivial": contenders.trivial}


def _setting(case):
    backend = tftrt_ext.runtime.default_backend()
    setting = {
        "device": checks.device_name(),
        "backend": backend,
        "backend_version": backend and tftrt_ext.runtime.backend_info(backend).version,
        "optimization_level": case.level,
        "small_models": case.small,
        "python": sys.version.split()[0],
        "tensorflow": tf.__version__,
    }
    for package in ("keras", "tf2onnx"):
        try:
            setting[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            setting[package] = None
    return setting
