"""Export, convert, compile and load contenders side by side, each as soon as it can start.

A model or a conversion that the work folder already holds is used again.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import shlex
import signal
import sys

import numpy as np

from benchmarks import library
from benchmarks.speed.processes import Failure, Process, elapsed, say

_TORCH_TWINS = {
    **{f"{by}_{kind}": f"hf_{kind}" for by in ("hf", "hub") for kind in ("bert", "gpt2", "vit")},
    **{name: name for name in ("hf_minilm", "hf_albert", "hf_mpnet", "hf_deberta", "hf_wav2vec2")},
    **{name: name for name in ("hub_llama", "resnet50", "convnext", "efficientnet", "detector")},
}
_GRACE = 120
"""Seconds after the deadline, in which saved models may still load."""
_OURS_ALONE = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")
_BULKY = ("activations", "inputs", "outputs", "ops")


@dataclasses.dataclass(frozen=True)
class Contender:
    process: Process
    answers: dict
    streams: dict
    """The number of requests in each workload."""
    facts: dict
    ready_seconds: int


class Preparation:
    def __init__(self, options):
        self._options, self._tasks, self._processes = options, {}, []
        self._places = asyncio.Semaphore(options.jobs)
        self._quiet, self._paused_seconds = asyncio.Lock(), 0.0

    @contextlib.asynccontextmanager
    async def ready(self, case):
        """Gives a case's contenders by name, or why one is missing, while all else is paused."""
        async with self._places:
            contenders = await self._contenders(case)
            own = [c.process for c in contenders.values() if not isinstance(c, str)]
            async with self._quiet:
                start, others = elapsed(), [p for p in self._processes if p not in own]
                for process in others:
                    process.send(signal.SIGSTOP)
                try:
                    yield contenders
                finally:
                    for process in others:
                        process.send(signal.SIGCONT)
                    self._paused_seconds += elapsed() - start
            await asyncio.gather(*(process.stop() for process in own))

    async def close(self):
        await asyncio.gather(*(process.stop() for process in self._processes))

    async def _contenders(self, case):
        options, jobs = self._options, {}
        others = (p for p in ("fp32", "int8") if case.name in getattr(options, p))
        converted = {p: self._once(self._convert, case, p) for p in ("fp16", *others)}

        async def loaded(name, function, written):
            """Loading is quick, so it waits until the conversions have given back their memory."""
            await asyncio.wait(converted.values())
            await written
            return await self._worker(case, name, f"in_tensorflow:{function}", grace=_GRACE)

        async def original():
            await self._exported(case)
            return await self._worker(case, "original", "in_tensorflow:original")

        jobs["original"] = original()
        if case.model not in library.FLAX:  # There the original is XLA's.
            jobs["xla"] = self._worker(case, "xla", "in_tensorflow:xla")
        if options.torch_python and case.model in _TORCH_TWINS:
            jobs["torch"] = self._torch(case)
        for precision, conversion in converted.items():
            jobs[f"ours-{precision}"] = loaded(f"ours-{precision}", "ours", conversion)
        jobs["ours-fp16-load"] = loaded("ours-fp16-load", "ours_loaded", converted["fp16"])
        if case.name in options.cpp:
            jobs["ours-fp16-cpp"] = loaded("ours-fp16-cpp", "ours_from_cpp", converted["fp16"])

        async def outcome(name):
            try:
                return await jobs[name]
            except Failure as failure:
                say(f"{case.name} {name}: {failure}")
                return str(failure)

        return dict(zip(jobs, await asyncio.gather(*map(outcome, jobs)), strict=True))

    async def _torch(self, case):
        # TensorFlow's CUDA libraries and packages would shadow PyTorch's.
        environment = {k: v for k, v in os.environ.items() if k not in _OURS_ALONE}
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
        python = shlex.split(self._options.torch_python)
        twin = dataclasses.replace(case, name=_TORCH_TWINS[case.model] + case.kind)
        name = f"torch-for-{case.model}"
        return await self._worker(twin, name, "in_torch:compiled", python, environment)

    def _exported(self, case):
        return self._once(self._export, dataclasses.replace(case, name=case.model))

    async def _export(self, case):
        if not case.source.exists():
            await (await self._worker(case, "export", "in_tensorflow:export")).process.stop()

    async def _convert(self, case, precision):
        folder, record = case.path(f"ours-{precision}"), case.path(f"ours-{precision}.json")
        if record.exists():
            return
        await self._exported(case)
        data = await self._once(asyncio.to_thread, _write_sample, case)
        flags = ["--precision", precision] * (precision != "fp16") + self._options.flags
        command = [sys.executable, "-m", "tftrt_ext_cli", "convert", case.source, folder]
        command += ["--data", data, "--no-measure", "--force", *flags]
        environment = _environment() | {
            "TF_CUDNN_WORKSPACE_LIMIT_IN_MB": "256",  # The original only shows its shapes here.
        }
        process = await self._start(command, environment, case.path(f"convert-{precision}.log"))
        start = elapsed() - self._paused_seconds
        await process.finish(self._left())
        seconds = round(elapsed() - self._paused_seconds - start)
        say(f"{case.name} ours-{precision}: converted in {seconds} s")
        facts = {"flags": flags, "seconds": seconds}
        record.write_text(json.dumps(facts | _reported(folder)))

    async def _worker(self, case, name, function, python=None, environment=None, grace=0):
        start = elapsed()
        command = [
            *(python or [sys.executable]),
            "-m",
            "benchmarks.speed.worker",
            function,
            name,
            case.encode(),
        ]
        process = await self._start(
            command, environment or _environment(), case.path(f"{name}.log")
        )
        ready = await process.read(self._left(grace))
        seconds = round(elapsed() - start)
        say(f"{case.name} {name}: ready in {seconds} s")
        with np.load(case.path(f"{name}.npz")) as answers:
            return Contender(process, dict(answers), **ready, ready_seconds=seconds)

    async def _start(self, command, environment, log):
        async with self._quiet:
            self._processes.append(process := await Process.start(command, environment, log))
        return process

    def _once(self, function, *arguments):
        """One task for all who ask."""
        if (key := (function, *arguments)) not in self._tasks:
            self._tasks[key] = asyncio.ensure_future(function(*arguments))
        return self._tasks[key]

    def _left(self, grace=0):
        deadline = self._options.deadline
        return None if deadline is None else max(deadline + grace - elapsed(), 0.01)


def conversion(case, name):
    """What the conversion behind a contender took and built, or None."""
    record = case.path(f"{name}.json")
    return json.loads(record.read_text()) if record.exists() else None


def _environment():
    return {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def _write_sample(case):
    folder = case.path("data")
    folder.mkdir(exist_ok=True)
    for index, batch in enumerate(case.sample()):
        # As a stack of one batch, which --batch-size does not cut.
        np.savez(folder / f"{index:02d}.npz", **{k: array[None] for k, array in batch.items()})
    return folder


def _reported(folder):
    report = json.loads((folder / "assets.extra" / "tftrt_report.json").read_text())
    engines = [{k: v for k, v in e.items() if k not in _BULKY} for e in report["engines"]]
    return {"nodes": report["nodes"], "engines": engines}
