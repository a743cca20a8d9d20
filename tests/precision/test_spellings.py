"""Every way to write attention gets the one form, in half precision, with TensorFlow's answer."""

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from tests import nets, support
from tests.precision import half
from tftrt_ext import report

pytestmark = pytest.mark.slow

HEADS, SIZE, LENGTH = 4, 16, 12
LOWEST = float(np.finfo(np.float32).min)
BIAS = nets.normal(HEADS, LENGTH, LENGTH)
X = nets.normal(4, LENGTH, HEADS * SIZE)
# Padded on the right, not at all, throughout, and on the left.
MASK = np.int32([np.arange(LENGTH) < 7, [1] * LENGTH, [0] * LENGTH, np.arange(LENGTH) > 4])
softmax = tf.nn.softmax


def floats(m):
    return tf.cast(m, "float32")


def flags(m):
    return tf.cast(m, "bool")


def causal(s, dtype="float32"):
    steps = tf.range(tf.shape(s)[-1], dtype=dtype)
    return steps[:, None] >= steps


def stable(s):
    powers = tf.exp(s - tf.reduce_max(s, -1, keepdims=True))
    return powers / tf.reduce_sum(powers, -1, keepdims=True)


def flipped(s):
    return tf.linalg.matrix_transpose(s)


def merged_around(change, s):
    """As DeBERTa-v2 adds its relative terms, with batch and heads as one axis."""
    return tf.reshape(change(tf.reshape(s, [-1, LENGTH, LENGTH])), tf.shape(s))


# Each takes the unscaled scores and a mask of the keys, and gives the weights.
SPELLINGS = {
    "no mask": lambda s, m: softmax(s / 4 + 1e-9),
    "integers, -1e4": lambda s, m: softmax(s / 4 + (1 - floats(m)) * -1e4 + 1e-9),
    "integers, subtracted": lambda s, m: softmax(s * 0.25 - 1e30 * (1 - floats(m))),
    "integers, from zero down": lambda s, m: softmax(s / 4 + (floats(m) - 1) * 1e9),
    "lowest": lambda s, m: softmax((1 - floats(flags(m))) * LOWEST + s / 4),
    "scaled last": lambda s, m: softmax((s + (1 - floats(m)) * -1e9) / 48**0.5),
    "selected, -1e9": lambda s, m: softmax(tf.where(flags(m), s / 4, -1e9)),
    "selected, -inf": lambda s, m: softmax(tf.where(m == 0, -np.inf, s / 4)),
    "added, -inf": lambda s, m: softmax(s / 4 + tf.where(m > 0, 0.0, -np.inf)),
    "causal": lambda s, m: softmax(tf.where(causal(s), s / 4, -1e9)),
    "causal band": lambda s, m: softmax(
        s / 4 + (1 - tf.linalg.band_part(tf.ones([LENGTH, LENGTH]), -1, 0)) * -1e9
    ),
    "both, joined": lambda s, m: softmax(tf.where(causal(s) & flags(m), s / 4, -1e9)),
    "both, added": lambda s, m: softmax(
        s / 4 + (1 - floats(causal(s, "int32"))) * -1e9 + (1 - floats(m)) * -1e4
    ),
    "both, selected and added": lambda s, m: softmax(
        tf.where(causal(s), s / 4, -1e9) + (1 - floats(m)) * -1e9
    ),
    "masked twice": lambda s, m: tf.where(flags(m), softmax(tf.where(flags(m), s / 4, -1e9)), 0.0),
    "masked twice, multiplied": lambda s, m: (
        softmax(s / 4 + (1 - floats(flags(m))) * -1e9) * floats(flags(m))
    ),
    "masked twice, by integers": lambda s, m: softmax(s / 4 + (1 - (f := floats(m))) * -1e9) * f,
    "relative bias": lambda s, m: softmax(s / 4 + (BIAS + (1 - floats(m)) * -1e9)),
    "relative bias, selected": lambda s, m: softmax(tf.where(flags(m), s / 4 + BIAS, -1e9)),
    "transposed": lambda s, m: softmax(flipped(flipped(s) / 4 + flipped((1 - floats(m)) * -1e9))),
    "spelled out": lambda s, m: stable(s / 4 + (1 - floats(m)) * -1e9),
}
# The `Attention` op cannot say these, but they need no FP32 either.
UNFUSED = {
    # With no norm before them, the scores could fall below this.
    "selected, -1e4": lambda s, m: softmax(tf.where(flags(m), s / 4, -1e4)),
    "multiplied": lambda s, m: softmax(
        s / 4 * floats(causal(s)) - 1e4 * (1 - floats(causal(s))) + (1 - floats(m)) * -1e4
    ),
    "multiplied by integers": lambda s, m: softmax(s / 4 * floats(m) - 1e9 * (1 - floats(m))),
    "a mask of the queries": lambda s, m: softmax(s / 4 + flipped(1 - floats(m)) * -1e9),
    "capped": lambda s, m: softmax(tf.tanh(s / 8) * 2 + (1 - floats(m)) * -1e9),
    "reshaped after a bias": lambda s, m: tf.where(
        flags(m),
        softmax(tf.where(flags(m), merged_around(lambda t: t / 4 + BIAS[0], s), -np.inf)),
        0.0,
    ),
    "another mask afterwards": lambda s, m: (
        softmax(tf.where(flags(m), s / 4, -1e9)) * floats(flipped(flags(m)))
    ),
}
# What each leaves unrecognised says so.
LOOKALIKES = {
    "a fill that hides nothing": (
        lambda s, m: softmax(tf.where(flags(m), s / 4, -2.0)),
        "not hide",
    ),
    "weights, not a mask": (lambda s, m: softmax(s * BIAS / 8), "holds fractions"),
    "scores read twice": (lambda s, m: softmax((t := s / 4) + tf.tanh(t)), "more than the softmax"),
    "a negative scale": (lambda s, m: softmax((s + floats(m) * -1e9) * -0.25), "sign"),
}


