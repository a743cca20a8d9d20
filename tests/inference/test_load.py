"""`tftrt_ext.load` gives what TensorFlow's signatures give, and counts as they do."""

import functools
import gc
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from tests import nets, support
from tests.savedmodel.kinds import KINDS
from tests.serving import stored
from tftrt_ext import InputError, StateError

pytestmark = pytest.mark.slow

SPECS = tf.TensorSpec([None, 8], name="x"), tf.TensorSpec([None], tf.int64, "ids")
EVERYWHERE = pytest.mark.parametrize("where", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])


def request(count, seed=0):
    random = np.random.default_rng([count, seed])
    return {"x": random.standard_normal((count, 8), "f4"), "ids": random.integers(0, 50, count)}


def save_ranker(folder, seed=0):
    """Equal models share their engines, so a test that watches those takes a seed of its own."""
    table = tf.Variable(np.random.default_rng(seed).standard_normal((50, 8), "f4"))

    def serve(x, ids):
        y = tf.tanh(tf.gather(table, ids) * x + 1)
        best = tf.argmax(y, 1)
        scores = {"y": y, "again": y, "total": tf.reduce_sum(y), "high": y > 0.5}
        return scores | {"best": best, "small": tf.cast(best, tf.int32), "echo": x, "one": 1.0}

    source = support.save_function(folder / "source", serve, *SPECS, table=table)
    converted = support.convert(source, [request(1), request(8)], allow_build_at_runtime=False)
    gc.collect()  # The converter has the bundle open.
    return source, converted


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    return save_ranker(tmp_path_factory.mktemp("ranker"))


@pytest.fixture(scope="module")
def model(ranker):
    return tftrt_ext.load(ranker[1])


@pytest.fixture(scope="module")
def original(ranker):
    loaded = tf.saved_model.load(ranker[0])
    return lambda batch: support.call(loaded, batch)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_hits_and_misses_answer_and_count_as_in_tensorflow(ranker, original, as_tensors):
    batches = [request(count) for count in (1, 5, 9, 0, 8)]
    loaded, ours = tf.saved_model.load(ranker[1]), tftrt_ext.load(ranker[1], as_tensors=as_tensors)
    with support.counting() as expected:
        for batch in batches:
            support.call(loaded, batch)
    with support.counting() as counts:
        answers = [ours(**batch) for batch in batches]
    assert counts == expected and (counts.engine_runs, counts.fallback_runs) == (3, 2)
    for answer, batch in zip(answers, batches, strict=True):
        support.assert_close(answer, original(batch))
        assert all(isinstance(v, tf.Tensor if as_tensors else np.ndarray) for v in answer.values())


def test_a_direct_model_needs_neither_tensorflows_dispatch_nor_its_files(tmp_path, monkeypatch):
    source, converted = save_ranker(tmp_path, seed=1)
    expected = [support.call(source, request(count)) for count in (3, 20)]
    shutil.rmtree(converted / "variables")
    with support.counting() as loading:
        model = tftrt_ext.load(converted)
    shutil.rmtree(converted)
    assert model.signatures["serving_default"].is_direct and loading.engines_loaded == 1
    model(**request(3))  # The engine proves itself.
    with monkeypatch.context() as patch:
        patch.delattr(tf, "constant")
        support.assert_close(model(**request(3)), expected[0])
    support.assert_close(model(**request(20)), expected[1])


