"""Compiles the op library against the installed TensorFlow. BUILD.md lists the settings."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

OPS = Path("tftrt_ext/ops")

if (TENSORFLOW_SPEC := importlib.util.find_spec("tensorflow")) is None:
    sys.exit("tftrt_ext compiles against TensorFlow: install it, or let pip isolate the build.")
TENSORFLOW = Path(TENSORFLOW_SPEC.origin).parent


def ask_tensorflow() -> dict:
    """Its version and flags. Importing it takes seconds, so the answer is kept."""
    stamp = f"{TENSORFLOW} {Path(TENSORFLOW_SPEC.origin).stat().st_mtime_ns}"
    kept = Path("build", f"tf-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}.json")
    if not kept.exists():
        import tensorflow as tf

        answer = {
            "version": ".".join(tf.__version__.split(".")[:2]),
            "build": f"{tf.__version__} {tf.version.GIT_VERSION} {tf.test.is_built_with_cuda()}",
            "compile": tf.sysconfig.get_compile_flags(),
            "link": tf.sysconfig.get_link_flags(),
        }
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(answer))
    return json.loads(kept.read_text())


def tensorflow_distribution() -> str:
    """A user of tensorflow-cpu must not be given tensorflow on top of it."""
    has_cpu_build = any(TENSORFLOW.parent.glob("tensorflow_cpu-*.dist-info"))
    return "tensorflow-cpu" if has_cpu_build else "tensorflow"


def find_folder(variable: str, header: str, usual: list[Path]) -> Path | None:
    if chosen := os.environ.get(variable):
        if not Path(chosen, header).exists():
            sys.exit(f"{variable} is {chosen}, but {header} is not there.")
        return Path(chosen).absolute()
    return next((folder for folder in usual if (folder / header).exists()), None)


def tensorrt_flags() -> list[str]:
    """None unless NVIDIA's headers are found. The libraries are only opened at run time."""
    system = [Path(f"/usr/include/{platform.machine()}-linux-gnu"), Path("/usr/include")]
    tensorrt = find_folder("TENSORRT_INCLUDE_DIR", "NvInfer.h", system)
    if tensorrt is None:
        print("TENSORRT_INCLUDE_DIR is not set: building without the native TensorRT backend")
        return []
    usual = [TENSORFLOW / "include/third_party/gpus/cuda/include", Path("/usr/local/cuda/include")]
    cuda = find_folder("CUDA_INCLUDE_DIR", "cuda_runtime_api.h", usual + system)
    if not (tensorrt / "NvOnnxParser.h").exists() or cuda is None:
        message = (
            "The native TensorRT backend needs NvOnnxParser.h beside NvInfer.h, and "
            "CUDA_INCLUDE_DIR set to the folder of cuda_runtime_api.h."
        )
        if os.environ.get("TENSORRT_INCLUDE_DIR"):
            sys.exit(message)
        print(message, "Building without it.")
        return []
    # As system folders, /usr/include and its like would upset the compiler's own search order.
    folders = [folder for folder in (tensorrt, cuda) if folder not in system]
    return ["-DTFTRT_EXT_WITH_TENSORRT", *(f"-isystem{folder}" for folder in folders)]


def is_current(target: Path, dependencies: Path) -> bool:
    if not (target.exists() and dependencies.exists()):
        return False
    rule = dependencies.read_text().partition(": ")[2].replace("\\\n", " ")
    names = [name.replace("\\ ", " ") for name in re.split(r"(?<!\\)\s+", rule.strip())]
    # pip puts TensorFlow somewhere new for each build. The target's path says which one it was.
    sources = [Path(name) for name in names if "/tensorflow/include/" not in name]
    built = target.stat().st_mtime_ns
    return all(source.exists() and source.stat().st_mtime_ns <= built for source in sources)


class BuildOps(build_ext):
    """The library has no Python ABI. It is named after the TensorFlow that it needs instead."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}_tf{TF['version']}.so"

    def run(self) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        # TensorFlow's headers are the system's, in that their warnings are not ours to fix.
        tensorflow = [re.sub("^-I", "-isystem", flag) for flag in TF["compile"]]
        common = [*compiler, "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall", "-I."]
        common += [*tensorflow, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        tensorrt = tensorrt_flags()

        def compile_source(source: Path) -> Path:
            command = common + tensorrt if source.parent.name == "tensorrt" else common
            stamp = repr([command, TF["build"]]).replace(str(TENSORFLOW), "")
            settings = hashlib.sha256(stamp.encode()).hexdigest()[:12]
            target = Path("build/objects", settings, source.relative_to(OPS)).with_suffix(".o")
            dependencies = target.with_suffix(".d")
            if self.force or not is_current(target, dependencies):
                print("compiling", source, flush=True)
                target.parent.mkdir(parents=True, exist_ok=True)
                self.produce(target, [*command, "-MD", "-MF", dependencies, "-c", source])
            return target

        (extension,) = self.extensions
        with ThreadPoolExecutor(int(self.parallel or min(8, os.cpu_count() or 1))) as pool:
            objects = list(pool.map(compile_source, map(Path, extension.sources)))
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        link = [*TF["link"], "-ldl", "-pthread", *shlex.split(os.environ.get("LDFLAGS", ""))]
        self.produce(library, [*compiler, "-shared", *objects, *link])

    def produce(self, target: Path, command: list) -> None:
        """Replaces the target at a stroke, since a running process may have it open."""
        partial = target.with_name(f".{os.getpid()}.{target.name}")
        try:
            subprocess.run([*command, "-o", partial], check=True)
            partial.replace(target)
        except FileNotFoundError:
            sys.exit(f"The compiler {command[0]} was not found: install g++, or set CXX.")
        except subprocess.CalledProcessError:
            sys.exit(f"{command[0]} failed to make {target}. BUILD.md lists what the build needs.")
        finally:
            partial.unlink(missing_ok=True)


class Wheel(bdist_wheel):
    """For the same reason, one wheel serves every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


TF = ask_tensorflow()
# The two files that include TensorFlow take the longest, so they start first.
SOURCES = [*sorted(OPS.glob("*.cc")), *sorted(OPS.glob("*/*.cc"))]

setup(
    install_requires=[
        f"{tensorflow_distribution()}=={TF['version']}.*",
        "jinja2",
        "ml-dtypes",
        "numpy<2.6",  # TensorFlow 2.22 allows 2.6, but cannot be imported with it.
        "onnx>=1.18",
        "onnx-ir>=1.2",
        "onnxruntime>=1.23",
        "onnxscript>=0.7.2",
        "pillow",
        "tqdm",
        "typer",
    ],
    ext_modules=[Extension("tftrt_ext.ops.libtftrt_ext", [str(source) for source in SOURCES])],
    cmdclass={"build_ext": BuildOps, "bdist_wheel": Wheel},
)