def save(folder, weigh, *, groups=HEADS, cross=False, mask="int32", norm=lambda x: x):
    sizes = HEADS * SIZE, groups * SIZE, groups * SIZE
    weights = [nets.weight(HEADS * SIZE, size, seed=seed) for seed, size in enumerate(sizes)]

    def heads(y):
        y = tf.reshape(y, [tf.shape(y)[0], -1, y.shape[-1] // SIZE, SIZE])
        if y.shape[2] != HEADS:
            y = tf.repeat(y, HEADS // groups, axis=2)
        return tf.transpose(y, [0, 2, 1, 3])

    def serve(m, x):
        x = norm(x)
        q, k, v = (
            heads((x[:, :5] if cross else x) @ weights[0]),
            *(heads(x @ w) for w in weights[1:]),
        )
        return {"y": weigh(tf.matmul(q, k, transpose_b=True), m[:, None, None]) @ v}

    specs = tf.TensorSpec([None, None], mask, "m"), tf.TensorSpec([None, None, sizes[0]], name="x")
    return support.save_function(folder / "model", serve, *specs, weights=weights)


def check(source, batch, data=None):
    converted = support.convert(source, [data or batch], precision_mode="FP16")
    (segment,) = support.segments_of(converted)
    expected = support.call(source, batch)["y"]
    with support.counting() as counts:
        answers = [support.call(converted, batch)["y"]]
    counts.assert_on_engines(nodes=1)
    for variant in {"strong", "attention"} & segment.variants.keys():
        answers.append(half.call(converted, batch, variant)["y"])
    for actual in answers:
        np.testing.assert_allclose(actual, expected, atol=0.02, rtol=0)
    return segment


def check_spelling(name, folder):
    source, whole = save(folder, (SPELLINGS | UNFUSED)[name]), {"m": MASK, "x": X}
    if not np.isnan(expected := support.call(source, whole)["y"]).any():
        return check(source, whole)
    # Minus infinity makes NaN of a row that is masked throughout, and the guard sees that.
    segment = check(source, {key: array[[0, 1, 3]] for key, array in whole.items()})
    with support.counting() as counts:
        np.testing.assert_allclose(support.call(f"{source}_trt", whole)["y"], expected, atol=1e-5)
    assert counts.fallback_reasons == {"overflow": 1}
    return segment


@pytest.mark.parametrize("name", SPELLINGS | UNFUSED)
def test_a_spelling(name, tmp_path):
    segment = check_spelling(name, tmp_path)
    assert not segment.variants["weak"].float32_nodes
    assert half.heavy_types(segment.variants["strong"]) == {ir.DataType.FLOAT16}
    assert ("attention" in segment.variants) == (name in SPELLINGS)
    if name in SPELLINGS:
        # TensorRT 8.6 gets one number before the softmax, and a product right after it.
        (weights,) = (n for n in segment.variants["weak"].model.graph if n.op_type == "Softmax")
        x = weights.inputs[0].producer()
        scaling = x.inputs[0].producer() if x.op_type == "Add" else x
        assert scaling.inputs[1].const_value.size == 1
        assert [node.op_type for node in weights.successors()] == ["MatMul"]
        assert "Softmax" not in {node.op_type for node in segment.variants["attention"].model.graph}
        (x,) = (
            n.inputs[0].producer()
            for n in segment.variants["strong"].model.graph
            if n.op_type == "Softmax"
        )
        assert (x.inputs[0].producer() if x.op_type == "Add" else x).op_type == "MatMul"


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPELLINGS | UNFUSED)
def test_a_spelling_on_tensorrt(name, tmp_path):
    check_spelling(name, tmp_path)


def test_a_small_fill_is_fused_where_a_norm_bounds_the_scores(tmp_path):
    def norm(x):
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), 0.1, 0.9, 1e-5)

    source = save(tmp_path, UNFUSED["selected, -1e4"], norm=norm)
    assert "attention" in check(source, {"m": MASK, "x": X}).variants


