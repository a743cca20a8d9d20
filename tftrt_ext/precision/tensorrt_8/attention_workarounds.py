"""Write attention in the ways that TensorRT 8.6 computes rightly, and fuses where it can."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.attention import parts
from tftrt_ext.precision.editing import (
    Editor,
    Ops,
    constant,
    consumers,
    made_by,
    nodes_of,
    only_consumer,
    operand,
    operands,
    rank_of,
    scalar,
)
from tftrt_ext.precision.fp16 import fp32_rules
from tftrt_ext.precision.pass_options import PassOptions

_AROUND_SOFTMAX = ("Add", "Cast", "Div", "Mul", "Sub", "Where")
_DEPTH = 6


def scale_by_one_number(model: ir.Model, options: PassOptions) -> bool:
    """Scale by one number, as 8.6's fused attention needs. Dead rows get queries of zero."""
    editor, was_changed = Editor(model, in_place=True), False
    for _, matmul, scaling, _ in parts.attentions(model):
        if config := made_by(operand(scaling, 1), "Where"):
            ops, (q, k), (live, scale, _) = (
                editor.before(scaling),
                operands(matmul),
                operands(config),
            )
            ops.redefine("Mul", ops.MatMul(ops.Where(live, q, 0), k), scale)
            was_changed = True
    return was_changed


def select_shown_scores(model: ir.Model, options: PassOptions) -> bool:
    """Rewrite scores * where(shown, scale, 0) + bias, which 8.6 gets wrong for a shape range."""
    editor, was_changed = Editor(model, in_place=True), False
    for softmax in filter(parts.is_recognised, nodes_of(model, "Softmax")):
        added = made_by(operand(softmax, 0), "Add")
        scaling = added and made_by(operand(added, 0), "Mul")
        config = scaling and made_by(operand(scaling, 1), "Where")
        if added and scaling and config and scalar(operand(config, 2)) == 0:
            ops, bias = editor.before(added), operand(added, 1)
            scores = ops.Add(ops.Mul(operand(scaling, 0), operand(config, 1)), bias)
            shown = operand(config, 0)
            # Left to broadcast a mask that differs by query, as GPT-2's does, the builder crashes.
            if tuple(shown.shape or ())[-2:-1] not in ((), (1,)):
                shape = ops.Shape(scores)
                shown, bias = ops.Expand(shown, shape), ops.Expand(bias, shape)
            ops.redefine("Where", shown, scores, bias)
            was_changed = True
    return was_changed


def expand_later_masks(model: ir.Model, options: PassOptions) -> bool:
    """Expand a mask that follows a softmax and masked its scores too: 8.6 may misbroadcast it."""
    editor, was_changed = Editor(model, in_place=True), False
    for softmax in nodes_of(model, "Softmax"):
        weights = softmax.outputs[0]
        for node in _elementwise_after(weights):
            for index, mask in enumerate(operands(node)):
                if _is_reused_mask(mask, weights):
                    ops, was_changed = editor.before(node), True
                    node.replace_input_with(index, ops.Expand(mask, ops.Shape(weights)))
    return was_changed


def _elementwise_after(x: ir.Value, depth: int = _DEPTH) -> dict[ir.Node, None]:
    found: dict[ir.Node, None] = {}
    for node, _ in consumers(x) if depth else ():
        if node.op_type in _AROUND_SOFTMAX:
            found |= {node: None} | _elementwise_after(node.outputs[0], depth - 1)
    return found


def _is_reused_mask(mask: ir.Value, weights: ir.Value) -> bool:
    if constant(mask) is not None or mask.shape == weights.shape or set(mask.shape or ()) <= {1}:
        return False
    sources = _ancestors(mask)
    return weights not in sources and not sources.isdisjoint(_ancestors(weights))


def _ancestors(x: ir.Value) -> set[ir.Value]:
    found, pending = set(), [x]
    while pending:
        if (x := pending.pop()) not in found and constant(x) is None:
            found.add(x)
            pending += operands(node) if (node := x.producer()) else ()
    return found


