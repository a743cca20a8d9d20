"""Every rule's cases, by family. To add an op, add its rule and a line here."""

from __future__ import annotations

import inspect
import itertools
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as raw
from tensorflow.compiler.tf2xla.python import xla

from tests.lowering import loops
from tests.lowering.cases import Case, Sizes, Tensor, layer, variable, weights

BIG = 2**31 - 1
X, Y = Tensor("b 6"), Tensor("b 6", seed=1)
ROW, SCALAR = Tensor("6"), Tensor("")
POSITIVE, UNIT = Tensor("b 6", low=1.1, high=4), Tensor("b 6", low=-0.9, high=0.9)
HALVES = Tensor("b 6", among=(-2.5, -1.5, -0.5, 0, 0.5, 1.5, 2.5, 2.7, -2.7, 1e9, 0.1))
SPECIAL = Tensor("b 6", among=(0, 1, np.inf, -np.inf, np.nan, -3))
TINY = Tensor("b 6", among=(1e-12, -1e-7, 3e-4, -0.01, 0.39, -0.39, 0.41, -0.5, 2, 20, 0))
WIDE = Tensor("b 6", among=(-80, -20, -3, 0, 3, 20, 100, 1e4, 0.5))
I, J = Tensor("b 6", "int32", -9, 9), Tensor("b 6", "int32", -9, 9, seed=1)  # noqa: E741
LARGE = Tensor("b 6", "int32", among=(7, -7, 7, -7, 0, BIG, -BIG, 2**24 + 1, -6, 6, BIG - 1, 2**24))
DIVISOR = Tensor("b 6", "int32", among=(2, 2, -2, -2, 5, 3, 10, 1, 3, -1, BIG, -7))
LONG = Tensor("b 6", "int64", -99, 99)
P, Q = Tensor("b 6", "bool"), Tensor("b 6", "bool", seed=1)
HALF, BYTES = Tensor("b 6", "float16"), Tensor("b h w 3", "uint8", 0, 256)
IMAGE, FIXED, PLANES = Tensor("b h w 4"), Tensor("b 8 6 4"), Tensor("b 4 h w")
SEQUENCE, VOLUME, CUBE = Tensor("b h 8"), Tensor("b h w 5 2"), Tensor("b h w")
TIES = Tensor("b h 5", among=(1, 3, 3, 0, 0, 2, 2))
INDICES = Tensor("b 3", "int32", 0, 4)
OUTSIDE = Tensor("b 3", "int32", among=(0, -1, 4, 5, 99, -99, 2))


def _op(name, *operands, **attrs):
    """A raw op, with its operands by position."""
    function = getattr(raw, name)
    names = inspect.signature(function).parameters
    return function(**dict(zip(names, operands, strict=False)), **attrs)


def each(ops, *inputs, suffix="", **options):
    return [Case(op + suffix, partial(_op, op), *inputs, **options) for op in ops.split()]


def tanh_gelu(x, slope, cubic):
    return x * (0.5 * (1 + tf.tanh(slope * (x + cubic * x**3))))


UNARY = [
    *each("Abs Asinh Atan Cos Cosh Elu Erf Exp Neg Relu Selu Sigmoid Sin Sinh Softsign", X),
    *each("Square Tanh Softmax LeakyRelu", X),
    *each("Acosh Inv Log Reciprocal Rsqrt Sqrt", POSITIVE),
    *each("Acos Asin Atanh Tan", UNIT),
    *each("Ceil Floor Round Rint Sign Relu6", HALVES),
    *each("IsNan IsInf IsFinite", SPECIAL),
    *each("Log1p Expm1", TINY, tiny=True),
    *each("Softplus", WIDE, tiny=True),
    *each("LogSoftmax Sigmoid Tanh", WIDE, suffix=" of large numbers"),
    *each("Erfc", Tensor("b h 6", low=-4, high=6), tiny=True),
    *each("Abs Neg Sign Relu Relu6", LARGE, suffix=" int32"),
    # TensorFlow 2.18's own kernel gives zeros.
    *each("Round" if raw.Round(x=7) == 7 else "", LARGE, suffix=" int32"),
    Case(
        "copies",
        lambda x: (
            raw.Snapshot(input=tf.stop_gradient(raw.PreventGradient(input=tf.identity(x)))) + 1
        ),
        X,
    ),
    Case("IdentityN", lambda x, i: tf.identity_n([x * x, i + 1]), X, I),
    Case("silu", tf.nn.silu, X),
    Case("mish", lambda x: x * tf.tanh(tf.nn.softplus(x)), WIDE),
    Case("gelu", tf.nn.gelu, X),
    Case("gelu by tanh", partial(tf.nn.gelu, approximate=True), X),
    Case("gelu by erf", lambda x: 0.5 * x * (1 + tf.math.erf(x / 2**0.5)), Y),
    Case("gelu with a short constant", lambda x: 0.5 * x * tf.math.erfc(x * -0.707), Y),
    Case("nearly gelu", lambda x: 0.5 * x * (1 + tf.math.erf(x * 0.707)), Y),
    Case("gelu of another width", lambda x: x * (tf.math.erf(x / 1.43) + 1) * 0.5, X),
    Case("nearly gelu by tanh", partial(tanh_gelu, slope=0.798, cubic=0.0447), X),
    Case("gelu by tanh of another width", partial(tanh_gelu, slope=0.81, cubic=0.044), Y),
    Case("hard silu", keras.activations.hard_silu, X),
    Case("softmaxes of a vector", lambda x: (tf.nn.softmax(x[0]), tf.nn.log_softmax(x[0])), X),
    Case("softmax on an inner axis", partial(tf.nn.softmax, axis=1), SEQUENCE),
]

BINARY = [
    *each("Add AddV2 Sub Mul Maximum Minimum SquaredDifference Atan2", X, Y),
    *each("Less LessEqual Greater GreaterEqual Equal NotEqual", I, J),
    *each("Less GreaterEqual Equal", HALVES, Tensor("6", among=(0.5, 0, -0.5)), suffix=" float"),
    *each("Div RealDiv FloorDiv TruncateDiv", X, POSITIVE),
    *each("DivNoNan MulNoNan", X, HALVES),
    *each("Xdivy Xlogy", HALVES, POSITIVE),
    *each("Pow", POSITIVE, X),
    *each("LogicalAnd LogicalOr", P, Q),
    *each("LogicalNot", P),
    *each("Equal NotEqual", P, Q, suffix=" bool"),
    *each("SelectV2 Select", P, X, Y),
    *each("BiasAdd", X, ROW),
    Case(
        "Atan2 on the axes",
        tf.atan2,
        Tensor("b 6", among=(0, 1, -1)),
        Tensor("b 6", among=(0, 1, -1, 2)),
    ),
    Case("FloorDiv of multiples", lambda i: tf.cast(i * 7, tf.float32) // 7, I),
    Case("BiasAdd NCHW", lambda x: tf.nn.bias_add(x, weights(4), "NCHW"), PLANES),
    Case("ApproximateEqual", lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=1.0), X, Y),
    Case("AddN", lambda x, y: tf.add_n([x, y, x]), X, Y),
    Case("scalars", lambda x, s: (2 - x * s, s / 3, s + s), X, SCALAR),
    Case("both sides broadcast", tf.add, Tensor("b 1 w"), Tensor("h 1")),
    Case("powers", lambda x: [x**n for n in (0.0, 1.0, 2.0, 3.0, 5.0, -2.0)], X),
    Case("FloorMod float", lambda x: (x % 2, x % -1), HALVES),
    Case("Select by rows", partial(_op, "Select"), Tensor("b", "bool"), X, Y),
    Case("SelectV2 bool", lambda p, q: tf.where(p, q, ~q), P, Q),
    Case("SelectV2 skips nan", lambda x: tf.where(x > 0, tf.math.log(x), 0.0), X),
    Case("ClipByValue", lambda x: _op("ClipByValue", x, -0.5, 1.0), X),
    Case("ClipByValue tensors", lambda i, j: _op("ClipByValue", i, j - 2, j + 1), I, J),
]

