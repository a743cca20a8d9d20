"""The epsilon under a masked mean costs TensorRT 8.6 no FP32 node, and changes no answer."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering.test_loops import BACKENDS, use

pytestmark = pytest.mark.slow

DIVISORS = {
    "maximum": lambda count: tf.maximum(count, 1e-9),
    "maximum, turned": lambda count: tf.maximum(1e-9, count),
    "clip": lambda count: tf.clip_by_value(count, 1e-9, tf.float32.max),
    "sum": lambda count: count + 1e-7,
}
KERNEL, X = nets.normal(16, 16) / 4, nets.normal(2, 4, 16)


def request(*second_row, dtype="int32"):
    return {"mask": np.array([[1, 1, 1, 0], second_row], dtype), "x": X}


def convert(folder, divisor, data):
    def serve(mask, x):
        shown = tf.broadcast_to(tf.cast(mask, "float32")[..., None], tf.shape(x))
        total = tf.reduce_sum(tf.tanh(x @ KERNEL) * shown, 1)
        return {"y": total / divisor(tf.reduce_sum(shown, 1))}

    specs = (
        tf.TensorSpec([None, None], data["mask"].dtype, "mask"),
        tf.TensorSpec([None, None, 16], name="x"),
    )
    source = support.save_function(folder / "model", serve, *specs)
    converted = support.convert(source, [data], precision_mode="FP16")
    return source, converted, support.segments_of(converted)[0].variants["weak"].float32_nodes


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DIVISORS)
def test_an_empty_row_gives_zeros_with_nothing_in_fp32(name, backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source, converted, pinned = convert(tmp_path, DIVISORS[name], request(1, 0, 0, 0))
    assert not pinned
    batches = [request(0, 0, 0, 0), request(2, 0, 1, 3)]
    support.assert_same_on_engines(source, converted, batches, nodes=1, atol=3e-3)
    # These weights count to 0, so the source divides a real sum by its epsilon.
    batch = request(1, -1, 0, 0)
    with support.counting() as counts:
        support.assert_close(support.call(converted, batch), support.call(source, batch))
    assert counts.fallback_reasons == {"overflow": 1}


@pytest.mark.parametrize(
    "data",
    [request(1, -1, 0, 0), request(1e-10, 0, 0, 0, dtype="float32")],
    ids=["a huge quotient in the data", "weights that may be fractions"],
)
def test_an_epsilon_that_matters_stays(data, tmp_path):
    assert convert(tmp_path, DIVISORS["maximum"], data)[2]
