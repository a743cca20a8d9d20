"""Hide infinite and NaN scalars from TensorRT 8.6, which compiles them into kernels as finite ones.

It folds whatever is computed from constants alone, so each becomes a division by a zero that only
a request reveals:

    zero = floor((an input's first element > 0) / 2);   inf = 1 / zero;   nan = 0 / zero
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import (
    BOOL,
    FLOAT,
    FLOAT16,
    Editor,
    Ops,
    constant,
    consumers,
    made_by,
    operand,
    rank_of,
    scalar,
)
from tftrt_ext.precision.pass_options import PassOptions

HIDDEN = "not_finite"
"""The metadata of the nodes that stand for such scalars."""


def hide(model: ir.Model, options: PassOptions) -> bool:
    if not (found := _scalars(model.graph)):
        return False
    ops = Editor(model, in_place=True).before(model.graph[0])
    zero = _zero(ops, model.graph.inputs[0])
    ops = ops.marking(HIDDEN, "1")
    for value, array in found:
        value.replace_all_uses_with(ops.Div(np.asarray(np.nan_to_num(np.sign(array))), zero))
    return True


def restore_halves(model: ir.Model, options: PassOptions) -> bool:
    """State an infinity that has become a half, since a kernel divides anew for each element."""
    hidden = [node for node in model.graph if HIDDEN in node.metadata_props]
    editor, was_changed = Editor(model, in_place=True), False
    for node in (n for n in hidden if n.op_type == "Div" and n.outputs[0].dtype == FLOAT16):
        cast = made_by(operand(node, 0), "Cast")
        sign = scalar(operand(cast or node, 0))
        is_widened = any(reader.op_type == "Cast" for reader, _ in consumers(node.outputs[0]))
        if abs(sign) == 1 and not is_widened and not rank_of(node.outputs[0]):
            infinity = editor.before(node).constant(sign * np.inf, FLOAT16)
            node.outputs[0].replace_all_uses_with(infinity)
            was_changed = True
    return was_changed


def _zero(ops: Ops, x: ir.Value) -> ir.Value:
    if x.dtype == ir.DataType.UINT8:  # TensorRT can only cast it.
        x = ops.cast(x, FLOAT)
    if rank := rank_of(x):
        x = ops.Slice(x, np.zeros(rank, np.int64), np.ones(rank, np.int64), np.arange(rank))
        x = ops.Reshape(x, np.zeros(0, np.int64))
    if x.dtype != BOOL:
        x = ops.Greater(x, 0)
    return ops.Floor(ops.Mul(ops.cast(x, FLOAT), 0.5))


def _scalars(graph: ir.Graph) -> list[tuple[ir.Value, np.ndarray]]:
    """Find the float32 scalars that are not finite. An infinite half is kept."""
    arrays = ((v, constant(v)) for v in graph.initializers.values() if v.dtype == FLOAT)
    return [(v, a) for v, a in arrays if a is not None and a.size == 1 and not np.isfinite(a)]
