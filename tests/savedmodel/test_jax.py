"""Models from JAX: their StableHLO is raised to TensorFlow ops, which convert as any others do."""

import collections
import importlib.util

import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.cli.conftest import Cli

jax = pytest.importorskip("jax")
nn = pytest.importorskip("flax.linen")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402
from jax.experimental import jax2tf  # noqa: E402

from benchmarks import flax_models  # noqa: E402

pytestmark = pytest.mark.slow


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def images(count):
    return [normal(count, 32, 32, 3)]


def texts(count):
    ids = np.random.default_rng(count).integers(0, 100, (count, 3 + 2 * count), "int32")
    return [ids, (np.arange(ids.shape[1]) < 2 + np.arange(count)[:, None]).astype("int32")]


NETWORKS = {
    "resnet": (flax_models.ResNet((1, 1), 16, 16), images, {"Conv": 9, "Relu": 7, "MaxPool": 1}),
    "vit": (flax_models.ViT(1, 2, 16), images, {"LayerNormalization": 3, "Softmax": 1, "Tanh": 1}),
    "bert": (flax_models.Bert(1, 2, 100), texts, {"LayerNormalization": 3, "Softmax": 1, "Erf": 1}),
}


@pytest.fixture(scope="module", params=NETWORKS)
def network(request, tmp_path_factory):
    model, batch, ops = NETWORKS[request.param]
    is_text = batch is texts
    specs = [tf.TensorSpec([None, None], "int32", name) for name in ("ids", "mask")]
    specs = specs if is_text else [tf.TensorSpec([None, 32, 32, 3], name="images")]
    folder = flax_models.save(
        tmp_path_factory.mktemp(request.param) / "source",
        model.apply,
        flax_models.seeded(model, *batch(2)),
        specs,
        ["b, n"] * 2 if is_text else ["b, ..."],
        with_gradient=False,
        native_serialization_platforms=("cuda", "cpu"),
    )
    return folder, batch, ops


def test_a_flax_model_is_one_engine_with_its_layers_recognised(network, tmp_path):
    source, batch, ops = network
    options = {"require_full_conversion": True, "destination": tmp_path / "out"}
    converted = support.convert(source, [batch(1), batch(4)], **options)
    support.assert_same_on_engines(source, converted, [batch(3)], nodes=1, atol=1e-4)
    (segment,) = support.segments_of(converted)
    graph = segment.variants["float"].model.graph
    counts = collections.Counter(node.op_type for node in graph)
    assert {op: counts[op] for op in ops} == ops and not counts["Exp"] + counts["Sqrt"]
    for softmax in (node for node in graph if node.op_type == "Softmax"):
        (mixing,) = softmax.successors()
        assert mixing.op_type == "MatMul" and len(mixing.outputs[0].shape) == 4