def sum_for_one_query(model: ir.Model, options: PassOptions) -> bool:
    """Turn both MatMuls of a single query, as in a decoder's step, into sums.

    8.6's fused attention misreads the mask after the batch's first row, and it does not fuse sums.
    """
    editor, was_changed = Editor(model, in_place=True), False
    for softmax in nodes_of(model, "Softmax"):
        shape = tuple(softmax.outputs[0].shape or ())
        if len(shape) < 3 or shape[-2] != 1 or shape[0] == 1:
            continue
        before, after = _back_to_matmul(operand(softmax, 0)), _on_to_matmul(softmax.outputs[0])
        if not (before and after and any(map(_mixes_tensors, before[1:] + after[:-1]))):
            continue
        matmuls = before[0], after[-1]
        if all(_is_row_by_matrix(node, len(shape)) for node in matmuls):
            for node in matmuls:
                _as_sum(editor.before(node), node)
            was_changed = True
    return was_changed


def repeat_a_lone_query(model: ir.Model, options: PassOptions) -> bool:
    """Compute a lone query twice where their number is dynamic, to avoid that same fault.

    With as many keys as queries, its one weight is 1 anyway.
    """
    editor, was_changed = Editor(model, in_place=True), False
    for softmax in nodes_of(model, "Softmax"):
        shape = list(softmax.outputs[0].shape or ())
        if len(shape) < 3 or shape[0] == 1:
            continue
        queries, keys = shape[-2:]
        if isinstance(queries, int) or (queries == keys and queries.value):
            continue
        before, after = _back_to_matmul(operand(softmax, 0)), _on_to_matmul(softmax.outputs[0])
        if not (before and after and any(map(_mixes_tensors, before[1:] + after[:-1]))):
            continue
        path = [*before, softmax, *after[:-1]]
        q = operand(before[0], 0)
        if tuple(q.shape or ())[-2:-1] != (queries,) or any(
            len(node.outputs[0].uses()) > 1 or node.outputs[0].is_graph_output() for node in path
        ):
            continue
        ops = editor.before(before[0])
        count = ops.Gather(ops.Shape(q), np.array([rank_of(q) - 2]))
        rows = ops.Concat(ops.Max(count, np.array([2])), np.array([1]), axis=0)
        before[0].replace_input_with(0, repeated := ops.Expand(q, rows))
        ops = editor.before(after[-1])
        mixed = ops.MatMul(*operands(after[-1]))
        mixed.shape = after[-1].outputs[0].shape
        repeated.shape = q.shape
        for value in (repeated, *(node.outputs[0] for node in path), mixed):
            sizes = list(value.shape or ())
            value.shape = ir.Shape([*sizes[:-2], None, *sizes[-1:]])
        ends = [ops.constant([n], ir.DataType.INT64) for n in (0, rank_of(mixed) - 2)]
        ops.redefine("Slice", mixed, ends[0], count, ends[1])
        was_changed = True
    return was_changed


def _back_to_matmul(x: ir.Value, depth: int = _DEPTH) -> list[ir.Node]:
    """Return the MatMul and the nodes from it to x, or none."""
    if node := made_by(x, "MatMul"):
        return [node]
    if depth and (node := made_by(x, *_AROUND_SOFTMAX)):
        paths = (_back_to_matmul(y, depth - 1) for y in operands(node))
        return next(([*path, node] for path in paths if path), [])
    return []


def _on_to_matmul(x: ir.Value) -> list[ir.Node]:
    path = []
    while node := only_consumer(x, *_AROUND_SOFTMAX):
        path.append(node)
        x = node.outputs[0]
    matmul = only_consumer(x, "MatMul")
    return [*path, matmul] if matmul and operand(matmul, 0) is x else []


def _mixes_tensors(node: ir.Node) -> bool:
    return sum(constant(x) is None for x in operands(node)) > 1


def _is_row_by_matrix(matmul: ir.Node, rank: int) -> bool:
    row, matrix = operands(matmul)
    is_plain = constant(matrix) is None and not made_by(matrix, "DequantizeLinear")
    ranks = {len(x.shape or ()) for x in (row, matrix)}
    return is_plain and ranks == {rank} and tuple(row.shape or ())[-2] == 1


def _as_sum(ops: Ops, matmul: ir.Node) -> None:
    """Rewrite a MatMul as a sum, in the layout that the keys or values are stored in."""
    row, matrix = operands(matmul)
    order = straight = list(range(rank_of(matrix)))
    if moved := made_by(matrix, "Transpose"):
        order, matrix = list(moved.attributes.get_ints("perm", ())), operand(moved, 0)
    flipped = [*straight[:-2], straight[-1], straight[-2]]
    column = ops.Transpose(row, perm=[flipped[order.index(axis)] for axis in straight])
    total = ops.ReduceSum(ops.Mul(column, matrix), np.array([order[-2]]))
    ops.redefine("Identity", ops.Transpose(total, perm=order))


