"""Position buckets become a table, so they neither divide an engine nor need FP32 or int64."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering.test_loops import BACKENDS, use
from tftrt_ext.lowering import lookup_tables

pytestmark = pytest.mark.slow

SPEC = tf.TensorSpec([None, None, 16], name="x")
KERNEL, BIASES = nets.weight(16, 16).numpy(), np.linspace(-2, 2, 32, dtype=np.float32)


def buckets(length, floats, integers):
    positions = tf.range(tf.cast(length, integers))
    distance = positions[None] - positions[:, None]
    far = tf.math.log(tf.cast(tf.abs(distance), floats) / 8) / np.log(16) * 8
    near = tf.where(
        tf.abs(distance) < 8, tf.abs(distance), tf.minimum(8 + tf.cast(far, integers), 15)
    )
    return near + tf.cast(distance > 0, integers) * 16


def model(floats, integers):
    def serve(x):
        y = x @ KERNEL
        bias = tf.gather(BIASES, buckets(tf.shape(x)[1], floats, integers))
        return {"y": tf.nn.softmax(tf.matmul(y, y, transpose_b=True) / 4 + bias) @ y}

    return serve


def request(rows, length):
    return np.random.default_rng(length).standard_normal((rows, length, 16), np.float32)


@pytest.mark.parametrize("integers", ["int32", "int64"])
@pytest.mark.parametrize("floats", ["float32", "float64"])
def test_buckets_of_any_type_stay_in_the_engine(floats, integers, tmp_path):
    source = support.save_function(tmp_path / "model", model(floats, integers), SPEC)
    data = [request(1, 1), request(3, 300)]
    exact = support.convert(source, data, destination=tmp_path / "exact")
    support.assert_same_on_engines(source, exact, [request(2, n) for n in (1, 17, 257)], nodes=1)
    (segment,) = support.segments_of(support.convert(source, data, precision_mode="FP16"))
    assert not segment.needs_int64 and not segment.variants["weak"].float32_nodes
    assert "Log" not in {node.op_type for node in segment.variants["float"].model.graph}


def test_the_original_ops_answer_a_length_past_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(lookup_tables, "MOST_POSITIONS", 64)
    source = support.save_function(tmp_path / "model", model("float64", "int32"), SPEC)
    converted = support.convert(source, [request(1, 1), request(1, 64)])
    support.assert_same_on_engines(source, converted, [request(1, 64)], nodes=1)
    with support.counting() as counts:
        batch = request(1, 65)
        support.assert_close(support.call(converted, batch), support.call(source, batch))
    assert counts.fallback_reasons == {"unsuited_sizes": 1}


def test_a_float64_result_stays_in_tensorflow(tmp_path):
    def serve(x):
        roots = tf.sqrt(tf.cast(tf.range(tf.shape(x)[1]), tf.float64) + 0.1)
        return {"roots": roots, "y": tf.nn.relu(x @ KERNEL) * tf.cast(roots, tf.float32)[:, None]}

    source = support.save_function(tmp_path / "model", serve, SPEC)
    converted = support.convert(source, [request(1, 1), request(3, 30)])
    support.assert_same_on_engines(source, converted, [request(2, 9)])
    roots = support.call(converted, request(2, 9))["roots"]
    np.testing.assert_array_equal(roots, support.call(source, request(2, 9))["roots"])


def save_rotary(folder, width, positions=lambda n: tf.range(n, dtype=tf.float32)):
    """The weights are a table of this width, of which the model reads eight columns."""
    words = nets.normal(2048, width)
    frequencies = np.float32(1e4 ** -np.linspace(0, 1, 4))

    def serve(ids):
        x = tf.gather(words, ids)[..., :8]
        angles = tf.tile(positions(tf.shape(ids)[1])[:, None] * frequencies, [1, 2])
        return {"y": x * tf.cos(angles) + tf.concat([-x[..., 4:], x[..., :4]], -1) * tf.sin(angles)}

    return support.save_function(folder / "model", serve, tf.TensorSpec([None, None], tf.int32))


def ids(length):
    return np.random.default_rng(length).integers(0, 2048, (2, length), "int32")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [8, 1024])
def test_rotary_angles_become_a_sliced_table(width, backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source = save_rotary(tmp_path, width)
    converted = support.convert(source, [ids(8), ids(4096)], precision_mode="FP16")
    (segment,) = support.segments_of(converted)
    assert not {"Cos", "Sin"} & {node.op_type for node in segment.variants["float"].model.graph}
    assert not segment.variants["weak"].float32_nodes
    support.assert_same_on_engines(source, converted, [ids(9), ids(4096)], nodes=1, atol=0.01)
    with support.counting() as counts:
        support.assert_close(support.call(converted, ids(4097)), support.call(source, ids(4097)))
    assert counts.fallback_reasons == {"unsuited_sizes": 1}


def test_positions_in_int64_become_a_table_too(tmp_path):
    source = save_rotary(tmp_path, 8, lambda n: tf.cast(tf.range(n, dtype=tf.int64), tf.float32))
    converted = support.convert(source, [ids(8), ids(64)], precision_mode="FP16")
    assert not support.segments_of(converted)[0].variants["weak"].float32_nodes
    support.assert_same_on_engines(source, converted, [ids(33)], nodes=1, atol=0.01)


def test_data_past_the_tables_end_keeps_its_engine(tmp_path):
    source = save_rotary(tmp_path, 1024)
    converted = support.convert(source, [ids(8), ids(6000)], precision_mode="FP16")
    support.assert_same_on_engines(source, converted, [ids(5000)], atol=0.01)


@pytest.mark.parametrize(
    "positions",
    [
        lambda n: tf.range(n, dtype=tf.float32) / tf.cast(n, tf.float32),
        lambda n: tf.range(n, dtype=tf.float32)[::-1],
    ],
)
def test_other_angles_are_computed(positions, tmp_path):
    source = save_rotary(tmp_path, 1024, positions)
    converted = support.convert(source, [ids(8), ids(64)], precision_mode="FP16")
    (segment,) = support.segments_of(converted)
    assert "Sin" in {node.op_type for node in segment.variants["float"].model.graph}
    support.assert_same_on_engines(source, converted, [ids(33)], nodes=1, atol=0.01)
