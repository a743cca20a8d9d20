"""Spellings that lead TensorRT 8.6 to its fast FP16 kernels. They follow the pins."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter

from tftrt_ext.precision import guards, passes
from tftrt_ext.precision.editing import (
    COMPARISONS,
    FLOAT,
    REARRANGEMENTS,
    Editor,
    Ops,
    constant,
    made_by,
    nodes_of,
    only_reader,
    operand,
    operands,
    rank_of,
    scalar,
)
from tftrt_ext.precision.job import Job
from tftrt_ext.precision.targets import fused

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_LARGE_LAYER = 2**19
"""Weights. Below that, a GELU's own kernel costs too little to be worth an approximation."""
_SELECTIONS = COMPARISONS | REARRANGEMENTS | {"ReduceMax", "ReduceMin"}


def _is_pinned(*nodes: ir.Node) -> bool:
    return any(guards.PIN in node.metadata_props for node in nodes)


def release_selections(model: ir.Model, job: Job) -> bool:
    """One FP32 node can take a whole region with it. One that only compares or moves what other
    nodes gave in FP16, as an argmax does, is exact in FP16 too."""
    was_changed = False
    for node in nodes_of(model, *_SELECTIONS):
        sources = [value.producer() for value in operands(node) if value.dtype == FLOAT]
        is_free = all(s and s.op_type != "Constant" and not _is_pinned(s) for s in sources)
        if is_free and node.metadata_props.get(guards.PIN) == guards.FOR_A_COMPARISON:
            del node.metadata_props[guards.PIN]
            was_changed = True
    return was_changed


def approximate_gelus(model: ir.Model, job: Job) -> bool:
    """It fuses only the tanh form of GELU into a product. That form is within 0.0005 of the other,
    which is what FP16 rounds a value of 1 by."""
    editor, was_changed = Editor(model, in_place=True), False
    for erf in nodes_of(model, "Erf") if job.precision == "FP16" else ():
        if (last := _end_of_gelu(erf)) is None:
            continue
        ops, x = editor.before(last), operand(operand(erf, 0).producer() or erf, 0)
        inner = ops.Mul(ops.Add(x, ops.Mul(ops.Pow(x, 3.0), _CUBIC)), _SLOPE)
        ops.redefine("Mul", x, ops.Mul(ops.Add(ops.Tanh(inner), 1.0), 0.5))
        was_changed = True
    return was_changed


def _end_of_gelu(erf: ir.Node) -> ir.Node | None:
    """Of x * (erf(x / sqrt(2)) + 1) * 0.5, as lowering spells it, after a large dense layer."""
    first = made_by(operand(erf, 0), "Div")
    plus = only_reader(erf.outputs[0], "Add")
    gated = plus and only_reader(plus.outputs[0], "Mul")
    last = gated and only_reader(gated.outputs[0], "Mul")
    if not (first and plus and gated and last) or _is_pinned(first, erf, plus, gated, last):
        return None
    x, numbers = operand(first, 0), [scalar(operand(node, 1)) for node in (first, plus, last)]
    if operand(gated, 0) is not x or not np.allclose(numbers, [math.sqrt(2), 1, 0.5], rtol=1e-6):
        return None
    product = made_by(operand(bias, 0) if (bias := made_by(x, "Add")) else x, "MatMul")
    weights = constant(operand(product, 1)) if product and not _is_pinned(product) else None
    is_large = weights is not None and weights.size >= _LARGE_LAYER
    return last if is_large and x.dtype == FLOAT else None


class _Cube(rewriter.RewriteRuleClassBase):
    """It fuses a tanh GELU into the product before it only if the cube is a power."""

    def pattern(self, op: Any, x: Any, factor: Any) -> Any:
        return op.Mul(op.Mul(op.Mul(x, x), x), factor)

    def check(self, context: Any, x: ir.Value, factor: ir.Value) -> rewriter.MatchResult:
        result = rewriter.MatchResult()
        is_gelu = x.dtype == FLOAT and math.isclose(scalar(factor), _CUBIC, rel_tol=1e-6)
        is_plain = is_gelu and not _is_pinned(*context.nodes)
        return result if is_plain else result.fail("it is no plain GELU's cube")

    def rewrite(self, op: Any, x: ir.Value, factor: ir.Value) -> Any:
        cube = op.Pow(x, op.Constant(value=ir.tensor(np.float32(3))))
        cube.type, cube.shape = x.type, x.shape
        return op.Mul(cube, factor)


raise_cubes = passes.rewriting(_Cube)


def merge_heads(model: ir.Model, job: Job) -> bool:
    """For a range of shapes, it fuses attention only if batch and heads are one axis."""
    editor, was_changed = Editor(model, in_place=True), False
    for softmax, product, scaling, bias in fused.attentions(model):
        mixing = only_reader(softmax.outputs[0], "MatMul")
        if job.precision != "FP16" or not mixing or _is_pinned(softmax, product, scaling, mixing):
            continue
        (q, k), (weights, v), scale = operands(product), operands(mixing), operand(scaling, 1)
        leading = {tuple(x.shape or ())[:2] for x in (q, k, v, weights)}
        if {*map(rank_of, (q, k, v, weights))} != {4} or len(leading) > 1 or rank_of(scale):
            continue
        if weights is not softmax.outputs[0] or not _is_known(*leading.pop()):
            continue
        ops = editor.before(mixing)
        keys = ops.Transpose(_merged(ops, fused.flipped(ops, k)), perm=[0, 2, 1])
        scores = ops.Mul(ops.MatMul(_merged(ops, q), keys), scale)
        if bias is not None:
            scores = ops.Add(scores, _for_each_head(ops, ops.with_rank(bias, 4), q))
        merged = ops.Softmax(scores, axis=2)
        merged.producer().metadata_props.update(softmax.metadata_props)
        shape = ops.Concat(_sizes(ops, q, 0, 1, 2), _sizes(ops, v, 3), axis=0)
        ops.redefine("Reshape", ops.MatMul(merged, _merged(ops, v)), shape)
        was_changed = True
    return was_changed


def _is_known(batch: int | ir.SymbolicDim, heads: int | ir.SymbolicDim) -> bool:
    """Sizes with no name compare equal, though one of them might broadcast."""
    return isinstance(heads, int) and (isinstance(batch, int) or batch.value is not None)


def _sizes(ops: Ops, x: ir.Value, *axes: int) -> ir.Value:
    known = [(x.shape or [None] * 4)[axis] for axis in axes]
    parts = [
        ops.constant([size], ir.DataType.INT64)
        if isinstance(size, int)
        else ops.Gather(ops.Shape(x), np.array([axis]))
        for axis, size in zip(axes, known, strict=True)
    ]
    return ops.Concat(*parts, axis=0)


def _merged(ops: Ops, x: ir.Value) -> ir.Value:
    result = ops.Reshape(x, ops.Concat(np.array([-1]), _sizes(ops, x, 2, 3), axis=0))
    result.shape = ir.Shape([None, *tuple(x.shape or [None] * 4)[2:]])
    return result


def _for_each_head(ops: Ops, bias: ir.Value, q: ir.Value) -> ir.Value:
    if tuple(bias.shape or ())[:2] == (1, 1):
        return ops.Squeeze(bias, np.array([0]))
    spread = ops.Expand(bias, ops.Concat(_sizes(ops, q, 0, 1), np.array([1, 1]), axis=0))
    spread.shape = ir.Shape([None, None, *tuple(bias.shape or [None] * 4)[2:]])
    return _merged(ops, spread)
