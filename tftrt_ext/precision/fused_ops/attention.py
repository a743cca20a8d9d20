"""Replace attention by the `Attention` op, or by TensorRT's quantized one."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision import passes
from tftrt_ext.precision.attention import dead_rows
from tftrt_ext.precision.attention.causal import causal_scale
from tftrt_ext.precision.attention.parts import Parts, attentions, flipped, untransposed
from tftrt_ext.precision.bounds import Bounds
from tftrt_ext.precision.editing import (
    QUANTIZED_ATTENTION,
    REARRANGEMENTS,
    Editor,
    Ops,
    constant,
    made_by,
    name_of,
    nodes_of,
    only_consumer,
    operand,
    operands,
    rank_of,
    scalar,
)
from tftrt_ext.precision.int8.quantize import FORMATS, Pairs
from tftrt_ext.precision.pass_options import PassOptions

_HEAD_SIZES = range(16, 257, 8)
"""Some GPU has a fused kernel for each of these."""
_MOST_INT8_KEYS = 512
_IS_QUANTIZED = "quantized"


def find(model: ir.Model) -> list[tuple[Parts, ir.Node]]:
    """Return each attention that the op can stand for, with its second MatMul."""
    return [(parts, mixing) for parts in attentions(model) if (mixing := _mixing(parts))]


def _mixing(parts: Parts) -> ir.Node | None:
    weights = parts.softmax.outputs[0]
    mixing = only_consumer(weights, "MatMul")
    if mixing is None or operand(mixing, 0) is not weights or rank_of(weights) not in (3, 4):
        return None
    # The op pads a mask that is shorter than the keys, where `Add` broadcasts it.
    if parts.bias is not None and tuple(parts.bias.shape or ())[-1:] in ((), (1,)):
        return None
    tensors = (*operands(parts.matmul), operand(mixing, 1), weights)
    if len(set(map(untransposed, tensors))) < len(tensors):  # The builder may crash on these.
        return None
    q, k, v, scores = (
        [size if isinstance(size, int) else None for size in x.shape or ()] for x in tensors
    )
    is_alike = len(q) == len(v) == len(scores) and q[:-2] == k[:-2] == v[:-2] == scores[:-2]
    has_heads = len(q) == 3 or q[1] is not None
    return mixing if is_alike and has_heads and q[-1] == v[-1] and q[-1] in _HEAD_SIZES else None


def fuse(model: ir.Model, options: PassOptions) -> bool:
    passes.upgrade(model, 23)
    editor = Editor(model, in_place=True)
    for parts, mixing in find(model):
        ops, factor, bias = editor.before(mixing), operand(parts.scaling, 1), parts.bias
        (q, k), v, rank = operands(parts.matmul), operand(mixing, 1), rank_of(mixing.outputs[0])
        causal = bias and causal_scale(parts.matmul.outputs[0], factor, bias)
        scale, limits = causal or scalar(factor), _limits(parts, mixing, options)
        if limits or not scale > 0:
            q, scale = ops.Mul(q, scale if scale > 0 else factor), 1.0
        inputs = [q, flipped(ops, k), v]
        inputs += [] if bias is None or causal else [ops.with_rank(bias, rank)]
        if rank == 3:
            inputs = [ops.Unsqueeze(x, np.array([1])) for x in inputs]
        grouped = [_ungrouped(ops, x) for x in inputs[1:3]]
        if len({x.shape[1] if x.shape else None for x in grouped}) == 1:
            inputs[1:3] = grouped
        if limits:
            inputs[:3] = map(_pairs(editor, options).activation, inputs, limits)
        marked = ops.marking(_IS_QUANTIZED, options.precision) if limits else ops
        result = marked.Attention(*inputs, scale=scale, is_causal=int(bool(causal)))
        result.type, result.shape = inputs[0].type, inputs[0].shape
        if rank == 3:
            result = ops.Squeeze(result, np.array([1]))
        ops.redefine("Identity", result)
    return True


def add_extensions(model: ir.Model, options: PassOptions) -> bool:
    """Use TensorRT's additions to ONNX. This comes last, since ONNX's own tools refuse them."""
    editor = Editor(model, in_place=True)
    for node in nodes_of(model, "Attention"):
        # Without this, a build fails wherever TensorRT has no fused kernel.
        node.attributes["TRT_decomposable"] = ir.AttrInt64("TRT_decomposable", 1)
        if precision := node.metadata_props.get(_IS_QUANTIZED):
            dtype, largest = FORMATS[precision]
            node.op_type, node.domain, name = (
                QUANTIZED_ATTENTION,
                "trt",
                "normalization_quantize_to_type",
            )
            node.attributes[name] = ir.AttrInt64(name, int(dtype))
            node.resize_inputs(5)
            step = editor.before(node).constant(1 / largest, operand(node, 0).dtype)
            node.replace_input_with(4, step)
            model.opset_imports["trt"] = 1
    return True


def simulate_8_bits(model: ir.Model, options: PassOptions) -> bool:
    """Round with Q/DQ pairs as the quantized op does, so that ONNX Runtime can show its error."""
    editor = Editor(model, in_place=True)
    found = [(*each, limits) for each in find(model) if (limits := _limits(*each, options))]
    for parts, mixing, limits in found:
        ops, pairs = editor.before(parts.scaling), _pairs(editor, options)
        q, k = (
            ops.Mul(operand(parts.matmul, 0), operand(parts.scaling, 1)),
            operand(parts.matmul, 1),
        )
        scores = ops.MatMul(*map(pairs.activation, (q, k), limits))
        parts.scaling.outputs[0].replace_all_uses_with(scores)
        for index, limit in enumerate((1.0, limits[2])):
            mixing.replace_input_with(index, pairs.activation(operand(mixing, index), limit))
    return bool(found)


def _pairs(editor: Editor, options: PassOptions) -> Pairs:
    assert options.config is not None
    return Pairs(editor, options.precision, options.config)


def _limits(parts: Parts, mixing: ir.Node, options: PassOptions) -> list[float] | None:
    """Return the ranges of the scaled queries, the keys and the values, if they go to 8 bits."""
    if options.config is None or not options.config.attention:
        return None
    if not options.config.excluded.isdisjoint(map(name_of, (parts.softmax, mixing))):
        return None
    # INT8 rounds a weight under 1/254 to zero, so no request may have more keys than the data had.
    keys = tuple(parts.matmul.outputs[0].shape or [None])[-1]
    if options.precision == "INT8" and not (isinstance(keys, int) and keys <= _MOST_INT8_KEYS):
        return None

    def peak(x: ir.Value) -> float:
        x = dead_rows.before_zeroing(x)
        while x.name not in options.peaks and (node := made_by(x, *REARRANGEMENTS)):
            x = operand(node, 0)
        return options.peaks.get(name_of(x), 0.0)

    q, k, v = map(peak, (*operands(parts.matmul), operand(mixing, 1)))
    limits = [q * Bounds()[operand(parts.scaling, 1)].peak, k, v]
    return limits if all(0 < limit < np.inf for limit in limits) else None


def _ungrouped(ops: Ops, x: ir.Value) -> ir.Value:
    """Return keys or values as they were before each head was repeated for its queries."""
    moved = made_by(x, "Transpose")
    merged = made_by(operand(moved, 0) if moved else x, "Reshape", "Squeeze")
    repeated = merged and made_by(operand(merged, 0), "Expand")
    if not (merged and repeated):
        return x
    order = list(moved.attributes.get_ints("perm", ()) if moved else range(4))
    heads, source = order[1], operand(repeated, 0)
    before, during, after = (
        list(value.shape or ()) for value in (source, repeated.outputs[0], merged.outputs[0])
    )
    if len(before) != 5 or before.pop(heads + 1) != 1 or constant(source) is not None:
        return x
    repeats = during.pop(heads + 1)
    if not (isinstance(repeats, int) and isinstance(count := before[heads], int)):
        return x
    if before != during or after != [*before[:heads], count * repeats, *before[heads + 1 :]]:
        return x
    return ops.Transpose(ops.Squeeze(source, np.array([heads + 1])), perm=order)
