"""What scripts that were written for TF-TRT take for granted."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests import nets, support
from tests.cli.conftest import Cli
from tftrt_ext.errors import StateError, TftrtWarning

X = nets.normal(4, 8)


@pytest.mark.parametrize("lower", [True, False])
def test_a_converted_signature_can_be_frozen(dense, tmp_path, lower):
    model = tf.saved_model.load(str(support.convert(dense, [X], destination=tmp_path)))
    signature = model.signatures["serving_default"]
    frozen = convert_variables_to_constants_v2(signature, lower)
    with pytest.raises(TypeError, match="missing required arguments: tftrt_bundle_from_captured"):
        frozen(tf.constant(X))
    with support.counting() as counts:
        (y,) = frozen(tf.constant(X), signature.captured_inputs[-1])
    counts.assert_on_engines(nodes=1)
    np.testing.assert_allclose(y, support.call(dense, X)["y"], atol=1e-5)
    assert frozen(tf.constant(X[:0]), signature.captured_inputs[-1])[0].shape == (0, 8)


def test_constants_count_towards_the_size_of_a_whole_signature_or_a_given_one(tmp_path):
    kernel, bias = nets.weight(8, 8), nets.normal(8)

    def save(name, before):
        def serve(x):
            return tf.nn.bias_add(before(x) @ kernel, bias)

        return support.save_function(tmp_path / name, serve, nets.ROWS, kernel=kernel)

    whole, part = save("whole", tf.identity), save("part", nets.unsupported)
    for source, options in ((whole, {}), (part, {"minimum_segment_size": 4})):
        support.assert_same_on_engines(source, support.convert(source, [X], **options), [X])
    for options in ({}, {"minimum_segment_size": 5}):
        with pytest.warns(TftrtWarning, match="Nothing could be converted"):
            support.converter_for(part, **options)


@pytest.mark.parametrize("layer", ["convolution", "pooling"])
def test_build_takes_channels_first_where_tensorflow_has_no_kernel(layer, tmp_path):
    kernel, images = nets.normal(3, 3, 4, 4) / 6, nets.normal(2, 4, 6, 6)

    def network(x, layout):
        for shift in (1, 2):
            if layer == "pooling":
                x = tf.nn.max_pool2d(x, 2, 2, "SAME", layout)
            else:
                x = tf.nn.conv2d(x, kernel, 2, "SAME", layout)
            x = nets.unsupported(tf.tanh(x) + shift)
        return {"y": x}

    spec = tf.TensorSpec([None, 4, None, None])
    source = support.save_function(tmp_path / "model", lambda x: network(x, "NCHW"), spec)
    converted = support.convert(source, [images], allow_build_at_runtime=False)
    with support.counting() as counts:
        y = support.call(converted, images)["y"]
    counts.assert_on_engines(nodes=2)
    expected = network(images.transpose(0, 2, 3, 1), "NHWC")["y"]
    np.testing.assert_allclose(y.transpose(0, 2, 3, 1), expected, atol=1e-5)
    Cli()("convert", source, tmp_path / "by_command", "--shape", "2x4x6x6")
    assert all(segment.plans for segment in support.segments_of(tmp_path / "by_command"))


def test_an_op_outside_the_engines_that_cannot_run_here_is_named(tmp_path):
    def serve(x):
        y = tf.nn.max_pool(x[None, None], [1, 2, 1, 2], 1, "SAME")  # No kernel takes this window.
        return tf.tanh(y * 2 + 1) * 3

    source = support.save_function(tmp_path / "model", serve, nets.ROWS)
    with pytest.raises(StateError, match=r"cannot run the signature .* here: MaxPooling"):
        support.convert(source, [X])
