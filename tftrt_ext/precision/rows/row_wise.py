"""Find the nodes that compute each row from that row alone, and give them other rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import (
    COMPARISONS,
    Ops,
    constant,
    made_by,
    op_types,
    operand,
    rank_of,
    reduces_last_axis,
    weights_of,
)

Leading = Sequence[int | ir.SymbolicDim]
"""These are a tensor's dimensions, less the last."""

_ELEMENTWISE = COMPARISONS | op_types(
    "Abs Add Cast Clip Div Elu Erf Exp HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mul "
    "Neg Pow Reciprocal Relu Selu Sigmoid Softplus Softsign Sqrt Sub Tanh Where"
)
_PAIR = ("QuantizeLinear", "DequantizeLinear")
_ALONG_AXIS = ("LayerNormalization", "LogSoftmax", "Softmax")
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceSum")


def leading(value: ir.Value) -> Leading | None:
    """Return the dimensions that number a tensor's rows, if each has a size or a name."""
    dims = list(value.shape or ())
    is_named = all(isinstance(dim, int) or dim.value is not None for dim in dims[:-1])
    return dims[:-1] if len(dims) > 1 and is_named and isinstance(dims[-1], int) else None


def row_operands(node: ir.Node) -> list[int]:
    """Return the places of the operands that hold the rows, or none if the node mixes rows."""
    op, rows = node.op_type, leading(node.outputs[0])
    if rows is None or len(node.outputs) > 1:
        return []
    if op == "MatMul":
        is_row_wise = weights_of(node) is not None and rank_of(operand(node, 1)) == 2
    elif op in _ALONG_AXIS:
        is_row_wise = node.attributes.get_int("axis", -1) in (-1, len(rows))
    elif op in _REDUCTIONS:
        is_row_wise = reduces_last_axis(node)
    elif op in _PAIR:
        is_row_wise = rank_of(operand(node, 1)) == 0
    else:
        is_row_wise = op in _ELEMENTWISE
    if not is_row_wise:
        return []
    operands = node.inputs[:1] if op == "MatMul" else node.inputs
    found = {i: x for i, x in enumerate(operands) if x is not None and not _is_one_row(x)}
    return list(found) if all(leading(x) == rows for x in found.values()) else []


def _is_one_row(value: ir.Value) -> bool:
    if (array := constant(value)) is not None:
        return set(array.shape[:-1]) <= {1}
    return value.shape is not None and len(value.shape) <= 1


def set_rows(node: ir.Node, ops: Ops, rows: Leading) -> None:
    """Make a row-wise node's attributes, constants and output suit other leading dimensions."""
    if node.op_type in _ALONG_AXIS:
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
    elif "axes" in node.attributes:
        node.attributes["axes"] = ir.AttrInt64s("axes", [-1])
    elif node.op_type in _REDUCTIONS:
        node.replace_input_with(1, ops.constant(np.array([-1]), None))
    for index, value in enumerate(node.inputs if node.op_type != "MatMul" else ()):
        if value is not None and (array := constant(value)) is not None and array.ndim > 1:
            node.replace_input_with(index, ops.constant(array.ravel(), None))
    with_rows(node.outputs[0], rows, node.outputs[0])


def with_rows(value: ir.Value, rows: Leading, like: ir.Value) -> ir.Value:
    assert like.shape is not None
    value.shape = ir.Shape([*rows, like.shape[-1]])
    return value


def rearranged(
    value: ir.Value, ops: Ops, rows: Leading, rearrange: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Rearrange a tensor's rows, ahead of any Q/DQ pair, which must stay next to its layer."""
    second = made_by(value, "DequantizeLinear")
    first = second and made_by(operand(second, 0), "QuantizeLinear")
    if not (second and first and row_operands(second) and row_operands(first)):
        return with_rows(rearrange(value), rows, value)
    result = with_rows(rearrange(operand(first, 0)), rows, value)
    for node in (first, second):
        result = with_rows(ops.like(node, result), rows, value)
    return result
