"""A request unlike the build data gets the source's answer, from an engine or the original ops."""

import dataclasses

import keras
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import tensorflow as tf
from onnx.reference import ReferenceEvaluator

import tftrt_ext
from tests import nets, support
from tests.precision import half
from tests.precision.test_spellings import MASK, SPELLINGS, UNFUSED, X, floats, save
from tests.runtime.test_checks import rewrite_segments
from tftrt_ext.precision import guarded
from tftrt_ext.precision.guards import placement
from tftrt_ext.precision.guards.older_graphs import with_mended_masks
from tftrt_ext.runtime.backends import rounding

pytestmark = pytest.mark.slow

A, B = nets.normal(16, 16) * 4, nets.normal(16, 16, seed=1) / 4000
ROWS = nets.normal(8, 16)
SPEC = tf.TensorSpec([None, 16], name="x")


def in_a_loop(x):
    return tf.scan(lambda state, row: tf.tanh((row + state) @ A @ B), x[:, None], tf.zeros([1, 16]))


def rms_norm(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)


# In each, a product overflows and the next brings the source's values back into range.
ENDINGS = {
    "an output": lambda x: x @ A @ B,
    "an argmax": lambda x: tf.argmax(x @ A @ B, -1, "int32"),
    "a comparison": lambda x: x @ A @ B > 0,
    "a clip": lambda x: tf.clip_by_value(x @ A @ B, -50, 50),
    "a sigmoid": lambda x: tf.sigmoid(x @ A @ B / 50),
    "a maximum": lambda x: tf.reduce_max(x @ A @ B, -1),
    "a divisor": lambda x: 1e3 / (1 + tf.abs(x @ A)),
    "a loop": in_a_loop,
    "an RMS norm": lambda x: tf.sigmoid(rms_norm(x @ A) @ B),
}


def saved(folder, function):
    return support.save_function(folder / "model", lambda x: {"y": function(x)}, SPEC)


def falls_back(source, model, request, reason, **tolerances):
    with support.counting() as counts:
        actual = support.call(model, request)
    support.assert_close(actual, support.call(source, request), **tolerances)
    assert (counts.engine_runs, counts.fallback_reasons) == (0, {reason: 1})


@pytest.mark.parametrize("name", ENDINGS)
def test_an_overflow_is_noticed_wherever_it_would_end(name, tmp_path):
    source = saved(tmp_path, ENDINGS[name])
    model = support.convert(source, [ROWS], precision_mode="FP16", minimum_segment_size=1)
    loaded = tf.saved_model.load(model)
    with support.counting() as counts:
        support.call(loaded, ROWS)
    counts.assert_on_engines(nodes=1)
    large = ROWS * 8000
    assert np.abs(large).max() < 65504 < np.abs(large @ A).max()
    if name != "a comparison":  # Its products stay in 16 bits only where the builder likes.
        support.assert_close(half.call(model, large), support.call(source, large))
    if not tf.config.list_physical_devices("GPU"):  # A GPU may run so small a model in FP32.
        falls_back(source, loaded, large, "overflow")


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_data", [True, False])
def test_large_amounts_get_the_sources_answer_by_each_route(has_data, on_gpu, tmp_path):
    source = saved(tmp_path, lambda x: tf.nn.relu(x @ B) @ A)
    model = support.convert(source, [ROWS] if has_data else None, precision_mode="FP16")
    large, direct = ROWS * 1e5, tftrt_ext.load(model)
    assert direct.signatures["serving_default"].is_direct
    for _ in range(5):  # The later rounds replay CUDA graphs.
        with support.counting() as counts:
            direct(ROWS)
            support.assert_close(direct(large), support.call(source, large), atol=0.01)
        assert (counts.engine_runs, counts.fallback_reasons) == (1, {"overflow": 1})
    falls_back(source, model, large, "overflow", atol=0.01)


MAGNIFIERS = {
    "a unit vector": lambda x: tf.nn.l2_normalize(tf.nn.relu(x @ A), -1, 1e-30),
    "a logarithm": lambda x: tf.math.log(tf.reduce_max(tf.abs(x @ A), -1)),
    "an argmax": ENDINGS["an argmax"],
}


