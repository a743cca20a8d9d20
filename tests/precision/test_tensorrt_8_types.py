"""TensorRT 8.6 gets a graph with casts where one FP32 node would cost it the whole model."""

import keras
import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from benchmarks import library
from tests import nets, support
from tests.precision import half
from tftrt_ext import runtime
from tftrt_ext.precision.editing import nodes_of
from tftrt_ext.precision.guards import output

pytestmark = pytest.mark.slow

WIDTH = 1024
KERNELS = [nets.normal(WIDTH, WIDTH) * (-1) ** n / (32 + n) for n in range(8)]
SIZE = library.Size(layers=2, vocabulary=300)
X = nets.normal(8, 256, WIDTH)


def rms_norm(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)


def save(folder, norm, layers=2):
    def serve(x):
        for kernel in KERNELS[:layers]:
            x += tf.nn.relu(norm(x) @ kernel)
        return {"y": norm(x)}

    return support.save_function(folder / "model", serve, tf.TensorSpec([None, None, WIDTH]))


@pytest.mark.parametrize(("precision", "limit"), [("FP16", 0.002), ("INT8", 0.03)])
def test_each_node_has_its_type(precision, limit, tmp_path):
    source, x = save(tmp_path, rms_norm), X[:2, :16]
    converted = support.convert(source, [x], precision_mode=precision)
    (segment,) = support.segments_of(converted)
    typed = segment.variants["typed"]
    assert typed.model.opset_imports[""] == 17
    kinds = {
        op: {
            (node.name in typed.float32_nodes, node.name in typed.float16_nodes)
            for node in typed.model.graph
            if node.op_type == op
        }
        for op in ("MatMul", "Relu", "Sqrt")
    }
    assert kinds == {
        "MatMul": {(False, precision == "FP16")},
        "Relu": {(False, True)},
        "Sqrt": {(True, False)},
    }
    assert (half.heavy_types(typed) == {ir.DataType.FLOAT16}) == (precision == "FP16")
    for batch in (x, x * 500):  # The squares of these are past FP16's range.
        actual = half.call(converted, batch, "typed")["y"]
        assert support.relative_error(actual, support.call(source, batch)["y"]) < limit


def test_a_graph_with_no_fp32_is_left_to_the_builder(tmp_path):
    converted = support.convert(save(tmp_path, tf.tanh), [X[:2, :16]], precision_mode="FP16")
    assert "typed" not in support.segments_of(converted)[0].variants


HEADS = {"log softmax": tf.nn.log_softmax, "unit norm": keras.ops.normalize}


