"""FP32 is kept only where a range demands it, and each pin has its reason."""

import re

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from tests import nets, support
from tests.precision import half
from tftrt_ext import precision, report

pytestmark = pytest.mark.slow

X = nets.normal(8, 64)
W = nets.normal(64, 64) / 8
IDS = np.int32(np.arange(8 * 64).reshape(8, 64) % 2)
TINY = nets.normal(64) * 1e-6


def positions(x):
    return tf.range(tf.shape(x)[0], dtype="float32")[:, None]


# Each is a function of a layer's output and some zeros and ones.
FREE = {
    "a tiny bias": lambda y, n: y + TINY,
    "a tiny scale of a branch": lambda y, n: y + tf.nn.relu(y) * 1e-6,
    "a tanh GELU that overflows inside": lambda y, n: tf.nn.gelu(y * 200, approximate=True) / 200,
    "a mask of integers": lambda y, n: y * tf.cast(n, "float32"),
    "a clamped integer": lambda y, n: y + tf.cast(tf.clip_by_value(n * 9, 0, 5), "float32"),
    "positions that are compared": lambda y, n: tf.where(positions(y) + 1 > 3, y, 0.0),
    "a blend": lambda y, n: y + 0.5 * (tf.tanh(y) - y),
    "a squared activation": lambda y, n: tf.square(tf.nn.relu(y)),
}
PINNED = {
    "an epsilon": (lambda y, n: y / (tf.cast(n > 5, "float32") + 1e-9) * 1e-9, "too (small|large)"),
    "a large integer": (lambda y, n: y + tf.cast(n * 70001, "float32") / 7e4, "integers|too large"),
    "a root mean square": (
        lambda y, n: y * 40 * tf.math.rsqrt(tf.reduce_mean(tf.square(y * 40), -1, keepdims=True)),
        "squares",
    ),
    "a norm over a free axis": (
        lambda y, n: tf.nn.batch_normalization(y + 9, *tf.nn.moments(y + 9, [0]), 0, 1, 1e-5),
        "a norm's statistics",
    ),
    "a mask of -1e4 throughout, in no attention": (
        lambda y, n: tf.nn.softmax((tf.tanh(y) * 9 + (tf.cast(n < 5, "float32") * -1e4)[::-1]) / 3),
        "adds a mask",
    ),
    "such a mask on bounded scores": (
        lambda y, n: tf.nn.softmax(tf.tanh(y) + tf.cast(n < 5, "float32") * -1e4),
        "adds a mask",
    ),
    "such a mask on a ReLU": (
        lambda y, n: tf.nn.softmax(tf.nn.relu(y / 3) + tf.cast(n < 5, "float32") * -1e4),
        "adds a mask",
    ),
    "a straight-through estimator": (lambda y, n: (z := y * 300) + (tf.tanh(y) - z), "cancel"),
    "a norm over an axis of size 1": (
        lambda y, n: tf.nn.batch_normalization(
            y[..., None], *tf.nn.moments(y[..., None], [2], keepdims=True), 0.7, 1, 1e-5
        )[..., 0],
        "cancel",
    ),
    "an offset that cancels in the data": (lambda y, n: (y + 1500) - 1499.5, "cancel"),
    "a phase": (lambda y, n: y * tf.sin(positions(y)[::-1] * 1234.567), "Sin"),
    "a polynomial of mixed signs": (
        lambda y, n: tf.tanh((z := y * 300) * z * z * 1e-2 - z * z * 1e-2),
        "too large",
    ),
}


def converted(folder, function, scale=1):
    specs = tf.TensorSpec([None, 64], "int32", "n"), tf.TensorSpec([None, 64], name="x")
    source = support.save_function(folder / "m", lambda n, x: {"y": function(x @ W, n) @ W}, *specs)
    result = support.convert(source, [{"n": IDS, "x": X}], precision_mode="FP16")
    batch = {"n": IDS, "x": X * scale}
    error = support.relative_error(half.call(result, batch)["y"], support.call(source, batch)["y"])
    return *support.segments_of(result), error


