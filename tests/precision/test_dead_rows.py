"""A row that an added mask hides throughout gets TensorFlow's answer, whatever its scores."""

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from tests import nets, support
from tests.precision import half
from tests.precision.test_guards import falls_back
from tests.precision.test_spellings import BIAS, MASK, SPELLINGS, UNFUSED, X, causal, floats, save
from tftrt_ext.core.segments import feed
from tftrt_ext.precision.attention import dead_rows

pytestmark = pytest.mark.slow

ADDED = [
    *("integers, from zero down", "scaled last", "relative bias", "transposed", "spelled out"),
    *("both, selected and added", "a mask of the queries"),
]
WITH_DEAD_ROWS = {"m": MASK, "x": X / 2}
WITHOUT = {"m": np.ones_like(MASK), "x": X / 2}


def scaled(examples):
    """These examples get scores of some hundreds. The third is masked throughout."""
    return {
        "m": MASK,
        "x": X * np.float32([8 if i in examples else 0.5 for i in range(4)])[:, None, None],
    }


def guard_of(segment, variant, request):
    inputs = [
        request[min(request, key=lambda k: request[k].dtype != b.dtype)] for b in segment.inputs
    ]
    with np.errstate(all="ignore"):
        return half.evaluator(segment.variants[variant].model).run(None, feed(segment, inputs))[-1]


@pytest.mark.parametrize("data", [WITH_DEAD_ROWS, WITHOUT], ids=["seen", "unseen"])
@pytest.mark.parametrize(("name", "groups"), [*((name, 4) for name in ADDED), (ADDED[0], 2)])
def test_scores_that_the_mask_does_not_round_away_fall_back(name, groups, data, tmp_path):
    source = save(tmp_path, (SPELLINGS | UNFUSED)[name], groups=groups)
    model = support.convert(source, [data], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [WITH_DEAD_ROWS], atol=0.02, rtol=0)
    falls_back(source, model, scaled([2]), "unsuited_values", atol=1e-3)
    (segment,) = support.segments_of(model)
    for variant in {"strong", "attention"} & segment.variants.keys():
        guards = [guard_of(segment, variant, x) for x in (WITH_DEAD_ROWS, scaled([1]), scaled([2]))]
        assert guards == [1, 1, 0.5], variant


@pytest.mark.gpu
@pytest.mark.parametrize("data", [WITH_DEAD_ROWS, WITHOUT], ids=["seen", "unseen"])
def test_tensorrt_bounds_a_dead_row(data, tmp_path):
    source = save(tmp_path, SPELLINGS["relative bias"])
    model = support.convert(source, [data], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [WITH_DEAD_ROWS], atol=0.02, rtol=0)
    falls_back(source, model, scaled([2]), "unsuited_values", atol=1e-3)


@pytest.mark.parametrize(("data", "bound"), [(WITH_DEAD_ROWS, "product"), (WITHOUT, "norms")])
def test_only_data_with_dead_rows_pays_for_a_second_product(data, bound, tmp_path):
    model = support.convert(save(tmp_path, SPELLINGS[ADDED[0]]), [data], precision_mode="FP16")
    (segment,) = support.segments_of(model)
    assert [x.bound.value for x in dead_rows.zeroings(segment.variants["weak"].model)] == [bound]


@pytest.mark.parametrize("name", ["causal band", "selected, -1e9", "integers, -1e4", "lowest"])
def test_a_mask_that_cannot_round_a_score_wrongly_costs_no_guard(name, tmp_path):
    model = support.convert(
        save(tmp_path, SPELLINGS[name]), [WITH_DEAD_ROWS], precision_mode="FP16"
    )
    (segment,) = support.segments_of(model)
    assert not dead_rows.zeroings(segment.variants["weak"].model)


def by_ten_million(s, m):
    return tf.nn.softmax(s / 4 + (1 - floats(m)) * -1e7)


def test_a_mask_that_rounds_scores_coarsely_leaves_dead_rows_to_the_original_ops(tmp_path):
    source = save(tmp_path, by_ten_million)
    model = support.convert(source, [WITHOUT], precision_mode="FP16")
    padded = {key: array[[0, 1, 3, 3]] for key, array in WITH_DEAD_ROWS.items()}
    support.assert_same_on_engines(source, model, [padded], atol=0.02, rtol=0)
    falls_back(source, model, WITH_DEAD_ROWS, "unsuited_values", atol=1e-3)


