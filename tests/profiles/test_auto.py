"""The `Auto` strategy, the equal dimensions that it finds, and the batches that it may pad."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import nets, support
from tests.lowering.harness import Direct
from tests.profiles.test_strategies import TOKENS, profiles
from tftrt_ext import pipeline
from tftrt_ext.core.conditions import Check, Conditions, Operation
from tftrt_ext.core.options import Options
from tftrt_ext.core.profiles import Profile
from tftrt_ext.core.segments import Segment
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.profiles import strategies

pytestmark = pytest.mark.slow


def first(chosen, *shape):
    return next(profile for profile in chosen if profile.fits((shape,)))


def test_common_shapes_are_exact_and_a_small_request_has_a_small_range():
    chosen = profiles({((1, 32),): 1, ((8, 64),): 1, ((32, 128),): 1}, "Auto")
    assert list(map(str, chosen[:3])) == ["[1, 32]", "[8, 64]", "[32, 128]"]
    assert str(chosen[-1]) == "[1..48, 1..192]" and len(chosen) == 5
    assert first(chosen, 2, 20).opt == ((1, 32),)


def test_a_range_is_tuned_for_a_shape_that_was_seen():
    chosen = profiles({((8, 64),): 1, ((32, 128),): 1}, "Auto")
    assert [first(chosen, *shape).opt[0] for shape in ((16, 100), (24, 150))] == [
        (8, 64),
        (32, 128),
    ]


def test_a_lone_range_is_tuned_where_the_work_is():
    chosen = profiles({((32, 128),): 3, ((8, 48),): 1}, "Auto", 3)
    assert (str(chosen[-1]), chosen[-1].opt) == ("[1..48, 1..192]", ((32, 128),))


def test_rare_shapes_share_ranges():
    seen = {((8, length),): 1 for length in range(10, 210)} | {((8, 128),): 100}
    chosen = profiles(seen, "Auto")
    assert [str(p) for p in chosen if p.min == p.max] == ["[8, 128]"] and len(chosen) > 4
    assert all(0.5 < first(chosen, 8, n).opt[0][1] / n < 2 for n in range(20, 210))


def test_headroom_ends_where_the_graph_does():
    steps = Operation("input", 0, 1), Operation("constant", 512)
    segment = Segment(
        "n", (TOKENS,), (), {}, conditions=Conditions(steps, (Check(0, "<=", 1, ""),))
    )
    chosen = strategies.with_profiles(
        segment, {((1, 10),): 1, ((1, 400),): 1}, Options(dynamic_shape_profile_strategy="Auto")
    ).profiles
    assert chosen[-1].max == ((1, 500),)


@settings(max_examples=60, deadline=None)
@given(
    st.dictionaries(
        st.tuples(st.integers(1, 64), st.integers(1, 300)),
        st.integers(1, 50),
        min_size=1,
        max_size=20,
    ),
    st.integers(1, 8),
)
def test_any_traffic_is_covered_within_the_limit(counts, limit):
    chosen = profiles({(shape,): count for shape, count in counts.items()}, "Auto", limit)
    assert 0 < len(chosen) <= limit and all(profile.fits(profile.opt) for profile in chosen)
    batches, lengths = zip(*counts, strict=True)
    for corner in ((1, max(lengths)), (max(batches), min(lengths)), *counts):
        assert first(chosen, *corner)


def test_a_refused_profile_gets_a_second_try(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = support.save_function(
        tmp_path / "m", lambda x: tf.tanh(x) * 2 + 1, tf.TensorSpec([None, None])
    )
    (segment,) = support.segments_of(support.convert(source, [np.ones((2, 2), "f4")]))
    absurd = dataclasses.replace(segment, profiles=(Profile.exact(((2**40, 2**40),)),), plans=())
    seen = Recording(shapes={segment.name: Counter([((2, 2),)])})
    options = Options(dynamic_shape_profile_strategy="Range", backend="tensorrt-rtx")
    (built,) = pipeline._with_plans(None, [absurd], seen, {}, options)
    assert built.profiles == segment.profiles and len(built.plans) == 1
    assert not built.records.build_errors


def masked(folder):
    specs = [tf.TensorSpec([None, None], name=name) for name in "mx"]
    return support.save_function(folder / "m", lambda m, x: {"y": tf.tanh(x * m) + x}, *specs)


def test_dimensions_that_meet_and_were_equal_get_one_name(tmp_path):
    source, batch = masked(tmp_path), (nets.normal(3, 3), nets.normal(3, 3, seed=1))
    converted = support.convert(source, [batch])
    (segment,) = support.segments_of(converted)
    ours, theirs = (list(map(str, x.shape)) for x in segment.variants["float"].model.graph.inputs)
    assert ours == theirs and len(set(ours)) == 2
    support.assert_same_on_engines(source, converted, [batch, (nets.normal(2, 5),) * 2])
    broadcast = nets.normal(1, 3), batch[1]
    with support.counting() as counts:
        support.assert_close(support.call(converted, broadcast), support.call(source, broadcast))
    assert counts.fallback_reasons == {"unsuited_sizes": 1}


@pytest.mark.parametrize("rows", [1, 3])
def test_dimensions_that_may_be_broadcast_keep_their_names(rows, tmp_path):
    source = masked(tmp_path)
    converted = support.convert(source, [(nets.normal(1, 4), nets.normal(rows, 4))])
    support.assert_same_on_engines(source, converted, [(nets.normal(1, 4), nets.normal(5, 4))])


W = nets.normal(8, 8)
INDEPENDENT = {
    "dense": lambda x: tf.nn.softmax(x @ W),
    "merged with the length": lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1, 8])), tf.shape(x)),
    "attention": lambda x: tf.matmul(x, x, transpose_b=True) @ x,
    "time first": lambda x: tf.reduce_sum(tf.cumsum(tf.transpose(x, [1, 0, 2])), 0),
    "joined with a token": lambda x: tf.concat([tf.ones([tf.shape(x)[0], 1, 8]), x[:, 1:]], 1),
}
DEPENDENT = {
    "a mean of the batch": lambda x: x - tf.reduce_mean(x, 0),
    "a softmax over it": lambda x: tf.nn.softmax(x, 0),
    "a running sum": lambda x: tf.cumsum(x),
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: tf.roll(x, 1, 0),
    "its size": lambda x: x / tf.cast(tf.shape(x)[0], "float32"),
    "its positions": lambda x: x + tf.range(tf.shape(x)[0], dtype="float32")[:, None, None],
    "pairs of rows": lambda x: tf.matmul(x[:, 0], x[:, 0], transpose_b=True) @ x[:, 0],
    "gathered rows": lambda x: tf.gather(x, tf.cast(x[:, 0, 0], "int32")),
    "rows dealt anew": lambda x: tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)),
    "no batch in the result": lambda x: tf.transpose(x, [1, 0, 2]),
}


@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_the_proof_that_rows_are_independent(name):
    direct = Direct((INDEPENDENT | DEPENDENT)[name], tf.TensorSpec([None, None, 8]))
    assert direct.lowered.has_independent_rows == (name in INDEPENDENT)


def test_a_batch_is_padded_only_if_its_rows_are_independent(tmp_path):
    spec = tf.TensorSpec([None, 4, 8], name="x")
    for name, function in (
        ("dense", INDEPENDENT["dense"]),
        ("mean", DEPENDENT["a mean of the batch"]),
    ):
        source = support.save_function(tmp_path / name, function, spec)
        converted = support.convert(
            source,
            [nets.normal(8, 4, 8)],
            dynamic_shape_profile_strategy="Auto",
            minimum_segment_size=1,
        )
        assert support.segments_of(converted)[0].options.pads_batch == (name == "dense")
        support.assert_same_on_engines(
            source, converted, [nets.normal(n, 4, 8) for n in (1, 7, 12)]
        )
