"""A process for each job, so that its memory goes with it and a crash costs only that job."""

import asyncio
import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_START = time.monotonic()
_EXITING = 5
_LONGEST_LINE = 1 << 24


class Failure(Exception):
    pass


def elapsed():
    return time.monotonic() - _START


def say(text):
    kilobytes = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]
    print(f"[{elapsed():4.0f} s, {int(kilobytes) >> 20:3} GB free] {text}", flush=True)


class Process:
    """What it writes to its standard error goes to `log`."""

    def __init__(self, process, log):
        self._process, self._log, self._failure = process, log, None
        self._is_stopped = False

    @classmethod
    async def start(cls, command, environment, log):
        with log.open("w") as errors:
            try:
                process = await asyncio.create_subprocess_exec(
                    *map(str, command),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=errors,
                    cwd=ROOT,
                    env=environment,
                    limit=_LONGEST_LINE,
                    preexec_fn=os.setpgrp,  # So that `stop` reaches its compilers and builders.
                )
            except OSError as error:
                raise Failure(f"did not start: {error}") from None
        return cls(process, log)

    async def ask(self, message, seconds):
        if self._failure:
            raise Failure(self._failure)
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        return await self.read(seconds)

    async def read(self, seconds):
        if line := await self._within(seconds, self._process.stdout.readline()):
            return json.loads(line)
        await self._within(_EXITING, self._process.wait())
        raise await self._fail()

    async def finish(self, seconds):
        await self._within(seconds, self._process.communicate())
        if self._process.returncode:
            raise await self._fail()
        await self.stop()

    async def stop(self):
        self.send(signal.SIGKILL)
        self._is_stopped = True
        await self._process.wait()

    def send(self, number):
        """Signals it, with all that it has started."""
        if not self._is_stopped:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    async def _within(self, seconds, awaitable):
        try:
            return await asyncio.wait_for(awaitable, seconds)
        except asyncio.TimeoutError:
            raise await self._fail("was stopped, out of time") from None

    async def _fail(self, cause=None):
        await self.stop()
        lines = self._log.read_text(errors="replace").strip().splitlines()
        errors = [line for line in lines if re.match(r"[\w.]*(error|Error|Exception): ", line)]
        said = f": {errors[-1][:300]}" if errors else ""
        cause = cause or f"ended with status {self._process.returncode}"
        self._failure = f"{cause} (see {self._log.name}){said}"
        return Failure(self._failure)
