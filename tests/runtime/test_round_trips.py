"""An engine node that is all of a graph's work on its device moves to the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from serving.loader import Loader, LoaderError
from tests import nets, support
from tests.runtime.test_checks import ROWS, planted
from tftrt_ext import runtime
from tftrt_ext.graph import op_names

pytestmark = pytest.mark.slow

TABLE, WEIGHTS = nets.normal(50, 32), nets.normal(32, 32) / 6
TABLE[49] = 1e6  # This token overflows FP16.
SPEC = tf.TensorSpec([None, None], tf.int32, "ids")
STRICT = "TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION"


def texts(rows, length=6):
    return {"ids": np.random.default_rng(rows).integers(0, 49, (rows, length), np.int32)}


def serve(ids):
    with tf.control_dependencies([tf.debugging.assert_less(ids, 50, "no such token")]):
        states = tf.nn.relu(tf.gather(TABLE, ids) @ WEIGHTS) @ WEIGHTS
    return {"pooled": tf.reduce_sum(states, 1), "first": states[:, 0]}


@pytest.fixture(scope="module", params=["/CPU:1", pytest.param("/GPU:0", marks=pytest.mark.gpu)])
def device(request):
    with tf.device(request.param):
        yield request.param


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    source = support.save_function(tmp_path_factory.mktemp("trips") / "model", serve, SPEC)
    options = {"precision_mode": "FP16", "allow_build_at_runtime": False}
    return source, support.convert(source, [texts(1), texts(8)], **options)


@pytest.fixture(autouse=True)
def _backend_of_the_device(device, monkeypatch):
    if "CPU" in device:
        monkeypatch.setenv("TFTRT_EXT_BACKEND", "onnxruntime")


def on_host(batch):
    with tf.device("/CPU:0"):
        return {name: tf.constant(array) for name, array in batch.items()}


def assert_right(outputs, batch, source):
    with tf.device("/CPU:0"):
        expected = support.call(source, batch)
    for name, array in expected.items():
        assert support.relative_error(outputs[name], array) < 5e-3


def places(outputs):
    return {tensor.backing_device[-6:].replace(":", "/", 1) for tensor in outputs.values()}


def test_a_signature_answers_on_the_host_from_many_threads(device, models):
    source, model = models[0], tf.saved_model.load(models[1])
    batches = [texts(rows) for rows in (1, 3, 8)] * 20

    def call(batch):
        with tf.device(device):
            return model.signatures["serving_default"](**on_host(batch))

    runs = runtime.lane_runs()
    with support.counting() as counts, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(call, batches))
    assert (counts.engine_runs, counts.fallback_runs) == (60, 0)
    assert runtime.lane_runs() - runs == 60 * ("GPU" in device)
    for batch, outputs in zip(batches[-3:], answers[-3:], strict=True):
        assert places(outputs) == {"/CPU:0"}
        assert_right(outputs, batch, source)


def test_the_original_ops_answer_and_raise_as_they_would_from_the_graph(models, monkeypatch):
    source, model = models[0], tf.saved_model.load(models[1])
    signature = model.signatures["serving_default"]
    overflowing = {"ids": np.full((2, 6), 49, np.int32)}
    with support.counting() as counts:
        for batch in (overflowing, texts(20)):
            outputs = signature(**on_host(batch))
            assert places(outputs) == {"/CPU:0"}
            assert_right(outputs, batch, source)
    assert counts.fallback_reasons == {"overflow": 1, "no_profile": 1}
    with pytest.raises(tf.errors.InvalidArgumentError, match="no such token"):
        signature(**on_host({"ids": overflowing["ids"] + 1}))
    with pytest.raises(tf.errors.InvalidArgumentError):
        signature(**on_host({"ids": np.zeros((2, 0), np.int32)}))
    monkeypatch.setenv(STRICT, "false")
    with pytest.raises(tf.errors.FailedPreconditionError, match="overflow"):
        signature(**on_host(overflowing))


def test_load_gives_the_fallbacks_tensors_on_its_device(device, models):
    with tftrt_ext.load(models[1], as_tensors=True) as model, support.counting() as counts:
        outputs = model(**on_host(texts(20)))
    assert counts.fallback_reasons == {"no_profile": 1} and places(outputs) == {device}
    assert_right(outputs, texts(20), models[0])


def test_a_node_that_stays_on_its_device_raises_in_strict_mode(device, models, monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_ROUND_TRIPS", "false")
    monkeypatch.setenv(STRICT, "false")
    model = tf.saved_model.load(models[1])
    assert places(model.signatures["serving_default"](**on_host(texts(2)))) == {device}
    for batch, reason in [
        ({"ids": np.full((2, 6), 49, np.int32)}, "overflow"),
        (texts(20), "no_p"),
    ]:
        with pytest.raises(tf.errors.FailedPreconditionError, match=reason):
            model.signatures["serving_default"](**on_host(batch))


def test_a_caller_with_more_work_on_the_device_keeps_the_node_there(device, models):
    source, model = models[0], tf.saved_model.load(models[1])

    @tf.function
    def larger(ids):
        return {
            k: -tf.negative(v * 2) / 2 for k, v in model.signatures["serving_default"](ids).items()
        }

    runs = runtime.lane_runs()
    with support.counting() as counts:
        outputs = larger(**on_host(texts(3)))
    counts.assert_on_engines()
    assert places(outputs) == {device} and runtime.lane_runs() == runs
    assert_right(outputs, texts(3), source)


@pytest.mark.parametrize("case", ["an output for each token", "no guard"])
def test_results_that_a_caller_may_want_on_the_device_stay_there(device, case, tmp_path):
    def each_token(ids):
        return {"states": tf.nn.relu(tf.gather(TABLE, ids) @ WEIGHTS) @ WEIGHTS}

    is_guarded = case != "no guard"
    with tf.device(None):
        source = support.save_function(tmp_path / "m", each_token if is_guarded else serve, SPEC)
        saved = support.convert(
            source, [texts(3)], precision_mode="FP16", overflow_guard=is_guarded
        )
    model = tf.saved_model.load(saved)
    with support.counting() as counts:
        outputs = model.signatures["serving_default"](**on_host(texts(3)))
    counts.assert_on_engines()
    assert places(outputs) == {device}


def run_in_session(model, batch, device):
    """Give the outputs, and the devices that had work. TF Serving runs a model in this way."""
    config = tf.compat.v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        with tf.device(device):
            meta_graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(model))
        signature, found = meta_graph.signature_def["serving_default"], tf.compat.v1.RunMetadata()
        outputs = session.run(
            {name: tensor.name for name, tensor in signature.outputs.items()},
            {signature.inputs[name].name: array for name, array in batch.items()},
            tf.compat.v1.RunOptions(output_partition_graphs=True),
            found,
        )
    (graph,) = found.partition_graphs
    (engine,) = (node for node in graph.node if node.op == op_names.ENGINE)
    assert engine.device.endswith("CPU:0")
    assert engine.attr["_engine_device"].s.decode().endswith(device[1:])
    return outputs


def test_a_session_runs_one_device_and_still_retires_a_wrong_plan(device, tmp_path):
    with tf.device(None):
        model, source = planted(tmp_path)
    with support.counting() as counts:
        outputs = run_in_session(model, {"x": ROWS}, device)
    assert counts.fallback_reasons == {"wrong_answer": 1}
    support.assert_close(outputs, support.call(source, [ROWS]), atol=5e-3)


@pytest.mark.gpu
def test_with_no_python_a_request_too_large_for_a_lane_is_answered_too(device, tmp_path):
    if "GPU" not in device:
        pytest.skip("a C++ session places its nodes on the GPU")
    spec = tf.TensorSpec([None, 32], name="x")
    source = support.save_function(
        tmp_path / "m", lambda x: {"y": tf.nn.relu(x @ WEIGHTS) @ WEIGHTS}, spec
    )
    batches = [{"x": nets.normal(rows, 32)} for rows in (4, 300_000)]
    with Loader(support.convert(source, batches, precision_mode="FP16")) as loader:
        for batch in (*batches, *batches, {"x": batches[0]["x"] * 1e6}):
            assert_right(loader.run(batch), batch, source)
        metrics = loader.metrics()
        with pytest.raises(LoaderError, match="INVALID_ARGUMENT"):
            loader.run({"x": nets.normal(4, 5)})
    assert (metrics["engine_runs"], metrics["fallback_runs"]) == (4, 1)
