"""The graphs have the forms that TensorRT fuses, and keep their promises to the later stages."""

import keras
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tensorflow as tf

from tests import nets, support
from tests.lowering import architectures
from tests.lowering.cases import BUILT, weights
from tests.lowering.harness import Direct
from tests.lowering.table import FAMILIES
from tftrt_ext import precision

pytestmark = pytest.mark.slow

CASES = {case.name: case for cases in FAMILIES.values() for case in cases}
GELU = ["Div", "Erf", "Add", "Mul", "Mul"]
ONE_CONV = ["Transpose", "Conv", "Transpose"]


def lowered(name, **options):
    case = CASES[name]
    case.expected(BUILT[0])
    return Direct(case.function, *(x.spec() for x in case.inputs), **options)


def whole(name):
    network = architectures.build(name)
    names = list(network.signature)

    def call(*inputs):
        return network.model(
            inputs[0] if len(inputs) == 1 else dict(zip(names, inputs, strict=True))
        )

    return Direct(call, *network.signature.values())


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("gelu", GELU),
        ("gelu by erf", GELU),
        ("nearly gelu", ["Mul", "Mul", "Erf", "Mul", "Add"]),  # Fused, it would be the exact one.
        ("mish", ["Sigmoid", "Sub", "Mul", "Sub", "Sub", "Mul", "Sub", "Div", "Mul"]),
        ("silu", ["Sigmoid", "Mul"]),
        ("LayerNormalization", ["LayerNormalization"]),
        ("layer norm by moments", ["LayerNormalization"]),
        ("layer norm by division", ["LayerNormalization"]),
        ("Dense on a sequence", ["MatMul", "Add", *GELU]),
        ("conv, bias and batch norm", ONE_CONV),
        ("Conv2D after Pad", ONE_CONV),
        ("Conv2D strided", ONE_CONV),
        ("Conv2D strided NCHW", ["Conv"]),
        ("depthwise dilated", ONE_CONV),
        ("atrous", ONE_CONV),
        ("transposed", ["Transpose", "ConvTranspose", "Transpose"]),
        ("pooled and upsampled", ["Transpose", "MaxPool", "Resize", "Transpose"]),
    ],
)
def test_form(name, ops):
    assert lowered(name).ops == ops


def in_half(function):
    return lambda x: tf.cast(function(tf.cast(x, "float16")), "float32")


def normalized(x, *, stays_wide=False):
    """A convolution and a batch norm, as `mixed_float16` types them."""
    random = np.random.default_rng(0)
    kernel = random.normal(0, 0.2, (3, 3, 4, 4)).astype("float16")
    mean, offset, scale, variance = random.uniform(0.5, 2, (4, 4)).astype("float32")
    y = tf.cast(tf.nn.conv2d(x, kernel, 1, "SAME"), "float32")
    y = tf.nn.batch_normalization(y, mean, variance, offset, scale, 1e-3)
    return y * 1e5 if stays_wide else tf.nn.relu(tf.cast(y, "float16"))


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (tf.nn.gelu, GELU),
        (lambda x: tf.nn.gelu(x, True), [*["Mul"] * 3, "Add", "Mul", "Tanh", "Add", "Mul", "Mul"]),
        (normalized, ["Conv", "Relu"]),
        (lambda x: normalized(x, stays_wide=True), ["Conv", "Mul", "Add", "Mul"]),
    ],
    ids=["gelu", "gelu by tanh", "batch norm", "a result that float16 cannot hold"],
)
def test_a_model_in_float16_gets_the_same_forms(function, ops, tmp_path):
    spec, x = tf.TensorSpec([None, 8, 8, 4], name="x"), nets.normal(2, 8, 8, 4)
    found = Direct(in_half(function), spec).ops
    assert [op for op in found if op not in ("Cast", "Transpose")] == ops
    source = support.save_function(tmp_path / "model", in_half(function), spec)
    converted = support.convert(source, [x], minimum_segment_size=1)
    with support.counting() as counts:
        (actual,) = support.call(converted, x).values()
    counts.assert_on_engines(nodes=1)
    assert support.relative_error(actual, *support.call(source, x).values()) < 2e-3


