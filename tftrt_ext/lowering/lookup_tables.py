"""Turn an elementwise function of relative positions, such as T5's buckets, into a lookup table.

Such a function passes through floats on its way to an integer. In float64 it would divide the
engine, and in float32 it would keep a part of it in FP32. TensorFlow's own kernels fill the table,
for every distance between two positions, and a condition bounds the length.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph.function import Function, Node, closure
from tftrt_ext.lowering.builder import arrays, layout
from tftrt_ext.lowering.builder.onnx_ops import RESHAPES
from tftrt_ext.lowering.builder.value import FLOATS, INTEGERS, Value

MOST_POSITIONS = 1 << 15
_MOST_ENTRIES = 4 * MOST_POSITIONS
_ELEMENTWISE = frozenset(
    """Abs Add AddV2 Cast Ceil ClipByValue Cos Div Equal Exp Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum
    Mul Neg NotEqual Pow RealDiv Rint Round SelectV2 Sign Sin Sqrt Square StopGradient
    Sub""".split()  # noqa: SIM905
)
_MOVES = RESHAPES | {"Cast", "Expand", "Slice", "Tile", "Transpose"}


class Tables:
    """Follow the nodes that are elementwise functions of one tensor of positions, their index."""

    def __init__(self, graph: Function, value_of: Callable[[Ref], Value | None]) -> None:
        self._graph, self._value_of = graph, value_of
        self._indices: dict[Ref, Value] = {}
        self._through_floats: set[Ref] = set()

    def lookup(self, node: Node) -> tuple[Value, np.ndarray] | None:
        """Return the node's result as a lookup, with its table, if that is better than its rule."""
        if node.op not in _ELEMENTWISE or (index := self._index_of(node)) is None:
            return None
        ref, dtype = node.refs[0], node.outputs[0].dtype
        self._indices[ref] = index
        if dtype in (*FLOATS, "float64") or not self._through_floats.isdisjoint(node.inputs):
            self._through_floats.add(ref)
        is_wide = "float64" in (dtype, *(self._graph.spec(x).dtype for x in node.inputs))
        # One axis of positions may be far longer than a table, as a sound's is.
        is_relative = sum(size != 1 for size in index.shape) > 1
        is_wanted = is_wide or (is_relative and dtype in INTEGERS and ref in self._through_floats)
        if not is_wanted or (table := self._table(ref, index)) is None:
            return None
        low, _ = _interval(index, require=True) or (0, 0)
        with np.errstate(all="ignore"):  # Nothing but another table reads one of float64.
            stored = index.graph.constant(table, "float32" if dtype == "float64" else dtype)
        return layout.elementwise([index], lambda x: arrays.take(stored, x - low, 0)), table

    def _index_of(self, node: Node) -> Value | None:
        found: set[Value | None] = set()
        for ref in node.inputs:
            if ref in self._graph.constants:
                if self._graph.constants[ref].ndim:
                    return None
            elif ref in self._indices:
                found.add(self._indices[ref])
            elif (value := self._value_of(ref)) and (bounds := _interval(value)):
                found.add(value if bounds[1] - bounds[0] < _MOST_ENTRIES else None)
            else:
                return None
        return found.pop() if len(found) == 1 else None

    def _table(self, result: Ref, index: Value) -> np.ndarray | None:
        """Run the nodes as one graph, since Grappler's arithmetic can move a bucket's edge."""
        nodes, constants = self._graph.nodes, self._graph.constants
        needed = closure([result], lambda x: nodes[x.node].inputs if x in self._indices else ())

        def compute(positions: tf.Tensor) -> tf.Tensor:
            values = {x: tf.constant(constants[x]) if x in constants else positions for x in needed}
            for ref in (ref for ref in self._indices if ref in needed):
                node = nodes[ref.node]
                stated = {name: value for name, value in node.attr.items() if name[0] != "_"}
                operands = [values[x] for x in node.inputs]
                (values[ref],) = positions.graph.create_op(node.op, operands, attrs=stated).outputs
            return values[result]

        low, high = _interval(index) or (0, 0)
        try:
            with tf.init_scope(), tf.device("CPU:0"):
                traced = tf.compat.v1.wrap_function(compute, [tf.TensorSpec([None], index.dtype)])
                return traced(tf.range(low, high + 1, dtype=index.dtype)).numpy()
        except tf.errors.OpError:  # An integer is divided by 0, at some distance.
            return None


def _interval(x: Value, *, require: bool = False) -> tuple[int, int] | None:
    """Return the bounds of integers that come from ranges, and `require` that those be short."""
    if x.dtype not in INTEGERS:
        return None
    if x.const is not None:
        return (int(x.const.min()), int(x.const.max())) if x.const.size else None
    if x.op == "Range" and (start := x.operand(0).scalar()) is not None:
        if require:
            x.graph.require(x.shape[0], "<=", MOST_POSITIONS)
        return (start, start + MOST_POSITIONS - 1) if x.operand(2).scalar() == 1 else None
    if x.op in _MOVES:
        return _interval(x.operand(), require=require)
    if x.op in ("Add", "Sub") and (a := _interval(x.operand(0), require=require)):
        b = _interval(x.operand(1), require=require)
        return b and ((a[0] + b[0], a[1] + b[1]) if x.op == "Add" else (a[0] - b[1], a[1] - b[0]))
    return None