@pytest.mark.parametrize("name", MAGNIFIERS)
def test_a_row_that_underflows_gets_the_sources_answer_if_its_scale_is_taken_away(name, tmp_path):
    source = saved(tmp_path, MAGNIFIERS[name])
    model = support.convert(source, [ROWS], precision_mode="FP16", minimum_segment_size=1)
    with support.counting() as counts:
        support.call(model, ROWS * 0.01)
    counts.assert_on_engines(nodes=1)
    faint = ROWS * np.float32([1] * 7 + [3e-8])[:, None]
    falls_back(source, model, faint, "overflow")
    support.assert_close(half.call(model, faint), support.call(source, faint))


def test_tiny_values_stay_on_the_engine_where_a_bias_hides_them(tmp_path):
    source = saved(tmp_path, lambda x: tf.nn.l2_normalize(x @ A + 1, -1))
    model = support.convert(source, [ROWS], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [ROWS * 3e-8], rtol=1e-3, atol=1e-3)


def test_one_argument_turns_the_guard_off(tmp_path):
    source = saved(tmp_path, ENDINGS["an output"])
    model = support.convert(source, [ROWS], precision_mode="FP16", overflow_guard=False)
    assert not support.segments_of(model)[0].has_guard
    assert not np.isfinite(half.call(model, ROWS * 1e5)["y"]).all()


@pytest.mark.parametrize("precision", ["FP32", "FP16", "INT8"])
def test_nan_and_infinity_get_the_sources_answer(precision, tmp_path):
    source = saved(tmp_path, lambda x: tf.reduce_max(tf.nn.relu6(x @ A / 16) @ A, 1))
    model = tf.saved_model.load(support.convert(source, [ROWS], precision_mode=precision))
    for odd in (np.nan, np.inf):
        request = ROWS.copy()
        request[1, 3] = odd
        falls_back(source, model, request, "overflow")


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_hides_no_nan(kind, tmp_path):
    layer, x = getattr(keras.layers, kind)(8, use_cudnn=False), nets.normal(2, 5, 4)
    layer.build(x.shape)
    spec, held = tf.TensorSpec([None, None, 4], name="x"), [v.value for v in layer.variables]
    source = support.save_function(tmp_path / "m", lambda x: {"y": layer(x)}, spec, held=held)
    model = support.convert(source, [x])
    assert kind in {
        node.op_type for node in support.segments_of(model)[0].variants["weak"].model.graph
    }
    support.assert_same_on_engines(source, model, [x], atol=1e-5)
    x[1, 2, 3] = np.nan
    falls_back(source, model, x, "overflow")


def test_a_reduction_keeps_a_nan_that_the_graph_made(tmp_path):
    source = saved(tmp_path, lambda x: tf.reduce_max(tf.math.log(x * 2 + 1), 1))
    falls_back(source, support.convert(source), ROWS, "overflow")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.where(x[:, :1] > 0, x @ A, -np.inf),
        lambda x: tf.reduce_max(tf.where(np.arange(16) < 9, x @ A, -np.inf), 1),
        lambda x: tf.nn.relu(tf.where(tf.math.is_nan(x), 0.0, x) @ A),
    ],
)
def test_infinities_and_tests_for_nan_that_a_model_means_keep_its_engine(function, tmp_path):
    source = saved(tmp_path, function)
    model = support.convert(source, [ROWS], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [ROWS], atol=0.1)


def test_bounds_can_prove_the_guard_needless(tmp_path):
    def serve(ids):
        return {"y": tf.sigmoid(tf.gather(A, ids) @ A + 1)}

    source = support.save_function(tmp_path / "m", serve, tf.TensorSpec([None], "int32", "ids"))
    (segment,) = support.segments_of(support.convert(source, precision_mode="FP16"))
    assert segment.precision == "FP16" and not segment.has_guard


def test_small_tensors_share_a_watch_that_misses_none(tmp_path):
    def gated(x):
        return sum(tf.sigmoid(x[:, n::2] @ A[n::2] @ B / 50) for n in (0, 1))

    source = saved(tmp_path, gated)
    model = support.convert(source, [ROWS], precision_mode="FP16")
    graph = support.segments_of(model)[0].variants["weak"].model.graph
    assert "Concat" in {
        node.inputs[0].producer().op_type
        for node in graph
        if node.op_type == "Abs" and node.inputs[0].producer()
    }
    for column in (0, 1) if not tf.config.list_physical_devices("GPU") else ():
        falls_back(
            source, model, ROWS * np.float32([8000, 1] * 8 if column else [1, 8000] * 8), "overflow"
        )


