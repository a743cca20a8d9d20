"""Add the nodes that compute the guard. ops/core/counters.cc reads its value."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from tftrt_ext.core.segments import GUARD
from tftrt_ext.precision.attention import dead_rows
from tftrt_ext.precision.editing import FLOAT, Editor, Ops, name_of, nodes_of
from tftrt_ext.precision.fp16.fp32_rules import HALF_MAX, HALF_TINY
from tftrt_ext.precision.guards import assumptions
from tftrt_ext.precision.guards.placement import Watch

MARK = "guard"
"""The metadata of the guard's own nodes."""
_BROKEN_ASSUMPTION = 0.5
"""The guard's value for one. It is 0 for an overflow, and 1 or more where all is in order."""
_SHORTEST_ROW, _SHORTEST_VECTOR = 256, 8
_TYPICAL_SIZE = 64


def add(
    model: ir.Model,
    watches: Sequence[Watch],
    magnified: Sequence[ir.Value],
    shape_inputs: Collection[str],
) -> list[str]:
    """Add the guard, and return the new nodes that a weakly typed builder must keep in FP32."""
    editor, pinned = Editor(model, in_place=True), []
    ends = {graph: _end_of(graph, editor) for graph in model.graphs()}
    found: dict[ir.Graph, list[ir.Value]] = collections.defaultdict(list)
    # These come first, since they follow the queries' readers.
    for zeroing in dead_rows.zeroings(model):
        graph = zeroing.node.graph
        assert graph is not None
        is_fine = dead_rows.fine_rows(ends[graph][1], zeroing)
        found[graph].append(_assumed(ends[graph][1], is_fine, is_fine.shape))

    for value, limit, is_wide in _joined(watches, ends[model.graph][1], model.graph):
        graph = value.graph
        assert isinstance(graph, ir.Graph)
        ops = ends[graph][1]
        x = ops.cast(value, FLOAT)
        if limit is None:
            is_fine = ops.Not(ops.IsNaN(x))
        else:  # A comparison with NaN is false.
            magnitude = ops.Abs(x)
            is_fine = ops.Less(magnitude, limit)
            pinned += [name_of(magnitude.producer())] * (is_wide and limit > HALF_MAX)
        found[graph].append(_least(ops, ops.cast(is_fine, FLOAT), value.shape))

    top, assumed = ends[model.graph][1], assumptions.of(model)
    for value in (value for value in model.graph.inputs if value.name in assumed):
        x = top.cast(value, FLOAT)
        is_fine = functools.reduce(
            top.Or, (top.Equal(x, float(n)) for n in assumed[name_of(value)])
        )
        found[model.graph].append(_assumed(top, is_fine, value.shape))

    found[model.graph] += (_has_no_tiny_row(top, x) for x in magnified)

    for scan in reversed(nodes_of(model, "Scan")):
        body = scan.attributes["body"].as_graph()
        if found[body]:
            assert isinstance(scan.graph, ir.Graph)
            found[scan.graph].append(_carried(scan, found[body], ends[body][1], editor))
    if not found[model.graph]:  # Another variant needs the guard. A constant may not be an output.
        inputs = [x for x in model.graph.inputs if x.name not in shape_inputs]
        x = top.cast((inputs or model.graph.outputs)[0], FLOAT)
        found[model.graph].append(top.Max(_least(top, top.cast(top.IsNaN(x), FLOAT), x.shape), 1.0))
    guard = top.Identity(functools.reduce(top.Min, found[model.graph]))
    guard.name, guard.type, guard.shape = GUARD, ir.TensorType(FLOAT), ir.Shape([1])
    model.graph.outputs.append(guard)
    for graph, (end, _) in ends.items():
        graph.remove(end)
    return pinned


def as_flag(model: ir.Model, name: str, *, has_rows: bool) -> None:
    """Turn the guard into a bool that says "overflow", for a caller other than the runtime.

    With `has_rows` it is repeated for each row, since a server may split a batch's outputs.
    """
    end, ops = _end_of(model.graph, Editor(model, in_place=True))
    guard, first = model.graph.outputs.pop(), model.graph.outputs[0]
    if has_rows:
        guard = ops.Expand(guard, ops.Slice(ops.Shape(first), np.array([0]), np.array([1])))
    flag = ops.Less(guard, 1.0)
    flag.name, flag.shape = name, ir.Shape([first.shape[0] if has_rows and first.shape else 1])
    model.graph.outputs.append(flag)
    model.graph.remove(end)