def ops_of(direct, variant, mode="FP32"):
    return [
        node.op_type for node in precision.variants(direct.lowered.model, mode)[variant].model.graph
    ]


def test_only_a_residual_from_another_input_is_kept_from_fusing():
    cell = lowered("LSTM cell")
    assert ops_of(cell, "weak").count("Sub") == 1 and "Sub" not in ops_of(cell, "strong", "FP16")
    for name in ("resnet50", "efficientnet_b0", "convnext_tiny", "vit_b16", "bert_base"):
        assert "Neg" not in ops_of(whole(name), "weak", "FP16"), name


def test_only_the_form_for_tensorrt_8_spells_out_log_softmax():
    direct = Direct(tf.nn.log_softmax, tf.TensorSpec([None, 8]))
    assert direct.ops == ["LogSoftmax"]
    assert ops_of(direct, "weak") == ["ReduceMax", "Sub", "Exp", "ReduceSum", "Log", "Sub"]


def test_heads_stay_static_through_arithmetic_on_shapes():
    def merged_heads(x):
        batch = tf.shape(x)[0]
        heads = tf.transpose(tf.reshape(x, [batch, -1, 4, 16]), [0, 2, 1, 3])
        heads = tf.reshape(heads, [batch * 4, -1, 16])
        weights = tf.nn.softmax(tf.matmul(heads, heads, transpose_b=True) * 0.25)
        return tf.reshape(weights @ heads, [batch, 4, -1, 16])

    direct = Direct(merged_heads, tf.TensorSpec([None, None, 64]))
    assert direct.ops.count("Reshape") == 1 and "Shape" not in direct.ops
    (softmax,) = (node for node in direct.lowered.model.graph if node.op_type == "Softmax")
    assert list(map(str, softmax.outputs[0].shape)) == ["size0", "4", "size1", "size1"]
    x = np.random.default_rng(0).normal(size=(3, 5, 64)).astype("float32")
    np.testing.assert_allclose(direct(x)[0], merged_heads(x), atol=1e-5)


def test_a_bias_folds_into_a_1d_convolution():
    assert "Add" not in lowered("Conv1D").ops


@pytest.mark.parametrize(
    ("clipped", "is_inside"),
    [
        (lambda i: tf.clip_by_value(i, 0, 9), True),
        (lambda i: tf.cast(tf.minimum(tf.maximum(i, 0), 9), "int32"), True),
        (lambda i: tf.clip_by_value(i, 0, 10), False),
        (lambda i: tf.minimum(i, 9), False),
        (lambda i: tf.minimum(tf.cast(tf.maximum(i, 0), "int32"), 9), False),
    ],
    ids=["inside", "then cast", "one too far", "from above alone", "wrapped between the bounds"],
)
def test_an_index_that_the_model_clips_is_not_tested_again(clipped, is_inside):
    table = weights(10, 4)
    direct = Direct(lambda i: tf.gather(table, clipped(i)), tf.TensorSpec([None], "int64"))
    assert ("Where" not in direct.ops) == is_inside


def test_keras_2_layer_norm_is_recognised():
    assert lowered("layer norm of Keras 2").counts["LayerNormalization"] == 1


def test_a_convolution_that_is_read_twice_is_computed_once():
    assert lowered("Conv2D read twice").counts["Conv"] == 1


def test_quantized_weights_feed_their_convolution_directly():
    (conv,) = (
        n
        for n in lowered("FakeQuant of weights", eight_bits=True).lowered.model.graph
        if n.op_type == "Conv"
    )
    quantize = conv.inputs[1].producer().inputs[0].producer()
    assert quantize.op_type == "QuantizeLinear" and quantize.inputs[0].is_initializer()
    assert quantize.attributes["axis"].value == 0


