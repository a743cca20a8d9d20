"""Start the Triton server that NVIDIA's wheel holds, with this Python behind its models.

pip install --no-deps --target build/triton -r serving/triton-requirements.txt
python serving/triton.py --model-repository=models [more of tritonserver's flags]

It listens on loopback, unless --http-address, --grpc-address or --metrics-address says otherwise.
"""

import functools
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PACKAGES = Path(__file__).absolute().parents[1] / "build/triton"
SERVER = PACKAGES / "pytriton/tritonserver"
LIBRARIES = PACKAGES / "nvidia_pytriton.libs"


def prepare(folder: Path) -> None:
    """The wheel has a stub for each Python. The backend wants one, beside itself."""
    version = sysconfig.get_python_version()
    stub = SERVER / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        sys.exit(f"{stub} is missing. Install it with:\n{__doc__.splitlines()[2]}")
    libpython = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{version}.so.1.0")
    if not libpython.exists():
        sys.exit(f"Triton embeds Python, and {libpython} is missing. Install libpython{version}.")
    shutil.copytree(SERVER / "backends/python", folder / "python")
    Path(shutil.copy(stub, folder / "python")).chmod(0o755)
    # The wheel brings a libpython for one version, which would not suit this standard library.
    for library in (libpython, *LIBRARIES.glob(f"libpython3-*.{sys.version_info.minor}.so*")):
        (folder / library.name).symlink_to(libpython)


def command(folder: Path, flags: list[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment. `folder` must be empty, and outlive the server."""
    prepare(folder)
    arguments = [str(SERVER / "bin/tritonserver"), f"--backend-directory={folder}"]
    arguments += [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    # The embedded Python takes its packages from the first python3 on the path.
    first = {"PATH": [Path(sys.executable).parent], "LD_LIBRARY_PATH": [folder, LIBRARIES]}
    paths = {
        name: ":".join(map(str, filter(None, [*folders, os.environ.get(name)])))
        for name, folders in first.items()
    }
    return arguments + flags, os.environ | paths


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="tftrt-") as folder:
        arguments, environment = command(Path(folder), sys.argv[1:])
        with subprocess.Popen(arguments, env=environment, start_new_session=True) as server:
            # The first signal lets requests finish. The next ends the server and its models' stubs.
            stops = iter([server.terminate])
            kill = functools.partial(os.killpg, server.pid, signal.SIGKILL)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: next(stops, kill)())
            return server.wait()


if __name__ == "__main__":
    sys.exit(main())
