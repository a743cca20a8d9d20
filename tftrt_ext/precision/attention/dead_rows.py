"""Zero the scores of rows that an added mask hides throughout, and have the guard bound them.

FP32 rounds a score away when -1e9 is added to it, so such a row gets equal weights. That holds only
up to a limit, which is about 30 for -1e9. Each zeroing is therefore a marked `Where(rows, x, 0)`,
and the guard trips if what it drops may pass the limit.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import (
    ATTENTIONS,
    FLOAT,
    Ops,
    consumers,
    made_by,
    nodes_of,
    operand,
    operands,
    rank_of,
)

_KEY = "dead_rows"
_BEFORE_THE_PRODUCT = ("Cast", "DequantizeLinear", "Expand", "Mul", "QuantizeLinear", "Unsqueeze")


class Bound(enum.Enum):
    """Say how the guard bounds a row."""

    VALUES = "values"
    """The marked node zeroes terms of the scores, and the guard reads those."""
    NORMS = "norms"
    """It zeroes queries, whose norms times the keys' are a cheap but loose bound."""
    PRODUCT = "product"
    """It zeroes queries, and the guard multiplies them by the keys a second time."""


class Zeroing(NamedTuple):
    node: ir.Node
    bound: Bound
    limit: float


def zeroed(
    ops: Ops, x: ir.Value, rows: ir.Value, limit: float, bound: Bound = Bound.VALUES
) -> ir.Value:
    """Keep x in the rows given. In the others, the scores that it adds must be below the limit."""
    result = ops.Where(rows, x, 0)
    metadata = result.producer().metadata_props
    if _KEY in metadata:  # Another attention has the same queries and mask.
        limit = min(limit, float(metadata[_KEY].split()[1]))
    if limit < math.inf:
        metadata[_KEY] = f"{bound.value} {limit}"
    return result


def only_in(ops: Ops, x: ir.Value, rows: ir.Value) -> ir.Value:
    """Return x, and have the guard trip if any row is not one of those given."""
    return ops.marking(_KEY, f"{Bound.VALUES.value} 0").Where(rows, x, x)


def before_zeroing(x: ir.Value) -> ir.Value:
    node = x.producer()
    return operand(node, 1) if node and _KEY in node.metadata_props else x


def zeroings(model: ir.Model) -> list[Zeroing]:
    marked = (node for node in nodes_of(model, "Where") if _KEY in node.metadata_props)
    marks = ((node, node.metadata_props[_KEY].split()) for node in marked)
    return [Zeroing(node, Bound(bound), float(limit)) for node, (bound, limit) in marks]


def fine_rows(ops: Ops, zeroing: Zeroing) -> ir.Value:
    """Compute, in a target's final graph, the rows that were not zeroed or stay below the limit."""
    node, bound, limit = zeroing
    rows, x, _ = operands(node)
    if bound is Bound.VALUES:
        reaches = [ops.largest(ops.Abs(ops.with_rank(x, rank_of(rows))))] if limit else []
    else:
        reaches = [
            _reach(ops, x, _keys(product), bound)
            if product.op_type == "MatMul"
            else _reach_by_groups(ops, x, node.outputs[0], _keys(product), bound)
            for product in _products_of(node.outputs[0])
        ]
    if not reaches:  # With nothing to bound the scores, no row may be dead.
        return rows
    are_small = (ops.Less(ops.cast(reach, FLOAT), limit) for reach in reaches)
    return ops.Or(rows, functools.reduce(ops.And, are_small))


def _products_of(queries: ir.Value) -> list[ir.Node]:
    """Return the products with keys, or none if anything else reads the queries."""
    found = []
    for node, index in consumers(queries):
        if index == 0 and (node.op_type == "MatMul" or node.op_type in ATTENTIONS):
            found.append(node)
        elif (
            index == 0
            and node.op_type in _BEFORE_THE_PRODUCT
            and (later := _products_of(node.outputs[0]))
        ):
            found += later
        else:
            return []
    return found


def _keys(product: ir.Node) -> ir.Value:
    keys = operand(product, 1)
    while pair := made_by(keys, "DequantizeLinear", "QuantizeLinear"):
        keys = operand(pair, 0)
    return keys


def _reach(ops: Ops, q: ir.Value, k: ir.Value, bound: Bound) -> ir.Value:
    """Bound the magnitudes in each row of q @ k."""
    if bound is Bound.PRODUCT:
        return ops.largest(ops.Abs(ops.MatMul(ops.cast(q, k.dtype), k)))
    q, k = ops.cast(q, FLOAT), ops.cast(k, FLOAT)
    of_q, of_k = (
        ops.ReduceSum(ops.Mul(x, x), np.array([rank_of(x) + axis]))
        for x, axis in ((q, -1), (k, -2))
    )
    return ops.Mul(ops.Sqrt(of_q), ops.Sqrt(ops.largest(of_k)))


def _reach_by_groups(ops: Ops, q: ir.Value, like: ir.Value, k: ir.Value, bound: Bound) -> ir.Value:
    """Do so for the `Attention` op, in which several heads of queries may share their keys."""
    assert k.shape is not None
    q = q if q.shape == like.shape else ops.Expand(q, ops.Shape(like))  # The batch may share them.
    grouped = ops.Reshape(q, np.array([0, k.shape[1], -1, k.shape[3]]))
    reach = _reach(ops, grouped, ops.Transpose(k, perm=[0, 1, 3, 2]), bound)
    rows = ops.Concat(ops.Shape(q, end=-1), np.array([1]), axis=0)
    reach = ops.Reshape(reach, rows)
    reach.shape = ir.Shape([*(like.shape or ())[:-1], 1])
    return reach
