"""Compile loader.cc against the TensorFlow wheel's libraries, and talk to it."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import tensorflow as tf

from tftrt_ext import runtime
from tftrt_ext.data.warmup import parse_tensor

SOURCE = Path(__file__).with_name("loader.cc")


class LoaderError(RuntimeError):
    pass


def compiled():
    """The program's path. It is compiled once for each source and TensorFlow."""
    version = hashlib.sha256(SOURCE.read_bytes() + tf.__version__.encode()).hexdigest()[:12]
    program = SOURCE.parents[2] / "build" / f"loader-{version}"
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        partial = program.with_suffix(f".{os.getpid()}")
        flags = [flag.replace("-I", "-isystem", 1) for flag in tf.sysconfig.get_compile_flags()]
        libraries = [
            "-Wl,--no-as-needed",
            "-l:libtensorflow_cc.so.2",
            *tf.sysconfig.get_link_flags(),
        ]
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        command = [*compiler, "-O1", "-DNDEBUG", *flags, SOURCE, *libraries]
        subprocess.run([*command, "-ldl", "-pthread", "-o", partial], check=True)
        partial.replace(program)
    return program


class Loader:
    """One model in a process that has no Python. With no `ops`, it knows only TensorFlow's."""

    def __init__(self, model, ops=runtime.LIBRARY_PATH, **environment):
        folders = [tf.sysconfig.get_lib(), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self._scratch = tempfile.TemporaryDirectory(prefix="tftrt-")
        self.process = subprocess.Popen(
            [compiled(), model, *filter(None, [ops])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "LD_LIBRARY_PATH": ":".join(folders), **environment},
        )
        try:
            self._answer()
        except LoaderError:
            self.close()
            raise

    def ask(self, command):
        print(command, file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        words = self.process.stdout.readline().split()
        if words[:1] != ["ok"]:
            raise LoaderError(" ".join(words[1:]) or f"it ended with status {self.process.wait()}")
        return words[1:]

    def _request(self, batch):
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        for part in ("in", "out"):
            (folder / part).mkdir()
        for name, array in batch.items():
            (folder / "in" / name).write_bytes(tf.make_tensor_proto(array).SerializeToString())
        return folder

    def run(self, batch):
        folder = self._request(batch)
        self.ask(f"run {folder}")
        return {file.name: parse_tensor(file.read_bytes()) for file in (folder / "out").iterdir()}

    def add(self, batch):
        self.ask(f"add {self._request(batch)}")

    def metrics(self):
        """Each metric by the last part of its name, summed over its labels."""
        totals = Counter()
        for entry in self.ask("metrics"):
            labelled, _, value = entry.rpartition("=")
            totals[labelled.split(",")[0].rpartition("/")[2]] += int(value)
        return totals

    def close(self):
        """The exit status."""
        self.process.communicate(timeout=600)
        self._scratch.cleanup()
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            self.process.kill()
        if (status := self.close()) and kind is None:
            raise LoaderError(f"it ended with status {status}")