class Foreign:
    """Has nothing but DLPack's two methods."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "wrap",
    [
        *(tf.constant, tf.Variable, Foreign, read_only, unaligned, np.asfortranarray),
        lambda a: tf.experimental.dlpack.to_dlpack(tf.constant(a)),
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype("f8" if a.dtype.kind == "f" else "i2"),
        lambda a: a.astype(a.dtype.newbyteorder()),
        np.ndarray.tolist,
    ],
)
def test_every_kind_of_array_reaches_the_engine(model, original, wrap):
    batch = request(4)
    with support.counting() as counts:
        answer = model(**{name: wrap(array) for name, array in batch.items()})
    support.assert_close(answer, original(batch))
    counts.assert_on_engines(1)


def test_each_returned_array_has_memory_of_its_own(model, original):
    batches = [request(4, seed) for seed in range(8)]
    answers = [model(batch["ids"], x=batch["x"]) for batch in batches]
    for answer, batch in zip(answers, batches, strict=True):
        support.assert_close(answer, original(batch))
        assert not np.shares_memory(answer["y"], answer["again"])
        assert not np.shares_memory(answer["echo"], batch["x"])
        answer["one"][...] = 7
    assert model(**batches[0])["one"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": None, "idz": [1]}, r"lacks \['ids'\].*'idz' \(for 'ids'\?\).*\['ids', 'x'\]"),
        ({"x": np.ones(8, "f4")}, r"'x' has rank 1.*rank 2.*batch dimension"),
        ({"x": np.ones((2, 7), "f4")}, r"'x' has shape \(2, 7\).*\(None, 8\)"),
        ({"x": np.ones((2, 8), "i4")}, "'x' has dtype int32.*takes float32"),
        ({"ids": tf.ones(2)}, "'ids' has dtype float32.*takes int64"),
        ({"ids": np.uint64([1, 2**63])}, "'ids' holds uint64 values that do not fit in int64"),
        ({"x": [[1.0], []]}, "'x' cannot be read as a dense float32 tensor"),
        ({"x": "text"}, "'x' has dtype <U4"),
    ],
)
def test_a_bad_input_is_named(model, change, message):
    with pytest.raises(InputError, match=message):
        model(**{k: v for k, v in (request(2) | change).items() if v is not None})


@EVERYWHERE
def test_nodes_in_a_row_count_once_when_a_later_one_misses(tmp_path, where):
    def converted(seed, largest):
        source = nets.save_dense(tmp_path / str(seed), seed)
        data = [nets.normal(1, 8), nets.normal(largest, 8)]
        return tf.saved_model.load(support.convert(source, data, allow_build_at_runtime=False))

    parts = [converted(1, 8), converted(2, 4)]
    first, second = (part.signatures["serving_default"] for part in parts)
    folder = support.save_function(
        tmp_path / "both", lambda x: second(x=first(x=x)["y"]), nets.ROWS, parts=parts
    )
    model, loaded = tftrt_ext.load(folder), tf.saved_model.load(folder)
    assert model.signatures["serving_default"].is_direct
    for count, runs in (2, 2), (6, 1), (9, 0):
        with support.counting() as expected:
            wanted = support.call(loaded, x := nets.normal(count, 8))
        with support.counting() as counts:
            support.assert_close(model(x), wanted)
        assert counts == expected and counts.engine_runs == runs


@pytest.mark.parametrize(
    ("kind", "is_direct"),
    [
        ("keras3_export", True),
        ("tf1_graph_with_tags", True),
        ("text_classifier", False),
        ("branches", False),
    ],
)
def test_kinds_of_model_converted_or_not(tmp_path, kind, is_direct):
    usage = KINDS[kind](source := tmp_path / "source")
    data = dict.fromkeys(usage.keys, usage.batches)
    converted = support.convert(source, data, input_saved_model_tags=usage.tags)
    reference = tf.saved_model.load(source, usage.tags)
    for folder in source, converted:
        with tftrt_ext.load(folder, usage.tags) as model, support.counting() as counts:
            for key, batch in ((key, batch) for key in usage.keys for batch in usage.batches):
                signature = model.signatures[key]
                assert signature.is_direct == (is_direct and folder == converted)
                answer = signature(**batch) if isinstance(batch, dict) else signature(batch)
                support.assert_close(answer, support.call(reference, batch, key))
    counts.assert_on_engines()


@EVERYWHERE
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_assert_on_an_input_is_checked_on_the_host(tmp_path, dtype, where):
    table = nets.weight(50, 8)

    def serve(ids):
        tf.debugging.assert_less(ids, tf.constant(40, dtype), "no such word")
        return {"y": nets.dense(tf.gather(table, ids), table[:8])}

    spec = tf.TensorSpec([None], dtype, "ids")
    source = support.save_function(tmp_path / "source", serve, spec, table=table)
    good, bad = np.array([3, 39], dtype), np.array([3, 40], dtype)
    expected, converted = support.call(source, good), support.convert(source, [good])
    for folder in converted, support.convert(converted, [good]):
        model, loaded = tftrt_ext.load(folder), tf.saved_model.load(folder)
        assert model.signatures["serving_default"].is_direct
        nodes = loaded.signatures["serving_default"].graph.get_operations()
        assert {op.type for op in nodes if "CPU" in op.device} >= (
            {"Less", "All", "Assert"} if dtype == "int32" else set()
        )
        for call in model, functools.partial(support.call, loaded):
            with support.counting() as counts:
                support.assert_close(call(good), expected)
            counts.assert_on_engines(1)
            with pytest.raises(tf.errors.InvalidArgumentError, match="no such word"):
                call(bad)


@pytest.mark.parametrize(
    "part",
    [
        lambda ids: tf.reshape(ids, [-1, tf.shape(ids)[-1]]),
        tf.transpose,
        lambda ids: ids[..., ::-2, None],
        lambda ids: ids[1, 1:3],
    ],
    ids=["reshaped", "transposed", "strided", "one row"],
)
def test_an_assert_on_a_rearranged_input_is_checked_on_the_host(part, tmp_path):
    table = nets.weight(50, 8)

    def serve(ids):
        tf.debugging.assert_less(part(ids), 40, "no such word")
        return {"y": nets.dense(tf.gather(table, ids), table[:8])}

    spec = tf.TensorSpec([None, None], "int32", "ids")
    source = support.save_function(tmp_path / "source", serve, spec, table=table)
    good = np.arange(8, dtype="int32").reshape(2, 4)
    model = tftrt_ext.load(support.convert(source, [good]))
    assert model.signatures["serving_default"].is_direct
    for place in np.ndindex(good.shape):
        ids = good.copy()
        ids[place] = 45
        if np.max(part(tf.constant(ids))) == 45:
            with pytest.raises(tf.errors.InvalidArgumentError, match="no such word"):
                model(ids)
        else:
            with support.counting() as counts:
                support.assert_close(model(ids), support.call(source, ids))
            counts.assert_on_engines(1)


SERVER = """
import sys
import numpy as np
import tftrt_ext

