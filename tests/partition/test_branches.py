"""A branch that always goes one way, or only makes a mask, does not divide an engine."""

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.lowering.test_loops import BACKENDS, use
from tftrt_ext.partition import branches

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
FIRST, SECOND = (RANDOM.normal(0, 1 / 4, (16, 16)).astype("f") for _ in range(2))
SPEC = tf.TensorSpec([None, None, 16], name="x")
DATA = [RANDOM.normal(size=(*shape, 16)).astype("f") for shape in [(1, 2), (5, 5), (3, 3), (4, 2)]]


def layer(x, kernel):
    return tf.nn.relu(x @ kernel + 0.5)


def between_products(branch):
    return lambda x: layer(branch(layer(x, FIRST)), SECOND)


def on(condition):
    return lambda x: tf.cond(condition(x), lambda: x * 2 + 1, lambda: tf.tanh(x))


def size(x, axis):
    return tf.shape(x)[axis]


def by_case(index):
    def branch(x):
        ways = [lambda: x + 1, lambda: x * 3, lambda: -x]
        return tf.switch_case(size(x, 2) - 16 + index, ways)

    return branch


def one_deciding_the_next(x):
    """As Swin chooses its window, and then whether to shift it."""
    window = tf.cond(size(x, 2) <= 7, lambda: size(x, 2), lambda: 7)
    return tf.cond(window > 3, lambda: tf.roll(x, window, 2), lambda: x)


def nested(x):
    return tf.cond(size(x, 0) == size(-x, 0), lambda: on(lambda x: size(x, 1) < 0)(x), lambda: x)


def in_a_loop(x):
    step = on(lambda x: size(x, 2) == 16)
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, step(y)), (0, x))[1]


ONE_WAY = {
    "a fixed size": on(lambda x: size(x, 2) == 16),
    "a fixed size, the other way": on(lambda x: size(x, 2) > 16),
    "a size against itself": on(lambda x: size(x, 1) != size(tf.transpose(x), 1)),
    "a size against a longer one": on(lambda x: size(x, 1) < size(tf.concat([x, x], 1), 1) + 1),
    "either of two": on(lambda x: (size(x, 0) > 2) | (size(x, 1) >= 0)),
    "both of two": on(lambda x: (size(x, 0) > 2) & ~(size(x, 1) >= 0)),
    "a case": by_case(1),
    "a case past the last": by_case(5),
    "a negative case": by_case(-1),
    "one deciding the next": one_deciding_the_next,
    "nested": nested,
    "in a loop": in_a_loop,
}
BOTH_WAYS = {
    "a dynamic dimension": on(lambda x: size(x, 0) > 2),
    "two dynamic dimensions": on(lambda x: size(x, 0) == size(x, 1)),
    "one of two undecided": on(lambda x: (size(x, 0) > 2) & (size(x, 1) >= 0)),
    "a size that overflows": on(lambda x: size(x, 0) * 2**29 >= 0),
    "a quotient that one way avoids": lambda x: tf.cond(
        size(x, 0) > 1, lambda: x / tf.cast(size(x, 0) - 1, "float32"), lambda: x
    ),
    "a sum that only equal sizes allow": lambda x: tf.cond(
        size(x, 0) == size(x, 1), lambda: x + tf.transpose(x, [1, 0, 2]), lambda: x
    ),
    "results of two shapes": lambda x: tf.cond(
        size(x, 0) > 2, lambda: tf.concat([x, x], 1), lambda: x
    ),
    "a size as the result": lambda x: x[: tf.cond(size(x, 0) > 2, lambda: 2, lambda: 1)],
    "contents": on(lambda x: tf.reduce_sum(x) > 40),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ONE_WAY)
