"""A text's padding is cut or added to where no output can depend on it, and nowhere else."""

import numpy as np
import pytest
import tensorflow as tf

import tftrt_ext
from tests import support
from tests.lowering.test_loops import BACKENDS, use

RNG = np.random.default_rng(0)
WIDTH = 16
WORDS, PLACES = (RNG.standard_normal((n, WIDTH), np.float32) for n in (50, 300))
KERNEL = RNG.standard_normal((WIDTH, WIDTH), np.float32) / 4
SPECS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("ids", "mask")]


def shown(mask):
    return tf.cast(mask, tf.float32)[..., None]


def attend(x, hide):
    scores = tf.matmul(tf.tanh(x @ KERNEL), tf.tanh(x), transpose_b=True) / 4
    return x + tf.nn.softmax(hide(scores)) @ x


def keys(mask):
    return tf.cast(mask, tf.float32)[:, None]


def positions(mask):
    return tf.range(tf.shape(mask)[1])


def share_of(mask, axis):
    """A size that passes through floats, so that no expression shows where it came from."""
    return tf.cast(tf.shape(mask)[axis], tf.float32) * 0.25


SAFE_STEPS = [
    lambda x, m: tf.tanh(x @ KERNEL),
    lambda x, m: x + tf.gather(PLACES, positions(m)),
    lambda x, m: x + tf.gather(PLACES, tf.cumsum(m, 1) * m),
    lambda x, m: attend(x, lambda s: s + (1 - keys(m)) * -1e4),
    lambda x, m: attend(x, lambda s: tf.where(keys(m) > 0, s, -np.inf)),
    lambda x, m: attend(x, lambda s: s - (1 - keys(m) * shown(m)) * 1e9),
    lambda x, m: x + tf.reduce_sum(x * shown(m), 1, keepdims=True) / 10,
    lambda x, m: x * tf.tanh(x[:, 0])[:, None],
]
UNSAFE_STEPS = [
    lambda x, m: attend(x, lambda s: s),
    lambda x, m: attend(x, lambda s: s + (1 - keys(m)) * -2),
    lambda x, m: attend(x, lambda s: s + (1 - shown(m)) * -1e4),
    lambda x, m: attend(x, lambda s: s + keys(m) * -1e4),
    lambda x, m: attend(x, lambda s: s * keys(m)),
    lambda x, m: x - tf.reduce_mean(x * shown(m), 1, keepdims=True),
    lambda x, m: x + tf.reduce_max(x * shown(m) - 5 * shown(m), 1, keepdims=True),
    lambda x, m: x / tf.cast(tf.shape(m)[1], tf.float32),
    lambda x, m: x + tf.gather(PLACES, tf.shape(m)[1] - positions(m)),
    lambda x, m: x + tf.cumsum(x, 1, reverse=True) / 10,
    lambda x, m: x + x[:, -1:],
    lambda x, m: x + x[:, ::-1],
    lambda x, m: x + tf.nn.conv1d(x, np.stack([KERNEL] * 3), 1, "SAME"),
    lambda x, m: x + tf.reduce_mean(tf.range(share_of(m, 1))),
    lambda x, m: x + tf.reduce_sum(tf.constant(PLACES)[: tf.cast(share_of(m, 1), tf.int32)], 0),
    lambda x, m: x + tf.cast(tf.size(tf.ones([tf.cast(share_of(m, 1), tf.int32)])), tf.float32),
]
POOLINGS = [
    lambda x, m: x[:, 0],
    lambda x, m: tf.reduce_sum(x * shown(m), 1) / tf.reduce_sum(shown(m), 1),
    lambda x, m: tf.reduce_max(tf.where(shown(m) > 0, tf.tanh(x), -1e9), 1),
]


def save(folder, steps):
    def serve(ids, mask):
        x = tf.gather(WORDS, ids) @ KERNEL * (1 + shown(mask))
        for step in steps:
            x = step(x, mask)
        return {"y": x}

    return support.save_function(folder, serve, *SPECS)


def texts(width, *lengths):
    ids = np.random.default_rng(lengths).integers(0, 50, (len(lengths), 300), np.int32)
    mask = np.arange(width) < np.array(lengths)[:, None]
    return {"ids": ids[:, :width].copy(), "mask": mask.astype(np.int32)}


def convert(source, batches, **options):
    return support.convert(source, batches, allow_build_at_runtime=False, **options)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("encoder") / "model", [*SAFE_STEPS[:4], POOLINGS[1]])


@pytest.fixture(scope="module")
def exact(encoder):
    """One engine, for two rows of 24, so that any other length was resized or falls back."""
    return convert(encoder, [texts(24, 24, 9)], dynamic_shape_profile_strategy="Optimal")


