"""Rewrite ops so that TensorRT 8.6 picks its fast FP16 kernels. These passes follow the pins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter

from tftrt_ext.precision import passes
from tftrt_ext.precision.editing import (
    COMPARISONS,
    FLOAT,
    INT32,
    REARRANGEMENTS,
    Editor,
    constant,
    made_by,
    nodes_of,
    only_consumer,
    operand,
    operands,
    scalar,
)
from tftrt_ext.precision.fp16 import fp32_rules
from tftrt_ext.precision.pass_options import PassOptions

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_LARGE_LAYER = 2**19
"""After fewer multiply-adds, a GELU's own kernel costs too little to be worth an approximation."""
_HEADS_FIRST = [1, 0, 2, 3]
_SELECTIONS = COMPARISONS | REARRANGEMENTS | {"ReduceMax", "ReduceMin"}


def release_selections(model: ir.Model, options: PassOptions) -> bool:
    """Unpin the nodes that only compare or move FP16 results, as an argmax does.

    They are exact in FP16 too, and one FP32 node can take a whole region with it.
    """
    was_changed = False
    for node in nodes_of(model, *_SELECTIONS):
        sources = [value.producer() for value in operands(node) if value.dtype == FLOAT]
        is_free = all(
            s and s.op_type != "Constant" and not fp32_rules.any_pinned(s) for s in sources
        )
        if is_free and node.metadata_props.get(fp32_rules.PIN) == fp32_rules.FOR_A_COMPARISON:
            del node.metadata_props[fp32_rules.PIN]
            was_changed = True
    return was_changed


def approximate_gelus(model: ir.Model, options: PassOptions) -> bool:
    """Use GELU's tanh approximation, within 0.0005, since 8.6 fuses only that into a MatMul."""
    editor, was_changed = Editor(model, in_place=True), False
    for erf in nodes_of(model, "Erf") if options.approximates else ():
        if (last := _end_of_gelu(erf)) is None:
            continue
        ops, x = editor.before(last), operand(operand(erf, 0).producer() or erf, 0)
        inner = ops.Mul(ops.Add(x, ops.Mul(ops.Pow(x, 3.0), _CUBIC)), _SLOPE)
        ops.redefine("Mul", x, ops.Mul(ops.Add(ops.Tanh(inner), 1.0), 0.5))
        was_changed = True
    return was_changed


def _end_of_gelu(erf: ir.Node) -> ir.Node | None:
    """Find the last node of x * (erf(x / sqrt(2)) + 1) * 0.5, after a large dense layer."""
    first = made_by(operand(erf, 0), "Div")
    plus = only_consumer(erf.outputs[0], "Add")
    gated = plus and only_consumer(plus.outputs[0], "Mul")
    last = gated and only_consumer(gated.outputs[0], "Mul")
    if not (first and plus and gated and last) or fp32_rules.any_pinned(
        first, erf, plus, gated, last
    ):
        return None
    x, numbers = operand(first, 0), [scalar(operand(node, 1)) for node in (first, plus, last)]
    if operand(gated, 0) is not x or not np.allclose(numbers, [math.sqrt(2), 1, 0.5], rtol=1e-6):
        return None
    matmul = made_by(operand(bias, 0) if (bias := made_by(x, "Add")) else x, "MatMul")
    weights = constant(operand(matmul, 1)) if matmul and not fp32_rules.any_pinned(matmul) else None
    is_large = weights is not None and weights.size * _least_rows(x) >= _LARGE_LAYER
    return last if is_large and x.dtype == FLOAT else None


def _least_rows(x: ir.Value) -> int:
    """Count a dynamic dimension as 1. A tensor that was flattened has its rows from before."""
    while step := made_by(x, "Add", "MatMul"):
        x = operand(step, 0)
        if step.op_type == "MatMul":
            break
    shapes = [x.shape or ()]
    while step := made_by(x, "DequantizeLinear", "Mul", "QuantizeLinear", "Reshape"):
        shapes.append((x := operand(step, 0)).shape or ())
    return max(math.prod(n for n in tuple(shape)[:-1] if isinstance(n, int)) for shape in shapes)


