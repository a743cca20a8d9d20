"""The ops that TensorRT 10.14 and later fuse: TensorRT-RTX builds them, and their answers hold."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering.test_loops import BACKENDS, use
from tests.precision import half, test_spellings
from tests.precision.test_spellings import MASK, X, causal, flags, softmax
from tftrt_ext.build import plan_building
from tftrt_ext.core.options import Options

pytestmark = pytest.mark.slow

BATCH = {"m": MASK, "x": X}
LONGER = {"m": np.ones((2, 40), np.int32), "x": nets.normal(2, 40, 64, seed=3)}


def fused(source, batches, *, builds=True, **options):
    """The nodes of the fused variant by op type. With no other variant, a refusal would show."""
    converted = support.convert(source, batches, **{"precision_mode": "FP16"} | options)
    (segment,) = support.segments_of(converted)
    if "attention" not in segment.variants:
        return converted, {}
    variant = segment.variants["attention"]
    if builds:
        pytest.importorskip("tensorrt_rtx")
        alone = {"float": segment.variants["float"], "strong": variant}
        unbuilt = dataclasses.replace(
            segment, variants=alone, plans=(), profiles=segment.profiles[:1]
        )
        (built,) = plan_building.with_plans([unbuilt], Options(backend="tensorrt-rtx"))
        assert built.plans, built.records.build_errors
    return converted, {node.op_type: node for node in variant.model.graph}


def assert_right(source, converted, batch, tolerance=0.005):
    (expected,) = support.call(source, batch).values()
    (actual,) = half.call(converted, batch, "attention").values()
    assert support.relative_error(actual, expected) < tolerance


def window(s):
    steps = tf.range(tf.shape(s)[-1])
    return causal(s, "int32") & (steps[:, None] - steps < 20)


@pytest.mark.parametrize(
    ("shown", "is_causal"),
    [
        (lambda s, m: causal(s), True),
        (lambda s, m: tf.linalg.band_part(tf.ones_like(s[0, 0]), -1, 0) > 0, True),
        (lambda s, m: window(s), False),  # It is causal at the data's length.
        (lambda s, m: tf.transpose(causal(s)), False),
        (lambda s, m: causal(s) & flags(m), False),
    ],
    ids=["positions", "band", "window", "backwards", "padded"],
)
def test_only_the_causal_mask_becomes_is_causal(shown, is_causal, tmp_path):
    source = test_spellings.save(tmp_path, lambda s, m: softmax(tf.where(shown(s, m), s / 4, -1e9)))
    converted, nodes = fused(source, [BATCH], builds=is_causal)
    attributes = nodes["Attention"].attributes
    assert attributes.get_int("is_causal") == is_causal == (len(nodes["Attention"].inputs) == 3)
    assert attributes.get_int("TRT_decomposable") == 1
    assert_right(source, converted, LONGER)


def save_grouped(folder, key_heads, values="bkgts,bskh->btkgh"):
    """Gemma's attention, with four query heads."""
    kernels = [nets.weight(64, 16 * n, seed=i) for i, n in enumerate((4, key_heads, key_heads))]

    def serve(m, x):
        start = [tf.shape(x)[0], tf.shape(x)[1], key_heads]
        q = tf.reshape(x @ kernels[0], [*start, 4 // key_heads, 16])
        k, v = (tf.reshape(x @ kernel, [*start, 16]) for kernel in kernels[1:])
        scores = tf.einsum("btkgh,bskh->bkgts", q / 4, k)
        weights = tf.nn.softmax(tf.where(m[:, None, None, None] > 0, scores, -1e9))
        return {"y": tf.einsum(values, weights, v)}

    specs = tf.TensorSpec([None, None], "int32", "m"), tf.TensorSpec([None, None, 64], name="x")
    return support.save_function(folder / "model", serve, *specs, kernels=kernels)


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_groups_of_heads_on_a_fifth_axis_are_fused(key_heads, tmp_path):
    source = save_grouped(tmp_path, key_heads)
    converted, nodes = fused(source, [BATCH])
    assert [x.shape[1] for x in nodes["Attention"].inputs[:3]] == [4, key_heads, key_heads]
    assert_right(source, converted, LONGER)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("result", ["btkgh", "hkgbt", "btgkh"])
def test_groups_of_heads_keep_their_order(result, backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source = save_grouped(tmp_path, 2, f"bkgts,bskh->{result}")
    converted = support.convert(source, [BATCH])
    support.assert_same_on_engines(source, converted, [BATCH, LONGER], nodes=1, atol=1e-4)


def test_kerass_causal_attention_and_rms_norm(tmp_path):
    x = keras.Input((None, 64), name="x")
    y = keras.layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
    model = keras.Model(x, (norm := keras.layers.RMSNormalization())(y))
    norm.set_weights([1 + nets.normal(64) / 4])
    model.export(source := tmp_path / "model", verbose=False)
    converted, nodes = fused(source, [{"x": X}])
    assert nodes["Attention"].attributes.get_int("is_causal") and "RMSNormalization" in nodes
    assert_right(source, converted, {"x": LONGER["x"]})


def save_rotation(folder, *, heads=1, second=1.0, sign=-1):
    kernel = nets.weight(64, 64)

    def serve(x):
        y = tf.reshape(x @ kernel, [tf.shape(x)[0], tf.shape(x)[1], 4, 16])
        y = tf.transpose(y, [0, 2, 1, 3]) if heads == 1 else y
        angles = tf.range(tf.shape(x)[1], dtype="float32")[:, None] * np.float32(
            0.5 ** np.arange(8)
        )
        angles = tf.concat([angles, angles if second == 1 else angles * second], -1)
        angles = angles if heads == 1 else angles[:, None]
        low, high = tf.split(y, 2, -1)
        turned = tf.concat([-high, low] if sign < 0 else [high, -low], -1)
        return {"y": y * tf.cos(angles) + turned * tf.sin(angles)}

    return support.save_function(folder, serve, tf.TensorSpec([None, None, 64], name="x"), k=kernel)


@pytest.mark.parametrize("heads", [1, 2])
def test_rotary_positions(heads, tmp_path):
    source = save_rotation(tmp_path / "model", heads=heads)
    converted, nodes = fused(source, [{"x": X}])
    assert "RotaryEmbedding" in nodes
    assert_right(source, converted, {"x": LONGER["x"]})


@pytest.mark.parametrize("change", [{"second": 2.0}, {"sign": 1}])
def test_what_only_looks_like_rotary_positions_is_left(change, tmp_path):
    assert not fused(save_rotation(tmp_path / "model", **change), [{"x": X}])[1]


def save_attention(folder, length):
    x = keras.Input((length, 64), name="x")
    keras.utils.set_random_seed(0)
    model = keras.Model(x, x + keras.layers.MultiHeadAttention(2, 32)(x, x))
    model.export(folder, verbose=False)
    return folder, [{"x": nets.normal(8, 16, 64, seed=seed)} for seed in range(4)]


@pytest.mark.parametrize("mode", ["INT8", "FP8"])
def test_attention_is_quantized_where_the_budget_allows(mode, tmp_path):
    source, batches = save_attention(tmp_path / "model", 16)
    converted, nodes = fused(source, batches, precision_mode=mode, keep_float=["none"])
    operands = nodes["TRT_QuantizedAttention"].inputs[:3]
    assert {x.producer().op_type for x in operands} == {"DequantizeLinear"}
    tolerance = {"INT8": 0.03, "FP8": 2.0**-4}[mode]  # FP8 keeps three bits of a mantissa.
    assert_right(source, converted, {"x": nets.normal(2, 16, 64, seed=9)}, tolerance)


def test_int8_attention_needs_a_fixed_length_and_room_in_the_budget(tmp_path):
    options = {"precision_mode": "INT8", "keep_float": ["none"], "builds": False}
    source, batches = save_attention(tmp_path / "free", None)
    assert "Attention" in fused(source, batches, **options)[1]

    # One channel of the values is large and unused, so their 8 bits would lose the others.
    weights = [nets.weight(64, 64, seed=seed) for seed in range(4)]
    wide, unread = np.float32([1e4] + [1] * 63), np.float32([0] + [1] * 63)

    def serve(x):
        q, k, v = (x @ weights[0], x @ weights[1], tf.tanh(x @ weights[2]) * wide)
        mixed = softmax(tf.matmul(q, k, transpose_b=True) / 8) @ v
        return {"y": tf.tanh(mixed * unread) @ weights[3]}

    spec = tf.TensorSpec([None, 16, 64], name="x")
    source = support.save_function(tmp_path / "outlier", serve, spec, weights=weights)
    nodes = fused(source, batches, **options)[1]
    assert "Attention" in nodes and "QuantizeLinear" in nodes
    assert "TRT_QuantizedAttention" in fused(source, batches, max_error=np.inf, **options)[1]
