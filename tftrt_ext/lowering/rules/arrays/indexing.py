"""Lower gathers, and other ops that work with indices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from tftrt_ext.lowering import dims
from tftrt_ext.lowering.builder import arrays, layout
from tftrt_ext.lowering.builder.arrays import where
from tftrt_ext.lowering.builder.builder import Builder
from tftrt_ext.lowering.builder.onnx_ops import RESHAPES, BatchGather
from tftrt_ext.lowering.builder.value import (
    INT32_MAX,
    INTEGERS,
    NUMBERS,
    Unsupported,
    Value,
    axis_of,
    ints_of,
    static,
)
from tftrt_ext.lowering.dims import Dim
from tftrt_ext.lowering.registry import lowers


def _is_range_from_zero(index: Value) -> bool:
    return index.op == "Range" and (index.operand(0).scalar(), index.operand(2).scalar()) == (0, 1)


def _extent(index: Value) -> tuple[Dim, Dim] | None:
    """Return the least and the largest index, if they follow from shapes, as positions do."""
    while index.op in (*RESHAPES, "Cast", "Expand", "Tile", "Transpose"):
        index = index.operand()
    if index.dtype not in INTEGERS:
        return None
    if index.const is not None:
        return (int(index.const.min()), int(index.const.max())) if index.const.size else None
    if index.items is not None:
        items = index.items.ravel().tolist()
        return functools.reduce(dims.minimum, items), functools.reduce(dims.maximum, items)
    if _is_range_from_zero(index):
        return 0, index.shape[0] - 1
    if index.op == "Add" and (a := _extent(index.operand(0))):
        offset = index.operand(1)
        if offset.rank == 0 and (b := _extent(offset)):
            return a[0] + b[0], a[1] + b[1]
    if index.op == "Where" and index.operand(0).op == "Less":  # Keras wraps negative indices.
        tested, zero = index.operand(0).operand(0), index.operand(0).operand(1)
        if tested is index.operand(2) and zero.scalar() == 0 and (inner := _extent(tested)):
            return inner if dims.is_natural(inner[0]) else None
    return None


def _clipped_range(index: Value) -> tuple[float, float]:
    """Return the bounds that the model's own clipping gives an index."""
    while index.op in (*RESHAPES, "Expand", "Tile", "Transpose"):
        index = index.operand()
    if index.op == "Cast" and index.operand().dtype in INTEGERS:
        low, high = _clipped_range(index.operand())
        if low >= -INT32_MAX and high <= INT32_MAX:  # Otherwise it may wrap.
            return low, high
    elif index.op in ("Max", "Min"):
        lows, highs = zip(*(_clipped_range(x) for x in index.inputs if x), strict=True)
        pick = max if index.op == "Max" else min
        return pick(lows), pick(highs)
    elif index.const is not None:
        return int(index.const.min(initial=0)), int(index.const.max(initial=0))
    return -math.inf, math.inf


def _guard(index: Value, size: Dim) -> tuple[Value, Value | None]:
    """Clamp an index, and return where it was in range too, or None if it always is."""
    if index.dtype not in INTEGERS:
        raise Unsupported("the indices must be int32 or int64")
    if size == 0:
        raise Unsupported("the indexed axis is empty")
    index.graph.require(1, "<=", size)
    if (extent := _extent(index)) and not all(isinstance(n, int) for n in (*extent, size)):
        index.graph.require(0, "<=", extent[0])
        index.graph.require(extent[1], "<=", size - 1)
    low, high = _clipped_range(index)
    if isinstance(size, int) and low >= 0 and high < size:
        return index, None
    safe = arrays.clamp(index, 0, size - 1)
    return safe, arrays.equal(safe, index)


def _zero_outside(y: Value, valid: Sequence[Value | None], trailing: int) -> Value:
    masks = [mask for mask in valid if mask is not None]
    if not masks:
        return y
    mask = functools.reduce(operator.and_, masks)
    return where(layout.reshape(mask, (*mask.shape, *[1] * trailing)), y, 0)