def count_without_a_loop(model: ir.Model, options: PassOptions) -> bool:
    """Turn a text's running count, as for RoBERTa's positions, into a masked sum.

    8.6 runs CumSum as a loop, with kernels for each position. The sum is quadratic in the length,
    as the model's attention is anyway.
    """
    editor, was_changed = Editor(model, in_place=True), False
    squares = [tuple(node.outputs[0].shape or ())[-2:] for node in nodes_of(model, "Softmax")]
    for node in nodes_of(model, "CumSum"):
        x, shape = operand(node, 0), tuple(operand(node, 0).shape or ())
        is_forward = not any(node.attributes.get_int(name, 0) for name in ("exclusive", "reverse"))
        is_text = x.dtype == INT32 and len(shape) == 2 and scalar(operand(node, 1)) in (1, -1)
        if is_forward and is_text and shape[1:] * 2 in squares:
            ops, was_changed = editor.before(node), True
            length = ops.cast(ops.Gather(ops.Shape(x), np.array(1)), INT32)
            places = ops.Range(np.int32(0), length, np.int32(1))
            is_earlier = ops.LessOrEqual(places, ops.Unsqueeze(places, np.array([1])))
            terms = ops.Where(is_earlier, ops.Unsqueeze(x, np.array([1])), 0)
            ops.redefine("ReduceSum", terms, ops.constant([2], ir.DataType.INT64))
            node.attributes.add(ir.AttrInt64("keepdims", 0))
    return was_changed


def merge_rows_of_heads(model: ir.Model, options: PassOptions) -> bool:
    """Make one MatMul for each head where the batch shares the heads' matrices, as in DeBERTa.

    8.6 would launch a kernel for each example.
    """
    found = list(filter(_shares_matrices_by_head, nodes_of(model, "MatMul")))
    editor = Editor(model, in_place=True)
    for node in found:
        ops, (x, matrices) = editor.before(node), operands(node)
        heads, inner, width = tuple(matrices.shape or ())[-3:]
        by_head = ops.Transpose(x, perm=_HEADS_FIRST)
        rows = ops.Reshape(by_head, np.array([heads, -1, inner]))
        product = ops.MatMul(rows, ops.Reshape(matrices, np.array([heads, inner, width])))
        leading = ops.Slice(ops.Shape(by_head), np.array([0]), np.array([3]))
        restored = ops.Reshape(product, ops.Concat(leading, np.array([width]), axis=0))
        restored.shape = ir.Shape([*by_head.shape[:3], width])
        ops.redefine("Transpose", restored)
        node.attributes.add(ir.AttrInt64s("perm", _HEADS_FIRST))
    return bool(found)


def _shares_matrices_by_head(node: ir.Node) -> bool:
    x, matrices = (tuple(value.shape or ()) for value in operands(node))
    if len(x) != 4 or len(matrices) < 3 or matrices[:-3] not in ((), (1,)):
        return False
    is_fixed = all(isinstance(size, int) for size in matrices) and x[1] == matrices[-3] != 1
    is_quantized = any(made_by(value, "DequantizeLinear") for value in operands(node))
    return is_fixed and x[0] != 1 and not is_quantized and not fp32_rules.any_pinned(node)


class _Cube(rewriter.RewriteRuleClassBase):
    """Write a tanh GELU's cube as a power. Only then does 8.6 fuse it into the MatMul before."""

    def pattern(self, op: Any, x: Any, factor: Any) -> Any:
        return op.Mul(op.Mul(op.Mul(x, x), x), factor)

    def check(self, context: Any, x: ir.Value, factor: ir.Value) -> rewriter.MatchResult:
        result = rewriter.MatchResult()
        is_gelu = x.dtype == FLOAT and math.isclose(scalar(factor), _CUBIC, rel_tol=1e-6)
        is_plain = is_gelu and not fp32_rules.any_pinned(*context.nodes)
        return result if is_plain else result.fail("it is no plain GELU's cube")

    def rewrite(self, op: Any, x: ir.Value, factor: ir.Value) -> Any:
        cube = op.Pow(x, op.Constant(value=ir.tensor(np.float32(3))))
        cube.type, cube.shape = x.type, x.shape
        return op.Mul(cube, factor)


raise_cubes = passes.rewriting(_Cube)
