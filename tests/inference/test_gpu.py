"""`tftrt_ext.load` on TensorRT: lanes, their recorded graphs, and tensors that stay on the GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from tests import support
from tests.inference.test_load import request, save_ranker
from tests.runtime import support as segments
from tests.runtime.support import batches, dense_answer, relative_error, rows
from tests.runtime.test_choices import TENSORRT, use
from tftrt_ext import bundle, runtime
from tftrt_ext.core.profiles import Profile
from tftrt_ext.runtime.program import Place, Program

EVERY_BACKEND = pytest.mark.parametrize(
    "backend",
    ["onnxruntime", *(pytest.param(name, marks=pytest.mark.gpu) for name in TENSORRT.args[1])],
)


def in_use():
    gc.collect()
    return tf.config.experimental.get_memory_info("GPU:0")["current"]


def program_of(segment, folder):
    stored, count = bundle.write(folder / "bundle", [segment]), len(segment.inputs)
    program = Program(Place(), as_tensors=False, unchecked=True)
    program.add_step(stored.keys[segment.name], stored.path, range(count), len(segment.outputs))
    for number, output in enumerate(segment.outputs, count):
        program.add_result(output.name, number, np.dtype(output.dtype))
    return program


@EVERY_BACKEND
def test_padded_round_trips_replay_one_graph_and_overlap(tmp_path, backend, monkeypatch):
    use(backend, monkeypatch)
    on_gpu = backend != "onnxruntime"
    free = on_gpu and in_use()
    program = program_of(segments.dense(profiles=(batches(8),), pads_batch=True), tmp_path)

    def error(x):
        return relative_error(program.run([x])["y"], dense_answer(x))  # noqa: F821

    requests = [rows(count, seed) for seed, count in enumerate([7, 3, 5, 8, 1, 6, 8, 2])]
    launches, runs = runtime.cuda_graph_launches(), runtime.lane_runs()
    assert max(map(error, requests)) < 1e-5
    assert runtime.cuda_graph_launches() - launches == 5 * on_gpu
    with ThreadPoolExecutor(32) as pool:
        assert max(pool.map(error, requests * 100)) < 1e-5
    assert runtime.lane_runs() - runs == 808 * on_gpu
    del program
    assert not on_gpu or in_use() - free < 2**16


@EVERY_BACKEND
def test_a_large_request_arrives_whole(tmp_path, backend, monkeypatch):
    """Several threads copy it, and its bytes do not divide evenly among them."""
    use(backend, monkeypatch)
    x = np.arange(5_000_001, dtype=np.float32)
    model = segments.model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    program = program_of(segments.segment(model, profiles=(Profile.exact((x.shape,)),)), tmp_path)
    runs = runtime.lane_runs()
    for step in range(5):
        np.testing.assert_array_equal(program.run([x + step])["y"], -(x + step))
    assert runtime.lane_runs() - runs == 5 * (backend != "onnxruntime")


@EVERY_BACKEND
def test_int64_and_shape_inputs_make_the_round_trip(tmp_path, backend, monkeypatch):
    use(backend, monkeypatch)
    text = """(int64[n] x, int64[2] shape) => (int64[a,b] y) {
        less = Sub(x, one) y = Reshape(less, shape) }"""
    profile = Profile(((1,), (1, 1)), ((12,), (3, 4)), ((36,), (6, 6)))
    model = segments.model(text, one=np.int64(1))
    program = program_of(
        segments.segment(model, shape_inputs=["shape"], profiles=(profile,)), tmp_path
    )
    runs = runtime.lane_runs()
    for start, shape in enumerate([(3, 4), (2, 6), (1, 5)] * 5):
        x = np.arange(-start, np.prod(shape) - start)
        y = program.run([x, np.array(shape)])["y"]
        np.testing.assert_array_equal(y, x.reshape(shape) - 1, strict=True)
    assert runtime.lane_runs() - runs == 15 * (backend != "onnxruntime")


@EVERY_BACKEND
def test_a_model_takes_and_gives_tensors_on_either_side(tmp_path, backend, monkeypatch):
    use(backend, monkeypatch)
    source, converted = save_ranker(tmp_path, seed=len(backend))
    assert not support.segments_of(converted)[0].needs_int64  # TensorRT 8.6 would decline it.
    original = tf.saved_model.load(source)
    for as_tensors in False, True:
        model = tftrt_ext.load(converted, as_tensors=as_tensors)
        assert model.signatures["serving_default"].is_direct
        with support.counting() as counts:
            for wrap in np.asarray, tf.identity:
                for seed, count in enumerate([4, 4, 4, 4, 4, 1, 9]):
                    batch = request(count, seed)
                    answer = model(**{name: wrap(array) for name, array in batch.items()})
                    if as_tensors:
                        assert answer["y"].device == Place().name
                        answer["y"] += 0  # A kernel of TensorFlow's reads it.
                    support.assert_close(answer, support.call(original, batch))
        assert (counts.engine_runs, counts.fallback_reasons) == (12, {"no_profile": 2})
