"""Rewrite the finished graph, in which each value's consumers are known."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from tftrt_ext.lowering.builder import layout
from tftrt_ext.lowering.builder.onnx_ops import RESHAPES
from tftrt_ext.lowering.builder.value import Value

Consumers = collections.Counter[Value | None]


def ancestors(roots: Sequence[Value], *, stop: str | None = None) -> list[Value]:
    """Return the roots and all that they need, operands first, up to any `stop` ops."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        value, finished = stack.pop()
        if finished:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if value.op != stop:
                stack += [(x, False) for x in reversed(value.inputs) if x is not None]
    return order


def fold(outputs: Sequence[Value]) -> None:
    """Apply the rewrites. Each redefines a value in place, so that its consumers need no change."""
    values = ancestors(outputs)
    consumers = collections.Counter([*outputs, *(x for value in values for x in value.inputs)])
    for value in values:
        with value.graph.on_behalf_of(value):
            if value.op == "Transpose":
                _move_ones_by_reshape(value)
            elif value.op == "Cast" and value.dtype == "float16":
                _fold_between_casts(value, consumers)
            elif step := _affine(value, consumers):
                _fold_affine(value, *step, consumers)


def _affine(value: Value, consumers: Consumers) -> tuple[Value, np.ndarray] | None:
    """Split arithmetic into a tensor that nothing else reads, and a constant."""
    if value.op not in ("Add", "Sub", "Mul", "Div") or len(value.inputs) != 2:
        return None
    x, constant = value.operand(0), value.operand(1)
    if x.const is not None and value.op in ("Add", "Mul"):
        x, constant = constant, x
    if constant.const is None or consumers[x] != 1 or x.shape != value.shape:
        return None
    return x, constant.const


def redefine(value: Value, like: Value) -> None:
    """Make a value the result of another's op, so that its consumers need no change."""
    value.op, value.inputs, value.attrs, value.node = like.op, like.inputs, like.attrs, like.node


def _move_ones_by_reshape(value: Value) -> None:
    moved = [axis for axis in value.attrs["perm"] if value.operand().shape[axis] != 1]
    if moved == sorted(moved):
        source = value.operand()
        while source.op in RESHAPES:
            source = source.operand()
        redefine(value, layout.pinned_reshape(source, value.shape))


def _per_channel(constant: np.ndarray, x: Value, axis: int) -> np.ndarray | None:
    shape = (1,) * (x.rank - constant.ndim) + constant.shape
    size = x.static_shape[axis]
    if size is None or constant.size != shape[axis] or not np.isfinite(constant).all():
        return None
    return np.broadcast_to(constant.reshape(-1), (size,)).astype("float64")


def _fold_affine(value: Value, x: Value, constant: np.ndarray, consumers: Consumers) -> None:
    """Fold (W x + b) s + t into (s W) x + (s b + t), for convolutions and layer normalization."""
    graph = value.graph
    if x.op in RESHAPES and consumers[x.operand()] == 1:
        _fold_under_reshape(value, x, constant)
        consumers[value.operand()] = max(consumers[value.operand()], 1)
    if x.op not in ("Conv", "ConvTranspose", "LayerNormalization"):
        return
    is_norm = x.op == "LayerNormalization"
    vector = _per_channel(constant, x, x.rank - 1 if is_norm else 1)
    weight = x.operand(1)
    bias = x.operand(2).const if len(x.inputs) > 2 else np.zeros(())
    if vector is None or bias is None or (is_norm and weight.rank != 1):
        return
    with np.errstate(all="ignore"):
        if value.op in ("Add", "Sub"):
            bias = bias + (vector if value.op == "Add" else -vector)
        elif weight.const is None or (x.op == "ConvTranspose" and x.attrs.get("group", 1) > 1):
            return
        else:
            scale = vector if value.op == "Mul" else 1 / vector
            bias = bias * scale
            factors = scale.astype("float32").reshape(-1, *[1] * (weight.rank - 1))
            if x.op == "ConvTranspose":
                factors = factors.swapaxes(0, 1)
            scaled = np.multiply(weight.const, factors, order="C").astype(x.dtype, copy=False)
            if not np.isfinite(scaled).all():
                return
            weight = graph.constant(scaled)
        bias = bias.astype(x.dtype)
    if np.isfinite(bias).all():
        redefine(value, x)
        value.inputs = (x.inputs[0], weight, graph.constant(bias))
        for made in value.inputs[1:]:
            assert made is not None
            made.node = x.node


def _fold_between_casts(value: Value, consumers: Consumers) -> None:
    """Fold a batch norm that `mixed_float16` computes in float32 into its convolution."""
    steps, x = [], value.operand()
    while consumers[x] == 1 and (step := _affine(x, consumers)):
        steps.append((x.op, step[1]))
        x = step[0]
    if not steps or x.op != "Cast":
        return
    layer = x.operand()
    if layer.op not in ("Conv", "ConvTranspose") or layer.dtype != value.dtype:
        return
    if consumers[layer] != 1:
        return
    for op, constant in reversed(steps):
        folded = Value(value.graph, value.dtype, value.shape, op)
        _fold_affine(folded, layer, constant, consumers)
        if folded.op == op:
            return
        layer = folded
    redefine(value, layer)


def _fold_under_reshape(value: Value, x: Value, constant: np.ndarray) -> None:
    """Move the op under a reshape, next to a 1-D convolution or a projection into heads."""
    graph, source = value.graph, x.operand()
    shape = (1,) * (x.rank - constant.ndim) + constant.shape
    if source.op == "MatMul" and value.op == "Add":
        kept = source.rank - 1
        if shape != (1,) * kept + x.shape[kept:] or x.shape[:kept] != source.shape[:kept]:
            return
        inner = graph.add("Add", [source, graph.constant(constant.reshape(-1))], source.shape)
    elif source.op in ("Conv", "ConvTranspose") and x.shape[:2] == source.shape[:2]:
        if x.rank < 2 or constant.size != shape[1]:
            return
        constant = constant.reshape(-1, *[1] * (source.rank - 2))
        inner = Value(graph, value.dtype, source.shape, value.op, node=value.node)
        inner.inputs = (source, graph.constant(constant))
        _fold_affine(inner, source, constant, collections.Counter())
    else:
        return
    redefine(value, x)
    value.inputs = (inner, *x.inputs[1:])
