"""A bias that grows with the position keeps its digits, at lengths that the data did not have."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering.test_loops import BACKENDS, use
from tests.precision import half

pytestmark = pytest.mark.slow

SLOPES = np.float32([0.7, 0.3])[:, None, None]
LONG = 1500
BIASES = {
    "up from the first key": lambda steps, mask: tf.cast(steps, "float32") * SLOPES,
    "down from the last key": lambda steps, mask: (
        tf.cast(steps - tf.size(steps), "float32") * SLOPES
    ),
    "counting real tokens": lambda steps, mask: (
        tf.cast(tf.cumsum(tf.sign(mask), 1), "float32")[:, None, None] * SLOPES
    ),
    "gathered from a table": lambda steps, mask: tf.gather(
        np.arange(2048, dtype="float32") * SLOPES, steps, axis=2
    ),
    "given by the request": lambda steps, mask: tf.cast(mask, "float32")[:, None, None] * SLOPES,
    "a slice of a table": lambda steps, mask: tf.constant(
        np.arange(-2048, 0, dtype="float32") * SLOPES
    )[..., : tf.size(steps)],
}


def save(folder, bias, length=None, *, gives_scores=False):
    kernels = [nets.weight(16, 16, seed=seed) for seed in range(3)]

    def serve(mask, x):
        q, k, v = (tf.tanh(x) @ kernel for kernel in kernels)
        steps = tf.range(tf.shape(x)[2])
        scores = tf.matmul(q, k, transpose_b=True) + bias(steps, mask)
        shown = (steps <= steps[:, None]) & (mask[:, None, None] > 0)
        outputs = {"y": tf.nn.softmax(tf.where(shown, scores, -1e9)) @ v}
        return outputs | ({"top": tf.reduce_max(scores)} if gives_scores else {})

    specs = (
        tf.TensorSpec([None, length], "int32", "mask"),
        tf.TensorSpec([None, 2, length, 16], name="x"),
    )
    return support.save_function(folder / "model", serve, *specs, kernels=kernels)


def request(length):
    """Its mask shows every token, and numbers them too."""
    return {
        "mask": np.arange(1, length + 1, dtype="int32")[None],
        "x": nets.normal(1, 2, length, 16),
    }


def assert_exact(source, converted, variant):
    expected = support.call(source, request(LONG))["y"]
    assert (
        support.relative_error(half.call(converted, request(LONG), variant)["y"], expected) < 2e-3
    )


@pytest.mark.parametrize("name", BIASES)
def test_the_fused_op_gets_a_bias_near_zero(name, tmp_path):
    source = save(tmp_path, BIASES[name])
    converted = support.convert(source, [request(16)], precision_mode="FP16")
    assert "attention" in support.segments_of(converted)[0].variants
    for variant in ("strong", "attention"):
        assert_exact(source, converted, variant)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [None, LONG])
def test_an_engine_answers_a_long_text(length, backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source, batch = save(tmp_path, BIASES["up from the first key"], length), request(LONG)
    converted = support.convert(source, [batch], precision_mode="FP16")
    with support.counting() as counts:
        actual = support.call(converted, batch)["y"]
    counts.assert_on_engines(nodes=1)
    assert support.relative_error(actual, support.call(source, batch)["y"]) < 2e-3


@pytest.mark.parametrize("length", [None, LONG])
@pytest.mark.parametrize("name", BIASES)
def test_attention_that_is_left_as_written_keeps_them_too(name, length, tmp_path):
    source = save(tmp_path, BIASES[name], length, gives_scores=True)
    converted = support.convert(source, [request(length or 16)], precision_mode="FP16")
    assert "attention" not in support.segments_of(converted)[0].variants
    assert_exact(source, converted, "strong")


def test_a_bias_that_the_request_brings_in_floats_keeps_them_too(tmp_path):
    kernels = [nets.weight(16, 16, seed=seed) for seed in range(3)]

    def serve(bias, x):
        q, k, v = (tf.tanh(x) @ kernel for kernel in kernels)
        return {"y": tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + bias) @ v}

    def batch(length):
        bias = (np.arange(length, dtype="float32") * SLOPES)[None]
        return {"bias": bias, "x": request(length)["x"]}

    specs = (
        tf.TensorSpec([None, 2, 1, None], name="bias"),
        tf.TensorSpec([None, 2, None, 16], name="x"),
    )
    source = support.save_function(tmp_path / "model", serve, *specs, kernels=kernels)
    converted = support.convert(source, [batch(16)], precision_mode="FP16")
    expected = support.call(source, batch(LONG))["y"]
    for variant in ("strong", "attention"):
        assert (
            support.relative_error(half.call(converted, batch(LONG), variant)["y"], expected) < 2e-3
        )
