"""Heavy work gets its engine, however small or late, and the report's share of work is true."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.lowering.table import unpooled
from tests.nets import normal, unsupported
from tftrt_ext import report
from tftrt_ext.errors import InputError, TftrtWarning

pytestmark = pytest.mark.slow

IMAGES, SPEC = normal(2, 6, 6, 4), tf.TensorSpec([None, None, None, 4])


def convolve(x, size=3):
    return tf.nn.conv2d(x, normal(size, size, 4, 4) / 6, 1, "SAME")


def work_of(converted):
    work = report.read(converted)["multiply_adds"]
    return work["in_engines"], work["total"]


@pytest.mark.parametrize("layer", [convolve, lambda x: x @ normal(4, 4096)])
def test_a_heavy_layer_alone_is_kept(layer, tmp_path):
    source = support.save_function(tmp_path / "m", lambda x: unsupported(layer(x)), SPEC)
    support.assert_same_on_engines(source, support.convert(source, [IMAGES]), [IMAGES], nodes=1)


def test_a_narrow_layer_alone_is_kept_if_it_does_much_of_the_work(tmp_path):
    x = normal(50, 64)
    source = support.save_function(
        tmp_path / "m",
        lambda x: unsupported(unsupported(x @ normal(64, 32)) @ normal(32, 4)),
        tf.TensorSpec([None, 64]),
    )
    assert work_of(support.convert(source, [x])) == (50 * 64 * 32, 50 * 68 * 32)


def test_past_the_limit_on_engines_the_heaviest_is_kept(tmp_path, monkeypatch):
    def model(x):
        return convolve(unsupported(tf.tanh(tf.nn.relu(convolve(x, 1)) * 2 + 1)), 5)

    monkeypatch.setenv("TF_TRT_MAX_ALLOWED_ENGINES", "1")
    source = support.save_function(tmp_path / "m", model, SPEC)
    assert work_of(support.convert(source, [IMAGES])) == (IMAGES.size * 100, IMAGES.size * 104)


def test_noise_between_layers_feeds_one_engine(tmp_path):
    def model(x):
        for seed in range(3):
            x = tf.nn.max_pool2d(convolve(x), 2, 2, "SAME")
            x += tf.random.stateless_normal(tf.shape(x), [seed, 1]) + 0 * tf.random.normal(
                tf.shape(x)
            )
        return x

    source = support.save_function(tmp_path / "m", model, SPEC)
    converted = support.convert(source, [normal(1, 9, 9, 4), normal(3, 24, 30, 4)])
    counts = support.assert_same_on_engines(source, converted, [normal(2, 13, 18, 4)], nodes=1)
    assert counts.engine_runs == 1


def test_unpooling_and_a_saliency_map_are_one_engine(tmp_path):
    def model(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            hidden = tf.nn.max_pool2d(tf.nn.relu(convolve(x) * normal(4)), 2, 2, "SAME")
            score = tf.nn.softmax(tf.reduce_mean(hidden, [1, 2]) @ normal(4, 3))[:, 1]
        return tape.gradient(score, x), convolve(unpooled(convolve(x, 5)))

    source = support.save_function(tmp_path / "m", model, SPEC)
    converted = support.convert(
        source, [IMAGES, normal(3, 99, 99, 4)], require_full_conversion=True
    )
    support.assert_same_on_engines(source, converted, [normal(2, 81, 70, 4)], nodes=1)


def test_fp16_moves_no_unpooled_value(tmp_path):
    """In a smooth image, neighbours differ by less than FP16 can tell."""
    source = support.save_function(tmp_path / "m", lambda x: convolve(unpooled(convolve(x))), SPEC)
    smooth = 1 + normal(2, 12, 12, 4) / 2000
    converted = support.convert(source, [smooth], precision_mode="FP16")
    support.assert_same_on_engines(source, converted, [smooth], nodes=1, atol=0.01)


def test_an_op_past_its_limit_in_the_data_stays_out_alone(tmp_path):
    def model(nodes, edges):
        for width in (16, 7):
            sent = tf.gather(nodes @ normal(nodes.shape[1], width), edges[:, 1])
            nodes = tf.tanh(tf.math.unsorted_segment_sum(sent, edges[:, 0], tf.shape(nodes)[0]))
        return nodes

    def graph(count):
        edges = np.random.default_rng(0).integers(0, count, (4 * count, 2), "int32")
        return {"nodes": normal(count, 8), "edges": edges}

    specs = tf.TensorSpec([None, 8], name="nodes"), tf.TensorSpec([None, 2], "int32", "edges")
    source = support.save_function(tmp_path / "m", model, *specs)
    converted = support.convert(source, [graph(2200), graph(3300)])
    support.assert_same_on_engines(source, converted, [graph(2708)], atol=1e-4)
    assert len(set(work_of(converted))) == 1
    assert "UnsortedSegmentSum" in {group["op"] for group in report.read(converted)["left_out"]}


def test_the_share_counts_real_sizes_and_steps_and_can_be_a_gate(tmp_path):
    def model(x):
        rows = tf.boolean_mask(x, x[:, 0] > 0)
        step = lambda i, y: (i + 1, unsupported(y @ normal(8, 8)))  # noqa: E731
        loop = tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, x))[1]
        scan = tf.scan(lambda h, row: tf.tanh(h @ normal(8, 8) + row), x[:, None])
        return tf.tanh(rows @ normal(8, 4)) + 1, loop, scan

    x = normal(20, 8)
    source = support.save_function(tmp_path / "m", model, tf.TensorSpec([None, 8]))
    with pytest.warns(TftrtWarning, match="Only 5% .*1 of the 3 nodes.* Pass a smaller"):
        converted = support.convert(source, [x])
    on_engines = int((x[:, 0] > 0).sum()) * 32 + 19 * 64  # The scan starts from a row.
    assert work_of(converted) == (on_engines, on_engines + 20 * 20 * 64)
    with pytest.raises(InputError, match=r"below min_work_share, 0\.5"):
        support.convert(source, [x], min_work_share=0.5, destination=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
