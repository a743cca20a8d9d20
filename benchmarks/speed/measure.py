"""Time one case's contenders in turns, and check their answers in the same run."""

import concurrent.futures
import contextlib
import functools
import importlib.metadata
import sys
import time

import numpy as np
import tensorflow as tf

import tftrt_ext
from benchmarks.speed import artifacts, ceiling, contenders, kernels, processes
from tftrt_ext.measure import metrics
from tftrt_ext.tools import checks

_LIMITS = {"int8": 1e-2, "": 1e-3}
"""The largest cosine distance from the original's answer, by a part of the contender's name."""
_TURN_MS, _FEWEST_CALLS, _MOST_CALLS, _FEWEST_ROUNDS = 150, 5, 100, 3
_WARM_UP = 5


class Race:
    """A case's contenders: loaded, warm, and compared with the original."""

    def __init__(self, case, without):
        self._case, self._rows, self._ready = case, {}, {}
        batches, expected = case.batches(), []
        self._stream = len(batches)
        for name, make in _makers(case, batches).items():
            if name != "original" and any(f"{name} ".startswith(f"{left} ") for left in without):
                continue
            try:
                contender, error = make(), None
                if not name.startswith("trivial"):
                    answers = [contender.answer(index) for index in range(len(batches))]
                    expected = expected or answers
                    pairs = zip(expected, answers, strict=True)
                    error = np.max([metrics.distance(*pair).values for pair in pairs])
                contender.waited(max(_WARM_UP, len(batches)))
                contender.queued(max(_WARM_UP, len(batches)))
                self._rows[name], self._ready[name] = {"error": error}, contender
            except Exception as error:
                if name == "original":
                    raise
                cause = str(error).strip().partition("\n")[0][:200]
                self._rows[name] = {"problem": f"did not run: {cause}"}

    def run(self, seconds):
        calls = {name: self._calls_in_a_turn(contender) for name, contender in self._ready.items()}
        waited, queued = ({name: [] for name in self._ready} for _ in range(2))
        deadline = time.perf_counter() + seconds
        while len(queued["original"]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
            for name, contender in self._ready.items():
                contender.waited(2)
                waited[name] += contender.waited(calls[name])
                queued[name].append(contender.queued(calls[name]))

        for name, contender in self._ready.items():
            error = self._rows[name]["error"]
            limit = next(limit for part, limit in _LIMITS.items() if part in name)
            wrong = error is not None and not error <= limit
            self._rows[name] |= {
                "median_ms": np.median(waited[name]),
                "p99_ms": np.percentile(waited[name], 99),
                "queued_ms": np.median(queued[name]),
                "calls": len(waited[name]),
                "problem": f"wrong: cosine distance {error:.2g}" if wrong else contender.problem(),
            }
        return {
            "model": self._case.model,
            "workload": self._case.workload,
            "contenders": self._rows,
            "build_seconds": artifacts.build_seconds(self._case),
            "setting": _setting(self._case),
        }

    def profile(self):
        """The GPU's kernels, for the contenders in this process that may have a figure."""
        return {
            name: kernels.profile(contender, max(_WARM_UP, self._stream))
            for name, contender in self._ready.items()
            if name.startswith(("xla", "ceiling", "ours"))
            and isinstance(contender, contenders.InProcess)
            and not self._rows[name]["problem"]
        }

    def close(self):
        for contender in self._ready.values():
            contender.close()

    def _calls_in_a_turn(self, contender):
        if self._case.is_mixed:
            return self._stream
        return int(np.clip(_TURN_MS / contender.queued(3), _FEWEST_CALLS, _MOST_CALLS))


def run_all(cases, without, seconds, together, profiled):
    """Yields each case's record, and once more with its profile if its workload is `profiled`.

    Several cases get ready together, each in its own process. Then one at a time has the machine.
    """
    for start in range(0, len(cases), together):
        with contextlib.ExitStack() as stack:
            wave = {c: stack.enter_context(processes.worker()) for c in cases[start:][:together]}
            loading = {case: worker.submit(_load, case, without) for case, worker in wave.items()}
            concurrent.futures.wait(loading.values())
            records = {}
            for case, worker in wave.items():
                with _reporting(case):
                    loading[case].result()
                    records[case] = worker.submit(_call, "run", seconds).result()
                    yield records[case]
            for case in (case for case in records if case.workload in profiled):
                with _reporting(case):
                    yield records[case] | {"kernels": wave[case].submit(_call, "profile").result()}
            for worker in wave.values():
                with contextlib.suppress(concurrent.futures.BrokenExecutor):
                    worker.submit(_call, "close")


_race = None
"""A worker's race, which stays in its process between calls."""


def _load(case, without):
    global _race
    _race = Race(case, without)


def _call(method, *arguments):
    return getattr(_race, method)(*arguments)


@contextlib.contextmanager
def _reporting(case):
    try:
        yield
    except Exception as error:
        print(f"{case.model} at {case.workload} failed: {error!r}", file=sys.stderr, flush=True)


def _makers(case, batches):
    def built(name):
        if not case.path(name).exists():
            failure = case.path(f"{name}.error")
            raise RuntimeError(failure.read_text() if failure.exists() else "it is not built")
        return case.path(name)

    @functools.cache
    def from_cpp(name):
        return contenders.OursFromCpp(built(name), batches)

    callers = {"": lambda name: contenders.Ours(built(name), batches), " C++": from_cpp}
    others = {"trivial": lambda: contenders.trivial(contenders.Saved)}
    if case.workload == "1":  # Here the caller's own costs decide.
        callers[" C++ direct"] = lambda name: contenders.Direct(from_cpp(name))
        others["trivial C++"] = lambda: contenders.trivial(contenders.FromCpp)
        if "token_ids" in batches[0]:
            others["trivial int32"] = lambda: contenders.trivial_int32(batches[0])
    makers = {
        "original": lambda: contenders.Saved(case.source, batches),
        "xla": lambda: contenders.frozen_xla(case, batches),
        "ceiling": lambda: ceiling.Ceiling(built("ceiling").read_bytes(), batches),
    }
    for name in case.conversions:
        for caller, make in callers.items():
            makers[name + caller] = functools.partial(make, name)
    return makers | others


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