@pytest.mark.parametrize("device", ["any", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_in_fp32_leaves_the_layers_in_fp16(name, device, tmp_path):
    def serve(x):
        for kernel in KERNELS[1:]:  # With fewer weights, a plan's size would not show their type.
            x = tf.tanh(x @ kernel)
        return {"y": HEADS[name](x @ KERNELS[0])}

    source = support.save_function(tmp_path / "model", serve, tf.TensorSpec([None, None, WIDTH]))
    x = X if device == "GPU" else X[:2, :16]
    converted = support.convert(source, [x], precision_mode="FP16", optimization_level=1)
    (segment,) = support.segments_of(converted)
    assert half.heavy_types(segment.variants["typed"]) == {ir.DataType.FLOAT16}
    assert device != "GPU" or segment.records.plan_contents[0].float32_share < 0.2
    with_zeros = x * (np.arange(len(x)) > 0)[:, None, None]
    support.assert_same_on_engines(source, converted, [x, with_zeros], nodes=1, atol=0.01)
    actual = half.call(converted, x[:2, :16], "typed")["y"]
    assert support.relative_error(actual, support.call(source, x[:2, :16])["y"]) < 0.002


def rotated(x):
    steps = tf.range(tf.shape(x)[1], dtype=tf.float32)[:, None]
    return tf.tanh(x) * tf.sin(steps * nets.normal(WIDTH))


@pytest.mark.parametrize("step", [lambda x: tf.where(tf.tanh(x) * 3 > 0.7, x, 0.0), rotated])
def test_what_needs_exact_constants_is_not_entrusted_to_it(step, tmp_path):
    source = save(tmp_path, step)
    (segment,) = support.segments_of(support.convert(source, [X[:2, :16]], precision_mode="FP16"))
    assert segment.variants["weak"].float32_nodes and "typed" not in segment.variants


def test_the_guards_types_are_left_to_the_builder(tmp_path):
    converted = support.convert(save(tmp_path, rms_norm), [X[:2, :16]], precision_mode="FP16")
    typed = support.segments_of(converted)[0].variants["typed"]
    guard = {node.name for node in typed.model.graph if output.MARK in node.metadata_props}
    assert guard and guard.isdisjoint([*typed.float32_nodes, *typed.float16_nodes])


def test_a_llama_is_typed_and_only_its_norms_are_watched_for_size(tmp_path):
    library.build("hub_llama", SIZE).save(source := tmp_path / "model")
    batch = library.request("hub_llama", SIZE, 2, 8)
    (segment,) = support.segments_of(support.convert(source, [batch], precision_mode="FP16"))
    for name in ("strong", "typed"):
        watched = (node.inputs[0] for node in nodes_of(segment.variants[name].model, "Abs"))
        assert {x.producer().op_type for x in watched} == {"Sqrt"}
    assert not nodes_of(segment.variants["typed"].model, "Div")  # Its mask is a plain infinity.


@pytest.mark.gpu
def test_tensorrt_keeps_a_late_positions_angle_in_fp32(tmp_path):
    source, x = save(tmp_path, rotated), X.reshape(1, -1, WIDTH)
    converted = support.convert(source, [x], precision_mode="FP16", optimization_level=1)
    support.assert_same_on_engines(source, converted, [x], nodes=1, atol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt-native", "tensorrt"])
def test_tensorrt_keeps_the_norms_in_fp32_and_the_layers_in_fp16(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TFTRT_EXT_BACKEND", backend)
    source = save(tmp_path, rms_norm, layers=8)
    converted = support.convert(source, [X], precision_mode="FP16", optimization_level=1)
    (segment,) = support.segments_of(converted)
    assert runtime.variant_for(segment) != "weak"
    assert segment.records.plan_contents[0].float32_share < 0.2
    with support.counting() as counts:
        actual = support.call(converted, X * 500)["y"]
    counts.assert_on_engines(nodes=1)
    assert support.relative_error(actual, support.call(source, X * 500)["y"]) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hf_t5", "hub_llama"])
def test_tensorrt_accepts_a_transformers_types(name, tmp_path):
    """If it refused them, the weak graph would give the same answers, all in FP32."""
    library.build(name, SIZE).save(source := tmp_path / "model")
    batches = [library.request(name, SIZE, *shape) for shape in ((4, 128), (2, 64), (3, 45))]
    options = {"dynamic_shape_profile_strategy": "Auto", "max_profiles": 2, "optimization_level": 3}
    converted = support.convert(source, batches[:2], precision_mode="FP16", **options)
    (segment,) = support.segments_of(converted)
    assert [plan.float32_share < 0.2 for plan in segment.records.plan_contents] == [True, True]
    support.assert_same_on_engines(source, converted, batches, nodes=1, atol=0.02)


@pytest.mark.parametrize("device", ["any", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_a_typed_mask_is_infinite(device, tmp_path):
    """Scores of 50,000 and -50,000 would make a finite stand-in lose."""

    def serve(x, ids):
        scores = tf.matmul(x[..., :64], x[..., :64], transpose_b=True)
        weights = tf.nn.softmax(tf.where(ids[:, None] > 0, scores, -1e30))
        return {"y": rms_norm(weights @ (rms_norm(x) @ KERNELS[0]))}

    specs = (
        tf.TensorSpec([None, None, WIDTH], name="x"),
        tf.TensorSpec([None, None], "int32", "ids"),
    )
    source = support.save_function(tmp_path / "model", serve, *specs)
    batch = {"x": X[:2, :16] / 4, "ids": (X[:2, :16, 0] > 0).astype("int32")}
    converted = support.convert(source, [batch], precision_mode="FP16", optimization_level=1)
    assert not nodes_of(support.segments_of(converted)[0].variants["typed"].model, "Div")
    opposed = batch | {"x": batch["x"].copy()}
    opposed["x"][..., :64] = 0
    opposed["x"][..., 0] = 448 * batch["ids"] - 224
    support.assert_same_on_engines(source, converted, [batch, opposed], nodes=1, atol=0.03)