def test_a_bias_that_is_a_product_with_positions_is_not_watched_and_hides_no_overflow(tmp_path):
    table = tf.Variable(nets.normal(1, 16, 15, seed=2) * 8)

    def attention(x):
        x, places = x[None], tf.range(8)
        distances = tf.broadcast_to(places[:, None] - places + 7, [1, 8, 8])
        bias = tf.gather(x @ (table + tf.reduce_mean(x) / 1e4), distances, batch_dims=2)
        return tf.nn.softmax(tf.matmul(x / 4e3, x, transpose_b=True) + bias / 16)[0]

    spec = tf.TensorSpec([8, 16], name="x")
    source = support.save_function(tmp_path / "m", lambda x: {"y": attention(x)}, spec, table=table)
    model = support.convert(source, [ROWS], precision_mode="FP16", overflow_guard=False)
    graph = support.segments_of(model)[0].variants["strong"].model
    found = [watch.value for watch in placement.watches(graph, "FP16", (), is_typed=True)]
    assert all(x.is_graph_output() or x.shape[-2:] not in ((8, 8), (8, 15)) for x in found)
    model = support.convert(source, [ROWS], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [ROWS], atol=0.02)
    if not tf.config.list_physical_devices("GPU"):
        falls_back(source, model, ROWS * 1500, "overflow")


def test_a_tensor_that_is_read_in_several_layouts_is_watched_once(tmp_path):
    def in_two_layouts(x):
        heads = tf.transpose(tf.reshape(x @ A, [-1, 4, 4]), [0, 2, 1])
        views = tf.reshape(heads, [-1, 16]), tf.reshape(heads / 2, [-1, 2, 8])
        return tf.argmax(views[0], -1, "int32")[:, None] + tf.argmax(views[1], -1, "int32")

    source = saved(tmp_path, in_two_layouts)
    model = support.convert(source, [ROWS], precision_mode="FP16", overflow_guard=False)
    graph = support.segments_of(model)[0].variants["strong"].model
    found = placement.watches(graph, "FP16", (), is_typed=True)
    inner = [watch.value.shape[1:] for watch in found if not watch.value.is_graph_input()]
    assert [shape for shape in inner if np.prod(shape) == 16] == [(16,)]
    model = support.convert(source, [ROWS], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [ROWS])
    if not tf.config.list_physical_devices("GPU"):
        falls_back(source, model, ROWS * 8000, "overflow")


def test_a_deep_network_is_watched_only_at_its_ends(tmp_path):
    def network(x):
        for activation in (tf.nn.relu, tf.nn.gelu, tf.nn.silu) * 2:
            y = tf.nn.conv2d(x[:, None, None], A[None, None] / 16, 1, "SAME")
            x = x + tf.reshape(activation(y + 0.1), [-1, 16])
        return x

    model = support.convert(saved(tmp_path, network), precision_mode="FP16", overflow_guard=False)
    (segment,) = support.segments_of(model)
    for name in ("strong", "weak"):
        graph = segment.variants[name].model
        found = placement.watches(graph, "FP16", (), is_typed=name == "strong")
        assert [watch.value for watch in found] == [*graph.graph.inputs, *graph.graph.outputs]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "convolution"])
def test_tensorrt_hides_no_overflow_in_a_relu(kind, tmp_path):
    """The guard relies on a convolution's ReLU to keep a NaN, and on no other's."""
    is_dense = kind == "dense"
    shapes = [(1024, 1024)] * 4 if is_dense else [(k, k, 128, 128) for k in (3, 1, 3, 1)]
    x = nets.normal(2048, 1024) if is_dense else nets.normal(32, 28, 28, 128)

    def serve(x):
        for seed, shape in enumerate(shapes):
            w = nets.normal(*shape, seed=seed) * 4.5 / np.float32(np.prod(shape[:-1]) ** 0.5)
            x = tf.nn.relu((x @ w if is_dense else tf.nn.conv2d(x, w, 1, "SAME")) + 0.1)
        return {"y": x}

    source = support.save_function(tmp_path / "model", serve, tf.TensorSpec(x.shape, name="x"))
    model = tf.saved_model.load(
        support.convert(source, [x], precision_mode="FP16", optimization_level=3)
    )
    with support.counting() as counts:
        for request in (x, x * 1e3, x * 1e4):
            actual, expected = (support.call(each, request)["y"] for each in (model, source))
            assert support.relative_error(actual, expected) < 0.01
    assert (counts.engine_runs, counts.fallback_reasons) == (1, {"overflow": 2})