def _assumed(ops: Ops, holds: ir.Value, shape: ir.Shape | None) -> ir.Value:
    """Return the guard's value for an assumption that must hold in every element."""
    return ops.Max(_least(ops, ops.cast(holds, FLOAT), shape), _BROKEN_ASSUMPTION)


def _joined(watches: Sequence[Watch], ops: Ops, graph: ir.Graph) -> Iterator[Watch]:
    """Join small tensors, such as squeeze-and-excitation gates, since each watch costs launches."""
    groups: dict[object, list[Watch]] = collections.defaultdict(list)
    for watch in watches:
        batch, *others = watch.value.shape or [None]
        is_small = others and all(size == 1 for size in others[1:]) and isinstance(others[0], int)
        is_named = isinstance(batch, int) or (batch is not None and batch.value is not None)
        if is_small and is_named and watch.value.graph is graph and not watch.is_wide:
            groups[batch, len(others), watch.value.dtype, watch.limit].append(watch)
        else:
            yield watch
    for first, *rest in groups.values():
        values = (watch.value for watch in (first, *rest))
        yield first._replace(value=ops.Concat(*values, axis=1)) if rest else first


def _end_of(graph: ir.Graph, editor: Editor) -> tuple[ir.Node, Ops]:
    """Append a temporary last node, and return it with a builder for ops ahead of it."""
    graph.append(end := ir.node("Identity", [], name=editor.fresh("guard")))
    return end, editor.before(end).marking(MARK, "1")


def _least(ops: Ops, x: ir.Value, shape: ir.Shape | None) -> ir.Value:
    """Take the minimum, in the shape [1]. Rows come first, so a GPU reduces them side by side."""
    sizes = [size if isinstance(size, int) else _TYPICAL_SIZE for size in shape or ()]
    first = next((i for i in range(len(sizes))[:0:-1] if np.prod(sizes[i:]) >= _SHORTEST_ROW), 0)
    for axes in (list(range(first, len(sizes))), list(range(first))):
        if axes and ops.version < 18:
            x = ops.ReduceMin(x, axes=axes, keepdims=0)
        elif axes:
            x = ops.ReduceMin(x, np.array(axes), keepdims=0)
    return ops.Reshape(x if shape is not None else ops.ReduceMin(x), np.array([1]))


def _has_no_tiny_row(ops: Ops, x: ir.Value) -> ir.Value:
    """Test each vector of features, or each example if those are short. Zeros lose nothing."""
    sizes = list(x.shape or ())
    is_long = len(sizes) > 1 and isinstance(sizes[-1], int) and sizes[-1] >= _SHORTEST_VECTOR
    first = len(sizes) - 1 if is_long else int(len(sizes) > 1)
    peaks = ops.Abs(x)
    for axis in range(first, len(sizes)):
        peaks = ops.largest(peaks, axis)
    is_tiny = ops.And(ops.Greater(peaks, 0.0), ops.Less(peaks, HALF_TINY))
    return _least(ops, ops.cast(ops.Not(is_tiny), FLOAT), peaks.shape)


def _carried(scan: ir.Node, steps: Sequence[ir.Value], ops: Ops, editor: Editor) -> ir.Value:
    """Give a loop one more state, the least of these values over all its steps."""
    body = scan.attributes["body"].as_graph()
    before, after = (ir.val(editor.fresh("guard/state"), FLOAT, [1]) for _ in range(2))
    body.inputs.insert(0, before)
    body.outputs.insert(0, state := functools.reduce(ops.Min, steps, before))
    state.type, state.shape = before.type, before.shape
    inputs = [ops.constant([1], FLOAT), *scan.inputs]
    results = [ir.val(y.name, type=y.type, shape=y.shape) for y in scan.outputs]
    longer = ir.node("Scan", inputs, scan.attributes, outputs=[after, *results], name=scan.name)
    longer.metadata_props.update(scan.metadata_props)
    scan.append(longer)
    for old, new in zip(scan.outputs, results, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    assert isinstance(scan.graph, ir.Graph)
    scan.graph.remove(scan, safe=True)
    return after
