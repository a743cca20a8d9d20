"""A batch is padded as far as that was timed to be faster."""

import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tftrt_ext import runtime
from tftrt_ext.core.profiles import Profile
from tftrt_ext.profiles import padding

RANGE = Profile(((1, 4),), ((32, 4),), ((48, 4),))


def exact(*rows):
    return [Profile.exact(((count, 4),)) for count in rows]


@pytest.mark.parametrize(
    ("slowdown", "percent"), [(1.0, 0), (1.2, 15), (1.5, 35), (1.7, 60), (3.0, 100)]
)
def test_the_slower_the_range_the_more_is_padded(slowdown, percent):
    def timer(padded, ranged):
        return padded[0][0], ranged[0][0] * slowdown

    assert padding.largest_gain([*exact(32), RANGE], timer) == percent


def test_a_batch_is_compared_with_the_nearest_exact_engine_above_it():
    asked = set()

    def timer(padded, ranged):
        asked.add((padded[0][0], ranged[0][0]))
        return 1, 2

    assert padding.largest_gain([*exact(1, 2, 6, 8), RANGE], timer) == 100
    assert asked == {(6, 5), (6, 4), (6, 3), (8, 7)}


def texts(rows, length):
    return {"x": nets.normal(rows, length, 16), "mask": np.ones((rows, length), "int32")}


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_both_engines_are_timed_and_the_answers_stay(where, tmp_path, monkeypatch):
    kernel = nets.normal(16, 16) / 4

    def serve(x, mask):
        """Attention gets an exact engine. An empty mask makes the mean NaN, and trips the guard."""
        x = tf.tanh(x @ kernel)
        x = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 4) @ x
        shown = tf.cast(mask, "float32")[..., None]
        return {"y": tf.reduce_sum(x * shown, 1) / tf.reduce_sum(shown, 1)}

    specs = tf.TensorSpec([None, None, 16], name="x"), tf.TensorSpec([None, None], "int32", "mask")
    source = support.save_function(tmp_path / "model", serve, *specs)
    options = {"precision_mode": "FP16", "dynamic_shape_profile_strategy": "Auto"}
    converted = support.convert(source, [texts(8, 8)], **options)
    (segment,) = support.segments_of(converted)
    real = [texts(8, 8)[x.name.removesuffix(":0")] for x in segment.inputs]
    answers, run = [], runtime.run
    monkeypatch.setattr(runtime, "run", lambda *given: answers.append(run(*given)))
    with support.counting() as counts:
        timed = padding.with_padding(segment, [real])
    assert segment.has_guard and answers and None not in answers
    assert not counts.engine_runs  # They are not the user's requests.
    assert timed.options.padding_percent in (0, 15, 35, 60, 100)
    support.assert_same_on_engines(source, converted, [texts(7, 8)], nodes=1, atol=5e-3)
