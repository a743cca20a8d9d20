"""Scripts for TF1 models fetch tensors by name."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.lowering.cases import weights

v1 = tf.compat.v1
FLOWS = {
    "loop": lambda x: tf.map_fn(tf.abs, x),
    "branch": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x),
}


@pytest.mark.parametrize("flow", FLOWS)
def test_an_output_keeps_its_name_after_tf1_control_flow(tmp_path, flow):
    request = {"x:0": weights(3, 8)}
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 8], "x")
            bias = tf.cast(v1.train.get_or_create_global_step(), tf.float32)
            y = tf.identity(tf.nn.relu(FLOWS[flow](x) @ weights(8, 8)) @ weights(8, 4) + bias, "y")
            v1.add_to_collection("notes", "any text")
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
            expected = session.run(y, request)
    finally:
        v1.enable_control_flow_v2()
    converted = support.convert(tmp_path / "model", [request["x:0"]])
    with tf.Graph().as_default(), v1.Session() as session, support.counting() as counts:
        graph = v1.saved_model.load(session, ["serve"], str(converted))
        assert graph.signature_def["serving_default"].outputs["y"].name == "y:0"
        np.testing.assert_allclose(session.run("y:0", request), expected, atol=1e-5)
    counts.assert_on_engines()
