"""Provide the array operations that rules are composed of. They fold constants and keep layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tftrt_ext.lowering import dims
from tftrt_ext.lowering.builder import onnx_ops
from tftrt_ext.lowering.builder.layout import (
    expand,
    inverse,
    permute,
    pinned_reshape,
    reshape,
    shared_layout,
    squeeze,
    stored,
    transpose,
    unmerged,
)
from tftrt_ext.lowering.builder.value import INT32_MAX, INTEGERS, Value
from tftrt_ext.lowering.dims import Dim

Pads = Sequence[tuple[Dim, Dim]]


def cast(x: Value, dtype: str) -> Value:
    graph = x.graph
    if x.dtype == dtype:
        return x
    if x.const is not None:
        return graph.constant(x.const.astype(dtype))
    if x.items is not None and dtype in INTEGERS:
        return graph.shapes.tensor(x.items, dtype)
    if dtype == "bool":
        return ~equal(x, 0)
    return graph.op("Cast", x, to=onnx_ops.type_code(dtype))


def before_casting(index: Value) -> Value:
    """Return what an integer tensor was before it was cast and reshaped."""
    while index.op in (*onnx_ops.RESHAPES, "Cast") and index.dtype in INTEGERS:
        index = index.operand()
    return index


def equal(x: Value, y: Any) -> Value:
    return ~(x ^ y) if x.dtype == "bool" else x.graph.op("Equal", x, y)


def where(condition: Value, x: Any, y: Any) -> Value:
    """Select by a condition. At least one of the branches must be a value."""
    graph = condition.graph
    dtype = (x if isinstance(x, Value) else y).dtype
    if dtype == "bool":  # ONNX Runtime has no Where for bool.
        x, y = (v if isinstance(v, Value) else graph.constant(v, dtype) for v in (x, y))
        return (condition & x) | (~condition & y)
    return graph.op("Where", condition, x, y)


def clamp(x: Value, low: Any, high: Any) -> Value:
    return x.graph.op("Max", x.graph.op("Min", x, high), low)


def full(like: Value, shape: Sequence[Dim], fill: Any) -> Value:
    return expand(like.graph.constant(fill, like.dtype), shape)


def iota(like: Value, size: Dim, dtype: str = "int32") -> Value:
    """Return 0, 1, ..., size - 1."""
    graph = like.graph
    if isinstance(size, int):
        return graph.constant(np.arange(size), dtype)
    bounds = [graph.shapes.tensor(bound, "int32") for bound in (0, size, 1)]
    return cast(graph.add("Range", bounds, [size]), dtype)


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along one axis of a tensor."""
    return reshape(vector, (*vector.shape, *[1] * (rank - axis - 1))) if vector.rank else vector


def concat(values: Sequence[Value], axis: int) -> Value:
    values = [x for x in values if x.shape[axis] != 0] or values[:1]
    first, graph = values[0], values[0].graph
    if len(values) == 1:
        return first
    known = [x.known for x in values if x.known is not None]
    if len(known) == len(values):
        return graph.shapes.tensor(np.concatenate(known, axis), first.dtype)
    shape = [
        next((size for size in sizes if isinstance(size, int)), sizes[0])
        for sizes in zip(*(x.shape for x in values), strict=True)
    ]
    shape[axis] = sum(x.shape[axis] for x in values)
    perm = shared_layout(values)
    back = inverse(perm)
    sources = [transpose(x, back) for x in values]
    return transpose(graph.add("Concat", sources, permute(shape, back), axis=perm[axis]), perm)


