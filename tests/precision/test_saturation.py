"""A probability keeps its last digits where a later op magnifies or ranks them."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.precision import half

pytestmark = pytest.mark.slow

KERNEL = nets.normal(64, 64) / 8
X = nets.normal(8, 64)


def flags(x):
    return tf.cast(x, "float32")


def softmax(y):
    return tf.nn.softmax(y * 4)


def sigmoid(y):
    return tf.sigmoid(y * 8)


MAGNIFIED = {
    "a softmax's logarithm": lambda y: tf.math.log(softmax(y)),
    "a sigmoid's logarithm": lambda y: tf.math.log(sigmoid(y)),
    "a logarithm with an epsilon": lambda y: tf.math.log(softmax(y) + 1e-12),
    "an ensemble's logarithm": lambda y: tf.math.log((softmax(y) + softmax(y * 1.1)) / 2),
    "a product's logarithm": lambda y: tf.math.log(sigmoid(y) * softmax(y)),
    "groups of classes": lambda y: tf.math.log(softmax(y * 2) @ np.float32(KERNEL > 0.15)),
    "a tanh undone": lambda y: tf.atanh(tf.tanh(y * 1.7)),
    "a logit": lambda y: tf.math.log((p := tf.sigmoid(y * 3.5)) / (1 - p)),
    "a tanh's slope": lambda y: tf.math.log(1 - tf.square(tf.tanh(y * 1.7)) + 1e-6),
    "a scale from an ELU": lambda y: tf.math.log(tf.nn.elu(y * 3) + 1 + 1e-6),
    "a low power": lambda y: softmax(y) ** 0.1,
    "a test for zero": lambda y: flags(tf.cast(softmax(y), "bool")),
    "a tiny threshold": lambda y: flags(sigmoid(y) > 1e-9),
    "the likeliest label": lambda y: tf.one_hot(tf.argmax(sigmoid(y), 1), 64),
    "the unlikeliest class": lambda y: tf.one_hot(tf.argmin(softmax(y), 1), 64),
    "the likeliest of some classes": lambda y: tf.one_hot(tf.argmax(softmax(y * 2)[:, :3], 1), 3),
    "the likeliest five": lambda y: tf.one_hot(tf.math.top_k(softmax(y * 5), 5)[1], 64),
}
HARMLESS = {
    "the likeliest class": lambda y: tf.one_hot(tf.argmax(softmax(y), 1), 64),
    "the sign of a tanh": lambda y: flags(tf.tanh(y) > 0),
    "the sign of a SiLU": lambda y: tf.where(tf.nn.silu(y) > 0, y, 0.0),
    "a divisor far from zero": lambda y: y / (1 + sigmoid(y)),
    "a mean by weights": lambda y: softmax(y) @ KERNEL,
}


def converted(folder, head, **options):
    """The data is mild, so that neither its peaks nor the engine's first check show the danger."""
    spec = tf.TensorSpec([None, 64], name="x")
    source = support.save_function(folder / "model", lambda x: {"y": head(x @ KERNEL)}, spec)
    result = support.convert(source, [X / 8], **options)
    support.call(result, X / 8)
    return support.call(source, X)["y"], result


@pytest.mark.parametrize("name", MAGNIFIED)
def test_a_confident_request_gets_the_sources_answer(name, tmp_path):
    expected, model = converted(tmp_path, MAGNIFIED[name], precision_mode="FP16")
    with support.counting() as counts:
        answers = [support.call(model, X)["y"]]
    counts.assert_on_engines(nodes=1)
    variants = {"strong", "typed"} & support.segments_of(model)[0].variants.keys()
    for actual in answers + [half.call(model, X, variant)["y"] for variant in variants]:
        assert support.relative_error(actual, expected) < 0.002


@pytest.mark.parametrize("name", HARMLESS)
def test_other_uses_need_no_fp32(name, tmp_path):
    expected, model = converted(tmp_path, HARMLESS[name], precision_mode="FP16")
    assert not support.segments_of(model)[0].variants["weak"].float32_nodes
    assert support.relative_error(half.call(model, X)["y"], expected) < 0.005


def test_a_logarithm_leaves_the_layers_in_fp16_on_tensorrt_8(tmp_path):
    _, model = converted(tmp_path, MAGNIFIED["a softmax's logarithm"], precision_mode="FP16")
    assert "typed" in support.segments_of(model)[0].variants


@pytest.mark.parametrize("device", ["any", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["FP32", "FP16"])
@pytest.mark.parametrize("name", ["a softmax's logarithm", "a sigmoid's logarithm"])
def test_the_backends_own_kernels_keep_those_digits(name, precision, device, tmp_path):
    expected, model = converted(tmp_path, MAGNIFIED[name], precision_mode=precision)
    with support.counting() as counts:
        np.testing.assert_allclose(support.call(model, X)["y"], expected, rtol=0.01, atol=0.03)
    counts.assert_on_engines(nodes=1)