@pytest.mark.parametrize("name", FREE)
def test_what_needs_no_fp32(name, tmp_path):
    segment, error = converted(tmp_path, FREE[name], scale=3)
    assert not segment.variants["weak"].float32_nodes and error < 0.005


@pytest.mark.parametrize("name", PINNED)
def test_what_needs_fp32_and_why(name, tmp_path):
    function, reason = PINNED[name]
    segment, error = converted(tmp_path, function, scale=3)
    assert segment.variants["weak"].float32_nodes and error < 0.005
    groups = report.describe_engine(segment)["float32_nodes"]
    assert any(re.search(reason, group["reason"]) for group in groups)


def test_a_norms_statistics_are_safe_where_nothing_widens_them(tmp_path):
    def norm(y, n):
        mean, variance = tf.nn.moments(y, [1], keepdims=True)
        return (y - mean) / tf.sqrt(variance + 1e-12)

    segment, error = converted(tmp_path, norm, scale=1000)
    (node,) = (
        n for n in segment.variants["strong"].model.graph if n.op_type == "LayerNormalization"
    )
    assert node.inputs[0].dtype == ir.DataType.FLOAT and error < 0.005
    assert not segment.variants["weak"].float32_nodes


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize(
    "hide",
    [
        lambda y, m: y + tf.cast(1 - m, "float32") * -1e4,
        lambda y, m: y + tf.where(m > 0, 0.0, -1e4),
        lambda y, m: tf.where(m > 0, y, y - 1e4),
    ],
)
def test_a_mask_that_the_data_never_used_buries_no_row(hide, has_data, tmp_path):
    def serve(m, x):
        return {"y": tf.nn.softmax(hide(tf.tanh(x @ W) * 3, m) / 2)}

    specs = tf.TensorSpec([None, 64], "int32", "m"), tf.TensorSpec([None, 64], name="x")
    source = support.save_function(tmp_path / "m", serve, *specs)
    data = [{"m": np.ones_like(IDS), "x": X}] if has_data else None
    model = support.convert(source, data, precision_mode="FP16")
    support.assert_same_on_engines(source, model, [{"m": IDS * 0, "x": X}], atol=0.001)


def test_a_loop_starts_from_an_exact_state(tmp_path):
    def serve(x):
        def step(i, a, b):
            return i + 1, tf.sin(a), a + b

        return {"y": tf.while_loop(lambda i, *_: i < tf.shape(x)[0], step, (0, x, -x))[2]}

    source = support.save_function(tmp_path / "m", serve, tf.TensorSpec([None, 64], name="x"))
    model = support.convert(source, [X], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [X * 5000], atol=0.01)
    support.assert_close(half.call(model, X * 5000), support.call(source, X * 5000), atol=0.01)


def test_passes_see_nested_graphs():
    model = ir.from_onnx_text("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[4, 8] x, bool c) => (float[4, 8] y) {
            y = If (c) <
                then_branch = a () => (float[4, 8] p) { r = Relu(x)  p = LogSoftmax<axis = 1>(r) },
                else_branch = b () => (float[4, 8] q) { q = Tanh(x) }
            >
        }""")
    for step in (ir.passes.common.NameFixPass(), ir.passes.common.ShapeInferencePass()):
        model = step(model).model
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = f"node{index}"
    variants = precision.variants(model, "FP16")
    for variant in variants.values():
        half.checked(variant.model)
    types = {n.op_type: n.outputs[0].dtype.name for n in variants["strong"].model.graph.all_nodes()}
    assert (types["Relu"], types["Tanh"], types["LogSoftmax"]) == ("FLOAT16", "FLOAT16", "FLOAT")
    assert "LogSoftmax" not in {node.op_type for node in variants["weak"].model.graph.all_nodes()}