def _slice(x: Value, cuts: Mapping[int, tuple[Dim, Dim, int, Dim]]) -> Value:
    """Add ONNX's Slice, from a start, an end, a step and the resulting length for each axis."""
    graph = x.graph
    if not cuts:
        return x
    starts, ends, steps, lengths = zip(*cuts.values(), strict=True)
    fixed = all(isinstance(bound, int) for bound in starts + ends)
    if x.known is not None and fixed:
        index = tuple(slice(*cuts[a][:3]) if a in cuts else slice(None) for a in range(x.rank))
        return graph.shapes.tensor(x.known[index], x.dtype)
    source, perm = stored(x)
    axes = [perm[axis] for axis in cuts]
    shape = list(source.shape)
    for axis, length in zip(axes, lengths, strict=True):
        shape[axis] = length
    operands = [graph.shapes.tensor(list(part)) for part in (starts, ends, axes, steps)]
    result = graph.add("Slice", [source, *operands], shape)
    if not fixed and any(isinstance(length, int) for length in lengths):
        result = pinned_reshape(result, shape)  # TensorRT cannot see that these are static.
    return transpose(result, perm)


def reverse(x: Value, axes: Sequence[int]) -> Value:
    return _slice(x, {a: (-1, -INT32_MAX, -1, x.shape[a]) for a in axes if x.shape[a] != 1})


def strided(x: Value, cuts: Mapping[int, tuple[Dim, Dim, int]]) -> Value:
    """Cut (start, length, step) out of some axes. It must lie within them."""
    return _slice(
        x,
        {
            axis: (start, start + length * step, step, length)
            for axis, (start, length, step) in cuts.items()
            if length != x.shape[axis]
        },
    )


def window(x: Value, cuts: Mapping[int, tuple[Dim, Dim]]) -> Value:
    return strided(x, {axis: (start, length, 1) for axis, (start, length) in cuts.items()})


def element(vector: Value, index: int) -> Value:
    """Return one element as a scalar. It is a constant if that part of the vector is."""
    if vector.op == "Cast" and vector.operand().dtype in INTEGERS:
        return cast(element(vector.operand(), index), vector.dtype)
    if vector.op == "Concat" and vector.known is None:
        for part in (x for x in vector.inputs if x is not None):
            (size,) = part.shape
            assert isinstance(size, int)
            if index < size:
                return element(part, index)
            index -= size
    return reshape(window(vector, {0: (index, 1)}), [])


def subscript(x: Value, cuts: Mapping[int, tuple[Dim | None, Dim | None, int]]) -> Value:
    """Return x[start:end:step] on some axes, by Python's rules for negative and outlying bounds."""
    # ONNX clamps differently when it steps backward, but x[a:b:-s] = reversed(x)[~a:~b:s].
    x = reverse(x, [axis for axis, (_, _, step) in cuts.items() if step < 0])
    forward = {}
    for axis, (start, end, step) in cuts.items():
        if step < 0:
            start, end = (None if bound is None else -1 - bound for bound in (start, end))
        size, step = x.shape[axis], min(abs(step), INT32_MAX)
        start = 0 if start is None else _within_int32(start)
        end = INT32_MAX if end is None else _within_int32(end)
        first, last = _position(start, size), _position(end, size)
        length = dims.ceil_div(dims.maximum(last - first, 0), step)
        if length != size:
            forward[axis] = (start, end, step, length)
    return _slice(x, forward)


def _within_int32(bound: Dim) -> Dim:
    return max(-INT32_MAX, min(bound, INT32_MAX)) if isinstance(bound, int) else bound


def _position(bound: Dim, size: Dim) -> Dim:
    if bound == INT32_MAX:
        return size
    if dims.is_natural(bound):
        return dims.minimum(bound, size)
    if dims.is_natural(-1 - bound):
        return dims.maximum(size + bound, 0)
    return dims.minimum(dims.maximum(from_front(bound, size), 0), size)


def from_front(index: Dim, size: Dim) -> Dim:
    """Return index + size if the index is negative, and otherwise the index."""
    if dims.is_natural(index):
        return index
    return index - size * dims.maximum(dims.minimum(index, 0), -1)