def test_padding_does_not_trip_the_guard(tmp_path):
    source = saved(tmp_path, lambda x: (x @ A) / tf.reduce_sum(tf.abs(x), 1, keepdims=True))
    options = {"precision_mode": "FP16", "allow_build_at_runtime": False}
    model = support.convert(source, [ROWS], **options, dynamic_shape_profile_strategy="Optimal")
    padding = dataclasses.replace(support.segments_of(model)[0].options, pads_batch=True)
    rewrite_segments(model, lambda segment: dataclasses.replace(segment, options=padding))
    support.assert_same_on_engines(source, model, [ROWS[:3]] * 5, atol=0.02)


@pytest.mark.parametrize("precision", ["FP16", "BF16"])
def test_the_cpu_rounds_as_the_precision_does(precision, tmp_path, monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_BACKEND", "onnxruntime")
    source = saved(tmp_path, lambda x: tf.tanh(x @ (A / 16)) @ A)
    y = support.call(support.convert(source, [ROWS], precision_mode=precision), ROWS)["y"]
    short = tf.float16 if precision == "FP16" else tf.bfloat16
    np.testing.assert_array_equal(y, tf.cast(tf.cast(y, short), "float32"))
    step = 2.0 ** (-11 if precision == "FP16" else -8)
    assert step / 4 < support.relative_error(y, support.call(source, ROWS)["y"]) < 4 * step


def test_the_cpu_rounds_the_rows_that_it_looks_up_and_not_the_table():
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> lookup (int32[2] ids) => (float[2, 16] y)'
        "{ y = Gather(table, ids) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(A, "table"))
    rounded = onnx.load_from_string(rounding.rounded(model.SerializeToString(), {}, "FP16", ()))
    assert [node.op_type for node in rounded.graph.node] == ["Gather", "Cast", "Cast"]
    (y,) = ReferenceEvaluator(rounded).run(None, {"ids": np.int32([3, 0])})
    np.testing.assert_array_equal(y, A[[3, 0]].astype("float16"))


def test_a_models_own_float16_rounds_and_overflows_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_BACKEND", "onnxruntime")
    source = saved(tmp_path, lambda x: tf.cast(tf.square(tf.cast(x, "float16")) + 1, "float32"))
    model = support.convert(source)
    support.assert_same_on_engines(source, model, [ROWS], atol=0, rtol=0)
    y = support.call(model, ROWS * 1e3)["y"]
    assert np.isinf(y).any()
    np.testing.assert_array_equal(y, support.call(source, ROWS * 1e3)["y"])


def test_an_angle_on_an_axis_does_not_trip_the_guard(tmp_path):
    source = saved(tmp_path, lambda x: tf.atan2(*tf.split(x @ np.eye(16, dtype="f4"), 2, 1)))
    model = support.convert(source, [ROWS], precision_mode="FP16")
    request = np.float32([[1, -1, 0, 0, 0, 0, 900, 2, 0, 0, 1, -1, 0, -1, 0.001, -2]])
    support.assert_same_on_engines(source, model, [np.tile(request, [8, 1])], atol=0.005)


def two_masks(folder, weigh):
    def serve(k, m):
        scores = tf.matmul(np.ones([1, 2, 1], "float32"), k, transpose_b=True)
        return {"y": tf.nn.softmax(weigh(scores, floats(m[:, None])))}

    specs = tf.TensorSpec([1, 3, 1], name="k"), tf.TensorSpec([1, 3], "int32", "m")
    source = support.save_function(folder / "model", serve, *specs)
    data = {"k": np.float32([[[1], [2], [3]]]), "m": np.int32([[0, 1, 0]])}
    return source, support.convert(source, [data], precision_mode="FP16")


@pytest.mark.parametrize(
    ("keys", "mask", "weights"),
    [([1, 2, 3], [-1, -1, 0], [0.5, 0.5, 0]), ([4e4, -4e4, 0], [1, 0, 0], [0, 1, 0])],
    ids=["a positive mask rounds scores away", "the larger mask hides any score"],
)
def test_masks_of_two_sizes(keys, mask, weights, tmp_path):
    last = np.float32([0, 0, -5e4])
    source, model = two_masks(tmp_path, lambda s, m: s + m * -1e9 + (m * 0 + 1) * last)
    request = {"k": np.float32(keys).reshape(1, 3, 1), "m": np.int32([mask])}
    for each in (support.call(source, request), support.call(model, request)):
        np.testing.assert_allclose(each["y"][0, 0], weights, atol=0.001)
    np.testing.assert_allclose(half.call(model, request)["y"][0, 0], weights, atol=0.001)


@pytest.mark.parametrize(
    ("name", "dtype", "later"),
    [
        ("integers, -1e4", "float32", 0.5),
        ("multiplied by integers", "int32", 2),
        ("multiplied by integers", "int32", -1),
        ("masked twice, by integers", "int32", 3),
    ],
)
def test_what_is_assumed_of_a_mask_is_checked_and_not_exported(name, dtype, later, tmp_path):
    source = save(tmp_path, (SPELLINGS | UNFUSED)[name], mask=dtype)
    data = {"m": MASK[[0, 1, 3]].astype(dtype), "x": X[:3]}
    model = support.convert(source, [data], precision_mode="FP16")
    request = data | {"m": np.where(np.arange(12) == 6, later, data["m"]).astype(dtype)}
    falls_back(source, model, request, "unsuited_values")

    tftrt_ext.export_model(model, tmp_path / "model.onnx", "onnx")
    y, overflow = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, request)
    np.testing.assert_allclose(y, support.call(source, request)["y"], atol=0.03)
    assert not overflow.any()