def _without_repeats(index: Value, batch_dims: int) -> tuple[Value, int]:
    """Drop and count the first batch axes along which indices repeat, as relative positions do."""
    if index.op != "Expand":
        return index, 0
    core = layout.with_rank(index.operand(), index.rank)
    shared = next((axis for axis in range(batch_dims) if core.shape[axis] != 1), batch_dims)
    return layout.expand(layout.reshape(core, core.shape[shared:]), index.shape[shared:]), shared


def gather_batched(x: Value, indices: Value, axis: int, batch_dims: int) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    index, valid = _guard(indices, x.shape[axis])
    trailing = x.rank - axis - 1
    if not batch_dims:
        return _zero_outside(arrays.take(x, index, axis), [valid], trailing)
    x.graph.require_equal(x.shape[:batch_dims], indices.shape[:batch_dims])
    # Merge the other batch axes with the indexed one, and offset each batch entry's indices.
    index, shared = _without_repeats(index, batch_dims)
    batch, between = x.shape[shared:batch_dims], range(batch_dims, axis)
    moved = layout.transpose(x, [*range(batch_dims), axis, *between, *range(axis + 1, x.rank)])
    count, rest = dims.product(batch), moved.shape[batch_dims + 1 :]
    flat = layout.reshape(moved, [*x.shape[:shared], count * x.shape[axis], *rest])
    offsets = arrays.iota(x, count, index.dtype) * x.shape[axis]
    index = index + layout.reshape(offsets, [*batch, *[1] * (indices.rank - batch_dims)])
    y = _zero_outside(arrays.take(flat, index, shared), [valid], len(rest))
    if axis == batch_dims == 1:
        x.graph.hints[y] = BatchGather(x, indices)
    rank, end = indices.rank, indices.rank + len(between)
    order = [*range(batch_dims), *range(rank, end), *range(batch_dims, rank), *range(end, y.rank)]
    return layout.transpose(y, order)


@lowers("GatherV2")
def gather_v2(graph: Builder, x: Value, indices: Value, axis: Value, *, batch_dims: int) -> Value:
    """An index out of range gives zeros."""
    return gather_batched(x, indices, axis_of(axis, x.rank), batch_dims)


@lowers("Gather", "ResourceGather")
def gather(
    graph: Builder,
    x: Value,
    indices: Value,
    *,
    validate_indices: bool,
    batch_dims: int = 0,
    dtype: str | None = None,
) -> Value:
    """An index out of range gives zeros."""
    return gather_batched(
        x, indices, batch_dims + (indices.rank if batch_dims < 0 else 0), batch_dims
    )


def require_lenient(bad_indices_policy: str) -> None:
    if bad_indices_policy not in ("", "DEFAULT", "IGNORE"):
        raise Unsupported("an engine cannot raise an error for an index out of range")


def flat_index(indices: Value, sizes: Sequence[Dim]) -> tuple[Value, list[Value | None]]:
    """Turn the coordinates on the last axis into one offset, and say where each was in range."""
    offset, masks, last = None, [], indices.rank - 1
    for axis, size in enumerate(sizes):
        column = layout.squeeze(arrays.window(indices, {last: (axis, 1)}), [last])
        index, valid = _guard(column, size)
        offset = index if offset is None else offset * size + index
        masks.append(valid)
    assert offset is not None
    return offset, masks


@lowers("GatherNd", "ResourceGatherNd")
def gather_nd(
    graph: Builder,
    x: Value,
    indices: Value,
    *,
    bad_indices_policy: str = "",
    dtype: str | None = None,
) -> Value:
    """An index out of range gives zeros, so `bad_indices_policy` must not be `ERROR`."""
    require_lenient(bad_indices_policy)
    depth = static(indices.shape[-1], "the length of an index")
    if depth == 0:
        return layout.expand(x, (*indices.shape[:-1], *x.shape))
    offset, masks = flat_index(indices, x.shape[:depth])
    flat = layout.reshape(x, [dims.product(x.shape[:depth]), *x.shape[depth:]])
    y = _zero_outside(arrays.take(flat, offset, 0), masks, x.rank - depth)
    if indices.op == "Concat" and indices.shape == (x.shape[0], 2):
        rows, *others = (part for part in indices.inputs if part)
        if rows.shape == (x.shape[0], 1) and _counts_up(rows):
            graph.hints[y] = BatchGather(x, layout.squeeze(others[0], [1]))
    return y


