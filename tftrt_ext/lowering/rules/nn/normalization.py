"""Lower normalization ops. Keras 3 exports plain arithmetic instead, which fusion.py recognises."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tftrt_ext.lowering import dims, fusion
from tftrt_ext.lowering.builder import arrays, layout
from tftrt_ext.lowering.builder.builder import Builder
from tftrt_ext.lowering.builder.value import FLOATS, Unsupported, Value
from tftrt_ext.lowering.registry import lowers
from tftrt_ext.lowering.rules.nn.windows import Format


@lowers("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", dtypes=FLOATS)
def fused_batch_norm(
    graph: Builder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
    exponential_avg_factor: float = 1.0,
) -> Sequence[Value]:
    """Also in training mode, which is how Keras 2 exports layer normalization."""
    # The gradient reads the last one, but uses it only in training.
    if any(graph.ports_read[3 : None if is_training else 5]):
        raise Unsupported("its scratch outputs are read, and their contents depend on the device")
    axis = Format.named(data_format).order[1]
    graph.require_equal([x.shape[axis]], scale.shape, offset.shape)
    statistics = [mean, variance]
    y = None
    if is_training:
        wide = arrays.cast(x, "float32")
        others = [a for a in range(x.rank) if a != axis]
        centre = arrays.reduce("ReduceMean", wide, others, keep_dims=True)
        spread = arrays.reduce("ReduceMean", (wide - centre) * (wide - centre), others)
        count = dims.product(x.shape[a] for a in others)
        unbiased = spread * (graph.shapes.tensor(count, "float32") / dims.maximum(count - 1, 1))
        mean, variance = layout.squeeze(centre, others), spread
        rate = exponential_avg_factor
        statistics = [
            new if rate == 1 else old * (1 - rate) + new * rate
            for old, new in zip(statistics, (mean, unbiased), strict=True)
        ]
        if axis == 1 and x.shape[0] == 1 and isinstance(count, int) and count > 1:
            rows = layout.reshape(wide, [x.shape[1], count])
            y = layout.reshape(
                fusion.layer_norm(rows, [1], np.ones(()), np.zeros(()), epsilon), x.shape
            )
            y = y * _spread(scale, axis, x.rank) + _spread(offset, axis, x.rank)
    if y is None:
        gain = scale * graph.op("Reciprocal", graph.op("Sqrt", variance + epsilon))
        gain, bias = (arrays.along(v, axis, x.rank) for v in (gain, offset - mean * gain))
        y = arrays.cast(x, "float32") * gain + bias
    scratch = [mean, variance, graph.constant(0, "float32")]
    return [arrays.cast(y, x.dtype), *statistics, *scratch][: len(graph.ports_read)]


@lowers("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3", dtypes=FLOATS)
def fused_batch_norm_gradient(
    graph: Builder,
    slope: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    scratch: Value | None = None,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> Sequence[Value | None]:
    """Not in training mode."""
    if is_training or any(graph.ports_read[3:]):
        raise Unsupported("it is in training mode, or its scratch outputs are read")
    axis = Format.named(data_format).order[1]
    graph.require_equal(slope.shape, x.shape)
    graph.require_equal([x.shape[axis]], scale.shape, mean.shape, variance.shape)
    wide, others = arrays.cast(slope, "float32"), [a for a in range(x.rank) if a != axis]
    inverse = graph.op("Reciprocal", graph.op("Sqrt", variance + epsilon))
    centred = arrays.cast(x, "float32") - arrays.along(mean, axis, x.rank)
    return [
        arrays.cast(wide * arrays.along(scale * inverse, axis, x.rank), x.dtype),
        arrays.reduce("ReduceSum", wide * centred, others) * inverse,
        arrays.reduce("ReduceSum", wide, others),
        *[None] * 2,
    ]


def _spread(vector: Value, axis: int, rank: int) -> Value:
    filled = vector.op == "Expand" and vector.operand().rank == 0
    return vector.operand() if filled else arrays.along(vector, axis, rank)


@lowers("LRN", dtypes=FLOATS)
def local_response_norm(
    graph: Builder, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    # TensorRT's own layer limits the radius and the coefficients.
    squares = arrays.pad(x * x, [(0, 0)] * 3 + [(depth_radius, depth_radius)])
    shifted = [arrays.window(squares, {3: (i, x.shape[3])}) for i in range(2 * depth_radius + 1)]
    return x * graph.op("Pow", functools.reduce(operator.add, shifted) * alpha + bias, -beta)
