"""Attention in the spellings that TensorRT 8.6 computes rightly, and fuses where it can."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision import guards
from tftrt_ext.precision.editing import (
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

_AROUND_SOFTMAX = ("Add", "Cast", "Div", "Mul", "Sub", "Where")
_DEPTH = 6


def scale_by_one_number(model: ir.Model, job: Job) -> bool:
    """Its fused attention is only trusted with that. Dead rows get queries of zero instead."""
    editor, was_changed = Editor(model, in_place=True), False
    for _, product, scaling, _ in fused.attentions(model):
        if choice := made_by(operand(scaling, 1), "Where"):
            ops, (q, k), (live, scale, _) = (
                editor.before(scaling),
                operands(product),
                operands(choice),
            )
            ops.redefine("Mul", ops.MatMul(ops.Where(live, q, 0), k), scale)
            was_changed = True
    return was_changed


def select_shown_scores(model: ir.Model, job: Job) -> bool:
    """For a range of shapes, it gets scores * where(shown, scale, 0) + bias wrong."""
    editor, was_changed = Editor(model, in_place=True), False
    for softmax in filter(fused.is_recognised, nodes_of(model, "Softmax")):
        added = made_by(operand(softmax, 0), "Add")
        scaling = added and made_by(operand(added, 0), "Mul")
        choice = scaling and made_by(operand(scaling, 1), "Where")
        if added and scaling and choice and scalar(operand(choice, 2)) == 0:
            ops, bias = editor.before(added), operand(added, 1)
            scores = ops.Add(ops.Mul(operand(scaling, 0), operand(choice, 1)), bias)
            ops.redefine("Where", operand(choice, 0), scores, bias)
            was_changed = True
    return was_changed


def sum_for_one_query(model: ir.Model, job: Job) -> bool:
    """For a single query, as in a decoder's step, its fused attention misreads a mask after the
    batch's first row. So both products become sums, which it does not take for attention."""
    editor, was_changed = Editor(model, in_place=True), False
    for softmax in nodes_of(model, "Softmax"):
        shape = tuple(softmax.outputs[0].shape or ())
        if len(shape) < 3 or shape[-2] != 1 or shape[0] == 1:
            continue
        before, after = _back_to_product(operand(softmax, 0)), _on_to_product(softmax.outputs[0])
        if not (before and after and any(map(_mixes_tensors, before[1:] + after[:-1]))):
            continue
        products = before[0], after[-1]
        if all(_is_row_by_matrix(node, len(shape)) for node in products):
            for node in products:
                _as_sum(editor.before(node), node)
            was_changed = True
    return was_changed


def _back_to_product(x: ir.Value, depth: int = _DEPTH) -> list[ir.Node]:
    """The product and the nodes from it to x, or none."""
    if node := made_by(x, "MatMul"):
        return [node]
    if depth and (node := made_by(x, *_AROUND_SOFTMAX)):
        paths = (_back_to_product(y, depth - 1) for y in operands(node))
        return next(([*path, node] for path in paths if path), [])
    return []


def _on_to_product(x: ir.Value) -> list[ir.Node]:
    path = []
    while node := only_reader(x, *_AROUND_SOFTMAX):
        path.append(node)
        x = node.outputs[0]
    product = only_reader(x, "MatMul")
    return [*path, product] if product and operand(product, 0) is x else []


def _mixes_tensors(node: ir.Node) -> bool:
    return sum(constant(x) is None for x in operands(node)) > 1


def _is_row_by_matrix(product: ir.Node, rank: int) -> bool:
    row, matrix = operands(product)
    is_plain = constant(matrix) is None and not made_by(matrix, "DequantizeLinear")
    ranks = {len(x.shape or ()) for x in (row, matrix)}
    return is_plain and ranks == {rank} and tuple(row.shape or ())[-2] == 1


def _as_sum(ops: Ops, product: ir.Node) -> None:
    """In the layout that the keys or values are stored in."""
    row, matrix = operands(product)
    order = straight = list(range(rank_of(matrix)))
    if moved := made_by(matrix, "Transpose"):
        order, matrix = list(moved.attributes.get_ints("perm", ())), operand(moved, 0)
    flipped = [*straight[:-2], straight[-1], straight[-2]]
    column = ops.Transpose(row, perm=[flipped[order.index(axis)] for axis in straight])
    total = ops.ReduceSum(ops.Mul(column, matrix), np.array([order[-2]]))
    ops.redefine("Identity", ops.Transpose(total, perm=order))


def merge_heads(model: ir.Model, job: Job) -> bool:
    """For a range of batch sizes, it fuses attention only if batch and heads are one axis. With a
    mask or a free length it does not even then, and the reshapes would cost time."""
    editor, was_changed = Editor(model, in_place=True), False
    for softmax, product, scaling, bias in fused.attentions(model):
        mixing = only_reader(softmax.outputs[0], "MatMul")
        if job.precision != "FP16" or bias is not None or not mixing:
            continue
        (q, k), (weights, v), scale = operands(product), operands(mixing), operand(scaling, 1)
        is_plain = weights is softmax.outputs[0] and not rank_of(scale) and _are_alike(q, k, v)
        if is_plain and not guards.any_pinned(softmax, product, scaling, mixing):
            ops = editor.before(mixing)
            keys = ops.Transpose(_merged(ops, fused.flipped(ops, k)), perm=[0, 2, 1])
            merged = ops.Softmax(ops.Mul(ops.MatMul(_merged(ops, q), keys), scale), axis=2)
            merged.producer().metadata_props.update(softmax.metadata_props)
            shape = ops.constant([-1, *_fixed(q)[:2], _fixed(v)[2]], ir.DataType.INT64)
            ops.redefine("Reshape", ops.MatMul(merged, _merged(ops, v)), shape)
            was_changed = True
    return was_changed


def _fixed(x: ir.Value) -> list[int]:
    return [size for size in x.shape or () if isinstance(size, int)]


def _are_alike(*tensors: ir.Value) -> bool:
    """Of four axes, with one free batch and the same heads. Sizes with no name might broadcast."""
    leading = {tuple(x.shape or ())[:2] for x in tensors}
    if len(leading) > 1 or any(len(x.shape or ()) != 4 or len(_fixed(x)) != 3 for x in tensors):
        return False
    batch, _ = leading.pop()
    return not isinstance(batch, int) and batch.value is not None


def _merged(ops: Ops, x: ir.Value) -> ir.Value:
    return ops.Reshape(x, np.array([-1, *_fixed(x)[-2:]]))