@pytest.mark.parametrize(
    ("weigh", "data"),
    [
        (by_ten_million, WITH_DEAD_ROWS),
        (SPELLINGS[ADDED[0]], scaled([2])),
        (SPELLINGS["spelled out"], scaled([2])),
        (lambda s, m: SPELLINGS[ADDED[0]](s + BIAS * 30, m), WITH_DEAD_ROWS),
    ],
)
def test_data_that_would_fall_back_gets_attention_in_fp32(weigh, data, tmp_path):
    model = support.convert(save(tmp_path, weigh), [data], precision_mode="FP16")
    (segment,) = support.segments_of(model)
    softmaxes = [n for n in segment.variants["strong"].model.graph if n.op_type == "Softmax"]
    assert [node.outputs[0].dtype for node in softmaxes] == [ir.DataType.FLOAT]
    with support.counting() as counts:
        support.call(model, data)
    counts.assert_on_engines(nodes=1)


@pytest.mark.parametrize("precision", ["FP16", "BF16", "INT8"])
@pytest.mark.parametrize("data", [WITH_DEAD_ROWS, WITHOUT], ids=["seen", "unseen"])
def test_a_later_tensorrt_builds_the_bound_beside_its_attention(data, precision, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = save(tmp_path, SPELLINGS[ADDED[0]], groups=2)
    model = support.convert(source, [data], precision_mode=precision, backend="tensorrt-rtx")
    (segment,) = support.segments_of(model)
    assert dead_rows.zeroings(segment.variants["attention"].model)
    assert [plan.fuses_attention for plan in segment.records.plan_contents] == [True]


def test_the_padded_queries_of_tf_keras_stay_on_the_engine(tmp_path):
    keras = pytest.importorskip("tf_keras")
    keras.utils.set_random_seed(0)
    ids = keras.Input([None], dtype="int32", name="ids")
    x = keras.layers.LayerNormalization()(keras.layers.Embedding(9, 64, mask_zero=True)(ids))
    keras.Model(ids, keras.layers.MultiHeadAttention(2, 256)(x, x)).save(source := tmp_path / "m")
    data, request = (np.int32(MASK * np.arange(n, n + 12) % 9) for n in (1, 4))
    model = support.convert(source, [data], precision_mode="FP16")
    (segment,) = support.segments_of(model)
    assert not segment.variants["weak"].float32_nodes
    support.assert_same_on_engines(source, model, [request], atol=0.02)


def save_two_attentions(folder, queries):
    """Both have the same queries and mask, and each takes its keys from one half of x."""
    weights = [nets.weight(32, 16, seed=seed) for seed in range(3)]

    def serve(m, x):
        q, bias = queries(x), (floats(m[:, None]) - 1) * 1e9
        keys = (part @ w for part, w in zip(tf.split(x, 2, -1), weights, strict=False))
        mixed = (
            tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 4 + bias) @ (x[..., :32] @ weights[2])
            for k in keys
        )
        return {"y": sum(mixed)}

    specs = tf.TensorSpec([None, None], "int32", "m"), tf.TensorSpec([None, None, 64], name="x")
    return support.save_function(folder / "model", serve, *specs, weights=weights)


@pytest.mark.parametrize("columns", [slice(32), slice(32, None)], ids=["first", "second"])
@pytest.mark.parametrize("rows", [None, 1], ids=["each example's", "the whole batch's"])
def test_queries_are_bounded_against_all_their_keys(rows, columns, tmp_path):
    source = save_two_attentions(tmp_path, lambda x: tf.tanh(x[:rows, :, :16] * 9))
    model = support.convert(source, [WITH_DEAD_ROWS], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [WITH_DEAD_ROWS], atol=0.02, rtol=0)
    large = {"m": MASK, "x": X / 2}
    large["x"][2, :, columns] *= 200
    falls_back(source, model, large, "unsuited_values", atol=0.01)
    (segment,) = support.segments_of(model)
    for variant in {"strong", "attention"} & segment.variants.keys():
        assert [guard_of(segment, variant, x) for x in (WITH_DEAD_ROWS, large)] == [1, 0.5]


def test_a_row_that_only_a_small_mask_hides_stays_on_the_engine(tmp_path):
    def weigh(s, m):
        return tf.nn.softmax(s / 4 + (1 - floats(causal(s))) * -1e6 + (1 - floats(m)) * -1e4)

    source = save(tmp_path, weigh)
    model = support.convert(source, [WITH_DEAD_ROWS], precision_mode="FP16")
    support.assert_same_on_engines(source, model, [WITH_DEAD_ROWS], atol=0.02, rtol=0)