def test_padding_is_cut_or_added_to_reach_an_engine(encoder, exact):
    with_holes = texts(40, 20, 3)
    with_holes["mask"][0, 2:9] = 0
    batches = [texts(256, 24, 1), texts(17, 5, 17), with_holes]
    support.assert_same_on_engines(encoder, exact, batches, nodes=1)
    with tftrt_ext.load(exact) as model, support.counting() as counts:
        assert model.signatures["serving_default"].is_direct
        for batch in batches:
            support.assert_close(model(**batch), support.call(encoder, batch))
    counts.assert_on_engines(nodes=1)


@pytest.mark.parametrize("kind", ["too long", "left-padded", "a hidden row", "a negative mask"])
def test_any_other_request_keeps_its_length(kind, encoder, exact):
    batch = texts(40, 25 if kind == "too long" else 20, 0 if kind == "a hidden row" else 9)
    batch["mask"][0, :2] = {"left-padded": 0, "a negative mask": [1, -1]}.get(kind, 1)
    with support.counting() as counts:
        support.assert_close(support.call(exact, batch), support.call(encoder, batch))
    assert counts.fallback_reasons == {"no_profile": 1}


def test_auto_tunes_engines_for_the_real_tokens_and_still_serves_full_rows(encoder, tmp_path):
    data = [texts(256, length, 5) for length in (30, 29, 70, 31)]
    converted = convert(
        encoder, data, dynamic_shape_profile_strategy="Auto", destination=tmp_path / "converted"
    )
    (segment,) = support.segments_of(converted)
    assert {p.min[0] for p in segment.profiles if p.min == p.max} == {(2, 32), (2, 80), (2, 256)}
    batches = [texts(256, 256, 3), texts(256, 100), texts(256, 7, 7)]
    support.assert_same_on_engines(encoder, converted, batches, nodes=1)