def merge_heads(model: ir.Model, options: PassOptions) -> bool:
    """Merge batch and heads, without which 8.6 fuses no attention for a range of batch sizes.

    With a mask or a dynamic length it does not even then, and the reshapes would cost time.
    """
    editor, was_changed = Editor(model, in_place=True), False
    for softmax, matmul, scaling, bias in parts.attentions(model):
        mixing = only_consumer(softmax.outputs[0], "MatMul")
        if options.precision != "FP16" or bias is not None or not mixing:
            continue
        (q, k), (weights, v), scale = operands(matmul), operands(mixing), operand(scaling, 1)
        is_plain = weights is softmax.outputs[0] and not rank_of(scale) and _are_alike(q, k, v)
        if is_plain and not fp32_rules.any_pinned(softmax, matmul, scaling, mixing):
            ops = editor.before(mixing)
            keys = ops.Transpose(_merged(ops, parts.flipped(ops, k)), perm=[0, 2, 1])
            merged = ops.Softmax(ops.Mul(ops.MatMul(_merged(ops, q), keys), scale), axis=2)
            merged.producer().metadata_props.update(softmax.metadata_props)
            shape = ops.constant([-1, *_fixed(q)[:2], _fixed(v)[2]], ir.DataType.INT64)
            ops.redefine("Reshape", ops.MatMul(merged, _merged(ops, v)), shape)
            was_changed = True
    return was_changed


def _fixed(x: ir.Value) -> list[int]:
    return [size for size in x.shape or () if isinstance(size, int)]


def _are_alike(*tensors: ir.Value) -> bool:
    """Say whether all have rank 4, the same heads, and one named dynamic batch dimension."""
    leading = {tuple(x.shape or ())[:2] for x in tensors}
    if len(leading) > 1 or any(len(x.shape or ()) != 4 or len(_fixed(x)) != 3 for x in tensors):
        return False
    batch, _ = leading.pop()
    return not isinstance(batch, int) and batch.value is not None


def _merged(ops: Ops, x: ir.Value) -> ir.Value:
    return ops.Reshape(x, np.array([-1, *_fixed(x)[-2:]]))


def zero_dead_rows_later(model: ir.Model, options: PassOptions) -> bool:
    """Zero the dead rows after attention's projection, where that joins the residual's kernel.

    There a dead row is the bias. Before the projection, the selection is a kernel of its own.
    """
    editor, was_changed = Editor(model, in_place=True), False
    for config in nodes_of(model, "Where") if options.precision == "FP16" else ():
        if (path := _to_projection(config)) and not fp32_rules.any_pinned(config, *path):
            (live, heads, _), (moved, _, _, added) = operands(config), path
            moved.replace_input_with(0, heads)
            ops, (matmul, bias) = editor.before(added), operands(added)
            ops.redefine("Where", ops.Squeeze(live, np.array([1])), ops.Add(matmul, bias), bias)
            was_changed = True
    return was_changed


def _to_projection(config: ir.Node) -> list[ir.Node]:
    """Return the nodes from where(live, heads, 0) through the heads' merging to a dense layer."""
    (live, heads, dead), x, path = operands(config), config.outputs[0], []
    for op in ("Transpose", "Reshape", "MatMul", "Add"):
        if not (node := only_consumer(x, op)) or operand(node, 0) is not x:
            return []
        path.append(node)
        x = node.outputs[0]
    moved, merged, *dense = path
    before, after = (tuple(node.outputs[0].shape or ()) for node in (moved, merged))
    weights = (constant(operand(node, 1)) for node in dense)
    ranks = [array.ndim for array in weights if array is not None]
    is_named = all(isinstance(size, int) or size.value for size in before)
    merges = is_named and len(after) == 3 and after[:2] == before[:2]
    is_plain = moved.attributes.get_ints("perm") == (0, 2, 1, 3) and merges and ranks == [2, 1]
    sizes = tuple(live.shape or ())
    is_per_row = (
        len(sizes) == 4 and sizes[1::2] == (1, 1) and heads.shape == config.outputs[0].shape
    )
    return path if is_plain and is_per_row and scalar(dead) == 0 else []