INTEGER = [
    *each("Div TruncateDiv FloorDiv FloorMod Mod TruncateMod", LARGE, DIVISOR, suffix=" int32"),
    *each("Maximum Minimum Less Equal", LARGE, DIVISOR, suffix=" of large integers"),
    Case("integers wrap", lambda i: (i + 1, i * 3, i - 5), LARGE),
    Case("neighbours differ", lambda i: (tf.equal(i, 2**24), i > 2**24), LARGE),
    Case("constant divisors", lambda i: (i // 7, i % 7, i // -7, i % -7), LARGE),
    Case("integer power", lambda i: i**3, I),
    Case("int64 that fits", lambda i: (i // 7, i % 7, tf.maximum(i, 3), i < 0), LONG),
    Case("float to int32", lambda x: tf.cast(x, tf.int32), HALVES),
    Case("int32 to float", lambda i: tf.cast(i, tf.float32), LARGE),
    Case("int32 to int64", lambda i: tf.cast(i, tf.int64), LARGE),
    Case("int64 to int32", lambda i: tf.cast(i, tf.int32), LONG),
    Case("to bool", lambda x, i: (tf.cast(x, tf.bool), tf.cast(i, tf.bool)), HALVES, I),
    Case("from bool", lambda p: [tf.cast(p, t) for t in (tf.float32, tf.int32, tf.float16)], P),
    Case("from uint8", lambda x: (tf.cast(x, tf.float32) / 255, tf.cast(x, tf.int32)), BYTES),
    Case(
        "to uint8", lambda x, i: (tf.cast(x * 60, tf.uint8), tf.cast(i, tf.uint8)), POSITIVE, LARGE
    ),
    Case("uint8 moves", lambda x: (tf.transpose(x[:, 1:, ::-1]), x > 100), BYTES),
    Case("half", lambda x: (tf.tanh(x) * x + 1, tf.reduce_sum(x, 1), tf.cast(x, tf.float32)), HALF),
    Case("half dense", lambda x: tf.nn.softmax(x @ weights(6, 4, dtype="float16")), HALF),
    Case("to half", lambda x: tf.cast(x, tf.float16), X),
]


def _nchw(function):
    """The same function of an NCHW tensor, for a CPU that lacks that kernel."""
    return lambda x: tf.transpose(function(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])


def _both_formats(name, function):
    planes = partial(function, data_format="NCHW")
    return [
        Case(name, function, IMAGE),
        Case(f"{name} NCHW", planes, PLANES, reference=_nchw(function)),
    ]


def _conv(x, kernel, strides, padding, dilations=1, data_format="NHWC"):
    return tf.nn.conv2d(x, weights(*kernel, 4, 3), strides, padding, data_format, dilations)


def _depthwise(x, stride, data_format="NHWC"):
    strides = [1, stride, stride, 1] if data_format == "NHWC" else [1, 1, stride, stride]
    return tf.nn.depthwise_conv2d(x, weights(3, 3, 4, 2), strides, "SAME", data_format)


def _transposed(x, kernel, stride, padding, short=0, data_format="NHWC"):
    """`short` asks for a result that is smaller, or with VALID larger, than Keras's."""
    batch, *sizes = tf.unstack(tf.shape(x))
    sizes = sizes[:2] if data_format == "NHWC" else sizes[1:]
    sizes = [
        n * stride - short if padding == "SAME" else (n - 1) * stride + kernel + short
        for n in sizes
    ]
    shape = [batch, *sizes, 3] if data_format == "NHWC" else [batch, 3, *sizes]
    return tf.nn.conv2d_transpose(
        x, weights(kernel, kernel, 3, 4), shape, stride, padding, data_format
    )


def _grouped_transposed(x, groups=(0, 1)):
    part = slice(2 * groups[0], 2 * groups[-1] + 2)
    shape = tf.concat([tf.shape(x)[:3] * [1, 2, 2], [3 * len(groups)]], 0)
    return tf.nn.conv2d_transpose(x[..., part], weights(3, 3, 3, 4)[..., part], shape, 2, "SAME")


def _dilated_transposed(x, spread=False):
    """On a CPU only oneDNN can dilate this op. `spread` puts zeros in the kernel instead."""
    kernel, shape = weights(3, 3, 3, 4), tf.concat([tf.shape(x)[:3], [3]], 0)
    if not spread:
        return tf.nn.conv2d_transpose(x, kernel, shape, 1, "SAME", dilations=2)
    wide = np.zeros((5, 5, 3, 4), np.float32)
    wide[::2, ::2] = kernel
    return tf.nn.conv2d_transpose(x, wide, shape, 1, "SAME")


def _there_and_back(x, stride):
    y = _conv(x, (3, 3), stride, "SAME")
    return tf.nn.conv2d_transpose(y, weights(3, 3, 4, 3), tf.shape(x), stride, "SAME")


def _batch_norm(x, op="FusedBatchNormV3", training=False, data_format="NHWC"):
    scale, offset, mean, variance = weights(4, 4)
    results = _op(
        op,
        x,
        scale,
        offset,
        mean,
        variance**2 + 0.5,
        epsilon=1e-3,
        is_training=training,
        data_format=data_format,
    )
    return list(results[:3]) if training else results[0]


CONVOLUTION = [
    *_both_formats("Conv2D SAME", partial(_conv, kernel=(3, 2), strides=1, padding="SAME")),
    *_both_formats("Conv2D strided", partial(_conv, kernel=(3, 4), strides=2, padding="SAME")),
    *_both_formats("depthwise", partial(_depthwise, stride=2)),
    Case("Conv2D VALID", partial(_conv, kernel=(3, 2), strides=[2, 3], padding="VALID"), IMAGE),
    Case("Conv2D 1x1 strided", partial(_conv, kernel=(1, 1), strides=2, padding="SAME"), IMAGE),
    Case(
        "Conv2D stride over kernel", partial(_conv, kernel=(2, 2), strides=4, padding="SAME"), IMAGE
    ),
    Case("Conv2D static", partial(_conv, kernel=(3, 3), strides=2, padding="SAME"), FIXED),
    Case("Conv2D dilated", lambda x: _conv(x, (3, 2), 1, "SAME", [2, 3]), IMAGE),
    Case("Conv2D dilated and strided", lambda x: _conv(x, (3, 3), 2, "SAME", 2), IMAGE),
    Case("Conv2D explicit", lambda x: _conv(x, (3, 3), 2, [[0, 0], [1, 2], [0, 3], [0, 0]]), IMAGE),
    Case(
        "Conv2D after Pad",
        lambda x: _conv(tf.pad(x, [[0, 0], [2, 1], [1, 0], [0, 0]]), (3, 3), 1, "SAME"),
        IMAGE,
    ),
    Case(
        "Conv2D with a free filter",
        lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"),
        IMAGE,
        Tensor("1 3 4 2"),
    ),
    Case(
        "Conv2D of patches",
        lambda x: [_conv(x, (8, 12), [8, 12], padding) for padding in ("VALID", "SAME")],
        Tensor("b 16 36 4"),
    ),
    Case(
        "Conv2D of patches and a rest", lambda x: _conv(x, (8, 8), 8, "SAME"), Tensor("b 16 36 4")
    ),
    Case("Conv2D read twice", lambda x: ((y := _conv(x, (1, 2), 1, "SAME")) * 2 + 1, y - 1), IMAGE),
    Case(
        "conv, bias and batch norm",
        lambda x: _batch_norm(tf.nn.conv2d(x, weights(3, 3, 4, 4), 1, "SAME") - weights(4)) / 3,
        IMAGE,
    ),
    Case("Conv1D", layer("Conv1D", 4, 3, strides=2, padding="same"), SEQUENCE),
    Case(
        "Conv1D causal",
        layer("Conv1D", 4, 2, dilation_rate=2, padding="causal", use_bias=False),
        SEQUENCE,
    ),
    Case("Conv2D layer", layer("Conv2D", 4, 3, use_bias=False), IMAGE),
    Case("Conv2D grouped", layer("Conv2D", 6, 3, groups=2, padding="same"), IMAGE),
    Case("Conv3D", layer("Conv3D", 3, 3, strides=2, padding="same"), VOLUME),
    Case("Conv3D without bias", layer("Conv3D", 3, 2, use_bias=False), VOLUME),
    Case("DepthwiseConv1D", layer("DepthwiseConv1D", 3), SEQUENCE),
    Case("depthwise dilated", layer("DepthwiseConv2D", 3, dilation_rate=2, padding="same"), IMAGE),
    Case("SeparableConv2D", layer("SeparableConv2D", 5, 3, strides=2, padding="same"), IMAGE),
    Case("atrous", lambda x: tf.nn.atrous_conv2d(x, weights(2, 3, 4, 2), 2, "VALID"), IMAGE),
    *_both_formats("transposed", partial(_transposed, kernel=3, stride=2, padding="SAME")),
    Case("transposed short", lambda x: _transposed(x, 4, 3, "SAME", 2), IMAGE),
    Case("transposed, stride over kernel", lambda x: _transposed(x, 1, 2, "SAME"), IMAGE),
    Case("transposed VALID", lambda x: _transposed(x, 3, 2, "VALID", 1), IMAGE),
    Case("transposed to the input's size", partial(_there_and_back, stride=2), IMAGE),
    Case("transposed by 3 to the input's size", partial(_there_and_back, stride=3), IMAGE),
    Case(
        "transposed grouped",
        _grouped_transposed,
        IMAGE,
        reference=lambda x: tf.concat([_grouped_transposed(x, [g]) for g in (0, 1)], 3),
    ),
    Case("Conv1DTranspose", layer("Conv1DTranspose", 3, 3, strides=2), SEQUENCE),
    Case(
        "Conv2DTranspose dilated",
        _dilated_transposed,
        IMAGE,
        reference=partial(_dilated_transposed, spread=True),
    ),
    Case("Conv3DTranspose", layer("Conv3DTranspose", 2, 3, strides=2, padding="same"), VOLUME),
]

POOLING = [
    *_both_formats("MaxPool", partial(tf.nn.max_pool2d, ksize=3, strides=2, padding="SAME")),
    *_both_formats("AvgPool", partial(tf.nn.avg_pool2d, ksize=3, strides=2, padding="SAME")),
    *(
        Case(
            f"{pool.__name__} {k} {s} {padding} on {x.dims}",
            partial(pool, ksize=k, strides=s, padding=padding),
            x,
        )
        for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        for k, s, padding, x in [
            (2, 2, "VALID", IMAGE),
            (4, 1, "SAME", IMAGE),
            (2, 2, "SAME", IMAGE),
            (2, 4, "SAME", IMAGE),
            (3, 2, "SAME", FIXED),
        ]
    ),
    Case(
        "MaxPool explicit",
        lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [2, 0], [0, 0]]),
        IMAGE,
    ),
    Case(
        "MaxPool of padded",
        lambda x: [
            tf.nn.max_pool2d(tf.pad(y, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")
            for y in (x - 1, tf.nn.relu(x))
        ],
        IMAGE,
    ),
    Case("MaxPoolV2", lambda x: _op("MaxPoolV2", x, [1, 2, 3, 1], [1, 1, 2, 1], "VALID"), IMAGE),
    Case("MaxPool3D", layer("MaxPooling3D", 3, 2, "same"), VOLUME),
    Case("AvgPool3D", layer("AveragePooling3D", 3, 2, "same"), VOLUME),
    Case(
        "1-D pooling",
        lambda x: (tf.nn.max_pool1d(x, 3, 2, "SAME"), tf.nn.avg_pool1d(x, 3, 1, "SAME")),
        SEQUENCE,
    ),
    Case(
        "dilated pooling",
        lambda x: [tf.nn.pool(x, [2, 2], kind, dilations=[2, 2]) for kind in ("MAX", "AVG")],
        IMAGE,
    ),
    Case("global pooling", layer("GlobalAveragePooling2D"), IMAGE),
    Case(
        "adaptive pooling",
        lambda x: tf.reduce_mean(tf.reshape(x, [-1, 2, 4, 2, 3, 4]), [2, 4]),
        FIXED,
    ),
    *(
        [Case(f"adaptive layer {n}", layer("AdaptiveAveragePooling2D", n), FIXED) for n in (2, 4)]
        if hasattr(keras.layers, "AdaptiveAveragePooling2D")
        else []
    ),
]


def _keras2_layer_norm(x):
    rows = tf.reshape(x, [1, -1, 8, 1])
    ones = tf.ones([tf.shape(rows)[1]])
    y = tf.compat.v1.nn.fused_batch_norm(rows, ones, ones * 0, data_format="NCHW")[0]
    return tf.reshape(y, tf.shape(x)) * weights(8)


def _moments_norm(x):
    mean, variance = tf.nn.moments(x, [2], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, *weights(2, 8), 1e-6)


def _plain_layer_norm(x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    return (x - mean) / tf.sqrt(
        tf.reduce_mean((x - mean) ** 2, -1, keepdims=True) + 1e-5
    ) * weights(8) + 1


NORMALIZATION = [
    *_both_formats("FusedBatchNormV3", _batch_norm),
    *(
        Case(op, partial(_batch_norm, op=op), IMAGE)
        for op in ("FusedBatchNorm", "FusedBatchNormV2")
    ),
    Case("batch statistics", partial(_batch_norm, training=True), IMAGE),
    Case("BatchNormalization", layer("BatchNormalization"), IMAGE),
    Case("LayerNormalization", layer("LayerNormalization"), SEQUENCE),
    Case("layer norm on an inner axis", layer("LayerNormalization", axis=1), FIXED),
    Case("layer norm on two axes", layer("LayerNormalization", axis=[2, 3]), FIXED),
    Case("layer norm of Keras 2", _keras2_layer_norm, SEQUENCE),
    Case("layer norm by moments", _moments_norm, SEQUENCE),
    Case("layer norm by division", _plain_layer_norm, Tensor("b h 8", seed=1)),
    Case("GroupNormalization", layer("GroupNormalization", 2), IMAGE),
    Case("RMSNormalization", layer("RMSNormalization"), SEQUENCE),
    Case("LRN", lambda x: tf.nn.lrn(x, 2, 1.5, 0.3, 0.75), IMAGE),
]


def _masked_twice(x, mask):
    """As keras-hub's text models attend: keys times queries, and a mask around the softmax."""
    heads = tf.transpose(tf.reshape(x, [-1, tf.shape(x)[1], 2, 4]), [0, 2, 1, 3])
    scores = tf.transpose((heads * 0.5) @ tf.transpose(tf.tanh(heads), [0, 1, 3, 2]), [0, 1, 3, 2])
    mask = mask[:, None] & (tf.range(tf.shape(x)[1]) > 0)[:, None]  # Row 0 sees nothing.
    return tf.where(mask, tf.nn.softmax(tf.where(mask, scores, -1e9)), 0) @ heads


def _lstm_cell(x, state, carry):
    gates = tf.split(x @ weights(8, 24) + state @ weights(6, 24) + weights(24), 4, 1)
    carry = tf.sigmoid(gates[1]) * carry + tf.sigmoid(gates[0]) * tf.tanh(gates[2])
    return tf.sigmoid(gates[3]) * tf.tanh(carry), carry


_attention = layer("MultiHeadAttention", 2, 4)
_causal = layer("MultiHeadAttention", 2, 4)

LINEAR = [
    Case("Dense", layer("Dense", 5), X),
    Case("Dense on a sequence", layer("Dense", 5, activation="gelu"), SEQUENCE),
    Case("Dense on an image", layer("Dense", 5, use_bias=False), IMAGE),
    Case(
        "MatMul transposed",
        lambda x, y: (tf.matmul(x, y, True), tf.matmul(x, y, False, True)),
        X,
        Y,
    ),
    Case(
        "heads that are tiled for each example",
        lambda x: tf.matmul(
            tf.concat([x, -x], 0),
            tf.tile(weights(2, 3, x.shape[2]), [tf.shape(x)[0], 1, 1]),
            transpose_b=True,
        ),
        SEQUENCE,
    ),
    Case("BatchMatMul", lambda x: _op("BatchMatMul", x, x, adj_y=True), SEQUENCE),
    Case(
        "BatchMatMulV2",
        lambda x, y: tf.matmul(x, y, adjoint_a=True) * 0.5 + y[:, :1],
        SEQUENCE,
        CUBE,
    ),
    Case(
        "BatchMatMulV3",
        lambda x: _op("BatchMatMulV3", x, weights(3, 1, 8, 2), Tout=tf.float32),
        SEQUENCE,
    ),
    Case("tensordot", lambda x: tf.tensordot(x, weights(6, 4, 2, 3), 2), FIXED),
    *(
        Case(
            f"Einsum {equation}", lambda *xs, e=equation: raw.Einsum(inputs=xs, equation=e), *inputs
        )
        for equation, *inputs in [
            ("bhc,bhw->bwc", SEQUENCE, CUBE),
            ("...c,...c->...", SEQUENCE, SEQUENCE),
            ("...hc,h...->...", SEQUENCE, Tensor("h b")),
            ("bi,j->jib", X, ROW),
            ("i,bi->b", ROW, X),
            ("bhw->wb", CUBE),
            ("bii->bi", Tensor("b h h")),
        ]
    ),
    Case(
        "Einsum with weights first",
        lambda x: tf.einsum("cde,bhc->bdhe", weights(8, 2, 3), x),
        SEQUENCE,
    ),
    Case(
        "attention",
        lambda x, m: _attention(x, x, attention_mask=m),
        SEQUENCE,
        Tensor("b h h", "bool", low=-1),
    ),
    Case("attention masked twice", _masked_twice, SEQUENCE, Tensor("b h h", "bool", low=-1)),
    Case("causal attention", lambda x: _causal(x, x, use_causal_mask=True), SEQUENCE),
    Case("LSTM cell", _lstm_cell, Tensor("b 8"), X, Y),
]

REDUCTION = [
    *(
        Case(
            f"{op} over {axes}",
            partial(
                lambda x, op, axes: _op(op, x, tf.constant(axes, tf.int32), keep_dims=axes == [-1]),
                op=op,
                axes=axes,
            ),
            x,
        )
        for op, x in [
            *((op, CUBE) for op in ("Sum", "Mean", "Max", "Min", "EuclideanNorm")),
            ("Prod", Tensor("b 2 3")),
            *((op, Tensor("b 2 3", "bool")) for op in ("All", "Any")),
        ]
        for axes in ([-1], [0, 2], [])
    ),
    Case("to a scalar", lambda x: (tf.reduce_mean(x), tf.nn.l2_loss(x)), CUBE),
    Case(
        "of integers",
        # Without the bounds, the mean's sum would need 64 bits, which TensorRT 8.6 lacks.
        lambda i: (
            tf.reduce_sum(i, 1),
            tf.reduce_mean(tf.clip_by_value(i, -9, 9), 1),
            tf.reduce_prod(i, 1),
        ),
        I,
    ),
    Case(
        "of large integers",
        lambda i: (tf.reduce_max(i, 1), tf.reduce_min(i, 0), tf.reduce_sum(i // 16, 1)),
        LARGE,
    ),
    Case(
        "of nothing",
        lambda x: [f(x[:, :0], 1) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_mean)],
        X,
    ),
    Case(
        "sums wrap",
        lambda i: (tf.reduce_sum(i, 1), tf.reduce_prod(i, 1)),
        Tensor("b 3", "int32", 2**29, BIG),
    ),
    Case("product over a free axis", lambda i: tf.reduce_prod(i, 0), I),
    Case(
        "of what may be nothing",
        lambda x: [f(x[:, 7:], 1) for f in (tf.reduce_sum, tf.reduce_max, tf.reduce_mean)],
        CUBE,
    ),
    Case("ArgMax ties", lambda x: (tf.argmax(x, -1), tf.argmax(x, 1, tf.int32)), TIES),
    Case("ArgMin ties", lambda x: (tf.argmin(x, -1), tf.argmin(x, 0, tf.int32)), TIES),
    Case("ArgMax of large integers", lambda i: tf.argmax(i + 2**30, 1), I),
    Case("TopKV2", lambda x: list(tf.math.top_k(x, 3)), CUBE),
    Case("TopKV2 ties", lambda x: list(tf.math.top_k(x, 3)), TIES),
    *(
        Case(f"Cumsum {e} {r}", partial(tf.cumsum, axis=-2, exclusive=e, reverse=r), CUBE)
        for e, r in itertools.product((False, True), repeat=2)
    ),
    Case("Cumsum int32", partial(tf.cumsum, axis=1), I),
    Case(
        "extremes that a float cannot hold",
        lambda i: (tf.reduce_max(i, 1), tf.reduce_min(i, 0), tf.argmax(i, 1), tf.argmin(i, 0)),
        Tensor("b 5", "int32", 2**30, 2**30 + 50),
    ),
]

SHAPING = [
    *each("Shape Size ZerosLike OnesLike", CUBE),
    Case("Rank", lambda x: tf.cast(raw.Rank(input=x), tf.float32) * x, CUBE),
    Case("ShapeN", lambda x, y: tf.shape_n([x, y], tf.int64), X, CUBE),
    Case(
        "shape arithmetic",
        lambda x: (
            (s := tf.shape(x) - 7) // 2,
            s % 3,
            -s * s,
            tf.maximum(s, 1),
            40 // tf.shape(x),
            s // -2,
        ),
        CUBE,
    ),
    Case(
        "BroadcastArgs",
        lambda x, y: tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y)),
        Tensor("b 1 w"),
        Tensor("h 1"),
    ),
    Case("DataFormatVecPermute", lambda x: raw.DataFormatVecPermute(x=tf.shape(x)), IMAGE),
    Case("Flatten", layer("Flatten"), FIXED),
    Case(
        "Reshape",
        lambda x: (tf.reshape(x, [-1, 2]), tf.reshape(x, [tf.shape(x)[1], -1, tf.shape(x)[0], 2])),
        IMAGE,
    ),
    Case("Reshape to an input", tf.reshape, CUBE, Sizes(lambda b, h, w: [w, b * h])),
    Case("Reshape to an input with -1", tf.reshape, CUBE, Sizes(lambda b, h, w: [-1, h])),
    Case("EnsureShape", lambda x: tf.ensure_shape(x, [None, 8, None]) * 2, Tensor("b 8 w")),
    Case(
        "squeeze and expand", lambda x: (tf.squeeze(tf.expand_dims(x, -2) + 1, 2), x[:, None]), CUBE
    ),
    Case("Squeeze without axes", lambda x: tf.squeeze(x) + 1, Tensor("1 6 1")),
    Case(
        "Transpose",
        lambda x: (tf.transpose(x, [2, 0, 1]), tf.transpose(x) + tf.transpose(x[0])[..., None]),
        CUBE,
    ),
    Case(
        "ConcatV2",
        lambda x, y: (tf.concat([x, y, x[..., :0]], -1), tf.concat([x, x], 0)),
        SEQUENCE,
        CUBE,
    ),
    Case("Pack", lambda x, y, p: (tf.stack([x, y], -1), tf.stack([p, ~p])), X, Y, P),
    Case("BroadcastTo", lambda x, y: tf.broadcast_to(x, tf.shape(y)), Tensor("h 1"), CUBE),
    Case("BroadcastTo an input", tf.broadcast_to, ROW, Sizes(lambda b, h, w: [h, 6], "int64")),
    Case("Tile", lambda x: (tf.tile(x, [2, 1, 3]), tf.tile(x[:1], [tf.shape(x)[1], 1, 1])), CUBE),
    Case("Fill", lambda x, s: (tf.fill(tf.shape(x), s), tf.fill(tf.shape(x), True)), CUBE, SCALAR),
    Case(
        "Range",
        lambda x: [
            tf.range(tf.shape(x)[1]),
            tf.range(tf.shape(x)[1], -3, -2),
            tf.range(6, tf.shape(x)[1]),
        ],
        CUBE,
    ),
    Case(
        "Range of floats", lambda x: tf.range(0.5, tf.cast(tf.shape(x)[1], tf.float32), 0.75), CUBE
    ),
    Case(
        "Range of whole floats",
        lambda x: tf.range(1.0, tf.cast(tf.shape(x)[1], tf.float32), 2.0),
        CUBE,
    ),
    Case("Range to an input", lambda n: tf.range(1, n), Sizes(lambda b, h, w: h)),
    Case(
        "a size that is also data",
        lambda x, n: x[:, :n] * tf.cast(n, tf.float32),
        CUBE,
        Sizes(lambda b, h, w: b),
    ),
    Case("Pad", lambda x, i, p: [tf.pad(t, [[1, 0], [2, 3]]) for t in (x, i, p)], X, I, P),
    Case(
        "PadV2",
        lambda x, i, s: [
            tf.pad(t, [[1, 0], [2, 3]], constant_values=v) for t, v in ((x, -1.5), (i, BIG), (x, s))
        ],
        X,
        I,
        SCALAR,
    ),
    Case(
        "Pad to a multiple", lambda x: tf.pad(x, [[0, 0], [0, -tf.shape(x)[1] % 4], [0, 0]]), CUBE
    ),
    Case("Pad by an input", tf.pad, X, Sizes(lambda b, h, w: [[0, b], [h, 1]])),
    *(
        Case(
            f"MirrorPad {mode}",
            partial(tf.pad, paddings=[[0, 0], [2, 5], [4, 0], [0, 1]], mode=mode),
            IMAGE,
        )
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    Case("ReverseV2", lambda x: tf.reverse(x, [0, -1]), CUBE),
    Case("SpaceToBatchND", lambda x: tf.space_to_batch(x, [3, 2], [[1, 0], [1, 1]]), FIXED),
    Case(
        "BatchToSpaceND",
        lambda x: tf.batch_to_space(tf.tile(x, [6, 1, 1, 1]), [2, 3], [[1, 0], [2, 1]]),
        IMAGE,
    ),
    Case("ConjugateTranspose", lambda x: raw.ConjugateTranspose(x=x, perm=[1, 0]), X),
    Case(
        "ExtractImagePatches",
        lambda x: [
            tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 3, 1], [1] * 4, p)
            for p in ("SAME", "VALID")
        ],
        IMAGE,
    ),
    Case(
        "overlapping patches",
        lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
        IMAGE,
    ),
    Case("SpaceToDepth", lambda x: tf.nn.space_to_depth(x, 2), FIXED),
    *_both_formats("DepthToSpace", partial(tf.nn.depth_to_space, block_size=2)),
]


def _zeros_outside(x, i):
    inside = (i >= 0) & (i < 5)
    return tf.where(inside[..., None], tf.gather(x, tf.where(inside, i, 0)), 0)


_table = variable(weights(5, 3))

INDEXING = [
    Case("StridedSlice", lambda x: (x[1:, 2:-1, ::2], x[-99:99, :-99], x[:, -3:]), CUBE),
    Case(
        "StridedSlice backward",
        lambda x: (x[::-1, 4:1:-2], x[:, 99:-99:-3], x[:, -99::-1], x[..., -2::-2]),
        CUBE,
    ),
    Case(
        "StridedSlice masks",
        lambda x: (x[None, ..., -1], x[1, None, :, 2], x[..., None], x[-1, -2, -3]),
        CUBE,
    ),
    Case(
        "StridedSlice by sizes",
        lambda x: (
            x[:, tf.shape(x)[0] - 4 :],
            x[:, :, tf.shape(x)[0] - 3],
            x[:, 3 - tf.shape(x)[0] :: -1],
        ),
        CUBE,
    ),
    Case("StridedSlice of other types", lambda i, p: (i[:, 1::2], p[1:, ::-1]), LONG, P),
    Case(
        "Slice",
        lambda x: (
            tf.slice(x, [1, 2, 0], [-1, 3, -1]),
            tf.slice(x, [0, tf.shape(x)[0], 1], [1, 1, 2]),
        ),
        CUBE,
    ),
    Case(
        "Slice by inputs",
        tf.slice,
        CUBE,
        Sizes(lambda b, h, w: [0, b, 1]),
        Sizes(lambda b, h, w: [-1, h - b, 2]),
    ),
    Case("Split", lambda x: tf.split(x, 2, -1) + tf.split(tf.tile(x, [1, 3, 1, 1]), 3, 1), IMAGE),
    Case("SplitV", lambda x: tf.split(x, [2, -1, 1], 1), CUBE),
    Case("Unpack", lambda x: tf.unstack(x, axis=-1), IMAGE),
    Case(
        "GatherV2",
        lambda x, i: (
            tf.gather(x, i, axis=-1),
            tf.gather(x, 2, axis=1),
            tf.gather(x, [3, 0], axis=2),
        ),
        CUBE,
        INDICES,
    ),
    Case(
        "GatherV2 batched",
        lambda x, i: [tf.gather(x, i, axis=a, batch_dims=1) for a in (1, 2)],
        IMAGE,
        INDICES,
    ),
    Case(
        "GatherV2 batched, with indices that repeat along the batch",
        lambda x: [
            tf.gather(
                x,
                tf.broadcast_to(i, [*tf.unstack(tf.shape(x))[:count], 2]),
                axis=axis,
                batch_dims=count,
            )
            for i in ([1, 0], tf.range(tf.shape(x)[1])[:, None] % 2 * [1, 0])
            for count, axis in ((2, 2), (2, 3))
        ],
        IMAGE,
    ),
    Case("GatherV2 out of range", tf.gather, Tensor("5 2"), OUTSIDE, reference=_zeros_outside),
    Case(
        "Gather",
        lambda x, i: raw.Gather(params=x, indices=i),
        Tensor("5 2", "int32", 0, 9),
        INDICES,
    ),
    Case(
        "ResourceGather",
        lambda i: tf.gather(_table(), i),
        OUTSIDE,
        reference=lambda i: _zeros_outside(_table(), i),
    ),
    Case("ResourceGatherNd", lambda i: _table().gather_nd(i[:, :1]), INDICES),
    Case("Embedding", layer("Embedding", 9, 4), Tensor("b h", "int64", 0, 9)),
    Case(
        "GatherNd",
        lambda x, i: (tf.gather_nd(x, i % 2), tf.gather_nd(x, i[:, :2] % 2)),
        CUBE,
        INDICES,
    ),
    Case(
        "GatherNd out of range",
        lambda x, i: tf.gather_nd(x, i[..., None]),
        Tensor("5 2"),
        OUTSIDE,
        reference=_zeros_outside,
    ),
    Case(
        "OneHot",
        lambda i: (tf.one_hot(i, 5), tf.one_hot(i, tf.shape(i)[0], 7, -1, axis=1)),
        OUTSIDE,
    ),
    Case(
        "MatrixBandPart",
        lambda x: [tf.linalg.band_part(x, *band) for band in ((-1, 0), (1, 2), (0, -1))],
        CUBE,
    ),
    Case(
        "diagonals",
        lambda x: (
            tf.linalg.diag_part(x),
            tf.linalg.diag(x[0]),
            tf.eye(tf.shape(x)[1], tf.shape(x)[2]),
        ),
        CUBE,
    ),
    Case("Bucketize", lambda x: raw.Bucketize(input=x, boundaries=[-1.5, 0.0, 0.5]), HALVES),
    Case(
        "searchsorted",
        lambda i, j: [
            tf.searchsorted(tf.add(i[:, :1], [-4, 0, 0, 3]), j, side) for side in ("left", "right")
        ],
        I,
        J,
    ),
    Case("Roll", lambda x: tf.roll(x, [-2, 15], [1, 2]), CUBE),
    Case("ReverseSequence", lambda x, i: tf.reverse_sequence(x, i[:, 0] + 1, 2, 0), CUBE, INDICES),
]


def _resize(x, op, size, **convention):
    return _op(op, x, size(tf.shape(x)[1:3]), **convention)


RESIZE = [
    *(
        Case(
            f"{op} {label} {convention} on {x.dims}",
            partial(_resize, op=op, size=size, **convention),
            x,
        )
        for op in ("ResizeBilinear", "ResizeNearestNeighbor")
        for convention in ({}, {"align_corners": True}, {"half_pixel_centers": True})
        for label, size, x in [
            ("to 14x3", lambda s: [14, 3], IMAGE),
            ("to 1x9", lambda s: [1, 9], FIXED),
            ("by 2 and 3", lambda s: s * [2, 3], IMAGE),
        ]
    ),
    Case(
        "resize by 1.5",
        lambda x: tf.image.resize(
            x, tf.cast(tf.cast(tf.shape(x)[1:3], tf.float32) * 1.5, tf.int32)
        ),
        IMAGE,
    ),
    Case("resize to an input", tf.image.resize, IMAGE, Sizes(lambda b, h, w: [w, h])),
    Case(
        "resize uint8",
        lambda x: (tf.image.resize(x, [4, 8], "nearest"), tf.image.resize(x, [4, 8]) / 255),
        BYTES,
    ),
    Case("UpSampling2D", layer("UpSampling2D", (2, 3)), IMAGE),
    Case(
        "pooled and upsampled",
        lambda x: keras.layers.UpSampling2D((2, 3))(tf.nn.max_pool2d(x, 2, 2, "VALID")),
        IMAGE,
    ),
    Case("UpSampling2D bilinear", layer("UpSampling2D", interpolation="bilinear"), FIXED),
]


def _detect(corners, scores, classes_share_boxes, **options):
    boxes = corners[:, :, None] if classes_share_boxes else tf.stack([corners, corners[:, ::-1]], 2)
    return list(tf.image.combined_non_max_suppression(boxes, scores, iou_threshold=0.2, **options))


DETECTION = [
    Case(
        f"CombinedNonMaxSuppression {label}",
        partial(_detect, **options),
        Tensor("b h 4", low=-0.2, high=1.2),
        Tensor("b h 2"),
    )
    for label, options in {
        "shared": {
            "classes_share_boxes": True,
            "max_output_size_per_class": 9,
            "max_total_size": 6,
            "score_threshold": 0.5,
        },
        "by class": {
            "classes_share_boxes": False,
            "max_output_size_per_class": 2,
            "max_total_size": 6,
            "pad_per_class": True,
            "clip_boxes": False,
        },
    }.items()
]

_fake = tf.quantization.fake_quant_with_min_max_vars
_fake_channels = tf.quantization.fake_quant_with_min_max_vars_per_channel
_RANGES = np.array([0.3, 0.5, 0.7], "float32")


def _clipped_between_convolutions(x, clip):
    """Each step is a power of two, so the order of the sums cannot change a rounding."""

    def grid(y):
        return _op("QuantizeAndDequantizeV2", y, -2.0, 127 / 64, range_given=True)

    y = clip(tf.nn.conv2d(grid(x), grid(weights(3, 3, 16, 16)), 1, "SAME"))
    return tf.nn.conv2d(grid(y), grid(weights(1, 1, 16, 16)), 1, "SAME")


QUANTIZATION = [
    *(
        Case(label, partial(_clipped_between_convolutions, clip=clip), Tensor("b 8 6 16"))
        for label, clip in {
            "ReLU6 before a grid": tf.nn.relu6,
            "clip before a grid": lambda y: tf.clip_by_value(y, -0.5, 0.75),
            "clip from 0 before a grid": lambda y: tf.clip_by_value(y, 0, 0.75),
            "minimum of ReLU before a grid": lambda y: tf.minimum(tf.nn.relu(y), 0.75),
        }.items()
    ),
    Case(
        "FakeQuantWithMinMaxArgs", lambda x: _op("FakeQuantWithMinMaxArgs", x, min=-0.3, max=1.5), X
    ),
    Case(
        "FakeQuantWithMinMaxVars",
        lambda x: (_fake(x, -1.0, 1.0, narrow_range=True), _fake(x, 0.2, 1.7, 4)),
        X,
    ),
    Case(
        "FakeQuant of weights",
        lambda x: tf.nn.conv2d(
            _fake(x, -1.5, 1.5, narrow_range=True),
            _fake_channels(weights(3, 3, 4, 3), -_RANGES, _RANGES, narrow_range=True),
            1,
            "SAME",
        ),
        IMAGE,
    ),
    Case("FakeQuant by channel", lambda x: _fake_channels(x[:, :3], -_RANGES, _RANGES * 2), X),
    Case(
        "QuantizeAndDequantizeV2",
        lambda x: [
            _op("QuantizeAndDequantizeV2", x, -1.5, 1.0, range_given=True, **a)
            for a in ({}, {"narrow_range": True}, {"num_bits": 4, "round_mode": "HALF_UP"})
        ],
        X,
    ),
    Case(
        "QuantizeAndDequantizeV3",
        lambda x: _op("QuantizeAndDequantizeV3", x, 0.0, 1.5, 8, signed_input=False),
        X,
    ),
    Case(
        "QuantizeAndDequantizeV4",
        lambda x: (
            x
            @ _op(
                "QuantizeAndDequantizeV4",
                weights(6, 3),
                _RANGES,
                _RANGES,
                narrow_range=True,
                axis=1,
            )
        ),
        X,
    ),
]

LOWEST = float(np.finfo(np.float32).min)
UNGUARDED = [
    Case(
        "bounded by infinity",
        lambda x: (tf.clip_by_value(x, 0, np.inf), _op("ClipByValue", x, -np.inf, 1.0)),
        Tensor("b 6", among=(0, 1, np.inf, -np.inf, 3e38, -3)),
    ),
]
"""The guard would leave these requests to the original ops, so they are run without it."""
INFINITY = [
    Case("masked with infinity", lambda p, x: tf.where(p, x * 2, -np.inf), P, X),
    Case("masked with the extremes", lambda p: tf.where(p, np.inf, -np.inf), P),
    Case("masked with the lowest", lambda p, x: tf.where(p, x * 2, LOWEST), P, X),
    Case("masked with nan", lambda p, x: tf.where(p, x * 2, np.nan), P, X),
    Case("masked halves", lambda p, x: tf.where(p, x, np.float16("-inf")), P, HALF),
    Case(
        "softmax of rows masked throughout",
        lambda x: tf.nn.softmax(tf.where(x[:, :1] > 0, x, -np.inf)),
        X,
    ),
    Case("filled with infinity", lambda x: tf.fill(tf.shape(x), np.inf), X),
    Case("joined to infinity", lambda x: tf.concat([x, tf.fill([3], -np.inf)], 0), ROW),
    Case("infinity of one element", lambda x: x + np.float32([[-np.inf]]), X),
    Case("infinity throughout a row", lambda x: x * np.full(6, np.inf, "float32"), X),
    Case("padded with infinity", lambda x: tf.pad(x, [[0, 1], [2, 0]], "CONSTANT", -np.inf), X),
    Case("one hot infinity", lambda i: tf.one_hot(i, 4, 0.0, -np.inf), INDICES),
    Case("compared with infinity", lambda x: (x == np.inf, x > -np.inf), SPECIAL),
    Case(
        "sizes filled with infinity", lambda s: tf.fill(s, -np.inf), Sizes(lambda b, h, w: (b, h))
    ),
    Case(
        "bytes masked with infinity",
        lambda x: tf.where(tf.cast(x, "float32") > 99, 1.0, np.inf),
        BYTES,
    ),
]

IDS = Tensor("b 6", "int32", among=(0, 2, 2, -1, 3, 0, 0))
ROWS = Tensor("b 6 3")


def _sparse(op, *count):
    def reduce(x, ids):
        ids = tf.cumsum(tf.reshape(ids, [-1]) * 0 + 1) // 9
        return _op(op, x, ids % 2, ids, *(n + tf.shape(x)[0] for n in count))

    return reduce


def _spectrum(x):
    z = tf.signal.rfft(x, [8])
    return tf.math.real(z), tf.math.imag(z), tf.abs(z)


def _bicubic(size, **attrs):
    return lambda x: _op("ResizeBicubic", x, size(*tf.unstack(tf.shape(x)[1:3])), **attrs)


SEGMENTS = [
    *(
        Case(op, partial(lambda op, x, i: _op(op, x, i, 5), op), ROWS, IDS)
        for op in (f"UnsortedSegment{kind}" for kind in ("Sum", "Max", "Min", "Prod"))
    ),
    Case("segments of integers", lambda x, i: tf.math.unsorted_segment_max(x, i, 5), I, IDS),
    Case("segment means", lambda x, i: tf.math.unsorted_segment_mean(x, i, 5), ROWS, IDS),
    *(
        Case(op, _sparse(op, 1), SEQUENCE, INDICES)
        for op in (f"SparseSegment{kind}WithNumSegments" for kind in ("Sum", "Mean", "SqrtN"))
    ),
    *(
        Case(op, partial(lambda op, x, i: _op(op, x, i[0] % 2, [0, 0, 2]), op), X, INDICES)
        for op in (f"SparseSegment{kind}" for kind in ("Sum", "Mean", "SqrtN"))
    ),
    Case(
        "segments beside infinity and nan",
        lambda x, i: tf.math.unsorted_segment_sum(x, i, 9),
        SPECIAL,
        Tensor("b 6", "int32", among=(0, 0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 2)),
    ),
]

SIGNALS = [
    Case("spectrum", _spectrum, SEQUENCE),
    Case("spectrum of a padded vector", _spectrum, ROW),
    Case("spectrum of odd length", lambda x: tf.abs(tf.signal.rfft(x, [5])), X),
    Case(
        "spectrogram",
        lambda x: tf.abs(tf.signal.stft(tf.reshape(x, [tf.shape(x)[0], -1]), 16, 4)),
        SEQUENCE,
    ),
    Case("bicubic", lambda x: tf.image.resize(x, [9, 7], "bicubic"), IMAGE),
    Case("bicubic of a fixed size", lambda x: tf.image.resize(x, [5, 14], "bicubic"), FIXED),
    Case("bicubic from the corner", _bicubic(lambda h, w: [2 * h, w - 2]), IMAGE),
    Case("bicubic between corners", _bicubic(lambda h, w: [h + 3, 1], align_corners=True), IMAGE),
]

RANKS = [
    Case("top k of large integers", lambda x: tf.math.top_k(x, 5), LARGE),
    Case("top k of tied integers", lambda x: tf.math.top_k(x, 5), Tensor("b h 5", "int64", 0, 3)),
    Case("top k by a size", lambda x: tf.math.top_k(x, tf.shape(x)[2] - 2), CUBE),
    Case(
        "argmax of Keras",
        lambda x: (keras.ops.argmax(x, 1), keras.ops.argmin(x, 1)),
        Tensor("b 3", among=(-0.0, 0.0, -1, 0.0, -0.0, 2, 0.0, -0.0, 0.0)),
    ),
    Case("top k by an input", tf.math.top_k, X, Sizes(lambda b, h, w: b)),
]

START = Tensor("3", "int32", among=(1, 99, -4))
OFFSETS = [
    Case(
        "update at an offset",
        lambda x, s: xla.dynamic_update_slice(x, x[:1, :3, 2:], s),
        SEQUENCE,
        START,
    ),
    Case(
        "update of a cache",
        lambda x, s: keras.ops.slice_update(x, [0, s[0] + 2, 0], -x[:, :1]),
        SEQUENCE,
        START,
    ),
    Case(
        "update at a fixed place", lambda p, q: xla.dynamic_update_slice(p, q[:, :2], [0, 5]), P, Q
    ),
    Case("slice at an offset", lambda x, s: xla.dynamic_slice(x, s, [1, 3, 4]), SEQUENCE, START),
    Case("slice at a fixed place", lambda x: xla.dynamic_slice(x, [9, 1], [2, 3]), X),
]

PLACES = Tensor("b 2", "int32", 0, 2)


def unpooled(x):
    y, places = tf.nn.max_pool_with_argmax(x, 2, 2, "SAME", include_batch_in_index=True)
    flat = tf.scatter_nd(tf.reshape(places, [-1, 1]), tf.reshape(y, [-1]), [tf.size(x, tf.int64)])
    return tf.reshape(flat, tf.shape(x))


def cropped(x, boxes, size, method="bilinear"):
    images = tf.range(tf.shape(boxes)[0]) % 2
    return tf.image.crop_and_resize(x, boxes, images, size, method, extrapolation_value=7)


BOXES = Tensor("h 4", low=-0.2, high=1.2)
SCATTERS = [
    Case("repeated indices", lambda i, x: tf.scatter_nd(i, x, [2, 3, 6]), PLACES, X),
    Case("fixed indices", lambda i: tf.scatter_nd([[3], [0]], i[:2], [5, 6]), I),
    Case("update", lambda x: tf.tensor_scatter_nd_update(x, [[1, 2], [0, 5]], x[0, :2] * 9), X),
    Case("update rows", lambda x, i: tf.tensor_scatter_nd_update(x, i[:1, :1], -x[:1]), X, PLACES),
    *each(
        "TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin",
        SEQUENCE,
        PLACES,
        Tensor("b 8"),
    ),
    Case("unpooling", unpooled, IMAGE),
    Case(
        "argmax of ties",
        lambda x: tuple(tf.nn.max_pool_with_argmax(x[..., None], 3, 2, "SAME")),
        TIES,
    ),
    Case("argmax", lambda x: tuple(tf.nn.max_pool_with_argmax(x, (2, 3), (1, 2), "VALID")), IMAGE),
    Case("crops", partial(cropped, size=[3, 4]), IMAGE, BOXES),
    Case("one pixel", partial(cropped, size=[1, 2], method="nearest"), BYTES, BOXES),
    Case("Cumprod", lambda x: tf.math.cumprod(x, 1), X),
    Case("Cumprod back", lambda x: tf.math.cumprod(x, 1, exclusive=True, reverse=True), SEQUENCE),
    Case(
        "sparse matrix",
        lambda x: tf.sparse.sparse_dense_matmul(
            tf.SparseTensor([[0, 1], [0, 1], [2, 5]], [1.0, 2.0, 3.0], [4, 6]), x, adjoint_b=True
        ),
        X,
    ),
]


def gradient(name, function, x):
    scale = 1024 if x is WIDE else 1  # One rounding of a large angle would move its cosine.

    def call(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(function(x) / scale) * scale
        return tape.gradient(y, x)

    return Case(f"gradient of {name}", call, x)


_NORM = list(1 + weights(4, 4) ** 2)
GRADIENTS = [
    *(gradient(op, partial(_op, op), WIDE) for op in ("Relu", "Relu6", "LeakyRelu", "Softplus")),
    *(gradient(op, partial(_op, op), X) for op in ("Elu", "Selu", "Sigmoid", "Tanh", "Softmax")),
    *(gradient(op, partial(_op, op), POSITIVE) for op in ("Sqrt", "Rsqrt", "Reciprocal")),
    *each("EluGrad SeluGrad", X, Y),
    gradient("max pool", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), IMAGE),
    gradient("cut max pool", lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"), IMAGE),
    gradient("average pool", lambda x: tf.nn.avg_pool2d(x, (3, 2), (2, 3), "SAME"), IMAGE),
    gradient("convolution", lambda x: tf.nn.conv2d(x, weights(3, 3, 4, 2), 2, "SAME"), IMAGE),
    gradient(
        "depthwise",
        lambda x: tf.nn.depthwise_conv2d(x, weights(3, 3, 4, 2), [1] * 4, "SAME"),
        IMAGE,
    ),
    gradient("a norm", lambda x: (x - tf.reduce_mean(x, [1, 2], True)) * weights(1, 4)[0], IMAGE),
    gradient("a class", lambda x: tf.reduce_max(tf.concat([x, x * x], 1), 1)[:, 2], SEQUENCE),
    gradient("a mean", lambda x: tf.reduce_mean(x, [1, 2]), IMAGE),
    gradient(
        "a batch norm", lambda x: _op("FusedBatchNormV3", x, *_NORM, is_training=False)[0], IMAGE
    ),
    *(
        Case(op, lambda x, op=op: _op(op, tf.sin(x), x, *_NORM[1:], is_training=False)[:3], IMAGE)
        for op in ("FusedBatchNormGrad", "FusedBatchNormGradV2")
    ),
    Case("stitch", lambda x: tf.dynamic_stitch([[0, 1, 2], 1], [x[0, :3], x[1, 0]]), X),
]

_WRITTEN = {
    "unary": UNARY,
    "binary": BINARY,
    "integer": INTEGER,
    "convolution": CONVOLUTION,
    "pooling": POOLING,
    "normalization": NORMALIZATION,
    "linear": LINEAR,
    "reduction": REDUCTION,
    "shaping": SHAPING,
    "indexing": INDEXING,
    "resize": RESIZE,
    "detection": DETECTION,
    "quantization": QUANTIZATION,
    "infinity": INFINITY,
    "unguarded": UNGUARDED,
    "segments": SEGMENTS,
    "signals": SIGNALS,
    "ranks": RANKS,
    "offsets": OFFSETS,
    "scatters": SCATTERS,
    "gradients": GRADIENTS,
    "loops": loops.LOOPS,
    "recurrent": loops.RECURRENT,
}
# `build()` runs the original ops, so those that TensorFlow can run only on a GPU stand apart.
FAMILIES = {name: [c for c in cases if not c.gpu_only] for name, cases in _WRITTEN.items()}
FAMILIES["gpu-only"] = [case for cases in _WRITTEN.values() for case in cases if case.gpu_only]
FAMILIES["cudnn"] = loops.CUDNN
