"""Lower functions of one tensor: mathematics, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tftrt_ext.lowering.builder import arrays, layout
from tftrt_ext.lowering.builder.arrays import where
from tftrt_ext.lowering.builder.builder import Builder
from tftrt_ext.lowering.builder.sizes import floor_divide
from tftrt_ext.lowering.builder.value import FLOATS, NUMBERS, Unsupported, Value
from tftrt_ext.lowering.fusion import Erfc
from tftrt_ext.lowering.registry import lowers


def _same_as(onnx_op: str, *op_types: str) -> None:
    @lowers(*op_types or [onnx_op], dtypes=FLOATS)
    def rule(graph: Builder, x: Value) -> Value:
        return graph.op(onnx_op, x)


for _op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"):
    _same_as(_op)
for _op in ("Ceil", "Elu", "Exp", "Floor", "Log", "Sigmoid", "Softsign", "Sqrt"):
    _same_as(_op)
_same_as("Reciprocal", "Reciprocal", "Inv")


@lowers("Identity", "Snapshot", "StopGradient")
def identity(graph: Builder, x: Value, *, stands_for: str | None = None) -> Value:
    if stands_for:
        x.add_alias(stands_for)
    return x


@lowers("PreventGradient")
def prevent_gradient(graph: Builder, x: Value, *, message: str) -> Value:
    return x


@lowers("IdentityN")
def identity_n(graph: Builder, values: Sequence[Value]) -> Sequence[Value]:
    return values


@lowers("Cast")
def cast(graph: Builder, x: Value, *, DstT: str, Truncate: bool) -> Value:
    """Floats round toward zero, and integers wrap."""
    if Truncate and x.dtype != DstT == "float16":
        raise Unsupported("a cast that truncates the mantissa is not expressible")
    if DstT != "uint8":
        return arrays.cast(x, DstT)
    whole = arrays.cast(x, "int32")
    return arrays.cast(whole - floor_divide(whole, graph.constant(256, "int32")) * 256, "float32")


@lowers("Abs", dtypes=NUMBERS)
def absolute(graph: Builder, x: Value) -> Value:
    return abs(x) if x.dtype in FLOATS else graph.op("Max", x, -x)


@lowers("Neg", dtypes=NUMBERS)
def negative(graph: Builder, x: Value) -> Value:
    return -x if x.items is None else graph.shapes.tensor(-x.items, x.dtype)


@lowers("Sign", dtypes=NUMBERS)
def sign(graph: Builder, x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


@lowers("Round", "Rint", dtypes=NUMBERS)
def round_to_even(graph: Builder, x: Value) -> Value:
    return graph.op("Round", x) if x.dtype in FLOATS else x


@lowers("Square", dtypes=NUMBERS)
def square(graph: Builder, x: Value) -> Value:
    return x * x


@lowers("Rsqrt", dtypes=FLOATS)
def rsqrt(graph: Builder, x: Value) -> Value:
    return graph.op("Reciprocal", graph.op("Sqrt", x))


@lowers("IsNan", dtypes=FLOATS)
def is_nan(graph: Builder, x: Value) -> Value:
    return graph.op("IsNaN", x)


@lowers("IsInf", dtypes=FLOATS)
def is_inf(graph: Builder, x: Value) -> Value:
    return graph.op("IsInf", arrays.cast(x, "float32"))


@lowers("IsFinite", dtypes=FLOATS)
def is_finite(graph: Builder, x: Value) -> Value:
    return ~(is_nan(graph, x) | is_inf(graph, x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, whose constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@lowers("Log1p", dtypes=FLOATS)
def log1p(graph: Builder, x: Value) -> Value:
    """Keeps its relative accuracy near 0."""
    s = x / (x + 2)  # log(1 + x) = 2 atanh(s)
    series = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9, 11)])
    return where(abs(x) < 0.4, series, graph.op("Log", x + 1))


@lowers("Expm1", dtypes=FLOATS)
def expm1(graph: Builder, x: Value) -> Value:
    """Keeps its relative accuracy near 0."""
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
    return where(abs(x) < 0.4, series, graph.op("Exp", x) - 1)


@lowers("Erf", dtypes=FLOATS)
def erf(graph: Builder, x: Value) -> Value:
    # TensorRT takes what is only near a GELU for one. The signs hide it; a true one is recognised.
    return -graph.op("Erf", -x)


@lowers("Erfc", dtypes=FLOATS)
def erfc(graph: Builder, x: Value) -> Value:
    """Keeps its relative accuracy in the tail. Within a GELU it becomes `Erf`."""

    def apply(z: Value) -> Value:
        # 1 - erf(z) cancels for large z, where Laplace's continued fraction converges fast.
        far = graph.op("Max", z, 1.5)
        fraction = far
        for n in range(24, 0, -1):
            fraction = far + (n / 2) / fraction
        tail = graph.op("Exp", -(far * far)) / (fraction * math.sqrt(math.pi))
        result = where(z > 1.5, tail, 1 - graph.op("Erf", z))
        graph.hints[result] = Erfc(z)
        return result

    return layout.elementwise([x], apply)


@lowers("Relu", dtypes=NUMBERS)
def relu(graph: Builder, x: Value) -> Value:
    return graph.op("Relu", x) if x.dtype in FLOATS else graph.op("Max", x, 0)


@lowers("Relu6", dtypes=NUMBERS)
def relu6(graph: Builder, x: Value) -> Value:
    return graph.op("Clip", x, 0, 6) if x.dtype in FLOATS else arrays.clamp(x, 0, 6)


@lowers("LeakyRelu", dtypes=FLOATS)
def leaky_relu(graph: Builder, x: Value, *, alpha: float) -> Value:
    return graph.op("LeakyRelu", x, alpha=alpha)


@lowers("Selu", dtypes=FLOATS)
def selu(graph: Builder, x: Value) -> Value:
    # TensorRT's defaults for these have only five digits.
    return graph.op("Selu", x, alpha=1.6732632423543772, gamma=1.0507009873554805)


class _Softplus(NamedTuple):
    """Mark a value as softplus(argument), as its hint."""

    argument: Value


@lowers("Softplus", dtypes=FLOATS)
def softplus(graph: Builder, x: Value) -> Value:
    """Neither overflows for large inputs nor rounds small results to 0."""
    result = graph.op("Relu", x) + log1p(graph, graph.op("Exp", -abs(x)))
    graph.hints[result] = _Softplus(x)
    return result


@lowers("Tanh", dtypes=FLOATS)
def tanh(graph: Builder, x: Value) -> Value:
    if not isinstance(hint := graph.hints.get(x), _Softplus):
        return graph.op("Tanh", x)
    # Mish's gate is (1 - q^2) / (1 + q^2) for q = 1 - sigmoid(x). Written so, it needs no FP32.
    s = graph.op("Sigmoid", hint.argument)
    return s * (2 - s) / (1 - (1 - s) * (s - 1))


@lowers("Softmax", dtypes=FLOATS)
def softmax(graph: Builder, x: Value) -> Value:
    if heads := layout.unmerged(x):
        return layout.reshape(softmax(graph, heads), x.shape)
    return _over_rows("Softmax", x)


@lowers("LogSoftmax", dtypes=FLOATS)
def log_softmax(graph: Builder, x: Value) -> Value:
    return _over_rows("LogSoftmax", x)


def _over_rows(op: str, x: Value) -> Value:
    """Apply an op along the last axis, on at least the two axes that TensorRT needs."""
    rows = layout.unsqueeze(x, 0) if x.rank == 1 else x
    y = x.graph.add(op, [rows], rows.shape, axis=rows.rank - 1)
    return layout.squeeze(y, [0]) if x.rank == 1 else y