def _counts_up(index: Value) -> bool:
    index = arrays.before_casting(index)
    if index.const is not None:
        return index.const.ravel().tolist() == list(range(index.const.size))
    return _is_range_from_zero(index)


@lowers("OneHot", typed_operand=2)
def one_hot(
    graph: Builder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int
) -> Value:
    """An index out of range, negative ones included, gives `off_value` throughout."""
    axis = axis_of(axis, indices.rank + 1)
    indices = indices if indices.dtype in INTEGERS else arrays.cast(indices, "int32")
    classes = arrays.iota(indices, graph.shapes.of(depth)[0], indices.dtype)
    hot = arrays.equal(
        layout.unsqueeze(indices, axis), arrays.along(classes, axis, indices.rank + 1)
    )
    return where(hot, on, off)


@lowers("Roll")
def roll(graph: Builder, x: Value, shift: Value, axes: Value) -> Value:
    for amount, axis in zip(graph.shapes.of(shift), ints_of(axes, "the axes"), strict=True):
        axis = axis_of(axis, x.rank)
        size = x.shape[axis]
        tail = amount % dims.maximum(size, 1)
        cuts = (size - tail, tail), (0, size - tail)
        x = arrays.concat([arrays.window(x, {axis: cut}) for cut in cuts], axis)
    return x


@lowers("ReverseSequence")
def reverse_sequence(
    graph: Builder, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int
) -> Value:
    first = [axis_of(batch_dim, x.rank), axis_of(seq_dim, x.rank)]
    order = first + [axis for axis in range(x.rank) if axis not in first]
    steps = arrays.iota(x, x.shape[first[1]], lengths.dtype)
    mirrored = layout.unsqueeze(lengths, 1) - 1 - steps
    y = gather_batched(layout.transpose(x, order), where(mirrored < 0, steps, mirrored), 1, 1)
    return layout.transpose(y, layout.inverse(order))


def _count(passed: Value, dtype: str) -> Value:
    total = arrays.reduce("ReduceSum", arrays.cast(passed, "int32"), [passed.rank - 1])
    return arrays.cast(total, dtype)


@lowers("Bucketize", dtypes=["float32"])
def bucketize(graph: Builder, x: Value, *, boundaries: Sequence[float]) -> Value:
    if not boundaries:
        return layout.expand(graph.constant(0, "int32"), x.shape)
    return _count(~(layout.unsqueeze(x, x.rank) < graph.constant(boundaries, x.dtype)), "int32")


def _rows(ordered: Value, values: Value) -> Value:
    """Prepare to compare each value with a whole sorted row, which must therefore be short."""
    if static(ordered.shape[1], "the length of a sorted row") not in range(1, 1025):
        raise Unsupported("a sorted row must have 1 to 1024 elements")
    ordered.graph.require(ordered.shape[0], "==", values.shape[0])
    return layout.unsqueeze(ordered, 1)


@lowers("LowerBound", dtypes=NUMBERS)
def lower_bound(graph: Builder, ordered: Value, values: Value, *, out_type: str) -> Value:
    """For sorted rows of a static length, up to 1024."""
    return _count(_rows(ordered, values) < layout.unsqueeze(values, 2), out_type)


@lowers("UpperBound", dtypes=NUMBERS)
def upper_bound(graph: Builder, ordered: Value, values: Value, *, out_type: str) -> Value:
    """For sorted rows of a static length, up to 1024."""
    return _count(~(_rows(ordered, values) > layout.unsqueeze(values, 2)), out_type)
