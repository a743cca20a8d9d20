"""Describe ONNX ops for the lowering: their kinds, and the types of their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tftrt_ext.lowering.builder.value import Unsupported, Value
from tftrt_ext.lowering.dims import Dim

OPSET = 17
IR_VERSION = 8

PORT = "Port"
"""A pseudo-op: a further result of its operand's node."""
PARAMETER = "Parameter"
"""A pseudo-op: an input of a loop's body."""
BATCH_GATHER = "BatchGather"
"""A pseudo-op that only proofs see: `x[i, index[i]]` for each row i, or zeros if out of range."""


class BatchGather(NamedTuple):
    """Mark a value as `BATCH_GATHER` spelled out, as its hint."""

    source: Value
    indices: Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PREDICATES = _names("And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor")
ELEMENTWISE = PREDICATES | _names(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh Cast Ceil Clip Cos Cosh Div Elu Erf Exp Floor
    HardSigmoid HardSwish LeakyRelu Log Max Min Mul Neg Pow Reciprocal Relu Round Selu Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh Where"""
)
RESHAPES = _names("Reshape Squeeze Unsqueeze")

ON_HOST = RESHAPES | _names(
    """Abs Add And Cast Ceil Concat Div Equal Expand Floor Gather Greater GreaterOrEqual Less
    LessOrEqual Max Min Mul Neg Not Or ReduceMax ReduceMin ReduceProd ReduceSum Round Slice Sqrt
    Sub Transpose Where Xor"""
)
"""The ops that TensorRT can apply to shape tensors."""
MAX_HOST_ELEMENTS = 64
MAX_RANK = 8

SHAPE_OPERANDS: Mapping[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
"""The operands whose values decide the shape of the result."""

DATA_DEPENDENT = _names("Compress NonMaxSuppression NonZero Unique")

NUMPY: Mapping[str, Any] = {
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}
"""Elementwise ops that are folded when a rule applies them to constants."""


def type_code(dtype: str) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def type_name(code: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def infer(
    op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any]
) -> tuple[str, list[Dim | None]]:
    """Return the type and shape of an op's one result, by ONNX's own inference."""
    if op in DATA_DEPENDENT:
        raise Unsupported(f"the size of the result of {op} depends on data")
    labels: dict[Dim, str] = {}
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    types, data = {}, {}
    for name, value in zip(names, inputs, strict=True):
        if value is None:
            continue
        shape = [
            dim if isinstance(dim, int) else labels.setdefault(dim, f"d{len(labels)}")
            for dim in value.shape
        ]
        types[name] = onnx.helper.make_tensor_type_proto(type_code(value.dtype), shape)
        if value.const is not None and value.const.size <= MAX_HOST_ELEMENTS:
            data[name] = onnx.numpy_helper.from_array(value.const, name)
    try:
        schema = onnx.defs.get_schema(op, OPSET)
        node = onnx.helper.make_node(op, names, ["y"], **attrs)
        result = onnx.shape_inference.infer_node_outputs(schema, node, types, data)["y"].tensor_type
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise Unsupported(f"ONNX opset {OPSET} refuses this {op}: {error}") from error
    if not result.HasField("shape"):
        raise Unsupported(f"the rank of the result of {op} is unknown")
    dims = {label: dim for dim, label in labels.items()}
    return type_name(result.elem_type), [
        dim.dim_value if dim.HasField("dim_value") else dims.get(dim.dim_param)
        for dim in result.shape.dim
    ]