@pytest.mark.parametrize(("precision", "limit"), [("FP16", 0.01), ("INT8", 0.06)])
def test_tensorrt_rtx_builds_a_flax_model(network, precision, limit, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source, batch, _ = network
    options = {"precision_mode": precision, "backend": "tensorrt-rtx"}
    converted = support.convert(
        source, [batch(n) for n in range(2, 12)], destination=tmp_path / "o", **options
    )
    (segment,) = support.segments_of(converted)
    assert len(segment.plans) == len(segment.profiles)
    graph = segment.variants["strong"].model.graph
    assert any(node.op_type == "QuantizeLinear" for node in graph) == (precision == "INT8")
    for softmax in (node for node in graph if node.op_type == "Softmax"):
        assert softmax.metadata_props["attention"] == "recognised"
    with support.counting() as counts:
        actual = support.call(converted, batch(3))["output_0"]
    counts.assert_on_engines(nodes=1)
    assert support.relative_error(actual, support.call(source, batch(3))["output_0"]) < limit


def convolve(x, kernel, padding="SAME", strides=None, **options):
    numbers = options.pop("numbers", None) or {3: ("NWC", "WIO", "NWC")}.get(x.ndim)
    return lax.conv_general_dilated(
        x,
        kernel,
        strides or [1] * (x.ndim - 2),
        padding,
        dimension_numbers=numbers or ("NHWC", "HWIO", "NHWC"),
        **options,
    )


def others(x, ids):
    """`x` is [b, n, 6, 4], and `ids` are [b, n]."""
    rows, first = x[:, :, 0], ("NCHW", "OIHW", "NCHW")
    cell = lambda h, step: (jnp.tanh(h @ normal(4, 4) + step),) * 2  # noqa: E731
    return {
        "grouped": convolve(x, normal(3, 3, 2, 4), feature_group_count=2),
        "depthwise": convolve(x, normal(3, 3, 1, 8), strides=(2, 2), feature_group_count=4),
        "dilated": convolve(x, normal(3, 2, 4, 2), rhs_dilation=(2, 2)),
        "channels first": convolve(x.transpose(0, 3, 1, 2), normal(2, 4, 3, 3), numbers=first),
        "cropped": convolve(x, normal(1, 1, 4, 2), [(1, 0), (-1, -2)]),
        "transposed": lax.conv_transpose(x, normal(3, 4, 4, 2), (2, 2), "SAME"),
        "spread": convolve(x, normal(2, 2, 4, 2), [(3, 2), (0, 1)], lhs_dilation=(2, 3)),
        "one axis": convolve(rows, normal(3, 4, 5), strides=(2,)),
        "max pool": nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        "average pool": nn.avg_pool(x, (2, 3), (1, 2), "SAME", count_include_pad=False),
        "pool of rows": nn.avg_pool(rows, (2,), (2,)),
        "taken": jnp.take(normal(9, 3), ids * 2 - 4, axis=0, mode="clip"),
        "filled": jnp.take(normal(3, 5), ids, axis=1, fill_value=7),
        "along": jnp.take_along_axis(rows, ids[..., None] % 4, axis=2),
        "two indices": jnp.asarray(normal(7, 7, 2))[ids, 6 - ids],
        "sliced": jnp.flip(x, 2)[:, 1:, ::2, -3:],
        "last": x[:, -1],
        "at an offset": lax.dynamic_slice_in_dim(x, ids[0, 0], 2, 2),
        "updated": lax.dynamic_update_slice_in_dim(x, -x[:, :, :2], ids[0, 1], 2),
        "padded": jnp.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], constant_values=0.5),
        "repeated": jnp.repeat(jnp.concatenate([rows, -rows], 1), 2, 2),
        "positions": jnp.cumsum(ids > 2, 1) + jnp.arange(ids.shape[1]) // 2,
        "triangle": jnp.tril(jnp.einsum("bqd,bkd->bqk", rows, rows)),
        "argmax": jnp.argmax(x, 2) - jnp.argmin(x, -1)[..., :4],
        "top": lax.top_k(rows, 2)[1],
        "one hot": jax.nn.one_hot(ids, 7),
        "softmax": jax.nn.softmax(x, 1) + jax.nn.log_softmax(x),
        "erf": lax.erf(x) + lax.erfc(2 * x),
        "near erf": lax.erfc(jnp.minimum(x, 1)),
        "activations": jax.nn.silu(x) + jax.nn.relu6(4 * x) + jax.nn.elu(x) + jax.nn.softplus(x),
        "moments": x.mean((1, 2)) + x.var((1, 2)) + x.max((1, 2)) + (x > 0).any((1, 2)),
        "attention": jax.nn.dot_product_attention(x, x, x, is_causal=True),
        "scan": lax.scan(cell, rows[:, 0], x[:, 0].swapaxes(0, 1))[1],
        "branch": lax.cond(ids[0, 0] > 2, lambda: rows @ normal(4, 4), lambda: -rows),
    }


def request(count, length):
    ids = np.random.default_rng(length).integers(0, 7, (count, length), "int32")
    return {"x": normal(count, length, 6, 4), "ids": ids}


def save_others(folder, function=others, **options):
    specs = tf.TensorSpec([None, None, 6, 4], name="x"), tf.TensorSpec([None, None], "int32", "ids")
    options |= {"with_gradient": False, "polymorphic_constraints": ["n >= 3"]}
    shapes = ["b, n, ...", "b, n"]
    return flax_models.save(folder, lambda _, *x: function(*x), {}, specs, shapes, **options)


def test_raised_ops_agree_with_jax_on_engines_and_on_the_fallback(tmp_path):
    """The export names only a platform that this machine lacks, so the source cannot run."""
    source = save_others(tmp_path / "source", native_serialization_platforms=("cuda",))
    converted = support.convert(
        source, [request(1, 3), request(3, 8)], allow_build_at_runtime=False
    )
    model = tf.saved_model.load(str(converted))
    for batch, fits in ((request(2, 5), True), (request(4, 11), False)):
        with support.counting() as counts:
            actual = support.call(model, batch)
        support.assert_close(actual, jax.jit(others)(**batch), atol=2e-5)
        assert counts.engine_runs and not counts.fallback_runs if fits else counts.fallback_runs
    with pytest.raises(tf.errors.InvalidArgumentError, match="polymorphic shapes"):
        support.call(model, request(2, 5) | {"ids": request(1, 5)["ids"]})