assert "onnx_ir" not in sys.modules
model, x = tftrt_ext.load(sys.argv[1]), np.random.default_rng(0).normal(size=(4, 32))
first, *_, last = (model(x)["y"] for _ in range(5))
assert 1e-4 < abs(first - last).max() < 0.1
assert sum(node.engine_runs for node in tftrt_ext.stats()) == 5
"""


def test_a_server_imports_the_converter_only_to_calibrate_on_its_requests(tmp_path):
    kernel, spec = nets.weight(32, 32), tf.TensorSpec([None, 32])
    source = support.save_function(
        tmp_path / "source", lambda x: {"y": nets.dense(x, kernel)}, spec, kernel=kernel
    )
    folder = support.convert(source, precision_mode="INT8", live_calibration_requests=2)
    support.run_python("-c", SERVER, folder)


def test_a_model_of_the_first_release():
    with tftrt_ext.load(stored.model(1)) as model, support.counting() as counts:
        for images, scores in stored.answers(1):
            assert support.cosine_distance(model(images=images)["scores"], scores) < 1e-3
    counts.assert_on_engines()


def test_bfloat16_defaults_and_the_choice_of_a_signature(tmp_path):
    module = tf.Module()
    two = tf.constant(2.0)

    @tf.function(input_signature=[SPECS[0], tf.TensorSpec([], name="k")])
    def function(x, k=two):
        return {"y": tf.cast(tf.tanh(x * k + 1), tf.bfloat16)}

    tf.saved_model.save(module, tmp_path / "source", {"a": function, "b": function})
    x = request(2)["x"]
    data = {"a": [{"x": x, "k": np.float32(2)}]}
    model = tftrt_ext.load(support.convert(tmp_path / "source", data))
    y = model.signatures["b"](x=x)["y"]
    assert y.dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(y.astype("f4"), np.tanh(2 * x + 1), rtol=2**-8)
    with pytest.raises(InputError, match=r"model.signatures\[key\].*\['a', 'b'\]"):
        model(x=x)


def test_predict_runs_the_rows_in_batches(dense, model, tmp_path):
    x = nets.normal(10, *tftrt_ext.load(dense).signatures["serving_default"].inputs["x"].shape[1:])
    converted = tftrt_ext.load(support.convert(dense, [x[:1], x[:4]], destination=tmp_path / "m"))
    with support.counting() as counts:
        y = converted.predict(x, batch_size=4)
    (expected,) = support.call(dense, x).values()
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
    assert (counts.engine_runs, counts.fallback_runs) == (3, 0)
    with pytest.raises(InputError, match="batch_size"):
        converted.predict(x, 0)
    with pytest.raises(InputError, match="one number of rows"):
        model.predict(request(3) | {"ids": [1]})
    with pytest.raises(InputError, match="'one' does not have rows"):
        model.predict(request(3))


def is_mapped(folder):
    (file,) = folder.glob("assets/*.tftrt")  # The private copy is named by the same digest.
    return file.stem.replace("engines", "tftrt") in Path("/proc/self/maps").read_text()


def test_closing_during_calls_is_safe_and_frees_the_model(tmp_path):
    source, converted = save_ranker(tmp_path, seed=2)
    cases = [(batch, support.call(source, batch)) for batch in map(request, (1, 4, 20))]
    model, running = tftrt_ext.load(converted), threading.Barrier(7, timeout=60)

    def client(batch, expected):
        kept = model(**batch)
        running.wait()
        with pytest.raises(StateError, match="closed"):
            while True:
                support.assert_close(model(**batch), expected)
        return kept, expected

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, *case) for case in cases * 2]
        running.wait()
        assert is_mapped(converted)
        model.close()
    assert not is_mapped(converted)
    for client in clients:
        support.assert_close(*client.result())


def test_a_signature_keeps_its_engines_until_it_is_dropped(tmp_path):
    _, converted = save_ranker(tmp_path, seed=3)
    signature = tftrt_ext.load(converted).signatures["serving_default"]
    with support.counting() as counts:
        signature(**request(2))
    counts.assert_on_engines()
    del signature
    assert not is_mapped(converted)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_is_told_to_load_after_the_fork(ranker):
    model, batch = tftrt_ext.load(ranker[1]), request(2)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            for call in (lambda: model(**batch), lambda: tftrt_ext.load(ranker[1])):
                with pytest.raises(StateError, match="Load the model after the fork"):
                    call()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_worker_may_load_after_a_fork_that_follows_the_import(ranker):
    script = """if True:
        import os, sys, tftrt_ext
        if (child := os.fork()) == 0:
            os._exit(not tftrt_ext.load(sys.argv[1]).signatures)
        sys.exit(os.waitpid(child, 0)[1] != 0)"""
    support.run_python("-c", script, ranker[1], timeout=120)


def test_a_damaged_bundle_is_named(ranker, tmp_path):
    folder = shutil.copytree(ranker[1], tmp_path / "model")
    (file,) = (folder / "assets").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        tftrt_ext.load(folder)
