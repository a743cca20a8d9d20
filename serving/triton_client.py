"""Run serving/triton.py on free ports of loopback, and call it through tritonclient."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from serving import triton

sys.path.append(str(triton.PACKAGES))

import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class Server:
    def __init__(self, process: subprocess.Popen, ports: dict[str, int], log: Path) -> None:
        self.process, self.ports, self.log = process, ports, log
        self.client = grpc.InferenceServerClient(
            f"127.0.0.1:{ports['grpc']}", channel_args=_CHANNEL
        )

    def infer(self, model: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        result = self.client.infer(model, inputs_of(arrays), client_timeout=120)
        return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}

    def counters(self, model: str) -> Counter[str]:
        """From its metrics page, each summed over its other labels."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.ports['metrics']}/metrics", timeout=30) as page:
            rows = re.findall(r"^(\w+)\{(.*)\} (\S+)$", page.read().decode(), re.MULTILINE)
        totals: Counter[str] = Counter()
        for name, labels, value in rows:
            if f'model="{model}"' in labels:
                totals[name] += int(float(value))
        return totals

    def wait_until(self, condition: Callable[[], bool], seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(InferenceServerException):
                if condition():
                    return
            time.sleep(0.2)
        raise RuntimeError(f"Triton is not ready. Its log ends:\n{self.log.read_text()[-6000:]}")


def inputs_of(arrays: dict[str, np.ndarray]) -> list[grpc.InferInput]:
    return [
        grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def _free_ports(*names: str) -> dict[str, int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {name: each.getsockname()[1] for name, each in zip(names, held, strict=True)}


@contextlib.contextmanager
def serving(repository: Path, *flags: str, **environment: str) -> Iterator[Server]:
    ports = _free_ports("http", "grpc", "metrics")
    command = [sys.executable, triton.__file__, f"--model-repository={repository}", *flags]
    command += [f"--{name}-port={port}" for name, port in ports.items()]
    with (
        tempfile.NamedTemporaryFile(prefix="tftrt-") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        server = Server(process, ports, Path(log.name))
        try:
            server.wait_until(lambda: "Started Metrics Service" in server.log.read_text())
            server.wait_until(server.client.is_server_ready)
            yield server
        finally:
            server.client.close()
            process.terminate()
            try:
                process.wait(90)
            except subprocess.TimeoutExpired:
                process.terminate()