def test_a_module_that_cannot_be_raised_stays_and_says_why(tmp_path, monkeypatch):
    source = save_others(tmp_path / "source", lambda x, ids: jnp.sort(x @ normal(4, 4)))
    assert "has the op sort" in " ".join(support.summary_of(support.converter_for(source)).split())
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "jax" and find(name))
    summary = " ".join(support.summary_of(support.converter_for(source)).split())
    assert "pip install 'tftrt-ext[jax]'" in summary


KERAS = """
import sys, keras
from keras import layers
images = keras.Input((8, 8, 3))
x = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(images))
x = layers.LayerNormalization()(layers.Dropout(0.1)(layers.Reshape((64, 8))(x)))
x = layers.Dense(8, "gelu")(layers.MultiHeadAttention(2, 4)(x, x))
keras.Model(images, layers.LSTM(4)(x)).export(sys.argv[1], verbose=False)
"""


def test_an_export_by_orbax(tmp_path):
    export = pytest.importorskip("orbax.export")
    model = flax_models.ResNet((1, 1), 16, 16)
    parameters = flax_models.seeded(model, *images(2))
    module = export.JaxModule(parameters, model.apply, input_polymorphic_shape="b, ...")
    serving = export.ServingConfig(
        "serving_default",
        input_signature=[tf.TensorSpec([None, 32, 32, 3], name="images")],
        tf_postprocessor=lambda logits: {"scores": tf.nn.softmax(logits)},
    )
    export.ExportManager(module, [serving]).save(str(source := tmp_path / "source"))
    converted = support.convert(source, [images(1), images(4)], require_full_conversion=True)
    support.assert_same_on_engines(source, converted, [images(3)], nodes=1, atol=1e-4)


def test_keras_on_jax_has_its_state_compiled_in(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    support.run_python("-c", KERAS, source := tmp_path / "source")
    converted = support.convert(source, [normal(4, 8, 8, 3)], require_full_conversion=True)
    support.assert_same_on_engines(source, converted, [normal(3, 8, 8, 3)], nodes=1)
    (segment,) = support.segments_of(converted)
    graph = segment.variants["float"].model.graph
    assert len(segment.inputs) == 1
    assert {"LayerNormalization", "Erf"} <= {node.op_type for node in graph}
    assert [len(node.outputs[0].shape) for node in graph if node.op_type == "Softmax"] == [4]


def test_the_command_line_checks_an_export_for_another_platform(tmp_path):
    """As Orbax writes it: compiled, with a gradient, and here with its weights as constants."""
    model = flax_models.ViT(1, 1, 16)
    parameters = flax_models.seeded(model, *images(1))
    function = jax2tf.convert(
        lambda x: model.apply(parameters, x), native_serialization_platforms=("tpu",)
    )
    module = tf.Module()
    module.serve = tf.function(
        function, [tf.TensorSpec([2, 32, 32, 3])], jit_compile=True, autograph=False
    )
    tf.saved_model.save(module, str(tmp_path / "source"), module.serve)
    np.save(tmp_path / "x.npy", *images(4))
    arguments = "convert", tmp_path / "source", tmp_path / "out", "--data", tmp_path / "x.npy"
    described = Cli().json(*arguments, "--require-full-conversion")
    assert described["accuracy"]["passed"] and len(described["engines"]) == 1
    assert described["accuracy"]["reference"] == "the source model"


def test_a_flax_model_in_bfloat16(tmp_path):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16)(
                nn.LayerNorm(dtype=jnp.bfloat16)(x)
            )
            return nn.gelu(nn.Dense(8, dtype=jnp.bfloat16)(x), False).astype("float32")

    x, specs = normal(3, 5, 32), [tf.TensorSpec([None, None, 32])]
    parameters = flax_models.seeded(Block(), x)
    source = flax_models.save(tmp_path / "m", Block().apply, parameters, specs, ["b, n, _"])
    converted = support.convert(source, [x], require_full_conversion=True)
    support.assert_same_on_engines(source, converted, [x], nodes=1, atol=0.03)
    (segment,) = support.segments_of(converted)
    ops = {node.op_type for node in segment.variants["float"].model.graph}
    assert {"LayerNormalization", "Softmax", "Erf"} <= ops and "Exp" not in ops
