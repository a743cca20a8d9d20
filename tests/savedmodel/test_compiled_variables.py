"""A change to a loaded model's variable takes effect, or raises."""

import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from tests import nets, support

ROWS = nets.normal(2, 16)


def test_a_compiled_variable_refuses_to_change_and_others_still_do(tmp_path):
    kernel, label = tf.Variable(nets.normal(16, 16)), tf.Variable(7)

    def serve(x):
        return {"y": tf.tanh(x @ kernel) * 2, "label": tf.strings.as_string(label)}

    spec = tf.TensorSpec([None, 16], name="x")
    source = support.save_function(tmp_path / "model", serve, spec, kernel=kernel, label=label)
    model = tf.saved_model.load(support.convert(source))
    np.testing.assert_array_equal(model.kernel, kernel)
    same = tf.train.Checkpoint(kernel=kernel).write(str(tmp_path / "same"))
    other = tf.train.Checkpoint(kernel=tf.Variable(-kernel)).write(str(tmp_path / "other"))
    tf.train.Checkpoint(kernel=model.kernel).read(same)
    for change in (
        lambda: model.kernel.assign(-kernel),
        lambda: model.kernel.assign_sub(kernel),
        lambda: model.kernel[0].assign(kernel[1]),
        lambda: tf.train.Checkpoint(kernel=model.kernel).read(other),
        lambda: tf.compat.v1.train.GradientDescentOptimizer(0).apply_gradients(
            [(kernel, model.kernel)]
        ),
    ):
        with pytest.raises(tftrt_ext.StateError, match="compiled into an engine"):
            change()
    model.label.assign(8)
    assert support.call(model, ROWS)["label"] == b"8"

    tf.saved_model.save(model, tmp_path / "again", signatures=model.signatures)
    with pytest.raises(tftrt_ext.StateError):
        tf.saved_model.load(tmp_path / "again").kernel.assign(-kernel)
