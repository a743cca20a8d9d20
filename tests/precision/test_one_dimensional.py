"""No reshape stands between two 1-D convolutions."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support

pytestmark = pytest.mark.slow


def layer(x, seed, stride=1):
    kernel = nets.normal(3, x.shape[-1], 16, seed=seed) / 7
    return tf.nn.conv1d(x, kernel, stride, "SAME") + nets.normal(16, seed=seed)


def serve(x):
    x = tf.nn.gelu(layer(x, 0, stride=2))
    skip = tf.nn.relu(layer(x, 1)) * nets.normal(16, seed=5)
    x = tf.nn.max_pool1d(skip + tf.tanh(layer(skip, 2)), 2, 2, "VALID")
    return {"y": tf.nn.swish(layer(x, 3)), "mean": tf.reduce_mean(skip, 1)}


@pytest.mark.parametrize("length", [None, 24])
@pytest.mark.parametrize(("precision", "limit"), [("FP32", 1e-5), ("FP16", 3e-3), ("INT8", 0.06)])
def test_activations_and_residuals_keep_four_axes(precision, limit, length, tmp_path):
    spec = tf.TensorSpec([None, length, 8], name="x")
    source = support.save_function(tmp_path / "model", serve, spec)
    batches = [nets.normal(rows, length or own, 8) for rows, own in ((8, 32), (16, 12), (3, 19))]
    options = {"max_error": np.inf, "keep_float": "none"} if precision == "INT8" else {}
    converted = support.convert(source, batches[:2], precision_mode=precision, **options)
    expected = support.call(source, batches[2])
    with support.counting() as counts:
        actual = support.call(converted, batches[2])
    counts.assert_on_engines(nodes=1)
    assert all(support.relative_error(actual[key], expected[key]) < limit for key in expected)

    (segment,) = support.segments_of(converted)
    for name in segment.variants.keys() - {"float"}:
        graph = segment.variants[name].model.graph
        assert len([node for node in graph if node.op_type == "Conv"]) == 4
        widened = [n for n in graph if n.op_type in ("Reshape", "Unsqueeze")]
        assert len([n for n in widened if len(n.outputs[0].shape) == 4]) == 1
