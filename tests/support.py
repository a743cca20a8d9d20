"""Save, convert, reload and compare models, and check that engines did the work."""

import contextlib
import dataclasses
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import tensorflow as tf

import tftrt_ext

ROOT = Path(__file__).parent.parent
COUNTERS = ("engine_runs", "fallback_runs", "engines_built", "engines_loaded", "build_failures")


def save_function(folder, function, *specs, **tracked):
    """A SavedModel whose `serving_default` is `function`. Pass the variables that it reads too."""
    module = tf.Module()
    for name, value in tracked.items():
        setattr(module, name, value)
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return Path(folder)


def converter_for(source, **options):
    defaults = {"use_dynamic_shape": True, "optimization_level": 0}
    converter = tftrt_ext.TrtGraphConverterV2(source, **defaults | options)
    converter.convert()
    return converter


def convert(source, batches=None, *, destination=None, **options):
    """Convert, build on `batches` if given, and save. Returns the new folder."""
    converter = converter_for(source, **options)
    if batches is not None:
        converter.build(batches)
    destination = Path(destination or f"{source}_trt")
    converter.save(destination)
    return destination


def summary_of(converter):
    lines = []
    converter.summary(print_fn=lines.append)
    return "\n".join(lines)


def segments_of(folder):
    """The engine nodes that a converted model stores."""
    files = (Path(folder) / "assets").glob("*.tftrt")
    return [segment for file in files for segment in tftrt_ext.bundle.read(file).segments]


def call(model, batch, key="serving_default"):
    """`model` is loaded or a folder; `batch` is a dict, or arrays in the order of their names."""
    if isinstance(model, str | Path):
        model = tf.saved_model.load(str(model))
    function = model.signatures[key]
    specs = function.structured_input_signature[1]
    if not isinstance(batch, dict):
        arrays = batch if isinstance(batch, tuple | list) else [batch]
        batch = dict(zip(sorted(specs), arrays, strict=True))
    outputs = function(**{k: tf.constant(v, specs[k].dtype) for k, v in batch.items()})
    return {name: value.numpy() for name, value in outputs.items()}


@dataclasses.dataclass
class Counts:
    """What `stats()` counted, over all nodes."""

    engine_runs: int = 0
    fallback_runs: int = 0
    engines_built: int = 0
    engines_loaded: int = 0
    build_failures: int = 0
    fallback_reasons: Counter = dataclasses.field(default_factory=Counter)
    nodes: list = dataclasses.field(default_factory=list)
    """The nodes that answered with an engine."""
    backends: set = dataclasses.field(default_factory=set)

    def add(self, row, before=None):
        before = before or dict.fromkeys(COUNTERS, 0) | {"fallback_reasons": {}}
        for name in COUNTERS:
            setattr(self, name, getattr(self, name) + row[name] - before[name])
        self.fallback_reasons += Counter(row["fallback_reasons"]) - Counter(
            before["fallback_reasons"]
        )
        if row["engine_runs"] > before["engine_runs"]:
            self.nodes.append(row["node"])
            self.backends.add(row["backend"])

    def assert_on_engines(self, nodes=None):
        assert self.engine_runs > 0 and self.fallback_runs == 0, self
        assert nodes is None or len(self.nodes) == nodes, self


def _rows():
    return {row.node: dataclasses.asdict(row) for row in tftrt_ext.stats()}


@contextlib.contextmanager
def counting():
    """Yields a `Counts`, which holds what the block added once it ends."""
    counts, before = Counts(), _rows()
    yield counts
    for node, row in _rows().items():
        counts.add(row, before.get(node))


def assert_close(actual, expected, rtol=1e-5, atol=1e-5):
    assert sorted(actual) == sorted(expected)
    for name, want in expected.items():
        got = np.asarray(actual[name])
        want = np.asarray(want)
        assert (got.dtype.kind, got.shape) == (want.dtype.kind, want.shape), name
        if want.dtype.kind == "f":
            assert got.dtype == want.dtype, name
            np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


def assert_same_on_engines(source, converted, batches, *, nodes=None, key="serving_default", **tol):
    """The converted model gives the original's answers, from engines and with no fallback."""
    original, model = tf.saved_model.load(str(source)), tf.saved_model.load(str(converted))
    with counting() as counts:
        for batch in batches:
            assert_close(call(model, batch, key), call(original, batch, key), **tol)
    counts.assert_on_engines(nodes)
    return counts


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def cosine_distance(actual, expected):
    a, b = np.ravel(actual).astype(np.float64), np.ravel(expected).astype(np.float64)
    return 1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b))


def run_python(*arguments, timeout=600, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        **{"cwd": ROOT, "capture_output": True, "text": True, "timeout": timeout} | options,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def in_new_process(jobs, scratch, **options):
    """Each job is (folder, tags, [(signature, batch), ...]). Gives its outputs and counts."""
    file = Path(scratch) / "jobs.pickle"
    file.write_bytes(pickle.dumps(jobs))
    run_python("-m", "tests.support", file, **options)
    results = pickle.loads(file.read_bytes())
    return [(outputs, Counts(**counts)) for outputs, counts in results]


def _serve_jobs(file):
    tf.config.experimental.enable_tensor_float_32_execution(False)
    results = []
    for folder, tags, requests in pickle.loads(file.read_bytes()):
        with counting() as counts:
            model = tf.saved_model.load(str(folder), tags)
            outputs = [call(model, batch, key) for key, batch in requests]
        results.append((outputs, vars(counts)))
    file.write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _serve_jobs(Path(sys.argv[1]))
