"""TensorRT 8.6 gets the spellings for which it has fast kernels, and the answers stay."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering.test_loops import BACKENDS, use
from tests.precision import half
from tftrt_ext.core.segments import feed
from tftrt_ext.runtime.backends import onnx_runtime

pytestmark = pytest.mark.slow


def weak_ops(folder):
    (segment,) = support.segments_of(folder)
    return [
        node.op_type for node in segment.variants.get("weak", segment.variants["float"]).model.graph
    ]


def unrounded(folder, x):
    """The answer of 8.6's graph in FP32, which shows its form of GELU and no rounding."""
    (segment,) = support.segments_of(folder)
    model = segment.variants.get("weak", segment.variants["float"]).model
    return onnx_runtime.session(model).run(None, feed(segment, [x]))[0]


def gelu_layer(folder, units, **options):
    kernel = tf.constant(nets.normal(512, units) / 10)
    source = support.save_function(
        folder / "model", lambda x: {"y": tf.nn.gelu(x @ kernel + 0.1)}, tf.TensorSpec([None, 512])
    )
    x = nets.normal(64, 512)
    converted = support.convert(source, [x], **options)
    support.assert_same_on_engines(source, converted, [x], nodes=1, atol=0.01)
    return converted, np.abs(unrounded(converted, x) - support.call(source, x)["y"]).max()


def test_a_large_layers_gelu_is_the_tanh_form_for_8_6_alone(tmp_path):
    converted, error = gelu_layer(tmp_path, 1024, precision_mode="FP16")
    assert "Erf" not in weak_ops(converted) and error < 5e-4
    (segment,) = support.segments_of(converted)
    assert "Erf" in {node.op_type for node in segment.variants["strong"].model.graph}


def test_a_model_that_would_amplify_the_tanh_form_keeps_the_exact_one(tmp_path):
    """Around -2.7 GELU is small, and the forms differ most."""
    kernel, x = tf.constant(nets.normal(512, 1024) / 50), nets.normal(64, 512)
    source = support.save_function(
        tmp_path / "model",
        lambda x: {"y": tf.nn.gelu(x @ kernel - 2.7)},
        tf.TensorSpec([None, 512]),
    )
    for data in ([x], None):
        converted = support.convert(source, data, precision_mode="FP16")
        assert "Erf" in weak_ops(converted)
        support.assert_close({"y": unrounded(converted, x)}, support.call(source, x))
        support.assert_same_on_engines(source, converted, [x], nodes=1, atol=0.002)


@pytest.mark.parametrize(
    ("units", "options"),
    [
        (1024, {}),
        (64, {"precision_mode": "FP16"}),
        (1024, {"precision_mode": "FP16", "keep_float": ["*"]}),
    ],
)
def test_any_other_gelu_stays_exact(units, options, tmp_path):
    converted, error = gelu_layer(tmp_path, units, **options)
    assert "Erf" in weak_ops(converted) and error < 2e-5


@pytest.mark.parametrize(
    ("before", "is_free"), [(tf.nn.softmax, True), (lambda y: y + 1000, False)]
)
def test_an_argmax_needs_fp32_only_after_arithmetic(before, is_free, tmp_path):
    kernel = nets.weight(8, 8)
    source = support.save_function(
        tmp_path / "model",
        lambda x: {"y": keras.ops.argmax(before(x @ kernel), 1)},
        nets.ROWS,
        kernel=kernel,
    )
    converted = support.convert(source, [x := nets.normal(6, 8)], precision_mode="FP16")
    assert (not support.segments_of(converted)[0].variants["weak"].float32_nodes) == is_free
    support.assert_same_on_engines(source, converted, [x], nodes=1)


@pytest.mark.parametrize("step", [-(2**31), -2, 3, 4099, 2**31 - 1])
def test_a_step_with_no_bound_is_compared_as_an_integer(step, tmp_path):
    def serve(step, x):
        rows, columns = (tf.range(tf.shape(x)[axis], dtype="float32") for axis in (0, 1))
        shown = (rows + tf.cast(step, "float32"))[:, None] >= columns
        return {"y": tf.where(shown, tf.nn.relu(x), -1.0)}

    specs = tf.TensorSpec([], "int32", "step"), tf.TensorSpec([None, None], name="x")
    source = support.save_function(tmp_path / "model", serve, *specs)
    seen, batch = ({"step": np.int32(n), "x": np.ones((3, 4200), "float32")} for n in (1, step))
    converted = support.convert(source, [seen], precision_mode="FP16")
    assert not support.segments_of(converted)[0].variants["weak"].float32_nodes
    support.assert_close(half.call(converted, batch), support.call(source, batch), atol=0)