def pad(x: Value, pads: Pads, fill: Any = 0, mode: str = "constant") -> Value:
    graph = x.graph
    if all(pair == (0, 0) for pair in pads):
        return x
    fill = fill if isinstance(fill, Value) else graph.constant(fill, x.dtype)
    if x.dtype == "bool":
        return cast(pad(cast(x, "int32"), pads, cast(fill, "int32"), mode), "bool")
    source, perm = stored(x)
    before, after = zip(*permute(pads, inverse(perm)), strict=True)
    shape = [size + a + b for size, a, b in zip(source.shape, before, after, strict=True)]
    inputs = [source, graph.shapes.tensor([*before, *after])]
    if fill.scalar() != 0:
        inputs.append(fill)
    return transpose(graph.add("Pad", inputs, shape, mode=mode), perm)


def take(x: Value, indices: Value, axis: int) -> Value:
    """Gather along an axis. The indices must be in range."""
    graph = x.graph
    if x.known is not None and indices.const is not None:
        return graph.shapes.tensor(np.take(x.known, indices.const, axis), x.dtype)
    source, perm = stored(x) if indices.rank == 1 else (x, list(range(x.rank)))
    axis = perm[axis]
    shape = (*source.shape[:axis], *indices.shape, *source.shape[axis + 1 :])
    result = graph.add("Gather", [source, indices], shape, axis=axis)
    return transpose(result, perm) if indices.rank == 1 else result


def reduce(op: str, x: Value, axes: Sequence[int], keep_dims: bool = False) -> Value:
    """Apply ReduceSum, ReduceMean or one of their kin. No axes means no reduction."""
    graph = x.graph
    source, perm = stored(x)
    inner = sorted({perm[axis] for axis in axes if x.shape[axis] != 1})
    if inner:
        shape = [1 if axis in inner else dim for axis, dim in enumerate(source.shape)]
        if op == "ReduceSum":
            source = graph.add(op, [source, graph.constant(inner, "int64")], shape, keepdims=1)
        else:
            source = graph.add(op, [source], shape, axes=inner, keepdims=1)
    result = transpose(source, perm)
    return result if keep_dims else squeeze(result, axes)


def matmul(a: Value, b: Value) -> Value:
    """Multiply two tensors of rank 2 or more as matrices."""
    if a.shape[-1] == b.shape[-2] == 1:  # As of positions and frequencies, which must be exact.
        return a * b
    if (left := unmerged(a)) and (right := unmerged(b)) and left.shape[:2] == right.shape[:2]:
        return reshape(matmul(left, right), (*a.shape[:-1], b.shape[-1]))
    if (a.rank, a.shape[0]) == (3, b.shape[0]) and (tiled := _tiled_heads(b)):
        count, heads = tiled
        split = reshape(a, (count, heads.shape[0], *a.shape[1:]))
        return reshape(matmul(split, heads), (*a.shape[:-1], b.shape[-1]))
    shape = (*dims.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.graph.add("MatMul", [a, b], shape)


def _tiled_heads(x: Value) -> tuple[Dim, Value] | None:
    """Split matrices that are repeated for each example, as DeBERTa's positions are."""
    source, perm = stored(x)
    if source.op != "Tile" or x.rank != 3 or perm[0] or source.operand(1).known is None:
        return None
    count, *others = x.graph.shapes.of(source.operand(1))
    return (count, transpose(source.operand(), perm)) if others == [1, 1] else None


def repeat(x: Value, factors: Sequence[int]) -> Value:
    """Repeat each element of a float tensor along each axis, as a nearest-neighbour resize."""
    graph = x.graph
    source, perm = stored(x)
    scales = np.array(permute(factors, inverse(perm)), "float32")
    if source.op == "Resize" and graph.hints.get(source) == "repeat":
        source, scales = source.operand(), scales * source.operand(2).const
    shape = [size * int(scale) for size, scale in zip(source.shape, scales, strict=True)]
    # With half-pixel centres, no coordinate comes near a tie in rounding.
    result = graph.add(
        "Resize",
        [source, None, graph.constant(scales)],
        shape,
        mode="nearest",
        coordinate_transformation_mode="half_pixel",
        nearest_mode="round_prefer_floor",
    )
    graph.hints[result] = "repeat"
    return transpose(result, perm)