def test_an_asymmetric_fake_quant_reports_its_range():
    (output,) = lowered("FakeQuantWithMinMaxArgs").lowered.model.graph.outputs
    assert float(output.metadata_props["amax"]) == pytest.approx(1.5, abs=0.01)


def test_resnet_is_convolutions_behind_one_transpose():
    direct = whole("resnet50")
    assert direct.ops[:4] == ["Transpose", "Conv", "Relu", "MaxPool"]
    assert direct.counts["Transpose"] == 1
    assert direct.counts["Add"] == 4  # Three residual blocks and the classifier's bias.
    assert not {"Mul", "Sub", "Pad", "Shape"} & set(direct.ops)


@pytest.mark.parametrize(
    ("name", "count"), [("mobilenet_v2", 1), ("efficientnet_b0", 1), ("unet", 2)]
)
def test_only_the_boundary_is_transposed(name, count):
    direct = whole(name)
    assert direct.counts["Transpose"] == count and "Shape" not in direct.ops


@pytest.mark.parametrize("name", ["vit_b16", "distilbert"])
def test_attention_is_matmul_softmax_matmul(name):
    direct = whole(name)
    (softmax,) = (node for node in direct.lowered.model.graph if node.op_type == "Softmax")
    assert [node.op_type for node in softmax.successors()] == ["MatMul"]
    node, between = softmax, []
    while node.op_type != "MatMul":
        node = node.inputs[node.op_type == "Where"].producer()
        between.append(node.op_type)
    assert set(between) <= {"Where", "Mul", "MatMul"}
    assert direct.counts["LayerNormalization"] == 3 and direct.counts["Erf"] == 1
    products = [node for node in direct.lowered.model.graph if node.op_type == "MatMul"]
    dense = [node for node in products if node.inputs[1].is_initializer()]
    assert len(products) - len(dense) == 2
    assert direct.counts["Conv"] == 0
    assert all(len(node.inputs[1].shape) == 2 for node in dense)
    for node in dense[name == "vit_b16" :]:  # Its first product embeds the patches.
        assert [reader.op_type for reader in node.successors()] == ["Add"]


def test_nothing_but_the_first_mask_stands_between_attentions_products():
    graph = precision.variants(lowered("attention masked twice").lowered.model, "FP16")[
        "strong"
    ].model.graph
    (softmax,) = (node for node in graph if node.op_type == "Softmax")
    scores = softmax.inputs[0].producer()
    assert (scores.op_type, scores.inputs[0].producer().op_type) == ("Add", "MatMul")
    assert [node.op_type for node in softmax.successors()] == ["MatMul"]


def test_models_are_valid_named_and_the_same_each_time():
    first, second = (whole_model() for _ in range(2))
    proto = ir.to_proto(first)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.SerializeToString() == ir.to_proto(second).SerializeToString()
    assert len({node.name for node in first.graph}) == len(first.graph)
    for node in first.graph:
        assert node.name.startswith(node.metadata_props["tf_node"]) and node.metadata_props["tf_op"]
        assert all(value.dtype and value.shape is not None for value in node.outputs)


def whole_model():
    keras.backend.clear_session()
    return whole("convnext_tiny").lowered.model


def test_weights_are_not_copied():
    direct = Direct(lambda x: x @ weights(64, 64), tf.TensorSpec([None, 64]))
    (weight,) = direct.lowered.model.graph.initializers.values()
    assert any(
        np.shares_memory(weight.const_value.numpy(), c) for c in direct.graph.constants.values()
    )


def test_float_arithmetic_on_shapes_is_marked_to_stay_in_float32():
    graph = lowered("resize by 1.5").lowered.model.graph
    marked = {node.op_type for node in graph if "keep_float32" in node.metadata_props}
    assert "Mul" in marked and "Resize" not in marked