def test_a_hidden_key_wins_where_every_score_is_below_the_fill(tmp_path):
    def serve(m, x):
        scores = -tf.matmul(x, tf.abs(x) * tf.sign(x), transpose_b=True)
        return {"y": softmax(tf.where(flags(m)[:, None], scores, -1e4))}

    specs = tf.TensorSpec([1, LENGTH], "int32", "m"), tf.TensorSpec([1, LENGTH, 4], name="x")
    source = support.save_function(tmp_path / "model", serve, *specs)
    large = {"m": MASK[:1], "x": np.full((1, LENGTH, 4), 64, "float32")}
    assert not support.call(source, large)["y"][..., :7].any()
    check(source, large, {"m": MASK[:1], "x": X[:1, :, :4]})


@pytest.mark.parametrize("name", ["integers, -1e4", "integers, subtracted"])
def test_integers_other_than_0_and_1_keep_their_meaning(name, tmp_path):
    odd = MASK * np.int32([[2], [-3], [1], [1]])
    check(save(tmp_path, SPELLINGS[name]), {"m": odd, "x": X}, {"m": MASK, "x": X})


@pytest.mark.parametrize("name", ["integers, -1e4", "integers, from zero down"])
def test_a_mask_of_floats_needs_fp32_only_if_it_has_fractions(name, tmp_path):
    source = save(tmp_path, SPELLINGS[name], mask="float32")
    assert not check(source, {"m": np.float32(MASK), "x": X}).variants["weak"].float32_nodes
    soft = np.float32(MASK * (1 - np.random.default_rng(0).random(MASK.shape) * 3e-4))
    segment = check(source, {"m": soft, "x": X})
    assert half.heavy_types(segment.variants["strong"]) == {ir.DataType.FLOAT16}
    (pinned,) = report.describe_engine(segment)["float32_nodes"]
    assert "attention's mask" in pinned["reason"]


def test_cross_attention(tmp_path):
    segment = check(save(tmp_path, SPELLINGS["lowest"], cross=True), {"m": MASK, "x": X})
    assert "attention" in segment.variants


def test_grouped_heads_are_not_repeated_for_the_attention_op(tmp_path):
    segment = check(save(tmp_path, SPELLINGS["both, joined"], groups=2), {"m": MASK, "x": X})
    (op,) = (
        node for node in segment.variants["attention"].model.graph if node.op_type == "Attention"
    )
    assert [value.shape[1] for value in op.inputs[:3]] == [4, 2, 2]


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_resembles_attention_is_left_and_stays_right(name, tmp_path):
    weigh, reason = LOOKALIKES[name]
    segment = check(
        save(tmp_path, weigh),
        {"m": MASK[:2], "x": X[:2]} if "sign" not in reason else {"m": 0 * MASK, "x": X},
    )
    (found,) = report.describe_engine(segment)["attention"]
    assert reason in found["left_because"] and "attention" not in segment.variants


@pytest.mark.parametrize("hidden", [-1e4, -1e9])
def test_a_mask_before_a_reshape_is_not_taken_for_scores(hidden, tmp_path):
    def weigh(s, m):
        s = merged_around(lambda t: t / 4 + (1 - floats(causal(t))) * hidden, s)
        return softmax(s + (1 - floats(m)) * -1e5)

    segment = check(save(tmp_path, weigh), {"m": MASK[[0, 1, 3]], "x": X[:3]})
    assert half.heavy_types(segment.variants["strong"]) == {ir.DataType.FLOAT16, ir.DataType.FLOAT}


def test_scores_beyond_fp16_stay_in_fp32_and_the_report_says_so(tmp_path):
    source = save(tmp_path, lambda s, m: softmax(tf.where(flags(m), s * 1e4, -1e9)))
    converter = support.converter_for(source, precision_mode="FP16")
    converter.build([{"m": MASK, "x": X}])
    assert "in FP32, such as" in (summary := " ".join(support.summary_of(converter).split()))
    assert "attention's scores reach" in summary