@pytest.mark.parametrize("seed", range(2 * len(UNSAFE_STEPS)))
@pytest.mark.slow
def test_the_proof_on_random_models(seed, tmp_path):
    """Every second model has one step that reads its padding."""
    rng, is_safe = np.random.default_rng(seed), seed % 2 == 0
    steps = [SAFE_STEPS[index] for index in rng.integers(len(SAFE_STEPS), size=3)]
    steps.insert(rng.integers(4), SAFE_STEPS[0] if is_safe else UNSAFE_STEPS[seed // 2])
    source = save(tmp_path / "model", [*steps, POOLINGS[1 if seed % 2 else seed % 3]])
    short, long = (support.call(source, texts(width, 12, 4))["y"] for width in (12, 40))
    assert np.allclose(short, long, 1e-4, 1e-4) == is_safe
    converted = convert(source, [texts(16, 16, 3), texts(48, 40, 48)])
    assert [bool(s.text_inputs) for s in support.segments_of(converted)] == [is_safe]
    batches = [texts(40, 12, 4), texts(19, 19, 2)]
    support.assert_same_on_engines(source, converted, batches, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_output_for_each_token_is_cut_back(backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source = save(tmp_path / "model", SAFE_STEPS[:4])
    exact = convert(source, [texts(24, 24, 9, 9)], dynamic_shape_profile_strategy="Optimal")
    batches = [texts(17, 5, 17, 2), texts(21, 3, 3, 20), texts(24, 1, 2, 3)] * 3
    (segment,) = support.segments_of(exact)
    assert segment.text_outputs == (0,)
    support.assert_same_on_engines(source, exact, batches, nodes=1, atol=1e-4)
    with tftrt_ext.load(exact) as model, support.counting() as counts:
        for batch in batches:
            support.assert_close(model(**batch), support.call(source, batch), atol=1e-4)
    counts.assert_on_engines(nodes=1)
    # The hidden positions are answered too, so no column may go.
    with support.counting() as counts:
        support.call(exact, texts(40, 5, 17, 2))
    assert counts.fallback_reasons == {"no_profile": 1}


def picked(x, index):
    return tf.gather(x, index, batch_dims=1)


def picked_by_pairs(x, index, rows=lambda steps: steps):
    return tf.gather_nd(x, tf.stack([rows(tf.range(tf.shape(x)[0])), index], 1))


def count(mask):
    return tf.reduce_sum(mask, 1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "last",
    [
        lambda x, m: picked(x, count(m) - 1),
        lambda x, m: picked(x, tf.maximum(count(tf.cast(m > 0, tf.int64)) - 1, 0)[:, None]),
        lambda x, m: picked_by_pairs(x, count(m) - 1),
    ],
    ids=["batched", "clamped", "pairs"],
)
def test_a_decoders_last_token_survives_resizing(last, backend, tmp_path, monkeypatch):
    use(backend, monkeypatch)
    source = save(tmp_path / "model", [*SAFE_STEPS[:4], last])
    exact = convert(source, [texts(24, 24, 9)], dynamic_shape_profile_strategy="Optimal")
    with_holes = texts(40, 20, 3)
    with_holes["mask"][0, 8:15] = 0  # The count now points at a hidden position.
    batches = [texts(256, 24, 1), texts(17, 5, 17), with_holes]
    support.assert_same_on_engines(source, exact, batches, nodes=1, atol=1e-4)


@pytest.mark.parametrize(
    ("steps", "has_rows"),
    [
        ([lambda x, m: picked(x, count(m))], True),
        ([lambda x, m: picked(x, count(m * 2) - 1)], True),
        ([lambda x, m: picked(x, tf.zeros_like(count(m)) + 20)], True),
        # Here a hidden position spreads its weight over all keys.
        ([SAFE_STEPS[5], lambda x, m: picked(x, count(m) - 1)], True),
        ([lambda x, m: picked_by_pairs(x, count(m) - 1, lambda steps: steps[::-1])], False),
        (
            [lambda x, m: x[:, 0] + tf.reduce_sum(tf.ones([tf.cast(share_of(m, 0), "int32")]))],
            False,
        ),
    ],
    ids=["the next", "twice", "a fixed one", "hidden", "another row's", "a share of the batch"],
)
def test_what_may_lie_outside_the_text_or_the_row_is_not_proved(steps, has_rows, tmp_path):
    converted = convert(save(tmp_path / "model", steps), [texts(24, 11, 3), texts(48, 4, 9, 2)])
    (segment,) = support.segments_of(converted)
    assert (segment.records.has_independent_rows, segment.text_inputs) == (has_rows, ())


@pytest.mark.gpu
def test_tensorrt_runs_resized_texts(encoder, tmp_path):
    options = {"dynamic_shape_profile_strategy": "Optimal", "destination": tmp_path / "out"}
    exact = convert(encoder, [texts(24, 24, 9)], **options)
    batches = [texts(256, 24, 1), texts(17, 5, 17)] * 4
    support.assert_same_on_engines(encoder, exact, batches, nodes=1, atol=1e-4)


def causal(s, m):
    return positions(m)[:, None] >= positions(m)


@pytest.mark.parametrize(
    ("hide", "is_safe"),
    [
        (lambda s, m: tf.where(causal(s, m) & (keys(m) > 0), s, -1e9), True),
        # A hidden query spreads its weight over all keys, and here that is an output.
        (lambda s, m: tf.where(keys(m) * shown(m) > 0, s, -1e9), False),
        # A query after the last real token sees nothing else.
        (lambda s, m: tf.where(tf.transpose(causal(s, m)) & (keys(m) > 0), s, -1e9), False),
    ],
)
def test_outputs_at_hidden_positions_need_their_own_proof(hide, is_safe, tmp_path):
    source = save(tmp_path / "model", [lambda x, m: attend(x, lambda s: hide(s, m))])
    short, long = (support.call(source, texts(width, 12, 4))["y"][:, :12] for width in (12, 40))
    assert np.allclose(short, long, 1e-4, 1e-4) == is_safe
    converted = convert(source, [texts(16, 16, 3), texts(48, 40, 48)])
    assert [bool(s.text_inputs) for s in support.segments_of(converted)] == [is_safe]
    support.assert_same_on_engines(source, converted, [texts(19, 19, 2)], atol=1e-4)


@pytest.mark.parametrize(("gain", "is_safe"), [(1, True), (100, False)])
def test_a_mask_of_minus_1e4_counts_only_if_no_score_can_pass_it(gain, is_safe, tmp_path):
    def step(x, m):
        y = tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), 0, gain, 1e-5)
        scores = tf.matmul(y @ KERNEL, y @ KERNEL.T, transpose_b=True)
        return tf.nn.softmax(scores + (1 - keys(m)) * -1e4) @ x

    source = save(tmp_path / "model", [step, POOLINGS[1]])
    short, long = (support.call(source, texts(width, 3, 2))["y"] for width in (3, 40))
    assert np.allclose(short, long, 1e-4, 1e-4) == is_safe
    converted = convert(source, [texts(16, 16, 3), texts(48, 40, 48)])
    assert [bool(s.text_inputs) for s in support.segments_of(converted)] == [is_safe]
