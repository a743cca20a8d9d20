"""A part of a constant whose type no engine holds divides no engine, if a cast follows."""

import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering.harness import reasons

SPEC = tf.TensorSpec([None, 8], name="x")
TABLE, KERNEL = nets.normal(12, 8).astype("float64") * 7 / 3, nets.normal(8, 8)
PARTS = {
    "index": lambda table, rows: table[1 : rows + 1],
    "slice": lambda table, rows: tf.slice(table, [1, 0], [rows, 8]),
    "gather": lambda table, rows: tf.gather(table, tf.range(rows)[::-1]),
}


@pytest.mark.parametrize(
    ("part", "stored", "wanted"),
    [("index", "int8", "bool"), ("slice", "float64", "int32"), ("gather", "float64", "float32")],
)
def test_the_table_is_cast_beforehand(part, stored, wanted, tmp_path):
    table = tf.constant(TABLE.astype(stored))

    def model(x):
        y = nets.dense(x, KERNEL)
        read = tf.cast(PARTS[part](table, tf.shape(y)[0]), wanted)
        return nets.dense(y * tf.cast(read, "float32"), KERNEL)

    source = support.save_function(tmp_path / "m", model, SPEC)
    data = [nets.normal(rows, 8) for rows in (2, 6, 4, 9)]
    converted = support.convert(
        source, data[:2], require_full_conversion=True, allow_build_at_runtime=False
    )
    support.assert_same_on_engines(source, converted, data[:3], nodes=1)
    with support.counting() as counts:
        support.assert_close(support.call(converted, data[3]), support.call(source, data[3]))
    assert counts.fallback_runs == 1


def test_a_table_of_quantized_embeddings_is_not_made_larger():
    table = tf.constant(TABLE.astype("int8"))
    found = reasons(
        lambda ids: tf.cast(tf.gather(table, ids), "float32"), tf.TensorSpec([3], "int32")
    )
    assert found["GatherV2"] == "an engine cannot hold int8 tensors"