def test_a_narrow_layer_on_many_pixels_gets_the_tanh_gelu_too(tmp_path):
    kernel, x = tf.constant(nets.normal(16, 64) / 3), nets.normal(2, 32, 32, 16)
    spec = tf.TensorSpec([None, 32, 32, 16])
    source = support.save_function(
        tmp_path / "model", lambda x: {"y": tf.nn.gelu(x @ kernel + 0.1) @ nets.normal(64, 4)}, spec
    )
    converted = support.convert(source, [x], precision_mode="FP16")
    assert "Erf" not in weak_ops(converted)
    support.assert_same_on_engines(source, converted, [x], nodes=1, atol=0.03)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_texts_positions_are_counted_with_no_loop(backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)

    def serve(ids):
        x = tf.gather(nets.normal(40, 16), tf.cumsum(tf.cast(ids > 0, "int32"), 1))
        return {"y": tf.nn.softmax(tf.matmul(x, x / 4, transpose_b=True)) @ x}

    source = support.save_function(tmp_path / "model", serve, tf.TensorSpec([None, None], "int32"))
    batches = [np.int32(nets.normal(*shape) > -0.5) for shape in ((1, 4), (4, 32), (3, 17))]
    converted = support.convert(source, batches[:2])
    assert "CumSum" not in weak_ops(converted)
    support.assert_same_on_engines(source, converted, batches, nodes=1, atol=1e-4)


@pytest.mark.parametrize("device", ["any", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("leading", [(), (1,)])
def test_matrices_that_the_batch_shares_get_one_product(leading, device, tmp_path):
    matrices = nets.normal(*leading, 4, 16, 24) / 4
    spec = tf.TensorSpec([None, 4, None, 16])
    source = support.save_function(tmp_path / "model", lambda x: {"y": tf.tanh(x @ matrices)}, spec)
    data = [nets.normal(1, 4, 2, 16), nets.normal(6, 4, 16, 16)]
    converted = support.convert(source, data, precision_mode="FP16")
    graph = support.segments_of(converted)[0].variants["weak"].model.graph
    assert [len(node.inputs[0].shape) for node in graph if node.op_type == "MatMul"] == [3]
    support.assert_same_on_engines(source, converted, [nets.normal(3, 4, 7, 16)], atol=0.01)


def save_with_constant_keys(folder, dtype):
    table, kernel = nets.normal(12, 16).astype(dtype), (nets.normal(16, 16) / 4).astype(dtype)

    def serve(x):
        rows = tf.shape(x)[0] * 0 + 8  # TensorFlow's graph does not show this as a constant.
        keys = tf.reshape(tf.constant(table)[:rows], [8, 16]) @ kernel + 1
        return {"y": tf.tanh(x @ tf.transpose(keys))}

    return support.save_function(folder / "model", serve, tf.TensorSpec([None, 16], dtype))


@pytest.mark.filterwarnings("error::tftrt_ext.errors.TftrtWarning")
def test_a_product_of_constants_needs_no_calibration(tmp_path):
    source, x = save_with_constant_keys(tmp_path, "float32"), nets.normal(64, 16)
    converted = support.convert(source, [x], precision_mode="INT8")
    support.assert_same_on_engines(source, converted, [x / 2], atol=0.01)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-5), ("float16", 0.02)])
def test_a_product_of_constants_is_made_at_conversion(dtype, limit, tmp_path):
    source, x = save_with_constant_keys(tmp_path, dtype), nets.normal(4, 16).astype(dtype)
    converted = support.convert(source, [x])
    (segment,) = support.segments_of(converted)
    assert [node.op_type for node in segment.variants["float"].model.graph].count("MatMul") == 2
    assert weak_ops(converted)[:2] == ["MatMul", "Tanh"]
    support.assert_same_on_engines(source, converted, [x / 2], atol=limit)
