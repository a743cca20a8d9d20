import numpy as np
import pytest
import tensorflow as tf

from tests import support

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = (RANDOM.normal(size=shape).astype("f") for shape in [(10, 8), (8, 8)])
IDS = tf.TensorSpec([None, None], tf.int32, "ids")


def ids(batch, length):
    return {"ids": RANDOM.integers(0, 10, (batch, length)).astype("i")}


def causal_mask(length):
    def build():
        steps = tf.range(length)
        return tf.where(steps[:, None] < steps, -1e4, 0.0) * tf.ones([length, length])

    return tf.cond(length > 1, build, lambda: tf.zeros([length, length]) * 2 + 0.5 - 0.5)


def decoder(ids, *, mask_from_embeddings=False):
    """As `transformers` writes BART's and Whisper's."""
    tf.debugging.assert_less(ids, 10, "an id is too large")
    x = tf.gather(TABLE, ids)
    batch, length = tf.unstack(tf.shape(x if mask_from_embeddings else ids)[:2])
    mask = causal_mask(length)
    for _ in range(2):
        scores = tf.matmul(x @ WEIGHTS, x, transpose_b=True)
        tf.debugging.assert_equal(tf.shape(scores), [batch, length, length], "bad scores")
        x = tf.reshape(tf.nn.softmax(scores / 8 + mask) @ x, [batch, length, 8])
    return x


@pytest.mark.parametrize("kept", [[], ["StatelessIf"]])
@pytest.mark.parametrize("mask_from_embeddings", [False, True])
def test_a_branch_that_builds_the_mask_leaves_attention_in_one_engine(
    tmp_path, mask_from_embeddings, kept
):
    source = support.save_function(
        tmp_path / "m", lambda ids: decoder(ids, mask_from_embeddings=mask_from_embeddings), IDS
    )
    converted = support.convert(source, [ids(1, 1), ids(4, 6)], keep_in_tensorflow=kept)
    (segment,) = support.segments_of(converted)
    first = "float32" if mask_from_embeddings else "int32"
    inputs = [(first, False), ("float32", False)] if kept else [("int32", False)]
    assert [(b.dtype, b.is_shape) for b in segment.inputs] == inputs
    assert [b.dtype for b in segment.outputs] == ["float32"]
    support.assert_same_on_engines(source, converted, [ids(2, 5), ids(1, 1)], nodes=1, atol=1e-4)


def test_an_assert_on_sizes_becomes_a_condition_and_still_raises(tmp_path):
    def model(ids):
        x = tf.gather(TABLE, ids) @ WEIGHTS
        with tf.control_dependencies([tf.debugging.assert_less(tf.shape(x)[1], 5, "too long")]):
            return tf.nn.relu(x) @ WEIGHTS

    source = support.save_function(tmp_path / "m", model, IDS)
    converter = support.converter_for(source, require_full_conversion=True)
    converter.build([ids(1, 1), ids(4, 4)])
    converter.save(tmp_path / "out")
    support.assert_same_on_engines(source, tmp_path / "out", [ids(2, 4)], nodes=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too long"):
        support.call(tmp_path / "out", ids(2, 5))


def test_asserts_that_differ_only_in_their_words_keep_them(tmp_path):
    def branch(words):
        def run(x):
            y = tf.nn.relu(x @ WEIGHTS) + 1
            tf.debugging.assert_equal(tf.shape(y)[0], 2, words)
            return y

        return tf.function(run).get_concrete_function(tf.TensorSpec([None, 8], name="x"))

    signatures = {words: branch(words) for words in ("first", "second")}
    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), signatures)
    converted = support.convert(tmp_path / "m")
    for words in signatures:
        with pytest.raises(tf.errors.InvalidArgumentError, match=words):
            support.call(converted, np.ones((3, 8), "f"), words)


@pytest.mark.parametrize("options", [{}, {"minimum_segment_size": 1}])
def test_an_assert_on_values_splits_nothing_and_guards_what_it_guarded(tmp_path, options):
    total = tf.Variable(0.0)

    def model(x):
        hidden = tf.nn.relu(x @ WEIGHTS)
        with tf.control_dependencies([tf.debugging.assert_less(hidden, 100.0, "it overflowed")]):
            y = tf.tanh(hidden) @ WEIGHTS
        return {"y": y, "total": total.assign_add(tf.reduce_sum(y * 0) + 1)}

    source = support.save_function(tmp_path / "m", model, tf.TensorSpec([None, 8]), total=total)
    x = np.ones((2, 8), "f")
    converted = support.convert(source, [x], **options)
    products = [
        [node.op_type for node in segment.variants["float"].model.graph].count("MatMul")
        for segment in support.segments_of(converted)
    ]
    assert sorted(products) == ([0, 2] if options else [2])
    loaded = tf.saved_model.load(str(converted))
    with pytest.raises(tf.errors.InvalidArgumentError, match="it overflowed"):
        support.call(loaded, x * 1e4)
    with support.counting() as counts:
        assert support.call(loaded, x)["total"] == 1
    counts.assert_on_engines()


def test_an_assert_on_the_input_raises_before_the_op_that_it_guards(tmp_path):
    def model(ids):
        with tf.control_dependencies([tf.debugging.assert_less(ids, 10, "an id is too large")]):
            return tf.nn.relu(tf.gather(TABLE, ids) @ WEIGHTS)

    source = support.save_function(tmp_path / "m", model, IDS)
    converted = support.convert(source, [ids(2, 2)], allow_build_at_runtime=False)
    support.assert_same_on_engines(source, converted, [ids(2, 2)], nodes=1)
    loaded = tf.saved_model.load(str(converted))
    for shape in [(2, 2), (3, 3)]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="an id is too large"):
            support.call(loaded, np.full(shape, 10, "i"))


def test_an_embedding_in_a_nested_function_splits_nothing(tmp_path):
    table = tf.Variable(TABLE)
    embed = tf.function(lambda ids: tf.nn.relu(tf.gather(table, ids) @ WEIGHTS))
    source = support.save_function(
        tmp_path / "m", lambda ids: tf.tanh(embed(ids) @ WEIGHTS) + 1, IDS, table=table
    )
    converted = support.convert(source, [ids(2, 2)])
    support.assert_same_on_engines(source, converted, [ids(2, 2)], nodes=1)