def test_a_branch_that_goes_one_way_joins_the_engine(name, backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source = support.save_function(tmp_path / "m", between_products(ONE_WAY[name]), SPEC)
    converted = support.convert(source, DATA[:2], require_full_conversion=True)
    support.assert_same_on_engines(source, converted, DATA, nodes=1)


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_any_other_branch_chooses_in_each_request(name, tmp_path):
    source = support.save_function(tmp_path / "m", between_products(BOTH_WAYS[name]), SPEC)
    converter = support.converter_for(source)
    converter.build(DATA)
    converter.save(tmp_path / "out")
    assert "control flow runs in TensorFlow" in support.summary_of(converter)
    support.assert_same_on_engines(source, tmp_path / "out", DATA)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_that_differs_for_one_token_is_made_in_the_engine(backend, tmp_path, monkeypatch):
    """As the decoders of Bart and Whisper make theirs."""

    def attend(x):
        rows, steps = size(x, 0), tf.range(size(x, 1))
        mask = tf.cond(
            size(x, 1) > 1,
            lambda: tf.tile(tf.where(steps <= steps[:, None], 0.0, -1e8)[None], [rows, 1, 1]),
            lambda: tf.ones([rows, size(x, 1), size(x, 1)]),
        )
        weights = tf.nn.softmax(x @ tf.transpose(x, [0, 2, 1]) + mask)
        return weights @ x + mask[:, :, :1]  # The last term shows which way was taken.

    use(backend, monkeypatch)
    source = support.save_function(tmp_path / "m", between_products(attend), SPEC)
    converted = support.convert(source, DATA[:2], require_full_conversion=True)
    support.assert_same_on_engines(source, converted, [*DATA, DATA[1][:, :1]], nodes=1, atol=1e-4)


def test_the_original_ops_take_the_same_way(tmp_path):
    model = between_products(lambda x: nested(one_deciding_the_next(x)))
    source = support.save_function(tmp_path / "m", model, SPEC)
    converted = support.convert(source, DATA[:1], allow_build_at_runtime=False)
    with support.counting() as counts:
        support.assert_close(support.call(converted, DATA[1]), support.call(source, DATA[1]))
    assert (counts.engine_runs, counts.fallback_runs) == (0, 1)


@pytest.mark.parametrize("name", ["nested", "in a loop"])
def test_the_original_ops_can_race_their_engine(name, tmp_path):
    source = support.save_function(tmp_path / "m", between_products(ONE_WAY[name]), SPEC)
    converter = support.converter_for(source, never_slower=True)
    converter.build(DATA[:1])
    (race,) = converter._conversion.describe()["races"]
    assert [entrant["name"] for entrant in race["entrants"] if entrant["ms"]] == [
        "TensorFlow",
        "FP32",
    ]


def test_only_the_way_that_is_taken_has_its_effects(tmp_path):
    taken, other = tf.Variable(0), tf.Variable(0)

    def model(x):
        y = layer(x, FIRST)
        tf.cond(size(y, 2) == 16, lambda: taken.assign_add(1), lambda: other.assign_add(1))
        return {"y": layer(y, SECOND), "counts": tf.stack([taken, other])}

    source = support.save_function(tmp_path / "m", model, SPEC, taken=taken, other=other)
    loaded = tf.saved_model.load(str(support.convert(source, DATA[:1])))
    with support.counting() as counts:
        seen = [support.call(loaded, DATA[0])["counts"].tolist() for _ in range(2)]
    counts.assert_on_engines(nodes=1)
    assert seen == [[1, 0], [2, 0]]


def test_an_assert_in_the_way_that_is_taken_still_raises(tmp_path):
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 50.0, "too large")]):
            return x + 1

    model = between_products(lambda x: tf.cond(size(x, 2) == 16, lambda: checked(x), lambda: x))
    source = support.save_function(tmp_path / "m", model, SPEC)
    converted = support.convert(source, DATA[:2])
    support.assert_same_on_engines(source, converted, DATA)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        support.call(converted, DATA[0] * 1000)


@pytest.mark.parametrize("name", ["a fixed size", "a size against itself"])
def test_the_user_can_keep_a_branch_in_tensorflow(name, tmp_path):
    source = support.save_function(tmp_path / "m", between_products(ONE_WAY[name]), SPEC)
    converted = support.convert(source, DATA[:2], keep_in_tensorflow=["StatelessIf"])
    support.assert_same_on_engines(source, converted, DATA, nodes=2)


@pytest.mark.parametrize("name", ["a fixed size", "a size against itself", "nested"])
def test_a_cache_from_when_the_branch_divided_the_model_is_used_whole(name, tmp_path, monkeypatch):
    source = support.save_function(tmp_path / "m", between_products(ONE_WAY[name]), SPEC)
    options = {"precision_mode": "INT8", "calibration_cache": tmp_path / "cache"}

    def ranges(data, folder):
        converter = support.converter_for(source, keep_float="none", **options)
        converter.build(data)
        converter.save(tmp_path / folder)
        records = [segment.records for segment in support.segments_of(tmp_path / folder)]
        assert [x.quantized for each in records for x in each.layers] == [True, True]
        return len(records), sorted(x for each in records for x in each.ranges.values())

    with monkeypatch.context() as patch:
        patch.setattr(branches, "_is_light", lambda *_: False)
        divided, before = ranges(DATA, "before")
    assert divided > 1 and ranges(None, "after") == (1, before)
    with support.counting() as counts:
        (actual,) = support.call(tmp_path / "after", DATA[1]).values()
    counts.assert_on_engines(nodes=1)
    assert support.relative_error(actual, *support.call(source, DATA[1]).values()) < 0.05