@pytest.mark.parametrize("name", ["lowest", "selected, -1e4", "both, joined"])
@pytest.mark.parametrize("padding", [9999, 3e4, np.nan])
def test_what_a_mask_hides_stays_hidden(name, padding, tmp_path):
    def serve(k, m):
        scores = tf.matmul(np.abs(X[:1, :, :16]), k, transpose_b=True)
        return {"y": (SPELLINGS | UNFUSED)[name](scores[:, None], m[:, None, None])}

    specs = tf.TensorSpec([1, 12, 16], name="k"), tf.TensorSpec([1, 12], "int32", "m")
    source = support.save_function(tmp_path / "model", serve, *specs)
    request = {"k": X[1:2, :, :16].copy(), "m": MASK[:1]}
    model = support.convert(source, [request], precision_mode="FP16")
    request["k"][:, 7:] = padding
    for actual in (support.call(model, request), half.call(model, request)):
        support.assert_close(actual, support.call(source, request), atol=0.005)


def test_an_exported_file_reports_overflow_and_refuses_unequal_sizes(tmp_path):
    def serve(weights, x):
        return {"y": tf.reduce_sum(x @ A * weights[..., None], 1)}

    specs = tf.TensorSpec([None, None], name="weights"), tf.TensorSpec([None, None, 16], name="x")
    source = support.save_function(tmp_path / "model", serve, *specs)
    data = {"weights": nets.normal(4, 6), "x": nets.normal(4, 6, 16)}
    model = support.convert(source, [data], precision_mode="FP16")
    tftrt_ext.export_model(model, tmp_path / "model.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["overflow"], data)[0].tolist() == [False] * 4
    in_half = ReferenceEvaluator(str(tmp_path / "model.onnx"))  # ONNX Runtime would widen it.
    with np.errstate(all="ignore"):
        assert in_half.run(["overflow"], data | {"x": data["x"] * 1e5})[0].all()
    with pytest.raises(Exception, match="cannot be reshaped"):
        session.run(None, data | {"weights": data["weights"][:, :1]})


def test_an_older_graph_gets_a_mask_that_hides_and_a_guard(tmp_path, monkeypatch):
    source = save(
        tmp_path, lambda s, m: tf.nn.softmax(s / 4 + (1 - floats(m)) * -1e9), mask="float32"
    )
    data = {"m": np.float32(MASK), "x": X}
    monkeypatch.setattr(tftrt_ext.pipeline, "guarded", lambda segment: segment)
    (segment,) = support.segments_of(support.convert(source, [data], precision_mode="FP16"))
    strong = segment.variants["strong"]
    for value in (*strong.model.graph.inputs, *strong.model.graph.initializers.values()):
        value.metadata_props.pop("assumed_values", None)
        if value.const_value is not None and np.isinf(value.const_value.numpy()).any():
            value.const_value = ir.Tensor(np.array(-3e4, "float32"), name=value.name)
    old = dataclasses.replace(
        segment, variants={"float": segment.variants["float"], "strong": strong}
    )

    graph = guarded(with_mended_masks(old)).variants["strong"].model.graph
    numbers = [value.const_value.numpy() for value in graph.initializers.values()]
    assert (
        -3e4 not in (scalars := [x.item() for x in numbers if x.size == 1]) and -np.inf in scalars
    )
    assert graph.inputs[0].metadata_props or graph.inputs[1].metadata_props
    assert graph.outputs[-1].name == "tftrt_guard"
